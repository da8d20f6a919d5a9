// Reads and edits an Outline: a draft's YAML document as JSON.

/** @param {Outline} node @returns {node is Record<string, Outline>} */
export const isMapping = node => typeof node === 'object' && node !== null && !Array.isArray(node);

/** @type {(node: Outline, key: string) => Outline} */
export const getChild = (node, key) => isMapping(node) && Object.hasOwn(node, key) ? node[key] : undefined;

/** @param {Outline} node */
export const listEntries = node => isMapping(node) ? Object.entries(node) : [];

/** @param {Outline} node */
export const listKeys = node => listEntries(node).map(([key]) => key);

/** Returns undefined if `node` is absent or null. @param {Outline} node */
export const toOptionalString = node => node == null ? undefined : String(node);

/** Reads a sequence, which YAML may give as a single scalar. @param {Outline} node */
export const toStringList = node => Array.isArray(node) ? node.map(String) : node == null ? [] : [String(node)];

/** @param {string[]} path @param {string[]} prefix */
export const hasPrefix = (path, prefix) => prefix.every((key, index) => path[index] === key);

/**
 * Returns the outline that the server is expected to return after `edit`.
 * @type {(outline: Outline, edit: Edit) => Outline}
 */
export function applyEdit(outline, edit) {
  const [key, ...childPath] = edit.path, entries = listEntries(outline);
  const index = entries.findIndex(([name]) => name === key);
  if (index < 0 && edit.value == null) return outline;
  const value = childPath.length > 0 ? applyEdit(entries[index]?.[1], {...edit, path: childPath}) : edit.value;
  if (childPath.length > 0 || value != null) entries[index < 0 ? entries.length : index] = [key, value];
  else if (edit.rename) entries[index][0] = edit.rename;
  else entries.splice(index, 1);
  return Object.fromEntries(entries);
}

/** @param {Outline} outline */
const serializeOutline = outline => JSON.stringify(outline, (_, node) =>
  typeof node === 'boolean' ? String(node) : isMapping(node) && Object.keys(node).length === 0 ? null : node);

/** Reports whether both outlines render the same form. @param {Outline} a @param {Outline} b */
export const isSameOutline = (a, b) => serializeOutline(a) === serializeOutline(b);
