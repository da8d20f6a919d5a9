package stages

import (
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/varint"
)

const (
	deadLetterFormatVersion = 1
	// markerFormatVersion is for Superseded and Discard markers, which a version 1 reader would treat as failures.
	markerFormatVersion = 2
	// maxDeadLetterInputBytes allows for the overhead of base64.
	maxDeadLetterInputBytes = kafka.MaxRecordBytes * 2 / 3
	maxCauseBytes           = 2000
)

// DeadLetter is a record of a dead-letter topic: either an input that a stage could not process, or a marker that
// clears the dead letter with the same ID.
type DeadLetter struct {
	Version int `json:"v"`
	// ID is deterministic, so it is unchanged when a crash or a backfill makes the stage write the record again.
	ID    string    `json:"id"`
	Stage string    `json:"stage,omitempty"`
	Time  time.Time `json:"time"`
	// Rule, Side and Team are empty if the input belongs to no rule.
	Rule string `json:"rule,omitempty"`
	Side string `json:"side,omitempty"`
	Team string `json:"team,omitempty"`
	// Row is a row ID or a key, and Position is the input's position in its source's log.
	Row          string `json:"row,omitempty"`
	Position     string `json:"position,omitempty"`
	Cause        string `json:"cause,omitempty"`
	AttemptCount int    `json:"attempts,omitempty"`
	// RowVersion is the change.Version of the input, if that is a change of a row.
	RowVersion [2]uint64 `json:"row_version,omitzero"`
	// Keyless means that the row was not assigned a key, so the rows that it should match can open false cases.
	Keyless bool `json:"keyless,omitempty"`
	// Input is what a redrive produces. It is nil if it exceeded maxDeadLetterInputBytes.
	Input *DeadLetterInput `json:"input,omitempty"`

	// Redriven is set in a marker for a dead letter whose input was produced again. The marker clears records up to
	// Offset of the dead-letter topic, so it does not clear a later failure of the same input.
	Redriven bool  `json:"redriven,omitempty"`
	Offset   int64 `json:"offset,omitempty"`
	// Superseded is set in a marker for a row that has a version above RowVersion. It also clears later duplicates.
	Superseded bool `json:"superseded,omitempty"`
	// By is the user who requested the redrive.
	By string `json:"by,omitempty"`
	// Discard is set in a marker that discards records up to Offset. deadletter.Index copies it to the dead letter.
	Discard *Discard `json:"discard,omitempty"`
}

// Discard is the audit record of a discarded dead letter.
type Discard struct {
	By     string    `json:"by"`
	Time   time.Time `json:"time"`
	Reason string    `json:"reason"`
}

// DeadLetterInput is a failed record, with the partition to which a redrive produces it.
type DeadLetterInput struct {
	kafka.Partition
	Key     []byte               `json:"key,omitempty"`
	Value   []byte               `json:"value"`
	Headers []recordbatch.Header `json:"headers,omitempty"`
}

func (i *DeadLetterInput) ToRecord() kafka.Record {
	return kafka.Record{Key: i.Key, Value: i.Value, Headers: i.Headers}
}

// IsMarker reports whether the record only clears the dead letter with its ID.
func (d DeadLetter) IsMarker() bool { return d.Redriven || d.Superseded || d.Discard != nil }

// NewTooLargeError returns the error of a redrive of a dead letter that has no Input.
func (d DeadLetter) NewTooLargeError() error {
	return fmt.Errorf("the input of dead letter %s was too large to store; send the record at %s again", d.ID, d.Position)
}

func (d DeadLetter) computeID() string {
	identity := fmt.Appendf(nil, "%q", []string{d.Stage, d.Rule, d.Side, d.Row, d.Position})
	return fmt.Sprintf("%016x", xxhash.Sum64(identity))
}

// EncodeRecord encodes d with the lowest format version that can represent it.
func (d DeadLetter) EncodeRecord() kafka.Record {
	d.Version = deadLetterFormatVersion
	if d.Superseded || d.Discard != nil {
		d.Version = markerFormatVersion
	}
	value, _ := json.Marshal(d) // Every field is encodable.
	return kafka.Record{Key: []byte(d.ID), Value: value}
}

func DecodeDeadLetter(value []byte) (letter DeadLetter, err error) {
	if err := json.Unmarshal(value, &letter); err != nil {
		return letter, fmt.Errorf("decode dead letter: %w", err)
	}
	return letter, varint.CheckVersion("a dead letter", letter.Version, markerFormatVersion)
}

// AddDeadLetter adds letter to the stage's dead-letter topic. input.Partition defaults to the task's input partition.
func (o *Output) AddDeadLetter(letter DeadLetter, input DeadLetterInput) {
	if input.Topic == "" {
		input.Partition = o.task.input.Partition
	}
	letter.Stage, letter.Time = o.task.stage.getDeadLetterStage(), o.now.UTC()
	letter.Cause = strings.ToValidUTF8(letter.Cause[:min(len(letter.Cause), maxCauseBytes)], "")
	letter.ID = letter.computeID()
	record := input.ToRecord()
	if sizeBytes := record.Size(); sizeBytes > 0 && sizeBytes <= maxDeadLetterInputBytes {
		letter.Input = &input
	}
	o.Add(o.task.catalog.GetDeadLetterTopic(letter.Stage).Partition(0), letter.EncodeRecord())
}

// SupersedeDeadLetter adds a marker that clears letter, which letter.Stage may have written or may write later.
func (o *Output) SupersedeDeadLetter(letter DeadLetter) {
	marker := DeadLetter{ID: letter.computeID(), Time: o.now.UTC(), Superseded: true, RowVersion: letter.RowVersion}
	o.Add(o.task.catalog.GetDeadLetterTopic(letter.Stage).Partition(0), marker.EncodeRecord())
}

// RejectUndecodable adds and counts a dead letter for an input record, unless decodeErr is nil. If the record has a
// later format version, it returns decodeErr instead, which the processor must return to stop the stage.
func (o *Output) RejectUndecodable(record *kafka.Record, decodeErr error) error {
	if decodeErr == nil || errors.Is(decodeErr, varint.ErrNewerFormat) {
		return decodeErr
	}
	o.Counts[OutcomeRead]++
	o.Counts[OutcomeDead]++
	letter := DeadLetter{Position: fmt.Sprintf("%s@%d", o.task.input.Partition, record.Offset), Cause: decodeErr.Error()}
	o.AddDeadLetter(letter, DeadLetterInput{Key: record.Key, Value: record.Value, Headers: record.Headers})
	return nil
}
