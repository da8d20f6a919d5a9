// The client of the HTTP API.
import {parseJson} from './decimal.js';
import {createTranslator} from './i18n.js';

const t = createTranslator({
  'The console did not respond. Check that its process is running.': '控制台没有响应。它的进程还在运行吗？',
});

export const API_PREFIX = '/api/v1';
const SESSION_PATHS = new Set(['/login', '/logout', '/me']);

/** A failed request. `status` is 0 if there was no response. */
class ApiError extends Error {
  /** @param {number} status @param {Api.Problem} body */
  constructor(status, body) {
    super(body.error);
    this.status = status;
    this.body = body;
  }
}

/** @type {(thrown: unknown) => RequestError} */
export const toError = thrown => thrown instanceof Error ? thrown : new Error(String(thrown));

/**
 * Replaces each `{name}` in `path` with that parameter, and appends the other non-empty parameters as the query string.
 * @param {string} path
 * @param {UrlParameters} [parameters]
 */
export function buildUrl(path, parameters = {}) {
  const query = new URLSearchParams();
  for (const [name, value] of Object.entries(parameters)) {
    if (!path.includes(`{${name}}`) && value != null && value !== '' && value !== false) query.set(name, String(value));
  }
  const expandedPath = path.replace(/\{(\w+)\}/g, (_, name) => encodeURIComponent(String(parameters[name])));
  return String(query) ? `${expandedPath}?${query}` : expandedPath;
}

/**
 * Returns the non-empty `values` whose key is in `names`.
 * @param {Record<string, string>} values
 * @param {string[]} names
 */
export const pickValues = (values, names) =>
  Object.fromEntries(names.filter(name => values[name]).map(name => [name, values[name]]));

let reauthenticate = async () => false;

/** Sets the handler of status 401. If it returns true, the request is retried. @param {() => Promise<boolean>} handler */
export function setReauthenticationHandler(handler) { reauthenticate = handler; }

/** @param {string} url relative to API_PREFIX @param {RequestInit} options */
async function sendRequest(url, options) {
  let response, text;
  try {
    response = await fetch(API_PREFIX + url, options);
    text = await response.text();
  } catch (error) {
    if (options.signal?.aborted) throw error;
    throw new ApiError(0, {error: t('The console did not respond. Check that its process is running.')});
  }
  if (response.status === 401 && !SESSION_PATHS.has(url) && await reauthenticate()) return sendRequest(url, options);
  const isJson = response.headers.get('Content-Type')?.includes('json');
  if (response.ok) return isJson ? parseJson(text) : text;
  throw new ApiError(response.status, isJson ? parseJson(text) : {error: `${response.status} ${response.statusText}`});
}

/**
 * @type {<Path extends keyof Api.GetResponses>(path: Path, parameters?: UrlParameters, signal?: AbortSignal)
 *   => Promise<Api.GetResponses[Path]>}
 */
export const fetchJson = (path, parameters, signal) => sendRequest(buildUrl(path, parameters), {signal});

/**
 * @type {<Path extends keyof Api.PostResponses>(path: Path, body: object,
 *   options?: {parameters?: UrlParameters, signal?: AbortSignal}) => Promise<Api.PostResponses[Path]>}
 */
export const postJson = (path, body, {parameters, signal} = {}) => sendRequest(buildUrl(path, parameters),
  {method: 'POST', headers: {'Content-Type': 'application/json'}, body: JSON.stringify(body), signal});
