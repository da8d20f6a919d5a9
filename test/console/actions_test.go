//go:build real

package console_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/chromedp/chromedp/kb"
	"github.com/stretchr/testify/require"

	"tallygate/internal/query/caseindex"
	"tallygate/test/servers"
)

// listCases runs `cases list` through the console's API.
func (env *environment) listCases(flags ...string) []caseindex.CaseView {
	args := append([]string{"cases", "list", "--server", env.baseURL}, flags...)
	return servers.RunJSONCommand[caseindex.CaseView](env.t, args...)
}

// waitForDifference waits until the open case of key has the current difference given, and returns the case.
func (env *environment) waitForDifference(key, difference string) (view caseindex.CaseView) {
	servers.WaitUntil(env.t, "key "+key+" to have difference "+difference, func() bool {
		for _, view = range env.listCases("--key", key) {
			return view.GetCurrentDifference().String() == difference
		}
		return false
	})
	return view
}

func formatPayment(key, amount string) string {
	return fmt.Sprintf(`{"id": %q, "no": %[1]q, "amount": %s}`, key, amount)
}

func TestActionsApplyOnlyToDisplayedRevisions(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, formatRuleWithBreaker(10)), openTab(t)
	env.startServer()
	var payments []string
	for i := range 52 {
		payments = append(payments, formatPayment(fmt.Sprint("N-", i), "1.00"))
	}
	env.produceRecords("pay", payments...)
	tab.openURL(env.baseURL)
	tab.waitForText(".tile", "Open cases52", "Tripped breakers1")

	tab.openURL(env.baseURL + "/breakers")
	tab.clickElement("td button", "Reset")
	runCommand := func(arguments ...string) servers.Result {
		return servers.RunCommand(t, servers.NewTallygateCommand(t, append(arguments, "--server", env.baseURL)...))
	}
	require.Zero(t, runCommand("breakers", "reset", "settle", "--reason", "by another person").ExitCode)
	env.produceRecords("pay", formatPayment("A", "11.00"))
	env.webhook.WaitForRequest(t, `"type":"breaker.tripped"`, "open cases: 53")
	tab.replaceText("[name=reason]", "rolled back")
	tab.replaceText("[name=by]", "finance"+kb.Enter)
	tab.waitForText("[role=alert]", "has a newer trip", "open cases: 53")
	tab.clickElement("button", "Cancel")

	tab.openURL(env.baseURL + "/cases?max-amount=1")
	tab.clickElement("thead input", "")
	tab.clickElement("button", "Select all 52")
	tab.waitForText("h2", "Selected: 52 cases")
	tab.clickElement("button", "Accept")
	tab.waitForText(".summary", "52 cases · differences of 52.00")
	env.produceRecords("pay", formatPayment("LATE", "1.00"))
	env.waitForDifference("LATE", "1.00")
	tab.submitDialog("text", "rounding", "by", "finance")
	tab.waitForText("h2", "1 case · differences of 1.00")
	tab.waitForText("tbody tr", "LATE")

	displayedCase := env.waitForDifference("A", "11.00")
	tab.openURL(env.baseURL + "/cases/" + displayedCase.ID)
	tab.clickElement("button", "Accept")
	env.produceRecords("pay", formatPayment("A", "88000.00"))
	env.waitForDifference("A", "88000.00")
	tab.replaceText("[name=text]", "a known fee")
	tab.clickElement("[type=submit]", "")
	tab.waitForText(".changes", "A: 11.00 → 88,000.00")
	tab.saveScreenshot("actions-conflict")
	staleRevision := fmt.Sprint(displayedCase.ID, "@", displayedCase.Revision)
	result := runCommand("cases", "accept", staleRevision, "--reason", "a fee")
	require.Contains(t, result.Stderr, "with a difference of 88000.00")
	result = runCommand("cases", "accept", "--min-amount", "10", "--expect-total", "11", "--reason", "a fee")
	require.Contains(t, result.Stderr, "is 88000.00, not the expected 11")
	require.Regexp(t, `A +open +payments +amount,present +88000.00`, runCommand("cases", "list").Stdout)
	tab.clickElement("button", "Use the current values")
	tab.waitForText(".summary", "1 case · differences of 88,000.00")
	tab.submitDialog()
	tab.waitForText(".timeline li", "finance accepted it · a difference of 88,000.00")
	tab.waitForText(".operand.error", "88,000.00")
	tab.waitForText(".properties", "Difference at the opening11.00")

	// Polling updates the page without a reload.
	env.produceRecords("pay", formatPayment("A", `"no amount"`))
	tab.waitForText(".side .badge", "cannot be evaluated now")
	tab.saveScreenshot("actions-revised")
	env.produceRecords("ledger", formatPayment("A", "88000.00"))
	env.produceRecords("pay", formatPayment("A", "88000.00"))
	tab.waitForText(".heading .badge", "resolved")
	tab.waitForText(".properties", "Last difference88,000.00")
	tab.saveScreenshot("actions-resolved")
}

func TestFiltersAndLargeAmounts(t *testing.T) {
	t.Parallel()
	const largeAmount = "123,456,789,012,345.67"
	env, tab := newEnvironment(t, `
rules:
  settle: {team: payments, sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}
  trial: {team: payments, shadow: true, sides: {pay: {key: row.no}}, check: sum(pay.amount) < 100, grace: 1s}`), openTab(t)
	env.startServer()
	env.produceRecords("pay",
		formatPayment("SMALL", "5.00"), formatPayment("MEDIUM", "2000.00"), formatPayment("LARGE", "123456789010340.67"))
	tab.openURL(env.baseURL)
	tab.waitForText(".tile", "Open cases3", "At stake123,456,789,012,345.67", "Shadow cases2")
	urls := []string{"/", "/cases", "/cases/" + env.listCases("--key", "LARGE", "--shadow", "false")[0].ID, "/stats"}
	for _, width := range []int64{390, 1360} {
		tab.resizeViewport(width, 860)
		for index, path := range urls {
			tab.openURL(env.baseURL + path)
			tab.waitForText("main", largeAmount[:12])
			tab.saveScreenshot(fmt.Sprint("amounts-", width, "-", index))
			require.Empty(t, evaluate[[]string](tab, listClippedAmountsScript), "%s at a width of %d", path, width)
		}
	}

	tab.openURL(env.baseURL + "/cases")
	env.proxy.setLatency(highLatency)
	// The page is rendered again for the first field while the second is being typed.
	blockedRequest := env.proxy.blockNextRequest("min-amount=")
	tab.replaceText("[name=min-amount]", "1,000"+kb.Tab+"9,9")
	blockedRequest.waitForRequest()
	blockedRequest.release()
	tab.waitForText("h2", "2 cases")
	tab.sendKeys("99" + kb.Enter)
	tab.waitForText("h2", "1 case · differences of 2,000.00")

	tab.replaceText("[name=max-amount]", "1,5"+kb.Enter)
	tab.waitForText("[role=alert]", "a comma separates thousands")
	tab.saveScreenshot("filters-error")
	env.proxy.failNextRequest("/cases/page")
	tab.replaceText("[name=max-amount]", "10000"+kb.Enter)
	tab.clickElement("button", "Try again")
	tab.waitForText("h2", "1 case")

	// The click on Export blurs the field, which applies this filter.
	evaluate[bool](tab, `(addEventListener("click", event => {
		event.preventDefault();
		window.exported = event.target.closest("a").href;
	}, {once: true}), true)`)
	tab.replaceText("[name=min-amount]", "1")
	tab.clickElement("a[download]", "")
	tab.waitForText("h2", "2 cases")
	rows := strings.Split(evaluate[string](tab, `fetch(window.exported).then(response => response.text())`), "\n")
	require.Len(t, rows, 1+2+1)
	for index, key := range tab.listTexts("td.key") {
		require.Contains(t, rows[1+index], ",settle,"+key+",")
	}
	tab.clickElement("header a", "1 in shadow")
	tab.waitForText("tbody tr", "trial")
	tab.saveScreenshot("filters-shadow")
}

// listClippedAmountsScript returns the HTML of each large amount that wraps or that an ancestor clips.
const listClippedAmountsScript = `(() => {
	const clipped = [], walker = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
	for (let node; node = walker.nextNode();) {
		const match = /123,?456,?789[\d,.]+/.exec(node.data), range = new Range();
		if (!match || !node.parentElement.checkVisibility()) continue;
		range.setStart(node, match.index);
		range.setEnd(node, match.index + match[0].length);
		const [box, secondLine] = range.getClientRects();
		let isClipped = box.right > innerWidth;
		for (let parent = node.parentElement; parent; parent = parent.parentElement) {
			const hasClipping = getComputedStyle(parent).overflowX !== "visible";
			isClipped ||= hasClipping && box.right > parent.getBoundingClientRect().right + 1;
		}
		if (isClipped || secondLine) clipped.push(node.parentElement.outerHTML);
	}
	return clipped;
})()`
