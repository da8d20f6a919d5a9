//go:build real

package pipeline_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

func TestConnectionFailuresAreReportedAndRetried(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	orders, relay := newWorkload(f), servers.StartRelay(t, mysql.GetAddress())
	orders.writeTransaction(1)
	relay.Disconnect()
	f.writeConfig(workloadSources + workloadRule + "\nkafka: {brokers: [" + relay.Address + "], prefix: $_}")
	result := f.runCommand("status")
	require.Equal(t, 2, result.ExitCode)
	require.Regexp(t, `^tallygate: cannot reach Kafka at [\d.:]+: .*\n$`, result.Stderr)
	require.NotContains(t, result.Stderr, "kafka.(")
	process := f.startWorker()
	process.WaitForLog(t, "cannot reach Kafka; trying again")
	process.Signal(t, os.Interrupt)
	require.Zero(t, process.Wait(t))

	f.writeConfig(workloadSources + workloadRule)
	f.env = []string{"SHOP_URL=mysql://root:s3cr3t@" + mysql.GetAddress()}
	result = f.runCommand("validate", "--live")
	require.Equal(t, 1, result.ExitCode)
	require.Contains(t, result.Stderr,
		"database shop: cannot connect to MySQL at "+mysql.GetAddress()+": ERROR 1045 (28000): Access denied")
	require.NotContains(t, result.Stderr, "s3cr3t")

	f.env = []string{"SHOP_URL=" + relay.GetMySQLURL()}
	f.startWorker().WaitForLog(t, "cannot connect to MySQL at")
	relay.Reconnect()
	orders.expectFaults()
}

func TestConflictingProcessExitsBeforeItPublishes(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createSourceTopics(1)
	f.writeConfig(topicSources)
	process := f.startWorker()
	process.WaitForLog(t, "joined stage=match")
	second := *f
	second.configPath = servers.WriteFile(t, "topology.yaml", "")
	second.writeConfig(mustReplace(t, topicSources, "grace: 1s", "grace: 2s") + "\ngate: {listen: " +
		servers.FormatAddress(servers.ReservePorts(t, 3)) + "}")
	for expected, args := range map[string][]string{
		"another process runs map with the state directory " +
			process.dataDirectory: {"run", "--data", process.dataDirectory, "--listen", servers.ReserveAddress(t)},
		"choose another address with --listen": {"run", "--listen", process.address},
	} {
		result := second.runCommand(args...)
		require.Equal(t, 2, result.ExitCode)
		require.Contains(t, result.Stderr, expected)
	}
	require.Contains(t, f.mustRun("status"), "Version 1\n")
}

func TestInterruptDuringStartupCausesNoDataLoss(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	orders := newWorkload(f)
	for range 10 {
		orders.writeTransaction(1)
	}
	f.writeConfig(workloadSources + workloadRule)
	f.mustRun("sources", "limit", "pay", "1000")
	process := f.startWorker()
	for _, step := range []string{"serving /healthz", "following the published topology", "joined stage=",
		"joined stage=match"} {
		process.WaitForLog(t, step)
		process.Signal(t, os.Interrupt)
		require.Zero(t, process.Wait(t), step)
		require.NotContains(t, process.ReadLog(), "level=ERROR", step)
		process.restart(f)
	}
	f.mustRun("sources", "limit", "pay", "0")
	orders.expectFaults()
}

func TestInterruptTerminatesCheckBlockedOnStandardInput(t *testing.T) {
	t.Parallel()
	f, temporaryDirectory := newFixture(t), t.TempDir()
	f.writeConfig(topicSources)
	cmd := f.newCommand("check", "pay=-", "ledger="+servers.WriteFile(t, "ledger.csv", "id,no,amount\n"))
	cmd.Env = append(cmd.Env, "TMPDIR="+temporaryDirectory)
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	process := servers.StartProcess(t, "check", cmd)
	fmt.Fprintln(input, "id,no,amount")
	listTemporaryFiles := func() []string {
		names, err := filepath.Glob(filepath.Join(temporaryDirectory, "*"))
		require.NoError(t, err)
		return names
	}
	process.WaitUntil(t, "the check to start", func() bool { return len(listTemporaryFiles()) > 0 })
	process.Signal(t, os.Interrupt)
	require.Equal(t, 2, process.Wait(t))
	require.Equal(t, "tallygate: interrupted\n", process.ReadLog())
	require.Empty(t, listTemporaryFiles())
}
