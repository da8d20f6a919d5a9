// Package event defines the record schemas of the JSON topics that the match stage, the alert role and the API share:
// cases, actions, silences, breakers, history, tallies and unverifiable.
//
// These topics are written at least once. CaseStatus, BreakerTable and SilenceTable therefore aggregate their records
// idempotently.
package event

import (
	"encoding/json"
	"fmt"

	"tallygate/internal/varint"
)

const (
	// FormatVersion is the Header.Version of every record that does not concern a reopened case.
	FormatVersion = 1
	// ReopenedFormatVersion is the Header.Version of a record that concerns a reopened case. A reader that supports
	// only FormatVersion would discard such a record as a duplicate.
	ReopenedFormatVersion = 2
)

// Header holds the format version of a JSON record. Embedding it implements Record.
type Header struct {
	Version int `json:"v"`
}

func (h *Header) getHeader() *Header { return h }

// Record is a pointer to a struct that embeds Header.
type Record interface{ getHeader() *Header }

// Marshal sets the format version of record and returns its JSON encoding.
func Marshal(record Record) []byte {
	record.getHeader().Version = FormatVersion
	if r, ok := record.(interface{ IsReopened() bool }); ok && r.IsReopened() {
		record.getHeader().Version = ReopenedFormatVersion
	}
	value, _ := json.Marshal(record) // No Record has a field whose encoding can fail.
	return value
}

// Unmarshal decodes value into record and checks its format version. description names the record type in errors.
func Unmarshal(description string, value []byte, record Record) error {
	if err := json.Unmarshal(value, record); err != nil {
		return fmt.Errorf("cannot decode %s: %w", description, err)
	}
	return varint.CheckVersion(description, record.getHeader().Version, ReopenedFormatVersion)
}
