package event

import (
	"time"

	"tallygate/internal/decimal"
)

// The values of Breaker.State.
const (
	BreakerArmed   = "armed"
	BreakerTripped = "tripped"
)

// Breaker is a record of the breakers topic, keyed by rule: a trip or a reset of the rule's breaker.
type Breaker struct {
	Header
	Rule  string `json:"rule"`
	Team  string `json:"team"`
	State string `json:"state"`
	// TripID is shared by a trip and its reset. A duplicate of the trip can follow the reset.
	TripID string    `json:"trip,omitempty"`
	Time   time.Time `json:"time,omitzero"`
	// CaseCount and Amount are the number and the total absolute difference of the cases that were open at the trip.
	CaseCount int64          `json:"cases"`
	Amount    decimal.Number `json:"amount"`
	// Reason is the exceeded threshold for a trip, and the reason that Actor gave for a reset.
	Reason string `json:"reason,omitempty"`
	Actor  string `json:"by,omitempty"`
}

// BreakerTable materializes the breakers topic. The zero value is an empty table.
type BreakerTable struct {
	// Latest has the last trip or reset of each rule.
	Latest  map[string]Breaker
	applied map[breakerRecordID]bool
}

type breakerRecordID struct{ tripID, state string }

// Apply makes record the latest of its rule, unless it is a duplicate.
func (t *BreakerTable) Apply(record Breaker) {
	if t.Latest == nil {
		t.Latest, t.applied = map[string]Breaker{}, map[breakerRecordID]bool{}
	}
	if id := (breakerRecordID{record.TripID, record.State}); !t.applied[id] {
		t.Latest[record.Rule], t.applied[id] = record, true
	}
}
