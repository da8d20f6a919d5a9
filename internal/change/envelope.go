package change

import (
	"encoding/json"
	"errors"
	"fmt"
	"strconv"

	"tallygate/internal/codec"
	"tallygate/internal/expr"
	"tallygate/internal/varint"
)

// The values of "v". Only truncations and backfills need version 2, so all other records keep version 1.
const (
	baseFormatVersion = 1
	maxFormatVersion  = 2
)

// watermarkOp is the "op" of a record that holds watermarks.
const watermarkOp = "clock"

// Envelope is the writer's form of a Change.
type Envelope struct {
	Op            Op
	ID            []byte
	Version       Version
	TimeMicros    int64
	Before, After []byte // JSON objects, or empty

	Origin, TargetSource string
	Schema, Table        string
	File                 string
	Offset, RowIndex     uint64
	GTID                 []byte
	IsBackfill           bool
}

func (e *Envelope) AppendJSON(dst []byte) []byte {
	appendImage := func(prefix string, object []byte) {
		dst = append(append(dst, prefix...), object...)
		if len(object) == 0 {
			dst = append(dst, "null"...)
		}
	}
	appendString := func(prefix, value string) {
		if value != "" {
			dst = varint.AppendJSONString(append(dst, prefix...), value)
		}
	}
	appendNumber := func(prefix string, n uint64) { dst = strconv.AppendUint(append(dst, prefix...), n, 10) }

	formatVersion := uint64(baseFormatVersion)
	if e.Op == Truncate || e.IsBackfill {
		formatVersion = maxFormatVersion
	}
	appendNumber(`{"v":`, formatVersion)
	dst = append(append(dst, `,"op":"`...), byte(e.Op))
	dst = varint.AppendJSONString(append(dst, `","id":`...), e.ID)
	appendNumber(`,"version":[`, e.Version[0])
	appendNumber(`,`, e.Version[1])
	appendImage(`],"before":`, e.Before)
	appendImage(`,"after":`, e.After)
	appendNumber(`,"source":{"ts_us":`, uint64(e.TimeMicros))
	appendString(`,"name":`, e.Origin)
	appendString(`,"only":`, e.TargetSource)
	appendString(`,"db":`, e.Schema)
	appendString(`,"table":`, e.Table)
	if e.File != "" {
		appendString(`,"file":`, e.File)
		appendNumber(`,"pos":`, e.Offset)
		appendNumber(`,"row":`, e.RowIndex)
	}
	if e.IsBackfill {
		dst = append(dst, `,"backfill":true`...)
	}
	if len(e.GTID) > 0 {
		dst = varint.AppendJSONString(append(dst, `,"gtid":`...), e.GTID)
	}
	return append(dst, "}}"...)
}

type watermarkRecord struct {
	FormatVersion int         `json:"v"`
	Op            string      `json:"op"`
	Watermarks    []Watermark `json:"clocks"`
}

// EncodeWatermarks returns the value of a record that advances the watermarks.
func EncodeWatermarks(watermarks []Watermark) []byte {
	value, _ := json.Marshal(watermarkRecord{baseFormatVersion, watermarkOp, watermarks}) // These types cannot fail.
	return value
}

const maxShardCount = 4096

// ErrInvalidJSON omits the parser's reason and offset, because its text is stored as the cause of dead letters and
// must match the causes that earlier releases stored.
var ErrInvalidJSON = errors.New("the record is not valid JSON")

// Decoder reads the records of the changes topic. Its results are valid until its next call. The zero value is ready.
type Decoder struct {
	json                codec.JSONDecoder
	root                codec.Value
	beforeRow, afterRow expr.DecodedRow
	change              Change
}

// Decode returns either a change or watermarks.
func (d *Decoder) Decode(value []byte) (_ *Change, _ []Watermark, err error) {
	d.json.IsLenient, d.json.CopiesInput = true, true
	d.root, err = d.json.Parse(value)
	if err != nil {
		return nil, nil, ErrInvalidJSON
	}
	var formatVersion, versionLength int
	var opText []byte
	c := &d.change
	*c = Change{Position: c.Position[:0]}
	for member := range d.root.Members() {
		switch string(member.Name()) {
		case "v":
			formatVersion = int(member.Int64())
		case "op":
			opText = member.Bytes()
		case "id":
			c.ID = member.Bytes()
		case "version":
			versionLength = 0
			for item := range member.Items() {
				c.Version[min(versionLength, 1)] = item.Uint64()
				versionLength++
			}
		case "before":
			c.Before = d.beforeRow.Reset(member)
		case "after":
			c.After = d.afterRow.Reset(member)
		case "source":
			c.decodeSource(member)
		}
	}
	if err := varint.CheckVersion("a record of changes", formatVersion, maxFormatVersion); err != nil {
		return nil, nil, err
	}
	if string(opText) == watermarkOp {
		watermarks, err := decodeWatermarks(value)
		return nil, watermarks, err
	}
	var isValidOp bool
	c.Op, isValidOp = ParseOp(opText)
	if !isValidOp || versionLength != len(c.Version) || len(c.ID) == 0 {
		return nil, nil, errors.New("a change needs an op, an id and a version")
	}
	if c.Before == nil && c.After == nil && c.Op != Truncate {
		return nil, nil, fmt.Errorf("a change needs a row before or after, since its op is %q", opText)
	}
	return c, nil, nil
}

func (c *Change) decodeSource(source codec.Value) {
	var fileOffset uint64
	for member := range source.Members() {
		switch string(member.Name()) {
		case "ts_us":
			c.TimeMicros = member.Int64()
		case "name":
			c.Origin = member.Bytes()
		case "only":
			c.TargetSource = member.Bytes()
		case "db":
			c.Schema = member.Bytes()
		case "table":
			c.Table = member.Bytes()
		case "file":
			c.Position = append(c.Position[:0], member.Bytes()...)
		case "pos":
			fileOffset = member.Uint64()
		case "backfill":
			c.IsBackfill = member.Bool()
		}
	}
	if len(c.Position) > 0 {
		c.Position = strconv.AppendUint(append(c.Position, ':'), fileOffset, 10)
	}
}

// AppendImage appends the JSON of the last change's image. name is "before" or "after".
func (d *Decoder) AppendImage(dst []byte, name string) []byte {
	return d.root.Get(name).AppendJSON(dst)
}

func decodeWatermarks(value []byte) ([]Watermark, error) {
	var record watermarkRecord
	if err := json.Unmarshal(value, &record); err != nil {
		return nil, err
	}
	for _, w := range record.Watermarks {
		if w.Shard < 0 || w.Shard >= w.ShardCount || w.ShardCount > maxShardCount {
			return nil, fmt.Errorf("a watermark names shard %d of %d; the limit is %d shards",
				w.Shard, w.ShardCount, maxShardCount)
		}
	}
	return record.Watermarks, nil
}
