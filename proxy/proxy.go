// Package proxy is the gate: a Kafka proxy that checks records against their topic's rules.
//
// Each client connection has a dedicated broker connection (session.go). Requests and responses are streamed
// (stream.go), except that produce requests are checked (produce.go), and that broker addresses and API versions are
// rewritten (protocol.go). All buffered data counts against one memory budget (budget.go).
//
// In observe mode a batch is queued for checking after the broker has acknowledged it (queue.go). In the other modes it
// is checked, and possibly rewritten, before it is forwarded (enforce.go). Violations are reported only after the
// broker's response (report.go), which has the offsets and the result of the client's authorization.
package proxy

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"tallygate/internal/config"
	"tallygate/internal/logging"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/proxy/validate"
)

const (
	// refreshInterval is the period at which the gate discovers brokers and reloads certificates.
	refreshInterval = time.Second
	// warningInterval limits each warning, which a client's retry loop would otherwise repeat.
	warningInterval = 5 * time.Second
)

// Gate is one instance of the gate. Instances share no state.
type Gate struct {
	settings *config.Gate
	client   *topics.Client
	log      *slog.Logger
	rules    atomic.Pointer[validate.Rules]
	brokers  *brokerRegistry
	reporter *reporter

	clientTLS, brokerTLS tlsReloader

	memory              *memoryBudget
	queue               *checkQueue
	topicLimits         sync.Map // topic name to topicLimitsEntry
	connectionCount     atomic.Int64
	rejectedConnections prometheus.Counter
	goroutines          sync.WaitGroup
	ready               chan struct{}
}

// New returns the gate that t configures. Run opens its ports.
func New(t *config.Topology, client *topics.Client, log *slog.Logger, metrics prometheus.Registerer) (*Gate, error) {
	if t.Gate == nil {
		return nil, errors.New("the topology has no gate section")
	}
	log = logging.NewRateLimited(log, warningInterval)
	factory := promauto.With(metrics)
	g := &Gate{
		settings: t.Gate, client: client, log: log, clientTLS: tlsReloader{topology: t, files: t.Gate.TLS, isServer: true},
		brokers: newBrokerRegistry(t.Gate, client.Seeds, log), reporter: newReporter(client, log, factory),
		memory: newMemoryBudget(t.Gate.MemoryMiB<<20, factory), ready: make(chan struct{}),
	}
	if t.Kafka != nil && t.Kafka.TLS != nil {
		// The client certificate is omitted, because a broker would authenticate every proxied client as that principal.
		g.brokerTLS = tlsReloader{topology: t, files: &config.TLS{CA: t.Kafka.TLS.CA}}
	}
	g.queue = newCheckQueue(g)
	if err := g.loadCertificates(); err != nil {
		return nil, err
	}
	if g.brokerTLS.files != nil && t.Kafka.TLS.Cert != "" && t.Kafka.SASL == nil {
		log.Warn("the certificate of kafka.tls is not used for client connections, so the brokers treat clients as anonymous")
	}
	g.rules.Store(validate.NewRules(t))
	g.rejectedConnections = factory.NewCounter(prometheus.CounterOpts{
		Name: "tallygate_gate_refused_connections_total",
		Help: "Connections closed at once because of gate.max_connections.",
	})
	factory.NewGaugeFunc(prometheus.GaugeOpts{Name: "tallygate_gate_connections", Help: "Open client connections."},
		func() float64 { return float64(g.connectionCount.Load()) })
	return g, nil
}

// Ready returns a channel that is closed when the bootstrap port and the ports of all discovered brokers are open.
func (g *Gate) Ready() <-chan struct{} { return g.ready }

// Reload applies the rules and teams of t to subsequent requests, and keeps connections open. After an error the
// previous rules remain in effect.
func (g *Gate) Reload(t *config.Topology) error {
	if t.Gate == nil {
		return errors.New("the new topology has no gate section")
	}
	g.rules.Store(validate.NewRules(t))
	current, updated := *g.settings, *t.Gate
	current.Topics, updated.Topics = nil, nil
	if !reflect.DeepEqual(current, updated) {
		g.log.Warn("gate settings other than gate.topics take effect only after a restart")
	}
	g.log.Info("the gate's rules are reloaded", "topics", len(t.Gate.Topics))
	return nil
}

// Run serves clients until ctx is done. It then drains the in-flight requests and flushes the final report.
func (g *Gate) Run(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	g.brokers.onListen = func(listener net.Listener, brokerID int32) {
		g.goroutines.Go(func() { g.acceptConnections(ctx, listener, brokerID) })
	}
	stopReporting := g.reporter.startFlushing(ctx)
	defer func() {
		g.brokers.closeListeners()
		cancel()
		g.goroutines.Wait()
		g.queue.drain()
		stopReporting()
	}()
	g.goroutines.Go(func() { g.memory.runEviction(ctx) })

	// After a restart, running clients reconnect to the brokers' ports without a metadata request to the bootstrap
	// port, so those ports are opened eagerly.
	if err := errors.Join(g.discoverBrokers(ctx), g.brokers.registerBroker(bootstrapID, "")); err != nil {
		return err
	}
	close(g.ready)
	g.log.Info("the gate is listening", "listen", g.settings.Listen, "advertise", g.settings.GetAdvertisedAddress())

	for retry.WaitForTick(ctx, refreshInterval) == nil {
		_ = g.discoverBrokers(ctx) // registerBroker logs the error, and the next iteration retries.
		g.deleteExpiredLimits()
		if err := g.loadCertificates(); err != nil {
			g.log.Error("cannot reload TLS files; the previous certificates remain in use", "error", err)
		}
	}
	return nil
}

// discoverBrokers opens a port for each broker. It only logs a failure to reach Kafka, because the gate must be
// listening when Kafka recovers. Relayed responses register brokers too.
func (g *Gate) discoverBrokers(ctx context.Context) (listenErr error) {
	listCtx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	addresses, err := g.client.ListBrokers(listCtx)
	if err != nil && ctx.Err() == nil {
		g.log.Warn("cannot list the brokers", "error", err)
	}
	for _, id := range slices.Sorted(maps.Keys(addresses)) {
		listenErr = errors.Join(listenErr, g.brokers.registerBroker(id, addresses[id]))
	}
	return listenErr
}

func (g *Gate) loadCertificates() error {
	if err := g.clientTLS.reloadIfChanged(); err != nil {
		return fmt.Errorf("gate.tls: %w", err)
	}
	if err := g.brokerTLS.reloadIfChanged(); err != nil {
		return fmt.Errorf("kafka.tls: %w", err)
	}
	return nil
}
