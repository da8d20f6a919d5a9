package main

import (
	"time"

	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/codec"
	"tallygate/test/servers"
)

// prepareDeployments calls deploy once for each round of a side, and returns a function that yields the results in
// order. A capturer has a binlog backlog only if it saved a position before the changes were written.
func prepareDeployments[D any](
	b *bench, sideName string, roundCount int, deploy func() D,
) (getNextDeployment func() D) {
	var pending []D
	for len(pending) < roundCount && b.sidePattern.MatchString(sideName) {
		pending = append(pending, deploy())
	}
	return func() (d D) {
		d, pending = pending[0], pending[1:]
		return d
	}
}

// startFunc starts a capturer.
type startFunc func(servers.T) (p *servers.Process, stop func())

// deployment is a capturer with its own topics and position.
type deployment struct {
	prefix, topic string
	// streamingOp is the op of records that appear only after the snapshot, when the capturer saves its position.
	streamingOp string
	start       startFunc
}

// initializePosition runs a deployment until it has saved a binlog position.
func (d deployment) initializePosition(t servers.T, kafka *servers.Kafka, updateRow func(servers.T)) {
	p, stop := d.start(t)
	waitForStreaming(t, kafka, p, d.topic, d.streamingOp, updateRow)
	stop()
}

// waitForStreaming calls updateRow repeatedly until the capturer has written those updates to topic.
func waitForStreaming(
	t servers.T, kafka *servers.Kafka, p *servers.Process, topic, streamingOp string, updateRow func(servers.T),
) {
	client := kafka.NewClient(t, kgo.ConsumeTopics(topic))
	defer client.Close()
	opCounts := map[string]int{}
	p.WaitUntil(t, "the capturer to stream the binlog", func() bool {
		updateRow(t)
		for _, record := range pollRecords(client, 300*time.Millisecond) {
			value, _ := codec.ParseJSON(record.Value) // An invalid record has no op.
			opCounts[value.Get("op").String()]++
		}
		return opCounts[streamingOp] > 0 && opCounts["u"] > 1 // The position is saved after the first update.
	})
}

// startNonDurableMySQL starts a server without fsync on commit, so that it sustains the write rate.
func startNonDurableMySQL(t servers.T) *servers.MySQL {
	return servers.StartMySQL(t, servers.MySQLOptions{
		Flags: []string{
			"--innodb-buffer-pool-size=1G", "--innodb-redo-log-capacity=1G",
			"--sync-binlog=0", "--innodb-flush-log-at-trx-commit=0",
		},
	})
}
