import {h} from '../../lib/dom.js';
import {renderFormSection} from './controls.js';
import {getEntryPath, getEntryTeam, renderEntryLink} from './entries.js';
import {toStringList} from './outline.js';
import {t} from './translations.js';

/** Renders the form of a team's alert routing. @param {ControlFactory} controls */
export function renderTeamForm(controls) {
  const {draft} = controls, {entryPath} = draft;
  const entryLinks = /** @type {const} */ (['rule', 'topic']).flatMap(kind => draft.getKeys(getEntryPath(kind))
    .filter(name => getEntryTeam(draft, kind, name) === entryPath.at(-1)).map(name => renderEntryLink(kind, name)));
  return [
    renderFormSection(t('Receivers'),
      t('Each gets the team’s cases, violations and dead letters. An admin adds receivers in the YAML.'),
      controls.createCheckboxGroup([...entryPath, 'receivers'], t('Notify'), ['receivers'])),
    renderFormSection(t('Owners'), t('A record whose owner is one of these belongs to the team, on any topic.'),
      controls.createField([...entryPath, 'owns'], t('One on each line'),
        {rows: 3, format: node => toStringList(node).join('\n'), parse: text => text.split(/\s*\n\s*/)})),
    renderFormSection(t('Its rules and topics'), t('Each names its team in its own form.'),
      h('div.row.links', entryLinks.length > 0 ? entryLinks : h('span.muted', t('None yet')))),
  ];
}
