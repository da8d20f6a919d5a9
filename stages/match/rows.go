package match

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/varint"
	"tallygate/stages/deadletter"
	"tallygate/stages/frame"
)

const (
	allSides = ^uint32(0)
	allRows  = math.MaxInt
	// flagUnseen marks a row that was first received through an update, a delete or a snapshot. See detectUnseenRow.
	flagUnseen = frame.FlagReplaces
)

// row is the highest version of one source row under one key. A retracted row remains as a tombstone, so that a
// duplicate of an older version is ignored.
type row struct {
	sideIndex int
	id        []byte
	flags     frame.Flags
	version   change.Version
	// timeMicros is the time of the last change, which determines whether the topics still retain that change.
	timeMicros int64
	position   []byte
	// purgeColumns has the columns that the source's purge expression reads.
	fields, purgeColumns expr.EncodedRow
	isDirty              bool
}

type rowIdentity struct {
	sideIndex int
	id        string
}

func (r *row) getIdentity() rowIdentity { return rowIdentity{r.sideIndex, string(r.id)} }

func (r *row) hasFlag(flags frame.Flags) bool { return r.flags&flags != 0 }

func (r *row) isLive() bool { return r.hasFlag(frame.FlagLive) }

func (r *row) isRetracted() bool { return !r.hasFlag(frame.FlagLive | frame.FlagEvaluationFailed) }

func (r *row) hasSameContent(other *row) bool {
	return (r.flags^other.flags)&(frame.FlagLive|frame.FlagEvaluationFailed) == 0 && bytes.Equal(r.fields, other.fields)
}

func (r *row) newTombstone(version change.Version, timeMicros int64) row {
	return row{sideIndex: r.sideIndex, id: r.id, version: version, timeMicros: timeMicros, isDirty: true}
}

func (k *keyState) buildRowStorageKey(sideIndex int, id []byte) []byte {
	prefix := varint.AppendBytes(k.rule.appendPrefix(k.storageKeyBuffer[:0], prefixRow), k.name)
	k.storageKeyBuffer = append(binary.BigEndian.AppendUint32(prefix, k.rule.Sides[sideIndex].ID), id...)
	return k.storageKeyBuffer
}

// updateAggregates adds r if sign is 1, and subtracts it if sign is -1.
func (k *keyState) updateAggregates(r *row, sign int64) {
	if r.hasFlag(frame.FlagEvaluationFailed) {
		k.rowCounts[r.sideIndex].failed += sign
	} else if r.isLive() {
		k.rowCounts[r.sideIndex].live += sign
		k.aggregates.AddRow(&k.rule.scope, r.sideIndex, r.fields, sign)
	}
}

func (k *keyState) hasFailedRow() bool {
	return slices.ContainsFunc(k.rowCounts, func(counts rowCounts) bool { return counts.failed > 0 })
}

func (k *keyState) findLoadedRow(sideIndex int, id []byte) *row {
	if len(k.rows) <= maxInlineRows {
		for i := range k.rows {
			if k.rows[i].sideIndex == sideIndex && bytes.Equal(k.rows[i].id, id) {
				return &k.rows[i]
			}
		}
		return nil
	}
	if k.rowIndexes == nil {
		k.rowIndexes = map[rowIdentity]int{}
	}
	for i := len(k.rowIndexes); i < len(k.rows); i++ {
		k.rowIndexes[k.rows[i].getIdentity()] = i
	}
	if i, found := k.rowIndexes[rowIdentity{sideIndex, string(id)}]; found {
		return &k.rows[i]
	}
	return nil
}

// findRow returns a row or nil. The pointer is valid until k.rows grows.
func (k *keyState) findRow(sideIndex int, id []byte) *row {
	if r := k.findLoadedRow(sideIndex, id); r != nil || k.loadedSides&(1<<sideIndex) != 0 {
		return r
	}
	if value := k.rule.shard.Get(k.buildRowStorageKey(sideIndex, id)); value != nil {
		return k.addSpilledRow(sideIndex, id, value)
	}
	return nil
}

func (k *keyState) addSpilledRow(sideIndex int, id, storedValue []byte) *row {
	reader := varint.NewReader(slices.Clone(storedValue))
	k.rows = append(k.rows, k.readRow(&reader, sideIndex, id, 0))
	k.rule.shard.SetError(reader.Err())
	return &k.rows[len(k.rows)-1]
}

// upsertRow calls replaceRow if current is nil or next supersedes it, and reports whether it did.
func (k *keyState) upsertRow(next, current *row) bool {
	order := 1
	if current != nil { // This is the order of frame.Entry.Supersedes.
		order = cmp.Or(next.version.Compare(current.version), next.flags.GetRank()-current.flags.GetRank())
	}
	if order > 0 {
		k.replaceRow(next, current)
	} else if order < 0 {
		k.clearDeadLetter(next)
	}
	return order > 0
}

// replaceRow overwrites current with next. It adds next if current is nil.
func (k *keyState) replaceRow(next, current *row) {
	if current == nil {
		k.rows = append(k.rows, *next)
	} else {
		k.clearDeadLetter(current)
		k.updateAggregates(current, -1)
		*current = *next
	}
	k.updateAggregates(next, 1)
	k.areRowsDirty = true
}

// clearDeadLetter clears the dead letter of a superseded row version, if it has one.
func (k *keyState) clearDeadLetter(superseded *row) {
	if superseded.hasFlag(frame.FlagEvaluationFailed) {
		side := k.rule.Sides[superseded.sideIndex]
		position := frame.ExpandPosition(superseded.position, side.Source.Topic)
		deadletter.ClearSuperseded(k.rule.matcher.output, side, superseded.id, position, superseded.version)
	}
}

// visitRows visits all rows, including tombstones.
func (k *keyState) visitRows(visit func(*row)) {
	for sideIndex := range k.rule.Sides {
		k.loadSide(sideIndex, allRows)
	}
	for i := range k.rows {
		visit(&k.rows[i])
	}
}

// loadSide loads a side's spilled rows in ID order. It stops after limit live rows.
func (k *keyState) loadSide(sideIndex, limit int) {
	if k.loadedSides&(1<<sideIndex) != 0 {
		return
	}
	prefix, liveCount := slices.Clone(k.buildRowStorageKey(sideIndex, nil)), 0
	k.rule.shard.Scan(prefix, prefix, func(storageKey, value []byte) bool {
		r := k.findLoadedRow(sideIndex, storageKey[len(prefix):])
		if r == nil {
			r = k.addSpilledRow(sideIndex, slices.Clone(storageKey[len(prefix):]), value)
		}
		if r.isLive() {
			liveCount++
		}
		return liveCount < limit
	})
	if limit == allRows {
		k.loadedSides |= 1 << sideIndex
	}
}

// listLiveRows returns up to limit of a side's live rows, in ID order.
func (k *keyState) listLiveRows(sideIndex, limit int) (liveRows []*row) {
	k.loadSide(sideIndex, limit)
	for i := range k.rows {
		if r := &k.rows[i]; r.sideIndex == sideIndex && r.isLive() {
			liveRows = append(liveRows, r)
		}
	}
	slices.SortFunc(liveRows, func(a, b *row) int { return bytes.Compare(a.id, b.id) })
	return liveRows[:min(len(liveRows), limit)]
}

// ListRows implements expr.Sides.
func (k *keyState) ListRows(sideIndex int) (fields []expr.EncodedRow, err error) {
	for _, r := range k.listLiveRows(sideIndex, allRows) {
		fields = append(fields, r.fields)
	}
	return fields, k.rule.shard.Err()
}
