package migration

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/varint"
)

// newPhase returns a phase of stepCount steps, each of which appends its description to calls.
func newPhase(name string, revisionID uint32, stepCount int, calls *[]string) Phase {
	return Phase{name, revisionID, func(cursor []byte) []byte {
		*calls = append(*calls, fmt.Sprintf("%s/%d step %d", name, revisionID, len(cursor)))
		if len(cursor)+1 == stepCount {
			return nil
		}
		return append(cursor, 0)
	}}
}

func TestPhasesRunInOrderAcrossRestarts(t *testing.T) {
	var calls []string
	phases := []Phase{newPhase("export", 1, 2, &calls), newPhase("export", 2, 1, &calls), newPhase("delete", 1, 1, &calls)}
	var progress Progress
	for !progress.IsComplete() {
		require.NoError(t, progress.RunStep(phases))
		progress = ReadProgress(new(varint.NewReader(progress.Append(nil))))
	}
	require.Equal(t, []string{"export/1 step 0", "export/1 step 1", "export/2 step 0", "delete/1 step 0"}, calls)
}

func TestProgressIsIndependentOfPhaseIndex(t *testing.T) {
	var calls []string
	phases := []Phase{newPhase("export", 1, 2, &calls)}
	var progress Progress
	require.NoError(t, progress.RunStep(phases))
	require.NoError(t, progress.RunStep(slices.Insert(phases, 0, newPhase("added", 1, 1, &calls))))
	require.Equal(t, []string{"export/1 step 0", "export/1 step 1"}, calls)
}

func TestUnknownPhaseIsAnError(t *testing.T) {
	progress := Progress{PhaseName: "removed", RevisionID: 7}
	require.ErrorContains(t, progress.RunStep([]Phase{{Name: "export"}}), `unknown phase "removed" of rule revision 7`)
}
