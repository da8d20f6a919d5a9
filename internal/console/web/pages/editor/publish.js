// Previews and publishes a new version of the configuration.
import {postJson, toError} from '../../lib/api.js';
import {renderBanner, renderEmptyState, renderTable, showToast} from '../../lib/components.js';
import {h, replaceContent} from '../../lib/dom.js';
import {showDialog} from '../../lib/form.js';
import {navigate} from '../../lib/router.js';
import {renderConflictForm} from './conflicts.js';
import {t} from './translations.js';

/** @type {Record<string, string | undefined>} */
const DIFF_LINE_CLASSES = {'+': 'success', '-': 'error', '@': 'muted'};

/** @param {string} unifiedDiff */
export const renderDiff = unifiedDiff =>
  h('div.diff', unifiedDiff.split('\n').slice(2, -1).map(line => h('div', {class: DIFF_LINE_CLASSES[line[0]]}, line)));

/**
 * Renders the diff and the plan steps of a dry run, and a button that calls `publish` after a confirmation.
 * @param {Api.PublishResult} dryRun
 * @param {(by: string) => Promise<unknown>} publish
 * @param {() => void} onPublished
 */
export function renderPublishPreview({version, written_diff: diff, steps}, publish, onPublished) {
  const onclick = () => showDialog({
    title: t('Publish version {version}', {version}), submitLabel: t('Publish'),
    description: t('Every running process applies it within seconds. You can roll it back.'),
    onSubmit: async ({by}) => {
      await publish(by);
      showToast(t('Version {version} is published.', {version}));
      onPublished();
    },
  });
  return [
    renderDiff(diff),
    steps.length === 0 ? h('p.muted', t('Nothing needs to be rebuilt.')) : renderTable(steps, [
      {title: t('What'), render: step => [step.name, h('small.muted', t(step.kind))]},
      {title: t('Plan'), render: step => t(step.does)},
    ]),
    h('div.row.end', h('button.primary', {onclick}, t('Publish version {version}', {version}))),
  ];
}

/**
 * Offers to rebase a draft whose base is not the latest version.
 * @param {Draft} draft
 * @param {PageContext} context
 * @param {string} [message]
 */
export function renderVersionConflict(draft, context, message) {
  const errorContainer = h('div', {role: 'alert'}), {author, number: version} = draft.latestVersion;
  /** @type {Draft['rebase']} */
  const rebaseDraft = resolvedConflicts => draft.rebase(resolvedConflicts).then(context.reload, thrown => {
    const error = toError(thrown), merge = error.body?.merge;
    replaceContent(errorContainer, merge
      ? renderConflictForm(merge, t('Your draft'), resolutions => rebaseDraft({latest: merge.latest, resolutions}))
      : renderBanner('error', error.message));
  });
  return h('div.version-conflict', renderBanner('warning', h('div.row',
    message ?? t('{author} published version {version} after this draft began.', {author, version}),
    h('button', {onclick: () => rebaseDraft()}, t('Carry my changes over')))), errorContainer);
}

/** @param {Draft} draft @param {PageContext} context */
export function renderDiscardButton(draft, context) {
  const onclick = () => {
    if (!confirm(t('Discard every change that has not been published?'))) return;
    draft.discard();
    if (location.pathname === '/rules') context.reload();
    else navigate('/rules');
  };
  return h('button', {onclick, disabled: !draft.isModified}, t('Discard the draft'));
}

/** @param {Draft} draft @param {AbortSignal} signal */
export async function renderReview(draft, signal) {
  const body = draft.requestBody, dryRun = await postJson('/versions', {...body, dry_run: true}, {signal});
  if (dryRun.unchanged) {
    return renderEmptyState('check', t('There is nothing to publish'),
      t('The draft is the same as version {version}.', dryRun));
  }
  return h('div.padded',
    draft.warnings.map(({path, message}) => renderBanner('warning', h('code', path.join('.')), ' ', message)),
    renderPublishPreview(dryRun, by => postJson('/versions', {...body, by}), () => {
      draft.discard();
      navigate('/rules');
    }));
}
