package main

import (
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/codec"
	"tallygate/test/servers"
)

const captureTopology = `
kafka: {brokers: [%s], prefix: %s}
databases: {shop: {url: "%s"}}
sources: {pay: {table: shop.payment}}
`

// benchCapture measures the capture of a table's rows into Kafka, against Debezium.
func benchCapture(t servers.T, b *bench) {
	kafka := startBroker(t)
	for _, w := range []struct {
		name string
		// rowsPerTransaction is 0 if the rows exist before the capturers' first start.
		rowCount, rowsPerTransaction int
	}{{"bulk", 1_000_000, 1000}, {"one-row transactions", 300_000, 1}, {"snapshot", 1_000_000, 0}} {
		b.runWorkload(t, w.name, func(t servers.T) {
			job := &captureJob{kafka: kafka, db: startPayments(t), rowCount: b.getSize(w.rowCount)}
			writeBacklog := sync.OnceFunc(func() { job.db.insertRows(t, b.seed, job.rowCount, w.rowsPerTransaction) })
			newSide := func(name string, roundCount int, deploy func(servers.T) deployment) side {
				getNextDeployment := prepareDeployments(b, name, roundCount, func() deployment {
					d := deploy(t)
					if w.rowsPerTransaction > 0 {
						d.initializePosition(t, kafka, func(t servers.T) {
							job.db.RunSQL(t, "UPDATE shop.payment SET revision = revision + 1")
						})
					}
					return d
				})
				return side{name: name, runRound: func(t servers.T) sample {
					writeBacklog()
					return job.measureCapture(t, getNextDeployment())
				}}
			}
			peer := newSide("Debezium", b.roundCount+1, job.newDebeziumDeployer(t))
			peer.warmUp, peer.goals = asWarmUp(peer.runRound), []goal{{throughputMetric, 3}}
			b.compareSides(t, w.name, newSide(tallygateName, b.roundCount, job.deployTallygate), peer)
		})
	}
}

type captureJob struct {
	kafka    *servers.Kafka
	db       paymentDatabase
	rowCount int
}

// createDeployment creates the output topic, with LogAppendTime timestamps.
func (j *captureJob) createDeployment(t servers.T, suffix string) deployment {
	prefix := newPrefix(t, j.kafka)
	j.kafka.CreateTopic(t, prefix+suffix, partitionCount, "message.timestamp.type=LogAppendTime",
		"max.message.bytes=16777216")
	return deployment{prefix: prefix, topic: prefix + suffix, streamingOp: "u"}
}

func (j *captureJob) deployTallygate(t servers.T) deployment {
	d := j.createDeployment(t, ".changes")
	d.streamingOp = "clock"
	file := servers.WriteFile(t, "topology.yaml",
		fmt.Sprintf(captureTopology, j.kafka.GetBootstrapServers(), d.prefix, j.db.GetURL()))
	d.start = func(t servers.T) (*servers.Process, func()) {
		p := servers.StartTallygate(t, "run", "ingest", "-f", file, "--listen", servers.ReserveAddress(t))
		return p, func() { require.Zero(t, p.Stop(t)) }
	}
	return d
}

func (j *captureJob) newDebeziumDeployer(parentScope servers.T) func(servers.T) deployment {
	createConnector := newConnectorFactory(parentScope, j.kafka, j.db.MySQL)
	return func(t servers.T) deployment {
		d := j.createDeployment(t, ".shop.payment")
		d.start = createConnector(d.prefix, "shop.payment", nil)
		return d
	}
}

// measureCapture measures from the first row's append time to the last's, and asserts that each row is captured
// exactly once.
func (j *captureJob) measureCapture(t servers.T, d deployment) sample {
	client := j.kafka.NewClient(t)
	expectedCount := countRecords(t, client, d.topic) + int64(j.rowCount)
	p, stop := d.start(t)
	defer stop()
	stopMeter := startMeter(t, j.kafka, p)
	deadline := time.Now().Add(servers.DefaultTimeout + time.Duration(j.rowCount)*200*time.Microsecond)
	requireRunning := func() {
		require.True(t, p.IsRunning() && time.Now().Before(deadline), "exit or timeout before all rows were captured")
	}
	// Consuming the rows would compete for CPU, so poll the end offsets until all rows are written.
	for ; countRecords(t, client, d.topic) < expectedCount; time.Sleep(100 * time.Millisecond) {
		requireRunning()
	}
	measured := stopMeter(j.rowCount)

	client.AddConsumeTopics(d.topic)
	var decoder codec.JSONDecoder
	isReceived, firstMillis, lastMillis := make([]bool, j.rowCount+1), int64(math.MaxInt64), int64(0)
	for missingCount := j.rowCount; missingCount > 0; requireRunning() {
		for _, record := range pollRecords(client, time.Second) {
			envelope, err := decoder.Parse(record.Value)
			require.NoError(t, err)
			id := envelope.Get("after").Get("id").Int64()
			if id == 0 { // The record is a watermark or the sentinel row.
				continue
			}
			if isReceived[id] || envelope.Get("after").Len() != paymentColumnCount {
				require.Fail(t, "a row is duplicated or lacks columns", "%s", record.Value)
			}
			isReceived[id], missingCount = true, missingCount-1
			firstMillis = min(firstMillis, record.Timestamp.UnixMilli())
			lastMillis = max(lastMillis, record.Timestamp.UnixMilli())
		}
	}
	measured.wallSeconds = float64(lastMillis-firstMillis) / 1000
	return measured
}
