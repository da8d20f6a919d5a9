package violation

import (
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"slices"
	"strings"
	"time"

	"tallygate/internal/kafka/recordbatch"
)

const entryHeader = "tallygate-entry"

// Entry describes a quarantined record. The quarantine topic stores the original record unchanged, with its Entry as
// JSON in an additional header.
type Entry struct {
	FormatVersion int `json:"v"`
	// ID is a hash of the record, so it is stable across producer retries and gate instances.
	ID        string `json:"id"`
	Topic     string `json:"topic"`
	Partition int32  `json:"partition"`
	// RecordTimeMillis is the original record's timestamp.
	RecordTimeMillis int64         `json:"record_time"`
	Team             string        `json:"team"`
	Owner            string        `json:"owner"`
	ClientID         string        `json:"client_id"`
	Failures         []RuleFailure `json:"broken"`
	// HasNoMarker is set if no marker replaces the record in its topic, as with acks=0 in reject mode.
	HasNoMarker bool `json:"unmarked,omitempty"`
}

// RuleFailure is one rule that a record violated.
type RuleFailure struct {
	Field   string `json:"field"`
	Rule    string `json:"rule"`
	Message string `json:"message,omitempty"`
}

func JoinMessages(failures []RuleFailure) string {
	messages := make([]string, len(failures))
	for i, failure := range failures {
		messages[i] = failure.Message
	}
	return strings.Join(messages, "; ")
}

// NewQuarantineRecord sets e.ID, and returns the record to write to the quarantine topic for r. The result does not
// alias r.
func (e *Entry) NewQuarantineRecord(r *recordbatch.Record, now time.Time) recordbatch.Record {
	encoded := recordbatch.Encode([]byte(e.Topic+"\x00"), recordbatch.None, []recordbatch.Record{*r})
	sum := sha256.Sum256(encoded)
	e.FormatVersion, e.ID, e.RecordTimeMillis = FormatVersion, hex.EncodeToString(sum[:16]), r.TimeMillis

	stored := recordbatch.Record{TimeMillis: now.UnixMilli(), Key: slices.Clone(r.Key), Value: slices.Clone(r.Value)}
	for _, h := range r.Headers {
		stored.Headers = append(stored.Headers, recordbatch.Header{Key: h.Key, Value: slices.Clone(h.Value)})
	}
	stored.Headers = append(stored.Headers, recordbatch.Header{Key: entryHeader, Value: Encode(e)})
	return stored
}

// NewMarker returns the record that replaces r in its topic. It has r's key and timestamp.
func (e *Entry) NewMarker(r *recordbatch.Record) recordbatch.Record {
	return recordbatch.Record{
		TimeMillis: r.TimeMillis, Key: r.Key,
		Value:   []byte(`{"tallygate_quarantined":"` + e.ID + `"}`),
		Headers: []recordbatch.Header{{Key: MarkerHeader, Value: []byte(e.ID)}},
	}
}

// DecodeEntry splits a record of the quarantine topic into its entry and the original.
func DecodeEntry(stored *recordbatch.Record) (e Entry, original recordbatch.Record, err error) {
	last := len(stored.Headers) - 1
	if last < 0 || stored.Headers[last].Key != entryHeader {
		return e, original, fmt.Errorf("the record is not a quarantine entry: its last header is not %s", entryHeader)
	}
	err = decodeVersioned("quarantine entry", stored.Headers[last].Value, &e, &e.FormatVersion)
	return e, recordbatch.Record{
		TimeMillis: e.RecordTimeMillis, Key: stored.Key, Value: stored.Value, Headers: stored.Headers[:last:last],
	}, err
}
