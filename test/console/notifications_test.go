//go:build real

package console_test

import (
	"fmt"
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/internal/query"
	"tallygate/internal/violation"
	"tallygate/test/servers"
)

func TestSilencesAndUndeliveredNotifications(t *testing.T) {
	t.Parallel()
	failingWebhook := servers.StartWebhook(t)
	failingWebhook.SetStatus(http.StatusGone)
	env := newEnvironment(t, fmt.Sprintf(`
receivers: {oncall: {webhook: HOOK}, retired: {webhook: %q}}
teams: {payments: {receivers: [oncall, retired]}}`, failingWebhook.URL))
	tab := openTab(t)
	env.startServer()
	// An earlier release accepted these matchers.
	env.produceInternalRecord("silences", nil, event.Marshal(&event.Silence{
		ID: "stored", Matchers: map[string]string{"rule": "settle", "source": "pay"}, Actor: "ann", Reason: "an outage",
		CreatedAt: time.Now(), EndsAt: time.Now().Add(time.Hour),
	}))

	tab.openURL(env.baseURL + "/silences")
	tab.waitForText("tr", "matches nothing", "no notification has both the labels rule and source")
	tab.clickElement("button", "New silence")
	for name, value := range map[string]string{"rule": "settle", "source": "pay", "reason": "a load test", "by": "ann"} {
		tab.replaceText("dialog [name="+name+"]", value)
	}
	tab.clickElement("dialog button", "Start the silence")
	tab.waitForText("dialog [role=alert]", "the silence would match nothing")

	silence := servers.RunJSONCommand[event.Silence](t,
		"silences", "add", "rule=settle", "--for", "1h", "--reason", "a load test", "-f", env.configPath)[0]
	env.produceRecords("pay", `{"id":1,"no":"A-17","amount":5000.00}`, `{"id":2,"amount":1}`)
	servers.WaitUntil(t, "a case and a dead letter to be suppressed", func() bool {
		suppressed := servers.RunJSONCommand[query.SilenceStatus](t,
			"silences", "show", silence.ID, "--server", "http://"+env.consoleAddress)[0].Suppressed
		return suppressed.CaseCount == 1 && len(suppressed.Notifications) == 1
	})
	tab.openURL(env.baseURL + "/silences")
	tab.clickElement("summary", "What it suppressed")
	tab.waitForText("details .suppressed", "A-17")
	tab.saveScreenshot("silences")
	tab.clickElement("td button", "End")
	tab.waitForText("dialog .suppressed", "Suppressed cases: 1. Still open: 1.", "A-17", "5,000.00", "dead_letter")
	tab.saveScreenshot("end-silence")
	tab.clickElement("dialog button", "End")

	env.webhook.WaitForRequest(t, `"type":"notice.undelivered"`, `"failed_receiver":"retired"`, "A-17")
	tab.openURL(env.baseURL)
	tab.waitForText(".banner", "1 notification could not be delivered.")
	tab.saveScreenshot("undelivered")
	tab.clickElement(".banner a", "could not be delivered")
	tab.waitForText("td", "receiver retired: ")
}

func TestViewerSeesRedactedDeadLetterAndUncheckedCount(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, `console: {listen: "CONSOLE", users: {auditor: {password: a-password}}}`), openTab(t)
	kafka.CreateTopic(t, env.topicPrefix+".counts", 1)
	counts := violation.CountReport{FormatVersion: 1, ID: "report", Time: time.Now(), Counts: []violation.TeamCount{
		{
			Topic: "usage", Team: "payments", CheckedCount: 10,
			Rules: []violation.RuleCount{{Rule: violation.UncheckedRule, FailedCount: 500}},
		},
	}}
	env.produceInternalRecord("counts", nil, violation.Encode(counts))
	env.startServer()
	env.produceRecords("pay", `{"id":1,"no":"A-17","email":"ann@example.test"}`)
	servers.WaitUntil(t, "one dead letter", func() bool {
		return len(servers.RunJSONCommand[any](t, "dead-letters", "list", "-f", env.configPath)) == 1
	})

	tab.openURL(env.baseURL + "/dead-letters")
	tab.logIn("auditor", "a-password")
	tab.clickElement("summary", "Record")
	tab.waitForText("details", "A-17", "shown only to an admin")
	require.NotContains(t, evaluate[string](tab, "document.body.innerText"), "ann@example.test")
	tab.saveScreenshot("redacted-dead-letter")

	tab.openURL(env.baseURL + "/quality")
	tab.waitForText(".tile", "Unchecked", "500")
	tab.waitForText(".empty-state", "No rule was broken")
	tab.saveScreenshot("unchecked")
}
