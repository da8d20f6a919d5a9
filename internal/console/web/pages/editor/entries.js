// Locates rules, gate topics and teams in the configuration.
import {buildUrl} from '../../lib/api.js';
import {h} from '../../lib/dom.js';
import {toOptionalString} from './outline.js';

const SECTION_PATHS = {rule: ['rules'], topic: ['gate', 'topics'], team: ['teams']};

/** @type {EntryKind[]} */
export const ENTRY_KINDS = ['rule', 'topic', 'team'];

/** Returns the path of the section of `kind`, followed by `keys`. @param {EntryKind} kind @param {...string} keys */
export const getEntryPath = (kind, ...keys) => [...SECTION_PATHS[kind], ...keys];

/** @param {EntryKind} kind @param {string} name */
export const renderEntryLink = (kind, name) => h('a', {href: buildUrl('/rules/edit', {[kind]: name})}, name);

/** If there is exactly one team, it is the default. @param {Draft} draft @param {EntryKind} kind @param {string} name */
export function getEntryTeam(draft, kind, name) {
  if (kind === 'team') return name;
  const teams = draft.getKeys(['teams']);
  return toOptionalString(draft.getNode(getEntryPath(kind, name, 'team'))) ?? (teams.length === 1 ? teams[0] : '');
}

/** A member can assign an entry only to their own teams. @param {Draft} draft @param {Api.Principal | null} user */
export const listAssignableTeams = (draft, user) => user?.role === 'member' ? user.teams ?? [] : draft.getKeys(['teams']);
