//go:build real

package formats_test

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

// clusterData is the records and committed offsets of a cluster. Its JSON form is a sample's kafka.json.
type clusterData struct {
	// Topics has the records of each topic, indexed by partition and then by offset.
	Topics map[string][][]record
	Groups map[string][]committedOffset
}

type committedOffset struct {
	Topic     string
	Metadata  string `json:"Note"`
	Partition int32
	Offset    int64
}

type record struct {
	Time       time.Time
	Key, Value []byte
	Headers    []kgo.RecordHeader `json:",omitempty"`
}

var compactedTopics = []string{"tallygate.status", "tallygate.offsets", "tallygate.unverifiable"}

func (in *installation) dumpGroups() map[string][]committedOffset {
	admin, commits := kadm.NewClient(in.client), map[string][]committedOffset{}
	groups, err := admin.ListGroups(in.Context())
	require.NoError(in, err)
	for name := range groups {
		offsets, err := admin.FetchOffsets(in.Context(), name)
		require.NoError(in, err)
		for _, o := range offsets.Sorted() {
			commits[name] = append(commits[name], committedOffset{o.Topic, o.Metadata, o.Partition, o.At})
		}
	}
	return commits
}

func (in *installation) dumpCluster() clusterData {
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(in.brokers)) // in.client has a cached list of topics.
	require.NoError(in, err)
	defer admin.Close()
	data := clusterData{map[string][][]record{}, in.dumpGroups()}
	endOffsets, err := admin.ListEndOffsets(in.Context())
	require.NoError(in, err)
	remainingCount := int64(0)
	endOffsets.Each(func(endOffset kadm.ListedOffset) {
		data.Topics[endOffset.Topic] = append(data.Topics[endOffset.Topic], nil)
		remainingCount += endOffset.Offset
	})
	topics := slices.Collect(maps.Keys(data.Topics))
	consumer, err := kgo.NewClient(kgo.SeedBrokers(in.brokers), kgo.ConsumeTopics(topics...))
	require.NoError(in, err)
	defer consumer.Close()
	ctx, cancel := context.WithTimeout(in.Context(), servers.DefaultTimeout)
	defer cancel()
	for remainingCount > 0 {
		fetches := consumer.PollFetches(ctx)
		require.NoError(in, fetches.Err())
		for _, r := range fetches.Records() {
			partition, endOffset := &data.Topics[r.Topic][r.Partition], endOffsets[r.Topic][r.Partition].Offset
			// Empty records replace the deleted ones of a superseded checkpoint, because manifests refer to offsets.
			for strings.HasSuffix(r.Topic, ".checkpoints") && len(*partition) < int(min(r.Offset, endOffset)) {
				*partition = append(*partition, record{Time: r.Timestamp.UTC()})
				remainingCount--
			}
			if r.Offset >= endOffset {
				continue
			}
			require.Len(in, *partition, int(r.Offset), "%s has a gap", r.Topic)
			*partition = append(*partition, record{r.Timestamp.UTC(), r.Key, r.Value, r.Headers})
			remainingCount--
		}
	}
	return data
}

// loadCluster writes c to an empty cluster, in topics with unlimited retention.
func (in *installation) loadCluster(c clusterData) {
	admin := kadm.NewClient(in.client)
	var records []*kgo.Record
	for topic, partitions := range c.Topics {
		settings := map[string]*string{
			"retention.ms": new("-1"), "retention.bytes": new("-1"), "cleanup.policy": new("delete"),
		}
		if slices.Contains(compactedTopics, topic) {
			settings["cleanup.policy"] = new("compact")
		}
		_, err := admin.CreateTopic(in.Context(), int32(len(partitions)), 1, settings, topic)
		require.NoError(in, err)
		for i, partition := range partitions {
			for _, r := range partition {
				records = append(records, &kgo.Record{
					Topic: topic, Partition: int32(i), Timestamp: r.Time, Key: r.Key, Value: r.Value, Headers: r.Headers,
				})
			}
		}
	}
	require.NoError(in, in.client.ProduceSync(in.Context(), records...).FirstErr())
	for group, commits := range c.Groups {
		var offsets kadm.Offsets
		for _, c := range commits {
			offsets.Add(kadm.Offset{Topic: c.Topic, Partition: c.Partition, At: c.Offset, Metadata: c.Metadata, LeaderEpoch: -1})
		}
		require.NoError(in, admin.CommitAllOffsets(in.Context(), group, offsets))
	}
}

func (c clusterData) dropCheckpoints() {
	for topic, partitions := range c.Topics {
		if strings.HasSuffix(topic, ".checkpoints") {
			clear(partitions)
		}
	}
}

func (c clusterData) resetOffsets(group string) {
	for i, previous := range c.Groups[group] {
		c.Groups[group][i] = committedOffset{Topic: previous.Topic, Partition: previous.Partition}
	}
}
