//go:build real

package pipeline_test

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/backtest"
	"tallygate/internal/event"
	"tallygate/internal/plan"
	"tallygate/internal/status"
	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

// runBacktest returns "EFFECT KEY" for each effect that `tallygate replay` reports.
func (f *fixture) runBacktest(args ...string) (lines []string) {
	args = append([]string{"replay", "--data", f.TempDir()}, args...)
	for _, effect := range runJSONCommand[backtest.Effect](f, args...) {
		lines = append(lines, effect.Effect+" "+effect.Key)
	}
	return lines
}

func (f *fixture) getOpenCaseIDs() map[string]string {
	ids := map[string]string{}
	for _, listedCase := range runJSONCommand[event.Case](f, "cases", "list") {
		ids[listedCase.Key] = listedCase.ID
	}
	return ids
}

func TestAppliedRuleEditMatchesItsBacktest(t *testing.T) {
	f := newFixture(t)
	orders := newWorkload(f)
	// The incorrect filters open false cases for N301 and N302, and mask the fault of N100.
	rule := mustReplace(t, workloadRule, "pay: {", "pay: {filter: row.id != 301 && row.id != 302 && row.id != 100, ")
	f.writeConfig(workloadSources + mustReplace(t, rule, "ledger: {", "ledger: {filter: row.id != 100, "))
	f.startWorker("ingest")
	f.startWorker(stageRoles...)
	f.startWorker(stageRoles...)
	f.expectCases()
	stop := orders.startWriting()
	servers.WaitUntil(t, "more than 6 open cases", func() bool { return len(f.getOpenCaseIDs()) > 6 })
	idsBeforeEdit := f.getOpenCaseIDs()
	f.mustRun("cases", "comment", idsBeforeEdit["N500"], "--text", "looking into it")

	f.editConfig("filter: row.id != 301 && row.id != 302 && row.id != 100, ", "")
	f.editConfig("filter: row.id != 100, ", "")
	require.ElementsMatch(t, []string{"closes N301", "closes N302", "opens N100"}, f.runBacktest("--from", "1h"))
	require.Contains(t, f.mustRun("apply", "--dry-run"), "rebuild from the retained topics")
	require.Len(t, runJSONCommand[plan.Version](f, "apply", "history"), 1)
	f.mustRun("apply", "--wait")
	f.waitForRuleWatermarks(time.Now())

	require.Contains(t, f.mustRun("replay", "--from", "0", "--apply"), "Version 3 is live")
	stop()
	f.waitForVerdicts()
	idsAfterEdit := f.getOpenCaseIDs()
	require.ElementsMatch(t, orders.faultKeys, slices.Collect(maps.Keys(idsAfterEdit)))
	require.Len(t, f.listAllCases(), len(orders.faultKeys)+2)
	for key, id := range idsBeforeEdit {
		if key != "N301" && key != "N302" {
			require.Equal(t, id, idsAfterEdit[key])
		}
	}
	require.Contains(t, f.mustRun("cases", "show", idsBeforeEdit["N500"]), "looking into it")
	f.waitForNotification("case.resolved", "the rule was edited")
	servers.WaitUntil(t, "the notifications to count every case", func() bool {
		return f.countNotifiedCases() >= len(orders.faultKeys)+2
	})

	f.mustRun("replay", "--apply")
	f.waitForVerdicts()
	f.waitForStage("route", "to have no lag", func(stage status.Stage) bool { return stage.Lag == 0 })
	require.Equal(t, idsAfterEdit, f.getOpenCaseIDs())
	require.Equal(t, len(orders.faultKeys)+2, f.countNotifiedCases())
	require.Equal(t, int64(len(orders.faultKeys)+4), f.getEndOffset(f.prefix+".cases"),
		"unchanged cases must not be written again")
}

func TestVersionsAreRetainedAndConflictsAreRejected(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	original, err := os.ReadFile(f.configPath)
	require.NoError(t, err)
	process := f.startWorker(stageRoles...)
	f.produce(f.newRecord("pay", 1, "A", 5, time.Now()))
	originalCase := f.expectCases("A open 5")[0]

	results, commands := make([]servers.Result, 4), sync.WaitGroup{}
	for i := range results {
		file := servers.WriteFile(t, "topology.yaml",
			strings.Replace(string(original), "grace: 1s", fmt.Sprintf("grace: 1s, trigger: [ledger], retain: %dd", i+1), 1))
		cmd := servers.NewTallygateCommand(t, "apply", "-f", file, "--base", "1", "--by", "ada")
		commands.Go(func() { results[i] = servers.RunCommand(t, cmd) })
	}
	commands.Wait()
	failedResults := slices.DeleteFunc(results, func(result servers.Result) bool { return result.ExitCode == 0 })
	require.Len(t, failedResults, 3)
	require.Contains(t, failedResults[0].Stderr, "ada published version 2")
	f.expectCases("A resolved 5")

	process.restart(f)
	standalone := f.startWorker()
	standalone.WaitForLog(t, "the file differs from the published topology")
	f.editConfig("grace: 1s", "grace: 2s")
	standalone.WaitForLog(t, "another topology has been applied meanwhile")
	history := runJSONCommand[plan.Version](f, "apply", "history")
	require.Len(t, history, 2)
	require.NotContains(t, history[1].Text, f.webhook.URL, "secrets must not be written to Kafka")
	require.Contains(t, f.mustRun("apply", "diff", "1", "2"), "+    trigger:")

	f.mustRun("apply", "rollback", "--wait")
	require.Equal(t, originalCase.ID, f.expectCases("A open 5")[0].ID)
	require.Empty(t, f.mustRun("apply", "diff", "1", "3"))
}

func TestRulesAreAddedInShadowAndRemoved(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(2)
	f.writeConfig(topicSources)
	pastTime := time.Now().Add(-time.Hour)
	f.produce(f.newRecord("pay", 1, "A", 500, pastTime), f.newRecord("ledger", 1, "A", 500, pastTime),
		f.newRecord("pay", 2, "B", 900, pastTime), f.newRecord("ledger", 2, "B", 900, pastTime),
		f.newRecord("pay", 2, "B", 9, pastTime.Add(time.Minute)),
		f.newRecord("ledger", 2, "B", 9, pastTime.Add(time.Minute)))
	f.startWorker()
	f.expectCases()
	waitForVersion := func(version int) {
		f.waitForStatus(fmt.Sprint("version ", version), func(report status.Report) bool {
			return report.Version == version
		})
	}

	const shadowRule = "small: {shadow: true, sides: {pay: {key: row.no}}, check: sum(pay.amount) < 100, grace: 1s}, "
	f.editConfig("rules: {", "rules: {"+shadowRule)
	waitForVersion(2)
	require.True(t, f.expectCases("A open 400")[0].Shadow,
		"B failed only before the rule was added, so it must have no case")
	f.editConfig("shadow: true, ", "")
	waitForVersion(3)
	f.expectCases("A resolved 400", "A open 400")
	f.waitForNotification(receiver.CaseInitial, formatKeyField("A"))
	require.Equal(t, 1, f.countNotifiedCases())

	f.editConfig(mustReplace(t, shadowRule, "shadow: true, ", ""), "")
	f.waitForNotification("case.resolved", "the rule was removed")
	f.expectCases("A resolved 400", "A resolved 400")
}

func TestRuleEditsPreserveStateOfDeletedRecords(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	pastTime := time.Now().Add(-time.Hour)
	f.produce(f.newRecord("pay", 1, "balanced", 5, pastTime), f.newRecord("pay", 2, "unbooked", 5, pastTime),
		f.newRecord("ledger", 1, "balanced", 5, pastTime), f.newRecord("pay", 3, "new", 5, time.Now()))
	f.startWorker(stageRoles...)
	f.expectCases("unbooked open 5", "new open 5")
	f.deleteRecordsBefore(f.prefix+"-pay", 2)

	require.Contains(t, f.mustRun("replay", "--from", "2h", "--data", t.TempDir()), "no longer retained")
	require.Contains(t, f.runCommand("replay", "--from", "2h", "--to", "30m", "--data", t.TempDir()).Stderr,
		"that range is no longer retained")
	require.Contains(t, f.mustRun("replay", "--apply"), "no longer retained")
	f.expectCases("unbooked open 5", "new open 5")
	f.produce(f.newRecord("ledger", 2, "unbooked", 5, time.Now()))
	f.expectCases("unbooked resolved 5", "new open 5")

	f.editConfig("pay: {key: row.no}", "pay: {filter: row.amount > 0, key: row.no}")
	f.mustRun("apply", "--wait")
	f.expectCases("unbooked resolved 5", "new open 5")
}

func TestBacktestStartsAtAnyStageAndResumesAfterInterruption(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(2)
	f.writeConfig(topicSources)
	var records []*kgo.Record
	pastTime := time.Now().Add(-time.Hour)
	for i := range 300 {
		records = append(records, f.newRecord("pay", i, fmt.Sprint(i), 5, pastTime),
			f.newRecord("ledger", i, fmt.Sprint(i), 5, pastTime))
	}
	f.produce(append(records, f.newRecord("ledger", "x", "X", 5, pastTime),
		f.newRecord("ledger", "y", "Y", -1, pastTime.Add(40*time.Minute)))...)
	f.startWorker(stageRoles...)
	f.expectCases("X open -5", "Y open 1")

	f.editConfig("grace: 1s", "grace: 1s, trigger: [pay]")
	for _, stage := range []string{"filter", "map", "match"} {
		require.ElementsMatch(t, []string{"closes X", "closes Y"}, f.runBacktest("--stage", stage), stage)
	}
	require.Equal(t, []string{"closes X"}, f.runBacktest("--to", "30m"))
	require.Equal(t, []string{"closes Y"}, f.runBacktest("--from", "30m", "--rule", "booked"))

	f.editConfig("pay: {key: row.no}", "pay: {key: string(row.no)}")
	require.Contains(t, f.runCommand("replay", "--stage", "match", "--data", t.TempDir()).Stderr,
		"replay from an earlier stage")
	require.Len(t, f.runBacktest("--stage", "map"), 2)

	f.editConfig("rules:", "gate: {topics: {$_-ledger: {team: payments, checks: {positive: row.amount > 0}}}}\nrules:")
	dataDirectory := t.TempDir()
	backtestProcess := servers.StartProcess(t, "a backtest", f.newCommand("replay", "--data", dataDirectory, "--rate", "20"))
	backtestProcess.WaitForLog(t, "offsets to read")
	require.Equal(t, 2, backtestProcess.Stop(t))
	output := f.mustRun("replay", "--data", dataDirectory)
	require.Regexp(t, `fails +\S+-ledger/\d@\d+ .*row.amount > 0`, output)
	require.Contains(t, output, "0 cases would open, 2 close")
	require.Contains(t, output, "newly fail 1 of 302 records")
	require.Contains(t, output, "resuming the interrupted backtest")
	f.expectCases("X open -5", "Y open 1")
}
