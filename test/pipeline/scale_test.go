//go:build real

package pipeline_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/status"
	"tallygate/test/servers"
)

var stageRoles = []string{"filter", "map", "match", "alert"}

func (f *fixture) waitForPartitions(stageName string, partitionCount, workerCount int) {
	f.Helper()
	f.waitForStatus("all repartitions to finish", func(report status.Report) bool {
		return len(report.PendingSteps) == 0
	})
	f.waitForStage(stageName, fmt.Sprintf("to have %d partitions on %d workers", partitionCount, workerCount),
		func(stage status.Stage) bool {
			owners := map[string]bool{}
			for _, partition := range stage.Partitions {
				owners[partition.Owner] = true
			}
			return stage.PartitionCount == partitionCount && stage.WorkerCount == workerCount &&
				len(owners) == workerCount && !owners[""]
		})
}

func TestScalingUnderLoadChangesNoCase(t *testing.T) {
	f := newFixture(t)
	orders := newWorkload(f)
	f.writeConfig(workloadSources + workloadRule +
		"\nstages: {filter: {partitions: 2}, map: {partitions: 3}, match: {partitions: 4}, alert: {partitions: 1}}")
	f.startWorker("ingest")
	firstWorker := f.startWorker(stageRoles...)
	f.expectCases()
	stop := orders.startWriting()
	f.waitForNotification("case.opened")
	f.waitForPartitions("match", 4, 1)

	otherWorkers := []*worker{f.startWorker(stageRoles...), f.startWorker(stageRoles...)}
	f.waitForPartitions("match", 4, 3)
	f.editConfig("match: {partitions: 4}", "match: {partitions: 16}")
	require.Contains(t, f.mustRun("apply"), "from 4 to 16 partitions")
	f.waitForStatus("the repartition to start", func(report status.Report) bool {
		return strings.Contains(fmt.Sprint(report.PendingSteps), "is moving")
	})
	otherWorkers[0].restart(f)
	require.Contains(t, f.mustRun("status"), "match is moving from 4 to 16",
		"the worker must have been killed during the repartition")
	f.waitForPartitions("match", 16, 3)
	f.waitForRuleWatermarks(time.Now())

	otherWorkers[0].Kill()
	require.Zero(t, otherWorkers[1].Stop(t))
	f.editConfig("filter: {partitions: 2}, map: {partitions: 3}, match: {partitions: 16}",
		"filter: {partitions: 5}, map: {partitions: 2}, match: {partitions: 6}")
	f.mustRun("apply", "--wait")
	f.waitForPartitions("match", 6, 1)
	f.waitForPartitions("map", 2, 1)
	f.waitForPartitions("filter", 5, 1)

	for _, topic := range f.listInternalTopics() {
		if !strings.Contains(topic, ".") &&
			(topic == "changes" || strings.HasPrefix(topic, "mapped-") || topic == "cases") {
			f.setPartitionCount(f.prefix+"."+topic, 20)
		}
	}
	f.editConfig("filter: {partitions: 5}", "filter: {partitions: 3}")
	startTime := time.Now()
	f.mustRun("apply", "--wait")
	firstWorker.WaitForLog(t, "partitions that were added externally")
	f.waitForRuleWatermarks(startTime)
	stop()
	orders.expectFaults()

	// The migrated state is complete: every case from before the repartitions can still be resolved.
	firstWorker.Kill()
	require.NoError(t, os.RemoveAll(firstWorker.dataDirectory))
	firstWorker.restart(f)
	f.runTransaction("DELETE FROM $_pay.payment WHERE no IN ('"+strings.Join(orders.faultKeys, "','")+"')",
		"DELETE FROM $_books.entry WHERE no IN ('"+strings.Join(orders.faultKeys, "','")+"')")
	f.waitForVerdicts()
	require.Empty(t, f.runCommand("cases", "list").Stdout)
	require.Len(t, f.listAllCases(), len(orders.faultKeys))
	mappedTopics := slices.DeleteFunc(f.listInternalTopics(), func(topic string) bool {
		return !strings.HasPrefix(topic, "mapped")
	})
	require.Len(t, mappedTopics, 2, "only one topic and its checkpoint topic must remain")
	t.Logf("measured: %d changes, %d cases", orders.changeCount, len(orders.faultKeys))
}

func TestRepartitionPreservesBeforeImagesAndPendingLookups(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(2)
	f.createTables("shop.alias (no CHAR(8))")
	f.writeConfig(mustReplace(t, topicSources, "ledger: {key: row.no}", "ledger: {key: lookup.alias(row.no).no}") + `
databases: {shop: {url: "${SHOP_URL}"}}
lookups: {alias: {sql: "SELECT no FROM $_shop.alias WHERE id = ?"}}
stages: {filter: {partitions: 1}, map: {partitions: 2, retries: [1h, 1h]}, match: {partitions: 2}, alert: {partitions: 1}}`)
	f.startWorker()
	f.produce(f.newRecord("pay", 1, "wrong", 5, time.Now()))
	f.expectCases("wrong open 5")
	eventTime := time.Now()
	f.produce(f.newRecord("ledger", 1, "7", 5, eventTime))
	f.waitForStage("map", "to have a delayed record", func(stage status.Stage) bool { return stage.DelayedCount > 0 })
	f.produce(f.newRecord("pay", 2, "A", 5, eventTime))
	f.runSQL("INSERT $_shop.alias VALUES (7, 'A')")

	f.editConfig("map: {partitions: 2,", "map: {partitions: 5,")
	f.waitForStage("map", "to be repartitioned", func(stage status.Stage) bool { return stage.PartitionCount == 5 })
	f.produce(f.newRecord("pay", 1, "other", 5, time.Now()))
	f.expectCases("wrong resolved 5", "other open 5")
}

func TestStagesArePausedLimitedAndTapped(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	process := f.startWorker()
	f.expectCases()
	f.mustRun("stages", "pause", "map")
	require.Contains(t, f.runCommand("stages", "pause", "mop").Stderr, "the stages are filter")
	process.WaitUntil(t, "the pause", func() bool { return strings.Count(process.ReadLog(), "joined stage=map") > 1 })
	f.produce(f.newRecord("pay", 1, "A", 5, time.Now()))
	f.waitForStatus("the bottleneck", func(report status.Report) bool {
		return strings.HasPrefix(report.Bottleneck, "map is") && strings.HasSuffix(report.Bottleneck, "paused")
	})
	require.Empty(t, f.listAllCases())
	require.Contains(t, f.mustRun("tap", "map", "--from", "0", "--exit"), `"rule":"booked","side":"pay"`)
	require.Contains(t, f.mustRun("tap", "filter", "--from", "1h", "-n", "1"), `"value":{"id":"1","no":"A","amount":5}`)

	f.mustRun("stages", "limit", "filter", "100")
	f.mustRun("stages", "resume", "map")
	f.expectCases("A open 5")
	startTime := time.Now()
	var burst []*kgo.Record
	for i := range 300 {
		burst = append(burst, f.newRecord("pay", "p", "B", i, startTime))
	}
	f.produce(append(burst, f.newRecord("ledger", "l", "B", 299, startTime))...)
	servers.WaitUntil(t, "the burst to be read", func() bool {
		return servers.ReadStageCount(t, process.address, "filter", "read") >= 302
	})
	require.Greater(t, time.Since(startTime), 2*time.Second)
	require.Contains(t, f.mustRun("tap", "match", "--from", "0", "-e"), `"key":"A"`)
	require.Regexp(t, `match +\S+mapped/2 +\S+:\d+ +\d+ +20.* KiB`, f.mustRun("status", "--partitions"))
}

func TestTopicSettingsThatLoseDataAreRejected(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	process := f.startWorker()
	f.expectCases()
	f.editConfig("grace: 1s", "grace: 1s, retain: 90d")
	servers.WaitUntil(t, "the longer retention", func() bool {
		return f.getTopicConfig(f.prefix+".changes", "retention.ms") == fmt.Sprint(90*24*3600*1000)
	})
	require.Zero(t, process.Stop(t))

	f.setTopicConfig(f.prefix+".mapped", "retention.bytes", "1000000")
	process.restart(f)
	require.Equal(t, 2, process.Wait(t))
	require.Contains(t, process.ReadLog(), "retention.bytes=1000000, with which Kafka would drop records")
	f.editConfig("alert: {partitions: 1}", "alert: {partitions: 2}")
	require.Contains(t, f.runCommand("apply").Stderr, "stages.alert.partitions cannot change")
}
