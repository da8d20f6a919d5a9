package query

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/topics"
)

type SilenceStatus struct {
	event.Silence
	// UnmatchableCause is the result of ExplainUnmatchable for an active silence.
	UnmatchableCause string `json:"unmatchable,omitempty"`
	// Suppressed is nil in the result of ListSilences.
	Suppressed *Suppressed `json:"held_back,omitempty"`
}

// Suppressed summarizes the notifications that a silence suppressed for at least one receiver, within the retention
// of the history topic.
type Suppressed struct {
	CaseCount int `json:"case_count"`
	// OpenCaseCount of the cases will be notified when the silence ends, unless another silence matches them.
	OpenCaseCount int `json:"open_case_count"`
	// Cases has the open cases and then the closed ones, each in descending order of absolute difference, up to 100 in all.
	Cases []SuppressedCase `json:"cases"`
	// Notifications covers the notification types that are not about cases.
	Notifications []SuppressedNotifications `json:"notices"`
}

// SuppressedCase is the current state of a case whose notification was suppressed.
type SuppressedCase struct {
	ID         string         `json:"id"`
	Rule       string         `json:"rule"`
	Key        string         `json:"key"`
	State      string         `json:"state"`
	Difference decimal.Number `json:"present_difference"`
}

// SuppressedNotifications counts the records, dead letters or keys in the suppressed notifications with one Type
// and Subject. A stall counts as 1.
type SuppressedNotifications struct {
	Type    string `json:"type"`
	Subject string `json:"subject"`
	Count   int64  `json:"count"`
}

// ListSilences returns the active silences, and the expired ones if includeExpired is set, oldest first.
func (s *Store) ListSilences(ctx context.Context, includeExpired bool) (statuses []SilenceStatus, err error) {
	err = s.silences.WithLock(ctx, func(table *event.SilenceTable, cursor topics.Cursor) error {
		err := s.catchUp(ctx, s.client.Topics.Silences, time.Time{}, cursor, newDecodingVisitor("a silence", table.Apply))
		for _, silence := range *table {
			if silence.EndsAt.After(time.Now()) {
				statuses = append(statuses, SilenceStatus{silence, ExplainUnmatchable(s.GetConfig(), silence.Matchers), nil})
			} else if includeExpired {
				statuses = append(statuses, SilenceStatus{Silence: silence})
			}
		}
		return err
	})
	slices.SortFunc(statuses, func(a, b SilenceStatus) int { return a.CreatedAt.Compare(b.CreatedAt) })
	return statuses, err
}

// GetSilence returns the silence with id, including what it has suppressed.
func (s *Store) GetSilence(ctx context.Context, id string) (SilenceStatus, error) {
	statuses, err := s.ListSilences(ctx, true)
	i := slices.IndexFunc(statuses, func(silence SilenceStatus) bool { return silence.ID == id })
	if err != nil || i < 0 {
		return SilenceStatus{}, cmp.Or(err, apierror.NewNotFound("there is no silence %q", id))
	}
	statuses[i].Suppressed, err = s.summarizeSuppressed(ctx, id)
	return statuses[i], err
}

func (s *Store) summarizeSuppressed(ctx context.Context, silenceID string) (*Suppressed, error) {
	// The maps deduplicate: an event is recorded once for each receiver, and again after a crash.
	caseIDs, eventCounts := map[string]bool{}, map[SuppressedNotifications]map[string]int64{}
	err := s.visitDeliveries(ctx, []string{silenceKeyPrefix + silenceID}, func(delivery event.Delivery) {
		for _, id := range delivery.CaseIDs {
			caseIDs[id] = true
		}
		group := SuppressedNotifications{Type: delivery.Type, Subject: delivery.Subject}
		if eventCounts[group] != nil {
			maps.Copy(eventCounts[group], delivery.EventCounts)
		} else if delivery.EventCounts != nil {
			eventCounts[group] = delivery.EventCounts
		}
	})
	if err != nil {
		return nil, err
	}
	suppressed := &Suppressed{Cases: []SuppressedCase{}, Notifications: []SuppressedNotifications{}}
	for group, countByEvent := range eventCounts {
		for _, count := range countByEvent {
			group.Count += count
		}
		suppressed.Notifications = append(suppressed.Notifications, group)
	}
	slices.SortFunc(suppressed.Notifications, func(a, b SuppressedNotifications) int {
		return cmp.Or(cmp.Compare(a.Type, b.Type), cmp.Compare(a.Subject, b.Subject))
	})
	if len(caseIDs) == 0 {
		return suppressed, nil
	}
	return suppressed, s.WithCaseIndex(ctx, func(index *caseindex.Index) error {
		suppressed.addCases(index, caseIDs)
		return nil
	})
}

func (s *Suppressed) addCases(index *caseindex.Index, caseIDs map[string]bool) {
	const maxSuppressedCases = 100
	var openCases, closedCases []SuppressedCase
	for id := range caseIDs {
		c := index.GetCase(id)
		if c == nil {
			continue
		}
		summary := SuppressedCase{c.ID, c.Rule, c.Key, c.State, c.GetCurrentDifference()}
		if event.IsClosed(c.State) {
			closedCases = append(closedCases, summary)
		} else {
			openCases = append(openCases, summary)
		}
	}
	s.CaseCount, s.OpenCaseCount = len(openCases)+len(closedCases), len(openCases)
	for _, group := range [][]SuppressedCase{openCases, closedCases} {
		slices.SortFunc(group, func(a, b SuppressedCase) int {
			return cmp.Or(b.Difference.Abs().Cmp(a.Difference.Abs()), cmp.Compare(a.Key, b.Key), cmp.Compare(a.ID, b.ID))
		})
		s.Cases = append(s.Cases, group[:min(len(group), maxSuppressedCases-len(s.Cases))]...)
	}
}

// labelSets has the labels, other than team and receiver, of a notification about a case, a violation and a stalled
// source. The labels of every other notification are a subset of one of these.
var labelSets = [][]string{{"rule", "key"}, {"rule", "topic", "field", "owner"}, {"source"}}

// ExplainUnmatchable returns the reason why no notification of topology can satisfy all of matchers, or "". Only
// patterns without * are compared with topology, because a wildcard may match a name that is published later.
func ExplainUnmatchable(topology *config.Topology, matchers map[string]string) string {
	labels := slices.Sorted(maps.Keys(matchers))
	labels = slices.DeleteFunc(labels, func(label string) bool { return label == "team" || label == "receiver" })
	for i, first := range labels {
		for _, second := range labels[i+1:] {
			hasBoth := func(set []string) bool { return slices.Contains(set, first) && slices.Contains(set, second) }
			if !slices.ContainsFunc(labelSets, hasBoth) {
				return fmt.Sprintf("no notification has both the labels %s and %s; add one silence for each", first, second)
			}
		}
	}
	literals := maps.Clone(matchers)
	maps.DeleteFunc(literals, func(_, pattern string) bool { return strings.Contains(pattern, "*") })
	hasViolationLabel := matchers["topic"]+matchers["field"]+matchers["owner"] != ""
	rule := config.Find(topology.Rules, literals["rule"])
	mayBeGateRule := topology.Gate != nil && matchers["key"] == "" && (rule == nil || topology.Gate.HasCheck(rule.Name))

	namesByLabel := map[string][]string{
		"team":     config.ListNames(topology.Teams),
		"source":   config.ListNames(topology.Sources),
		"receiver": config.ListNames(topology.Receivers),
	}
	if !mayBeGateRule {
		namesByLabel["rule"] = config.ListNames(topology.Rules)
	}
	for _, label := range slices.Sorted(maps.Keys(literals)) {
		if err := validateName(label, literals[label], namesByLabel[label]); err != nil && len(namesByLabel[label]) > 0 {
			return err.Error()
		}
	}
	switch {
	case hasViolationLabel && topology.Gate == nil:
		return "only the gate's violations have the labels topic, field and owner, and the topology has no gate"
	case hasViolationLabel && rule != nil && !mayBeGateRule:
		return fmt.Sprintf("rule %s is not a gate rule, so its notifications have no topic, field or owner", rule.Name)
	case mayBeGateRule:
		rule = nil
	}
	return explainTeamMismatch(topology, literals, rule)
}

// explainTeamMismatch returns "" if one team owns rule, reads the source in literals, and uses the receiver in
// literals. Otherwise it describes the mismatch.
func explainTeamMismatch(topology *config.Topology, literals map[string]string, rule *config.Rule) string {
	teams, subject := config.ListNames(topology.Teams), "any team"
	if rule != nil {
		teams, subject = []string{rule.Team}, "rule "+rule.Name
	} else if source := config.Find(topology.Sources, literals["source"]); source != nil {
		teams, subject = nil, "source "+source.Name
		for _, side := range source.Sides {
			teams = append(teams, side.Rule.Team)
		}
	}
	if team := literals["team"]; team != "" {
		if !slices.Contains(teams, team) {
			return fmt.Sprintf("team %s receives no notifications for %s", team, subject)
		}
		teams, subject = []string{team}, "team "+team
	}
	receiverName := literals["receiver"]
	usesReceiver := func(team string) bool { return slices.Contains(topology.ListReceivers(team), receiverName) }
	if receiverName != "" && len(topology.Teams) > 0 && !slices.ContainsFunc(teams, usesReceiver) {
		return fmt.Sprintf("receiver %s receives no notifications for %s that can be silenced", receiverName, subject)
	}
	return ""
}
