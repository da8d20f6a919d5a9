//go:build real

package pipeline_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/status"
	"tallygate/test/servers"
)

func newLookupFixture(t *testing.T, retries string) *fixture {
	f := newFixture(t)
	f.createTables("pay.payment (order_no CHAR(8))", "pay.refund (pay_id BIGINT, fen BIGINT)",
		"books.entry (kind CHAR(8), ext JSON, fen BIGINT)")
	f.env = append(f.env, "SHOP_REPLICA_URL="+mysql.GetURL())
	f.writeConfig(f.readExample("lookup") + "stages: {filter: {partitions: 1}, map: {partitions: 1, retries: " +
		retries + "}, match: {partitions: 2}, alert: {partitions: 1}}")
	return f
}

func TestPendingLookupBlocksOnlyTheWatermarkAcrossCrash(t *testing.T) {
	t.Parallel()
	f := newLookupFixture(t, "[1s, 2s, 4s, 4s, 4s, 4s, 8s, 8s, 8s, 16s, 16s, 30s, 1m, 5m]")
	process := f.startWorker()
	f.expectCases()
	f.runTransaction("INSERT $_pay.refund VALUES (1, 9, 300)",
		`INSERT $_books.entry VALUES (1, 'REFUND', '{"order": "A"}', 300)`)
	commitTime := time.Now()
	f.waitForStage("map", "to have a delayed record", func(stage status.Stage) bool { return stage.DelayedCount > 0 })
	process.restart(f)

	// This change follows the delayed one in the same partition.
	f.runSQL(`INSERT $_books.entry VALUES (2, 'REFUND', '{"other": 1}', 1)`)
	f.waitForNotification("dead_letter", "order")
	threshold := time.Now().Add(3 * grace)
	f.waitForStatus("the sources to be three grace periods ahead", func(report status.Report) bool {
		require.False(t, report.Rules[0].Watermark.After(commitTime), "the rule's watermark has passed a delayed change")
		return report.Sources[0].Watermark.After(threshold) && report.Sources[1].Watermark.After(threshold)
	})
	f.runSQL("INSERT $_pay.payment VALUES (9, 'A')")
	f.expectCases()
	require.Len(t, f.listDeadLetters(), 1)
}

func TestExhaustedRetriesProduceRedrivableDeadLetter(t *testing.T) {
	t.Parallel()
	f := newLookupFixture(t, "[100ms, 200ms]")
	process := f.startWorker()
	f.runTransaction("INSERT $_pay.refund VALUES (1, 404, 300)",
		`INSERT $_books.entry VALUES (1, 'REFUND', '{"order": "A"}', 300)`)
	f.waitForNotification("dead_letter", "lookup.payment(404)")
	f.expectCases("A open -300")
	letter := f.listDeadLetters()[0]
	require.Equal(t, 3, letter.AttemptCount)
	require.Contains(t, f.runCommand("dead-letters", "show", letter.ID).Stdout, `"pay_id":404`)

	f.runSQL("INSERT $_pay.payment VALUES (404, 'A')")
	require.Zero(t, f.runCommand("dead-letters", "redrive", letter.ID).ExitCode)
	f.waitForNotification("case.resolved", formatKeyField("A"))
	require.Empty(t, f.listDeadLetters())

	getCount := func(outcome string) int { return servers.ReadStageCount(t, process.address, "map", outcome) }
	require.Equal(t, []int{3, 2, 2, 0, 2, 1},
		[]int{getCount("read"), getCount("resumed"), getCount("passed"), getCount("filtered"), getCount("delayed"),
			getCount("dead")})
}

func TestRenamedColumnProducesGroupedRedrivableDeadLetters(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("pay_0.payment (no CHAR(8), amount BIGINT)", "books.entry (no CHAR(8), amount BIGINT)")
	f.writeConfig(f.readExample("shards"))
	process := f.startWorker()
	f.expectCases()
	f.runSQL("ALTER TABLE $_pay_0.payment RENAME COLUMN amount TO amount_due")
	const numbers = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 200) "
	f.runTransaction("INSERT $_pay_0.payment "+numbers+"SELECT i, i, 5 FROM n",
		"INSERT $_books.entry "+numbers+"SELECT i, i, IF(i = 7, 6, 5) FROM n")
	f.waitForNotification("dead_letter", "amount_due")
	f.expectCases()
	require.Len(t, f.listDeadLetters(), 200)
	require.LessOrEqual(t, len(f.webhook.ListRequests(formatTypeField("dead_letter"))), 3,
		"the dead letters must be grouped")

	require.Zero(t, process.Stop(t))
	f.writeConfig(mustReplace(t, f.readExample("shards"), "pay:    {key: row.no}",
		"pay:    {key: row.no, map: {amount: row.amount_due}}"))
	process.restart(f)
	f.webhook.WaitForRequest(t, formatKeyField("7"))
	require.Zero(t, f.runCommand("dead-letters", "redrive", "--rule", "booked").ExitCode)
	f.expectCases("7 open -1")
	require.Empty(t, f.listDeadLetters())
}
