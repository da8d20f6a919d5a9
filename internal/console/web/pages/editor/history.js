// The page of published versions, with their diffs, rollback and revert.
import {postJson, toError} from '../../lib/api.js';
import {
  renderBadge, renderBanner, renderCard, renderEmptyState, renderHeading, renderTable,
} from '../../lib/components.js';
import {h, replaceContent} from '../../lib/dom.js';
import {renderRelativeTime} from '../../lib/format.js';
import {getCurrentUser} from '../../lib/session.js';
import {renderConflictForm} from './conflicts.js';
import {renderExportButton} from './export.js';
import {renderDiff, renderPublishPreview} from './publish.js';
import {t} from './translations.js';

const VERSIONS_PER_PAGE = 20;

/** The label of each value of a version's `how`. @type {Record<string, string | undefined>} */
const ORIGIN_LABELS = {
  run: t('from a process’s file'), apply: t('from the command line'), console: t('in the console'),
  rollback: t('a rollback'), revert: t('a revert'), replay: t('a replay'),
};

/**
 * Renders the page of `versions` that contains `selected`.
 * @param {PageContext} context
 * @param {Api.Version[]} versions
 * @param {number} selected
 */
function renderVersionList(context, versions, selected) {
  const latest = versions.length;
  const pageEnd = latest - Math.floor((latest - selected) / VERSIONS_PER_PAGE) * VERSIONS_PER_PAGE;
  const pageStart = Math.max(0, pageEnd - VERSIONS_PER_PAGE);
  return renderCard('', [
    renderTable(versions.slice(pageStart, pageEnd).toReversed(), [
      {title: t('Version'), render: ({number}) => h('div.row',
        h('a', {href: context.buildUrl({version: number}), 'aria-current': number === selected},
          t('Version {number}', {number})),
        number === latest && renderBadge(t('current'), 'success'))},
      {title: t('By'), render: ({author, how}) => [author, h('small.muted', ORIGIN_LABELS[how] ?? how)]},
      {title: t('Time'), render: ({time}) => renderRelativeTime(time)},
    ]),
    latest > VERSIONS_PER_PAGE && h('footer',
      pageEnd < latest && h('a', {href: context.buildUrl({version: pageEnd + 1})}, t('Newer')),
      pageStart > 0 && h('a', {href: context.buildUrl({version: pageStart})}, t('Older'))),
  ]);
}

/** @param {PageContext} context */
export default async function renderHistoryPage(context) {
  const [{items: versions}, user] = await Promise.all([context.fetchJson('/versions'), getCurrentUser()]);
  const heading = renderHeading(context.title, h('a', {href: '/rules'}, t('Rules')));
  if (versions.length === 0) {
    return [heading, renderCard('', renderEmptyState('history', t('Nothing is published yet'),
      t('The first process with a stage publishes its file as version 1.')))];
  }
  const latest = versions.length, requestedVersion = context.query.version ?? latest, version = Number(requestedVersion);
  const {written_diff: diff} = await context.fetchJson('/versions/{version}/diff', {version: requestedVersion});
  const detail = h('div.padded', diff ? renderDiff(diff) : h('p.muted', t('The text is identical to the previous version.')));

  /** @param {'rollback' | 'revert'} action @param {Api.Resolution[]} [resolutions] */
  const showPreview = async (action, resolutions) => {
    /** @param {{dry_run: true} | {by: string}} fields */
    const sendAction = fields =>
      postJson(`/versions/{version}/${action}`, {base: latest, resolutions, ...fields}, {parameters: {version}});
    try {
      const dryRun = await sendAction({dry_run: true});
      replaceContent(detail, dryRun.unchanged ? renderBanner('success', t('The latest version is the same.')) : [
        renderBanner('info', action === 'revert' ? t('Reverting undoes only this version. This is what would change.')
          : t('Rolling back undoes every later version. This is what would change.')),
        renderPublishPreview(dryRun, by => sendAction({by}), () => context.updateQuery({version: ''})),
      ]);
    } catch (error) {
      const {body, message} = toError(error);
      replaceContent(detail, !body?.merge ? renderBanner('error', message)
        : renderConflictForm(body.merge, t('Version {number}', {number: version - 1}),
          choices => showPreview(action, choices)));
    }
  };
  return h('div.stack.editor', heading, h('div.history',
    renderVersionList(context, versions, version),
    renderCard(t('Version {number}', {number: version}), detail, renderExportButton(version), user?.role !== 'viewer' && [
      version > 1 && h('button', {onclick: () => showPreview('revert')}, t('Revert this version')),
      version < latest && h('button', {onclick: () => showPreview('rollback')}, t('Roll back to this')),
    ])));
}
