package cdc

import (
	"bytes"
	"errors"
	"fmt"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/expr"
)

// rowIndexBits is the width of a row's index within its record, in the low bits of Version[1]. Canal sends many
// rows in one record.
const rowIndexBits = 20

// emitter is the part of an EnvelopeParser that all capturers share: it assigns row ids and versions. Versions
// follow the topic's order, because some formats have no log position, and positions restart after a failover.
type emitter struct {
	source              *config.Source
	scope               expr.Scope
	beforeID, afterID   []byte
	beforeRow, afterRow expr.DecodedRow
	// images holds converted row images, and scalars the converted values that are copied into them.
	images, scalars codec.Builder

	// The remaining fields describe the current message. The parser sets tableID and keyColumns.
	message    *Message
	template   change.Change
	tableID    []byte
	keyColumns []string
}

func (e *emitter) beginMessage(message *Message) {
	e.images.Reset()
	e.scalars.Reset()
	e.message, e.template, e.scope.Meta, e.keyColumns = message, *message.Change, message.Meta, e.keyColumns[:0]
	e.template.Version[1] <<= rowIndexBits
}

// selectTable sets the message's table, and reports whether the source reads it.
func (e *emitter) selectTable(schema, table []byte) bool {
	e.template.Schema, e.template.Table = schema, table
	e.tableID = append(append(append(e.tableID[:0], schema...), '.'), table...)
	return e.source.Table == "" || e.source.MatchesTable(string(schema), string(table))
}

func (e *emitter) emitChange(op change.Op, id []byte, before, after expr.Row) {
	c := e.message.Change
	c.Op, c.ID, c.Before, c.After = op, id, before, after
	e.message.Emit(c)
}

// emitTruncate deletes the earlier rows of the selected table.
func (e *emitter) emitTruncate() {
	*e.message.Change = e.template
	e.emitChange(change.Truncate, e.tableID, nil, nil)
}

// emitDropSchema deletes the earlier rows of every table in schema.
func (e *emitter) emitDropSchema(schema []byte) {
	if len(schema) > 0 {
		e.selectTable(schema, nil)
		e.emitTruncate()
	}
}

// emitRow emits one row's change. An update of the row's id is emitted as a delete and a create.
func (e *emitter) emitRow(op change.Op, before, after expr.Row) (err error) {
	if (before == nil) != (op == change.Create || op == change.Read) || (after == nil) != (op == change.Delete) {
		return fmt.Errorf("the %s lacks a row image: the server needs binlog_row_image = FULL", op)
	}
	if len(e.keyColumns) == 0 && !e.source.RowID.IsSet() && before != nil {
		return errors.New("the record does not name the table's primary key: give the source an id, such as id: row.id")
	}
	e.template.Version[1]++
	*e.message.Change = e.template
	e.beforeID, err = e.appendRowID(e.beforeID[:0], before)
	if err != nil {
		return err
	}
	e.afterID, err = e.appendRowID(e.afterID[:0], after)
	if err != nil {
		return err
	}
	switch {
	case after == nil:
		e.emitChange(op, e.beforeID, before, nil)
	case before == nil || bytes.Equal(e.beforeID, e.afterID):
		e.emitChange(op, e.afterID, before, after)
	default:
		e.emitChange(change.Delete, e.beforeID, before, nil)
		e.emitChange(change.Create, e.afterID, nil, after)
	}
	return nil
}

func (e *emitter) appendRowID(dst []byte, row expr.Row) ([]byte, error) {
	if row == nil {
		return dst, nil
	}
	dst = append(dst, e.tableID...)
	switch {
	case e.source.RowID.IsSet():
		e.scope.Row = row
		dst, err := e.source.RowID.AppendKey(append(dst, '/'), &e.scope)
		if err != nil {
			return dst, fmt.Errorf("id: %w", err)
		}
		return dst, nil
	case len(e.keyColumns) == 0: // The table is insert-only, so the record's id and the row's index identify the row.
		return fmt.Appendf(dst, "/%s#%d", e.template.ID, e.template.Version[1]&(1<<rowIndexBits-1)), nil
	}
	for _, name := range e.keyColumns {
		value := row.GetField(name)
		if value == nil {
			return dst, fmt.Errorf("the row lacks its key column %s", name)
		}
		if err, isError := value.(error); isError {
			return dst, err
		}
		dst = change.AppendIDPart(append(dst, '/'), expr.FormatValue(value))
	}
	return dst, nil
}
