// The page of one case: its failed checks, rows, history and notification deliveries.
import {buildUrl} from '../lib/api.js';
import {
  renderBadge, renderBanner, renderCard, renderEmptyState, renderHeading, renderLinkButton, renderProperties,
  renderStateBadge, renderTable,
} from '../lib/components.js';
import {formatJson, sumDecimals} from '../lib/decimal.js';
import {h, replaceContent} from '../lib/dom.js';
import {formatNumber, renderAmount, renderTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderIcon} from '../lib/icons.js';
import {renderPolled} from '../lib/polling.js';
import {canModify, getCurrentUser} from '../lib/session.js';
import {isClosed, renderActionButtons, toRevision} from './case-actions.js';
import {renderSides} from './case-sides.js';
import {getCurrentDifference} from './case-totals.js';
import {showSilenceDialog} from './silences.js';

const t = createTranslator({
  'Silence': '静默', 'Edit the rule': '编辑规则', 'Assignee': '负责人', 'Opened': '开单时间', 'Closed': '关闭时间',
  'Difference at the opening': '开单时的差额', 'Last difference': '最后的差额', 'At the opening': '开单时', 'As of': '截至',
  'a difference of': '差额', 'Left': '左值', 'Right': '右值', 'Failed checks': '未通过的检查',
  'Rows at the opening, compared with now': '开单时的行与当前对比', 'History': '历史', 'Deliveries': '通知投递',
  'Outcome': '结果', 'No notification has been sent': '尚未通知任何人',
  'The team has no receiver, the alert role has not processed the case, or the history has expired.':
    '团队没有接收方、alert 角色尚未处理，或投递历史已过期。',
  'The key began to fail': '键开始不一致', 'The case opened': '差异单开出', 'The case resolved': '差异单已恢复',
  'Its rows changed, and it still fails': '相关行已变化，但仍不通过', '{by} acknowledged it': '{by} 已确认',
  '{by} assigned it to': '{by} 指派给', '{by} commented': '{by} 评论', '{by} accepted it': '{by} 已接受',
  'attempt {n}': '第 {n} 次尝试', 'old fault': '存量差异', 'Loading the current rows…': '正在读取当前数据…',
  'The current rows could not be loaded:': '无法读取当前数据：',
  'This rule has {n} dead {n|letter|letters} without a key, which may include a row that this key lacks.':
    '该规则有 {n} 条不属于任何键的死信，此键缺少的行可能就在其中。',
  'See the dead letters': '查看死信', 'reopened': '回滚后重开',
  'Only the latest changes are compared.': '只对比了最近的变更。',
  'The database could not be queried for rows that this key may lack.': '未能向数据库查询该键可能缺少的行。',
});

const DECIMAL = /^-?\d+(\.\d+)?$/;
const AGGREGATE_CALL = /(\b(?:sum|count)\(\w+(?:\.\w+)?\))/;

/**
 * Evaluates a call such as `sum(pay.amount)`. It returns undefined if `sides` lacks a row or a numeric value.
 * @param {string} call
 * @param {Api.Sides | null} sides
 */
function evaluateAggregate(call, sides) {
  const [aggregate, sideName, field] = call.split(/\W/), side = sides?.[sideName];
  if (aggregate === 'count') return field ? undefined : side?.count;
  const values = (side?.rows ?? []).map(row => formatJson(row.fields?.[field]));
  return values.length === side?.count && values.every(value => DECIMAL.test(value)) ? sumDecimals(values) : undefined;
}

/**
 * Renders `expression` with the value of each aggregate call.
 * @param {string} expression
 * @param {Api.Sides | null} sides
 */
const renderExpression = (expression, sides) => h('div.expression', expression.split(AGGREGATE_CALL).map((text, index) => {
  const value = index % 2 ? evaluateAggregate(text, sides) : undefined;
  if (value === undefined) return text !== '' && h('code', text);
  return h('span.term', h('code', text), h('strong', renderAmount(value)));
}));

/** @param {unknown} value */
const renderOperand = value => value !== undefined &&
  h('strong.operand', typeof value === 'string' && DECIMAL.test(value) ? renderAmount(value) : formatJson(value));

/** @param {string} difference @param {boolean} isFailing */
const renderDifference = (difference, isFailing) =>
  h('strong.operand', {class: isFailing && 'severity-text error'}, renderAmount(difference));

/** @param {Api.FailedCheck} check @param {Api.Sides | null} sides its input, if stored @param {boolean} isFailing */
const renderCheck = (check, sides, isFailing) => h('div.padded',
  check.name !== 'check' && h('h3', check.name), renderExpression(check.expression, sides),
  check.error && renderBanner('error', check.error),
  renderProperties([
    [t('Left'), renderOperand(check.left)], [t('Right'), renderOperand(check.right)],
    [t('Difference'), check.difference && renderDifference(check.difference, isFailing)],
  ]));

/**
 * Renders the current failed checks and, if the case has a later revision, also those from when it opened.
 * @param {Api.Case} caseRecord
 * @param {Child} editLink
 */
function renderCheckCards(caseRecord, editLink) {
  const {checks, sides} = caseRecord, isFailing = caseRecord.state !== 'resolved';
  if (!caseRecord.latest_difference && !caseRecord.final_difference) {
    return renderCard(t('Failed checks'), checks?.map(check => renderCheck(check, sides, isFailing)), editLink);
  }
  const currentChecks = caseRecord.latest_checks?.map(check => renderCheck(check, null, true)) ?? h('div.padded',
    renderProperties([[getDifferenceLabel(caseRecord), renderDifference(getCurrentDifference(caseRecord), isFailing)]]));
  const revisionTime = getRevisionTime(caseRecord);
  return [
    renderCard(t('Failed checks'), currentChecks,
      revisionTime && h('small.muted', t('As of'), ' ', renderTime(revisionTime)), editLink),
    renderCard(t('At the opening'), checks?.map(check => renderCheck(check, sides, false))),
  ];
}

/** @param {Api.Case} caseRecord */
const getDifferenceLabel = ({state}) => state === 'resolved' ? t('Last difference') : t('Difference');

/** @param {Api.Case} caseRecord */
const getRevisionTime = ({revision}) => Number(revision) > 0 ? new Date(Number(revision) / 1000).toISOString() : null;

/** @param {Api.Action} action */
function describeAction({kind, by, difference}) {
  const titles = {
    acknowledge: t('{by} acknowledged it', {by}), assign: t('{by} assigned it to', {by}),
    comment: t('{by} commented', {by}), accept: t('{by} accepted it', {by}),
  };
  return [titles[kind], difference && [' · ', t('a difference of'), ' ', renderAmount(difference)]];
}

/** @param {Api.Case} caseRecord */
function renderHistory(caseRecord) {
  const {state, since, opened, closed, cause, actions = []} = caseRecord, revisionTime = getRevisionTime(caseRecord);
  /** @type {{time: string, title: Child, text?: string, severity?: Severity}[]} */
  const events =
    [{time: since, title: t('The key began to fail')}, {time: opened, title: t('The case opened'), severity: 'error'}];
  if (state === 'resolved' && closed) {
    events.push({time: closed, title: t('The case resolved'), text: cause, severity: 'success'});
  } else if (revisionTime) {
    events.push({time: revisionTime, title: t('Its rows changed, and it still fails'), severity: 'warning'});
  }
  for (const action of actions) events.push({...action, title: describeAction(action), severity: 'info'});
  events.sort((a, b) => Date.parse(a.time) - Date.parse(b.time));
  return h('ol.timeline', events.map(({time, title, text, severity}) => h('li', {class: severity},
    h('div.row.space-between', h('span', title), h('small.muted', renderTime(time))), text && h('p.quote', text))));
}

/** @param {Api.Delivery[]} [deliveries] */
const renderDeliveries = deliveries => !deliveries
  ? renderEmptyState('silence', t('No notification has been sent'),
    t('The team has no receiver, the alert role has not processed the case, or the history has expired.'))
  : renderTable(deliveries, [
    {title: t('Receiver'), render: ({receiver, type}) => [receiver, h('small.muted', type)]},
    {title: t('Outcome'), render: ({outcome, detail, attempts = 0}) => [
      renderStateBadge(outcome),
      (detail || attempts > 1) && h('small.muted', attempts > 1 && `${t('attempt {n}', {n: attempts})} `, detail),
    ]},
    {title: t('Time'), class: 'number', render: ({time}) => h('small.muted', renderTime(time))},
  ]);

/**
 * Renders the stored rows at once, and adds the current ones when they load.
 * @param {PageContext} context
 * @param {Api.Case} caseRecord
 */
function renderRowsCard(context, caseRecord) {
  const container = h('div', renderSides(caseRecord, []));
  const note = h('small.muted', {'aria-busy': true}, t('Loading the current rows…'));
  context.fetchJson('/cases/{id}/present', {id: caseRecord.id}).then(({rows, partial}) => {
    replaceContent(container, renderSides(caseRecord, rows));
    replaceContent(note, partial && t('Only the latest changes are compared.'));
  }, error => replaceContent(note, t('The current rows could not be loaded:'), ' ', error.message))
    .finally(() => { note.ariaBusy = 'false'; });
  return renderCard(t('Rows at the opening, compared with now'), container, note);
}

/** @param {PageContext} context @param {Api.Case} caseRecord @param {Api.Principal | null} user */
function renderCase(context, caseRecord, user) {
  const {id, rule, key, team, difference, closed, keyless_letters: keylessCount, reopen_count: reopenCount} = caseRecord;
  const isModifiable = canModify(user, team), currentDifference = getCurrentDifference(caseRecord);
  const badges = [
    renderStateBadge(caseRecord.state), caseRecord.shadow && renderStateBadge('shadow'),
    caseRecord.initial && renderBadge(t('old fault')), Boolean(reopenCount) && renderBadge(t('reopened')),
  ];
  return [
    renderHeading(key, [badges.map(badge => badge && [badge, ' ']), t('Case'), ' ', h('code', id)],
      renderLinkButton(buildUrl('/trace', {key, rule}), renderIcon('trace'), t('Trace')),
      isModifiable && [
        !isClosed(caseRecord) && h('button', {onclick: () => showSilenceDialog(context, {rule, key, team})}, t('Silence')),
        renderActionButtons(context, [toRevision(caseRecord)]),
      ]),
    caseRecord.unconfirmed &&
      renderBanner('warning', t('The database could not be queried for rows that this key may lack.')),
    keylessCount && renderBanner('warning',
      t('This rule has {n} dead {n|letter|letters} without a key, which may include a row that this key lacks.',
        {n: formatNumber(keylessCount)}),
      ' ', h('a', {href: buildUrl('/dead-letters', {rule, keyless: true})}, t('See the dead letters'))),
    renderCard('', h('div.padded', renderProperties([
      [t('Rule'), h('a', {href: buildUrl('/cases', {rule})}, rule)],
      [t('Team'), team && h('a', {href: buildUrl('/cases', {team})}, team)], [t('Assignee'), caseRecord.assignee],
      [getDifferenceLabel(caseRecord), renderAmount(currentDifference)],
      [t('Difference at the opening'), currentDifference !== difference && renderAmount(difference)],
      [t('Opened'), renderTime(caseRecord.opened)], [t('Closed'), isClosed(caseRecord) && closed && renderTime(closed)],
    ]))),
    renderCheckCards(caseRecord, isModifiable && h('a', {href: buildUrl('/rules/edit', {rule})}, t('Edit the rule'))),
    renderRowsCard(context, caseRecord),
    h('div.columns', renderCard(t('History'), renderHistory(caseRecord)),
      renderCard(t('Deliveries'), renderDeliveries(caseRecord.deliveries))),
  ];
}

/** @param {PageContext} context */
export default function renderCasePage(context) {
  return renderPolled(context, () => Promise.all([context.fetchJson('/cases/{id}', context.params), getCurrentUser()]),
    ([caseRecord, user]) => renderCase(context, caseRecord, user), {onlyOnChange: true});
}
