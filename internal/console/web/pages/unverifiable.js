// The list of keys that have no verdict because rows are missing.
import {buildUrl, pickValues} from '../lib/api.js';
import {renderCard, renderEmptyState, renderHeading, renderStateBadge, renderTable} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {prependAllOption, renderFilterForm} from '../lib/form.js';
import {formatNumber, renderTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {PAGE_SIZE, renderPagination} from '../lib/pagination.js';

const t = createTranslator({
  'Some rows of these keys are missing, so they neither pass nor open a case.': '这些键缺少部分行，因此既不算通过，也不会开出差异单。',
  'No unverifiable keys': '没有无法核验的键',
  'A key is listed here when its verdict needs rows that are no longer available.': '判定所需的行已无法获取时，键会出现在这里。',
  'Causes': '原因汇总', 'Keys': '键', 'Key count': '键数', 'Since': '开始时间',
});

/** @type {TableColumn<Api.UnverifiableGroup>} */
const RULE_COLUMN = {
  title: t('Rule'),
  render: ({rule, shadow, team}) => [rule, ' ', shadow && renderStateBadge('shadow'), h('small.muted', team)],
};

/** @param {PageContext} context */
export default async function renderUnverifiablePage(context) {
  const [{items, total, causes}, names] = await Promise.all([
    context.fetchJson('/unverifiable', {...pickValues(context.query, ['rule', 'team', 'offset']), limit: PAGE_SIZE}),
    context.fetchJson('/names'),
  ]);
  return [
    renderHeading(context.title, t('Some rows of these keys are missing, so they neither pass nor open a case.')),
    renderFilterForm(context, [
      {name: 'rule', label: t('Rule'), options: prependAllOption(names.rules)},
      {name: 'team', label: t('Team'), options: prependAllOption(names.teams)},
    ]),
    total === 0 ? renderCard('', renderEmptyState('unknown', t('No unverifiable keys'),
      t('A key is listed here when its verdict needs rows that are no longer available.'))) : [
      renderCard(t('Causes'), renderTable(causes, [
        RULE_COLUMN,
        {title: t('Cause'), render: ({cause}) => cause},
        {title: t('Key count'), class: 'number', render: ({count}) => formatNumber(count)},
      ])),
      renderCard(t('Keys'), [renderTable(items, [
        {title: t('Key'), render: ({key, rule}) => h('a.mono', {href: buildUrl('/trace', {key, rule})}, key)},
        RULE_COLUMN,
        {title: t('Cause'), class: 'desktop-only', render: ({cause}) => cause},
        {title: t('Since'), class: 'number', render: ({since}) => h('small.muted', renderTime(since))},
      ]), renderPagination(context, total)]),
    ],
  ];
}
