// Creates form controls. Each edits one path of the draft, and shows the diagnostics at or under that path.
//
// A rename does not render the form again, because it is committed on blur, during the user's next click. So every
// `path` parameter is the path at the time of rendering, and #resolvePath applies the renames made since.
import {h, replaceContent} from '../../lib/dom.js';
import {renderField} from '../../lib/form.js';
import {renderIcon} from '../../lib/icons.js';
import {listAssignableTeams} from './entries.js';
import {hasPrefix, listKeys, toOptionalString, toStringList} from './outline.js';
import {t} from './translations.js';

/**
 * @typedef {Attributes & Pick<Field, 'value' | 'options' | 'rows'> & {
 *   isRequired?: boolean, rendersForm?: boolean, beforeEdit?: () => void, getPlaceholder?: () => string,
 *   format?: (node: Outline) => string | undefined, parse?: (text: string) => Outline,
 * }} FieldOptions
 */

/** @param {Outline} node a YAML sequence is formatted as a CEL list */
const formatExpression = node =>
  Array.isArray(node) ? `[${node.join(', ')}]` : typeof node === 'string' ? node.trim().replace(/\s*\n\s*/g, ' ') : '';

export class ControlFactory {
  /** @type {{path: string[], control?: Element, element: HTMLElement}[]} */
  #diagnosticSlots = [];
  /** @type {{path: string[], rename: string}[]} */
  #renames = [];
  /** @type {(() => void)[]} */
  #observers = [];
  #renderForm;

  /** @param {Draft} draft @param {(focusName?: string) => void} renderForm */
  constructor(draft, renderForm) {
    this.draft = draft;
    this.#renderForm = renderForm;
  }

  /** @param {string[]} path */
  #resolvePath(path) {
    return this.#renames.reduce((current, edit) =>
      hasPrefix(current, edit.path) ? current.with(edit.path.length - 1, edit.rename) : current, path);
  }

  /** @param {string[]} path */
  getValue(path) { return this.draft.getNode(this.#resolvePath(path)); }

  /** Returns the current last key of `path`. @param {string[]} path */
  getName(path) { return this.#resolvePath(path)[path.length - 1]; }

  /** @param {string[]} path @param {Outline} value null removes the setting */
  setValue(path, value) {
    this.draft.enqueueEdit({path: this.#resolvePath(path), value});
    this.#notifyObservers();
  }

  /**
   * Adds an entry to the mapping at `path` and focuses it.
   * @param {string[]} path
   * @param {string} name
   * @param {Outline} value
   */
  addEntry(path, name, value) {
    const entryPath = [...this.#resolvePath(path), name];
    this.draft.enqueueEdit({path: entryPath, value});
    this.#renderForm(this.#formatControlName(entryPath) + (value === '' ? '' : ':name'));
  }

  /** Calls `observer` now and after each edit. @param {() => void} observer */
  #observeEdits(observer) {
    this.#observers.push(observer);
    observer();
  }

  #notifyObservers() { this.#observers.forEach(observer => observer()); }

  /** @param {string[]} path */
  #formatControlName(path) { return path.slice(this.draft.entryPath.length).join('.'); }

  /** Keeps `control.name` equal to its current path. @param {HTMLInputElement} control @param {string[]} path */
  #bindName(control, path, suffix = '') {
    this.#observeEdits(() => { control.name = this.#formatControlName(this.#resolvePath(path)) + suffix; });
  }

  /** Creates the element that shows the diagnostics of `path`. @param {string[]} path @param {Element} [control] */
  createDiagnosticSlot(path, control) {
    const element = h('div.diagnostics', {id: `diagnostics-${this.#diagnosticSlots.length}`});
    control?.setAttribute('aria-describedby', element.id);
    this.#diagnosticSlots.push({path, control, element});
    return element;
  }

  /** Shows each error and warning in the slot whose path is the longest prefix of its own. */
  showDiagnostics() {
    const slots = this.#diagnosticSlots.map(slot => ({...slot, path: this.#resolvePath(slot.path)}))
      .toSorted((a, b) => b.path.length - a.path.length);
    const [errors, warnings] = [this.draft.errors, this.draft.warnings].map(diagnostics =>
      Map.groupBy(diagnostics, ({path}) => slots.find(slot => hasPrefix(path, slot.path))));
    // A slot never shrinks: diagnostics clear asynchronously, and a layout shift would move the user's next click target.
    for (const {element} of slots.filter(slot => slot.element.offsetHeight > 0)) {
      element.style.minHeight = `${element.getBoundingClientRect().height}px`;
    }
    for (const slot of slots) {
      const prefix = slot.path.join('.');
      replaceContent(slot.element,
        errors.get(slot)?.map(({message}) =>
          h('p', message.startsWith(prefix) ? message.slice(message.indexOf(': ', prefix.length) + 2) : message)),
        warnings.get(slot)?.map(({message}) => h('p.severity-text.warning', message)));
      slot.control?.setAttribute('aria-invalid', String(errors.has(slot)));
    }
  }

  /**
   * Creates a text field or a select. An empty value removes the setting, unless `isRequired` is set. With
   * `rendersForm`, each edit renders the form again. Options that FieldOptions does not name become attributes.
   * @param {string[]} path
   * @param {string} label
   * @param {FieldOptions} [options]
   */
  createField(path, label, options = {}) {
    const {isRequired, rendersForm, beforeEdit, getPlaceholder, format = toOptionalString, parse = String,
      ...attributes} = options;
    const field = renderField({
      label, value: format(this.getValue(path)) ?? '', spellcheck: 'false', autocapitalize: 'none',
      'aria-required': isRequired, ...attributes,
    });
    const control = /** @type {HTMLInputElement} */ (field.lastChild), slot = this.createDiagnosticSlot(path, control);
    control.addEventListener('input', () => {
      const text = control.value.trim();
      beforeEdit?.();
      this.setValue(path, text || isRequired ? parse(text) : null);
      if (rendersForm) this.#renderForm();
    });
    // Reserves space for the error of the empty value, which would otherwise shift the column buttons.
    if (isRequired && !control.value) slot.style.minHeight = '1lh';
    this.#bindName(control, path);
    if (getPlaceholder) this.#observeEdits(() => { control.placeholder = getPlaceholder(); });
    return h('div.control', field, slot);
  }

  /** @param {string[]} path @param {string} label @param {FieldOptions} options */
  createExpressionField(path, label, options) {
    return this.createField(path, label, {class: 'mono', format: formatExpression, ...options});
  }

  /** @param {string[]} path @param {string} label @param {() => void} [beforeEdit] */
  createCheckbox(path, label, beforeEdit) {
    const checkbox = h('input', {type: 'checkbox', checked: /^(true|yes|on)$/i.test(String(this.getValue(path)))});
    checkbox.addEventListener('change', () => {
      beforeEdit?.();
      this.setValue(path, checkbox.checked || null);
    });
    this.#bindName(checkbox, path);
    return h('label.choice', checkbox, label);
  }

  /**
   * Creates checkboxes for the list at `path`, one for each key of the mapping at `optionsPath`.
   * @param {string[]} path
   * @param {string} label
   * @param {string[]} optionsPath
   */
  createCheckboxGroup(path, label, optionsPath) {
    const selected = toStringList(this.getValue(path));
    const onchange = () => {
      const names = [...group.querySelectorAll('input')].filter(({checked}) => checked).map(({value}) => value);
      this.setValue(path, names.length > 0 ? names : null);
    };
    const choices = [...new Set([...this.draft.getKeys(optionsPath), ...selected])].map(name => {
      const checkbox = h('input', {type: 'checkbox', value: name, checked: selected.includes(name)}), text = new Text(name);
      this.#observeEdits(() => {
        const currentName = this.getName([...optionsPath, name]);
        if (checkbox.value === currentName) return;
        checkbox.value = text.data = currentName;
        if (checkbox.checked) onchange();
      });
      return h('label.choice', checkbox, text);
    });
    const group = h('div.row', {role: 'group', 'aria-label': label, onchange}, choices);
    return h('div.control', h('div.field', h('span', label), group), this.createDiagnosticSlot(path));
  }

  /**
   * Creates a field that renames the entry at `path`.
   * @param {string[]} path
   * @param {string} label
   * @param {() => void} [beforeEdit]
   */
  createNameField(path, label, beforeEdit) {
    const field = renderField({label, class: 'mono rename', spellcheck: 'false'});
    const input = /** @type {HTMLInputElement} */ (field.lastChild);
    input.addEventListener('change', () => {
      const edit = {path: this.#resolvePath(path), rename: input.value.trim()};
      const isRenamed = edit.rename !== '' && edit.rename !== this.getName(path);
      if (isRenamed && this.draft.getKeys(edit.path.slice(0, -1)).includes(edit.rename)) {
        this.draft.editError = new Error(t('The name {name} is taken.', {name: edit.rename}));
        this.draft.onChange();
      } else if (isRenamed) {
        beforeEdit?.();
        this.#renames.push(edit);
        this.draft.enqueueEdit(edit);
        this.#notifyObservers();
      }
      input.value = input.defaultValue = this.getName(path);
    });
    input.defaultValue = this.getName(path);
    this.#bindName(input, path, ':name');
    return field;
  }

  /** @param {string[]} path */
  createRemoveButton(path) {
    const onclick = () => {
      this.setValue(path, null);
      this.#renderForm();
    };
    const button = h('button.borderless.remove', {type: 'button', onclick}, renderIcon('plus'));
    this.#observeEdits(() => { button.title = button.ariaLabel = t('Remove {name}', {name: this.getName(path)}); });
    return button;
  }

  /**
   * Creates a button that adds `value` to the mapping at `path`, under `baseName` with a numeric suffix if that is taken.
   * @param {string[]} path
   * @param {string} label
   * @param {string} baseName
   * @param {Outline} value
   * @param {() => void} [beforeEdit]
   */
  createAddButton(path, label, baseName, value, beforeEdit) {
    const onclick = () => {
      beforeEdit?.();
      let name = baseName;
      for (let suffix = 2; listKeys(this.getValue(path)).includes(name); suffix++) name = baseName + suffix;
      this.addEntry(path, name, value);
    };
    return h('button.borderless.add', {type: 'button', onclick}, renderIcon('plus'), label);
  }

  /**
   * Creates a row per entry of a mapping of expressions.
   * @param {string[]} path
   * @param {string} nameLabel
   * @param {FieldOptions} options
   */
  createExpressionRows(path, nameLabel, options) {
    return listKeys(this.getValue(path)).map(name => h('div.entry-row',
      this.createNameField([...path, name], nameLabel),
      this.createExpressionField([...path, name], t('Expression'), {isRequired: true, ...options}),
      this.createRemoveButton([...path, name])));
  }

  /** @param {string[]} path @param {Api.Principal | null} user */
  createTeamField(path, user) {
    const teamCount = this.draft.getKeys(['teams']).length;
    return this.createField(path, t('Team'), teamCount === 0 ? {}
      : {options: [['', teamCount === 1 ? t('The only team') : '–'], ...listAssignableTeams(this.draft, user)]});
  }
}

/** @param {string} title @param {string} description @param {...Child} content */
export const renderFormSection = (title, description, ...content) =>
  h('section.form-section', h('div', h('h3', title), h('small.muted', description)), content);
