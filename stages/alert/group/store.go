package group

import (
	"fmt"
	"time"

	"tallygate/internal/event"
	"tallygate/internal/varint"
	"tallygate/state"
)

// The key prefixes of the state store, each with the rest of its key and its value.
const (
	groupPrefix       = "t" // encoded GroupKey: notificationGroup
	breakerPrefix     = "b" // rule: breakerState
	silencePrefix     = "s" // silence ID: event.Silence
	actionPrefix      = "a" // case ID: caseState that has only actions
	seenPrefix        = "e" // deduplication ID: presenceMarker
	expiryPrefix      = "q" // state.Queue of the seenPrefix keys
	fingerprintPrefix = "u" // hash of GroupKey, fingerprint: presenceMarker
	// Resolved cases have their own prefix, so that a reminder scans only unresolved cases. A reopened case has both
	// keys.
	casePrefix         = "c" // encoded GroupKey, case ID: caseState
	resolvedCasePrefix = "r" // hash of GroupKey, case ID: caseState or presenceMarker
)

const (
	// deduplicationWindow is how long the IDs of alerts, redrives and ended silences are retained.
	deduplicationWindow = 7 * 24 * time.Hour
	maxExpiredBytes     = 1 << 20
)

var presenceMarker = []byte{1}

// store reads its own writes, so the processor's output is independent of batch boundaries.
type store struct {
	*state.Overlay
	shard       *state.Shard
	expiryQueue *state.Queue
}

// loadRecord decodes the value of key into record, and reports whether key exists.
func (s *store) loadRecord(key string, record event.Record) bool {
	value := s.Get(key)
	if value == nil {
		return false
	}
	if err := event.Unmarshal("the group stage's state", value, record); err != nil {
		s.shard.SetError(fmt.Errorf("key %q: %w: %w", key, varint.ErrTruncated, err))
	}
	return true
}

func (s *store) saveRecord(key string, record event.Record) { s.Set(key, event.Marshal(record)) }

// markSeen retains id for deduplicationWindow. It returns false if id is a duplicate.
func (s *store) markSeen(id string, nowMillis int64) bool {
	key := seenPrefix + id
	if s.Get(key) != nil {
		return false
	}
	s.Set(key, presenceMarker)
	s.expiryQueue.Add(nowMillis+deduplicationWindow.Milliseconds(), []byte(key))
	return true
}

// expireAndFlush deletes expired IDs, and moves the buffered writes to the shard.
func (s *store) expireAndFlush(nowMillis int64) {
	expired, _ := s.expiryQueue.PopBefore(nowMillis, maxExpiredBytes)
	for _, item := range expired {
		s.Delete(string(item.Data))
	}
	s.expiryQueue.Flush()
	s.Flush()
}
