// The list of cases, with filters, bulk actions and CSV export.
import {API_PREFIX, buildUrl, pickValues, toError} from '../lib/api.js';
import {
  renderBanner, renderCard, renderCaseLink, renderEmptyState, renderHeading, renderLinkButton, renderStateBadge,
  renderTable,
} from '../lib/components.js';
import {h, replaceContent} from '../lib/dom.js';
import {prependAllOption, renderFilterForm} from '../lib/form.js';
import {formatNumber, renderAmount, renderRelativeTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderIcon} from '../lib/icons.js';
import {PAGE_SIZE, renderPagination} from '../lib/pagination.js';
import {getCurrentQuery} from '../lib/router.js';
import {canModify, getCurrentUser} from '../lib/session.js';
import {renderActionButtons, toRevision} from './case-actions.js';
import {getCurrentDifference, renderTotals, sumByRule} from './case-totals.js';

const t = createTranslator({
  'Keys whose rows disagreed for the whole grace period.': '在整个宽限期内各方数据都不一致的键。', 'Export CSV': '导出 CSV',
  'Not closed': '未结', 'Assignee': '负责人', 'At least': '差额下限', 'At most': '差额上限', 'Newer than': '晚于',
  'Older than': '早于', 'Order': '排序', 'Newest': '最新', 'Oldest': '最早', 'Largest': '差额最大',
  'Failed checks': '未通过的检查', 'Opened': '开单时间', 'Hidden': '不显示', 'Only those': '仅显示', 'Included': '包含',
  'Selected:': '已选：', 'Select all {n}': '选择全部 {n} 个', 'Select this page': '选择本页', 'Select {key}': '选择 {key}',
  'No case matches these filters': '没有符合筛选条件的差异单', 'No open cases': '没有未结差异单',
  'A case opens when a key fails its rule for the whole grace period.': '某个键在整个宽限期内都不满足规则时，会开出差异单。',
  'Show closed cases too': '同时显示已结差异单',
});

const FILTER_NAMES = [
  'state', 'rule', 'team', 'key', 'assignee', 'min-amount', 'max-amount', 'newer-than', 'older-than', 'shadow',
];
const MAX_OFFSET = 10_000;
// An action's response has one entry per case. Larger selections need the command line.
const MAX_SELECTION_SIZE = 50_000;

/** Unlike the API, the page excludes shadow cases by default. @param {Record<string, string>} query */
const parseFilter = query => ({shadow: 'false', ...pickValues(query, FILTER_NAMES)});

/**
 * Creates the table's checkbox column, and the toolbar with the actions for the selected cases.
 * @param {PageContext} context
 * @param {Api.CasePage} page
 * @param {Api.Principal | null} user
 * @param {Child} shadowLink
 */
function createSelection(context, page, user, shadowLink) {
  const toolbar = h('header');
  /** @type {Map<Api.Case, HTMLInputElement>} */
  const checkboxes = new Map(page.items.filter(item => canModify(user, item.team)).map(item =>
    [item, h('input', {type: 'checkbox', 'aria-label': t('Select {key}', item), onchange: () => updateToolbar()})]));
  const pageCheckbox = h('input', {type: 'checkbox', 'aria-label': t('Select this page'), onchange: () => {
    for (const checkbox of checkboxes.values()) checkbox.checked = pageCheckbox.checked;
    updateToolbar();
  }});
  const listChecked = () => [...checkboxes].filter(([, checkbox]) => checkbox.checked).map(([item]) => toRevision(item));
  // The selection is a snapshot: it excludes cases that open later, and displayed cases keep their displayed revisions.
  const selectAll = async () => {
    toolbar.ariaBusy = 'true';
    try {
      const {items} = await context.fetchJson('/cases/revisions', parseFilter(context.query)), checked = listChecked();
      const revisionsById = new Map([...items, ...checked].map(revision => [revision.id, revision]));
      if (checked.length === checkboxes.size) updateToolbar([...revisionsById.values()]);
    } catch (error) {
      updateToolbar();
      toolbar.append(h('div', {role: 'alert'}, renderBanner('error', toError(error).message)));
    }
    toolbar.ariaBusy = 'false';
  };
  const updateToolbar = (selected = listChecked()) => {
    const count = selected.length;
    pageCheckbox.checked = count >= checkboxes.size;
    pageCheckbox.indeterminate = count > 0 && count < checkboxes.size;
    if (count === 0) return replaceContent(toolbar, h('h2', renderTotals(page.rules)), shadowLink);
    const canSelectAll = count === page.items.length && count < page.total && page.total <= MAX_SELECTION_SIZE;
    replaceContent(toolbar,
      h('div.row', h('h2', t('Selected:'), ' ', renderTotals(sumByRule(selected))),
        canSelectAll && h('button.borderless', {onclick: selectAll}, t('Select all {n}', {n: formatNumber(page.total)}))),
      h('div.row', renderActionButtons(context, selected)));
  };
  updateToolbar();
  /** @type {TableColumn<Api.Case>} */
  const column = {title: checkboxes.size > 0 && pageCheckbox, class: 'fit-content', render: item => checkboxes.get(item)};
  return {toolbar, column};
}

/**
 * @param {PageContext} context
 * @param {Api.CasePage} page
 * @param {Api.Principal | null} user
 * @param {number} hiddenShadowCount
 */
function renderCaseList(context, page, user, hiddenShadowCount) {
  const shadowLink = hiddenShadowCount > 0 &&
    h('a', {href: context.buildUrl({shadow: true, offset: ''})}, t('{n} in shadow', {n: formatNumber(hiddenShadowCount)}));
  if (page.total === 0) {
    return FILTER_NAMES.some(name => context.query[name])
      ? renderEmptyState('search', t('No case matches these filters'), shadowLink,
        renderLinkButton('/cases', t('Clear the filters')))
      : renderEmptyState('check', t('No open cases'), t('A case opens when a key fails its rule for the whole grace period.'),
        shadowLink, renderLinkButton('/cases?state=all', t('Show closed cases too')));
  }
  const {toolbar, column} = createSelection(context, page, user, shadowLink);
  return [toolbar, renderTable(page.items, [
    column,
    {title: t('Key'), class: 'key', render: renderCaseLink},
    {title: t('State'), render: item => [renderStateBadge(item.state), ' ', item.shadow && renderStateBadge('shadow')]},
    {title: t('Difference'), class: 'number', render: item => renderAmount(getCurrentDifference(item))},
    {title: t('Rule'), class: 'desktop-only', render: item => item.rule},
    {title: t('Failed checks'), class: 'desktop-only muted',
      render: item => (item.latest_failed ?? item.failed)?.join(', ')},
    {title: t('Team'), class: 'desktop-only', render: item => item.team},
    {title: t('Assignee'), class: 'desktop-only', render: item => item.assignee},
    {title: t('Opened'), class: 'number desktop-only', render: item => renderRelativeTime(item.opened)},
  ]), renderPagination(context, page.total, MAX_OFFSET)];
}

/** A click on the link can blur a filter field and so change the URL, so the link reads the URL on each click. */
function renderExportLink() {
  const updateHref = () => {
    const query = getCurrentQuery();
    link.href = buildUrl(`${API_PREFIX}/cases.csv`, {...parseFilter(query), sort: query.sort || 'newest'});
  };
  const link =
    h('a.button', {download: true, onfocus: updateHref, onclick: updateHref}, renderIcon('download'), t('Export CSV'));
  updateHref();
  return link;
}

/** @param {PageContext} context */
export default async function renderCasesPage(context) {
  const filter = parseFilter(context.query);
  const [page, hiddenShadowPage, names, user] = await Promise.all([
    context.fetchJson('/cases/page', {...filter, ...pickValues(context.query, ['sort', 'offset']), limit: PAGE_SIZE}),
    filter.shadow === 'false' ? context.fetchJson('/cases/page', {...filter, shadow: true, limit: 0}) : null,
    context.fetchJson('/names'), getCurrentUser(),
  ]);
  return [
    renderHeading(context.title, t('Keys whose rows disagreed for the whole grace period.'), renderExportLink()),
    renderFilterForm(context, [
      {name: 'state', label: t('State'), options: [
        ['', t('Not closed')], ['open', t('open')], ['acknowledged', t('acknowledged')], ['accepted', t('accepted')],
        ['resolved', t('resolved')], ['all', t('All')],
      ]},
      {name: 'rule', label: t('Rule'), options: prependAllOption(names.rules)},
      {name: 'team', label: t('Team'), options: prependAllOption(names.teams)},
      {name: 'key', label: t('Key')},
      {name: 'assignee', label: t('Assignee')},
      {name: 'min-amount', label: t('At least'), placeholder: '0.01', inputmode: 'decimal'},
      {name: 'max-amount', label: t('At most'), placeholder: '100', inputmode: 'decimal'},
      {name: 'newer-than', label: t('Newer than'), placeholder: '7d'},
      {name: 'older-than', label: t('Older than'), placeholder: '2h'},
      {name: 'shadow', label: t('Shadow cases'),
        options: [['', t('Hidden')], ['true', t('Only those')], ['all', t('Included')]]},
      {name: 'sort', label: t('Order'), options: [['', t('Newest')], ['oldest', t('Oldest')], ['largest', t('Largest')]]},
    ]),
    renderCard('', renderCaseList(context, page, user, hiddenShadowPage?.total ?? 0)),
  ];
}
