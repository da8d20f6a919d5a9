package cdc

import (
	"encoding/binary"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/expr"
)

// plainParser treats each record's value as a row. If the source has an id, a record replaces the previous row with
// that id, and a tombstone deletes it.
type plainParser struct {
	source *config.Source
	scope  expr.Scope
	row    expr.DecodedRow
	rowID  []byte
}

func (*plainParser) ParseProgress(codec.Value) (ProgressKind, int64) { return NoProgress, 0 }

func (p *plainParser) ParseChanges(message *Message) (err error) {
	c, hasID := message.Change, p.source.RowID.IsSet()
	p.scope.Meta = message.Meta
	switch message.Value.Kind() {
	case codec.Absent:
		if !hasID || len(message.Record.Key) == 0 {
			return nil
		}
		p.rowID, err = p.appendTombstoneID(p.rowID[:0], message)
		if err != nil {
			return fmt.Errorf("id, on the key of a tombstone: %w", err)
		}
		c.Op, c.ID = change.Delete, p.rowID
	case codec.Object:
		c.Op, c.After = change.Create, p.row.Reset(message.Value)
		if hasID {
			p.rowID, err = p.appendRowID(p.rowID[:0], c.After)
			if err != nil {
				return fmt.Errorf("id: %w", err)
			}
			c.ID = p.rowID
		}
	default:
		return errors.New("the record is not a JSON object")
	}
	message.Emit(c)
	return nil
}

func (p *plainParser) appendRowID(dst []byte, row expr.Row) ([]byte, error) {
	p.scope.Row = row
	return p.source.RowID.AppendKey(dst, &p.scope)
}

// appendTombstoneID evaluates the id expression on a key that has named fields. Any other key is the id's value.
func (p *plainParser) appendTombstoneID(dst []byte, message *Message) ([]byte, error) {
	if !p.source.RowID.Usage.ReadsRow {
		if id, err := p.appendRowID(dst, expr.MapRow{}); err == nil {
			return id, nil
		}
	}
	// An unquoted scalar is not decoded, because the id may be the string 1.50.
	keyText, key := message.Record.Key, codec.Value{}
	if strings.IndexByte(`"{[`, keyText[0]) >= 0 {
		key = message.DecodeKey()
	}
	payload := unwrapPayload(key)
	if payload != key { // If the values have the same wrapper, the id reads row.payload.
		if id, err := p.appendRowID(dst, p.row.Reset(key)); err == nil {
			return id, nil
		}
	}
	if !payload.Exists() {
		payload = parseStructKey(keyText, codec.Value{})
	}
	switch {
	case payload.Kind() == codec.Object:
		return p.appendRowID(dst, p.row.Reset(payload))
	case payload.Exists():
		id, err := expr.FormatKey(expr.FromDecoded(payload))
		return append(dst, id...), err
	case keyText[0] == 0 && len(keyText) == 8: // Kafka's LongSerializer
		return strconv.AppendUint(dst, binary.BigEndian.Uint64(keyText), 10), nil
	case keyText[0] == 0 && len(keyText) == 4: // Kafka's IntegerSerializer
		return strconv.AppendUint(dst, uint64(binary.BigEndian.Uint32(keyText)), 10), nil
	default:
		return append(dst, keyText...), nil
	}
}
