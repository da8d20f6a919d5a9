// Package binlog decodes the events of a MySQL or MariaDB binlog into committed transactions. It uses neither the
// network nor the system clock.
package binlog

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"
	"time"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"
	"github.com/klauspost/compress/zstd"

	"tallygate/ingest"
	"tallygate/internal/database"
	"tallygate/internal/database/mysql"
)

// Byte offsets of the fields of an event header.
const (
	eventTypeOffset   = 4
	serverIDOffset    = 5
	eventSizeOffset   = 9
	endPositionOffset = 13
	flagsOffset       = 17
	headerSize        = replication.EventHeaderSize
)

// Event is one undecoded event or, if Raw is nil, a rotation to Offset of File.
type Event struct {
	Raw    []byte
	File   string
	Offset uint64
}

type Options struct {
	Shard int
	// MatchesTable selects the captured tables. Row events of other tables are not decoded.
	MatchesTable func(database.TableName) bool
	// ListColumns queries a table's current columns. MariaDB logs UUID, INET4 and INET6 columns as BINARY, so they
	// are decoded as binary if it is nil.
	ListColumns func(database.TableName) ([]database.Column, error)
}

// Reader assembles events into transactions.
type Reader struct {
	options     Options
	parser      *replication.BinlogParser
	zstd        *zstd.Decoder
	isMariaDB   bool
	hasChecksum bool

	position    *mysql.Position // the end of the last complete transaction
	eventOffset uint64          // the end of the last event

	tables     tableCache
	tx         Transaction
	preparedXA []preparedTransaction // oldest first

	before, after database.Values
}

// NewReader returns a Reader for the events after start.
func NewReader(start *mysql.Position, options Options) *Reader {
	parser := replication.NewBinlogParser()
	parser.SetTimestampStringLocation(time.UTC)
	parser.SetRenderJSONAsMySQLText(true)
	r := &Reader{options: options, parser: parser, position: start.Clone()}
	r.tables = tableCache{nil, map[string]*tableMap{}, map[uint64]*tableMap{}, map[string]bool{}}
	r.tx = Transaction{reader: r, rowEvents: new(spool)}
	return r
}

// Position returns the end of the last complete transaction. Feed modifies the result in place.
func (r *Reader) Position() *mysql.Position { return r.position }

// ResumePosition returns where a new Reader must start. That is Position, or the start of the oldest prepared XA
// transaction if there is one.
func (r *Reader) ResumePosition() *mysql.Position {
	if len(r.preparedXA) > 0 {
		return r.preparedXA[0].start
	}
	return r.position
}

// Close deletes the spool files of uncommitted transactions.
func (r *Reader) Close() {
	r.tx.rowEvents.reset()
	for _, prepared := range r.preparedXA {
		prepared.rowEvents.reset()
	}
}

// Feed processes the next event, and may modify event.Raw. If the event ends a transaction, even an empty one,
// Feed returns that transaction, which is valid until the next call. Otherwise it returns nil.
func (r *Reader) Feed(event Event) (tx *Transaction, err error) {
	defer r.annotateError(&err)
	raw := event.Raw
	if raw == nil {
		r.position.File, r.position.Offset, r.eventOffset = event.File, event.Offset, event.Offset
		return nil, nil
	}
	switch replication.EventType(raw[eventTypeOffset]) {
	case replication.HEARTBEAT_EVENT, replication.HEARTBEAT_LOG_EVENT_V2:
		return nil, nil
	case replication.FORMAT_DESCRIPTION_EVENT:
		err = r.applyFormatDescription(raw)
	default:
		raw, err = r.stripChecksum(raw)
	}
	if err != nil {
		return nil, err
	}
	endPosition := binary.LittleEndian.Uint32(raw[endPositionOffset:])
	if endPosition != 0 && !hasFlag(raw, replication.LOG_EVENT_ARTIFICIAL_F) {
		r.eventOffset += uint64(endPosition - uint32(r.eventOffset)) // endPosition wraps at 4 GiB.
	}
	isEnd, err := r.applyEvent(raw)
	if err != nil {
		return nil, err
	}
	if isEnd {
		r.tx.isInProgress = false
		r.tx.gtid.addTo(r.position.GTIDs)
		tx = &r.tx
	}
	if !r.tx.isInProgress {
		r.position.Offset = r.eventOffset
	}
	return tx, nil
}

func hasFlag(raw []byte, flag uint16) bool {
	return binary.LittleEndian.Uint16(raw[flagsOffset:])&flag != 0
}

// annotateError adds the file and offset to *err, and converts a panic to an error. Neither go-mysql nor this
// package checks every length field, so a corrupt event without a checksum can cause a panic.
func (r *Reader) annotateError(err *error) {
	if cause := recover(); cause != nil {
		*err = fmt.Errorf("corrupt event: %v", cause)
	}
	if *err != nil {
		*err = fmt.Errorf("%s near offset %d: %w", r.position.File, r.eventOffset, *err)
	}
}

// applyFormatDescription disables checksums in the parser. Feed strips them, so that events from the log, from a
// spool and from a compressed payload have the same layout.
func (r *Reader) applyFormatDescription(raw []byte) error {
	parsed, err := r.parser.Parse(slices.Clone(raw))
	if err != nil {
		return err
	}
	format, _ := parsed.Event.(*replication.FormatDescriptionEvent)
	r.hasChecksum = format.ChecksumAlgorithm == replication.BINLOG_CHECKSUM_ALG_CRC32
	r.isMariaDB = strings.Contains(format.ServerVersion, "MariaDB")
	format.ChecksumAlgorithm = replication.BINLOG_CHECKSUM_ALG_OFF
	r.parser.SetFlavor(mysql.GetFlavor(r.isMariaDB))
	return nil
}

func (r *Reader) stripChecksum(raw []byte) ([]byte, error) {
	if !r.hasChecksum {
		return raw, nil
	}
	size := len(raw) - replication.BinlogChecksumLength
	if actual, expected := crc32.ChecksumIEEE(raw[:size]), binary.LittleEndian.Uint32(raw[size:]); actual != expected {
		return nil, fmt.Errorf("corrupt event: its checksum is %08x; expected %08x", actual, expected)
	}
	binary.LittleEndian.PutUint32(raw[eventSizeOffset:], uint32(size))
	return raw[:size], nil
}

func (r *Reader) applyEvent(raw []byte) (isEnd bool, err error) {
	switch eventType := replication.EventType(raw[eventTypeOffset]); eventType {
	case replication.GTID_EVENT, replication.ANONYMOUS_GTID_EVENT, replication.GTID_TAGGED_LOG_EVENT,
		replication.MARIADB_GTID_EVENT:
		return false, r.beginTransaction(raw)
	case replication.TABLE_MAP_EVENT:
		return false, r.applyTableMap(raw)
	case replication.WRITE_ROWS_EVENTv1, replication.UPDATE_ROWS_EVENTv1, replication.DELETE_ROWS_EVENTv1,
		replication.WRITE_ROWS_EVENTv2, replication.UPDATE_ROWS_EVENTv2, replication.DELETE_ROWS_EVENTv2,
		replication.MARIADB_WRITE_ROWS_COMPRESSED_EVENT_V1, replication.MARIADB_UPDATE_ROWS_COMPRESSED_EVENT_V1,
		replication.MARIADB_DELETE_ROWS_COMPRESSED_EVENT_V1, replication.PARTIAL_UPDATE_ROWS_EVENT:
		return false, r.spoolRowEvent(raw)
	case replication.XID_EVENT:
		return true, nil
	case replication.XA_PREPARE_LOG_EVENT:
		if isOnePhase := raw[headerSize] == 1; !isOnePhase {
			r.preparedXA = append(r.preparedXA, preparedTransaction{r.tx.xid, r.position.Clone(), r.tx.rowEvents, r.tx.Gaps})
			r.tx.rowEvents, r.tx.Gaps = new(spool), nil
		}
		return true, nil
	case replication.QUERY_EVENT, replication.MARIADB_QUERY_COMPRESSED_EVENT, replication.EXECUTE_LOAD_QUERY_EVENT:
		defaultSchema, sql, err := r.parseQueryEvent(eventType, raw)
		if err != nil {
			return false, err
		}
		return r.applyStatement(defaultSchema, sql)
	case replication.TRANSACTION_PAYLOAD_EVENT:
		return r.applyPayload(raw[headerSize:])
	case replication.INCIDENT_EVENT:
		if !r.tx.isInProgress {
			r.tx.reset(raw)
		}
		r.tx.addGap(ingest.Gap{Cause: "the server logged an incident: changes are missing from its binlog"})
		return true, nil
	case replication.MARIADB_START_ENCRYPTION_EVENT:
		if !hasFlag(raw, replication.LOG_EVENT_IGNORABLE_F) {
			return false, errors.New("the file is encrypted: capture it from its server")
		}
	}
	return false, nil
}

func (r *Reader) parseQueryEvent(eventType replication.EventType, raw []byte) (defaultSchema, sql []byte, err error) {
	if eventType == replication.MARIADB_QUERY_COMPRESSED_EVENT {
		parsed, err := r.parser.Parse(raw)
		if err != nil {
			return nil, nil, err
		}
		query, _ := parsed.Event.(*replication.QueryEvent)
		return query.Schema, query.Query, nil
	}
	// go-mysql does not return the SQL of a LOAD DATA event, whose post-header is 13 bytes longer.
	const statusSizeOffset = headerSize + 11
	schemaStart := statusSizeOffset + 2 + int(binary.LittleEndian.Uint16(raw[statusSizeOffset:]))
	if eventType == replication.EXECUTE_LOAD_QUERY_EVENT {
		schemaStart += 13
	}
	defaultSchema, sql, _ = bytes.Cut(raw[schemaStart:], []byte{0})
	return defaultSchema, sql, nil
}

// applyPayload streams the events of a compressed transaction. go-mysql would decode all of them into memory.
func (r *Reader) applyPayload(body []byte) (isEnd bool, err error) {
	readInteger := func() uint64 {
		value, _, size := gomysql.LengthEncodedInt(body)
		body = body[size:]
		return value
	}
	isCompressed := true
	for field := readInteger(); field != replication.OTW_PAYLOAD_HEADER_END_MARK; field = readInteger() {
		size := readInteger()
		if field == replication.OTW_PAYLOAD_COMPRESSION_TYPE_FIELD {
			algorithm, _, _ := gomysql.LengthEncodedInt(body)
			isCompressed = algorithm != replication.NONE
		}
		body = body[size:]
	}
	var events io.Reader = bytes.NewReader(body)
	if isCompressed {
		if r.zstd == nil {
			// With no concurrency, the decoder starts no goroutine and needs no Close.
			r.zstd, err = zstd.NewReader(nil, zstd.WithDecoderConcurrency(1))
			if err != nil {
				return false, err
			}
		}
		if err := r.zstd.Reset(events); err != nil {
			return false, err
		}
		events = r.zstd
	}
	err = splitEvents(events, func(raw []byte) (err error) {
		isEnd, err = r.applyEvent(raw)
		return err
	})
	return isEnd, err
}
