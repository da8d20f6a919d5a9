//go:build real

package alert_test

import (
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
	"tallygate/stages"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

// groupTypesByKey returns the message types for each case key. It drops the consecutive duplicates that a crash causes.
func groupTypesByKey(messages []receiver.Message) map[string][]string {
	byKey := map[string][]string{}
	for _, m := range slices.CompactFunc(messages, func(a, b receiver.Message) bool { return a.ID == b.ID }) {
		for _, key := range m.Keys {
			byKey[key] = append(byKey[key], m.Type)
		}
	}
	return byKey
}

func TestNotificationsAreDeliveredAfterOutageAndCrash(t *testing.T) {
	t.Parallel()
	unavailable, available := servers.StartWebhook(t), servers.StartWebhook(t)
	unavailable.SetStatus(http.StatusServiceUnavailable)
	f := newFixture(t, `
receivers: {unavailable: {webhook: "%s"}, available: {webhook: "%s"}}
teams: {payments: {receivers: [unavailable, available]}}
stages: {filter: {partitions: 1}, map: {partitions: 1}, match: {partitions: 1}, alert: {partitions: 1}}`,
		unavailable.URL, available.URL)
	f.startRoles("filter", "map", "match")
	worker := f.startRoles("alert")

	f.produceRecords(f.newRow("pay", "A", "1"), f.newRow("pay", "B", "2"))
	available.WaitForRequest(t, formatKeyField("A"))
	available.WaitForRequest(t, formatKeyField("B"))
	f.produceRecords(f.newRow("ledger", "A", "1"))
	available.WaitForRequest(t, formatTypeField(receiver.CaseResolved))
	servers.WaitUntil(t, "an attempt from the delay topics", func() bool { return len(unavailable.ListRequests()) >= 4 })

	worker.Kill()
	f.mustRunCommand("silences", "add", "key=T", "--for", "1h", "--reason", "a test order")
	f.produceRecords(f.newRow("pay", "T", "1"), f.newRow("pay", "C", "3"))
	f.waitForCase("C", event.CaseOpen)
	f.produceRecords(f.newRow("ledger", "B", "2"))
	b := f.waitForCase("B", event.CaseResolved)
	unavailable.SetStatus(http.StatusOK)
	f.startRoles("alert")

	openedAndResolved := []string{receiver.CaseOpened, receiver.CaseResolved}
	for _, webhook := range []*servers.Webhook{unavailable, available} {
		webhook.WaitForRequest(t, formatTypeField(receiver.CaseResolved), formatKeyField("B"))
		webhook.WaitForRequest(t, formatKeyField("C"))
		require.Equal(t, map[string][]string{"A": openedAndResolved, "B": openedAndResolved,
			"C": openedAndResolved[:1]}, groupTypesByKey(listDeliveredMessages(t, webhook)))
	}
	f.waitForHistory(b.ID, "case.resolved to unavailable: delivered")
	require.Contains(t, f.mustRunCommand("cases", "show", listDeliveredMessages(t, unavailable)[0].CaseIDs[0]),
		"HTTP 503 Service Unavailable")
}

func TestStateIsRestoredFromKafkaWithoutDuplicates(t *testing.T) {
	t.Parallel()
	webhook, payout := servers.StartWebhook(t), servers.StartWebhook(t)
	f := newFixture(t, `
receivers: {hook: {webhook: "%s"}, payout: {webhook: "%s"}}
teams: {payments: {receivers: [hook]}}
rules:
  settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s, breaker: {amount: 100, receivers: [payout]}}`,
		webhook.URL, payout.URL)
	p := f.startRoles()
	const pollPath = "/api/v1/breakers/settle/state"

	silence := runListCommand[event.Silence](f, "silences", "add", "key=T-*", "--for", "1h", "--reason", "a load test")[0]
	f.produceRecords(f.newRow("pay", "A", "100"))
	webhook.WaitForRequest(t, formatKeyField("A"))
	f.waitForPoll(http.StatusOK, `{"rule":"settle","tripped":false}`)
	f.produceRecords(f.newRow("pay", "T-1", "0.01"))
	payout.WaitForRequest(t, formatTypeField(receiver.BreakerTripped), "100.01")
	webhook.WaitForRequest(t, formatTypeField(receiver.BreakerTripped))
	f.waitForHistory(f.waitForCase("T-1", event.CaseOpen).ID, "silenced  "+silence.ID)
	f.mustRunCommand("cases", "comment", "--key", "A", "--text", "asked the bank", "--by", "ann")
	readState := func() string {
		return f.getConsolePath("/api/v1/cases") + f.getConsolePath("/api/v1/silences") +
			f.getConsolePath("/api/v1/breakers") + f.getConsolePath(pollPath)
	}
	before := readState()
	require.Contains(t, before, "asked the bank")
	require.Contains(t, before, `"tripped":true`)
	require.Zero(t, p.Stop(t))

	f.startRoles()
	require.Equal(t, before, readState())
	f.produceRecords(f.newRow("pay", "T-2", "1"), f.newRow("ledger", "A", "100"))
	webhook.WaitForRequest(t, formatTypeField(receiver.CaseResolved), `"open":0`)
	f.waitForHistory(f.waitForCase("T-2", event.CaseOpen).ID, "silenced")
	require.Len(t, webhook.ListRequests(), 3)
	require.Equal(t, 1, f.runCommand("breakers", "show", "settle").ExitCode, "only a manual reset arms the breaker")

	f.mustRunCommand("breakers", "reset", "settle", "--reason", "fixed")
	f.waitForPoll(http.StatusOK, `{"rule":"settle","tripped":false}`)
	payout.WaitForRequest(t, formatTypeField(receiver.BreakerReset), "fixed")
	require.Len(t, payout.ListRequests(), 2)
	f.mustRunCommand("silences", "end", silence.ID)
	webhook.WaitForRequest(t, formatTypeField(receiver.CaseOpened), `"keys":["T-`)
}

func TestRedriveOfNotificationAndReminderOfOpenCases(t *testing.T) {
	t.Parallel()
	rejecting, reminded := servers.StartWebhook(t), servers.StartWebhook(t)
	rejecting.SetStatus(http.StatusGone)
	f := newFixture(t, `
receivers: {rejecting: {webhook: "%s"}, reminded: {webhook: "%s", remind: 1s}}
teams: {payments: {receivers: [rejecting, reminded]}}`, rejecting.URL, reminded.URL)
	f.startRoles()
	for i, key := range []string{"A", "B"} {
		f.produceRecords(f.newRow("pay", key, "1"))
		servers.WaitUntil(t, "a dead letter", func() bool {
			return len(runListCommand[stages.DeadLetter](f, "dead-letters", "list")) == i+1
		})
	}
	reminded.WaitForRequest(t, formatTypeField(receiver.CaseReminder), `"keys":["`, `"count":2`)
	require.Contains(t, f.mustRunCommand("dead-letters", "list"), "receiver rejecting: HTTP 410 Gone")

	rejecting.SetStatus(http.StatusOK)
	f.produceRecords(f.newRow("ledger", "A", "1"))
	rejecting.WaitForRequest(t, formatTypeField(receiver.CaseResolved))
	f.mustRunCommand("dead-letters", "redrive", "--stage", "alert")
	f.waitForHistory(f.waitForCase("B", event.CaseOpen).ID, "case.opened to rejecting: delivered")
	require.Equal(t, []string{receiver.CaseResolved}, groupTypesByKey(listDeliveredMessages(t, rejecting))["A"])
}

func TestPreexistingCasesDoNotTripBreaker(t *testing.T) {
	t.Parallel()
	webhook := servers.StartWebhook(t)
	f := newFixture(t, singleWebhookTopology+`
rules: {settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s, breaker: {cases: 1}}}`, webhook.URL)
	for key := range strings.FieldsSeq("old-1 old-2 old-3") {
		row := f.newRow("pay", key, "1")
		row.Timestamp = time.Now().Add(-time.Hour)
		f.produceRecords(row)
	}
	f.startRoles()
	webhook.WaitForRequest(t, `"open":3`)
	f.produceRecords(f.newRow("pay", "A", "10"), f.newRow("pay", "B", "10"))
	webhook.WaitForRequest(t, formatTypeField(receiver.BreakerTripped), `"cases":2,"amount":"20"`)
}

func TestIncreasedDifferenceTripsBreaker(t *testing.T) {
	t.Parallel()
	webhook := servers.StartWebhook(t)
	f := newFixture(t, singleWebhookTopology+`
rules: {settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s, breaker: {amount: 100}}}`, webhook.URL)
	f.produceRecords(f.newRow("pay", "A", "10"), f.newRow("ledger", "A", "9.99"))
	f.startRoles()
	webhook.WaitForRequest(t, formatKeyField("A"))
	f.produceRecords(f.newRow("pay", "A", "1009.99"))
	webhook.WaitForRequest(t, formatTypeField(receiver.BreakerTripped), `"cases":1,"amount":"1000`)
	require.Empty(t, runListCommand[caseindex.CaseView](f, "cases", "list", "--max-amount", "0.01"))
	require.Equal(t, "0.01", f.waitForCase("A", event.CaseOpen).Difference.String())
}

func TestReloadAppliesNewReceiverAndBreaker(t *testing.T) {
	t.Parallel()
	previous, next := servers.StartWebhook(t), servers.StartWebhook(t)
	f := newFixture(t, `
receivers: {previous: {webhook: "%s"}, next: {webhook: "%s"}}
teams: {payments: {receivers: [previous]}}`, previous.URL, next.URL)
	p := f.startRoles()
	f.produceRecords(f.newRow("pay", "A", "1"))
	f.waitForHistory(f.waitForCase("A", event.CaseOpen).ID, "delivered")

	text, err := os.ReadFile(f.topologyFile)
	require.NoError(t, err)
	edited := strings.NewReplacer("[previous]", "[next]", "grace: 1s",
		"grace: 1s, breaker: {cases: 0}").Replace(string(text))
	logOffset := len(p.ReadLog())
	require.NoError(t, os.WriteFile(f.topologyFile, []byte(edited), 0o600))
	p.WaitUntil(t, "the edit", func() bool { return strings.Contains(p.ReadLog()[logOffset:], "joined stage=route") })

	f.produceRecords(f.newRow("ledger", "A", "1"), f.newRow("pay", "B", "1"))
	previous.WaitForRequest(t, formatTypeField(receiver.CaseResolved))
	next.WaitForRequest(t, formatKeyField("B"))
	next.WaitForRequest(t, formatTypeField(receiver.BreakerTripped))
	require.Contains(t, f.getConsolePath("/api/v1/breakers/settle/state"), "true")
	require.Empty(t, previous.ListRequests(formatKeyField("B")))
	require.Empty(t, next.ListRequests(formatKeyField("A")))
}
