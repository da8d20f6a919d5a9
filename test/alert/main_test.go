//go:build real

// Package alert_test runs the built binary on Apache Kafka, with local stub servers as receivers.
package alert_test

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/query/caseindex"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

var kafka *servers.Kafka

// isFullSize selects the durations that are too long for CI.
var isFullSize = os.Getenv("TALLYGATE_FULL") != ""

func TestMain(m *testing.M) {
	servers.Main(func(t servers.T) int {
		kafka = servers.StartKafka(t, servers.KafkaOptions{})
		return m.Run()
	})
}

// fixture is one deployment: a topology with a unique topic prefix, and two source topics.
type fixture struct {
	t                                    *testing.T
	prefix, topologyFile, consoleAddress string
	client                               *kgo.Client
}

// defaultSections are added to a test's topology unless it has a section of the same name.
var defaultSections = map[string]string{
	"console": `{listen: "CONSOLE"}`,
	"sources": `{pay: {topic: PREFIX-pay, id: row.id}, ledger: {topic: PREFIX-ledger, id: row.id}}`,
	"rules":   `{settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}}`,
	"stages":  `{filter: {partitions: 1}, map: {partitions: 1}, match: {partitions: 2}, alert: {partitions: 2}}`,
}

func newFixture(t *testing.T, format string, args ...any) *fixture {
	f := &fixture{t: t, prefix: strings.ToLower(t.Name()), consoleAddress: servers.ReserveAddress(t),
		client: kafka.NewClient(t)}
	text := fmt.Sprintf(format, args...) + fmt.Sprintf("\nkafka: {brokers: [%s], prefix: PREFIX}\n", kafka.GetBootstrapServers())
	for section, value := range defaultSections {
		if !strings.Contains(text, "\n"+section+":") {
			text += section + ": " + value + "\n"
		}
	}
	f.topologyFile = servers.WriteFile(t, "topology.yaml",
		strings.NewReplacer("PREFIX", f.prefix, "CONSOLE", f.consoleAddress).Replace(text))
	kafka.CreateTopic(t, f.prefix+"-pay", 1)
	kafka.CreateTopic(t, f.prefix+"-ledger", 1)
	return f
}

// startRoles runs roles, or all roles if there are none, on an empty state directory. If the alert role is included,
// it waits until its stages have joined their consumer groups.
func (f *fixture) startRoles(roles ...string) *servers.Process {
	p := servers.StartTallygate(f.t, append([]string{"run", "-f", f.topologyFile, "--data", f.t.TempDir()}, roles...)...)
	if len(roles) == 0 || strings.Contains(strings.Join(roles, " "), "alert") {
		p.WaitForLog(f.t, "joined stage=alert")
		p.WaitForLog(f.t, "joined stage=route")
	}
	return p
}

func (f *fixture) produceRecords(records ...*kgo.Record) {
	require.NoError(f.t, f.client.ProduceSync(f.t.Context(), records...).FirstErr())
}

func (f *fixture) newRow(source, key, amount string) *kgo.Record {
	value, err := json.Marshal(map[string]any{"id": key, "no": key, "amount": json.Number(amount)})
	require.NoError(f.t, err)
	return &kgo.Record{Topic: f.prefix + "-" + source, Value: value}
}

// getConsolePath returns the body of a GET request to the console, and requires status 200.
func (f *fixture) getConsolePath(path string) string {
	response, err := http.Get("http://" + f.consoleAddress + path)
	require.NoError(f.t, err)
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	require.NoError(f.t, err)
	require.Equal(f.t, http.StatusOK, response.StatusCode, "%s", body)
	return string(body)
}

// waitForCase waits until key has a case in state, and returns that case.
func (f *fixture) waitForCase(key, state string) (c caseindex.CaseView) {
	servers.WaitUntil(f.t, "a case of "+key+" that is "+state, func() bool {
		matches := runListCommand[caseindex.CaseView](f, "cases", "list", "--key", key, "--state", state)
		if len(matches) > 0 {
			c = matches[0]
		}
		return len(matches) > 0
	})
	return c
}

// waitForHistory waits until the output of `cases show` contains text, and returns that output.
func (f *fixture) waitForHistory(id, text string) (output string) {
	servers.WaitUntil(f.t, text+" in the history", func() bool {
		output = f.mustRunCommand("cases", "show", id)
		return strings.Contains(output, text)
	})
	return output
}

func (f *fixture) runCommand(args ...string) servers.Result {
	return servers.RunCommand(f.t, servers.NewTallygateCommand(f.t, append(args, "-f", f.topologyFile)...))
}

func (f *fixture) mustRunCommand(args ...string) string {
	result := f.runCommand(args...)
	require.Zero(f.t, result.ExitCode, result.Stderr)
	return result.Stdout
}

func runListCommand[T any](f *fixture, args ...string) []T {
	return servers.RunJSONCommand[T](f.t, append(args, "-f", f.topologyFile)...)
}

func decodeJSON[T any](t *testing.T, text string) (value T) {
	require.NoError(t, json.Unmarshal([]byte(text), &value), text)
	return value
}

// listDeliveredMessages returns the messages that contain all texts and that webhook accepted with status 200.
func listDeliveredMessages(t *testing.T, webhook *servers.Webhook, texts ...string) (messages []receiver.Message) {
	for _, request := range webhook.ListRequests(texts...) {
		if request.Status == http.StatusOK {
			messages = append(messages, decodeJSON[receiver.Message](t, request.Body))
		}
	}
	return messages
}

func formatTypeField(messageType string) string { return `"type":"` + messageType + `"` }

func formatKeyField(key string) string { return `"key":"` + key + `"` }
