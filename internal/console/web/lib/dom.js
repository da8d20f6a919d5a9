// Creates DOM elements. A string becomes a text node or an attribute value, and is never parsed as markup.

/** @param {Child | Attributes} content @returns {(Node | string)[]} */
function flattenChildren(content) {
  if (Array.isArray(content)) return content.flatMap(flattenChildren);
  return content === false || content == null ? [] : [content instanceof Node ? content : String(content)];
}

/**
 * @param {(tagName: string) => HTMLElement | SVGElement} createElement
 * @param {string} selector
 * @param {(Child | Attributes)[]} children
 */
function buildElement(createElement, selector, children) {
  const element = createElement(selector.split(/[.#]/)[0]);
  for (const [, prefix, name] of selector.matchAll(/([.#])([\w-]+)/g)) {
    if (prefix === '#') element.id = name;
    else element.classList.add(name);
  }
  const {class: classNames, style = {}, ...attributes} =
    /** @type {Attributes} */ (children[0]?.constructor === Object ? children.shift() : {});
  element.append(...children.flatMap(flattenChildren));
  if (classNames) element.classList.add(...classNames.split(' ').filter(Boolean));
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, String(value));
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name.startsWith('on')) element.addEventListener(name.slice(2), /** @type {EventListener} */ (value));
    else if (name === 'value') Object.assign(element, {value});
    else element.setAttribute(name, value === true && !name.startsWith('aria-') ? '' : String(value));
  }
  return element;
}

/**
 * Creates an HTML element in hyperscript style: `h('a.button#next', {href, onclick}, 'text', child)`.
 * @template {string} Selector
 * @param {Selector} selector
 * @param {...(Child | Attributes)} children optionally preceded by the attributes
 */
export const h = (selector, ...children) =>
  /** @type {ElementOf<Selector>} */ (buildElement(tagName => document.createElement(tagName), selector, children));

/** The SVG equivalent of `h`. @param {string} selector @param {...(Child | Attributes)} children */
export const createSvgElement = (selector, ...children) =>
  buildElement(tagName => document.createElementNS('http://www.w3.org/2000/svg', tagName), selector, children);

/** Returns the target of a keyboard, pointer or focus event. @param {Event} event */
export const getTarget = event => /** @type {Element} */ (event.target);

/**
 * Replaces the children of `parent`. The last child that is also in `content` stays attached, so typing in it is not
 * interrupted. If the focused control is removed, the focus moves to the new control with the same index.
 * @param {Element} parent
 * @param {...Child} content
 */
export function replaceContent(parent, ...content) {
  const listControls = () => [...parent.querySelectorAll('a[href], button, input, select, textarea, summary, [tabindex]')];
  const {activeElement} = document;
  const focusedIndex = listControls().findIndex(control => control === activeElement);
  const children = flattenChildren(content);
  const retainedIndex = children.findLastIndex(child => child instanceof Node && child.parentNode === parent);
  if (retainedIndex >= 0) {
    const retainedChild = /** @type {ChildNode} */ (children[retainedIndex]);
    while (retainedChild.previousSibling) retainedChild.previousSibling.remove();
    while (retainedChild.nextSibling) retainedChild.nextSibling.remove();
    retainedChild.before(...children.slice(0, retainedIndex));
    retainedChild.after(...children.slice(retainedIndex + 1));
  } else {
    parent.replaceChildren(...children);
  }
  if (document.activeElement === activeElement) return;
  /** @type {HTMLElement | undefined} */ (listControls()[focusedIndex])?.focus({preventScroll: true});
}
