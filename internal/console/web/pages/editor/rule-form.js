// The form of a reconciliation rule.
import {h} from '../../lib/dom.js';
import {appendColumnPicker} from './columns.js';
import {renderFormSection} from './controls.js';
import {toOptionalString} from './outline.js';
import {t} from './translations.js';

/** @param {ControlFactory} controls @param {string[]} path */
function renderSideFields(controls, path) {
  const sourcePath = [...path, 'source'], mapPath = [...path, 'map'];
  const source = toOptionalString(controls.getValue(sourcePath)) ?? controls.getName(path);
  return appendColumnPicker(h('div.panel',
    h('div.entry-row.equal-widths',
      // `source` defaults to the side's name, so it is set explicitly before a rename.
      controls.createNameField(path, t('Side'), () => controls.setValue(sourcePath, source)),
      controls.createField(sourcePath, t('Source'),
        {value: source, options: controls.draft.getKeys(['sources']), rendersForm: true}),
      controls.createRemoveButton(path)),
    controls.createDiagnosticSlot(path),
    controls.createExpressionField([...path, 'key'], t('Key: rows with the same one are checked together'),
      {isRequired: true, placeholder: 'row.order_no'}),
    controls.createExpressionField([...path, 'filter'], t('Filter: which rows count'), {placeholder: t('Every row')}),
    controls.createExpressionRows(mapPath, t('Computed field'), {placeholder: 'row.fen / 100'}),
    controls.createAddButton(mapPath, t('Add a computed field'), 'amount', '')), source);
}

/** Returns the checks that the server applies to a rule without `check`. @param {string[]} sideNames */
function getDefaultChecks([first, ...others]) {
  return others.length === 0 ? null : {
    amount: others.map(name => `sum(${first}.amount) == sum(${name}.amount)`).join(' && '),
    present: [first, ...others].map(name => `count(${name}) > 0`).join(' && '),
  };
}

/** @param {ControlFactory} controls @param {string[]} path @param {string[]} sidesPath */
function renderCheckFields(controls, path, sidesPath) {
  const getDefaults = () => getDefaultChecks(controls.draft.getKeys(sidesPath));
  const getPlaceholder = () => getDefaults()?.amount ?? '', hasNamedChecks = () => controls.draft.getKeys(path).length > 0;
  // A named check would replace the unnamed check or the defaults, so those are converted to named checks first.
  const nameExistingChecks = () => {
    const check = controls.getValue(path);
    if (!hasNamedChecks()) controls.setValue(path, typeof check === 'string' ? {check} : getDefaults());
  };
  return [
    hasNamedChecks() ? controls.createExpressionRows(path, t('Check'), {getPlaceholder})
      : controls.createExpressionField(path, t('Expression'), {getPlaceholder, rows: 2}),
    controls.createAddButton(path, t('Add a named check'), 'check', '', nameExistingChecks),
  ];
}

/** @param {ControlFactory} controls @param {Api.Principal | null} user */
export function renderRuleForm(controls, user) {
  const {draft} = controls, {entryPath} = draft;
  const sidesPath = [...entryPath, 'sides'], breakerPath = [...entryPath, 'breaker'];
  const sideNames = draft.getKeys(sidesPath), sourceNames = draft.getKeys(['sources']);
  const newSide = {source: sourceNames.find(name => !sideNames.includes(name)) ?? sourceNames[0], key: ''};
  return [
    renderFormSection(t('Sides'), t('The sets of rows that must agree.'),
      sideNames.map(name => renderSideFields(controls, [...sidesPath, name])), controls.createDiagnosticSlot(sidesPath),
      controls.createAddButton(sidesPath, t('Add a side'), 'side', newSide)),
    renderFormSection(t('Check'),
      t('What must hold for each key. Without one, every side needs a row, and their sums of amount must be equal.'),
      renderCheckFields(controls, [...entryPath, 'check'], sidesPath),
      controls.createCheckboxGroup([...entryPath, 'trigger'],
        t('Check only keys that have a row on one of these (none: any side)'), sidesPath)),
    renderFormSection(t('Cases'), t('A key that fails for the whole grace period opens a case.'),
      h('div.fields', controls.createTeamField([...entryPath, 'team'], user),
        controls.createField([...entryPath, 'grace'], t('Grace'), {placeholder: '5m'}),
        controls.createField([...entryPath, 'retain'], t('Keep rows for'), {placeholder: '∞'})),
      controls.createCheckbox([...entryPath, 'shadow'], t('Run in shadow: open cases without notifications'))),
    renderFormSection(t('Breaker'), t('Optional. It signals a payout service to stop.'), h('div.stack',
      h('div.fields',
        controls.createField([...breakerPath, 'cases'], t('Trip above this many open cases'), {inputmode: 'numeric'}),
        controls.createField([...breakerPath, 'amount'], t('Trip above this amount'), {inputmode: 'decimal'})),
      controls.createCheckboxGroup([...breakerPath, 'receivers'], t('Also notify'), ['receivers']),
      controls.createDiagnosticSlot(breakerPath))),
  ];
}
