package ruletest

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/expr"
	"tallygate/stages/dryrun"
)

// startTime is the time 0s of every timeline.
var startTime = time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC)

// fakeSources simulates the databases, their capture and the file imports of one test. It implements mapper.Database.
type fakeSources struct {
	engine *dryrun.Engine
	// rows and lastChanges are keyed by SOURCE/ID, and lookupRows by formatCall.
	rows        map[string]config.JSON
	lastChanges map[string][]change.Envelope
	lookupRows  map[string]config.JSON
	// stalledChanges has an entry for each stalled source, with its buffered changes.
	stalledChanges map[string][]change.Envelope
	// importWatermarks has the watermark of each file source that has had an import.
	importWatermarks map[string]time.Time
	lastVersion      uint64
}

func encodeRow(row config.JSON) []byte {
	if row == nil {
		return nil
	}
	encoded, _ := json.Marshal(row) // Its values are valid JSON.
	return encoded
}

func formatCall[T any](lookup string, args []T) string { return fmt.Sprint(lookup, args) }

func (s *fakeSources) Lookup(_ context.Context, name string, args []any) ([]byte, error) {
	if row := s.lookupRows[formatCall(name, args)]; row != nil {
		return encodeRow(row), nil
	}
	return nil, database.ErrNoRow
}

func (*fakeSources) WaitForCapture(context.Context, string) error { return nil }

// Reread behaves as if every column had an index.
func (s *fakeSources) Reread(_ context.Context, source string, columns, values []string) ([]database.Row, error) {
	var rows []database.Row
	for _, rowID := range slices.Sorted(maps.Keys(s.rows)) {
		matches := strings.HasPrefix(rowID, source+"/")
		for i, column := range columns {
			value, err := codec.ParseJSON(s.rows[rowID][column])
			matches = matches && err == nil && expr.FormatValue(expr.FromDecoded(value)) == values[i]
		}
		if matches {
			rows = append(rows, database.Row{ID: rowID, JSON: encodeRow(s.rows[rowID])})
		}
	}
	return rows, nil
}

func (s *fakeSources) newChange(op change.Op, id string, eventTime time.Time, before, after config.JSON) change.Envelope {
	s.lastVersion++
	source, _, _ := strings.Cut(id, "/")
	schema, table, _ := strings.Cut(config.Find(s.engine.Plan.Topology.Sources, source).Table, ".")
	return change.Envelope{
		Op: op, ID: []byte(id), Version: change.Version{1, s.lastVersion}, TimeMicros: eventTime.UnixMicro(),
		Before: encodeRow(before), After: encodeRow(after), TargetSource: source, Schema: schema, Table: table,
	}
}

// sendChanges also stores changes for a later Step.Repeat of name.
func (s *fakeSources) sendChanges(name string, changes ...change.Envelope) {
	s.lastChanges[name] = changes
	for _, envelope := range changes {
		if buffered, isStalled := s.stalledChanges[envelope.TargetSource]; isStalled {
			s.stalledChanges[envelope.TargetSource] = append(buffered, envelope)
		} else {
			s.engine.SendChange(&envelope)
		}
	}
}

// applyAction does nothing if step has only assertions.
func (s *fakeSources) applyAction(step *Step) error {
	switch rowID := step.Insert + step.Update + step.Delete; {
	case rowID != "":
		return s.writeRow(step, rowID)
	case step.Repeat != "":
		changes, found := s.lastChanges[step.Repeat]
		if !found {
			return fmt.Errorf("%s has had no change to repeat", step.Repeat)
		}
		s.sendChanges(step.Repeat, changes...)
	case step.Lookup != "":
		s.lookupRows[formatCall(step.Lookup, step.Args)] = step.Row
	case step.Import != "":
		s.importRows(step)
	case step.Stall != "":
		s.stalledChanges[step.Stall] = slices.Clone(s.stalledChanges[step.Stall]) // This creates the entry.
	case step.Resume != "":
		for _, envelope := range s.stalledChanges[step.Resume] {
			s.engine.SendChange(&envelope)
		}
		delete(s.stalledChanges, step.Resume)
	}
	return nil
}

// importRows gives the rows the source's previous watermark as their event time.
func (s *fakeSources) importRows(step *Step) {
	source, _, _ := strings.Cut(step.Import, "/")
	eventTime := cmp.Or(s.importWatermarks[source], startTime)
	var changes []change.Envelope
	for i, row := range step.Rows {
		changes = append(changes, s.newChange(change.Create, fmt.Sprintf("%s/%d", step.Import, i+1), eventTime, nil, row))
	}
	s.sendChanges(step.Import, changes...)
	s.importWatermarks[source] = startTime.Add(step.Through.Duration)
}

func (s *fakeSources) writeRow(step *Step, rowID string) error {
	before, exists := s.rows[rowID]
	op, after := change.Create, step.Row
	switch {
	case exists && step.Insert != "":
		return fmt.Errorf("%s exists already", rowID)
	case !exists && step.Insert == "":
		return fmt.Errorf("%s does not exist", rowID)
	case step.Update != "":
		op, after = change.Update, maps.Clone(before)
		maps.Copy(after, step.Row)
	case step.Delete != "":
		op = change.Delete
	}
	if after == nil {
		delete(s.rows, rowID)
	} else {
		s.rows[rowID] = after
	}
	s.sendChanges(rowID, s.newChange(op, rowID, s.engine.Now, before, after))
	return nil
}

// advanceTime advances the processing time and the watermarks to target, with a step at each retry's due time.
func (s *fakeSources) advanceTime(ctx context.Context, target time.Time) error {
	for s.engine.Now.Before(target) {
		if err := s.engine.RunUntilIdle(ctx); err != nil {
			return err
		}
		s.engine.Now = target
		if retryTime := s.engine.GetNextRetryTime(); !retryTime.IsZero() && retryTime.Before(target) {
			s.engine.Now = retryTime
		}
		if err := s.engine.AdvanceWatermarks(ctx, s.getWatermarkMicros); err != nil {
			return err
		}
	}
	return nil
}

// getWatermarkMicros returns 0 if the watermark of source must not advance.
func (s *fakeSources) getWatermarkMicros(source *config.Source) int64 {
	watermark := s.engine.Now
	if source.IsImported() {
		watermark = s.importWatermarks[source.Name]
	}
	if _, isStalled := s.stalledChanges[source.Name]; isStalled || watermark.IsZero() {
		return 0
	}
	return watermark.UnixMicro()
}
