package cdc

import (
	"bytes"
	"cmp"
	"errors"
	"strings"

	"tallygate/internal/change"
	"tallygate/internal/codec"
)

var maxwellOps = map[string]change.Op{
	"insert": change.Create, "update": change.Update, "delete": change.Delete, "bootstrap-insert": change.Read,
}

// maxwellParser parses Maxwell's messages. Each holds one row, a schema change, or the start or end of a bootstrap.
type maxwellParser struct{ emitter }

func (*maxwellParser) ParseProgress(value codec.Value) (ProgressKind, int64) {
	// ts is in seconds for rows and in milliseconds for schema changes. This is the year 5138 or 1973 respectively.
	const minTimeMillis = 1e11
	eventType, timestamp := value.Get("type").Bytes(), value.Get("ts").Int64()
	switch {
	case len(eventType) == 0:
		return NoProgress, 0
	case bytes.HasPrefix(eventType, []byte("bootstrap-")):
		return Snapshot, 0
	case timestamp >= minTimeMillis:
		return Commit, timestamp * 1000
	default:
		return Commit, timestamp * 1e6
	}
}

func (p *maxwellParser) ParseChanges(message *Message) error {
	p.beginMessage(message)
	value := message.Value
	eventType, database := value.Get("type").String(), value.Get("database")
	op, hasRow := maxwellOps[eventType]
	switch {
	case eventType == "" || eventType != strings.ToLower(eventType) || !database.Exists():
		return errors.New("the record is not a message of Maxwell with database, table, type and data")
	case eventType == "database-drop":
		p.emitDropSchema(database.Bytes())
	case !p.selectTable(database.Bytes(), value.Get("table").Bytes()):
	case eventType == "table-drop":
		p.emitTruncate()
	case hasRow:
		p.readKeyColumns(message.DecodeKey())
		return p.emitImages(op, value)
	}
	return nil
}

// readKeyColumns reads {"pk.id": 1}, or ["database", "table", [{"id": 1}]] with kafka_key_format=array.
func (p *maxwellParser) readKeyColumns(key codec.Value) {
	for member := range key.Members() {
		if name, found := bytes.CutPrefix(member.Name(), []byte("pk.")); found {
			p.keyColumns = append(p.keyColumns, string(name))
		}
	}
	for item := range key.Items() {
		for keyPart := range item.Items() {
			for column := range keyPart.Members() {
				p.keyColumns = append(p.keyColumns, string(column.Name()))
			}
		}
	}
}

func (p *maxwellParser) emitImages(op change.Op, value codec.Value) error {
	after, dataErr := p.convertImage(value.Get("data"), nil)
	previousValues, oldErr := p.convertImage(value.Get("old"), nil)
	if err := cmp.Or(dataErr, oldErr); err != nil {
		return err
	}
	var before codec.Value
	switch {
	case op == change.Update && !previousValues.Exists(): // Only columns that Maxwell excludes have changed.
		before = after
	case op == change.Update:
		before = p.buildBeforeImage(after, previousValues)
	case op == change.Delete:
		before, after = after, codec.Value{}
	}
	return p.emitRow(op, p.beforeRow.Reset(before), p.afterRow.Reset(after))
}
