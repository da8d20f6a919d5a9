//go:build real

package gate

import (
	"fmt"
	"slices"
	"testing"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
	"tallygate/test/servers"
)

// The Java client does not return to its bootstrap address once it has broker metadata. It therefore recovers only if
// the new instance serves the same advertised addresses.
func TestJavaProducerFailsOverToAnotherInstance(t *testing.T) {
	topic, balancer := createTopic(t, "observe"), startLoadBalancer(t)
	first := balancer.routeTo(startGate(t, gateOptions{loadBalancer: balancer}))
	producer := startProducerProcess(t, newJavaCommand(t, balancer.getAddress()))
	const settings = "batch.size=1000,metadata.recovery.strategy=none"
	requireAcknowledged(t, producer.sendValues(t, topic, settings, newMixedValues(0, 300))())

	waitForLostAck := balancer.injectBlackhole(t, newValidValue(400), true)
	results := producer.sendValues(t, topic, settings, newMixedValues(300, 600))
	waitForLostAck()
	readCommitted(t, topic, 401)
	first.Kill()
	balancer.routeTo(startGate(t, gateOptions{loadBalancer: balancer}))

	requireAcknowledged(t, results())
	requireAcknowledged(t, producer.sendValues(t, topic, settings, newMixedValues(600, 900))())
	require.Equal(t, newMixedValues(0, 900), describeRecords(readCommitted(t, topic, 900)))
}

// runWithEachProducer runs test with an idempotent and a transactional producer of each language.
func runWithEachProducer(t *testing.T, test func(t *testing.T, p clientProgram, settings string)) {
	for language, p := range map[string]clientProgram{"java": newJavaCommand, "python": newPythonCommand} {
		t.Run(language+"-idempotent", func(t *testing.T) { test(t, p, "enable.idempotence=true") })
		t.Run(language+"-transactional", func(t *testing.T) { test(t, p, "transactional.id="+getUniqueName(t, "id")) })
	}
}

// requireExactlyOnceRedrive checks that each valid record was appended once, and that each invalid one is redriven
// once.
func requireExactlyOnceRedrive(t *testing.T, g *gateProcess, topic string, sent []string) {
	expected := getExpectedValues("quarantine", sent)
	require.Equal(t, expected, describeRecords(readCommitted(t, topic, len(expected))))
	invalid := slices.DeleteFunc(slices.Clone(sent), func(value string) bool { return !isInvalid(value) })
	require.Len(t, runViolationsCommand[quarantine.Record](t, g, "redrive", "--topic", topic, "--force"), len(invalid))
	require.Empty(t, runViolationsCommand[quarantine.Record](t, g, "redrive", "--topic", topic, "--force"))
	require.ElementsMatch(t, invalid,
		describeRecords(readCommitted(t, topic, len(expected)+len(invalid)))[len(expected):])
}

func TestQuarantineWithLostAck(t *testing.T) {
	runWithEachProducer(t, func(t *testing.T, p clientProgram, settings string) {
		topic, balancer := createTopic(t, "quarantine"), startLoadBalancer(t)
		first, second := balancer.routeTo(startGate(t, gateOptions{loadBalancer: balancer})), startGate(t,
			gateOptions{loadBalancer: balancer})
		producer := startProducerProcess(t, p(t, balancer.getAddress()))
		requireAcknowledged(t, producer.sendValues(t, topic, settings, newMixedValues(0, 10))())

		direct := cluster.NewClient(t)
		before, waitForLostAck := getEndOffset(t, direct, topic), balancer.injectBlackhole(t, newInvalidValue(13), true)
		results := producer.sendValues(t, topic, settings, newMixedValues(10, 20))
		waitForLostAck()
		servers.WaitUntil(t, "the batch to be appended", func() bool {
			return getEndOffset(t, direct, topic) >= before+4
		})
		balancer.routeTo(second)
		first.Kill()

		requireAcknowledged(t, results())
		requireAcknowledged(t, producer.sendValues(t, topic, settings, newMixedValues(20, 30))())
		requireExactlyOnceRedrive(t, second, topic, newMixedValues(0, 30))
	})
}

func TestCrashAfterQuarantineWrite(t *testing.T) {
	runWithEachProducer(t, func(t *testing.T, p clientProgram, settings string) {
		topic, balancer, inner := createTopic(t, "quarantine"), startLoadBalancer(t), startLoadBalancer(t)
		// A gate without rules advertises inner as the brokers' address, so that inner can drop the write of the
		// markers.
		inner.routeTo(startGate(t, gateOptions{loadBalancer: inner, replacements: []string{"*.quarantine", "none"}}))
		first := balancer.routeTo(startGate(t,
			gateOptions{loadBalancer: balancer, kafkaKeys: "brokers: [" + inner.getAddress() + "]"}))
		producer := startProducerProcess(t, p(t, balancer.getAddress()))

		waitForLostWrite := inner.injectBlackhole(t, violation.MarkerHeader, false)
		results := producer.sendValues(t, topic, settings, newMixedValues(0, 10))
		waitForLostWrite()
		second := balancer.routeTo(startGate(t, gateOptions{loadBalancer: balancer}))
		orphans := runViolationsCommand[quarantine.Record](t, second, "quarantined", "--all")
		require.NotEmpty(t, orphans)
		require.Equal(t, quarantine.Unconfirmed, orphans[0].State)
		first.Kill()

		requireAcknowledged(t, results())
		requireExactlyOnceRedrive(t, second, topic, newMixedValues(0, 10))
	})
}

func TestAbortedTransactionIsNotRedriven(t *testing.T) {
	topic, g := createTopic(t, "quarantine"), startGate(t, gateOptions{})
	client := newFranzClient(t, g.getAddress(), kgo.TransactionalID(getUniqueName(t, "id")))
	for i, end := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit} {
		require.NoError(t, client.BeginTransaction())
		require.NoError(t, produceValues(t, client, topic, newMixedValues(10*i, 10*i+10)...).FirstErr())
		require.NoError(t, client.EndTransaction(t.Context(), end))
	}
	requireExactlyOnceRedrive(t, g, topic, newMixedValues(10, 20))
}

func TestRedriveAfterMarkerHasExpired(t *testing.T) {
	topic, g := createTopic(t, "quarantine"), startGate(t, gateOptions{})
	client := newFranzClient(t, g.getAddress())
	require.NoError(t, produceValues(t, client, topic, newInvalidValue(0)).FirstErr())
	require.NoError(t, produceValues(t, client, topic, newInvalidValue(1)).FirstErr())
	expire := kmsg.DeleteRecordsRequest{TimeoutMillis: 60_000, Topics: []kmsg.DeleteRecordsRequestTopic{{
		Topic: topic, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Offset: 1}},
	}}}
	_, err := expire.RequestWith(t.Context(), client)
	require.NoError(t, err)

	require.Len(t, runViolationsCommand[quarantine.Record](t, g, "redrive", "--topic", topic, "--force"), 1)
	remaining := runViolationsCommand[quarantine.Record](t, g, "quarantined")
	require.Len(t, remaining, 1)
	require.Equal(t, quarantine.Expired, remaining[0].State)
	require.Len(t, runViolationsCommand[quarantine.Record](t, g, "redrive", remaining[0].ID, "--force"), 1)
	require.Empty(t, runViolationsCommand[quarantine.Record](t, g, "quarantined"))
	require.Equal(t, []string{"marker", newInvalidValue(1), newInvalidValue(0)},
		describeRecords(readCommitted(t, topic, 3)))
}

func TestRejectedTransactionAbortsAndNextCommits(t *testing.T) {
	topic := createTopic(t, "reject")
	client := newFranzClient(t, startGate(t, gateOptions{}).getAddress(), kgo.TransactionalID(getUniqueName(t, "id")))
	require.NoError(t, client.BeginTransaction())
	require.NoError(t, produceValues(t, client, topic, newValidValue(0)).FirstErr())
	require.ErrorIs(t, produceValues(t, client, topic, newInvalidValue(1)).FirstErr(), kerr.InvalidRecord)
	require.NoError(t, client.EndTransaction(t.Context(), kgo.TryAbort))
	require.NoError(t, client.BeginTransaction())
	require.NoError(t, produceValues(t, client, topic, newValidValue(2)).FirstErr())
	require.NoError(t, client.EndTransaction(t.Context(), kgo.TryCommit))
	require.Equal(t, []string{newValidValue(2)}, describeRecords(readCommitted(t, topic, 1)))
}

// If the gate returned a retriable error for the invalid batch and forwarded the next, librdkafka would report both as
// delivered. The invalid batch is first, because a broker accepts any sequence number from an unknown producer.
func TestFailedQuarantineWriteLosesNoRecord(t *testing.T) {
	topic, quarantineTopic := createTopic(t, "quarantine"), createTopic(t, "tg.quarantine", "max.message.bytes=1")
	g := startGate(t, gateOptions{})
	results := startProducerProcess(t, newPythonCommand(t, g.getAddress())).sendValues(t, topic,
		"enable.idempotence=true,batch.num.messages=1", newMixedValues(3, 10))
	g.WaitForLog(t, "writing to the quarantine topic")

	removeLimit := kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{{
		ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: quarantineTopic,
		Configs: []kmsg.IncrementalAlterConfigsRequestResourceConfig{{Name: "max.message.bytes",
			Op: kmsg.IncrementalAlterConfigOpDelete}},
	}}}
	_, err := removeLimit.RequestWith(t.Context(), cluster.NewClient(t))
	require.NoError(t, err)
	requireAcknowledged(t, results())
	requireExactlyOnceRedrive(t, g, topic, newMixedValues(3, 10))
}

// Rejecting the retry would report a failure to the producer for a record that is stored.
func TestRetryUnderStricterRulesIsNotRejected(t *testing.T) {
	const idempotent = "enable.idempotence=true"
	for library, connect := range map[string]func(*testing.T, string) sender{
		"java":     clientProgram(newJavaCommand).newLibrary(idempotent).startProducer,
		"python":   clientProgram(newPythonCommand).newLibrary(idempotent).startProducer,
		"franz-go": franzGo.startProducer,
		"sarama": func(t *testing.T, address string) sender {
			config := newSaramaConfig()
			config.Producer.Compression = sarama.CompressionNone // The load balancer matches the value's bytes.
			return newSaramaSender(t, address, config)
		},
	} {
		t.Run(library, func(t *testing.T) {
			topic, balancer := createTopic(t, "reject"), startLoadBalancer(t)
			lenient := balancer.routeTo(startGate(t,
				gateOptions{loadBalancer: balancer, replacements: []string{"> 0", ">= 0"}}))
			strict, send := startGate(t, gateOptions{loadBalancer: balancer}), connect(t, balancer.getAddress())
			requireAcknowledged(t, send(topic, newValidValue(0)))

			waitForLostAck, retried := balancer.injectBlackhole(t, newInvalidValue(1), true), make(chan []string, 1)
			go func() {
				defer close(retried)
				retried <- send(topic, newInvalidValue(1))
			}()
			waitForLostAck()
			readCommitted(t, topic, 2)
			balancer.routeTo(strict)
			lenient.Kill()

			result := <-retried
			requireAcknowledged(t, send(topic, newValidValue(2)))
			require.Equal(t, []string{newValidValue(0), newInvalidValue(1), newValidValue(2)},
				describeRecords(readCommitted(t, topic, 2)))
			require.Equal(t, []string{""}, result)
			require.NotEmpty(t, send(topic, newInvalidValue(3))[0])
		})
	}
}

// A non-idempotent producer duplicates every record whose acknowledgement is lost.
func TestShutdownUnderLoadCausesNoDuplicates(t *testing.T) {
	topic, balancer := createTopic(t, "observe"), startLoadBalancer(t)
	first, second := balancer.routeTo(startGate(t, gateOptions{loadBalancer: balancer})), startGate(t,
		gateOptions{loadBalancer: balancer})
	sent := newMixedValues(0, 1000)
	results := startProducerProcess(t, newJavaCommand(t, balancer.getAddress())).sendValues(t, topic,
		"enable.idempotence=false,max.in.flight.requests.per.connection=1,batch.size=200", sent)
	direct := cluster.NewClient(t)
	servers.WaitUntil(t, "the load", func() bool { return getEndOffset(t, direct, topic) > 0 })
	balancer.routeTo(second)
	require.Zero(t, first.Stop(t))

	requireAcknowledged(t, results())
	require.Equal(t, sent, describeRecords(readCommitted(t, topic, len(sent))))
	require.Zero(t, second.Stop(t))
	require.Contains(t, runViolationsCommand[violation.Rate](t, first, "stats"),
		violation.Rate{Topic: topic, Team: "billing", CheckedCount: 1000, FailedCount: 200})
}

func TestNewBrokerIsDiscovered(t *testing.T) {
	topic, lateBroker, direct := createTopic(t, "observe"), cluster.Brokers[2], cluster.NewClient(t)
	lateBroker.Stop(t)
	g := startGate(t, gateOptions{})
	require.NotContains(t, g.ReadLog(), fmt.Sprint("broker=", lateBroker.ID))
	lateBroker.Restart(t)
	g.WaitForPort(t, servers.FormatAddress(g.bootstrapPort+3)) // No client has requested metadata yet.

	setLeader(t, direct, topic, int32(lateBroker.ID))
	require.NoError(t, produceValues(t, newFranzClient(t, g.getAddress()), topic, newValidValue(0)).FirstErr())
}
