package simulation

import (
	"maps"
	"slices"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/dryrun"
	"tallygate/stages/frame"
)

// This file does for a faultyCluster what package controller and the runner do on Kafka.

func (c *faultyCluster) updatePlan(update func(*plan.State)) {
	require.NoError(c.tb, c.plans.UpdateState(c.tb.Context(), update))
	c.restartWithLatestPlan()
}

func (c *faultyCluster) applyTopology(text string, rebuild plan.RebuildRequest) {
	topology := parseTopology(c.tb, text)
	_, err := c.plans.PublishTopology(c.tb.Context(), c.plan.Version, topology, rebuild, "test", plan.OriginApply)
	require.NoError(c.tb, err)
	c.restartWithLatestPlan()
}

func (c *faultyCluster) beginRandomRepartition(maxPartitionCount int) {
	stage := []string{plan.MapStage, plan.MatchStage}[c.random.IntN(2)]
	c.updatePlan(func(state *plan.State) { state.BeginRepartition(stage, 1+c.random.IntN(maxPartitionCount)) })
}

func (c *faultyCluster) restartWithLatestPlan() {
	var err error
	c.plan, err = c.plans.GetLatest()
	require.NoError(c.tb, err)
	allStages := c.listStages()
	if len(c.workers) < len(allStages) {
		backfillWorker := new(dryrun.Worker)
		c.workers, c.disks[backfillWorker] = append(c.workers, backfillWorker), c.disks[c.workers[filterWorker]]
	}
	c.workers = c.workers[:len(allStages)]
	if c.plan.IsRepartitioning(plan.MapStage) { // The runner discovers the delay topics, and drains them at once.
		allStages[mapWorker].RetryDelays = make([]time.Duration, len(c.plan.Topology.Stages.Map.Retries))
	}
	for i, worker := range c.workers {
		worker.Stage = allStages[i]
		commits := c.getCommits(worker)
		for _, offsets := range worker.Stage.OffsetRanges { // The runner starts at the beginning of each range.
			commits[offsets.Partition] = kafka.Commit{Offset: max(offsets.From, commits[offsets.Partition].Offset)}
		}
		c.crashWorker(worker)
	}
}

// reconcilePlan publishes the next plan if its precondition holds. It reports whether the plan had pending work.
func (c *faultyCluster) reconcilePlan() (hasPendingWork bool) {
	switch {
	case c.plan.Repartition != nil:
		c.advanceRepartition()
	case c.plan.AcknowledgedGeneration < c.plan.AppliedGeneration:
		c.updatePlan(c.acknowledgeGeneration)
	case c.plan.Backfill != nil:
		if c.isBackfillComplete() {
			c.updatePlan(func(state *plan.State) { state.PromoteRevision("rule") })
		}
	default:
		return false
	}
	return true
}

func (c *faultyCluster) acknowledgeGeneration(state *plan.State) {
	state.AcknowledgedGeneration = c.plan.AppliedGeneration
	if c.plan.Backfill == nil || c.plan.Backfill.Ranges != nil {
		return
	}
	commits := c.getCommits(c.workers[filterWorker])
	for i := range c.plan.ChangesPartitionCount {
		partition := c.plan.Topics.Changes.Partition(i)
		state.Backfill.Ranges = append(state.Backfill.Ranges, stages.OffsetRange{
			Partition: partition, From: c.broker.GetLog(partition).StartOffset, Until: commits[partition].Offset,
		})
	}
	state.Backfill.StartTime = c.now
	for _, source := range c.plan.Sources {
		state.Backfill.RecordEarliestTime(c.plan.GetInputTopicName(source.Source), c.earliestRetainedTime)
	}
	c.plan.ApplyEarliestTimes(state)
}

func (c *faultyCluster) isBackfillComplete() bool {
	newestID := c.plan.Revisions[len(c.plan.Revisions)-1].ID
	for i := range c.workers[matchWorker].Tasks {
		if !slices.Contains(c.getMatcher(i).GetStatus().BackfilledRevisionIDs, newestID) {
			return false
		}
	}
	return true
}

func (c *faultyCluster) advanceRepartition() {
	repartition := c.plan.Repartition
	oldTopic, epoch := c.plan.GetInputTopic(repartition.Stage, repartition.From), c.plan.GetLayout(repartition.Stage).Epoch
	if c.sealedEpoch != epoch || c.random.IntN(20) == 0 { // A restarted controller seals the topic again.
		writer, outbox := frame.NewWriter(oldTopic), kafka.Outbox{}
		writer.BroadcastSeal(epoch)
		writer.Flush(outbox)
		c.broker.WriteRecords(outbox)
		c.sealedEpoch = epoch
	}
	for _, worker := range c.workers { // The runner commits at least once a second.
		for _, task := range worker.Tasks {
			if c.random.IntN(2) == 0 {
				maps.Copy(c.getCommits(worker), task.GetCommits())
			}
		}
	}
	commits := c.commitsByGroup[repartition.Stage+repartition.From.GetSuffix()]
	for i := range oldTopic.PartitionCount {
		if _, metadata := stages.ReadCommitMetadata(commits[oldTopic.Partition(i)]); metadata != stages.MetadataStateExported {
			return
		}
	}
	c.updatePlan(func(state *plan.State) { state.Repartition = nil })
}
