package checkpoint

import (
	"encoding/binary"
	"errors"
	"fmt"

	"tallygate/internal/kafka"
	"tallygate/internal/varint"
	"tallygate/state"
)

// A writer appends one run as parts, and then one manifest. Integers are varints.
//
//	key       version (1 byte), run id, start offset, bytes in the earlier parts, record index, 1 for a manifest or 0
//	part      entries in ascending key order: a key and its value, or an empty key and the deleted key
//	manifest  position, live bytes, stored bytes, and each run's id, start offset, end offset and size
//
// In format version 1, a key is version, run id, start offset, position, and bytes in the earlier parts.
// Its manifest has an empty value, and refers only to its own run.

// errCorrupt does not wrap varint.ErrTruncated, on which the runner deletes the local store.
var errCorrupt = errors.New("corrupt checkpoint")

// Checkpoint is a decoded manifest. The zero value means that there is none.
type Checkpoint struct {
	// Position is the input position that a restore resumes from.
	state.Position
	// LiveBytes is the uncompressed size of a full copy of the state.
	LiveBytes int64

	// storedBytes is the size of all parts since the start of the base, superseded and abandoned ones included.
	storedBytes int64
	// runs has the base, followed by the deltas in the order in which they apply.
	runs []run
}

// run is a sorted sequence of entries in the parts at offsets [startOffset, endOffset) that have its id.
type run struct {
	id                                uint64
	startOffset, endOffset, sizeBytes int64
}

// header is the key of a part or a manifest.
type header struct {
	runID uint64
	// startOffset is the end offset of the partition when the writer read the latest checkpoint.
	startOffset int64
	// precedingBytes is the size of the run's earlier parts, and index is their count.
	precedingBytes, index int64
	isManifest            bool
}

func (h header) encode() []byte {
	key := appendVarints(binary.AppendUvarint([]byte{state.FormatVersion}, h.runID), h.startOffset, h.precedingBytes, h.index)
	if h.isManifest {
		return append(key, 1)
	}
	return append(key, 0)
}

func (c Checkpoint) encode() []byte {
	value := appendVarints(c.Append(nil), c.LiveBytes, c.storedBytes)
	for _, r := range c.runs {
		value = appendVarints(binary.AppendUvarint(value, r.id), r.startOffset, r.endOffset, r.sizeBytes)
	}
	return value
}

func appendVarints(dst []byte, values ...int64) []byte {
	for _, value := range values {
		dst = binary.AppendVarint(dst, value)
	}
	return dst
}

// decodeRecord returns a record's header and, if it is a manifest, its checkpoint.
func decodeRecord(record *kafka.Record) (h header, c Checkpoint, err error) {
	key, value := varint.NewReader(record.Key), varint.NewReader(record.Value)
	version := int(key.ReadUint8())
	if err := varint.CheckVersion("a checkpoint", version, state.FormatVersion); err != nil {
		return h, c, err
	}
	h.runID, h.startOffset = key.ReadUvarint(), key.ReadVarint()
	if version == 1 {
		position, sizeBytes := state.ReadPosition(&key), key.ReadVarint()
		h.precedingBytes, h.index, h.isManifest = sizeBytes, record.Offset-h.startOffset, len(record.Value) == 0
		if h.isManifest {
			c = Checkpoint{position, sizeBytes, sizeBytes, []run{{h.runID, h.startOffset, record.Offset, sizeBytes}}}
		}
	} else {
		h.precedingBytes, h.index, h.isManifest = key.ReadVarint(), key.ReadVarint(), key.ReadUint8() == 1
	}
	if version != 1 && h.isManifest {
		c = Checkpoint{Position: state.ReadPosition(&value), LiveBytes: value.ReadVarint(), storedBytes: value.ReadVarint()}
		for len(c.runs) == 0 || value.HasMore() {
			c.runs = append(c.runs, run{value.ReadUvarint(), value.ReadVarint(), value.ReadVarint(), value.ReadVarint()})
		}
	}
	if key.Err() != nil || value.Err() != nil {
		err = fmt.Errorf("%w: the record at offset %d is truncated", errCorrupt, record.Offset)
	}
	return h, c, err
}

// entry sets or deletes one key.
type entry struct {
	key, value  []byte
	isTombstone bool
}

func appendEntry(part []byte, e entry) []byte {
	if e.isTombstone {
		return varint.AppendBytes(varint.AppendBytes(part, ""), e.key)
	}
	return varint.AppendBytes(varint.AppendBytes(part, e.key), e.value)
}

func readEntry(part *varint.Reader) entry {
	key, value := part.ReadBytes(), part.ReadBytes()
	if len(key) == 0 {
		return entry{key: value, isTombstone: true}
	}
	return entry{key: key, value: value}
}
