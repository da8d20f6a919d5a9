// The list of dead letters, and the dialogs that redrive or discard them.
import {buildUrl, pickValues, postJson} from '../lib/api.js';
import {
  renderCard, renderEmptyState, renderHeading, renderLazyDetails, renderTable, showToast,
} from '../lib/components.js';
import {formatJson} from '../lib/decimal.js';
import {h} from '../lib/dom.js';
import {prependAllOption, renderFilterForm, showDialog} from '../lib/form.js';
import {formatNumber, joinLabels, renderRelativeTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderIcon} from '../lib/icons.js';
import {PAGE_SIZE, renderPagination} from '../lib/pagination.js';
import {renderAsync} from '../lib/polling.js';
import {canModify, getCurrentUser} from '../lib/session.js';

const t = createTranslator({
  'What a stage could not process. Fix the cause, then redrive.': '某个阶段无法处理的记录。先修复原因，再重新投递。',
  'Redrive': '重新投递', 'Redrive all {n}': '重新投递全部 {n} 条',
  'Redrive {n} dead {n|letter|letters}': '重新投递 {n} 条死信',
  'Each is resubmitted to its stage. Any that fail again return to this list.': '每条都会回到所在阶段。再次失败的会回到这个列表。',
  'Redriven: {n}.': '已重新投递 {n} 条。', 'Record': '记录内容',
  'The record was too large to store.': '记录过大，未能保存。', 'No dead letters': '没有死信',
  'This record is shown only to an admin.': '这条记录仅管理员可见。',
  'Columns that no rule reads are shown only to an admin.': '没有规则读取的列仅管理员可见。', 'Discard': '丢弃',
  'Discard all {n}': '丢弃全部 {n} 条', 'Discard {n} dead {n|letter|letters}': '丢弃 {n} 条死信',
  'Discarded: {n}.': '已丢弃 {n} 条。',
  'Each leaves the list without a redrive. Its row stays unchecked until it changes.':
    '每条都将移出列表，不再重新投递。对应的行在再次变更之前不会被核对。',
  'Waiting': '待处理', 'Discarded': '已丢弃', 'Under no key': '不属于任何键', 'Kind': '类型',
  'A record is listed here when an expression fails on it, or a lookup or notification runs out of retries.':
    '表达式求值失败、查询重试用尽或通知放弃投递时，记录会进入这里。',
});

const STAGE_NAMES = ['filter', 'map', 'reread', 'match', 'route', 'group', 'alert'];

/** @param {PageContext} context @param {string} id */
async function renderPayload(context, id) {
  const {record, redacted} = await context.fetchJson('/dead-letters/{id}', {id});
  if (record === undefined) {
    return h('pre', redacted ? t('This record is shown only to an admin.') : t('The record was too large to store.'));
  }
  return h('div', h('pre', formatJson(record)),
    redacted && h('small.muted', t('Columns that no rule reads are shown only to an admin.')));
}

/**
 * @param {PageContext} context
 * @param {object} selection request fields that select `count` dead letters
 * @param {number} count
 */
const showRedriveDialog = (context, selection, count) => showDialog({
  title: t('Redrive {n} dead {n|letter|letters}', {n: formatNumber(count)}), submitLabel: t('Redrive'),
  description: t('Each is resubmitted to its stage. Any that fail again return to this list.'),
  onSubmit: async values => {
    const {redriven} = await postJson('/dead-letters/redrive', {...selection, ...values});
    showToast(t('Redriven: {n}.', {n: formatNumber(redriven)}));
    await context.reload();
  },
});

/** @type {typeof showRedriveDialog} */
const showDiscardDialog = (context, selection, count) => showDialog({
  title: t('Discard {n} dead {n|letter|letters}', {n: formatNumber(count)}), submitLabel: t('Discard'),
  description: t('Each leaves the list without a redrive. Its row stays unchecked until it changes.'),
  fields: [{name: 'reason', label: t('Reason'), rows: 3, required: true}],
  onSubmit: async values => {
    const {discarded} = await postJson('/dead-letters/discard', {...selection, ...values});
    showToast(t('Discarded: {n}.', {n: formatNumber(discarded)}));
    await context.reload();
  },
});

/** @param {PageContext} context */
export default async function renderDeadLettersPage(context) {
  const filter = pickValues(context.query, ['stage', 'rule', 'team', 'keyless']);
  const showsDiscarded = context.query.discarded === 'true';
  const [{items, total, revision}, names, user] = await Promise.all([
    context.fetchJson('/dead-letters',
      {...filter, discarded: showsDiscarded, offset: context.query.offset, limit: PAGE_SIZE}),
    context.fetchJson('/names'), getCurrentUser(),
  ]);
  const allMatching = {...filter, keyless: filter.keyless === 'true', all: true, expected_count: total, revision};
  /** @param {Api.DeadLetter} deadLetter */
  const renderActions = ({id, stage, team}) => canModify(user, team) && h('div.row',
    h('button', {onclick: () => showRedriveDialog(context, {stage, ids: [id]}, 1)}, t('Redrive')),
    h('button', {onclick: () => showDiscardDialog(context, {stage, ids: [id]}, 1)}, t('Discard')));
  /** @param {Api.DeadLetter} deadLetter */
  const renderDiscard = ({discard}) =>
    discard && [discard.reason, h('small.muted', renderRelativeTime(discard.time), ` · ${discard.by}`)];
  return [
    renderHeading(context.title, t('What a stage could not process. Fix the cause, then redrive.'),
      total > 1 && !showsDiscarded && items.every(({team}) => canModify(user, team)) && [
        h('button', {onclick: () => showDiscardDialog(context, allMatching, total)},
          t('Discard all {n}', {n: formatNumber(total)})),
        h('button.primary', {onclick: () => showRedriveDialog(context, allMatching, total)},
          renderIcon('retry'), t('Redrive all {n}', {n: formatNumber(total)})),
      ]),
    renderFilterForm(context, [
      {name: 'stage', label: t('Stage'), options: prependAllOption(STAGE_NAMES)},
      {name: 'rule', label: t('Rule'), options: prependAllOption(names.rules)},
      {name: 'team', label: t('Team'), options: prependAllOption(names.teams)},
      {name: 'keyless', label: t('Kind'), options: prependAllOption([['true', t('Under no key')]])},
      {name: 'discarded', label: t('State'), options: [['', t('Waiting')], ['true', t('Discarded')]]},
    ]),
    renderCard('', total === 0
      ? renderEmptyState('envelope', t('No dead letters'),
        t('A record is listed here when an expression fails on it, or a lookup or notification runs out of retries.'))
      : [renderTable(items, [
        {title: t('Cause'),
          render: ({id, cause}) =>
            [cause, renderLazyDetails(t('Record'), () => renderAsync(() => renderPayload(context, id)))]},
        {title: t('Row'), class: 'desktop-only',
          render: ({row, position}) =>
            [row && h('a.mono', {href: buildUrl('/trace', {key: row})}, row), h('small.muted', position)]},
        {title: t('Rule'), class: 'desktop-only',
          render: ({rule, side, team}) => [rule, h('small.muted', joinLabels(side, team))]},
        {title: t('Stage'), render: ({stage, time}) => [stage, h('small.muted', renderRelativeTime(time))]},
        showsDiscarded ? {title: t('Discarded'), render: renderDiscard}
          : {title: t('Actions'), class: 'fit-content', render: renderActions},
      ]), renderPagination(context, total)]),
  ];
}
