package main

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

// topicInput is a workload stored in Kafka: a topic for each table, keyed by row id.
type topicInput struct {
	workload
	inputSummary
	kafka  *servers.Kafka
	prefix string
}

func (w workload) loadTopics(t servers.T, kafka *servers.Kafka, seed uint64) *topicInput {
	input := &topicInput{workload: w, kafka: kafka, prefix: newPrefix(t, kafka) + "."}
	for _, source := range w.listSources() {
		kafka.CreateTopic(t, input.prefix+source, partitionCount)
	}
	input.produceChanges(t, func(emit func(*change)) { input.inputSummary = w.generateChanges(t, seed, emit) })
	return input
}

// produceChanges returns when Kafka has acknowledged every change that generate emits.
func (input *topicInput) produceChanges(t servers.T, generate func(emit func(*change))) {
	client := input.kafka.NewClient(t, kgo.ProducerBatchCompression(kgo.SnappyCompression()),
		kgo.ProducerLinger(50*time.Millisecond),
		kgo.MaxBufferedRecords(50_000), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	defer client.Close()
	var names []string
	for _, source := range input.listSources() {
		names = append(names, input.prefix+source)
	}
	var lastError atomic.Pointer[error]
	onProduced := func(_ *kgo.Record, err error) {
		if err != nil {
			lastError.Store(new(err))
		}
	}
	generate(func(c *change) {
		id := strconv.AppendUint(make([]byte, 0, 350+300*input.lineItemCount), c.id, 10)
		client.Produce(context.Background(), &kgo.Record{
			Topic: names[input.getSourceIndex(c)], Timestamp: c.time, Key: id, Value: input.appendRow(id[len(id):], c),
			// Partition by row id, so that the rows of one key need a repartition.
			Partition: int32(rand.NewPCG(c.id, uint64(c.tableIndex)).Uint64() % partitionCount),
		}, onProduced)
	})
	require.NoError(t, client.Flush(context.Background()))
	if err := lastError.Load(); err != nil {
		require.NoError(t, *err)
	}
}

// writeConfig writes the topology of a deployment that reads the topics, and returns its path.
func (input *topicInput) writeConfig(t servers.T, prefix, extraYAML string) string {
	return servers.WriteFile(t, "topology.yaml", formatDeploymentYAML(t, input.kafka, prefix)+
		input.formatRulesYAML(grace, func(source string) string {
			return fmt.Sprintf("{topic: %s, id: row.id}", input.prefix+source)
		})+extraYAML)
}
