// Package fileimport loads settlement files into the changes topic.
//
// An import publishes a file's rows and then advances its source's watermark. Rules evaluate no row before that, so
// an import is atomic. A registry in the status topic makes a repeated import idempotent, and lets a corrected file
// retract the rows of the file that it replaces.
package fileimport

import (
	"context"
	"encoding/hex"
	"fmt"
	"io"
	"strconv"
	"time"

	"golang.org/x/sync/errgroup"

	"tallygate/ingest/publisher"
	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/fileformat"
	"tallygate/internal/topics"
)

// maxPeriodEndLead allows for time zones but rejects a mistyped year, because a watermark cannot be rewound.
const maxPeriodEndLead = 48 * time.Hour

// Import is a request to load one file.
type Import struct {
	Source *config.Source
	// FileName is the base name, without a directory.
	FileName string
	// OpenFile returns a reader at the start of the file. It is called twice: to validate, and then to publish.
	OpenFile func() (io.Reader, error)
	// PeriodEnd is the end of the period that the file covers.
	PeriodEnd time.Time
	// ReplacedFileName names an earlier file that this one corrects. IsAdditional declares that it corrects none.
	// If neither is set, Run infers which file this one corrects, and fails if that is ambiguous.
	ReplacedFileName string
	IsAdditional     bool
}

type Result struct {
	RowCount       int `json:"rows"`
	AddedCount     int `json:"added"`
	RetractedCount int `json:"withdrawn"`
	// ReplacedFileName names the earlier file that this one corrects or repeats.
	ReplacedFileName string `json:"replaced,omitempty"`
	// IsResumed is set if this import completed an interrupted one.
	IsResumed bool      `json:"resumed,omitempty"`
	Watermark time.Time `json:"clock"`
}

// fileSummary describes a file's rows as a multiset.
type fileSummary struct {
	countsByRow map[digest]uint32
	rowCount    int
	checksum    string // hexadecimal, and independent of the order of the rows
}

// Run validates the entire file, publishes its rows, and advances the source's watermark to PeriodEnd.
func (im *Import) Run(ctx context.Context, client *topics.Client) (Result, error) {
	if !im.Source.IsImported() {
		return Result{}, fmt.Errorf("%s is not a file source", im.Source.Name)
	}
	if time.Until(im.PeriodEnd) > maxPeriodEndLead {
		return Result{}, fmt.Errorf("the period end %s is more than two days ahead", im.PeriodEnd.Format(time.RFC3339))
	}
	summary, err := im.scanFile(map[digest]uint32{}, func(int, []byte, rowID) error { return ctx.Err() })
	if err != nil {
		return Result{}, err
	}
	r, err := openRegistry(ctx, client, im.Source.Name)
	if err != nil {
		return Result{}, err
	}
	entry, err := r.entries.selectTarget(im, summary, func(entry *fileEntry) ([]rowID, error) {
		return r.listLiveRowIDs(ctx, entry)
	})
	if err != nil {
		return Result{}, err
	}
	result := Result{RowCount: summary.rowCount, ReplacedFileName: entry.FileName, IsResumed: entry.IsPending}
	if entry.IsPending || entry.Checksum != summary.checksum {
		entry.FileName, entry.Checksum = im.FileName, summary.checksum
		if err := r.beginImport(ctx, entry, im.PeriodEnd); err != nil {
			return Result{}, err
		}
		if err := im.publish(ctx, r, entry, summary, &result); err != nil {
			return Result{}, err
		}
	}
	err = r.commitImport(ctx, entry, im.PeriodEnd)
	result.Watermark = time.UnixMicro(r.source.WatermarkMicros).UTC()
	return result, err
}

// scanFile visits each row. It clears and reuses countsByRow, which is most of an import's memory.
func (im *Import) scanFile(
	countsByRow map[digest]uint32, visit func(line int, object []byte, id rowID) error,
) (fileSummary, error) {
	clear(countsByRow)
	summary := fileSummary{countsByRow: countsByRow}
	input, err := im.OpenFile()
	if err != nil {
		return summary, err
	}
	var checksum digest
	var buffer []byte
	err = fileformat.ReadRows(input, fileformat.NewOptions(im.Source, im.Source.Sides), func(line int, object []byte) error {
		id := rowID{content: computeDigest(object)}
		id.occurrence = countsByRow[id.content] + 1
		countsByRow[id.content] = id.occurrence
		summary.rowCount++
		buffer = strconv.AppendUint(append(buffer[:0], id.content[:]...), uint64(id.occurrence), 10)
		for i, b := range computeDigest(buffer) {
			checksum[i] ^= b
		}
		return visit(line, object, id)
	})
	if err != nil {
		return summary, fmt.Errorf("%s: %w", im.FileName, err)
	}
	summary.checksum = hex.EncodeToString(checksum[:])
	return summary, nil
}

// publish runs publishDiff on the partitions of entry, and waits until its changes are durable.
func (im *Import) publish(ctx context.Context, r *registry, entry *fileEntry, summary fileSummary, result *Result) error {
	topic := r.client.Topics.Changes
	topic.ActivePartitionCount = entry.PartitionCount
	output := publisher.New(r.client, topic, func(float64) {})
	group, ctx := errgroup.WithContext(ctx)
	publisherCtx, stopPublisher := context.WithCancel(ctx)
	defer stopPublisher()
	isDurable := false
	group.Go(func() error {
		err := output.Run(publisherCtx)
		if isDurable {
			return nil
		}
		return err
	})
	group.Go(func() error {
		writer := output.NewWriter()
		if err := im.publishDiff(ctx, r, writer, entry, summary, result); err != nil {
			return err
		}
		return writer.FlushWithCheckpoint(ctx, publisher.Checkpoint{OnDurable: func() {
			isDurable = true
			stopPublisher()
		}})
	})
	return group.Wait()
}

// publishDiff retracts the live rows of entry that the file lacks, and adds the file's rows that are not live.
func (im *Import) publishDiff(
	ctx context.Context, r *registry, writer *publisher.Writer, entry *fileEntry, summary fileSummary, result *Result,
) error {
	envelope := change.Envelope{
		Op: change.Read, Version: change.Version{entry.Version}, TimeMicros: entry.EventTimeMicros,
		Origin: im.Source.Name, Table: im.FileName,
	}
	idPrefix, isUnchanged := entry.formatIDPrefix(), map[rowID]bool{}
	err := r.visitLiveRows(ctx, entry, func(encodedID, image []byte) error {
		if id := parseRowID(encodedID[len(idPrefix):]); id.occurrence <= summary.countsByRow[id.content] {
			isUnchanged[id] = true
			return nil
		}
		result.RetractedCount++
		envelope.ID, envelope.Before = encodedID, image
		return writer.Add(ctx, &envelope)
	})
	if err != nil {
		return err
	}
	envelope.Op, envelope.ID, envelope.Before, envelope.File = change.Create, nil, nil, im.FileName
	published, err := im.scanFile(summary.countsByRow, func(line int, object []byte, id rowID) error {
		if isUnchanged[id] {
			return nil
		}
		result.AddedCount++
		envelope.ID = id.appendText(append(envelope.ID[:0], idPrefix...))
		envelope.After, envelope.Offset = object, uint64(line)
		return writer.Add(ctx, &envelope)
	})
	if err == nil && published.checksum != summary.checksum {
		return fmt.Errorf("%s changed while it was read: import it again", im.FileName)
	}
	return err
}
