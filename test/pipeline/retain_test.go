//go:build real

package pipeline_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/database"
	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/status"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

// readUnverifiableKeys returns the cause of each key that is unverifiable.
func (f *fixture) readUnverifiableKeys() map[string]string {
	causes := map[string]string{}
	for _, key := range runJSONCommand[event.UnverifiableKey](f, "unverifiable", "list") {
		causes[key.Key] = key.Cause
	}
	return causes
}

// deleteAllChanges deletes the records of the changes topic, after the filter stage has committed them.
func (f *fixture) deleteAllChanges() {
	topic := f.prefix + ".changes"
	endOffset := f.getEndOffset(topic)
	f.waitForRuleWatermarks(time.Now().Add(2 * time.Second)) // The filter stage commits once a second.
	f.deleteRecordsBefore(topic, endOffset)
}

const shortRetryStages = `
stages:
  filter: {partitions: 1}
  map: {partitions: 1, retries: [100ms]}
  match: {partitions: 2}
  alert: {partitions: 1}`

func (f *fixture) insertOldOrders(keys ...string) {
	f.createTables("pay.payment (order_no CHAR(8), status CHAR(9), amount BIGINT, KEY (order_no))",
		"books.entry (order_no CHAR(8), amount BIGINT, memo TEXT, KEY (order_no))")
	for id, key := range keys {
		f.runTransaction(fmt.Sprintf("INSERT $_pay.payment VALUES (%d, '%s', 'PAID', 100)", id, key),
			fmt.Sprintf("INSERT $_books.entry VALUES (%d, '%s', 100, '')", id, key))
	}
}

func TestExpiredKeysAreRereadOrUnverifiable(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.insertOldOrders("A", "B", "C", "D", "E", "F")
	relay := servers.StartRelay(t, mysql.GetAddress())
	f.writeConfig(mustReplace(t, f.readExample("old-rows"), `"${SHOP_URL}"`,
		`"${SHOP_URL}", replica: `+relay.GetMySQLURL()) + "    grace: 1s\n    retain: 2s" + shortRetryStages)
	f.startWorker()
	f.waitForVerdicts()
	f.waitForRuleWatermarks(time.Now().Add(2 * time.Second))

	f.runTransaction("DELETE FROM $_books.entry WHERE order_no = 'A'",
		"UPDATE $_pay.payment SET status = 'CANCELLED' WHERE order_no = 'B'",
		"UPDATE $_books.entry SET amount = 0 WHERE order_no = 'C'", "INSERT $_pay.payment VALUES (10, 'D', 'PAID', 1)",
		"UPDATE $_books.entry SET memo = 'checked' WHERE order_no = 'E'")
	f.expectCases("A open 100", "B open -100", "C open 100", "D open 1")

	// The rows of an open case do not expire, so it resolves without the replica.
	relay.Disconnect()
	f.runTransaction("INSERT $_books.entry VALUES (10, 'D', 1, '')",
		"UPDATE $_books.entry SET memo = 'checked' WHERE order_no = 'F'")
	f.expectCases("A open 100", "B open -100", "C open 100", "D resolved 1")
	require.Equal(t, map[string]string{"F": "its rows expired under retain, and the database could not be read"},
		f.readUnverifiableKeys())
}

func TestRuleEditsAndSnapshotsCoverRowsThatKafkaHasDeleted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.insertOldOrders("A", "B", "C")
	f.runSQL("UPDATE $_pay.payment SET status = 'SETTLED' WHERE order_no = 'C'")
	f.writeConfig(f.readExample("old-rows") + "    grace: 1s" + shortRetryStages)
	f.startWorker()
	original := f.expectCases("C open -100")[0]
	f.mustRun("cases", "assign", original.ID, "--to", "ada")
	f.mustRun("cases", "accept", original.ID, "--reason", "known")
	f.deleteAllChanges()

	f.editConfig("row.status == 'PAID'", "row.status != 'CANCELLED'")
	f.mustRun("apply", "--wait")
	f.expectCases("C resolved -100")

	f.mustRun("apply", "rollback", "--wait")
	require.Equal(t, original.ID, f.expectCases("C accepted -100")[0].ID)
	require.Equal(t, "ada", runJSONCommand[caseindex.CaseView](f, "cases", "list", "--state", "all")[0].Assignee)

	f.deleteAllChanges()
	f.runSQL("TRUNCATE $_books.entry; INSERT $_books.entry VALUES (1, 'B', 100, ''), (2, 'C', 100, '')")
	f.waitForStatus("the gap", func(report status.Report) bool { return len(report.Sources[1].Notes) > 0 })
	f.mustRun("sources", "snapshot", "ledger")
	f.expectCases("C accepted -100", "A open 100")
	require.False(t, runJSONCommand[event.Case](f, "cases", "list", "--key", "A")[0].Preexisting)
	require.Empty(t, f.readUnverifiableKeys())
}

func TestTopicRuleEditMarksKeysWithDeletedRecordsUnverifiable(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	pastTime := time.Now().Add(-time.Hour)
	for id, key := range []string{"A", "B", "C"} {
		f.produce(f.newRecord("pay", id, key, 5, pastTime), f.newRecord("ledger", id, key, 5, pastTime))
	}
	f.produce(f.newRecord("pay", 3, "D", 5, pastTime.Add(time.Minute)), f.newRecord("pay", 4, "E", 5, time.Now()),
		f.newRecord("ledger", 3, "D", 5, pastTime.Add(time.Minute)))
	f.startWorker(stageRoles...)
	f.expectCases("E open 5")
	f.deleteRecordsBefore(f.prefix+"-pay", 3)

	f.editConfig("grace: 1s", "grace: 900ms")
	require.Empty(t, f.runBacktest())
	f.mustRun("apply", "--wait")
	f.expectCases("E open 5")
	require.Empty(t, f.readUnverifiableKeys())
	f.produce(f.newRecord("pay", 0, "F", 5, time.Now()))
	f.expectCases("E open 5", "A open -5", "F open 5")

	f.editConfig("pay: {key: row.no}", "pay: {filter: row.amount > 0, key: row.no}")
	f.mustRun("apply", "--wait")
	f.waitForVerdicts()
	require.Contains(t, f.readUnverifiableKeys()["B"], "Kafka deleted")
	require.Contains(t, f.readUnverifiableKeys(), "C")
	require.NotContains(t, f.getOpenCaseIDs(), "B")
	require.Contains(t, f.getOpenCaseIDs(), "E")
	require.Empty(t, f.webhook.ListRequests(formatTypeField(receiver.CaseInitial)))
}

func TestCorrectedRowClearsItsDeadLetter(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.insertOldOrders("A", "B")
	f.writeConfig(f.readExample("old-rows") + "    grace: 1s")
	f.startWorker()
	f.waitForVerdicts()
	f.runTransaction("UPDATE $_pay.payment SET amount = NULL WHERE order_no = 'A'",
		"UPDATE $_pay.payment SET order_no = NULL WHERE order_no = 'B'")
	f.expectCases("B open -100")
	require.Len(t, f.listDeadLetters(), 2)
	f.mustRun("dead-letters", "redrive", "--all")

	f.runTransaction("UPDATE $_pay.payment SET amount = 99 WHERE id = 0",
		"UPDATE $_pay.payment SET order_no = 'B' WHERE id = 1")
	f.expectCases("B resolved -100", "A open -1")
	require.Empty(t, f.listDeadLetters())
}

func TestRereadNeverScansAnUnindexedTable(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("pay_0.payment (no CHAR(8), amount BIGINT)", "books.entry (no CHAR(8), amount BIGINT, KEY (no))")
	f.writeConfig(f.readExample("shards"))
	process := f.startWorker()
	f.runSQL("INSERT $_pay_0.payment VALUES (1, 'A', 1)")
	f.expectCases("A open 1")
	const fetchCountQuery = "SELECT COUNT_FETCH FROM performance_schema.table_io_waits_summary_by_table " +
		"WHERE OBJECT_SCHEMA = '$_pay_0'"
	initialCount := f.runSQL(fetchCountQuery)
	f.runSQL("INSERT $_pay_0.payment VALUES (2, 'B', 2)")
	f.expectCases("A open 1", "B open 2")
	require.Len(t, initialCount, 1)
	require.Equal(t, initialCount, f.runSQL(fetchCountQuery))
	process.WaitForLog(t, "a key cannot be re-read")
}

func TestExpiredKeyWithTooManyRowsIsUnverifiable(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.insertOldOrders("A")
	f.runSQL(fmt.Sprintf(`USE $_books; SET cte_max_recursion_depth = 1000000; INSERT entry
		WITH RECURSIVE ids (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < %d)
		SELECT id, 'A', 0, '' FROM ids`, database.MaxRereadRows))
	f.writeConfig(mustReplace(t, f.readExample("old-rows"), `"${SHOP_URL}"`, `"${SHOP_URL}", timeout: 1m`) +
		"    grace: 1s\n    retain: 2s")
	f.startWorker()
	f.waitForVerdicts()
	f.waitForRuleWatermarks(time.Now().Add(2 * time.Second))
	f.runSQL("UPDATE $_books.entry SET memo = 'checked' WHERE id = 1")
	f.expectCases()
	require.Equal(t, map[string]string{"A": "its rows expired under retain, and it has too many rows for a re-read"},
		f.readUnverifiableKeys())
}
