// Package sourcestate declares the record that ingest stores in the status topic for each shard of a captured
// source, and for each file source.
//
// These records are durable state. A captured source's record is its checkpoint, and a file source's has its only
// watermark. This package has the fields that both kinds share, for readers outside the ingest role.
package sourcestate

import (
	"context"
	"maps"
	"slices"

	"tallygate/internal/change"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
)

// KeyPrefix starts the key of each record. The rest is "source/shard", or "source/file" for a file source.
const KeyPrefix = "source/"

// Status has the human-readable fields of a record.
type Status struct {
	// Cause is the reason that the source's watermark is stalled. It is empty if none is known.
	Cause string `json:"cause"`
	// Progress describes a running snapshot, a rate limit or the latest import.
	Progress string `json:"progress"`
}

// Watermark has the fields of a record that repeat the last change.Watermark that was published.
type Watermark struct {
	// WatermarkMicros is 0 until the first watermark is published.
	WatermarkMicros    int64 `json:"clock"`
	CompleteFromMicros int64 `json:"from"`
}

type FileRecord struct {
	Status
	Watermark
}

func FormatFileKey(sourceName string) string { return KeyPrefix + sourceName + "/file" }

func (r FileRecord) ToWatermark(sourceName string) change.Watermark {
	return change.Watermark{
		Source: sourceName, ShardCount: 1, TimeMicros: r.WatermarkMicros, CompleteFromMicros: r.CompleteFromMicros,
	}
}

// OpenStore creates the changes and status topics if they do not exist, and reads the status topic.
func OpenStore(ctx context.Context, client *topics.Client) (*topics.Store, error) {
	if err := client.EnsureTopics(ctx, client.Topics.Changes, client.Topics.Status); err != nil {
		return nil, err
	}
	store := client.NewStatusStore()
	return store, store.Refresh(ctx)
}

// PutRecords writes records to the status topic atomically, in one batch. A nil value deletes its key.
func PutRecords(ctx context.Context, client *topics.Client, records map[string]any) error {
	outbox := kafka.Outbox{}
	for _, key := range slices.Sorted(maps.Keys(records)) {
		if err := client.Topics.PutStatus(outbox, key, records[key]); err != nil {
			return err
		}
	}
	return client.Produce(ctx, outbox)
}
