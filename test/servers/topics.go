package servers

import (
	"context"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// NewClient returns a franz-go client, independent of Tallygate's own, which is closed when t ends.
func (k *Kafka) NewClient(t T, options ...kgo.Opt) *kgo.Client {
	t.Helper()
	client, err := kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(k.ListAddresses(Plaintext)...), kgo.MetadataMinAge(100 * time.Millisecond),
	}, options...)...)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

// CreateTopic creates a topic with the cluster's default replication factor. Each of settings is written name=value.
func (k *Kafka) CreateTopic(t T, name string, partitionCount int, settings ...string) {
	t.Helper()
	topic := kmsg.CreateTopicsRequestTopic{Topic: name, NumPartitions: int32(partitionCount), ReplicationFactor: -1}
	for _, setting := range settings {
		key, value, _ := strings.Cut(setting, "=")
		topic.Configs = append(topic.Configs, kmsg.CreateTopicsRequestTopicConfig{Name: key, Value: &value})
	}
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics = append(request.Topics, topic)
	client := k.NewClient(t)
	defer client.Close()
	response, err := request.RequestWith(context.Background(), client)
	require.NoError(t, err)
	require.NoError(t, kerr.ErrorForCode(response.Topics[0].ErrorCode), "creating topic %s", name)

	// The controller responds before the topic's metadata has propagated to the brokers.
	k.waitForMetadata(t, "topic "+name+" to appear", []kmsg.MetadataRequestTopic{{Topic: &name}},
		func(metadata *kmsg.MetadataResponse) bool {
			return len(metadata.Topics[0].Partitions) == partitionCount
		})
}

// waitForMetadata waits until condition is true for the metadata of every running broker.
func (k *Kafka) waitForMetadata(
	t T, description string, topics []kmsg.MetadataRequestTopic, condition func(*kmsg.MetadataResponse) bool,
) {
	t.Helper()
	client := k.NewClient(t)
	defer client.Close()
	request := kmsg.MetadataRequest{Topics: topics}
	for i, seed := range client.SeedBrokers() {
		if b := k.Brokers[i]; b.IsRunning() {
			b.WaitUntil(t, description, func() bool {
				metadata, err := request.RequestWith(context.Background(), seed)
				return err == nil && condition(metadata)
			})
		}
	}
}
