package main

import (
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// warmUpDuration is the event-time span of the warm-up input of Kafka Streams: about 1,000,000 records.
const warmUpDuration = 500 * time.Second

// benchStages measures the pipeline from JSON topics to verdicts, against Kafka Streams.
func benchStages(t servers.T, b *bench) {
	kafka := startBroker(t)
	for _, w := range workloads {
		b.runWorkload(t, w.name, func(t servers.T) {
			input := b.resizeWorkload(w, w.keyCount).loadTopics(t, kafka, b.seed)
			var peer *streamsPeer
			b.compareSides(t, w.name, side{name: tallygateName, runRound: input.runRound}, side{
				name: "Kafka Streams", goals: []goal{{throughputMetric, 2}, {memoryMetric, 3}},
				warmUp: func(scope servers.T) {
					peer = startStreams(t, kafka, w, grace, false)
					w.keyCount = min(input.keyCount, int(warmUpDuration/w.keyInterval))
					peer.runRound(scope, w.loadTopics(scope, kafka, b.seed+1))
				},
				runRound: func(t servers.T) sample { return peer.runRound(t, input) },
			})
		})
	}
	b.runWorkload(t, "50 rules", func(t servers.T) {
		oneRule := b.resizeWorkload(randomKeys, 750_000)
		fiftyRules := oneRule
		fiftyRules.extraRuleCount = 49
		b.compareSides(t, "50 rules",
			side{name: tallygateName + ", 50 rules", runRound: fiftyRules.loadTopics(t, kafka, b.seed).runRound},
			side{name: tallygateName + ", 1 rule", runRound: oneRule.loadTopics(t, kafka, b.seed).runRound,
				goals: []goal{{throughputMetric, 0.8}}})
	})
}

// benchKeys measures the stages with ten times the keys.
func benchKeys(t servers.T, b *bench) {
	const name = "ten times the keys"
	b.runWorkload(t, name, func(t servers.T) {
		kafka, baseline := startBroker(t), b.resizeWorkload(randomKeys, randomKeys.keyCount)
		large := baseline
		large.keyCount *= 10
		b.compareSides(t, name, side{name: tallygateName, runRound: large.loadTopics(t, kafka, b.seed).runRound},
			side{name: tallygateName + ", a tenth of the keys",
				runRound: baseline.loadTopics(t, kafka, b.seed).runRound, goals: []goal{{throughputMetric, 0.7}}})
	})
}

// resizeWorkload returns w with the key count of the -size flag, or else defaultKeyCount.
func (b *bench) resizeWorkload(w workload, defaultKeyCount int) workload {
	w.keyCount = b.getSize(defaultKeyCount)
	return w
}

// startStages starts a worker with an empty data directory, and returns when its first stage has joined its group.
func startStages(t servers.T, file string, extraArgs ...string) *servers.Process {
	p := servers.StartTallygate(t,
		append([]string{"run", "filter", "map", "match", "-f", file, "--data", t.TempDir()}, extraArgs...)...)
	waitForLogPrecisely(t, p, "joined stage=")
	return p
}

// runToCompletion runs a new deployment of Tallygate until its last verdict, and stops it.
func (input *topicInput) runToCompletion(t servers.T) (file string, measured sample) {
	prefix := newPrefix(t, input.kafka)
	file = input.writeConfig(t, prefix, "")
	p := startStages(t, file)
	return file, input.measureUntilVerdicts(t, input.kafka, prefix, func() { require.Zero(t, p.Stop(t)) }, p)
}

func (input *topicInput) runRound(t servers.T) sample {
	_, measured := input.runToCompletion(t)
	return measured
}
