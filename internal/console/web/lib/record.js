import {formatJson} from './decimal.js';
import {h} from './dom.js';

/** @param {Api.Fields | null} [fields] */
const formatValues = fields => new Map(Object.entries(fields ?? {}).map(([name, value]) => [name, formatJson(value)]));

/**
 * Renders a row's fields. Each field that differs from `previousFields` shows its old and new values.
 * @param {Api.Fields | null} fields
 * @param {Api.Fields | null} [previousFields]
 */
export function renderRecord(fields, previousFields) {
  const after = formatValues(fields), before = formatValues(previousFields);
  return h('dl.record', [...new Set([...after.keys(), ...before.keys()])].map(name =>
    h('div', h('dt', name), h('dd', previousFields && before.get(name) !== after.get(name)
      ? [before.has(name) && h('del', before.get(name)), ' ', after.has(name) && h('ins', after.get(name))]
      : after.get(name)))));
}
