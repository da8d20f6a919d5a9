package main

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/test/servers"
)

const (
	stallDuration = 20 * time.Second
	// stalledFetchBytes is the Java client's fetch.max.bytes.
	stalledFetchBytes = 50 << 20
)

// benchGateMemory prints the gate's peak memory under stalled clients, and the latency of a concurrent producer.
func benchGateMemory(t servers.T, b *bench) {
	kafka := startBroker(t)
	batches := usageRecords{300, recordbatch.None, 1000, b.seed}.encodeBatches(3000)
	topic := newPrefix(t, kafka) + ".usage"
	kafka.CreateTopic(t, topic, partitionCount)
	backlog := connectLoad(t, kafka.GetBootstrapServers(), topic, batches)
	servers.WaitUntil(t, "every partition to have a leader", func() bool {
		return backlog.sendBatches(0, partitionCount) == nil
	})
	backlog.sendUnthrottled(t, 2*stalledFetchBytes/300)

	fmt.Println("\ngate-memory\nworkload                  connections  peak MB  writes  slowest write")
	for _, w := range []struct {
		name            string
		connectionCount int
		stall           func(net.Conn)
	}{
		{"stalled consumers", 200, newStalledConsumer(t, kafka, topic)},
		{"half-sent, 100 MiB", 80, newStalledProducer(100 << 20)},
		{"half-sent, 40 MiB", 80, newStalledProducer(40 << 20)},
		{"half-sent, 1 MB", 400, newStalledProducer(1_000_000)},
	} {
		b.runWorkload(t, w.name, func(t servers.T) {
			gate, connectionCount := startGate(t, kafka), cmp.Or(b.sizeFlag, w.connectionCount)
			producer := connectLoad(t, gate.address, topic, batches)
			for range connectionCount {
				conn, err := net.Dial("tcp", gate.address)
				require.NoError(t, err)
				t.Cleanup(func() { conn.Close() })
				go w.stall(conn)
			}
			writeCount, maxLatency := 0, time.Duration(0)
			for end := time.Now().Add(stallDuration); time.Now().Before(end); writeCount++ {
				start := time.Now()
				require.NoError(t, producer.sendBatches(0, 1))
				maxLatency = max(maxLatency, time.Since(start))
				time.Sleep(100 * time.Millisecond)
			}
			gate.verifyLoad(t, producer)
			_, peakMB := readResourceUsage(t, gate.proxy...)
			fmt.Printf("%-25s %11d  %7.0f  %6d  %13s\n", w.name, connectionCount, peakMB, writeCount,
				maxLatency.Round(time.Millisecond))
			b.reportCount++
		})
	}
}

// newStalledConsumer returns a client that fetches stalledFetchBytes and never reads the response.
func newStalledConsumer(t servers.T, kafka *servers.Kafka, topic string) func(net.Conn) {
	metadataRequest := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}
	metadata, err := metadataRequest.RequestWith(context.Background(), kafka.NewClient(t))
	require.NoError(t, err)
	fetch := kmsg.NewPtrFetchRequest()
	fetch.Version, fetch.MaxBytes = 17, stalledFetchBytes
	fetch.Topics = []kmsg.FetchRequestTopic{{TopicID: metadata.Topics[0].TopicID}}
	for i := range int32(partitionCount) {
		partition := kmsg.NewFetchRequestTopicPartition()
		partition.Partition, partition.PartitionMaxBytes = i, stalledFetchBytes
		fetch.Topics[0].Partitions = append(fetch.Topics[0].Partitions, partition)
	}
	request := kmsg.NewRequestFormatter().AppendRequest(nil, fetch, 1)
	return func(conn net.Conn) { _, _ = conn.Write(request) }
}

// newStalledProducer returns a client that sends nine tenths of a produce request of sizeBytes.
func newStalledProducer(sizeBytes int) func(net.Conn) {
	return func(conn net.Conn) {
		header := kmsg.NewRequestFormatter().AppendRequest(nil, &kmsg.ProduceRequest{Version: 9}, 1)
		binary.BigEndian.PutUint32(header, uint32(sizeBytes))
		_, _ = conn.Write(header)
		_, _ = io.CopyN(conn, zeroReader{}, int64(sizeBytes)*9/10) // This fails if the gate evicts the connection.
	}
}

type zeroReader struct{}

func (zeroReader) Read(buffer []byte) (int, error) {
	clear(buffer)
	return len(buffer), nil
}
