package main

import (
	"fmt"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// repairsPerRound is large enough for the repairs to reach every partition.
const repairsPerRound = 150

// recoveryBench is a deployment that has processed all its input. Each round repairs some faults. A worker can resolve
// their cases only if it has restored the keys' rows and cases.
type recoveryBench struct {
	*topicInput
	cases      *caseWatcher
	unrepaired []fault
}

func (b *bench) newRecovery(t servers.T, kafka *servers.Kafka, prefix string) *recoveryBench {
	return loadRecovery(t, kafka, prefix, b.resizeWorkload(randomKeys, 1_000_000), b.roundCount+1, b.seed)
}

// loadRecovery loads w with enough faults for roundCount calls of repairFaults.
func loadRecovery(
	t servers.T, kafka *servers.Kafka, prefix string, w workload, roundCount int, seed uint64,
) *recoveryBench {
	w.trailingFaultCount = repairsPerRound * roundCount
	input := w.loadTopics(t, kafka, seed)
	return &recoveryBench{input, watchCases(t, kafka, prefix, input.inputSummary), slices.Clone(input.faults)}
}

// repairFaults repairs faults that are evenly spaced over the input, and expects their cases to resolve.
func (r *recoveryBench) repairFaults(t servers.T) {
	var selected []fault
	for remaining := repairsPerRound; remaining > 0; remaining-- {
		i := (len(r.unrepaired) - 1) * remaining / repairsPerRound
		selected, r.unrepaired = append(selected, r.unrepaired[i]), slices.Delete(r.unrepaired, i, i+1)
	}
	r.produceChanges(t, func(emit func(*change)) {
		for _, f := range selected {
			emit(r.newRepairChange(f))
		}
	})
	r.cases.expectState("resolved", selected)
}

// benchRecovery measures state restoration after a disk loss, against Kafka Streams, and failover to a standby.
func benchRecovery(t servers.T, b *bench) {
	kafka := startBroker(t)
	b.runWorkload(t, "lost disk", func(t servers.T) {
		b.compareSides(t, "lost disk", b.newRebuildSide(t, kafka), b.newRestoreSide(t, kafka))
	})
	b.runWorkload(t, "standby", func(t servers.T) {
		b.recordLimit(t, "standby", b.compareSides(t, "standby", b.newFailoverSide(t, kafka)), wallTimeMetric, 2,
			"2 s from the rebalance")
	})
}

// newRebuildSide measures from the first stage's group join to the verdict of the last repaired key.
func (b *bench) newRebuildSide(parentScope servers.T, kafka *servers.Kafka) side {
	var r *recoveryBench
	var file string
	runRound := func(t servers.T) sample {
		p := startStages(t, file)
		stopMeter := startMeter(t, kafka, p)
		r.cases.waitForExpected(t, p)
		measured := stopMeter(r.recordCount)
		require.Zero(t, p.Stop(t))
		r.cases.drainCases(t)
		return measured
	}
	return side{name: tallygateName, warmUp: func(t servers.T) {
		prefix := newPrefix(parentScope, kafka)
		r = b.newRecovery(parentScope, kafka, prefix)
		file = r.writeConfig(parentScope, prefix, "")
		runRound(t)
	}, runRound: func(t servers.T) sample {
		r.repairFaults(t)
		return runRound(t)
	}}
}

// newRestoreSide measures only from the start of the first changelog's restoration to the end of the last one's.
func (b *bench) newRestoreSide(parentScope servers.T, kafka *servers.Kafka) side {
	var r *recoveryBench
	var s *streamsPeer
	var id string
	run := func(t servers.T) sample {
		s.startApplication(t, id, r.prefix)
		s.waitForEvent(t, "restoring")
		stopMeter := startMeter(t, kafka, s.Process)
		s.waitForEvent(t, "restored")
		measured := stopMeter(r.recordCount)
		r.cases.waitForExpected(t, s.Process)
		s.stopApplication(t)
		r.cases.drainCases(t)
		return measured
	}
	runRound := func(t servers.T) sample {
		r.repairFaults(t)
		return run(t)
	}
	return side{name: "Kafka Streams", runRound: runRound, goals: []goal{{throughputMetric, 1}},
		warmUp: func(t servers.T) {
			s = startStreams(parentScope, kafka, randomKeys, grace, false)
			id = s.createApplication(parentScope)
			r = b.newRecovery(parentScope, kafka, id)
			servers.RunInScope(t, asWarmUp(run))
			runRound(t)
		}}
}

// newFailoverSide starts a worker and, when its standbys have caught up, kills the previous one. The new worker has
// thus never been active for the partitions that it takes over. The measurement runs from the assignment of all
// partitions to the verdict of the last repaired key.
func (b *bench) newFailoverSide(parentScope servers.T, kafka *servers.Kafka) side {
	var r *recoveryBench
	var file string
	var previousWorker *servers.Process
	return side{name: tallygateName, warmUp: func(t servers.T) {
		prefix := newPrefix(parentScope, kafka)
		r = b.newRecovery(parentScope, kafka, prefix)
		file = r.writeConfig(parentScope, prefix, "")
		previousWorker = startStages(parentScope, file)
		r.cases.waitForExpected(t, previousWorker)
	}, runRound: func(t servers.T) sample {
		address := servers.ReserveAddress(parentScope)
		p := startStages(parentScope, file, "--listen", address)
		p.WaitUntil(t, "the standby to catch up", func() bool {
			lagSeries := servers.ReadSeries(t, address, "tallygate_stage_lag_records", `stage="match"`)
			return len(lagSeries) == partitionCount &&
				coreShareMetric.getCost(measureIdle(t, kafka, p, time.Second)) < 0.15
		})
		previousWorker.Kill()
		previousWorker = p
		r.repairFaults(t)
		for stage, expectedCount := range map[string]int{
			"map": partitionCount, "match": partitionCount, "filter": partitionCount * (len(r.tables) + 1),
		} {
			waitForLogPrecisely(t, p, fmt.Sprintf("joined stage=%s partitions=%d ", stage, expectedCount))
		}
		stopMeter := startMeter(t, kafka, p)
		r.cases.waitForExpected(t, p)
		return stopMeter(r.recordCount)
	}}
}
