package stages_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/stages"
)

var startTime = time.Unix(1_700_000_000, 0)

// taskFixture drives a stateless task without a broker.
type taskFixture struct {
	*testing.T
	task    *stages.Task
	process func(*stages.Batch, *stages.Output)
	// logs has the records of each partition.
	logs kafka.Outbox
}

// newTaskFixture returns a task that has run its initial empty step.
func newTaskFixture(t *testing.T, stage stages.Stage) *taskFixture {
	f := &taskFixture{T: t, logs: kafka.Outbox{}}
	stage.Inputs = []kafka.Topic{inputTopic}
	stage.NewProcessor = func(stages.TaskContext) (stages.Processor, error) {
		return processorFunc(func(in *stages.Batch, out *stages.Output) error {
			f.process(in, out)
			return nil
		}), nil
	}
	var err error
	f.task, err = stages.NewTask(&stage, topics.Catalog{}, stages.TaskContext{Partition: inputPartition}, nil)
	require.NoError(t, err)
	f.runStep(0, func(in *stages.Batch, _ *stages.Output) { require.Empty(t, in.Records) })
	return f
}

func (f *taskFixture) appendRecords(partition kafka.Partition, records []kafka.Record) {
	for i := range records {
		records[i].Offset = int64(len(f.logs[partition]))
		f.logs.Add(partition, records[i])
	}
}

// runStep fetches, calls process and produces its output, at startTime plus elapsed.
func (f *taskFixture) runStep(elapsed time.Duration, process func(*stages.Batch, *stages.Output)) {
	now := startTime.Add(elapsed)
	f.task.ListFetchOffsets(func(partition kafka.Partition, offset int64) {
		if end := int64(len(f.logs[partition])); offset >= 0 && offset < end {
			f.task.AddRecords(&kafka.FetchResult{
				Partition: partition, Records: f.logs[partition][offset:],
				NextOffset: end, HighWatermark: end, LastStableOffset: end, RequestTime: now,
			})
		}
	})
	f.process = process
	outbox, err := f.task.RunStep(f.Context(), now)
	require.NoError(f, err)
	for partition, records := range outbox {
		f.appendRecords(partition, records)
	}
	require.NoError(f, f.task.CompleteStep(outbox))
}

func TestBatchLimit(t *testing.T) {
	for name, test := range map[string]struct {
		stage         stages.Stage
		expectedCount int
	}{
		"unlimited":          {stages.Stage{FramedInput: true}, 20},
		"MaxBatchRecords":    {stages.Stage{MaxBatchRecords: 3}, 3},
		"rate limit":         {stages.Stage{Control: stages.Control{Rate: 500}}, 6},
		"both limits":        {stages.Stage{Control: stages.Control{Rate: 500}, MaxBatchRecords: 3}, 3},
		"rate limit, frames": {stages.Stage{Control: stages.Control{Rate: 500}, FramedInput: true}, 1},
	} {
		f := newTaskFixture(t, test.stage)
		f.appendRecords(inputPartition, make([]kafka.Record, 20))
		f.runStep(0, func(in *stages.Batch, _ *stages.Output) { require.Len(t, in.Records, test.expectedCount, name) })
	}
}

func TestCaughtUpTimeIsTheFetchTimeOfTheConsumedHighWatermark(t *testing.T) {
	f := newTaskFixture(t, stages.Stage{MaxBatchRecords: 1})
	f.appendRecords(inputPartition, make([]kafka.Record, 2))
	for step, expected := range []time.Time{{}, startTime, {}} {
		f.runStep(time.Duration(step)*time.Second, func(in *stages.Batch, _ *stages.Output) {
			require.Equal(t, expected, in.CaughtUpTime, "step %d", step)
		})
	}
}

func TestCommitExcludesUnprocessedRecordsAndWaitsForPendingWork(t *testing.T) {
	f := newTaskFixture(t, stages.Stage{Generation: 7})
	f.appendRecords(inputPartition, make([]kafka.Record, 3))
	f.runStep(0, func(_ *stages.Batch, out *stages.Output) {
		out.UnprocessedCount, out.HasPendingWork, out.CommitMetadata = 1, true, "two records"
	})
	require.Equal(t, kafka.Commit{Metadata: "7 "}, f.task.GetCommits()[inputPartition])

	f.runStep(0, func(in *stages.Batch, _ *stages.Output) { require.Empty(t, in.Records) })
	require.Equal(t, kafka.Commit{Offset: 2, Metadata: "7 two records"}, f.task.GetCommits()[inputPartition])

	f.runStep(0, func(in *stages.Batch, _ *stages.Output) { require.Equal(t, f.logs[inputPartition][2:], in.Records) })
}

func TestOrderingKeyIsPendingUntilItsRetriesAreDue(t *testing.T) {
	f := newTaskFixture(t, stages.Stage{RetryDelays: []time.Duration{time.Minute}})
	f.runStep(0, func(_ *stages.Batch, out *stages.Output) {
		require.True(t, out.ScheduleRetry(stages.Retry{OrderingKey: 1, EventTime: 10}))
		require.False(t, out.ScheduleRetry(stages.Retry{AttemptCount: 1}), "RetryDelays is exhausted")
	})
	f.runStep(time.Second, func(_ *stages.Batch, out *stages.Output) {
		require.False(t, out.EnqueueBehindPending(stages.Retry{OrderingKey: 2, EventTime: 20}), "another key")
		require.False(t, out.EnqueueBehindPending(stages.Retry{OrderingKey: 1, EventTime: 10}), "not later")
		require.True(t, out.EnqueueBehindPending(stages.Retry{OrderingKey: 1, EventTime: 20}))
	})
	require.Equal(t, startTime.Add(time.Minute), f.task.GetNextRetryTime())
	for _, step := range []struct {
		elapsed         time.Duration
		expectedRetries []stages.Retry
		expectedPending string
	}{
		{59 * time.Second, nil, "10 true"},
		{60 * time.Second, []stages.Retry{{AttemptCount: 1, OrderingKey: 1, EventTime: 10}}, "20 true"},
		{61 * time.Second, []stages.Retry{{OrderingKey: 1, EventTime: 20}}, "0 false"},
	} {
		f.runStep(step.elapsed, func(in *stages.Batch, out *stages.Output) {
			require.Equal(t, step.expectedRetries, in.Retries)
			require.Equal(t, step.expectedPending, fmt.Sprint(out.GetEarliestPendingTime(1)))
		})
	}
}

func TestReadCommitMetadata(t *testing.T) {
	for _, test := range []struct {
		metadata                           string
		expectedGeneration                 int64
		expectedProcessor, expectedLineage string
	}{
		{"", 0, "", `^0 $`},
		{"7 two words", 7, "two words", `^0 $`},
		{`7/2/{"incarnation":3} moved`, 7, stages.MetadataStateExported, `^0/2/\{.*"incarnation":3.*\} $`},
	} {
		commit := kafka.Commit{Metadata: test.metadata}
		generation, processorMetadata := stages.ReadCommitMetadata(commit)
		require.Equal(t, test.expectedGeneration, generation)
		require.Equal(t, test.expectedProcessor, processorMetadata)
		require.Regexp(t, test.expectedLineage, stages.ExtractLineageMetadata(commit))
	}
}
