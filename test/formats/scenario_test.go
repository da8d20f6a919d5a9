//go:build real

package formats_test

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"

	"tallygate/internal/status"
	"tallygate/test/servers"
)

// scenario is a sample of one interrupted operation. Its file is testdata/RELEASE/NAME.zip.
type scenario struct {
	// write runs the installation up to the interruption. finish completes the operation and checks the result.
	write  func(*installation, *kfake.Cluster)
	finish func(*installation)
}

var scenarios = map[string]scenario{
	"map-sealed":     newRepartitionScenario("map", false),
	"map-exported":   newRepartitionScenario("map", true),
	"match-sealed":   newRepartitionScenario("match", false),
	"match-exported": newRepartitionScenario("match", true),
	"build":          {(*installation).interruptBackfill, (*installation).finishBackfill},
	"backtest":       {(*installation).interruptBacktest, (*installation).finishBacktest},
}

func TestWriteSampleOfScenario(t *testing.T) {
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			scenario.finish(openSample(t, writeScenario(t, name, scenario.write), func(clusterData) {}))
		})
	}
}

func TestStoredScenarios(t *testing.T) {
	for name, scenario := range scenarios {
		t.Run(name, func(t *testing.T) {
			forEachSample(t, "testdata/*/"+name+".zip", func(t *testing.T, sample fs.FS) {
				t.Parallel()
				scenario.finish(openSample(t, sample, func(clusterData) {}))
			})
		})
	}
}

func writeScenario(t *testing.T, name string, write func(*installation, *kfake.Cluster)) fs.FS {
	cluster := startCluster(t, kfake.SeedTopics(1, "pay", "ledger"))
	in := newInstallation(t, cluster.ListenAddrs()[0], "writing")
	in.binaryPath = *writerBinary
	in.copyFile("testdata/scenario.yaml", "topology.yaml")
	write(in, cluster)
	in.writeJSON("kafka.json", in.dumpCluster())
	return in.saveSample("/" + name + ".zip")
}

const (
	originalSides = "{pay: {key: row.no}, ledger: {key: row.no}}"
	// editedSides opens a case for key A, keeps that of B and closes that of C.
	editedSides = `{pay: {key: row.no, filter: "row.no != 'C'"}, ledger: {key: row.no, filter: "row.no != 'A'"}}`
	// paddingCount records of amount 0 keep a rate-limited reader busy for longer than servers.DefaultTimeout.
	paddingCount = 1000
)

// startWithCases returns a process in which key A passes, and the cases of B and C have been notified.
func (in *installation) startWithCases(extraPayments ...string) *servers.Process {
	in.produceRecords("ledger", `{"id":1,"no":"A","amount":10}`, `{"id":2,"no":"B","amount":19.99}`)
	in.produceRecords("pay",
		`{"id":1,"no":"A","amount":10}`, `{"id":2,"no":"B","amount":20}`, `{"id":3,"no":"C","amount":30}`)
	in.produceRecords("pay", extraPayments...)
	process := in.startRoles("filter map match alert")
	in.waitForCases(process, "booked B open 0.01", "booked C open 30")
	in.waitForNotifications("B", "C")
	return process
}

func makePadding() []string {
	return slices.Repeat([]string{`{"id":0,"no":"Z","amount":0}`}, paddingCount)
}

// waitForNotifications waits for a notification for each of keys, and then until the alert stages have no lag.
func (in *installation) waitForNotifications(keys ...string) {
	for _, key := range keys {
		in.oncallWebhook.WaitForRequest(in, `"key":"`+key+`"`)
	}
	servers.WaitUntil(in, "the alert role to consume its input", func() bool {
		stored := in.dumpCluster()
		for _, group := range []string{"route", "group", "alert"} {
			for _, c := range stored.Groups["tallygate."+group] {
				if int(c.Offset) < len(stored.Topics[c.Topic][c.Partition]) {
					return false
				}
			}
		}
		return true
	})
}

// requireCleanStop checks that exactly notifiedKeys were notified as new cases, and that the cases in
// openedBefore kept their ids.
func (in *installation) requireCleanStop(process *servers.Process, openedBefore []string, notifiedKeys ...string) {
	in.waitForNotifications(notifiedKeys...)
	require.Zero(in, process.Stop(in))
	require.Subset(in, in.listCaseIDs(), openedBefore)
	var keys []string
	for _, request := range in.oncallWebhook.ListRequests() {
		notification := servers.DecodeJSONLines[struct {
			Type  string
			Cases []struct{ Key string }
		}](in, request.Body)[0]
		for _, c := range notification.Cases {
			if notification.Type != "case.resolved" {
				keys = append(keys, c.Key)
			}
		}
	}
	require.ElementsMatch(in, notifiedKeys, keys)
	require.NotRegexp(in, "level=ERROR|corrupt", process.ReadLog())
}

func (in *installation) listCaseIDs() (ids []string) {
	for _, c := range servers.DecodeJSONLines[struct{ ID string }](in, in.runCommand("cases list --state all")) {
		ids = append(ids, c.ID)
	}
	return ids
}

// waitForWatermark waits until no backfill or repartition is pending, and the watermark of rule is after target.
func (in *installation) waitForWatermark(process *servers.Process, rule string, target time.Time) {
	process.WaitUntil(in, "the watermark of "+rule, func() bool {
		report := servers.DecodeJSONLines[status.Report](in, in.runCommand("status"))[0]
		return len(report.PendingSteps) == 0 &&
			slices.ContainsFunc(report.Rules, func(r status.Rule) bool { return r.Name == rule && r.Watermark.After(target) })
	})
}

// newRepartitionScenario interrupts a repartition of stage after the old topic is sealed or, if exported is set,
// after the state is exported to the new topic.
func newRepartitionScenario(stage string, exported bool) scenario {
	write := func(in *installation, cluster *kfake.Cluster) {
		process := in.startWithCases()
		in.runCommand("stages pause " + stage)
		in.editTopology(stage+": {partitions: 2}", stage+": {partitions: 3}")
		in.runCommand("apply --by sample")
		process.WaitUntil(in, "the seal record", func() bool {
			return strings.Contains(in.runCommand("tap "+stage+" --from 0 --exit"), `"seal"`)
		})
		require.Zero(in, process.Stop(in))
		in.runCommand("stages resume " + stage)
		if !exported {
			return
		}
		// Without its controller the repartition cannot complete.
		fault := cluster.Fault(kfake.Fault{Group: "tallygate.steward", Err: kerr.CoordinatorNotAvailable, Count: -1})
		process = in.startRoles(stage)
		process.WaitUntil(in, "the export", func() bool {
			return !slices.ContainsFunc(in.dumpGroups()["tallygate."+stage], func(c committedOffset) bool {
				return !strings.Contains(c.Topic, ".delay-") && !strings.HasSuffix(c.Metadata, " moved")
			})
		})
		require.Zero(in, process.Stop(in))
		fault.Remove()
	}
	return scenario{write, func(in *installation) {
		require.Contains(in, in.runCommand("status"), `"pending":["`)
		ids, process := in.listCaseIDs(), in.startRoles("filter map match alert")
		in.waitForWatermark(process, "booked", time.Now())
		// Moving ledger row 1 to another key needs the state of both map and match.
		in.produceRecords("ledger", `{"id":1,"no":"D","amount":10}`, `{"id":2,"no":"B","amount":20}`)
		in.waitForCases(process, "booked A open 10", "booked B resolved 0.01", "booked C open 30", "booked D open -10")
		in.requireCleanStop(process, ids, "A", "D")
	}}
}

func (in *installation) interruptBackfill(*kfake.Cluster) {
	process := in.startWithCases(makePadding()...)
	in.runCommand("stages limit replay 5")
	in.editTopology(originalSides, editedSides)
	in.runCommand("apply --by sample")
	process.WaitUntil(in, "the backfill to make progress", func() bool {
		for group, commits := range in.dumpGroups() {
			if strings.HasPrefix(group, "tallygate.replay") {
				return slices.ContainsFunc(commits, func(c committedOffset) bool { return c.Topic == "pay" && c.Offset > 3 })
			}
		}
		return false
	})
	require.Zero(in, process.Stop(in))
	in.runCommand("stages limit replay 0")
}

func (in *installation) finishBackfill() {
	require.Contains(in, in.runCommand("status"), `"pending":["`)
	ids, process := in.listCaseIDs(), in.startRoles("filter map match alert")
	in.waitForWatermark(process, "booked", time.Now())
	in.waitForCases(process, "booked A open 10", "booked B open 0.01", "booked C resolved 30")
	in.requireCleanStop(process, ids, "A")
}

func (in *installation) interruptBacktest(*kfake.Cluster) {
	require.Zero(in, in.startWithCases(append([]string{"not JSON"}, makePadding()...)...).Stop(in))
	in.editTopology(originalSides, editedSides)
	backtest := servers.StartProcess(in, "backtest", in.newCommand("replay --data state --rate 5"))
	backtest.WaitForLog(in, "first dead letter")
	backtest.Signal(in, syscall.SIGINT)
	backtest.Wait(in)
}

func (in *installation) finishBacktest() {
	progress, err := filepath.Glob(filepath.Join(in.directory, "state/backtests/*/progress.json"))
	require.NoError(in, err)
	require.Len(in, progress, 1)
	result := servers.RunCommand(in, in.newCommand("replay --data state -o json"))
	require.Zero(in, result.ExitCode, result.Stderr)
	var effects []string
	for _, e := range servers.DecodeJSONLines[struct{ Effect, Key, Difference string }](in, result.Stdout) {
		effects = append(effects, fmt.Sprint(e.Effect, " ", e.Key, " ", e.Difference))
	}
	require.ElementsMatch(in, []string{"opens A 10", "closes C 30"}, effects)
	require.Contains(in, result.Stderr, "resuming the interrupted backtest")
	require.Contains(in, result.Stderr, "Dead letters: 1, against 1.")
	require.NoDirExists(in, filepath.Dir(progress[0]))
}
