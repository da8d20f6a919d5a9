package match

import (
	"fmt"

	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/varint"
	"tallygate/stages/frame"
)

// maxInlineRows is the maximum number of rows in a key's own stored value. A key with more is spilled: each row is
// stored separately, and the key stores its aggregates, so that a change has a constant cost.
const maxInlineRows = 32

// keyStatus is the state of a key's state machine. Its values are stored.
type keyStatus byte

const (
	statusPassing keyStatus = iota
	// statusFailing lasts for the grace period, and statusOpen follows it.
	statusFailing
	statusOpen
	// statusError means that a row or a check cannot be evaluated, which a dead letter reports.
	statusError
	// statusUnverifiable means that missing rows cannot be restored.
	statusUnverifiable
)

// keyFlags is a bit set whose values are stored.
type keyFlags uint16

const (
	// needsEvaluation means that rows changed at changedMicros, which may not be complete yet.
	needsEvaluation keyFlags = 1 << iota
	// hasSnapshotChange means that one of those changes is from a snapshot.
	hasSnapshotChange
	// isInitialFailure means that the failure began with hasSnapshotChange set.
	isInitialFailure
	isSpilled
	// isCaseUnpublished means that the open case waits for a re-read, or for the promotion of its rule revision.
	isCaseUnpublished
	// isConfirmed means that a re-read has completed since the last change.
	isConfirmed
	// hasNewChange means that a change at changedMicros is later than the rule revision and its first snapshot.
	hasNewChange
	// isPreexistingFailure means that the failure began without hasNewChange.
	isPreexistingFailure
	// isSeededComplete means that the previous rule revision had all rows of the key, and that this one has them too.
	isSeededComplete
	// hasRevisionSchedule is set only in an encoded header, where it means that a revisionSchedule follows.
	hasRevisionSchedule
)

// keyHeader is a key's state without its rows. A time of 0 is unset.
type keyHeader struct {
	status keyStatus
	flags  keyFlags
	// missing is the reason why the key may lack rows, and rereadFailure the reason why they were not restored.
	missing       missingCause
	rereadFailure frame.RereadFailure
	// changedMicros is the time of the last change.
	changedMicros int64
	// sinceMicros is the start of the failure. With statusUnverifiable it is the time of the last failed re-read.
	sinceMicros int64
	// timerMicros is the time of the key's earliest queued timer.
	timerMicros int64
	// rereadMicros is the request time of the pending re-read.
	rereadMicros int64
	// The rows reflect every change before completeBeforeMicros, although they lack those changes' versions.
	completeBeforeMicros int64
	// unseenCount is the number of rows that were marked flagUnseen at changedMicros.
	unseenCount int64
	schedule    revisionSchedule
}

func (h *keyHeader) hasFlag(flags keyFlags) bool { return h.flags&flags != 0 }

// keyState is the loaded state of one key of a rule revision.
type keyState struct {
	keyHeader
	rule *ruleState
	name []byte
	// stored is the header as it was loaded.
	stored keyHeader

	// rows has all rows, or for a spilled key those that have been accessed. rowIndexes indexes a long list.
	rows         []row
	rowIndexes   map[rowIdentity]int
	areRowsDirty bool
	// loadedSides has a bit for each side whose rows are all in rows.
	loadedSides uint32
	rowCounts   []rowCounts
	aggregates  expr.AggregateState
	// cachedCase is nil until the open case is loaded or stored.
	cachedCase *event.Case

	loadBuffer, decodeBuffer, saveBuffer, storageKeyBuffer []byte
}

// rowCounts has the numbers of one side's rows with frame.FlagLive and with frame.FlagEvaluationFailed.
type rowCounts struct{ live, failed int64 }

// buildStorageKey returns the key's storage key under prefix. It is valid until the next storage key is built.
func (k *keyState) buildStorageKey(prefix byte) []byte {
	k.storageKeyBuffer = append(k.rule.appendPrefix(k.storageKeyBuffer[:0], prefix), k.name...)
	return k.storageKeyBuffer
}

// getValue returns the key's stored value under prefix.
func (k *keyState) getValue(prefix byte) []byte { return k.rule.shard.Get(k.buildStorageKey(prefix)) }

func (k *keyState) resetRows() {
	k.rows, k.rowIndexes, k.loadedSides = k.rows[:0], nil, allSides
	k.rowCounts = append(k.rowCounts[:0], make([]rowCounts, len(k.rule.Sides))...)
	k.aggregates.Reset(k.rule.Checks)
}

func (k *keyState) load(name []byte) {
	rule := k.rule
	k.name, k.keyHeader, k.stored = name, keyHeader{}, keyHeader{}
	k.areRowsDirty, k.cachedCase, k.decodeBuffer = false, nil, k.decodeBuffer[:0]
	k.resetRows()
	k.loadBuffer = append(k.loadBuffer[:0], k.getValue(prefixKey)...)
	if len(k.loadBuffer) == 0 {
		return
	}
	reader, isFormat1 := varint.NewReader(k.loadBuffer), k.loadBuffer[0]&format2Bit == 0
	if isFormat1 {
		k.readFormat1Header(&reader, rule.isBackfilling)
	} else {
		k.readHeader(&reader)
	}
	k.stored = k.keyHeader
	if k.hasFlag(isSpilled) {
		k.loadedSides = 0
		rule.shard.SetError(k.aggregates.Restore(rule.Checks, reader.ReadBytes()))
	}
	for reader.HasMore() {
		var sideIndex int
		if isFormat1 {
			sideIndex = rule.findSideIndex(reader.ReadUint32())
		} else {
			sideIndex = int(reader.ReadUint8())
		}
		if sideIndex < 0 || sideIndex >= len(rule.Sides) {
			rule.shard.SetError(k.wrapDecodeError(fmt.Errorf("side index %d is out of range", sideIndex)))
			return
		}
		if k.hasFlag(isSpilled) {
			k.rowCounts[sideIndex] = rowCounts{reader.ReadVarint(), reader.ReadVarint()}
		} else {
			k.rows = append(k.rows, k.readRow(&reader, sideIndex, reader.ReadBytes(), k.changedMicros))
			k.updateAggregates(&k.rows[len(k.rows)-1], 1)
		}
	}
	rule.shard.SetError(reader.Err())
}

// wrapDecodeError adds varint.ErrTruncated, which marks the stored state as corrupt.
func (k *keyState) wrapDecodeError(err error) error {
	return fmt.Errorf("decode key %q of rule %q: %w: %w", k.name, k.rule.Name, varint.ErrTruncated, err)
}

func (k *keyState) save() {
	if k.keyHeader == k.stored && !k.areRowsDirty || k.changedMicros == 0 {
		return
	}
	shouldSpill := !k.hasFlag(isSpilled) && len(k.rows) > maxInlineRows
	if shouldSpill {
		k.flags |= isSpilled
	}
	value := k.appendHeader(k.saveBuffer[:0])
	if k.hasFlag(isSpilled) {
		value = varint.AppendBytes(value, k.aggregates.AppendEncoded(nil))
		for sideIndex, counts := range k.rowCounts {
			value = appendVarints(append(value, byte(sideIndex)), counts.live, counts.failed)
		}
	}
	for i := range k.rows {
		r := &k.rows[i]
		if !k.hasFlag(isSpilled) {
			value = k.appendRow(varint.AppendBytes(append(value, byte(r.sideIndex)), r.id), r, k.changedMicros)
		} else if r.isDirty || shouldSpill {
			k.rule.shard.Set(k.buildRowStorageKey(r.sideIndex, r.id), k.appendRow(nil, r, 0))
		}
	}
	k.saveBuffer = value
	k.rule.shard.Set(k.buildStorageKey(prefixKey), value)
}
