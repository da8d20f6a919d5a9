// Renders the layout that all pages share, and starts the router.
import {getTarget, h, replaceContent} from './lib/dom.js';
import {createTranslator, language, selectByLanguage, toggleLanguage} from './lib/i18n.js';
import {renderIcon} from './lib/icons.js';
import {navigate, startRouter} from './lib/router.js';
import {renderLogoutButton} from './lib/session.js';
import {routes} from './routes.js';

const t = createTranslator({
  'Skip to the content': '跳到正文', 'Menu': '菜单', 'Trace an order or a key': '追踪订单号或主键',
  'Switch between light and dark': '切换浅色或深色',
});

const root = document.documentElement;
root.lang = language;
root.dataset.theme = localStorage.theme ?? '';

function toggleTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === 'dark' : matchMedia('(prefers-color-scheme: dark)').matches;
  root.dataset.theme = localStorage.theme = isDark ? 'light' : 'dark';
}

/** @param {boolean} isOpen */
function setMenuOpen(isOpen) {
  document.body.classList.toggle('menu-open', isOpen);
  menuButton.ariaExpanded = String(isOpen);
}

const main = h('main', {id: 'content', tabindex: -1});
const menuLinks = routes.flatMap(({path, icon, title}) =>
  icon ? h('a', {href: path}, renderIcon(icon), selectByLanguage(...title)) : []);
const menuButton = h('button.borderless.menu-button', {
  'aria-label': t('Menu'), 'aria-controls': 'menu', onclick: () => setMenuOpen(!document.body.matches('.menu-open')),
}, renderIcon('menu'));
const searchLabel = t('Trace an order or a key');
const searchInput = h('input', {type: 'search', required: true, placeholder: searchLabel, 'aria-label': searchLabel});
const logoutContainer = h('span.row');

document.body.append(
  h('button.skip-link', {onclick: () => main.focus()}, t('Skip to the content')),
  h('aside.sidebar#menu',
    h('a.brand', {href: '/'}, h('img', {src: '/static/icon.svg', alt: '', width: 26, height: 26}), 'Tallygate'),
    h('nav', {'aria-label': t('Menu')}, menuLinks)),
  h('header.topbar',
    menuButton,
    h('form.search', {role: 'search', onsubmit: event => {
      event.preventDefault();
      navigate('/trace', {key: searchInput.value.trim()});
      searchInput.value = '';
    }}, renderIcon('search'), searchInput, h('kbd', '/')),
    logoutContainer,
    h('button.borderless#language', {onclick: toggleLanguage}, selectByLanguage('中文', 'English')),
    h('button.borderless#theme', {'aria-label': t('Switch between light and dark'), onclick: toggleTheme},
      renderIcon('theme'))),
  main);

addEventListener('keydown', event => {
  if (event.key === 'Escape') {
    setMenuOpen(false);
  } else if (event.key === '/' && !getTarget(event).closest('input, textarea, select, [contenteditable]')) {
    event.preventDefault();
    searchInput.focus();
  }
});
main.addEventListener('click', () => setMenuOpen(false));

renderLogoutButton().then(button => replaceContent(logoutContainer, button));
startRouter(main, routes, route => {
  setMenuOpen(false);
  document.body.classList.toggle('no-navigation', Boolean(route?.hidesNavigation));
  const sectionPath = '/' + location.pathname.split('/')[1];
  for (const link of menuLinks) link.ariaCurrent = link.pathname === sectionPath ? 'page' : null;
});
