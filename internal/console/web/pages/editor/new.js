// The page that adds a rule or a gate topic to the draft, and then opens its form.
import {renderBanner, renderCard, renderEmptyState, renderHeading, renderLinkButton} from '../../lib/components.js';
import {h, replaceContent} from '../../lib/dom.js';
import {renderField, renderForm} from '../../lib/form.js';
import {navigate} from '../../lib/router.js';
import {getCurrentUser} from '../../lib/session.js';
import {fetchSourceColumns, formatColumnReference} from './columns.js';
import {Draft} from './draft.js';
import {getEntryPath, listAssignableTeams} from './entries.js';
import {t} from './translations.js';

/** Creates one side per source, keyed by a common column whose name suggests an id, if any. @param {string[]} sources */
async function createSides(sources) {
  const columnLists = await Promise.all(sources.map(async source => await fetchSourceColumns(source) ?? []));
  const keyColumn = columnLists[0].find(({name}) =>
    /order|(^|_)no$|_id$/i.test(name) && columnLists.every(columns => columns.some(column => column.name === name)));
  /** @type {Record<string, Outline>} */
  const sides = {};
  for (const source of sources) {
    let name = /^[A-Za-z]\w*$/.test(source) ? source : 'side';
    if (Object.hasOwn(sides, name)) name += '2';
    sides[name] =
      {source: name === source ? undefined : source, key: keyColumn ? formatColumnReference(keyColumn.name) : ''};
  }
  return sides;
}

/** @param {PageContext} context */
export default async function renderNewEntryPage(context) {
  const kind = context.query.kind === 'topic' ? 'topic' : 'rule', isRule = kind === 'rule';
  const [draft, user, topics] =
    await Promise.all([Draft.open(context), getCurrentUser(), isRule ? null : context.fetchJson('/topics')]);
  const sources = draft.getKeys(['sources']), teams = listAssignableTeams(draft, user);
  const heading = renderHeading(isRule ? t('New rule') : t('New gate topic'), h('a', {href: '/rules'}, t('Rules')));
  if (isRule && sources.length === 0) {
    return [heading, renderCard('', renderEmptyState('rules', t('A rule needs a source'),
      t('An admin adds sources in the YAML.'), renderLinkButton('/rules/edit', t('Edit the YAML'))))];
  }
  const errorContainer = h('div', {role: 'alert'}), submitButton = h('button.primary', {type: 'submit'}, t('Continue'));
  /** @param {Record<string, string>} values */
  const addEntry = async ({name, team, first, second}) => {
    if (!name || draft.getKeys(getEntryPath(kind)).includes(name)) {
      return replaceContent(errorContainer, renderBanner('error', t('That name is taken.')));
    }
    submitButton.disabled = true;
    const value = isRule ? {team, sides: await createSides([first, second].filter(Boolean))} : {team};
    draft.enqueueEdit({path: getEntryPath(kind, name), value});
    await draft.waitForCheck();
    submitButton.disabled = false;
    if (draft.editError) replaceContent(errorContainer, renderBanner('error', draft.editError.message));
    else if (!context.signal.aborted) navigate('/rules/edit', {[kind]: name});
  };
  const form = renderForm('form.stack', addEntry,
    isRule ? renderField({name: 'name', label: t('Name'), required: true, placeholder: 'payments-booked'}) : [
      renderField({name: 'name', label: t('Topic'), required: true, list: 'topics'}),
      h('datalist#topics', topics?.items.map(name => h('option', name))),
    ],
    teams.length > 0 && renderField({name: 'team', label: t('Team'), options: teams}),
    isRule && h('div.fields', renderField({name: 'first', label: t('Compare this source'), options: sources}),
      renderField({name: 'second', label: t('With this one'), value: sources[1],
        options: [['', t('No other')], ...sources]})),
    errorContainer, h('div.row.end', renderLinkButton('/rules', t('Cancel')), submitButton));
  return h('div.stack.editor', heading, h('div.narrow', renderCard('', h('div.padded', form))));
}
