package match

import (
	"cmp"

	"tallygate/stages/frame"
)

// This file is the state machine of one key. A key is evaluated once for each timestamp at which its rows changed.
//
//	passing      -> failing       a check fails
//	failing      -> open          the grace period ends, which opens a case
//	failing/open -> passing       all checks pass, which resolves the case
//	not open     -> error         a row cannot be evaluated, or a check cannot when the grace period ends
//	any          -> unverifiable  rows are missing and no re-read restores them

// handleEvent applies one item of the event queue. A key's items must be passed in the order of sortKey.
func (k *keyState) handleEvent(sortKey int64, encoded []byte) {
	var entry frame.Entry
	k.rule.shard.SetError(entry.Decode(encoded))
	queuedMicros := sortKey / 2
	timeMicros := k.rule.getEffectiveTime(queuedMicros)
	k.advanceTo(timeMicros)
	switch entry.Kind {
	case kindTimer:
		if queuedMicros == k.timerMicros {
			k.timerMicros = 0
		}
	case frame.KindRow:
		k.applyRow(&entry, timeMicros, queuedMicros > entry.TimeMicros)
	case kindSeed:
		k.applySeed(&entry, timeMicros)
	case frame.KindOpenCase:
		k.importFormat1Case(entry.After)
	case frame.KindReevaluate:
		k.markChanged(timeMicros, hasNewChange)
	case frame.KindRereadResponse:
		if sortKey == toTimerSortKey(queuedMicros) { // Format 1 queued responses under a change's sort key.
			k.advanceTo(queuedMicros + 1)
		}
		k.applyRereadResponse(entry.GetRereadResponse(), timeMicros, queuedMicros < entry.TimeMicros)
	default:
	}
}

// applyRow applies an upsert or a retraction at timeMicros. isLate means that entry arrived behind the watermark.
func (k *keyState) applyRow(entry *frame.Entry, timeMicros int64, isLate bool) {
	rule := k.rule
	next := row{
		sideIndex: rule.findSideIndex(entry.ID), id: entry.RowID, version: entry.Version, position: entry.Position,
		flags:      entry.Flags & (frame.FlagLive | frame.FlagEvaluationFailed | frame.FlagPurged),
		timeMicros: min(entry.TimeMicros, timeMicros), fields: entry.After, purgeColumns: entry.Before, isDirty: true,
	}
	switch {
	case next.sideIndex < 0, entry.HasFlag(flagSeeded) && rule.isReplacedByBackfill(entry):
		return
	case entry.HasFlag(flagSeeded):
		next.timeMicros = entry.TimeMicros
	case isLate && entry.TimeMicros < k.completeBeforeMicros: // It is a duplicate or a redrive of an applied change.
		k.clearDeadLetter(&next)
		return
	default:
		k.applyCompletedTruncations(&next, entry.TimeMicros)
	}
	current := k.findRow(next.sideIndex, next.id)
	if entry.HasFlag(frame.FlagPurged) && !k.preparePurge(&next, current) {
		return
	}
	k.detectUnseenRow(entry, &next, current)
	// Identical content is not a change if it comes from a snapshot or a purge, and never revises a published case.
	isRepeated := (entry.HasFlag(frame.FlagSnapshot|frame.FlagPurged) || k.hasPublishedCase()) &&
		current != nil && current.hasSameContent(&next)
	if !k.upsertRow(&next, current) || isRepeated {
		return
	}
	changeFlags, isFirstSnapshot := keyFlags(0), false
	if entry.HasFlag(frame.FlagSnapshot) {
		changeFlags = hasSnapshotChange
		isFirstSnapshot = rule.isInFirstSnapshot(timeMicros) ||
			current == nil && rule.Sides[next.sideIndex].Source.HasOwnTopic()
	}
	if !isFirstSnapshot && !entry.HasFlag(flagSeeded) && entry.TimeMicros >= rule.creationMicros {
		changeFlags |= hasNewChange
	}
	k.markChanged(timeMicros, changeFlags)
}

// preparePurge fills in next, a purge, from current if necessary. It reports whether next must be stored.
func (k *keyState) preparePurge(next, current *row) bool {
	switch {
	case current == nil && (k.isExpired() || k.changedMicros == 0 && k.rule.isMissingOldRows(next.sideIndex)):
		// The verdict is unchanged, but a re-read can no longer restore the key.
		k.missing, k.changedMicros = missingPurged, max(k.changedMicros, 1)
		return false
	case next.isLive():
		return true
	case current == nil || !current.isLive():
		return false
	}
	next.flags, next.fields, next.purgeColumns = frame.FlagLive|frame.FlagPurged, current.fields, current.purgeColumns
	return true
}

// markChanged schedules an evaluation for when timeMicros is complete.
func (k *keyState) markChanged(timeMicros int64, changeFlags keyFlags) {
	k.changedMicros = max(k.changedMicros, timeMicros)
	k.flags = k.flags&^isConfirmed | needsEvaluation | changeFlags
}

// getNextDeadline returns the time of the key's next transition, or 0. advanceTo has the corresponding actions.
func (k *keyState) getNextDeadline() int64 {
	rule := k.rule
	switch {
	case k.hasFlag(needsEvaluation):
		return k.changedMicros
	case k.missing != missingNone:
		return k.getRereadRetryTime()
	case k.status == statusFailing:
		return rule.getEffectiveTime(k.sinceMicros + rule.graceMicros)
	case k.status == statusOpen && k.schedule.dueMicros != 0:
		return rule.getEffectiveTime(k.schedule.dueMicros)
	case k.status == statusPassing && rule.retainMicros != 0 && k.changedMicros != 0 && !k.hasFailedRow():
		return rule.getEffectiveTime(k.changedMicros + rule.retainMicros)
	}
	return 0
}

// advanceTo runs every transition whose deadline is before limitMicros. All earlier changes must have been applied.
func (k *keyState) advanceTo(limitMicros int64) {
	for deadline := k.getNextDeadline(); deadline != 0 && deadline < limitMicros; deadline = k.getNextDeadline() {
		switch {
		case k.hasFlag(needsEvaluation):
			k.evaluateChanges(deadline)
		case k.missing != missingNone:
			k.requestReread(deadline)
		case k.status == statusFailing:
			k.endGracePeriod(deadline)
		case k.status == statusOpen:
			k.scheduleRevision(deadline)
		default:
			k.expireRows()
		}
	}
}

// evaluateChecks returns statusPassing, statusFailing or statusError. A check that cannot be evaluated gives
// statusFailing and its error, because the rows that it needs can still arrive within the grace period.
func (k *keyState) evaluateChecks() (keyStatus, error) {
	isTriggered := false
	for i, counts := range k.rowCounts {
		isTriggered = isTriggered || k.rule.Sides[i].IsTrigger && counts.live+counts.failed > 0
	}
	if !isTriggered {
		return statusPassing, nil
	}
	if k.hasFailedRow() {
		return statusError, nil
	}
	isPassing, err := k.rule.Checks.EvalAll(&k.rule.scope)
	if isPassing {
		return statusPassing, nil
	}
	return statusFailing, err
}

func (k *keyState) evaluateChanges(timeMicros int64) {
	if k.missing == missingNone && k.unseenCount > 0 {
		k.missing = cmp.Or(k.rule.getMissingCause(), missingBeforeTopic)
	}
	k.flags, k.unseenCount = k.flags&^needsEvaluation, 0
	if frame.IsPlaceholderKey(k.name) {
		k.status, k.missing = statusError, missingNone
		return
	}
	if k.missing != missingNone {
		k.restoreMissingRows(timeMicros)
		return
	}
	changeFlags := k.flags
	k.flags &^= hasSnapshotChange | hasNewChange
	result, _ := k.evaluateChecks()
	switch {
	case k.status == statusOpen && result == statusPassing:
		k.resolveCase(timeMicros)
		k.resetStatus(statusPassing)
	case k.status == statusOpen:
		k.scheduleRevision(timeMicros)
	case result == statusPassing:
		k.rule.countVerdict(timeMicros, true)
		k.resetStatus(statusPassing)
	case result == statusError:
		k.resetStatus(statusError)
	case k.status != statusFailing:
		k.status, k.sinceMicros = statusFailing, timeMicros
		if changeFlags&hasSnapshotChange != 0 {
			k.flags |= isInitialFailure
		}
		if changeFlags&hasNewChange == 0 {
			k.flags |= isPreexistingFailure
		}
	}
}

// resetStatus sets status, and clears the attributes of the current failure.
func (k *keyState) resetStatus(status keyStatus) {
	k.status, k.sinceMicros = status, 0
	k.flags &^= isInitialFailure | isPreexistingFailure
}

func (k *keyState) endGracePeriod(timeMicros int64) {
	if _, err := k.evaluateChecks(); err != nil {
		k.reportCheckError(timeMicros, err)
		k.resetStatus(statusError)
		return
	}
	k.rule.countVerdict(timeMicros, false)
	k.openCase(k.buildCase(timeMicros), timeMicros)
}

// expireRows reduces a passing key to an expiry marker: a header whose missing field is set.
func (k *keyState) expireRows() {
	k.missing = missingExpired
	lastChangeMicros := k.changedMicros // A repeated row can be later, because it does not call markChanged.
	k.visitRows(func(r *row) {
		lastChangeMicros = max(lastChangeMicros, r.timeMicros)
		if r.hasFlag(frame.FlagPurged) {
			k.missing = missingPurged
		}
		if k.stored.hasFlag(isSpilled) {
			k.rule.shard.Delete(k.buildRowStorageKey(r.sideIndex, r.id))
		}
	})
	k.resetRows()
	k.flags, k.areRowsDirty = 0, true
	if k.rule.canReread { // On a topic source, a record with an old timestamp is not necessarily a duplicate.
		k.completeBeforeMicros = max(k.completeBeforeMicros, lastChangeMicros+1)
	}
}

// isExpired reports whether the key is an expiry marker with no later change.
func (k *keyState) isExpired() bool {
	return k.missing != missingNone && k.status == statusPassing && k.rereadMicros == 0 && !k.hasFlag(needsEvaluation)
}
