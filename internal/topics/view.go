package topics

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/semaphore"

	"tallygate/internal/kafka"
)

// ErrTruncated means that a partition ends before the offset up to which a view has read it.
var ErrTruncated = errors.New("the topic was recreated or truncated")

// Cursor has, for each partition, the retained offsets that a view has applied.
type Cursor kafka.Ranges

// View is a value that is materialized from topics. It is safe for concurrent use.
type View[T any] struct {
	// lock is a semaphore because a caller must stop waiting when its context ends.
	lock   *semaphore.Weighted
	value  T
	cursor Cursor
}

func NewView[T any](initial T) *View[T] {
	return &View[T]{semaphore.NewWeighted(1), initial, Cursor{}}
}

// WithLock calls use with exclusive access to the view. use updates it by passing cursor to Client.CatchUp.
func (v *View[T]) WithLock(ctx context.Context, use func(value *T, cursor Cursor) error) error {
	if err := v.lock.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("an earlier request is still waiting for Kafka: %w", err)
	}
	defer v.lock.Release(1)
	return use(&v.value, v.cursor)
}

// CatchUp calls apply for each record of topic after cursor, and advances cursor past those that were applied. It
// skips the records before since, which may be zero. A topic that does not exist is empty.
func (c *Client) CatchUp(ctx context.Context, topic kafka.Topic, since time.Time, cursor Cursor, apply kafka.Visitor) error {
	partitions, err := c.ListPartitions(ctx, topic.Name)
	if err != nil {
		return err
	}
	ranges, err := c.GetRangesSince(ctx, partitions, since)
	if err != nil {
		return err
	}
	for _, partition := range partitions {
		retained, nextOffset := ranges[partition], cursor[partition].End
		if nextOffset > retained.End {
			return fmt.Errorf("%s ends at offset %d, and was read up to %d: %w", partition, retained.End, nextOffset, ErrTruncated)
		}
		nextOffset = max(nextOffset, retained.Start)
		err := c.ScanPartition(ctx, partition, nextOffset, retained.End, func(record *kafka.Record) error {
			err := apply(partition, record)
			if err == nil {
				nextOffset = record.Offset + 1
			}
			return err
		})
		cursor[partition] = kafka.Range{Start: retained.Start, End: nextOffset}
		if err != nil {
			return err
		}
	}
	return nil
}
