package main

import (
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// mysqlGrace is short because commit times are wall-clock times: Tallygate cannot evaluate the last keys until it has
// elapsed.
const mysqlGrace = 10 * time.Second

// minimalRecordSettings restricts Debezium's records to the fields that Kafka Streams reads.
var minimalRecordSettings = map[string]string{
	"column.include.list": `shop[.].*[.](id|order_no|status|fen|yuan|written_ms)`, "decimal.handling.mode": "string",
	"transforms": "trim", "transforms.trim.type": "org.apache.kafka.connect.transforms.ReplaceField$Value",
	"transforms.trim.include": "before,after,op",
}

// benchMySQL measures the pipeline from a binlog backlog to verdicts, against Debezium with Kafka Streams.
func benchMySQL(t servers.T, b *bench) {
	kafka := startBroker(t)
	b.runWorkload(t, randomKeys.name, func(t servers.T) {
		input := b.resizeWorkload(randomKeys, 500_000).createTables(t, kafka)
		peer := input.newPeerSide(t, b)
		peer.warmUp, peer.goals = asWarmUp(peer.runRound), []goal{{throughputMetric, 2}}
		samples := b.compareSides(t, input.name, input.newTallygateSide(t, b, tallygateName), peer)
		b.recordLimit(t, input.name, samples, throughputMetric, 1.0/120_000, "120,000 changes a second")
	})
	b.runWorkload(t, "50 rules", func(t servers.T) {
		w := b.resizeWorkload(randomKeys, 250_000)
		oneRule := w.createTables(t, kafka).newTallygateSide(t, b, tallygateName+", 1 rule")
		w.extraRuleCount, oneRule.goals = 49, []goal{{throughputMetric, 0.8}}
		b.compareSides(t, "50 rules", w.createTables(t, kafka).newTallygateSide(t, b, tallygateName+", 50 rules"),
			oneRule)
	})
}

func (input *tableInput) newTallygateSide(t servers.T, b *bench, name string) side {
	const snapshotLog = "snapshot completed"
	start := func(t servers.T, file string) *servers.Process {
		return servers.StartTallygate(t, "run", "ingest", "filter", "map", "match", "-f", file, "--data", t.TempDir())
	}
	getNextDeployment := prepareDeployments(b, name, b.roundCount, func() (d struct{ prefix, file string }) {
		d.prefix = newPrefix(t, input.kafka)
		d.file = servers.WriteFile(t, "topology.yaml", formatDeploymentYAML(t, input.kafka, d.prefix)+
			fmt.Sprintf("databases: {shop: {url: %q}}\n", input.db.GetURL())+
			input.formatRulesYAML(mysqlGrace, func(source string) string { return "{table: shop." + source + "}" }))
		p := start(t, d.file)
		p.WaitForLog(t, "joined stage=match")
		p.WaitUntil(t, "every snapshot", func() bool {
			return strings.Count(p.ReadLog(), snapshotLog) == len(input.listSources())
		})
		waitForStreaming(t, input.kafka, p, d.prefix+".changes", "clock", input.updateSentinelRow)
		require.Zero(t, p.Stop(t))
		return d
	})
	return side{name: name, warmUp: func(t servers.T) {
		input.writeChanges(t, b.seed)
	}, runRound: func(t servers.T) sample {
		time.Sleep(time.Until(input.fillTime.Add(mysqlGrace)))
		d := getNextDeployment()
		p := start(t, d.file)
		waitForLogPrecisely(t, p, "streaming the change log")
		measured := input.measureUntilVerdicts(t, input.kafka, d.prefix, func() { require.Zero(t, p.Stop(t)) }, p)
		require.NotContains(t, p.ReadLog(), snapshotLog, "the rows must come from the binlog")
		return measured
	}}
}

// newPeerSide starts Kafka Streams before Debezium, so that its start-up is not measured.
func (input *tableInput) newPeerSide(t servers.T, b *bench) side {
	const name = "Debezium with Kafka Streams"
	createConnector := newConnectorFactory(t, input.kafka, input.db)
	getStreams := sync.OnceValue(func() *streamsPeer {
		return startStreams(t, input.kafka, input.workload, mysqlGrace, true)
	})
	getNextDeployment := prepareDeployments(b, name, b.roundCount+1, func() (d deployment) {
		d.prefix = newPrefix(t, input.kafka)
		d.topic, d.streamingOp = d.prefix+".shop."+input.listSources()[0], "u"
		for _, source := range input.listSources() {
			input.kafka.CreateTopic(t, d.prefix+".shop."+source, partitionCount)
		}
		d.start = createConnector(d.prefix, "shop[.].*", minimalRecordSettings)
		d.initializePosition(t, input.kafka, input.updateSentinelRow)
		return d
	})
	return side{name: name, runRound: func(t servers.T) sample {
		input.writeChanges(t, b.seed)
		d, s := getNextDeployment(), getStreams()
		id := s.createApplication(t)
		s.startApplication(t, id, d.prefix+".shop.")
		s.waitForEvent(t, "running")
		connect, stop := d.start(t)
		s.waitForEvent(t, "working")
		return input.measureUntilVerdicts(t, input.kafka, id, func() {
			stop()
			s.stopApplication(t)
		}, s.Process, connect)
	}}
}
