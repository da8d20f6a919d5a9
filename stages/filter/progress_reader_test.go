package filter

import (
	"slices"
	"testing"

	"tallygate/internal/cdc"

	"github.com/stretchr/testify/assert"
)

// second is in microseconds.
const second = 1e6

func newCommit(commitSeconds, sendSeconds int64) []cdc.Progress {
	return []cdc.Progress{{Kind: cdc.Commit, TimeMicros: commitSeconds * second, SendTimeMicros: sendSeconds * second}}
}

func newSnapshotRow(sendSeconds int64) []cdc.Progress {
	return []cdc.Progress{{Kind: cdc.Snapshot, TimeMicros: sendSeconds * second, SendTimeMicros: sendSeconds * second}}
}

// newHeartbeats returns a heartbeat for every 10 seconds from firstSeconds to lastSeconds.
func newHeartbeats(runID string, firstSeconds, lastSeconds int64) (heartbeats []cdc.Progress) {
	for timeMicros := firstSeconds * second; timeMicros <= lastSeconds*second; timeMicros += 10 * second {
		heartbeats = append(heartbeats, cdc.Progress{
			Kind: cdc.Heartbeat, TimeMicros: timeMicros, SendTimeMicros: timeMicros, RunID: runID,
		})
	}
	return heartbeats
}

func TestEstimateWatermark(t *testing.T) {
	commit := newCommit(100, 100)
	beforePause := slices.Concat(commit, newHeartbeats("", 110, 130))
	restarts := slices.Concat(newHeartbeats("a", 500, 500), newHeartbeats("b", 600, 600), newHeartbeats("c", 700, 700))
	for name, test := range map[string]struct {
		first, second   []cdc.Progress
		expectedSeconds int64
	}{
		"no records":                              {nil, nil, 0},
		"the latest commit of any partition":      {newCommit(100, 900), newCommit(10, 11), 100},
		"an unfinished snapshot":                  {newHeartbeats("", 10, 50), newSnapshotRow(100), 0},
		"heartbeats after a snapshot":             {newSnapshotRow(100), newHeartbeats("", 101, 111), 101},
		"heartbeats and an empty topic":           {nil, newHeartbeats("", 100, 130), 130},
		"regular heartbeats and an idle topic":    {commit, newHeartbeats("", 10, 200), 200},
		"heartbeats among a backlog's changes":    {newCommit(100, 995), newHeartbeats("", 900, 1000), 100},
		"the first heartbeat after a pause":       {beforePause, newHeartbeats("", 1000, 1000), 130},
		"20 seconds after a pause":                {beforePause, newHeartbeats("", 1000, 1020), 330},
		"2 minutes after a pause":                 {beforePause, newHeartbeats("", 1000, 1120), 1120},
		"a connector that fails after each start": {commit, restarts, 100},
		"heartbeats enabled long after a change":  {commit, newHeartbeats("", 900_000, 900_310), 900_310},
	} {
		assert.Equal(t, test.expectedSeconds*second, estimateWatermark(slices.Concat(test.first, test.second)), name)
	}
}

func TestFrequentHeartbeatsAdvanceTheWatermarkOnceTheyFillTheWindow(t *testing.T) {
	records := newCommit(100, 100)
	for i := range int64(heartbeatWindow) {
		timeMicros := 900_000*second + i*1000
		records = append(records, cdc.Progress{Kind: cdc.Heartbeat, TimeMicros: timeMicros, SendTimeMicros: timeMicros})
	}
	assert.Equal(t, records[heartbeatWindow].TimeMicros, estimateWatermark(records))
}
