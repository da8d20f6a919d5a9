//go:build real

package console_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

const commentedConfig = `# Reviewed each quarter.

console:
  listen: "CONSOLE"
  users:
    treasury: {password: a-password, role: member, teams: [payments]}
    operator: {password: a-password, role: admin}
    auditor:  {password: a-password}
receivers:
  oncall: {webhook: "HOOK"}
  chat:   {webhook: "HOOK/chat"}
teams:
  payments: {receivers: [oncall]}
  billing:  {receivers: [oncall]}   # moves to chat in spring

gate:
  topics:
    PREFIX-pay:
      team: payments

rules:
  # No order is paid twice.
  paid-once:
    team: billing
    sides:
      pay: {key: row.order_no}
    check: count(pay) < 2
`

func (tab *browserTab) logIn(name, password string) {
	tab.t.Helper()
	tab.replaceText("[name=name]", name)
	tab.replaceText("[name=password]", password+kb.Enter)
}

// waitForYAML waits until the YAML editor contains substring.
func (tab *browserTab) waitForYAML(substring string) {
	tab.t.Helper()
	tab.waitUntil(`document.querySelector("#yaml").value.includes(%s)`, substring)
}

// selectYAML focuses the YAML editor and selects the range from start to end, relative to the first match of substring.
func (tab *browserTab) selectYAML(substring string, start, end int) {
	tab.t.Helper()
	require.True(tab.t, evaluate[bool](tab, `(textarea => {
		const index = textarea.value.indexOf(%s);
		textarea.focus();
		textarea.setSelectionRange(index + %s, index + %s);
		return index >= 0;
	})(document.querySelector("#yaml"))`, substring, start, end), "the YAML does not contain %q", substring)
}

func (tab *browserTab) publishVersion(version string) {
	tab.t.Helper()
	tab.clickElement("button", "Publish version "+version)
	tab.waitForText("dialog h2", "Publish version "+version)
	tab.clickElement("button", "Publish")
	tab.waitForText(".toast", "Version "+version+" is published")
}

func (env *environment) runCommand(args ...string) string {
	result := servers.RunCommand(env.t, servers.NewTallygateCommand(env.t, append(args, "-f", env.configPath)...))
	require.Zero(env.t, result.ExitCode, result.Stderr)
	return result.Stdout
}

func TestNewRuleIsPublishedAndOpensCase(t *testing.T) {
	t.Parallel()
	const name, key = "<i>booked</i>", "<img src=x>"
	env, tab := newEnvironment(t, commentedConfig), openTab(t)
	env.startServer("filter", "map", "match", "alert", "console").WaitForLog(t, "joined stage=route")
	pastTime := time.Now().Add(-time.Hour)
	for source, values := range map[string][]string{
		"pay": {
			`{"id": 1, "order_no": "A-1", "fen": 1299, "status": "PAID"}`,
			`{"id": 2, "order_no": "` + key + `", "fen": 500, "status": "PAID"}`,
			`{"id": 3, "order_no": "A-3", "fen": 700, "status": "NEW"}`,
		},
		"ledger": {`{"id": 1, "order_no": "A-1", "amount": 12.99}`, `{"id": 2, "order_no": "` + key + `", "amount": 4.90}`},
	} {
		env.produceRecordsAt(pastTime, source, values...)
	}

	tab.openURL(env.baseURL + "/rules")
	tab.logIn("operator", "a wrong one")
	tab.waitForText("[role=alert]", "is wrong")
	tab.saveScreenshot("login")
	tab.logIn("operator", "a-password")
	tab.clickElement("a", "New rule")
	tab.replaceText("[name=name]", name)
	tab.saveScreenshot("editor-new")
	tab.sendKeys(kb.Enter)
	tab.waitForYAML("key: row.order_no")

	tab.replaceText(`[name="sides.pay.filter"]`, "rows.status")
	tab.waitForText(`.control:has([name="sides.pay.filter"][aria-invalid=true])`, "did you mean row?")
	tab.waitForText(".lines .invalid u", "rows.status")
	tab.saveScreenshot("editor-error")
	tab.replaceText(`[name="sides.pay.filter"]`, "row.state == 'PAID'")
	tab.waitForText(".diagnostics", "No column state")
	tab.replaceText(`[name="sides.pay.filter"]`, "row.status == 'PAID'")
	tab.clickElement("button", "Add a computed field")
	tab.clickElement(`[name="sides.pay.map.amount"]`, "")
	tab.clickElement(".chip", "fen")
	tab.sendKeys(" / 100")
	tab.replaceText("[name=grace]", "1m")
	tab.waitForYAML("amount: row.fen / 100")

	tab.clickElement(".tabs button", "Try it")
	tab.waitForText(".trial-key", key+"Would open a case", "Difference 0.1", "A-1Passes")
	tab.saveScreenshot("editor-trial")
	tab.clickElement(".tabs button", "Backtest")
	tab.clickElement("button", "Run the backtest")
	tab.waitForText(".result tr", "opens"+name+key)
	tab.saveScreenshot("editor-backtest")
	tab.clickElement("button", "Review and publish")
	tab.waitForText(".diff .success", "amount: row.fen / 100")
	tab.waitForText(".result td", "add, and build from the retained topics")
	tab.saveScreenshot("editor-review")
	tab.publishVersion("2")
	tab.waitForText("main", "Version 2, by operator", name)
	tab.saveScreenshot("editor-list")

	servers.WaitUntil(t, "the first case", func() bool { return strings.Contains(env.runCommand("cases", "list"), key) })
	tab.openURL(env.baseURL + "/cases")
	tab.clickElement("main a", key)
	tab.waitForText("main", name, "4.9")
	require.False(t, evaluate[bool](tab, `Boolean(document.querySelector("main i, main img"))`))
}

func TestGateRulesAndRoutingAreEditedMergedAndRolledBack(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, commentedConfig), openTab(t)
	original, err := os.ReadFile(env.configPath)
	require.NoError(t, err)
	env.runCommand("apply")
	env.startServer("console")
	env.produceRecords("pay", `{"order_no": "A-1", "fen": 5}`, `{"order_no": "<b>A-2</b>", "fen": -5}`)

	tab.openURL(env.baseURL + "/rules/edit?rule=paid-once")
	tab.logIn("treasury", "a-password")
	tab.waitForText(".banner", "Only its own team")
	tab.clickElement("main a", "Rules")
	tab.clickElement("main a", env.topicPrefix+"-pay")
	tab.clickElement(".chip", "fen")
	tab.replaceText(`[name="fields.fen.rule"]`, "row.fen > 0")
	tab.selectOption("[name=mode]", "reject")
	tab.waitForText(".control:has([name=mode])", "only an admin may set the mode")
	tab.selectOption("[name=mode]", "")
	tab.clickElement(".tabs button", "Try it")
	tab.waitForText(".result", "50.00%", "<b>A-2</b>")
	tab.saveScreenshot("editor-gate")

	tab.openURL(env.baseURL + "/rules/edit?team=payments")
	tab.clickElement("label", "chat")
	tab.waitForYAML("payments: {receivers: [oncall, chat]}")
	tab.selectYAML("chat]}", len("chat]"), len("chat]"))
	tab.sendKeys(", owns: [Checkout]")
	tab.waitUntil(`document.querySelector("[name=owns]").value === "Checkout"`)
	tab.saveScreenshot("editor-team")

	concurrentConfig := strings.Replace(string(original), "count(pay) < 2", "count(pay) < 3", 1)
	require.NoError(t, os.WriteFile(env.configPath, []byte(concurrentConfig), 0o600))
	env.runCommand("apply", "--by", "operator")
	tab.clickElement("button", "Review and publish")
	tab.waitForText(".result", "unauthenticated published version 2")
	tab.clickElement("button", "Carry my changes over")
	tab.waitForText("main", "from version 2")
	tab.clickElement("button", "Review and publish")
	tab.publishVersion("3")
	require.Equal(t, strings.NewReplacer(
		"payments: {receivers: [oncall]}", "payments: {receivers: [oncall, chat], owns: [Checkout]}",
		"      team: payments\n",
		"      team: payments\n      fields:\n        fen:\n          type: int\n          rule: row.fen > 0\n",
	).Replace(concurrentConfig), env.runCommand("apply", "export"))

	tab.openURL(env.baseURL + "/rules/history?version=1")
	tab.clickElement("button", "Roll back to this")
	tab.waitForText(".banner", "rule paid-once belongs to team billing")
	tab.clickElement("main a", "Version 2")
	tab.clickElement("button", "Roll back to this")
	tab.waitForText(".diff .error", "row.fen > 0")
	tab.saveScreenshot("editor-history")
	tab.publishVersion("4")
	require.Equal(t, concurrentConfig, env.runCommand("apply", "export"))

	tab.clickElement("#logout", "")
	tab.logIn("auditor", "a-password")
	tab.waitForText("#logout", "auditor")
	tab.resizeViewport(390, 800)
	tab.clickElement("#theme", "")
	tab.clickElement("#language", "中文")
	tab.waitUntil(`document.documentElement.lang === "zh"`)
	tab.openURL(env.baseURL + "/rules/edit?rule=paid-once")
	tab.waitForText(".banner", "只读用户")
	require.False(t, evaluate[bool](tab, `document.documentElement.scrollWidth > innerWidth`))
	tab.saveScreenshot("editor-phone")
}
