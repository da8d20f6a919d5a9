package plan

import (
	"slices"
	"time"

	"tallygate/internal/config"
)

// SideHistory records how a side of a revision obtains the rows that predate the revision: from the previous
// revision's state, from the retained topics, or from a new snapshot.
type SideHistory struct {
	// InheritedID is the ID of the previous revision's side that has the same row logic, or 0. Both sides use that
	// ID, and therefore share one stream of changes and the map stage's index of row keys.
	InheritedID uint32 `json:"inherited_id,omitempty"`
	// Backfilled is set if the backfill reprocesses the side's topic.
	Backfilled bool `json:"replayed,omitempty"`
	// EarliestTimeMicros is the time before which that topic retains no change, or 0 if it is complete.
	EarliestTimeMicros int64 `json:"replay_horizon,omitempty"`
	// StartOffsets maps a partition index to its first backfilled offset. It is set only with EarliestTimeMicros.
	StartOffsets map[int32]int64 `json:"start_offsets,omitempty"`
	// SnapshotGeneration identifies the snapshot that the backfill waits for, or is 0. See State.SnapshotGenerations.
	SnapshotGeneration int64 `json:"snapshot_serial,omitempty"`
	// ExpiredBeforeMicros is the time before which rows may have expired from the inherited state, or 0.
	ExpiredBeforeMicros int64 `json:"expired_before,omitempty"`
	// MissingBeforeMicros is the time before which rows may be absent from state, topics and snapshot alike, or 0.
	MissingBeforeMicros int64 `json:"missing_before,omitempty"`
}

// IsUpgrade reports whether the side is seeded from format 1 state, in which rows can have expired.
func (h SideHistory) IsUpgrade() bool { return h.ExpiredBeforeMicros > 0 }

// GetSideHistory returns the zero value if the revision has consumed its sources from their start.
func (r *RuleRevision) GetSideHistory(sideIndex int) SideHistory {
	if sideIndex >= len(r.Sides) {
		return SideHistory{}
	}
	return r.Sides[sideIndex]
}

// findEquivalentSide returns the side of revision that has the same row logic as side, with its history; or nil.
func (p *Plan) findEquivalentSide(revision *RuleRevision, side *config.Side) (*Side, SideHistory) {
	if revision == nil {
		return nil, SideHistory{}
	}
	_, rule := p.FindRevision(revision.ID)
	for i, other := range rule.Sides {
		if other.GetRowFingerprint() == side.GetRowFingerprint() {
			return other, revision.GetSideHistory(i)
		}
	}
	return nil, SideHistory{}
}

// planSideHistories decides how a new revision of rule obtains its rows. isForced also backfills inherited sides.
func (p *Plan) planSideHistories(rule *config.Rule, isForced bool) (histories []SideHistory) {
	live, newest := p.FindLiveRevision(rule.Name), p.findNewestRevision(rule.Name)
	for _, side := range rule.Sides {
		history := SideHistory{Backfilled: true}
		liveSide, liveHistory := p.findEquivalentSide(live, side)
		_, pendingHistory := p.findEquivalentSide(newest, side)
		switch {
		case isForced && side.Projection.CallsLookup:
			// The backfill repeats the lookups, which can return other rows, so nothing is inherited.
		case newest != live && pendingHistory.InheritedID != 0:
			// The side kept receiving changes during the backfill that this one replaces.
			history = pendingHistory
			history.Backfilled, history.SnapshotGeneration = history.Backfilled || isForced, 0
		case liveSide != nil && !live.Frozen:
			history.InheritedID, history.Backfilled = liveSide.ID, isForced
			history.MissingBeforeMicros = liveHistory.MissingBeforeMicros
		}
		histories = append(histories, history)
	}
	return histories
}

// ApplyEarliestTimes records in next which rows each backfilled side is missing, given
// next.Backfill.EarliestTimesMicros, and requests a snapshot of each table that can restore them. next must have the
// same revisions as p.
func (p *Plan) ApplyEarliestTimes(next *State) {
	for i, revision := range next.Revisions {
		for j := range revision.Sides {
			if revision.Backfilling && revision.Sides[j].Backfilled {
				p.applyEarliestTime(next, p.Rules[i].Sides[j], &revision.Sides[j])
			}
		}
	}
}

func (p *Plan) applyEarliestTime(next *State, side *Side, history *SideHistory) {
	source := side.Source.Source
	history.EarliestTimeMicros = next.Backfill.EarliestTimesMicros[p.GetInputTopicName(source)]
	// A file or table that was added after the earliest retained record is complete. One that supports snapshots
	// still takes one, because that costs only time.
	isAddedLater := p.AddedTimes[getSourceKey(source)].UnixMicro() > history.EarliestTimeMicros
	if isAddedLater && !source.HasOwnTopic() && !side.CanSnapshot {
		history.EarliestTimeMicros = 0
	}
	if source.HasOwnTopic() && history.EarliestTimeMicros > 0 {
		history.StartOffsets = next.Backfill.listStartOffsets(source.Topic)
	}
	missingBeforeMicros := history.EarliestTimeMicros
	if history.InheritedID != 0 {
		missingBeforeMicros = min(missingBeforeMicros, history.ExpiredBeforeMicros)
	}
	if !side.CanSnapshot {
		history.MissingBeforeMicros = max(history.MissingBeforeMicros, missingBeforeMicros)
	} else if history.SnapshotGeneration == 0 && max(missingBeforeMicros, history.ExpiredBeforeMicros) > 0 {
		if next.SnapshotGenerations == nil {
			next.SnapshotGenerations = map[string]int64{}
		}
		next.SnapshotGenerations[source.Name], history.SnapshotGeneration = next.Generation, next.Generation
	}
}

func (b *Backfill) listStartOffsets(topic string) (offsets map[int32]int64) {
	for _, offsetRange := range b.Ranges {
		if offsetRange.Topic == topic {
			if offsets == nil {
				offsets = map[int32]int64{}
			}
			offsets[offsetRange.Index] = offsetRange.From
		}
	}
	return offsets
}

func getSourceKey(source *config.Source) string { return source.Name + "/" + source.GetOrigin() }

// recordAddedSources never deletes an entry, because the records of a removed source stay in the changes topic.
func (s *State) recordAddedSources(previous, current []*config.Source, now time.Time) {
	if s.AddedTimes == nil {
		s.AddedTimes = map[string]time.Time{}
	}
	for _, source := range current {
		key := getSourceKey(source)
		wasPublished := slices.ContainsFunc(previous, func(old *config.Source) bool { return getSourceKey(old) == key })
		if _, isRecorded := s.AddedTimes[key]; !isRecorded && !wasPublished {
			s.AddedTimes[key] = now
		}
	}
}
