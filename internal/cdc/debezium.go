package cdc

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"math/big"
	"slices"
	"strconv"

	"tallygate/internal/change"
	"tallygate/internal/codec"
)

// temporalTypes maps the logical types of Debezium and Kafka Connect to declared column types.
var temporalTypes = map[string]string{
	"io.debezium.time.Date": "date", "org.apache.kafka.connect.data.Date": "date",
	"io.debezium.time.Timestamp": "datetime(ms)", "org.apache.kafka.connect.data.Timestamp": "datetime(ms)",
	"io.debezium.time.MicroTimestamp": "datetime(us)", "io.debezium.time.ZonedTimestamp": "timestamp",
	"io.debezium.time.MicroTime": "time(us)",
}

// debeziumParser parses Debezium's envelope, with or without Kafka Connect's schema.
type debeziumParser struct{ emitter }

func isDebeziumHeartbeat(payload codec.Value) bool {
	return payload.Get("ts_ms").Exists() && payload.Len() == 1
}

func (*debeziumParser) ParseProgress(value codec.Value) (ProgressKind, int64) {
	payload := unwrapPayload(value)
	switch op := payload.Get("op").Bytes(); {
	case string(op) == "r":
		return Snapshot, 0
	case len(op) > 0:
		source := payload.Get("source")
		return Commit, cmp.Or(source.Get("ts_us").Int64(), source.Get("ts_ms").Int64()*1000)
	case isDebeziumHeartbeat(payload):
		return Heartbeat, payload.Get("ts_ms").Int64() * 1000
	}
	return NoProgress, 0
}

func (p *debeziumParser) ParseChanges(message *Message) error {
	p.beginMessage(message)
	payload := unwrapPayload(message.Value)
	opText, source := payload.Get("op").Bytes(), payload.Get("source")
	op, isValidOp := change.ParseOp(opText)
	switch {
	case len(opText) == 0 && (payload.Get("ddl").Exists() || payload.Kind() == codec.Null || isDebeziumHeartbeat(payload)):
		return nil // The record is a schema change, a tombstone or a heartbeat.
	case !isValidOp:
		return errors.New("the record is not a Debezium envelope with op, before and after")
	case !p.selectSourceTable(source):
		return nil
	case op == change.Truncate:
		p.emitTruncate()
		return nil
	}
	key := unwrapPayload(message.DecodeKey())
	before, after := payload.Get("before").OfKind(codec.Object), payload.Get("after").OfKind(codec.Object)
	if op == change.Delete && !before.Exists() {
		before = key.OfKind(codec.Object)
	}
	if err := p.readKeyColumns(key, cmp.Or(after, before)); err != nil {
		return err
	}
	// Only the connectors for MySQL and MariaDB have no source.schema.
	isMySQL := len(source.Get("schema").Bytes()) == 0
	return p.emitImages(op, before, after, findFieldSchema(message.Value.Get("schema"), []byte("after")), isMySQL)
}

func (p *debeziumParser) emitImages(op change.Op, before, after, rowSchema codec.Value, isMySQL bool) error {
	convert := func(column codec.Value) (codec.Value, error) {
		switch {
		case isMySQL && column.Bool(): // Debezium sends BIT(1) as a boolean.
			return p.newNumber("1"), nil
		case isMySQL && column.Kind() == codec.Bool:
			return p.newNumber("0"), nil
		}
		return p.convertByLogicalType(findFieldSchema(rowSchema, column.Name()), column)
	}
	convertedBefore, beforeErr := p.convertImage(before, convert)
	convertedAfter, afterErr := p.convertImage(after, convert)
	if err := cmp.Or(beforeErr, afterErr); err != nil {
		return err
	}
	beforeRow, afterRow := p.beforeRow.Reset(convertedBefore), p.afterRow.Reset(convertedAfter)
	switch {
	case op == change.Update && beforeRow == nil:
		beforeRow = p.maskNonKeyColumns(afterRow, causeNoBeforeImage)
	case !isMySQL && beforeRow != nil:
		beforeRow = maskColumns(beforeRow, p.listPlaceholderColumns(op, before, rowSchema), causePlaceholder)
	}
	if !isMySQL {
		beforeRow, afterRow = maskUnchangedTOAST(beforeRow, before), maskUnchangedTOAST(afterRow, after)
	}
	return p.emitRow(op, beforeRow, afterRow)
}

// findFieldSchema returns the schema of one field of a Kafka Connect struct.
func findFieldSchema(structSchema codec.Value, name []byte) codec.Value {
	for field := range structSchema.Get("fields").Items() {
		if bytes.Equal(field.Get("field").Bytes(), name) {
			return field
		}
	}
	return codec.Value{}
}

// selectSourceTable is selectTable for an envelope's source block. If the database has schemas, the table pattern may
// name either the database or the schema, and the table's id is server:database.schema.table. A default schema is
// omitted from the id.
func (p *debeziumParser) selectSourceTable(source codec.Value) bool {
	database, schema, table := source.Get("db").Bytes(), source.Get("schema").Bytes(), source.Get("table").Bytes()
	isSelected := p.selectTable(database, table)
	if len(schema) > 0 {
		isSelected = isSelected || p.source.MatchesTable(string(schema), string(table))
		p.template.Schema = schema
		if string(schema) != "public" && string(schema) != "dbo" {
			p.tableID = fmt.Appendf(p.tableID[:0], "%s.%s.%s", database, schema, table)
		}
	}
	p.template.Origin = source.Get("name").Bytes()
	if len(p.template.Origin) > 0 {
		p.tableID = slices.Insert(slices.Insert(p.tableID, 0, ':'), 0, p.template.Origin...)
	}
	return isSelected
}

// readKeyColumns takes the primary key's columns from the record's key. image is a row image of the record.
func (p *debeziumParser) readKeyColumns(key, image codec.Value) error {
	keyText := p.message.Record.Key
	if !key.Exists() {
		key = parseStructKey(keyText, image)
	}
	if len(keyText) > 0 && key.Kind() != codec.Object && key.Kind() != codec.Null && !p.source.RowID.IsSet() {
		return errors.New(
			"the record's key does not name the primary key's columns: give the source an id, such as id: row.id")
	}
	for member := range key.Members() {
		if !bytes.HasPrefix(member.Name(), []byte(routingKeyPrefix)) {
			p.keyColumns = append(p.keyColumns, string(member.Name()))
		}
	}
	return nil
}

// convertByLogicalType is a converter for a column with the given Kafka Connect schema, which may be absent.
func (p *debeziumParser) convertByLogicalType(schema, value codec.Value) (codec.Value, error) {
	switch logicalType := schema.Get("name").Bytes(); string(logicalType) {
	case "":
		return codec.Value{}, nil
	case "org.apache.kafka.connect.data.Decimal":
		return p.decodeConnectDecimal(value, schema.Get("parameters").Get("scale").String())
	case "io.debezium.data.VariableScaleDecimal": // This is PostgreSQL's NUMERIC without a scale.
		return p.decodeConnectDecimal(cmp.Or(value.Get("value"), value), strconv.FormatInt(value.Get("scale").Int64(), 10))
	case "io.debezium.data.Bits":
		bits, err := base64.StdEncoding.AppendDecode(nil, value.Bytes())
		slices.Reverse(bits)
		return p.newNumber(new(big.Int).SetBytes(bits).String()), err
	default:
		return p.formatTemporal(temporalTypes[string(logicalType)], value)
	}
}
