//go:build real

// Package gate tests the built binary as a proxy for three Apache Kafka brokers, with real client libraries.
package gate

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/violation"
	"tallygate/test/servers"
)

const (
	firstBrokerID = 1001
	// portCount includes the bootstrap port and one port for each broker.
	portCount = 4

	// The brokers' listeners. Gates use tlsListener by default, and clients use plaintext. A client that bypasses the
	// gate therefore causes bypassLogText in a broker's log.
	tlsListener    = "TLS"
	mutualListener = "MUTUAL"
	saslListener   = "SASL"
	bypassLogText  = "SSL handshake failed"

	password = "s3cr3t-word"
)

var (
	cluster   *servers.Kafka
	authority *servers.CertificateAuthority
	// packageT owns the resources that all tests share.
	packageT servers.T
)

func TestMain(m *testing.M) {
	servers.Main(func(t servers.T) int {
		packageT, authority = t, servers.NewCertificateAuthority(t)
		const sasl, modules = "listener.name.sasl.", "org.apache.kafka.common.security."
		cluster = servers.StartKafka(t, servers.KafkaOptions{
			IDs:       []int{firstBrokerID, firstBrokerID + 1, firstBrokerID + 2},
			Listeners: map[string]string{tlsListener: "SSL", mutualListener: "SSL", saslListener: "SASL_SSL"},
			Properties: map[string]string{
				"auto.leader.rebalance.enable": "false",
				"authorizer.class.name":        "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
				"super.users":                  "User:ANONYMOUS;User:CN=gate;User:gate;User:alice",

				"ssl.keystore.type": "PEM", "ssl.keystore.location": servers.WriteFile(t, "broker.pem",
					authority.IssueCertificate(t, "broker")),
				"ssl.truststore.type": "PEM", "ssl.truststore.location": authority.CertificatePath,
				"listener.name.mutual.ssl.client.auth": "required",

				sasl + "sasl.enabled.mechanisms":        "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER",
				"connections.max.reauth.ms":             "3000",
				sasl + "plain.sasl.jaas.config":         fmt.Sprintf(`%splain.PlainLoginModule required user_gate=%[2]q user_alice=%[2]q user_guest=%[2]q;`, modules, password),
				sasl + "scram-sha-256.sasl.jaas.config": modules + "scram.ScramLoginModule required;",
				sasl + "scram-sha-512.sasl.jaas.config": modules + "scram.ScramLoginModule required;",
				sasl + "oauthbearer.sasl.jaas.config":   modules + `oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub="broker";`,
			},
			FormatArgs: []string{
				"--add-scram", "SCRAM-SHA-256=[name=alice,password=" + password + "]",
				"--add-scram", "SCRAM-SHA-512=[name=alice,password=" + password + "]",
			},
		})
		return m.Run()
	})
}

// countBypasses counts the plaintext connections to the brokers' TLS listeners.
func countBypasses() (count int) {
	for _, b := range cluster.Brokers {
		count += strings.Count(b.ReadLog(), bypassLogText)
	}
	return count
}

// getUniqueName returns a name that is derived from the test's name and ends in "." + suffix.
func getUniqueName(t *testing.T, suffix string) string {
	return strings.ToLower(strings.NewReplacer("/", "-", "Test", "", "_", "-").Replace(t.Name())) + "." + suffix
}

// createTopic creates a topic with one partition. If suffix is the name of a mode, the gate applies that mode.
func createTopic(t *testing.T, suffix string, settings ...string) string {
	cluster.CreateTopic(t, getUniqueName(t, suffix), 1, settings...)
	return getUniqueName(t, suffix)
}

func newValidValue(n int) string { return fmt.Sprintf(`{"Name":"Service A","Timestamp":1,"N":%d}`, n) }
func newInvalidValue(n int) string {
	return fmt.Sprintf(`{"Name":"Service A","Timestamp":0,"N":%d}`, n)
}
func isInvalid(value string) bool { return strings.Contains(value, `"Timestamp":0`) }

// newMixedValues returns the values numbered [start, end), of which every fifth is invalid.
func newMixedValues(start, end int) (values []string) {
	for n := start; n < end; n++ {
		if n%5 == 3 {
			values = append(values, newInvalidValue(n))
		} else {
			values = append(values, newValidValue(n))
		}
	}
	return values
}

// readCommitted reads all committed records of topic directly from the brokers. It waits for at least minCount.
func readCommitted(t *testing.T, topic string, minCount int) (records []*kgo.Record) {
	t.Helper()
	client := cluster.NewClient(t, kgo.ConsumeTopics(topic), kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.KeepControlRecords())
	defer client.Close()
	for nextOffset := int64(0); len(records) < minCount || nextOffset < getEndOffset(t, client, topic); {
		fetches := client.PollFetches(newTimeoutContext(t))
		require.NoError(t, fetches.Err(), "%s has %d records of %d", topic, len(records), minCount)
		for _, r := range fetches.Records() {
			nextOffset = r.Offset + 1
			if !r.Attrs.IsControl() {
				records = append(records, r)
			}
		}
	}
	return records
}

func getEndOffset(t *testing.T, client *kgo.Client, topic string) int64 {
	request := kmsg.NewPtrListOffsetsRequest()
	request.Topics = []kmsg.ListOffsetsRequestTopic{{
		Topic: topic, Partitions: []kmsg.ListOffsetsRequestTopicPartition{{CurrentLeaderEpoch: -1, Timestamp: -1}},
	}}
	var result kmsg.ListOffsetsResponseTopicPartition
	servers.WaitUntil(t, "the end offset of "+topic, func() bool {
		response, err := request.RequestWith(t.Context(), client)
		if err == nil {
			result = response.Topics[0].Partitions[0]
		}
		return err == nil && result.ErrorCode == 0
	})
	return result.Offset
}

func newTimeoutContext(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), servers.DefaultTimeout)
	t.Cleanup(cancel)
	return ctx
}

// describeRecords returns "marker" for a quarantine marker, "marked " + value for a marked record, or else the value.
func describeRecords(records []*kgo.Record) (values []string) {
	for _, r := range records {
		lastHeader := ""
		if len(r.Headers) > 0 {
			lastHeader = r.Headers[len(r.Headers)-1].Key
		}
		switch lastHeader {
		case violation.MarkerHeader:
			values = append(values, "marker")
		case violation.MarkHeader:
			values = append(values, "marked "+string(r.Value))
		default:
			values = append(values, string(r.Value))
		}
	}
	return values
}

// getExpectedValues returns the expected result of describeRecords after values are produced to a topic in mode.
func getExpectedValues(mode string, values []string) (expected []string) {
	for _, value := range values {
		switch {
		case !isInvalid(value) || mode == "observe":
			expected = append(expected, value)
		case mode == "mark":
			expected = append(expected, "marked "+value)
		case mode == "quarantine":
			expected = append(expected, "marker")
		}
	}
	return expected
}

func getLeader(t *testing.T, client *kgo.Client, topic string) int32 {
	request := kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: &topic}}}
	response, err := request.RequestWith(t.Context(), client)
	require.NoError(t, err)
	return response.Topics[0].Partitions[0].Leader
}

// moveLeader makes the next broker the leader of the topic's partition.
func moveLeader(t *testing.T, topic string) {
	client := cluster.NewClient(t)
	defer client.Close()
	setLeader(t, client, topic, firstBrokerID+(getLeader(t, client, topic)-firstBrokerID+1)%3)
}

func setLeader(t *testing.T, client *kgo.Client, topic string, leader int32) {
	var replicas []int32
	for i := range int32(3) {
		replicas = append(replicas, firstBrokerID+(leader-firstBrokerID+i)%3)
	}
	assign := kmsg.NewPtrAlterPartitionAssignmentsRequest()
	assign.Topics = []kmsg.AlterPartitionAssignmentsRequestTopic{{
		Topic: topic, Partitions: []kmsg.AlterPartitionAssignmentsRequestTopicPartition{{Replicas: replicas}},
	}}
	assigned, err := assign.RequestWith(t.Context(), client)
	require.NoError(t, err)
	require.NoError(t, kerr.ErrorForCode(assigned.Topics[0].Partitions[0].ErrorCode))
	elect := kmsg.NewPtrElectLeadersRequest()
	elect.Topics = []kmsg.ElectLeadersRequestTopic{{Topic: topic, Partitions: []int32{0}}}
	servers.WaitUntil(t, "the leader of "+topic+" to change", func() bool {
		_, err := elect.RequestWith(t.Context(), client)
		return err == nil && getLeader(t, client, topic) == leader
	})
}
