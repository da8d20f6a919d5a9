package frame

import (
	"encoding/binary"
	"slices"

	"tallygate/internal/varint"
	"tallygate/state"
)

const (
	watermarkPrefix = 'c'
	maxChannelCount = 1 << 22
)

// WatermarkTracker computes the watermarks of one partition and stores them in its shard.
//
// A source has one input channel for each pair of an upstream partition and a database shard. Each channel is
// ordered and carries its own updates, so a watermark is the minimum over its channels.
type WatermarkTracker struct {
	shard    *state.Shard
	byID     map[uint32]*mergedWatermark
	dirtyIDs map[uint32]bool
}

type mergedWatermark struct {
	Watermark
	channelTimes []int64
	storageKey   []byte
}

// OpenWatermarkTracker returns the tracker of shard. It owns the storage keys that start with 'c'.
func OpenWatermarkTracker(shard *state.Shard) *WatermarkTracker {
	return &WatermarkTracker{shard: shard, byID: map[uint32]*mergedWatermark{}, dirtyIDs: map[uint32]bool{}}
}

func (t *WatermarkTracker) loadWatermark(id uint32) *mergedWatermark {
	merged := t.byID[id]
	if merged == nil {
		storageKey := binary.BigEndian.AppendUint32([]byte{watermarkPrefix}, id)
		reader := varint.NewReader(t.shard.Get(storageKey))
		merged = &mergedWatermark{Watermark: Watermark{reader.ReadVarint(), reader.ReadVarint()}, storageKey: storageKey}
		for reader.HasMore() {
			merged.channelTimes = append(merged.channelTimes, merged.TimeMicros+reader.ReadVarint())
		}
		t.byID[id] = merged
	}
	return merged
}

// Get returns watermark id, which is monotonic.
func (t *WatermarkTracker) Get(id uint32) Watermark { return t.loadWatermark(id).Watermark }

// Advance applies a result of Watermark.NewUpdate, and reports whether the merged watermark changed.
func (t *WatermarkTracker) Advance(entry *Entry) bool {
	channel, channelCount, reader := entry.Version[0], entry.Version[1], varint.NewReader(entry.Key)
	if channel >= channelCount || channelCount > maxChannelCount {
		return false
	}
	merged := t.loadWatermark(entry.ID)
	if uint64(len(merged.channelTimes)) != channelCount { // The partition count or the shard count changed.
		merged.channelTimes = make([]int64, channelCount)
	}
	previous, channelTime := merged.Watermark, merged.channelTimes[channel]
	merged.channelTimes[channel] = max(channelTime, entry.TimeMicros)
	merged.CompleteFromMicros = max(merged.CompleteFromMicros, reader.ReadVarint())
	if channelTime <= previous.TimeMicros { // Only the slowest channel can raise the minimum.
		merged.TimeMicros = max(merged.TimeMicros, slices.Min(merged.channelTimes))
	}
	t.dirtyIDs[entry.ID] = true
	return merged.Watermark != previous
}

// Save writes the watermarks that have had an update since the last call.
func (t *WatermarkTracker) Save() {
	for id := range t.dirtyIDs {
		merged := t.byID[id]
		value := binary.AppendVarint(binary.AppendVarint(nil, merged.TimeMicros), merged.CompleteFromMicros)
		for _, channelTime := range merged.channelTimes {
			value = binary.AppendVarint(value, channelTime-merged.TimeMicros)
		}
		t.shard.Set(merged.storageKey, value)
	}
	clear(t.dirtyIDs)
}
