// Package cdc converts the records of a user's topic to changes: the change data capture envelopes of Debezium,
// Canal and Maxwell, or plain rows. The parsers read codec values, so they do not depend on the encoding.
package cdc

import (
	"cmp"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
)

// EnvelopeParser interprets the decoded records of one format. It is not safe for concurrent use.
type EnvelopeParser interface {
	// ParseChanges calls message.Emit for each change in the message.
	ParseChanges(message *Message) error
	// ParseProgress returns the kind of a record's value, and its event time, or 0 if it has none.
	ParseProgress(value codec.Value) (kind ProgressKind, timeMicros int64)
}

func newEnvelopeParser(format string, source *config.Source) EnvelopeParser {
	switch format {
	case config.FormatDebezium:
		return &debeziumParser{emitter{source: source}}
	case config.FormatCanal:
		return &canalParser{emitter{source: source}}
	case config.FormatMaxwell:
		return &maxwellParser{emitter{source: source}}
	default:
		return &plainParser{source: source}
	}
}

// Message is the input of an EnvelopeParser. Meta, Change and Emit are the arguments of Reader.ReadChanges.
type Message struct {
	Record *recordbatch.Record
	// Value is absent for a tombstone.
	Value  codec.Value
	Meta   expr.Row
	Change *change.Change
	Emit   func(*change.Change)

	keyDecoder codec.Decoder
}

// DecodeKey returns the record's key. It is absent if the record has none, or if the key has another encoding.
func (m *Message) DecodeKey() (key codec.Value) {
	if len(m.Record.Key) > 0 {
		key, _ = m.keyDecoder.Decode(m.Record.Key, m.Record.Headers)
	}
	return key
}

// Reader decodes and parses the records of one topic source. It is not safe for concurrent use.
type Reader struct {
	keyDecoder, valueDecoder codec.Decoder
	parser                   EnvelopeParser
	// ignoresTombstones is set for a capturer's topic, in which a delete event precedes each tombstone.
	ignoresTombstones bool
	message           Message
}

func NewReader(source *config.Source) *Reader {
	return &Reader{
		keyDecoder: &codec.JSONDecoder{CopiesInput: true}, valueDecoder: &codec.JSONDecoder{CopiesInput: true},
		parser: newEnvelopeParser(source.Format, source), ignoresTombstones: source.HasCapturer(),
	}
}

// ReadChanges overwrites c with each change in record, and passes it to emit. On entry c has the record's
// TimeMicros, Version and Position, and an ID that is unique to the record. A capturer's commit time replaces
// TimeMicros. meta is for the source's id expression.
func (r *Reader) ReadChanges(
	record *recordbatch.Record, meta expr.Row, c *change.Change, emit func(*change.Change),
) (err error) {
	m := &r.message
	*m = Message{Record: record, Meta: meta, Change: c, Emit: emit, keyDecoder: r.keyDecoder}
	defer func() { m.Record = nil }() // An idle Reader must not retain the fetch buffer.
	if record.Value != nil {
		m.Value, err = r.valueDecoder.Decode(record.Value, record.Headers)
		if err != nil {
			return change.ErrInvalidJSON
		}
	} else if r.ignoresTombstones {
		return nil
	}
	if kind, commitTimeMicros := r.parser.ParseProgress(m.Value); kind == Commit {
		c.TimeMicros = clampTime(commitTimeMicros, c.TimeMicros)
	}
	return r.parser.ParseChanges(m)
}

// ProgressKind is what a record guarantees about its capturer's position in the database's log.
type ProgressKind byte

const (
	// NoProgress is the kind of a tombstone, or of a record in another format.
	NoProgress ProgressKind = iota
	// Commit guarantees that the capturer has sent every change that was committed before TimeMicros.
	Commit
	// Snapshot guarantees only that the capturer was reading a table at TimeMicros.
	Snapshot
	// Heartbeat guarantees that the capturer was reading the log at TimeMicros, but not at which position.
	Heartbeat
)

// runIDHeader has a new value after each start of a Debezium connector.
const runIDHeader = "__debezium.context.runId"

// Progress is the capturer position that one record implies.
type Progress struct {
	Kind ProgressKind
	// TimeMicros is never after SendTimeMicros, which is the record's Kafka timestamp.
	TimeMicros, SendTimeMicros int64
	// Connector is Debezium's topic.prefix, and RunID identifies one run of it. Either may be empty.
	Connector, RunID string
}

// ReadProgress reads a record in the format debezium, canal or maxwell.
func ReadProgress(format string, record *recordbatch.Record, sendTimeMicros int64) Progress {
	key, err := codec.ParseJSON(record.Key)
	if err != nil {
		key = parseStructKey(record.Key, codec.Value{})
	}
	value, _ := codec.ParseJSON(record.Value) // An invalid value is absent, which gives NoProgress.
	kind, timeMicros := newEnvelopeParser(format, nil).ParseProgress(value)
	sourceName, serverName := unwrapPayload(value).Get("source").Get("name"), unwrapPayload(key).Get("serverName")
	progress := Progress{
		Kind: kind, TimeMicros: clampTime(timeMicros, sendTimeMicros), SendTimeMicros: sendTimeMicros,
		Connector: cmp.Or(sourceName.String(), serverName.String()),
	}
	for _, header := range record.Headers {
		if header.Key == runIDHeader {
			progress.RunID = string(header.Value)
		}
	}
	return progress
}

// clampTime returns sendTimeMicros if the event time is missing, or later because of clock skew.
func clampTime(eventTimeMicros, sendTimeMicros int64) int64 {
	if eventTimeMicros <= 0 {
		return sendTimeMicros
	}
	return min(eventTimeMicros, sendTimeMicros)
}
