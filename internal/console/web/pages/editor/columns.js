// Loads the columns of sources and topics, to suggest them and to warn about unknown ones.
import {buildUrl, fetchJson} from '../../lib/api.js';
import {getTarget, h, replaceContent} from '../../lib/dom.js';
import {t} from './translations.js';

const EMPTY_RESULT_TTL_MS = 10_000;
const EXPRESSION_INPUT_SELECTOR = '.control input.mono';

/** @type {Map<string, Promise<Api.Column[] | null>>} */
const columnCache = new Map();

/**
 * Returns the cached columns, or null if the request fails: editing works without them.
 * @param {'/sources/{name}/columns' | '/topics/{name}/fields'} path
 * @param {string} name
 */
function fetchColumns(path, name) {
  const cacheKey = buildUrl(path, {name});
  const request = columnCache.get(cacheKey) ?? fetchJson(path, {name})
    .then(({items}) => items, error => error.status === 404 ? [] : null)
    .then(columns => {
      if (!columns?.length) setTimeout(() => columnCache.delete(cacheKey), columns ? EMPTY_RESULT_TTL_MS : 0);
      return columns;
    });
  columnCache.set(cacheKey, request);
  return request;
}

/** @param {string} source */
export const fetchSourceColumns = source => fetchColumns('/sources/{name}/columns', source);

/** @param {string} topic */
export const fetchTopicFields = topic => fetchColumns('/topics/{name}/fields', topic);

/** Returns the expression that reads the column `name`. @param {string} name */
export const formatColumnReference = name => /^[A-Za-z_]\w*$/.test(name) ? `row.${name}` : `row[${JSON.stringify(name)}]`;

/** @param {Api.Column} column @param {() => void} onclick */
export const renderColumnChip = ({name, type}, onclick) =>
  h('button.chip', {type: 'button', onclick}, name, h('small.muted', type));

/**
 * Returns a warning for each read of a column that none of its sources has, unless a source's columns are unknown.
 * @param {Api.ColumnRead[]} reads
 * @returns {Promise<Api.Diagnostic[]>}
 */
export async function findUnknownColumns(reads) {
  const warnings = await Promise.all(reads.map(async ({path, line, name, sources = [], topic}) => {
    const columnLists = await Promise.all(topic ? [fetchTopicFields(topic)] : sources.map(fetchSourceColumns));
    if (columnLists.some(columns => !columns?.length || columns.some(column => column.name === name))) return [];
    const message = t('No column {name} was found in {source}.', {name, source: topic ?? sources.join(', ')});
    return [{path, line, column: 1, message}];
  }));
  return warnings.flat();
}

/**
 * Appends a button for each column of `source`. A click inserts the column into the last focused row's expression.
 * @param {HTMLElement} panel
 * @param {string} source
 */
export function appendColumnPicker(panel, source) {
  const chips = h('div.chips', {role: 'group', 'aria-label': t('Columns')});
  const inputs = [...panel.querySelectorAll('input')].filter(input => input.matches(EXPRESSION_INPUT_SELECTOR));
  /** @type {HTMLInputElement | undefined} */
  let lastFocusedInput;
  panel.addEventListener('focusin', event => {
    const row = getTarget(event).closest('.entry-row') ?? getTarget(event).closest('.control');
    lastFocusedInput = inputs.find(input => row?.contains(input)) ?? lastFocusedInput;
  });
  /** @param {string} name */
  const insertColumn = name => {
    const emptyInputs = inputs.filter(({value}) => !value);
    const input = lastFocusedInput ?? emptyInputs.find(({ariaRequired}) => ariaRequired) ?? emptyInputs[0] ?? inputs[0];
    input.focus();
    input.setRangeText(formatColumnReference(name), input.selectionStart ?? 0, input.selectionEnd ?? 0, 'end');
    input.dispatchEvent(new Event('input', {bubbles: true}));
  };
  const loadColumns = async () => {
    const columns = await fetchSourceColumns(source);
    replaceContent(chips, !columns
      ? [h('small.muted', t('The columns could not be loaded.')),
        h('button.chip', {type: 'button', onclick: loadColumns}, t('Try again'))]
      : [h('small.muted', columns.length > 0 ? t('Columns') : t('Its columns show here once it has recent records.')),
        columns.map(column => renderColumnChip(column, () => insertColumn(column.name)))]);
  };
  loadColumns();
  panel.append(chips);
  return panel;
}
