package query

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"tallygate/internal/apierror"
	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/status"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/deadletter"
	"tallygate/stages/filter"
	"tallygate/stages/registry"
	"tallygate/stages/watermark"
)

// FetchPublishedPlan returns the latest plan, or ErrConflict if none has been published.
func (s *Store) FetchPublishedPlan(ctx context.Context) (*plan.Plan, error) {
	p, err := s.Plans.FetchLatest(ctx)
	if p == nil || err != nil {
		return nil, cmp.Or(err, apierror.NewConflict("%w", plan.ErrNoPlan))
	}
	return p, nil
}

// ListStages returns the definitions of the stages of p. They are for inspection, and cannot be run.
func (s *Store) ListStages(p *plan.Plan) []*stages.Stage { return registry.ListStages(p, nil, s.log) }

// FindStage returns the stage of p with name, or ErrNotFound. While no backfill is in progress, it returns nil and
// no error for the backfill stage.
func (s *Store) FindStage(p *plan.Plan, name string) (*stages.Stage, error) {
	stage := stages.FindByName(s.ListStages(p), name)
	if stage == nil && name != filter.BackfillName {
		return nil, apierror.NewNotFound("there is no stage %q", name)
	}
	return stage, nil
}

func (s *Store) withStatusStore(ctx context.Context, use func(*topics.Store) error) error {
	return s.statusStore.WithLock(ctx, func(statusStore **topics.Store, _ topics.Cursor) error {
		if err := (*statusStore).Refresh(ctx); err != nil {
			return err
		}
		return use(*statusStore)
	})
}

func (s *Store) readWatermarks(ctx context.Context) (snapshot *watermark.Snapshot, err error) {
	p, err := s.Plans.FetchEffective(ctx)
	if err != nil {
		return nil, err
	}
	err = s.withStatusStore(ctx, func(statusStore *topics.Store) error {
		snapshot, err = watermark.ReadSnapshot(statusStore, p)
		return err
	})
	return snapshot, err
}

// GetStatus returns status.ReadReport's result, plus the counts of cases and dead letters and the gate's throughput.
func (s *Store) GetStatus(ctx context.Context) (report *status.Report, err error) {
	p, err := s.Plans.FetchEffective(ctx)
	if err != nil {
		return nil, err
	}
	allStages := s.ListStages(p)
	var group errgroup.Group
	group.Go(func() error {
		return s.withStatusStore(ctx, func(statusStore *topics.Store) (err error) {
			report, err = status.ReadReport(ctx, p, s.client.WithTopics(p.Topics), statusStore, allStages)
			return err
		})
	})
	deadLetterCounts := map[string]int{}
	group.Go(func() error {
		return s.visitDeadLetterIndexes(ctx, listStageNames(allStages), func(name string, index *deadletter.Index) {
			deadLetterCounts[name] = index.CountPending()
		})
	})
	var gateRecordsPerSecond float64
	group.Go(func() (err error) {
		gateRecordsPerSecond, err = s.measureGateThroughput(ctx)
		return err
	})
	caseCounts := map[string]*status.CaseCounts{}
	for _, rule := range p.Topology.Rules {
		caseCounts[rule.Name] = new(status.CaseCounts)
	}
	group.Go(func() error {
		return s.visitCaseSummaries(ctx, caseindex.Filter{}, func(c *caseindex.Summary) {
			if ruleCounts := caseCounts[c.Rule]; ruleCounts != nil {
				ruleCounts.AddCase(c.Amount, c.Shadow)
			}
		})
	})
	if err := group.Wait(); err != nil {
		return nil, err
	}
	for i, stage := range report.Stages {
		report.Stages[i].DeadLetterCount = deadLetterCounts[stage.Name]
	}
	for i, rule := range report.Rules {
		report.Rules[i].CaseCounts = *caseCounts[rule.Name]
	}
	if gate := p.Topology.Gate; gate != nil {
		report.Gate = &status.Gate{Topics: config.ListNames(gate.Topics), RecordsPerSecond: gateRecordsPerSecond}
	}
	return report, nil
}

// measureGateThroughput returns the checked records per second in the latest complete buckets. reportDelay allows for
// a gate's reporting interval.
func (s *Store) measureGateThroughput(ctx context.Context) (recordsPerSecond float64, err error) {
	const window, reportDelay = 10 * time.Second, 2 * time.Second
	windowEnd := time.Now().Add(-reportDelay).Truncate(resolutions[0].bucketWidth)
	var checkedCount int64
	err = s.visitGateCounts(ctx, windowEnd.Add(-window), func(bucketStart time.Time, _ GateLabels, c counts) {
		if bucketStart.Before(windowEnd) {
			checkedCount += c.checked
		}
	})
	return float64(checkedCount) / window.Seconds(), err
}

type Rollout struct {
	Version      int      `json:"version"`
	PendingSteps []string `json:"pending"`
	// The backfill in progress has read BackfilledCount of BackfillTotal records.
	BackfilledCount int64 `json:"replayed"`
	BackfillTotal   int64 `json:"replay_total"`
}

func (s *Store) GetRollout(ctx context.Context) (rollout Rollout, err error) {
	p, err := s.FetchPublishedPlan(ctx)
	if err != nil {
		return rollout, err
	}
	rollout = Rollout{Version: p.Version, PendingSteps: append([]string{}, p.ListPendingWork()...)}
	if backfill := filter.NewBackfillStage(p); backfill != nil {
		rollout.BackfilledCount, rollout.BackfillTotal, err = backfill.FetchRangeProgress(ctx, s.client.WithTopics(p.Topics))
	}
	return rollout, err
}

// Keys of the status topic.
const (
	// RevokedSessionPrefix is followed by a session ID. The value is the session's expiry time.
	RevokedSessionPrefix = "logout/"
	// AuthenticationKey exists if the most recently started console has users or tokens.
	AuthenticationKey = "console/authentication"
)

// sessionState is a separate view of the status topic, so that a slow status query never delays authentication.
type sessionState struct {
	statusStore *topics.Store
	// refreshStartTime is when the last successful refresh started.
	refreshStartTime time.Time
	// revocations is keyed by session ID. Each refresh replaces the map.
	revocations map[string]topics.Entry[time.Time]
}

// withSessionState calls use with a state that includes every write that preceded this call. Concurrent calls share
// one refresh.
func (s *Store) withSessionState(ctx context.Context, use func(*sessionState)) error {
	callTime := time.Now()
	return s.sessions.WithLock(ctx, func(state *sessionState, _ topics.Cursor) (err error) {
		if !state.refreshStartTime.After(callTime) {
			startTime := time.Now()
			if err := state.statusStore.Refresh(ctx); err != nil {
				return err
			}
			if state.revocations, err = topics.DecodeEntries[time.Time](state.statusStore, RevokedSessionPrefix); err != nil {
				return err
			}
			state.refreshStartTime = startTime
		}
		use(state)
		return nil
	})
}

// ListRevokedSessions returns the expiry time, by ID, of each session that was logged out at any console. The
// caller must not modify the map.
func (s *Store) ListRevokedSessions(ctx context.Context) (revocations map[string]topics.Entry[time.Time], err error) {
	err = s.withSessionState(ctx, func(state *sessionState) { revocations = state.revocations })
	return revocations, err
}

// RequiresAuthentication reports whether the installation's console has users or tokens. A command cannot derive that
// from its own topology file, because the console section is not published.
func (s *Store) RequiresAuthentication(ctx context.Context) (bool, error) {
	var entries map[string]topics.Entry[bool]
	var decodeErr error
	err := s.withSessionState(ctx, func(state *sessionState) {
		entries, decodeErr = topics.DecodeEntries[bool](state.statusStore, AuthenticationKey)
	})
	return len(entries) > 0, cmp.Or(err, decodeErr)
}
