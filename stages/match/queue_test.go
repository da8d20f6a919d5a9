package match

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/stages/frame"
	"tallygate/state"
)

func TestOnlyTimerOfEndedFailureIsCancelled(t *testing.T) {
	rule := &ruleState{graceMicros: 60, retainMicros: 1000, queue: state.OpenQueue(openTestShard(t), []byte("q"))}
	// listTimers saves each of headers in turn, and returns the times of the timers that are not cancelled.
	listTimers := func(name string, headers ...keyHeader) (timesMicros []int64) {
		key := keyState{rule: rule, name: []byte(name)}
		for _, header := range headers {
			header.timerMicros, key.stored = key.timerMicros, key.keyHeader
			key.keyHeader = header
			key.scheduleTimer(nil)
		}
		items, _ := rule.queue.PopBefore(math.MaxInt64, math.MaxInt)
		defer rule.queue.Flush()
		var cancellations cancellationFilter
		for i := range sortItems(items) {
			if !cancellations.shouldSkip(items[i].Data) {
				require.Equal(t, name, string(frame.PeekKey(items[i].Data)))
				timesMicros = append(timesMicros, items[i].Time/2)
			}
		}
		return timesMicros
	}
	newFailing := func(sinceMicros, changedMicros int64) keyHeader {
		return keyHeader{status: statusFailing, sinceMicros: sinceMicros, changedMicros: changedMicros}
	}
	passing := keyHeader{changedMicros: 20}

	require.Equal(t, []int64{70}, listTimers("still failing", newFailing(10, 10), newFailing(10, 20)))
	require.Equal(t, []int64{1020}, listTimers("corrected", newFailing(10, 10), passing))
	require.Equal(t, []int64{90}, listTimers("failing again in one step", newFailing(10, 10), newFailing(30, 30)))
	require.Equal(t, []int64{90, 1020}, listTimers("failing again", newFailing(10, 10), passing, newFailing(30, 30)))

	rule.gaps = []snapshotGap{{50, 500}} // Both grace periods end at 500.
	require.Equal(t, []int64{500}, listTimers("before a snapshot", newFailing(10, 10), newFailing(30, 30)))
}
