// Compares the results of a draft and the published version on the retained topics.
import {postJson} from '../../lib/api.js';
import {renderBadge, renderBanner, renderCountTile, renderTable} from '../../lib/components.js';
import {h, replaceContent} from '../../lib/dom.js';
import {renderField, renderForm} from '../../lib/form.js';
import {formatNumber} from '../../lib/format.js';
import {t} from './translations.js';
import {formatRecordPosition, renderRuleFailures} from './trial.js';

const MAX_LISTED_ROWS = 200;

/** @param {Api.BacktestResult} result @param {Api.BacktestEffect[]} effects @param {Api.GateFailure[]} failures */
const renderReport = (result, effects, failures) => [
  h('div.tiles',
    renderCountTile(t('Would open'), result.opens, {severity: 'error'}),
    renderCountTile(t('Would close'), result.closes, {severity: 'success'}),
    renderCountTile(t('Stay open'), result.stay_open),
    renderCountTile(t('Dead letters'), result.dead_letters,
      {severity: 'warning', note: t('{count} before', {count: formatNumber(result.dead_letters_before)})}),
    result.gate_records > 0 && renderCountTile(t('New violations'), result.gate_failures,
      {severity: 'error', note: t('of {count} records', {count: formatNumber(result.gate_records)})})),
  effects.length > 0 && renderTable(effects, [
    {title: t('Effect'),
      render: ({effect}) => effect === 'opens' ? renderBadge(t('opens'), 'error') : renderBadge(t('closes'), 'success')},
    {title: t('Rule'), class: 'desktop-only', render: ({rule}) => rule},
    {title: t('Key'), render: ({key}) => h('code', key)},
    {title: t('Check'), class: 'desktop-only', render: ({failed}) => failed?.join(', ')},
    {title: t('Difference'), class: 'number',
      render: effect => formatNumber(effect.latest_difference ?? effect.difference)},
  ]),
  failures.length > 0 && renderTable(failures.slice(0, MAX_LISTED_ROWS), [
    {title: t('Position'), render: failure => h('code', formatRecordPosition(failure))},
    {title: t('Rule'), render: failure => renderRuleFailures(failure.broken)},
  ]),
  Math.max(result.opens + result.closes, result.gate_failures) > MAX_LISTED_ROWS &&
    h('small.muted', t('The first 200 are listed. tallygate replay lists them all.')),
];

/** @param {Draft} draft @param {string | undefined} rule if undefined, all rules are run @param {AbortSignal} signal */
export function renderBacktest(draft, rule, signal) {
  const output = h('div.stack'), startButton = h('button.primary', {type: 'submit'}, t('Run the backtest'));
  /** Repeats the request until a response has `result`; `run` identifies the backtest to resume. @param {string} from */
  const runBacktest = async from => {
    const request = {...draft.requestBody, from, rules: rule && [rule], run: String(Math.random())};
    const controller = new AbortController(), progressBar = h('progress', {'aria-label': t('Backtest')});
    const notes = [], failures = [];
    replaceContent(output, h('div.row', progressBar, h('button', {onclick: () => controller.abort()}, t('Cancel'))));
    for (;;) {
      const progress = await postJson('/drafts/backtest', request, {signal: AbortSignal.any([signal, controller.signal])});
      notes.push(...progress.notes ?? []);
      if (failures.length < MAX_LISTED_ROWS) failures.push(...progress.failures ?? []);
      if (progress.result) {
        return [notes.map(note => renderBanner('warning', note)),
          renderReport(progress.result, progress.effects ?? [], failures)];
      }
      if (progress.total > 0) progressBar.value = progress.read / progress.total;
    }
  };
  /** @param {Record<string, string>} values */
  const onSubmit = async ({from}) => {
    startButton.disabled = true;
    const content =
      await runBacktest(from).catch(error => error.name !== 'AbortError' && renderBanner('error', error.message));
    replaceContent(output, content);
    startButton.disabled = false;
  };
  return h('div.padded',
    h('p.muted',
      t('Compares the results of the draft and the published version on the retained topics. It has no side effects.')),
    renderForm('form.filters', onSubmit, renderField({name: 'from', label: t('Period'), value: '1d', options: [
      ['1h', t('The last hour')], ['1d', t('The last day')], ['7d', t('The last 7 days')], ['0', t('All that is retained')],
    ]}), startButton),
    output);
}
