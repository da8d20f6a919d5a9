// Package caseindex is the in-memory read model of the cases and actions topics, with filters, pagination and CSV
// export.
package caseindex

import (
	"cmp"
	"slices"
	"strings"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
)

// CaseView is the latest record of a case, joined with its actions.
type CaseView struct {
	event.Case
	Assignee string         `json:"assignee,omitempty"`
	Actions  []event.Action `json:"actions,omitempty"`
	// Deliveries and KeylessDeadLetterCount are set by the caller, and only in the response for a single case.
	// The count is that of the rule's pending dead letters that have no key.
	Deliveries             []event.Delivery `json:"deliveries,omitempty"`
	KeylessDeadLetterCount int              `json:"keyless_letters,omitempty"`
	// Location identifies the record that has the fields which Index omits.
	Location RecordLocation `json:"-"`
}

type RecordLocation struct {
	Partition int32
	Offset    int64
}

// Index materializes the cases and actions topics. It stores a RecordLocation instead of a case's Failures and Sides,
// so that a million cases fit in memory. The zero value is an empty index. It is not safe for concurrent use.
type Index struct {
	// blocks stores entries contiguously, because every query is a full scan. Each block has a fixed capacity, so that
	// growth never copies entries.
	blocks  [][]entry
	byID    map[string]*entry
	classes map[classKey]*caseClass
}

const entriesPerBlock = 1024

// caseClass interns the attributes that many cases share.
type caseClass struct {
	classKey
	failedChecks, latestFailedChecks []string
	// team is the rule's current team; see SetTeams.
	team string
	// classID is in the range [0, len(Index.classes)).
	classID int
}

type classKey struct {
	rule, recordedTeam, joinedChecks, joinedLatestChecks, closeCause string
	shadow, initial, preexisting, unconfirmed                        bool
}

// entry holds the fields of one case that a scan reads.
type entry struct {
	// caseClass is nil until the first case record is added; actions can arrive earlier.
	*caseClass
	status       event.CaseStatus
	openedMicros int64
	closedMicros int64
	// amount is the absolute value of the current difference.
	amount decimal.Number
	// actionLog is nil until the first action is added.
	actionLog *actionLog
	key       string
	*entryDetail
}

// entryDetail holds the fields that only a CaseView needs.
type entryDetail struct {
	id                           string
	failingSinceMicros, revision int64
	difference                   decimal.Number
	// latestDifference is the FinalDifference of a resolved case.
	latestDifference *decimal.Number
	location         RecordLocation
}

type actionLog struct {
	assignee       string
	acceptedMicros int64
	actions        []event.Action
}

func (x *Index) getOrCreateEntry(id string) *entry {
	if x.byID == nil {
		x.byID, x.classes = map[string]*entry{}, map[classKey]*caseClass{}
	}
	e := x.byID[id]
	if e == nil {
		if len(x.byID)%entriesPerBlock == 0 {
			x.blocks = append(x.blocks, make([]entry, 0, entriesPerBlock))
		}
		block := &x.blocks[len(x.blocks)-1]
		*block = append(*block, entry{entryDetail: &entryDetail{id: id}})
		e = &(*block)[len(*block)-1]
		x.byID[id] = e
	}
	return e
}

func (x *Index) getOrCreateClass(c *event.Case) *caseClass {
	key := classKey{
		c.Rule, c.Team, strings.Join(c.FailedChecks, "\x00"), strings.Join(c.LatestFailedChecks, "\x00"), c.CloseCause,
		c.Shadow, c.Initial, c.Preexisting, c.Unconfirmed,
	}
	class := x.classes[key]
	if class == nil {
		class = &caseClass{key, c.FailedChecks, c.LatestFailedChecks, c.Team, len(x.classes)}
		x.classes[key] = class
	}
	return class
}

// AddCase applies a record of the cases topic, unless an earlier call has superseded it.
func (x *Index) AddCase(c *event.Case, location RecordLocation) {
	e := x.getOrCreateEntry(c.ID)
	if !e.status.ApplyRecord(c.State, c.Revision, c.ReopenCount) && e.caseClass != nil {
		return
	}
	// A resolving record repeats the Failures and Sides of the previous record. The previous offset is closer to those
	// of cases of the same age, so a page needs fewer fetch requests.
	if e.caseClass != nil && c.State == event.CaseResolved {
		location = e.location
	}
	e.caseClass, e.key, e.amount = x.getOrCreateClass(c), c.Key, c.GetAbsoluteDifference()
	e.openedMicros, e.closedMicros = c.OpenedAt.UnixMicro(), c.ClosedAt.UnixMicro()
	*e.entryDetail = entryDetail{
		id: e.id, failingSinceMicros: c.FailingSince.UnixMicro(), revision: c.Revision, difference: c.Difference,
		latestDifference: cmp.Or(c.LatestDifference, c.FinalDifference), location: location,
	}
}

// SetTeams assigns every case, open or closed, to the team of its rule in rules. A case whose rule is not in rules
// has the team of its last record.
func (x *Index) SetTeams(rules []*config.Rule) {
	for _, class := range x.classes {
		class.team = class.recordedTeam
		if rule := config.Find(rules, class.rule); rule != nil {
			class.team = rule.Team
		}
	}
}

// AddAction applies a record of the actions topic, unless it is a duplicate.
func (x *Index) AddAction(action event.Action) {
	e := x.getOrCreateEntry(action.CaseID)
	if e.actionLog == nil {
		e.actionLog = new(actionLog)
	}
	log := e.actionLog
	if slices.ContainsFunc(log.actions, func(stored event.Action) bool { return stored.ID == action.ID }) {
		return
	}
	log.actions = append(log.actions, action)
	e.status.ApplyAction(action.Kind, action.Revision)
	switch action.Kind {
	case event.ActionAssign:
		log.assignee = action.Text
	case event.ActionAccept:
		log.acceptedMicros = action.Time.UnixMicro()
	}
}

func (e *entry) getClosedMicros(state string) int64 {
	if state == event.CaseAccepted {
		return e.actionLog.acceptedMicros
	}
	return e.closedMicros
}

func (e *entry) buildView() *CaseView {
	toTime := func(micros int64) time.Time { return time.UnixMicro(micros).UTC() }
	state := e.status.GetState()
	view := &CaseView{
		Version: event.FormatVersion, ID: e.id, Rule: e.rule, Key: e.key, State: state, Team: e.team,
		Revision: e.revision, ReopenCount: e.status.ReopenCount, Location: e.location,
		FailingSince: toTime(e.failingSinceMicros), OpenedAt: toTime(e.openedMicros),
		ClosedAt: toTime(e.getClosedMicros(state)), CloseCause: e.closeCause,
		FailedChecks: e.failedChecks, LatestFailedChecks: e.latestFailedChecks, Difference: e.difference,
		Shadow: e.shadow, Initial: e.initial, Preexisting: e.preexisting, Unconfirmed: e.unconfirmed,
	}
	if state == event.CaseResolved {
		view.FinalDifference = e.latestDifference
	} else { // An action must name the highest revision, and the record of a reopened case can have a lower one.
		view.LatestDifference, view.Revision = e.latestDifference, e.status.Revision
	}
	if e.actionLog != nil {
		view.Assignee, view.Actions = e.actionLog.assignee, slices.Clip(e.actionLog.actions)
	}
	return view
}

// GetCase returns the case with the given id, or nil.
func (x *Index) GetCase(id string) *CaseView {
	if e := x.byID[id]; e != nil && e.caseClass != nil {
		return e.buildView()
	}
	return nil
}

// Summary has the fields of a case that statistics need.
type Summary struct {
	// ClassID is a small integer for use as a slice index. Cases with equal ClassID have equal Rule and Team.
	ClassID                    int
	Rule, Team, State          string
	Shadow                     bool
	OpenedMicros, ClosedMicros int64
	// Amount is the absolute value of the current difference.
	Amount decimal.Number
}

// VisitSummaries calls visit for each case that matches filter, in unspecified order. It reuses the Summary.
func (x *Index) VisitSummaries(filter Filter, visit func(*Summary)) {
	var s Summary
	x.scanEntries(filter, false, func(e *entry) {
		s.ClassID, s.Rule, s.Team, s.State, s.Shadow = e.classID, e.rule, e.team, e.status.GetState(), e.shadow
		s.OpenedMicros, s.ClosedMicros, s.Amount = e.openedMicros, e.getClosedMicros(s.State), e.amount
		visit(&s)
	})
}
