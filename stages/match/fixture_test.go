package match

import (
	"fmt"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/frame"
	"tallygate/state"
)

// The side indexes of the fixture's rule.
const (
	orderSide = iota
	paymentSide
)

const (
	testKey      = "key"
	secondMicros = 1_000_000
)

// ruleOptions customize the rule sum(order.n) == sum(payment.n), whose grace period is 60 seconds.
type ruleOptions struct {
	canReread bool
	// extraYAML has more members of the rule.
	extraYAML string
}

// fixture runs the match stage on one partition, without a broker.
type fixture struct {
	t          *testing.T
	plans      *plan.Log
	plan       *plan.Plan
	shard      *state.Shard
	task       *stages.Task
	nextOffset int64
	// restartsAfterEntry replaces the task after each entry, so that only stored state survives.
	restartsAfterEntry bool
	stepBudgetBytes    int
	// outputs describes the records that were produced since the last expectVerdict.
	outputs []string
	// rereadMicros has the exact time of each re-read request, by second.
	rereadMicros map[int64]int64
}

func openTestShard(t *testing.T) *state.Shard {
	store, err := state.Open("/", state.Options{
		FS: state.NewMemoryFS(), MemoryBytes: state.SmallMemoryBytes, Log: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	shard := store.OpenShard("mapped", 0)
	t.Cleanup(func() {
		shard.Close()
		require.NoError(t, store.CloseWithoutFlush())
	})
	return shard
}

func newFixture(t *testing.T, options ruleOptions, stepBudgetBytes int) *fixture {
	database := "binlog: directory"
	if options.canReread {
		database = `url: "mysql://host"`
	}
	topology, err := config.Parse("topology.yaml", fmt.Appendf(nil, `
databases: {shop: {%s}}
sources: {order: {table: shop.order}, payment: {table: shop.payment}}
stages: {match: {partitions: 1}}
rules:
  paid: {sides: {order: {key: row.k}, payment: {key: row.k}}, check: sum(order.n) == sum(payment.n), grace: 60s, %s}`,
		database, options.extraYAML))
	require.NoError(t, err)
	topology.Kafka = &config.Kafka{Prefix: "test"}
	f := &fixture{t: t, shard: openTestShard(t), stepBudgetBytes: stepBudgetBytes, rereadMicros: map[int64]int64{}}
	f.plans, f.plan, err = plan.NewInMemoryLog(topology)
	require.NoError(t, err)
	f.restartTask()
	return f
}

func (f *fixture) restartTask() {
	stage := NewStageWithOptions(f.plan, Options{StepBudgetBytes: f.stepBudgetBytes})
	taskContext := stages.TaskContext{Partition: stage.Inputs[0].Partition(0), PartitionCount: 1, State: f.shard}
	var err error
	f.task, err = stages.NewTask(stage, f.plan.Topics, taskContext, nil)
	require.NoError(f.t, err)
}

func (f *fixture) getMatcher() *Matcher { return f.task.GetProcessor().(*Matcher) }

// addEntry delivers entry as one record, without running a step.
func (f *fixture) addEntry(entry *frame.Entry) {
	f.task.AddRecords(&kafka.FetchResult{
		Partition:  NewStage(f.plan).Inputs[0].Partition(0),
		Records:    []kafka.Record{{Offset: f.nextOffset, Value: frame.AppendEntry(nil, entry)}},
		NextOffset: f.nextOffset + 1,
	})
	f.nextOffset++
}

// sendEntry delivers entry, and runs steps until the task is idle.
func (f *fixture) sendEntry(entry *frame.Entry) {
	f.addEntry(entry)
	for f.runStep() {
	}
	if f.restartsAfterEntry {
		f.restartTask()
	}
}

func (f *fixture) runStep() (isRunnable bool) {
	outbox, err := f.task.RunStep(f.t.Context(), time.Time{})
	require.NoError(f.t, err)
	for _, topic := range []kafka.Topic{
		f.plan.Topics.Cases, f.plan.Topics.Unverifiable, f.plan.Topics.Rereads, f.plan.Topics.Mapped,
		f.plan.Topics.GetDeadLetterTopic(StageName),
	} {
		for i := range topic.PartitionCount {
			for _, record := range outbox[topic.Partition(i)] {
				f.describeRecord(topic, record.Value)
			}
		}
	}
	require.NoError(f.t, f.task.CompleteStep(outbox))
	return f.task.IsRunnable()
}

func (f *fixture) describeRecord(topic kafka.Topic, value []byte) {
	addOutput := func(format string, args ...any) { f.outputs = append(f.outputs, fmt.Sprintf(format, args...)) }
	switch topic.Name {
	case f.plan.Topics.Cases.Name:
		c, err := event.DecodeCase(value)
		require.NoError(f.t, err)
		switch {
		case c.State == event.CaseResolved:
			addOutput("resolve at %d", c.ClosedAt.Unix())
		case c.Revision != 0:
			addOutput("revise at %d, difference %s", c.Revision/secondMicros, c.GetCurrentDifference())
		case c.Unconfirmed:
			addOutput("open unconfirmed at %d, difference %s", c.OpenedAt.Unix(), c.Difference)
		default:
			addOutput("open at %d, difference %s", c.OpenedAt.Unix(), c.Difference)
		}
	case f.plan.Topics.Unverifiable.Name:
		var key event.UnverifiableKey
		require.NoError(f.t, event.Unmarshal("an unverifiable key", value, &key))
		if key.Cleared {
			addOutput("verifiable at %d", key.Time.Unix())
		} else {
			addOutput("unverifiable at %d", key.Time.Unix())
		}
	case f.plan.Topics.Rereads.Name, f.plan.Topics.Mapped.Name:
		var entry frame.Entry
		require.NoError(f.t, frame.DecodeEntries(value, &entry, func(encoded []byte) {
			if entry.Kind == frame.KindRereadRequest {
				f.rereadMicros[entry.TimeMicros/secondMicros] = entry.TimeMicros
				addOutput("re-read at %d", entry.TimeMicros/secondMicros)
			} else {
				addOutput("transfer %q", encoded)
			}
		}))
	default:
		addOutput("dead letter")
	}
}

// scriptStep is one input or assertion of a script. All times are in seconds.
type scriptStep func(*fixture)

func (f *fixture) runScript(script ...scriptStep) {
	for _, step := range script {
		step(f)
	}
}

// newRowEntry returns a retraction of the side's only row. Its version is its time.
func (f *fixture) newRowEntry(sideIndex int, second int64) *frame.Entry {
	side := f.plan.Rules[0].Sides[sideIndex]
	return &frame.Entry{
		Kind: frame.KindRow, ID: side.ID, Key: []byte(testKey), RowID: []byte("shop." + side.Name + "/1"),
		TimeMicros: second * secondMicros, Version: change.Version{uint64(second)},
	}
}

func (f *fixture) newUpsertEntry(sideIndex int, second int64, amount int) *frame.Entry {
	value, err := codec.ParseJSON(fmt.Append(nil, amount))
	require.NoError(f.t, err)
	entry := f.newRowEntry(sideIndex, second)
	entry.Flags, entry.After = frame.FlagLive, entry.After.AppendField("n", expr.FromDecoded(value))
	return entry
}

func upsertRow(sideIndex int, second int64, amount int) scriptStep {
	return func(f *fixture) { f.sendEntry(f.newUpsertEntry(sideIndex, second, amount)) }
}

func retractRow(sideIndex int, second int64) scriptStep {
	return func(f *fixture) { f.sendEntry(f.newRowEntry(sideIndex, second)) }
}

func sendFailedRow(sideIndex int, second int64) scriptStep {
	return func(f *fixture) {
		entry := f.newRowEntry(sideIndex, second)
		entry.Flags = frame.FlagEvaluationFailed
		f.sendEntry(entry)
	}
}

func truncateTable(sideIndex int, second int64) scriptStep {
	return func(f *fixture) {
		entry := f.newRowEntry(sideIndex, second)
		entry.Kind, entry.Key, entry.RowID = frame.KindTruncate, nil, []byte("shop."+f.plan.Rules[0].Sides[sideIndex].Name)
		f.sendEntry(entry)
	}
}

func advanceSideWatermark(sideIndex int, second int64) scriptStep {
	return func(f *fixture) {
		id := f.plan.Rules[0].Sides[sideIndex].GetWatermarkID()
		f.sendEntry(frame.Watermark{TimeMicros: second * secondMicros}.NewUpdate(id, 0, 1))
	}
}

func advanceWatermarks(second int64) scriptStep {
	return func(f *fixture) {
		f.runScript(advanceSideWatermark(orderSide, second), advanceSideWatermark(paymentSide, second))
	}
}

func (f *fixture) newRereadResponse(requestSecond, readSecond int64) frame.RereadResponse {
	return frame.RereadResponse{
		RevisionID: f.plan.Rules[0].ID, Key: []byte(testKey),
		RequestTimeMicros: f.rereadMicros[requestSecond], ReadTimeMicros: readSecond * secondMicros,
	}
}

// completeReread sends a response with one row for each of amounts, which is indexed by side.
func completeReread(requestSecond, readSecond int64, amounts ...int) scriptStep {
	return func(f *fixture) {
		response := f.newRereadResponse(requestSecond, readSecond)
		response.IsComplete = true
		for sideIndex, amount := range amounts {
			response.Rows = frame.AppendEntry(response.Rows, f.newUpsertEntry(sideIndex, 0, amount))
		}
		f.sendEntry(response.ToEntry())
	}
}

func failReread(requestSecond, readSecond int64) scriptStep {
	return func(f *fixture) {
		response := f.newRereadResponse(requestSecond, readSecond)
		response.Failure = frame.RereadUnavailable
		f.sendEntry(response.ToEntry())
	}
}

// expectVerdict asserts the key's verdict, and the outputs since the previous expectVerdict.
func expectVerdict(verdict Verdict, outputs ...string) scriptStep {
	return func(f *fixture) {
		if f.restartsAfterEntry {
			require.NoError(f.t, f.getMatcher().loadRules(f.t.Context()))
		}
		actual := f.getMatcher().InspectKeys(f.plan.Rules[0], []string{testKey})[testKey].Verdict
		require.Equal(f.t, outputs, f.outputs, "after %d records", f.nextOffset)
		require.Equal(f.t, verdict, actual, "after %d records", f.nextOffset)
		f.outputs = nil
	}
}
