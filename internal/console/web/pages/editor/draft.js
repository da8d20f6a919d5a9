// The configuration being edited: its YAML text, and a queue of form edits that the server has not yet applied to it.
// Both are saved to sessionStorage on every change, so a failed request loses no input.
import {postJson, toError} from '../../lib/api.js';
import {getCurrentUser} from '../../lib/session.js';
import {findUnknownColumns} from './columns.js';
import {applyEdit, getChild, hasPrefix, isMapping, isSameOutline, listKeys} from './outline.js';

const DEBOUNCE_MS = 200, RETRY_MS = 2000, MAX_EDITS_PER_REQUEST = 100;

export class Draft {
  /** Diagnostics that prevent publishing. @type {Api.Diagnostic[]} */
  errors = [];
  /** @type {Api.Diagnostic[]} */
  warnings = [];
  /** The outline of the last text that parsed, with the queued edits applied. @type {Outline} */
  outline = {};
  /** Incremented when `outline` changes other than through `enqueueEdit`. */
  outlineVersion = 0;
  /** Incremented on each input. */
  revision = 0;
  /** False while `text` is not a YAML mapping. */
  isParsable = true;
  /** The first and last line of the entry at `entryPath`. */
  entryLines = [0, 0];
  /** The error of the last check request. @type {RequestError | undefined} */
  checkError;
  /** The reason why an edit was rejected and undone. @type {Error | undefined} */
  editError;
  onChange = () => {};

  /** @type {Edit[]} */
  #edits;
  /** The number of leading #edits that are in flight. */
  #sentCount = 0;
  #batchSize = MAX_EDITS_PER_REQUEST;
  /** The last text that the server checked. @type {string | undefined} */
  #checkedText;
  #pendingCheck = Promise.resolve();
  #checkTimer = 0;
  #signal;
  /** @type {Api.ColumnRead[] | undefined} */
  #columnReads;

  /**
   * Restores the draft from sessionStorage, or starts one from `latestVersion`.
   * @param {Api.Version & {written: string}} latestVersion
   * @param {string[]} entryPath the path of the rule, topic or team being edited; empty for the whole text
   * @param {AbortSignal} signal
   */
  constructor(latestVersion, entryPath, signal) {
    /** @type {{base?: number, text?: string, edits?: Edit[]}} */
    const {base = latestVersion.number, text = latestVersion.written, edits = []} =
      JSON.parse(sessionStorage.draft ?? '{}');
    this.latestVersion = latestVersion;
    this.entryPath = entryPath;
    this.text = text;
    this.baseVersion = text === latestVersion.written ? latestVersion.number : base;
    this.#edits = edits;
    this.#signal = signal;
  }

  /** Returns this tab's draft after its first check. @param {PageContext} context @param {string[]} [entryPath] */
  static async open(context, entryPath = []) {
    // getCurrentUser removes a saved draft that belongs to another user.
    const [latestVersion] =
      await Promise.all([context.fetchJson('/versions/{version}', {version: 'latest'}), getCurrentUser()]);
    const draft = new Draft(latestVersion, entryPath, context.signal);
    await draft.waitForCheck();
    if (draft.checkError) {
      const {status, message} = draft.checkError;
      if (!draft.isModified || status !== 400 && status !== 404) throw draft.checkError;
      draft.isParsable = false;
      draft.errors = [{line: 1, column: 1, path: [], message}];
    }
    return draft;
  }

  get isModified() { return this.text !== this.latestVersion.written || this.#edits.length > 0; }

  get hasStaleBase() { return this.baseVersion !== this.latestVersion.number; }

  /** The draft as the API accepts it. It includes the queued edits only after `waitForCheck`. */
  get requestBody() { return {base: this.baseVersion, text: this.text}; }

  /** The server rejects edits to a text that does not parse, so they stay queued until a check shows that it does. */
  get #canSendEdits() { return this.text === this.#checkedText && this.isParsable; }

  get #needsCheck() { return this.text !== this.#checkedText || this.#canSendEdits && this.#edits.length > 0; }

  /** @param {string[]} path */
  getNode(path) { return path.reduce(getChild, this.outline); }

  /** Returns the keys of the mapping at `path`. @param {string[]} path */
  getKeys(path) { return listKeys(this.getNode(path)); }

  /** Removes the saved draft. The caller must navigate or reload. */
  discard() { sessionStorage.removeItem('draft'); }

  /**
   * Merges the draft with the latest version and saves the result. The caller must reload the page.
   * @param {{latest: number, resolutions: Api.Resolution[]}} [resolvedConflicts]
   * @returns {Promise<void>}
   */
  async rebase(resolvedConflicts) {
    await this.waitForCheck();
    if (this.checkError) throw this.checkError;
    const {revision} = this;
    const rebased = await postJson('/drafts/rebase', {...this.requestBody, ...resolvedConflicts}, {signal: this.#signal});
    if (revision !== this.revision) return this.rebase(resolvedConflicts);
    sessionStorage.draft = JSON.stringify(rebased);
  }

  /** @param {string} text */
  setText(text) {
    this.text = text;
    this.#recordInput();
  }

  /**
   * Applies `edit` to `outline` and queues it, replacing the last unsent edit if it overwrites that.
   * @param {Edit} edit
   */
  enqueueEdit(edit) {
    const lastUnsent = this.#edits.slice(this.#sentCount).at(-1);
    if (lastUnsent?.value != null && edit.value != null && hasPrefix(lastUnsent.path, edit.path)) this.#edits.pop();
    this.#edits.push(edit);
    this.outline = applyEdit(this.outline, edit);
    this.#recordInput();
  }

  #recordInput() {
    this.revision++;
    this.editError = undefined;
    this.#scheduleCheck(DEBOUNCE_MS);
    this.#saveAndNotify();
  }

  #saveAndNotify() {
    if (this.#signal.aborted) return; // The next page owns the saved draft.
    if (this.isModified) sessionStorage.draft = JSON.stringify({...this.requestBody, edits: this.#edits});
    else this.discard();
    this.onChange();
  }

  /** @param {number} delayMillis */
  #scheduleCheck(delayMillis) {
    clearTimeout(this.#checkTimer);
    this.#checkTimer = setTimeout(() => this.waitForCheck(), delayMillis);
  }

  /** Resolves when all input is checked or a check fails. Checks run serially: each uses the previous one's text. */
  waitForCheck() {
    this.#pendingCheck = this.#pendingCheck.then(async () => {
      this.checkError = undefined;
      while (this.#needsCheck && !this.checkError) {
        this.checkError = await this.#sendCheck();
        this.#saveAndNotify();
      }
      const status = this.checkError?.status;
      if (status === 0 || status && status >= 500) this.#scheduleCheck(RETRY_MS);
      if (!this.#signal.aborted) this.onChange();
    });
    return this.#pendingCheck;
  }

  /** Sends the text and a batch of edits. It returns any error other than a rejected edit. */
  async #sendCheck() {
    const body = this.requestBody, edits = this.#canSendEdits ? this.#edits.slice(0, this.#batchSize) : [];
    this.#sentCount = edits.length;
    try {
      const response = await postJson('/drafts/check', {...body, edits, entry: this.entryPath}, {signal: this.#signal});
      if (this.text === body.text) this.#applyResponse(response);
    } catch (thrown) {
      const error = toError(thrown);
      if (error.status !== 400 || edits.length === 0) return error;
      if (edits.length > 1) this.#batchSize = 1; // Retrying one edit at a time isolates the rejected one.
      else this.#dropFirstEdit(error);
    } finally {
      this.#sentCount = 0;
    }
  }

  /** @param {Api.CheckedDraft} response */
  #applyResponse({text, mistakes: errors, lines: entryLines, outline, column_reads: columnReads}) {
    this.#edits.splice(0, this.#sentCount);
    if (this.#edits.length === 0) this.#batchSize = MAX_EDITS_PER_REQUEST;
    Object.assign(this, {text, errors, entryLines, isParsable: isMapping(outline)});
    this.#checkedText = text;
    this.#columnReads = columnReads;
    findUnknownColumns(columnReads).then(warnings => {
      if (this.#columnReads !== columnReads || this.#signal.aborted) return;
      this.warnings = warnings;
      this.onChange();
    });
    if (!this.isParsable) return;
    const editedOutline = this.#edits.reduce(applyEdit, outline);
    if (!isSameOutline(editedOutline, this.outline)) this.outlineVersion++;
    this.outline = editedOutline;
  }

  /** Drops the first edit and, if it is a rename, all edits under the new name. @param {Error} error */
  #dropFirstEdit(error) {
    const [{path, rename}, ...laterEdits] = this.#edits;
    this.#edits = laterEdits.filter(edit => !rename || !hasPrefix(edit.path, [...path.slice(0, -1), rename]));
    this.editError = error;
    this.#checkedText = undefined; // Forces another check, whose response restores `outline`.
  }
}
