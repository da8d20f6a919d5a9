package main

import (
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"tallygate/internal/codec"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/test/servers"
)

const gateTopology = `
kafka: {brokers: [%s], prefix: gate}
teams: {billing: {owns: [Service A]}, platform: {}}
gate:
  listen: %s
  first_broker: 1
  topics:
    "*.usage":
      owner: row.Name
      team: platform
      fields:
        Name: {type: string, rule: "row.Name != ''"}
        Timestamp: {type: int, optional: true, rule: row.Timestamp > 0}
        Cost: {type: decimal, rule: row.Cost >= 0}
        Currency: {type: string, rule: "row.Currency in ['CNY', 'USD', 'EUR']"}
      checks:
        period: row.End > row.Start
`

// endpoint is a bootstrap address of the broker or of a proxy.
type endpoint struct {
	address string
	// proxy is empty for a direct connection.
	proxy []*servers.Process
	// verifyLoad waits until the proxy has finished processing load, and checks the result.
	verifyLoad func(t servers.T, load *usageLoad)
}

// benchGate measures produce requests through the gate, against Kroxylicious and a direct connection.
func benchGate(t servers.T, b *bench) {
	kafka := startBroker(t)
	// startLazily starts a proxy on first use, and runs three warm-up rounds: on few cores, one is too short for a
	// JVM's JIT compilation.
	startLazily := func(start func(servers.T, *servers.Kafka) endpoint) func() endpoint {
		return sync.OnceValue(func() endpoint {
			target := start(t, kafka)
			job := gateJob{kafka, usageRecords{300, recordbatch.None, 1000, b.seed}.encodeBatches(10),
				b.getSize(500_000)}
			for range 3 {
				servers.RunInScope(t, func(t servers.T) {
					job.newSaturationRound(func() endpoint { return target })(t)
				})
			}
			return target
		})
	}
	gate, syntaxPeer, schemaPeer := startLazily(startGate), startLazily(startSyntaxPeer), startLazily(startSchemaPeer)
	direct := func() endpoint {
		return endpoint{address: kafka.GetBootstrapServers(), verifyLoad: func(servers.T, *usageLoad) {}}
	}
	for _, w := range []struct {
		name string
		usageRecords
	}{
		{"300 B, plain", usageRecords{300, recordbatch.None, 1000, b.seed}},
		{"300 B, zstd", usageRecords{300, recordbatch.Zstd, 1000, b.seed}},
		{"4 KB, plain", usageRecords{4000, recordbatch.None, 1000, b.seed}},
		{"4 KB, zstd", usageRecords{4000, recordbatch.Zstd, 1000, b.seed}},
		{"300 B, all bad", usageRecords{300, recordbatch.None, 1, b.seed}},
	} {
		b.runWorkload(t, "flood, "+w.name, func(t servers.T) {
			job := gateJob{kafka, w.encodeBatches(usageBatchBytes / w.recordBytes),
				b.getSize(300_000_000 / w.recordBytes)}
			peers := []side{{name: "direct", runRound: job.newSaturationRound(direct)}}
			if w.recordsPerViolation > 1 { // The other peers do not report violations.
				peers = append(peers,
					job.newProxySide("Kroxylicious, schema", schemaPeer),
					job.newProxySide("Kroxylicious, syntax", syntaxPeer),
					side{name: "parsing alone", runRound: job.measureParsing, goals: []goal{{cpuMetric, 0.5}}})
			}
			b.compareSides(t, "flood, "+w.name, side{name: tallygateName, runRound: job.newSaturationRound(gate)},
				peers...)
		})
		b.runWorkload(t, "paced, "+w.name, func(t servers.T) {
			job := gateJob{kafka, w.encodeBatches(int(pacedRate * pacedInterval.Seconds())), b.getSize(3 * pacedRate)}
			job.compareLatency(t, b, "paced, "+w.name, gate, direct)
		})
	}
}

func startGate(t servers.T, kafka *servers.Kafka) endpoint {
	address, consoleAddress := servers.FormatAddress(servers.ReservePorts(t, 2)), servers.ReserveAddress(t)
	file := servers.WriteFile(t, "topology.yaml", fmt.Sprintf(gateTopology, kafka.GetBootstrapServers(), address))
	p := servers.StartTallygate(t, "run", "proxy", "-f", file, "--listen", consoleAddress)
	p.WaitForLog(t, "the gate is listening")
	return endpoint{address, []*servers.Process{p}, func(t servers.T, load *usageLoad) {
		p.WaitUntil(t, "every record to be checked", func() bool {
			return readGateCount(t, consoleAddress, "checked", load.topic) == load.recordCount.Load()
		})
		require.Equal(t, load.invalidCount.Load(), readGateCount(t, consoleAddress, "failed", load.topic))
	}}
}

// readGateCount sums a topic's checked or failed records over all teams.
func readGateCount(t servers.T, consoleAddress, kind, topic string) (sum int64) {
	response, err := http.Get("http://" + consoleAddress + "/metrics")
	require.NoError(t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(t, err)
	for line := range strings.Lines(string(text)) {
		series, value, found := strings.Cut(line, `"`+topic+`"} `)
		if found && strings.HasPrefix(series, "tallygate_gate_"+kind) {
			n, err := strconv.ParseFloat(strings.TrimSpace(value), 64)
			require.NoError(t, err)
			sum += int64(n)
		}
	}
	return sum
}

type gateJob struct {
	kafka       *servers.Kafka
	batches     []usageBatch
	recordCount int
}

// measureLoad measures send on a new topic.
func (j gateJob) measureLoad(t servers.T, target endpoint, send func(*usageLoad)) sample {
	topic := newPrefix(t, j.kafka) + ".usage"
	j.kafka.CreateTopic(t, topic, partitionCount)
	probe := connectLoad(t, j.kafka.GetBootstrapServers(), topic, j.batches)
	servers.WaitUntil(t, "every partition to have a leader", func() bool {
		return probe.sendBatches(0, partitionCount) == nil
	})
	load := connectLoad(t, target.address, topic, j.batches)
	stopMeter, start := startMeter(t, j.kafka, target.proxy...), time.Now()
	send(load)
	sendDuration := time.Since(start)
	target.verifyLoad(t, load)
	measured := stopMeter(int(load.recordCount.Load()))
	// The wall time is that of the producers. The CPU time also includes the gate's asynchronous checks.
	measured.wallSeconds = sendDuration.Seconds()
	return measured
}

func (j gateJob) newSaturationRound(getEndpoint func() endpoint) func(servers.T) sample {
	return func(t servers.T) sample {
		return j.measureLoad(t, getEndpoint(), func(load *usageLoad) { load.sendUnthrottled(t, j.recordCount) })
	}
}

func (j gateJob) newProxySide(name string, getEndpoint func() endpoint) side {
	runRound := j.newSaturationRound(getEndpoint)
	return side{name: name, runRound: runRound, warmUp: asWarmUp(runRound), goals: []goal{{cpuMetric, 2}}}
}

// measureParsing is a baseline that only decompresses and parses the same batches, in memory on one thread.
func (j gateJob) measureParsing(t servers.T) sample {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	getThreadSeconds := func() float64 {
		var cpuTime unix.Timespec
		require.NoError(t, unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &cpuTime))
		return time.Duration(cpuTime.Nano()).Seconds()
	}
	var decoder codec.JSONDecoder
	var records []recordbatch.Record
	var scratch []byte
	parsedCount, start, startSeconds := 0, time.Now(), getThreadSeconds()
	for i := 0; parsedCount < j.recordCount; i++ {
		b, _, err := recordbatch.ReadBatch(j.batches[i%len(j.batches)].encoded)
		scratch = scratch[:0]
		if err == nil {
			records, err = b.DecodeRecords(records[:0], &scratch)
		}
		for r := 0; r < len(records) && err == nil; r++ {
			_, err = decoder.Parse(records[r].Value)
		}
		require.NoError(t, err)
		parsedCount += len(records)
	}
	return sample{
		recordCount: float64(parsedCount), wallSeconds: time.Since(start).Seconds(),
		cpuSeconds: getThreadSeconds() - startSeconds,
	}
}
