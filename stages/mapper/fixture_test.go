package mapper

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/frame"
	"tallygate/state"
)

// fakeDatabase returns err from every query if it is set.
type fakeDatabase struct {
	rows       []database.Row
	err        error
	queryCount int
}

func (d *fakeDatabase) Lookup(_ context.Context, _ string, args []any) ([]byte, error) {
	d.queryCount++
	return fmt.Appendf(nil, `{"name": "user-%v"}`, args[0]), d.err
}

func (d *fakeDatabase) Reread(context.Context, string, []string, []string) ([]database.Row, error) {
	d.queryCount++
	return d.rows, d.err
}

func (*fakeDatabase) WaitForCapture(context.Context, string) error { return nil }

// fixture runs one task of a stage, without a broker. Its rule has one side, and the check sum(a.n) == 0.
type fixture struct {
	t          *testing.T
	plans      *plan.Log
	plan       *plan.Plan
	side       *plan.Side
	shard      *state.Shard
	stage      *stages.Stage
	task       *stages.Task
	nextOffset int64
}

func newFixture(t *testing.T, sourceYAML, sideYAML string) *fixture {
	topology, err := config.Parse("topology.yaml", fmt.Appendf(nil, `
databases: {shop: {url: "mysql://host"}}
lookups: {user: {sql: "SELECT ?"}}
sources: {a: {%s}}
stages: {map: {partitions: 1, retries: [1s]}, match: {partitions: 1}}
rules: {rule: {sides: {a: {%s}}, check: sum(a.n) == 0}}`, sourceYAML, sideYAML))
	require.NoError(t, err)
	topology.Kafka = &config.Kafka{Prefix: "test"}
	store, err := state.Open("/", state.Options{
		FS: state.NewMemoryFS(), MemoryBytes: state.SmallMemoryBytes, Log: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	f := &fixture{t: t, shard: store.OpenShard("filtered", 0)}
	t.Cleanup(func() {
		f.shard.Close()
		require.NoError(t, store.CloseWithoutFlush())
	})
	f.plans, f.plan, err = plan.NewInMemoryLog(topology)
	require.NoError(t, err)
	f.side = f.plan.Rules[0].Sides[0]
	return f
}

// startTask also runs the task's first step, which takes no records, and returns its outputs.
func (f *fixture) startTask(stage *stages.Stage) []string {
	taskContext := stages.TaskContext{Partition: stage.Inputs[0].Partition(0), PartitionCount: 1}
	if stage.Stateful {
		taskContext.State = f.shard
	}
	task, err := stages.NewTask(stage, f.plan.Topics, taskContext, nil)
	require.NoError(f.t, err)
	f.stage, f.task = stage, task
	return f.runStep()
}

// encodeRow returns nil for an empty rowJSON.
func (f *fixture) encodeRow(rowJSON string) (encoded expr.EncodedRow) {
	if rowJSON == "" {
		return nil
	}
	row, err := parseRow([]byte(rowJSON))
	require.NoError(f.t, err)
	for _, name := range row.ListFieldNames() {
		encoded, _ = encoded.CopyField(row, name)
	}
	return encoded
}

// rowChange is a change of row 1. An empty image is absent.
type rowChange struct {
	version       uint64
	before, after string
}

// newChangeEntry does what the filter stage does. The event time equals the version.
func (f *fixture) newChangeEntry(c rowChange) *frame.Entry {
	entry := &frame.Entry{
		Kind: frame.KindChange, ID: f.side.ID, RowID: []byte("1"), Version: change.Version{c.version},
		TimeMicros: int64(c.version), Before: f.encodeRow(c.before), After: f.encodeRow(c.after),
	}
	if c.after != "" {
		entry.Flags |= frame.FlagLive
	}
	if c.before != "" {
		entry.Flags |= frame.FlagHasBefore
	}
	if f.side.NeedsKeyIndex() {
		entry.Flags |= frame.FlagUsesKeyIndex
	}
	return entry
}

func (f *fixture) addEntries(entries ...*frame.Entry) {
	result := &kafka.FetchResult{Partition: f.stage.Inputs[0].Partition(0)}
	for _, entry := range entries {
		result.Records = append(result.Records, kafka.Record{Offset: f.nextOffset, Value: frame.AppendEntry(nil, entry)})
		f.nextOffset++
	}
	result.NextOffset = f.nextOffset
	f.task.AddRecords(result)
}

// runStep processes entries in one step, and describes its outputs except barriers.
func (f *fixture) runStep(entries ...*frame.Entry) (outputs []string) {
	f.addEntries(entries...)
	outbox, err := f.task.RunStep(f.t.Context(), time.Unix(1, 0))
	require.NoError(f.t, err)
	for _, topic := range f.stage.Outputs {
		for i := range topic.PartitionCount {
			for _, record := range outbox[topic.Partition(i)] {
				outputs = append(outputs, f.describeFrame(record.Value)...)
			}
		}
	}
	for partition, records := range outbox {
		for _, record := range records {
			if partition.Topic == f.plan.Topics.GetDeadLetterTopic(f.stage.Name).Name {
				deadLetter, err := stages.DecodeDeadLetter(record.Value)
				require.NoError(f.t, err)
				outputs = append(outputs, "dead letter: "+deadLetter.Cause)
			} else if slices.Contains(f.stage.ListDelayTopics(), partition.Topic) {
				outputs = append(outputs, "retry")
			}
		}
	}
	require.NoError(f.t, f.task.CompleteStep(outbox))
	return outputs
}

func (f *fixture) describeFrame(value []byte) (outputs []string) {
	var entry frame.Entry
	addOutput := func(format string, args ...any) { outputs = append(outputs, fmt.Sprintf(format, args...)) }
	require.NoError(f.t, frame.DecodeEntries(value, &entry, func([]byte) {
		response := entry.GetRereadResponse()
		switch {
		case entry.Kind == frame.KindPlanBarrier:
		case entry.Kind == frame.KindWatermark && entry.ID == f.side.ID:
			addOutput("side watermark %d", entry.TimeMicros)
		case entry.Kind == frame.KindWatermark:
			addOutput("source watermark %d", entry.TimeMicros)
		case entry.Kind == frame.KindStateTransfer:
			addOutput("transfer %s v%d", entry.Key, entry.Version[0])
		case entry.Kind == frame.KindRereadResponse && !response.IsComplete:
			addOutput("failure: %s", failureLabels[response.Failure])
		case entry.Kind == frame.KindRereadResponse:
			outputs = append(outputs, f.describeFrame(response.Rows)...)
		case frame.IsPlaceholderKey(entry.Key) && entry.HasFlag(frame.FlagEvaluationFailed):
			addOutput("failed without key v%d", entry.Version[0])
		case entry.HasFlag(frame.FlagEvaluationFailed):
			addOutput("failed %s v%d", entry.Key, entry.Version[0])
		case entry.HasFlag(frame.FlagLive):
			fields, _ := entry.After.MarshalJSON()
			if len(entry.Key) == 0 {
				addOutput("row %s %s", entry.RowID, fields)
			} else {
				addOutput("upsert %s v%d %s", entry.Key, entry.Version[0], fields)
			}
		default:
			addOutput("retract %s v%d", entry.Key, entry.Version[0])
		}
	}))
	return outputs
}
