package state

import (
	"maps"
	"slices"
	"strings"
)

// Overlay adds read-your-writes semantics to a Shard by buffering writes in a map. A processor that reads and writes
// only through it computes the same state however its input is batched.
type Overlay struct {
	shard *Shard
	// writes has a nil value for a deleted key.
	writes map[string][]byte
}

func NewOverlay(shard *Shard) *Overlay { return &Overlay{shard, map[string][]byte{}} }

// Get returns the value of key, which is valid until the next Get, or nil.
func (o *Overlay) Get(key string) []byte {
	if value, found := o.writes[key]; found {
		return value
	}
	return o.shard.Get([]byte(key))
}

// Set buffers a write. value must not be nil, and must not be modified until Flush.
func (o *Overlay) Set(key string, value []byte) { o.writes[key] = value }

func (o *Overlay) Delete(key string) { o.writes[key] = nil }

// ListKeys returns the keys that start with prefix, in ascending order.
func (o *Overlay) ListKeys(prefix string) (keys []string) {
	o.shard.Scan([]byte(prefix), []byte(prefix), func(key, _ []byte) bool {
		if _, isOverwritten := o.writes[string(key)]; !isOverwritten {
			keys = append(keys, string(key))
		}
		return true
	})
	for key, value := range o.writes {
		if value != nil && strings.HasPrefix(key, prefix) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	return keys
}

// Flush moves the buffered writes into the shard's batch. They are not readable again until the shard commits, so
// call it at the end of a step.
func (o *Overlay) Flush() {
	for _, key := range slices.Sorted(maps.Keys(o.writes)) {
		if value := o.writes[key]; value == nil {
			o.shard.Delete([]byte(key))
		} else {
			o.shard.Set([]byte(key), value)
		}
	}
	o.writes = map[string][]byte{}
}
