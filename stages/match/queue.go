package match

import (
	"bytes"
	"cmp"
	"iter"
	"math"
	"slices"

	"tallygate/internal/bufferpool"
	"tallygate/stages/frame"
	"tallygate/state"
)

// A revision's event queue has encoded frame entries. These kinds and this flag occur only there.
const (
	kindSeed frame.Kind = 'e'
	// kindCancelTimer sorts before kindTimer. The TimeMicros of both is the start of the failure that they refer to.
	kindCancelTimer frame.Kind = 'u'
	kindTimer       frame.Kind = 'w'
	// flagSeeded marks a row that was copied from the live revision.
	flagSeeded = frame.FlagUsesKeyIndex
)

// Each timestamp has two sort keys: one for its changes, then one for its timers. A timestamp's changes are therefore
// all applied before any key is evaluated at it, even if they take several steps.
func toChangeSortKey(timeMicros int64) int64 { return 2 * timeMicros }
func toTimerSortKey(timeMicros int64) int64  { return 2*timeMicros + 1 }

// maxTimeMicros prevents sort keys and deadlines from overflowing.
const maxTimeMicros = math.MaxInt64 / 4

var timerBufferPool bufferpool.Slices[byte]

// enqueueEntry queues entry at its own time, but no earlier than the watermark or minTimeMicros.
func (r *ruleState) enqueueEntry(entry *frame.Entry, encoded []byte, minTimeMicros int64) {
	timeMicros := max(min(entry.TimeMicros, maxTimeMicros), r.watermark.TimeMicros, minTimeMicros, 1)
	switch entry.Kind {
	case frame.KindTruncate:
		table := slices.Clone(entry.RowID)
		r.addTruncation(&truncation{sideID: entry.ID, table: table, timeMicros: timeMicros, version: entry.Version}, false)
	case frame.KindRereadResponse: // The changes of one timestamp are unordered, so a response must follow them all.
		r.queue.Add(toTimerSortKey(timeMicros), encoded)
		fallthrough
	case frame.KindOpenCase:
		if r.watermark.TimeMicros > 1 { // This item is due immediately. See applyRereadResponse.
			r.queue.Add(toTimerSortKey(r.watermark.TimeMicros-1), encoded)
		}
	default:
		r.queue.Add(toChangeSortKey(timeMicros), encoded)
	}
}

// processQueue processes one step's budget of the events before the watermark, and reports whether any remain.
// Keys are independent, so it groups the events by key and loads each key once.
func (r *ruleState) processQueue() (hasMore bool) {
	limitSortKey := toChangeSortKey(r.watermark.TimeMicros)
	if due := r.findDueTruncation(); due != nil {
		limitSortKey = toTimerSortKey(r.getEffectiveTime(due.timeMicros))
		if r.drainedSortKey == limitSortKey {
			r.runTruncationStep(due)
			r.finishStep(r.processedMicros)
			return true
		}
	}
	items, drainedSortKey := r.queue.PopBefore(limitSortKey, r.matcher.StepBudgetBytes)
	processedMicros := min((drainedSortKey+1)/2, limitSortKey/2)
	r.drainedSortKey = drainedSortKey
	r.shard.PrefetchFilter(len(items))
	key, isKeyLoaded, timerBuffer := &r.key, false, timerBufferPool.Get()
	finishKey := func() {
		if isKeyLoaded {
			key.advanceTo(processedMicros)
			timerBuffer = key.scheduleTimer(timerBuffer)
			key.save()
		}
	}
	var cancellations cancellationFilter
	for i := range sortItems(items) {
		if cancellations.shouldSkip(items[i].Data) {
			continue
		}
		if name := frame.PeekKey(items[i].Data); !isKeyLoaded || !bytes.Equal(name, key.name) {
			finishKey()
			key.load(name)
			isKeyLoaded = true
		}
		key.handleEvent(items[i].Time, items[i].Data)
	}
	finishKey()
	r.finishStep(processedMicros)
	timerBufferPool.Put(timerBuffer)
	return drainedSortKey < toChangeSortKey(r.watermark.TimeMicros)
}

func (r *ruleState) finishStep(processedMicros int64) {
	r.queue.Flush()
	r.key.name, r.key.rows = nil, nil // They alias the step's input, and would prevent its collection.
	if processedMicros != r.processedMicros {
		r.processedMicros, r.matcher.isStatusPublished = processedMicros, false
	}
	r.saveWatermark()
	r.flushCounts(processedMicros)
}

// sortItems yields the indexes of items by key, sort key and kind.
func sortItems(items []state.Item) iter.Seq[int] {
	getKey := func(i int) []byte { return frame.PeekKey(items[i].Data) }
	return state.SortIndexes(len(items), getKey, func(a, b int) int {
		return cmp.Or(bytes.Compare(getKey(a), getKey(b)),
			cmp.Compare(items[a].Time, items[b].Time), cmp.Compare(items[a].Data[0], items[b].Data[0]))
	})
}

// scheduleTimer queues a timer for the key's next deadline. It appends the items' data to buffer, and returns that.
//
// Most keys fail briefly, until their last row arrives, and are no longer cached when the grace period would end.
// So the timer of a failure that has ended gets a cancellation, and the pair is dropped without loading the key.
func (k *keyState) scheduleTimer(buffer []byte) []byte {
	addItem := func(kind frame.Kind, sinceMicros int64) {
		start := len(buffer)
		buffer = (&frame.Entry{Kind: kind, TimeMicros: sinceMicros, Key: k.name}).Append(buffer)
		k.rule.queue.Add(toTimerSortKey(k.timerMicros), buffer[start:])
	}
	if k.timerMicros != 0 && k.stored.status == statusFailing && k.sinceMicros != k.stored.sinceMicros {
		addItem(kindCancelTimer, k.stored.sinceMicros)
		k.timerMicros = 0
	}
	if deadline := k.getNextDeadline(); deadline != 0 && (k.timerMicros == 0 || deadline < k.timerMicros) {
		k.timerMicros = deadline
		addItem(kindTimer, k.sinceMicros)
	}
	return buffer
}

// cancellationFilter drops cancelled timers from items in the order of sortItems.
type cancellationFilter struct{ lastCancellation []byte }

// shouldSkip reports whether encoded is a cancellation, or the timer that the last cancellation refers to.
func (f *cancellationFilter) shouldSkip(encoded []byte) bool {
	if frame.Kind(encoded[0]) == kindCancelTimer {
		f.lastCancellation = encoded[1:]
		return true
	}
	return frame.Kind(encoded[0]) == kindTimer && bytes.Equal(encoded[1:], f.lastCancellation)
}
