// The login form, used by the login page and by the dialog that renews an expired session.
import {postJson} from './api.js';
import {renderBanner} from './components.js';
import {h, replaceContent} from './dom.js';
import {renderField, renderForm} from './form.js';
import {createTranslator} from './i18n.js';

const t = createTranslator({
  'Log in to Tallygate': '登录 Tallygate', 'Name': '用户名', 'Password or token': '密码或令牌', 'Log in': '登录',
  'The name or the password is wrong.': '用户名或密码错误。',
  'There were too many attempts. Wait a minute.': '尝试次数过多，请一分钟后再试。',
  'An admin adds users in the console section of the topology.': '用户由管理员在拓扑文件的 console 部分添加。',
  'Your login has expired. Log in again to continue; your input is kept.': '登录已过期。重新登录即可继续，已输入的内容会保留。',
});

/** @param {(user: Api.Principal) => void} onLogin @param {string} [expiredName] the user whose session has expired */
export function renderLoginForm(onLogin, expiredName) {
  const errorContainer = h('div', {role: 'alert'});
  const messages = new Map([
    [401, t('The name or the password is wrong.')], [429, t('There were too many attempts. Wait a minute.')],
  ]);
  /** @param {Record<string, string>} credentials */
  const logIn = credentials => postJson('/login', credentials).then(onLogin, error =>
    replaceContent(errorContainer, renderBanner('error', messages.get(error.status) ?? error.message)));
  return renderForm('form.stack', logIn,
    h('div.row', h('img', {src: '/static/icon.svg', alt: '', width: 30, height: 30}), h('h1', t('Log in to Tallygate'))),
    expiredName && h('p.muted', t('Your login has expired. Log in again to continue; your input is kept.')),
    renderField({name: 'name', label: t('Name'), value: expiredName, required: true, autofocus: !expiredName,
      autocomplete: 'username', autocapitalize: 'none'}),
    renderField({name: 'password', label: t('Password or token'), type: 'password', required: true,
      autofocus: Boolean(expiredName), autocomplete: 'current-password'}),
    errorContainer,
    h('button.primary', {type: 'submit'}, t('Log in')),
    h('small.muted', t('An admin adds users in the console section of the topology.')));
}

/** Resolves to the user who logged in, or to null if the dialog was dismissed. @param {string} expiredName */
export function showLoginDialog(expiredName) {
  /** @type {PromiseWithResolvers<Api.Principal | null>} */
  const {promise, resolve} = Promise.withResolvers();
  const dialog = h('dialog', {'aria-label': t('Log in'), onclose: () => resolve(null)},
    renderLoginForm(resolve, expiredName));
  document.body.appendChild(dialog).showModal();
  return promise.finally(() => {
    dialog.close(); // Returns the focus to the page, which remove() alone does not.
    dialog.remove();
  });
}
