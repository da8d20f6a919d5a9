//go:build real

package pipeline_test

import (
	"bytes"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

const singlePartitionStages = `
stages: {filter: {partitions: 1}, map: {partitions: 1}, match: {partitions: 1}, alert: {partitions: 1}}`

// startWorkerWithOpenCase returns a worker that has sent the notification of case A, and has a passing key B.
func startWorkerWithOpenCase(f *fixture) *worker {
	f.createSourceTopics(1)
	f.writeConfig(topicSources + singlePartitionStages)
	now := time.Now()
	f.produce(f.newRecord("pay", 1, "A", 5, now), f.newRecord("pay", 2, "B", 6, now),
		f.newRecord("ledger", 2, "B", 6, now))
	process := f.startWorker()
	f.waitForNotification("case.opened", formatKeyField("A"))
	f.expectCases("A open 5")
	return process
}

// expectIntactState fails unless the state has all rows and the case from startWorkerWithOpenCase.
func expectIntactState(f *fixture) {
	now := time.Now()
	f.produce(f.newRecord("ledger", 1, "A", 5, now), f.newRecord("pay", 2, "B", 7, now))
	f.waitForNotification("case.resolved", formatKeyField("A"))
	f.expectCases("A resolved 5", "B open 1")
	require.Len(f, f.webhook.ListRequests(formatTypeField("case.opened"), formatKeyField("A")), 1)
}

func TestCorruptStoreIsRebuilt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	process := startWorkerWithOpenCase(f)
	require.Zero(t, process.Stop(t))
	tables, err := filepath.Glob(filepath.Join(process.dataDirectory, "ma*", "*.sst"))
	require.NoError(t, err)
	require.NotEmpty(t, tables)
	for _, table := range tables {
		data, err := os.ReadFile(table)
		require.NoError(t, err)
		copy(data, bytes.Repeat([]byte{0xa5}, 16))
		require.NoError(t, os.WriteFile(table, data, 0o600))
	}
	process.restart(f)
	process.WaitForLog(t, "the local state is corrupt; rebuilding it from Kafka")
	expectIntactState(f)
}

func TestStateInconsistentWithKafkaIsRejected(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	process := startWorkerWithOpenCase(f)
	require.Zero(t, process.Stop(t))
	startMatch := func() *worker {
		return &worker{Process: servers.StartProcess(t, "match",
			f.newCommand("run", "match", "--data", process.dataDirectory, "--listen", process.address))}
	}

	// The filler gives the new topic the old end offset, so only the fingerprint can detect the recreation.
	mapped := f.prefix + ".mapped"
	filler := make([]*kgo.Record, f.getEndOffset(mapped))
	for i := range filler {
		filler[i] = &kgo.Record{Topic: mapped, Value: []byte("T\x01")}
	}
	f.recreateTopic(mapped)
	expectFatalError(t, startMatch(), "the topic was recreated or truncated")
	f.produce(filler...)
	expectFatalError(t, startMatch(), "the topic was recreated or truncated")

	f.produce(f.newRecord("pay", 3, "C", 1, time.Now()))
	f.deleteRecordsBefore(f.prefix+"-pay", f.getEndOffset(f.prefix+"-pay"))
	expectFatalError(t, f.startWorker("filter"), "Kafka deleted records before they were processed")
}

func expectFatalError(t *testing.T, process *worker, message string) {
	t.Helper()
	require.Equal(t, 2, process.Wait(t))
	require.Contains(t, process.ReadLog(), message)
}

func TestFullDiskCausesNoDataLoss(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources + singlePartitionStages)
	f.startWorker("filter", "map", "alert")
	process := f.startWorker("match")
	setFileSizeLimit := func(limit string) {
		servers.MustRun(t, servers.NewCommand(t, "prlimit", "--pid", fmt.Sprint(process.PID()), "--fsize="+limit+":"))
	}
	setFileSizeLimit("100000")
	// An open transaction blocks both watermarks, so no record is late, regardless of the produce latency.
	producer := f.newTransactionalProducer()
	producer.beginTransaction(&kgo.Record{Topic: f.prefix + "-pay", Key: []byte("none")},
		&kgo.Record{Topic: f.prefix + "-ledger", Key: []byte("none")})
	var records []*kgo.Record
	var expected []string
	for i, now := 0, time.Now(); i < 100_000; i++ {
		orderNumber, excess := fmt.Sprintf("%0100d", i), 0
		if i%10_000 == 0 {
			excess, expected = 1, append(expected, orderNumber+" open 1")
		}
		records = append(records, f.newRecord("pay", i, orderNumber, 5+excess, now),
			f.newRecord("ledger", i, orderNumber, 5, now))
	}
	producer.produceRecords(records...)
	producer.endTransaction(kgo.TryCommit)
	process.WaitForLog(t, "cannot write the local state")
	require.NotContains(t, process.ReadLog(), "stack trace")
	setFileSizeLimit("unlimited")
	f.expectCases(expected...)
}

func TestRebalanceIsStickyAndStandbysArePromoted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources + `
stages: {filter: {partitions: 1}, map: {partitions: 1}, match: {partitions: 6}, alert: {partitions: 1}}`)
	f.startWorker("filter", "map", "alert")
	waitForPartitions := func(process *worker, role string, count int) (partitions []string) {
		servers.WaitUntil(t, fmt.Sprint(count, " ", role, " partitions"), func() bool {
			partitions = slices.Collect(maps.Keys(servers.ReadSeries(t, process.address, "tallygate_stage_lag_records",
				`role="`+role+`"`)))
			return len(partitions) == count
		})
		return partitions
	}
	first, second := f.startWorker("match"), f.startWorker("match")
	initialPartitions := [][]string{waitForPartitions(first, "active", 3), waitForPartitions(second, "active", 3)}
	waitForPartitions(first, "standby", 3)
	third := f.startWorker("match")
	waitForPartitions(third, "active", 2)
	require.Subset(t, initialPartitions[0], waitForPartitions(first, "active", 2))
	require.Subset(t, initialPartitions[1], waitForPartitions(second, "active", 2))

	var payments, entries []*kgo.Record
	var expected []string
	for i := range 30 {
		orderNumber := fmt.Sprint("N", i)
		payments = append(payments, f.newRecord("pay", i, orderNumber, 5, time.Time{}))
		entries = append(entries, f.newRecord("ledger", i, orderNumber, 5, time.Time{}))
		expected = append(expected, orderNumber+" resolved 5")
	}
	f.produce(payments...)
	f.waitForVerdicts()
	require.Zero(t, third.Stop(t))
	first.Kill()
	waitForPartitions(second, "active", 6)
	f.produce(entries...)
	f.expectCases(expected...)
}
