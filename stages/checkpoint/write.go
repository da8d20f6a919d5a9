package checkpoint

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"slices"

	"tallygate/internal/kafka"
	"tallygate/state"
)

const (
	// maxRuns bounds the runs of a checkpoint, and so the memory of a merge.
	maxRuns = 8
	// maxSpaceAmplification is the ratio of stored to live bytes above which a new base is written.
	maxSpaceAmplification = 2
)

// Save appends a checkpoint of snapshot, unless the latest one has the same input offset or a higher one. A
// concurrent writer can invalidate it, so only the result of FindLatest counts as committed.
func (l *Log) Save(ctx context.Context, snapshot *state.Snapshot) error {
	latest, retained, err := l.findLatest(ctx)
	if err != nil || latest.Offset >= snapshot.Position.Offset {
		return err
	}
	err = l.writeRun(ctx, snapshot, latest.selectParent(), retained.End)
	if errors.Is(err, errCorrupt) { // A new base replaces the unreadable runs.
		return l.writeRun(ctx, snapshot, Checkpoint{}, retained.End)
	}
	return err
}

// selectParent returns c with only the runs that the next one is compared with, or the zero value for a new base.
// At maxRuns, the next delta absorbs the first delta that is no larger than its successors together, and those
// successors. As in size-tiered compaction, a large delta is rewritten only when as much has been written since.
func (c Checkpoint) selectParent() Checkpoint {
	if c.storedBytes > maxSpaceAmplification*c.LiveBytes {
		return Checkpoint{}
	}
	if len(c.runs) >= maxRuns {
		runCount, successorBytes := maxRuns-1, int64(0)
		for i := len(c.runs) - 1; i > 0; i-- {
			if c.runs[i].sizeBytes <= successorBytes {
				runCount = i
			}
			successorBytes += c.runs[i].sizeBytes
		}
		c.runs = c.runs[:runCount]
	}
	return c
}

// writeRun appends the difference between parent and snapshot as a run, followed by its manifest.
func (l *Log) writeRun(ctx context.Context, snapshot *state.Snapshot, parent Checkpoint, startOffset int64) error {
	previous := l.newMergeIterator(ctx, parent.runs)
	defer previous.close()
	writer := runWriter{log: l, header: header{runID: rand.Uint64(), startOffset: startOffset}, endOffset: startOffset}
	liveBytes, err := diffSnapshot(previous, snapshot, func(e entry) error { return writer.addEntry(ctx, e) })
	if err == nil {
		err = writer.flushPart(ctx)
	}
	if err != nil {
		return err
	}
	written := run{writer.runID, startOffset, writer.endOffset, writer.precedingBytes}
	runs := append(slices.Clip(parent.runs), written)
	next := Checkpoint{snapshot.Position, liveBytes, parent.storedBytes + written.sizeBytes, runs}
	writer.isManifest = true
	return writer.produceRecord(ctx, next.encode())
}

// diffSnapshot emits the entries that turn previous into snapshot, and returns the size of a full copy of snapshot.
func diffSnapshot(previous *mergeIterator, snapshot *state.Snapshot, emit func(entry) error) (int64, error) {
	// deleteBefore takes a nil key as the end of the key space.
	deleteBefore := func(key []byte) error {
		for previous.current.key != nil && (key == nil || bytes.Compare(previous.current.key, key) < 0) {
			if err := emit(entry{key: previous.current.key, isTombstone: true}); err != nil {
				return err
			}
			previous.advance()
		}
		return previous.err
	}
	var encoded []byte
	var liveBytes int64
	err := snapshot.Scan(func(key, value []byte) error {
		e := entry{key: key, value: value}
		encoded = appendEntry(encoded[:0], e)
		liveBytes += int64(len(encoded))
		if err := deleteBefore(key); err != nil {
			return err
		}
		if stored := previous.current; bytes.Equal(stored.key, key) {
			previous.advance()
			if bytes.Equal(stored.value, value) {
				return nil
			}
		}
		return emit(e)
	})
	if err != nil {
		return 0, err
	}
	return liveBytes, deleteBefore(nil)
}

// runWriter splits entries into parts. Its header is that of the next record.
type runWriter struct {
	header
	log  *Log
	part []byte
	// endOffset is the offset after the last acknowledged record.
	endOffset int64
}

func (w *runWriter) addEntry(ctx context.Context, e entry) error {
	w.part = appendEntry(w.part, e)
	if len(w.part) < w.log.partBytes {
		return nil
	}
	return w.flushPart(ctx)
}

func (w *runWriter) flushPart(ctx context.Context) error {
	if len(w.part) == 0 {
		return nil
	}
	err := w.produceRecord(ctx, w.part)
	w.precedingBytes += int64(len(w.part))
	w.index++
	w.part = w.part[:0]
	return err
}

func (w *runWriter) produceRecord(ctx context.Context, value []byte) error {
	records := []kafka.Record{{Key: w.encode(), Value: value}}
	err := w.log.client.Produce(ctx, kafka.Outbox{w.log.partition: records})
	w.endOffset = records[0].Offset + 1
	return err
}
