// Package violation defines what the gate writes to Kafka: violations, counts, quarantined records, and the headers
// that it adds to users' records.
package violation

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/varint"
)

// FormatVersion is the version of every format in this package.
const FormatVersion = 1

// Violation reports that a record violated one rule. It is stored as JSON, keyed by team.
type Violation struct {
	FormatVersion int `json:"v"`
	// ID is stable across retries, so that readers can deduplicate violations.
	ID    string    `json:"id"`
	Time  time.Time `json:"time"`
	Topic string    `json:"topic"`
	// Team is empty if no team owns the record and the topic has no default team.
	Team  string `json:"team"`
	Owner string `json:"owner"`
	// Field is empty for a record-level rule.
	Field   string `json:"field"`
	Rule    string `json:"rule"`
	Message string `json:"message"`
	// RecordCount is the number of records that this violation represents. It exceeds 1 after the sample limit is
	// reached; the fields below then describe the first record.
	RecordCount int64 `json:"count"`
	// Action is one of the Action constants.
	Action    string `json:"action"`
	ClientID  string `json:"client_id"`
	Partition int32  `json:"partition"`
	// Offset is -1 if neither the record nor a marker was written to the topic.
	Offset int64 `json:"offset"`
	// Sample is the record's value, abbreviated if it is long, with sensitive fields masked.
	Sample string `json:"sample"`
}

// The values of Violation.Action.
const (
	ActionPassed      = "passed"
	ActionMarked      = "marked"
	ActionQuarantined = "quarantined"
	ActionRejected    = "rejected"
)

// UncheckedRule is the Rule of a Violation or RuleCount for records that passed unchecked because their topic's rules
// are too slow. TeamCount counts such records as neither checked nor failed.
const UncheckedRule = "(unchecked)"

// Encode returns value as JSON, without HTML-escaping the < and > of a rule.
func Encode[T Violation | CountReport | *Entry | []RuleFailure | []map[string]string](value T) []byte {
	var text bytes.Buffer
	encoder := json.NewEncoder(&text)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(value) // Encode cannot fail for this package's types.
	return bytes.TrimSpace(text.Bytes())
}

// Decode decodes the value of a record of the violations topic.
func Decode(value []byte) (v Violation, err error) {
	err = decodeVersioned("violation", value, &v, &v.FormatVersion)
	return v, err
}

func decodeVersioned(description string, data []byte, target any, version *int) error {
	if err := json.Unmarshal(data, target); err != nil {
		return fmt.Errorf("decode %s: %w", description, err)
	}
	return varint.CheckVersion("the "+description, *version, FormatVersion)
}

// These are the headers that the gate adds to records in users' topics.
const (
	// MarkHeader lists the rules that a record violated, as a JSON array.
	MarkHeader = "tallygate-violations"
	// MarkerHeader has the id of the quarantined record that a marker replaces.
	MarkerHeader = "tallygate-quarantined"
	// RedrivenHeader has the id of the quarantined record of which this one is a redrive.
	RedrivenHeader = "tallygate-redriven"
)

// IsMarker reports whether r is a placeholder for a quarantined record. Consumers of a user's topic skip markers.
func IsMarker(r *recordbatch.Record) bool { return GetHeader(r, MarkerHeader) != nil }

// GetHeader returns the last value of a header, since the gate appends its own.
func GetHeader(r *recordbatch.Record, key string) []byte {
	for _, header := range slices.Backward(r.Headers) {
		if header.Key == key {
			return header.Value
		}
	}
	return nil
}

// EncodeShortMark returns a MarkHeader value with only the first of failures, and an empty message.
func EncodeShortMark(failures []RuleFailure) []byte {
	return Encode([]map[string]string{{"field": failures[0].Field, "rule": failures[0].Rule, "message": ""}})
}
