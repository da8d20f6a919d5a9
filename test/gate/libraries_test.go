//go:build real

package gate

import (
	"errors"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/IBM/sarama"
	kafkago "github.com/segmentio/kafka-go"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

// clientLibrary adapts one Kafka client library.
type clientLibrary struct {
	startProducer func(t *testing.T, address string) sender
	// startConsumer joins a group. Its result lists the records consumed so far, each as topic, tab and value.
	startConsumer func(t *testing.T, address string, topics []string) func() []string
}

// sender produces values with the key "key" and the header trace=1. It returns each value's error text, or "".
type sender func(topic string, values ...string) []string

func repeatResult(err error, count int) []string {
	if err == nil {
		return make([]string, count)
	}
	return slices.Repeat([]string{err.Error()}, count)
}

// collectRecords calls poll in a loop until the test ends. Its result lists the records that were passed to onRecord.
func collectRecords(t *testing.T, poll func(onRecord func(topic string, value []byte))) func() []string {
	var mu sync.Mutex
	var lines []string
	var poller sync.WaitGroup
	t.Cleanup(poller.Wait)
	poller.Go(func() {
		for t.Context().Err() == nil {
			poll(func(topic string, value []byte) {
				mu.Lock()
				defer mu.Unlock()
				lines = append(lines, topic+"\t"+string(value))
			})
		}
	})
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(lines)
	}
}

var franzGo = clientLibrary{
	startProducer: func(t *testing.T, address string) sender {
		c := newFranzClient(t, address, kgo.ProducerBatchCompression(kgo.ZstdCompression()))
		return func(topic string, values ...string) []string {
			return repeatResult(produceValues(t, c, topic, values...).FirstErr(), len(values))
		}
	},
	startConsumer: func(t *testing.T, address string, topics []string) func() []string {
		c := newFranzClient(t, address, kgo.ConsumeTopics(topics...), kgo.ConsumerGroup(topics[0]),
			kgo.FetchMaxWait(200*time.Millisecond))
		return collectRecords(t, func(onRecord func(string, []byte)) {
			c.PollFetches(t.Context()).EachRecord(func(r *kgo.Record) { onRecord(r.Topic, r.Value) })
		})
	},
}

var kafkaGo = clientLibrary{
	startProducer: func(t *testing.T, address string) sender {
		transport := &kafkago.Transport{MetadataTTL: 500 * time.Millisecond}
		w := &kafkago.Writer{
			Addr: kafkago.TCP(address), Transport: transport, RequiredAcks: kafkago.RequireAll,
			Compression: kafkago.Snappy, BatchTimeout: 10 * time.Millisecond, MaxAttempts: 100,
		}
		t.Cleanup(func() {
			w.Close()
			transport.CloseIdleConnections()
		})
		return func(topic string, values ...string) []string {
			var messages []kafkago.Message
			for _, value := range values {
				messages = append(messages, kafkago.Message{
					Topic: topic, Key: []byte("key"), Value: []byte(value),
					Headers: []kafkago.Header{{Key: "trace", Value: []byte("1")}},
				})
			}
			return repeatResult(w.WriteMessages(newTimeoutContext(t), messages...), len(values))
		}
	},
	startConsumer: func(t *testing.T, address string, topics []string) func() []string {
		r := kafkago.NewReader(kafkago.ReaderConfig{
			Brokers: []string{address}, GroupID: topics[0], GroupTopics: topics, MaxWait: time.Second,
			JoinGroupBackoff: 200 * time.Millisecond,
		})
		t.Cleanup(func() { r.Close() })
		return collectRecords(t, func(onRecord func(string, []byte)) {
			if m, err := r.ReadMessage(t.Context()); err == nil {
				onRecord(m.Topic, m.Value)
			}
		})
	},
}

func newSaramaConfig() *sarama.Config {
	config := sarama.NewConfig()
	config.Net.MaxOpenRequests = 1
	config.Producer.Idempotent, config.Producer.RequiredAcks, config.Producer.Retry.Max = true, sarama.WaitForAll, 100
	config.Producer.Compression, config.Producer.Return.Successes = sarama.CompressionGZIP, true
	config.Consumer.Offsets.Initial, config.Consumer.Retry.Backoff = sarama.OffsetOldest, 100*time.Millisecond
	config.Consumer.Group.Rebalance.Retry.Backoff = 100 * time.Millisecond
	return config
}

func newSaramaSender(t *testing.T, address string, config *sarama.Config) sender {
	p, err := sarama.NewSyncProducer([]string{address}, config)
	require.NoError(t, err)
	t.Cleanup(func() { p.Close() })
	return func(topic string, values ...string) []string {
		var messages []*sarama.ProducerMessage
		for _, value := range values {
			messages = append(messages, &sarama.ProducerMessage{
				Topic: topic, Key: sarama.StringEncoder("key"), Value: sarama.StringEncoder(value),
				Headers: []sarama.RecordHeader{{Key: []byte("trace"), Value: []byte("1")}},
			})
		}
		err := p.SendMessages(messages)
		if producerErrors, ok := errors.AsType[sarama.ProducerErrors](err); ok {
			err = producerErrors[0]
		}
		return repeatResult(err, len(values))
	}
}

var saramaClient = clientLibrary{
	startProducer: func(t *testing.T, address string) sender { return newSaramaSender(t, address, newSaramaConfig()) },
	startConsumer: func(t *testing.T, address string, topics []string) func() []string {
		group, err := sarama.NewConsumerGroup([]string{address}, topics[0], newSaramaConfig())
		require.NoError(t, err)
		t.Cleanup(func() { group.Close() })
		return collectRecords(t, func(onRecord func(string, []byte)) {
			_ = group.Consume(t.Context(), topics, saramaHandler(onRecord))
		})
	},
}

type saramaHandler func(topic string, value []byte)

func (saramaHandler) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaHandler) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (h saramaHandler) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for m := range claim.Messages() {
		h(m.Topic, m.Value)
		session.MarkMessage(m, "")
	}
	return nil
}
