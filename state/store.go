// Package state stores the stages' keyed state and timers in Pebble.
//
// A store is a cache of state that is derived from Kafka partitions, so it has no write-ahead log. Each step's writes
// and input offset are applied in one batch. After a crash, a shard has the exact state of some earlier offset.
package state

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/vfs"
	"golang.org/x/time/rate"

	"tallygate/internal/bufferpool"
	"tallygate/internal/varint"
)

// FormatVersion covers the keys and values of every stage, in a store and in its checkpoints.
const FormatVersion = 2

// finalFlushTimeout limits the flush in Close, which would never finish on a full disk.
const finalFlushTimeout = 15 * time.Second

// versionKey is shorter than any shard's prefix.
var versionKey = []byte("v")

type Options struct {
	Log *slog.Logger
	// FS defaults to the operating system's file system.
	FS vfs.FS
	// MemoryBytes limits the memtables, the block cache and the Bloom filters, regardless of the number of keys. It
	// defaults to DefaultMemoryBytes.
	MemoryBytes int
}

func NewMemoryFS() vfs.FS { return vfs.NewMem() }

// Store is one stage's state. Pebble locks its directory against other processes.
type Store struct {
	Directory string

	db           *pebble.DB
	options      Options
	largeBatches *bufferpool.Pool[*pebble.Batch]
	// filters maps a shard's prefix, as a string, to its *keyFilter, which is limited to maxFilterBytes.
	filters        sync.Map
	maxFilterBytes atomic.Int64
}

// SetShardCount divides the memory for Bloom filters among shardCount shards.
func (s *Store) SetShardCount(shardCount int) {
	s.maxFilterBytes.Store(int64(s.options.MemoryBytes / filterMemoryDivisor / max(shardCount, 1)))
}

func IsCorruption(err error) bool {
	return pebble.IsCorruptionError(err) || errors.Is(err, varint.ErrTruncated)
}

// Open opens or creates the store in directory. It wipes a corrupt store, which is then restored from Kafka.
func Open(directory string, options Options) (*Store, error) {
	options.FS = cmp.Or(options.FS, vfs.Default)
	options.MemoryBytes = cmp.Or(options.MemoryBytes, DefaultMemoryBytes)
	s := &Store{Directory: directory, options: options}
	s.SetShardCount(1)
	err := s.openDB()
	if IsCorruption(err) {
		err = s.Wipe(err)
	}
	if err != nil {
		return nil, fmt.Errorf("cannot open the state in %s (each process needs its own --data; "+
			"a corrupt directory can be deleted, and is then rebuilt from Kafka): %w", directory, err)
	}
	return s, nil
}

func (s *Store) openDB() (err error) {
	log, throttle := s.options.Log.With("directory", s.Directory), rate.Sometimes{Interval: 30 * time.Second}
	options := newPebbleOptions(s.options.MemoryBytes)
	options.FS, options.Logger = bufferedFS{s.options.FS}, pebbleLogger{log}
	options.EventListener = &pebble.EventListener{
		BackgroundError: func(err error) {
			const message = "cannot write the local state; the stage blocks until a write succeeds, and no data is lost"
			throttle.Do(func() { log.Error(message, "error", err.Error()) })
		},
		DataCorruption: func(pebble.DataCorruptionInfo) {}, // The read also fails, and its caller calls Wipe.
	}
	s.filters.Clear()
	s.largeBatches = new(bufferpool.Pool[*pebble.Batch])
	if s.db, err = pebble.Open(s.Directory, options); err != nil {
		return err
	}
	if err = s.upgradeVersion(); err != nil {
		_ = s.db.Close()
		s.db = nil
	}
	return err
}

// upgradeVersion rejects a store with a later format version. In any other it writes FormatVersion, so that earlier
// releases reject it. Pebble persists writes in order, so the version precedes every value in the new format.
func (s *Store) upgradeVersion() error {
	stored, closer, err := s.db.Get(versionKey)
	if err == nil {
		version, _ := strconv.Atoi(string(stored))
		err = errors.Join(closer.Close(), varint.CheckVersion("the store", version, FormatVersion))
		if err != nil || version == FormatVersion {
			return err
		}
	} else if !errors.Is(err, pebble.ErrNotFound) {
		return err
	}
	return s.db.Set(versionKey, []byte(strconv.Itoa(FormatVersion)), pebble.NoSync)
}

// Wipe logs cause, and replaces the store with an empty one. All shards must be closed.
func (s *Store) Wipe(cause error) error {
	s.options.Log.Warn("the local state is corrupt; rebuilding it from Kafka",
		"directory", s.Directory, "error", cause.Error())
	if s.db != nil {
		_ = s.db.Close()
		s.db = nil
	}
	if err := s.options.FS.RemoveAll(s.Directory); err != nil {
		return err
	}
	return s.openDB()
}

// Flush makes all committed writes durable.
func (s *Store) Flush() error { return s.db.Flush() }

// Close flushes the store first, so that no input is reprocessed after a restart.
func (s *Store) Close() error {
	if s.db == nil {
		return nil
	}
	flushed, err := s.db.AsyncFlush()
	if err == nil {
		select {
		case <-flushed:
		case <-time.After(finalFlushTimeout):
		}
	}
	return errors.Join(err, s.db.Close())
}

// CloseWithoutFlush loses the writes that are only in the memtables, as a crash does.
func (s *Store) CloseWithoutFlush() error { return s.db.Close() }
