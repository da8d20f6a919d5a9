package kafka

import (
	"cmp"
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	"github.com/cespare/xxhash/v2"
	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/retry"
)

func ComparePartitions(a, b Partition) int {
	return cmp.Or(strings.Compare(a.Topic, b.Topic), cmp.Compare(a.Index, b.Index))
}

// getMetadata describes all topics if topicNames is nil, and none if it is empty. Like every call of c.api.Metadata,
// it reads the transport's cache, which is at most a few seconds old.
func (c *Client) getMetadata(ctx context.Context, topicNames []string) (metadata *kafkago.MetadataResponse, err error) {
	err = c.runWithRetries(ctx, "reach Kafka", func(ctx context.Context) error {
		metadata, err = c.api.Metadata(ctx, &kafkago.MetadataRequest{Topics: topicNames})
		return err
	})
	return cmp.Or(metadata, new(kafkago.MetadataResponse)), err
}

// ListPartitions returns the partitions of those of topicNames that exist.
func (c *Client) ListPartitions(ctx context.Context, topicNames ...string) (partitions []Partition, err error) {
	metadata, err := c.getMetadata(ctx, append([]string{}, topicNames...))
	for _, topic := range metadata.Topics {
		for i := range topic.Partitions {
			partitions = append(partitions, Partition{topic.Name, int32(i)})
		}
	}
	return partitions, err
}

// ListTopics returns the names for which isSelected is true. It omits Kafka's internal topics.
func (c *Client) ListTopics(ctx context.Context, isSelected func(name string) bool) (names []string, err error) {
	metadata, err := c.getMetadata(ctx, nil)
	for _, topic := range metadata.Topics {
		if !topic.Internal && isSelected(topic.Name) {
			names = append(names, topic.Name)
		}
	}
	return names, err
}

// ListBrokers returns the address of each live broker, by broker ID.
func (c *Client) ListBrokers(ctx context.Context) (map[int32]string, error) {
	metadata, err := c.getMetadata(ctx, []string{})
	addresses := map[int32]string{}
	for _, broker := range metadata.Brokers {
		addresses[int32(broker.ID)] = net.JoinHostPort(broker.Host, strconv.Itoa(broker.Port))
	}
	return addresses, err
}

// groupByLeader groups partitions by the ID of their leader. If some have no leader, it returns the others and an
// error.
func (c *Client) groupByLeader(ctx context.Context, partitions []Partition) (map[int][]Partition, error) {
	leaderIDs := map[string]map[int32]int{}
	for _, partition := range partitions {
		if leaderIDs[partition.Topic] == nil {
			leaderIDs[partition.Topic] = map[int32]int{}
		}
	}
	metadata, err := c.api.Metadata(ctx, &kafkago.MetadataRequest{Topics: slices.Collect(maps.Keys(leaderIDs))})
	if err != nil {
		return nil, err
	}
	for _, topic := range metadata.Topics {
		for _, partition := range topic.Partitions {
			if partition.Leader.Host != "" {
				leaderIDs[topic.Name][int32(partition.ID)] = partition.Leader.ID
			}
		}
	}
	grouped := map[int][]Partition{}
	for _, partition := range partitions {
		if leaderID, ok := leaderIDs[partition.Topic][partition.Index]; ok {
			grouped[leaderID] = append(grouped[leaderID], partition)
		} else {
			err = fmt.Errorf("%s does not exist or has no leader", partition)
		}
	}
	return grouped, err
}

// callLeaders runs call for each broker that leads some of partitions, with retries. operation is as in
// runWithRetries.
func (c *Client) callLeaders(ctx context.Context, operation string, partitions []Partition,
	call func(ctx context.Context, brokerID int, partitions []Partition) error,
) error {
	if len(partitions) == 0 {
		return nil
	}
	return c.runWithRetries(ctx, operation, func(ctx context.Context) error {
		partitionsByLeader, err := c.groupByLeader(ctx, partitions)
		for brokerID, ledPartitions := range partitionsByLeader {
			if err == nil {
				err = call(ctx, brokerID, ledPartitions)
			}
		}
		return err
	})
}

func groupByTopic(partitions []Partition) map[string][]int {
	indexes := map[string][]int{}
	for _, partition := range partitions {
		indexes[partition.Topic] = append(indexes[partition.Topic], int(partition.Index))
	}
	return indexes
}

const (
	// maxMetadataVersion has topic IDs, which kafka-go's own Metadata request lacks.
	maxMetadataVersion = 12
	anyBrokerID        = -1
	// UnknownEpoch is a LogIdentity.LeaderEpoch against which no offset can be validated.
	UnknownEpoch = -1
)

// ErrLogChanged means that a partition's LogIdentity differs from the one given to Reader.SetExpectedIdentity.
var ErrLogChanged = errors.New("the topic id or leader epoch has changed")

// LogIdentity identifies the log that an offset refers to. A recreated topic has a new ID, and a log is truncated
// only when its leader epoch increases. Brokers before Kafka 2.8 leave TopicID empty.
type LogIdentity struct {
	ClusterHash uint64 `json:"cluster"`
	TopicID     string `json:"topic_id"`
	LeaderEpoch int32  `json:"epoch"`
}

// IsRecreatedAs reports whether current belongs to another topic of the same name. It is false for a topic that was
// mirrored to another cluster with its offsets, although that has a new ID too.
func (l LogIdentity) IsRecreatedAs(current LogIdentity) bool {
	return l.ClusterHash == current.ClusterHash && l.TopicID != "" && current.TopicID != "" && l.TopicID != current.TopicID
}

// fetchMetadata bypasses the transport's cache.
func (c *Client) fetchMetadata(ctx context.Context, brokerID int, topicNames []string) (*kmsg.MetadataResponse, error) {
	version, isCached := c.metadataVersions.Load(brokerID)
	if !isCached {
		response, err := c.sendRequest(ctx, brokerID, kmsg.NewPtrApiVersionsRequest())
		if err != nil {
			return nil, err
		}
		version = int16(0) // Selects the version that kafka-go negotiated.
		for _, key := range response.(*kmsg.ApiVersionsResponse).ApiKeys {
			if key.ApiKey == kmsg.Metadata.Int16() {
				version = min(key.MaxVersion, maxMetadataVersion)
			}
		}
		c.metadataVersions.Store(brokerID, version)
	}
	request := &kmsg.MetadataRequest{Version: version.(int16)}
	for _, name := range topicNames {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	response, err := c.sendRequest(ctx, brokerID, request)
	if err != nil {
		return nil, err
	}
	return response.(*kmsg.MetadataResponse), nil
}

// CountPartitions returns a topic's uncached partition count, which is 0 if the topic does not exist.
func (c *Client) CountPartitions(ctx context.Context, topicName string) (count int, err error) {
	err = c.runWithRetries(ctx, "reach Kafka", func(ctx context.Context) error {
		metadata, err := c.fetchMetadata(ctx, anyBrokerID, []string{topicName})
		if err == nil && len(metadata.Topics) > 0 {
			count = len(metadata.Topics[0].Partitions)
		}
		return err
	})
	return count, err
}

// identifyLedLogs returns the identity of each partition that brokerID leads, among the topics of partitions.
func (c *Client) identifyLedLogs(ctx context.Context, brokerID int, partitions []Partition) (map[Partition]LogIdentity, error) {
	metadata, err := c.fetchMetadata(ctx, brokerID, slices.Collect(maps.Keys(groupByTopic(partitions))))
	if err != nil {
		return nil, err
	}
	identities := map[Partition]LogIdentity{}
	for _, topic := range metadata.Topics {
		identity := LogIdentity{ClusterHash: xxhash.Sum64String(*cmp.Or(metadata.ClusterID, new("")))}
		if topic.TopicID != [16]byte{} {
			identity.TopicID = hex.EncodeToString(topic.TopicID[:])
		}
		for _, partition := range topic.Partitions {
			if int(partition.Leader) == brokerID {
				identity.LeaderEpoch = partition.LeaderEpoch
				identities[Partition{*topic.Topic, partition.Partition}] = identity
			}
		}
	}
	return identities, nil
}

func newLeaderError(partition Partition, brokerID int) error {
	return fmt.Errorf("%s does not exist, or broker %d is no longer its leader", partition, brokerID)
}

// IdentifyLogs queries each partition's leader, since another broker's metadata can be stale.
func (c *Client) IdentifyLogs(ctx context.Context, partitions []Partition) (map[Partition]LogIdentity, error) {
	identities := map[Partition]LogIdentity{}
	err := c.callLeaders(ctx, "read topic ids", partitions, func(ctx context.Context, brokerID int, led []Partition) error {
		ledIdentities, err := c.identifyLedLogs(ctx, brokerID, led)
		for _, partition := range led {
			identity, isLeader := ledIdentities[partition]
			if !isLeader {
				return cmp.Or(err, newLeaderError(partition, brokerID))
			}
			identities[partition] = identity
		}
		return nil
	})
	return identities, err
}

// verifyLogs replaces with an error each of results whose log identity differs from expected. It runs after the
// fetch: a broker updates its metadata before its logs, so an unchanged identity is valid for the fetched records.
func (c *Client) verifyLogs(ctx context.Context, brokerID int, expected map[Partition]LogIdentity, results []FetchResult) {
	actual, err := c.identifyLedLogs(ctx, brokerID, slices.Collect(maps.Keys(expected)))
	for i, result := range results {
		expectedIdentity, isVerified := expected[result.Partition]
		actualIdentity, isLeader := actual[result.Partition]
		if !isVerified || isLeader && actualIdentity == expectedIdentity {
			continue
		}
		cause := cmp.Or(err, newLeaderError(result.Partition, brokerID))
		if isLeader {
			cause = retry.MarkPermanent(fmt.Errorf("%s: %w", result.Partition, ErrLogChanged))
		}
		results[i] = FetchResult{Partition: result.Partition, StartOffset: result.StartOffset, Err: cause}
	}
}

// FindDivergence returns the end of the common prefix of the current log and the previous one, which was read up to
// nextOffset. That is nextOffset unless the topic was recreated or truncated (KIP-320).
func (c *Client) FindDivergence(ctx context.Context, partition Partition, previous, current LogIdentity,
	nextOffset int64,
) (int64, error) {
	if previous.IsRecreatedAs(current) {
		return 0, nil
	}
	isComparable := previous.ClusterHash == current.ClusterHash && previous.LeaderEpoch != UnknownEpoch
	if !isComparable || previous.LeaderEpoch >= current.LeaderEpoch {
		return nextOffset, nil
	}
	request := &kmsg.OffsetForLeaderEpochRequest{Version: 3, ReplicaID: -1}
	request.Topics = []kmsg.OffsetForLeaderEpochRequestTopic{{
		Topic: partition.Topic,
		Partitions: []kmsg.OffsetForLeaderEpochRequestTopicPartition{
			{Partition: partition.Index, CurrentLeaderEpoch: UnknownEpoch, LeaderEpoch: previous.LeaderEpoch},
		},
	}}
	operation := "validate the offset of " + partition.String()
	err := c.sendToLeader(ctx, operation, partition, request, func(response kmsg.Response) error {
		topics := response.(*kmsg.OffsetForLeaderEpochResponse).Topics
		if len(topics) != 1 || len(topics[0].Partitions) != 1 {
			return fmt.Errorf("the response has no entry for %s", partition)
		}
		epoch := topics[0].Partitions[0]
		if epoch.ErrorCode == 0 && epoch.EndOffset >= 0 {
			nextOffset = min(nextOffset, epoch.EndOffset)
		}
		return decodeErrorCode(epoch.ErrorCode)
	})
	return nextOffset, err
}
