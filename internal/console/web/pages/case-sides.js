// Compares the rows that a case stored when it opened with their current values, one column per side.
import {renderBadge} from '../lib/components.js';
import {formatJson} from '../lib/decimal.js';
import {h} from '../lib/dom.js';
import {formatNumber, renderTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderRecord} from '../lib/record.js';

const t = createTranslator({
  '{n} {n|row|rows} at the opening': '开单时 {n} 行', 'No rows': '没有行', 'unchanged': '未变化',
  'changed since': '此后已变化', 'retracted since': '此后已撤出', 'added since': '此后新增', 'and {n} more': '另有 {n} 行',
  'cannot be evaluated now': '现已无法求值', 'added since, and cannot be evaluated': '此后新增，但无法求值',
});

const MAX_ADDED_ROWS = 20;

/** @param {Api.Row} row @param {Child} badge @param {Child} content */
const renderRow = (row, badge, content) => h('div.side-row',
  h('div.row', h('code', row.id), badge), content,
  h('small.muted', renderTime(row.time), row.position && ` · ${row.position}`));

/** @param {Api.Row} stored @param {Api.CurrentRow} [current] */
function renderRowComparison(stored, current) {
  if (!current) return renderRow(stored, '', renderRecord(stored.fields));
  if (current.withdrawn) {
    return renderRow(current, renderBadge(t('retracted since'), 'warning'), renderRecord(null, stored.fields));
  }
  if (!current.fields) {
    return renderRow(current, renderBadge(t('cannot be evaluated now'), 'error'), renderRecord(stored.fields));
  }
  return formatJson(current.fields) === formatJson(stored.fields)
    ? renderRow(stored, renderBadge(t('unchanged')), renderRecord(stored.fields))
    : renderRow(current, renderBadge(t('changed since'), 'warning'), renderRecord(current.fields, stored.fields));
}

/** @param {Api.Row} row */
const renderAddedRow = row => renderRow(row,
  row.fields ? renderBadge(t('added since'), 'success') : renderBadge(t('added since, and cannot be evaluated'), 'error'),
  renderRecord(row.fields, {}));

/** @param {number} count */
const renderOmittedCount = count => count > 0 && h('p.side-row.muted', t('and {n} more', {n: formatNumber(count)}));

/** Returns the entries of `sides` in the order of their first occurrence in `checks`. @param {Api.Case} caseRecord */
function sortSides({checks, sides}) {
  const names = [...(checks ?? []).flatMap(check => check.expression.match(/\w+/g) ?? []), ...Object.keys(sides ?? {})];
  return Object.entries(sides ?? {}).toSorted(([a], [b]) => names.indexOf(a) - names.indexOf(b));
}

/** @param {Api.Case} caseRecord @param {Api.CurrentRow[]} currentRows the latest known change of each row */
export const renderSides = (caseRecord, currentRows) => h('div.sides', sortSides(caseRecord).map(([name, side]) => {
  const storedRows = side.rows ?? [], omittedCount = side.count - storedRows.length;
  const currentById = new Map(currentRows.filter(row => row.side === name).map(row => [row.id, row]));
  // If storedRows is truncated, a row outside it counts as added only if it changed after the case opened.
  const addedRows = [...currentById.values()].filter(row => !row.withdrawn && !storedRows.some(({id}) => id === row.id) &&
    (omittedCount === 0 || Date.parse(row.time) > Date.parse(caseRecord.opened)));
  return h('section.side',
    h('header', h('h3', name), h('small.muted', t('{n} {n|row|rows} at the opening', {n: formatNumber(side.count)}))),
    storedRows.map(row => renderRowComparison(row, currentById.get(row.id))), renderOmittedCount(omittedCount),
    addedRows.slice(0, MAX_ADDED_ROWS).map(renderAddedRow), renderOmittedCount(addedRows.length - MAX_ADDED_ROWS),
    storedRows.length + addedRows.length === 0 && h('p.side-row.muted', t('No rows')));
}));
