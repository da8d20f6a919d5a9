// JSON parsing, formatting and addition without floating-point rounding, for amounts and 64-bit ids.

/** A JSON number that a float64 may not represent exactly, stored as its source text. */
export class Decimal {
  /** @param {string} text */
  constructor(text) { this.text = text; }
  toString() { return this.text; }
  /** Rounds to a float64. Use it for charts and durations, never for a displayed amount. */
  valueOf() { return Number(this.text); }
}

const STRING_OR_NUMBER = /"[^"\\]*(?:\\.[^"\\]*)*"|-?\d[\d.eE+-]*/g;
const WRAPPER_KEY = '\u0000number';

/** Like JSON.parse, but any number other than an integer of up to 15 digits is a Decimal. @param {string} text */
export function parseJson(text) {
  const wrapped = text.replace(STRING_OR_NUMBER, token =>
    /^("|-?\d{1,15}$)/.test(token) ? token : JSON.stringify({[WRAPPER_KEY]: token}));
  return JSON.parse(wrapped, (_, value) =>
    typeof value?.[WRAPPER_KEY] === 'string' ? new Decimal(value[WRAPPER_KEY]) : value);
}

/** Formats a result of parseJson on one line. @param {unknown} value @returns {string} */
export function formatJson(value) {
  if (Array.isArray(value)) return `[${value.map(formatJson).join(', ')}]`;
  if (value instanceof Decimal) return value.text;
  if (value === null || typeof value !== 'object') return JSON.stringify(value);
  return `{${Object.entries(value).map(([key, member]) => `${JSON.stringify(key)}: ${formatJson(member)}`).join(', ')}}`;
}

/** Returns the exact sum, at the largest scale among `decimals`. @param {string[]} decimals */
export function sumDecimals(decimals) {
  const parts = decimals.map(text => text.split('.'));
  const scale = parts.reduce((maximum, [, fraction = '']) => Math.max(maximum, fraction.length), 0);
  const total = parts.reduce((sum, [integer, fraction = '']) => sum + BigInt(integer + fraction.padEnd(scale, '0')), 0n);
  const digits = String(total).replace('-', '').padStart(scale + 1, '0');
  return (total < 0n ? '-' : '') + (scale ? `${digits.slice(0, -scale)}.${digits.slice(-scale)}` : digits);
}
