// Package checkpoint stores incremental copies of a shard in a Kafka partition.
//
// A checkpoint is a base run and a few delta runs, committed by a manifest. A delta is computed by merging the
// previous checkpoint's runs from Kafka and comparing them with a snapshot of the shard. The shard therefore tracks
// no dirty keys, and any replica can extend any checkpoint, although replicas differ in how they chunk their queues.
//
// Writers are not fenced. A manifest is valid only if no other writer's manifest lies between its start offset and
// itself. Each valid checkpoint is thus ordered after all earlier ones: its position is higher, and it refers to
// no record before its predecessor's base. That makes it safe for any process, however stale, to delete the records
// that a valid checkpoint has superseded.
package checkpoint

import (
	"context"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/state"
)

const defaultPartBytes = 512 << 10

// Client is the subset of *topics.Client that a Log uses.
type Client interface {
	GetRanges(context.Context, []kafka.Partition) (kafka.Ranges, error)
	GetRangesSince(context.Context, []kafka.Partition, time.Time) (kafka.Ranges, error)
	ScanPartition(ctx context.Context, p kafka.Partition, from, to int64, visit func(*kafka.Record) error) error
	Produce(ctx context.Context, outbox kafka.Outbox) error
	DeleteRecords(ctx context.Context, p kafka.Partition, before int64) error
}

// PositionCheck reports whether a position belongs to the current incarnation of input.
type PositionCheck func(_ context.Context, input kafka.Partition, _ state.Position, retained kafka.Range) (bool, error)

// Log is the checkpoint partition of one input partition. It caches nothing, and is safe for concurrent use.
type Log struct {
	client           Client
	input, partition kafka.Partition
	checkPosition    PositionCheck
	partBytes        int
}

// NewLog returns the checkpoint log of input. It ignores checkpoints whose position fails checkPosition.
func NewLog(client Client, input kafka.Partition, checkPosition PositionCheck) *Log {
	partition := topics.GetCheckpointTopic(kafka.Topic{Name: input.Topic}).Partition(int(input.Index))
	return &Log{client, input, partition, checkPosition, defaultPartBytes}
}

// FindLatest returns the latest valid checkpoint, or the zero value.
func (l *Log) FindLatest(ctx context.Context) (Checkpoint, error) {
	latest, _, err := l.findLatest(ctx)
	return latest, err
}

// findLatest searches backwards. It also returns the range of the checkpoint partition that it searched.
func (l *Log) findLatest(ctx context.Context) (latest Checkpoint, retained kafka.Range, err error) {
	if retained, err = l.getRange(ctx, l.partition); err != nil {
		return latest, retained, err
	}
	// The input's range is read second, so that it includes the position of every manifest in retained.
	inputRange, err := l.getRange(ctx, l.input)
	var candidate header
	end := retained.End
	for err == nil && end > retained.Start && (latest.runs == nil || end > candidate.startOffset) {
		offset := end - 1
		end = offset
		err = l.client.ScanPartition(ctx, l.partition, offset, offset+1, func(record *kafka.Record) error {
			h, decoded, err := decodeRecord(record)
			if err != nil {
				return err
			}
			if h.startOffset+h.index == offset { // No other writer's record is interleaved with this run.
				end = h.startOffset
			}
			if !h.isManifest || h.runID == candidate.runID {
				return nil
			}
			candidate, latest = h, Checkpoint{}
			if decoded.runs[0].startOffset < retained.Start {
				return nil
			}
			isValid, err := l.checkPosition(ctx, l.input, decoded.Position, inputRange)
			if isValid {
				latest = decoded
				latest.storedBytes += (retained.End - offset - 1) * int64(l.partBytes) // Abandoned runs.
			}
			return err
		})
	}
	return latest, retained, err
}

func (l *Log) getRange(ctx context.Context, p kafka.Partition) (kafka.Range, error) {
	ranges, err := l.client.GetRanges(ctx, []kafka.Partition{p})
	return ranges[p], err
}

// DeleteSuperseded deletes the records before the base of c, which FindLatest returned.
func (l *Log) DeleteSuperseded(ctx context.Context, c Checkpoint) error {
	retained, err := l.getRange(ctx, l.partition)
	if err != nil || c.runs == nil || c.runs[0].startOffset <= retained.Start {
		return err
	}
	return l.client.DeleteRecords(ctx, l.partition, c.runs[0].startOffset)
}

// TrimInput deletes the input records that are older than cutoff and covered by c, which FindLatest returned.
func (l *Log) TrimInput(ctx context.Context, c Checkpoint, cutoff time.Time) error {
	retained, err := l.getRange(ctx, l.input)
	if err != nil || c.Offset <= retained.Start {
		return err
	}
	recent, err := l.client.GetRangesSince(ctx, []kafka.Partition{l.input}, cutoff)
	if endOffset := min(c.Offset, recent[l.input].Start); err == nil && endOffset > retained.Start {
		return l.client.DeleteRecords(ctx, l.input, endOffset)
	}
	return err
}
