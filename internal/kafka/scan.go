package kafka

import (
	"context"
	"fmt"
	"time"

	"tallygate/internal/retry"
)

// Fetch makes one fetch of committed records from offset on. It does not wait for new records.
func (c *Client) Fetch(ctx context.Context, partition Partition, offset int64) (FetchResult, error) {
	return c.fetchPartition(ctx, position{partition, offset}, false)
}

// FetchUncommitted is Fetch, including the records of open and aborted transactions.
func (c *Client) FetchUncommitted(ctx context.Context, partition Partition, offset int64) (FetchResult, error) {
	return c.fetchPartition(ctx, position{partition, offset}, true)
}

func (c *Client) fetchPartition(ctx context.Context, from position, isUncommitted bool) (result FetchResult, err error) {
	fetch := func(ctx context.Context, brokerID int, _ []Partition) error {
		response := c.fetch(ctx, fetchRequest{
			brokerID: brokerID, positions: []position{from},
			maxPartitionBytes: defaultPartitionBytes, isUncommitted: isUncommitted,
		})
		if response.err != nil || len(response.results) != 1 {
			return response.err
		}
		result = response.results[0]
		return result.Err
	}
	err = c.callLeaders(ctx, "read from Kafka", []Partition{from.Partition}, fetch)
	return result, err
}

// ScanBatches calls visit with the committed records of each fetch, from offset from up to offset to. nextOffset is
// where a later scan resumes, and records can be empty. If the log ends before to, the error is ErrOutOfRange.
func (c *Client) ScanBatches(ctx context.Context, partition Partition, from, to int64,
	visit func(records []Record, nextOffset int64) error,
) error {
	for from < to {
		result, err := c.Fetch(ctx, partition, from)
		if err != nil {
			return err
		}
		records := result.Records
		for len(records) > 0 && records[len(records)-1].Offset >= to {
			records = records[:len(records)-1]
		}
		if result.NextOffset > from {
			from = min(result.NextOffset, to)
			err = visit(records, from)
		} else {
			err = c.waitForOffset(ctx, partition, result.HighWatermark, to)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// waitForOffset handles a fetch that made no progress. A new leader's high watermark can lag, and until it catches
// up the leader rejects ListOffsets. If ListOffsets succeeds with a lower offset, the log was truncated.
func (c *Client) waitForOffset(ctx context.Context, partition Partition, highWatermark, offset int64) error {
	endOffsets, err := c.listOffsets(ctx, []Partition{partition}, latestTimestamp)
	if err != nil {
		return err
	}
	if max(endOffsets[partition], highWatermark) < offset {
		return fmt.Errorf("%s ends at offset %d, before %d: %w", partition, highWatermark, offset, ErrOutOfRange)
	}
	return retry.Sleep(ctx, 50*time.Millisecond)
}

// ScanPartition is ScanBatches, one record at a time.
func (c *Client) ScanPartition(ctx context.Context, partition Partition, from, to int64, visit func(*Record) error) error {
	return c.ScanBatches(ctx, partition, from, to, func(records []Record, _ int64) error {
		for i := range records {
			if err := visit(&records[i]); err != nil {
				return err
			}
		}
		return nil
	})
}

// ScanPartitionSince visits the range that GetRangesSince returns. A partition that does not exist is empty.
func (c *Client) ScanPartitionSince(ctx context.Context, p Partition, since time.Time, visit func(*Record) error) error {
	if retained, err := c.GetRange(ctx, p); err != nil || retained.End == 0 {
		return err
	}
	ranges, err := c.GetRangesSince(ctx, []Partition{p}, since)
	if err != nil {
		return err
	}
	return c.ScanPartition(ctx, p, ranges[p].Start, ranges[p].End, visit)
}

// ScanTopic visits the committed records of a topic, one partition at a time. A topic that does not exist is empty.
func (c *Client) ScanTopic(ctx context.Context, topicName string, visit Visitor) error {
	return c.ScanTopicSince(ctx, topicName, time.Time{}, visit)
}

// ScanTopicSince is ScanTopic over the ranges that GetRangesSince returns.
func (c *Client) ScanTopicSince(ctx context.Context, topicName string, since time.Time, visit Visitor) error {
	partitions, err := c.ListPartitions(ctx, topicName)
	if err != nil {
		return err
	}
	ranges, err := c.GetRangesSince(ctx, partitions, since)
	for _, partition := range partitions {
		if err == nil {
			visitRecord := func(record *Record) error { return visit(partition, record) }
			err = c.ScanPartition(ctx, partition, ranges[partition].Start, ranges[partition].End, visitRecord)
		}
	}
	return err
}
