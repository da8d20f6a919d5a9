package match

import (
	"fmt"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/varint"
	"tallygate/stages"
	"tallygate/stages/frame"
)

// maxCaseRowsBytes limits the total size of the rows in a case record.
const maxCaseRowsBytes = 512 << 10

func toTime(timeMicros int64) time.Time { return time.UnixMicro(timeMicros).UTC() }

// loadCase requires statusOpen. The complete case is stored because its resolution record repeats it.
func (k *keyState) loadCase() *event.Case {
	if k.cachedCase == nil {
		var encoded []byte
		for reader := varint.NewReader(k.getValue(prefixOpenCase)); reader.HasMore(); {
			encoded = reader.ReadBytes() // In format 1, resolved cases can precede the open one.
		}
		c, err := event.DecodeCase(encoded)
		k.cachedCase = c
		if err != nil {
			k.rule.shard.SetError(k.wrapDecodeError(fmt.Errorf("open case: %w", err)))
		}
	}
	return k.cachedCase
}

func (k *keyState) storeCase(c *event.Case) {
	k.cachedCase = c
	k.rule.shard.Set(k.buildStorageKey(prefixOpenCase), varint.AppendBytes(nil, c.Encode()))
}

func (k *keyState) deleteCase() {
	k.cachedCase, k.schedule, k.flags = nil, revisionSchedule{}, k.flags&^isCaseUnpublished
	k.rule.shard.Delete(k.buildStorageKey(prefixOpenCase))
}

func (k *keyState) hasPublishedCase() bool {
	return k.status == statusOpen && !k.hasFlag(isCaseUnpublished)
}

func (k *keyState) getPublishedCase() *event.Case {
	if !k.hasPublishedCase() {
		return nil
	}
	return k.loadCase()
}

func (k *keyState) publishCase(c *event.Case) {
	if !k.rule.isBackfilling {
		k.rule.matcher.output.AddKeyed(k.rule.matcher.topics.Cases, c.GetPartitionKey(), c.Encode())
	}
}

// republishCase assigns the open case c to team, and stores and publishes it.
func (k *keyState) republishCase(c *event.Case, team string) {
	record := *c
	record.Team, record.TeamChanged, c.Team = team, team != c.Team, team
	k.storeCase(c)
	k.publishCase(&record)
}

// openCase stores c. It publishes c unless that must wait for a re-read or for the rule revision's promotion.
func (k *keyState) openCase(c *event.Case, timeMicros int64) {
	k.status, k.flags = statusOpen, k.flags|isCaseUnpublished
	k.storeCase(c)
	switch {
	case k.rule.isBackfilling:
	case k.rule.canReread && !k.hasFlag(isConfirmed):
		k.requestReread(timeMicros)
	default:
		k.publishPendingCase(false)
	}
}

func (k *keyState) publishPendingCase(isUnconfirmed bool) {
	if !k.hasFlag(isCaseUnpublished) {
		return
	}
	c := k.loadCase()
	k.flags &^= isCaseUnpublished
	isRevised := k.changedMicros > c.OpenedAt.UnixMicro() && !k.hasFlag(needsEvaluation) && k.reviseCase(c, k.changedMicros)
	c.Unconfirmed = isUnconfirmed
	if isRevised || isUnconfirmed || c.Team != k.rule.Team {
		c.Team = k.rule.Team
		k.storeCase(c)
	}
	k.publishCase(c)
}

// discardPendingCase deletes an unpublished case, and returns its key to statusFailing.
func (k *keyState) discardPendingCase() {
	if k.hasFlag(isCaseUnpublished) {
		k.status = statusFailing
		k.deleteCase()
	}
}

// resolveCase cancels a pending re-read. The changes alone show that the key failed for its grace period, so an
// unpublished case is published first, unless the rule revision can be missing old rows.
func (k *keyState) resolveCase(timeMicros int64) {
	k.rereadMicros = 0
	if k.rule.getMissingCause() == missingNone {
		k.publishPendingCase(false)
	}
	if c := k.getPublishedCase(); c != nil {
		k.publishResolution(c, timeMicros, "")
	}
	k.deleteCase()
}

// publishResolution does not modify c. cause is empty if the key passes.
func (k *keyState) publishResolution(c *event.Case, timeMicros int64, cause string) {
	record := *c
	record.State, record.ClosedAt, record.CloseCause = event.CaseResolved, toTime(timeMicros), cause
	record.Team, record.Revision, record.FinalDifference = k.rule.Team, 0, c.LatestDifference
	record.LatestDifference, record.LatestFailedChecks, record.LatestFailures = nil, nil, nil
	k.publishCase(&record)
}

// buildCase returns the case of a failing key. Its ID is deterministic, so that consumers can deduplicate it.
func (k *keyState) buildCase(openedMicros int64) *event.Case {
	rule := k.rule
	hash := xxhash.Sum64(fmt.Appendf(nil, "%s\x00%d\x00%s\x00%d", rule.Name, rule.ID, k.name, openedMicros))
	failures := rule.Checks.ListFailures(&rule.scope)
	c := &event.Case{
		ID: fmt.Sprintf("%016x", hash), Rule: rule.Name, Key: string(k.name), Team: rule.Team, Shadow: rule.Shadow,
		State: event.CaseOpen, FailingSince: toTime(k.sinceMicros), OpenedAt: toTime(openedMicros),
		Initial: k.hasFlag(isInitialFailure), Preexisting: k.hasFlag(isPreexistingFailure),
		Failures: failures, Difference: getDifference(failures), FailedChecks: listCheckNames(failures),
		Sides: map[string]event.CaseSide{},
	}
	for i, side := range rule.Sides {
		caseSide := event.CaseSide{RowCount: int(k.rowCounts[i].live), Rows: []event.CaseRow{}}
		remainingBytes := maxCaseRowsBytes / len(rule.Sides)
		for _, r := range k.listLiveRows(i, event.MaxRowsPerSide) {
			fields, _ := r.fields.MarshalJSON()
			remainingBytes -= len(fields) + len(r.id)
			if remainingBytes < 0 {
				break
			}
			caseSide.Rows = append(caseSide.Rows, event.CaseRow{
				ID: string(r.id), Position: frame.ExpandPosition(r.position, side.Source.Topic),
				Time: toTime(r.timeMicros), Fields: fields,
			})
		}
		c.Sides[side.Name] = caseSide
	}
	return c
}

func listCheckNames(failures []expr.Failure) (names []string) {
	for _, failure := range failures {
		names = append(names, failure.Name)
	}
	return names
}

// getDifference returns the first Difference in failures, or 0.
func getDifference(failures []expr.Failure) decimal.Number {
	for _, failure := range failures {
		if failure.Difference != nil {
			return *failure.Difference
		}
	}
	return decimal.Number{}
}

// reportCheckError writes a dead letter whose redrive evaluates the key again.
func (k *keyState) reportCheckError(timeMicros int64, cause error) {
	input := frame.Entry{Kind: frame.KindReevaluate, ID: k.rule.ID, TimeMicros: timeMicros, Key: k.name}
	k.rule.matcher.output.AddDeadLetter(
		stages.DeadLetter{Rule: k.rule.Name, Team: k.rule.Team, Row: string(k.name), Cause: cause.Error()},
		stages.DeadLetterInput{Value: frame.AppendEntry(nil, &input)})
}

// rateLimit is a token bucket. Its state is refillMicros, the time at which the bucket is full again.
//
// It limits the rate at which an open case is republished. The cases topic has unlimited retention, so a key that
// changes constantly must not write a record for each change. A timer publishes a deferred revision, which ends an
// acceptance of the case only then. The limits use event time, so the result is independent of batching.
type rateLimit struct{ burst, intervalMicros int64 }

var (
	// checksLimit applies if the failed checks or their differences have changed.
	checksLimit = rateLimit{burst: 5, intervalMicros: minuteMicros / 2}
	// rowsLimit applies if only the rows have changed.
	rowsLimit = rateLimit{burst: 2, intervalMicros: 60 * minuteMicros}
)

// revisionSchedule is zero until the open case has a revision.
type revisionSchedule struct {
	// dueMicros is the time of the deferred revision, or 0.
	dueMicros                            int64
	checksRefillMicros, rowsRefillMicros int64
}

// scheduleRevision is called when the rows of an open case have changed, and again at the dueMicros that it sets.
// A difference that has more than doubled bypasses the limit, because it may have to trip a breaker.
func (k *keyState) scheduleRevision(timeMicros int64) {
	c := k.getPublishedCase()
	if c == nil {
		return
	}
	limit, refillMicros := rowsLimit, &k.schedule.rowsRefillMicros
	failures := k.listFailures()
	if failures != nil && !slices.EqualFunc(failures, c.GetCurrentFailures(), isSameFailure) {
		limit, refillMicros = checksLimit, &k.schedule.checksRefillMicros
	}
	hasDoubled := getDifference(failures).Abs().Cmp(c.GetAbsoluteDifference().Add(c.GetAbsoluteDifference())) > 0
	capacityMicros := limit.burst * limit.intervalMicros
	k.schedule.dueMicros = *refillMicros - capacityMicros + limit.intervalMicros // The bucket has one token then.
	if k.schedule.dueMicros <= timeMicros || hasDoubled {
		// This takes a token, but does not make the token count negative.
		*refillMicros = min(max(*refillMicros, timeMicros)+limit.intervalMicros, timeMicros+capacityMicros)
		k.publishRevision(k.changedMicros)
	}
}

func isSameFailure(a, b expr.Failure) bool {
	if a.Name != b.Name || (a.Difference == nil) != (b.Difference == nil) {
		return false
	}
	return a.Difference == nil || a.Difference.Cmp(*b.Difference) == 0
}

// listFailures returns nil if the key passes, is missing rows, or has a failed row. It also returns nil if a check
// has an error and the difference is 0, so that an error does not reset the case's difference.
func (k *keyState) listFailures() []expr.Failure {
	if k.missing != missingNone {
		return nil
	}
	if result, _ := k.evaluateChecks(); result != statusFailing {
		return nil
	}
	failures := k.rule.Checks.ListFailures(&k.rule.scope)
	hasError := slices.ContainsFunc(failures, func(failure expr.Failure) bool { return failure.Error != "" })
	if hasError && getDifference(failures).Sign() == 0 {
		return nil
	}
	return failures
}

// reviseCase updates c with the key's failures as of changeMicros, and reports whether there are any.
func (k *keyState) reviseCase(c *event.Case, changeMicros int64) bool {
	failures := k.listFailures()
	if failures != nil {
		c.Revision, c.LatestDifference = max(changeMicros, c.Revision+1), new(getDifference(failures))
		c.LatestFailedChecks, c.LatestFailures = listCheckNames(failures), failures
	}
	return failures != nil
}

// publishRevision republishes the open case immediately. A key that cannot be evaluated keeps its last difference.
func (k *keyState) publishRevision(changeMicros int64) {
	c := k.loadCase()
	if !k.reviseCase(c, changeMicros) {
		c.Revision = max(changeMicros, c.Revision+1)
	}
	k.schedule.dueMicros = 0
	k.republishCase(c, k.rule.Team)
}

// flushRevision publishes a deferred revision. It is called before the rule revision that has its timer is deleted.
func (k *keyState) flushRevision() {
	if k.schedule.dueMicros != 0 {
		k.publishRevision(k.changedMicros)
	}
}
