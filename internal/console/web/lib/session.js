// The current user, reauthentication and logout.
import {buildUrl, fetchJson, postJson, setReauthenticationHandler} from './api.js';
import {showToast} from './components.js';
import {h} from './dom.js';
import {joinLabels} from './format.js';
import {createTranslator} from './i18n.js';
import {renderIcon} from './icons.js';
import {showLoginDialog} from './login.js';
import {getCurrentUrl} from './router.js';

const t = createTranslator({'Log out': '退出登录', 'viewer': '只读', 'member': '团队成员', 'admin': '管理员'});

/** @type {Api.Principal | null} */
let currentUser = null;
/** @type {Promise<Api.Principal | null> | undefined} */
let pendingLogin;

/** Also clears sessionStorage if it belongs to another user. */
async function fetchCurrentUser() {
  const user = await fetchJson('/me').catch(error => {
    if (error.status !== 401) throw error;
    return null;
  });
  if (!user) return null;
  if ((sessionStorage.user ?? user.name) !== user.name) sessionStorage.clear();
  sessionStorage.user = user.name;
  return user;
}

/** Returns the cached current user, or null if a login is required. */
export async function getCurrentUser() {
  currentUser ??= await fetchCurrentUser();
  return currentUser;
}

/** Returns the current user, or null if nobody is logged in or the console has no authentication. */
export async function getAuthenticatedUser() {
  const user = await getCurrentUser().catch(() => null);
  return user?.authenticated ? user : null;
}

/** Reloads the document and returns true if `user` is not `currentUser`. @param {Api.Principal} user */
function reloadIfUserChanged(user) {
  if (user.name === currentUser?.name) return false;
  location.reload();
  return true;
}

// An expired session is renewed in a dialog, which preserves the page's input and its pending requests.
setReauthenticationHandler(async () => {
  if (!currentUser) return false;
  pendingLogin ??= showLoginDialog(currentUser.name).finally(() => { pendingLogin = undefined; });
  const user = await pendingLogin;
  return user !== null && !reloadIfUserChanged(user);
});

// Tabs share the session cookie, so a login in another tab changes this tab's user too.
addEventListener('visibilitychange', () => {
  if (currentUser?.authenticated && !document.hidden) fetchJson('/me').then(reloadIfUserChanged, () => {});
});

/**
 * Reports whether `user` may modify the resources of `team`. It only hides controls; the server enforces permissions.
 * @param {Api.Principal | null} user
 * @param {string} [team]
 */
export const canModify = (user, team = '') =>
  user?.role === 'admin' || user?.role === 'member' && Boolean(user.teams?.includes(team));

async function logOut() {
  await postJson('/logout', {});
  sessionStorage.clear();
  sessionStorage.user = ''; // Matches no user, so the next login clears anything saved before the page unloads.
  location.assign('/login');
}

export async function renderLogoutButton() {
  const user = await getAuthenticatedUser();
  return user && h('button.borderless#logout', {
    'aria-label': t('Log out'), title: joinLabels(t('Log out'), user.name, ...user.teams ?? []),
    onclick: () => logOut().catch(error => showToast(error.message)),
  }, renderIcon('user'), h('span.desktop-only', `${user.name} · ${t(user.role)} ·`), t('Log out'));
}

/** Redirects to the login page and returns true if `error.status` is 401. @param {RequestError} error */
export function redirectIfUnauthenticated(error) {
  if (error.status === 401) location.replace(buildUrl('/login', {next: getCurrentUrl()}));
  return error.status === 401;
}
