// The list of circuit breakers, and the dialog that resets one.
import {buildUrl, postJson} from '../lib/api.js';
import {
  renderCard, renderEmptyState, renderHeading, renderStateBadge, renderTable, showToast,
} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {showDialog} from '../lib/form.js';
import {formatNumber, renderRelativeTime, renderTime} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';
import {canModify, getCurrentUser} from '../lib/session.js';

const t = createTranslator({
  'A breaker signals a payout service to stop when open cases exceed a threshold. It must be reset manually.':
    '差异过多时，熔断器通知出款服务停止。只有人工操作才能复位。',
  'No rule has a breaker': '没有规则配置熔断器', 'Add one to a rule in the topology:': '在拓扑文件中为规则添加：',
  'Cases at the trip': '熔断时的差异单', 'Amount at the trip': '熔断时的金额', 'Last change': '最近变化', 'Reset': '复位',
  'Reset the breaker of {rule}': '复位 {rule} 的熔断器',
  'Payouts may resume. If the open cases still exceed a threshold, the next case trips it again.':
    '出款可以继续。如果未结差异单仍超过上限，下一个差异单会再次触发熔断。',
  'The breaker has been reset.': '熔断器已复位。',
});

/**
 * Resets only the trip that is shown: after a newer one, the API returns 409.
 * @param {PageContext} context
 * @param {Api.Breaker} breaker
 */
const showResetDialog = (context, {rule, trip, time, reason}) => showDialog({
  title: t('Reset the breaker of {rule}', {rule}), submitLabel: t('Reset'),
  description: [
    h('strong.summary', time && renderTime(time), ' · ', reason),
    t('Payouts may resume. If the open cases still exceed a threshold, the next case trips it again.'),
  ],
  fields: [{name: 'reason', label: t('Reason'), rows: 3, required: true}],
  onSubmit: async values => {
    await postJson('/breakers/{rule}/reset', {...values, trip}, {parameters: {rule}}).catch(error => {
      if (error.status === 409) context.reload();
      throw error;
    });
    showToast(t('The breaker has been reset.'));
    await context.reload();
  },
});

/** @param {PageContext} context */
export default async function renderBreakersPage(context) {
  const [{items: breakers}, user] = await Promise.all([context.fetchJson('/breakers'), getCurrentUser()]);
  return [
    renderHeading(context.title,
      t('A breaker signals a payout service to stop when open cases exceed a threshold. It must be reset manually.')),
    renderCard('', breakers.length === 0
      ? renderEmptyState('breaker', t('No rule has a breaker'), t('Add one to a rule in the topology:'),
        h('pre', 'breaker: {cases: 100, amount: 50000, receivers: [payouts]}'))
      : renderTable(breakers, [
        {title: t('Rule'), render: ({rule}) => h('a', {href: buildUrl('/cases', {rule})}, rule)},
        {title: t('Team'), class: 'desktop-only', render: ({team}) => team},
        {title: t('State'), render: ({state, cause}) => [renderStateBadge(state), cause && h('small.muted', cause)]},
        {title: t('Cases at the trip'), class: 'number desktop-only',
          render: ({trip, cases}) => trip && formatNumber(cases)},
        {title: t('Amount at the trip'), class: 'number desktop-only',
          render: ({trip, amount}) => trip && formatNumber(amount)},
        {title: t('Last change'),
          render: ({time, reason, by}) => time && [reason, h('small.muted', renderRelativeTime(time), by && ` · ${by}`)]},
        {title: t('Actions'), class: 'fit-content', render: breaker => breaker.state === 'tripped' &&
          canModify(user, breaker.team) && h('button', {onclick: () => showResetDialog(context, breaker)}, t('Reset'))},
      ])),
  ];
}
