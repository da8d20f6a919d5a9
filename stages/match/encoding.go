package match

import (
	"encoding/binary"
	"slices"

	"tallygate/internal/event"
	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/stages/frame"
)

// This file encodes key headers and rows. Rows do not expire by default, so it omits what the rule implies.

// format2Bit is set in the first byte of an encoded header or row. A key in state format 1 lacks it, and is rewritten
// in format 2 at its next change.
const format2Bit = 0x80

// rowFlagsByBit has the flag for each of the low bits of an encoded row's first byte.
var rowFlagsByBit = [...]frame.Flags{frame.FlagLive, frame.FlagEvaluationFailed, frame.FlagPurged, flagUnseen}

// positionIsIDBit means that the row's position is omitted, because it equals the row's ID.
const positionIsIDBit = 1 << len(rowFlagsByBit)

// hasUnseenCountBit is in a header's presence byte. Bits 0 to 3 are for the optional times, and bits 4 to 6 have
// the rereadFailure.
const hasUnseenCountBit = 1 << 7

func appendVarints(dst []byte, values ...int64) []byte {
	for _, value := range values {
		dst = binary.AppendVarint(dst, value)
	}
	return dst
}

func (h *keyHeader) listOptionalTimes() [4]*int64 {
	return [...]*int64{&h.sinceMicros, &h.timerMicros, &h.rereadMicros, &h.completeBeforeMicros}
}

// appendHeader omits the optional values that are 0, and delta-encodes the optional times against changedMicros.
func (h *keyHeader) appendHeader(dst []byte) []byte {
	flags := h.flags
	if h.schedule != (revisionSchedule{}) {
		flags |= hasRevisionSchedule
	}
	dst = binary.AppendUvarint(append(dst, format2Bit|byte(h.status)|byte(h.missing)<<4), uint64(flags))
	dst = append(binary.AppendVarint(dst, h.changedMicros), byte(h.rereadFailure)<<4)
	presenceIndex := len(dst) - 1
	for i, timeMicros := range h.listOptionalTimes() {
		if *timeMicros != 0 {
			dst = binary.AppendVarint(dst, *timeMicros-h.changedMicros)
			dst[presenceIndex] |= 1 << i
		}
	}
	if h.unseenCount != 0 {
		dst = binary.AppendVarint(dst, h.unseenCount)
		dst[presenceIndex] |= hasUnseenCountBit
	}
	if flags&hasRevisionSchedule != 0 {
		dst = appendVarints(dst, h.schedule.dueMicros, h.schedule.checksRefillMicros, h.schedule.rowsRefillMicros)
	}
	return dst
}

func (h *keyHeader) readHeader(reader *varint.Reader) {
	firstByte := reader.ReadUint8() &^ format2Bit
	*h = keyHeader{status: keyStatus(firstByte & 0xf), missing: missingCause(firstByte >> 4)}
	h.flags, h.changedMicros = keyFlags(reader.ReadUvarint()), reader.ReadVarint()
	presence := reader.ReadUint8()
	h.rereadFailure = frame.RereadFailure(presence &^ hasUnseenCountBit >> 4)
	for i, timeMicros := range h.listOptionalTimes() {
		if presence&(1<<i) != 0 {
			*timeMicros = h.changedMicros + reader.ReadVarint()
		}
	}
	if presence&hasUnseenCountBit != 0 {
		h.unseenCount = reader.ReadVarint()
	}
	if h.hasFlag(hasRevisionSchedule) {
		h.flags &^= hasRevisionSchedule
		h.schedule = revisionSchedule{reader.ReadVarint(), reader.ReadVarint(), reader.ReadVarint()}
	}
}

// appendRow appends r without its ID. Its time is delta-encoded against baseMicros.
func (k *keyState) appendRow(dst []byte, r *row, baseMicros int64) []byte {
	firstByte, source := byte(format2Bit), k.rule.Sides[r.sideIndex].Source
	for i, flag := range rowFlagsByBit {
		if r.hasFlag(flag) {
			firstByte |= 1 << i
		}
	}
	if frame.IsCompressedPosition(r.position, r.id, source.Topic) {
		firstByte |= positionIsIDBit
	}
	dst = binary.AppendVarint(append(dst, firstByte), r.timeMicros-baseMicros)
	dst = frame.AppendVersion(dst, r.version, r.timeMicros)
	if firstByte&positionIsIDBit == 0 {
		dst = varint.AppendBytes(dst, r.position)
	}
	if source.Purge.IsSet() {
		dst = varint.AppendBytes(dst, r.purgeColumns)
	}
	names := k.rule.fieldNames[r.sideIndex]
	dst, start := varint.BeginLengthPrefix(dst)
	for fields := varint.NewReader(r.fields); fields.HasMore(); {
		name, index := fields.ReadBytes(), 0
		for index < len(names) && names[index] != string(name) {
			index++
		}
		dst = binary.AppendUvarint(dst, uint64(index))
		if index == len(names) {
			dst = varint.AppendBytes(dst, name)
		}
		dst = varint.AppendBytes(dst, fields.ReadBytes())
	}
	return varint.EndLengthPrefix(dst, start)
}

// readRow is the inverse of appendRow. The result aliases the reader's input and k.decodeBuffer.
func (k *keyState) readRow(reader *varint.Reader, sideIndex int, id []byte, baseMicros int64) row {
	firstByte, source := reader.ReadUint8(), k.rule.Sides[sideIndex].Source
	decoded := row{sideIndex: sideIndex, id: id, timeMicros: baseMicros + reader.ReadVarint()}
	decoded.version = frame.ReadVersion(reader, decoded.timeMicros)
	if firstByte&format2Bit == 0 {
		return readFormat1Row(reader, decoded, firstByte, source)
	}
	for i, flag := range rowFlagsByBit {
		if firstByte&(1<<i) != 0 {
			decoded.flags |= flag
		}
	}
	if firstByte&positionIsIDBit == 0 {
		decoded.position = reader.ReadBytes()
	} else {
		start := len(k.decodeBuffer)
		k.decodeBuffer = frame.CompressPosition(k.decodeBuffer, id, source.Topic)
		decoded.position = slices.Clip(k.decodeBuffer[start:])
	}
	if source.Purge.IsSet() {
		decoded.purgeColumns = reader.ReadBytes()
	}
	names, fields, start := k.rule.fieldNames[sideIndex], varint.NewReader(reader.ReadBytes()), len(k.decodeBuffer)
	for fields.HasMore() {
		if index := fields.ReadUvarint(); index < uint64(len(names)) {
			k.decodeBuffer = varint.AppendBytes(k.decodeBuffer, names[index])
		} else {
			k.decodeBuffer = varint.AppendBytes(k.decodeBuffer, fields.ReadBytes())
		}
		k.decodeBuffer = varint.AppendBytes(k.decodeBuffer, fields.ReadBytes())
	}
	k.rule.shard.SetError(fields.Err())
	decoded.fields = slices.Clip(k.decodeBuffer[start:])
	return decoded
}

// isFormat1Inherited marks an open case that was published before its re-read.
const isFormat1Inherited keyFlags = 1 << 4

func (h *keyHeader) readFormat1Header(reader *varint.Reader, isBackfilling bool) {
	*h = keyHeader{status: keyStatus(reader.ReadUint8()), flags: keyFlags(reader.ReadUint8())}
	h.changedMicros, h.sinceMicros = reader.ReadVarint(), reader.ReadVarint()
	reader.ReadVarint() // The row expiry cutoff.
	h.timerMicros, h.rereadMicros = h.changedMicros+reader.ReadVarint(), reader.ReadVarint()
	if h.hasFlag(isFormat1Inherited) || h.status != statusOpen {
		h.rereadMicros = 0
	}
	h.flags &^= isFormat1Inherited
	if h.status == statusOpen && (h.rereadMicros != 0 || isBackfilling) {
		h.flags |= isCaseUnpublished
	}
	if h.hasFlag(isInitialFailure) {
		h.flags |= isPreexistingFailure
	}
}

// readFormat1Row reads the fields after the version. Format 1 did not record purges, so every live row of a source
// with a purge expression is treated as purged.
func readFormat1Row(reader *varint.Reader, decoded row, flags byte, source *plan.Source) row {
	decoded.flags, decoded.position, decoded.fields = frame.Flags(flags), reader.ReadBytes(), reader.ReadBytes()
	if decoded.isLive() && source.Purge.IsSet() {
		decoded.flags |= frame.FlagPurged
	}
	return decoded
}

// importFormat1Case adopts a case that format 1 published, which state that was restored from the input can lack.
func (k *keyState) importFormat1Case(encoded []byte) {
	c, err := event.DecodeCase(encoded)
	k.rule.shard.SetError(err)
	if err == nil {
		k.adoptCase(c)
	}
}
