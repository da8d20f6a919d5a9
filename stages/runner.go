package stages

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"tallygate/internal/kafka"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/state"
)

const sessionRestartDelay = 100 * time.Millisecond

var (
	errStageRemoved = errors.New("the latest plan does not contain the stage")
	// errRejoin ends a session and rejoins the group, which resolves the assignment and the offsets again.
	errRejoin = errors.New("the assignment or the offset range of a partition changed")
)

// Runner runs stages as members of their consumer groups.
type Runner struct {
	client           *topics.Client
	log              *slog.Logger
	dataDirectory    string
	stateMemoryBytes int
	recordCounter    *prometheus.CounterVec
	lagGauge         *prometheus.GaugeVec
}

// NewRunner returns a runner that opens each stateful stage's store in a subdirectory of dataDirectory, with
// stateMemoryBytes as its state.Options.MemoryBytes.
func NewRunner(
	client *topics.Client, dataDirectory string, stateMemoryBytes int, log *slog.Logger, metrics prometheus.Registerer,
) *Runner {
	r := &Runner{
		client: client, log: log, dataDirectory: dataDirectory, stateMemoryBytes: stateMemoryBytes,
		recordCounter: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "tallygate_stage_records_total",
			Help: "A stage's inputs by outcome: read + resumed = passed + filtered + delayed + dead.",
		}, []string{"stage", "outcome"}),
		lagGauge: prometheus.NewGaugeVec(prometheus.GaugeOpts{
			Name: "tallygate_stage_lag_records",
			Help: "Kafka records that this process has yet to fetch, for each partition that it is assigned.",
		}, []string{"stage", "topic", "partition", "role"}),
	}
	metrics.MustRegister(r.recordCounter, r.lagGauge)
	return r
}

// StageProvider returns a stage as the latest plan defines it, or nil if the plan does not contain it. It returns
// the same pointer until the plan changes, and then closes planChanged.
type StageProvider func(context.Context) (stage *Stage, planChanged <-chan struct{}, err error)

// worker is one process's member of one stage's consumer group. It outlives rebalances.
type worker struct {
	*Runner
	stageID, groupID string
	provider         StageProvider
	log              *slog.Logger
	// store is nil for a stateless stage.
	store *state.Store

	// providedStage is the provider's last result, and stage is its copy from DiscoverDelayTopics. joinedStage is
	// the value that stage had when the worker last joined the group. All three change only between sessions.
	providedStage, stage, joinedStage *Stage
}

// Run runs a stage until ctx is canceled, or provider returns nil or a stage with another ID. Each session starts
// with the latest plan, so the generation that is committed for a partition never decreases.
func (r *Runner) Run(ctx context.Context, provider StageProvider) (err error) {
	stage, _, err := provider(ctx)
	if stage == nil || err != nil {
		return err
	}
	w := &worker{Runner: r, stageID: stage.ID(), groupID: stage.GetGroupID(r.client.Topics), provider: provider}
	w.log = r.log.With("stage", w.stageID)
	group := kafka.Group{Name: w.groupID, ListPartitions: w.listPartitions, Refresh: w.prepareJoin}
	if stage.Stateful {
		if err := r.removeObsoleteStores(stage); err != nil {
			return err
		}
		options := state.Options{Log: r.log, MemoryBytes: r.stateMemoryBytes}
		if w.store, err = state.Open(filepath.Join(r.dataDirectory, stage.ID()), options); err != nil {
			return err
		}
		defer func() { err = errors.Join(err, w.store.Close()) }()
		group.ListWarmPartitions = w.listLocalShards
	}
	if err := r.client.JoinGroup(ctx, group, w.runSessions); !errors.Is(err, errStageRemoved) {
		return err
	}
	return nil
}

// removeObsoleteStores deletes the stores that stage had before it was repartitioned.
func (r *Runner) removeObsoleteStores(stage *Stage) error {
	entries, _ := os.ReadDir(r.dataDirectory) // It may not exist yet.
	for _, entry := range entries {
		name, epoch, _ := strings.Cut(entry.Name(), "-")
		isStore := name == stage.Name && strings.Trim(epoch, "0123456789") == ""
		if isStore && stage.Suffix != "" && entry.Name() != stage.ID() {
			if err := os.RemoveAll(filepath.Join(r.dataDirectory, entry.Name())); err != nil {
				return err
			}
		}
	}
	return nil
}

func (w *worker) prepareJoin(ctx context.Context, group *kafka.Group) error {
	if _, err := w.reloadStage(ctx); err != nil {
		return err
	}
	w.joinedStage = w.stage
	group.Topics, group.StandbyCount = w.stage.listSubscribedTopics(), w.stage.StandbyCount
	return nil
}

// reloadStage sets w.stage from the latest plan, and creates its topics.
func (w *worker) reloadStage(ctx context.Context) (planChanged <-chan struct{}, err error) {
	provided, planChanged, err := w.provider(ctx)
	switch {
	case err != nil:
		return nil, err
	case provided == nil || provided.ID() != w.stageID:
		return nil, errStageRemoved
	case provided == w.providedStage:
		return planChanged, nil
	}
	stage, err := provided.DiscoverDelayTopics(ctx, w.client)
	if err != nil {
		return nil, err
	}
	required := stage.listRequiredTopics(w.client.Topics)
	if err := w.client.EnsureTopics(ctx, required...); err != nil {
		return nil, err
	}
	if err := w.client.ValidateTopicConfig(ctx, required...); err != nil {
		return nil, err
	}
	w.providedStage, w.stage = provided, stage
	return planChanged, nil
}

// runSessions runs one session for each plan, until the group rebalances. Returning nil rejoins the group, which a
// new plan requires only if it invalidates the assignment.
func (w *worker) runSessions(ctx context.Context, membership *kafka.Session) error {
	for ctx.Err() == nil {
		planChanged, err := w.reloadStage(ctx)
		if err != nil || !w.stage.hasSameAssignment(w.joinedStage) {
			return err
		}
		sessionCtx, cancel := WithCancelOnClose(ctx, planChanged)
		err = w.runSession(sessionCtx, membership)
		wasCanceled := sessionCtx.Err() != nil
		cancel()
		switch {
		case w.store != nil && state.IsCorruption(err):
			return w.store.Wipe(err)
		case errors.Is(err, ErrStaleGeneration), errors.Is(err, kafka.ErrLogChanged):
			_ = retry.Sleep(ctx, sessionRestartDelay)
		case errors.Is(err, errRejoin), wasCanceled && err != nil:
			return retry.Sleep(ctx, sessionRestartDelay)
		case !wasCanceled:
			return err
		}
	}
	return nil
}

// WithCancelOnClose returns a copy of parent that is also canceled when signal is closed.
func WithCancelOnClose(parent context.Context, signal <-chan struct{}) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(parent)
	go func() {
		defer cancel()
		select {
		case <-signal:
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

func (w *worker) listPartitions(ctx context.Context) ([]kafka.Partition, error) {
	return w.joinedStage.ListInputPartitions(ctx, w.client)
}

// listLocalShards returns the partitions that have state in the local store.
func (w *worker) listLocalShards() []kafka.Partition {
	return slices.DeleteFunc(w.stage.ListStaticPartitions(), func(partition kafka.Partition) bool {
		shard := w.store.OpenShard(partition.Topic, partition.Index)
		defer shard.Close()
		return shard.GetPosition().Offset == 0
	})
}
