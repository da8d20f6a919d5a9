package filter

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/frame"
)

var payPartition = kafka.Partition{Topic: "pay"}

func newTopicPlan(t *testing.T, sourceOptions string) *plan.Plan {
	return newPlan(t, "topic: pay, "+sourceOptions, "key: row.no")
}

func newPayProcessor(p *plan.Plan, commitMetadata string, incarnation int64) *topicProcessor {
	return newTopicProcessor(newChangeFilter(p, Options{}), stages.TaskContext{
		Partition: payPartition, PartitionCount: 1, CommitMetadata: commitMetadata, Incarnation: incarnation,
	})
}

type stepOutput struct {
	changes, watermarks []frame.Entry
	commitMetadata      string
}

func runStep(t *testing.T, processor stages.Processor, in stages.Batch) (output stepOutput) {
	out := stages.Output{Outbox: kafka.Outbox{}}
	require.NoError(t, processor.Process(t.Context(), &in, &out))
	for _, records := range out.Outbox {
		for _, entry := range decodeEntries(t, records) {
			if entry.Kind == frame.KindWatermark {
				output.watermarks = append(output.watermarks, entry)
			} else {
				output.changes = append(output.changes, entry)
			}
		}
	}
	slices.SortFunc(output.changes, func(a, b frame.Entry) int { return a.Version.Compare(b.Version) })
	output.commitMetadata = out.CommitMetadata
	return output
}

func newRecord(offset, timestampSeconds int64, value string) kafka.Record {
	return kafka.Record{Offset: offset, TimeMillis: timestampSeconds * 1000, Key: []byte(`{"id":1}`), Value: []byte(value)}
}

func newDebeziumRecord(offset, timestampSeconds int64, op string, commitSeconds int64) kafka.Record {
	value := fmt.Sprintf(`{"op":%q,"after":{"id":1,"no":"A"},"source":{"ts_ms":%d}}`, op, commitSeconds*1000)
	return newRecord(offset, timestampSeconds, value)
}

func newBatch(nowSeconds int64, records ...kafka.Record) stages.Batch {
	return stages.Batch{Now: time.Unix(nowSeconds, 0), Records: records}
}

func newCaughtUpBatch(nowSeconds int64, records ...kafka.Record) stages.Batch {
	return stages.Batch{Now: time.Unix(nowSeconds, 0), CaughtUpTime: time.Unix(nowSeconds, 0), Records: records}
}

func TestPlainTopicWatermark(t *testing.T) {
	const row = `{"no":"A"}`
	processor := newPayProcessor(newTopicPlan(t, "format: json"), "", 0)
	for _, step := range []struct {
		name            string
		batch           stages.Batch
		expectedSeconds []int64
	}{
		{"the first block of a backlog", newBatch(1000, newRecord(0, 900, row), newRecord(1, 100, row)), nil},
		{"the next block emits the first one's minimum", newBatch(1000, newRecord(1024, 50, row)), []int64{100}},
		{"an earlier minimum is not emitted", newBatch(1000, newRecord(2048, 200, row)), nil},
		{"a caught-up partition emits the fetch time", newCaughtUpBatch(1000), []int64{1000}},
		{"an unchanged watermark is not repeated", newCaughtUpBatch(1000), nil},
	} {
		var actualSeconds []int64
		for _, update := range runStep(t, processor, step.batch).watermarks {
			actualSeconds = append(actualSeconds, update.TimeMicros/second)
		}
		require.Equal(t, step.expectedSeconds, actualSeconds, step.name)
	}
}

func TestCapturerChangesUseCommitTimesAndRecordTimeVersions(t *testing.T) {
	p := newTopicPlan(t, "format: debezium")
	processor := newPayProcessor(p, fmt.Sprint(int64(900*second)), 0)
	first := runStep(t, processor, newBatch(2000, newDebeziumRecord(7, 1000, "c", 100)))
	require.EqualValues(t, 100*second, first.changes[0].TimeMicros)
	require.Equal(t, change.Version{1000 * second, 7<<20 + 1}, first.changes[0].Version)

	processor = newPayProcessor(p, first.commitMetadata, 0)
	afterRestart := runStep(t, processor, newBatch(2000, newDebeziumRecord(8, 999, "c", 40))).changes[0]
	require.EqualValues(t, 100*second, afterRestart.TimeMicros, "commit times are monotonic within a partition")
	require.Positive(t, afterRestart.Version.Compare(first.changes[0].Version))
}

func TestCapturerWatermarkWaitsForALogEndFetchedAfterTheObservation(t *testing.T) {
	p := newTopicPlan(t, "format: debezium")
	processor := newPayProcessor(p, "", 0)
	require.Empty(t, runStep(t, processor, newCaughtUpBatch(999)).watermarks, "there is no observation yet")

	processor.capturers[p.Sources[0].ID].addObservation(observation{500 * second, time.Unix(1000, 0)})
	require.Empty(t, runStep(t, processor, newCaughtUpBatch(1000)).watermarks)
	require.Empty(t, runStep(t, processor, newBatch(1010, newDebeziumRecord(0, 400, "c", 400))).watermarks)
	watermarks := runStep(t, processor, newCaughtUpBatch(1011)).watermarks
	require.Len(t, watermarks, 1)
	require.EqualValues(t, 500*second, watermarks[0].TimeMicros)
	require.Empty(t, runStep(t, processor, newCaughtUpBatch(1012)).watermarks)
}

func TestSnapshotRowsBlockTheWatermarkAcrossARestart(t *testing.T) {
	p := newTopicPlan(t, "format: debezium, max_delay: 10s")
	snapshot := newCaughtUpBatch(1008, newDebeziumRecord(0, 100, "r", 99), newDebeziumRecord(1, 1000, "r", 99))
	during := runStep(t, newPayProcessor(p, "", 0), snapshot)
	require.Empty(t, during.watermarks)

	after := runStep(t, newPayProcessor(p, during.commitMetadata, 0), newCaughtUpBatch(1012))
	expected := frame.Watermark{TimeMicros: 1002 * second, CompleteFromMicros: 1000 * second}
	require.Len(t, after.watermarks, 1)
	require.Equal(t, expected.NewUpdate(p.Sources[0].ID, 0, 1).Append(nil), after.watermarks[0].Append(nil))
}

func TestBackfillOfAFutureTimestampDoesNotSupersedeLaterLiveChanges(t *testing.T) {
	p := newTopicPlan(t, "id: row.id")
	records := []kafka.Record{newRecord(0, 1600, `{"id":2,"no":"future"}`), newRecord(1, 1000, `{"id":1,"no":"old"}`)}
	live := newPayProcessor(p, "", 0)
	commitMetadata := runStep(t, live, newBatch(1000, records...)).commitMetadata
	later := runStep(t, live, newBatch(1010, newRecord(2, 1010, `{"id":1,"no":"new"}`))).changes[0]

	for _, nowSeconds := range []int64{1020, 2000} {
		backfill := newPayProcessor(p, "", 0)
		backfill.timeLimitMicros = getMaxLiveTimeMicros(stages.OffsetRange{CommitMetadata: "3 " + commitMetadata})
		entries := runStep(t, backfill, newBatch(nowSeconds, records...)).changes
		require.Len(t, entries, 2)
		for _, entry := range entries {
			require.Negative(t, entry.Version.Compare(later.Version))
			require.EqualValues(t, 1000*second, entry.TimeMicros)
		}
	}
}

func TestNewIncarnationHasNewRowIDsAndHigherVersions(t *testing.T) {
	p := newTopicPlan(t, "format: json")
	record := newRecord(7, 1000, `{"no":"A"}`)
	before := runStep(t, newPayProcessor(p, "", 0), newBatch(2000, record, newRecord(8, 1000, `{"no":"A"}`)))
	after := runStep(t, newPayProcessor(p, before.commitMetadata, 1), newBatch(2000, record)).changes[0]
	require.Equal(t, []string{"pay/0@7", "pay/0@7~1"}, []string{string(before.changes[0].RowID), string(after.RowID)})
	require.Equal(t, "pay/0@7", frame.ExpandPosition(after.Position, "pay"))
	require.Positive(t, after.Version.Compare(before.changes[1].Version))

	input := newRedriveInput(&record, recordOrigin{
		Partition: payPartition, Incarnation: 1, Offset: 7, TimeMicros: 1000 * second, MaxTimeMicros: 1000 * second,
	}, p.Topics.Changes.Partition(0))
	redriven := filterChangesRecord(t, p, kafka.Record{Key: input.Key, Value: input.Value, Headers: input.Headers})
	require.Equal(t, after.RowID, redriven.entries[0].RowID)
	require.Equal(t, after.Version, redriven.entries[0].Version)
}

func TestGetHeartbeatTopic(t *testing.T) {
	for _, test := range []struct {
		source              config.Source
		connector, expected string
	}{
		{config.Source{Format: "debezium", Topic: "payments"}, "eu", "__debezium-heartbeat.eu"},
		{config.Source{Format: "debezium", Topic: "cdc.eu.shop.pay"}, "", "__debezium-heartbeat.cdc.eu"},
		{config.Source{Format: "debezium", Topic: "eu.shop.pay", Heartbeat: "heartbeats"}, "eu", "heartbeats"},
		{config.Source{Format: "canal", Topic: "eu.shop.pay"}, "", ""},
	} {
		require.Equal(t, test.expected, getHeartbeatTopic(&test.source, test.connector))
	}
}
