package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	kafkago "github.com/segmentio/kafka-go"

	"tallygate/internal/retry"
)

// Forever is the retention of a topic that keeps all its records.
const Forever time.Duration = -1

// Topic is the specification of a topic that the client creates and writes.
type Topic struct {
	Name           string
	PartitionCount int
	Retention      time.Duration
	// Compacted keeps the last record of each key, and ignores Retention.
	Compacted bool
	// Trimmed sets retention.ms=-1. The topic's consumer deletes the records that it no longer needs and that are
	// older than Retention, so none is lost while that consumer is stopped.
	Trimmed bool
	// ActivePartitionCount, unless 0, is the number of partitions that receive keyed records. It can be less than
	// PartitionCount, since Kafka cannot remove a partition.
	ActivePartitionCount int
}

func (t Topic) Partition(index int) Partition { return Partition{t.Name, int32(index)} }

func listTopicNames(topics []Topic) (names []string) {
	for _, topic := range topics {
		names = append(names, topic.Name)
	}
	return names
}

// errNotVisible makes EnsureTopics retry until the metadata has the partitions that it created.
var errNotVisible = errors.New("the new partitions are not visible yet")

// EnsureTopics creates those of topics that do not exist. It adds partitions only to a topic that has an
// ActivePartitionCount. Partitions beyond a topic's PartitionCount receive no records.
func (c *Client) EnsureTopics(ctx context.Context, topics ...Topic) error {
	return c.runWithRetries(ctx, "create Kafka topics", func(ctx context.Context) error {
		metadata, err := c.api.Metadata(ctx, &kafkago.MetadataRequest{Topics: listTopicNames(topics)})
		if err != nil {
			return err
		}
		replicationFactor := cmp.Or(c.options.ReplicationFactor, min(3, len(metadata.Brokers)))
		var missing []kafkago.TopicConfig
		for i, existing := range metadata.Topics {
			switch expected, actualCount := topics[i], len(existing.Partitions); {
			case actualCount == 0:
				missing = append(missing, expected.buildCreateRequest(replicationFactor))
			case actualCount < expected.PartitionCount && expected.ActivePartitionCount > 0:
				return c.addPartitions(ctx, expected)
			case actualCount < expected.PartitionCount:
				return retry.MarkPermanent(fmt.Errorf("topic %s has %d partitions; expected %d",
					expected.Name, actualCount, expected.PartitionCount))
			}
		}
		if len(missing) == 0 {
			return nil
		}
		response, err := c.api.CreateTopics(ctx, &kafkago.CreateTopicsRequest{Topics: missing})
		if err != nil {
			return err
		}
		return cmp.Or(findTopicError(response.Errors, kafkago.TopicAlreadyExists), errNotVisible)
	})
}

func (t Topic) buildCreateRequest(replicationFactor int) kafkago.TopicConfig {
	request := kafkago.TopicConfig{Topic: t.Name, NumPartitions: t.PartitionCount, ReplicationFactor: replicationFactor}
	config := t.buildConfig()
	config["min.insync.replicas"] = strconv.Itoa((replicationFactor + 1) / 2)
	for name, value := range config {
		request.ConfigEntries = append(request.ConfigEntries, kafkago.ConfigEntry{ConfigName: name, ConfigValue: value})
	}
	return request
}

func (c *Client) addPartitions(ctx context.Context, topic Topic) error {
	response, err := c.api.CreatePartitions(ctx, &kafkago.CreatePartitionsRequest{
		Topics: []kafkago.TopicPartitionsConfig{{Name: topic.Name, Count: int32(topic.PartitionCount)}},
	})
	if err != nil {
		return err
	}
	return cmp.Or(findTopicError(response.Errors, kafkago.InvalidPartitionNumber), errNotVisible)
}

// DeleteTopics deletes those of topicNames that exist.
func (c *Client) DeleteTopics(ctx context.Context, topicNames ...string) error {
	return c.runWithRetries(ctx, "delete topics that are no longer used", func(ctx context.Context) error {
		response, err := c.api.DeleteTopics(ctx, &kafkago.DeleteTopicsRequest{Topics: topicNames})
		if err != nil {
			return err
		}
		return findTopicError(response.Errors, kafkago.UnknownTopicOrPartition)
	})
}

// findTopicError returns any one of errorsByTopic that is not ignoredCode, or nil.
func findTopicError(errorsByTopic map[string]error, ignoredCode kafkago.Error) error {
	for name, err := range errorsByTopic {
		if err != nil && !errors.Is(err, ignoredCode) {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// LogUnusedPartitions warns, at most hourly, of each of topics that has more than its PartitionCount.
func (c *Client) LogUnusedPartitions(ctx context.Context, topics ...Topic) {
	for _, topic := range topics {
		if actual, _ := c.ListPartitions(ctx, topic.Name); len(actual) > topic.PartitionCount {
			c.partitionLog.Warn("partitions that were added externally stay unused; set stages in the topology to scale",
				"topic", topic.Name, "partitions", len(actual), "used", topic.PartitionCount)
		}
	}
}

const (
	cleanupPolicy   = "cleanup.policy"
	retentionMillis = "retention.ms"
	retentionBytes  = "retention.bytes"
	uncleanElection = "unclean.leader.election.enable"
	maxMessageBytes = "max.message.bytes"
	compressionType = "compression.type"
)

func (t Topic) buildConfig() map[string]string {
	config := map[string]string{
		cleanupPolicy:   "delete",
		retentionMillis: strconv.FormatInt(t.Retention.Milliseconds(), 10),
		retentionBytes:  "-1",
		uncleanElection: "false",
		maxMessageBytes: strconv.Itoa(MaxRecordBytes + MaxRecordBytes/4),
	}
	if t.Retention <= 0 || t.Trimmed {
		config[retentionMillis] = "-1"
	}
	if t.Compacted {
		// Only closed segments are compacted, and consumers read such a topic from its start.
		config[cleanupPolicy], config["segment.ms"] = "compact", strconv.FormatInt((5*time.Minute).Milliseconds(), 10)
	}
	return config
}

// ValidateTopicConfig returns an error for each setting of topics that could lose records. A finite retention.ms is
// not checked, so an operator may shorten it.
func (c *Client) ValidateTopicConfig(ctx context.Context, topics ...Topic) error {
	configs, err := c.describeConfigs(ctx, listTopicNames(topics)...)
	for _, topic := range topics {
		requiredNames, expected := []string{cleanupPolicy, retentionBytes, uncleanElection}, topic.buildConfig()
		if topic.Retention == Forever {
			requiredNames = append(requiredNames, retentionMillis)
		}
		for _, name := range requiredNames {
			if actual, ok := configs[topic.Name][name]; ok && actual != expected[name] {
				err = errors.Join(err, fmt.Errorf(
					"topic %s has %s=%s, with which Kafka would drop records that are still needed; set it to %s",
					topic.Name, name, actual, expected[name]))
			}
		}
	}
	return err
}

// ExtendRetention raises each topic's retention.ms to its Retention. For a Trimmed topic it sets -1, unless an
// operator has configured more than a nonzero Retention.
func (c *Client) ExtendRetention(ctx context.Context, topics ...Topic) error {
	for _, topic := range topics {
		actual, err := c.GetRetention(ctx, topic.Name)
		isTooShort := actual < topic.Retention || topic.Trimmed && (actual == topic.Retention || topic.Retention == 0)
		if err == nil && actual != Forever && isTooShort {
			err = c.alterConfig(ctx, topic.Name, retentionMillis, topic.buildConfig()[retentionMillis])
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// GetRetention returns a topic's current retention.ms, or Forever.
func (c *Client) GetRetention(ctx context.Context, topicName string) (time.Duration, error) {
	configs, err := c.describeConfigs(ctx, topicName)
	millis, _ := strconv.ParseInt(configs[topicName][retentionMillis], 10, 44) // 44 bits saturate within a Duration.
	if millis > 0 {
		return time.Duration(millis) * time.Millisecond, err
	}
	return Forever, err
}

// WriteLimits is the part of a topic's configuration that restricts what may be written to it.
type WriteLimits struct {
	// MaxBatchBytes applies to a batch as it is sent, and again as it is stored. It is 0 if unknown.
	MaxBatchBytes int
	// Uncompressed is set if the broker stores every batch decompressed.
	Uncompressed bool
	// Compacted is set if the topic keeps only the last record of each key.
	Compacted bool
}

// GetWriteLimits reads a topic's WriteLimits, which needs the DescribeConfigs permission.
func (c *Client) GetWriteLimits(ctx context.Context, topicName string) (WriteLimits, error) {
	configs, err := c.describeConfigs(ctx, topicName)
	maxBatchBytes, _ := strconv.Atoi(configs[topicName][maxMessageBytes])
	return WriteLimits{
		MaxBatchBytes: maxBatchBytes,
		Uncompressed:  configs[topicName][compressionType] == "uncompressed",
		Compacted:     strings.Contains(configs[topicName][cleanupPolicy], "compact"),
	}, err
}

func (c *Client) alterConfig(ctx context.Context, topicName, name, value string) error {
	request := &kafkago.IncrementalAlterConfigsRequest{Resources: []kafkago.IncrementalAlterConfigsRequestResource{{
		ResourceType: kafkago.ResourceTypeTopic, ResourceName: topicName,
		Configs: []kafkago.IncrementalAlterConfigsRequestConfig{{Name: name, Value: value}},
	}}}
	return c.runWithRetries(ctx, fmt.Sprintf("set %s=%s on %s", name, value, topicName), func(ctx context.Context) error {
		response, err := c.api.IncrementalAlterConfigs(ctx, request)
		if err != nil {
			return err
		}
		return response.Resources[0].Error
	})
}

// describeConfigs returns the settings that this file names, by topic and setting name.
func (c *Client) describeConfigs(ctx context.Context, topicNames ...string) (map[string]map[string]string, error) {
	request, configs := new(kafkago.DescribeConfigsRequest), map[string]map[string]string{}
	names := []string{cleanupPolicy, retentionMillis, retentionBytes, uncleanElection, maxMessageBytes, compressionType}
	for _, topicName := range topicNames {
		request.Resources = append(request.Resources, kafkago.DescribeConfigRequestResource{
			ResourceType: kafkago.ResourceTypeTopic, ResourceName: topicName, ConfigNames: names,
		})
	}
	return configs, c.runWithRetries(ctx, "read the settings of topics", func(ctx context.Context) error {
		response, err := c.api.DescribeConfigs(ctx, request)
		if err != nil {
			return err
		}
		for _, resource := range response.Resources {
			if resource.Error != nil {
				return fmt.Errorf("%s: %w", resource.ResourceName, resource.Error)
			}
			configs[resource.ResourceName] = map[string]string{}
			for _, entry := range resource.ConfigEntries {
				configs[resource.ResourceName][entry.ConfigName] = entry.ConfigValue
			}
		}
		return nil
	})
}
