// The overview page: warnings, totals, the pipeline graph, stage lag and watermarks.
import {buildUrl} from '../lib/api.js';
import {renderBarChart, sumNumbers} from '../lib/chart.js';
import {
  renderBanner, renderCard, renderCaseLink, renderCountTile, renderEmptyState, renderHeading, renderStateBadge,
  renderTable, renderTile,
} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {
  formatCompact, formatDuration, formatNumber, formatPassRate, joinLabels, renderAmount, renderRelativeTime,
} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderPolled} from '../lib/polling.js';
import {getCurrentDifference, renderAtStakeTile} from './case-totals.js';
import {formatWatermarkLag, LAG_WARNING_SECONDS, renderPipelineGraph} from './pipeline-graph.js';
import {formatStepLabels, sumCounts, trimLeadingEmptySteps} from './quality-series.js';

const t = createTranslator({
  'Topology version {n}': '拓扑版本 {n}', 'Pipeline': '流水线', 'Stalled sources': '停滞的数据源',
  'Tripped breakers': '已熔断', 'of {n}': '共 {n} 个', 'in {n} {n|rule|rules}': '涉及 {n} 条规则',
  'sum of open differences': '未结差额之和', 'gate, last 15 minutes': '网关，最近 15 分钟',
  'waiting for a redrive': '等待重新投递', 'Source {name} is stalled.': '数据源 {name} 已停滞。',
  'Its rules give no verdicts until it catches up.': '在它追上之前，相关规则不会给出判定。',
  'The breaker of {rule} has tripped.': '{rule} 的熔断器已熔断。', 'No stage is running.': '没有任何阶段在运行。',
  'Start them with': '启动命令：', 'The state of the breaker of {rule} is unknown.': '{rule} 的熔断器状态未知。',
  'rows are missing': '缺少部分行', 'Bottleneck:': '瓶颈：', 'Latest open cases': '最新的未结差异单',
  'All cases': '全部差异单', 'Opened': '开单时间', 'No open cases': '没有未结差异单',
  'A case opens when a key fails its rule for the whole grace period.': '某个键在整个宽限期内都不满足规则时，会开出差异单。',
  'Records at the gate': '网关记录数', 'Stages': '阶段', 'Workers': '工作进程', 'Partitions': '分区', 'A second': '每秒',
  'Lag': '积压', 'Watermarks': '时钟', '{n} {n|notification|notifications} could not be delivered.': '{n} 条通知未能送达。',
  'Fix the receiver, then redrive.': '请先修复接收方，再重新投递。', 'Name': '名称', 'Kind': '类型', 'Retrying': '待重试',
  'not among the open cases': '不计入未结差异单',
});

const MAX_BANNERS_PER_KIND = 3;

/** @param {string} href @param {string} text */
const renderMoreLink = (href, text) => h('a', {href}, text, ' →');

/** @param {Severity} severity @param {string} title @param {Child} detail @param {string} [href] */
const renderWarning = (severity, title, detail, href) =>
  renderBanner(severity, href ? h('a', {href}, h('strong', title)) : h('strong', title), ' ', detail);

/** @param {Api.Status} status @param {Api.Breaker[]} breakers */
function renderWarnings({sources, stages, bottleneck, pending}, breakers) {
  const stalledSources = sources.filter(source => source.stalled);
  const isBottleneckStalled = stalledSources.some(({name}) => bottleneck?.startsWith(`source ${name}:`));
  const undeliveredCount = stages.find(stage => stage.name === 'alert')?.dead_letters ?? 0;
  const isRunning = stages.some(stage => stage.workers > 0);
  return [
    breakers.filter(({state}) => state === 'tripped').map(({rule, reason}) =>
      renderWarning('error', t('The breaker of {rule} has tripped.', {rule}), reason, '/breakers')),
    breakers.filter(({state}) => state === 'unknown').slice(0, MAX_BANNERS_PER_KIND).map(({rule, cause}) =>
      renderWarning('warning', t('The state of the breaker of {rule} is unknown.', {rule}), cause, '/breakers')),
    stalledSources.slice(0, MAX_BANNERS_PER_KIND).map(({name, notes}) => renderWarning('error',
      t('Source {name} is stalled.', {name}), notes?.join('; ') ?? t('Its rules give no verdicts until it catches up.'))),
    undeliveredCount > 0 && renderWarning('error',
      t('{n} {n|notification|notifications} could not be delivered.', {n: formatNumber(undeliveredCount)}),
      t('Fix the receiver, then redrive.'), '/dead-letters?stage=alert'),
    !isRunning &&
      renderWarning('warning', t('No stage is running.'), [t('Start them with'), ' ', h('code', 'tallygate run')]),
    isRunning && bottleneck && !isBottleneckStalled && renderWarning('warning', t('Bottleneck:'), bottleneck),
    pending?.map(text => renderBanner('info', text)),
  ];
}

/**
 * @param {Api.Status} status
 * @param {Api.Breaker[]} breakers
 * @param {{checked: number[], failed: number[]}} gateCounts
 */
function renderTiles({rules, sources, stages, gate}, breakers, {checked, failed}) {
  const shadowCount = sumNumbers(rules.map(rule => rule.shadow_cases));
  const unverifiableCount = sumNumbers(rules.map(rule => rule.unverifiable_keys));
  const failingRuleCount = rules.filter(rule => rule.open_cases).length;
  return h('div.tiles',
    renderCountTile(t('Open cases'), sumNumbers(rules.map(rule => rule.open_cases)),
      {severity: 'error', href: '/cases', note: t('in {n} {n|rule|rules}', {n: failingRuleCount})}),
    renderAtStakeTile(rules.map(rule => ({rule: rule.name, count: rule.open_cases, at_stake: rule.at_stake})),
      {href: '/cases?sort=largest', note: t('sum of open differences')}),
    shadowCount > 0 &&
      renderCountTile(t('Shadow cases'), shadowCount, {href: '/cases?shadow=true', note: t('not among the open cases')}),
    gate && renderTile({label: t('Pass rate'), value: formatPassRate(sumNumbers(checked), sumNumbers(failed)),
      href: '/quality?since=15m', note: t('gate, last 15 minutes')}),
    renderCountTile(t('Stalled sources'), sources.filter(source => source.stalled).length,
      {severity: 'error', note: t('of {n}', {n: sources.length})}),
    unverifiableCount > 0 && renderCountTile(t('Unverifiable keys'), unverifiableCount,
      {severity: 'warning', href: '/unverifiable', note: t('rows are missing')}),
    renderCountTile(t('Dead letters'), sumNumbers(stages.map(stage => stage.dead_letters)),
      {severity: 'warning', href: '/dead-letters', note: t('waiting for a redrive')}),
    renderCountTile(t('Tripped breakers'), breakers.filter(({state}) => state === 'tripped').length,
      {severity: 'error', href: '/breakers', note: t('of {n}', {n: breakers.length})}));
}

/** @param {Api.CasePage} page */
const renderLatestCases = page => renderCard(t('Latest open cases'), page.total === 0
  ? renderEmptyState('check', t('No open cases'), t('A case opens when a key fails its rule for the whole grace period.'))
  : renderTable(page.items, [
    {title: t('Key'), class: 'key', render: renderCaseLink},
    {title: t('Rule'), render: item => item.rule},
    {title: t('Difference'), class: 'number', render: item => renderAmount(getCurrentDifference(item))},
    {title: t('Opened'), class: 'number desktop-only', render: item => renderRelativeTime(item.opened)},
  ]), renderMoreLink('/cases', t('All cases')));

/** @param {Api.StageStatus[]} stages */
const renderStages = stages => renderCard(t('Stages'), renderTable(stages, [
  {title: t('Stage'), render: stage => [stage.name, ' ', stage.paused && renderStateBadge('paused')]},
  {title: t('Workers'), class: 'number', render: stage => stage.workers},
  {title: t('Partitions'), class: 'number desktop-only', render: stage => stage.partitions},
  {title: t('A second'), class: 'number', render: stage => formatCompact(Number(stage.per_second))},
  {title: t('Lag'), class: 'number', render: ({lag, behind_seconds: lagSeconds}) =>
    joinLabels(formatNumber(lag), Number(lagSeconds) >= LAG_WARNING_SECONDS && formatDuration(Number(lagSeconds)))},
  {title: t('Retrying'), class: 'number desktop-only', render: stage => formatNumber(stage.waiting)},
]));

/** @param {(Api.SourceStatus | Api.RuleStatus)[]} statuses */
const renderWatermarks = statuses => renderCard(t('Watermarks'), renderTable(statuses, [
  {title: t('Name'), render: status => [
    'kind' in status ? status.name : h('a', {href: buildUrl('/cases', {rule: status.name})}, status.name),
    status.notes && h('small.muted', status.notes.join('; ')),
  ]},
  {title: t('Kind'), render: status => h('span.muted', 'kind' in status ? t('Source') : t('Rule'))},
  {title: t('Watermark'), class: 'number', render: ({stalled, clock}) =>
    [stalled && renderStateBadge('stalled'), ' ', h('span', {title: clock}, formatWatermarkLag(clock))]},
]));

/** @param {PageContext} context */
export default function renderOverviewPage(context) {
  return renderPolled(context, () => Promise.all([
    context.fetchJson('/status'), context.fetchJson('/breakers'),
    context.fetchJson('/quality', {since: '15m'}).then(trimLeadingEmptySteps), context.fetchJson('/cases/page', {limit: 5}),
  ]), ([status, {items: breakers}, quality, casePage]) => {
    const gateCounts = sumCounts(quality.series.filter(series => !series.rule), quality.steps);
    const {checked, failed} = gateCounts, hasRules = status.rules.length > 0;
    const gateChart = {title: t('Records at the gate'), labels: formatStepLabels(quality), series: [
      {name: t('failed'), values: failed, color: 'var(--series-error)'},
      {name: t('passed'), values: checked.map((count, step) => count - failed[step]), color: 'var(--series-0)'},
    ]};
    return [
      renderHeading(context.title, '', h('span.muted', t('Topology version {n}', {n: status.version}))),
      renderWarnings(status, breakers),
      renderTiles(status, breakers, gateCounts),
      renderCard(t('Pipeline'), renderPipelineGraph(status)),
      h('div.columns', hasRules && renderLatestCases(casePage),
        status.gate &&
          renderCard(gateChart.title, renderBarChart(gateChart), renderMoreLink('/quality', t('Data quality')))),
      h('div.columns', renderStages(status.stages), hasRules && renderWatermarks([...status.sources, ...status.rules])),
    ];
  });
}
