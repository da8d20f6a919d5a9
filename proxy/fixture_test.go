package proxy

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/internal/violation"
	"tallygate/test/servers"
)

const (
	validValue   = `{"Name":"Service A","Timestamp":1}`
	invalidValue = `{"Name":"Service A","Timestamp":0}`
)

// fixtureTopology has one topic for each mode, named after it.
const fixtureTopology = `
kafka: {brokers: [%s], %s}
teams: {billing: {owns: [Service A]}, platform: {}}
x-rules: &rules
  owner: row.Name
  team: platform
  fields:
    Name: string
    Timestamp: {type: int, rule: row.Timestamp > 0}
gate:
  listen: %s
  %s
  topics:
    observe: *rules
    slow:
      team: billing
      checks: {pairs: "row.Items.all(a, row.Items.all(b, a == b))"}
    mark*: {<<: *rules, mode: mark}
    quarantine*: {<<: *rules, mode: quarantine}
    reject: {<<: *rules, mode: reject}
`

type fixtureOptions struct {
	clusterOptions []kfake.Opt
	// kafkaKeys and gateKeys are YAML for the kafka and gate sections.
	kafkaKeys, gateKeys string
}

// fixture is a gate that proxies a kfake cluster.
type fixture struct {
	*testing.T
	cluster       *kfake.Cluster
	client        *topics.Client
	gate          *Gate
	bootstrapPort int
	topologyText  string
	clients       []*kgo.Client
	// stopGate waits for shutdown, which flushes the final report.
	stopGate func()
}

func newFixture(t *testing.T, options fixtureOptions) *fixture {
	t.Parallel()
	cluster, err := kfake.NewCluster(append([]kfake.Opt{
		kfake.NumBrokers(1), kfake.SeedTopics(1, "observe", "mark", "quarantine", "reject", "unchecked", "slow"),
	}, options.clusterOptions...)...)
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	f := &fixture{T: t, cluster: cluster, bootstrapPort: servers.ReservePorts(t, 12)}
	f.topologyText = fmt.Sprintf(fixtureTopology, cluster.ListenAddrs()[0], options.kafkaKeys, f.getAddress(),
		options.gateKeys)
	f.client = f.newDirectClient()
	f.startGate()
	return f
}

// newDirectClient returns a client that bypasses the gate. It has no cached metadata, so it finds new topics.
func (f *fixture) newDirectClient() *topics.Client {
	client, err := plan.NewClient(f.parseTopology(), slog.New(slog.DiscardHandler))
	require.NoError(f, err)
	f.Cleanup(client.Close)
	return client
}

func (f *fixture) getAddress() string { return servers.FormatAddress(f.bootstrapPort) }

// parseTopology applies replacements, which are pairs of old and new strings, to topologyText.
func (f *fixture) parseTopology(replacements ...string) *config.Topology {
	topology, err := config.Parse("t.yaml", []byte(strings.NewReplacer(replacements...).Replace(f.topologyText)))
	require.NoError(f, err)
	return topology
}

func (f *fixture) startGate() {
	gate, err := New(f.parseTopology(), f.client, slog.New(slog.NewTextHandler(f.Output(), nil)),
		prometheus.NewRegistry())
	require.NoError(f, err)
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error, 1)
	go func() { done <- gate.Run(ctx) }()
	select {
	case <-gate.Ready():
	case err := <-done:
		require.FailNow(f, "the gate did not start", err)
	}
	f.gate, f.stopGate = gate, sync.OnceFunc(func() {
		cancel()
		require.NoError(f, <-done)
	})
	f.Cleanup(f.stopGate)
}

// newClient returns a client that fails the test if it dials anything but the gate.
func (f *fixture) newClient(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append([]kgo.Opt{
		kgo.SeedBrokers(f.getAddress()), kgo.ClientID("test"), kgo.MetadataMinAge(10 * time.Millisecond),
		kgo.RetryBackoffFn(func(int) time.Duration { return 10 * time.Millisecond }), kgo.WithHooks(f),
	}, options...)...)
	require.NoError(f, err)
	f.Cleanup(client.Close)
	f.clients = append(f.clients, client)
	return client
}

func (f *fixture) OnBrokerConnect(b kgo.BrokerMetadata, _ time.Duration, _ net.Conn, _ error) {
	if int(b.Port) < f.bootstrapPort || int(b.Port) >= f.bootstrapPort+12 {
		f.Errorf("a client bypassed the gate and connected to port %d", b.Port)
	}
}

func (f *fixture) produceValues(client *kgo.Client, topic string, values ...string) error {
	var records []*kgo.Record
	for _, v := range values {
		records = append(records, &kgo.Record{Topic: topic, Value: []byte(v)})
	}
	return client.ProduceSync(f.Context(), records...).FirstErr()
}

func (f *fixture) readRecords(topic string) (records []recordbatch.Record) {
	err := f.newDirectClient().ScanTopic(f.Context(), topic, func(_ kafka.Partition, record *kafka.Record) error {
		records = append(records, *record)
		return nil
	})
	require.NoError(f, err)
	return records
}

// readValues returns the record values of topic, with "marker" for each quarantine marker.
func (f *fixture) readValues(topic string) (values []string) {
	for _, record := range f.readRecords(topic) {
		if violation.IsMarker(&record) {
			record.Value = []byte("marker")
		}
		values = append(values, string(record.Value))
	}
	return values
}

// stopAndReadReports stops the gate, and returns its violations and the sum of its counts.
func (f *fixture) stopAndReadReports() (violations []violation.Violation, total violation.TeamCount) {
	for _, client := range f.clients {
		client.Close() // An open connection would delay the shutdown by lingerTimeout.
	}
	f.stopGate()
	for _, value := range f.readDistinctValues(f.client.Topics.Violations.Name) {
		v, err := violation.Decode([]byte(value))
		require.NoError(f, err)
		violations = append(violations, v)
	}
	for _, value := range f.readDistinctValues(f.client.Topics.GateCounts.Name) {
		counts, err := violation.DecodeCountReport([]byte(value))
		require.NoError(f, err)
		for _, count := range counts.Counts {
			total.Add(&count)
		}
	}
	return violations, total
}

// readDistinctValues omits duplicates, because the gate repeats a flush that its shutdown interrupts.
func (f *fixture) readDistinctValues(topic string) (values []string) {
	for _, record := range f.readRecords(topic) {
		if !slices.Contains(values, string(record.Value)) {
			values = append(values, string(record.Value))
		}
	}
	return values
}

// rawConn sends requests that no client library would send.
type rawConn struct {
	net.Conn
	t *testing.T
}

func (f *fixture) dialGate(portOffset int) rawConn {
	conn, err := net.Dial("tcp", servers.FormatAddress(f.bootstrapPort+portOffset))
	require.NoError(f, err)
	require.NoError(f, conn.SetDeadline(time.Now().Add(servers.DefaultTimeout)))
	f.Cleanup(func() { conn.Close() })
	return rawConn{conn, f.T}
}

func encodeRequest(request kmsg.Request, correlationID int32) []byte {
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID("test")).AppendRequest(nil, request, correlationID)
}

func (conn rawConn) sendRequest(request kmsg.Request) {
	_, err := conn.Write(encodeRequest(request, 1))
	require.NoError(conn.t, err)
}

// readFrame reads exactly one frame.
func readFrame(r io.Reader, limit int) (*frame, error) {
	var buffer bytes.Buffer
	size, err := peekFrameSize(bufio.NewReader(io.TeeReader(io.LimitReader(r, sizeFieldBytes), &buffer)), limit)
	if err == nil {
		_, err = io.CopyN(&buffer, r, int64(size-sizeFieldBytes))
	}
	return &frame{bytes: buffer.Bytes()}, err
}

func (conn rawConn) readResponse(request kmsg.Request) kmsg.Response {
	f, err := readFrame(conn, math.MaxInt32)
	require.NoError(conn.t, err)
	response, _, err := decodeResponse(f, request)
	require.NoError(conn.t, err)
	return response
}

func (conn rawConn) produceBatch(topic string, records []byte) kmsg.ProduceResponseTopicPartition {
	request := newProduceRequest(12, -1, topic, records)
	conn.sendRequest(request)
	return conn.readResponse(request).(*kmsg.ProduceResponse).Topics[0].Partitions[0]
}

func (conn rawConn) requireClosed() {
	_, err := readFrame(conn, math.MaxInt32)
	require.Error(conn.t, err)
	require.NotContains(conn.t, err.Error(), "timeout")
	conn.Close()
}

func newProduceRequest(version, acks int16, topic string, records []byte) *kmsg.ProduceRequest {
	return &kmsg.ProduceRequest{Version: version, Acks: acks, TimeoutMillis: 30_000, Topics: []kmsg.ProduceRequestTopic{
		{Topic: topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Records: records}}},
	}}
}

func newRecords(values ...string) (records []recordbatch.Record) {
	for _, v := range values {
		records = append(records, recordbatch.Record{TimeMillis: time.Now().UnixMilli(), Value: []byte(v)})
	}
	return records
}

func encodeValues(values ...string) []byte {
	return recordbatch.Encode(nil, recordbatch.None, newRecords(values...))
}
