package config

import (
	"strconv"
	"time"

	"tallygate/internal/decimal"
)

// Heartbeat is the URL of an external monitor, which is requested periodically while every stage is healthy.
type Heartbeat struct {
	Hook
	// Interval is the time between requests; at least 1s.
	Interval Duration `yaml:"every" default:"1m"`
}

// Breaker trips when a rule has more open cases than Cases, or the sum of their differences is above Amount.
type Breaker struct {
	// Cases is the number of open cases above which the breaker trips.
	Cases *int `yaml:"cases" json:"cases,omitempty"`
	// Amount is the sum of the open cases' absolute differences above which the breaker trips.
	Amount *decimal.Number `yaml:"amount" json:"amount,omitempty"`
	// Receivers are notified of each trip and reset, in addition to the rule's team.
	Receivers []string `yaml:"receivers" json:"-"`
}

func (t *Topology) validateAlerting(root Cursor) {
	if t.Console.URL != "" && !IsWebURL(t.Console.URL) {
		root.Descend("console", "url").Errorf("expected a URL that starts with http:// or https://")
	}
	if h := t.Heartbeat; h != nil {
		validateURL(root.Descend("heartbeat", "url"), h.URL)
		if h.Interval.Duration < time.Second {
			root.Descend("heartbeat", "every").Errorf("must be at least 1s")
		}
	}
	for _, rule := range t.Rules {
		b, cursor := rule.Breaker, root.Descend("rules", rule.Name, "breaker")
		if b == nil {
			continue
		}
		if b.Cases == nil && b.Amount == nil {
			cursor.Errorf("needs cases, amount or both: the thresholds above which the breaker trips")
		}
		if b.Amount != nil && b.Amount.Sign() < 0 {
			cursor.Descend("amount").Errorf("must be 0 or more; differences are added up without their signs")
		}
		t.validateReceiverNames(cursor, b.Receivers)
	}
}

// Team is notified of its rules' cases and of its owners' violations.
type Team struct {
	Named
	// Receivers lists names under `receivers`. Without any, the team's notifications are logged.
	Receivers []string `yaml:"receivers"`
	// Owns lists the values of a gate topic's `owner` that map to this team.
	Owns []string `yaml:"owns"`
}

// ListReceivers returns the receivers of the team called name. If there are no teams, it returns all receivers.
func (t *Topology) ListReceivers(name string) []string {
	if len(t.Teams) == 0 {
		return ListNames(t.Receivers)
	}
	if team := Find(t.Teams, name); team != nil {
		return team.Receivers
	}
	return nil
}

func (t *Topology) validateTeams(root Cursor) {
	for _, r := range t.Receivers {
		r.validate(root.Descend("receivers", r.Name))
	}
	t.validateAlerting(root)
	owners := map[string]string{}
	for _, team := range t.Teams {
		cursor := root.Descend("teams", team.Name)
		t.validateReceiverNames(cursor, team.Receivers)
		for i, owner := range team.Owns {
			if other, isOwned := owners[owner]; isOwned && other != team.Name {
				cursor.Descend("owns", strconv.Itoa(i)).Errorf("team %s owns %q too", other, owner)
			}
			owners[owner] = team.Name
		}
	}
}

func (t *Topology) validateReceiverNames(cursor Cursor, names []string) {
	for i, name := range names {
		ResolveReference(cursor.Descend("receivers", strconv.Itoa(i)), "receiver", t.Receivers, name)
	}
}

// resolveTeam validates name and returns it, or the only team's name if name is empty. If there are no teams, any
// name is valid and serves as a label.
func (t *Topology) resolveTeam(cursor Cursor, name string) string {
	switch {
	case len(t.Teams) == 0:
	case name != "":
		ResolveReference(cursor, "team", t.Teams, name)
	case len(t.Teams) == 1:
		return t.Teams[0].Name
	case !cursor.doc.isAtLimit():
		cursor.Errorf("is missing; expected one of %v", ListNames(t.Teams))
	}
	return name
}
