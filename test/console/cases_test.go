//go:build real

package console_test

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"

	"tallygate/internal/query/caseindex"
	"tallygate/test/servers"
)

// waitForNotificationLink waits for a notification that contains all of texts, and returns its link through the
// proxy.
func (env *environment) waitForNotificationLink(texts ...string) string {
	var notification struct{ Link string }
	require.NoError(env.t, json.Unmarshal([]byte(env.webhook.WaitForRequest(env.t, texts...).Body), &notification))
	return strings.Replace(notification.Link, "http://"+env.consoleAddress, env.baseURL, 1)
}

// submitDialog fills in and submits the open dialog. fields alternates between control names and texts.
func (tab *browserTab) submitDialog(fields ...string) {
	tab.t.Helper()
	for i := 0; i < len(fields); i += 2 {
		tab.replaceText("[name="+fields[i]+"]", fields[i+1])
	}
	tab.clickElement("[type=submit]", "")
	tab.waitUntil(`!document.querySelector("dialog")`)
}

func TestNotificationLinksToCaseThatIsTracedAndAccepted(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, `
rules:
  settle:
    team: payments
    sides:
      pay: {filter: row.status == 'PAID', key: row.no, map: {amount: "log('yuan', row.fen / 100)"}}
      ledger: {key: row.no}
    check: sum(pay.amount) == sum(ledger.amount)
    grace: 1s`), openTab(t)
	// A float64 cannot represent these amounts.
	now := time.Now()
	env.produceRecordsAt(now, "pay",
		`{"id": 1, "no": "A/1", "status": "NEW", "fen": 900719925474099301}`,
		`{"id": 1, "no": "A/1", "status": "PAID", "fen": 900719925474099301}`)
	env.produceRecordsAt(now, "ledger", `{"id": 7, "no": "A/1", "amount": 9007199254740993.00}`)
	env.startServer()

	tab.openURL(env.waitForNotificationLink(`"type":"case.opened"`, `"difference":"0.01"`))
	tab.waitForText("h1", "A/1")
	tab.waitForText(".term", "9,007,199,254,740,993.01", "9,007,199,254,740,993.00")
	tab.waitForText(".side", "9007199254740993.01", "unchanged")
	tab.waitForText("td", "oncall")

	env.produceRecords("ledger", `{"id": 7, "no": "A/1", "amount": 9007199254740992.00}`)
	servers.WaitUntil(t, "the case to have a latest difference", func() bool {
		return servers.RunJSONCommand[caseindex.CaseView](t, "cases", "list", "--server", env.baseURL)[0].LatestDifference != nil
	})
	tab.clickElement("main a", "Trace")
	tab.waitForText(".event", "row.status == 'PAID' does not hold", "row.status == 'PAID' holds",
		"yuan: 9007199254740993.01", "the key fails", "case.opened to oncall")
	tab.saveScreenshot("notification-trace")
	tab.clickElement(".event a", "Open the case")
	tab.waitForText(".side del", "9007199254740993.00")
	tab.waitForText(".side ins", "9007199254740992.00")

	tab.clickElement("button", "Accept")
	tab.saveScreenshot("notification-accept")
	tab.submitDialog("text", "a known fee", "by", "finance")
	tab.waitForText(".heading .badge", "accepted")
	tab.waitForText(".timeline li", "finance accepted it", "a known fee")
	tab.saveScreenshot("notification-case")
	env.webhook.WaitForRequest(t, `"type":"case.accepted"`, "A/1")
}

func TestBulkActionsSilencesBreakerResetAndRedrive(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, formatRuleWithBreaker(10)), openTab(t)
	env.startServer()
	payments := []string{`{"id": "keyless", "amount": 1}`}
	for i := 1; i <= 60; i++ {
		payments = append(payments, fmt.Sprintf(`{"id": %d, "no": "N-%02[1]d", "amount": %[1]d.10}`, i))
	}
	env.produceRecords("pay", payments...)
	tab.openURL(env.baseURL)
	// Polling updates the page without a reload.
	tab.waitForText(".tile", "Open cases60", "At stake1,836.00", "Dead letters1", "Tripped breakers1")
	tab.waitForText(".node", "60 open", "1 dead")
	tab.saveScreenshot("bulk-overview")

	tab.clickElement("nav a", "Cases")
	tab.selectOption("[name=sort]", "largest")
	tab.clickElement("footer a", "Next")
	tab.waitForText("footer", "51–60 of 60")
	tab.waitForText("tbody tr:first-child", "N-10")
	tab.replaceText("[name=max-amount]", "55.10"+kb.Enter)
	tab.waitForText("h2", "55 cases")
	tab.openURL(evaluate[string](tab, "location.href"))
	tab.waitForText("footer", "1–50 of 55")
	csvText := evaluate[string](tab, `fetch(document.querySelector("a[download]").href).then(response => response.text())`)
	require.Equal(t, 1+55, strings.Count(csvText, "\n"))
	tab.clickElement("thead input", "")
	tab.clickElement("button", "Select all 55")
	tab.waitForText("h2", "Selected: 55 cases · differences of 1,545.50")
	tab.saveScreenshot("bulk-cases")
	tab.clickElement("button", "Assign")
	tab.submitDialog("text", "treasury", "by", "finance")
	tab.clickElement("tbody input", "")
	tab.clickElement("button", "Acknowledge")
	tab.submitDialog()
	tab.waitForText("tbody tr:first-child", "N-55", "acknowledged", "treasury")
	require.Len(t, env.listCases("--assignee", "treasury"), 55)
	tab.replaceText("[name=max-amount]", "lots"+kb.Enter)
	tab.waitForText("[role=alert]", `max-amount: "lots" is not a number`)

	tab.clickElement("nav a", "Silences")
	tab.clickElement("button", "New silence")
	tab.replaceText("[name=rule]", "setle")
	tab.replaceText("[name=reason]", "a load test"+kb.Enter)
	tab.waitForText("[role=alert]", "did you mean settle?")
	tab.saveScreenshot("bulk-silence")
	tab.submitDialog("rule", "settle")
	tab.waitForText("tr", "rule=settle")
	tab.clickElement("td button", "End")
	tab.submitDialog()
	tab.waitForText("main", "Nothing is silenced")

	tab.openURL(env.waitForNotificationLink(`"type":"breaker.tripped"`))
	tab.clickElement("td button", "Reset")
	tab.submitDialog("reason", "rolled back")
	tab.waitForText("tr", "armed", "rolled back")

	tab.openURL(env.waitForNotificationLink(`"type":"dead_letter"`))
	tab.clickElement("summary", "Record")
	tab.waitForText("pre", `"amount": 1`)
	const deadLetterTime = `document.querySelector("td time")?.dateTime`
	previousTime := evaluate[string](tab, deadLetterTime)
	tab.clickElement("td button", "Redrive")
	tab.submitDialog()
	tab.waitForText(".toast", "Redriven: 1.")
	servers.WaitUntil(t, "the dead letter to fail again", func() bool {
		tab.openURL(env.baseURL + "/dead-letters")
		return evaluate[bool](tab, `(`+deadLetterTime+` ?? "") > %s`, previousTime)
	})

	tab.clickElement("nav a", "Statistics")
	tab.waitForText(".tile", "Cases opened60", "At stake1,836.00")
	evaluate[bool](tab, `(document.querySelector(".plot").focus(), true)`)
	tab.waitForText(".tooltip", "still open")
}
