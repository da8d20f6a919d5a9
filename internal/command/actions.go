package command

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/query"
	"tallygate/internal/query/caseindex"
)

// ActionRequest applies one action to the cases in CaseIDs, or to those that match Filter.
type ActionRequest struct {
	// Kind is acknowledge, assign, comment or accept.
	Kind  string `json:"kind"`
	Actor string `json:"by"`
	// Text is the assignee, the comment, or the reason for accepting.
	Text    string            `json:"text,omitempty"`
	CaseIDs []string          `json:"cases,omitempty"`
	Filter  map[string]string `json:"filter,omitempty"`

	// The remaining fields are optional preconditions, for optimistic concurrency control.

	// Revisions has the expected revision, by ID, of exactly the selected cases. It is also the default of CaseIDs.
	Revisions     map[string]int64 `json:"revisions,omitempty"`
	ExpectedCount *int             `json:"expected_count,omitempty"`
	// ExpectedTotal is the expected sum of the selected cases' absolute differences.
	ExpectedTotal *decimal.Number `json:"expected_total,omitempty"`
}

func (r *ActionRequest) validate() error {
	if err := requireText("by", r.Actor, maxNameBytes); err != nil {
		return err
	}
	if (len(r.CaseIDs) == 0) == (len(r.Filter) == 0) {
		return apierror.NewInvalid("select the cases either by their ids or by a filter, such as rule or state")
	}
	for _, id := range r.CaseIDs {
		if _, hasRevision := r.Revisions[id]; r.Revisions != nil && !hasRevision {
			return apierror.NewInvalid("case %s has no revision; give one for each case, or for none", id)
		}
	}
	switch r.Kind {
	case event.ActionAcknowledge:
		return requireText("the text", cmp.Or(r.Text, "none"), maxTextBytes)
	case event.ActionAssign:
		return requireText("the assignee", r.Text, maxNameBytes)
	case event.ActionComment:
		return requireText("the comment", r.Text, maxTextBytes)
	case event.ActionAccept:
		return requireText("the reason", r.Text, maxTextBytes)
	}
	return apierror.NewInvalid("kind is %q; expected acknowledge, assign, comment or accept", r.Kind)
}

// conflictsWith reports whether the state of c disallows the action. A closed case allows only a comment.
func (r *ActionRequest) conflictsWith(c *caseindex.CaseView) bool {
	return r.Kind != event.ActionComment && event.IsClosed(c.State)
}

// ApplyAction applies request to all the selected cases or to none, and returns one action for each case.
func (s *Service) ApplyAction(ctx context.Context, request ActionRequest) (actions []event.Action, err error) {
	if len(request.CaseIDs) == 0 && len(request.Filter) == 0 {
		request.CaseIDs = slices.Collect(maps.Keys(request.Revisions))
	}
	if err := request.validate(); err != nil {
		return nil, err
	}
	err = s.store.WithCaseIndex(ctx, func(index *caseindex.Index) error {
		selected, err := s.selectCases(&request, index)
		if err != nil {
			return err
		}
		if err := request.checkPreconditions(index, selected); err != nil {
			return err
		}
		actionID, now := generateID(), time.Now().UTC()
		var records []kafka.Record
		for _, c := range selected {
			if err := auth.FromContext(ctx).RequireOwnership(c.Team, "case "+c.ID); err != nil {
				return err
			}
			action := event.Action{
				ID: actionID, Kind: request.Kind, Actor: request.Actor, Time: now, Text: request.Text,
				CaseID: c.ID, Rule: c.Rule, Team: c.Team, Revision: c.Revision,
			}
			if request.Kind == event.ActionAccept {
				action.Difference = new(c.GetCurrentDifference())
			}
			records, actions = append(records, newRecord(c.ID, &action)), append(actions, action)
		}
		return s.produceRecords(ctx, s.client.Topics.Actions, records...)
	})
	return actions, err
}

// selectCases returns the cases of request. A filter skips the cases whose state disallows the action.
func (s *Service) selectCases(request *ActionRequest, index *caseindex.Index) (selected []*caseindex.CaseView, err error) {
	if len(request.Filter) > 0 {
		parameters := url.Values{}
		for key, value := range request.Filter {
			parameters.Set(key, value)
		}
		filter, err := caseindex.ParseFilter(parameters, time.Now())
		if err != nil {
			return nil, err
		}
		if selected = index.ListCases(filter); len(selected) == 0 {
			return nil, s.store.ValidateFilterNames(index, filter)
		}
		return slices.DeleteFunc(selected, request.conflictsWith), nil
	}
	for _, id := range slices.Compact(slices.Sorted(slices.Values(request.CaseIDs))) {
		c, err := query.FindCase(index, id)
		if err != nil {
			return nil, err
		}
		selected = append(selected, c)
	}
	return selected, nil
}

// checkPreconditions returns ErrConflict if selected does not satisfy the preconditions of r, or includes a case
// whose state disallows the action.
func (r *ActionRequest) checkPreconditions(index *caseindex.Index, selected []*caseindex.CaseView) error {
	changes, err := r.findChanges(index, selected)
	if err != nil {
		return err
	}
	if len(changes) > 0 {
		slices.SortStableFunc(changes, func(a, b CaseChange) int { return b.Difference.Abs().Cmp(a.Difference.Abs()) })
		return &ChangedError{changes}
	}
	if err := checkExpectedCount("cases", len(selected), r.ExpectedCount); err != nil || r.ExpectedTotal == nil {
		return err
	}
	var total decimal.Number
	for _, c := range selected {
		if c.Rule != selected[0].Rule {
			return apierror.NewInvalid(
				"an expected total requires cases of one rule, but these are of %s and %s", selected[0].Rule, c.Rule)
		}
		total = total.Add(c.GetAbsoluteDifference())
	}
	if total.Cmp(*r.ExpectedTotal) != 0 {
		return apierror.NewConflict(
			"the total of the differences is %s, not the expected %s; nothing was changed", total, r.ExpectedTotal)
	}
	return nil
}

func (r *ActionRequest) findChanges(index *caseindex.Index, selected []*caseindex.CaseView) ([]CaseChange, error) {
	var changes []CaseChange
	addChange := func(c *caseindex.CaseView, kind string) {
		if r.conflictsWith(c) {
			kind = changeClosed
		}
		changes = append(changes, CaseChange{query.NewCaseRevision(c), kind})
	}
	unselected := maps.Clone(r.Revisions)
	for _, c := range selected {
		expectedRevision, isExpected := r.Revisions[c.ID]
		delete(unselected, c.ID)
		switch {
		case r.Revisions != nil && !isExpected:
			addChange(c, changeAdded)
		case isExpected && expectedRevision != c.Revision, r.conflictsWith(c):
			addChange(c, changeRevised)
		}
	}
	for _, id := range slices.Sorted(maps.Keys(unselected)) {
		c, err := query.FindCase(index, id)
		if err != nil {
			return nil, err
		}
		addChange(c, changeRemoved)
	}
	return changes, nil
}

// The values of CaseChange.Kind. A case is added to or removed from the set that the request selects.
const (
	changeRevised = "revised"
	changeClosed  = "closed"
	changeAdded   = "added"
	changeRemoved = "removed"
)

// CaseChange is a case that violates a precondition of an ActionRequest.
type CaseChange struct {
	query.CaseRevision
	Kind string `json:"change"`
}

func (c CaseChange) String() string {
	subject := fmt.Sprintf("case %s of key %.80q", c.ID, c.Key)
	switch c.Kind {
	case changeClosed:
		return fmt.Sprintf("%s is already %s", subject, c.State)
	case changeAdded:
		return fmt.Sprintf("%s, with a difference of %s, is not among the revisions", subject, c.Difference)
	case changeRemoved:
		return subject + " is no longer among the selected cases"
	}
	return fmt.Sprintf("%s is now at revision %d, with a difference of %s", subject, c.Revision, c.Difference)
}

// ChangedError is an ErrConflict that lists the changed cases, in descending order of absolute difference.
type ChangedError struct{ Changes []CaseChange }

func (e *ChangedError) Unwrap() error { return apierror.ErrConflict }

func (e *ChangedError) Error() string {
	const maxDescribedCount = 3
	var messages []string
	for _, change := range e.Changes[:min(len(e.Changes), maxDescribedCount)] {
		messages = append(messages, change.String())
	}
	if omittedCount := len(e.Changes) - maxDescribedCount; omittedCount > 0 {
		messages = append(messages, fmt.Sprintf("%d more cases have changed", omittedCount))
	}
	return strings.Join(messages, "; ") + "; nothing was changed"
}
