package simulation

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/kafka"
	"tallygate/stages"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
)

// The barrier stops a map task that runs an earlier plan, which can lack some sides.
func TestResumedFilterTaskWritesPlanBarrierFirst(t *testing.T) {
	s := newSimulation(t, 0)
	input, output := s.plan.Topics.Changes.Partition(0), s.plan.Topics.Filtered
	task, err := stages.NewTask(filter.NewStage(s.plan), s.plan.Topics,
		stages.TaskContext{Partition: input, PartitionCount: 1}, map[kafka.Partition]kafka.Commit{input: {Offset: 7}})
	require.NoError(t, err)
	outbox, err := task.RunStep(t.Context(), s.now)
	require.NoError(t, err)
	require.Len(t, outbox, output.PartitionCount)
	var entry frame.Entry
	require.NoError(t, frame.DecodeEntries(outbox[output.Partition(0)][0].Value, &entry, func([]byte) {}))
	require.Equal(t, frame.KindPlanBarrier, entry.Kind)
	require.Equal(t, s.plan.Generation, entry.GetGeneration())
}
