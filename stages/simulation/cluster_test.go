// Package simulation has only tests. They run the production filter, map and match stages on Pebble and an
// in-memory broker, with seeded fault injection, and compare the results with reference models.
package simulation

import (
	"flag"
	"fmt"
	"log/slog"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/dryrun"
	"tallygate/stages/filter"
	"tallygate/stages/mapper"
	"tallygate/stages/match"
	"tallygate/state"
)

var (
	seedCount = flag.Uint64("seeds", 0, "the number of seeds for each simulation; 0 selects a short default")
	firstSeed = flag.Uint64("first-seed", 0, "the first seed of each simulation")
)

// runSeeds calls run in a subtest for each seed that the flags select. The default is defaultCount seeds, and
// regressionSeeds.
func runSeeds(t *testing.T, defaultCount uint64, regressionSeeds []uint64, run func(t *testing.T, seed uint64)) {
	count, seeds := defaultCount, regressionSeeds
	if *seedCount > 0 {
		count, seeds = *seedCount, nil
	}
	for i := range count {
		seeds = append(seeds, *firstSeed+i)
	}
	for _, seed := range seeds {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { run(t, seed) })
	}
}

// startUnixSeconds is second 0 of every simulation.
const startUnixSeconds = 1_700_000_000

func toTime(second int) time.Time { return time.Unix(startUnixSeconds+int64(second), 0) }

func toSecond(t time.Time) int { return int(t.Unix() - startUnixSeconds) }

// getSourceName returns "a" or "b", which names both a side and its source.
func getSourceName(sideIndex int) string { return string(rune('a' + sideIndex)) }

// The indexes of cluster.workers.
const (
	filterWorker = iota
	mapWorker
	matchWorker
)

// cluster has one worker for each stage of a plan, and a simulated clock.
type cluster struct {
	tb       testing.TB
	now      time.Time
	broker   dryrun.Broker
	database mapper.Database
	plans    *plan.Log
	plan     *plan.Plan
	workers  []*dryrun.Worker
	// directory has the workers' state, in the file system of stateOptions.
	directory    string
	stateOptions state.Options
}

func newMemoryOptions(disk vfs.FS) state.Options {
	return state.Options{FS: disk, MemoryBytes: state.SmallMemoryBytes}
}

func parseTopology(tb testing.TB, text string) *config.Topology {
	topology, err := config.Parse("simulation", []byte(text))
	require.NoError(tb, err)
	return topology
}

func startCluster(tb testing.TB, topologyText string, database mapper.Database, options state.Options) *cluster {
	options.Log = slog.New(slog.DiscardHandler)
	c := &cluster{tb: tb, now: toTime(0), broker: dryrun.Broker{}, database: database, stateOptions: options}
	if options.FS == nil {
		c.directory = tb.TempDir()
	}
	topology := parseTopology(tb, topologyText)
	topology.Kafka = &config.Kafka{Prefix: "local"}
	var err error
	c.plans, c.plan, err = plan.NewInMemoryLog(topology)
	require.NoError(tb, err)
	for _, stage := range c.listStages() {
		worker := &dryrun.Worker{Stage: stage}
		require.NoError(tb, worker.Start(c.broker, c.plan.Topics, c.directory, options, nil))
		c.workers = append(c.workers, worker)
	}
	tb.Cleanup(func() {
		for _, worker := range c.workers {
			require.NoError(tb, worker.Stop())
		}
	})
	return c
}

func (c *cluster) listStages() []*stages.Stage {
	all := []*stages.Stage{
		filter.NewStage(c.plan), mapper.NewStage(c.plan, c.database), match.NewStage(c.plan),
		mapper.NewRereadStage(c.plan, c.database, func() time.Time { return c.now }, c.stateOptions.Log),
	}
	if backfill := filter.NewBackfillStage(c.plan); backfill != nil {
		all = append(all, backfill)
	}
	return all
}

func (c *cluster) hasWork(task *stages.Task) bool { return c.broker.HasWork(task, c.now) }

// runStep gives task the results of fetch, and returns the outputs of one step.
func (c *cluster) runStep(task *stages.Task, fetch func(kafka.Partition, int64) *kafka.FetchResult) kafka.Outbox {
	task.ListFetchOffsets(func(partition kafka.Partition, offset int64) {
		if offset >= 0 {
			task.AddRecords(fetch(partition, offset))
		}
	})
	outbox, err := task.RunStep(c.tb.Context(), c.now)
	require.NoError(c.tb, err)
	return outbox
}

func (c *cluster) getMatcher(partitionIndex int) *match.Matcher {
	return c.workers[matchWorker].Tasks[partitionIndex].GetProcessor().(*match.Matcher)
}

// inspectKey returns the status of key in the plan's first rule.
func (c *cluster) inspectKey(key string) match.KeyStatus {
	matcher := c.getMatcher(kafka.PartitionForKey([]byte(key), c.plan.Topics.Mapped.PartitionCount))
	return matcher.InspectKeys(c.plan.Rules[0], []string{key})[key]
}

// listRecords returns the retained records of topic, partition by partition.
func (c *cluster) listRecords(topic kafka.Topic) (records []kafka.Record) {
	for i := range topic.PartitionCount {
		records = append(records, c.broker.GetLog(topic.Partition(i)).Records...)
	}
	return records
}

func (c *cluster) listCaseRecords() (caseRecords []*event.Case) {
	for _, record := range c.listRecords(c.plan.Topics.Cases) {
		decoded, err := event.DecodeCase(record.Value)
		require.NoError(c.tb, err)
		caseRecords = append(caseRecords, decoded)
	}
	return caseRecords
}

// faultyCluster schedules a cluster's tasks at random, with random batch sizes and crashes.
type faultyCluster struct {
	*cluster
	random *rand.Rand
	// crashInterval is the mean number of crash points between crashes. It is ignored while areCrashesSuspended.
	crashInterval       int
	areCrashesSuspended bool
	// A batch has fewer than 1<<maxBatchBits records.
	maxBatchBits int

	commitsByGroup map[string]map[kafka.Partition]kafka.Commit
	disks          map[*dryrun.Worker]*vfs.MemFS
	// inputBuffers has the copies of the records that each task has fetched.
	inputBuffers map[*stages.Task][]kafka.Record
	// sealedEpoch is the epoch of the last repartition whose old topic has been sealed.
	sealedEpoch int64
	// earliestRetainedTime, unless zero, is the time before which the changes topic's records are deleted.
	earliestRetainedTime time.Time
}

func (c *faultyCluster) startWorkers(t *testing.T, topologyText string, database mapper.Database) {
	disk := vfs.NewCrashableMem()
	c.cluster = startCluster(t, topologyText, database, newMemoryOptions(disk))
	c.commitsByGroup = map[string]map[kafka.Partition]kafka.Commit{}
	c.disks, c.inputBuffers = map[*dryrun.Worker]*vfs.MemFS{}, map[*stages.Task][]kafka.Record{}
	for _, worker := range c.workers {
		c.disks[worker] = disk
	}
}

func (c *faultyCluster) getCommits(worker *dryrun.Worker) map[kafka.Partition]kafka.Commit {
	group := worker.Stage.ID()
	if c.commitsByGroup[group] == nil {
		c.commitsByGroup[group] = map[kafka.Partition]kafka.Commit{}
	}
	return c.commitsByGroup[group]
}

func (c *faultyCluster) runUntilIdle() {
	for stepCount := 0; ; stepCount++ {
		busyWorkers := slices.DeleteFunc(slices.Clone(c.workers), func(worker *dryrun.Worker) bool {
			return worker.Stage.Control.Paused || !slices.ContainsFunc(worker.Tasks, c.hasWork)
		})
		if len(busyWorkers) == 0 {
			c.areCrashesSuspended = false
			return
		}
		if stepCount == 200_000 {
			c.tb.Fatalf("not idle after %d steps; pending work: %v", stepCount, c.plan.ListPendingWork())
		}
		c.areCrashesSuspended = stepCount > 3000 // Otherwise restoring from a long log might never finish.
		c.runRandomStep(busyWorkers)
	}
}

// runRandomStep runs one step of a random task of one of workers. The worker can crash while it produces the
// step's outputs, or after the step.
func (c *faultyCluster) runRandomStep(workers []*dryrun.Worker) {
	worker := workers[c.random.IntN(len(workers))]
	if worker.Stage.Control.Paused {
		return
	}
	task := worker.Tasks[c.random.IntN(len(worker.Tasks))]
	if matcher, ok := task.GetProcessor().(*match.Matcher); ok {
		matcher.StepBudgetBytes = 1 << c.random.IntN(12)
	}
	maxRecords := 1 << c.random.IntN(c.maxBatchBits)
	outbox := c.runStep(task, func(partition kafka.Partition, offset int64) *kafka.FetchResult {
		result := c.broker.Fetch(partition, offset, maxRecords)
		result.Records = slices.Clone(result.Records)
		for i := range result.Records {
			result.Records[i].Value = slices.Clone(result.Records[i].Value)
		}
		c.inputBuffers[task] = append(c.inputBuffers[task], result.Records...)
		return result
	})
	if c.shouldCrash() {
		for _, partition := range slices.SortedFunc(maps.Keys(outbox), kafka.ComparePartitions) {
			outbox[partition] = outbox[partition][:c.random.IntN(len(outbox[partition])+1)]
		}
		c.broker.WriteRecords(outbox)
		c.crashWorker(worker)
		return
	}
	c.broker.WriteRecords(outbox)
	require.NoError(c.tb, task.CompleteStep(outbox))
	if worker.Stage.ReusesInputBuffers && !task.HasBufferedRecords() { // The runner overwrites the buffers now.
		for _, record := range c.inputBuffers[task] {
			clear(record.Value)
		}
		delete(c.inputBuffers, task)
	}
	if c.random.IntN(3) == 0 {
		maps.Copy(c.getCommits(worker), task.GetCommits())
	}
	if worker.Store != nil && c.random.IntN(40) == 0 {
		require.NoError(c.tb, worker.Store.Flush())
	}
	if c.shouldCrash() {
		c.crashWorker(worker)
	}
}

func (c *faultyCluster) shouldCrash() bool {
	return !c.areCrashesSuspended && c.random.IntN(c.crashInterval) == 0
}

// crashWorker restarts worker without its unsynced writes, and in one crash of four with an empty disk.
func (c *faultyCluster) crashWorker(worker *dryrun.Worker) {
	options, commits := c.stateOptions, c.getCommits(worker)
	disk := c.disks[worker].CrashClone(vfs.CrashCloneCfg{})
	if c.random.IntN(4) == 0 {
		disk = vfs.NewCrashableMem()
	}
	c.disks[worker], options.FS = disk, disk
	require.NoError(c.tb, worker.Stop())
	require.NoError(c.tb, worker.Start(c.broker, c.plan.Topics, c.directory, options, commits))
	for i, input := range worker.Stage.ListStaticPartitions() {
		for _, delayPartition := range worker.Stage.ListTaskPartitions(input)[1:] {
			retries := c.broker.GetLog(delayPartition).Records[commits[delayPartition].Offset:]
			require.NoError(c.tb, worker.Tasks[i].TrackPendingRetries(delayPartition, retries))
		}
	}
}
