package status

import (
	"testing"
	"time"

	"tallygate/internal/sourcestate"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages/watermark"
)

var now = time.Unix(1_700_000_000, 0)

// newSample returns a sample in which each stage has a worker and each watermark lags by lag. route and group are the
// uncommitted offsets of those stages.
func newSample(t *testing.T, lag time.Duration, route, group kafka.Range) *BreakerSample {
	parsed, err := config.Parse("topology.yaml", []byte(`
kafka: {brokers: ["127.0.0.1:1"]}
stages: {match: {partitions: 1}}
sources: {pay: {topic: pay}}
rules: {settle: {sides: {pay: {key: row.no}}, check: count(pay) == 1}}`))
	require.NoError(t, err)
	_, p, err := plan.NewInMemoryLog(parsed)
	require.NoError(t, err)
	watermarkMicros := now.Add(-lag).UnixMicro()
	matchStatus := event.MatchStatus{
		SourceWatermarks: map[string]int64{"pay": watermarkMicros},
		RuleWatermarks:   map[string]int64{"settle": watermarkMicros},
	}
	captureStatus := sourcestate.Status{Cause: "access denied for user"} // It must not appear in a fault.
	newStage := func(name string, uncommitted kafka.Range) Stage {
		partition := Partition{Partition: kafka.Partition{Topic: name}, uncommitted: uncommitted}
		return Stage{Name: name, WorkerCount: 1, Partitions: []Partition{partition}}
	}
	return &BreakerSample{
		watermarks: &watermark.Snapshot{
			Plan: p, Watermarks: map[string]topics.Entry[event.MatchStatus]{"0": {Value: matchStatus}},
			Captures: map[string]topics.Entry[sourcestate.Status]{"pay/0": {Value: captureStatus}},
		},
		stages: [3]Stage{newStage("match", kafka.Range{End: 1}), newStage("route", route), newStage("group", group)},
	}
}

func TestBreakerIsUnknownUntilDelayedCasesAreProcessed(t *testing.T) {
	var monitor BreakerMonitor
	for i, step := range []struct {
		lag            time.Duration
		route, group   kafka.Range
		expectedRegexp string
	}{
		{time.Hour, kafka.Range{}, kafka.Range{}, "^source pay is stalled: its watermark is 1h0m0s behind"},
		{0, kafka.Range{End: 5}, kafka.Range{}, "^stage route has yet"},
		{0, kafka.Range{Start: 4, End: 6}, kafka.Range{End: 4}, "^stage route has yet"},
		{0, kafka.Range{Start: 5, End: 7}, kafka.Range{Start: 4, End: 5}, "^stage group has yet"},
		{0, kafka.Range{Start: 6, End: 8}, kafka.Range{Start: 5, End: 6}, "^$"},
		{0, kafka.Range{Start: 7, End: 9}, kafka.Range{Start: 5, End: 7}, "^$"}, // A constant lag is not a fault.
	} {
		monitor.AddSample(newSample(t, step.lag, step.route, step.group))
		cause, _ := monitor.FindFault("settle", now)
		require.Regexp(t, step.expectedRegexp, cause, "step %d", i)
		require.NotContains(t, cause, "access denied")
	}
}

func TestBreakerIsUnknownWhileStageIsDownPausedOrLagging(t *testing.T) {
	for i, name := range []string{"match", "route", "group"} {
		for expected, injectFault := range map[string]func(*Stage){
			"has no worker":  func(s *Stage) { s.WorkerCount = 0 },
			"is paused":      func(s *Stage) { s.Paused = true },
			"is 6m0s behind": func(s *Stage) { s.LagSeconds = 360 },
		} {
			var monitor BreakerMonitor
			sample := newSample(t, 0, kafka.Range{}, kafka.Range{})
			injectFault(&sample.stages[i])
			monitor.AddSample(sample)
			cause, isTransient := monitor.FindFault("settle", now)
			require.Equal(t, "stage "+name+" "+expected, cause)
			require.False(t, isTransient)
		}
	}
}
