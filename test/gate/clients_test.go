//go:build real

package gate

import (
	"fmt"
	"net"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/violation"
	"tallygate/test/servers"
)

var modes = []string{"observe", "mark", "quarantine", "reject"}

func TestEveryClientLibraryInEveryMode(t *testing.T) {
	for _, c := range []struct {
		name string
		clientLibrary
		// expectedRejection is in the library's error for a rejection. Some libraries omit the response's message.
		expectedRejection string
	}{
		{"java", clientProgram(newJavaCommand).newLibrary("compression.type=snappy"),
			"Timestamp is 0, which breaks row.Timestamp > 0"},
		{"python", clientProgram(newPythonCommand).newLibrary("compression.type=zstd,enable.idempotence=true"),
			"Broker failed to validate record"},
		{"kcat", kcat, "Broker failed to validate record"},
		{"franz-go", franzGo, "INVALID_RECORD"},
		{"kafka-go", kafkaGo, "Timestamp is 0, which breaks row.Timestamp > 0"},
		{"sarama", saramaClient, "failed the validation"},
	} {
		t.Run(c.name, func(t *testing.T) { checkClient(t, c.clientLibrary, c.expectedRejection) })
	}
}

func checkClient(t *testing.T, c clientLibrary, expectedRejection string) {
	before := countBypasses()
	var topics []string
	for _, mode := range modes {
		topics = append(topics, createTopic(t, mode))
	}
	direct := createTopic(t, "direct")
	g := startGate(t, gateOptions{})
	listConsumed, send := c.startConsumer(t, g.getAddress(), topics), c.startProducer(t, g.getAddress())

	var sent, expected []string
	for round := range 2 {
		values := newMixedValues(20*round, 20*round+20)
		sent = append(sent, values...)
		for _, topic := range topics[:3] {
			requireAcknowledged(t, send(topic, values...))
		}
		// A rejection fails the entire batch, so each record is sent in its own request.
		for _, value := range values[:5] {
			result := send(topics[3], value)
			if isInvalid(value) {
				require.Contains(t, result[0], expectedRejection)
			} else {
				requireAcknowledged(t, result)
			}
		}
		expected = nil
		for i, mode := range modes {
			expectedValues := getExpectedValues(mode, sent)
			if mode == "reject" {
				expectedValues = getExpectedValues(mode, slices.Concat(sent[:5], sent[20:20+5*round]))
			}
			records := readCommitted(t, topics[i], len(expectedValues))
			require.Equal(t, expectedValues, describeRecords(records), mode)
			for _, r := range records {
				expected = append(expected, r.Topic+"\t"+string(r.Value))
			}
		}
		servers.WaitUntil(t, "the consumer", func() bool { return len(listConsumed()) >= len(expected) })
		for _, topic := range topics[:4*(1-round)] {
			moveLeader(t, topic)
		}
	}
	require.ElementsMatch(t, expected, listConsumed())
	require.Equal(t, before, countBypasses(), "the client bypassed the gate")

	requireAcknowledged(t, c.startProducer(t, cluster.ListAddresses(servers.Plaintext)[0])(direct, sent...))
	require.Equal(t, formatStoredRecords(t, direct, len(sent)), formatStoredRecords(t, topics[0], len(sent)))

	var actual []violation.Violation
	servers.WaitUntil(t, "the violations", func() bool {
		actual = runViolationsCommand[violation.Violation](t, g, "list", "--topic", topics[0], "--team", "billing")
		return len(actual) >= 8
	})
	require.Len(t, actual, 8)
	for _, v := range actual {
		require.Equal(t, sent[v.Offset], v.Sample)
	}
}

// formatStoredRecords formats the fields of each record of topic that do not depend on the send time.
func formatStoredRecords(t *testing.T, topic string, count int) (records []string) {
	for _, r := range readCommitted(t, topic, count) {
		records = append(records, fmt.Sprintf("%d %v %v %v %t", r.Offset, r.Key, r.Value, r.Headers, r.ProducerID >= 0))
	}
	return records
}

func TestBypassIsDetected(t *testing.T) {
	before := countBypasses()
	conn, err := net.Dial("tcp", cluster.ListAddresses(tlsListener)[0])
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Write(kmsg.NewRequestFormatter().AppendRequest(nil, kmsg.NewPtrApiVersionsRequest(), 1))
	require.NoError(t, err)
	servers.WaitUntil(t, "the broker to log it", func() bool { return countBypasses() > before })
}

func TestCodecsAndAcks(t *testing.T) {
	for language, p := range map[string]clientProgram{"java": newJavaCommand, "python": newPythonCommand} {
		t.Run(language, func(t *testing.T) {
			g := startGate(t, gateOptions{})
			producer := startProducerProcess(t, p(t, g.getAddress()))
			for _, mode := range []string{"observe", "quarantine"} {
				topic := createTopic(t, mode)
				var sent []string
				for codecID, codec := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
					for _, acks := range []string{"0", "1", "all"} {
						values := newMixedValues(len(sent), len(sent)+50)
						sent = append(sent, values...)
						requireAcknowledged(t, producer.sendValues(t, topic, "compression.type="+codec+",acks="+acks,
							values)())
						records := readCommitted(t, topic, len(sent))
						require.Equal(t, getExpectedValues(mode, sent), describeRecords(records), "%s, acks=%s", codec,
							acks)
						// A record can be sent in a batch of its own, which is too small to be compressed.
						require.True(t, slices.ContainsFunc(records[len(sent)-50:], func(r *kgo.Record) bool {
							return int(r.Attrs.CompressionType()) == codecID
						}), "%s, acks=%s", codec, acks)
					}
				}
			}
		})
	}
}

func TestConsumerProtocolAndShareGroups(t *testing.T) {
	before, g := countBypasses(), startGate(t, gateOptions{})
	for kind, newGroupOptions := range map[string]func(group string) []kgo.Opt{
		"consumer": func(group string) []kgo.Opt { return []kgo.Opt{kgo.ConsumerGroup(group), kgo.ServerSideBalancer()} },
		"share":    func(group string) []kgo.Opt { return []kgo.Opt{kgo.ShareGroup(group)} },
	} {
		t.Run(kind, func(t *testing.T) {
			topic := createTopic(t, "observe")
			client := newFranzClient(t, g.getAddress(),
				append(newGroupOptions(topic), kgo.ConsumeTopics(topic), kgo.FetchMaxWait(100*time.Millisecond))...)
			listConsumed := collectRecords(t, func(onRecord func(string, []byte)) {
				client.PollFetches(t.Context()).EachRecord(func(r *kgo.Record) { onRecord(r.Topic, r.Value) })
			})
			for n := range 2 {
				// A share group starts at the end offset at an unknown time, so the record is produced repeatedly.
				servers.WaitUntil(t, "the consumer", func() bool {
					require.NoError(t, produceValues(t, client, topic, newValidValue(n)).FirstErr())
					return slices.Contains(listConsumed(), topic+"\t"+newValidValue(n))
				})
				moveLeader(t, topic)
			}
			groups, err := kmsg.NewPtrListGroupsRequest().RequestWith(t.Context(), client)
			require.NoError(t, err)
			require.True(t, slices.ContainsFunc(groups.Groups, func(listed kmsg.ListGroupsResponseGroup) bool {
				return listed.Group == topic && listed.GroupType == kind
			}), "%v", groups.Groups)
		})
	}
	require.Equal(t, before, countBypasses(), "the client bypassed the gate")
}

func TestTransactionalOffsetCommit(t *testing.T) {
	inputTopic, outputTopic, g := createTopic(t, "observe"), createTopic(t, "quarantine"), startGate(t, gateOptions{})
	session, err := kgo.NewGroupTransactSession(
		kgo.SeedBrokers(g.getAddress()), kgo.TransactionalID(getUniqueName(t,
			"id")), kgo.ConsumerGroup(inputTopic), kgo.ConsumeTopics(inputTopic))
	require.NoError(t, err)
	defer session.Close()
	require.NoError(t, produceValues(t, newFranzClient(t, g.getAddress()), inputTopic, newInvalidValue(0)).FirstErr())
	fetches := session.PollFetches(newTimeoutContext(t))
	require.NoError(t, fetches.Err())
	require.NoError(t, session.Begin())
	require.NoError(t, produceValues(t, session.Client(), outputTopic, string(fetches.Records()[0].Value)).FirstErr())
	committed, err := session.End(t.Context(), kgo.TryCommit)
	require.NoError(t, err)
	require.True(t, committed)
	require.EqualValues(t, 1, session.Client().CommittedOffsets()[inputTopic][0].Offset)
	require.Equal(t, []string{"marker"}, describeRecords(readCommitted(t, outputTopic, 1)))
}

func TestAdminResponsesHaveOnlyGateAddresses(t *testing.T) {
	g := startGate(t, gateOptions{})
	client, topic := newFranzClient(t, g.getAddress()), getUniqueName(t, "created")
	described, err := kmsg.NewPtrDescribeClusterRequest().RequestWith(t.Context(), client)
	require.NoError(t, err)
	require.Len(t, described.Brokers, 3)
	for _, b := range described.Brokers {
		require.Equal(t, g.bootstrapPort+1+int(b.NodeID)-firstBrokerID, int(b.Port))
	}

	create := kmsg.NewPtrCreateTopicsRequest()
	create.Topics = []kmsg.CreateTopicsRequestTopic{{Topic: topic, NumPartitions: 1, ReplicationFactor: 3}}
	created, err := create.RequestWith(t.Context(), client)
	require.NoError(t, err)
	require.Zero(t, created.Topics[0].ErrorCode)
	require.NoError(t, produceValues(t, client, topic, "not JSON").FirstErr())
	setLeader(t, client, topic, firstBrokerID+2)

	listing := servers.RunCommand(t, servers.NewCommand(t, "kcat", "-L", "-b", g.getAddress(), "-t", topic)).Stdout
	require.Contains(t, listing, "broker 1003 at "+servers.FormatAddress(g.bootstrapPort+3))
	require.False(t, slices.ContainsFunc(cluster.ListAddresses(tlsListener), func(a string) bool {
		return strings.Contains(listing, a)
	}))
}
