//go:build real && measure

package console_test

import (
	"bytes"
	"fmt"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/test/servers"
)

func (env *environment) produceAsync(topic, value string, timestamp time.Time) {
	record := &kgo.Record{Topic: topic, Value: []byte(value), Timestamp: timestamp}
	env.client.Produce(env.t.Context(), record, func(_ *kgo.Record, err error) { assert.NoError(env.t, err) })
}

// Ten keys with 20 rows on each side have one change a second for two hours, which the rules read as a backlog.
func TestCasesTopicGrowth(t *testing.T) {
	const keyCount, seconds = 10, 2 * 3600
	env := newEnvironment(t, `
rules:
  same-rows: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}
  same-difference: {sides: {pay: {key: row.no, map: {sequence: row.sequence}}, ledger: {key: row.no}}, grace: 1s}
  growing: {sides: {pay: {key: row.no, map: {amount: row.amount + row.sequence}}, ledger: {key: row.no}}, grace: 1s}`)
	start := time.Now().Add(-seconds*time.Second - 2*time.Hour)
	produceRow := func(source string, key, row, amount, second int) {
		value := fmt.Sprintf(`{"id": "%d-%d", "no": "K%[1]d", "amount": %[3]d.00, "sequence": %d}`,
			key, row, amount, second)
		env.produceAsync(env.topicPrefix+"-"+source, value, start.Add(time.Duration(second)*time.Second))
	}
	for i := range keyCount * event.MaxRowsPerSide {
		produceRow("pay", i%keyCount, i/keyCount, 1000, 0)
		produceRow("ledger", i%keyCount, i/keyCount, 1, 0)
	}
	for i := range keyCount * seconds {
		produceRow("pay", i%keyCount, 0, 1000, 1+i/keyCount)
	}
	require.NoError(t, env.client.Flush(t.Context()))
	env.startServer("filter", "map", "match", "console")
	// A case opens for this key only after every earlier timer.
	env.produceRecords("pay", `{"id": "last", "no": "last", "amount": 1, "sequence": 0}`)
	consumer := kafka.NewClient(t, kgo.ConsumeTopics(env.topicPrefix+".cases"))
	recordCounts, byteCounts := map[string]int{}, map[string]int{}
	for unfinishedCount := 3; unfinishedCount > 0; {
		for _, record := range consumer.PollFetches(t.Context()).Records() {
			if rule, key, _ := strings.Cut(string(record.Key), "/"); key == "last" {
				unfinishedCount--
			} else {
				recordCounts[rule], byteCounts[rule] = recordCounts[rule]+1, byteCounts[rule]+len(record.Value)
			}
		}
	}
	for rule, count := range recordCounts {
		t.Logf("%-16s %5d records, openings included; %9d bytes", rule, count, byteCounts[rule])
	}
	growingCase := env.listCases("--rule", "growing", "--key", "K0")[0]
	require.Equal(t, fmt.Sprint(20*999+seconds, ".00"), growingCase.GetCurrentDifference().String())
}

func TestCasesListPeakMemory(t *testing.T) {
	const caseCount = 200_000
	env, now := newEnvironment(t, ""), time.Now()
	kafka.CreateTopic(t, env.topicPrefix+".cases", 1)
	for i := range caseCount {
		caseRecord := newOpenCase(i, "settle", now, decimal.FromInt(int64(i)))
		env.produceAsync(env.topicPrefix+".cases", string(caseRecord.Encode()), now)
	}
	require.NoError(t, env.client.Flush(t.Context()))
	for command, expectedLineCount := range map[string]int{
		"cases list": 1 + 200, "cases list -o json": caseCount, "cases export": 1 + caseCount,
	} {
		cmd := servers.NewTallygateCommand(t, append(strings.Fields(command), "-f", env.configPath)...)
		lineCount := new(lineCounter)
		cmd.Stdout = lineCount
		peakMiB := measurePeakMemory(t, cmd) >> 20
		t.Logf("%-20s peak memory %d MiB", command, peakMiB)
		assert.EqualValues(t, expectedLineCount, *lineCount, command)
		assert.Less(t, peakMiB, uint64(150), command)
	}
}

type lineCounter int

func (c *lineCounter) Write(data []byte) (int, error) {
	*c += lineCounter(bytes.Count(data, []byte("\n")))
	return len(data), nil
}

// measurePeakMemory runs cmd and polls its VmHWM, because its rusage would include the memory of this process.
func measurePeakMemory(t *testing.T, cmd *exec.Cmd) (peakBytes uint64) {
	require.NoError(t, cmd.Start())
	process, err := procfs.NewProc(cmd.Process.Pid)
	require.NoError(t, err)
	exited := make(chan error)
	go func() { exited <- cmd.Wait() }()
	for ticks := time.Tick(2 * time.Millisecond); ; {
		select {
		case err := <-exited:
			require.NoError(t, err)
			return peakBytes
		case <-ticks:
			status, _ := process.NewStatus() // It fails once the process has exited.
			peakBytes = max(peakBytes, status.VmHWM)
		}
	}
}
