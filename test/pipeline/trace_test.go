//go:build real

package pipeline_test

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/status"
	"tallygate/internal/trace"
	"tallygate/test/servers"
)

// runTrace returns one line "KIND: TEXT" for each event of a trace.
func (f *fixture) runTrace(args ...string) string {
	var lines []string
	for _, traceEvent := range runJSONCommand[trace.Event](f, append([]string{"trace"}, args...)...) {
		lines = append(lines, traceEvent.Kind+": "+traceEvent.Text)
	}
	return strings.Join(lines, "\n")
}

func TestTraceHasEventsOfEveryStage(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(2)
	f.createTables("shop.payment (no CHAR(8), status CHAR(8), fen BIGINT)",
		"shop.refund (payment BIGINT, fen BIGINT)", "shop.link (no CHAR(8))")
	f.writeConfig(`
databases: {shop: {url: "${SHOP_URL}"}}
lookups: {link: {sql: "SELECT no FROM $_shop.link WHERE id = ?"}}
sources: {pay: {table: $_shop.payment}, refund: {table: $_shop.refund}, ledger: {topic: $_-ledger, id: row.id}}
stages:
  filter: {partitions: 3}
  map: {partitions: 2, retries: [1s, 1s, 1s, 2s, 5s, 20s]}
  match: {partitions: 3}
  alert: {partitions: 1}
rules:
  net:
    sides:
      pay: {filter: row.status == 'PAID', key: row.no, map: {amount: "log('yuan', row.fen / 100)"}}
      refund: {key: lookup.link(row.payment).no, map: {amount: row.fen / 100}}
      ledger: {key: row.no}
    check: sum(pay.amount) - sum(refund.amount) == log('booked', sum(ledger.amount))
    grace: 1s`)
	f.startWorker()
	f.expectCases()
	f.runSQL("INSERT $_shop.payment VALUES (71, 'A1', 'PENDING', 1299), (72, 'B2', 'CLOSED', 5), (73, 'A11', 'PAID', 0)")
	f.runSQL("UPDATE $_shop.payment SET status = 'PAID' WHERE id = 71")
	f.waitForNotification("case.opened", formatKeyField("A1"))
	f.runSQL("INSERT $_shop.refund VALUES (9, 71, 99)")
	f.waitForStage("map", "to have a delayed record", func(stage status.Stage) bool { return stage.DelayedCount > 0 })
	f.runSQL("INSERT $_shop.link VALUES (71, 'A1')")
	f.produce(f.newRecord("ledger", "e1", "A1", 12, time.Now()))
	f.waitForNotification("case.resolved", formatKeyField("A1"))
	servers.WaitUntil(t, "the notification's delivery event", func() bool {
		return strings.Contains(f.runTrace("A1"), "case.resolved to hook is delivered")
	})

	payment := `change: insert of row \S+payment/71
filtered: row.status == 'PAID' does not hold \(status is PENDING\)
change: update of row \S+payment/71
passed: row.status == 'PAID' holds \(status is PAID\)
log: yuan: 12.99
mapped: the row is under key A1
log: booked: 0
verdict: the key fails, and is within its grace of 1s
opened: a case opens: .* 12.99
`
	byKey := f.runTrace("A1")
	require.Regexp(t, "^"+payment, byKey)
	for _, line := range []string{"lookup: lookup.link(71) finds", "waiting: a lookup failed at attempt 1",
		"verdict: the key passes", "resolved: ", "change: insert of row e1"} {
		require.Contains(t, byKey, line)
	}
	require.NotContains(t, byKey, "/73")
	require.Regexp(t, "^"+payment, f.runTrace("71"))
	require.Regexp(t, "^"+payment, f.runTrace(f.prefix+"shop.payment/71", "--since", "1h"))
	require.Regexp(t, `^change: .*/72\nfiltered: .*CLOSED\)$`, f.runTrace("B2"))
	require.Regexp(t, `at binlog\.\d+:\d+.*"fen":1299`, f.mustRun("trace", "A1"))
	require.Contains(t, f.mustRun("trace", "unknown"), "Nothing was found")
}
