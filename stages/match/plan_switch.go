package match

import (
	"context"
	"math"
	"slices"

	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/stages/frame"
	"tallygate/stages/migration"
	"tallygate/state"
)

// A partition switches plans at the offset of the plan's first barrier, which makes recovery deterministic. It
// consumes no input until the switch is complete.

// planState is stored under prefixPlan.
type planState struct {
	// nextGeneration is 0 unless a switch is in progress.
	generation, nextGeneration int64
	// isSealed means that the last switch exports the state to another topic.
	isSealed bool
	progress migration.Progress
}

// loadPlanState skips the phase index and the cursor that format 1 stored. That index refers to another list of
// phases, so such a switch restarts from its first phase, which at most duplicates output.
func loadPlanState(shard *state.Shard, epoch int64) planState {
	reader := varint.NewReader(shard.Get([]byte{prefixPlan}))
	if !reader.HasMore() {
		return planState{generation: max(epoch, 1)}
	}
	s := planState{generation: reader.ReadVarint(), nextGeneration: reader.ReadVarint(), isSealed: reader.ReadUint8() == 1}
	_, _ = reader.ReadVarint(), reader.ReadBytes()
	if reader.HasMore() {
		s.progress = migration.ReadProgress(&reader)
	}
	return s
}

func (m *Matcher) savePlanState() {
	s, sealedByte := &m.planState, byte(0)
	if s.isSealed {
		sealedByte = 1
	}
	value := append(appendVarints(nil, s.generation, s.nextGeneration), sealedByte, 0, 0) // The zeros are from format 1.
	m.shard.Set([]byte{prefixPlan}, s.progress.Append(value))
}

func (s *planState) isSwitching() bool { return s.nextGeneration != 0 }

// runSwitchStep first drains the due events of each revision that is or becomes live, then runs the phases, and
// finally activates the next plan.
func (m *Matcher) runSwitchStep(ctx context.Context) error {
	next, err := m.fetchPlan(ctx, m.planState.nextGeneration)
	if err != nil {
		return err
	}
	progress := &m.planState.progress
	if !m.isDrained && !progress.IsStarted() {
		m.isDrained = true
		for _, r := range m.rules {
			revision, _ := next.FindRevision(r.ID)
			if (!r.isBackfilling || revision != nil && !revision.Backfilling) && r.processQueue() {
				m.isDrained = false
			}
		}
		return nil
	}
	if m.switchPhases == nil {
		m.switchPhases = m.listSwitchPhases(next)
	}
	if len(m.switchPhases) == 0 || progress.IsComplete() {
		m.planState = planState{generation: m.planState.nextGeneration, isSealed: m.planState.isSealed}
		m.plan, m.rules, m.switchPhases, m.isDrained = nil, nil, nil, false
	} else if err := progress.RunStep(m.switchPhases); err != nil {
		return err
	}
	m.savePlanState()
	return nil
}

// listSwitchPhases depends only on m.plan and next, so it has the same result after a restart.
func (m *Matcher) listSwitchPhases(next *plan.Plan) (phases []migration.Phase) {
	for i, revision := range next.Revisions {
		r, isLoaded := m.rulesByID[revision.ID]
		if !isLoaded {
			r = m.loadRule(next.Rules[i], revision)
		}
		live := m.findLiveRule(revision.Rule)
		isSeeded, isPromoted := revision.Backfilling && !isLoaded && live != nil, r.isBackfilling && !revision.Backfilling
		if isSeeded {
			phases = append(phases, r.listSeedPhases(live)...)
		} else if isPromoted {
			phases = append(phases, r.listHandoverPhases(live)...)
		}
		if team := next.Rules[i].Team; team != r.Team && !revision.Backfilling {
			phases = append(phases, r.newTransferPhase(team))
		}
		if m.planState.isSealed && !isSeeded && !isPromoted {
			phases = append(phases, m.listExportPhases(r, next.Topics.Mapped)...)
		}
	}
	for _, r := range m.rules {
		if revision, _ := next.FindRevision(r.ID); revision != nil {
			continue
		}
		successor := next.FindLiveRevision(r.Name)
		if !r.isBackfilling && (successor == nil || m.rulesByID[successor.ID] == nil) {
			phases = append(phases, r.listRemovalPhases()...)
		}
		phases = append(phases, r.newPhase("delete-state", r.deleteState))
	}
	if m.planState.isSealed {
		phases = append(phases, m.newValueExportPhase("export-closed-cases", 0, []byte{prefixClosedCase}, next.Topics.Mapped))
	}
	return phases
}

func (r *ruleState) newPhase(name string, step migration.Step) migration.Phase {
	return migration.Phase{Name: name, RevisionID: r.ID, Step: step}
}

// newKeyStep returns a step that visits the keys of r that have a value under prefix.
func (r *ruleState) newKeyStep(prefix byte, visit func(*keyState)) migration.Step {
	return func(cursor []byte) []byte { return r.walkKeys(prefix, cursor, r.matcher.StepBudgetBytes, visit) }
}

// In a repartition, each partition of the sealed topic exports its state to the new topic, whose tasks import it.

// The sizes of a storage key before the key's name.
const (
	revisionPrefixBytes   = 5
	closedCasePrefixBytes = 9
)

// newExportStep returns a step that runs export with a writer for target, and flushes the writer.
func (m *Matcher) newExportStep(target kafka.Topic, export func(*frame.Writer, []byte) []byte) migration.Step {
	return func(cursor []byte) []byte {
		writer := frame.NewWriter(target)
		defer writer.Flush(m.output.Outbox)
		return export(writer, cursor)
	}
}

// newValueExportPhase sends each stored value under prefix to the partition of its key.
func (m *Matcher) newValueExportPhase(name string, revisionID uint32, prefix []byte, target kafka.Topic) migration.Phase {
	step := m.newExportStep(target, func(writer *frame.Writer, cursor []byte) []byte {
		return m.shard.Walk(prefix, cursor, m.StepBudgetBytes, func(suffix, value []byte) {
			transfer := frame.StateTransfer{RevisionID: revisionID, StorageKey: slices.Concat(prefix, suffix), Value: value}
			writer.Write(parseKeyName(transfer.StorageKey), transfer.ToEntry())
		})
	})
	return migration.Phase{Name: name, RevisionID: revisionID, Step: step}
}

// parseKeyName returns the name of the key that storageKey belongs to.
func parseKeyName(storageKey []byte) []byte {
	switch storageKey[0] {
	case prefixClosedCase:
		return storageKey[closedCasePrefixBytes:]
	case prefixRow:
		return new(varint.NewReader(storageKey[revisionPrefixBytes:])).ReadBytes()
	}
	return storageKey[revisionPrefixBytes:]
}

func (m *Matcher) listExportPhases(r *ruleState, target kafka.Topic) []migration.Phase {
	exportQueue := func(writer *frame.Writer, cursor []byte) []byte {
		return r.queue.Walk(cursor, m.StepBudgetBytes, func(item state.Item) {
			transfer := frame.StateTransfer{RevisionID: r.ID, SortKey: item.Time, Value: item.Data}
			writer.Write(frame.PeekKey(item.Data), transfer.ToEntry())
		})
	}
	return []migration.Phase{
		m.newValueExportPhase("export-keys", r.ID, r.appendPrefix(nil, prefixKey), target),
		m.newValueExportPhase("export-cases", r.ID, r.appendPrefix(nil, prefixOpenCase), target),
		m.newValueExportPhase("export-rows", r.ID, r.appendPrefix(nil, prefixRow), target),
		m.newValueExportPhase("export-unverifiable", r.ID, r.appendPrefix(nil, prefixUnverifiable), target),
		r.newPhase("export-queue", m.newExportStep(target, exportQueue)),
		r.newPhase("export-watermark", m.newExportStep(target, r.exportUnkeyedState)),
	}
}

// exportUnkeyedState broadcasts the watermark and the truncations, and publishes the remaining verdict counts.
func (r *ruleState) exportUnkeyedState(writer *frame.Writer, _ []byte) []byte {
	storageKey := r.appendPrefix(nil, prefixWatermark)
	writer.Broadcast(frame.StateTransfer{
		RevisionID: r.ID, StorageKey: storageKey, Value: r.shard.Get(storageKey), SortKey: r.watermark.TimeMicros,
	}.ToEntry())
	storageKey = r.appendPrefix(nil, prefixTruncations)
	for _, t := range r.truncations {
		value := t.toEntry().Append(nil)
		writer.Broadcast(frame.StateTransfer{RevisionID: r.ID, StorageKey: storageKey, Value: value}.ToEntry())
	}
	r.flushCounts(math.MaxInt64)
	return nil
}

// isImporting is true from the start of a repartition's new topic until its first plan barrier.
func (m *Matcher) isImporting() bool { return m.planState.generation == m.epoch }

func (m *Matcher) importState(transfer frame.StateTransfer) {
	r, storageKey := m.rulesByID[transfer.RevisionID], transfer.StorageKey
	switch {
	case r == nil:
		if len(storageKey) > 0 && storageKey[0] == prefixClosedCase {
			m.shard.Set(storageKey, transfer.Value)
		}
	case len(storageKey) == 0:
		r.queue.Add(transfer.SortKey, transfer.Value)
	case storageKey[0] == prefixTruncations:
		var entry frame.Entry
		r.shard.SetError(entry.Decode(transfer.Value))
		r.addTruncation(decodeTruncation(&entry), true)
	case storageKey[0] != prefixWatermark:
		r.shard.Set(storageKey, transfer.Value)
	case r.watermark == frame.Watermark{} || transfer.SortKey < r.watermark.TimeMicros:
		// The minimum of the old partitions' watermarks makes no redelivered change late.
		r.decodeWatermark(transfer.Value)
		r.shard.Set(storageKey, transfer.Value)
	}
}

// IsKeyStateTransfer reports whether entry, of frame.KindStateTransfer, has the stored header of key.
func IsKeyStateTransfer(entry *frame.Entry, key string) bool {
	storageKey := entry.GetStateTransfer().StorageKey
	return len(storageKey) > revisionPrefixBytes && storageKey[0] == prefixKey && string(parseKeyName(storageKey)) == key
}
