package stages

import (
	"context"
	"errors"
	"time"

	"tallygate/internal/kafka"
	"tallygate/state"
)

// Processor is a stage's logic for one partition.
type Processor interface {
	// Process runs one step. It is also called with an empty batch: first, and then after each Stage.PollTimeout.
	// An error stops the stage, so an invalid record must become a dead letter instead.
	Process(ctx context.Context, in *Batch, out *Output) error
}

// ErrStaleGeneration is what a Processor returns for input from a later plan generation than its own. The runner
// then reloads the plan and restarts the session.
var ErrStaleGeneration = errors.New("the input requires a later plan generation than the task has")

// TaskContext describes the partition that a Processor is assigned.
type TaskContext struct {
	kafka.Partition
	// PartitionCount is that of the partition's topic.
	PartitionCount int
	// State is nil unless Stage.Stateful is set. The task commits it after each step.
	State *state.Shard
	// CommitMetadata is the last Output.CommitMetadata that was committed.
	CommitMetadata string
	// Incarnation counts the recreations and truncations of an external partition. Offsets are unique only within
	// one incarnation.
	Incarnation int64
}

// Batch is the input of one step.
type Batch struct {
	Records []kafka.Record
	// Retries are the records of the delay topics whose delay has elapsed.
	Retries []Retry
	// NextOffset is the first offset after Records.
	NextOffset int64
	// Now is the processing time. State must not depend on it.
	Now time.Time
	// CaughtUpTime, unless zero, is a time at which the partition had no record at or after NextOffset.
	CaughtUpTime time.Time
	// Restoring means that the output will be discarded, so the processor only needs to update its state.
	Restoring bool
}

// Outcome indexes Output.Counts.
type Outcome int

// Each input is counted as OutcomeRead, or as OutcomeResumed if it comes from a delay topic, and then as exactly one
// of the other four.
const (
	OutcomeRead Outcome = iota
	OutcomeResumed
	OutcomePassed
	OutcomeFiltered
	OutcomeDelayed
	OutcomeDead
	outcomeCount
)

var outcomeLabels = [outcomeCount]string{"read", "resumed", "passed", "filtered", "delayed", "dead"}

// Output collects the results of one step. Records that are added to it must not be modified until the next step.
type Output struct {
	kafka.Outbox
	Counts [outcomeCount]int
	// HasPendingWork requests another step with an empty batch, so that long work can be split into bounded steps.
	HasPendingWork bool
	// UnprocessedCount is the number of records at the end of Batch.Records that must be delivered again.
	UnprocessedCount int
	// Finished stops the fetching of records.
	Finished bool
	// CommitMetadata is a short string that is committed with the offset. It keeps its value between steps.
	CommitMetadata string
	// Status, if set, is written to the status topic under the key "NAME/PARTITION", at most once per second.
	Status any

	task *Task
	now  time.Time
	// earliestRetries is keyed by Retry.OrderingKey. It covers this step's retries, which have no offsets yet.
	earliestRetries map[uint64]pendingRetry
}
