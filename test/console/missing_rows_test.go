//go:build real

package console_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/event"
	"tallygate/test/servers"
)

func (env *environment) produceUnverifiableKeys(keys ...event.UnverifiableKey) {
	var records []*kgo.Record
	for _, key := range keys {
		records = append(records, &kgo.Record{
			Topic: env.topicPrefix + ".unverifiable", Key: key.GetPartitionKey(), Value: event.Marshal(&key),
		})
	}
	require.NoError(env.t, kafka.NewClient(env.t).ProduceSync(env.t.Context(), records...).FirstErr())
}

func TestKeylessDeadLettersUnverifiableKeysAndUnknownBreaker(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, formatRuleWithBreaker(5)), openTab(t)
	process := env.startServer()
	env.produceRecords("ledger", "not JSON", "{neither")
	env.produceRecords("pay", `{"id": 1, "no": "A", "amount": 5}`)
	tab.openURL(env.waitForNotificationLink(`"type":"case.opened"`))
	tab.waitForText(".banner", "This rule has 2 dead letters without a key")
	tab.saveScreenshot("keyless-case")
	tab.clickElement(".banner a", "See the dead letters")
	tab.waitForText("button", "Discard all 2")
	tab.saveScreenshot("keyless-dead-letters")
	tab.clickElement("button", "Discard all 2")
	tab.submitDialog("reason", "test records", "by", "ann")
	tab.waitForText("main", "No dead letters")
	tab.selectOption("[name=discarded]", "true")
	tab.waitForText("tr", "test records", "ann")
	tab.saveScreenshot("discarded-dead-letters")

	var keys []event.UnverifiableKey
	for i := range 60 {
		keys = append(keys, event.UnverifiableKey{
			Rule: "settle", Team: "payments", Key: fmt.Sprint("K-", 100+i), Cause: "rows of side pay have expired",
			Time: time.Now(),
		})
	}
	env.produceUnverifiableKeys(keys...)
	tab.openURL(env.waitForNotificationLink(`"type":"unverifiable"`))
	tab.waitForText("footer", "1–50 of 60")
	tab.saveScreenshot("unverifiable")
	tab.clickElement("td a", "K-100")
	tab.waitForText(".event", "the key is unverifiable: rows of side pay have expired")

	// With the stages stopped, nothing overwrites the status record that the test produces for the match stage.
	require.Zero(t, process.Stop(t))
	nowMicros := time.Now().UnixMicro()
	env.produceInternalRecord("status", []byte("match/0"), fmt.Appendf(nil,
		`{"v":1,"value":{"sources":{"pay":%d,"ledger":%[1]d},"rules":{"settle":%d},"unverifiable":{"settle":60}}}`,
		nowMicros, nowMicros-time.Hour.Microseconds()))
	env.startServer("console")
	servers.WaitUntil(t, "the breaker to be unknown", func() bool {
		tab.openURL(env.baseURL + "/breakers")
		return evaluate[bool](tab, `document.querySelector("tbody").innerText.includes("stage match has no worker")`)
	})
	tab.waitForText(".badge", "unknown")
	tab.openURL(env.baseURL)
	tab.waitForText(".tile", "Unverifiable keys60")
	tab.waitForText(".node", "60 unverifiable", "stalled")
	tab.waitForText(".banner", "The state of the breaker of settle is unknown.")
	tab.clickElement("nav a", "Statistics")
	tab.waitForText(".tile", "Unverifiable keys60")
	tab.checkPageWidths(env.baseURL, "missing", map[string]string{"/trace": "/trace?key=K-100"})
}
