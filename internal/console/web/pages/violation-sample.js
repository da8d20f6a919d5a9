// Highlights the invalid field in a violation's sample. A sample may be truncated JSON, so it is tokenized, not parsed.
import {h} from '../lib/dom.js';
import {createTranslator} from '../lib/i18n.js';

const t = createTranslator({'missing': '缺失'});

const TOKEN = /"(?:[^"\\]|\\.)*"?|[{}[\],:]|\s+|[^\s{}[\],:"]+/gs;
// Matches row.name, row['name'] or row["name"].
const COLUMN_REFERENCE = /\brow\s*(?:\.\s*(\w+)|\[\s*(['"])((?:\\.|(?!\2).)*)\2\s*\])/g;
// The placeholder for omitted array items, with their count.
const OMITTED_ITEMS = /^…\((\d+)\)$/;

/** @typedef {(string | number | null)[]} JsonPath such as ['lines', 2, 'amount']; null until a member's name is read */

/** @param {string} name */
const unescapeName = name => name.replace(/\\(?:u(\p{AHex}{4})|(.))/gu, (_, hex, character) =>
  character ?? String.fromCharCode(parseInt(hex, 16)));

/** Formats `path` as lines[].amount, showing only the array index at `indexDepth`. @param {JsonPath} path */
const formatPath = (path, indexDepth = -1) => path.map((segment, depth) =>
  typeof segment === 'string' ? (depth ? '.' : '') + segment : `[${depth === indexDepth ? segment : ''}]`).join('');

/**
 * Returns a predicate for the paths that failed the rule.
 * @param {Api.Violation} violation
 * @returns {(path: JsonPath) => boolean}
 */
function createPathMatcher({field, message}) {
  if (!field) {
    const columns =
      [...message.matchAll(COLUMN_REFERENCE)].map(([, name, , quotedName]) => name ?? unescapeName(quotedName));
    return path => path.length === 1 && columns.some(column => column === path[0]);
  }
  // `message` starts with the field's path, including the index of the innermost array.
  return path => formatPath(path) === field &&
    message.startsWith(formatPath(path, path.findLastIndex(segment => typeof segment === 'number')));
}

/** Returns the value of a JSON string, or `token` itself if it is truncated. @param {string} token */
function parseMemberName(token) {
  try {
    return String(JSON.parse(token));
  } catch {
    return token;
  }
}

/** @param {Api.Violation} violation */
export function renderSample(violation) {
  const isInvalidPath = createPathMatcher(violation);
  /** @type {{isInvalid: boolean, text: string}[]} */
  const spans = [];
  /** @type {JsonPath} */
  const path = [];
  for (const [token] of violation.sample.matchAll(TOKEN)) {
    const depth = path.length - 1, segment = path[depth], lastSpan = spans.at(-1);
    if (token === '}' || token === ']') path.pop();
    else if (token === ',' && depth >= 0) path[depth] = typeof segment === 'number' ? segment + 1 : null;
    else if (token[0] === '"' && segment === null) path[depth] = parseMemberName(token);
    const isInvalid = path.some((_, index) => path[index] !== null && isInvalidPath(path.slice(0, index + 1)));
    const omittedCount = token.match(OMITTED_ITEMS)?.[1];
    if (omittedCount && typeof segment === 'number') path[depth] = segment + Number(omittedCount) - 1;
    if (lastSpan?.isInvalid === isInvalid) lastSpan.text += token;
    else spans.push({isInvalid, text: token});
    if (token === '{' || token === '[') path.push(token === '{' ? null : 0);
  }
  const isMissing = violation.rule === 'required' && !spans.some(span => span.isInvalid);
  return h('pre', spans.map(({isInvalid, text}) => isInvalid ? h('mark', text) : text),
    isMissing && [' ', h('mark', `${violation.field}: ${t('missing')}`)]);
}
