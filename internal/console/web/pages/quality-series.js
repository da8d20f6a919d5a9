// Converts the time series of GET /quality for charts.
import {sumNumbers, sumSeries} from '../lib/chart.js';
import {formatPassRate, formatTimestamp} from '../lib/format.js';

const MIN_STEP_COUNT = 16;

/**
 * Drops the steps before the first record, so that a new installation's charts are not mostly empty.
 * @param {Api.Quality} quality
 */
export function trimLeadingEmptySteps(quality) {
  const firstStep = sumCounts(quality.series, quality.steps).checked.findIndex(count => count > 0);
  const dropCount = Math.max(0, Math.min(firstStep, quality.steps - MIN_STEP_COUNT));
  return {
    ...quality, steps: quality.steps - dropCount,
    start: new Date(Date.parse(quality.start) + dropCount * quality.step_seconds * 1000).toISOString(),
    series: quality.series.map(series =>
      ({...series, checked: series.checked?.slice(dropCount), failed: series.failed.slice(dropCount)})),
  };
}

/** Returns the checked and failed counts of each step. @param {Api.QualitySeries[]} series @param {number} stepCount */
export const sumCounts = (series, stepCount) => ({
  checked: sumSeries(series.map(({checked = []}) => checked), stepCount),
  failed: sumSeries(series.map(({failed}) => failed), stepCount),
});

/** @param {Api.QualitySeries[]} series */
export const countFailures = series => sumNumbers(series.flatMap(({failed}) => failed));

/** Formats each step's start as hh:mm:ss, hh:mm or MM-DD hh:mm. @param {Api.Quality} quality */
export function formatStepLabels({start, steps: stepCount, step_seconds: stepSeconds}) {
  const [from, to] = stepSeconds < 60 ? [11, 19] : stepSeconds * stepCount <= 26 * 3600 ? [11, 16] : [5, 16];
  return Array.from({length: stepCount}, (_, step) =>
    formatTimestamp(Date.parse(start) + step * stepSeconds * 1000).slice(from, to));
}

/** @param {string} name @param {{checked: number[], failed: number[]}} counts @returns {ChartSeries} */
export const toPassRateSeries = (name, {checked, failed}) => ({
  name,
  values: checked.map((count, step) => count ? 100 * (count - failed[step]) / count : null),
  tooltips: checked.map((count, step) => formatPassRate(count, failed[step])),
});
