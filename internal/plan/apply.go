package plan

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"tallygate/internal/config"
)

// newInitialState returns the state of a new installation. Its rules need no backfill, because the filter stage
// starts at the earliest offset.
func newInitialState(topology *config.Topology, now time.Time) State {
	s := State{
		Generation: 1, StateFormat: stateFormat, Version: 1, AppliedGeneration: 1, AcknowledgedGeneration: 1, NextID: 1,
		ChangesPartitionCount: topology.Stages.Filter.Partitions,
		ActivePartitionCount:  topology.Stages.Filter.Partitions,
		Filtered:              Layout{PartitionCount: topology.Stages.Map.Partitions},
		Mapped:                Layout{PartitionCount: topology.Stages.Match.Partitions},
	}
	for _, rule := range topology.Rules {
		s.addRevision(RuleRevision{Rule: rule.Name, CreationTime: now})
	}
	s.recordStartTimes(topology, now)
	s.recordAddedSources(nil, topology.Sources, now)
	return s
}

func (s *State) addRevision(revision RuleRevision) {
	revision.ID, revision.Version = s.NextID, s.Version
	s.Revisions = append(s.Revisions, revision)
	s.NextID += idsPerRule
}

func (s *State) recordStartTimes(topology *config.Topology, now time.Time) {
	startTimes := map[string]time.Time{}
	for _, source := range topology.Sources {
		if source.HasOwnTopic() && source.StartsNow() {
			startTimes[source.Name] = cmp.Or(s.StartTimes[source.Name], now)
		}
	}
	s.StartTimes = startTimes
}

// NewSuccessor returns a deep copy of s with the next generation.
func (s *State) NewSuccessor() (next State) {
	encoded, _ := json.Marshal(s) // Every field of State is representable in JSON.
	_ = json.Unmarshal(encoded, &next)
	next.Generation++
	return next
}

// RebuildRequest forces a backfill of Rules, starting at From, even if their definitions are unchanged.
type RebuildRequest struct {
	Rules []string
	From  time.Time
}

// ApplyTopology returns the state that starts the rollout of topology. p is nil if no plan has been published.
func (p *Plan) ApplyTopology(topology *config.Topology, rebuild RebuildRequest, now time.Time) (State, error) {
	if p == nil {
		return newInitialState(topology, now), nil
	}
	if before, after := p.Topology.Stages.Alert.Partitions, topology.Stages.Alert.Partitions; before != after {
		return State{}, fmt.Errorf("stages.alert.partitions cannot change from %d to %d", before, after)
	}
	next := p.NewSuccessor()
	next.Version++
	next.AppliedGeneration = next.Generation
	next.ChangesPartitionCount = max(next.ChangesPartitionCount, topology.Stages.Filter.Partitions)
	next.recordStartTimes(topology, now)
	next.recordAddedSources(p.Topology.Sources, topology.Sources, now)
	for i, rule := range p.Rules {
		if slices.ContainsFunc(rule.Sides, func(side *Side) bool { return !topology.HasInputsOf(side.Side) }) {
			next.Revisions[i].Frozen = true
		}
	}
	p.startBackfill(&next, topology, rebuild, now)
	return next, nil
}

// startBackfill adds to next a revision of each rule of topology that is new, changed or listed in rebuild.
func (p *Plan) startBackfill(next *State, topology *config.Topology, rebuild RebuildRequest, now time.Time) {
	needsRevision := func(rule *config.Rule) bool {
		old := config.Find(p.Topology.Rules, rule.Name)
		return old == nil || old.GetFingerprint() != rule.GetFingerprint() || slices.Contains(rebuild.Rules, rule.Name)
	}
	// Only one backfill runs at a time, so a new one also restarts the revisions of the one in progress.
	isNewBackfill := slices.ContainsFunc(topology.Rules, needsRevision)
	next.Revisions = slices.DeleteFunc(next.Revisions, func(revision RuleRevision) bool {
		return isNewBackfill && revision.Backfilling || config.Find(topology.Rules, revision.Rule) == nil
	})
	for _, rule := range topology.Rules {
		if needsRevision(rule) || isNewBackfill && p.findNewestRevision(rule.Name).Backfilling {
			sides := p.planSideHistories(rule, slices.Contains(rebuild.Rules, rule.Name))
			next.addRevision(RuleRevision{Rule: rule.Name, Backfilling: true, CreationTime: now, Sides: sides})
		} else {
			next.findNewestRevision(rule.Name).Version = next.Version
		}
	}
	if isNewBackfill {
		if next.Backfill != nil && next.Backfill.From.Before(rebuild.From) {
			rebuild.From = next.Backfill.From
		}
		next.Backfill = &Backfill{Generation: next.Generation, StartTime: now, From: rebuild.From}
	}
	next.clearUnusedBackfill()
}

func (s *State) clearUnusedBackfill() {
	if !slices.ContainsFunc(s.Revisions, func(revision RuleRevision) bool { return revision.Backfilling }) {
		s.Backfill = nil
	}
}

// PromoteRevision makes the newest revision of rule live, and removes the previous one.
func (s *State) PromoteRevision(rule string) {
	s.Revisions = slices.DeleteFunc(s.Revisions, func(r RuleRevision) bool { return r.Rule == rule && !r.Backfilling })
	s.findNewestRevision(rule).Backfilling = false
	s.clearUnusedBackfill()
}

// BeginRepartition assigns stage a new input topic with partitionCount partitions.
func (s *State) BeginRepartition(stage string, partitionCount int) {
	s.Repartition = &Repartition{Stage: stage, From: *s.GetLayout(stage)}
	*s.GetLayout(stage) = Layout{Epoch: s.Generation, PartitionCount: partitionCount}
}

func (p *Plan) GetDesiredPartitionCount(stage string) int {
	if stage == MapStage {
		return p.Topology.Stages.Map.Partitions
	}
	return p.Topology.Stages.Match.Partitions
}

// version1DefaultRetain is how long state format 1 kept the rows of a passing key by default.
const version1DefaultRetain = 30 * 24 * time.Hour

// NeedsUpgrade reports whether the stages' state is still that of format 1, which expired rows without a
// marker and did not index the keys of all mutable rows.
func (s *State) NeedsUpgrade() bool { return s.StateFormat < stateFormat }

// Upgrade returns the state that rebuilds each rule whose format 1 state can be incomplete.
func (p *Plan) Upgrade(now time.Time) (State, error) {
	expiredBefore, err := p.findExpiryTimes(now)
	if err != nil {
		return State{}, err
	}
	var rebuild RebuildRequest
	for _, rule := range p.Topology.Rules {
		needsBackfill := slices.ContainsFunc(rule.Sides, func(side *config.Side) bool {
			return side.NeedsKeyIndex() || side.Source.Purge.IsSet() ||
				side.Source.HasOwnTopic() && !side.Projection.CallsLookup
		})
		if needsBackfill || expiredBefore[rule.Name] > 0 || p.findNewestRevision(rule.Name).Backfilling {
			rebuild.Rules = append(rebuild.Rules, rule.Name)
		}
	}
	next := p.NewSuccessor()
	next.StateFormat = stateFormat
	if len(rebuild.Rules) == 0 {
		return next, nil
	}
	next.AppliedGeneration = next.Generation
	p.startBackfill(&next, p.Topology, rebuild, now)
	for i := range next.Revisions {
		revision := &next.Revisions[i]
		// Snapshot rows would open false cases in a revision in which their counterparts have expired.
		revision.Frozen = revision.Frozen || !revision.Backfilling && expiredBefore[revision.Rule] > 0
		for j := range revision.Sides {
			revision.Sides[j].ExpiredBeforeMicros = expiredBefore[revision.Rule]
		}
	}
	return next, nil
}

// findExpiryTimes returns, by rule, the time before which rows may have expired under any published version.
// It omits the rules whose retain is longer than the installation's age.
func (p *Plan) findExpiryTimes(now time.Time) (map[string]int64, error) {
	expiredBefore := map[string]int64{}
	versions := p.log.ListVersions()
	for _, version := range versions {
		topology, err := p.log.ParseVersion(version.Number)
		if err != nil {
			return nil, err
		}
		for _, rule := range topology.Rules {
			cutoff := now.Add(-cmp.Or(rule.Retain.Duration, version1DefaultRetain))
			if cutoff.After(versions[0].Time) {
				expiredBefore[rule.Name] = max(expiredBefore[rule.Name], cutoff.UnixMicro())
			}
		}
	}
	return expiredBefore, nil
}
