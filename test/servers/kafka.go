package servers

import (
	"crypto/rand"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// KafkaVersion is the version of the broker and of the Java client libraries.
	KafkaVersion = "4.4.0"
	// Plaintext names the listener that every broker has.
	Plaintext = "PLAINTEXT"

	controllerListener = "CONTROLLER"
	relayListener      = "RELAYED"
)

// FastStartJVMFlags trade peak throughput for a short startup time and a small heap.
var FastStartJVMFlags = []string{"-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData"}

// KafkaOptions describes a cluster. The zero value is one plaintext broker with id 1.
type KafkaOptions struct {
	// IDs has one id per broker. Each broker is also a controller, so a cluster of three tolerates one failure.
	IDs []int
	// Listeners maps the upper-case name of each additional listener to its protocol: SSL, SASL_PLAINTEXT or
	// SASL_SSL. Key stores and credentials are set in Properties.
	Listeners map[string]string
	// Relay, which requires a single broker, forwards to a listener that advertises Relay.Address. A client that
	// bootstraps from that address therefore sends all its requests through the relay.
	Relay *Relay
	// Properties adds to or overrides the default broker properties.
	Properties map[string]string
	// FormatArgs are passed to the storage tool, for example --add-scram.
	FormatArgs []string
	// JVMFlags overrides FastStartJVMFlags.
	JVMFlags []string
}

// Kafka is a running Apache Kafka cluster.
type Kafka struct {
	Brokers []*Broker
}

// Broker is one node of a cluster.
type Broker struct {
	*Process
	ID int
	// Addresses has the address of each listener, by name.
	Addresses map[string]string

	owner T
}

// StartKafka starts a cluster and returns once all its brokers serve clients.
func StartKafka(t T, options KafkaOptions) *Kafka {
	t.Helper()
	if options.IDs == nil {
		options.IDs = []int{1}
	}
	if options.JVMFlags == nil {
		options.JVMFlags = FastStartJVMFlags
	}
	protocols := map[string]string{Plaintext: Plaintext, controllerListener: Plaintext}
	maps.Copy(protocols, options.Listeners)
	if options.Relay != nil {
		protocols[relayListener] = Plaintext
	}
	k := &Kafka{}
	for _, id := range options.IDs {
		b := &Broker{ID: id, Addresses: map[string]string{}, owner: t}
		for name := range protocols {
			b.Addresses[name] = ReserveAddress(t)
		}
		k.Brokers = append(k.Brokers, b)
	}

	classpath := FetchClasspath(t, "org.apache.kafka:kafka_2.13:"+KafkaVersion)
	startJava := func(name string, flags []string, args ...string) *Process {
		return StartProcess(t, name, NewCommand(t, "java", slices.Concat(flags, []string{"-cp", classpath}, args)...))
	}
	clusterID := rand.Text()[:21] + "A" // 16 bytes in base64
	configPaths := make([]string, len(k.Brokers))
	for i, b := range k.Brokers {
		properties := k.buildBrokerProperties(b, protocols, t.TempDir())
		if options.Relay != nil {
			options.Relay.SetTarget(b.Addresses[relayListener])
			properties["advertised.listeners"] =
				strings.Replace(properties["listeners"], b.Addresses[relayListener], options.Relay.Address, 1)
		}
		maps.Copy(properties, options.Properties)
		configPaths[i] = WriteFile(t, "server.properties", joinPairs(properties, "=", "\n"))
		b.Process = startJava("the storage tool", FastStartJVMFlags, append([]string{
			"kafka.tools.StorageTool", "format", "--cluster-id", clusterID, "--config", configPaths[i],
		}, options.FormatArgs...)...)
	}
	for i, b := range k.Brokers {
		require.Zero(t, b.Wait(t), "formatting the log of broker %d", b.ID)
		b.Process = startJava(fmt.Sprintf("broker %d", b.ID), options.JVMFlags, "kafka.Kafka", configPaths[i])
	}
	for _, b := range k.Brokers {
		b.waitUntilStarted(t)
	}
	k.waitForMetadata(t, "all brokers to be registered", nil, func(metadata *kmsg.MetadataResponse) bool {
		return len(metadata.Brokers) == len(k.Brokers)
	})
	return k
}

func (k *Kafka) buildBrokerProperties(b *Broker, protocols map[string]string, logDirectory string) map[string]string {
	voters := map[string]string{}
	for _, voter := range k.Brokers {
		voters[strconv.Itoa(voter.ID)] = voter.Addresses[controllerListener]
	}
	replicas := strconv.Itoa(min(3, len(k.Brokers)))
	majority := strconv.Itoa(min(3, len(k.Brokers))/2 + 1)
	return map[string]string{
		"node.id":                        strconv.Itoa(b.ID),
		"process.roles":                  "broker,controller",
		"log.dirs":                       logDirectory,
		"listeners":                      joinPairs(b.Addresses, "://", ","),
		"listener.security.protocol.map": joinPairs(protocols, ":", ","),
		"inter.broker.listener.name":     Plaintext,
		"controller.listener.names":      controllerListener,
		"controller.quorum.voters":       joinPairs(voters, "@", ","),

		"default.replication.factor":                       replicas,
		"offsets.topic.replication.factor":                 replicas,
		"transaction.state.log.replication.factor":         replicas,
		"share.coordinator.state.topic.replication.factor": replicas,
		"min.insync.replicas":                              majority,
		"transaction.state.log.min.isr":                    majority,
		"share.coordinator.state.topic.min.isr":            majority,

		// The remaining properties shorten startup, rebalances and failovers.
		"offsets.topic.num.partitions":                 "3",
		"transaction.state.log.num.partitions":         "3",
		"share.coordinator.state.topic.num.partitions": "3",
		"group.initial.rebalance.delay.ms":             "0",
		"group.min.session.timeout.ms":                 "1000",
		"broker.heartbeat.interval.ms":                 "500",
		"broker.session.timeout.ms":                    "6000",
		"log.cleaner.dedupe.buffer.size":               "16777216",
	}
}

func joinPairs(pairs map[string]string, keySeparator, pairSeparator string) string {
	var parts []string
	for _, key := range slices.Sorted(maps.Keys(pairs)) {
		parts = append(parts, key+keySeparator+pairs[key])
	}
	return strings.Join(parts, pairSeparator)
}

// ListAddresses returns every broker's address on the named listener.
func (k *Kafka) ListAddresses(listener string) []string {
	var addresses []string
	for _, b := range k.Brokers {
		addresses = append(addresses, b.Addresses[listener])
	}
	return addresses
}

// GetBootstrapServers returns the comma-separated plaintext addresses, which are valid for kcat, for Java clients and
// inside a YAML flow sequence.
func (k *Kafka) GetBootstrapServers() string { return strings.Join(k.ListAddresses(Plaintext), ",") }

// Restart kills the broker if it is running, and starts it again with the same data directory and ports.
func (b *Broker) Restart(t T) {
	t.Helper()
	b.Process = b.Process.Restart(b.owner)
	b.waitUntilStarted(t)
}

func (b *Broker) waitUntilStarted(t T) { b.WaitForLog(t, "Kafka Server started") }
