// The page that lists the draft's rules, gate topics and teams.
import {
  renderBadge, renderBanner, renderCard, renderEmptyState, renderHeading, renderLinkButton, renderStateBadge,
  renderTable,
} from '../../lib/components.js';
import {h} from '../../lib/dom.js';
import {renderRelativeTime} from '../../lib/format.js';
import {renderIcon} from '../../lib/icons.js';
import {getCurrentUser} from '../../lib/session.js';
import {Draft} from './draft.js';
import {getEntryPath, getEntryTeam, renderEntryLink} from './entries.js';
import {renderExportButton} from './export.js';
import {getChild, hasPrefix, isMapping, listEntries, listKeys, toStringList} from './outline.js';
import {renderDiscardButton, renderVersionConflict} from './publish.js';
import {t} from './translations.js';

/** @typedef {{name: string, node: Outline}} Entry */

/** @param {Outline} check */
function renderChecks(check) {
  const expressions = toStringList(isMapping(check) ? Object.values(check) : check);
  if (expressions.length === 0) return h('span.muted', t('Every side has a row, and the amounts agree'));
  return expressions.map(expression => h('div', h('code', expression)));
}

/** The columns of each section's table, after the name and the team. @type {Record<EntryKind, TableColumn<Entry>[]>} */
const COLUMNS = {
  rule: [
    {title: t('Sides'), class: 'desktop-only', render: ({node}) => listKeys(getChild(node, 'sides')).join(', ')},
    {title: t('Check'), class: 'desktop-only', render: ({node}) => renderChecks(getChild(node, 'check'))},
    {title: t('Grace'), render: ({node}) => String(getChild(node, 'grace') ?? '5m')},
  ],
  topic: [
    {title: t('Fields'), class: 'desktop-only', render: ({node}) => listKeys(getChild(node, 'fields')).join(', ')},
    {title: t('Checks'), class: 'desktop-only', render: ({node}) => listKeys(getChild(node, 'checks')).join(', ')},
    {title: t('Mode'), render: ({node}) => renderBadge(String(getChild(node, 'mode') ?? 'observe'))},
  ],
  team: [
    {title: t('Receivers'), render: ({node}) => toStringList(getChild(node, 'receivers')).join(', ')},
    {title: t('Owners'), class: 'desktop-only', render: ({node}) => toStringList(getChild(node, 'owns')).join(', ')},
  ],
};

/** Returns null if the section has no entries. @param {Draft} draft @param {EntryKind} kind */
function renderEntryTable(draft, kind) {
  const entries = listEntries(draft.getNode(getEntryPath(kind))).map(([name, node]) => ({name, node}));
  /** @type {TableColumn<Entry>} */
  const teamColumn = {title: t('Team'), render: ({name}) => getEntryTeam(draft, kind, name)};
  return entries.length === 0 ? null : renderTable(entries, [
    {title: {rule: t('Rule'), topic: t('Topic'), team: t('Team')}[kind], render: ({name, node}) => h('div.row',
      renderEntryLink(kind, name), getChild(node, 'shadow') === 'true' && renderStateBadge('shadow'),
      draft.errors.some(({path}) => hasPrefix(path, getEntryPath(kind, name))) && renderBadge(t('has errors'), 'error'))},
    ...kind === 'team' ? [] : [teamColumn], ...COLUMNS[kind],
  ]);
}

/** @param {PageContext} context */
export default async function renderRulesPage(context) {
  const [draft, user] = await Promise.all([Draft.open(context), getCurrentUser()]), {latestVersion} = draft;
  /** @param {EntryKind} kind @param {string} label */
  const renderAddLink = (kind, label) =>
    user?.role !== 'viewer' && renderLinkButton(`/rules/new?kind=${kind}`, renderIcon('plus'), label);
  return h('div.stack.editor',
    renderHeading(context.title, latestVersion.number > 0
      ? [t('Version {number}, by {author}', latestVersion), ' · ', renderRelativeTime(latestVersion.time)]
      : t('Nothing is published yet. This is the console’s own file.'),
    renderLinkButton('/rules/edit', renderIcon('rules'), 'YAML'),
    renderLinkButton('/rules/history', renderIcon('history'), t('History')), renderExportButton(latestVersion.number)),
    draft.hasStaleBase && renderVersionConflict(draft, context),
    draft.isModified &&
      renderBanner('info', h('div.row', t('This is your draft. Nobody else sees it until you publish it.'),
      h('a.button.primary', {href: '/rules/edit?show=review'}, t('Review and publish')),
      renderDiscardButton(draft, context))),
    !draft.isParsable ? renderCard('', renderEmptyState('warning', t('The draft cannot be read'), draft.errors[0]?.message,
      renderLinkButton('/rules/edit', t('Edit the YAML')))) : [
      renderCard(t('Reconciliation rules'),
        renderEntryTable(draft, 'rule') ?? renderEmptyState('rules', t('No reconciliation rules yet'),
          t('A rule says which rows belong together, and what must hold between them.')),
        renderAddLink('rule', t('New rule'))),
      renderCard(t('Gate rules'),
        renderEntryTable(draft, 'topic') ?? renderEmptyState('quality', t('No gate rules yet'),
          t('The gate checks each record that a producer sends to a topic.')),
        (user?.role === 'admin' || draft.getNode(['gate']) !== undefined) && renderAddLink('topic', t('New gate topic'))),
      renderCard(t('Alert routing'),
        renderEntryTable(draft, 'team') ?? renderEmptyState('envelope', t('There are no teams'),
          t('Every receiver gets all notifications. An admin adds teams in the YAML.'))),
    ]);
}
