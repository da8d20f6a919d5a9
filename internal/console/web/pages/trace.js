// The trace page: every stage's events for one key or row.
import {buildUrl, pickValues} from '../lib/api.js';
import {renderBadge, renderBanner, renderCard, renderEmptyState, renderHeading} from '../lib/components.js';
import {formatJson} from '../lib/decimal.js';
import {h} from '../lib/dom.js';
import {prependAllOption, renderFilterForm} from '../lib/form.js';
import {joinLabels, renderTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderAsync} from '../lib/polling.js';
import {renderRecord} from '../lib/record.js';

const t = createTranslator({
  'What every stage did with one order or one row.': '一个订单或一行数据在各阶段的处理经过。',
  "Order number, or a table's primary key": '订单号或表的主键', 'Search the sources': '搜索数据源', 'Quickly': '快速',
  'All of the last hour': '最近 1 小时的全部', 'All of the last day': '最近 1 天的全部',
  'All of the last week': '最近 7 天的全部', 'Follow one order': '追踪一个订单',
  'No events were found for this key': '没有找到这个键',
  'Enter a key to see its changes, filter results, verdicts and notifications.':
    '输入一个键，查看它的每次变更、各过滤条件的决定，以及判定与通知。',
  'The key must match exactly. If every filter dropped its rows, search the sources over a longer period.':
    '键必须完全一致。如果它的行都被过滤掉了，请在更长的时间范围内搜索数据源。',
  '{n} {n|event|events}': '{n} 个事件', 'Open the case': '查看差异单', 'change': '变更', 'filtered': '已过滤',
  'lookup': '查询', 'log': '日志', 'mapped': '已映射', 'withdrawn': '已撤出', 'waiting': '等待重试', 'dead-letter': '死信',
  'verdict': '判定', 'opened': '开单', 'action': '操作', 'notice': '通知',
});

/** @type {Record<string, Severity | undefined>} */
const EVENT_SEVERITIES = {
  change: 'info', passed: 'success', resolved: 'success', filtered: 'warning', withdrawn: 'warning', waiting: 'warning',
  unverifiable: 'warning', failed: 'error', 'dead-letter': 'error', opened: 'error',
};

/** @param {Api.TraceEvent} event its `kind` determines the type of its `data` */
function renderEventData({kind, data}) {
  if (data == null) return null;
  if (kind === 'opened') return /** @type {Api.FailedCheck[]} */ (data).map(check => h('div', h('code', check.expression)));
  if (data.constructor !== Object) return h('code', formatJson(data));
  const {after = null, before} = /** @type {{after?: Api.Fields, before?: Api.Fields}} */ (data);
  return kind === 'change' ? renderRecord(after, before) : renderRecord(/** @type {Api.Fields} */ (data));
}

/** @param {Api.TraceEvent} event */
function renderEvent(event) {
  const severity = EVENT_SEVERITIES[event.kind], isRowChange = event.kind === 'change';
  return h('li', {class: `${severity ?? ''} ${isRowChange ? 'row-change' : ''}`}, h('div.event',
    h('div.row', h('span.stage.muted', event.stage), renderBadge(t(event.kind), severity)),
    h('div.stack',
      h('p', event.text,
        event.kind === 'opened' && [' · ', h('a', {href: buildUrl('/cases/{id}', {id: event.case})}, t('Open the case'))]),
      renderEventData(event),
      h('small.muted', isRowChange ? joinLabels(event.source, event.position)
        : joinLabels(event.rule, event.side, event.stage === 'map' && event.row))),
    h('small.muted', renderTime(event.time, true))));
}

/** @param {PageContext} context */
async function renderTrace(context) {
  const {key, events, notes} = await context.fetchJson('/trace', pickValues(context.query, ['key', 'rule', 'since']));
  return h('div.stack', notes.map(note => renderBanner('info', note)), events.length === 0
    ? renderCard('', renderEmptyState('search', t('No events were found for this key'),
      t('The key must match exactly. If every filter dropped its rows, search the sources over a longer period.')))
    : renderCard(key, h('ol.timeline', events.map(renderEvent)),
      h('span.muted', t('{n} {n|event|events}', {n: events.length}))));
}

/** @param {PageContext} context */
export default async function renderTracePage(context) {
  const names = await context.fetchJson('/names');
  return [
    renderHeading(context.title, t('What every stage did with one order or one row.')),
    renderFilterForm(context, [
      {name: 'key', label: t("Order number, or a table's primary key"), type: 'search'},
      {name: 'rule', label: t('Rule'), options: prependAllOption(names.rules)},
      {name: 'since', label: t('Search the sources'), options: [
        ['', t('Quickly')], ['1h', t('All of the last hour')], ['1d', t('All of the last day')],
        ['7d', t('All of the last week')],
      ]},
    ]),
    context.query.key ? renderAsync(() => renderTrace(context)) : renderCard('', renderEmptyState('trace',
      t('Follow one order'),
      t('Enter a key to see its changes, filter results, verdicts and notifications.'))),
  ];
}
