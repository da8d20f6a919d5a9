import {h} from '../../lib/dom.js';
import {renderForm} from '../../lib/form.js';
import {t} from './translations.js';

/**
 * Renders a form that asks which value to keep for each merge conflict.
 * @param {Api.MergeConflicts} merge from a response with status 409
 * @param {string} oursLabel names the origin of each conflict's `ours`
 * @param {(resolutions: Api.Resolution[]) => void} onResolve
 */
export function renderConflictForm({latest, conflicts}, oursLabel, onResolve) {
  const labels = {ours: oursLabel, theirs: t('Version {number}', {number: latest})};
  return renderForm('form.stack.conflicts',
    values => onResolve(conflicts.map(({path}, index) => ({path, keep: values[`conflict-${index}`]}))),
    h('strong', t('Both changed these settings. Choose the value to keep.')),
    conflicts.map((conflict, index) => h('div.panel', {role: 'radiogroup', 'aria-label': conflict.path.join('.')},
      h('code', conflict.path.join('.')),
      h('div.fields', /** @type {const} */ (['ours', 'theirs']).map(side => h('label',
        h('span.choice', h('input', {type: 'radio', name: `conflict-${index}`, value: side, required: true}), labels[side]),
        conflict[side] ? h('pre', conflict[side]) : h('p.muted', t('Not set'))))))),
    h('div.row.end', h('button.primary', {type: 'submit'}, t('Continue'))));
}
