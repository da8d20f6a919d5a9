// Time series charts with equal time steps. They fill their card, and the arrow keys move the tooltip.
import {createSvgElement, h, replaceContent} from './dom.js';
import {formatCompact, formatNumber} from './format.js';
import {createTranslator} from './i18n.js';

const t = createTranslator({'Nothing in this period': '这段时间没有数据', 'Others': '其他'});

const COLOR_COUNT = 6;

/** @param {ChartSeries} series @param {number} index */
const getSeriesColor = (series, index) => series.color ?? `var(--series-${index % COLOR_COUNT})`;

/** @type {(values: (number | null)[]) => number} */
export const sumNumbers = values => values.reduce((/** @type {number} */ sum, value) => sum + (value ?? 0), 0);

/** Returns the element-wise sum of `valueLists`. @param {(number | null)[][]} valueLists @param {number} stepCount */
export const sumSeries = (valueLists, stepCount) =>
  Array.from({length: stepCount}, (_, step) => sumNumbers(valueLists.map(values => values[step])));

/** Returns the COLOR_COUNT largest series. Any excess is summed into the last one. @param {ChartSeries[]} allSeries */
export function selectTopSeries(allSeries) {
  const sorted = allSeries.toSorted((a, b) => sumNumbers(b.values) - sumNumbers(a.values));
  if (sorted.length <= COLOR_COUNT) return sorted;
  const excess = sorted.splice(COLOR_COUNT - 1).map(series => series.values);
  return [...sorted, {name: t('Others'), values: sumSeries(excess, excess[0].length)}];
}

/** Returns a round tick interval such that four intervals cover `range`. @param {number} range */
function getTickInterval(range) {
  const magnitude = 10 ** Math.floor(Math.log10(range / 4));
  return magnitude * ([1, 2, 3, 5].find(factor => factor * magnitude * 4 >= range) ?? 10);
}

/**
 * Renders the axes, tooltip and legend around `shapes`.
 * @param {Chart} chart
 * @param {string[]} ticks
 * @param {Child} shapes
 */
function renderChart({title, labels, series: allSeries}, ticks, shapes) {
  const stepPercent = 100 / labels.length, labelInterval = Math.ceil(labels.length / 5);
  const cursor = h('div.cursor', {hidden: true, style: {width: `${stepPercent}%`}});
  const tooltip = h('div.tooltip', {hidden: true, role: 'status'});
  /** @param {number} index */
  const renderSwatch = index => h('i.swatch', {style: {background: getSeriesColor(allSeries[index], index)}});
  let selectedStep = labels.length - 1;
  /** @param {number} step */
  const showTooltip = step => {
    selectedStep = Math.max(0, Math.min(labels.length - 1, step));
    const leftPercent = selectedStep * stepPercent;
    cursor.style.left = `${leftPercent}%`;
    tooltip.style.inset = leftPercent < 50
      ? `0 auto auto calc(${leftPercent + stepPercent}% + 8px)` : `0 calc(${100 - leftPercent}% + 8px) auto auto`;
    replaceContent(tooltip, h('strong', labels[selectedStep]), allSeries.map(({name, values, tooltips}, index) =>
      h('div', renderSwatch(index), h('span', name),
        tooltips?.[selectedStep] ?? formatNumber(values[selectedStep] ?? '–'))));
    cursor.hidden = tooltip.hidden = false;
  };
  const hideTooltip = () => { cursor.hidden = tooltip.hidden = true; };
  /** @type {HTMLElement} */
  const plot = h('div.plot', {
    tabindex: 0, role: 'group', 'aria-label': title,
    onfocus: () => showTooltip(selectedStep), onblur: hideTooltip, onpointerleave: hideTooltip,
    onpointermove: ({clientX}) =>
      showTooltip(Math.floor((clientX - plot.getBoundingClientRect().x) / plot.clientWidth * labels.length)),
    onkeydown: ({key}) => showTooltip(selectedStep + (key === 'ArrowLeft' ? -1 : key === 'ArrowRight' ? 1 : 0)),
  },
  ticks.map((text, index) => h('div.tick', {style: {bottom: `${index * 25}%`}}, h('span', text))),
  labels.map((text, step) => step % labelInterval === labelInterval >> 1 &&
    h('span.x-label', {style: {left: `${(step + .5) * stepPercent}%`}}, text)),
  createSvgElement('svg', {viewBox: `0 0 ${labels.length} 100`, preserveAspectRatio: 'none', 'aria-hidden': true}, shapes),
  cursor, tooltip);
  return h('div.chart', plot, h('div.legend', allSeries.map(({name}, index) => h('span', renderSwatch(index), name))));
}

const renderEmptyChart = () => h('div.chart.no-data.muted', t('Nothing in this period'));

/** Renders a stacked bar chart. @param {Chart} chart */
export function renderBarChart(chart) {
  const maximum = Math.max(...sumSeries(chart.series.map(series => series.values), chart.labels.length));
  if (!maximum) return renderEmptyChart();
  // Series without `tooltips` are counts, whose ticks must be integers.
  const tickInterval = getTickInterval(chart.series.some(series => series.tooltips) ? maximum : Math.max(maximum, 4));
  const stackHeights = chart.labels.map(() => 0);
  const bars = chart.series.map((series, index) => series.values.map((value, step) => {
    if (value === null || value <= 0) return null;
    const height = Math.max(value / tickInterval * 25, .8), style = {fill: getSeriesColor(series, index)};
    stackHeights[step] += height;
    return createSvgElement('rect', {x: step + .14, width: .72, y: 100 - stackHeights[step], height, style});
  }));
  return renderChart(chart, [0, 1, 2, 3, 4].map(index => formatCompact(index * tickInterval)), bars);
}

/** Renders a line chart of percentages, whose y axis ends at 100. @param {Chart} chart */
export function renderPercentageChart(chart) {
  const allValues = chart.series.flatMap(series => series.values).filter(value => value !== null);
  if (allValues.length === 0) return renderEmptyChart();
  const tickInterval = Math.min(25, getTickInterval(Math.max(100 - Math.min(...allValues), .04)));
  const ticks = [4, 3, 2, 1, 0].map(index => `${Number((100 - index * tickInterval).toFixed(2))}%`);
  return renderChart(chart, ticks, chart.series.map((series, index) => {
    const points =
      series.values.map((value, step) => value !== null && `${step + .5} ${(100 - value) / tickInterval * 25}`);
    const line = points.map((point, step) => point ? (points[step - 1] ? 'L' : 'M') + point : '');
    const endpoints = points.map((point, step) => point && !(points[step - 1] && points[step + 1]) ? `M${point}h0` : '');
    const style = {stroke: getSeriesColor(series, index)};
    return [
      createSvgElement('path.line', {style, d: line.join('')}),
      createSvgElement('path.line.endpoints', {style, d: endpoints.join('')}),
    ];
  }));
}

/** @param {number[]} values */
export function renderSparkline(values) {
  const maximum = Math.max(1, ...values), viewBox = `0 0 ${values.length} ${maximum}`;
  return createSvgElement('svg.sparkline', {viewBox, preserveAspectRatio: 'none', 'aria-hidden': true},
    values.map((value, x) => value > 0 && createSvgElement('rect', {x, width: .85, y: maximum - value, height: value})));
}
