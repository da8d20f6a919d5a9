// Package plan holds the configuration that all processes run: a published topology and the progress of its rollout.
//
// The plans topic is a compare-and-set log of States. A record is accepted only if its generation is one above the
// last accepted one, so the second of two concurrent writers detects the conflict.
//
// Each arrow of a rollout is a new State:
//
//	rule edit     applied ─▶ acknowledged by the filter stage, backfill starts ─▶ backfill complete, revision live
//	repartition   applied ─▶ writers paused, old topic sealed, state transferred ─▶ new topic live
package plan

import (
	"slices"
	"time"

	"tallygate/stages"
)

const stateFormat = 2

// State is one record of the plan log.
type State struct {
	Generation int64 `json:"serial"`
	// StateFormat is the format version of the stages' keyed state. 0 means 1.
	StateFormat int `json:"state_format,omitempty"`
	// Version is the number of the published topology.
	Version int `json:"version"`
	// AppliedGeneration is the generation that published Version or requested the latest rebuild.
	AppliedGeneration int64 `json:"applied"`
	// AcknowledgedGeneration is the latest AppliedGeneration that every filter partition has committed.
	AcknowledgedGeneration int64 `json:"settled"`

	// Revisions are sorted by ID.
	Revisions []RuleRevision `json:"editions"`
	// NextID is greater than every ID that was ever assigned.
	NextID   uint32    `json:"next_id"`
	Backfill *Backfill `json:"build,omitempty"`
	// StartTimes maps the name of each source with `start: now` to the time at which it was added.
	StartTimes map[string]time.Time `json:"starts,omitempty"`
	// AddedTimes maps getSourceKey to the time at which the source was published. It omits sources from format 1.
	AddedTimes map[string]time.Time `json:"added,omitempty"`
	// SnapshotGenerations maps a source name to the latest generation that requested a snapshot of it.
	SnapshotGenerations map[string]int64 `json:"snapshots,omitempty"`

	// ChangesPartitionCount is the partition count of the changes topic, which can only grow.
	ChangesPartitionCount int `json:"changes"`
	// ActivePartitionCount is how many of those partitions are written to. It never exceeds the number that the
	// filter stage is known to consume.
	ActivePartitionCount int          `json:"spread"`
	Filtered             Layout       `json:"filtered"`
	Mapped               Layout       `json:"mapped"`
	Repartition          *Repartition `json:"move,omitempty"`
	// UnusedTopics are pending deletion.
	UnusedTopics []string `json:"unused,omitempty"`

	// Controls maps a stage name to its pause flag and rate limit.
	Controls map[string]stages.Control `json:"controls,omitempty"`
}

// RuleRevision is one definition of a rule's logic. Its state is stored under its own ID, so revisions share none.
type RuleRevision struct {
	Rule string `json:"rule"`
	ID   uint32 `json:"id"`
	// Version is the latest topology version that contains this definition.
	Version int `json:"version"`
	// Backfilling is set until the revision is promoted. A rule has at most one backfilling and one live revision.
	Backfilling bool `json:"building,omitempty"`
	// Frozen marks a superseded revision whose sources have changed. It keeps its cases and receives no changes.
	Frozen       bool      `json:"frozen,omitempty"`
	CreationTime time.Time `json:"created,omitzero"`
	// Sides is empty unless the revision had a backfill.
	Sides []SideHistory `json:"sides,omitempty"`
}

// Backfill reprocesses the retained records for the revisions that are Backfilling.
type Backfill struct {
	Generation int64     `json:"serial"`
	StartTime  time.Time `json:"began"`
	// From is the earliest record time to process. Zero selects all retained records.
	From time.Time `json:"from,omitzero"`

	// Ranges is set once Generation is acknowledged. The filter stage sends the new revisions every later record.
	Ranges []stages.OffsetRange `json:"spans,omitempty"`
	// EarliestTimesMicros maps a topic to the time before which Ranges has none of its records.
	EarliestTimesMicros map[string]int64 `json:"horizons,omitempty"`
}

// RecordEarliestTime records that Ranges has no record of topic from before earliest. A zero time is ignored.
func (b *Backfill) RecordEarliestTime(topic string, earliest time.Time) {
	if b.EarliestTimesMicros == nil {
		b.EarliestTimesMicros = map[string]int64{}
	}
	if !earliest.IsZero() {
		b.EarliestTimesMicros[topic] = max(b.EarliestTimesMicros[topic], earliest.UnixMicro())
	}
}

// Layout identifies the input topic of a stateful stage. Each repartition creates a new topic.
type Layout struct {
	// Epoch is the generation that began the repartition to this topic, or 0 for the initial topic.
	Epoch          int64 `json:"epoch,omitempty"`
	PartitionCount int   `json:"partitions"`
}

// The stages that can be repartitioned.
const (
	MapStage   = "map"
	MatchStage = "match"
)

// Repartition is a transfer of Stage's state from the layout From. The upstream stages are paused during it.
type Repartition struct {
	Stage string `json:"stage"`
	From  Layout `json:"from"`
}

// FindLiveRevision returns the revision of rule that produces its verdicts, or nil.
func (s *State) FindLiveRevision(rule string) *RuleRevision {
	for i, revision := range s.Revisions {
		if revision.Rule == rule && !revision.Backfilling {
			return &s.Revisions[i]
		}
	}
	return nil
}

func (s *State) findNewestRevision(rule string) *RuleRevision {
	for i, revision := range slices.Backward(s.Revisions) {
		if revision.Rule == rule {
			return &s.Revisions[i]
		}
	}
	return nil
}

func (s *State) IsRepartitioning(stage string) bool {
	return s.Repartition != nil && s.Repartition.Stage == stage
}

// GetConsumedLayout returns the layout that stage consumes, which during a repartition is the old one.
func (s *State) GetConsumedLayout(stage string) Layout {
	if s.IsRepartitioning(stage) {
		return s.Repartition.From
	}
	return *s.GetLayout(stage)
}

// GetLayout returns the layout of stage, which is MapStage or MatchStage.
func (s *State) GetLayout(stage string) *Layout {
	if stage == MapStage {
		return &s.Filtered
	}
	return &s.Mapped
}
