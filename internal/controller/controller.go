// Package controller is the reconcile loop that advances rollouts and repartitions. It stores no state outside the
// plans topic, and publishes each transition by compare-and-set, so a second instance is harmless.
package controller

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
)

// pollInterval applies while the plan has pending work.
const pollInterval = 200 * time.Millisecond

// Run reconciles the plan until ctx ends. Leader election selects one of the processes that call it.
func Run(ctx context.Context, client *topics.Client, plans *plan.Log, log *slog.Logger) error {
	return client.RunAsLeader(ctx, client.Topics.Prefix+"steward", func(ctx context.Context) error {
		statusStore := client.NewStatusStore()
		var r reconciler
		for {
			planChanged := plans.WatchChanges()
			current, err := plans.GetLatest()
			if err != nil {
				return err
			}
			r.cluster = kafkaCluster{client.WithTopics(current.Topics), statusStore}
			r.current, r.next = current, current.NewSuccessor()
			transition, err := r.reconcile(ctx)
			if transition != "" && err == nil {
				if err = plans.PublishState(ctx, r.next, nil); err == nil {
					log.Info(transition, "version", current.Version)
				}
			}
			if err != nil && !errors.Is(err, plan.ErrVersionConflict) {
				return err
			}
			var pollTimer <-chan time.Time
			if len(current.ListPendingWork()) > 0 || len(current.UnusedTopics) > 0 {
				pollTimer = time.After(pollInterval)
			}
			select {
			case <-planChanged:
			case <-pollTimer:
			case <-ctx.Done():
				return nil
			}
		}
	})
}

// reconciler computes next, the successor of current. Its methods that return a transition return a log message if
// next must be published, and "" if no transition is due.
type reconciler struct {
	cluster cluster
	current *plan.Plan
	next    plan.State
	// sealedEpoch is the epoch of the last repartition whose old topic this instance has sealed.
	sealedEpoch int64
}

// reconcile selects the transition. A backfill and a repartition never advance concurrently.
func (r *reconciler) reconcile(ctx context.Context) (transition string, err error) {
	switch {
	case r.current.Repartition != nil:
		return r.completeRepartition(ctx)
	case len(r.current.UnusedTopics) > 0:
		return r.deleteUnusedTopics(ctx)
	case r.current.NeedsUpgrade():
		r.next, err = r.current.Upgrade(time.Now().UTC())
		return "started the upgrade to state format 2", err
	case r.current.AcknowledgedGeneration < r.current.AppliedGeneration:
		return r.acknowledgeGeneration(ctx)
	case r.current.Backfill != nil:
		if transition, err = r.skipDeletedRecords(ctx); transition != "" || err != nil {
			return transition, err
		}
		return r.promoteRevisions(ctx)
	}
	return r.beginRepartition(ctx)
}

type (
	commitMap = map[kafka.Partition]kafka.Commit
	rangeMap  = map[kafka.Partition]kafka.Range
)

// cluster is the reconciler's access to Kafka. The exported methods are those of kafka.Client.
type cluster interface {
	EnsureTopics(context.Context, ...kafka.Topic) error
	ExtendRetention(context.Context, ...kafka.Topic) error
	DeleteTopics(context.Context, ...string) error
	Produce(context.Context, kafka.Outbox) error
	ScanTopic(context.Context, string, func(kafka.Partition, *kafka.Record) error) error
	FetchCommits(context.Context, string, []kafka.Partition) (commitMap, error)
	GetRanges(context.Context, []kafka.Partition) (rangeMap, error)
	GetRetainedRanges(ctx context.Context, partitions []kafka.Partition, start, from time.Time) (rangeMap, time.Time, error)
	GetFirstRecordTime(context.Context, kafka.Partition, kafka.Range) (time.Time, error)

	// fetchAcknowledgedCommits returns nil unless every task of stage has committed under generation or a later one.
	fetchAcknowledgedCommits(ctx context.Context, stage *stages.Stage, generation int64) (commitMap, error)
	isRangeReplaced(context.Context, *stages.OffsetRange) (bool, error)
	listOwnedTopics(context.Context, *stages.Stage) ([]kafka.Topic, error)
	// fetchMatchStatuses returns the statuses by decimal partition index.
	fetchMatchStatuses(context.Context) (map[string]topics.Entry[event.MatchStatus], error)
}

type kafkaCluster struct {
	*topics.Client
	statusStore *topics.Store
}

func (c kafkaCluster) fetchAcknowledgedCommits(ctx context.Context, s *stages.Stage, generation int64) (commitMap, error) {
	return s.FetchAcknowledgedCommits(ctx, c.Client, generation)
}

func (c kafkaCluster) isRangeReplaced(ctx context.Context, offsets *stages.OffsetRange) (bool, error) {
	return stages.IsRangeReplaced(ctx, c.Client, offsets)
}

func (c kafkaCluster) listOwnedTopics(ctx context.Context, stage *stages.Stage) ([]kafka.Topic, error) {
	stage, err := stage.DiscoverDelayTopics(ctx, c.Client)
	if err != nil {
		return nil, err
	}
	return stage.ListOwnedTopics(), nil
}

func (c kafkaCluster) fetchMatchStatuses(ctx context.Context) (map[string]topics.Entry[event.MatchStatus], error) {
	if err := c.statusStore.Refresh(ctx); err != nil {
		return nil, err
	}
	return topics.DecodeEntries[event.MatchStatus](c.statusStore, event.MatchStatusPrefix)
}
