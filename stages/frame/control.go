package frame

import (
	"encoding/binary"

	"tallygate/internal/change"
)

// This file has the typed forms of control entries, and their mapping to the fields of Entry.

// Watermark asserts that all changes before TimeMicros have arrived. See change.Watermark for CompleteFromMicros.
type Watermark struct{ TimeMicros, CompleteFromMicros int64 }

// NewUpdate returns the entry that advances one of the channelCount input channels of watermark id to w.
func (w Watermark) NewUpdate(id uint32, channel, channelCount int) *Entry {
	entry := &Entry{Kind: KindWatermark, ID: id, TimeMicros: w.TimeMicros}
	entry.Version = change.Version{uint64(channel), uint64(channelCount)}
	if w.CompleteFromMicros != 0 {
		entry.Key = binary.AppendVarint(nil, w.CompleteFromMicros)
	}
	return entry
}

// GetGeneration returns the plan generation of an entry of KindPlanBarrier or KindSeal.
func (e *Entry) GetGeneration() int64 { return e.TimeMicros }

// RereadRequest requests the rows that the database has for Key on every side of a rule revision.
type RereadRequest struct {
	RevisionID uint32
	Key        []byte
	// TimeMicros is the event time of the request, and identifies it among the requests for Key.
	TimeMicros int64
	// IsRequired means that the state can lack rows of Key, so the read is retried if the database is unavailable.
	IsRequired bool
}

func (r RereadRequest) ToEntry() *Entry {
	entry := &Entry{Kind: KindRereadRequest, ID: r.RevisionID, TimeMicros: r.TimeMicros, Key: r.Key}
	if r.IsRequired {
		entry.Flags = FlagLive
	}
	return entry
}

func (e *Entry) GetRereadRequest() RereadRequest {
	return RereadRequest{e.ID, e.Key, e.TimeMicros, e.HasFlag(FlagLive)}
}

// RereadFailure is the cause of a failed re-read. Its values are stored.
type RereadFailure byte

// RereadUnsupported means that a side has no database, or no index on its key.
const (
	RereadUnsupported RereadFailure = iota
	RereadUnavailable
	RereadTooLarge
	RereadInvalidRow
)

// RereadResponse is the result of the RereadRequest with the same RevisionID and Key at RequestTimeMicros.
type RereadResponse struct {
	RevisionID                        uint32
	Key                               []byte
	RequestTimeMicros, ReadTimeMicros int64
	// If IsComplete is set, Rows is a frame with a KindRow for each row of Key, or empty. Otherwise Failure applies.
	IsComplete bool
	Rows       []byte
	Failure    RereadFailure
}

func (r RereadResponse) ToEntry() *Entry {
	entry := &Entry{Kind: KindRereadResponse, ID: r.RevisionID, TimeMicros: r.ReadTimeMicros, Key: r.Key, After: r.Rows}
	entry.Version = change.Version{uint64(r.RequestTimeMicros), uint64(r.Failure)}
	if r.IsComplete {
		entry.Flags = FlagLive
	}
	return entry
}

func (e *Entry) GetRereadResponse() RereadResponse {
	return RereadResponse{
		RevisionID: e.ID, Key: e.Key, RequestTimeMicros: int64(e.Version[0]), ReadTimeMicros: e.TimeMicros,
		IsComplete: e.HasFlag(FlagLive), Rows: e.After, Failure: RereadFailure(e.Version[1]),
	}
}

// StateTransfer is one stored value or queue item that the match stage exports in a repartition.
type StateTransfer struct {
	// RevisionID is 0 for state that belongs to no rule revision.
	RevisionID uint32
	// StorageKey is empty if Value is an item of the revision's event queue.
	StorageKey, Value []byte
	// SortKey is the sort key of a queue item, or the time of a stored watermark.
	SortKey int64
}

func (t StateTransfer) ToEntry() *Entry {
	return &Entry{Kind: KindStateTransfer, ID: t.RevisionID, TimeMicros: t.SortKey, RowID: t.StorageKey, After: t.Value}
}

// GetStateTransfer decodes an entry of KindStateTransfer in the mapped topic.
func (e *Entry) GetStateTransfer() StateTransfer {
	return StateTransfer{e.ID, e.RowID, e.After, e.TimeMicros}
}
