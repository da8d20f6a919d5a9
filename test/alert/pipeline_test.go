//go:build real

package alert_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/event"
	"tallygate/internal/query"
	"tallygate/internal/query/caseindex"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

const singleWebhookTopology = `
receivers: {hook: {webhook: "%s"}}
teams: {payments: {receivers: [hook]}}`

func TestCaseLifecycleIsNotified(t *testing.T) {
	t.Parallel()
	webhook := servers.StartWebhook(t)
	f := newFixture(t, singleWebhookTopology, webhook.URL)

	f.produceRecords(f.newRow("pay", "A", "100.00"), f.newRow("ledger", "A", "70.00"), f.newRow("pay", "B", "5"),
		f.newRow("ledger", "B", "5"))
	f.startRoles()
	opened := decodeJSON[receiver.Message](t, webhook.WaitForRequest(t, formatTypeField(receiver.CaseOpened)).Body)
	require.Equal(t, "settle: 1 case opened: key A is off by 30.00 and fails check amount", opened.Summary)
	require.Empty(t, opened.Lines)
	c := decodeJSON[event.Case](t, string(opened.Cases[0]))
	require.JSONEq(t, `{"amount":70.00}`, string(c.Sides["ledger"].Rows[0].Fields))
	require.Equal(t, "http://"+f.consoleAddress+"/cases/"+c.ID, opened.Link)

	f.mustRunCommand("cases", "ack", c.ID, "--by", "ann")
	f.mustRunCommand("cases", "assign", "--rule", "settle", "--to", "bo")
	require.Len(t, runListCommand[caseindex.CaseView](f, "cases", "list", "--state", "acknowledged", "--assignee", "bo",
		"--min-amount", "30"), 1)
	f.mustRunCommand("cases", "accept", c.ID, "--reason", "a known fee")
	webhook.WaitForRequest(t, formatTypeField(receiver.CaseAccepted), "a known fee")
	require.Empty(t, runListCommand[caseindex.CaseView](f, "cases", "list"))
	require.Contains(t, f.runCommand("cases", "ack", c.ID).Stderr, "already accepted")

	f.produceRecords(f.newRow("ledger", "A", "60.00"))
	servers.WaitUntil(t, "the case to open again", func() bool {
		return len(webhook.ListRequests(formatTypeField(receiver.CaseOpened))) == 2
	})
	require.Equal(t, event.CaseOpen, runListCommand[caseindex.CaseView](f, "cases", "list")[0].State)

	f.produceRecords(f.newRow("ledger", "A", "100.00"))
	webhook.WaitForRequest(t, formatTypeField(receiver.CaseResolved), formatKeyField("A"), `"open":0`)
	require.Contains(t, f.waitForHistory(c.ID, "case.resolved to hook: delivered"), "acknowledge by ann")
	require.Equal(t, f.mustRunCommand("cases", "show", c.ID),
		f.mustRunCommand("cases", "show", c.ID, "--server", "http://"+f.consoleAddress))
	require.Len(t, webhook.ListRequests(), 4)

	servers.WaitUntil(t, "the verdict counts", func() bool {
		s := runListCommand[query.StatsRow](f, "stats", "--by", "rule")[0]
		return s.OpenedCount == 1 && s.ResolvedCount == 1 && s.CheckedKeyCount >= 2 &&
			s.MatchedKeyCount == s.CheckedKeyCount-1
	})
}

func TestViolationsAndDeadLettersAreGrouped(t *testing.T) {
	t.Parallel()
	webhook, gate := servers.StartWebhook(t), servers.FormatAddress(servers.ReservePorts(t, 3))
	f := newFixture(t, `
receivers: {hook: {webhook: "%s/pay"}, billing: {webhook: "%[1]s/billing"}}
teams:
  payments: {receivers: [hook]}
  billing: {receivers: [billing], owns: [Service A]}
  unreachable: {owns: [Service B]}
gate:
  listen: "%s"
  topics: {PREFIX-usage: {owner: row.Name, fields: {Timestamp: {type: int, rule: row.Timestamp > 0}}}}
rules: {settle: {team: payments, sides: {pay: {key: row.renamed}, ledger: {key: row.no}}, grace: 1s}}`, webhook.URL, gate)
	kafka.CreateTopic(t, f.prefix+"-usage", 1)
	p := f.startRoles()

	var rows []*kgo.Record
	for i := range 300 {
		rows = append(rows, f.newRow("pay", fmt.Sprint(i), "1"))
	}
	f.produceRecords(rows...)
	p.WaitForPort(t, gate)
	producer, err := kgo.NewClient(kgo.SeedBrokers(gate), kgo.DefaultProduceTopic(f.prefix+"-usage"))
	require.NoError(t, err)
	defer producer.Close()
	require.NoError(t, producer.ProduceSync(t.Context(), kgo.StringRecord(`{"Name":"Service A","Timestamp":0}`),
		kgo.StringRecord(`{"Name":"Service A","Timestamp":1}`),
		kgo.StringRecord(`{"Name":"Service B","Timestamp":0}`)).FirstErr())

	request := webhook.WaitForRequest(t, formatTypeField(receiver.Violation), `"field":"Timestamp"`)
	require.Equal(t, "/billing", request.Path)
	require.Contains(t, decodeJSON[receiver.Message](t, request.Body).Summary,
		"Timestamp is 0, which breaks row.Timestamp > 0 (from Service A)")
	p.WaitForLog(t, `no receiver for this notification" team=unreachable`)

	deadLetters := decodeJSON[receiver.Message](t, webhook.WaitForRequest(t, formatTypeField(receiver.DeadLetter)).Body)
	require.EqualValues(t, 300, deadLetters.Count)
	require.Contains(t, deadLetters.Summary, "renamed")
	require.Len(t, webhook.ListRequests(), 2)

	servers.WaitUntil(t, "the gate's pass rate", func() bool {
		stats := runListCommand[query.StatsRow](f, "stats", "--by", "team")
		return len(stats) > 0 && stats[0].Team == "billing" && stats[0].GatePassRate == "50.00%"
	})
}

func TestKilledStageStallsSourcesAndStopsHeartbeat(t *testing.T) {
	t.Parallel()
	webhook, monitor := servers.StartWebhook(t), servers.StartWebhook(t)
	f := newFixture(t, singleWebhookTopology+`
heartbeat: {url: "%s", every: 1s}
sources: {pay: {topic: PREFIX-pay, stalled_after: 20s}, ledger: {topic: PREFIX-ledger}}`, webhook.URL, monitor.URL)
	match := f.startRoles("match")
	f.startRoles("filter", "map")
	f.produceRecords(f.newRow("pay", "A", "1"))
	f.waitForCase("A", event.CaseOpen)
	alert := f.startRoles("alert")
	monitor.WaitForRequest(t, "heartbeat")

	logOffset := len(alert.ReadLog())
	match.Kill()
	alert.WaitUntil(t, "the heartbeat to stop", func() bool {
		return strings.Contains(alert.ReadLog()[logOffset:],
			`no heartbeat was sent" error="consumer group `+f.prefix+".match")
	})
	heartbeatCount := len(monitor.ListRequests())
	webhook.WaitForRequest(t, formatTypeField(receiver.SourceStalled), `"source":"pay"`, "tallygate status")
	require.Len(t, monitor.ListRequests(), heartbeatCount)

	f.startRoles("match")
	webhook.WaitForRequest(t, formatTypeField(receiver.SourceRecovered))
	servers.WaitUntil(t, "the heartbeat to resume", func() bool { return len(monitor.ListRequests()) > heartbeatCount })
	require.Len(t, webhook.ListRequests(`"about":"source"`), 2)
}

func TestSnapshotAndDatabaseOutageAreEachNotifiedOnce(t *testing.T) {
	t.Parallel()
	webhook, db := servers.StartWebhook(t), servers.StartMySQL(t, servers.MySQLOptions{})
	db.RunSQL(t, `CREATE DATABASE shop; USE shop;
		CREATE TABLE pay (no INT PRIMARY KEY, amount DECIMAL(12,2)); CREATE TABLE ledger LIKE pay; CREATE TABLE fee LIKE pay;
		INSERT INTO pay WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i+1 FROM n WHERE i < 1000) SELECT i, 10 FROM n;
		INSERT INTO ledger SELECT no, amount - (no % 5 = 0) FROM pay`)
	f := newFixture(t, singleWebhookTopology+`
databases: {shop: {url: "%s"}}
sources: {pay: {table: shop.pay}, ledger: {table: shop.ledger}, fee: {table: shop.fee, stalled_after: 10s}}
rules:
  settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s, breaker: {cases: 1}}
  fees: {sides: {fee: {key: row.no}}, check: count(fee) == 1}`, webhook.URL, db.GetURL())
	f.startRoles()

	summary := decodeJSON[receiver.Message](t, webhook.WaitForRequest(t, formatTypeField(receiver.CaseInitial)).Body)
	require.Contains(t, summary.Summary, "settle: 200 old faults found by a snapshot or a rebuild, off by 200.00 in all")

	db.RunSQL(t, "UPDATE shop.ledger SET amount = 3 WHERE no = 1")
	webhook.WaitForRequest(t, formatTypeField(receiver.CaseOpened), formatKeyField("1"), `"open":201`)
	f.waitForPoll(http.StatusOK, `"tripped":false`)
	db.RunSQL(t, "UPDATE shop.ledger SET amount = 3 WHERE no = 2")
	webhook.WaitForRequest(t, formatTypeField(receiver.BreakerTripped), "open cases: 2,")
	require.Len(t, webhook.ListRequests(formatTypeField(receiver.CaseInitial)), 1)

	db.Kill()
	webhook.WaitForRequest(t, formatTypeField(receiver.SourceStalled), `"source":"fee"`, "connection refused")
}
