// Package frame is the binary format of the filtered, mapped and rereads topics.
//
// A Kafka record holds one frame: the byte 'T', the format version, and any number of length-prefixed entries.
// Batching entries in a record avoids the per-record cost in the broker and the client.
package frame

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"strconv"
	"strings"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/varint"
)

// Kind is the type tag of an entry. The values 'e', 'u' and 'w' are reserved for the match stage's event queue.
type Kind byte

// The kinds of data entries. Their ID is a side ID.
const (
	// KindChange is a change of a source row, projected to the columns that the side reads.
	KindChange Kind = 'c'
	// KindRow upserts a mapped row under Key, with the fields in After. Without FlagLive it is a retraction.
	// Before has the columns that the source's purge expression reads.
	KindRow Kind = 'r'
	// KindTruncate deletes the rows with a lower Version from the tables in RowID, which is a change.TableID.
	KindTruncate Kind = 'x'
)

// The kinds of control entries. Most have a typed form in control.go.
const (
	KindWatermark      Kind = 'k'
	KindRereadRequest  Kind = '?'
	KindRereadResponse Kind = '!'
	// KindPlanBarrier precedes the entries that were produced under a plan generation. See Entry.GetGeneration.
	KindPlanBarrier Kind = 'v'
	// KindSeal is the last barrier of a topic that a repartition replaces. It starts the export of the state.
	KindSeal Kind = 's'
	// KindStateTransfer is exported state: a StateTransfer in the mapped topic, and in the filtered topic one
	// version of a row in the map stage's key index.
	KindStateTransfer Kind = 'i'
	// KindReevaluate makes rule ID evaluate Key again.
	KindReevaluate Kind = 't'
	// KindOpenCase sets the open case of Key to After, in rule revision ID, which is frozen for a format upgrade.
	KindOpenCase Kind = 'o'
)

type Flags byte

const (
	// FlagLive means that After is a row that passes the side's filter.
	FlagLive Flags = 1 << iota
	// FlagHasBefore means that Before is a row that may have passed the side's filter.
	FlagHasBefore
	// FlagEvaluationFailed means that an expression failed on the row, so its key cannot be evaluated.
	FlagEvaluationFailed
	// FlagSnapshot marks a row that a snapshot read.
	FlagSnapshot
	// FlagUsesKeyIndex means that the map stage finds the row's previous key in its key index. A KindRow has the
	// flag only until that lookup, with the key of its before image in Meta.
	FlagUsesKeyIndex
	// FlagPurged marks a delete that matched its source's purge expression. The row stays in the aggregates.
	FlagPurged
	// FlagReplaces marks an update or delete of a row whose previous version had the same Key, filtered out or not.
	FlagReplaces
	// FlagBackfill marks a backfilled change of an inherited side. Only the backfilling rule revision applies it.
	FlagBackfill
)

// GetRank orders the forms of one row version: failed, then retracted, then live. A version has several forms
// if it is redriven after a failure, or is retracted and upserted under the same key.
func (f Flags) GetRank() int {
	switch {
	case f&FlagLive != 0:
		return 2
	case f&FlagEvaluationFailed != 0:
		return 0
	}
	return 1
}

// placeholderPrefix is invalid UTF-8, so no real key starts with it.
const placeholderPrefix = "\xff\x00"

// AppendPlaceholderKey appends the key of a row whose key expression failed. The match stage stores the row
// under that key, so that a later version of the row clears its dead letter.
func AppendPlaceholderKey(dst, rowID []byte) []byte {
	return append(append(dst, placeholderPrefix...), rowID...)
}

func IsPlaceholderKey(key []byte) bool { return bytes.HasPrefix(key, []byte(placeholderPrefix)) }

// Entry is one element of a frame. The field names are those of a data entry; control entries reuse the fields.
// The slices of a decoded entry alias the frame.
type Entry struct {
	Kind       Kind
	Flags      Flags
	ID         uint32
	TimeMicros int64
	Key        []byte

	Version             change.Version
	RowID, Position     []byte
	After, Before, Meta expr.EncodedRow
}

func (e *Entry) HasFlag(flags Flags) bool { return e.Flags&flags != 0 }

// Supersedes reports whether e replaces other, an entry of the same row: by Version, and then by Flags.GetRank.
func (e *Entry) Supersedes(other *Entry) bool {
	return cmp.Or(e.Version.Compare(other.Version), e.Flags.GetRank()-other.Flags.GetRank()) > 0
}

// headerBytes is the encoded size of Kind, Flags, ID and TimeMicros.
const headerBytes = 14

// Append appends the encoded entry, without a length prefix. Trailing empty fields are omitted.
func (e *Entry) Append(dst []byte) []byte {
	dst = binary.BigEndian.AppendUint32(append(dst, byte(e.Kind), byte(e.Flags)), e.ID)
	dst = varint.AppendBytes(binary.BigEndian.AppendUint64(dst, uint64(e.TimeMicros)), e.Key)
	fields := [][]byte{e.RowID, e.Position, e.After, e.Before, e.Meta}
	for len(fields) > 0 && len(fields[len(fields)-1]) == 0 {
		fields = fields[:len(fields)-1]
	}
	if len(fields) > 0 || e.Version != (change.Version{}) {
		dst = AppendVersion(dst, e.Version, e.TimeMicros)
	}
	for _, field := range fields {
		dst = varint.AppendBytes(dst, field)
	}
	return dst
}

// Decode is the inverse of Append.
func (e *Entry) Decode(data []byte) error {
	if len(data) < headerBytes {
		return varint.ErrTruncated
	}
	reader := varint.NewReader(data[headerBytes:])
	readField := func() []byte {
		if reader.HasMore() {
			return reader.ReadBytes()
		}
		return nil
	}
	e.Kind, e.Flags, e.ID = Kind(data[0]), Flags(data[1]), binary.BigEndian.Uint32(data[2:])
	e.TimeMicros, e.Key, e.Version = int64(binary.BigEndian.Uint64(data[6:])), reader.ReadBytes(), change.Version{}
	if reader.HasMore() {
		e.Version = ReadVersion(&reader, e.TimeMicros)
	}
	e.RowID, e.Position, e.After, e.Before, e.Meta = readField(), readField(), readField(), readField(), readField()
	return reader.Err()
}

// AppendVersion delta-encodes version against timeMicros, because version[0] is usually close to the event time.
func AppendVersion(dst []byte, version change.Version, timeMicros int64) []byte {
	return binary.AppendUvarint(binary.AppendVarint(dst, int64(version[0])-timeMicros), version[1])
}

// ReadVersion is the inverse of AppendVersion.
func ReadVersion(reader *varint.Reader, timeMicros int64) change.Version {
	return change.Version{uint64(reader.ReadVarint() + timeMicros), reader.ReadUvarint()}
}

// PeekKey returns the Key of an encoded entry without decoding the other fields.
func PeekKey(data []byte) []byte {
	reader := varint.NewReader(data)
	reader.ReadFixedBytes(headerBytes)
	return reader.ReadBytes()
}

// PeekRowID returns the RowID of an encoded entry without decoding the other fields.
func PeekRowID(data []byte) []byte {
	reader := varint.NewReader(data[headerBytes:])
	reader.ReadBytes()   // Key
	reader.ReadUvarint() // Version[0]
	reader.ReadUvarint() // Version[1]
	return reader.ReadBytes()
}

// topicPlaceholder replaces the source's topic name in Entry.Position. The name would be about 20% of a row's
// bytes in every topic and store.
const topicPlaceholder = 0

// CompressPosition appends position in the form of Entry.Position. topic is empty if the source is not a topic.
func CompressPosition(dst, position []byte, topic string) []byte {
	if topic != "" && len(position) > len(topic) && string(position[:len(topic)]) == topic {
		return append(append(dst, topicPlaceholder), position[len(topic):]...)
	}
	return append(dst, position...)
}

// ExpandPosition is the inverse of CompressPosition.
func ExpandPosition(compressed []byte, topic string) string {
	if len(compressed) == 0 || compressed[0] != topicPlaceholder {
		return string(compressed)
	}
	return topic + string(compressed[1:])
}

// IsCompressedPosition reports, without allocating, whether compressed is position with topic replaced.
func IsCompressedPosition(compressed, position []byte, topic string) bool {
	return topic != "" && len(compressed) > 1 && compressed[0] == topicPlaceholder &&
		len(position) == len(topic)+len(compressed)-1 &&
		string(position[:len(topic)]) == topic && string(position[len(topic):]) == string(compressed[1:])
}

// ParseTopicPosition returns the partition index and the offset in the compressed position of a Kafka record.
func ParseTopicPosition(compressed []byte) (partitionIndex int32, offset int64, isValid bool) {
	partitionText, offsetText, _ := strings.Cut(strings.TrimPrefix(ExpandPosition(compressed, ""), "/"), "@")
	index, indexErr := strconv.ParseInt(partitionText, 10, 32)
	offset, offsetErr := strconv.ParseInt(offsetText, 10, 64)
	return int32(index), offset, indexErr == nil && offsetErr == nil
}
