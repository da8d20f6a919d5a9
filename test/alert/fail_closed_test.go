//go:build real

package alert_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

// pollBreaker requests the breaker state of the rule settle.
func (f *fixture) pollBreaker() (statusCode int, body string) {
	response, err := http.Get("http://" + f.consoleAddress + "/api/v1/breakers/settle/state")
	require.NoError(f.t, err)
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	require.NoError(f.t, err)
	return response.StatusCode, string(text)
}

func (f *fixture) waitForPoll(expectedCode int, expectedText string) {
	servers.WaitUntil(f.t, fmt.Sprint("a poll to return ", expectedCode, " with ", expectedText), func() bool {
		statusCode, body := f.pollBreaker()
		return statusCode == expectedCode && strings.Contains(body, expectedText)
	})
}

// waitForTripWithoutPass fails the test if any poll returns "tripped":false before the breaker trips.
func (f *fixture) waitForTripWithoutPass() {
	servers.WaitUntil(f.t, "the breaker to trip", func() bool {
		_, body := f.pollBreaker()
		require.NotContains(f.t, body, `"tripped":false`)
		return strings.Contains(body, `"tripped":true`)
	})
}

func TestBreakerFailsClosedWhileCaptureOrAlertIsDown(t *testing.T) {
	t.Parallel()
	webhook, db := servers.StartWebhook(t), servers.StartMySQL(t, servers.MySQLOptions{})
	db.RunSQL(t, `CREATE DATABASE shop; USE shop;
		CREATE TABLE pay (no INT PRIMARY KEY, amount DECIMAL(12,2)); CREATE TABLE ledger LIKE pay`)
	f := newFixture(t, singleWebhookTopology+`
databases: {shop: {url: "%s"}}
sources: {pay: {table: shop.pay, stalled_after: 10s}, ledger: {table: shop.ledger, stalled_after: 1h}}
rules:
  settle: {sides: {pay: {key: row.no + 0}, ledger: {key: row.no + 0}}, grace: 1s, breaker: {cases: 3}}`,
		webhook.URL, db.GetURL())
	f.startRoles("filter", "map", "match", "console").WaitForPort(t, f.consoleAddress)
	f.waitForPoll(http.StatusServiceUnavailable, "stage route has no worker")
	f.startRoles("alert")
	f.waitForPoll(http.StatusServiceUnavailable, "source pay is stalled: its watermark has not started")
	ingest := f.startRoles("ingest")
	f.waitForPoll(http.StatusOK, `"tripped":false`)

	f.mustRunCommand("stages", "pause", "group")
	f.waitForPoll(http.StatusServiceUnavailable, "stage group is paused")
	f.mustRunCommand("stages", "resume", "group")
	f.waitForPoll(http.StatusOK, `"tripped":false`)

	require.Zero(t, ingest.Stop(t))
	db.RunSQL(t, "INSERT INTO shop.pay VALUES (1, 1), (2, 1), (3, 1), (4, 1), (5, 1)")
	f.waitForPoll(http.StatusServiceUnavailable, "source pay is stalled: its watermark is")
	output := f.runCommand("breakers", "show", "settle")
	require.Equal(t, 2, output.ExitCode)
	require.Regexp(t, `settle +unknown +source pay is stalled`, output.Stdout)

	ingest = f.startRoles("ingest")
	f.waitForTripWithoutPass()
	require.Zero(t, ingest.Stop(t))
	f.mustRunCommand("stages", "pause", "route")
	f.waitForPoll(http.StatusOK, `"tripped":true`)
}

func TestPendingLookupStallsRuleAndLaterCasesTripBreaker(t *testing.T) {
	t.Parallel()
	webhook, db := servers.StartWebhook(t), servers.StartMySQL(t, servers.MySQLOptions{})
	db.RunSQL(t, "CREATE DATABASE shop; CREATE TABLE shop.link (id CHAR(8) PRIMARY KEY, no CHAR(8))")
	f := newFixture(t, singleWebhookTopology+`
databases: {shop: {url: "%s"}}
lookups: {link: {sql: "SELECT no FROM shop.link WHERE id = ?"}}
sources: {pay: {topic: PREFIX-pay, id: row.id}, ledger: {topic: PREFIX-ledger, id: row.id, stalled_after: 10s}}
stages:
  filter: {partitions: 1}
  map: {partitions: 1, retries: [10s, 10s, 10s, 10s, 20s, 30s, 1m]}
  match: {partitions: 2}
  alert: {partitions: 2}
rules:
  settle: {sides: {pay: {key: row.no}, ledger: {key: lookup.link(row.no).no}}, grace: 1s, breaker: {cases: 3}}`,
		webhook.URL, db.GetURL())
	f.startRoles()
	f.waitForPoll(http.StatusOK, `"tripped":false`)
	f.produceRecords(f.newRow("ledger", "A", "1"))
	for i := range 5 {
		f.produceRecords(f.newRow("pay", fmt.Sprint("B", i), "1"))
	}
	const cause = "a change of side ledger waits in a delay topic"
	webhook.WaitForRequest(t, formatTypeField(receiver.SourceStalled), `"rule":"settle"`, cause)
	require.Regexp(t, "Bottleneck: rule settle: .*"+cause, f.mustRunCommand("status"))
	f.waitForPoll(http.StatusServiceUnavailable, cause)

	db.RunSQL(t, "INSERT INTO shop.link VALUES ('A', 'A')")
	f.waitForTripWithoutPass()
	webhook.WaitForRequest(t, formatTypeField(receiver.SourceRecovered), `"rule":"settle"`)
	require.Len(t, webhook.ListRequests(formatTypeField(receiver.SourceStalled), `"rule":"settle"`), 1)
	require.False(t, f.waitForCase("B0", event.CaseOpen).Preexisting)
}
