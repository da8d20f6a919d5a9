package match

import (
	"encoding/binary"
	"slices"

	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/stages/frame"
	"tallygate/stages/migration"
	"tallygate/state"
)

// A new rule revision is seeded at its plan's barrier. It receives the live revision's rows and queued changes for
// each inherited side, and one seed for each key. The backfill's offset ranges are not known yet, so all of these go
// through the event queue, and are interpreted when the revision's watermark passes them.

// seed is the live revision's metadata about a key. It is the After of a kindSeed entry. The entry's Before is a
// frame with the TimeMicros and Position of each row that the backfill must supply.
type seed struct {
	missing missingCause
	// isExpired means that the key is an expiry marker and that the checks are unchanged, so it still passes.
	isExpired bool
	// hasNewFailure means that the key had a failure that was not preexisting, which breakers count.
	hasNewFailure bool
	// isComplete means that the key had all its rows, and that the key expressions are unchanged.
	isComplete           bool
	completeBeforeMicros int64
}

func (s *seed) encode() []byte {
	value := []byte{byte(s.missing), 0}
	for i, isSet := range [...]bool{s.isExpired, s.hasNewFailure, s.isComplete} {
		if isSet {
			value[1] |= 1 << i
		}
	}
	return binary.AppendVarint(value, s.completeBeforeMicros)
}

func decodeSeed(value []byte) seed {
	reader := varint.NewReader(value)
	missing, bits := missingCause(reader.ReadUint8()), reader.ReadUint8()
	return seed{missing, bits&1 != 0, bits&2 != 0, bits&4 != 0, reader.ReadVarint()}
}

func (r *ruleState) listSeedPhases(live *ruleState) []migration.Phase {
	hasSameChecks := r.GetCheckFingerprint() == live.GetCheckFingerprint()
	// A frozen revision has missed changes, or is from format 1, which expired rows without a marker.
	isComplete := !live.isFrozen && live.getMissingCause() == missingNone
	for _, side := range r.Sides {
		hasSameKey := func(old *plan.Side) bool { return old.GetKeyFingerprint() == side.GetKeyFingerprint() }
		isComplete = isComplete && slices.ContainsFunc(live.Sides, hasSameKey)
	}
	seedKeys := func(cursor []byte) []byte {
		defer r.queue.Flush()
		return live.walkKeys(prefixKey, cursor, r.matcher.StepBudgetBytes, func(old *keyState) {
			r.seedKey(old, hasSameChecks, isComplete)
		})
	}
	copyQueue := func(cursor []byte) []byte {
		defer r.queue.Flush()
		var entry frame.Entry
		return live.queue.Walk(cursor, r.matcher.StepBudgetBytes, func(item state.Item) {
			r.shard.SetError(entry.Decode(item.Data))
			if entry.Kind == frame.KindRow && r.findSideIndex(entry.ID) >= 0 {
				r.queue.Add(item.Time, slices.Clone(item.Data))
			}
		})
	}
	copyTruncations := func([]byte) []byte {
		for _, t := range live.truncations {
			if r.findSideIndex(t.sideID) >= 0 {
				r.addTruncation(decodeTruncation(t.toEntry()), false)
			}
		}
		return nil
	}
	return []migration.Phase{
		r.newPhase("seed-keys", seedKeys), r.newPhase("seed-queue", copyQueue),
		r.newPhase("seed-truncations", copyTruncations),
	}
}

// seedKey queues the seed and the inherited rows of old, a key of the live revision. Only the last version of each
// row is known, so they all get one timestamp: the start of the failure, or else the last change.
func (r *ruleState) seedKey(old *keyState, hasSameChecks, isComplete bool) {
	sortKey, isFailing := toChangeSortKey(old.changedMicros), old.status == statusFailing || old.status == statusOpen
	if isFailing {
		sortKey = toChangeSortKey(old.sinceMicros)
	}
	metadata := seed{
		missing: old.missing, isExpired: old.isExpired() && hasSameChecks, isComplete: isComplete,
		hasNewFailure: isFailing && !old.hasFlag(isPreexistingFailure), completeBeforeMicros: old.completeBeforeMicros,
	}
	seedEntry := frame.Entry{Kind: kindSeed, Key: old.name, After: metadata.encode()}
	old.visitRows(func(oldRow *row) {
		oldSide := old.rule.Sides[oldRow.sideIndex]
		entry := frame.Entry{
			Kind: frame.KindRow, Flags: oldRow.flags &^ flagUnseen, TimeMicros: oldRow.timeMicros, Position: oldRow.position,
		}
		for _, side := range r.Sides {
			if !side.IsInherited() && side.Source.Name == oldSide.Source.Name && !oldRow.isRetracted() {
				entry.ID = side.ID
				seedEntry.Before = frame.AppendEntry(seedEntry.Before, &entry)
			}
		}
		if r.findSideIndex(oldSide.ID) >= 0 {
			entry.Flags, entry.ID, entry.Key, entry.Version = entry.Flags|flagSeeded, oldSide.ID, old.name, oldRow.version
			entry.RowID, entry.After, entry.Before = oldRow.id, oldRow.fields, oldRow.purgeColumns
			r.queue.Add(sortKey, entry.Append(nil))
		}
	})
	r.queue.Add(sortKey, seedEntry.Append(nil))
}

// isInBackfill reports whether the backfill includes the change with the TimeMicros and Position of entry.
func (r *ruleState) isInBackfill(entry *frame.Entry) bool {
	history := r.histories[r.findSideIndex(entry.ID)]
	if !history.Backfilled || history.EarliestTimeMicros == 0 {
		return history.Backfilled
	}
	// Record timestamps need not be monotonic, so Kafka can also have deleted a record after EarliestTimeMicros.
	partitionIndex, offset, isOnTopic := frame.ParseTopicPosition(entry.Position)
	return entry.TimeMicros >= history.EarliestTimeMicros && (!isOnTopic || offset >= history.StartOffsets[partitionIndex])
}

// isReplacedByBackfill reports whether the backfill is certain to supply a seeded row, possibly under another row ID.
// For a partial backfill, only a topic position guarantees that.
func (r *ruleState) isReplacedByBackfill(entry *frame.Entry) bool {
	history := r.histories[r.findSideIndex(entry.ID)]
	isCertain := history.EarliestTimeMicros == 0 || history.StartOffsets != nil && len(entry.Position) > 0
	return isCertain && r.isInBackfill(entry)
}

func (r *ruleState) hasHistory(predicate func(plan.SideHistory) bool) bool {
	return slices.ContainsFunc(r.histories, predicate)
}

// findMissingCause returns the reason why the revision is missing rows of a seed's key, or missingNone.
// requiredRows is the Before of the seed's entry.
func (r *ruleState) findMissingCause(s seed, requiredRows []byte) (cause missingCause) {
	r.visitStoredEntries(requiredRows, func(entry *frame.Entry) {
		switch {
		case r.isInBackfill(entry):
		case entry.HasFlag(frame.FlagPurged):
			cause = missingPurged
		case cause == missingNone && r.histories[r.findSideIndex(entry.ID)].SnapshotGeneration == 0:
			cause = missingNotRetained
		}
	})
	// Rows that the live revision was missing stay missing, unless backfills and snapshots restore every side.
	hasUnrestoredSide := r.hasHistory(func(h plan.SideHistory) bool {
		isRestored := h.Backfilled && (h.EarliestTimeMicros == 0 || h.SnapshotGeneration != 0 && s.missing != missingPurged)
		return !isRestored
	})
	hasBackfilledSide := r.hasHistory(func(h plan.SideHistory) bool { return h.Backfilled })
	switch {
	case s.missing != missingNone && cause != missingPurged && (hasUnrestoredSide || r.getMissingCause() != missingNone):
		return s.missing
	case cause == missingNone && s.completeBeforeMicros != 0 && hasBackfilledSide:
		return r.getMissingCause() // Rows that a re-read added are in no topic.
	}
	return cause
}

// applySeed determines whether the key is missing rows, and restarts its grace period if it inherits any.
func (k *keyState) applySeed(entry *frame.Entry, timeMicros int64) {
	rule, s := k.rule, decodeSeed(entry.After)
	switch cause := rule.findMissingCause(s, entry.Before); {
	case cause == missingPurged, cause != missingNone && k.missing == missingNone:
		k.missing = cause
	case cause == missingNone && s.isComplete && rule.missingBeforeMicros > 0: // This overrides detectUnseenRow.
		k.flags, k.unseenCount = k.flags|isSeededComplete, 0
		if k.missing == missingNotRetained {
			k.missing = missingNone
			if k.status == statusUnverifiable {
				k.clearUnverifiable(timeMicros)
			}
		}
	}
	// A full backfill replaces the seeded rows, so a change that the filter stage redelivers must not be ignored.
	replacesSeededRows := rule.hasHistory(func(h plan.SideHistory) bool {
		return h.InheritedID != 0 && h.Backfilled && h.EarliestTimeMicros == 0
	})
	if !replacesSeededRows {
		k.completeBeforeMicros = max(k.completeBeforeMicros, s.completeBeforeMicros)
	}
	if k.missing != missingNone && s.isExpired && k.changedMicros == 0 {
		k.changedMicros = timeMicros
		return
	}
	inheritsRows := rule.hasHistory(func(h plan.SideHistory) bool { return h.InheritedID != 0 })
	if inheritsRows && (k.status == statusFailing || k.status == statusOpen) { // It was evaluated without those rows.
		k.discardPendingCase()
		k.resetStatus(statusPassing)
	}
	var changeFlags keyFlags
	if s.hasNewFailure {
		changeFlags = hasNewChange
	}
	if k.missing != missingNone || k.changedMicros != 0 || s.isComplete || inheritsRows {
		k.markChanged(timeMicros, changeFlags)
	}
}
