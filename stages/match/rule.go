package match

import (
	"encoding/binary"
	"maps"
	"math"
	"slices"
	"sync"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/stages/frame"
	"tallygate/state"
)

// ruleState is the state of one rule revision in one partition.
type ruleState struct {
	*plan.Rule
	matcher *Matcher
	shard   *state.Shard

	graceMicros, retainMicros int64
	// A revision publishes no cases or counts while isBackfilling.
	canReread, isBackfilling, isFrozen bool
	// missingBeforeMicros is the maximum MissingBeforeMicros of histories.
	creationMicros, missingBeforeMicros int64
	// histories and fieldNames are indexed by side. Encoded rows refer to fieldNames by index, so their order is stored.
	histories      []plan.SideHistory
	fieldNames     [][]string
	getFingerprint func() string

	// watermark is the minimum of the sides' watermarks. It is stored together with gaps.
	watermark        frame.Watermark
	gaps             []snapshotGap
	isWatermarkDirty bool

	// queue has the changes and timers that have not been processed.
	queue *state.Queue
	// All timestamps before processedMicros are processed, and queue is empty before drainedSortKey. Neither is stored.
	processedMicros, drainedSortKey int64
	truncations                     []*truncation

	// countsByMinute has the minutes that are not complete, by start time.
	countsByMinute    map[int64]*event.VerdictCounts
	areCountsDirty    bool
	unverifiableCount int64

	// key is the currently loaded key, whose buffers are reused. scope evaluates the checks on it.
	key   keyState
	scope expr.Scope
}

// snapshotGap is an interval in which a snapshot left a source's rows incomplete. Events in it take effect at its end.
type snapshotGap struct{ startMicros, endMicros int64 }

func (m *Matcher) loadRule(rule *plan.Rule, revision plan.RuleRevision) *ruleState {
	r := &ruleState{
		Rule: rule, matcher: m, shard: m.shard,
		graceMicros: rule.Grace.Microseconds(), retainMicros: rule.Retain.Microseconds(),
		canReread: rule.CanReread(), isBackfilling: revision.Backfilling, isFrozen: revision.Frozen,
		creationMicros: revision.CreationTime.UnixMicro(), getFingerprint: sync.OnceValue(rule.GetFingerprint),
	}
	for i, side := range rule.Sides {
		r.histories = append(r.histories, revision.GetSideHistory(i))
		names := slices.Concat(config.ListNames(side.Map), side.CopiedColumns)
		r.fieldNames = append(r.fieldNames, slices.Sorted(slices.Values(names)))
		r.missingBeforeMicros = max(r.missingBeforeMicros, r.histories[i].MissingBeforeMicros)
	}
	r.queue, r.key.rule = state.OpenQueue(r.shard, r.appendPrefix(nil, prefixQueue)), r
	r.scope = expr.Scope{Log: m.onLog, Aggregates: &r.key.aggregates, Sides: &r.key}
	r.shard.Walk(r.appendPrefix(nil, prefixUnverifiable), nil, math.MaxInt, func(_, _ []byte) { r.unverifiableCount++ })
	r.visitStoredEntries(r.shard.Get(r.appendPrefix(nil, prefixTruncations)), func(entry *frame.Entry) {
		r.truncations = append(r.truncations, decodeTruncation(entry))
	})
	r.loadCounts()
	r.decodeWatermark(r.shard.Get(r.appendPrefix(nil, prefixWatermark)))
	return r
}

// appendPrefix appends prefix and the revision ID.
func (r *ruleState) appendPrefix(dst []byte, prefix byte) []byte {
	return binary.BigEndian.AppendUint32(append(dst, prefix), r.ID)
}

// findSideIndex returns -1 if the revision has no side with sideID.
func (r *ruleState) findSideIndex(sideID uint32) int {
	return slices.IndexFunc(r.Sides, func(side *plan.Side) bool { return side.ID == sideID })
}

// walkKeys is Shard.Walk over the keys that have a value under prefix. It loads each key for visit, and then saves it.
func (r *ruleState) walkKeys(prefix byte, cursor []byte, budgetBytes int, visit func(*keyState)) []byte {
	return r.shard.Walk(r.appendPrefix(nil, prefix), cursor, budgetBytes, func(name, _ []byte) {
		r.key.load(name)
		visit(&r.key)
		r.key.save()
	})
}

func (r *ruleState) decodeWatermark(value []byte) {
	reader := varint.NewReader(value)
	r.watermark, r.gaps = frame.Watermark{TimeMicros: reader.ReadVarint(), CompleteFromMicros: reader.ReadVarint()}, nil
	for reader.HasMore() {
		r.gaps = append(r.gaps, snapshotGap{reader.ReadVarint(), reader.ReadVarint()})
	}
}

func (r *ruleState) saveWatermark() {
	// Timers at the last processed timestamp can still be queued, and they need its gap.
	for len(r.gaps) > 0 && r.gaps[0].endMicros < r.processedMicros-1 {
		r.gaps, r.isWatermarkDirty = r.gaps[1:], true
	}
	if !r.isWatermarkDirty {
		return
	}
	value := appendVarints(nil, r.watermark.TimeMicros, r.watermark.CompleteFromMicros)
	for _, gap := range r.gaps {
		value = appendVarints(value, gap.startMicros, gap.endMicros)
	}
	r.shard.Set(r.appendPrefix(nil, prefixWatermark), value)
	r.isWatermarkDirty = false
}

// updateWatermark recomputes r.watermark after an input watermark has advanced.
func (r *ruleState) updateWatermark() {
	if r.isFrozen || r.isBackfilling && !r.hasReceivedBackfill() {
		return
	}
	timeMicros, completeFromMicros := int64(math.MaxInt64), int64(0)
	for _, side := range r.Sides {
		input := r.matcher.watermarks.Get(side.GetWatermarkID())
		timeMicros, completeFromMicros = min(timeMicros, input.TimeMicros), max(completeFromMicros, input.CompleteFromMicros)
	}
	if completeFromMicros > r.watermark.CompleteFromMicros {
		r.watermark.CompleteFromMicros = completeFromMicros
		r.gaps = append(r.gaps, snapshotGap{r.watermark.TimeMicros, completeFromMicros})
	}
	if timeMicros > completeFromMicros {
		r.watermark.TimeMicros = max(r.watermark.TimeMicros, min(timeMicros, maxTimeMicros))
	}
	r.isWatermarkDirty = true
}

// hasReceivedBackfill reports whether all records of the backfill and of its snapshots have arrived.
func (r *ruleState) hasReceivedBackfill() bool {
	getWatermark := r.matcher.watermarks.Get
	for i, side := range r.Sides {
		// A side with lookups has its own watermark, which can lag its source's.
		isLagging := getWatermark(side.GetWatermarkID()).CompleteFromMicros < getWatermark(side.Source.ID).CompleteFromMicros
		generation := r.histories[i].SnapshotGeneration
		if generation != 0 && (isLagging || getWatermark(side.Source.GetSnapshotWatermarkID()).TimeMicros < generation) {
			return false
		}
	}
	return getWatermark(r.ID).TimeMicros > 0
}

// isInFirstSnapshot reports whether timeMicros is no later than the end of the revision's initial snapshots.
func (r *ruleState) isInFirstSnapshot(timeMicros int64) bool {
	return slices.ContainsFunc(r.gaps, func(g snapshotGap) bool { return g.startMicros == 0 && timeMicros <= g.endMicros })
}

// getEffectiveTime returns timeMicros, or the end of the snapshot gap that contains it.
func (r *ruleState) getEffectiveTime(timeMicros int64) int64 {
	for _, gap := range r.gaps {
		if timeMicros >= gap.startMicros && timeMicros < gap.endMicros {
			timeMicros = gap.endMicros
		}
	}
	return timeMicros
}

// visitStoredEntries visits the entries of a frame that can be empty. A corrupt frame fails the shard.
func (r *ruleState) visitStoredEntries(value []byte, visit func(*frame.Entry)) {
	if len(value) > 0 {
		var entry frame.Entry
		r.shard.SetError(frame.DecodeEntries(value, &entry, func([]byte) { visit(&entry) }))
	}
}

// Verdicts are counted in tumbling event-time windows of one minute.
const minuteMicros = 60_000_000

func (r *ruleState) getCounts(timeMicros int64) *event.VerdictCounts {
	startMicros := timeMicros - timeMicros%minuteMicros
	if r.countsByMinute[startMicros] == nil {
		r.countsByMinute[startMicros] = &event.VerdictCounts{
			Rule: r.Name, RevisionID: r.ID, Epoch: r.matcher.epoch, Partition: r.matcher.index, Minute: toTime(startMicros),
		}
	}
	return r.countsByMinute[startMicros]
}

func (r *ruleState) countVerdict(timeMicros int64, isMatched bool) {
	if r.isBackfilling {
		return
	}
	counts := r.getCounts(timeMicros)
	counts.CheckedCount++
	if isMatched {
		counts.MatchedCount++
	}
	r.areCountsDirty = true
}

func (r *ruleState) loadCounts() {
	r.countsByMinute = map[int64]*event.VerdictCounts{}
	for reader := varint.NewReader(r.shard.Get(r.appendPrefix(nil, prefixCounts))); reader.HasMore(); {
		counts := r.getCounts(reader.ReadVarint())
		counts.CheckedCount, counts.MatchedCount = reader.ReadVarint(), reader.ReadVarint()
	}
}

// flushCounts publishes the windows that end at or before limitMicros, and stores the others.
func (r *ruleState) flushCounts(limitMicros int64) {
	var value []byte
	for _, startMicros := range slices.Sorted(maps.Keys(r.countsByMinute)) {
		counts := r.countsByMinute[startMicros]
		if startMicros+minuteMicros <= limitMicros {
			r.matcher.output.Add(r.matcher.topics.VerdictCounts.Partition(0), kafka.Record{Value: counts.Encode()})
			delete(r.countsByMinute, startMicros)
			r.areCountsDirty = true
		} else {
			value = appendVarints(value, startMicros, counts.CheckedCount, counts.MatchedCount)
		}
	}
	if r.areCountsDirty {
		r.shard.Set(r.appendPrefix(nil, prefixCounts), value)
		r.areCountsDirty = false
	}
}
