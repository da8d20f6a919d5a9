package main

import (
	"context"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"text/tabwriter"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages/checkpoint"
	"tallygate/state"
	"tallygate/test/servers"
)

const (
	// A slowly changing state has one checkpoint in 10 days, so 30 days are simulated as 3 periods.
	periodCount = 3
	// In each period, 1 in keysPerChange keys gets two more rows, and as many new keys are added.
	keysPerChange = 200
	// maxBytesPerRow is the goal for the size of each store.
	maxBytesPerRow = 50
)

// stateBench is a deployment whose worker is restarted on one state directory.
type stateBench struct {
	*recoveryBench
	prefix, file, dataDirectory string
	admin                       *kadm.Client
	stores                      []*storeStats
}

// storeStats has the measurements of one stage's store.
type storeStats struct {
	stage, inputTopic string
	logs              []*checkpoint.Log
	// baseBytes and finalBytes are the size of the checkpoint topic on the broker before and after the periods.
	diskBytes, baseBytes, finalBytes int64
}

// benchState measures the memory, disk and checkpoint sizes of a large state.
func benchState(t servers.T, b *bench) {
	s := newStateBench(t, b)
	worker := s.startWorker(t)
	s.cases.waitForExpected(t, worker)
	loadPeakMB := stopWorker(t, worker)
	for _, store := range s.stores {
		store.diskBytes = getDirectoryBytes(t, filepath.Join(s.dataDirectory, store.stage))
		store.baseBytes = s.saveCheckpoints(t, store)
	}
	for period := range periodCount {
		s.producePeriod(t, period)
		stopWorker(t, s.resolveFaults(t))
		for _, store := range s.stores {
			store.finalBytes = s.saveCheckpoints(t, store)
		}
	}
	checkpointPeakMB := s.measureWorkerCheckpoints(t)
	s.dataDirectory = t.TempDir()
	restoreStart := time.Now()
	worker = s.resolveFaults(t)
	restoreDuration := time.Since(restoreStart)

	fmt.Printf("\nstate: %d keys, %d rows, --state-mib %d for each of %d stores\n", s.keyCount, s.liveRowCount,
		state.DefaultMemoryBytes>>20, len(s.stores))
	fmt.Printf("peak MB of the process: %.0f while loading, %.0f while checkpointing, %.0f while restoring (%.0f s)\n",
		loadPeakMB, checkpointPeakMB, stopWorker(t, worker), restoreDuration.Seconds())
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "store\tdisk MB\tbytes per row\tcheckpoint MB\tMB added in 30 days")
	for _, store := range s.stores {
		fmt.Fprintf(table, "%s\t%.1f\t%.1f\t%.1f\t%.2f\n", store.stage, float64(store.diskBytes)/1e6,
			float64(store.diskBytes)/float64(s.liveRowCount),
			float64(store.baseBytes)/1e6, float64(store.finalBytes-store.baseBytes)/1e6)
	}
	_ = table.Flush()
	for _, store := range s.stores {
		ratio := maxBytesPerRow * float64(s.liveRowCount) / float64(store.diskBytes)
		b.recordResult(t, result{b.pathName, store.stage + " store", fmt.Sprint(maxBytesPerRow, " bytes"),
			"disk bytes per row", ratio, 1})
	}
	b.reportCount++
}

func newStateBench(t servers.T, b *bench) *stateBench {
	broker := startBroker(t)
	s := &stateBench{
		prefix: newPrefix(t, broker), dataDirectory: t.TempDir(), admin: kadm.NewClient(broker.NewClient(t)),
	}
	s.recoveryBench = loadRecovery(t, broker, s.prefix, b.resizeWorkload(randomKeys, 20_000_000), periodCount+1, b.seed)
	s.file = s.writeConfig(t, s.prefix,
		fmt.Sprintf("stages: {map: {partitions: %[1]d}, match: {partitions: %[1]d}}", partitionCount))
	kafkaConfig := &config.Kafka{Brokers: []config.Secret{config.Secret(broker.GetBootstrapServers())}}
	client, err := plan.NewClient(&config.Topology{Kafka: kafkaConfig}, slog.Default())
	require.NoError(t, err)
	t.Cleanup(client.Close)
	// This benchmark never recreates a topic.
	acceptPosition := func(context.Context, kafka.Partition, state.Position, kafka.Range) (bool, error) {
		return true, nil
	}
	s.stores = []*storeStats{{stage: "map", inputTopic: s.prefix + ".filtered"},
		{stage: "match", inputTopic: s.prefix + ".mapped"}}
	for _, store := range s.stores {
		for i := range int32(partitionCount) {
			store.logs = append(store.logs,
				checkpoint.NewLog(client, kafka.Partition{Topic: store.inputTopic, Index: i}, acceptPosition))
		}
	}
	return s
}

func (s *stateBench) startWorker(t servers.T) *servers.Process {
	return servers.StartTallygate(t, "run", "filter", "map", "match", "-f", s.file, "--data", s.dataDirectory)
}

// stopWorker returns the worker's peak resident memory in MB.
func stopWorker(t servers.T, worker *servers.Process) float64 {
	_, peakMB := readResourceUsage(t, worker)
	require.Zero(t, worker.Stop(t))
	return peakMB
}

// resolveFaults starts a worker, and returns when it has resolved a case in each partition, after all earlier input.
func (s *stateBench) resolveFaults(t servers.T) *servers.Process {
	s.repairFaults(t)
	worker := s.startWorker(t)
	s.cases.waitForExpected(t, worker)
	return worker
}

// producePeriod adds a balanced pair of rows to old keys throughout the key space, and to new keys.
func (s *stateBench) producePeriod(t servers.T, period int) {
	faultyOrder := map[uint64]bool{}
	for _, f := range s.faults {
		faultyOrder[f.keyNumber] = true
	}
	s.produceChanges(t, func(emit func(*change)) {
		for i := period; i < 2*s.keyCount; i += keysPerChange {
			keyNumber, now := s.getKeyNumber(i), time.Now()
			for table, status := range []string{"PAID", "POSTED"} {
				if !faultyOrder[keyNumber] {
					emit(&change{
						tableIndex: table, id: (keyNumber+1)*maxRowsPerKey - 2, keyNumber: keyNumber, status: status,
						fen: 1 + int64(keyNumber%500_000), time: now,
					})
				}
			}
		}
	})
}

// saveCheckpoints writes the checkpoints that the stopped worker would write after 10 days. It returns the size of the
// checkpoint topic.
func (s *stateBench) saveCheckpoints(t servers.T, stats *storeStats) (size int64) {
	store, err := state.Open(filepath.Join(s.dataDirectory, stats.stage), state.Options{Log: slog.Default()})
	require.NoError(t, err)
	defer func() { require.NoError(t, store.Close()) }()
	for i, log := range stats.logs {
		snapshot, err := store.OpenShard(stats.inputTopic, int32(i)).NewSnapshot()
		require.NoError(t, err)
		require.NoError(t, log.Save(context.Background(), snapshot))
		require.NoError(t, snapshot.Close())
	}
	directories, err := s.admin.DescribeAllLogDirs(context.Background(), nil)
	require.NoError(t, err)
	for _, broker := range directories {
		broker.EachPartition(func(p kadm.DescribedLogDirPartition) {
			if p.Topic == stats.inputTopic+".checkpoints" {
				size += p.Size
			}
		})
	}
	return size
}

// measureWorkerCheckpoints returns the peak MB of a worker that checkpoints every partition.
// It temporarily shortens the retention of the input topics, which makes checkpoints due.
func (s *stateBench) measureWorkerCheckpoints(t servers.T) float64 {
	setRetention := func(milliseconds string) {
		for _, store := range s.stores {
			responses, err := s.admin.AlterTopicConfigs(context.Background(),
				[]kadm.AlterConfig{{Name: "retention.ms", Value: &milliseconds}}, store.inputTopic)
			require.NoError(t, err)
			require.NoError(t, responses[0].Err)
		}
	}
	getOffset := func(log *checkpoint.Log) int64 {
		latest, err := log.FindLatest(context.Background())
		require.NoError(t, err)
		return latest.Offset
	}
	initialOffsets := map[*checkpoint.Log]int64{}
	for _, store := range s.stores {
		for _, log := range store.logs {
			initialOffsets[log] = getOffset(log)
		}
	}
	setRetention("180000")
	defer setRetention("-1")
	worker := s.startWorker(t)
	for len(initialOffsets) > 0 { // The timeout applies to each checkpoint, not to all of them.
		pendingCount := len(initialOffsets)
		worker.WaitUntil(t, "the worker's next checkpoint", func() bool {
			maps.DeleteFunc(initialOffsets, func(log *checkpoint.Log, offset int64) bool {
				return getOffset(log) > offset
			})
			return len(initialOffsets) < pendingCount
		})
	}
	return stopWorker(t, worker)
}

func getDirectoryBytes(t servers.T, directory string) (size int64) {
	require.NoError(t, filepath.Walk(directory, func(_ string, info fs.FileInfo, err error) error {
		if err == nil && !info.IsDir() {
			size += info.Size()
		}
		return err
	}))
	return size
}
