//go:build real

package gate

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
	"tallygate/test/servers"
)

func TestOwningTeamIsNotifiedOfFieldAndRule(t *testing.T) {
	const record = `{"Name": "Service A", "Timestamp": 0}`
	topic, hook := createTopic(t, "observe"), servers.StartWebhook(t)
	g := startGate(t, gateOptions{extraRoles: []string{"alert"}, replacements: []string{
		"teams: {billing: {", fmt.Sprintf(`receivers:
  a: {webhook: {url: "%s/billing"}}
  b: {webhook: {url: "%[1]s/platform"}}
teams: {billing: {receivers: [a], `, hook.URL),
		"platform: {}", "platform: {receivers: [b]}",
	}})
	send := servers.NewCommand(t, "kcat", "-P", "-b", g.getAddress(), "-t", topic)
	send.Stdin = strings.NewReader(record + "\n")
	servers.MustRun(t, send)
	require.Equal(t, []string{record}, describeRecords(readCommitted(t, topic, 1)))

	request := hook.WaitForRequest(t, topic)
	require.Equal(t, "/billing", request.Path)
	message := servers.DecodeJSONLines[map[string]any](t, request.Body)[0]
	require.Subset(t, message,
		map[string]any{"team": "billing", "topic": topic, "field": "Timestamp", "rule": "row.Timestamp > 0"})
	require.Contains(t, request.Body, "Service A")
	require.Len(t, hook.ListRequests(), 1)
}

func TestRulesAreReloadedFromFile(t *testing.T) {
	topic, quarantiningTopic, g := createTopic(t, "reject"), createTopic(t, "quarantine"), startGate(t, gateOptions{})
	counter := new(connectionCounter)
	client := newFranzClient(t, g.getAddress(), kgo.WithHooks(counter))
	require.NoError(t, produceValues(t, client, quarantiningTopic, newInvalidValue(0)).FirstErr())
	require.Equal(t, quarantine.Held,
		runViolationsCommand[quarantine.Record](t, g, "redrive", "--topic", quarantiningTopic)[0].State)

	g.editTopology(t, "> 0", ">> 0")
	g.WaitForLog(t, "the previous rules remain in effect")
	require.Error(t, produceValues(t, client, topic, newInvalidValue(1)).FirstErr())
	g.editTopology(t, ">> 0", ">= 0")
	g.WaitForLog(t, "rules are reloaded")
	require.NoError(t, produceValues(t, client, topic, newInvalidValue(2)).FirstErr())
	require.Zero(t, counter.disconnects.Load())

	require.Equal(t, quarantine.Redriven,
		runViolationsCommand[quarantine.Record](t, g, "redrive", "--topic", quarantiningTopic)[0].State)
	require.Equal(t, []string{"marker", newInvalidValue(0)}, describeRecords(readCommitted(t, quarantiningTopic, 2)))
}

func TestEveryKindOfRuleIsReported(t *testing.T) {
	topic := createTopic(t, "observe")
	g := startGate(t, gateOptions{replacements: []string{"    Name: string", `    Name: string
    Lines: {optional: true, items: {fields: {Cents: int}}}`, "  team: platform", `  team: platform
  tombstones: deny
  key: {type: string, rule: meta.key == 'key'}
  headers: {trace: int}`}})
	client := newFranzClient(t, g.getAddress(), kgo.ClientID("meter-7"))
	require.NoError(t, produceValues(t, client, topic,
		`{"Name":"Service A","Card":"4111","Timestamp":0,"Lines":[{"Cents":"1"}]}`, `{"Card":"4111"`,
		strings.Repeat("[", 100_000)).FirstErr())
	require.NoError(t, client.ProduceSync(t.Context(), &kgo.Record{Topic: topic, Key: []byte("other")}).FirstErr())
	require.Zero(t, g.Stop(t))

	var messages []string
	for _, v := range runViolationsCommand[violation.Violation](t, g, "list") {
		require.Equal(t, "meter-7", v.ClientID)
		require.NotContains(t, servers.RunCommand(t,
			servers.NewTallygateCommand(t, "-f", g.topologyFile, "violations", "show", v.ID)).Stdout, `"4111"`)
		messages = append(messages, v.Team+": "+v.Message)
	}
	require.ElementsMatch(t, []string{
		"billing: Timestamp is 0, which breaks row.Timestamp > 0",
		`billing: Lines[0].Cents is "1", which is not of type int`,
		"platform: the value is not JSON: unexpected end of input at byte 14",
		"platform: the value is not JSON: more than 128 levels of nesting at byte 128",
		"platform: the value is null, and the topic denies tombstones",
		`platform: meta.key is "other", which breaks meta.key == 'key'`,
		"platform: meta.headers.trace is required, but missing or null",
	}, messages)
}

func TestViolationsAreCountedExactlyAcrossInstances(t *testing.T) {
	const recordsPerGate = 100_000
	topic := createTopic(t, "observe")
	var g *gateProcess
	for range 2 {
		g = startGate(t, gateOptions{})
		require.NoError(t, produceValues(t, newFranzClient(t, g.getAddress()), topic,
			slices.Repeat([]string{newInvalidValue(0)}, recordsPerGate)...).FirstErr())
		servers.WaitUntil(t, "the metrics", func() bool {
			response, err := http.Get("http://" + g.consoleAddress + "/metrics")
			require.NoError(t, err)
			defer response.Body.Close()
			text, err := io.ReadAll(response.Body)
			expectedLine := `tallygate_gate_failed_records_total{team="billing",topic="` + topic + `"} 100000`
			return err == nil && strings.Contains(string(text), expectedLine)
		})
		require.Zero(t, g.Stop(t))
	}
	require.Equal(t, []violation.Rate{
		{Topic: topic, Team: "billing", CheckedCount: 2 * recordsPerGate, FailedCount: 2 * recordsPerGate},
		{Topic: topic, Team: "billing", Field: "Timestamp", Rule: "row.Timestamp > 0", CheckedCount: 2 * recordsPerGate,
			FailedCount: 2 * recordsPerGate},
	}, runViolationsCommand[violation.Rate](t, g, "stats"))

	samples, sum := runViolationsCommand[violation.Violation](t, g, "list"), int64(0)
	for _, v := range samples {
		sum += v.RecordCount
	}
	require.EqualValues(t, 2*recordsPerGate, sum)
	require.Less(t, len(samples), 1000)
}

func TestOwnersAndExpressionsAreBounded(t *testing.T) {
	const ownerCount = 5000
	topic := createTopic(t, "observe")
	g := startGate(t, gateOptions{replacements: []string{"    Name: string", `    Name: string
    Pairs: {optional: true, rule: "row.Pairs.all(a, row.Pairs.all(b, a == b))"}`}})
	client := newFranzClient(t, g.getAddress())
	require.NoError(t, produceValues(t, client, topic,
		`{"Name":"Service A","Pairs":[`+strings.Repeat("1,", 100_000)+`1]}`).FirstErr())
	// Shutdown can skip the checks of records that are queued after a slow one.
	servers.WaitUntil(t, "the costly record's violation", func() bool {
		return len(runViolationsCommand[violation.Violation](t, g, "list")) > 0
	})
	var values []string
	for n := range ownerCount {
		values = append(values, fmt.Sprintf(`{"Name":"service %d","Timestamp":0}`, n))
	}
	require.NoError(t, produceValues(t, client, topic, values...).FirstErr())
	require.Zero(t, g.Stop(t))

	require.Contains(t, runViolationsCommand[violation.Violation](t, g, "list", "--team", "billing")[0].Message,
		"more than 1000000 steps")
	counts, sum := map[string]int64{}, int64(0)
	for _, v := range runViolationsCommand[violation.Violation](t, g, "list", "--team", "platform") {
		counts[v.Owner] += v.RecordCount
		sum += v.RecordCount
	}
	require.EqualValues(t, ownerCount, sum)
	require.Greater(t, counts["(others)"], int64(ownerCount/2))
}

func TestCompactedTopicRetainsValidValue(t *testing.T) {
	topic := createTopic(t, "quarantine", "cleanup.policy=compact")
	client := newFranzClient(t, startGate(t, gateOptions{}).getAddress())
	require.NoError(t, produceValues(t, client, topic, newValidValue(0)).FirstErr())
	require.Error(t, produceValues(t, client, topic, newInvalidValue(1)).FirstErr())
	require.Equal(t, []string{newValidValue(0)}, describeRecords(readCommitted(t, topic, 1)))
}

func TestRejectModeQuarantinesWithAcksZero(t *testing.T) {
	topic, g := createTopic(t, "reject"), startGate(t, gateOptions{})
	requireAcknowledged(t, startProducerProcess(t, newPythonCommand(t, g.getAddress())).sendValues(t, topic, "acks=0",
		newMixedValues(0, 5))())
	require.Equal(t, getExpectedValues("reject", newMixedValues(0, 5)), describeRecords(readCommitted(t, topic, 4)))
	require.Len(t, runViolationsCommand[quarantine.Record](t, g, "redrive", "--topic", topic, "--force"), 1)
	require.Equal(t, newInvalidValue(3), describeRecords(readCommitted(t, topic, 5))[4])
}

func TestInputAboveLimitsIsRejected(t *testing.T) {
	topic, g := createTopic(t, "reject"), startGate(t, gateOptions{})
	const maxBatchBytes = 2 * recordbatch.MaxDecompressedBytes
	client := newFranzClient(t, g.getAddress(), kgo.ProducerBatchCompression(kgo.ZstdCompression()),
		kgo.ProducerBatchMaxBytes(maxBatchBytes), kgo.BrokerMaxWriteBytes(2*maxBatchBytes))
	require.Error(t, produceValues(t, client, topic,
		newValidValue(0)+strings.Repeat(" ", recordbatch.MaxDecompressedBytes)).FirstErr())
	require.NoError(t, produceValues(t, client, topic, newValidValue(1)).FirstErr())
	servers.WaitUntil(t, "the violation", func() bool {
		actual := runViolationsCommand[violation.Violation](t, g, "list")
		return len(actual) == 1 && strings.Contains(actual[0].Message, "decompresses to more than 128 MiB")
	})

	small := startGate(t, gateOptions{gateKeys: "max_connections: 1"})
	dial := func() net.Conn {
		conn, err := net.Dial("tcp", small.getAddress())
		require.NoError(t, err)
		t.Cleanup(func() { conn.Close() })
		require.NoError(t, conn.SetDeadline(time.Now().Add(servers.DefaultTimeout)))
		return conn
	}
	first := dial()
	_, err := dial().Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	small.WaitForLog(t, "gate.max_connections is reached")
	_, err = first.Write([]byte{0x7f, 0, 0, 0})
	require.NoError(t, err)
	_, err = first.Read(make([]byte, 1))
	require.ErrorIs(t, err, io.EOF)
	small.WaitForLog(t, "exceeds the limit of 104857600")
}
