package match

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/stages/frame"
)

// startExport returns a fixture that has three open cases and a queued change, and has consumed a seal.
func startExport(t *testing.T) *fixture {
	f := newFixture(t, ruleOptions{}, 1)
	for i := range 3 {
		entry := f.newUpsertEntry(orderSide, 10, 5)
		entry.Key = fmt.Append(nil, i)
		f.sendEntry(entry)
	}
	f.runScript(advanceWatermarks(100), upsertRow(orderSide, 200, 5))
	require.NoError(t, f.plans.UpdateState(t.Context(), func(s *plan.State) { s.BeginRepartition(StageName, 2) }))
	var err error
	f.plan, err = f.plans.GetLatest()
	require.NoError(t, err)
	f.restartTask()
	f.addEntry(&frame.Entry{Kind: frame.KindSeal, TimeMicros: f.plan.Generation})
	for f.outputs = nil; f.task.HasBufferedRecords(); {
		f.runStep()
	}
	return f
}

func (f *fixture) finishExport() []string {
	for f.runStep() {
	}
	return f.outputs
}

func TestSwitchResumesAtStoredPhase(t *testing.T) {
	expected := startExport(t).finishExport()
	require.Len(t, expected, 3+3+1+2, "keys, cases, queue items, and a watermark for each new partition")

	f := startExport(t)
	var phaseNames []string
	for f.runStep() {
		if progress := loadPlanState(f.shard, 0).progress; progress.IsStarted() {
			phaseNames = append(phaseNames, progress.PhaseName)
			f.restartTask()
		}
	}
	require.Equal(t, expected, f.outputs)
	require.Equal(t, []string{
		"export-keys", "export-cases", "export-rows", "export-unverifiable", "export-queue", "export-watermark",
		"export-closed-cases", "complete",
	}, slices.Compact(phaseNames))
}

func TestFormat1SwitchRestartsFromFirstPhase(t *testing.T) {
	expected := startExport(t).finishExport()
	for phaseIndex := range int64(6) {
		f := startExport(t)
		// The fields are the generation, the next generation, isSealed, the phase index and the cursor.
		value := append(appendVarints(nil, 1, f.plan.Generation), 1)
		f.shard.Set([]byte{prefixPlan}, varint.AppendBytes(appendVarints(value, phaseIndex), "1"))
		require.NoError(t, f.shard.Commit())
		f.restartTask()
		require.Equal(t, expected, f.finishExport(), "phase index %d", phaseIndex)
	}
}
