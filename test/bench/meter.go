package main

import (
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// sample is the measurement of one round of one side.
type sample struct {
	recordCount, wallSeconds, cpuSeconds, brokerCPUSeconds, peakMB float64
}

// startMeter starts a measurement. The returned function ends it, and must be called while the processes are running.
// CPU time and memory are summed over the processes.
func startMeter(t servers.T, kafka *servers.Kafka, processes ...*servers.Process) func(recordCount int) sample {
	for _, p := range processes {
		// Writing 5 resets VmHWM to the current RSS, for a JVM that runs several rounds.
		require.NoError(t, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", p.PID()), []byte("5"), 0))
	}
	broker := kafka.Brokers[0].Process
	cpuBefore, _ := readResourceUsage(t, processes...)
	brokerBefore, _ := readResourceUsage(t, broker)
	start := time.Now()
	return func(recordCount int) sample {
		wallSeconds := time.Since(start).Seconds()
		cpuAfter, peakMB := readResourceUsage(t, processes...)
		brokerAfter, _ := readResourceUsage(t, broker)
		return sample{float64(recordCount), wallSeconds, cpuAfter - cpuBefore, brokerAfter - brokerBefore, peakMB}
	}
}

func readResourceUsage(t servers.T, processes ...*servers.Process) (cpuSeconds, peakMB float64) {
	for _, p := range processes {
		proc, err := procfs.NewProc(p.PID())
		require.NoError(t, err)
		stat, err := proc.Stat()
		require.NoError(t, err)
		status, err := proc.NewStatus()
		require.NoError(t, err)
		cpuSeconds += stat.CPUTime()
		peakMB += float64(status.VmHWM) / 1e6
	}
	return cpuSeconds, peakMB
}

// waitForLogPrecisely is WaitForLog with a poll interval that is short enough to start a measurement.
func waitForLogPrecisely(t servers.T, p *servers.Process, text string) {
	deadline := time.Now().Add(servers.DefaultTimeout)
	for !strings.Contains(p.ReadLog(), text) {
		require.True(t, p.IsRunning() && time.Now().Before(deadline), "exit or timeout before the log line %q", text)
		time.Sleep(5 * time.Millisecond)
	}
}
