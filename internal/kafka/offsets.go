package kafka

import (
	"context"
	"errors"
	"fmt"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// The special timestamps of a ListOffsets request.
const earliestTimestamp, latestTimestamp = -2, -1

// Range is the offsets from Start up to, but not including, End.
type Range struct{ Start, End int64 }

type Ranges = map[Partition]Range

// GetRanges returns each partition's log start offset and last stable offset.
func (c *Client) GetRanges(ctx context.Context, partitions []Partition) (Ranges, error) {
	startOffsets, err := c.listOffsets(ctx, partitions, earliestTimestamp)
	if err != nil {
		return nil, err
	}
	endOffsets, err := c.listOffsets(ctx, partitions, latestTimestamp)
	ranges := Ranges{}
	for _, partition := range partitions {
		ranges[partition] = Range{startOffsets[partition], endOffsets[partition]}
	}
	return ranges, err
}

// GetRange is GetRanges for one partition. The range of a partition that does not exist is empty.
func (c *Client) GetRange(ctx context.Context, partition Partition) (Range, error) {
	existing, err := c.ListPartitions(ctx, partition.Topic)
	if err != nil || int(partition.Index) >= len(existing) {
		return Range{}, err
	}
	ranges, err := c.GetRanges(ctx, []Partition{partition})
	return ranges[partition], err
}

// GetRangesSince is GetRanges, with each range starting at the first record whose timestamp is not before since.
func (c *Client) GetRangesSince(ctx context.Context, partitions []Partition, since time.Time) (Ranges, error) {
	ranges, err := c.GetRanges(ctx, partitions)
	if err != nil || since.IsZero() {
		return ranges, err
	}
	startOffsets, err := c.listOffsets(ctx, partitions, max(since.UnixMilli(), 0))
	for partition, retained := range ranges {
		startOffset := startOffsets[partition]
		if startOffset < 0 { // All records are older.
			startOffset = retained.End
		}
		ranges[partition] = Range{min(max(retained.Start, startOffset), retained.End), retained.End}
	}
	return ranges, err
}

func (c *Client) listOffsets(ctx context.Context, partitions []Partition, timestamp int64) (map[Partition]int64, error) {
	offsets := map[Partition]int64{}
	err := c.callLeaders(ctx, "list offsets", partitions, func(ctx context.Context, brokerID int, led []Partition) error {
		request := kmsg.NewPtrListOffsetsRequest()
		request.IsolationLevel = readCommitted
		for topicName, indexes := range groupByTopic(led) {
			topic := kmsg.ListOffsetsRequestTopic{Topic: topicName}
			for _, index := range indexes {
				topic.Partitions = append(topic.Partitions, kmsg.ListOffsetsRequestTopicPartition{
					Partition: int32(index), CurrentLeaderEpoch: UnknownEpoch, Timestamp: timestamp,
				})
			}
			request.Topics = append(request.Topics, topic)
		}
		response, err := c.sendRequest(ctx, brokerID, request)
		if err != nil {
			return err
		}
		for _, topic := range response.(*kmsg.ListOffsetsResponse).Topics {
			for _, result := range topic.Partitions {
				if err := decodeErrorCode(result.ErrorCode); err != nil {
					return fmt.Errorf("%s: %w", topic.Topic, err)
				}
				offsets[Partition{topic.Topic, result.Partition}] = result.Offset
			}
		}
		return nil
	})
	return offsets, err
}

// GetEarliestRetainedTime returns a time after which partition has deleted no record: that of its oldest record, or
// now if it is empty. It is zero if the partition has deleted nothing, or does not exist.
func (c *Client) GetEarliestRetainedTime(ctx context.Context, partition Partition) (time.Time, error) {
	retained, err := c.GetRange(ctx, partition)
	if err != nil || retained.Start == 0 {
		return time.Time{}, err
	}
	return c.GetFirstRecordTime(ctx, partition, retained)
}

// GetFirstRecordTime returns the timestamp of the first record in offsets, or now if there is none.
func (c *Client) GetFirstRecordTime(ctx context.Context, partition Partition, offsets Range) (time.Time, error) {
	firstTime, errFound := time.Now(), errors.New("found")
	err := c.ScanPartition(ctx, partition, offsets.Start, offsets.End, func(record *Record) error {
		firstTime = time.UnixMilli(record.TimeMillis)
		return errFound
	})
	if errors.Is(err, errFound) || errors.Is(err, ErrOutOfRange) {
		err = nil
	}
	return firstTime, err
}

// DeleteRecords advances the log start offset of partition to beforeOffset, unless it is higher already.
func (c *Client) DeleteRecords(ctx context.Context, partition Partition, beforeOffset int64) error {
	request := kmsg.NewPtrDeleteRecordsRequest()
	request.Version = 1 // kafka-go does not negotiate this API. Brokers since 2.0 support version 1.
	request.Topics = []kmsg.DeleteRecordsRequestTopic{{
		Topic:      partition.Topic,
		Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Partition: partition.Index, Offset: beforeOffset}},
	}}
	operation := fmt.Sprintf("delete the records of %s before offset %d", partition, beforeOffset)
	err := c.sendToLeader(ctx, operation, partition, request, func(response kmsg.Response) (err error) {
		for _, topic := range response.(*kmsg.DeleteRecordsResponse).Topics {
			for _, result := range topic.Partitions {
				err = decodeErrorCode(result.ErrorCode)
			}
		}
		return err
	})
	if errors.Is(err, kafkago.OffsetOutOfRange) {
		if retained, rangeErr := c.GetRange(ctx, partition); rangeErr == nil && retained.Start >= beforeOffset {
			return nil
		}
	}
	return err
}
