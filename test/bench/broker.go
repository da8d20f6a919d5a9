package main

import (
	"context"
	"crypto/rand"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/test/servers"
)

// prependJVMFlags adds the flags that give every measured JVM its best throughput and lowest memory use.
func prependJVMFlags(args ...string) []string {
	return append([]string{"-XX:+UseParallelGC", "-XX:+UseCompactObjectHeaders"}, args...)
}

// startBroker starts the broker that all sides of a path share. Unlike the tests' brokers, it uses the full JIT
// compiler.
func startBroker(t servers.T) *servers.Kafka {
	return servers.StartKafka(t, servers.KafkaOptions{
		JVMFlags: prependJVMFlags("-Xms1g", "-Xmx1g"),
		Properties: map[string]string{
			"auto.create.topics.enable": "false",
			// Threads that start together join in one rebalance, before the measurement starts.
			"group.initial.rebalance.delay.ms": "300",
			// Delete a topic's segments immediately, and not during a later round.
			"log.segment.delete.delay.ms": "0",
		},
	})
}

// newPrefix returns a unique prefix for topics and groups. Its topics are deleted when t ends, so that their
// compaction and flushing do not affect later rounds.
func newPrefix(t servers.T, kafka *servers.Kafka) string {
	prefix := "bench-" + strings.ToLower(rand.Text()[:8])
	client := kafka.NewClient(t)
	t.Cleanup(func() {
		metadata, err := kmsg.NewPtrMetadataRequest().RequestWith(context.Background(), client)
		if err != nil {
			return // SIGINT has also stopped the broker.
		}
		request := kmsg.NewPtrDeleteTopicsRequest()
		for _, topic := range metadata.Topics {
			if strings.HasPrefix(*topic.Topic, prefix) {
				request.Topics = append(request.Topics, kmsg.DeleteTopicsRequestTopic{Topic: topic.Topic})
			}
		}
		if response, err := request.RequestWith(context.Background(), client); err == nil {
			for _, topic := range response.Topics {
				if err := kerr.ErrorForCode(topic.ErrorCode); err != nil {
					t.Errorf("delete the topics with prefix %s: %v", prefix, err)
				}
			}
		}
	})
	return prefix
}

func pollRecords(client *kgo.Client, timeout time.Duration) []*kgo.Record {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return client.PollFetches(ctx).Records()
}

// countRecords returns the sum of a topic's end offsets.
func countRecords(t servers.T, client *kgo.Client, name string) (total int64) {
	metadataRequest := &kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &name}}}
	metadata, err := client.RequestCachedMetadata(context.Background(), metadataRequest, time.Hour)
	require.NoError(t, err)
	topic := kmsg.ListOffsetsRequestTopic{Topic: name}
	for i := range int32(len(metadata.Topics[0].Partitions)) {
		topic.Partitions = append(topic.Partitions,
			kmsg.ListOffsetsRequestTopicPartition{Partition: i, CurrentLeaderEpoch: -1, Timestamp: -1})
	}
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = append(request.Topics, topic)
	response, err := request.RequestWith(context.Background(), client)
	require.NoError(t, err)
	for _, p := range response.Topics[0].Partitions {
		total += max(0, p.Offset)
	}
	return total
}
