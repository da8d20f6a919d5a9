// The data quality page: the gate's pass rates, failures and violation samples.
import {buildUrl, pickValues} from '../lib/api.js';
import {renderBarChart, renderPercentageChart, renderSparkline, selectTopSeries, sumNumbers} from '../lib/chart.js';
import {
  renderBadge, renderCard, renderCountTile, renderEmptyState, renderHeading, renderLinkButton, renderStateBadge,
  renderTable, renderTile,
} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {prependAllOption, renderFilterForm} from '../lib/form.js';
import {formatNumber, formatPassRate, joinLabels, renderRelativeTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderAsync} from '../lib/polling.js';
import {countFailures, formatStepLabels, sumCounts, toPassRateSeries, trimLeadingEmptySteps} from './quality-series.js';
import {renderSample} from './violation-sample.js';

const t = createTranslator({
  'What the gate found in the records that producers sent.': '网关对生产者所发记录的检查结果。', '15 minutes': '15 分钟',
  '1 hour': '1 小时', '24 hours': '24 小时', '7 days': '7 天', '30 days': '30 天', 'Failures by': '失败分组',
  'The gate has checked no records in this period': '这段时间网关没有检查任何记录',
  'No topic has gate rules': '没有主题配置网关规则',
  "Choose a longer period, or point a producer's bootstrap address at the gate.": '请选择更长的时间范围，或将生产者的引导地址指向网关。',
  'The gate checks each record as it is produced, and notifies the team that owns it.': '网关在记录写入时逐条检查，并通知其所属团队。',
  'Write a rule': '编写规则', 'no team': '无团队', "The topic's rules": '该主题的规则', 'Checked': '已检查',
  'Failed': '未通过', 'Broken rules': '被违反的规则', 'Pass rate by team': '各团队通过率', 'Failures': '失败次数',
  'Topics and teams': '主题与团队', 'Over time': '趋势', 'No rule was broken': '没有规则被违反',
  'Latest samples': '最新样本', 'Show every rule': '显示全部规则',
  'No failure matches the Field and Rule filters': '没有符合“字段”和“规则”筛选的失败记录', 'Unchecked': '未检查',
  'the rules are too slow': '规则过慢', 'No samples': '没有样本', 'Samples are kept for a week.': '样本保留一周。',
  'and {n} like it': '另有 {n} 条同类记录', 'partition {partition}, offset {offset}': '分区 {partition}，位点 {offset}',
});

// The gate reports the records that it skipped because of slow rules under this rule name.
const UNCHECKED_RULE = '(unchecked)';
const MAX_SAMPLES = 20;

/** @typedef {Api.QualitySeries} Series */

/** @param {{team: string}} item */
const formatTeam = ({team}) => team || t('no team');

/** @param {{field?: string, rule?: string}} item */
const formatRule = ({field, rule = ''}) => field && !rule.includes(field) ? `${field}: ${rule}` : rule;

/** @param {Series[]} series */
const sortByFailures = series => series.toSorted((a, b) => sumNumbers(b.failed) - sumNumbers(a.failed));

const renderNoMatch = () => renderEmptyState('search', t('No failure matches the Field and Rule filters'));

/** @param {Api.Violation} violation */
function renderViolation(violation) {
  const {action, count, message, time, topic, offset, client_id: clientId} = violation;
  const position = offset >= 0 && t('partition {partition}, offset {offset}', violation);
  return h('div.violation', h('div.stack',
    h('div.row', h('code.severity-text.error', formatRule(violation)), action !== 'passed' && renderStateBadge(action),
      count > 1 && renderBadge(t('and {n} like it', {n: formatNumber(count - 1)}))),
    h('p', message),
    h('small.muted', renderRelativeTime(time), ' · ', joinLabels(formatTeam(violation), topic, position, clientId))),
  renderSample(violation));
}

/** @param {PageContext} context @param {Series[]} totals */
const renderTopicTable = (context, totals) => renderTable(sortByFailures(totals), [
  {title: t('Topic'), render: ({topic}) => h('a', {href: context.buildUrl({topic})}, topic)},
  {title: t('Team'), render: ({team}) => team ? h('a', {href: context.buildUrl({team})}, team) : t('no team')},
  {title: t('Checked'), class: 'number desktop-only', render: ({checked = []}) => formatNumber(sumNumbers(checked))},
  {title: t('Failed'), class: 'number desktop-only', render: ({failed}) => formatNumber(sumNumbers(failed))},
  {title: t('Pass rate'), class: 'number',
    render: ({checked = [], failed}) => formatPassRate(sumNumbers(checked), sumNumbers(failed))},
]);

/** @param {PageContext} context @param {Series[]} ruleFailures */
const renderRuleTable = (context, ruleFailures) => renderTable(sortByFailures(ruleFailures), [
  {title: t('Rule'), render: ({topic, team, field, rule}) => [
    h('a.mono', {href: context.buildUrl({topic, team, field, rule})}, formatRule({field, rule})),
    h('small.muted', `${topic} · ${formatTeam({team})}`),
  ]},
  {title: t('Over time'), class: 'desktop-only fit-content', render: ({failed}) => renderSparkline(failed)},
  {title: t('Failed'), class: 'number', render: ({failed}) => formatNumber(sumNumbers(failed))},
]);

/** @param {PageContext} context */
export default async function renderQualityPage(context) {
  const scope = {since: '1h', ...pickValues(context.query, ['since', 'team', 'topic'])};
  const {topic, field, rule, by: groupBy} = context.query, hasRuleFilter = Boolean(field || rule);
  const [quality, names] = await Promise.all([
    context.fetchJson('/quality', scope).then(trimLeadingEmptySteps), context.fetchJson('/names'),
  ]);
  const totals = quality.series.filter(series => !series.rule);
  const ruleFailures = quality.series.filter(series => series.rule && series.rule !== UNCHECKED_RULE);
  const unchecked = quality.series.filter(series => series.rule === UNCHECKED_RULE);
  const filteredFailures = (rule === UNCHECKED_RULE ? unchecked : ruleFailures)
    .filter(series => (!field || series.field === field) && (!rule || series.rule === rule));
  /** @param {'field' | 'rule'} key */
  const listOptions = key => prependAllOption([...new Set(ruleFailures.flatMap(series => series[key] || []))]);
  const topics = new Set([...names.topics.filter(name => !/[*?[]/.test(name)), ...totals.map(series => series.topic)]);
  const header = [
    renderHeading(context.title, t('What the gate found in the records that producers sent.'),
      names.topics.includes(topic) && renderLinkButton(buildUrl('/rules/edit', {topic}), t("The topic's rules"))),
    renderFilterForm(context, [
      {name: 'since', label: t('Period'), value: '1h', options: [
        ['15m', t('15 minutes')], ['1h', t('1 hour')], ['24h', t('24 hours')], ['7d', t('7 days')], ['30d', t('30 days')],
      ]},
      {name: 'team', label: t('Team'), options: prependAllOption(names.teams)},
      {name: 'topic', label: t('Topic'), options: prependAllOption([...topics])},
      {name: 'field', label: t('Field'), options: listOptions('field')},
      {name: 'rule', label: t('Rule'), options: listOptions('rule')},
      {name: 'by', label: t('Failures by'), value: 'rule',
        options: [['rule', t('Rule')], ['team', t('Team')], ['topic', t('Topic')]]},
    ]),
  ];
  if (totals.length === 0) {
    return [header, renderCard('', names.topics.length > 0
      ? renderEmptyState('quality', t('The gate has checked no records in this period'),
        t("Choose a longer period, or point a producer's bootstrap address at the gate."))
      : renderEmptyState('quality', t('No topic has gate rules'),
        t('The gate checks each record as it is produced, and notifies the team that owns it.'),
        renderLinkButton('/rules', t('Write a rule'))))];
  }

  const labels = formatStepLabels(quality);
  const checkedCount = sumNumbers(totals.flatMap(series => series.checked ?? [])), failedCount = countFailures(totals);
  /** @type {(series: Series) => string} */
  const getGroupName = groupBy === 'team' ? formatTeam : groupBy === 'topic' ? series => series.topic : formatRule;
  const failureSeries =
    [...Map.groupBy(getGroupName === formatRule || hasRuleFilter ? filteredFailures : totals, getGroupName)]
    .map(([name, group]) => ({name, values: sumCounts(group, quality.steps).failed}));
  const passRateSeries = [...Map.groupBy(totals, formatTeam)]
    .map(([name, group]) => toPassRateSeries(name, sumCounts(group, quality.steps)));
  const renderClearLink = () => hasRuleFilter &&
    h('a', {href: context.buildUrl({field: '', rule: ''})}, t('Show every rule'));
  const renderSamples = async () => {
    if (filteredFailures.length === 0) return renderNoMatch();
    const limit = Math.min(MAX_SAMPLES, countFailures(filteredFailures));
    const {items} = await context.fetchJson('/violations', {...scope, field, rule, limit});
    if (items.length === 0) return renderEmptyState('search', t('No samples'), t('Samples are kept for a week.'));
    return items.map(renderViolation);
  };
  return [
    header,
    h('div.tiles',
      renderTile({label: t('Pass rate'), value: formatPassRate(checkedCount, failedCount),
        severity: failedCount === 0 && 'success'}),
      renderCountTile(t('Checked'), checkedCount), renderCountTile(t('Failed'), failedCount, {severity: 'error'}),
      renderCountTile(t('Broken rules'), new Set(ruleFailures.map(series => `${series.topic} ${formatRule(series)}`)).size),
      unchecked.length > 0 && renderCountTile(t('Unchecked'), countFailures(unchecked),
        {severity: 'warning', note: t('the rules are too slow'),
          href: context.buildUrl({field: '', rule: UNCHECKED_RULE})})),
    h('div.columns',
      renderCard(t('Pass rate by team'),
        renderPercentageChart({title: t('Pass rate by team'), labels, series: passRateSeries})),
      renderCard(t('Failures'), hasRuleFilter && filteredFailures.length === 0 ? renderNoMatch()
        : renderBarChart({title: t('Failures'), labels, series: selectTopSeries(failureSeries)}), renderClearLink())),
    h('div.columns',
      renderCard(t('Topics and teams'), renderTopicTable(context, totals)),
      renderCard(t('Broken rules'), ruleFailures.length === 0
        ? renderEmptyState('check', t('No rule was broken')) : renderRuleTable(context, ruleFailures))),
    ruleFailures.length + filteredFailures.length > 0 &&
      renderCard(t('Latest samples'), renderAsync(renderSamples), renderClearLink()),
  ];
}
