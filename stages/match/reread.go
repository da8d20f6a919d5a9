package match

import (
	"encoding/binary"
	"slices"

	"tallygate/internal/event"
	"tallygate/internal/varint"
	"tallygate/stages/frame"
)

// A key is re-read from the database in two situations. If it is missing rows, it has no verdict until the response
// arrives. If its case is about to open, the re-read confirms that no write has bypassed the log. The re-read is
// asynchronous. If the database agrees with the log, the cases do not depend on its latency.

// rereadRetryMicros is the delay after a failed re-read of an unverifiable key.
const rereadRetryMicros = 10 * minuteMicros

func (k *keyState) requestReread(timeMicros int64) {
	rule := k.rule
	k.rereadMicros = timeMicros
	if rule.isBackfilling {
		rule.shard.Set(k.buildStorageKey(prefixReread), nil)
	}
	request := frame.RereadRequest{
		RevisionID: rule.ID, Key: k.name, TimeMicros: timeMicros,
		IsRequired: k.missing != missingNone || rule.getMissingCause() != missingNone,
	}
	value := frame.AppendEntry(nil, request.ToEntry())
	rule.matcher.output.AddKeyed(rule.matcher.topics.Rereads, slices.Clone(k.name), value)
}

// repeatRereadRequest is called at promotion. A backfill's processing can lag the committed offset, so the first
// request may have been made during a restore, which discards its output.
func (k *keyState) repeatRereadRequest() {
	k.rule.shard.Delete(k.buildStorageKey(prefixReread))
	if k.rereadMicros != 0 {
		k.requestReread(k.rereadMicros)
	}
}

// getRereadRetryTime returns 0 unless the key is unverifiable and another re-read can have a different result.
func (k *keyState) getRereadRetryTime() int64 {
	canRetry := k.status == statusUnverifiable && k.rereadMicros == 0 && k.rule.canReread && k.missing != missingPurged
	if !canRetry || k.rereadFailure != frame.RereadUnavailable && k.changedMicros <= k.sinceMicros {
		return 0
	}
	return k.rule.getEffectiveTime(max(k.sinceMicros+rereadRetryMicros, k.changedMicros))
}

// applyRereadResponse is called twice for each response. On arrival isEarly is set, and the response can only confirm
// the key's rows. It is authoritative when the watermark passes ReadTimeMicros, because every change that the read
// included has then been applied.
func (k *keyState) applyRereadResponse(response frame.RereadResponse, timeMicros int64, isEarly bool) {
	if k.rereadMicros == 0 || response.RequestTimeMicros != k.rereadMicros {
		return
	}
	if !response.IsComplete {
		k.applyRereadFailure(response.Failure, timeMicros)
		return
	}
	corrections := k.listCorrections(response.Rows, timeMicros)
	isConfirmation := len(corrections) == 0 && k.missing == missingNone
	if isEarly && !isConfirmation {
		return
	}
	k.completeBeforeMicros, k.rereadMicros = k.rereadMicros, 0
	if isConfirmation {
		k.publishPendingCase(false)
		return
	}
	for i := range corrections {
		k.replaceRow(&corrections[i], k.findRow(corrections[i].sideIndex, corrections[i].id))
	}
	if k.status == statusUnverifiable {
		k.clearUnverifiable(timeMicros)
	}
	if k.missing != missingPurged {
		k.missing = missingNone
	}
	// The corrected rows are taken to be valid since changedMicros, so the key is evaluated at that time.
	k.discardPendingCase()
	k.flags |= needsEvaluation | isConfirmed
}

func (k *keyState) applyRereadFailure(failure frame.RereadFailure, timeMicros int64) {
	k.rereadMicros = 0
	if k.missing == missingNone && failure != frame.RereadUnsupported {
		k.missing = k.rule.getMissingCause()
	}
	if k.missing == missingNone {
		k.publishPendingCase(failure != frame.RereadUnsupported)
	} else {
		k.markUnverifiable(max(timeMicros, k.changedMicros), failure)
	}
}

// listCorrections returns the upserts and retractions that make the key's rows equal those in rowsFrame. The read is
// only known to include the changes before its request, so a row with a later change is not corrected.
func (k *keyState) listCorrections(rowsFrame []byte, timeMicros int64) (corrections []row) {
	isInDatabase := map[rowIdentity]bool{}
	k.rule.visitStoredEntries(rowsFrame, func(entry *frame.Entry) {
		next := row{
			sideIndex: k.rule.findSideIndex(entry.ID), id: entry.RowID, flags: frame.FlagLive, timeMicros: timeMicros,
			fields: entry.After, purgeColumns: entry.Before, isDirty: true,
		}
		isInDatabase[next.getIdentity()] = true
		if current := k.findRow(next.sideIndex, next.id); current == nil {
			corrections = append(corrections, next)
		} else if current.timeMicros < k.rereadMicros && !current.hasSameContent(&next) {
			next.version = current.version
			corrections = append(corrections, next)
		}
	})
	k.visitRows(func(r *row) {
		isExpected := !r.isRetracted() && !r.hasFlag(frame.FlagPurged) && r.timeMicros < k.rereadMicros
		if isExpected && !isInDatabase[r.getIdentity()] {
			corrections = append(corrections, r.newTombstone(r.version, timeMicros))
		}
	})
	return corrections
}

// missingCause is the reason why a key may be missing rows. Its values are stored.
type missingCause byte

const (
	missingNone missingCause = iota
	missingExpired
	// missingPurged is the only cause that a re-read cannot repair.
	missingPurged
	missingBeforeStart
	missingNotRetained
	missingBeforeTopic
)

// These texts are published in the cause fields of cases and unverifiable keys.
var (
	missingCauseTexts = [...]string{
		missingExpired:     "its rows expired under retain",
		missingPurged:      "it had purged rows, which neither the state nor the database has any more",
		missingBeforeStart: "it has rows from before start: now",
		missingNotRetained: "it has rows that Kafka deleted before the rule was built",
		missingBeforeTopic: "it has rows that the capturer's topic never listed",
	}
	rereadFailureTexts = [...]string{
		frame.RereadUnsupported: "not every side is a table with an index on its key",
		frame.RereadUnavailable: "the database could not be read",
		frame.RereadTooLarge:    "it has too many rows for a re-read",
		frame.RereadInvalidRow:  "a row that was re-read cannot be mapped",
	}
)

// isMissingOldRows reports whether a side's source can have rows that the revision has never received.
func (r *ruleState) isMissingOldRows(sideIndex int) bool {
	return r.Sides[sideIndex].Source.StartsNow() || r.histories[sideIndex].MissingBeforeMicros > 0
}

// getMissingCause returns the reason why isMissingOldRows is true of some side, or missingNone.
func (r *ruleState) getMissingCause() missingCause {
	if r.missingBeforeMicros > 0 {
		return missingNotRetained
	}
	for i := range r.Sides {
		if r.isMissingOldRows(i) {
			return missingBeforeStart
		}
	}
	return missingNone
}

// detectUnseenRow detects that the key predates the revision's input on some side. next is the row of entry, and
// current is its stored version or nil.
//
// The changes of one timestamp are unordered, so an update can precede its row's insert. The row therefore only gets
// flagUnseen, which the insert clears. evaluateChanges acts on the flags that remain.
func (k *keyState) detectUnseenRow(entry *frame.Entry, next, current *row) {
	rule := k.rule
	// Compaction can reduce a row's history to an update, but only if that update is older than the revision.
	isAfterCreation := rule.creationMicros > 0 && entry.TimeMicros >= rule.creationMicros
	isOutsideBackfill := rule.missingBeforeMicros > 0 && !k.hasFlag(isSeededComplete)
	impliesEarlierRow := entry.HasFlag(frame.FlagSnapshot) && isOutsideBackfill
	if entry.HasFlag(frame.FlagReplaces) && !impliesEarlierRow {
		impliesEarlierRow = isAfterCreation && rule.Sides[next.sideIndex].Source.HasCapturer() ||
			rule.isMissingOldRows(next.sideIndex) && (isAfterCreation || !k.hasFlag(isSeededComplete))
	}
	switch {
	case current == nil && k.completeBeforeMicros == 0:
		if impliesEarlierRow {
			next.flags |= flagUnseen
			k.unseenCount++
		}
		// The key's other rows can be older than this one by up to the grace period.
		isNearCutoff := entry.TimeMicros < rule.missingBeforeMicros+rule.graceMicros
		if isOutsideBackfill && isNearCutoff && !entry.HasFlag(flagSeeded) && k.missing == missingNone {
			k.missing = missingNotRetained
		}
	case current == nil || !current.hasFlag(flagUnseen) || k.unseenCount == 0:
	case impliesEarlierRow:
		next.flags |= flagUnseen
	default:
		current.flags, current.isDirty, k.areRowsDirty = current.flags&^flagUnseen, true, true
		k.unseenCount--
	}
}

// restoreMissingRows replaces the evaluation of a key that is missing rows.
func (k *keyState) restoreMissingRows(timeMicros int64) {
	k.discardPendingCase()
	switch {
	case k.status == statusUnverifiable: // getRereadRetryTime schedules the next attempt.
	case !k.rule.canReread || k.missing == missingPurged:
		k.markUnverifiable(timeMicros, frame.RereadUnsupported)
	case k.rereadMicros == 0:
		k.requestReread(timeMicros)
	}
}

func (h *keyHeader) describeMissingRows() string {
	if h.missing == missingPurged {
		return missingCauseTexts[h.missing]
	}
	return missingCauseTexts[h.missing] + ", and " + rereadFailureTexts[h.rereadFailure]
}

func (h *keyHeader) describeUnverifiable() string {
	return "the key is unverifiable: " + h.describeMissingRows()
}

// markUnverifiable also closes the key's case, if it has one.
func (k *keyState) markUnverifiable(timeMicros int64, failure frame.RereadFailure) {
	k.rereadFailure = failure
	k.discardPendingCase()
	if c := k.getPublishedCase(); c != nil {
		k.publishResolution(c, timeMicros, k.describeUnverifiable())
		k.deleteCase()
	}
	if k.status != statusUnverifiable {
		k.resetStatus(statusUnverifiable)
		k.rule.unverifiableCount++
		k.storeUnverifiableTime(timeMicros)
		k.publishUnverifiable(timeMicros, false)
	}
	k.sinceMicros = timeMicros
}

func (k *keyState) clearUnverifiable(timeMicros int64) {
	k.publishUnverifiable(timeMicros, true)
	k.resetStatus(statusPassing)
	k.rule.unverifiableCount--
	k.rule.shard.Delete(k.buildStorageKey(prefixUnverifiable))
}

func (k *keyState) storeUnverifiableTime(timeMicros int64) {
	k.rule.shard.Set(k.buildStorageKey(prefixUnverifiable), binary.AppendVarint(nil, timeMicros))
}

func (k *keyState) loadUnverifiableTime() int64 {
	return new(varint.NewReader(k.getValue(prefixUnverifiable))).ReadVarint()
}

func (k *keyState) publishUnverifiable(timeMicros int64, isCleared bool) {
	rule := k.rule
	if rule.isBackfilling {
		return
	}
	record := event.UnverifiableKey{
		Rule: rule.Name, Key: string(k.name), Team: rule.Team, Shadow: rule.Shadow,
		Time: toTime(timeMicros), Cleared: isCleared,
	}
	if !isCleared {
		record.Cause = k.describeMissingRows()
	}
	rule.matcher.isStatusPublished = false
	rule.matcher.output.AddKeyed(rule.matcher.topics.Unverifiable, record.GetPartitionKey(), event.Marshal(&record))
}
