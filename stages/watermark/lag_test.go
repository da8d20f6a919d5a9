package watermark_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/watermark"
)

const topologyText = `
kafka: {brokers: ["127.0.0.1:1"]}
stages: {match: {partitions: 1}}
databases: {shop: {url: "mysql://user@127.0.0.1:1"}}
lookups: {order: {sql: "SELECT no FROM shop.orders WHERE id = ?"}}
sources:
  pay: {table: shop.pay, stalled_after: 1m}
  ledger: {topic: ledger, format: debezium, stalled_after: 1h}
  bank: {file: csv}
rules:
  booked: {sides: {pay: {key: row.no}, ledger: {key: row.no}}}
  settled: {sides: {pay: {key: row.no}, bank: {key: row.no}}, grace: 2d}
  refunded: {sides: {pay: {key: lookup.order(row.id).no}, ledger: {key: row.no}}}`

func TestFindStall(t *testing.T) {
	const notStarted, finished = time.Duration(1), -200 * 365 * 24 * time.Hour
	type lags = map[string]time.Duration
	freeze := func(p *plan.Plan) { p.FindLiveRevision("booked").Frozen = true }
	for name, test := range map[string]struct {
		rule string
		// lags is keyed by source name, or by "rule". The default is 0.
		lags           lags
		editPlan       func(*plan.Plan)
		expectedRegexp string
	}{
		"current": {rule: "booked"},
		"slow source within its own limit": {
			rule: "booked", lags: lags{"ledger": 30 * time.Minute, "rule": 30 * time.Minute},
		},
		"fast source past its own limit": {
			rule: "booked", lags: lags{"pay": 2 * time.Minute, "rule": 2 * time.Minute},
			expectedRegexp: "^source pay: .* 2m0s behind",
		},
		"daily file": {
			rule: "settled", lags: lags{"bank": 30 * time.Hour, "rule": 30 * time.Hour},
		},
		"missing file": {
			rule: "settled", lags: lags{"bank": 37 * time.Hour, "rule": 37 * time.Hour},
			expectedRegexp: "^source bank: .*next file",
		},
		"stalled table and daily file": {
			rule: "settled", lags: lags{"pay": time.Hour, "bank": 30 * time.Hour, "rule": 30 * time.Hour},
			expectedRegexp: "^source pay",
		},
		"finished logs": {
			rule: "booked", lags: lags{"pay": finished, "ledger": finished, "rule": finished},
		},
		"source not started": {
			rule: "booked", lags: lags{"pay": notStarted, "rule": notStarted},
			expectedRegexp: "^source pay: .*has not started",
		},
		"idle capturer": {
			rule: "booked", lags: lags{"ledger": 2 * time.Hour, "rule": 2 * time.Hour},
			expectedRegexp: "`heartbeat`.*`max_delay`",
		},
		"short wait for a lookup": {
			rule: "refunded", lags: lags{"rule": 30 * time.Second},
		},
		"long wait for a lookup": {
			rule: "refunded", lags: lags{"rule": 2 * time.Minute},
			expectedRegexp: "^rule refunded: .*side pay waits in a delay topic",
		},
		"frozen within the threshold, with a new source": {
			rule: "booked", lags: lags{"pay": notStarted, "rule": 30 * time.Second}, editPlan: freeze,
		},
		"frozen past the threshold": {
			rule: "booked", lags: lags{"rule": 2 * time.Minute}, editPlan: freeze,
			expectedRegexp: "^rule booked: .*frozen",
		},
		"new rule": {
			rule: "booked", lags: lags{"rule": notStarted}, expectedRegexp: "has not started.*being built",
			editPlan: func(p *plan.Plan) { p.FindLiveRevision("booked").Backfilling = true },
		},
		"paused stage": {
			rule: "booked", lags: lags{"pay": time.Hour, "rule": time.Hour}, expectedRegexp: "stage map is paused",
			editPlan: func(p *plan.Plan) { p.Controls = map[string]stages.Control{plan.MapStage: {Paused: true}} },
		},
	} {
		t.Run(name, func(t *testing.T) {
			parsed, err := config.Parse("topology.yaml", []byte(topologyText))
			require.NoError(t, err)
			_, p, err := plan.NewInMemoryLog(parsed)
			require.NoError(t, err)
			if test.editPlan != nil {
				test.editPlan(p)
			}
			now, micros := time.Unix(1_700_000_000, 0), map[string]int64{}
			for _, name := range []string{"pay", "ledger", "bank", "rule"} {
				if test.lags[name] != notStarted {
					micros[name] = now.Add(-test.lags[name]).UnixMicro()
				}
			}
			status := event.MatchStatus{SourceWatermarks: micros, RuleWatermarks: map[string]int64{test.rule: micros["rule"]}}
			entries := map[string]topics.Entry[event.MatchStatus]{"0": {Value: status}}
			snapshot := watermark.Snapshot{Plan: p, Watermarks: entries}
			lag, isStalled := snapshot.FindStall(test.rule, now)
			require.Equal(t, test.expectedRegexp != "", isStalled)
			require.Regexp(t, test.expectedRegexp, lag.Subject+": "+lag.Describe(now))
		})
	}
}
