// The statistics page: verdicts and cases by day, rule and team.
import {buildUrl} from '../lib/api.js';
import {renderBarChart, renderPercentageChart, sumNumbers} from '../lib/chart.js';
import {
  renderCard, renderCountTile, renderEmptyState, renderHeading, renderTable, renderTile,
} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {renderFilterForm} from '../lib/form.js';
import {formatDuration, formatNumber, formatPassRate} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderAtStakeTile} from './case-totals.js';
import {toPassRateSeries} from './quality-series.js';

const t = createTranslator({
  'Verdicts and cases by day, in UTC.': '按天（UTC）统计的判定与差异单。', '7 days': '7 天', '30 days': '30 天',
  '90 days': '90 天', 'Rows for each': '表格分组', 'Nothing was evaluated in this period': '这段时间没有任何判定',
  'Figures appear as rules give verdicts and the gate checks records.': '规则给出判定、网关检查记录之后，这里会出现数据。',
  'Keys checked': '已判定的键', 'Match rate': '一致率', 'Cases opened': '开出的差异单', 'Cases closed': '关闭的差异单',
  'Still open': '仍未结', 'still open': '仍未结', 'closed since': '已关闭', 'Differences found': '发现的差额',
  'Match and pass rates': '一致率与通过率', 'Median time to close': '关闭耗时中位数', 'Totals': '汇总',
  'Gate records': '网关记录', 'no team': '无团队', 'Rule or topic': '规则或主题',
});

const DAY_MS = 86400_000, MIN_DAY_COUNT = 7, MAX_AGE_DAYS = 400;

/** Lists the UTC dates from `firstDate` through today, extended to at least MIN_DAY_COUNT. @param {string} firstDate */
function listDates(firstDate) {
  const today = Math.floor(Date.now() / DAY_MS);
  const firstDay = Math.max(Math.min(Date.parse(firstDate) / DAY_MS, today - MIN_DAY_COUNT + 1), today - MAX_AGE_DAYS);
  return Array.from({length: today - firstDay + 1},
    (_, index) => new Date((firstDay + index) * DAY_MS).toISOString().slice(0, 10));
}

/** @param {Api.Statistics[]} dailyRows in ascending order of `day` */
function renderCharts(dailyRows) {
  const dates = listDates(dailyRows[0].day ?? ''), labels = dates.map(date => date.slice(5));
  const rows = dates.map(date => dailyRows.find(row => row.day === date)), amounts = rows.map(row => row?.amount ?? '0');
  /** @param {(row: Api.Statistics) => number} getValue */
  const mapDays = getValue => rows.map(row => row ? getValue(row) : 0);
  /** @param {string} title @param {(chart: Chart) => Child} render @param {...ChartSeries} series */
  const renderChartCard = (title, render, ...series) => renderCard(title, render({title, labels, series}));
  return [
    h('div.columns',
      renderChartCard(t('Cases opened'), renderBarChart,
        {name: t('still open'), values: mapDays(row => row.cases_open), color: 'var(--series-error)'},
        {name: t('closed since'), values: mapDays(row => row.cases_opened - row.cases_open), color: 'var(--series-0)'}),
      renderChartCard(t('Cases closed'), renderBarChart,
        {name: t('resolved'), values: mapDays(row => row.cases_resolved), color: 'var(--series-1)'},
        {name: t('accepted'), values: mapDays(row => row.cases_accepted), color: 'var(--series-0)'})),
    h('div.columns',
      renderChartCard(t('Differences found'), renderBarChart,
        {name: t('Difference'), values: amounts.map(Number), tooltips: amounts.map(formatNumber),
          color: 'var(--series-2)'}),
      renderChartCard(t('Match and pass rates'), renderPercentageChart,
        toPassRateSeries(t('Match rate'),
          {checked: mapDays(row => row.keys_checked), failed: mapDays(row => row.keys_checked - row.keys_matched)}),
        toPassRateSeries(t('Pass rate'),
          {checked: mapDays(row => row.gate_checked), failed: mapDays(row => row.gate_failed)}))),
  ];
}

/**
 * Shows a dash if `render` returns a falsy value.
 * @type {(title: string, render: (row: Api.Statistics) => Child, isDesktopOnly?: boolean) => TableColumn<Api.Statistics>}
 */
const createNumberColumn = (title, render, isDesktopOnly) =>
  ({title, class: isDesktopOnly ? 'number desktop-only' : 'number', render: row => render(row) || h('span.muted', '–')});

/** @param {Api.Statistics} row */
const renderRelatedLinks = ({rule, team, keys_unverifiable: unverifiableCount, shadow_cases_opened: shadowCount = 0}) => [
  unverifiableCount > 0 && h('small', h('a', {href: buildUrl('/unverifiable', {rule, team})},
    t('{n} unverifiable', {n: formatNumber(unverifiableCount)}))),
  shadowCount > 0 && h('small', h('a', {href: buildUrl('/cases', {rule, team, state: 'all', shadow: true})},
    t('{n} in shadow', {n: formatNumber(shadowCount)}))),
];

/** @param {Api.Statistics} row */
const renderSubjectLink = ({topic, team, rule}) =>
  h('a', {href: topic ? buildUrl('/quality', {topic, team}) : buildUrl('/cases', {rule, state: 'all'})}, topic || rule);

/** @param {Api.Statistics[]} rows @param {boolean} isByTeam */
const renderTotalsTable = (rows, isByTeam) => renderTable(rows, [
  isByTeam ? {title: t('Team'), render: row => [row.team ?? t('no team'), renderRelatedLinks(row)]}
    : {title: t('Rule or topic'),
      render: row => [renderSubjectLink(row), h('small.muted', row.team), renderRelatedLinks(row)]},
  createNumberColumn(t('Keys checked'), row => row.keys_checked && formatNumber(row.keys_checked), true),
  createNumberColumn(t('Match rate'), row => row.match_rate),
  createNumberColumn(t('Cases opened'), row => row.cases_opened && formatNumber(row.cases_opened), true),
  createNumberColumn(t('Still open'), row => row.cases_open && formatNumber(row.cases_open)),
  createNumberColumn(t('At stake'), row => row.cases_open && formatNumber(row.at_stake), true),
  createNumberColumn(t('Median time to close'),
    ({median_seconds_to_resolve: seconds}) => seconds !== undefined && formatDuration(seconds), true),
  createNumberColumn(t('Gate records'), row => row.gate_checked && formatNumber(row.gate_checked), true),
  createNumberColumn(t('Pass rate'), row => row.gate_pass_rate),
]);

/** @param {PageContext} context */
export default async function renderStatsPage(context) {
  const since = context.query.since || '30d', isByTeam = context.query.by === 'team';
  const [dailyRows, ruleRows, teamRows] = await Promise.all(['day', 'rule,team', ...isByTeam ? ['team'] : []]
    .map(async by => (await context.fetchJson('/stats', {by, since})).items));
  /** @param {Api.StatisticsCounter} counter */
  const sumCounter = counter => sumNumbers(dailyRows.map(row => row[counter]));
  const checkedCount = sumCounter('keys_checked');
  return [
    renderHeading(context.title, t('Verdicts and cases by day, in UTC.')),
    renderFilterForm(context, [
      {name: 'since', label: t('Period'), value: '30d',
        options: [['7d', t('7 days')], ['30d', t('30 days')], ['90d', t('90 days')]]},
      {name: 'by', label: t('Rows for each'), options: [['', t('Rule')], ['team', t('Team')]]},
    ]),
    dailyRows.length === 0 ? renderCard('', renderEmptyState('stats', t('Nothing was evaluated in this period'),
      t('Figures appear as rules give verdicts and the gate checks records.'))) : [
      h('div.tiles',
        renderCountTile(t('Keys checked'), checkedCount),
        renderTile({label: t('Match rate'),
          value: formatPassRate(checkedCount, checkedCount - sumCounter('keys_matched'))}),
        renderCountTile(t('Cases opened'), sumCounter('cases_opened')),
        renderCountTile(t('Still open'), sumCounter('cases_open'), {severity: 'error'}),
        renderCountTile(t('Unverifiable keys'), sumCounter('keys_unverifiable'),
          {severity: 'warning', href: '/unverifiable'}),
        renderAtStakeTile(ruleRows.map(({rule = '', cases_open: count, at_stake}) => ({rule, count, at_stake})))),
      renderCharts(dailyRows),
      renderCard(t('Totals'), renderTotalsTable(isByTeam ? teamRows : ruleRows, isByTeam)),
    ],
  ];
}
