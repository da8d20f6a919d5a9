package monitor

import (
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/plan"
	"tallygate/internal/sourcestate"
	"tallygate/internal/topics"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
	"tallygate/stages/alert/route"
	"tallygate/stages/watermark"
)

// testTopology has one partition. No test connects to its addresses.
const testTopology = `
kafka: {brokers: ["127.0.0.1:1"]}
stages: {alert: {partitions: 1}, match: {partitions: 1}}
sources: {pay: {topic: pay}, ledger: {topic: ledger}}
rules: {settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}}}
receivers: {hook: {webhook: "http://127.0.0.1:1"}}
`

// fixture runs a stallDetector on a fake clock.
type fixture struct {
	t        *testing.T
	plan     *plan.Plan
	detector *stallDetector
	now      time.Time
	// transitions has the summaries of the alerts that change a subject's state. The group stage drops the others.
	transitions     []string
	isStalled       map[receiver.Subject]bool
	stallAlertCount int
}

func newFixture(t *testing.T) *fixture {
	topology, err := config.Parse("topology.yaml", []byte(testTopology))
	require.NoError(t, err)
	_, p, err := plan.NewInMemoryLog(topology)
	require.NoError(t, err)
	f := &fixture{t: t, plan: p, now: time.Unix(1700000000, 0), isStalled: map[receiver.Subject]bool{}}
	f.restartDetector()
	return f
}

func (f *fixture) restartDetector() {
	f.detector = newStallDetector(route.NewRouter(f.plan, slog.New(slog.DiscardHandler)))
}

// runDetector checks the watermarks every 10 seconds for duration. The watermark of the source ledger is always f.now.
func (f *fixture) runDetector(duration time.Duration, getWatermarks func() (pay, rule time.Time)) {
	for deadline := f.now.Add(duration); f.now.Before(deadline); f.now = f.now.Add(10 * time.Second) {
		pay, rule := getWatermarks()
		outbox := f.detector.checkWatermarks(&watermark.Snapshot{
			Plan:     f.plan,
			Captures: map[string]topics.Entry[sourcestate.Status]{"pay/0": {Value: sourcestate.Status{Cause: "connection refused"}}},
			Watermarks: map[string]topics.Entry[event.MatchStatus]{"0": {Value: event.MatchStatus{
				SourceWatermarks: map[string]int64{"pay": pay.UnixMicro(), "ledger": f.now.UnixMicro()},
				RuleWatermarks:   map[string]int64{"settle": rule.UnixMicro()},
			}}},
		}, f.now)
		for _, encoded := range outbox[f.plan.Topics.Notifications.Partition(0)] {
			var record notification.Record
			require.NoError(f.t, event.Unmarshal("a notification", encoded.Value, &record))
			f.recordAlert(record.Key.Subject, record.Alert)
		}
	}
}

func (f *fixture) recordAlert(subject receiver.Subject, alert *notification.Alert) {
	isStalled := alert.Type == receiver.SourceStalled
	if isStalled {
		f.stallAlertCount++
	}
	if isStalled != f.isStalled[subject] {
		message := receiver.Message{Type: alert.Type, Subject: subject, Lines: []string{alert.Line}}
		f.isStalled[subject], f.transitions = isStalled, append(f.transitions, notification.FormatSummary(&message))
	}
}

func TestSourceStallDoesNotFlapAtRestartOrNearThreshold(t *testing.T) {
	f := newFixture(t)
	stopTime := f.now
	getStoppedWatermarks := func() (pay, rule time.Time) { return stopTime, stopTime.Add(-time.Second) }
	f.runDetector(10*time.Minute, getStoppedWatermarks)
	require.Equal(t, 10, f.stallAlertCount, "one alert every stallRepeatInterval for the last 5 minutes")
	f.restartDetector()
	f.runDetector(time.Minute, getStoppedWatermarks)
	f.runDetector(time.Minute, func() (pay, rule time.Time) {
		pay = f.now.Add(-5*time.Minute + time.Duration(f.now.Unix()%20-5)*time.Second)
		return pay, pay
	})
	f.runDetector(20*time.Second, func() (pay, rule time.Time) { return f.now, stopTime })
	f.runDetector(time.Minute, func() (pay, rule time.Time) { return f.now, f.now })
	require.Equal(t, []string{
		"source pay is stalled, and its rules' verdicts wait: " +
			"its watermark is 5m10s behind, at 2023-11-14T22:13:20Z; connection refused",
		"source pay has recovered: its watermark has caught up",
	}, f.transitions)
}

func TestRuleThatLagsItsSourcesIsStalled(t *testing.T) {
	f := newFixture(t)
	f.plan.Topology.Rules[0].Sides[0].Projection.CallsLookup = true
	stopTime := f.now
	f.runDetector(11*time.Minute, func() (pay, rule time.Time) { return f.now, stopTime })
	f.runDetector(time.Minute, func() (pay, rule time.Time) { return f.now, f.now })
	require.Equal(t, []string{
		"rule settle is stalled, and its verdicts wait: its watermark is 5m20s behind, at 2023-11-14T22:13:20Z; " +
			"a change of side pay waits in a delay topic of the map stage, because its lookup failed or found no row",
		"rule settle has recovered: its watermark has caught up",
	}, f.transitions)
}
