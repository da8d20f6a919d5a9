// The dialogs that acknowledge, assign, comment on or accept cases. A request carries the revision of each case that
// its dialog shows, and the API rejects it if any revision is stale.
import {postJson, toError} from '../lib/api.js';
import {renderCaseLink, showToast} from '../lib/components.js';
import {h, replaceContent} from '../lib/dom.js';
import {showDialog} from '../lib/form.js';
import {formatNumber, renderAmount} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {getCurrentDifference, renderTotals, sumByRule} from './case-totals.js';

const t = createTranslator({
  'Acknowledge': '确认', 'Assign': '指派', 'Comment': '评论', 'Accept': '接受', 'Assignee': '负责人',
  'Note, if any': '备注（可选）',
  'Reminders end. A case stays open until its key passes.': '不再提醒。在键通过检查之前，差异单保持未结。',
  'The case closes and its receivers are notified. It reopens if its rows change and it still fails.':
    '差异单按现状关闭，并通知接收方。如果相关行再次变化且仍不通过，它会重新打开。',
  '{action}: {n} {n|case|cases}': '{action}：{n} 个差异单', 'Done for {n} {n|case|cases}.': '已处理 {n} 个差异单。',
  'Nothing was done: {n} {n|case has|cases have} changed since you saw {n|it|them}.': '未执行任何操作：在你查看之后，有 {n} 个差异单发生了变化。',
  'its rows have changed': '相关行已变化', 'and {n} more': '另有 {n} 个', 'Use the current values': '改用当前数据',
});

/** @typedef {{kind: Api.ActionKind, label: string, description?: string, textField: Field}} ActionDefinition */

/** @type {ActionDefinition[]} */
const ACTIONS = [
  {kind: 'acknowledge', label: t('Acknowledge'), textField: {label: t('Note, if any')},
    description: t('Reminders end. A case stays open until its key passes.')},
  {kind: 'assign', label: t('Assign'), textField: {label: t('Assignee'), required: true}},
  {kind: 'comment', label: t('Comment'), textField: {label: t('Comment'), rows: 4, required: true}},
  {kind: 'accept', label: t('Accept'), textField: {label: t('Reason'), rows: 3, required: true},
    description: t('The case closes and its receivers are notified. It reopens if its rows change and it still fails.')},
];
const MAX_LISTED_CHANGES = 8;

/** @param {Api.Case} caseRecord @returns {Api.CaseRevision} */
export const toRevision = caseRecord => ({...caseRecord, difference: getCurrentDifference(caseRecord)});

/** @param {{state: string}} caseRecord */
export const isClosed = ({state}) => state === 'resolved' || state === 'accepted';

/** @param {Api.CaseChange} current @param {Api.CaseRevision} [displayed] */
const renderChange = (current, displayed = current) => h('span', renderCaseLink(current, '_blank'), ': ',
  current.change === 'closed' ? t(current.state)
    : current.difference === displayed.difference ? t('its rows have changed')
      : [renderAmount(displayed.difference), ' → ', h('strong.severity-text.error', renderAmount(current.difference))]);

/** @param {PageContext} context @param {ActionDefinition} action @param {Api.CaseRevision[]} revisions */
function showActionDialog(context, {kind, label, description, textField}, revisions) {
  const targets = new Map(revisions.map(revision => [revision.id, revision]));
  const summary = h('strong.summary', renderTotals(sumByRule(revisions))), changeList = h('span.changes');
  const formatTitle = () => t('{action}: {n} {n|case|cases}', {action: label, n: formatNumber(targets.size)});
  /** Runs on a separate click, so that a second Enter cannot confirm unread amounts. @param {Api.CaseChange[]} changes */
  const applyChanges = changes => {
    const dialog = /** @type {HTMLDialogElement} */ (summary.closest('dialog'));
    for (const current of changes) {
      if (current.change === 'closed') targets.delete(current.id);
      else targets.set(current.id, current);
    }
    if (targets.size === 0) return dialog.close();
    dialog.ariaLabel = formatTitle();
    dialog.querySelector('h2')?.replaceChildren(formatTitle());
    dialog.querySelector('[role=alert]')?.replaceChildren();
    replaceContent(changeList);
    replaceContent(summary, renderTotals(sumByRule([...targets.values()])));
  };
  /** @param {Record<string, string>} values */
  const onSubmit = async values => {
    // A revision is a Unix time in microseconds, which a float64 represents exactly.
    const expectedRevisions = Object.fromEntries([...targets].map(([id, {revision}]) => [id, Number(revision)]));
    try {
      const {items} = await postJson('/actions', {kind, ...values, revisions: expectedRevisions});
      showToast(t('Done for {n} {n|case|cases}.', {n: formatNumber(items.length)}));
    } catch (error) {
      const changes = toError(error).body?.changes;
      if (!changes) throw error;
      const omittedCount = changes.length - MAX_LISTED_CHANGES;
      replaceContent(changeList,
        changes.slice(0, MAX_LISTED_CHANGES).map(current => renderChange(current, targets.get(current.id))),
        omittedCount > 0 && h('span', t('and {n} more', {n: formatNumber(omittedCount)})),
        h('button', {type: 'button', onclick: () => applyChanges(changes)}, t('Use the current values')));
      context.reload();
      throw new Error(t('Nothing was done: {n} {n|case has|cases have} changed since you saw {n|it|them}.',
        {n: formatNumber(changes.length)}), {cause: error});
    }
    await context.reload();
  };
  return showDialog({
    title: formatTitle(), description: [summary, description, changeList], fields: [{name: 'text', ...textField}],
    submitLabel: label, onSubmit,
  });
}

/**
 * Renders a button for each action that applies to any of `revisions`. A closed case accepts only comments.
 * @param {PageContext} context is reloaded after an action
 * @param {Api.CaseRevision[]} revisions
 */
export const renderActionButtons = (context, revisions) => ACTIONS.map(action => {
  const targets = revisions.filter(revision => action.kind === 'comment' || !isClosed(revision));
  const onclick = () => showActionDialog(context, action, targets);
  return targets.length > 0 && h('button', {class: action.kind === 'accept' && 'primary', onclick}, action.label);
});
