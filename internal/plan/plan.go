package plan

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/stages"
)

// Plan is a State compiled with its topologies. It is immutable and safe to share.
type Plan struct {
	State
	// Topology is the latest published configuration.
	Topology *config.Topology
	// Sources has the runtime form of each of Topology.Sources.
	Sources []*Source
	// Rules has the runtime form of each of State.Revisions, at the same index.
	Rules  []*Rule
	Topics topics.Catalog

	log *Log
}

// compileState builds the plan of s. getTopology returns a published version. If isForBackfill is set, only the
// backfilled sides receive changes.
func compileState(s State, getTopology func(int) (*config.Topology, error), isForBackfill bool) (*Plan, error) {
	latest, err := getTopology(s.Version)
	if err != nil {
		return nil, err
	}
	p := &Plan{State: s, Topology: latest, Topics: NewCatalog(latest)}
	for _, source := range latest.Sources {
		p.Sources = append(p.Sources, &Source{Source: source, SnapshotGeneration: s.SnapshotGenerations[source.Name]})
	}
	topologies := map[int]*config.Topology{s.Version: latest}
	for _, revision := range s.Revisions {
		if topologies[revision.Version] == nil {
			if topologies[revision.Version], err = getTopology(revision.Version); err != nil {
				return nil, err
			}
		}
		definition := config.Find(topologies[revision.Version].Rules, revision.Rule)
		p.Rules = append(p.Rules, p.compileRule(&revision, definition, isForBackfill))
	}
	p.Topics.Changes.PartitionCount = s.ChangesPartitionCount
	p.Topics.Changes.ActivePartitionCount = s.ActivePartitionCount
	p.Topics.Filtered, p.Topics.Mapped = p.GetInputTopic(MapStage, s.Filtered), p.GetInputTopic(MatchStage, s.Mapped)
	return p, nil
}

func (p *Plan) GetInputTopic(stage string, layout Layout) kafka.Topic {
	initial := NewCatalog(p.Topology)
	topic := initial.Mapped
	if stage == MapStage {
		topic = initial.Filtered
	}
	topic.Name, topic.PartitionCount = topic.Name+layout.GetSuffix(), layout.PartitionCount
	return topic
}

// GetSuffix returns the suffix of the layout's topic, consumer group and state directory.
func (l Layout) GetSuffix() string {
	if l.Epoch == 0 {
		return ""
	}
	return fmt.Sprint("-", l.Epoch)
}

// FetchGeneration returns the plan of generation, which may be later than p.
func (p *Plan) FetchGeneration(ctx context.Context, generation int64) (*Plan, error) {
	if generation == p.Generation {
		return p, nil
	}
	return p.log.FetchGeneration(ctx, generation)
}

// CompileForBackfill returns a variant of p in which only the backfilled sides receive changes.
func (p *Plan) CompileForBackfill() (*Plan, error) {
	return compileState(p.State, p.log.ParseVersion, true)
}

// FindRevision returns the revision with id and its compiled rule, or nil.
func (p *Plan) FindRevision(id uint32) (*RuleRevision, *Rule) {
	if i := slices.IndexFunc(p.Revisions, func(revision RuleRevision) bool { return revision.ID == id }); i >= 0 {
		return &p.Revisions[i], p.Rules[i]
	}
	return nil, nil
}

// GetControl returns the operator's control of stage, with Paused also set while downstreamStage is repartitioned.
func (p *Plan) GetControl(stage, downstreamStage string) stages.Control {
	control := p.Controls[stage]
	control.Paused = control.Paused || p.IsRepartitioning(downstreamStage)
	return control
}

// GetInputTopicName returns the topic that carries the changes of source.
func (p *Plan) GetInputTopicName(source *config.Source) string {
	if source.HasOwnTopic() {
		return source.Topic
	}
	return p.Topics.Changes.Name
}

// ListInputs maps each topic that a side consumes to the earliest start time of its sources, which may be zero.
func (p *Plan) ListInputs() map[string]time.Time {
	inputs := map[string]time.Time{}
	for _, source := range p.Sources {
		topic, startTime := p.GetInputTopicName(source.Source), p.StartTimes[source.Name]
		earliest, isShared := inputs[topic]
		if len(source.Sides) > 0 && (!isShared || startTime.Before(earliest)) {
			inputs[topic] = startTime
		}
	}
	return inputs
}

// idsPerRule is the number of IDs that a revision reserves: one for the rule, and one for each side.
const idsPerRule = 1 + config.MaxSides

// Source is a configured source with the sides that consume it under a plan.
type Source struct {
	*config.Source
	// Sides can belong to several revisions of one rule. An inherited side is listed once.
	Sides []*Side
	// SnapshotGeneration is the generation of the last plan that requested a new snapshot of the source, or 0.
	SnapshotGeneration int64
}

// Rule is one revision of a configured rule.
type Rule struct {
	*config.Rule
	// ID identifies the revision in stored records.
	ID uint32
	// Team is the owner in the latest topology, whichever version defined this revision.
	Team  string
	Sides []*Side
}

// Side is a configured side within one revision of its rule.
type Side struct {
	*config.Side
	// ID identifies the side in stored records.
	ID     uint32
	Rule   *Rule
	Source *Source
	// CanReread is set if the rows of a key can be queried from the source's database.
	CanReread bool
	// Backfilling is set until the side's revision becomes live.
	Backfilling bool
}

// IsInherited reports whether the side shares its ID with a side of an earlier revision.
func (s *Side) IsInherited() bool { return s.ID < s.Rule.ID }

// GetWatermarkID returns the ID of the watermark that the side waits for. A side with lookups has its own, so
// that its retries delay no other rule.
func (s *Side) GetWatermarkID() uint32 {
	if s.Projection.CallsLookup {
		return s.ID
	}
	return s.Source.ID
}

// CanReread reports whether the rows of a key can be queried for every side.
func (r *Rule) CanReread() bool {
	return !slices.ContainsFunc(r.Sides, func(side *Side) bool { return !side.CanReread })
}

// compileRule attaches each side that receives changes to its source in p.Sources.
func (p *Plan) compileRule(revision *RuleRevision, definition *config.Rule, isForBackfill bool) *Rule {
	rule := &Rule{Rule: definition, ID: revision.ID, Team: config.Find(p.Topology.Rules, definition.Name).Team}
	for i, configured := range definition.Sides {
		side := &Side{
			Side:        configured,
			ID:          cmp.Or(revision.GetSideHistory(i).InheritedID, rule.ID+1+uint32(i)),
			Rule:        rule,
			Source:      &Source{Source: configured.Source},
			CanReread:   configured.CanReread && len(p.Topology.Databases) > 0,
			Backfilling: revision.Backfilling,
		}
		rule.Sides = append(rule.Sides, side)
		isBackfilled := revision.Backfilling && (len(revision.Sides) == 0 || revision.Sides[i].Backfilled)
		if revision.Frozen || isForBackfill && !isBackfilled {
			continue
		}
		side.Source = config.Find(p.Sources, configured.Source.Name)
		if !slices.ContainsFunc(side.Source.Sides, func(other *Side) bool { return other.ID == side.ID }) {
			side.Source.Sides = append(side.Source.Sides, side)
		}
	}
	return rule
}

// FindRule returns the newest revision of the rule called name, or nil.
func (p *Plan) FindRule(name string) *Rule {
	for _, rule := range slices.Backward(p.Rules) {
		if rule.Name == name {
			return rule
		}
	}
	return nil
}

// ListNewestRules returns the newest revision of each rule, in the topology's order.
func (p *Plan) ListNewestRules() []*Rule {
	rules := make([]*Rule, len(p.Topology.Rules))
	for i, rule := range p.Topology.Rules {
		rules[i] = p.FindRule(rule.Name)
	}
	return rules
}
