//go:build real

package gate

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"

	"tallygate/internal/violation"
	"tallygate/test/servers"
)

func TestMarksAndMarkersFailNoWriteAtTopicSizeLimit(t *testing.T) {
	const recordCount, maxBatchBytes = 6000, 100_000
	g := startGate(t, gateOptions{})
	client := newFranzClient(t, g.getAddress(), kgo.ProducerBatchMaxBytes(maxBatchBytes),
		kgo.ProducerBatchCompression(kgo.NoCompression()))
	var values []string
	for n := range recordCount {
		values = append(values, newInvalidValue(n)+strings.Repeat(" ", 20))
	}
	for _, c := range []struct{ compression, mode string }{
		{"producer", "mark"}, {"uncompressed", "mark"}, {"snappy", "mark"}, {"producer", "quarantine"},
		{"uncompressed", "quarantine"},
	} {
		topic := createTopic(t, c.compression+"."+c.mode, fmt.Sprint("max.message.bytes=", maxBatchBytes),
			"compression.type="+c.compression)
		require.NoError(t, produceValues(t, client, topic, values...).FirstErr(), topic)
		actual := describeRecords(readCommitted(t, topic, recordCount))
		require.Len(t, actual, recordCount)
		for i, expectedValue := range getExpectedValues(c.mode, values) {
			isHeaderDropped := c.compression == "uncompressed" && c.mode == "mark" && actual[i] == values[i]
			if !isHeaderDropped {
				require.Equal(t, expectedValue, actual[i], topic)
			}
		}
	}
}

func TestMarkFailsNoWriteWhenGateCannotDescribeTopic(t *testing.T) {
	topic := createTopic(t, "mark", "max.message.bytes=100000", "compression.type=uncompressed")
	g := startGate(t, gateOptions{kafkaKeys: formatKafkaKeys(saslListener,
		"") + ", sasl: {username: guest, password: " + password + "}"})
	client := newFranzClient(t, g.getAddress(), kgo.SASL(plain.Auth{User: "alice", Pass: password}.AsMechanism()),
		kgo.ProducerBatchMaxBytes(100_000), kgo.ProducerBatchCompression(kgo.NoCompression()))
	values := make([]string, 6000)
	for n := range values {
		values[n] = newInvalidValue(n)
	}
	require.NoError(t, produceValues(t, client, topic, values...).FirstErr())
	g.WaitForLog(t, "cannot read max.message.bytes")
	var actual []string
	for _, record := range readCommitted(t, topic, len(values)) {
		actual = append(actual, string(record.Value))
	}
	require.Equal(t, values, actual)
}

func TestTeamIsNotifiedOfRecordsThatSlowRuleLeftUnchecked(t *testing.T) {
	topic, hook := createTopic(t, "observe"), servers.StartWebhook(t)
	g := startGate(t, gateOptions{gateKeys: "memory_mib: 16", extraRoles: []string{"alert"}, replacements: []string{
		"teams: {", fmt.Sprintf("receivers: {a: {webhook: {url: %q}}}\nteams: {", hook.URL),
		"platform: {}", "platform: {receivers: [a]}",
		"    Name: string", `    Items: {rule: "row.Items.all(a, row.Items.all(b, a == b))"}`,
	}})
	// Checking these takes over five minutes, which exceeds the producer's timeout.
	values := slices.Repeat([]string{`{"Items":[` + strings.Repeat("1,", 899) + `1]}`}, 5000)
	require.NoError(t, produceValues(t, newFranzClient(t, g.getAddress(),
		kgo.ProducerBatchCompression(kgo.NoCompression())), topic, values...).FirstErr())
	message := servers.DecodeJSONLines[map[string]any](t, hook.WaitForRequest(t, "records passed unchecked").Body)[0]
	require.Subset(t, message, map[string]any{"team": "platform", "topic": topic, "rule": violation.UncheckedRule})
}

func TestGateIsNotReadyWithoutPublishedRules(t *testing.T) {
	topic, relay := createTopic(t, "applied"), servers.StartRelay(t, cluster.ListAddresses(tlsListener)[0])
	g := startGate(t, gateOptions{kafkaKeys: fmt.Sprintf("brokers: [%s], tls: {ca: %s}", relay.Address, authority.CertificatePath)})
	require.Zero(t, g.Stop(t))
	text, err := os.ReadFile(g.topologyFile)
	require.NoError(t, err)
	published := servers.WriteFile(t, "published.yaml", strings.Replace(string(text), "*.reject", "*.applied", 1))
	servers.MustRun(t, servers.NewTallygateCommand(t, "-f", published, "apply"))

	getStatus := func(path string) int {
		response, err := http.Get("http://" + g.consoleAddress + path)
		require.NoError(t, err)
		defer response.Body.Close()
		return response.StatusCode
	}
	relay.Disconnect()
	process := servers.StartTallygate(t, "-f", g.topologyFile, "run", "--listen", g.consoleAddress, "proxy")
	process.WaitForLog(t, "serving /healthz")
	process.WaitForLog(t, "trying again")
	require.Equal(t, http.StatusOK, getStatus("/healthz"))
	require.Equal(t, http.StatusServiceUnavailable, getStatus("/readyz"))
	_, err = net.Dial("tcp", g.getAddress())
	require.Error(t, err)

	relay.Reconnect()
	process.WaitUntil(t, "the gate to be ready", func() bool { return getStatus("/readyz") == http.StatusOK })
	require.Error(t, produceValues(t, newFranzClient(t, g.getAddress()), topic, newInvalidValue(0)).FirstErr())
}
