//go:build real

package pipeline_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

// produceToPartition writes records, each given as a key and a value. An empty value is a tombstone.
func (f *fixture) produceToPartition(topic string, partition int32, timestamp time.Time, keysAndValues ...string) {
	client := f.kafka.NewClient(f, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	defer client.Close()
	for i := 0; i < len(keysAndValues); i += 2 {
		record := &kgo.Record{Topic: f.prefix + "-" + topic, Partition: partition, Timestamp: timestamp,
			Key: []byte(keysAndValues[i])}
		if value := keysAndValues[i+1]; value != "" {
			record.Value = []byte(value)
		}
		require.NoError(f, client.ProduceSync(f.Context(), record).FirstErr())
	}
}

func formatMaxwellInsert(table string, id int, orderNumber string, commitTime time.Time) []string {
	return []string{
		fmt.Sprintf(`{"pk.id":%d}`, id),
		fmt.Sprintf(`{"database":"d","table":%q,"type":"insert","ts":%d,"data":{"id":%d,"no":%q,"amount":5}}`, table,
			commitTime.Unix(), id, orderNumber),
	}
}

func TestLaggingCapturerGivesVerdictsUpToItsLatestCommit(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(4)
	f.kafka.CreateTopic(t, f.prefix+"-heartbeats", 1)
	f.writeConfig(`
sources: {pay: {topic: $_-pay, id: row.id}, ledger: {topic: $_-ledger, format: maxwell, heartbeat: $_-heartbeats}}
rules: {booked: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}}`)
	baseTime := time.Now().Add(-time.Hour).Truncate(time.Second)
	addMinutes := func(minute int) time.Time { return baseTime.Add(time.Duration(minute) * time.Minute) }
	waitForWatermark := func(expected time.Time) {
		f.waitForRuleWatermarks(expected.Add(-time.Microsecond))
		require.WithinDuration(t, expected, f.getRuleWatermark("booked"), 0)
	}
	f.produce(f.newRecord("pay", 1, "unbooked", 5, addMinutes(0)), f.newRecord("pay", 2, "A", 5, addMinutes(1)),
		f.newRecord("pay", 3, "B", 5, addMinutes(2)), f.newRecord("pay", 4, "last", 5, addMinutes(3)))
	// Three partitions are empty, and the partition with the change ends with tombstones.
	f.produceToPartition("ledger", 2, time.Now(), formatMaxwellInsert("ledger", 2, "A", addMinutes(1))...)
	for range 6 {
		f.produceToPartition("ledger", 2, time.Now(), `{"pk.id":9}`, "")
	}
	first := f.startWorker(stageRoles...)
	f.startWorker("filter")
	waitForWatermark(addMinutes(1))
	require.Equal(t, []string{"unbooked open"}, f.listCaseStates("booked"))

	f.editConfig("rules: {", "rules: {again: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}, ")
	require.Equal(t, []string{"opens unbooked"}, f.runBacktest("--rule", "again"))

	first.restart(f)
	f.produceToPartition("ledger", 0, time.Now(), formatMaxwellInsert("ledger", 3, "B", addMinutes(2))...)
	f.produceToPartition("heartbeats", 0, time.Now(), formatMaxwellInsert("heartbeat", 1, "", addMinutes(4))...)
	waitForWatermark(addMinutes(4))
	require.ElementsMatch(t, []string{"unbooked open", "last open"}, f.listCaseStates("booked"))
}

func TestRuleEditAfterAFutureTimestampKeepsLaterChanges(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	now := time.Now()
	f.produce(f.newRecord("pay", 1, "future", 5, now.Add(10*time.Minute)), f.newRecord("pay", 2, "A", 5, now),
		f.newRecord("pay", 3, "B", 5, now))
	f.produce(f.newRecord("ledger", 1, "future", 5, now), f.newRecord("ledger", 2, "A", 5, now),
		f.newRecord("ledger", 3, "B", 4, now))
	f.startWorker(stageRoles...)
	f.waitForVerdicts()

	// The changes have timestamps before the backfill, like changes that are concurrent with an edit.
	beforeEdit := time.Now()
	f.editConfig("pay: {key: row.no}", "pay: {filter: row.amount > 0, key: row.no}")
	f.mustRun("apply", "--wait")
	f.produce(f.newRecord("pay", 2, "A", 7, beforeEdit), f.newRecord("pay", 3, "B", 4, beforeEdit))
	f.waitForVerdicts()
	openCaseIDs := f.getOpenCaseIDs()
	require.Len(t, openCaseIDs, 1)
	require.Contains(t, openCaseIDs, "A")
}

func TestRowsAreRetractedWithoutCompleteBeforeImage(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, topic := range []string{"postgres", "canal", "json"} {
		f.kafka.CreateTopic(t, f.prefix+"-"+topic, 3)
	}
	f.writeConfig(`
sources:
  postgres: {topic: $_-postgres, format: debezium, max_delay: 1s}
  canal: {topic: $_-canal, format: canal, max_delay: 1s}
  json: {topic: $_-json, id: row.id}
rules:
  postgres: {sides: {postgres: {filter: "!row.voided", key: row.no}}, check: count(postgres) == 0, grace: 1s}
  edits:
    sides: {postgres: {per: change, filter: meta.op == 'update' && old.no != row.no, key: row.no}}
    check: count(postgres) == 0
    grace: 1s
  canal: {sides: {canal: {filter: row.voided == null, key: row.no}}, check: count(canal) == 0, grace: 1s}
  json: {sides: {json: {key: row.no}}, check: count(json) == 0, grace: 1s}`)

	// All records have one Kafka timestamp, as in one batch of a capturer. Commit times rise by a millisecond.
	sendTime := time.Now().Add(-time.Minute)
	commitTime := sendTime.Add(-time.Minute)
	sendPostgres := func(partition int32, schema, op string, id int, orderNumber string) {
		before, after, key := "null", fmt.Sprintf(`{"id":%d,"no":%q,"voided":false}`, id, orderNumber),
			fmt.Sprintf(`{"id":%d}`, id)
		switch op {
		case "d":
			before, after = after, "null"
		case "t":
			after, key = "null", ""
		}
		commitTime = commitTime.Add(time.Millisecond)
		f.produceToPartition("postgres", partition, sendTime, key,
			fmt.Sprintf(`{"op":%q,"before":%s,"after":%s,`+
				`"source":{"name":"eu","db":"books","schema":%q,"table":"pay","ts_ms":%d}}`,
				op, before, after, schema, commitTime.UnixMilli()))
	}
	sendPostgres(0, "public", "c", 1, "moved")
	sendPostgres(0, "tenant", "c", 1, "other schema")
	sendPostgres(0, "public", "u", 1, "new key")
	sendPostgres(0, "public", "c", 2, "deleted")
	sendPostgres(0, "public", "d", 2, "")
	sendPostgres(1, "emptied", "c", 3, "truncated")
	sendPostgres(0, "emptied", "c", 4, "truncated at a higher offset")
	sendPostgres(1, "emptied", "t", 0, "")
	sendPostgres(2, "emptied", "c", 5, "inserted at a lower offset")

	const canal = `{"database":"d","table":"pay","pkNames":["id"],"type":%q,"data":[%s],"old":%s}`
	f.produceToPartition("canal", 1, sendTime,
		"", fmt.Sprintf(canal, "INSERT", `{"id":"1","no":"voided","voided":null},{"id":"2","no":"kept","voided":null}`,
			"null"),
		"", fmt.Sprintf(canal, "UPDATE", `{"id":"1","no":"voided","voided":"Y"}`, "[{}]"))
	f.produceToPartition("json", 1, sendTime,
		`{"id":1}`, `{"id":1,"no":"object"}`, `"p2"`, `{"id":"p2","no":"string"}`, "3", `{"id":3,"no":"kept"}`,
		`{"id":1}`, "", `"p2"`, "")

	f.startWorker(stageRoles...)
	f.waitForVerdicts()
	require.ElementsMatch(t, []string{"new key open", "other schema open", "inserted at a lower offset open"},
		f.listCaseStates("postgres"))
	require.Equal(t, []string{"kept open"}, f.listCaseStates("canal"))
	require.Equal(t, []string{"kept open"}, f.listCaseStates("json"))
	letters := f.listDeadLetters()
	require.Len(t, letters, 1)
	require.Equal(t, "edits", letters[0].Rule)
	require.Contains(t, letters[0].Cause, "column no is unknown")
	require.Empty(t, f.listCaseStates("edits"))
}

func TestUpdateOfRowWithoutInsertOrSnapshotIsUnverifiable(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(`
sources: {pay: {topic: $_-pay, format: maxwell, max_delay: 1s}, ledger: {topic: $_-ledger, format: maxwell, max_delay: 1s}}
rules: {booked: {sides: {pay: {filter: row.amount > 5, key: row.no}, ledger: {key: row.no}}, grace: 1s}}`)
	f.startWorker(stageRoles...)
	f.waitForVerdicts()
	commitTime := time.Now().Add(2 * time.Second)
	formatUpdate := func(id int, orderNumber string) []string {
		return []string{
			fmt.Sprintf(`{"pk.id":%d}`, id),
			fmt.Sprintf(`{"database":"d","table":"pay","type":"update","ts":%d,`+
				`"data":{"id":%d,"no":%q,"amount":6},"old":{"amount":5}}`, commitTime.Unix(), id, orderNumber),
		}
	}
	f.produceToPartition("pay", 0, time.Now(),
		slices.Concat(formatMaxwellInsert("pay", 1, "new", commitTime), formatUpdate(1, "new"), formatUpdate(2, "old"))...)
	f.waitForRuleWatermarks(commitTime)
	f.expectCases("new open 6")
	require.Contains(t, f.readUnverifiableKeys()["old"], "never listed")
}
