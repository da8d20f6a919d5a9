// Lists the cases and other notifications that a silence has suppressed.
import {renderCaseLink, renderStateBadge, renderTable} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {formatNumber} from '../lib/format.js';
import {createTranslator} from '../lib/i18n.js';

const t = createTranslator({
  'It has suppressed nothing.': '没有拦下任何通知。',
  'Suppressed cases: {n}. Still open: {open}.': '拦下的差异单：{n} 张，其中 {open} 张仍未结。',
  'and {n} more': '另有 {n} 张', 'Other notifications': '其他通知', 'About': '对象', 'Count': '数量',
  'Of these, only a stall that continues is reported afterwards.': '其中只有仍在持续的停滞会在之后补发通知。',
  'violation': '违规记录', 'dead_letter': '死信', 'source.stalled': '停滞', 'notice.undelivered': '未送达的通知',
});

/** @param {Api.Suppressed} suppressed */
export function renderSuppressed({case_count: caseCount, open_case_count: openCount, cases, notices: notifications}) {
  if (cases.length + notifications.length === 0) return h('p', t('It has suppressed nothing.'));
  return h('div.stack.suppressed',
    cases.length > 0 && [
      h('p', t('Suppressed cases: {n}. Still open: {open}.', {n: formatNumber(caseCount), open: formatNumber(openCount)})),
      renderTable(cases, [
        {title: t('Key'), render: item => [renderCaseLink(item, '_blank'), h('small.muted', item.rule)]},
        {title: t('State'), render: item => renderStateBadge(item.state)},
        {title: t('Difference'), class: 'number', render: item => formatNumber(item.present_difference)},
      ]),
      caseCount > cases.length && h('small.muted', t('and {n} more', {n: formatNumber(caseCount - cases.length)})),
    ],
    notifications.length > 0 && [
      renderTable(notifications, [
        {title: t('Other notifications'), render: ({type}) => t(type)},
        {title: t('About'), render: ({subject}) => h('code', subject)},
        {title: t('Count'), class: 'number', render: ({count}) => formatNumber(count)},
      ]),
      h('small.muted', t('Of these, only a stall that continues is reported afterwards.')),
    ]);
}
