// Formats numbers and times for display.
import {h} from './dom.js';
import {language} from './i18n.js';

/** Inserts thousands separators. It edits the text, so no digit is rounded. @param {string | number} value */
export const formatNumber = value => String(value).replace(/\d+/, integer => integer.replace(/\B(?=(\d{3})+$)/g, ','));

/** Renders an amount that never wraps. @param {string | number} amount */
export const renderAmount = amount => h('span.amount', {class: String(amount).length > 10 && 'long'}, formatNumber(amount));

/** Rounds to three significant digits, as in 1.23K, for axes and rates. */
export const formatCompact = new Intl.NumberFormat(language, {notation: 'compact', maximumSignificantDigits: 3}).format;

/** Rounds down, so that 100.00% implies a `failedCount` of 0. @param {number} checkedCount @param {number} failedCount */
export function formatPassRate(checkedCount, failedCount) {
  if (!checkedCount) return '–';
  return `${(Number(BigInt(checkedCount - failedCount) * 10000n / BigInt(checkedCount)) / 100).toFixed(2)}%`;
}

/** Joins the non-empty `labels` with a middle dot. @param {...(string | false | null | undefined)} labels */
export const joinLabels = (...labels) => labels.filter(Boolean).join(' · ');

const TIME_UNITS = /** @type {const} */ ([['day', 86400], ['hour', 3600], ['minute', 60], ['second', 1]]);

/** Converts `seconds` to the largest unit in which its magnitude is at least 1. @param {number} seconds */
function convertToLargestUnit(seconds) {
  const [unit, unitSeconds] = TIME_UNITS.find(([, minimum]) => Math.abs(seconds) >= minimum) ?? TIME_UNITS[3];
  return {unit, value: seconds / unitSeconds};
}

/** @param {number} seconds */
export function formatDuration(seconds) {
  const {unit, value} = convertToLargestUnit(seconds), maximumFractionDigits = value < 10 ? 1 : 0;
  return value.toLocaleString(language, {style: 'unit', unit, unitDisplay: 'narrow', maximumFractionDigits});
}

/** Formats `time` in the browser's time zone. @param {string | number} time @param {boolean} [withMilliseconds] */
export function formatTimestamp(time, withMilliseconds) {
  const date = new Date(time), localDate = new Date(date.getTime() - date.getTimezoneOffset() * 60_000);
  return localDate.toISOString().slice(0, withMilliseconds ? 23 : 19).replace('T', ' ');
}

/** @param {string} time @param {boolean} [withMilliseconds] */
export const renderTime = (time, withMilliseconds) =>
  h('time', {datetime: time, title: time}, formatTimestamp(time, withMilliseconds));

const relativeTimeFormat = new Intl.RelativeTimeFormat(language, {style: 'narrow'});

/** Renders `time` relative to now, as in "5m ago" or "in 2h". @param {string} time */
export function renderRelativeTime(time) {
  const {unit, value} = convertToLargestUnit((Date.parse(time) - Date.now()) / 1000);
  return h('time', {datetime: time, title: formatTimestamp(time)}, relativeTimeFormat.format(Math.trunc(value), unit));
}
