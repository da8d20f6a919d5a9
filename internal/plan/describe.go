package plan

import (
	"fmt"
	"slices"
	"time"

	"tallygate/internal/config"
)

// Step is one action of an apply, as it is shown to the user.
type Step struct {
	// Kind is rule, source, stage or topics.
	Kind   string `json:"kind"`
	Name   string `json:"name"`
	Action string `json:"does"`
}

// DescribeApply lists the steps from p, which may be nil, to next, the result of ApplyTopology for topology.
func (p *Plan) DescribeApply(topology *config.Topology, next State) (steps []Step) {
	addStep := func(kind, name, format string, args ...any) {
		steps = append(steps, Step{kind, name, fmt.Sprintf(format, args...)})
	}
	old := new(config.Topology)
	if p != nil {
		old = p.Topology
	}
	for _, source := range topology.Sources {
		previous := config.Find(old.Sources, source.Name)
		isNewOrigin := previous == nil || previous.GetOrigin() != source.GetOrigin()
		switch {
		case isNewOrigin && source.IsCaptured() && !source.StartsNow():
			addStep("source", source.Name, "take a snapshot of %s, and capture its changes", source.Table)
		case previous == nil:
			addStep("source", source.Name, "add")
		case previous.GetFingerprint() != source.GetFingerprint():
			addStep("source", source.Name, "change")
		}
	}
	for _, rule := range topology.Rules {
		switch {
		case p == nil:
			addStep("rule", rule.Name, "add")
		case config.Find(old.Rules, rule.Name) == nil:
			addStep("rule", rule.Name, "add, and build from the retained topics")
		case next.findNewestRevision(rule.Name).ID >= p.NextID:
			addStep("rule", rule.Name, "%s", next.describeRebuild(rule.Name))
		}
	}
	for _, rule := range old.Rules {
		if config.Find(topology.Rules, rule.Name) == nil {
			addStep("rule", rule.Name, "remove: close its cases and free its state")
		}
	}
	for _, source := range old.Sources {
		if config.Find(topology.Sources, source.Name) == nil {
			addStep("source", source.Name, "remove")
		}
	}
	for _, stage := range []struct {
		name, effect  string
		before, after int
	}{
		{"filter", "new changes are repartitioned", old.Stages.Filter.Partitions, topology.Stages.Filter.Partitions},
		{MapStage, "its state moves to a new topic", old.Stages.Map.Partitions, topology.Stages.Map.Partitions},
		{MatchStage, "its state moves to a new topic", old.Stages.Match.Partitions, topology.Stages.Match.Partitions},
	} {
		if p == nil {
			addStep("stage", stage.name, "create its topic with %d partitions", stage.after)
		} else if stage.before != stage.after {
			addStep("stage", stage.name, "from %d to %d partitions; %s", stage.before, stage.after, stage.effect)
		}
	}
	if before, after := getRetention(old), getRetention(topology); p != nil && after > before {
		addStep("topics", "staged", "increase retention from %s to %s",
			config.Duration{Duration: before}, config.Duration{Duration: after})
	}
	return steps
}

func (s *State) describeRebuild(rule string) string {
	input, interimState := "its stored rows", "the current revision stays live until then"
	if slices.ContainsFunc(s.findNewestRevision(rule).Sides, func(h SideHistory) bool { return h.Backfilled }) {
		input = "the retained topics"
	}
	if slices.ContainsFunc(s.Revisions, func(r RuleRevision) bool { return r.Rule == rule && r.Frozen }) {
		interimState = "its verdicts are paused until then, because a source or lookup changes"
	}
	return fmt.Sprintf("rebuild from %s, and take over; %s", input, interimState)
}

// ListPendingWork describes the unfinished steps of the rollout. It is empty if the rollout is complete.
func (p *Plan) ListPendingWork() (work []string) {
	if p.NeedsUpgrade() {
		work = append(work, "the state is to be upgraded from format 1")
	}
	if p.AcknowledgedGeneration < p.AppliedGeneration {
		work = append(work, fmt.Sprintf("the filter stage is switching to version %d", p.Version))
	}
	for i, revision := range p.Revisions {
		if revision.Backfilling {
			work = append(work, describeBackfill(&revision, p.Rules[i]))
		}
	}
	for _, stage := range []string{MapStage, MatchStage} {
		current, desired := p.GetLayout(stage).PartitionCount, p.GetDesiredPartitionCount(stage)
		if p.IsRepartitioning(stage) {
			previous := p.Repartition.From.PartitionCount
			work = append(work, fmt.Sprintf("%s is moving from %d to %d partitions", stage, previous, current))
		}
		if current != desired {
			work = append(work, fmt.Sprintf("%s is to move from %d to %d partitions", stage, current, desired))
		}
	}
	return work
}

// describeBackfill names the snapshots that revision waits for, and the rows that it will be missing.
func describeBackfill(revision *RuleRevision, rule *Rule) string {
	text := "rule " + revision.Rule + " is being built"
	for i, history := range revision.Sides {
		if history.SnapshotGeneration != 0 {
			text += ", with a new snapshot of " + rule.Sides[i].Source.Name
		} else if history.MissingBeforeMicros > 0 {
			missingBefore := time.UnixMicro(history.MissingBeforeMicros).UTC().Format(time.RFC3339)
			text += ", and side " + rule.Sides[i].Name + " lacks changes from before " + missingBefore
		}
	}
	return text
}
