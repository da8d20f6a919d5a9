//go:build real

package console_test

import (
	"fmt"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
	"tallygate/test/servers"
)

// forEachPage navigates to every route and calls check with the page's name. urls maps a route's path to the URL
// to use for it.
func (tab *browserTab) forEachPage(urls map[string]string, check func(name string)) {
	tab.t.Helper()
	for _, path := range evaluate[[]string](tab, `import("/static/routes.js").then(({routes}) =>
		routes.filter(route => !route.hidesNavigation).map(route => route.path))`) {
		pageURL, found := urls[path]
		if !found {
			pageURL = path
		}
		if strings.Contains(pageURL, "/:") { // The caller gave no value for the route's parameter.
			continue
		}
		evaluate[bool](tab, `import("/static/lib/router.js").then(router => (router.navigate(%s), true))`, pageURL)
		tab.waitUntil("true")
		require.Empty(tab.t, evaluate[string](tab, `document.querySelector(".load-error")?.textContent ?? ""`), pageURL)
		check(strings.Trim(strings.NewReplacer("/:", "-", "/", "-").Replace(path), "-"))
	}
}

// checkPageWidths checks that no page overflows the viewport, for several themes, languages and widths.
func (tab *browserTab) checkPageWidths(baseURL, name string, urls map[string]string) {
	tab.openURL(baseURL)
	for _, variant := range []struct {
		theme, language string
		width           int64
	}{{"dark", "zh", 390}, {"light", "en", 1360}, {"dark", "en", 1360}} {
		if variant.theme == "dark" && variant.language == "en" && os.Getenv("SCREENSHOTS") == "" {
			continue
		}
		evaluate[bool](tab, `(localStorage.theme = %s, localStorage.language = %s, true)`, variant.theme, variant.language)
		tab.resizeViewport(variant.width, 860)
		tab.openURL(baseURL)
		tab.forEachPage(urls, func(page string) {
			tab.saveScreenshot(fmt.Sprint(name, "-", variant.theme, "-", variant.language, "-", page))
			require.LessOrEqual(tab.t, evaluate[int64](tab, `document.documentElement.scrollWidth`), variant.width, page)
		})
	}
}

func TestEveryPageRendersWithoutData(t *testing.T) {
	t.Parallel()
	env := newEnvironment(t, "")
	env.startServer("console")
	openTab(t).checkPageWidths(env.baseURL, "empty", nil)
}

func TestEveryPageRendersDemoData(t *testing.T) {
	t.Parallel()
	demo := servers.StartTallygate(t, "demo")
	demo.WaitForLog(t, "Try this next")
	baseURL, tab := regexp.MustCompile(`console at (http://\S+)/`).FindStringSubmatch(demo.ReadLog())[1], openTab(t)
	tab.openURL(baseURL + "/quality")
	tab.waitForText("mark", `"Timestamp": 0`, `"Cost": "free"`)
	tab.clickElement("td a", "row.Timestamp > 0")
	tab.waitUntil(`document.querySelectorAll(".violation").length === 1`)
	tab.openURL(baseURL + "/quality?rule=removed")
	tab.waitForText("td a", "row.Timestamp > 0")
	tab.waitForText(".empty-state", "No failure matches the Field and Rule filters")
	require.Equal(t, "removed", evaluate[string](tab, `document.querySelector("select[name=rule]").value`))
	require.NotContains(t, evaluate[string](tab, `document.querySelector("main").innerText`), "No rule was broken")
	tab.saveScreenshot("quality-filtered")
	tab.openURL(baseURL + "/cases?key=A-1003")
	tab.clickElement("td a", "A-1003")
	tab.waitForText(".term", "12.99", "1.29")
	tab.checkPageWidths(baseURL, "demo", map[string]string{
		"/cases/:id":  evaluate[string](tab, "location.pathname"),
		"/trace":      "/trace?key=A-1003",
		"/rules/edit": "/rules/edit?rule=net-settlement",
	})
}

func TestOverviewShowsStalledSource(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, `
sources:
  pay: {topic: PREFIX-pay, id: row.id, stalled_after: 1s}
  ledger: {topic: PREFIX-ledger, id: row.id}`), openTab(t)
	env.startServer()
	tab.openURL(env.baseURL)
	tab.waitForText(".node", "behind")
	pauseResult := servers.RunCommand(t, servers.NewTallygateCommand(t, "stages", "pause", "filter", "-f", env.configPath))
	require.Zero(t, pauseResult.ExitCode, pauseResult.Stderr)
	tab.waitForText(".node", "paused", "stalled")
	tab.waitForText(".banner", "Source pay is stalled.")
	tab.saveScreenshot("stalled")
}

func TestOverviewOmitsPipelineWithoutRules(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, `
sources: {}
rules: {}
gate: {topics: {usage: {fields: {id: {type: int}}}}}`), openTab(t)
	env.startServer("console")
	tab.openURL(env.baseURL)
	require.Equal(t, []string{"gate", "alert"}, tab.listTexts(".node b"))
	tab.saveScreenshot("gate-only")
}

const (
	injectedTags   = `<img src=x onerror=window.injected=1><b id=injected>`
	injectedMarkup = `'"` + injectedTags
)

func TestMarkupInDataIsRenderedAsText(t *testing.T) {
	t.Parallel()
	expandMarkup := strings.NewReplacer("MARKUP", strconv.Quote(injectedMarkup)).Replace
	gateAddress := servers.FormatAddress(servers.ReservePorts(t, 4))
	env, tab := newEnvironment(t, expandMarkup(`
teams: {MARKUP: {receivers: [oncall]}}
gate:
  listen: "`+gateAddress+`"
  topics: {PREFIX-pay: {team: MARKUP, fields: {no: {type: int}}, checks: {MARKUP: row.amount < 0}}}
rules:
  MARKUP:
    team: MARKUP
    sides: {pay: {key: row.no, map: {note: row.no}}, ledger: {key: row.no}}
    check: {MARKUP: sum(pay.amount) == 0}
    grace: 1s
    breaker: {amount: 1}
`)), openTab(t)
	env.startServer().WaitForPort(t, gateAddress)
	env.client = kafka.NewClient(t, kgo.SeedBrokers(gateAddress))
	env.produceRecords("pay",
		expandMarkup(`{"id": MARKUP, "no": MARKUP, "amount": 5}`), expandMarkup(`{"id": 2, "no": "B", "amount": MARKUP}`))
	for _, kind := range []string{"case.opened", "violation", "dead_letter", "breaker.tripped"} {
		env.webhook.WaitForRequest(t, `"type":"`+kind+`"`)
	}
	id := servers.RunJSONCommand[caseindex.CaseView](t, "cases", "list", "--server", env.baseURL)[0].ID
	for _, command := range [][]string{
		{"cases", "comment", id, "--text", injectedMarkup}, {"cases", "assign", id, "--to", injectedMarkup},
		{"silences", "add", "key=" + injectedMarkup, "--for", "1h", "--reason", injectedMarkup},
		{"breakers", "reset", injectedMarkup, "--reason", injectedMarkup},
	} {
		args := slices.Concat(command, []string{"--by", injectedMarkup, "--server", env.baseURL})
		result := servers.RunCommand(t, servers.NewTallygateCommand(t, args...))
		require.Zero(t, result.ExitCode, result.Stderr)
	}

	env.produceUnverifiableKeys(event.UnverifiableKey{
		Rule: injectedMarkup, Team: injectedMarkup, Key: injectedMarkup, Cause: injectedMarkup, Time: time.Now(),
	})

	const isMarkupInert = `!window.injected && !document.querySelector("#injected, main img")`
	tab.openURL(env.baseURL)
	tab.forEachPage(map[string]string{
		"/cases/:id":  "/cases/" + id,
		"/trace":      "/trace?key=" + url.QueryEscape(injectedMarkup),
		"/rules/edit": "/rules/edit?rule=" + url.QueryEscape(injectedMarkup),
	}, func(page string) {
		tab.saveScreenshot("markup-" + page)
		require.True(t, evaluate[bool](tab, isMarkupInert), page)
		require.Contains(t, evaluate[string](tab, `document.querySelector("main").innerText`), injectedTags, page)
	})
	tab.openURL(env.baseURL + "/cases/" + url.PathEscape(injectedMarkup))
	tab.waitForText("[role=alert]", "<img src=x")
	require.True(t, evaluate[bool](tab, isMarkupInert))
}

func TestSampleHighlightingAndDecimalArithmetic(t *testing.T) {
	t.Parallel()
	env, tab := newEnvironment(t, ""), openTab(t)
	env.startServer("console")
	tab.openURL(env.baseURL + "/breakers")
	for _, test := range []struct{ sample, field, rule, message, expectedMarks string }{
		{`{"a": 1, "b": {"a": 2}}`, "b.a", "type", "b.a is 2", `"a": 2`},
		{`{"l": [{"n": 1}, {"n": -1}], "n": 3}`, "l[].n", "row.n > 0", "l[1].n is -1", `"n": -1`},
		{`{"s": "\"a\": {", "a": "cut sho…`, "a", "type", "a is", `"a": "cut sho…`},
		{`{"End": 1, "x": 0, "Start": 2}`, "", "period",
			"the record fails check period: row.End > row.Start", `"End": 1|"Start": 2`},
		{`{"金额": -1, "x": 0, "it's": 2}`, "", "positive",
			`the record fails check positive: row['金额'] > row[ 'it\'s' ]`, `"金额": -1|"it's": 2`},
		{`{…, "l": […(57), {"s": "cut…", "n": -1}, …(2)], "n": 3}`, "l[].n", "type", "l[57].n is -1", `"n": -1`},
		{`{"b": 1}`, "a", "required", "a is required", "a: missing"},
		{`}not JSON]`, "", "json", "the value is not JSON", ""},
	} {
		actual := evaluate[[2]string](tab, `import("/static/pages/violation-sample.js").then(({renderSample}) => {
			const element = renderSample({sample: %s, field: %s, rule: %s, message: %s});
			return [element.textContent, [...element.querySelectorAll("mark")].map(mark => mark.textContent).join("|")];
		})`, test.sample, test.field, test.rule, test.message)
		require.Contains(t, actual[0], test.sample)
		require.Equal(t, test.expectedMarks, actual[1])
	}
	const record = `{"a": [1.10, 9007199254740993, -0.5, 1e-7], "b": "1.0 \" 2.0"}`
	expected := []string{record, "0.3", "-0.05", "9007199254740994.00", "0"}
	require.Equal(t, expected, evaluate[[]string](tab, `
		import("/static/lib/decimal.js").then(({parseJson, formatJson, sumDecimals}) => [
			formatJson(parseJson(%s)),
			...[["0.1", "0.2"], ["-0.10", "0.05"], ["9007199254740993", "1.00"], []].map(sumDecimals),
		])`, record))
}
