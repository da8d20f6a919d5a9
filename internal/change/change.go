// Package change defines the schema of the changes topic: row changes and watermarks.
package change

import (
	"bytes"
	"cmp"

	"tallygate/internal/config"
	"tallygate/internal/expr"
)

// Op is the operation of a change, spelled as in Debezium's envelope.
type Op byte

// A Read row comes from a snapshot and not from the log. A Truncate has no images: its ID is the text form of a
// TableID, and it deletes each row of those tables that has a lower version.
const (
	Create   Op = 'c'
	Update   Op = 'u'
	Delete   Op = 'd'
	Read     Op = 'r'
	Truncate Op = 't'
)

// ParseOp reads the value of an envelope's "op".
func ParseOp(text []byte) (op Op, isValid bool) {
	if len(text) != 1 {
		return 0, false
	}
	op = Op(text[0])
	return op, op == Create || op == Update || op == Delete || op == Read || op == Truncate
}

// String returns the value of meta.op.
func (o Op) String() string {
	switch o {
	case Create:
		return "insert"
	case Update:
		return "update"
	case Delete, Truncate:
		return "delete"
	default:
		return "snapshot"
	}
}

// Version orders the changes of one row. Re-read rows have the zero Version.
type Version [2]uint64

// Compare is negative if v is older than other.
func (v Version) Compare(other Version) int {
	return cmp.Or(cmp.Compare(v[0], other[0]), cmp.Compare(v[1], other[1]))
}

// Change is one change to one row. It aliases the buffers of the decoder that produced it.
type Change struct {
	Op Op
	// ID identifies the row within its source.
	ID         []byte
	Version    Version
	TimeMicros int64
	// Before and After are the row images. Either may be nil.
	Before, After expr.Row
	// Origin names the database or the file source. If TargetSource is set, only that source receives the change.
	Origin, TargetSource []byte
	Schema, Table        []byte
	// IsBackfill marks a snapshot row that only backfilling rule revisions receive.
	IsBackfill bool
	// Position is the change's log position, for display.
	Position []byte
}

// Watermark states that one shard of a source has written every change with an event time before TimeMicros.
type Watermark struct {
	Source string `json:"source"`
	// Origin, if set, is the source's origin at the time of writing.
	Origin     string `json:"origin,omitempty"`
	Shard      int    `json:"shard"`
	ShardCount int    `json:"shards"`
	TimeMicros int64  `json:"ts_us"`
	// CompleteFromMicros, if set, is when the source's rows became complete. No key is evaluated between the
	// previous watermark and that time.
	CompleteFromMicros int64 `json:"from_us,omitempty"`
	// SnapshotGeneration is the generation of the latest requested snapshot that is complete.
	SnapshotGeneration int64 `json:"snapshot_serial,omitempty"`
}

// AppliesTo reports whether w is valid for source, whose origin may have been edited since w was written.
func (w *Watermark) AppliesTo(source *config.Source) bool {
	return w.Origin == "" || w.Origin == source.GetOrigin()
}

// TableID identifies a table within a source. Its text form, [origin:]schema.table, is the part of a row's id
// before the first slash.
type TableID struct{ Origin, Schema, Table []byte }

// ParseTableID returns the table of a row's id, or of the ID of a Truncate. The result aliases id.
func ParseTableID(id []byte) (t TableID) {
	id, _, _ = bytes.Cut(id, []byte("/"))
	if i := bytes.LastIndexByte(id, ':'); i >= 0 {
		t.Origin, id = id[:i], id[i+1:]
	}
	t.Schema, t.Table, _ = bytes.Cut(id, []byte("."))
	return t
}

// Contains reports whether a row belongs to the table. An empty Schema or Table matches every name. The comparison
// is case-insensitive, as on a server with lower_case_table_names.
func (t TableID) Contains(rowID []byte) bool {
	row := ParseTableID(rowID)
	matchName := func(pattern, name []byte) bool { return len(pattern) == 0 || bytes.EqualFold(pattern, name) }
	return bytes.Equal(t.Origin, row.Origin) && matchName(t.Schema, row.Schema) && matchName(t.Table, row.Table)
}

// AppendIDPart appends one component of a row's id, with / and % percent-encoded.
func AppendIDPart[T string | []byte](dst []byte, part T) []byte {
	for i := range len(part) {
		switch c := part[i]; c {
		case '/':
			dst = append(dst, "%2F"...)
		case '%':
			dst = append(dst, "%25"...)
		default:
			dst = append(dst, c)
		}
	}
	return dst
}
