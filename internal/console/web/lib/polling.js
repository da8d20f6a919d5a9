// Renders content that is polled or loaded asynchronously.
import {renderBanner, renderError} from './components.js';
import {formatJson} from './decimal.js';
import {h, replaceContent} from './dom.js';
import {createTranslator} from './i18n.js';
import {redirectIfUnauthenticated} from './session.js';

const t = createTranslator({'This is out of date.': '以下内容已过期。', 'Loading…': '加载中…'});

const POLL_INTERVAL_MS = 2000;

/**
 * Renders the result of `load`, and polls it until `context.signal` aborts. Polling pauses while the tab is hidden, a
 * control is pressed or a chart's tooltip is open.
 * @template Data
 * @param {PageContext} context
 * @param {() => Promise<Data>} load
 * @param {(data: Data) => Child} render
 * @param {{onlyOnChange?: boolean}} [options] with `onlyOnChange`, unchanged data is not rendered again; without it,
 *   polling also pauses while text is selected
 */
export async function renderPolled(context, load, render, {onlyOnChange} = {}) {
  let renderedData = await load();
  const errorContainer = h('div', {role: 'alert'}), content = h('div.stack', render(renderedData));
  const isPaused = () => document.hidden || !onlyOnChange && !getSelection()?.isCollapsed ||
    content.querySelector(':active, .plot:hover, .plot:focus-visible');
  const refreshContent = async () => {
    const data = await load();
    if (isPaused()) return;
    if (!onlyOnChange || formatJson(data) !== formatJson(renderedData)) replaceContent(content, render(data));
    renderedData = data;
    replaceContent(errorContainer);
  };
  const poll = async () => {
    if (context.signal.aborted) return;
    if (!isPaused()) await refreshContent().catch(error => {
      if (context.signal.aborted || redirectIfUnauthenticated(error)) return;
      replaceContent(errorContainer, renderBanner('warning', h('strong', t('This is out of date.')), ' ', error.message));
    });
    setTimeout(poll, POLL_INTERVAL_MS);
  };
  setTimeout(poll, POLL_INTERVAL_MS);
  return h('div.stack', errorContainer, content);
}

/** Returns a placeholder at once, and fills it when `render` resolves. @param {() => Promise<Child>} render */
export function renderAsync(render) {
  const placeholder = h('div');
  const loadContent = () => {
    replaceContent(placeholder, h('p.padded.muted', {'aria-busy': true}, t('Loading…')));
    render().then(content => replaceContent(placeholder, content), error => {
      if (error.name !== 'AbortError') replaceContent(placeholder, renderError(error, loadContent));
    });
  };
  loadContent();
  return placeholder;
}
