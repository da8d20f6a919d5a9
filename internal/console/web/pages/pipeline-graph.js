// The pipeline graph on the overview page. CSS lays out the nodes; the edges are computed from their positions.
import {buildUrl} from '../lib/api.js';
import {sumNumbers} from '../lib/chart.js';
import {createSvgElement, h, replaceContent} from '../lib/dom.js';
import {formatCompact, formatDuration, formatNumber, renderAmount} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';

const t = createTranslator({
  'not started': '未开始', 'finished': '已读完', '{age} behind': '落后 {age}', 'lag {n}': '积压 {n}',
  'no worker': '没有工作进程', '{n} waiting': '{n} 条待重试', '{n} dead': '{n} 条死信', '{n} open': '{n} 个未结',
  '{n} more': '另有 {n} 个', '/s': '/秒', 'table': '表', 'topic': '主题', 'file': '文件', 'gate': '网关',
});

const MAX_NODES_PER_LAYER = 5;
const YEAR_SECONDS = 365 * 86400;
export const LAG_WARNING_SECONDS = 5;

/** Formats the lag of `watermark`. A finished binlog file sets it far in the future. @param {string} [watermark] */
export function formatWatermarkLag(watermark) {
  if (!watermark) return t('not started');
  const seconds = (Date.now() - Date.parse(watermark)) / 1000;
  return seconds < -YEAR_SECONDS ? t('finished') : t('{age} behind', {age: formatDuration(Math.max(seconds, 0))});
}

/** @param {Api.WatermarkStatus} status */
const renderWatermark = ({stalled, clock}) =>
  h(stalled ? 'small.severity-text' : 'small.muted', stalled && `${t('stalled')} · `, formatWatermarkLag(clock));

/** @param {Api.JsonNumber} perSecond */
const renderRate = perSecond => h('strong.rate', formatCompact(Number(perSecond)), h('small.muted', t('/s')));

/**
 * @param {{name: string, kind?: string, severity?: Severity | false, href?: string | false}} node
 * @param {...Child} lines
 */
const renderNode = ({name, kind, severity, href}, ...lines) => h(href ? 'a.node' : 'div.node', {href, class: severity},
  h('div.name', h('i.dot'), h('b', {title: name}, name), kind && h('small.muted', kind)), lines);

/**
 * Renders one node for all `stages`, with the rate of the first.
 * @param {string} name
 * @param {Api.StageStatus[]} stages
 */
function renderStageNode(name, stages) {
  const [workerCount, lag, waitingCount, deadLetterCount] =
    /** @type {const} */ (['workers', 'lag', 'waiting', 'dead_letters'])
    .map(key => sumNumbers(stages.map(stage => stage[key])));
  const lacksWorkers = workerCount === 0 || stages.some(stage => stage.partitions > 0 && stage.workers === 0);
  const isPaused = stages.some(stage => stage.paused);
  const lagSeconds = Math.max(...stages.map(stage => Number(stage.behind_seconds)));
  const isLagging = lagSeconds >= LAG_WARNING_SECONDS, hasDeadLetters = deadLetterCount > 0;
  const severity = lacksWorkers ? 'error' : isPaused || isLagging || hasDeadLetters ? 'warning' : 'success';
  return renderNode({name, severity, href: hasDeadLetters && '/dead-letters'},
    renderRate(stages[0].per_second),
    h('small.muted', t('lag {n}', {n: formatNumber(lag)}), isLagging && ` · ${formatDuration(lagSeconds)}`),
    waitingCount > 0 && h('small.muted', t('{n} waiting', {n: formatNumber(waitingCount)})),
    [lacksWorkers && t('no worker'), isPaused && t('paused'),
      hasDeadLetters && t('{n} dead', {n: formatNumber(deadLetterCount)})]
      .map(text => text && h('small.severity-text', text)));
}

/** @param {Api.SourceStatus} source */
const renderSourceNode = source => renderNode(
  {name: source.name, kind: t(source.kind), severity: source.stalled ? 'error' : Boolean(source.clock) && 'success'},
  renderWatermark(source));

/** @param {Api.RuleStatus} rule */
function renderRuleNode(rule) {
  const {name, open_cases: openCount, shadow_cases: shadowCount, unverifiable_keys: unverifiableCount} = rule;
  const severity = openCount > 0 || rule.stalled ? 'error' : unverifiableCount > 0 ? 'warning'
    : Boolean(rule.clock) && 'success';
  return renderNode({name, severity, href: buildUrl('/cases', {rule: name, shadow: shadowCount > 0})},
    h('small.cases', t('{n} open', {n: formatNumber(openCount)}), openCount > 0 && [' · ', renderAmount(rule.at_stake)]),
    shadowCount > 0 && h('small.muted', t('{n} in shadow', {n: formatNumber(shadowCount)})),
    unverifiableCount > 0 && h('small.severity-text', t('{n} unverifiable', {n: formatNumber(unverifiableCount)})),
    renderWatermark(rule));
}

/**
 * Renders at most MAX_NODES_PER_LAYER nodes, highest priority first. The last one counts any omitted items.
 * @type {<Item>(items: Item[], getPriority: (item: Item) => number, render: (item: Item) => HTMLElement) => HTMLElement[]}
 */
function renderTopNodes(items, getPriority, render) {
  const sorted = items.toSorted((a, b) => getPriority(b) - getPriority(a));
  if (sorted.length <= MAX_NODES_PER_LAYER) return sorted.map(render);
  const omittedCount = sorted.splice(MAX_NODES_PER_LAYER - 1).length;
  return [...sorted.map(render), renderNode({name: t('{n} more', {n: omittedCount})})];
}

/**
 * Returns the SVG path data of an edge.
 * @param {DOMRect} origin the graph's bounds
 * @param {Element[]} nodes its two ends
 */
function getEdgePath(origin, nodes) {
  const [from, to] = nodes.map(node => node.getBoundingClientRect())
    .map(({x, y, width, height}) => new DOMRect(x - origin.x, y - origin.y, width, height));
  if (to.top >= from.bottom && origin.width < 700) { // On a narrow screen the layers are stacked vertically.
    const fromX = from.x + from.width / 2, toX = to.x + to.width / 2, controlY = to.top - 12;
    return `M${fromX} ${from.bottom}V${to.top - 24}C${fromX} ${controlY} ${toX} ${controlY} ${toX} ${to.top}`;
  }
  const fromY = from.y + from.height / 2, toY = to.y + to.height / 2;
  const curveStartX = Math.max(from.right, to.left - 40), controlX = (curveStartX + to.left) / 2;
  return `M${from.right} ${fromY}H${curveStartX}C${controlX} ${fromY} ${controlX} ${toY} ${to.left} ${toY}`;
}

/** @param {Api.Status} status */
export function renderPipelineGraph({sources, rules, stages, gate}) {
  /** @typedef {{nodes: HTMLElement[], isActive?: boolean}} Layer */
  /** @type {(name: string, ...stageNames: string[]) => Layer} */
  const createStageLayer = (name, ...stageNames) => {
    const layerStages = stageNames.flatMap(stageName => stages.filter(stage => stage.name === stageName));
    return {nodes: [renderStageNode(name, layerStages)], isActive: Number(layerStages[0].per_second) > 0};
  };
  /** @type {Layer[]} */
  const layers = rules.length === 0 ? [] : [
    {nodes: renderTopNodes(sources, source => Number(source.stalled), renderSourceNode)},
    createStageLayer('filter', 'filter'), createStageLayer('map', 'map', 'reread'), createStageLayer('match', 'match'),
    {nodes: renderTopNodes(rules, rule => rule.open_cases + Number(rule.stalled), renderRuleNode)},
  ];
  const alertLayer = createStageLayer('alert', 'route', 'group', 'alert');
  const isGateActive = Number(gate?.per_second) > 0, gateTopics = gate?.topics?.join(', ');
  const gateNode = gate && renderNode({name: t('gate'), severity: isGateActive && 'success', href: '/quality'},
    renderRate(gate.per_second), h('small.muted', {title: gateTopics}, gateTopics));
  const edges = layers.flatMap((layer, index) => {
    const next = layers[index + 1] ?? alertLayer, isActive = next.isActive ?? layer.isActive;
    return layer.nodes.flatMap(from => next.nodes.map(to => ({nodes: [from, to], isActive})));
  }).concat(gateNode ? {nodes: [gateNode, alertLayer.nodes[0]], isActive: isGateActive} : []);

  const edgeContainer = createSvgElement('svg.edges', {'aria-hidden': true});
  const amountLength = Math.max(0, ...rules.map(rule => formatNumber(rule.at_stake).length));
  const graph = h('div.graph',
    {class: layers.length === 0 && 'gate-only', style: {'--amount-width': `${Math.min(amountLength + 2, 32)}ch`}},
    edgeContainer, layers.slice(0, -1).map(layer => h('div.layer', layer.nodes)),
    h('div.layer', layers.at(-1)?.nodes, gateNode), h('div.layer', alertLayer.nodes));
  new ResizeObserver((_, observer) => {
    if (!graph.isConnected) return observer.disconnect();
    const origin = graph.getBoundingClientRect();
    const style = {'animation-delay': `${-performance.now() % 1000}ms`}; // Keeps the animation's phase across renders.
    replaceContent(edgeContainer, edges.map(({nodes, isActive}) =>
      createSvgElement('path', {d: getEdgePath(origin, nodes), class: isActive && 'active', style})));
  }).observe(graph);
  return graph;
}
