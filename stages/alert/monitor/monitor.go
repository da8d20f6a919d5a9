// Package monitor is the alert role's leader-elected background task. It alerts on stalled watermarks, exports the
// number of unverifiable keys, and sends the heartbeat. It depends only on Kafka, so it runs while other roles are
// down.
package monitor

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"

	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
	"tallygate/stages/alert/route"
	"tallygate/stages/watermark"
)

const pollInterval = 500 * time.Millisecond

// Monitor holds the resources that outlive a plan.
type Monitor struct {
	client           *topics.Client
	log              *slog.Logger
	unverifiableKeys *prometheus.GaugeVec
}

func New(client *topics.Client, log *slog.Logger, metrics prometheus.Registerer) *Monitor {
	return &Monitor{client, log, promauto.With(metrics).NewGaugeVec(prometheus.GaugeOpts{
		Name: "tallygate_unverifiable_keys", Help: "Keys that have no verdict because some of their rows are missing.",
	}, []string{"rule"})}
}

// Run monitors p whenever this process is the leader, until ctx is done. heartbeat may be nil.
func (m *Monitor) Run(ctx context.Context, p *plan.Plan, heartbeat *Heartbeat) error {
	client := m.client.WithTopics(p.Topics)
	if err := client.EnsureTopics(ctx, p.Topics.Notifications, p.Topics.Status); err != nil {
		return err
	}
	return client.RunAsLeader(ctx, client.Topics.Prefix+"watch", func(ctx context.Context) error {
		tasks, ctx := errgroup.WithContext(ctx)
		tasks.Go(func() error { return m.pollWatermarks(ctx, client, p) })
		if heartbeat != nil {
			tasks.Go(func() error { return heartbeat.run(ctx, client, m.log) })
		}
		return tasks.Wait()
	})
}

func (m *Monitor) pollWatermarks(ctx context.Context, client *topics.Client, p *plan.Plan) error {
	defer m.unverifiableKeys.Reset() // Another process may become the leader, and the next plan may remove rules.
	statusStore, detector := client.NewStatusStore(), newStallDetector(route.NewRouter(p, m.log))
	for retry.WaitForTick(ctx, pollInterval) == nil {
		now := time.Now() // It precedes the read, so that Kafka's latency does not count as watermark lag.
		if err := statusStore.Refresh(ctx); err != nil {
			return err
		}
		snapshot, err := watermark.ReadSnapshot(statusStore, p)
		if err != nil {
			return err
		}
		for _, rule := range p.Topology.Rules {
			m.unverifiableKeys.WithLabelValues(rule.Name).Set(float64(snapshot.CountUnverifiable(rule.Name)))
		}
		if err := client.Produce(ctx, detector.checkWatermarks(snapshot, now)); err != nil {
			return err
		}
	}
	return nil
}

const (
	// catchUpTimeout delays the alert for a watermark that already lags at its first check.
	catchUpTimeout = 30 * time.Second
	// stallRepeatInterval is the period at which a stall is reported again, so that it is notified after a silence
	// ends. The group stage deduplicates the alerts.
	stallRepeatInterval = 30 * time.Second
	// maxRuleDebounce limits how long a rule may lag after its sources' watermarks jump, as at a file import.
	maxRuleDebounce = 10 * time.Second
)

// stallDetector tracks which sources and rules are stalled.
type stallDetector struct {
	router *route.Router
	// states is keyed by watermark.Lag.Subject.
	states map[string]*stallState
	// now is set for each call of checkWatermarks.
	now time.Time
}

type stallState struct {
	// firstCheckTime is when the checks began or resumed. isReported is set if an alert was written since then.
	firstCheckTime  time.Time
	isReported      bool
	isStalled       bool
	lastReportTime  time.Time
	lastHealthyTime time.Time
}

func newStallDetector(router *route.Router) *stallDetector {
	return &stallDetector{router: router, states: map[string]*stallState{}}
}

// checkWatermarks returns an alert for each source or rule whose state has changed, or whose stall is due for a repeat.
func (d *stallDetector) checkWatermarks(snapshot *watermark.Snapshot, now time.Time) kafka.Outbox {
	d.router.Outbox, d.now = kafka.Outbox{}, now
	for _, source := range snapshot.Plan.Sources {
		lag := snapshot.GetSourceLag(source)
		d.reportState(lag, d.getState(lag).isLagging(lag, now), receiver.Subject{Source: source.Name}, listTeams(source))
	}
	for _, rule := range snapshot.Plan.ListNewestRules() {
		if !rule.Shadow {
			d.checkRule(snapshot, rule)
		}
	}
	return d.router.Outbox
}

func (d *stallDetector) checkRule(snapshot *watermark.Snapshot, rule *plan.Rule) {
	lag, lagBehindSources := snapshot.GetRuleLag(rule.Name, d.now)
	state := d.getState(lag)
	isLagging := lagBehindSources > 0 && state.isLagging(lag, d.now)
	hasStalledSource := slices.ContainsFunc(snapshot.GetSourceLags(rule.Name), func(sourceLag watermark.Lag) bool {
		return sourceLag.Exceeds(getRecoveryThreshold(sourceLag), d.now)
	})
	switch {
	case hasStalledSource && !state.isStalled: // The source's alert inhibits the rule's.
		state.firstCheckTime, state.isReported = d.now, false
	case !isLagging || state.isStalled || d.now.Sub(state.lastHealthyTime) > min(lag.StalledAfter/2, maxRuleDebounce):
		d.reportState(lag, isLagging, receiver.Subject{Rule: rule.Name}, []string{rule.Team})
	}
}

func (d *stallDetector) getState(lag watermark.Lag) *stallState {
	if d.states[lag.Subject] == nil {
		d.states[lag.Subject] = &stallState{firstCheckTime: d.now}
	}
	return d.states[lag.Subject]
}

// getRecoveryThreshold returns 90% of stalled_after. The hysteresis prevents flapping.
func getRecoveryThreshold(lag watermark.Lag) time.Duration {
	return lag.StalledAfter - lag.StalledAfter/10
}

func (s *stallState) isLagging(lag watermark.Lag, now time.Time) bool {
	if s.isStalled {
		return lag.Exceeds(getRecoveryThreshold(lag), now)
	}
	return lag.Exceeds(lag.StalledAfter, now)
}

// isStartingUp reports whether it is too early to report a stall, so that a restart causes no alert.
func (s *stallState) isStartingUp(lag watermark.Lag, now time.Time) bool {
	if lag.Watermark.IsZero() {
		return now.Sub(s.firstCheckTime) <= lag.StalledAfter
	}
	return !s.isReported && now.Sub(s.firstCheckTime) <= catchUpTimeout
}

func (d *stallDetector) reportState(lag watermark.Lag, isStalled bool, subject receiver.Subject, teams []string) {
	state := d.getState(lag)
	if !isStalled {
		state.lastHealthyTime = d.now
	}
	hasChanged := isStalled != state.isStalled
	isRepeatDue := isStalled && d.now.Sub(state.lastReportTime) >= stallRepeatInterval
	if isStalled && state.isStartingUp(lag, d.now) || state.isReported && !hasChanged && !isRepeatDue {
		return
	}
	state.isReported, state.isStalled, state.lastReportTime = true, isStalled, d.now
	alert := &notification.Alert{Type: receiver.SourceRecovered, Count: 1, Line: "its watermark has caught up"}
	if isStalled {
		alert.Type, alert.Line = receiver.SourceStalled, notification.FormatLine("%s", lag.Describe(d.now))
	}
	for _, team := range teams {
		subject.Kind, subject.Team = receiver.KindSource, team
		if !d.router.RouteAlert(subject, alert) && hasChanged {
			d.router.LogUnroutedAlert(subject, alert)
		}
	}
}

// listTeams returns the teams whose rules read source, sorted and without duplicates.
func listTeams(source *plan.Source) (teams []string) {
	for _, side := range source.Sides {
		teams = append(teams, side.Rule.Team)
	}
	return slices.Compact(slices.Sorted(slices.Values(teams)))
}
