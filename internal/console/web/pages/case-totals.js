// Sums the differences of cases by rule. Totals of different rules are never added: their currencies may differ.
import {sumNumbers} from '../lib/chart.js';
import {renderTile} from '../lib/components.js';
import {sumDecimals} from '../lib/decimal.js';
import {h} from '../lib/dom.js';
import {formatNumber, renderAmount} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';

const t = createTranslator({
  '{n} {n|case|cases}': '{n} 个差异单', 'differences of': '差额合计', 'and {n} more {n|rule|rules}': '另有 {n} 条规则',
});

const MAX_RULES_PER_TILE = 3;

/** @param {Api.Case} caseRecord */
export const getCurrentDifference = caseRecord =>
  caseRecord.latest_difference ?? caseRecord.final_difference ?? caseRecord.difference;

/** Sums the absolute differences of each rule. @param {Api.CaseRevision[]} revisions @returns {Api.RuleTotal[]} */
export const sumByRule = revisions => [...Map.groupBy(revisions, ({rule}) => rule)].map(([rule, group]) =>
  ({rule, count: group.length, at_stake: sumDecimals(group.map(({difference}) => difference.replace('-', '')))}));

/** Renders the number of cases, followed by each rule's amount. @param {Api.RuleTotal[]} totals */
export function renderTotals(totals) {
  const count = sumNumbers(totals.map(total => total.count));
  return [
    t('{n} {n|case|cases}', {n: formatNumber(count)}), count > 0 && [' · ', t('differences of'), ' '],
    totals.map(({rule, shadow, at_stake: amount}, index) =>
      [index > 0 && ' · ', renderAmount(amount), totals.length > 1 && ` (${rule}${shadow ? `, ${t('shadow')}` : ''})`]),
  ];
}

/** @param {Api.RuleTotal[]} totals @param {{note?: string, href?: string}} [options] */
export function renderAtStakeTile(totals, options) {
  const openTotals = totals.filter(total => total.count > 0).toSorted((a, b) => b.count - a.count);
  const label = t('At stake'), omittedCount = openTotals.length - MAX_RULES_PER_TILE;
  if (openTotals.length <= 1) return renderTile({label, value: formatNumber(openTotals[0]?.at_stake ?? 0), ...options});
  return renderTile({
    label, ...options, note: omittedCount > 0 && t('and {n} more {n|rule|rules}', {n: omittedCount}),
    value: h('span.by-rule', openTotals.slice(0, MAX_RULES_PER_TILE).map(total =>
      h('span', h('small.muted', total.rule), renderAmount(total.at_stake)))),
  });
}
