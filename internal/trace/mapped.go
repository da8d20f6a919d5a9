package trace

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/deadletter"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
	"tallygate/stages/mapper"
	"tallygate/stages/match"
)

// mappedRow is the map stage's output for one change and one side.
type mappedRow struct {
	frame.Entry
	side *plan.Side
}

// parsePosition splits the position of a change from a user's topic into "TOPIC/PARTITION" and the offset.
func (r mappedRow) parsePosition() (partition string, offset int64, isFromTopic bool) {
	partition, offsetText, _ := strings.Cut(frame.ExpandPosition(r.Position, r.side.Source.Topic), "@")
	offset, err := strconv.ParseInt(offsetText, 10, 64)
	return partition, offset, err == nil
}

func newMapEvent(side *plan.Side, entry *frame.Entry) Event {
	return Event{
		Time: toUTCTime(entry.TimeMicros), Stage: "map", Rule: side.Rule.Name, Side: side.Name,
		Row: string(entry.RowID), Position: frame.ExpandPosition(entry.Position, side.Source.Topic),
	}
}

// readMappedRows scans the key's partition of the mapped topic. It adds the latest maxChangesPerKey rows to
// t.mappedRows with their events, and fills in the key's history.
func (t *tracer) readMappedRows(ctx context.Context, key string) error {
	topic := t.plan.GetInputTopic(plan.MatchStage, t.plan.GetConsumedLayout(plan.MatchStage))
	partition, history := topic.Partition(kafka.PartitionForKey([]byte(key), topic.PartitionCount)), t.getHistory(key)
	var rows []mappedRow
	// compareRows orders by time, and returns 0 only for duplicates.
	compareRows := func(a, b mappedRow) int {
		return cmp.Or(cmp.Compare(a.TimeMicros, b.TimeMicros), cmp.Compare(a.ID, b.ID), slices.Compare(a.RowID, b.RowID),
			a.Version.Compare(b.Version), cmp.Compare(a.Flags, b.Flags))
	}
	trimRows := func() {
		slices.SortFunc(rows, compareRows)
		rows = slices.CompactFunc(rows, func(a, b mappedRow) bool { return compareRows(a, b) == 0 })
		if len(rows) > maxChangesPerKey {
			rows, history.isPartial = slices.Delete(rows, 0, len(rows)-maxChangesPerKey), true
		}
	}
	isMatch := func(record *kafka.Record) bool { return containsAny(record, key) || hasTruncation(record) }
	retained, err := t.scanEntries(ctx, partition, isMatch, func(_ *kafka.Record, entry *frame.Entry, encoded []byte) {
		switch {
		case entry.Kind == frame.KindStateTransfer && match.IsKeyStateTransfer(entry, key):
			history.isPartial = true
		case entry.Kind == frame.KindRow && string(entry.Key) == key && t.findTracedSide(entry.ID) != nil:
			row := mappedRow{side: t.findSide(entry.ID)}
			_ = row.Decode(slices.Clone(encoded)) // entry was decoded from the same bytes.
			row.Flags &^= frame.FlagBackfill      // A backfilled row then equals the original, and is deduplicated.
			rows = append(rows, row)
			if len(rows) > maxBufferedEntries {
				trimRows()
			}
		case entry.Kind == frame.KindTruncate || string(entry.Key) == key:
			history.addEntry(entry, t.findSide(entry.ID) != nil)
		}
	})
	if err != nil {
		return err
	}
	history.isExpired = retained.Start > 0
	trimRows()
	if history.isPartial {
		t.addNote("key %s has rows from before a repartition, or more than %d changes, so its verdicts are not recomputed",
			key, maxChangesPerKey)
	}
	for _, row := range rows {
		t.addEvent(describeMappedRow(row))
		t.rowIDs[string(row.RowID)] = true
	}
	t.mappedRows = append(t.mappedRows, rows...)
	return nil
}

// hasTruncation ignores a decoding error, which the match stage reports.
func hasTruncation(record *kafka.Record) (found bool) {
	var entry frame.Entry
	_ = frame.DecodeEntries(record.Value, &entry, func([]byte) { found = found || entry.Kind == frame.KindTruncate })
	return found
}

func describeMappedRow(row mappedRow) Event {
	event := newMapEvent(row.side, &row.Entry)
	event.Key = string(row.Key)
	switch {
	case row.HasFlag(frame.FlagPurged):
		return event.withText("mapped", "the row is purged, and still counts under key "+event.Key)
	case row.HasFlag(frame.FlagEvaluationFailed):
		return event.withText("failed", "the row could not be mapped, so key "+event.Key+" has no verdict")
	case row.HasFlag(frame.FlagLive):
		event.Data = row.After
		return event.withText("mapped", "the row is under key "+event.Key)
	}
	return event.withText("withdrawn", "the row is withdrawn from key "+event.Key)
}

// readRetries adds an event for each entry of t.rowIDs in the map stage's delay topics.
func (t *tracer) readRetries(ctx context.Context) error {
	if len(t.plan.Topology.Lookups) == 0 {
		return nil
	}
	stage, rowIDsByPartition := mapper.NewStage(t.plan, nil), map[int][]string{}
	for rowID := range t.rowIDs {
		index := kafka.PartitionForKey([]byte(rowID), stage.Inputs[0].PartitionCount)
		rowIDsByPartition[index] = append(rowIDsByPartition[index], rowID)
	}
	for tier, delay := range stage.RetryDelays {
		text := fmt.Sprintf("a lookup failed at attempt %d, and is retried after %s", tier+1, config.Duration{Duration: delay})
		addRetry := func(record *kafka.Record, entry *frame.Entry, _ []byte) {
			if side := t.findTracedSide(entry.ID); side != nil && t.rowIDs[string(entry.RowID)] {
				event := newMapEvent(side, entry).withText("waiting", text)
				event.Time = time.UnixMilli(record.TimeMillis).UTC()
				t.addEvent(event)
			}
		}
		for _, index := range slices.Sorted(maps.Keys(rowIDsByPartition)) {
			partition := topics.GetDelayTopic(stage.Inputs[0], tier).Partition(index)
			isMatch := func(record *kafka.Record) bool { return containsAny(record, rowIDsByPartition[index]...) }
			if _, err := t.scanEntries(ctx, partition, isMatch, addRetry); err != nil {
				return err
			}
		}
	}
	return nil
}

// readDeadLetters adds an event for each pending dead letter of a traced row or key.
func (t *tracer) readDeadLetters(ctx context.Context) error {
	for _, stage := range []*stages.Stage{filter.NewStage(t.plan), mapper.NewStage(t.plan, nil), match.NewStage(t.plan)} {
		deadLetters, err := deadletter.FetchPending(ctx, t.client, stage)
		if err != nil {
			return err
		}
		for _, d := range deadLetters {
			isTraced := t.rowIDs[d.Row] || stage.Name == plan.MatchStage && t.keys[d.Row]
			if isTraced && (t.Rule == "" || t.Rule == d.Rule) {
				t.addEvent(Event{
					Time: d.Time, Stage: stage.Name, Kind: "dead-letter", Text: "dead letter " + d.ID + ": " + d.Cause,
					Rule: d.Rule, Side: d.Side, Row: d.Row, Position: d.Position,
				})
			}
		}
	}
	return nil
}

// CurrentRows has the latest version of each row of a case's key that the mapped topic retains.
type CurrentRows struct {
	Rows []CurrentRow `json:"rows"`
	// Partial means that rows may be missing: the key has more than maxChangesPerKey changes, or Kafka deleted some.
	Partial bool `json:"partial"`
}

// CurrentRow is a row's latest change. Fields is nil if the row is retracted, or if its mapping failed.
type CurrentRow struct {
	event.CaseRow
	Side        string `json:"side"`
	IsRetracted bool   `json:"withdrawn"`
}

// ReadCurrentRows returns the rows of the key of case caseID, ordered by side name and row ID.
func ReadCurrentRows(ctx context.Context, store *query.Store, caseID string) (*CurrentRows, error) {
	summary, err := store.GetCaseSummary(ctx, caseID)
	if err != nil {
		return nil, err
	}
	t, err := newTracer(ctx, store, Request{Key: summary.Key, Rule: summary.Rule})
	if err != nil {
		return nil, err
	}
	if err := t.readMappedRows(ctx, summary.Key); err != nil {
		return nil, err
	}
	history := t.getHistory(summary.Key)
	current := &CurrentRows{Rows: []CurrentRow{}, Partial: history.isPartial || history.isExpired}
	for _, latest := range selectLatestVersions(t.mappedRows) {
		if history.isAnyRetracted([]mappedRow{latest}) {
			latest.Flags &^= frame.FlagLive | frame.FlagEvaluationFailed
		}
		row := CurrentRow{
			ID: string(latest.RowID), Position: frame.ExpandPosition(latest.Position, latest.side.Source.Topic),
			Time: toUTCTime(latest.TimeMicros), Side: latest.side.Name,
			IsRetracted: !latest.HasFlag(frame.FlagLive | frame.FlagEvaluationFailed),
		}
		if latest.HasFlag(frame.FlagLive) && !latest.HasFlag(frame.FlagEvaluationFailed) {
			if row.Fields, err = latest.After.MarshalJSON(); err != nil {
				return nil, err
			}
		}
		current.Rows = append(current.Rows, row)
	}
	return current, nil
}

// selectLatestVersions returns the entry of each row that supersedes its others. A purge leaves a row unchanged.
func selectLatestVersions(rows []mappedRow) (latest []mappedRow) {
	for _, row := range rows {
		i, found := slices.BinarySearchFunc(latest, row, func(a, b mappedRow) int {
			return cmp.Or(strings.Compare(a.side.Name, b.side.Name), slices.Compare(a.RowID, b.RowID))
		})
		switch {
		case row.HasFlag(frame.FlagPurged):
		case !found:
			latest = slices.Insert(latest, i, row)
		case row.Supersedes(&latest[i].Entry):
			latest[i] = row
		}
	}
	return latest
}
