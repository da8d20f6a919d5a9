package mapper

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"maps"
	"math"
	"slices"

	"tallygate/internal/bufferpool"
	"tallygate/internal/change"
	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/stages"
	"tallygate/stages/frame"
	"tallygate/stages/migration"
	"tallygate/state"
)

const (
	keyIndexPrefix = 'p'
	// keyIndexFormat is the first byte of a stored value. A format 1 value is a frame.Entry that has the row's columns
	// instead of its key.
	keyIndexFormat    = 2
	maxVersionsPerRow = 64
)

// keyIndex stores the current key of each row of the sides whose before images are unreliable, so that a change
// retracts the row from the correct key. A storage key is keyIndexPrefix, the side ID and the row ID. Entries never
// expire, because a row of any age can be deleted.
type keyIndex struct {
	shard     *state.Shard
	processor *processor
	// pendingRows has this step's encoded entries of KindRow and KindStateTransfer, by side ID. Some alias rowBuffer.
	pendingRows                  map[uint32][][]byte
	rowBuffer, storageKey, value []byte
	// versions has the current row's versions in ascending order. Retries reorder the changes of a side with lookups,
	// so such a side keeps the versions that its watermark has not passed. Other sides keep only the latest.
	versions               []rowVersion
	hasDeletedRemovedSides bool
}

// rowVersion has the key of a row from one version until the next. key is empty if the row has none.
type rowVersion struct {
	version    change.Version
	timeMicros int64
	key        []byte
}

var (
	rowListPool   bufferpool.Slices[[]byte]
	rowBufferPool bufferpool.Slices[byte]
)

// addEncodedRow retains encoded until applyPendingRows.
func (x *keyIndex) addEncodedRow(sideID uint32, encoded []byte) {
	if x.processor.sidesByID[sideID] != nil {
		x.pendingRows[sideID] = rowListPool.Append(x.pendingRows[sideID], encoded)
	}
}

func (x *keyIndex) addRow(row *frame.Entry) {
	x.value = row.Append(x.value[:0])
	x.rowBuffer = rowBufferPool.Append(x.rowBuffer, x.value...)
	x.addEncodedRow(row.ID, x.rowBuffer[len(x.rowBuffer)-len(x.value):])
}

func appendSidePrefix(dst []byte, sideID uint32) []byte {
	return binary.BigEndian.AppendUint32(append(dst, keyIndexPrefix), sideID)
}

// decodeVersions appends the versions in value to dst. Their keys alias value.
func (x *keyIndex) decodeVersions(dst []rowVersion, value []byte) []rowVersion {
	reader := varint.NewReader(value)
	if reader.ReadUint8() != keyIndexFormat {
		var entry frame.Entry
		x.shard.SetError(entry.Decode(value))
		return append(dst, rowVersion{entry.Version, entry.TimeMicros, x.resolveKey(&entry)})
	}
	for reader.HasMore() {
		version := change.Version{reader.ReadUvarint(), reader.ReadUvarint()}
		dst = append(dst, rowVersion{version, reader.ReadVarint() + int64(version[0]), reader.ReadBytes()})
	}
	x.shard.SetError(reader.Err())
	return dst
}

// resolveKey returns the key of a stored or transferred entry. For format 1 it computes the key from the columns.
func (x *keyIndex) resolveKey(entry *frame.Entry) []byte {
	side := x.processor.sidesByID[entry.ID]
	if side == nil || !entry.HasFlag(frame.FlagLive) {
		return entry.Key
	}
	x.processor.bindChange(entry, side)
	key, _ := x.processor.appendKey(nil, side, &x.processor.after) // The key is empty if its expression fails.
	return key
}

// applyPendingRows emits each pending row with the retractions that it causes, and updates the index.
func (x *keyIndex) applyPendingRows() {
	if !x.hasDeletedRemovedSides {
		x.deleteRemovedSides()
		x.hasDeletedRemovedSides = true
	}
	rowCount := 0
	for _, rows := range x.pendingRows {
		rowCount += len(rows)
	}
	x.shard.PrefetchFilter(rowCount)
	for _, sideID := range slices.Sorted(maps.Keys(x.pendingRows)) {
		x.applySideRows(x.processor.sidesByID[sideID], x.pendingRows[sideID])
		rowListPool.Put(x.pendingRows[sideID])
	}
	clear(x.pendingRows)
	rowBufferPool.Put(x.rowBuffer)
	x.rowBuffer = nil
}

func (x *keyIndex) applySideRows(side *plan.Side, rows [][]byte) {
	watermarkMicros := int64(math.MaxInt64)
	if side.Projection.CallsLookup {
		watermarkMicros = x.processor.watermarks.Get(side.ID).TimeMicros
	}
	getRowID := func(i int) []byte { return frame.PeekRowID(rows[i]) }
	compareRows := func(a, b int) int { return cmp.Or(bytes.Compare(getRowID(a), getRowID(b)), a-b) }
	var entry frame.Entry
	var rowID []byte
	for i := range state.SortIndexes(len(rows), getRowID, compareRows) {
		x.shard.SetError(entry.Decode(rows[i]))
		if len(x.versions) == 0 || !bytes.Equal(entry.RowID, rowID) {
			x.flushVersions(watermarkMicros)
			rowID, x.storageKey = entry.RowID, append(appendSidePrefix(x.storageKey[:0], side.ID), entry.RowID...)
			if value := x.shard.Get(x.storageKey); len(value) > 0 {
				x.versions = x.decodeVersions(x.versions, value)
			}
		}
		x.insertVersion(&entry)
	}
	x.flushVersions(watermarkMicros)
	x.versions = nil // They alias the step's input, and would prevent its collection.
}

// flushVersions stores the current row's versions, except those that were superseded before watermarkMicros.
func (x *keyIndex) flushVersions(watermarkMicros int64) {
	versions := x.versions[max(0, len(x.versions)-maxVersionsPerRow):]
	for len(versions) > 1 && versions[1].timeMicros < watermarkMicros {
		versions = versions[1:]
	}
	if len(versions) > 0 {
		x.value = append(x.value[:0], keyIndexFormat)
		for _, v := range versions {
			x.value = binary.AppendUvarint(binary.AppendUvarint(x.value, v.version[0]), v.version[1])
			x.value = varint.AppendBytes(binary.AppendVarint(x.value, v.timeMicros-int64(v.version[0])), v.key)
		}
		x.shard.Set(x.storageKey, x.value)
	}
	x.versions = x.versions[:0]
}

// insertVersion adds entry to x.versions. It emits a row, and the retractions between entry and the adjacent versions.
func (x *keyIndex) insertVersion(entry *frame.Entry) {
	index, isDuplicate := slices.BinarySearchFunc(x.versions, entry.Version, func(v rowVersion, target change.Version) int {
		return v.version.Compare(target)
	})
	var oldKey []byte
	if len(x.versions) == 0 {
		oldKey = entry.Meta
	} else {
		entry.Flags &^= frame.FlagReplaces // The match stage must not treat an indexed row as unseen.
	}
	if index > 0 {
		oldKey = x.versions[index-1].key
	}
	switch {
	case entry.Kind == frame.KindStateTransfer:
		entry.Key = x.resolveKey(entry)
	case isDuplicate && len(x.versions[index].key) > 0 && !frame.IsPlaceholderKey(x.versions[index].key):
		entry.Key = x.versions[index].key // The first delivery determines the key, even if a lookup result has changed.
	case isDuplicate: // A redrive can replace a placeholder key.
		oldKey = x.versions[index].key
	case entry.HasFlag(frame.FlagPurged) && index > 0:
		// The before image can be incomplete, so the match stage must keep its stored fields.
		entry.Flags, entry.Key, entry.After = entry.Flags&^frame.FlagLive, oldKey, nil
	}
	inserted := rowVersion{entry.Version, entry.TimeMicros, entry.Key}
	if isDuplicate {
		x.versions[index] = inserted
	} else {
		x.versions = slices.Insert(x.versions, index, inserted)
	}
	if entry.Kind == frame.KindRow {
		x.processor.emitRow(entry, oldKey)
	} else {
		x.emitRetraction(entry, oldKey, inserted)
	}
	if index+1 < len(x.versions) {
		x.emitRetraction(entry, entry.Key, x.versions[index+1])
	}
}

// emitRetraction retracts the row of entry from oldKey at the version of successor, unless successor has oldKey.
func (x *keyIndex) emitRetraction(entry *frame.Entry, oldKey []byte, successor rowVersion) {
	if !bytes.Equal(oldKey, successor.key) {
		x.processor.emitRow(&frame.Entry{
			Kind: frame.KindRow, Flags: entry.Flags & frame.FlagBackfill, ID: entry.ID, RowID: entry.RowID,
			TimeMicros: successor.timeMicros, Version: successor.version,
		}, oldKey)
	}
}

// exportVersions is a migration.Step that sends each stored version to the new input topic.
func (x *keyIndex) exportVersions(cursor []byte) []byte {
	return x.shard.Walk([]byte{keyIndexPrefix}, cursor, exportStepBytes, func(suffix, value []byte) {
		sideID, rowID := binary.BigEndian.Uint32(suffix), suffix[4:]
		for _, v := range x.decodeVersions(nil, value) {
			x.processor.loopback.Write(rowID, &frame.Entry{
				Kind: frame.KindStateTransfer, ID: sideID, RowID: rowID,
				TimeMicros: v.timeMicros, Version: v.version, Key: v.key,
			})
		}
	})
}

// deleteRemovedSides deletes the entries of the sides that are not in the plan. It reads one entry of each side.
func (x *keyIndex) deleteRemovedSides() {
	prefix := []byte{keyIndexPrefix}
	for cursor := prefix; cursor != nil; {
		start := cursor
		cursor = nil
		x.shard.Scan(prefix, start, func(storageKey, _ []byte) bool {
			sideID := binary.BigEndian.Uint32(storageKey[1:])
			cursor = appendSidePrefix(nil, sideID+1)
			if x.processor.sidesByID[sideID] == nil {
				x.shard.DeletePrefix(appendSidePrefix(nil, sideID))
			}
			return false
		})
	}
}

// In a repartition, each partition of the sealed topic sends its key index and its pending retries to the new topic.

const (
	exportStepBytes = 2 << 20
	exportPhaseName = "export-key-index"
)

var exportProgressKey = []byte{'s'}

// The first byte of the value of exportProgressKey.
const (
	// format1Exporting is followed by the cursor.
	format1Exporting = 1
	format1Exported  = 2
	// progressFormat is followed by a migration.Progress.
	progressFormat = 3
)

// loadExportProgress returns nil if the input topic is not sealed.
func loadExportProgress(shard *state.Shard) *migration.Progress {
	value := shard.Get(exportProgressKey)
	switch {
	case len(value) == 0:
		return nil
	case value[0] == format1Exporting:
		return &migration.Progress{PhaseName: exportPhaseName, Cursor: slices.Clone(value[1:])}
	case value[0] == format1Exported:
		return &migration.Progress{PhaseName: migration.PhaseComplete}
	}
	return new(migration.ReadProgress(new(varint.NewReader(value[1:]))))
}

// runExportStep does nothing until the input topic is sealed. It sets the commit metadata when all state is exported.
func (p *processor) runExportStep(batch *stages.Batch) (err error) {
	if p.exportProgress == nil {
		return nil
	}
	if !p.exportProgress.IsComplete() {
		p.output.HasPendingWork = true
		if len(batch.Records) == 0 { // A step cannot read its own writes to the key index.
			err = p.exportProgress.RunStep([]migration.Phase{{Name: exportPhaseName, Step: p.keyIndex.exportVersions}})
		}
		p.task.State.Set(exportProgressKey, p.exportProgress.Append([]byte{progressFormat}))
		return err
	}
	for sideID := range p.sidesByID {
		if _, hasPendingRetry := p.output.GetEarliestPendingTime(uint64(sideID)); hasPendingRetry {
			return nil
		}
	}
	if !batch.Restoring {
		p.output.CommitMetadata = stages.MetadataStateExported
	}
	return nil
}
