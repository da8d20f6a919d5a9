package proxy

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/violation"
	"tallygate/test/servers"
)

// Checking all these records would take over ten minutes, so an acknowledgement that waits for checks times out.
func TestSlowRuleLeavesRecordsUncheckedAndDelaysNoAcknowledgement(t *testing.T) {
	const batchCount, recordsPerBatch = 30, 600
	f := newFixture(t, fixtureOptions{gateKeys: smallBudget})
	slowBatch := encodeValues(slices.Repeat([]string{`{"Items":[` + strings.Repeat("1,", 299) + `1]}`},
		recordsPerBatch)...)
	conn := f.dialGate(0)
	for range batchCount {
		require.Zero(t, conn.produceBatch("slow", slowBatch).ErrorCode)
		require.Zero(t, conn.produceBatch("observe", encodeValues(validValue, invalidValue)).ErrorCode)
	}
	conn.Close()
	queue := f.gate.queue
	servers.WaitUntil(t, "the costliest rule to be known", func() bool {
		queue.mu.Lock()
		defer queue.mu.Unlock()
		return queue.topics["slow"].costliestRule != ""
	})
	queue.drainTimedOut.Store(true) // This saves waiting for queueDrainTimeout.

	violations, total := f.stopAndReadReports()
	counts := map[[3]string]int64{}
	for _, v := range violations {
		counts[[3]string{v.Topic, v.Team, v.Rule}] += v.RecordCount
	}
	uncheckedCount := counts[[3]string{"slow", "billing", violation.UncheckedRule}]
	require.Positive(t, uncheckedCount)
	require.Len(t, counts, 2)
	require.EqualValues(t, batchCount, counts[[3]string{"observe", "billing", "row.Timestamp > 0"}])
	require.EqualValues(t, batchCount, total.FailedCount)
	require.EqualValues(t, batchCount*(recordsPerBatch+2), total.CheckedCount+uncheckedCount)
	require.True(t, slices.ContainsFunc(violations, func(v violation.Violation) bool {
		return strings.HasSuffix(v.Message, "are in pairs")
	}))
	f.requireMemoryReleased()
}

func TestBurstLargerThanQueueIsCheckedCompletely(t *testing.T) {
	const recordCount = 20_000
	f := newFixture(t, fixtureOptions{gateKeys: smallBudget})
	f.gate.memory.queueBytes = 1 // Each batch waits for the previous one.
	client := f.newClient(kgo.ProducerBatchMaxBytes(30_000))
	require.NoError(t, f.produceValues(client, "observe", slices.Repeat([]string{invalidValue}, recordCount)...))
	_, total := f.stopAndReadReports()
	require.EqualValues(t, recordCount, total.CheckedCount)
	require.EqualValues(t, recordCount, total.FailedCount)
}
