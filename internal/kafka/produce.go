package kafka

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/bufferpool"
	"tallygate/internal/kafka/recordbatch"
)

const (
	// maxBatchBytes is below a broker's default max.message.bytes. Only a batch of one record exceeds it.
	maxBatchBytes   = 900 << 10
	maxRequestBytes = 32 << 20
	// MaxRecordBytes is the largest key plus value that a topic created by EnsureTopics accepts.
	MaxRecordBytes = 16 << 20
)

// Outbox holds the records to produce, in order for each partition.
type Outbox map[Partition][]Record

// Add appends record. If its TimeMillis is 0, Produce sets it to the send time.
func (o Outbox) Add(partition Partition, record Record) { o[partition] = append(o[partition], record) }

// AddKeyed appends a record to the partition of topic that PartitionForKey selects.
func (o Outbox) AddKeyed(topic Topic, key, value []byte) {
	index := PartitionForKey(key, cmp.Or(topic.ActivePartitionCount, topic.PartitionCount))
	o.Add(topic.Partition(index), Record{Key: key, Value: value})
}

// PartitionForKey returns the partition index of key. Stored state depends on it, so it must never change.
func PartitionForKey(key []byte, partitionCount int) int {
	return int(xxhash.Sum64(key) % uint64(partitionCount))
}

// Produce writes outbox with acks=all, and sets each record's Offset. A retry can duplicate a batch but cannot
// reorder, since each partition has one batch in flight.
func (c *Client) Produce(ctx context.Context, outbox Outbox) error {
	pending := maps.Clone(outbox)
	maps.DeleteFunc(pending, func(_ Partition, records []Record) bool { return len(records) == 0 })
	produce := func(ctx context.Context) error { return c.produceNextBatches(ctx, pending) }
	for len(pending) > 0 {
		if err := c.runWithRetries(ctx, "write to Kafka", produce); err != nil {
			return err
		}
	}
	return nil
}

// produceNextBatches sends one batch per partition, and removes the acknowledged records from pending.
func (c *Client) produceNextBatches(ctx context.Context, pending Outbox) error {
	partitionsByLeader, err := c.groupByLeader(ctx, slices.Collect(maps.Keys(pending)))
	var mu sync.Mutex
	var requests sync.WaitGroup
	for brokerID, partitions := range partitionsByLeader {
		mu.Lock()
		request, recordCounts, buffer := buildProduceRequest(pending, partitions)
		mu.Unlock()
		requests.Go(func() {
			response, requestErr := c.sendRequest(ctx, brokerID, request)
			mu.Lock()
			defer mu.Unlock()
			if requestErr == nil { // After a failure, the transport may still be reading buffer.
				produceBuffers.Put(buffer)
				requestErr = removeAcknowledged(pending, recordCounts, response.(*kmsg.ProduceResponse))
			}
			err = cmp.Or(requestErr, err)
		})
	}
	requests.Wait()
	return err
}

var produceBuffers bufferpool.Pool[[]byte]

// buildProduceRequest also returns the request's record count per partition, and the buffer that it points to.
func buildProduceRequest(pending Outbox, partitions []Partition) (*kmsg.ProduceRequest, map[Partition]int, []byte) {
	request := kmsg.NewPtrProduceRequest()
	request.Acks, request.TimeoutMillis = -1, int32(requestTimeout.Milliseconds()/2)
	recordCounts, nowMillis, buffer := map[Partition]int{}, time.Now().UnixMilli(), produceBuffers.Get()[:0]
	slices.SortFunc(partitions, ComparePartitions)
	for _, partition := range partitions {
		records, count, batchBytes := pending[partition], 0, 0
		for ; count < len(records); count++ {
			batchBytes += records[count].Size() + 32 // 32 bounds a record's framing.
			if batchBytes > maxBatchBytes && count > 0 {
				break
			}
			records[count].TimeMillis = cmp.Or(records[count].TimeMillis, nowMillis)
		}
		if len(request.Topics) == 0 || request.Topics[len(request.Topics)-1].Topic != partition.Topic {
			request.Topics = append(request.Topics, kmsg.ProduceRequestTopic{Topic: partition.Topic})
		}
		topic, start := &request.Topics[len(request.Topics)-1], len(buffer)
		buffer = recordbatch.Encode(buffer, recordbatch.Snappy, records[:count])
		topic.Partitions = append(topic.Partitions,
			kmsg.ProduceRequestTopicPartition{Partition: partition.Index, Records: buffer[start:]})
		recordCounts[partition] = count
		if len(buffer) > maxRequestBytes {
			break
		}
	}
	return request, recordCounts, buffer
}

func removeAcknowledged(pending Outbox, recordCounts map[Partition]int, response *kmsg.ProduceResponse) (err error) {
	for _, topic := range response.Topics {
		for _, result := range topic.Partitions {
			partition := Partition{topic.Topic, result.Partition}
			if result.ErrorCode != 0 {
				err = fmt.Errorf("%s: %w", partition, decodeErrorCode(result.ErrorCode))
				continue
			}
			for i := range recordCounts[partition] {
				pending[partition][i].Offset = result.BaseOffset + int64(i)
			}
			pending[partition] = pending[partition][recordCounts[partition]:]
			if len(pending[partition]) == 0 {
				delete(pending, partition)
			}
		}
	}
	return err
}

// GetLastSequence returns the sequence number of the last record that partition has accepted from an idempotent
// producer in epoch. isKnown is false if there is none.
func (c *Client) GetLastSequence(ctx context.Context, partition Partition, producerID int64, epoch int16) (
	sequence int32, isKnown bool, err error,
) {
	request := kmsg.NewPtrDescribeProducersRequest()
	request.Topics = []kmsg.DescribeProducersRequestTopic{{Topic: partition.Topic, Partitions: []int32{partition.Index}}}
	err = c.sendToLeader(ctx, "describe producers", partition, request, func(response kmsg.Response) error {
		topics := response.(*kmsg.DescribeProducersResponse).Topics
		if len(topics) != 1 || len(topics[0].Partitions) != 1 {
			return fmt.Errorf("the response has no entry for %s", partition)
		}
		for _, producer := range topics[0].Partitions[0].ActiveProducers {
			if producer.ProducerID == producerID && producer.ProducerEpoch == int32(epoch) {
				sequence, isKnown = producer.LastSequence, producer.LastSequence >= 0
			}
		}
		return decodeErrorCode(topics[0].Partitions[0].ErrorCode)
	})
	return sequence, isKnown, err
}
