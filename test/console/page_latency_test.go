//go:build real && measure

package console_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/violation"
	"tallygate/test/servers"
)

const largeCaseCount = 1_000_000

func formatCaseID(i int) string { return fmt.Sprintf("%016x", uint64(i+1)*0x9e3779b97f4a7c15) }

// produceMonthOfHistory produces a million cases of five rules, half of them resolved, each with a delivery; 50,000
// actions; and one gate count report per second for a week.
func (env *environment) produceMonthOfHistory() {
	const partitions, month, week = 3, 30 * 24 * time.Hour, 7 * 24 * time.Hour
	for topic, count := range map[string]int{
		"cases": partitions, "history": partitions, "violations": partitions, "actions": 1, "counts": 1, "tallies": 1,
	} {
		kafka.CreateTopic(env.t, env.topicPrefix+"."+topic, count, "retention.ms=-1")
	}
	client := kafka.NewClient(env.t, kgo.RecordPartitioner(kgo.ManualPartitioner()))
	now, random := time.Now(), rand.New(rand.NewPCG(1, 2))
	produce := func(topic string, partition int, value []byte) {
		record := &kgo.Record{Topic: env.topicPrefix + "." + topic, Partition: int32(partition), Value: value}
		client.Produce(env.t.Context(), record, func(_ *kgo.Record, err error) { assert.NoError(env.t, err) })
	}
	for i := range largeCaseCount {
		opened := now.Add(-month + month/largeCaseCount*time.Duration(i))
		rule, partition := fmt.Sprint("rule-", random.IntN(5)), i%partitions
		difference, _ := decimal.Parse(fmt.Sprintf("%d.%02d", random.IntN(5000), random.IntN(100)))
		caseRecord := newOpenCase(i, rule, opened, difference)
		produce("cases", partition, caseRecord.Encode())
		delivery := event.Delivery{
			Time: opened, Receiver: "oncall", NotificationID: "n" + caseRecord.ID, Type: "case.opened",
			Outcome: event.DeliveryQueued, CaseIDs: []string{caseRecord.ID},
		}
		produce("history", partition, event.Marshal(&delivery))
		delivery.Outcome, delivery.CaseIDs = event.DeliverySucceeded, nil
		produce("history", partition, event.Marshal(&delivery))
		if i%2 == 1 {
			openDuration := time.Duration(random.Int64N(int64(min(week, now.Sub(opened)))))
			caseRecord.State, caseRecord.ClosedAt = event.CaseResolved, opened.Add(openDuration)
			produce("cases", partition, caseRecord.Encode())
		} else if i%20 == 0 {
			produce("actions", 0, event.Marshal(&event.Action{
				ID: caseRecord.ID, Kind: event.ActionAssign, Actor: "finance", Time: opened, Text: "treasury",
				CaseID: caseRecord.ID,
			}))
		}
	}
	for i := range int(week / time.Second) {
		timestamp := now.Add(-week + time.Duration(i)*time.Second)
		count := violation.TeamCount{Topic: "usage", Team: "payments", CheckedCount: 1000}
		if i%5 == 0 {
			count.FailedCount, count.Rules = 1, []violation.RuleCount{{Field: "Cost", Rule: "type", FailedCount: 1}}
			produce("violations", i%partitions, violation.Encode(violation.Violation{
				FormatVersion: 1, ID: fmt.Sprint(i), Time: timestamp, Topic: "usage", Team: "payments",
				Field: "Cost", Rule: "type", RecordCount: 1, Sample: `{"Cost": "free"}`,
			}))
		}
		produce("counts", 0, violation.Encode(violation.CountReport{
			FormatVersion: 1, ID: fmt.Sprint(i), Time: timestamp, Counts: []violation.TeamCount{count},
		}))
		if i%12 == 0 {
			rule := i / 12 % 5
			produce("tallies", 0, event.VerdictCounts{
				Rule: fmt.Sprint("rule-", rule), RevisionID: uint32(rule), Minute: timestamp.Truncate(time.Minute),
				CheckedCount: 900, MatchedCount: 895,
			}.Encode())
		}
	}
	require.NoError(env.t, client.Flush(env.t.Context()))
}

// measureRenderTimeScript navigates to a URL, and returns the milliseconds until the page has been laid out.
const measureRenderTimeScript = `import("/static/lib/router.js").then(router => new Promise(resolve => {
	const main = document.querySelector("main"), start = performance.now();
	new MutationObserver((_, observer) => {
		if (main.ariaBusy === "false" && main.offsetHeight) {
			observer.disconnect();
			resolve(performance.now() - start);
		}
	}).observe(main, {attributes: true});
	router.navigate(%s);
}))`

func TestPageLatencyWithMillionCases(t *testing.T) {
	rules := "rules:"
	for i := range 5 {
		rules += fmt.Sprintf("\n  rule-%d: {team: payments, sides: {pay: {key: row.no}, ledger: {key: row.no}}}", i)
	}
	env, tab := newEnvironment(t, rules+"\nstages: {alert: {partitions: 3}}"), openTab(t)
	env.proxy.setLatency(0) // Excludes injected latency from the measurements.
	env.produceMonthOfHistory()
	startTime := time.Now()
	process := env.startServer("console", "filter", "map", "match")
	tab.openURL(env.baseURL + "/cases?state=all")
	tab.waitForText("h2", "1,000,000 cases")
	t.Logf("from the start of the process to the first page of cases: %.1f s", time.Since(startTime).Seconds())
	process.WaitForLog(t, "the console has read its topics")
	t.Logf("to having read the history and the counts too: %.1f s", time.Since(startTime).Seconds())

	for _, page := range []string{
		"/", "/cases", "/cases?state=all&sort=largest", "/cases?state=all&sort=oldest&offset=10000",
		"/cases?rule=rule-3&min-amount=4000&older-than=7d", "/cases?key=A-0123456", "/cases?assignee=treasury",
		"/cases/" + formatCaseID(123456), "/stats", "/quality", "/quality?since=7d", "/dead-letters",
	} {
		var durationsMillis []float64
		for range 21 {
			durationsMillis = append(durationsMillis, evaluate[float64](tab, measureRenderTimeScript, page))
			tab.waitUntil(`!document.querySelector(".load-error")`)
		}
		firstMillis := durationsMillis[0]
		durationsMillis = slices.Sorted(slices.Values(durationsMillis[1:]))
		t.Logf("%-56s first %5.0f ms; of 20 more, median %3.0f ms, highest %3.0f ms",
			page, firstMillis, durationsMillis[10], durationsMillis[19])
	}
	proc, err := procfs.NewProc(process.PID())
	require.NoError(t, err)
	status, err := proc.NewStatus()
	require.NoError(t, err)
	t.Logf("peak memory: %d MB", status.VmHWM>>20)
	require.Len(t, env.listCases("--assignee", "treasury"), largeCaseCount/20)

	// One action covers 50,000 cases, and is not offered for 50,001.
	tab.openURL(env.baseURL + "/cases?assignee=treasury")
	tab.clickElement("thead input", "")
	tab.clickElement("button", "Select all 50,000")
	tab.clickElement("button", "Acknowledge")
	tab.submitDialog("by", "finance")
	tab.waitForText("tbody tr:first-child", "acknowledged")
	require.Len(t, env.listCases("--state", "acknowledged"), largeCaseCount/20)
	servers.RunJSONCommand[any](t,
		"cases", "assign", formatCaseID(2), "--to", "treasury", "--by", "finance", "--server", env.baseURL)
	tab.openURL(env.baseURL + "/cases?assignee=treasury")
	tab.waitForText("h2", "50,001 cases")
	tab.clickElement("thead input", "")
	tab.waitForText("h2", "Selected: 50 cases")
	require.False(t, evaluate[bool](tab, `document.querySelector("main").innerText.includes("Select all")`))
}

// newOpenCase returns a case with one row on each of two sides. Its ID and key are derived from index.
func newOpenCase(index int, rule string, openedAt time.Time, difference decimal.Number) event.Case {
	side := event.CaseSide{RowCount: 1, Rows: []event.CaseRow{{
		ID: fmt.Sprint(index), Position: "binlog.000001:4", Time: openedAt,
		Fields: fmt.Appendf(nil, `{"amount":%s}`, difference),
	}}}
	failure := expr.Failure{Name: "amount", Expression: "sum(pay.amount) == sum(ledger.amount)", Difference: &difference}
	return event.Case{
		ID: formatCaseID(index), Rule: rule, Key: fmt.Sprintf("A-%07d", index), State: event.CaseOpen, Team: "payments",
		FailingSince: openedAt, OpenedAt: openedAt, FailedChecks: []string{"amount"}, Failures: []expr.Failure{failure},
		Difference: difference, Sides: map[string]event.CaseSide{"pay": side, "ledger": side},
	}
}
