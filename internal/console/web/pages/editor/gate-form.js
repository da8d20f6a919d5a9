// The form of a topic's gate rules.
import {h, replaceContent} from '../../lib/dom.js';
import {fetchTopicFields, formatColumnReference, renderColumnChip} from './columns.js';
import {renderFormSection} from './controls.js';
import {toOptionalString} from './outline.js';
import {t} from './translations.js';

/**
 * An example rule for each field type, given the expression that reads the field.
 * @type {Record<string, (field: string) => string>}
 */
const EXAMPLE_RULES = {
  string: field => `${field} != ''`,
  int: field => `${field} >= 0`,
  decimal: field => `${field} >= 0`,
  bool: field => `${field} == true`,
  timestamp: field => `timestamp(${field}) <= meta.time`,
  list: field => `size(${field}) > 0`,
  object: field => `size(${field}) > 0`,
};

/** @param {ControlFactory} controls @param {string[]} path */
function renderFieldSchema(controls, path) {
  // `name: int` is shorthand for `name: {type: int}`, and is expanded before any edit.
  const isShorthand = () => typeof controls.getValue(path) === 'string';
  const getType = () => String(controls.getValue(isShorthand() ? path : [...path, 'type']) ?? '');
  const beforeEdit = () => isShorthand() && controls.setValue(path, {type: getType()});
  const getPlaceholder = () =>
    Object.hasOwn(EXAMPLE_RULES, getType()) ? EXAMPLE_RULES[getType()](formatColumnReference(controls.getName(path))) : '';
  return h('div.panel',
    h('div.entry-row.equal-widths', controls.createNameField(path, t('Field')),
      controls.createField([...path, 'type'], t('Type'),
        {value: getType(), options: [['', t('Any')], ...Object.keys(EXAMPLE_RULES)], beforeEdit}),
      controls.createRemoveButton(path)),
    controls.createExpressionField([...path, 'rule'], t('Rule'), {getPlaceholder, beforeEdit}),
    h('div.row', controls.createCheckbox([...path, 'optional'], t('Optional'), beforeEdit),
      controls.createCheckbox([...path, 'sensitive'], t('Sensitive: never shown'), beforeEdit)),
    ['fields', 'items'].some(key => controls.getValue([...path, key])) &&
      h('small.muted', t('Its nested fields are defined in the YAML.')),
    controls.createDiagnosticSlot(path));
}

/**
 * Renders a button that declares each undeclared field of recent records.
 * @param {ControlFactory} controls
 * @param {string[]} path
 */
function renderFieldSuggestions(controls, path) {
  const {draft} = controls, chips = h('div.chips', {role: 'group', 'aria-label': t('Seen in recent records')});
  fetchTopicFields(controls.getName(draft.entryPath)).then(fields => {
    const undeclared = fields?.filter(({name}) => !draft.getKeys(path).includes(name)) ?? [];
    replaceContent(chips, undeclared.length > 0 && h('small.muted', t('Seen in recent records')),
      undeclared.map(({name, type}) => renderColumnChip({name, type}, () => {
        // A rename can declare the field while its button is displayed.
        if (!draft.getKeys(path).includes(name)) controls.addEntry(path, name, type ? {type} : {});
      })));
  });
  return chips;
}

/** @param {ControlFactory} controls @param {Api.Principal | null} user */
export function renderGateForm(controls, user) {
  const {entryPath} = controls.draft, fieldsPath = [...entryPath, 'fields'], checksPath = [...entryPath, 'checks'];
  return [
    renderFormSection(t('Notifications'),
      t('A violation goes to the team that owns the record’s owner, or else to this team.'),
      h('div.fields', controls.createTeamField([...entryPath, 'team'], user),
        controls.createExpressionField([...entryPath, 'owner'], t('Owner'), {placeholder: 'row.service'})),
      h('div.fields',
        controls.createField([...entryPath, 'mode'], t('What to do with an invalid record'), {
          options: [
            ['', t('observe: only report it')], ['mark', t('mark: add a header')],
            ['quarantine', t('quarantine: divert it')], ['reject', t('reject: reject its batch')],
          ],
          format: mode => mode === 'observe' ? '' : toOptionalString(mode),
        }),
        controls.createField([...entryPath, 'tombstones'], t('Records without a value'), {
          options: [['', t('Allow')], ['deny', t('Deny')]],
          format: policy => policy === 'allow' ? '' : toOptionalString(policy),
        }))),
    renderFormSection(t('Fields'), t('What each field of a record must be. Rules for keys and headers are in the YAML.'),
      controls.draft.getKeys(fieldsPath).map(name => renderFieldSchema(controls, [...fieldsPath, name])),
      renderFieldSuggestions(controls, fieldsPath),
      controls.createAddButton(fieldsPath, t('Add a field'), 'field', {type: 'string'})),
    renderFormSection(t('Checks'), t('What must hold between fields.'),
      controls.createExpressionRows(checksPath, t('Check'), {placeholder: 'row.end > row.start'}),
      controls.createAddButton(checksPath, t('Add a named check'), 'check', '')),
  ];
}
