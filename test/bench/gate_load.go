package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"
	"golang.org/x/sync/errgroup"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/test/servers"
)

const (
	// usageBatchBytes and maxInFlightRequests are the Java client's defaults for batch.size and
	// max.in.flight.requests.per.connection.
	usageBatchBytes     = 16 << 10
	maxInFlightRequests = 5
	producerCount       = 4
	// usagePoolBytes is the size of the pre-encoded input, which is sent cyclically.
	usagePoolBytes = 32 << 20

	pacedRate     = 12_000
	pacedInterval = time.Millisecond
)

// usageRecords describes the records of a gate workload.
type usageRecords struct {
	recordBytes int
	codec       recordbatch.Codec
	// One record in recordsPerViolation violates a rule.
	recordsPerViolation int
	seed                uint64
}

// usageBatch is a pre-encoded batch, so that every side gets the same bytes and the load generator uses little CPU.
type usageBatch struct {
	encoded                   []byte
	recordCount, invalidCount int
}

func (u usageRecords) generateValue(random *rand.Rand, isInvalid bool) []byte {
	choose := func(options ...string) string { return options[random.IntN(len(options))] }
	start, cents := 1_790_000_000+random.IntN(1e7), 1+random.IntN(1e6)
	timestamp := start + 3600
	if isInvalid {
		timestamp = 0
	}
	value := fmt.Appendf(nil, `{"Id":"%016x%016x","Name":"Service %s","Timestamp":%d,"Start":%d,"End":%d,`+
		`"Cost":%d.%02d,"Currency":"%s","Quantity":%d,"Region":"%s",`+
		`"Resource":"projects/%06d/instances/vm-%08x","Billable":true,"Lines":[`,
		random.Uint64(), random.Uint64(), choose("A", "B", "C", "D"), timestamp, start, start+3600, cents/100,
		cents%100,
		choose("CNY", "USD", "EUR"), 1+random.IntN(5000), choose("cn-shanghai-1", "eu-central-1", "us-west-2"),
		random.IntN(1e6), random.Uint32())
	for separator := ""; len(value)+len(`]}`)+50 < u.recordBytes; separator = "," {
		value = fmt.Appendf(value, `%s{"Sku":"SKU-%08X","Meter":"%s","Units":%d,"Cents":%d}`, separator,
			random.Uint32(), choose("compute/core-hours", "storage/gigabyte-months", "network/egress"),
			random.IntN(1000), random.IntN(1e5))
	}
	return append(value, "]}"...)
}

func (u usageRecords) encodeBatches(recordsPerBatch int) (batches []usageBatch) {
	random, recordCount := rand.New(rand.NewPCG(u.seed, 0)), 0
	for range usagePoolBytes / (recordsPerBatch * u.recordBytes) {
		b, records := usageBatch{recordCount: recordsPerBatch}, make([]recordbatch.Record, recordsPerBatch)
		for i := range records {
			recordCount++
			isInvalid := recordCount%u.recordsPerViolation == 0
			if isInvalid {
				b.invalidCount++
			}
			records[i] = recordbatch.Record{TimeMillis: time.Now().UnixMilli(),
				Value: u.generateValue(random, isInvalid)}
		}
		b.encoded = recordbatch.Encode(nil, u.codec, records)
		batches = append(batches, b)
	}
	return batches
}

// usageLoad sends batches to a new topic, and counts their records.
type usageLoad struct {
	topic                     string
	batches                   []usageBatch
	producers                 []*kgo.Broker
	nextBatchIndex            atomic.Int64
	recordCount, invalidCount atomic.Int64
}

func connectLoad(t servers.T, address, topic string, batches []usageBatch) *usageLoad {
	load, versions := &usageLoad{topic: topic, batches: batches}, kversion.Stable()
	versions.SetMaxKeyVersion(kmsg.Produce.Int16(), 12) // This is the highest version that both proxies support.
	for range producerCount {
		client, err := kgo.NewClient(kgo.SeedBrokers(address), kgo.MaxVersions(versions))
		require.NoError(t, err)
		t.Cleanup(client.Close)
		load.producers = append(load.producers, client.Broker(1))
	}
	for _, producer := range load.producers { // Connect before the measurement starts.
		_, err := new(kmsg.ProduceRequest).RequestWith(context.Background(), producer)
		require.NoError(t, err)
	}
	return load
}

func (load *usageLoad) sendProduce(producer int, partitions []kmsg.ProduceRequestTopicPartition) error {
	request := &kmsg.ProduceRequest{Topics: []kmsg.ProduceRequestTopic{{Topic: load.topic, Partitions: partitions}}}
	response, err := request.RequestWith(context.Background(), load.producers[producer%len(load.producers)])
	if err != nil {
		return err
	}
	for _, partition := range response.Topics[0].Partitions {
		err = errors.Join(err, kerr.ErrorForCode(partition.ErrorCode))
	}
	return err
}

// sendBatches sends the next batchCount batches in one request, to partitions in round-robin order.
func (load *usageLoad) sendBatches(producer, batchCount int) error {
	var partitions []kmsg.ProduceRequestTopicPartition
	for i := int(load.nextBatchIndex.Add(int64(batchCount))) - batchCount; len(partitions) < batchCount; i++ {
		b := load.batches[i%len(load.batches)]
		partitions = append(partitions,
			kmsg.ProduceRequestTopicPartition{Partition: int32(i % partitionCount), Records: b.encoded})
		load.recordCount.Add(int64(b.recordCount))
		load.invalidCount.Add(int64(b.invalidCount))
	}
	return load.sendProduce(producer, partitions)
}

// sendUnthrottled sends about recordCount records as fast as they are acknowledged.
func (load *usageLoad) sendUnthrottled(t servers.T, recordCount int) {
	var senders errgroup.Group
	senders.SetLimit(producerCount * maxInFlightRequests)
	for i := range max(1, recordCount/(partitionCount*load.batches[0].recordCount)) {
		senders.Go(func() error { return load.sendBatches(i, partitionCount) })
	}
	require.NoError(t, senders.Wait())
}

// sendPaced is an open-loop load: it sends one batch per pacedInterval. It returns the latencies in ascending order.
func (load *usageLoad) sendPaced(t servers.T, recordCount int) []time.Duration {
	var senders errgroup.Group
	latencies, start := make([]time.Duration, max(1, recordCount/load.batches[0].recordCount)), time.Now()
	for i := range latencies {
		time.Sleep(time.Until(start.Add(time.Duration(i) * pacedInterval)))
		sendTime := time.Now()
		senders.Go(func() error {
			defer func() { latencies[i] = time.Since(sendTime) }()
			return load.sendBatches(i, 1)
		})
	}
	require.NoError(t, senders.Wait())
	slices.Sort(latencies)
	return latencies
}
