package main

import (
	"fmt"
	"slices"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// benchScaling measures the stages by worker count and by partition count.
func benchScaling(t servers.T, b *bench) {
	kafka := startBroker(t)
	input := b.resizeWorkload(randomKeys, 1_000_000).loadTopics(t, kafka, b.seed)
	newSide := func(name string, stagePartitionCount, pinnedCount, standbyCount int, goals ...goal) side {
		return side{name: name, goals: goals, runRound: func(t servers.T) sample {
			return input.runScaledRound(t, stagePartitionCount, pinnedCount, standbyCount)
		}}
	}
	b.runWorkload(t, "pinned workers", func(t servers.T) {
		b.compareSides(t, "pinned workers", newSide("2 workers", partitionCount, 2, 0),
			newSide("2 workers with standbys", partitionCount, 2, 1), newSide("1 worker", partitionCount, 1, 0))
	})
	cpuGoal := goal{cpuMetric, 0.667}
	b.runWorkload(t, "partitions", func(t servers.T) {
		b.compareSides(t, "partitions", newSide("256 partitions", 256, 0, 0),
			newSide("32 partitions", 32, 0, 0, cpuGoal), newSide("4 partitions", 4, 0, 0, cpuGoal))
	})
}

// runScaledRound runs pinnedCount workers on one core each or, if it is 0, one worker on all cores. The filter stage
// is paused until all workers have their partitions, which is when the measurement starts.
func (input *topicInput) runScaledRound(t servers.T, stagePartitionCount, pinnedCount, standbyCount int) sample {
	prefix := newPrefix(t, input.kafka)
	file := input.writeConfig(t, prefix,
		fmt.Sprintf("stages: {map: {partitions: %[1]d}, match: {partitions: %[1]d, standbys: %d}}",
			stagePartitionCount, standbyCount))
	runCommand := func(args ...string) {
		result := servers.RunCommand(t, servers.NewTallygateCommand(t, append(args, "-f", file)...))
		require.Zero(t, result.ExitCode, result.Stderr)
	}
	runCommand("apply")
	runCommand("stages", "pause", "filter")
	var workers []*servers.Process
	for core := range max(pinnedCount, 1) {
		cmd := servers.NewTallygateCommand(t, "run", "filter", "map", "match", "-f", file, "--data", t.TempDir())
		if pinnedCount > 0 {
			cmd = servers.NewCommand(t, "taskset", slices.Concat([]string{"--cpu-list", fmt.Sprint(core)}, cmd.Args)...)
		}
		workers = append(workers, servers.StartProcess(t, "a worker", cmd))
	}
	for _, w := range workers {
		w.WaitForLog(t, fmt.Sprintf("joined stage=match partitions=%d ", stagePartitionCount/len(workers)))
	}
	runCommand("stages", "resume", "filter")
	return input.measureUntilVerdicts(t, input.kafka, prefix, func() {
		for _, w := range workers {
			require.Zero(t, w.Stop(t))
		}
	}, workers...)
}
