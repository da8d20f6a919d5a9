package event

import (
	"cmp"
	"encoding/json"
	"time"

	"tallygate/internal/decimal"
	"tallygate/internal/expr"
)

// The states of a case. The cases topic has only CaseOpen and CaseResolved; CaseStatus derives the others from actions.
const (
	CaseOpen         = "open"
	CaseResolved     = "resolved"
	CaseAcknowledged = "acknowledged"
	CaseAccepted     = "accepted"
)

var CaseStates = []string{CaseOpen, CaseAcknowledged, CaseResolved, CaseAccepted}

func IsClosed(state string) bool { return state == CaseResolved || state == CaseAccepted }

// Case is a record of the cases topic: a key that failed its rule for the whole grace period. The match stage writes
// the full record when the case opens, at each revision, and when it resolves. A duplicate can follow a later record.
type Case struct {
	Header
	// ID is derived from the rule revision, Key and OpenedAt.
	ID    string `json:"id"`
	Rule  string `json:"rule"`
	Key   string `json:"key"`
	State string `json:"state"`
	Team  string `json:"team"`
	// TeamChanged is set on the first record after the rule was reassigned to Team.
	TeamChanged bool `json:"team_changed,omitempty"`
	// Revision is 0 when the case opens. If the key's rows change and the key still fails, Revision is the event time
	// of the last change, in Unix microseconds.
	Revision int64 `json:"revision"`
	// ReopenCount is how many times a rollback reopened the case after a rule edit closed it. A record supersedes all
	// records with a lower count.
	ReopenCount int64 `json:"reopen_count,omitempty"`
	// FailingSince, OpenedAt and ClosedAt are event times.
	FailingSince time.Time `json:"since"`
	OpenedAt     time.Time `json:"opened"`
	ClosedAt     time.Time `json:"closed,omitzero"`
	// FailedChecks has the names of the checks that failed at OpenedAt, and Failures has their operands.
	FailedChecks []string       `json:"failed"`
	Failures     []expr.Failure `json:"checks"`
	// Difference is the difference of the first failed check that compares amounts, or 0 if there is none.
	Difference decimal.Number `json:"difference"`
	// The Latest fields hold the result of the last revision at which the key could be evaluated. A resolved case
	// omits them, and has the last LatestDifference in FinalDifference.
	LatestDifference   *decimal.Number `json:"latest_difference,omitempty"`
	LatestFailedChecks []string        `json:"latest_failed,omitempty"`
	LatestFailures     []expr.Failure  `json:"latest_checks,omitempty"`
	FinalDifference    *decimal.Number `json:"final_difference,omitempty"`
	// Sides has the key's rows at OpenedAt, by side name.
	Sides map[string]CaseSide `json:"sides"`
	// Shadow is set for a shadow rule, whose cases cause no notification.
	Shadow bool `json:"shadow,omitempty"`
	// CloseCause is set if a configuration change closed the case.
	CloseCause string `json:"cause,omitempty"`
	// Initial is set if a snapshot or a backfill found the failure.
	Initial bool `json:"initial,omitempty"`
	// Preexisting is set if the failure predates the rule or its first snapshot. A breaker counts such a case only
	// after its difference grows.
	Preexisting bool `json:"preexisting,omitempty"`
	// Unconfirmed is set if the re-read of the key's rows from the database failed.
	Unconfirmed bool `json:"unconfirmed,omitempty"`
}

// MaxRowsPerSide is the maximum length of CaseSide.Rows.
const MaxRowsPerSide = 20

// CaseSide has the number of rows that one side has under the key, and the first rows in ID order.
type CaseSide struct {
	RowCount int       `json:"count"`
	Rows     []CaseRow `json:"rows"`
}

// CaseRow is a source row, projected to the fields that the rule maps or checks.
type CaseRow struct {
	ID       string          `json:"id"`
	Position string          `json:"position,omitempty"`
	Time     time.Time       `json:"time"`
	Fields   json.RawMessage `json:"fields"`
}

func (c *Case) IsReopened() bool { return c.ReopenCount > 0 }

// GetCurrentDifference returns the difference at the last evaluation.
func (c *Case) GetCurrentDifference() decimal.Number {
	return *cmp.Or(c.LatestDifference, c.FinalDifference, &c.Difference)
}

func (c *Case) GetAbsoluteDifference() decimal.Number { return c.GetCurrentDifference().Abs() }

// GetCurrentFailedChecks returns the names of the checks that failed at the last evaluation.
func (c *Case) GetCurrentFailedChecks() []string {
	if c.LatestFailedChecks != nil {
		return c.LatestFailedChecks
	}
	return c.FailedChecks
}

// GetCurrentFailures returns the operands of the checks that failed at the last evaluation.
func (c *Case) GetCurrentFailures() []expr.Failure {
	if c.LatestFailures != nil {
		return c.LatestFailures
	}
	return c.Failures
}

// GetPartitionKey returns the Kafka record key, which all cases of one rule and key share.
func (c *Case) GetPartitionKey() []byte { return []byte(c.Rule + "/" + c.Key) }

func (c *Case) Encode() []byte { return Marshal(c) }

func DecodeCase(value []byte) (*Case, error) {
	c := new(Case)
	return c, Unmarshal("a case", value, c)
}

// The values of Action.Kind.
const (
	ActionAcknowledge = "acknowledge"
	ActionAssign      = "assign"
	ActionComment     = "comment"
	ActionAccept      = "accept"
)

// Action is a record of the actions topic: a user's operation on one case.
type Action struct {
	Header
	// ID identifies the API request. All actions of one request share it, as do their duplicates.
	ID    string    `json:"id"`
	Kind  string    `json:"kind"`
	Actor string    `json:"by"`
	Time  time.Time `json:"time"`
	// Text is the assignee, the comment or the reason, depending on Kind.
	Text string `json:"text,omitempty"`

	CaseID string `json:"case"`
	Rule   string `json:"rule"`
	Team   string `json:"team"`
	// Revision is the Case.Revision that was displayed to Actor.
	Revision int64 `json:"revision"`
	// Difference is set for ActionAccept. It is the case's difference at Revision.
	Difference *decimal.Number `json:"difference,omitempty"`
}

// CaseStatus aggregates the records and the actions of one case. They come from two topics, so the result is
// independent of their interleaving and of duplicates.
type CaseStatus struct {
	// Revision is the highest revision of any record.
	Revision int64 `json:"revision,omitempty"`
	// Resolved is set if a record with the highest ReopenCount has the state CaseResolved.
	Resolved    bool  `json:"resolved,omitempty"`
	ReopenCount int64 `json:"reopen_count,omitempty"`
	// AcceptedBelow is the highest accepted revision plus 1, or 0 if no revision was accepted.
	AcceptedBelow int64 `json:"accepted_below,omitempty"`
	Acknowledged  bool  `json:"acknowledged,omitempty"`
}

// ApplyRecord applies the fields of a case record, and reports whether it supersedes all records applied so far.
// A reopened case keeps its highest revision, so an accepted case stays accepted.
func (s *CaseStatus) ApplyRecord(state string, revision, reopenCount int64) bool {
	isLatest := reopenCount > s.ReopenCount ||
		reopenCount == s.ReopenCount && !s.Resolved && (state == CaseResolved || revision > s.Revision)
	s.Revision = max(s.Revision, revision)
	if isLatest {
		s.Resolved, s.ReopenCount = state == CaseResolved, reopenCount
	}
	return isLatest
}

// ApplyAction applies the fields of an action. It ignores an action on a revision that is already accepted.
func (s *CaseStatus) ApplyAction(kind string, revision int64) {
	switch {
	case revision < s.AcceptedBelow:
	case kind == ActionAcknowledge:
		s.Acknowledged = true
	case kind == ActionAccept:
		s.AcceptedBelow, s.Acknowledged = revision+1, false
	}
}

// GetState returns one of CaseStates.
func (s *CaseStatus) GetState() string {
	switch {
	case s.Resolved:
		return CaseResolved
	case s.Revision < s.AcceptedBelow:
		return CaseAccepted
	case s.Acknowledged:
		return CaseAcknowledged
	}
	return CaseOpen
}
