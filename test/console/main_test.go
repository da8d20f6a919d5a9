//go:build real

// Package console_test drives the built binary's pages in headless Chromium, on Apache Kafka.
package console_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

var (
	kafka          *servers.Kafka
	browserContext context.Context
)

func TestMain(m *testing.M) {
	servers.Main(func(t servers.T) int {
		browserContext = startBrowser(t)
		kafka = servers.StartKafka(t, servers.KafkaOptions{})
		return m.Run()
	})
}

// environment is one deployment under test: a configuration with a unique topic prefix, two source topics and a
// webhook receiver.
type environment struct {
	t                       *testing.T
	topicPrefix, configPath string
	// consoleAddress is the console's listen address. baseURL reaches it through proxy.
	consoleAddress, baseURL string
	proxy                   *faultProxy
	webhook                 *servers.Webhook
	client                  *kgo.Client
}

// defaultSections holds the name and YAML value of each section that is added to a configuration that lacks it.
var defaultSections = [][2]string{
	{"kafka", `{brokers: [BROKERS], prefix: PREFIX}`},
	{"console", `{listen: "CONSOLE"}`},
	{"receivers", `{oncall: {webhook: "HOOK"}}`},
	{"teams", `{payments: {receivers: [oncall]}}`},
	{"sources", `{pay: {topic: PREFIX-pay, id: row.id}, ledger: {topic: PREFIX-ledger, id: row.id}}`},
	{"rules", `{settle: {team: payments, sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}}`},
	{"stages", `{filter: {partitions: 1}, map: {partitions: 1}, match: {partitions: 1}, alert: {partitions: 1}}`},
}

// newEnvironment writes a configuration from text and defaultSections, replacing the placeholders PREFIX, BROKERS,
// CONSOLE and HOOK.
func newEnvironment(t *testing.T, text string) *environment {
	address := servers.ReserveAddress(t)
	env := &environment{
		t: t, topicPrefix: strings.ToLower(t.Name()), consoleAddress: address,
		webhook: servers.StartWebhook(t), client: kafka.NewClient(t),
	}
	env.proxy, env.baseURL = startFaultProxy(t, address)
	for _, section := range defaultSections {
		if !strings.Contains("\n"+text, "\n"+section[0]+":") {
			text += fmt.Sprintf("\n%s: %s", section[0], section[1])
		}
	}
	placeholders := strings.NewReplacer(
		"PREFIX", env.topicPrefix, "BROKERS", kafka.GetBootstrapServers(), "CONSOLE", address, "HOOK", env.webhook.URL)
	env.configPath = servers.WriteFile(t, "topology.yaml", placeholders.Replace(text)+"\n")
	kafka.CreateTopic(t, env.topicPrefix+"-pay", 1)
	kafka.CreateTopic(t, env.topicPrefix+"-ledger", 1)
	return env
}

// startServer starts roles and waits for the console's port. With no roles, it starts all of them and also waits
// until the route stage has joined its group.
func (env *environment) startServer(roles ...string) *servers.Process {
	args := append([]string{"run", "-f", env.configPath, "--data", env.t.TempDir()}, roles...)
	process := servers.StartTallygate(env.t, args...)
	process.WaitForPort(env.t, env.consoleAddress)
	if len(roles) == 0 {
		process.WaitForLog(env.t, "joined stage=route")
	}
	return process
}

// produceRecords produces values to the topic of source, which is "pay" or "ledger".
func (env *environment) produceRecords(source string, values ...string) {
	env.produceRecordsAt(time.Now(), source, values...)
}

func (env *environment) produceRecordsAt(timestamp time.Time, source string, values ...string) {
	var records []*kgo.Record
	for _, value := range values {
		record := &kgo.Record{Topic: env.topicPrefix + "-" + source, Value: []byte(value), Timestamp: timestamp}
		records = append(records, record)
	}
	require.NoError(env.t, env.client.ProduceSync(env.t.Context(), records...).FirstErr())
}

// produceInternalRecord produces a record to the internal topic with the suffix name, such as "silences".
func (env *environment) produceInternalRecord(name string, key, value []byte) {
	record := &kgo.Record{Topic: env.topicPrefix + "." + name, Key: key, Value: value}
	require.NoError(env.t, env.client.ProduceSync(env.t.Context(), record).FirstErr())
}

// formatRuleWithBreaker returns a rules section whose breaker trips above maxCaseCount open cases.
func formatRuleWithBreaker(maxCaseCount int) string {
	return fmt.Sprintf(`
rules:
  settle: {team: payments, sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s, breaker: {cases: %d}}`,
		maxCaseCount)
}
