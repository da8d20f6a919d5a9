// Form fields, the filter form and confirmation dialogs.
import {renderBanner} from './components.js';
import {h, replaceContent} from './dom.js';
import {createTranslator} from './i18n.js';
import {findCurrentFilterForm, getCurrentUrl} from './router.js';
import {getAuthenticatedUser} from './session.js';

const t = createTranslator({'Your name, for the record': '你的名字（用于记录）'});

/** Renders a label whose last child is the control. @param {Field} field */
export function renderField({label, options, ...attributes}) {
  if (!options) {
    const control = h(attributes.rows ? 'textarea' : 'input', {autocomplete: 'off', ...attributes});
    return h('label.field', h('span', label), control);
  }
  const pairs = options.map(option => Array.isArray(option) ? option : [option, option]), selected = attributes.value;
  if (selected && !pairs.some(([value]) => value === selected)) pairs.push([selected, selected]);
  const select = h('select', attributes, pairs.map(([value, text]) => h('option', {value}, text)));
  return h('label.field', h('span', label), select);
}

/** @type {(options: SelectOption[]) => SelectOption[]} */
export const prependAllOption = options => [['', t('All')], ...options];

/** Returns the trimmed values of `form` by control name. @param {HTMLFormElement} form */
export const getFormValues = form =>
  Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, String(value).trim()]));

/**
 * Renders a form that passes its values to `onSubmit` instead of loading a new document.
 * @param {'form.stack' | 'form.stack.conflicts' | 'form.filters'} selector
 * @param {(values: Record<string, string>) => unknown} onSubmit
 * @param {...Child} content
 */
export function renderForm(selector, onSubmit, ...content) {
  const form = h(selector, content);
  form.addEventListener('submit', event => {
    event.preventDefault();
    onSubmit(getFormValues(form));
  });
  return form;
}

/**
 * Renders a form that edits the page's query. `field.value` is a parameter's default. If the displayed form caused the
 * navigation, it is returned instead of a new one, which preserves what was typed while the page loaded.
 * @param {PageContext} context
 * @param {(Field & {name: string})[]} fields
 */
export function renderFilterForm(context, fields) {
  const displayedForm = findCurrentFilterForm();
  if (displayedForm?.dataset.fields === JSON.stringify(fields)) return displayedForm;
  const applyFilters = () => {
    const changes = {...getFormValues(form), offset: ''};
    form.dataset.url = context.buildUrl(changes);
    clearLink.classList.toggle('invisible', form.dataset.url === location.pathname);
    if (form.dataset.url !== getCurrentUrl()) context.updateQuery(changes);
  };
  const clearLink = h('a.button.borderless', {href: location.pathname, class: !location.search && 'invisible'},
    t('Clear the filters'));
  const form = renderForm('form.filters', applyFilters,
    fields.map(field => renderField({...field, value: context.query[field.name] ?? field.value})), clearLink);
  form.addEventListener('change', applyFilters);
  Object.assign(form.dataset, {url: getCurrentUrl(), fields: JSON.stringify(fields)});
  return form;
}

/**
 * Shows a confirmation dialog. If `onSubmit` throws, the dialog stays open and shows the error. The submitted values
 * include `by`: the user's name, which the dialog prompts for if the console has no authentication.
 * @param {{title: string, description?: Child, fields?: Field[], submitLabel: string,
 *   onSubmit: (values: Record<string, string>) => Promise<void>}} options
 */
export async function showDialog({title, description, fields = [], submitLabel, onSubmit}) {
  const userName = (await getAuthenticatedUser())?.name ?? '';
  const errorContainer = h('div', {role: 'alert'}), submitButton = h('button.primary', {type: 'submit'}, submitLabel);
  /** @param {Record<string, string>} values */
  const submitForm = values => {
    if (!userName) localStorage.author = values.by;
    submitButton.disabled = true;
    onSubmit({by: userName, ...values}).then(() => dialog.close(), error => {
      replaceContent(errorContainer, renderBanner('error', error.message));
      submitButton.disabled = false;
    });
  };
  const form = renderForm('form.stack', submitForm,
    h('h2', title), description && h('p.muted', description), fields.map(renderField),
    !userName &&
      renderField({name: 'by', label: t('Your name, for the record'), value: localStorage.author, required: true}),
    errorContainer,
    h('div.row.end', h('button', {type: 'button', onclick: () => dialog.close()}, t('Cancel')), submitButton));
  /** @type {HTMLDialogElement} */
  const dialog = h('dialog', {'aria-label': title, onclose: () => dialog.remove()}, form);
  document.body.appendChild(dialog).showModal();
}
