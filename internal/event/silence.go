package event

import (
	"strings"
	"time"
)

// SilenceLabels lists the valid keys of Silence.Matchers.
var SilenceLabels = []string{"rule", "team", "key", "topic", "field", "owner", "source", "receiver"}

// Silence is a record of the silences topic. It suppresses the notifications that match all its Matchers. A later
// record with the same ID and an earlier EndsAt ends it early.
type Silence struct {
	Header
	ID string `json:"id"`
	// Matchers maps labels to patterns, in which * matches any substring.
	Matchers  map[string]string `json:"matchers"`
	Actor     string            `json:"by"`
	Reason    string            `json:"reason"`
	CreatedAt time.Time         `json:"created"`
	EndsAt    time.Time         `json:"until"`
	EndedBy   string            `json:"ended_by,omitempty"`
}

// SilenceTable materializes the silences topic, keyed by Silence.ID.
type SilenceTable map[string]Silence

// Apply keeps the record with the earliest EndsAt, so that a duplicate cannot reactivate a silence.
func (t SilenceTable) Apply(record Silence) {
	if stored, found := t[record.ID]; !found || record.EndsAt.Before(stored.EndsAt) {
		t[record.ID] = record
	}
}

// Matches reports whether labels satisfies all Matchers. A missing or empty label matches no pattern.
func (s *Silence) Matches(labels map[string]string) bool {
	for label, pattern := range s.Matchers {
		if labels[label] == "" || !matchWildcard(pattern, labels[label]) {
			return false
		}
	}
	return true
}

// matchWildcard treats only * as syntax. path.Match would also interpret the brackets and slashes that keys contain.
func matchWildcard(pattern, text string) bool {
	literals := strings.Split(pattern, "*")
	remainder, ok := strings.CutPrefix(text, literals[0])
	if len(literals) == 1 {
		return ok && remainder == ""
	}
	for _, literal := range literals[1 : len(literals)-1] {
		if ok {
			_, remainder, ok = strings.Cut(remainder, literal)
		}
	}
	return ok && strings.HasSuffix(remainder, literals[len(literals)-1])
}
