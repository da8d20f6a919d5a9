package controller

import (
	"context"
	"log/slog"

	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
	"tallygate/stages/mapper"
	"tallygate/stages/match"
)

// The stages that this file constructs are used only for their topics and group IDs, so they have no database.

// beginRepartition is due if a stage's partition count differs from the topology's. It starts one at a time.
func (r *reconciler) beginRepartition(ctx context.Context) (transition string, err error) {
	for _, name := range []string{plan.MapStage, plan.MatchStage} {
		if count := r.current.GetDesiredPartitionCount(name); count != r.current.GetLayout(name).PartitionCount {
			r.next.BeginRepartition(name, count)
			newTopic := r.current.GetInputTopic(name, *r.next.GetLayout(name))
			return "started repartitioning stage " + name, r.cluster.EnsureTopics(ctx, newTopic)
		}
	}
	return "", nil
}

// areAcknowledged reports whether every task of stageList has committed under generation or a later one.
func (r *reconciler) areAcknowledged(ctx context.Context, generation int64, stageList ...*stages.Stage) (bool, error) {
	for _, stage := range stageList {
		if commits, err := r.cluster.fetchAcknowledgedCommits(ctx, stage, generation); commits == nil || err != nil {
			return false, err
		}
	}
	return true, nil
}

// completeRepartition seals the old topic when its producers have paused. The transition, which resumes them, is due
// when every partition has exported its state.
func (r *reconciler) completeRepartition(ctx context.Context) (transition string, err error) {
	target := mapper.NewStage(r.current, nil)
	producers := []*stages.Stage{filter.NewStage(r.current), target} // Rows with lookups return to the map stage's input.
	if !r.current.IsRepartitioning(plan.MapStage) {
		producers = []*stages.Stage{target, mapper.NewRereadStage(r.current, nil, nil, slog.Default())}
		target = match.NewStage(r.current)
	}
	epoch := r.current.GetLayout(target.Name).Epoch
	if r.sealedEpoch != epoch {
		if arePaused, err := r.areAcknowledged(ctx, epoch, producers...); !arePaused {
			return "", err
		}
		writer, outbox := frame.NewWriter(target.Inputs[0]), kafka.Outbox{}
		writer.BroadcastSeal(epoch)
		writer.Flush(outbox)
		if err := r.cluster.Produce(ctx, outbox); err != nil {
			return "", err
		}
		r.sealedEpoch = epoch
	}
	commits, err := r.cluster.fetchAcknowledgedCommits(ctx, target, epoch)
	if commits == nil || err != nil {
		return "", err
	}
	for _, commit := range commits {
		if _, metadata := stages.ReadCommitMetadata(commit); metadata != stages.MetadataStateExported {
			return "", nil
		}
	}
	oldTopics, err := r.cluster.listOwnedTopics(ctx, target)
	for _, topic := range oldTopics {
		r.next.UnusedTopics = append(r.next.UnusedTopics, topic.Name)
	}
	r.next.Repartition = nil
	return "finished repartitioning stage " + target.Name, err
}

// deleteUnusedTopics is due when the map and match stages run a plan in which their repartitions are complete.
func (r *reconciler) deleteUnusedTopics(ctx context.Context) (transition string, err error) {
	for _, stage := range []*stages.Stage{mapper.NewStage(r.current, nil), match.NewStage(r.current)} {
		if isAcknowledged, err := r.areAcknowledged(ctx, r.current.GetLayout(stage.Name).Epoch+1, stage); !isAcknowledged {
			return "", err
		}
	}
	r.next.UnusedTopics = nil
	return "the old topics are deleted", r.cluster.DeleteTopics(ctx, r.current.UnusedTopics...)
}
