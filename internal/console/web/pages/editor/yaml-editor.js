// The YAML editor: a transparent textarea over a syntax-highlighted copy of its lines.
import {h, replaceContent} from '../../lib/dom.js';
import {t} from './translations.js';

// The name of the matching group is the token's CSS class.
const TOKEN = new RegExp([
  /(?<comment>(?:^|\s)#.*)/,
  /(?<key>(?<=^\s*|[{,]\s*|- )[^\s"'#{}[\],:][^{}[\],:#]*(?=:(?:\s|$)))/,
  /(?<string>"(?:[^"\\]|\\.)*"|'[^']*')/,
].map(pattern => pattern.source).join('|'), 'g');
const MAX_HIGHLIGHTED_LENGTH = 500;

/** @param {string} text */
function highlightSyntax(text) {
  const spans = [];
  let offset = 0;
  for (const {0: token, index, groups = {}} of text.length > MAX_HIGHLIGHTED_LENGTH ? [] : text.matchAll(TOKEN)) {
    spans.push(text.slice(offset, index), h('span', {class: Object.keys(groups).find(name => groups[name])}, token));
    offset = index + token.length;
  }
  return [spans, text.slice(offset)];
}

/** Converts a 1-based column in code points to a UTF-16 index. @param {string} text @param {number} column */
const toStringIndex = (text, column) => Array.from(text).slice(0, column - 1).join('').length;

/** @typedef {[text: string, errorColumn: number | undefined, isInEntry: boolean]} Line */

/** @param {Line} line */
function renderLine([text, errorColumn, isInEntry]) {
  if (!errorColumn) return h('div', {class: isInEntry && 'current-entry'}, highlightSyntax(text));
  const start = toStringIndex(text, errorColumn), token = text.slice(start).match(/^\s*[^\s,}]*/)?.[0] ?? '';
  return h('div.invalid', {class: isInEntry && 'current-entry'},
    highlightSyntax(text.slice(0, start)), h('u', token), highlightSyntax(text.slice(start + token.length)));
}

/**
 * Replaces only the range that differs, which preserves the caret.
 * @param {HTMLTextAreaElement} textarea
 * @param {string} value
 */
function patchValue(textarea, value) {
  const previous = textarea.value, maxCommonLength = Math.min(previous.length, value.length);
  let prefixLength = 0, suffixLength = 0;
  while (prefixLength < maxCommonLength && previous[prefixLength] === value[prefixLength]) prefixLength++;
  while (prefixLength + suffixLength < maxCommonLength && previous.at(-1 - suffixLength) === value.at(-1 - suffixLength)) {
    suffixLength++;
  }
  const replacement = value.slice(prefixLength, value.length - suffixLength);
  textarea.setRangeText(replacement, prefixLength, previous.length - suffixLength, 'preserve');
}

/** @param {Draft} draft @param {boolean} isReadOnly */
export function createYamlEditor(draft, isReadOnly) {
  const lineContainer = h('div.lines', {'aria-hidden': true}), diagnosticList = h('div.diagnostic-list', {role: 'status'});
  const lineEnding = draft.text.includes('\r\n') ? '\r\n' : '\n';
  /** @type {Line[]} */
  let renderedLines = [];
  let renderedDiagnosticsJson = '';
  const updateLines = () => {
    const errorColumns = new Map(draft.errors.map(({line, column}) => [line, column])), [first, last] = draft.entryLines;
    /** @type {Line[]} */
    const lines = textarea.value.split('\n').map((text, index) =>
      [text, errorColumns.get(index + 1), index + 1 >= first && index + 1 <= last]);
    for (const [index, line] of lines.entries()) {
      const rendered = renderedLines[index];
      if (!rendered) lineContainer.append(renderLine(line));
      else if (line.some((value, i) => value !== rendered[i])) lineContainer.children[index].replaceWith(renderLine(line));
    }
    while (lineContainer.children.length > lines.length) lineContainer.lastChild?.remove();
    renderedLines = lines;
  };
  /** @param {KeyboardEvent} event */
  const indentNewLine = event => {
    if (event.key !== 'Enter' || event.isComposing || isReadOnly) return;
    event.preventDefault();
    const currentLine = textarea.value.slice(0, textarea.selectionStart).split('\n').at(-1);
    // execCommand is deprecated, but it is the only way to insert text that preserves the undo history.
    document.execCommand('insertText', false, `\n${currentLine?.match(/^ */)?.[0]}`);
  };
  const textarea = h('textarea#yaml', {
    'aria-label': 'topology.yaml', spellcheck: 'false', autocapitalize: 'none', readonly: isReadOnly,
    onkeydown: indentNewLine,
  });
  textarea.addEventListener('input', () => draft.setText(textarea.value.replaceAll('\n', lineEnding)));
  const viewport = h('div.code', h('div.code-layers', lineContainer, textarea));
  /** @param {number} lineNumber */
  const scrollToLine = lineNumber => {
    const line = lineContainer.children[lineNumber - 1];
    viewport.scrollTop = line instanceof HTMLElement ? line.offsetTop - 60 : 0;
  };
  /** @param {Api.Diagnostic} diagnostic */
  const moveCaretTo = ({line, column}) => {
    const lines = textarea.value.split('\n').slice(0, line), lastLine = lines.at(-1) ?? '';
    const index = lines.join('\n').length - lastLine.length + toStringIndex(lastLine, column);
    textarea.setSelectionRange(index, index);
    textarea.focus({preventScroll: true});
    scrollToLine(line);
  };
  /** @param {Api.Diagnostic} diagnostic */
  const renderDiagnostic = diagnostic => h('button.borderless',
    {type: 'button', class: draft.errors.includes(diagnostic) ? 'error' : 'warning',
      onclick: () => moveCaretTo(diagnostic)},
    h('code', `${diagnostic.line}:${diagnostic.column}`), diagnostic.message);
  return {
    element: [viewport, diagnosticList],
    scrollToEntry: () => scrollToLine(draft.entryLines[0]),
    update() {
      const text = draft.text.replaceAll('\r\n', '\n'), diagnostics = [...draft.errors, ...draft.warnings];
      if (textarea.value !== text) patchValue(textarea, text);
      updateLines();
      if (JSON.stringify(diagnostics) === renderedDiagnosticsJson) return;
      renderedDiagnosticsJson = JSON.stringify(diagnostics);
      replaceContent(diagnosticList,
        diagnostics.length === 0 ? h('p.severity-text.success', t('No errors')) : diagnostics.map(renderDiagnostic));
    },
  };
}
