package stages

import (
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/stages/checkpoint"
	"tallygate/state"
)

const (
	// A checkpoint reads the entire shard. It is due when the input since the previous one reaches both minInputBytes
	// and inputRatio times the shard's size, which bounds its share of the CPU time and the duration of a restore.
	minInputBytes = 64 << 20
	inputRatio    = 4
	// It is also due when the age of the oldest uncovered input record exceeds 1/retentionRatio of its retention.
	retentionRatio    = 3
	retentionCacheTTL = 30 * time.Second
	trimInterval      = time.Hour
)

// checkpointer schedules one task's checkpoints, and the deletion of the records that they supersede. It is nil for
// a stateless task.
type checkpointer struct {
	input kafka.Partition
	log   *checkpoint.Log
	// inputBytes counts the input since the last snapshot.
	inputBytes int64

	// While isJobRunning is set, only the background job may access the fields after it.
	isJobRunning atomic.Bool
	latest       checkpoint.Checkpoint
	// uncoveredSince is the timestamp of the first input record after latest, or zero if there was none. It is the
	// Unix epoch if Kafka has deleted that record.
	uncoveredSince time.Time
	nextTrimTime   time.Time
}

func (c *checkpointer) loadLatest(ctx context.Context, client *topics.Client) (err error) {
	if c.latest, err = c.log.FindLatest(ctx); err != nil {
		return rejoinIfOutOfRange(err)
	}
	ranges, err := client.GetRanges(ctx, []kafka.Partition{c.input})
	switch retained := ranges[c.input]; {
	case err != nil:
	case c.latest.Offset < retained.Start:
		c.uncoveredSince = time.Unix(0, 0)
	case c.latest.Offset < retained.End:
		uncovered := kafka.Range{Start: c.latest.Offset, End: retained.End}
		c.uncoveredSince, err = client.GetFirstRecordTime(ctx, c.input, uncovered)
	default:
		c.uncoveredSince = time.Time{}
	}
	return rejoinIfOutOfRange(err)
}

// startCheckpointIfDue starts a background job if task is active and needs a checkpoint or a trim of its input.
func (s *session) startCheckpointIfDue(ctx context.Context, task *assignedTask) error {
	c := task.checkpointer
	if c == nil || c.isJobRunning.Load() || task.hasPendingWork || task.commits == nil {
		return nil
	}
	inputs := s.stage.Inputs
	topic := inputs[slices.IndexFunc(inputs, func(input kafka.Topic) bool { return input.Name == c.input.Topic })]
	brokerRetention, err := s.getBrokerRetention(ctx, topic)
	if err != nil {
		return err
	}
	retention := topic.Retention
	if brokerRetention != kafka.Forever {
		retention = min(retention, brokerRetention)
	}
	var snapshot *state.Snapshot
	isDue, err := c.isDue(task.Task, retention)
	if isDue && err == nil {
		c.inputBytes = 0
		snapshot, err = task.shard.NewSnapshot()
	}
	if err != nil || !isDue && time.Now().Before(c.nextTrimTime) {
		return err
	}
	c.isJobRunning.Store(true)
	c.nextTrimTime = time.Now().Add(trimInterval)
	s.runInBackground(ctx, func() error {
		defer c.isJobRunning.Store(false)
		s.checkpointMutex.Lock() // One job at a time makes the memory use independent of the partition count.
		defer s.checkpointMutex.Unlock()
		if snapshot != nil {
			if err := errors.Join(c.log.Save(ctx, snapshot), snapshot.Close()); err != nil {
				return rejoinIfOutOfRange(err)
			}
		}
		if err := c.loadLatest(ctx, s.client); err != nil {
			return err
		}
		err := c.log.DeleteSuperseded(ctx, c.latest)
		if err == nil && brokerRetention == kafka.Forever {
			err = c.log.TrimInput(ctx, c.latest, time.Now().Add(-topic.Retention))
		}
		if err != nil && ctx.Err() == nil {
			s.log.Warn("cannot delete the records that a checkpoint supersedes; they use disk space until a retry succeeds",
				"partition", c.input, "error", err)
		}
		return nil
	})
	return nil
}

func (c *checkpointer) isDue(task *Task, retention time.Duration) (bool, error) {
	if task.position.Offset <= c.latest.Offset {
		return false, nil
	}
	if c.uncoveredSince.IsZero() {
		c.uncoveredSince = time.Now()
	}
	if time.Since(c.uncoveredSince) > retention/retentionRatio {
		return true, nil
	}
	if c.inputBytes < max(minInputBytes, inputRatio*c.latest.LiveBytes) {
		return false, nil
	}
	diskBytes, err := task.shard.EstimateDiskBytes()
	return c.inputBytes >= inputRatio*int64(diskBytes), err
}

type cachedRetention struct {
	retention  time.Duration
	expiryTime time.Time
}

// getBrokerRetention returns the retention.ms of input, which is unlimited unless an operator has set it. It removes
// the limit that format version 1 set on input, and any limit on the checkpoint topic.
func (s *session) getBrokerRetention(ctx context.Context, input kafka.Topic) (time.Duration, error) {
	if cached := s.retentionByTopic[input.Name]; time.Now().Before(cached.expiryTime) {
		return cached.retention, nil
	}
	retention, err := s.client.GetRetention(ctx, input.Name)
	if err != nil {
		return 0, err
	}
	unlimited := []kafka.Topic{topics.GetCheckpointTopic(input)}
	if retention == input.Retention {
		retention, unlimited = kafka.Forever, append(unlimited, input)
	}
	if err := s.client.ExtendRetention(ctx, unlimited...); err != nil {
		return 0, err
	}
	s.retentionByTopic[input.Name] = cachedRetention{retention, time.Now().Add(retentionCacheTTL)}
	return retention, nil
}
