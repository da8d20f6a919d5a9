import {renderCard} from '../lib/components.js';
import {h} from '../lib/dom.js';
import {renderLoginForm} from '../lib/login.js';
import {getCurrentUser} from '../lib/session.js';

/** Returns `next` if it is a page of this origin, and otherwise '/', which prevents an open redirect. */
function getRedirectUrl(next = '/') {
  const url = URL.parse(next, location.origin);
  return url?.origin === location.origin && !url.pathname.startsWith('/login') ? url.href : '/';
}

/** @param {PageContext} context */
export default async function renderLoginPage(context) {
  const redirectToNext = () => location.replace(getRedirectUrl(context.query.next));
  if (!await getCurrentUser()) return h('div.login', renderCard('', h('div.padded', renderLoginForm(redirectToNext))));
  redirectToNext();
  return null;
}
