package stages

import (
	"context"
	"fmt"
	"slices"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sync/errgroup"

	"tallygate/internal/kafka"
	"tallygate/stages/checkpoint"
	"tallygate/state"
)

const maxConcurrentRecoveries = 8

// recoverTasks sends a task for each assigned partition to s.recoveredTasks as soon as it is ready, so a long restore
// delays no other partition.
func (s *session) recoverTasks(ctx context.Context) error {
	inputs, err := s.listPartitions(ctx)
	if err != nil {
		return err
	}
	partitionCounts := map[string]int{}
	for _, input := range inputs {
		partitionCounts[input.Topic]++
	}
	var partitions []kafka.Partition
	for _, input := range s.assigned {
		if !slices.Contains(inputs, input) {
			return errRejoin // The group leader has a different plan, or newer metadata.
		}
		partitions = append(partitions, s.stage.ListTaskPartitions(input)...)
	}
	err = s.resolveOffsets(ctx, partitions)
	if err != nil || s.stage.Control.Paused {
		return err
	}
	recoveries, ctx := errgroup.WithContext(ctx)
	recoveries.SetLimit(maxConcurrentRecoveries)
	for i, input := range s.assigned {
		taskContext := TaskContext{Partition: input, PartitionCount: partitionCounts[input.Topic]}
		recoveries.Go(func() error { return s.recoverTask(ctx, taskContext, i >= len(s.membership.Active)) })
	}
	return recoveries.Wait()
}

func (s *session) recoverTask(ctx context.Context, taskContext TaskContext, isStandby bool) (err error) {
	task, input := new(assignedTask), taskContext.Partition
	if s.store != nil {
		taskContext.State = s.store.OpenShard(input.Topic, input.Index)
		defer func() {
			if err != nil {
				taskContext.State.Close()
			}
		}()
		task.checkpointer = &checkpointer{input: input, log: checkpoint.NewLog(s.client, input, s.isPositionInLog)}
		if err = s.restoreShard(ctx, taskContext.State, task.checkpointer); err != nil {
			return err
		}
	}
	if task.Task, err = NewTask(s.stage, s.client.Topics, taskContext, s.startCommits); err != nil {
		return err
	}
	task.isStandby = isStandby
	if !isStandby {
		for _, tier := range task.tiers {
			track := func(records []kafka.Record, _ int64) error { return tier.trackPending(records) }
			endOffset := s.startRanges[tier.Partition].End
			if err = s.client.ScanBatches(ctx, tier.Partition, tier.nextOffset, endOffset, track); err != nil {
				return err
			}
		}
	}
	s.recoveredTasks <- task
	return nil
}

// restoreShard leaves shard at a position from which Kafka retains every record. In order of preference it keeps the
// local state, restores the latest checkpoint, or starts empty. It returns an error if none of these is possible.
func (s *session) restoreShard(ctx context.Context, shard *state.Shard, c *checkpointer) error {
	if err := c.loadLatest(ctx, s.client); err != nil {
		return err
	}
	local, retained := shard.GetPosition(), s.startRanges[c.input]
	if err := shard.Err(); err != nil {
		return err
	}
	isInLog, err := s.isPositionInLog(ctx, c.input, local, retained)
	if err != nil {
		return err
	}
	if !isInLog {
		return fmt.Errorf("the state in %s is at offset %d of %s, which does not match Kafka's log: the topic was "+
			"recreated or truncated, or this is another cluster. To rebuild from the current log, delete that directory",
			s.store.Directory, local.Offset, c.input)
	}
	// Local state that is ahead of the committed offset and predates the last repartition is discarded, because a
	// zombie worker may have written its outputs to the retired topic.
	mayLackOutputs := local.Generation < s.stage.OutputGeneration && local.Offset > s.startCommits[c.input].Offset
	switch {
	case local.Offset > 0 && local.Offset >= retained.Start && !mayLackOutputs:
		return nil
	case c.latest.Offset > 0 && c.latest.Offset >= retained.Start:
		s.log.Info("restoring a checkpoint", "partition", c.input, "offset", c.latest.Offset)
		return rejoinIfOutOfRange(c.log.Restore(ctx, c.latest, shard))
	case retained.Start > 0: // The local state is left intact, since it may be the only copy.
		return fmt.Errorf("the state of %s cannot be rebuilt: Kafka has deleted the records before offset %d, and no "+
			"checkpoint covers them. Use a state directory that has the state, or start with a new kafka.prefix",
			c.input, retained.Start)
	}
	shard.DeletePrefix(nil) // It may have part of an interrupted restore.
	return shard.Commit()
}

// isPositionInLog reports whether position is consistent with the current log of input. A position whose last record
// Kafka has deleted cannot be verified, and is accepted.
func (s *session) isPositionInLog(
	ctx context.Context, input kafka.Partition, position state.Position, retained kafka.Range,
) (matches bool, err error) {
	if position.Offset <= retained.Start || position.Offset > retained.End {
		return position.Offset <= retained.End, nil
	}
	err = s.client.ScanPartition(ctx, input, position.Offset-1, position.Offset, func(record *kafka.Record) error {
		matches = computeFingerprint(record) == position.Fingerprint
		return nil
	})
	return matches, err
}

func computeFingerprint(record *kafka.Record) uint64 {
	return xxhash.Sum64(record.Value[:min(len(record.Value), 256)]) ^ uint64(record.TimeMillis)
}
