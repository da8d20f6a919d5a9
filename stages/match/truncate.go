package match

import (
	"bytes"
	"cmp"
	"slices"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/metadata"
	"tallygate/stages/frame"
)

// truncation deletes a table's rows without listing them, so it requires a scan of all keys. The scan runs after the
// other changes of its timestamp and before their evaluation. A snapshot has replaced the surviving rows by then, so
// only the deleted rows have a lower version.
type truncation struct {
	sideID     uint32
	table      []byte
	timeMicros int64
	version    change.Version
	// cursor is the next key to scan.
	cursor []byte
	// A complete truncation remains stored, because a row that it deleted can be redelivered.
	isComplete bool
}

// flagTruncationComplete is the stored form of isComplete.
const flagTruncationComplete = frame.FlagLive

func (t *truncation) toEntry() *frame.Entry {
	entry := &frame.Entry{
		Kind: frame.KindTruncate, ID: t.sideID, TimeMicros: t.timeMicros, Key: t.cursor, Version: t.version, RowID: t.table,
	}
	if t.isComplete {
		entry.Flags = flagTruncationComplete
	}
	return entry
}

func decodeTruncation(entry *frame.Entry) *truncation {
	return &truncation{
		sideID: entry.ID, table: slices.Clone(entry.RowID), timeMicros: entry.TimeMicros, version: entry.Version,
		cursor: slices.Clone(entry.Key), isComplete: entry.HasFlag(flagTruncationComplete),
	}
}

func (t *truncation) hasSameTable(other *truncation) bool {
	return t.sideID == other.sideID && bytes.Equal(t.table, other.table)
}

func (r *ruleState) saveTruncations() {
	var value []byte
	for _, t := range r.truncations {
		value = frame.AppendEntry(value, t.toEntry())
	}
	r.shard.Set(r.appendPrefix(nil, prefixTruncations), value)
}

// addTruncation ignores a duplicate, except that an incomplete one replaces the stored one if isImported is set.
func (r *ruleState) addTruncation(added *truncation, isImported bool) {
	isDuplicate := func(t *truncation) bool { return t.hasSameTable(added) && t.version == added.version }
	if index := slices.IndexFunc(r.truncations, isDuplicate); index < 0 {
		r.truncations = append(r.truncations, added)
	} else if isImported && !added.isComplete {
		r.truncations[index] = added
	}
	r.saveTruncations()
}

// findDueTruncation returns the earliest incomplete truncation before the watermark, or nil.
func (r *ruleState) findDueTruncation() (earliest *truncation) {
	for _, t := range r.truncations {
		isDue := !t.isComplete && r.getEffectiveTime(t.timeMicros) < r.watermark.TimeMicros
		if isDue && (earliest == nil || t.timeMicros < earliest.timeMicros) {
			earliest = t
		}
	}
	return earliest
}

func (r *ruleState) runTruncationStep(t *truncation) {
	timeMicros, changeFlags := r.getEffectiveTime(t.timeMicros), hasNewChange
	if r.isInFirstSnapshot(timeMicros) || t.timeMicros < r.creationMicros {
		changeFlags = 0
	}
	if r.Sides[r.findSideIndex(t.sideID)].Source.IsCaptured() {
		changeFlags |= hasSnapshotChange
	}
	t.cursor = r.walkKeys(prefixKey, t.cursor, r.matcher.StepBudgetBytes, func(k *keyState) {
		k.advanceTo(timeMicros)
		hasChanged := k.isExpired() // The expired rows can belong to the table.
		k.visitRows(func(current *row) {
			// A later row is from a re-read in a partition that completed t before a repartition.
			next, timeOrder := *current, cmp.Compare(current.timeMicros, timeMicros)
			if timeOrder <= 0 && k.applyTruncation(t, &next, timeOrder) {
				hasChanged = hasChanged || !next.hasSameContent(current)
				k.replaceRow(&next, current)
			}
		})
		if hasChanged {
			k.markChanged(timeMicros, changeFlags)
		}
		k.scheduleTimer(nil)
	})
	t.isComplete = t.cursor == nil
	if t.isComplete {
		r.truncations = slices.DeleteFunc(r.truncations, func(older *truncation) bool {
			return older.isComplete && older.hasSameTable(t) && older.version.Compare(t.version) < 0
		})
	}
	r.saveTruncations()
}

func (k *keyState) applyCompletedTruncations(r *row, changeMicros int64) {
	for _, t := range k.rule.truncations {
		if t.isComplete {
			k.applyTruncation(t, r, max(cmp.Compare(changeMicros, t.timeMicros), 0))
		}
	}
}

// applyTruncation retracts or purges r if t covers it, and reports whether it did. timeOrder is negative if r is known
// to have been committed before t, positive if after t, and otherwise 0.
func (k *keyState) applyTruncation(t *truncation, r *row, timeOrder int) bool {
	side, order := k.rule.Sides[r.sideIndex], r.version.Compare(t.version)
	// Offsets do not order records of the same millisecond in different partitions.
	if r.version[0] == t.version[0] && side.Source.HasCapturer() {
		order = cmp.Or(timeOrder, order)
	}
	if side.ID != t.sideID || r.isRetracted() || r.hasFlag(frame.FlagPurged) || order >= 0 ||
		!change.ParseTableID(t.table).Contains(r.id) {
		return false
	}
	if r.isLive() && side.Source.Purge.IsSet() {
		table, columns := change.ParseTableID(r.id), r.purgeColumns
		truncate := change.Change{Op: change.Truncate, TimeMicros: t.timeMicros, Schema: table.Schema, Table: table.Table}
		isPurged, err := side.Source.Purge.EvalBool(&expr.Scope{Row: &columns, Meta: &metadata.Row{Change: &truncate}})
		if isPurged || err != nil { // As with a delete, the row stays in the aggregates if the expression fails.
			r.flags, r.isDirty = r.flags|frame.FlagPurged, true
			return true
		}
	}
	k.clearDeadLetter(r)
	*r = r.newTombstone(t.version, r.timeMicros)
	return true
}
