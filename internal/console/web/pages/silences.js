// The list of silences, and the dialogs that start or end one.
import {pickValues, postJson} from '../lib/api.js';
import {
  renderBadge, renderCard, renderEmptyState, renderHeading, renderLazyDetails, renderStateBadge, renderTable,
  showToast,
} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {renderFilterForm, showDialog} from '../lib/form.js';
import {renderRelativeTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {renderIcon} from '../lib/icons.js';
import {renderAsync} from '../lib/polling.js';
import {canModify, getCurrentUser} from '../lib/session.js';
import {renderSuppressed} from './suppressed.js';

const t = createTranslator({
  'A silence suppresses notifications. Cases still open, and count towards their breaker.': '静默只拦下通知。差异单照常开出，并计入熔断器。',
  'New silence': '新建静默', 'Start the silence': '开始静默', 'Owner': '归属方', 'For how long': '持续时间',
  'The silence has started.': '静默已开始。',
  'It suppresses the notifications that match all non-empty fields. * matches any text.':
    '符合所有已填字段的通知都会被拦下。* 代表任意文本。',
  'Show': '显示', 'Active only': '生效中的', 'Matchers': '匹配条件', 'Ends': '结束时间', 'End': '结束',
  'End this silence': '结束这条静默', 'The cases that are still open will be reported.': '仍未结的差异单将会发出通知。',
  'The silence has ended.': '静默已结束。', 'ended by {by}': '由 {by} 结束', 'What it suppressed': '拦下的内容',
  'matches nothing': '不匹配任何通知', 'Nothing is silenced': '当前没有静默',
  'Start one for a load test or a known outage, so that nobody is paged for it.': '可以为压测或已知故障新建静默，避免打扰值班人员。',
});

const MATCHER_LABELS = {
  rule: t('Rule'), team: t('Team'), key: t('Key'), source: t('Source'), topic: t('Topic'), field: t('Field'),
  owner: t('Owner'), receiver: t('Receiver'),
};

/** @param {PageContext} context @param {Record<string, string>} [initialMatchers] */
export const showSilenceDialog = (context, initialMatchers = {}) => showDialog({
  title: t('New silence'), submitLabel: t('Start the silence'),
  description: t('It suppresses the notifications that match all non-empty fields. * matches any text.'),
  fields: [
    ...Object.entries(MATCHER_LABELS).map(([name, label]) =>
      ({name, label, value: initialMatchers[name], class: 'half-width'})),
    {name: 'for', label: t('For how long'), value: '2h', required: true},
    {name: 'reason', label: t('Reason'), required: true},
  ],
  onSubmit: async values => {
    const matchers = pickValues(values, Object.keys(MATCHER_LABELS));
    await postJson('/silences', {...pickValues(values, ['for', 'reason', 'by']), matchers});
    showToast(t('The silence has started.'));
    await context.reload();
  },
});

/** @param {Api.Silence} silence */
const isActive = silence => !silence.ended_by && Date.parse(silence.until) > Date.now();

/** @param {PageContext} context @param {string} id */
const loadSuppressed = (context, id) =>
  renderAsync(async () => renderSuppressed((await context.fetchJson('/silences/{id}', {id})).held_back));

/** @param {PageContext} context @param {string} id */
const showEndDialog = (context, id) => showDialog({
  title: t('End this silence'), submitLabel: t('End'),
  description: [t('The cases that are still open will be reported.'), loadSuppressed(context, id)],
  onSubmit: async values => {
    await postJson('/silences/{id}/end', values, {parameters: {id}});
    showToast(t('The silence has ended.'));
    await context.reload();
  },
});

/** @param {PageContext} context */
export default async function renderSilencesPage(context) {
  const [{items}, user] = await Promise.all([context.fetchJson('/silences', {all: context.query.all}), getCurrentUser()]);
  return [
    renderHeading(context.title, t('A silence suppresses notifications. Cases still open, and count towards their breaker.'),
      user?.role !== 'viewer' &&
        h('button.primary', {onclick: () => showSilenceDialog(context)}, renderIcon('plus'), t('New silence'))),
    renderFilterForm(context, [{name: 'all', label: t('Show'), options: [['', t('Active only')], ['true', t('All')]]}]),
    renderCard('', items.length === 0
      ? renderEmptyState('silence', t('Nothing is silenced'),
        t('Start one for a load test or a known outage, so that nobody is paged for it.'))
      : renderTable(items.toReversed(), [
        {title: t('Matchers'), render: ({matchers, unmatchable}) => [
          Object.entries(matchers).map(([label, pattern]) => h('div', h('code', h('span.muted', `${label}=`), pattern))),
          unmatchable && h('small.severity-text.error', unmatchable),
        ]},
        {title: t('State'), class: 'desktop-only', render: silence => silence.unmatchable
          ? renderBadge(t('matches nothing'), 'error') : renderStateBadge(isActive(silence) ? 'active' : 'over')},
        {title: t('Reason'), render: ({id, reason, by, created}) => [
          reason, h('small.muted', by, ' · ', renderRelativeTime(created)),
          renderLazyDetails(t('What it suppressed'), () => loadSuppressed(context, id)),
        ]},
        {title: t('Ends'),
          render: ({until, ended_by: by}) => [renderRelativeTime(until), by && h('small.muted', t('ended by {by}', {by}))]},
        {title: t('Actions'), class: 'fit-content', render: silence => isActive(silence) &&
          canModify(user, silence.matchers.team) &&
            h('button', {onclick: () => showEndDialog(context, silence.id)}, t('End'))},
      ])),
  ];
}
