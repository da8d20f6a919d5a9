package stages

import (
	"context"
	"math"
	"slices"
	"sort"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/state"
)

// fetchBuffer has the records of one partition that have been fetched but not processed.
type fetchBuffer struct {
	kafka.Partition
	records []kafka.Record
	// nextOffset is the first unprocessed offset, and fetchOffset is where the next fetch starts.
	nextOffset, fetchOffset int64
}

func (b *fetchBuffer) takeRecords(count int) []kafka.Record {
	taken := b.records[:count]
	b.records = b.records[count:]
	if len(b.records) > 0 {
		b.nextOffset = b.records[0].Offset
	} else {
		b.records, b.nextOffset = nil, b.fetchOffset
	}
	return taken
}

// observedLogEnd is the high watermark that a fetch sent at fetchTime returned. Once the task has consumed up to
// offset, Batch.CaughtUpTime is set to fetchTime.
type observedLogEnd struct {
	offset    int64
	fetchTime time.Time
	// hasOpenTransaction means that a transaction was open at fetchTime, so it may have more records after offset.
	hasOpenTransaction bool
}

// Task processes one input partition and its delay partitions. Its only I/O is on its shard, so the runner, dry runs
// and the simulation share it. The caller repeats: AddRecords, RunStep, produce the outbox, CompleteStep.
type Task struct {
	stage       *Stage
	catalog     topics.Catalog
	taskContext TaskContext
	processor   Processor
	input       fetchBuffer
	tiers       []*delayTier
	// lineage is nil unless the input is an external topic.
	lineage *topics.Lineage
	// shard is nil for a stateless stage.
	shard    *state.Shard
	position state.Position

	// committedOffset is the group's offset, before which all outputs are durable. A standby never passes it.
	committedOffset int64
	isStandby       bool
	logEnd          observedLogEnd
	// hasPendingWork starts as true, because the state may have work left from the previous owner's last step.
	hasPendingWork bool
	output         Output
	lastStepTime   time.Time
	// commits is nil until a step has ended at or after committedOffset with no pending work.
	commits kafka.Commits
}

// NewTask returns a task that resumes from its shard's position, or from commits if it is stateless. The caller must
// then pass every uncommitted record of its delay partitions to TrackPendingRetries.
func NewTask(stage *Stage, catalog topics.Catalog, taskContext TaskContext, commits kafka.Commits) (*Task, error) {
	partition := taskContext.Partition
	commit, offsetRange := commits[partition], stage.findOffsetRange(partition)
	_, taskContext.CommitMetadata = ReadCommitMetadata(commit)
	if offsetRange != nil {
		commit.Metadata = offsetRange.CommitMetadata
	}
	metadata, err := parseMetadata(commit.Metadata)
	if err != nil {
		return nil, err
	}
	if metadata.lineage != nil {
		taskContext.Incarnation = metadata.lineage.GetIncarnation(commit.Offset)
	}
	t := &Task{
		stage: stage, catalog: catalog, taskContext: taskContext, lineage: metadata.lineage, shard: taskContext.State,
		position: state.Position{Offset: commit.Offset}, committedOffset: commit.Offset, hasPendingWork: true,
	}
	t.output.CommitMetadata = taskContext.CommitMetadata
	t.output.Finished = offsetRange != nil && commit.Offset >= offsetRange.Until
	if t.shard != nil {
		t.position = t.shard.GetPosition()
	}
	t.input = fetchBuffer{Partition: partition, nextOffset: t.position.Offset, fetchOffset: t.position.Offset}
	for i, delayPartition := range stage.ListTaskPartitions(partition)[1:] {
		offset := commits[delayPartition].Offset
		tier := &delayTier{minima: map[uint64][]batchMinimum{}}
		tier.fetchBuffer = fetchBuffer{Partition: delayPartition, nextOffset: offset, fetchOffset: offset}
		if i < len(stage.RetryDelays) {
			tier.delay = stage.RetryDelays[i]
		}
		t.tiers = append(t.tiers, tier)
	}
	t.processor, err = stage.NewProcessor(taskContext)
	return t, err
}

// TrackPendingRetries registers records that are pending in partition, one of the task's delay partitions.
func (t *Task) TrackPendingRetries(partition kafka.Partition, records []kafka.Record) error {
	for _, tier := range t.tiers {
		if tier.Partition == partition {
			return tier.trackPending(records)
		}
	}
	return nil
}

func (t *Task) listBuffers() []*fetchBuffer {
	buffers := []*fetchBuffer{&t.input}
	for _, tier := range t.tiers {
		buffers = append(buffers, &tier.fetchBuffer)
	}
	return buffers
}

// ListFetchOffsets calls visit with the next offset to fetch from each of the task's partitions. The offset is -1 if
// the partition must not be fetched now.
func (t *Task) ListFetchOffsets(visit func(partition kafka.Partition, offset int64)) {
	for _, buffer := range t.listBuffers() {
		if len(buffer.records) > 0 || t.isStandby && buffer != &t.input || t.output.Finished {
			visit(buffer.Partition, -1)
		} else {
			visit(buffer.Partition, buffer.fetchOffset)
		}
	}
}

// AddRecords buffers the result of a fetch at an offset from ListFetchOffsets.
func (t *Task) AddRecords(result *kafka.FetchResult) {
	for _, buffer := range t.listBuffers() {
		if buffer.Partition == result.Partition {
			buffer.records, buffer.fetchOffset = result.Records, result.NextOffset
		}
	}
	switch {
	case result.Partition != t.input.Partition:
	case t.logEnd.fetchTime.IsZero():
		t.logEnd = observedLogEnd{result.HighWatermark, result.RequestTime, result.LastStableOffset < result.HighWatermark}
	case t.logEnd.hasOpenTransaction && result.LastStableOffset >= t.logEnd.offset:
		t.logEnd.offset, t.logEnd.hasOpenTransaction = result.HighWatermark, false
	}
}

func (t *Task) HasBufferedRecords() bool {
	return slices.ContainsFunc(t.listBuffers(), func(buffer *fetchBuffer) bool { return len(buffer.records) > 0 })
}

// IsRunnable reports whether a step can make progress without another fetch.
func (t *Task) IsRunnable() bool {
	return t.hasPendingWork || len(t.input.records) > 0 && (!t.isStandby || t.input.nextOffset < t.committedOffset)
}

// RunStep processes one batch, and returns the records to produce. The next call on t must be CompleteStep.
func (t *Task) RunStep(ctx context.Context, now time.Time) (kafka.Outbox, error) {
	buffered := t.input.records
	in, err := t.buildBatch(now)
	if err != nil {
		return nil, err
	}
	in.NextOffset, t.lastStepTime = t.input.nextOffset, now
	t.output = Output{Outbox: kafka.Outbox{}, CommitMetadata: t.output.CommitMetadata, task: t, now: now}
	err = t.processor.Process(ctx, in, &t.output)
	if t.shard != nil && t.shard.Err() != nil {
		err = t.shard.Err()
	}
	processedCount := len(in.Records) - t.output.UnprocessedCount
	if t.output.UnprocessedCount > 0 {
		t.input.records, t.input.nextOffset = buffered[processedCount:], buffered[processedCount].Offset
	}
	if in.Restoring {
		t.output = Output{CommitMetadata: t.output.CommitMetadata, HasPendingWork: t.output.HasPendingWork}
	}
	if processedCount > 0 && t.shard != nil {
		fingerprint := computeFingerprint(&in.Records[processedCount-1])
		t.position = state.Position{Offset: t.input.nextOffset, Fingerprint: fingerprint, Generation: t.stage.Generation}
		t.shard.SetPosition(t.position)
	}
	return t.output.Outbox, err
}

// buildBatch takes the next batch from the buffers. A batch never spans committedOffset.
func (t *Task) buildBatch(now time.Time) (*Batch, error) {
	in := &Batch{Now: now, Restoring: t.isStandby || t.input.nextOffset < t.committedOffset}
	if t.hasPendingWork {
		// The worker that committed this offset had already produced the outputs of the work that is pending at it.
		isAtCommit := t.shard != nil && t.committedOffset > 0 && t.input.nextOffset == t.committedOffset
		in.Restoring = in.Restoring || isAtCommit
		return in, nil
	}
	records := t.input.records
	limit, err := t.enterIncarnation(records)
	if err != nil {
		return nil, err
	}
	if in.Restoring {
		count := sort.Search(len(records), func(i int) bool { return records[i].Offset >= t.committedOffset })
		in.Records = t.input.takeRecords(count)
		return in, nil
	}
	limit = min(limit, t.stage.getBatchLimit())
	in.Records = t.input.takeRecords(min(len(records), limit))
	if t.input.nextOffset >= t.logEnd.offset {
		in.CaughtUpTime, t.logEnd.fetchTime = t.logEnd.fetchTime, time.Time{}
	}
	for _, tier := range t.tiers {
		if in.Retries, err = tier.appendDueRetries(in.Retries, now, limit); err != nil {
			return nil, err
		}
	}
	return in, nil
}

// enterIncarnation replaces the processor if records[0] starts a new incarnation. It returns the number of records
// in that incarnation, or math.MaxInt if the partition has only one.
func (t *Task) enterIncarnation(records []kafka.Record) (recordCount int, err error) {
	if t.lineage == nil || len(t.lineage.Truncations) == 0 || len(records) == 0 {
		return math.MaxInt, nil
	}
	incarnation := t.lineage.GetIncarnation(records[0].Offset)
	if incarnation != t.taskContext.Incarnation {
		t.taskContext.Incarnation, t.taskContext.CommitMetadata = incarnation, t.output.CommitMetadata
		t.processor, err = t.stage.NewProcessor(t.taskContext)
	}
	isLater := func(i int) bool { return t.lineage.GetIncarnation(records[i].Offset) > incarnation }
	return sort.Search(len(records), isLater), err
}

// CompleteStep commits the step's state writes. produced must have the step's output records, with the offsets that
// Kafka assigned to them.
func (t *Task) CompleteStep(produced kafka.Outbox) error {
	for _, tier := range t.tiers {
		if err := tier.trackPending(produced[tier.Partition]); err != nil {
			return err
		}
	}
	if t.shard != nil {
		if err := t.shard.Commit(); err != nil {
			return err
		}
	}
	t.output.Outbox, t.hasPendingWork = nil, t.output.HasPendingWork
	if t.hasPendingWork || t.isStandby || t.input.nextOffset < t.committedOffset {
		return nil
	}
	metadata := commitMetadata{t.stage.Generation, t.output.CommitMetadata, t.lineage}.String()
	t.commits = kafka.Commits{t.input.Partition: {Offset: t.input.nextOffset, Metadata: metadata}}
	for _, tier := range t.tiers {
		t.commits[tier.Partition] = kafka.Commit{Offset: tier.nextOffset}
	}
	return nil
}

// GetCommits returns the offsets that are safe to commit to the group.
func (t *Task) GetCommits() kafka.Commits { return t.commits }

// GetProcessor returns the processor of the current incarnation.
func (t *Task) GetProcessor() Processor { return t.processor }

// GetNextRetryTime returns the earliest due time of a buffered retry, or zero if there is none.
func (t *Task) GetNextRetryTime() (earliest time.Time) {
	for _, tier := range t.tiers {
		if len(tier.records) > 0 {
			dueTime := time.UnixMilli(tier.records[0].TimeMillis).Add(tier.delay)
			if earliest.IsZero() || dueTime.Before(earliest) {
				earliest = dueTime
			}
		}
	}
	return earliest
}
