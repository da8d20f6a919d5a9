package command

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/proxy/quarantine"
	"tallygate/proxy/validate"
	"tallygate/stages"
	"tallygate/stages/deadletter"
)

type DeadLetterSelection struct {
	query.DeadLetterSelector
	// All is required with an empty selector, so that an omitted field cannot select every dead letter.
	All bool `json:"all,omitempty"`
	// ExpectedCount and Revision, a result of query.HashDeadLetterIDs, are optional preconditions.
	ExpectedCount *int   `json:"expected_count,omitempty"`
	Revision      string `json:"revision,omitempty"`
}

func (s DeadLetterSelection) requireNonEmpty(operation string) error {
	if !s.All && s.IsEmpty() {
		return apierror.NewInvalid("%s requires one of ids, rule, team, stage and all", operation)
	}
	return nil
}

// checkSelected verifies the preconditions, and that the caller owns each of selected.
func (s DeadLetterSelection) checkSelected(ctx context.Context, selected []stages.DeadLetter) error {
	if err := checkExpectedCount("dead letters", len(selected), s.ExpectedCount); err != nil {
		return err
	}
	if s.Revision != "" && s.Revision != query.HashDeadLetterIDs(selected) {
		return apierror.NewConflict(
			"the list of dead letters has changed since revision %s, and now has %d; nothing was changed",
			s.Revision, len(selected))
	}
	for _, deadLetter := range selected {
		if err := auth.FromContext(ctx).RequireOwnership(deadLetter.Team, "dead letter "+deadLetter.ID); err != nil {
			return err
		}
	}
	return nil
}

type RedriveRequest struct {
	DeadLetterSelection
	Actor string `json:"by"`
}

type RedriveResult struct {
	Count int `json:"redriven"`
}

// RedriveDeadLetters writes the inputs of the selected dead letters back to their stages.
func (s *Service) RedriveDeadLetters(ctx context.Context, request RedriveRequest) (result RedriveResult, _ error) {
	if err := cmp.Or(request.requireNonEmpty("redrive"), requireText("by", request.Actor, maxNameBytes)); err != nil {
		return result, err
	}
	p, err := s.store.Plans.FetchEffective(ctx)
	if err != nil {
		return result, err
	}
	if p.Repartition != nil {
		return result, apierror.NewConflict(
			"stage %s is being repartitioned; retry when `tallygate status` shows no pending work", p.Repartition.Stage)
	}
	// The store's view omits the inputs, so read the topics again.
	client := s.client.WithTopics(p.Topics)
	var deadLetters []stages.DeadLetter
	for _, stage := range request.SelectStages(s.store.ListStages(p)) {
		pending, err := deadletter.FetchPending(ctx, client, stage)
		if err != nil {
			return result, err
		}
		deadLetters = append(deadLetters, pending...)
	}
	deadLetters, err = request.SelectDeadLetters(deadLetters)
	if err := cmp.Or(err, request.checkSelected(ctx, deadLetters)); err != nil {
		return result, err
	}
	for _, deadLetter := range deadLetters {
		if deadLetter.Input == nil {
			return result, apierror.NewConflict("%w", deadLetter.NewTooLargeError())
		}
	}
	checkLayout := func() error { return s.checkLayoutUnchanged(ctx, p) }
	return RedriveResult{len(deadLetters)}, deadletter.Redrive(ctx, client, deadLetters, request.Actor, checkLayout)
}

// checkLayoutUnchanged returns ErrConflict if a repartition has started since previous, because the redriven records
// may then have been written to a sealed topic.
func (s *Service) checkLayoutUnchanged(ctx context.Context, previous *plan.Plan) error {
	latest, err := s.store.Plans.FetchLatest(ctx)
	if latest != nil && (latest.Filtered != previous.Filtered || latest.Mapped != previous.Mapped) {
		return apierror.NewConflict(
			"a repartition started during the redrive, so the dead letters are still pending; redrive them again")
	}
	return err
}

type DiscardRequest struct {
	DeadLetterSelection
	AuditInfo
}

type DiscardResult struct {
	Count int `json:"discarded"`
}

// DiscardDeadLetters marks the selected dead letters as discarded, without processing their inputs.
func (s *Service) DiscardDeadLetters(ctx context.Context, request DiscardRequest) (DiscardResult, error) {
	if err := cmp.Or(request.requireNonEmpty("discard"), request.validate()); err != nil {
		return DiscardResult{}, err
	}
	deadLetters, err := s.store.ListDeadLetters(ctx, request.DeadLetterSelector, false)
	if err := cmp.Or(err, request.checkSelected(ctx, deadLetters)); err != nil {
		return DiscardResult{}, err
	}
	discard := stages.Discard{By: request.Actor, Time: time.Now().UTC(), Reason: request.Reason}
	return DiscardResult{len(deadLetters)}, deadletter.Discard(ctx, s.client, deadLetters, discard)
}

// QuarantineRedriveRequest selects quarantined records. It requires IDs or Topic.
type QuarantineRedriveRequest struct {
	query.GateFilter
	IDs []string `json:"ids,omitempty"`
	// Force also redrives the records that still violate a rule. It overrides the topic's mode, so it requires an admin.
	Force bool `json:"force,omitempty"`
}

// RedriveQuarantine revalidates the selected records, and writes those that pass to their original topics. It
// returns the redriven records followed by those that still fail.
func (s *Service) RedriveQuarantine(ctx context.Context, request QuarantineRedriveRequest) ([]quarantine.Record, error) {
	principal := auth.FromContext(ctx)
	switch {
	case len(request.IDs) == 0 && request.Topic == "":
		return nil, apierror.NewInvalid("redrive requires topic or ids")
	case request.Force && principal.Role != auth.Admin:
		return nil, auth.NewForbiddenError("only an admin may force the redrive of records that violate a rule")
	}
	if err := s.quarantineLock.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer s.quarantineLock.Release(1)
	records, err := s.store.ListQuarantine(ctx, request.GateFilter)
	if err == nil {
		records, err = selectRedrivableRecords(records, request.IDs)
	}
	for _, record := range records {
		err = cmp.Or(err, principal.RequireOwnership(record.Team, "quarantined record "+record.ID))
	}
	if err != nil {
		return nil, err
	}
	p, err := s.store.Plans.FetchEffective(ctx)
	if err != nil {
		return nil, err
	}
	var passing, failing []quarantine.Record
	rules := validate.NewRules(p.Topology)
	for _, record := range records {
		if record.Revalidate(rules) || request.Force {
			passing = append(passing, record)
		} else {
			failing = append(failing, record)
		}
	}
	err = quarantine.RedriveRecords(ctx, s.client.WithTopics(p.Topics), passing)
	return slices.Concat(passing, failing), err
}

// selectRedrivableRecords returns the records with ids or, if ids is empty, all records in the state held. An expired
// record is selected only by its ID, because it may belong to an aborted transaction.
func selectRedrivableRecords(records []quarantine.Record, ids []string) ([]quarantine.Record, error) {
	if len(ids) == 0 {
		return slices.DeleteFunc(records, func(r quarantine.Record) bool { return r.State != quarantine.Held }), nil
	}
	missingIDs := map[string]bool{}
	for _, id := range ids {
		missingIDs[id] = true
	}
	records = slices.DeleteFunc(records, func(r quarantine.Record) bool { return !r.IsRedrivable() || !missingIDs[r.ID] })
	for _, record := range records {
		delete(missingIDs, record.ID)
	}
	if len(missingIDs) > 0 {
		return nil, apierror.NewNotFound(
			"not held: %s; `tallygate violations quarantined --all` shows each record's state",
			strings.Join(slices.Sorted(maps.Keys(missingIDs)), ", "))
	}
	return records, nil
}
