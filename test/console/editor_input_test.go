//go:build real

package console_test

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
)

const twoTeamConfig = `console:
  listen: "CONSOLE"
  users:
    ann: {password: a-password, role: member, teams: [payments]}
    bo: {password: a-password, role: member, teams: [payments]}
teams: {payments: {receivers: [oncall]}, billing: {receivers: [oncall]}}
sources: {pay: {topic: PREFIX-pay, id: row.id}, ledger: {topic: PREFIX-ledger, id: row.id}}
stages: {}
gate: {topics: {PREFIX-pay: {team: payments}}}
rules:
  settle:
    team: payments
    grace: 1m
    trigger: [pay]
    sides:
      pay:
        key: row.no
      ledger:
        key: row.no
`

// openEditor publishes twoTeamConfig, and opens a page of the editor as ann.
func openEditor(t *testing.T, query string) (*environment, *browserTab) {
	t.Parallel()
	env, tab := newEnvironment(t, twoTeamConfig), openTab(t)
	env.runCommand("apply")
	env.startServer("console")
	env.produceRecords("pay", `{"id": 1, "no": "A-1", "amount": 0.5, "fen": 50, "paid": true, `+
		`"at": "2024-02-01T08:00:00Z", "lines": [1], "payer": {"id": 7}}`)
	env.produceRecords("ledger", `{"id": 1, "no": "A-1", "amount": 0.5}`)
	tab.openURL(env.baseURL + "/rules/edit?" + strings.ReplaceAll(query, "PREFIX", env.topicPrefix))
	tab.logIn("ann", "a-password")
	tab.waitForText(".chip", "fen")
	return env, tab
}

func (tab *browserTab) getValue(selector string) string {
	tab.t.Helper()
	return evaluate[string](tab, `document.querySelector(%s).value`, selector)
}

// getPublishedRule returns a rule of the latest version, with its defaults.
func (env *environment) getPublishedRule(name string) *config.Rule {
	published, err := config.Parse("export", []byte(env.runCommand("apply", "export")))
	require.NoError(env.t, err)
	return config.Find(published.Rules, name)
}

func TestEditorKeepsInputWhileRequestsAreInFlight(t *testing.T) {
	env, tab := openEditor(t, "rule=settle")
	env.proxy.setLatency(highLatency)
	blocked := env.proxy.blockNextRequest("/drafts/check")
	tab.clickElement("button", "Add a computed field")
	blocked.waitForRequest()
	tab.clickElement(".chip", "fen")
	tab.replaceText(`[name="sides.pay.map.amount:name"]`, "cents")
	tab.clickElement(`[name="sides.pay.map.amount"]`, "") // The blur commits the rename.
	tab.sendKeys(" * 1")
	tab.replaceText(`[name="sides.pay:name"]`, "paid")
	tab.clickElement("label", "Run in shadow")
	tab.clickElement("button", "Add a named check")
	tab.sendKeys("sum(paid.cents) ")
	blocked.release()
	tab.waitForYAML("check: sum(paid.cents)")
	tab.sendKeys("> sum(paid.amuont)")
	tab.waitForText(`.control:has([name="check.check"])`, "No column amuont was found in pay")
	tab.saveScreenshot("editor-warning")
	tab.clickElement(".tabs button", "Try it")
	tab.waitForText(".result", "only an admin may try", "row.fen of source pay")
	tab.saveScreenshot("editor-trial-refused")

	// A response to typed YAML renders the form again while the user types in it.
	tab.clickElement(".tabs button", "YAML")
	blocked = env.proxy.blockNextRequest("/drafts/check")
	tab.selectYAML("1m", 0, 1)
	tab.sendKeys("2")
	tab.replaceText(`[name="check.check"]`, "sum(paid.cents) ")
	blocked.waitForRequest()
	blocked.release()
	tab.waitUntil(`document.querySelector("[name=grace]").value === "2m"`)
	tab.sendKeys("> 0")
	tab.clickElement("button", "Review and publish")
	tab.publishVersion("2")

	rule := env.getPublishedRule("settle")
	side, checks := rule.Sides[0], map[string]string{}
	require.Equal(t, []any{"paid", "pay", "row.no", true, "2m0s", []string{"paid"}},
		[]any{side.Name, side.SourceName, side.Key.Source, rule.Shadow, rule.Grace.Duration.String(), rule.Trigger})
	require.Equal(t, []string{"cents"}, config.ListNames(side.Map))
	require.Equal(t, "row.fen * 1", side.Map[0].Source)
	defaults, err := config.Parse("defaults", []byte(`
sources: {paid: {topic: a}, ledger: {topic: b}}
rules: {r: {sides: {paid: {key: "1"}, ledger: {key: "1"}}}}`))
	require.NoError(t, err)
	expected := map[string]string{"check": "sum(paid.cents) > 0"}
	for _, check := range defaults.Rules[0].Checks.Items {
		expected[check.Name] = check.Source
	}
	for _, check := range rule.Checks.Items {
		checks[check.Name] = check.Source
	}
	require.Equal(t, expected, checks)
}

func TestEditorKeepsInputAfterAFailedRequestOrAnExpiredLogin(t *testing.T) {
	env, tab := openEditor(t, "rule=settle")
	failed := env.proxy.failNextRequest("/drafts/check")
	tab.replaceText("[name=grace]", "7m")
	failed.waitForRequest()
	tab.clickElement("button", "Review and publish")
	tab.waitForText(".diff .success", "grace: 7m")

	blocked := env.proxy.blockNextRequest("/drafts/check")
	tab.replaceText("[name=retain]", "9d")
	blocked.waitForRequest()
	hasPublishButton := evaluate[bool](tab, "Boolean("+buildElementQuery("button", "Publish version")+")")
	require.False(t, hasPublishButton, "an edit must hide the stale review")
	tab.openURL(env.baseURL + "/rules/edit?rule=settle")
	require.Equal(t, "9d", tab.getValue("[name=retain]"))

	const logoutScript = `fetch("/api/v1/logout", {method: "POST", body: "{}"}).then(response => response.ok)`
	require.True(t, evaluate[bool](tab, logoutScript))
	tab.clickElement("label", "Run in shadow")
	tab.waitForText("p", "Your login has expired")
	tab.saveScreenshot("editor-expired")
	tab.logIn("ann", "a-password")
	tab.waitForYAML("shadow: true")
	tab.clickElement("button", "Review and publish")
	tab.publishVersion("2")
	rule := env.getPublishedRule("settle")
	require.Equal(t, "7m0s 216h0m0s true", fmt.Sprint(rule.Grace.Duration, rule.Retain.Duration, rule.Shadow))

	tab.clickElement("main a", "settle")
	tab.replaceText("[name=grace]", "8m")
	tab.waitForYAML("grace: 8m")
	require.True(t, evaluate[bool](tab, logoutScript))
	tab.clickElement("button", "Review and publish")
	tab.waitForText("p", "Your login has expired")
	tab.logIn("bo", "a-password")
	tab.waitForText("#logout", "bo")
	tab.waitForText("[name=grace]", "")
	require.Equal(t, "7m", tab.getValue("[name=grace]"), "bo must not inherit ann's draft")
}

func TestEditorMergesByPathAndRevertsOneVersion(t *testing.T) {
	env, tab := openEditor(t, "rule=settle")
	applyEdit := func(old, replacement string) {
		text := strings.Replace(env.runCommand("apply", "export"), old, replacement, 1)
		require.NoError(t, os.WriteFile(env.configPath, []byte(text), 0o600))
		env.runCommand("apply")
	}
	tab.clickElement("label", "Run in shadow")
	tab.replaceText("[name=grace]", "7m")
	const lastLines = "      ledger:\n        key: row.no\n"
	const addedRule = "  billed:\n    team: billing\n    sides: {pay: {key: row.no}}\n    check: count(pay) < 2\n"
	applyEdit(lastLines, lastLines+addedRule)
	applyEdit("grace: 1m", "grace: 3m")
	tab.clickElement("button", "Review and publish")
	tab.clickElement("button", "Carry my changes over")
	tab.waitForText(".conflicts", "rules.settle.grace", "Your draft7m", "Version 33m")
	tab.saveScreenshot("editor-conflict")
	tab.clickElement(".conflicts label", "Your draft")
	tab.clickElement("button", "Continue")
	tab.waitForText("main", "from version 3")
	tab.clickElement("button", "Review and publish")
	tab.publishVersion("4")
	require.True(t, env.getPublishedRule("settle").Shadow)
	require.False(t, env.getPublishedRule("billed").Shadow)

	applyEdit("count(pay) < 2", "count(pay) < 3")
	tab.openURL(env.baseURL + "/rules/history?version=4")
	tab.clickElement("button", "Revert this version")
	tab.waitForText(".diff .success", "grace: 3m")
	tab.saveScreenshot("editor-revert")
	tab.publishVersion("6")
	require.False(t, env.getPublishedRule("settle").Shadow)
	require.Equal(t, "count(pay) < 3", env.getPublishedRule("billed").Checks.Items[0].Source)
	env.runCommand("apply", "revert", "5")
	require.Equal(t, "count(pay) < 2", env.getPublishedRule("billed").Checks.Items[0].Source)
}

func TestExampleRuleOfEachFieldTypePassesValidRecord(t *testing.T) {
	_, tab := openEditor(t, "topic=PREFIX-pay")
	for _, name := range []string{"no", "fen", "amount", "paid", "lines", "payer", "at"} {
		tab.clickElement(".chip", name)
		if name == "at" {
			tab.selectOption(`[name="fields.at.type"]`, "timestamp")
		}
		selector := fmt.Sprintf(`[name="fields.%s.rule"]`, name)
		example := evaluate[string](tab, `document.querySelector(%s).placeholder`, selector)
		require.Contains(t, example, "row."+name)
		tab.replaceText(selector, example+kb.Tab)
	}
	tab.clickElement(".tabs button", "Try it")
	tab.waitForText(".tile", "Records1", "Violations0")
}
