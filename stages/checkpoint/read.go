package checkpoint

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"iter"

	"tallygate/internal/kafka"
	"tallygate/internal/varint"
	"tallygate/state"
)

const restoreBatchBytes = 512 << 10

// Restore replaces the contents of shard with c. It sets the position last, so an interrupted restore leaves none.
func (l *Log) Restore(ctx context.Context, c Checkpoint, shard *state.Shard) error {
	shard.DeletePrefix(nil)
	if err := shard.Commit(); err != nil {
		return err
	}
	for _, r := range c.runs {
		err := l.scanRun(ctx, r, func(e entry) error {
			if e.isTombstone {
				shard.Delete(e.key)
			} else {
				shard.Set(e.key, e.value)
			}
			if shard.GetPendingBytes() < restoreBatchBytes {
				return nil
			}
			return shard.Commit()
		})
		if err != nil {
			return err
		}
	}
	shard.SetPosition(c.Position)
	return shard.Commit()
}

// scanRun visits the entries of r. They remain valid after visit returns.
func (l *Log) scanRun(ctx context.Context, r run, visit func(entry) error) error {
	sizeBytes := int64(0)
	err := l.client.ScanPartition(ctx, l.partition, r.startOffset, r.endOffset, func(record *kafka.Record) error {
		// A produce retry can duplicate a part, and a zombie writer can interleave its own.
		if h, _, err := decodeRecord(record); err != nil || h.runID != r.id || h.precedingBytes != sizeBytes {
			return err
		}
		sizeBytes += int64(len(record.Value))
		for part := varint.NewReader(record.Value); part.HasMore(); {
			e := readEntry(&part)
			if part.Err() != nil {
				return fmt.Errorf("%w: the part at offset %d of %s is truncated", errCorrupt, record.Offset, l.partition)
			}
			if err := visit(e); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil && sizeBytes != r.sizeBytes {
		err = fmt.Errorf("%w: offsets %d to %d of %s have %d bytes of the run; expected %d",
			errCorrupt, r.startOffset, r.endOffset, l.partition, sizeBytes, r.sizeBytes)
	}
	return err
}

// mergeIterator yields the keys that exist after applying runs in order. It holds one fetch for each run.
type mergeIterator struct {
	// current has a nil key at the end, and after an error.
	current entry
	err     error
	cursors []*runCursor
}

type runCursor struct {
	// current has a nil key at the end of the run.
	current entry
	next    func() (entry, bool)
	stop    func()
}

var errIteratorClosed = errors.New("iterator closed")

// newMergeIterator returns an iterator that is positioned on the first key. The caller must close it.
func (l *Log) newMergeIterator(ctx context.Context, runs []run) *mergeIterator {
	merged := new(mergeIterator)
	for _, r := range runs {
		cursor := new(runCursor)
		cursor.next, cursor.stop = iter.Pull(func(yield func(entry) bool) {
			err := l.scanRun(ctx, r, func(e entry) error {
				if !yield(e) {
					return errIteratorClosed
				}
				return nil
			})
			merged.err = errors.Join(merged.err, err)
		})
		cursor.current, _ = cursor.next()
		merged.cursors = append(merged.cursors, cursor)
	}
	merged.advance()
	return merged
}

func (m *mergeIterator) advance() {
	for m.err == nil {
		m.current = entry{}
		for _, cursor := range m.cursors { // On equal keys, the later run wins.
			if key := cursor.current.key; key != nil && (m.current.key == nil || bytes.Compare(key, m.current.key) <= 0) {
				m.current = cursor.current
			}
		}
		for _, cursor := range m.cursors {
			if bytes.Equal(cursor.current.key, m.current.key) {
				cursor.current, _ = cursor.next()
			}
		}
		if !m.current.isTombstone {
			return
		}
	}
	m.current = entry{}
}

func (m *mergeIterator) close() {
	for _, cursor := range m.cursors {
		cursor.stop()
	}
}
