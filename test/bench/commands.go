package main

import (
	"bytes"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// commandBench measures the duration of CLI commands.
type commandBench struct {
	*bench
	kafka *servers.Kafka
}

func benchCommands(t servers.T, b *bench) {
	c := commandBench{b, startBroker(t)}
	b.runWorkload(t, "start-up, validate and apply", c.measureConfigCommands)
	c.measureFileCommands(t, 1000)
	b.runWorkload(t, "trace and replay", c.measureTraceAndReplay)
	b.roundCount = 1
	c.measureFileCommands(t, b.getSize(10_000_000))
}

// runCommand measures a command, asserts its exit code, and returns its stdout followed by its stderr.
func (c commandBench) runCommand(t servers.T, recordCount, expectedExitCode int, args ...string) (sample, string) {
	var stdout bytes.Buffer
	cmd := servers.NewTallygateCommand(t, args...)
	cmd.Stdout = &stdout
	stopMeter := startMeter(t, c.kafka)
	p := servers.StartProcess(t, "tallygate "+args[0], cmd)
	proc, _ := procfs.NewProc(p.PID()) // The process may have exited already.
	// Poll VmHWM, because the maximum RSS that wait4 reports is at least that of this parent process.
	var peakBytes uint64
	for startTime := time.Now(); p.IsRunning(); time.Sleep(min(time.Since(startTime)/100, 20*time.Millisecond)) {
		require.Less(t, time.Since(startTime), servers.DefaultTimeout+time.Duration(recordCount)*50*time.Microsecond)
		if status, err := proc.NewStatus(); err == nil {
			peakBytes = max(peakBytes, status.VmHWM)
		}
	}
	measured := stopMeter(recordCount)
	require.Equal(t, expectedExitCode, p.Wait(t))
	measured.cpuSeconds = (cmd.ProcessState.UserTime() + cmd.ProcessState.SystemTime()).Seconds()
	measured.peakMB = float64(peakBytes) / 1e6
	return measured, stdout.String() + p.ReadLog()
}

// newCommandSide returns a side that runs a command and asserts that it prints expectedOutput.
func (c commandBench) newCommandSide(
	name string, recordCount int, expectedOutput string, getArgs func() []string,
) side {
	return side{name: name, runRound: func(t servers.T) sample {
		measured, output := c.runCommand(t, recordCount, 0, getArgs()...)
		require.Contains(t, output, expectedOutput)
		return measured
	}}
}

// measureConfigCommands measures start-up, validate and apply with 50 rules over 100 tables.
func (c commandBench) measureConfigCommands(t servers.T) {
	w := statementWorkload
	w.extraRuleCount = 49
	deployment, editCount := formatDeploymentYAML(t, c.kafka, newPrefix(t, c.kafka)), 0
	writeEditedConfig := func() string {
		editCount++
		rules := w.formatRulesYAML(time.Duration(editCount)*time.Minute, func(string) string { return csvSource })
		return servers.WriteFile(t, "topology.yaml", deployment+rules)
	}
	file, dataDirectory := writeEditedConfig(), t.TempDir()
	startUp := side{name: "run, until match has joined", runRound: func(t servers.T) sample {
		cmd := servers.NewTallygateCommand(t, "run", "-f", file, "--data", dataDirectory)
		stopMeter := startMeter(t, c.kafka)
		p := servers.StartProcess(t, "tallygate run", cmd)
		waitForLogPrecisely(t, p, "joined stage=match")
		measured := stopMeter(0)
		measured.cpuSeconds, measured.peakMB = readResourceUsage(t, p)
		require.Zero(t, p.Stop(t))
		return measured
	}}
	startUp.warmUp = asWarmUp(startUp.runRound) // The first start creates the topics.
	c.measureSides(t, "start-up and validate, 50 rules", startUp,
		c.newCommandSide("--help", 0, "Usage", func() []string { return []string{"--help"} }),
		c.newCommandSide("validate", 0, "is valid", func() []string { return []string{"validate", "-f", file} }))
	c.measureSides(t, "apply, 50 rules", c.newCommandSide("apply", 0, "ublished", func() []string {
		return []string{"apply", "-f", writeEditedConfig()}
	}))
}

func (c commandBench) measureFileCommands(t servers.T, rowCount int) {
	rules := statementWorkload.formatRulesYAML(grace, func(string) string { return csvSource })
	name := fmt.Sprintf("check, %d rows", rowCount)
	c.runWorkload(t, name, func(t servers.T) {
		paths, summary := writeStatements(t, c.seed, rowCount, 2)
		var expectedCases []struct{ Key string }
		for _, f := range summary.faults {
			expectedCases = append(expectedCases, struct{ Key string }{f.formatKey()})
		}
		file := servers.WriteFile(t, "topology.yaml", rules)
		c.measureSides(t, name, side{name: "check", runRound: func(t servers.T) sample {
			measured, output := c.runCommand(t, summary.recordCount, 1, "check", "-f", file, "-o", "json",
				"pay0="+paths[0], "bank0="+paths[1])
			cases, _, _ := strings.Cut(output, "rows: ")
			require.ElementsMatch(t, expectedCases, servers.DecodeJSONLines[struct{ Key string }](t, cases))
			return measured
		}})
	})
	name = fmt.Sprintf("import, %d rows", rowCount)
	c.runWorkload(t, name, func(t servers.T) {
		paths, summary := writeStatements(t, c.seed, rowCount, 1)
		c.measureSides(t, name, side{name: "import", runRound: func(t servers.T) sample {
			prefix := newPrefix(t, c.kafka)
			file := servers.WriteFile(t, "topology.yaml", formatDeploymentYAML(t, c.kafka, prefix)+rules)
			c.runCommand(t, 0, 0, "apply", "-f", file)
			measured, output := c.runCommand(t, summary.recordCount, 0, "import", "bank0", paths[0], "--through",
				"now", "-f", file)
			require.Contains(t, output, fmt.Sprintf(": %d rows imported", summary.recordCount))
			require.Greater(t, countRecords(t, c.kafka.NewClient(t), prefix+".changes"), int64(summary.recordCount))
			return measured
		}})
	})
}

// measureTraceAndReplay runs on the topics of a deployment that has processed all its input.
func (c commandBench) measureTraceAndReplay(t servers.T) {
	input := c.resizeWorkload(randomKeys, 1_000_000).loadTopics(t, c.kafka, c.seed)
	file, _ := input.runToCompletion(t)
	traceCount := 0
	c.measureSides(t, "trace", c.newCommandSide("trace", input.recordCount, "a case opens", func() []string {
		traceCount++
		return []string{"trace", input.faults[(len(input.faults)-1)*traceCount/c.roundCount].formatKey(), "-f", file}
	}))

	// The edited check tolerates a ledger excess of one fen.
	text, err := os.ReadFile(file)
	require.NoError(t, err)
	editedFile := servers.WriteFile(t, "topology.yaml", strings.Replace(string(text),
		"sum(pay.amount) == sum(ledger.amount)", "sum(ledger.amount) - sum(pay.amount) in [0, 0.01]", 1))
	closedCount := 0
	for _, f := range input.faults {
		if f.differenceFen == -1 {
			closedCount++
		}
	}
	c.roundCount = 1
	expected := fmt.Sprintf(" 0 cases would open, %d close and %d stay open", closedCount,
		len(input.faults)-closedCount)
	c.measureSides(t, "replay", c.newCommandSide("replay", input.recordCount, expected,
		func() []string { return []string{"replay", "-f", editedFile, "--data", t.TempDir()} }))
}
