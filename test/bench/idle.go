package main

import (
	"fmt"
	"time"

	"tallygate/test/servers"
)

const (
	idleGate = `gate: {listen: "%s", first_broker: 1, topics: {usage: {fields: {Name: {type: string}}}}}` + "\n"
	// idleRoundDuration is long relative to the 10 ms resolution of Linux's CPU accounting.
	idleRoundDuration = 8 * time.Second
)

// benchIdle measures a process with every role, a binlog source and a gate, without input.
func benchIdle(t servers.T, b *bench) {
	const name = "every role"
	b.runWorkload(t, name, func(t servers.T) {
		kafka := startBroker(t)
		sources, write := startTables(t, kafka)
		p, _ := startWithWebhook(t, kafka,
			fmt.Sprintf(idleGate, servers.FormatAddress(servers.ReservePorts(t, 2)))+sources, write)
		p.WaitForLog(t, "the gate is listening")
		samples := b.compareSides(t, name, side{name: tallygateName, runRound: func(t servers.T) sample {
			return measureIdle(t, kafka, p, idleRoundDuration)
		}})
		b.recordLimit(t, name, samples, coreShareMetric, 0.02, "2% of a core")
		b.recordLimit(t, name, samples, memoryMetric, 150, "150 MB")
	})
}

// measureIdle measures p for duration.
func measureIdle(t servers.T, kafka *servers.Kafka, p *servers.Process, duration time.Duration) sample {
	stopMeter := startMeter(t, kafka, p)
	time.Sleep(duration)
	return stopMeter(0)
}
