// Renders the page for the current URL. Pages keep all their filters in the query string.
import {buildUrl, fetchJson, toError} from './api.js';
import {renderEmptyState, renderError, renderLinkButton} from './components.js';
import {getTarget, h, replaceContent} from './dom.js';
import {joinLabels} from './format.js';
import {createTranslator, selectByLanguage} from './i18n.js';
import {redirectIfUnauthenticated} from './session.js';

const t = createTranslator({'There is no such page': '没有这个页面', 'Go to the overview': '回到总览'});

/** @type {() => Promise<void>} */
let renderCurrentRoute;

/** @param {string} path @param {UrlParameters} [query] */
export function navigate(path, query) {
  history.pushState(null, '', buildUrl(path, query));
  renderCurrentRoute();
}

export const getCurrentUrl = () => location.pathname + location.search;

export const getCurrentQuery = () => Object.fromEntries(new URLSearchParams(location.search));

/** Returns the displayed filter form, if its values correspond to the current URL. */
export const findCurrentFilterForm = () =>
  [...document.forms].find(form => form.matches('main > .filters') && form.dataset.url === getCurrentUrl());

/** Waits while a control is pressed: replacing it before mouseup would cancel the click. @param {Element} main */
async function waitForPointerRelease(main) {
  while (main.querySelector(':scope > :not(form.filters) :is(a, button, input, summary):active')) {
    await new Promise(requestAnimationFrame);
  }
}

/** @param {Route} route */
const matchRoute = route => location.pathname.match(`^${route.path.replace(/:(\w+)/g, '(?<$1>[^/]+)')}/?$`);

/** @type {Map<string, Promise<Event>>} */
const stylesheetLoads = new Map();

/** @param {string} fileName */
function loadStylesheet(fileName) {
  if (!stylesheetLoads.has(fileName)) {
    stylesheetLoads.set(fileName, new Promise(resolve => document.head.append(
      h('link', {rel: 'stylesheet', href: `/static/styles/${fileName}`, onload: resolve, onerror: resolve}))));
  }
  return stylesheetLoads.get(fileName);
}

/** @param {Route | undefined} route @param {AbortSignal} signal */
async function renderRoute(route, signal) {
  if (!route) {
    return renderEmptyState('search', t('There is no such page'), '', renderLinkButton('/', t('Go to the overview')));
  }
  const query = getCurrentQuery(), segments = Object.entries(matchRoute(route)?.groups ?? {});
  /** @param {UrlParameters} changes */
  const buildPageUrl = changes => buildUrl(location.pathname, {...query, ...changes});
  try {
    const [module] = await Promise.all([route.loadModule(), route.stylesheet && loadStylesheet(route.stylesheet)]);
    return await module.default({
      params: Object.fromEntries(segments.map(([name, text]) => [name, decodeURIComponent(text)])),
      query, signal, title: selectByLanguage(...route.title), reload: renderCurrentRoute,
      fetchJson: (path, parameters) => fetchJson(path, parameters, signal),
      buildUrl: buildPageUrl, updateQuery: changes => navigate(buildPageUrl(changes)),
    });
  } catch (thrown) {
    const error = toError(thrown);
    if (signal.aborted || redirectIfUnauthenticated(error)) return null;
    const filterForm = findCurrentFilterForm(); // Kept, so that the user can correct an invalid value.
    return [filterForm && [document.querySelector('main > .heading'), filterForm], renderError(error, renderCurrentRoute)];
  }
}

/**
 * @param {HTMLElement} main receives the page, and is aria-busy until it is rendered
 * @param {Route[]} routes
 * @param {(route?: Route) => void} onNavigate is called before each page is loaded
 */
export function startRouter(main, routes, onNavigate) {
  let controller = new AbortController(), renderedPath = '';
  renderCurrentRoute = async () => {
    controller.abort();
    controller = new AbortController();
    const {signal} = controller, route = routes.find(matchRoute);
    main.ariaBusy = 'true';
    onNavigate(route);
    const content = await renderRoute(route, signal);
    await waitForPointerRelease(main);
    if (signal.aborted) return;
    replaceContent(main, content);
    document.title = joinLabels(main.querySelector('h1')?.textContent, 'Tallygate');
    if (renderedPath && renderedPath !== location.pathname) {
      scrollTo(0, 0);
      main.focus({preventScroll: true});
    }
    renderedPath = location.pathname;
    main.ariaBusy = 'false';
  };
  addEventListener('popstate', renderCurrentRoute);
  addEventListener('click', event => {
    const link = getTarget(event).closest('a'), href = link?.getAttribute('href') ?? '';
    if (event.defaultPrevented || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    if (link && /^\/(?!api\/|\/)/.test(href) && !link.target && !link.hasAttribute('download')) {
      event.preventDefault();
      navigate(href);
    }
  });
  renderCurrentRoute();
}
