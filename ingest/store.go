package ingest

import (
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"tallygate/internal/database"
	"tallygate/internal/sourcestate"
	"tallygate/internal/topics"
)

const controlKeyPrefix = "control/"

// Control has an operator's settings for all shards of one captured source.
type Control struct {
	Paused bool `json:"paused"`
	// RowsPerSecond limits each shard. 0 means no limit.
	RowsPerSecond int             `json:"limit"`
	Request       SnapshotRequest `json:"request,omitzero"`
}

// SnapshotRequest is an operator's request for a new snapshot.
type SnapshotRequest struct {
	// ID increases with each request.
	ID int64 `json:"id"`
	// If Table is empty, the snapshot is of the tables that have a gap, or of all tables if none has.
	Table database.TableName `json:"table,omitzero"`
}

// RequestSnapshot sets a new c.Request. table is "schema.table" or "".
func (c *Control) RequestSnapshot(table string) {
	c.Request = SnapshotRequest{ID: max(time.Now().UnixMicro(), c.Request.ID+1)}
	c.Request.Table.Schema, c.Request.Table.Name, _ = strings.Cut(table, ".")
}

// UpdateControl applies update to the stored Control of sourceName. Running captures apply it within about a second.
func UpdateControl(ctx context.Context, client *topics.Client, sourceName string, update func(*Control)) error {
	store, err := sourcestate.OpenStore(ctx, client)
	if err != nil {
		return err
	}
	controls, err := topics.DecodeEntries[Control](store, controlKeyPrefix)
	if err != nil {
		return err
	}
	control := controls[sourceName].Value
	update(&control)
	return sourcestate.PutRecords(ctx, client, map[string]any{controlKeyPrefix + sourceName: control})
}

// ReadSourceWatermark returns the minimum watermark over the shards of sourceName in Unix microseconds, or 0.
func ReadSourceWatermark(store *topics.Store, sourceName string) (int64, error) {
	shards, err := topics.DecodeEntries[sourcestate.Watermark](store, sourcestate.KeyPrefix+sourceName+"/")
	if len(shards) == 0 {
		return 0, err
	}
	var watermarkMicros int64 = MaxWatermarkMicros
	for _, shard := range shards {
		watermarkMicros = min(watermarkMicros, shard.Value.WatermarkMicros)
	}
	return watermarkMicros, nil
}

// ReadStatusMessages returns the distinct Cause and Progress messages of the shards of sourceName.
func ReadStatusMessages(store *topics.Store, sourceName string) (messages []string, _ error) {
	shards, err := topics.DecodeEntries[sourcestate.Status](store, sourcestate.KeyPrefix+sourceName+"/")
	for _, shard := range slices.Sorted(maps.Keys(shards)) {
		for _, message := range []string{shards[shard].Value.Cause, shards[shard].Value.Progress} {
			if message != "" && !slices.Contains(messages, message) {
				messages = append(messages, message)
			}
		}
	}
	return messages, err
}

// NewPositionReader returns a reader of the positions in the current checkpoints. It is safe for concurrent use.
func NewPositionReader(client *topics.Client) database.PositionReader {
	var mutex sync.Mutex
	store := client.NewStatusStore()
	return func(ctx context.Context, sourceName string, shard int, position database.Position) error {
		mutex.Lock()
		defer mutex.Unlock()
		if err := store.Refresh(ctx); err != nil {
			return err
		}
		entries, err := topics.DecodeEntries[json.RawMessage](store, formatCheckpointKey(sourceName, shard))
		if stored, ok := entries[""]; ok {
			return json.Unmarshal(stored.Value, &struct {
				Processed database.Position `json:"done"`
			}{position})
		}
		return err
	}
}
