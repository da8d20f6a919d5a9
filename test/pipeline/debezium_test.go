//go:build real

package pipeline_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/status"
	"tallygate/test/servers"
)

// Payments come from native capture, which keeps running. Each rule's ledger comes from its own connector.
const debeziumTopology = `
databases: {shop: {url: "${SHOP_URL}"}}
sources:
  pay: {table: $_shop.pay}
  heartbeat: {topic: $_-heartbeat.$_shop.ledger, format: debezium, stalled_after: 10s}
  plain: {topic: $_-plain.$_shop.ledger, format: debezium, stalled_after: 10s}
rules:
  heartbeat: {sides: {pay: {key: row.no}, ledger: {source: heartbeat, key: row.no}}, grace: 1s}
  plain: {sides: {pay: {key: row.no}, ledger: {source: plain, key: row.no}}, grace: 1s}`

// listCaseStates returns "KEY STATE" for every open or closed case of rule.
func (f *fixture) listCaseStates(rule string) (lines []string) {
	for _, listedCase := range f.listAllCases() {
		if listedCase.Rule == rule {
			lines = append(lines, fmt.Sprint(listedCase.Key, " ", listedCase.State))
		}
	}
	return lines
}

func (f *fixture) getRuleWatermark(name string) time.Time {
	rules := runJSONCommand[status.Report](f, "status")[0].Rules
	return rules[slices.IndexFunc(rules, func(rule status.Rule) bool { return rule.Name == name })].Watermark
}

func TestStoppedDebeziumDelaysVerdictsAndOpensNoFalseCase(t *testing.T) {
	f := newFixture(t)
	f.createTables("shop.pay (no VARCHAR(9), amount DECIMAL(9,2))", "shop.ledger (no VARCHAR(9), amount DECIMAL(9,2))")
	lastID := 0
	insertBalancedPair := func() {
		lastID++
		f.runTransaction(fmt.Sprintf("INSERT INTO $_shop.pay VALUES (%d, 'N%[1]d', 5)", lastID),
			fmt.Sprintf("INSERT INTO $_shop.ledger VALUES (%d, 'N%[1]d', 5)", lastID))
	}
	// waitForRule calls writeChanges repeatedly, until rule has final verdicts for all changes before the call.
	waitForRule := func(rule string, writeChanges func()) {
		deadline := time.Now().Add(grace)
		for range 2 { // The second round covers the re-read before a case opens.
			servers.WaitUntil(t, "the watermark of rule "+rule,
				func() bool { writeChanges(); return f.getRuleWatermark(rule).After(deadline) })
			f.waitForStage("reread", "to have no lag", func(stage status.Stage) bool {
				return stage.Lag+stage.DelayedCount == 0
			})
			deadline = time.Now()
		}
	}
	for range 10 {
		insertBalancedPair()
	}
	connectors := []map[string]string{
		servers.WithHeartbeats(servers.NewDebeziumConfig(kafka, mysql, f.prefix+"-heartbeat", f.prefix+"shop.ledger",
			true)),
		servers.NewDebeziumConfig(kafka, mysql, f.prefix+"-plain", f.prefix+"shop.ledger", true),
	}
	connectors[1]["key.converter"] = "org.apache.kafka.connect.storage.StringConverter"
	connectors[0]["skipped.operations"] = "none"
	connect := servers.StartConnect(t, kafka, servers.FastStartJVMFlags, nil, connectors...)
	connect.WaitUntil(t, "both connectors to stream", func() bool {
		return strings.Count(connect.ReadLog(), "Connected to binlog") >= 2
	})
	f.writeConfig(debeziumTopology)
	f.startWorker()
	f.startWorker("filter")

	// While the table is idle, only the watermark of the source with heartbeats advances.
	f.runSQL("INSERT INTO $_shop.pay VALUES (-1, 'idle', 5)")
	waitForRule("heartbeat", func() {})
	require.Equal(t, []string{"idle open"}, f.listCaseStates("heartbeat"))
	require.Empty(t, f.listCaseStates("plain"))
	f.waitForNotification("source.stalled", `"source":"plain"`)
	waitForRule("plain", insertBalancedPair)
	require.Equal(t, []string{"idle open"}, f.listCaseStates("plain"))

	connect.Stop(t)
	stopTime := time.Now()
	for range 20 {
		insertBalancedPair()
	}
	f.runSQL("INSERT INTO $_shop.pay VALUES (-2, 'stopped', 5)")
	f.waitForSourceWatermark("pay", time.Now().Add(10*grace))
	f.waitForNotification("source.stalled", `"source":"heartbeat"`)
	for _, rule := range []string{"heartbeat", "plain"} {
		require.Equal(t, []string{"idle open"}, f.listCaseStates(rule))
		require.True(t, f.getRuleWatermark(rule).Before(stopTime))
	}

	connect.Process = connect.Restart(t)
	waitForRule("heartbeat", func() {})
	waitForRule("plain", insertBalancedPair)
	for _, rule := range []string{"heartbeat", "plain"} {
		require.ElementsMatch(t, []string{"idle open", "stopped open"}, f.listCaseStates(rule))
	}

	f.runSQL("TRUNCATE $_shop.ledger; INSERT INTO $_shop.ledger SELECT * FROM $_shop.pay WHERE id > 1")
	waitForRule("heartbeat", func() {})
	openCases := slices.DeleteFunc(f.listCaseStates("heartbeat"), func(line string) bool {
		return !strings.HasSuffix(line, " open")
	})
	require.ElementsMatch(t, []string{"idle open", "stopped open", "N1 open"}, openCases)
	require.Empty(t, f.listDeadLetters())
}
