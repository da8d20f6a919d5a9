package ingest

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"strconv"

	"tallygate/ingest/publisher"
	"tallygate/internal/change"
	"tallygate/internal/database"
	"tallygate/internal/kafka"
	"tallygate/internal/sourcestate"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
)

const checkpointFormatVersion = 1

// checkpoint is the durable state from which any process resumes one shard of one source. Sources have separate
// checkpoints so that they can be added and paused independently.
type checkpoint struct {
	sourcestate.Status
	FormatVersion int `json:"v"`
	// Database and TablePattern are the source's configuration in its last capture. They are empty before the first.
	Database     string `json:"database"`
	TablePattern string `json:"pattern"`

	// Processed and Resume are the results of ChangeStream.GetPositions.
	Processed database.Position `json:"done"`
	Resume    database.Position `json:"resume"`
	// MajorVersion is that of the last transaction: the maximum of its commit time and the previous value plus 1.
	// Unlike a position or a commit time, it increases across failovers and clock steps, and a replay reproduces it.
	MajorVersion uint64 `json:"sequence"`
	// MinEventTimeMicros is the lower bound on the event time of the next change, and so the next watermark.
	MinEventTimeMicros int64 `json:"time"`
	// SnapshotEndMicros is the time from which the source's published rows are complete.
	SnapshotEndMicros int64 `json:"whole"`
	sourcestate.Watermark

	// KeyColumns has Table.FormatKeyColumns, by schema and table name, for each table with published rows.
	KeyColumns map[string]map[string]string `json:"keys,omitempty"`
	Gaps       []openGap                    `json:"gaps,omitempty"`
	Snapshot   *snapshot                    `json:"snapshot,omitempty"`
	// SnapshotMinorVersion is the minor version of the last snapshot.
	SnapshotMinorVersion uint64 `json:"stamp,omitempty"`
	// LastRequestID is the ID of the last SnapshotRequest that was started.
	LastRequestID int64 `json:"request,omitempty"`
	// These are the last values of plan.Source.SnapshotGeneration whose snapshot started and completed.
	StartedGeneration   int64 `json:"started_serial,omitempty"`
	CompletedGeneration int64 `json:"completed_serial,omitempty"`
}

func formatCheckpointKey(sourceName string, shard int) string {
	return sourcestate.KeyPrefix + sourceName + "/" + strconv.Itoa(shard)
}

// decode initializes c from stored, which is nil for a new source.
func (c *checkpoint) decode(stored []byte, dialect database.Dialect) error {
	c.Processed, c.Resume = dialect.NewPosition(), dialect.NewPosition()
	if stored == nil {
		return nil
	}
	if err := json.Unmarshal(stored, c); err != nil {
		return fmt.Errorf("decode the checkpoint: %w", err)
	}
	return varint.CheckVersion("the checkpoint", c.FormatVersion, checkpointFormatVersion)
}

// checkpointWriter writes the checkpoints and watermarks of one shard. It outlives the shard's captures.
type checkpointWriter struct {
	publisher  *publisher.Publisher
	catalog    topics.Catalog
	lastQueued map[string]json.RawMessage // by source name; can be newer than the status topic
}

func newCheckpointWriter(output *publisher.Publisher, catalog topics.Catalog) *checkpointWriter {
	return &checkpointWriter{output, catalog, map[string]json.RawMessage{}}
}

// save queues the unflushed changes of writer, then each modified checkpoint, then the watermarks.
// stallReason applies to the entire shard. onDurable is publisher.Checkpoint.OnDurable.
func (w *checkpointWriter) save(
	ctx context.Context, writer *publisher.Writer, desired *shardConfig, sources []*sourceState, stallReason string,
	onDurable func(),
) error {
	next, encodedBySource := publisher.Checkpoint{Records: kafka.Outbox{}, OnDurable: onDurable}, maps.Clone(w.lastQueued)
	for _, source := range sources {
		name := source.config.Name
		source.FormatVersion = checkpointFormatVersion
		source.updateWatermark(stallReason)
		encoded, err := json.Marshal(source.checkpoint)
		if err == nil && !bytes.Equal(encoded, w.lastQueued[name]) {
			encodedBySource[name] = encoded
			err = w.catalog.PutStatus(next.Records, formatCheckpointKey(name, desired.shard), encodedBySource[name])
		}
		if err != nil {
			return err
		}
		if source.WatermarkMicros > 0 {
			next.Watermarks = append(next.Watermarks, change.Watermark{
				Source: name, Origin: source.config.GetOrigin(), Shard: desired.shard, ShardCount: countShards(desired.db),
				TimeMicros: source.WatermarkMicros, CompleteFromMicros: source.CompleteFromMicros,
				SnapshotGeneration: source.CompletedGeneration,
			})
		}
	}
	if err := writer.FlushWithCheckpoint(ctx, next); err != nil {
		return err
	}
	w.lastQueued = encodedBySource
	return nil
}
