// The UI components that pages share.
import {buildUrl} from './api.js';
import {h} from './dom.js';
import {formatNumber} from './format.js';
import {createTranslator} from './i18n.js';
import {renderIcon} from './icons.js';

const t = createTranslator({
  'Try again': '重试', 'This page could not be loaded': '页面加载失败', 'Invalid request': '请求有误',
  'Permission denied': '你无权查看', 'Not found': '未找到', 'Kafka did not respond': 'Kafka 没有响应',
});

const TOAST_DURATION_MS = 5000;

/** The API's state names, by severity. @type {[Severity, string[]][]} */
const STATE_SEVERITIES = [
  ['success', ['resolved', 'armed', 'delivered', 'passed']],
  ['warning', ['acknowledged', 'silenced', 'marked', 'quarantined', 'paused', 'unknown']],
  ['error', ['open', 'tripped', 'failed', 'given up', 'rejected', 'stalled']],
  ['info', ['accepted', 'active', 'shadow']],
];

/** @param {Child} title @param {Child} [description] @param {...Child} actions */
export const renderHeading = (title, description, ...actions) =>
  h('div.heading', h('div', h('h1', title), description && h('p.muted', description)), h('div.row', actions));

/** @param {Child} title @param {Child} content @param {...Child} actions shown beside `title` */
export const renderCard = (title, content, ...actions) =>
  h('section.card', title && h('header', h('h2', title), h('div.row', actions)), content);

/** @param {string} href @param {...Child} content */
export const renderLinkButton = (href, ...content) => h('a.button', {href}, content);

/** @param {{id: string, key: string}} caseRecord @param {'_blank'} [target] */
export const renderCaseLink = ({id, key}, target) => h('a.mono', {href: buildUrl('/cases/{id}', {id}), target}, key);

/** @param {Child} text @param {Severity} [severity] */
export const renderBadge = (text, severity) => h('span.badge', {class: severity}, text);

/** @param {string} state a state name from the API */
export const renderStateBadge = state =>
  renderBadge(t(state), STATE_SEVERITIES.find(([, states]) => states.includes(state))?.[0]);

/** @param {{label: string, value: Child, note?: Child, severity?: Severity | false, href?: string}} metric */
export function renderTile({label, value, note, severity, href}) {
  const valueElement = h('strong', value);
  const {length} = valueElement.textContent; // CSS derives the font size from --length.
  return h(href ? 'a.tile' : 'div.tile',
    {href, class: `${severity || ''} ${length > 12 ? 'double-width' : ''}`, style: {'--length': length}},
    h('span.muted', label), valueElement, note && h('small.muted', note));
}

/**
 * @param {string} label
 * @param {number} count
 * @param {{severity?: Severity, note?: Child, href?: string}} [options] `severity` applies only if `count` is positive
 */
export const renderCountTile = (label, count, options) =>
  renderTile({...options, label, value: formatNumber(count), severity: count > 0 && options?.severity});

/** @type {<Row>(rows: Row[], columns: TableColumn<NoInfer<Row>>[]) => HTMLElement} */
export const renderTable = (rows, columns) => h('div.scroll', h('table',
  h('thead', h('tr', columns.map(column => h('th', {scope: 'col', class: column.class}, column.title)))),
  h('tbody', rows.map(row => h('tr', columns.map(column => h('td', {class: column.class}, column.render(row))))))));

/** Renders a definition list, omitting empty values. @param {[name: Child, value: Child][]} properties */
export const renderProperties = properties => h('dl.properties',
  properties.map(([name, value]) => (value || value === 0) && h('div', h('dt', name), h('dd', value))));

/** @param {IconName} icon @param {string} title @param {Child} [hint] @param {...Child} actions */
export const renderEmptyState = (icon, title, hint, ...actions) =>
  h('div.empty-state', renderIcon(icon), h('h2', title), hint && h('p.muted', hint), actions);

/** @param {Severity} severity @param {...Child} content */
export const renderBanner = (severity, ...content) =>
  h('div.banner', {class: severity}, renderIcon(severity === 'success' ? 'check' : 'warning'), h('div', content));

/**
 * Renders a details element, whose content is created when it first opens.
 * @type {(summary: string, render: () => Node) => Node}
 */
export function renderLazyDetails(summary, render) {
  const details = h('details', h('summary', summary));
  details.addEventListener('toggle', () => details.append(render()), {once: true});
  return details;
}

/** @param {RequestError} error @param {() => void} retry */
export function renderError(error, retry) {
  if (error.status === undefined) console.error(error);
  const title = new Map([
    [400, t('Invalid request')], [403, t('Permission denied')], [404, t('Not found')],
    [503, t('Kafka did not respond')],
  ]).get(error.status ?? 0) ?? t('This page could not be loaded');
  const action = error.status === 400 && location.search
    ? renderLinkButton(location.pathname, t('Clear the filters'))
    : h('button', {onclick: retry}, renderIcon('retry'), t('Try again'));
  return h('div.card.load-error', {role: 'alert'}, renderEmptyState('warning', title, error.message, action));
}

const toastContainer = document.body.appendChild(h('div.toasts', {role: 'status'}));

/** @param {string} message */
export function showToast(message) {
  const toast = toastContainer.appendChild(h('div.toast', renderIcon('check'), message));
  setTimeout(() => toast.remove(), TOAST_DURATION_MS);
}
