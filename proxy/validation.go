package proxy

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/violation"
	"tallygate/proxy/validate"
)

// invalidRecord is a record that fails at least one rule.
type invalidRecord struct {
	index, sizeBytes int
	team, owner      string
	failures         []violation.RuleFailure
}

// invalidRecordBytes estimates the memory of an invalidRecord with one failure.
const invalidRecordBytes = 256

var errRequestTooLarge = fmt.Errorf("%w: its request decompresses to more than %d MiB", recordbatch.ErrTooLarge,
	recordbatch.MaxDecompressedBytes>>20)

// validateBatch checks all records, and sets batch.results. err is set if the batch cannot be decoded.
func (g *Gate) validateBatch(batch *partitionBatch) (header recordbatch.Batch, invalid []invalidRecord, err error) {
	w, err := g.openBatchForCheck(batch)
	defer w.release()
	for i := range w.records {
		if team, findings := g.checkRecord(w, batch, i); len(findings) > 0 {
			owner, failures := w.checker.GetOwner(), w.checker.ListFailures(findings)
			invalid = append(invalid, invalidRecord{i, w.records[i].Size(), team, owner, failures})
		}
	}
	return w.header, invalid, err
}

// openBatchForCheck calls openBatch within the request's limit on decompressed bytes. If the batch cannot be decoded,
// it counts all its records as failed.
func (g *Gate) openBatchForCheck(batch *partitionBatch) (w *workspace, err error) {
	decompressedBytes := &batch.request.decompressedBytes
	if decompressedBytes.Load() > recordbatch.MaxDecompressedBytes {
		w, err = new(workspace), errRequestTooLarge
		w.header, _, _ = recordbatch.ReadBatch(batch.original)
	} else if w, err = g.openBatch(batch); err != nil && w.header.GetCodec() != recordbatch.None {
		// The decompressed size is unknown, so this estimate allows only a few such batches in a request.
		decompressedBytes.Add(recordbatch.MaxDecompressedBytes / 2)
	} else {
		decompressedBytes.Add(int64(len(w.decompressed)))
	}
	if err != nil {
		key, recordCount := groupKey{teamKey{batch.topic, batch.rules.Team}, "", "readable"}, getRecordCount(&w.header)
		count := batch.results.getTeamCount(key.team)
		count.Add(&violation.TeamCount{CheckedCount: recordCount, FailedCount: recordCount})
		batch.results.addViolation(key, "", recordCount, g.reporter.getRemainingQuota, func() *sample {
			return &sample{ClientID: batch.request.clientID, Message: err.Error()}
		})
	}
	return w, err
}

// getRecordCount returns header.RecordCount, clamped to [1, recordbatch.MaxEntries].
func getRecordCount(header *recordbatch.Batch) int64 {
	return min(max(int64(header.RecordCount), 1), recordbatch.MaxEntries)
}

// checkRecord checks w.records[index] and adds the result to batch.results, with index as a relative offset.
func (g *Gate) checkRecord(w *workspace, batch *partitionBatch, index int) (team string, findings []validate.Finding) {
	record := &w.records[index]
	team, findings = w.checker.CheckRecord(batch.rules, batch.topic, record)
	count := batch.results.getTeamCount(team)
	count.CheckedCount++
	if len(findings) == 0 {
		return team, nil
	}
	count.FailedCount++
	owner := w.checker.GetOwner()
	for _, finding := range findings {
		key := groupKey{teamKey{batch.topic, team}, finding.Field, finding.Rule}
		batch.results.addViolation(key, owner, 1, g.reporter.getRemainingQuota, func() *sample {
			return &sample{violation.Violation{
				Offset: int64(index), ClientID: batch.request.clientID,
				Message: w.checker.FormatMessage(finding), Sample: w.checker.FormatSample(finding),
			}, record.TimeMillis}
		})
	}
	return team, findings
}

// A compressed batch does not declare its decompressed size. The first attempt reserves initialExpansion times its
// size, clamped to [minInitialBytes, maxInitialBytes]. Each retry multiplies the reservation by expansionStep.
const (
	initialExpansion, expansionStep  = 16, 8
	minInitialBytes, maxInitialBytes = 256 << 10, 16 << 20
)

const recordStructBytes = int(unsafe.Sizeof(recordbatch.Record{}))

// workspace has the reusable buffers for decoding and checking one batch.
type workspace struct {
	checker      validate.Checker
	header       recordbatch.Batch
	records      []recordbatch.Record
	decompressed []byte
	reservation  reservation[string]
}

var workspacePool = sync.Pool{New: func() any { return new(workspace) }}

// openBatch decodes batch.original within the memory budget. The caller must release the workspace even after an error,
// in which case it has no records.
func (g *Gate) openBatch(batch *partitionBatch) (*workspace, error) {
	w := workspacePool.Get().(*workspace)
	w.records, w.decompressed = w.records[:0], w.decompressed[:0]
	header, rest, err := recordbatch.ReadBatch(batch.original)
	w.header = header
	if err != nil {
		return w, err
	}
	if len(rest) > 0 {
		return w, fmt.Errorf("%w: %d trailing bytes follow the batch", recordbatch.ErrCorrupt, len(rest))
	}
	maxSize := 0
	if header.GetCodec() != recordbatch.None {
		maxSize = min(max(initialExpansion*len(batch.original), minInitialBytes), maxInitialBytes)
	}
	recordsBytes := recordStructBytes * int(getRecordCount(&header))
	for {
		w.reservation, _ = g.memory.workspaces.acquire(batch.rules.Name, maxSize+recordsBytes, nil)
		w.records, err = header.DecodeRecordsWithLimit(w.records, &w.decompressed, maxSize)
		if maxSize == 0 {
			return w, err
		}
		if maxSize == recordbatch.MaxDecompressedBytes || !errors.Is(err, recordbatch.ErrTooLarge) {
			w.reservation.add(len(w.decompressed) - maxSize)
			return w, err
		}
		w.reservation.release()
		maxSize, w.decompressed = min(expansionStep*maxSize, recordbatch.MaxDecompressedBytes), w.decompressed[:0]
	}
}

func (w *workspace) release() {
	w.reservation.release()
	if cap(w.decompressed)+recordStructBytes*cap(w.records) <= 2*maxInitialBytes {
		workspacePool.Put(w)
	}
}
