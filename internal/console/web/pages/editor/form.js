// Keeps a form in sync with the draft, without interrupting input.
import {h, replaceContent} from '../../lib/dom.js';
import {ControlFactory} from './controls.js';

/** @param {HTMLFieldSetElement} fieldset */
const listControls = fieldset => /** @type {HTMLInputElement[]} */ ([...fieldset.elements]);

/**
 * Replaces the content of `fieldset`, and restores the focus and the text selection by control name.
 * @param {HTMLFieldSetElement} fieldset
 * @param {Child} content
 * @param {string} [focusName] the control to focus and select instead
 */
function replaceControls(fieldset, content, focusName) {
  const previous = listControls(fieldset).find(control => control === document.activeElement);
  const {name, value = '', selectionStart, selectionEnd = null} = previous ?? {}, targetName = focusName ?? name;
  if (name) previous?.blur(); // Otherwise replaceContent would focus the control with the same index.
  replaceContent(fieldset, content);
  const target = targetName && listControls(fieldset).find(control => control.name === targetName);
  if (!target) return;
  target.focus({preventScroll: !focusName});
  if (focusName) {
    target.select();
  } else if (selectionStart != null && target.value.trim() === value.trim()) {
    target.value = value;
    target.setSelectionRange(selectionStart, selectionEnd);
  }
}

/** @param {Draft} draft @param {(controls: ControlFactory) => Child} renderContent */
export function createDraftForm(draft, renderContent) {
  /** @type {ControlFactory} */
  let controls;
  let renderedVersion = -1, isComposing = false;
  const element = h('fieldset.card.form', {
    oncompositionstart: () => { isComposing = true; }, oncompositionend: () => { isComposing = false; },
  });
  /** @param {string} [focusName] */
  const renderControls = focusName => {
    controls = new ControlFactory(draft, renderControls);
    renderedVersion = draft.outlineVersion;
    replaceControls(element, renderContent(controls), focusName);
    controls.showDiagnostics();
  };
  return {
    element,
    /** Reports whether an IME composition or a rename is in progress; neither is in the draft yet. */
    hasUncommittedInput: () => isComposing ||
      listControls(element).some(input => input.matches('.rename:focus') && input.value !== input.defaultValue),
    update: () => renderedVersion === draft.outlineVersion ? controls.showDiagnostics() : renderControls(),
  };
}
