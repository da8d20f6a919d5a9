//go:build real

package pipeline_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

func TestOnlyCommittedRecordsOfCompactedTopicAreProcessed(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1, "cleanup.policy=compact", "segment.ms=100", "min.cleanable.dirty.ratio=0.001")
	f.writeConfig(topicSources)
	producer, pastTime := f.newTransactionalProducer(), time.Now().Add(-time.Minute)
	for i := range 10 {
		orderNumber := fmt.Sprint("N", i)
		producer.beginTransaction(f.newRecord("pay", i, orderNumber, 1, pastTime),
			f.newRecord("ledger", i, orderNumber, 100, pastTime))
		producer.endTransaction(kgo.TryCommit)
		producer.beginTransaction(f.newRecord("pay", i, orderNumber, 100+i/9, pastTime))
		producer.endTransaction(kgo.TryCommit)
		producer.beginTransaction(f.newRecord("pay", i, orderNumber, 7, pastTime),
			f.newRecord("ledger", 100+i, "aborted", 7, pastTime))
		producer.endTransaction(kgo.TryAbort)
	}
	servers.WaitUntil(t, "the log to be compacted", func() bool {
		f.produce(&kgo.Record{Topic: f.prefix + "-pay", Key: []byte("none")}) // The active segment is never cleaned.
		reader := kafka.NewClient(t, kgo.ConsumeTopics(f.prefix+"-pay"))
		defer reader.Close()
		ctx, cancel := context.WithTimeout(t.Context(), servers.DefaultTimeout)
		defer cancel()
		return reader.PollRecords(ctx, 1).Records()[0].Offset > 0
	})
	producer.beginTransaction(f.newRecord("pay", 0, "N0", 8, pastTime))
	producer.endTransaction(kgo.TryAbort)
	f.startWorker()
	f.expectCases("N9 open 1")

	// An open transaction blocks the watermark, because its records can have earlier timestamps.
	now := time.Now()
	producer.beginTransaction(f.newRecord("ledger", 50, "late", 3, now))
	f.produce(f.newRecord("pay", 50, "late", 3, now))
	threshold := time.Now().Add(3 * grace)
	f.waitForSourceWatermark("pay", threshold)
	producer.endTransaction(kgo.TryCommit)
	f.expectCases("N9 open 1")
	require.Empty(t, f.listDeadLetters())
}

// The transaction is older than the grace period, spans many batches, and orders its two sides' keys oppositely.
func TestWatermarkWaitsForAllRecordsOfOpenTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	producer, pastTime := f.newTransactionalProducer(), time.Now().Add(-time.Minute)
	const orderCount = 20_000
	var records []*kgo.Record
	for i := range orderCount {
		records = append(records, f.newRecord("pay", i, fmt.Sprintf("%0200d", i), 5, pastTime),
			f.newRecord("ledger", i, fmt.Sprintf("%0200d", orderCount-1-i), 5, pastTime))
	}
	producer.beginTransaction(records[:2]...)
	process := f.startWorker(stageRoles...)
	process.WaitForLog(t, "joined stage=filter")
	process.WaitUntil(t, "a fetch from both topics", func() bool {
		return len(servers.ReadSeries(t, process.address, "tallygate_stage_lag_records", `topic="`+f.prefix+"-pay")) > 0 &&
			len(servers.ReadSeries(t, process.address, "tallygate_stage_lag_records", `topic="`+f.prefix+"-ledger")) > 0
	})
	producer.produceRecords(records[2:]...)
	producer.endTransaction(kgo.TryCommit)
	f.waitForVerdicts()
	require.Empty(t, f.listAllCases())
}

func TestBacktestEndsBeforeOpenTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	f.mustRun("apply")
	producer, pastTime := f.newTransactionalProducer(), time.Now().Add(-time.Minute)
	f.produce(f.newRecord("pay", 1, "unbooked", 5, pastTime.Add(-time.Minute)),
		f.newRecord("pay", 2, "in flight", 5, pastTime))
	producer.beginTransaction(f.newRecord("ledger", 2, "in flight", 5, pastTime))
	f.editConfig("rules: {", "rules: {again: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}, ")
	require.Equal(t, []string{"opens unbooked"}, f.runBacktest("--rule", "again"))
}

func TestUndecodableRecordsBecomeDeadLettersInEachStage(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	f.produce(&kgo.Record{Topic: f.prefix + "-pay", Value: []byte(`{"id": 1, "no": `)},
		f.newRecord("pay", 2, "A", 5, time.Now()))
	f.startWorker()
	f.waitForNotification("dead_letter")
	for _, topic := range []string{"changes", "filtered", "mapped"} {
		f.produce(&kgo.Record{Topic: f.prefix + "." + topic, Value: []byte("undecodable")})
	}
	f.produce(f.newRecord("pay", 3, "B", 6, time.Now()))
	f.expectCases("A open 5", "B open 6")
	var stageNames []string
	for _, letter := range f.listDeadLetters() {
		require.NotEmpty(t, letter.Cause)
		require.Contains(t, letter.Position, f.prefix)
		stageNames = append(stageNames, letter.Stage)
	}
	require.Equal(t, []string{"filter", "filter", "map", "match"}, stageNames)
}
