// Package backtest runs a draft topology and the published one on the retained records, and compares their cases. It
// also previews a draft on the latest records. The stages run in a dryrun.Engine, so nothing is written to Kafka.
//
// As in a backfill, the watermarks advance only after every change has been read.
package backtest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/time/rate"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
	"tallygate/stages"
	"tallygate/stages/dryrun"
)

const (
	checkpointFileName      = "progress.json"
	checkpointFormatVersion = 2
	maxBatchRecords         = 1 << 14

	// These index Backtest.candidates and checkpoint.DeadLetterCounts, and name the state directories.
	currentIndex, draftIndex = 0, 1
)

// ErrStopped means that Run was interrupted and has saved a checkpoint, from which the same Backtest resumes.
var ErrStopped = errors.New("interrupted: repeat the command to resume")

// Bound is a time or, if Time is zero, an offset in every partition.
type Bound struct {
	Time   time.Time
	Offset int64
}

type Options struct {
	From Bound
	// To is nil for the end of each partition.
	To *Bound
	// Stage is the stage whose input is read: filter, map or match.
	Stage string
	// Rules is empty for all rules, including the gate's.
	Rules []string
}

type Backtest struct {
	Options
	Client         *topics.Client
	LivePlan       *plan.Plan
	Current, Draft *config.Topology
	// Directory has a subdirectory for each unfinished backtest, which is named by the hash of Name.
	Directory, Name string
	// MaxRecordsPerSecond is 0 for no rate limit.
	MaxRecordsPerSecond int
	// Deadline, unless zero, is the time after which Run returns ErrStopped.
	Deadline time.Time
	// RedactsValues applies GateFailure.RedactValues to each argument of OnGateFailure.
	RedactsValues bool

	// OnNote receives status messages and the limitations of the result.
	OnNote     func(string)
	OnProgress func(readCount, totalCount int64)
	// OnGateFailure receives each record that fails the draft's gate rules and passes the current ones.
	OnGateFailure func(GateFailure) error

	checkpoint
	candidates []*candidate
}

// checkpoint is what an interrupted backtest stores along with the candidates' state.
type checkpoint struct {
	FormatVersion int           `json:"v"`
	Ranges        []*inputRange `json:"parts"`
	// Watermarks has each source's watermark at the end of Ranges in Unix microseconds, keyed by getWatermarkKey.
	Watermarks map[string]int64 `json:"clocks"`
	// MissingBeforeMicros has, by topic, the time before which Ranges lack records.
	MissingBeforeMicros map[string]int64 `json:"horizons,omitempty"`
	GateRecordCount     int64            `json:"records"`
	GateFailureCount    int64            `json:"failures"`
	DeadLetterCounts    [2]int           `json:"letters"`
}

// inputRange is an offset range that has been read up to NextOffset.
type inputRange struct {
	stages.OffsetRange
	NextOffset int64 `json:"next"`
	// FilterMetadata is the filter stage's commit metadata at NextOffset.
	FilterMetadata string `json:"note,omitempty"`
	// IsForGate means that the records are input of the gate rules, not of the stages.
	IsForGate bool `json:"gate,omitempty"`
}

// Run reads the selected records, and compares the cases that are open after the last one.
func (b *Backtest) Run(ctx context.Context) (result *Result, err error) {
	directory := filepath.Join(b.Directory, fmt.Sprintf("%016x", xxhash.Sum64String(b.Name)))
	isResumed, err := b.loadCheckpoint(directory)
	if err != nil {
		return nil, err
	}
	defer func() {
		err = errors.Join(err, b.closeCandidates())
		if !errors.Is(err, ErrStopped) {
			err = errors.Join(err, os.RemoveAll(directory))
		}
	}()
	for i, topology := range []*config.Topology{currentIndex: b.Current, draftIndex: b.Draft} {
		observer := dryrun.Observer{OnDeadLetter: func(_ string, d stages.DeadLetter) {
			b.DeadLetterCounts[i]++
			if i == draftIndex && b.DeadLetterCounts[i] == 1 {
				b.OnNote(fmt.Sprintf("the draft's first dead letter: rule %s, row %s: %s", d.Rule, d.Row, d.Cause))
			}
		}}
		if err := b.openCandidate(topology, filepath.Join(directory, strconv.Itoa(i)), observer); err != nil {
			return nil, err
		}
	}
	if !isResumed {
		if err := b.selectRanges(ctx); err != nil {
			return nil, err
		}
	}
	b.setSideHistories()
	readCount, totalCount := b.countOffsets()
	b.reportStatus(fmt.Sprintf("%d offsets to read", totalCount-readCount))
	switch err := b.readRanges(ctx); {
	case errors.Is(err, ErrStopped) || err != nil && ctx.Err() != nil:
		return nil, cmp.Or(b.saveCheckpoint(directory), ErrStopped)
	case err != nil:
		return nil, err
	}
	if err := b.advanceWatermarks(ctx, 0); err != nil {
		return nil, err
	}
	return b.compareCases(), nil
}

// RemoveExpired deletes the state of each backtest in directory that was last modified more than retention ago. It
// ignores errors, because the next call retries the deletion.
func RemoveExpired(directory string, retention time.Duration) {
	entries, _ := os.ReadDir(directory)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > retention {
			_ = os.RemoveAll(filepath.Join(directory, entry.Name()))
		}
	}
}

// reportStatus does nothing with a Deadline, because such a caller resumes every few seconds.
func (b *Backtest) reportStatus(message string) {
	if b.Deadline.IsZero() {
		b.OnNote(message)
	}
}

// loadCheckpoint deletes the file that it reads, so that the state of a crashed run is never resumed.
func (b *Backtest) loadCheckpoint(directory string) (found bool, err error) {
	path := filepath.Join(directory, checkpointFileName)
	encoded, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, os.RemoveAll(directory)
	}
	if err := errors.Join(err, json.Unmarshal(encoded, &b.checkpoint), os.Remove(path)); err != nil {
		return false, fmt.Errorf("%s: %w", path, err)
	}
	b.reportStatus("resuming the interrupted backtest")
	return true, varint.CheckVersion("a backtest's progress", b.FormatVersion, checkpointFormatVersion)
}

func (b *Backtest) saveCheckpoint(directory string) error {
	for _, c := range b.candidates {
		if err := c.SaveState(); err != nil {
			return err
		}
	}
	b.FormatVersion = checkpointFormatVersion
	encoded, _ := json.Marshal(b.checkpoint) // Strings and integers cannot fail to encode.
	return os.WriteFile(filepath.Join(directory, checkpointFileName), encoded, 0o600)
}

func (b *Backtest) countOffsets() (readCount, totalCount int64) {
	for _, r := range b.Ranges {
		readCount, totalCount = readCount+r.NextOffset-r.From, totalCount+r.Until-r.From
	}
	return readCount, totalCount
}

// readRanges processes the unread records of b.Ranges, and updates each NextOffset after every batch.
func (b *Backtest) readRanges(ctx context.Context) error {
	batchSize, limiter := maxBatchRecords, rate.NewLimiter(rate.Inf, 0)
	if b.MaxRecordsPerSecond > 0 {
		batchSize = min(batchSize, 1+b.MaxRecordsPerSecond/10)
		limiter = rate.NewLimiter(rate.Limit(b.MaxRecordsPerSecond), batchSize)
	}
	currentGate, draftGate := newGateChecker(b.Current), newGateChecker(b.Draft)
	for _, r := range b.Ranges {
		processFetch := func(records []kafka.Record, nextOffset int64) error {
			for batch := range slices.Chunk(records, batchSize) {
				err := limiter.WaitN(ctx, len(batch))
				if err == nil && r.IsForGate {
					err = b.compareGates(currentGate, draftGate, r.Partition, batch)
				} else if err == nil { // A cancellation must not leave the candidates at different offsets.
					err = b.processBatch(context.WithoutCancel(ctx), r, batch)
				}
				if err != nil {
					return err
				}
				r.NextOffset = batch[len(batch)-1].Offset + 1
				b.OnProgress(b.countOffsets())
			}
			r.NextOffset = nextOffset
			readCount, totalCount := b.countOffsets()
			if !b.Deadline.IsZero() && time.Now().After(b.Deadline) && readCount < totalCount {
				return ErrStopped
			}
			return nil
		}
		err := b.Client.ScanBatches(ctx, r.Partition, r.NextOffset, r.Until, processFetch)
		if errors.Is(err, kafka.ErrOutOfRange) {
			return fmt.Errorf("offset %d of %s is no longer retained: run the backtest again", r.NextOffset, r.Partition)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
