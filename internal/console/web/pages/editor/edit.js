// The page that edits one entry of the draft in a form, or, if the query names no entry, only the YAML text.
import {renderBadge, renderBanner, renderEmptyState, renderHeading, renderLinkButton} from '../../lib/components.js';
import {h, replaceContent} from '../../lib/dom.js';
import {navigate} from '../../lib/router.js';
import {canModify, getCurrentUser} from '../../lib/session.js';
import {Draft} from './draft.js';
import {ENTRY_KINDS, getEntryPath, getEntryTeam} from './entries.js';
import {createDraftForm} from './form.js';
import {renderGateForm} from './gate-form.js';
import {createPreviewPane} from './preview-pane.js';
import {renderDiscardButton, renderVersionConflict} from './publish.js';
import {renderRuleForm} from './rule-form.js';
import {renderTeamForm} from './team-form.js';
import {t} from './translations.js';

const UPDATE_RETRY_MS = 50;
const FORMS = {
  rule: {title: t('Reconciliation rule'), render: renderRuleForm},
  topic: {title: t('Gate rules'), render: renderGateForm},
  team: {title: t('Alert routing'), render: renderTeamForm},
};

/** @param {PageContext} context */
export default async function renderEditPage(context) {
  const kind = ENTRY_KINDS.find(candidate => context.query[candidate]), name = kind ? context.query[kind] : 'topology.yaml';
  const [draft, user] = await Promise.all([Draft.open(context, kind && getEntryPath(kind, name)), getCurrentUser()]);
  const isViewer = user?.role === 'viewer';
  const isReadOnly = isViewer || kind !== undefined && !canModify(user, getEntryTeam(draft, kind, name));
  const trialTarget = kind === 'rule' || kind === 'topic' ? {[kind]: name} : draft.getNode(['gate']) ? {} : undefined;
  const previewPane = createPreviewPane(draft, context, trialTarget, isReadOnly);
  const errorContainer = h('div', {role: 'alert'}), badgeContainer = h('span');
  const discardButton = renderDiscardButton(draft, context);

  const removeEntry = async () => {
    draft.enqueueEdit({path: draft.entryPath});
    await draft.waitForCheck();
    if (!draft.editError && !context.signal.aborted) navigate('/rules');
  };
  const form = kind && createDraftForm(draft, controls => draft.getNode(draft.entryPath) === undefined
    ? renderEmptyState('search', t('The draft has no {name}', {name}), '', renderLinkButton('/rules', t('All rules')))
    : [controls.createDiagnosticSlot(draft.entryPath), FORMS[kind].render(controls, user),
      kind !== 'team' && h('footer', h('button.borderless', {onclick: removeEntry}, t('Remove {name}', {name})))]);
  let updateTimer = 0;
  // An update moves or replaces controls, which would cancel a click or discard a partially typed name.
  const updateWhenIdle = () => {
    clearTimeout(updateTimer);
    if (context.signal.aborted) return;
    if (page.matches(':active') || form?.hasUncommittedInput()) {
      updateTimer = setTimeout(updateWhenIdle, UPDATE_RETRY_MS);
      return;
    }
    form?.update();
    if (form) form.element.disabled = isReadOnly || !draft.isParsable;
    discardButton.disabled = !draft.isModified;
    replaceContent(badgeContainer, draft.isModified && renderBadge(t('draft'), 'warning'));
    replaceContent(errorContainer, draft.editError && renderBanner('error', draft.editError.message),
      draft.checkError && renderBanner('error', h('div.row', draft.checkError.message,
        h('span', t('Your changes are kept in this tab.')),
        h('button', {onclick: () => draft.waitForCheck()}, t('Try again')))));
  };

  const showReview = async () => {
    await previewPane.selectTab('review');
    previewPane.element.scrollIntoView({block: 'nearest'});
  };
  const page = h('div.stack.editor',
    renderHeading([name, badgeContainer],
      [h('a', {href: '/rules'}, t('Rules')), kind && ` · ${FORMS[kind].title}`,
        draft.baseVersion > 0 && ` · ${t('from version {version}', {version: draft.baseVersion})}`],
      !isReadOnly && [discardButton, h('button.primary', {onclick: showReview}, t('Review and publish'))]),
    draft.hasStaleBase && renderVersionConflict(draft, context),
    isReadOnly && renderBanner('info', isViewer
      ? t('The viewer role has read-only access.') : t('Only its own team or an admin can change this.')),
    errorContainer,
    h('div', {class: kind && 'split-view'}, form?.element, previewPane.element));
  draft.onChange = () => {
    previewPane.update();
    updateWhenIdle();
  };
  draft.onChange();
  // This page stays visible while the next one loads. Input then would be lost: the next page has read the saved draft.
  context.signal.addEventListener('abort', () => { page.inert = true; });
  await previewPane.selectTab(context.query.show);
  return page;
}
