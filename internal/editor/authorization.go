package editor

import (
	"cmp"
	"slices"
	"strings"

	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/proxy/validate"
)

// forbiddenEditError is an auth.ErrForbidden with the YAML path of the edited setting.
type forbiddenEditError struct {
	error
	path []string
}

func (e forbiddenEditError) Unwrap() error { return e.error }

func newAdminOnlyError(action string, path ...string) error {
	return forbiddenEditError{auth.NewForbiddenError("only an admin may %s", action), path}
}

// topologyEdit compares parsed settings, so it also detects a change that is made through a YAML anchor.
type topologyEdit struct {
	principal     auth.Principal
	before, after *config.Topology
}

func (e topologyEdit) isChanged(path []string, ignoredKeys ...string) bool {
	return e.before.MarshalPath(path, ignoredKeys...) != e.after.MarshalPath(path, ignoredKeys...)
}

// authorizeEdit lets a member change only the rules, routing and gate entries of the member's teams. Every other
// section, including any that is added to the format later, needs an admin.
func authorizeEdit(principal auth.Principal, before, after *config.Topology) error {
	if principal.Role == auth.Admin {
		return nil
	}
	e := topologyEdit{principal, before, after}
	return cmp.Or(principal.RequireRole(auth.Member),
		e.authorizeSections(), e.authorizeRules(), e.authorizeTeams(), e.authorizeGateEntries())
}

func (e topologyEdit) requireOwnership(team, resource string, path ...string) error {
	if err := e.principal.RequireOwnership(team, resource); err != nil {
		return forbiddenEditError{err, path}
	}
	return nil
}

func (e topologyEdit) authorizeSections() error {
	for _, section := range slices.Concat(e.before.ListSections(), e.after.ListSections()) {
		if !slices.Contains([]string{"rules", "teams", "gate"}, section) && e.isChanged([]string{section}) {
			return newAdminOnlyError("change "+section, section)
		}
	}
	if (e.before.Gate == nil) != (e.after.Gate == nil) || e.isChanged([]string{"gate"}, "topics") {
		return newAdminOnlyError("add, remove or set up the gate", "gate")
	}
	return nil
}

func (e topologyEdit) authorizeRules() (err error) {
	for _, rule := range slices.Concat(e.before.Rules, e.after.Rules) {
		if err == nil && e.isChanged([]string{"rules", rule.Name}) {
			err = e.requireOwnership(rule.Team, "rule "+rule.Name, "rules", rule.Name)
		}
	}
	return err
}

func (e topologyEdit) authorizeTeams() (err error) {
	listTeams := func(t *config.Topology) []string { return slices.Sorted(slices.Values(config.ListNames(t.Teams))) }
	if !slices.Equal(listTeams(e.before), listTeams(e.after)) {
		return newAdminOnlyError("add or remove a team", "teams")
	}
	for _, team := range e.after.Teams {
		if err == nil && e.isChanged([]string{"teams", team.Name}) {
			err = e.requireOwnership(team.Name, "this routing", "teams", team.Name)
		}
	}
	return err
}

// authorizeGateEntries needs more than ownership, because a new entry or a new order of globs can take precedence over
// another team's entry, and a mode other than observe affects every team's producers.
func (e topologyEdit) authorizeGateEntries() error {
	if e.before.Gate == nil || e.after.Gate == nil {
		return nil
	}
	oldEntries, newEntries, oldRules := e.before.Gate.Topics, e.after.Gate.Topics, validate.NewRules(e.before)
	for _, entry := range slices.Concat(oldEntries, newEntries) {
		path := []string{"gate", "topics", entry.Name}
		oldEntry, newEntry := config.Find(oldEntries, entry.Name), config.Find(newEntries, entry.Name)
		if oldEntry != nil && newEntry != nil && !e.isChanged(path) {
			continue
		}
		err := e.requireOwnership(entry.Team, "topic "+entry.Name, path...)
		switch {
		case err != nil, newEntry == nil:
		case newEntry.Mode != config.Observe && (oldEntry == nil || oldEntry.Mode != newEntry.Mode):
			err = newAdminOnlyError("set the mode to "+string(newEntry.Mode), append(path, "mode")...)
		case oldEntry == nil && isGlob(entry.Name):
			err = newAdminOnlyError("add a glob of topics", path...)
		case oldEntry == nil && oldRules.FindTopic(entry.Name) != nil:
			err = e.requireOwnership(oldRules.FindTopic(entry.Name).Team, "topic "+entry.Name, path...)
		}
		if err != nil {
			return err
		}
	}
	if !slices.Equal(listCommonGlobs(oldEntries, newEntries), listCommonGlobs(newEntries, oldEntries)) {
		return newAdminOnlyError("change the order of globs", "gate", "topics")
	}
	return nil
}

// listCommonGlobs returns the globs that both lists have, in the order of entries.
func listCommonGlobs(entries, otherEntries []*config.GateTopic) []string {
	return slices.DeleteFunc(config.ListNames(entries), func(name string) bool {
		return !isGlob(name) || config.Find(otherEntries, name) == nil
	})
}

func isGlob(name string) bool { return strings.ContainsAny(name, "*?[") }
