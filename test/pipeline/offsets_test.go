//go:build real

package pipeline_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/event"
	"tallygate/internal/status"
	"tallygate/test/servers"
)

// sourcesWithoutIDs identifies each row by its record's position.
var sourcesWithoutIDs = strings.ReplaceAll(topicSources, ", id: row.id", "") + singlePartitionStages

func (f *fixture) producePayments(keys ...string) {
	var records []*kgo.Record
	for _, key := range keys {
		records = append(records, f.newRecord("pay", key, key, 5, time.Now()))
	}
	f.produce(records...)
}

func TestRecreatedSourceTopicLosesNoRow(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(2) // The recreated topic has one partition.
	f.writeConfig(sourcesWithoutIDs)
	f.produceToPartition("pay", 0, time.Now(), "A", `{"no":"A","amount":5}`)
	f.produceToPartition("pay", 1, time.Now(), "B", `{"no":"B","amount":5}`)
	process := f.startWorker()
	f.expectCases("A open 5", "B open 5")

	f.recreateTopic(f.prefix + "-pay")
	f.producePayments("C", "D", "E")
	f.expectCases("A open 5", "B open 5", "C open 5", "D open 5", "E open 5")
	require.Zero(t, process.Stop(t))

	// The second payment of A has the offset of the first, and must not replace it.
	f.recreateTopic(f.prefix + "-pay")
	f.producePayments("A")
	f.produce(f.newRecord("ledger", 1, "A", 10, time.Now()))
	f.startWorker()
	f.expectCases("A resolved 5", "B open 5", "C open 5", "D open 5", "E open 5")
	require.Contains(t, f.mustRun("replay", "--from", "1h"), "records of "+f.prefix+"-pay from before")
	require.Regexp(t, `"stage":"filter".*-pay/0@0~2"`, f.mustRun("trace", "A", "-o", "json"))
}

func TestBackfillDetectsRecordsLostByTopicRecreation(t *testing.T) {
	t.Parallel()
	for _, isDuringBackfill := range []bool{false, true} {
		t.Run(fmt.Sprint("during the backfill=", isDuringBackfill), func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			startWorkerWithOpenCase(f)
			if !isDuringBackfill {
				f.recreateTopic(f.prefix + "-pay")
			}
			f.mustRun("stages", "pause", "replay")
			f.editConfig("pay: {key: row.no}", "pay: {key: row.no, filter: row.amount > 0}")
			f.mustRun("apply")
			f.waitForStatus("the replay stage", func(report status.Report) bool {
				return slices.ContainsFunc(report.Stages, func(stage status.Stage) bool { return stage.Name == "replay" })
			})
			if isDuringBackfill {
				f.recreateTopic(f.prefix + "-pay")
			}
			f.mustRun("stages", "resume", "replay")
			f.waitForVerdicts()
			// Without its payment, B would open a case.
			require.Contains(t, f.readUnverifiableKeys(), "B")
			require.False(t, slices.ContainsFunc(f.listAllCases(), func(listedCase event.Case) bool {
				return listedCase.Key == "B"
			}))
		})
	}
}

func TestTruncatedSourceTopicLosesNoRow(t *testing.T) {
	t.Parallel()
	f, logDirectory := newFixture(t), t.TempDir()
	f.kafka = servers.StartKafka(t, servers.KafkaOptions{Properties: map[string]string{"log.dirs": logDirectory}})
	f.createSourceTopics(1)
	f.writeConfig(sourcesWithoutIDs)
	f.producePayments("A")
	segment := filepath.Join(logDirectory, f.prefix+"-pay-0", "00000000000000000000.log")
	segmentInfo, err := os.Stat(segment)
	require.NoError(t, err)
	f.producePayments("B")
	process := f.startWorker()
	f.expectCases("A open 5", "B open 5")
	require.Zero(t, process.Stop(t))

	// The broker loses the end of its log and starts a new leader epoch, as in an unclean election.
	f.kafka.Brokers[0].Kill()
	require.NoError(t, os.Truncate(segment, segmentInfo.Size()))
	f.kafka.Brokers[0].Restart(t)
	f.producePayments("C", "D")
	require.EqualValues(t, 3, f.getEndOffset(f.prefix+"-pay"))
	process.restart(f)
	f.expectCases("A open 5", "B open 5", "C open 5", "D open 5")
}

func TestExpiredOffsetsDuplicateNoNotification(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	process := startWorkerWithOpenCase(f)
	f.produce(&kgo.Record{Topic: f.prefix + "-pay", Value: []byte("not JSON")})
	f.waitForNotification("dead_letter")
	admin, expected := kadm.NewClient(f.kafka.NewClient(t)), []string{"A open 5"}
	for _, key := range []string{"existing", "fresh"} {
		f.waitForVerdicts()
		require.Zero(t, process.Stop(t))
		notificationCount := len(f.webhook.ListRequests())
		for _, stage := range []string{"filter", "map", "reread", "match", "route", "group", "alert"} {
			response, err := admin.DeleteGroup(t.Context(), f.prefix+"."+stage)
			require.NoError(t, err)
			require.NoError(t, response.Err)
		}
		f.producePayments(key)
		if key == "fresh" {
			process = f.startWorker()
		} else {
			process.restart(f)
		}
		f.waitForNotification("case.opened", formatKeyField(key))
		expected = append(expected, key+" open 5")
		f.expectCases(expected...)
		require.Len(t, f.webhook.ListRequests(), notificationCount+1)
		require.Equal(t, 1, servers.ReadStageCount(t, process.address, "filter", "read"))
	}
}

func TestOversizedBatchIsADeadLetter(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources + singlePartitionStages)
	f.producePayments("A")
	producer := f.kafka.NewClient(t, kgo.ManualFlushing(), kgo.ProducerBatchCompression(kgo.ZstdCompression()),
		kgo.ProducerBatchMaxBytes(200<<20), kgo.BrokerMaxWriteBytes(256<<20))
	for range 130 {
		producer.Produce(t.Context(), &kgo.Record{Topic: f.prefix + "-pay", Value: make([]byte, 1<<20)}, nil)
	}
	require.NoError(t, producer.Flush(t.Context()))
	f.producePayments("B")

	process := f.startWorker()
	f.expectCases("A open 5", "B open 5")
	for outcome, count := range map[string]int{"read": 132, "passed": 2, "dead": 130} {
		require.Equal(t, count, servers.ReadStageCount(t, process.address, "filter", outcome), outcome)
	}
	const cause = "cannot decode the batch of 130 records at offsets 1 to 130: record batch is too large"
	f.waitForNotification("dead_letter")
	require.Contains(t, f.mustRun("tap", "filter", "--from", "0", "--exit"), cause)
	require.Contains(t, f.mustRun("trace", "B"), "-pay/0@131")
	f.editConfig("grace: 1s", "grace: 900ms")
	require.Contains(t, f.mustRun("replay"), "2 stay open. Dead letters: 1, against 1.")
	f.mustRun("apply", "--wait")
	f.expectCases("A open 5", "B open 5")
	letters := f.listDeadLetters()
	require.Len(t, letters, 1)
	require.Contains(t, letters[0].Cause, cause)
	require.True(t, letters[0].Keyless)
	require.Nil(t, letters[0].Input)
}

func TestStartNowReadsAnAddedPartitionFromItsFirstRecord(t *testing.T) {
	t.Parallel()
	f, threshold := newFixture(t), time.Now().Add(-time.Hour)
	f.createSourceTopics(1)
	f.writeConfig(strings.ReplaceAll(topicSources, "id: row.id", "id: row.id, start: now") + singlePartitionStages)
	f.produceToPartition("pay", 0, threshold, "A", `{"id":"A","no":"A","amount":5}`)
	process := f.startWorker()
	f.expectCases()
	require.Zero(t, process.Stop(t))
	f.setPartitionCount(f.prefix+"-pay", 2)
	f.produceToPartition("pay", 1, threshold, "B", `{"id":"B","no":"B","amount":5}`)
	process.restart(f)
	f.expectCases("B open 5")
}
