//go:build real

package gate

import (
	"cmp"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

const topologyText = `
kafka: {prefix: %s, %s}
teams: {billing: {owns: [Service A]}, platform: {}}
x-rules: &rules
  owner: row.Name
  team: platform
  fields:
    Name: string
    Timestamp: {type: int, optional: true, rule: row.Timestamp > 0}
    Card: {optional: true, sensitive: true}
gate:
  listen: %s
  advertise: %s
  first_broker: 1001
  %s
  topics:
    "*.observe": *rules
    "*.mark": {<<: *rules, mode: mark}
    "*.quarantine": {<<: *rules, mode: quarantine}
    "*.reject": {<<: *rules, mode: reject}
`

type gateOptions struct {
	// kafkaKeys replaces the keys of the kafka section, and gateKeys is added to the gate section.
	kafkaKeys, gateKeys string
	// If loadBalancer is set, the gate advertises its address.
	loadBalancer *loadBalancer
	// replacements are pairs of old and new strings, which are applied to the topology.
	replacements []string
	// extraRoles run in the same process as the proxy role.
	extraRoles []string
	// startupLog is the log text to wait for, if the gate is not expected to become ready.
	startupLog string
}

// gateProcess is a running gate. The gates of one test share a topic prefix.
type gateProcess struct {
	*servers.Process
	bootstrapPort                int
	topologyFile, consoleAddress string
}

func formatKafkaKeys(listener, tls string) string {
	return fmt.Sprintf("brokers: [%s], tls: {ca: %s, %s}", strings.Join(cluster.ListAddresses(listener), ","),
		authority.CertificatePath, tls)
}

func startGate(t *testing.T, o gateOptions) *gateProcess {
	g := &gateProcess{bootstrapPort: servers.ReservePorts(t, portCount), consoleAddress: servers.ReserveAddress(t)}
	advertise := g.getAddress()
	if o.loadBalancer != nil {
		advertise = o.loadBalancer.getAddress()
	}
	text := fmt.Sprintf(topologyText, getUniqueName(t, "tg"), cmp.Or(o.kafkaKeys, formatKafkaKeys(tlsListener, "")),
		g.getAddress(), advertise, o.gateKeys)
	g.topologyFile = servers.WriteFile(t, "topology.yaml", strings.NewReplacer(o.replacements...).Replace(text))
	g.Process = servers.StartTallygate(t,
		append([]string{"-f", g.topologyFile, "run", "--listen", g.consoleAddress, "proxy"}, o.extraRoles...)...)
	g.WaitForLog(t, cmp.Or(o.startupLog, "the gate is listening"))
	return g
}

func (g *gateProcess) getAddress() string { return servers.FormatAddress(g.bootstrapPort) }

func (g *gateProcess) editTopology(t *testing.T, old, updated string) {
	text, err := os.ReadFile(g.topologyFile)
	require.NoError(t, err)
	require.Contains(t, string(text), old)
	require.NoError(t, os.WriteFile(g.topologyFile, []byte(strings.ReplaceAll(string(text), old, updated)), 0o600))
}

// runViolationsCommand runs `tallygate violations` with args, and decodes its JSON lines.
func runViolationsCommand[V any](t *testing.T, g *gateProcess, args ...string) []V {
	return servers.RunJSONCommand[V](t, append([]string{"-f", g.topologyFile, "violations"}, args...)...)
}

func newFranzClient(t *testing.T, address string, options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append([]kgo.Opt{kgo.SeedBrokers(address), kgo.MetadataMinAge(100 * time.Millisecond)},
		options...)...)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return client
}

func produceValues(t *testing.T, client *kgo.Client, topic string, values ...string) kgo.ProduceResults {
	var records []*kgo.Record
	for _, value := range values {
		records = append(records, &kgo.Record{
			Topic: topic, Key: []byte("key"), Value: []byte(value),
			Headers: []kgo.RecordHeader{{Key: "trace", Value: []byte("1")}},
		})
	}
	return client.ProduceSync(newTimeoutContext(t), records...)
}
