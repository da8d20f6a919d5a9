// Shows the result of a trial: a dry run of one rule or topic of the draft on recent records.
import {postJson} from '../../lib/api.js';
import {sumNumbers} from '../../lib/chart.js';
import {
  renderBadge, renderBanner, renderCountTile, renderEmptyState, renderTable, renderTile,
} from '../../lib/components.js';
import {formatJson} from '../../lib/decimal.js';
import {h} from '../../lib/dom.js';
import {formatNumber, formatPassRate, formatTimestamp} from '../../lib/format.js';
import {getCurrentUser} from '../../lib/session.js';
import {toStringList} from './outline.js';
import {t} from './translations.js';

/** @type {Record<Api.TrialVerdict, {label: string, severity: Severity}>} */
const VERDICTS = {
  case: {label: t('Would open a case'), severity: 'error'}, error: {label: t('Cannot be evaluated'), severity: 'error'},
  pending: {label: t('Within its grace'), severity: 'warning'}, ok: {label: t('Passes'), severity: 'success'},
};

const renderNoRecords = () =>
  renderEmptyState('search', t('There are no recent records to try it on'), t('A backtest reads older records.'));

/** @param {Api.RuleFailure[]} failures */
export const renderRuleFailures = failures => failures.map(({message}) => h('p.severity-text.error', message));

/** @param {Api.RecordPosition} position */
export const formatRecordPosition = ({topic, partition, offset}) => `${topic}/${partition}@${offset}`;

/** @param {unknown} value */
const formatOperand = value => typeof value === 'string' ? value : formatJson(value);

/** @param {Api.FailedCheck} check */
function renderFailedCheck({expression, left, right = null, difference, error}) {
  const detail = error ??
    (left !== undefined && t('{left} against {right}', {left: formatOperand(left), right: formatOperand(right)}));
  return h('p', h('code', expression), h('br'), h('mark', detail || t('failed')),
    difference && ` ${t('Difference')} ${formatNumber(difference)}`);
}

/** @param {Api.TrialKey} trialKey @param {{name: string}[]} sides */
const renderTrialKey = ({key, verdict, checks, rows}, sides) => h('div.panel.trial-key',
  h('div.row', h('strong.mono', key), renderBadge(VERDICTS[verdict].label, VERDICTS[verdict].severity)),
  checks?.map(renderFailedCheck),
  h('dl', sides.map(({name}) => [h('dt.muted', name), h('dd',
    Object.hasOwn(rows, name) ? rows[name].map(row => h('div.mono', formatJson(row))) : h('span.muted', t('No row')))])));

/** @param {Api.RuleTrial} trial */
function renderRuleTrial({since, sides, verdicts, keys, dead_letters: deadLetterCount, errors}) {
  if (sides.every(side => side.read === 0)) return renderNoRecords();
  return [
    h('div.tiles', Object.entries(VERDICTS).map(([verdict, {label, severity}]) =>
      renderCountTile(label, verdicts[verdict] ?? 0, {severity}))),
    h('small.muted', since
      ? t('The keys that changed last, up to 1,000, by the records since {time}. A key with older rows may look wrong.',
        {time: formatTimestamp(since)})
      : t('The keys that changed last, up to 1,000, by all retained records.')),
    renderTable(sides, [
      {title: t('Side'), render: side => side.name},
      {title: t('Changes read'), class: 'number', render: side => formatNumber(side.read)},
      {title: t('Passed the filter'), class: 'number', render: side => formatNumber(side.passed)},
    ]),
    deadLetterCount > 0 && renderBanner('error',
      h('strong', t('{count} {count|row|rows} would be dead letters', {count: formatNumber(deadLetterCount)})),
      errors.map(({side, row, cause}) => h('p', h('code', `${side} ${row}`), ' ', cause))),
    keys?.map(key => renderTrialKey(key, sides)),
  ];
}

/** @param {Api.GateTrial} trial @param {Draft} draft @param {Api.Principal | null} user */
function renderGateTrial({teams, broken: failedRules, samples}, draft, user) {
  const rows = Object.entries(teams).map(([team, {checked, failed}]) => ({team, checked, failed}));
  if (rows.length === 0) return renderNoRecords();
  const checkedCount = sumNumbers(rows.map(row => row.checked)), failedCount = sumNumbers(rows.map(row => row.failed));
  return [
    h('div.tiles', renderCountTile(t('Records'), checkedCount),
      renderCountTile(t('Violations'), failedCount, {severity: 'error'}),
      renderTile({label: t('Pass rate'), value: formatPassRate(checkedCount, failedCount)})),
    renderTable(rows, [
      {title: t('Team'), render: ({team}) => team || '–'},
      {title: t('Receivers'), render: ({team}) => toStringList(draft.getNode(['teams', team, 'receivers'])).join(', ')},
      {title: t('Records'), class: 'number', render: ({checked}) => formatNumber(checked)},
      {title: t('Violations'), class: 'number', render: ({failed}) => formatNumber(failed)},
    ]),
    failedRules && renderTable(failedRules, [
      {title: t('Field'), render: ({field}) => field},
      {title: t('Rule'), render: ({rule}) => h('code', rule)},
      {title: t('Records'), class: 'number', render: ({records}) => formatNumber(records)},
    ]),
    Boolean(samples?.length) && user?.role !== 'admin' &&
      h('small.muted', t('Only an admin sees the fields that no published rule reads.')),
    samples?.map(failure => h('div.panel', h('small.muted', `${formatRecordPosition(failure)} · ${failure.team}`),
      h('pre', failure.sample), renderRuleFailures(failure.broken))),
  ];
}

/** @param {Draft} draft @param {TrialTarget} target @param {AbortSignal} signal */
export async function renderTrial(draft, target, signal) {
  const {rule, gate, notes} = await postJson('/drafts/trial', {...draft.requestBody, ...target}, {signal});
  return h('div.padded', notes?.map(note => renderBanner('warning', note)),
    rule ? renderRuleTrial(rule) : gate && renderGateTrial(gate, draft, await getCurrentUser()));
}
