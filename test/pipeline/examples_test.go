//go:build real

package pipeline_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/status"
	"tallygate/test/servers"
)

// These tests run the topologies under examples/ against MySQL.

func TestNetSettlement(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("pay.payment (order_no CHAR(8), status CHAR(8), fen BIGINT, KEY (order_no))",
		"pay.refund (order_no CHAR(8), status CHAR(8), fen BIGINT, KEY (order_no))",
		"books.entry (order_no CHAR(8), yuan DECIMAL(12,2), KEY (order_no))")
	f.writeConfig(f.readExample("net-settlement"))
	f.startWorker()
	f.expectCases()

	f.runTransaction("INSERT $_pay.payment VALUES (1, 'A', 'PAID', 10000)",
		"INSERT $_books.entry VALUES (1, 'A', 100.00)")
	f.runSQL("INSERT $_pay.refund VALUES (1, 'A', 'DONE', 3000)")
	openCase := f.expectCases("A open -30.00")[0]
	require.Equal(t, grace, openCase.OpenedAt.Sub(openCase.FailingSince))
	require.Contains(t, openCase.Sides["refund"].Rows[0].Position, "binlog.")
	f.waitForNotification("case.opened", formatKeyField("A"), `"fields":{"amount":100}`, `"fields":{"amount":30}`,
		`"fields":{"yuan":100`)

	f.runSQL("INSERT $_books.entry VALUES (2, 'A', -30.00)")
	f.waitForNotification("case.resolved", formatKeyField("A"))
	f.runTransaction("INSERT $_pay.payment VALUES (2, 'B', 'PAID', 500)", "INSERT $_books.entry VALUES (3, 'B', 500.00)")
	f.expectCases("A resolved -30.00", "B open -495.00")
	f.waitForNotification("case.opened", formatKeyField("B"))
	require.Len(t, f.webhook.ListRequests(formatTypeField("case.resolved")), 1)

	result := f.runCommand("cases", "show", openCase.ID)
	require.Zero(t, result.ExitCode, result.Stderr)
	require.Contains(t, result.Stdout, openCase.Sides["pay"].Rows[0].Position)
}

func TestDuplicatePayment(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("shop.orders (order_no CHAR(8), fen BIGINT)",
		"pay.payment (order_no CHAR(8), status CHAR(8), fen BIGINT)",
		"pay.refund (order_no CHAR(8), reason CHAR(8), fen BIGINT)")
	f.runSQL("INSERT $_shop.orders VALUES (1, 'A', 5000), (2, 'unpaid', 1)")
	f.writeConfig(f.readExample("duplicate-payment"))
	f.startWorker()
	f.expectCases()

	f.runSQL("INSERT $_pay.payment VALUES (1, 'A', 'PAID', 5000); INSERT $_pay.payment VALUES (2, 'A', 'PAID', 5000)")
	f.waitForNotification("case.opened", formatKeyField("A"), `"difference":"5000"`, `"count":2`)
	f.runSQL("INSERT $_pay.refund VALUES (1, 'A', 'DUP', 5000)")
	f.waitForNotification("case.resolved", formatKeyField("A"))
	f.runSQL("INSERT $_pay.refund VALUES (2, 'A', 'DUP', 5000)")
	f.waitForNotification("case.opened", formatKeyField("A"), `"difference":"-5000"`)
	f.expectCases("A resolved 5000", "A open -5000")
}

func TestDualWriteWithAStalledSource(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("legacy.trade (no CHAR(8), merchant INT, st INT, fen BIGINT)",
		"modern.payment (no CHAR(8), state CHAR(8), fen BIGINT)")
	relay := servers.StartRelay(t, mysql.GetAddress())
	f.env = append(f.env, "LEGACY_URL="+mysql.GetURL(), "MODERN_URL="+relay.GetMySQLURL())
	f.writeConfig(mustReplace(t, f.readExample("dual-write"), "modern.payment}", "modern.payment, stalled_after: 20s}"))
	f.startWorker()
	f.runTransaction("INSERT $_legacy.trade VALUES (1, 'A', 3, 1, 900), (9, 'Z', 50, 1, 1)",
		"INSERT $_modern.payment VALUES (1, 'A', 'NEW', 900)")
	f.expectCases()

	relay.Disconnect()
	f.runTransaction("UPDATE $_legacy.trade SET st = 2 WHERE id = 1", "UPDATE $_modern.payment SET state = 'PAID'")
	threshold := time.Now().Add(10 * grace)
	f.waitForNotification("source.stalled", `"source":"modern"`)
	f.waitForSourceWatermark("legacy", threshold)
	require.True(t, runJSONCommand[status.Report](f, "status")[0].Sources[1].Stalled)
	require.Empty(t, f.listAllCases())
	relay.Reconnect()
	f.waitForNotification("source.recovered", `"source":"modern"`)
	f.expectCases()
	require.Len(t, f.webhook.ListRequests(formatTypeField("source.stalled")), 1)

	f.runTransaction("INSERT $_legacy.trade VALUES (2, 'B', 3, 2, 700)",
		"INSERT $_modern.payment VALUES (2, 'B', 'NEW', 700)")
	f.waitForNotification("case.opened", formatKeyField("B"), `"failed":["state"]`)
	f.runSQL("UPDATE $_legacy.trade SET st = 9 WHERE id = 1; UPDATE $_modern.payment SET state = 'PAID' WHERE id = 2")
	f.waitForNotification("dead_letter", "map state")
	f.waitForNotification("case.resolved", formatKeyField("B"))
	f.expectCases("B resolved 0")
	require.Len(t, f.listDeadLetters(), 1)
}

func TestBatchPayout(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("payout.item (batch CHAR(8), cents BIGINT, KEY (batch))",
		"payout.transfer (ref CHAR(8), cents BIGINT, KEY (ref))")
	f.writeConfig(f.readExample("batch-payout"))
	f.startWorker()
	f.runTransaction("INSERT $_payout.item VALUES (1, NULL, 1000), (2, 'B1', 2000), (3, 'B1', 7000)",
		"UPDATE $_payout.item SET batch = 'B1' WHERE id = 1",
		"INSERT $_payout.transfer VALUES (1, 'B1', 6000), (2, 'B1', 4000)")
	f.expectCases()
	f.runTransaction("UPDATE $_payout.item SET batch = 'B2' WHERE id = 1",
		"INSERT $_payout.transfer VALUES (3, 'B2', 1000)")
	f.waitForNotification("case.opened", formatKeyField("B1"), `"cents":7000`, `"cents":6000`)
	f.runSQL("INSERT $_payout.transfer VALUES (4, 'B1', -1000)")
	f.waitForNotification("case.resolved", formatKeyField("B1"))
	f.expectCases("B1 resolved -1000")
}

func TestShardsWithCollidingIDs(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("pay_0.payment (no CHAR(8), amount BIGINT)", "pay_1.payment (no CHAR(8), amount BIGINT)",
		"books.entry (no CHAR(8), amount BIGINT)")
	f.writeConfig(f.readExample("shards"))
	f.startWorker()
	f.runTransaction("INSERT $_pay_0.payment VALUES (1, 'A', 100)", "INSERT $_pay_1.payment VALUES (1, 'B', 250)",
		"INSERT $_books.entry VALUES (1, 'A', 100), (2, 'B', 250)")
	f.expectCases()
	f.runSQL("DELETE FROM $_pay_1.payment")
	f.waitForNotification("case.opened", formatKeyField("B"), `"failed":["amount","present"]`, `"amount":250`)
	f.runSQL("INSERT $_pay_1.payment VALUES (1, 'B', 250)")
	f.waitForNotification("case.resolved", formatKeyField("B"))
	f.expectCases("B resolved -250")
}
