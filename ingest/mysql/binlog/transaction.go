package binlog

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"slices"
	"strconv"
	"strings"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"
	"github.com/google/uuid"

	"tallygate/ingest"
	"tallygate/internal/database"
	"tallygate/internal/database/mysql"
)

// Transaction implements ingest.Transaction for one event group.
type Transaction struct {
	ingest.TransactionInfo
	// ServerID is the server_id of the server where the transaction originated.
	ServerID uint32

	reader       *Reader
	gtid         gtid
	isInProgress bool // its first event has been read and its last has not
	hasBegin     bool // so a statement does not commit it implicitly
	rowEvents    *spool
	savepoints   map[string]int64 // the size of rowEvents, by savepoint name
	xid          string
}

// preparedTransaction is an XA transaction that awaits its XA COMMIT or XA ROLLBACK.
type preparedTransaction struct {
	xid       string
	start     *mysql.Position
	rowEvents *spool
	gaps      []ingest.Gap
}

func (tx *Transaction) Info() *ingest.TransactionInfo { return &tx.TransactionInfo }

func (tx *Transaction) AppendID(dst []byte) []byte { return tx.gtid.appendText(dst) }

func (tx *Transaction) HasRows() bool { return tx.rowEvents.size() > 0 }

func (tx *Transaction) IsBefore(position database.Position) bool {
	p := position.(*mysql.Position)
	if p.GTIDs != nil {
		return tx.gtid.isIn(p.GTIDs)
	}
	return p.Contains(&mysql.Position{Server: p.Server, File: tx.File, Offset: tx.Offset + 1})
}

func (tx *Transaction) addGap(gap ingest.Gap) {
	if !slices.Contains(tx.Gaps, gap) {
		tx.Gaps = append(tx.Gaps, gap)
	}
}

// reset starts a transaction at firstEvent. It discards the previous one, which a server crash may have truncated.
func (tx *Transaction) reset(firstEvent []byte) {
	tx.rowEvents.reset()
	*tx = Transaction{reader: tx.reader, rowEvents: tx.rowEvents, isInProgress: true}
	tx.CommitTimeMicros = int64(binary.LittleEndian.Uint32(firstEvent)) * 1e6
	tx.ServerID = binary.LittleEndian.Uint32(firstEvent[serverIDOffset:])
	tx.File, tx.Offset = tx.reader.position.File, tx.reader.position.Offset
}

func (r *Reader) beginTransaction(raw []byte) error {
	parsed, err := r.parser.Parse(raw)
	if err != nil {
		return err
	}
	tx := &r.tx
	r.tables.evictIfFull()
	tx.reset(raw)
	tx.Offset = r.eventOffset - uint64(len(raw))
	if r.hasChecksum {
		tx.Offset -= replication.BinlogChecksumLength
	}
	switch event := parsed.Event.(type) {
	case *replication.MariadbGTIDEvent:
		tx.gtid, tx.hasBegin = gtid{mariadb: &event.GTID}, !event.IsStandalone()
	case *replication.GtidTaggedLogEvent:
		tx.applyGTIDEvent(&event.GTIDEvent)
	case *replication.GTIDEvent:
		tx.applyGTIDEvent(event)
	}
	return nil
}

func (tx *Transaction) applyGTIDEvent(event *replication.GTIDEvent) {
	if event.GNO != 0 {
		tx.gtid = gtid{mysql: event}
	}
	if event.OriginalCommitTimestamp != 0 {
		tx.CommitTimeMicros = int64(event.OriginalCommitTimestamp)
	}
}

// resolveXA ends the prepared transaction xid. On commit, its rows move to the transaction of the XA COMMIT.
func (r *Reader) resolveXA(xid string, isCommit bool) {
	i := slices.IndexFunc(r.preparedXA, func(prepared preparedTransaction) bool { return prepared.xid == xid })
	if i < 0 {
		if isCommit {
			const cause = "an XA transaction that was prepared before capture started has committed"
			r.tx.addGap(ingest.Gap{Kind: ingest.GapBeforeStart, Cause: cause})
		}
		return
	}
	prepared := r.preparedXA[i]
	if isCommit {
		r.tx.rowEvents, r.tx.Gaps = prepared.rowEvents, prepared.gaps
	} else {
		prepared.rowEvents.reset()
	}
	r.preparedXA = slices.Delete(r.preparedXA, i, i+1)
}

// applyStatement reports whether sql ends the transaction. The server generates the transaction control statements
// in a canonical form, so they are matched bytewise.
func (r *Reader) applyStatement(defaultSchema, sql []byte) (isEnd bool, err error) {
	tx := &r.tx
	var argument string
	matchPrefix := func(prefix string) bool {
		suffix, hasPrefix := bytes.CutPrefix(sql, []byte(prefix))
		if hasPrefix {
			argument = string(suffix)
		}
		return hasPrefix
	}
	switch {
	case string(sql) == "BEGIN", matchPrefix("XA START "):
		tx.hasBegin = true
	case string(sql) == "COMMIT":
		return true, nil
	case string(sql) == "ROLLBACK":
		tx.rowEvents.reset()
		return true, nil
	case matchPrefix("SAVEPOINT "):
		if tx.savepoints == nil {
			tx.savepoints = map[string]int64{}
		}
		tx.savepoints[normalizeSavepoint(argument)] = tx.rowEvents.size()
	case matchPrefix("ROLLBACK TO "):
		// MariaDB does not log a savepoint that precedes the transaction's first change.
		size, isKnown := tx.savepoints[normalizeSavepoint(argument)]
		if !isKnown && !r.isMariaDB {
			return false, fmt.Errorf("rollback to the unknown savepoint %s", argument)
		}
		tx.rowEvents.truncate(min(size, tx.rowEvents.size()))
	case matchPrefix("XA END "):
		tx.xid = argument
	case matchPrefix("XA COMMIT "):
		r.resolveXA(argument, true)
		return true, nil
	case matchPrefix("XA ROLLBACK "):
		r.resolveXA(argument, false)
		return true, nil
	default:
		for _, gap := range findGaps(string(defaultSchema), sql) {
			tx.addGap(gap)
		}
		// CREATE TABLE ... SELECT is logged with this suffix, followed by its row events.
		tx.hasBegin = tx.hasBegin || bytes.HasSuffix(sql, []byte("START TRANSACTION"))
		return !tx.hasBegin, nil
	}
	return false, nil
}

func normalizeSavepoint(name string) string { return strings.ToLower(strings.Trim(name, "`\"")) }

func (tx *Transaction) ReadChanges(visit func(ingest.RowChange) error) (err error) {
	r := tx.reader
	defer r.annotateError(&err)
	return tx.rowEvents.visitEvents(func(raw []byte) error {
		parsed, err := r.parser.Parse(raw)
		if err != nil {
			return err
		}
		event, _ := parsed.Event.(*replication.RowsEvent)
		table := r.tables.byStableID[event.TableID]
		if cause := describePartialImage(event, parsed.Header.EventType); cause != "" {
			tx.addGap(ingest.Gap{Table: table.name, Cause: cause})
			return nil
		}
		operation := event.Type()
		for images := event.Rows; len(images) > 0; {
			change := ingest.RowChange{Encoder: table.encoder}
			if operation != replication.EnumRowsEventTypeInsert {
				change.Before, images = table.formatImage(&r.before, images[0]), images[1:]
			}
			if operation != replication.EnumRowsEventTypeDelete {
				change.After, images = table.formatImage(&r.after, images[0]), images[1:]
			}
			if err := visit(change); err != nil {
				return err
			}
		}
		return nil
	})
}

// describePartialImage returns why the event's row images are incomplete, or "". Checking the global settings is
// not sufficient, because a session can override them.
func describePartialImage(event *replication.RowsEvent, eventType replication.EventType) string {
	if skipped := event.SkippedColumns; len(skipped) > 0 && len(skipped[0])+len(skipped[len(skipped)-1]) > 0 {
		return "rows were logged without all their columns: every session needs binlog_row_image = FULL"
	}
	if eventType == replication.PARTIAL_UPDATE_ROWS_EVENT {
		for _, image := range event.Rows {
			if slices.ContainsFunc(image, func(value any) bool { _, ok := value.(replication.JsonDiffs); return ok }) {
				return "a JSON column was logged as a partial update: every session needs binlog_row_value_options = ''"
			}
		}
	}
	return ""
}

func (t *tableMap) formatImage(values *database.Values, image []any) *database.Values {
	values.Reset()
	for i, value := range image {
		if value == nil {
			values.AddNull()
		} else {
			values.Add(t.formatters[i](values.Buffer(), value))
		}
	}
	return values
}

// gtid is a global transaction ID in MySQL's or MariaDB's format. Both fields are nil for an anonymous transaction.
type gtid struct {
	mysql   *replication.GTIDEvent
	mariadb *gomysql.MariadbGTID
}

func (g gtid) addTo(set gomysql.GTIDSet) {
	switch set := set.(type) {
	case *gomysql.MysqlGTIDSet:
		if g.mysql == nil {
			return
		}
		serverUUID := uuid.UUID(g.mysql.SID)
		// Extend the last interval in place, because AddGTIDWithTag sorts and copies all of them.
		intervals := (*set)[serverUUID][g.mysql.Tag]
		if len(intervals) > 0 && intervals[len(intervals)-1].Stop == g.mysql.GNO {
			intervals[len(intervals)-1].Stop++
			return
		}
		set.AddGTIDWithTag(serverUUID, g.mysql.Tag, g.mysql.GNO)
	case *gomysql.MariadbGTIDSet:
		if g.mariadb != nil {
			set.Sets[g.mariadb.DomainID] = g.mariadb
		}
	}
}

func (g gtid) isIn(set gomysql.GTIDSet) bool {
	switch set := set.(type) {
	case *gomysql.MysqlGTIDSet:
		return g.mysql != nil && (*set)[uuid.UUID(g.mysql.SID)][g.mysql.Tag].Contain(
			gomysql.IntervalSlice{{Start: g.mysql.GNO, Stop: g.mysql.GNO + 1}})
	case *gomysql.MariadbGTIDSet:
		return g.mariadb != nil && set.Sets[g.mariadb.DomainID] != nil && set.Sets[g.mariadb.DomainID].Contain(g.mariadb)
	}
	return false
}

func (g gtid) appendText(dst []byte) []byte {
	switch {
	case g.mysql != nil:
		dst = append(append(dst, uuid.UUID(g.mysql.SID).String()...), ':')
		if tag := g.mysql.Tag.String(); tag != "" {
			dst = append(append(dst, tag...), ':')
		}
		return strconv.AppendInt(dst, g.mysql.GNO, 10)
	case g.mariadb != nil:
		return append(dst, g.mariadb.String()...)
	}
	return dst
}
