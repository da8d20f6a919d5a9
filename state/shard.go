package state

import (
	"bytes"
	"encoding/binary"
	"errors"
	"slices"

	"github.com/cespare/xxhash/v2"
	"github.com/cockroachdb/pebble/v2"

	"tallygate/internal/varint"
)

// Pebble pools only small batches. A batch that exceeds largeBatchBytes is therefore copied into one from the store's
// own pool, which retains up to maxRetainedBatchBytes for each.
const largeBatchBytes, maxRetainedBatchBytes = 900 << 10, 4 << 20

// Shard is the state of one partition. It is not safe for concurrent use. A processor's keys must start with a letter.
//
// Reads do not see uncommitted writes; Overlay adds that. Errors are sticky: after the first one, reads return
// nothing, so the results of a step must not be used before Err is checked.
type Shard struct {
	store *Store
	// prefix has cap == len, so appending to it makes a copy.
	prefix []byte
	// batch is nil between steps, so that shards can share pooled batches.
	batch        *pebble.Batch
	isBatchLarge bool
	// pointIterator keeps every level open for the point lookups of one step.
	pointIterator *pebble.Iterator
	// filter is loaded lazily. The store owns it, so it outlives the shard.
	filter                 *keyFilter
	keyBuffer, valueBuffer []byte
	err                    error
}

// OpenShard returns the shard of a partition, which must be closed before the store.
func (s *Store) OpenShard(topic string, partition int32) *Shard {
	prefix := binary.BigEndian.AppendUint32(nil, uint32(xxhash.Sum64String(topic)))
	return &Shard{store: s, prefix: slices.Clip(binary.BigEndian.AppendUint16(prefix, uint16(partition)))}
}

func (s *Shard) Err() error { return s.err }

// SetError records err, such as a decoding error for a stored value, unless the shard already has an error.
func (s *Shard) SetError(err error) {
	if s.err == nil {
		s.err = err
	}
}

// buildStorageKey returns key with the shard's prefix. The result is valid until the next call.
func (s *Shard) buildStorageKey(key []byte) []byte {
	s.keyBuffer = append(append(s.keyBuffer[:0], s.prefix...), key...)
	return s.keyBuffer
}

func (s *Shard) newIterator(prefix []byte) *pebble.Iterator {
	lowerBound := append(s.prefix, prefix...)
	iterator, err := s.store.db.NewIter(&pebble.IterOptions{LowerBound: lowerBound, UpperBound: getPrefixEnd(lowerBound)})
	s.SetError(err)
	return iterator
}

// getPrefixEnd returns the exclusive upper bound of the keys that start with prefix.
func getPrefixEnd(prefix []byte) []byte {
	end := bytes.Clone(prefix)
	for end[len(end)-1] == 0xff {
		end = end[:len(end)-1]
	}
	end[len(end)-1]++
	return end
}

func (s *Shard) getFilter() *keyFilter {
	if s.filter == nil {
		filter, _ := s.store.filters.LoadOrStore(string(s.prefix), new(keyFilter))
		s.filter = filter.(*keyFilter)
	}
	return s.filter
}

// PrefetchFilter is a hint that about keyCount calls of Get follow.
func (s *Shard) PrefetchFilter(keyCount int) { s.getFilter().prefetchBlocks(keyCount) }

// Get returns the value of key, which is valid until the next Get, or nil. It is fastest for ascending keys.
func (s *Shard) Get(key []byte) []byte {
	switch mayExist, isRecent := s.getFilter().lookUpKey(key); {
	case !mayExist:
		return nil
	case isRecent:
		return s.getWithoutIterator(key)
	}
	if s.pointIterator == nil {
		s.pointIterator = s.newIterator(nil)
	}
	if s.err != nil {
		return nil
	}
	if !s.pointIterator.SeekPrefixGE(s.buildStorageKey(key)) {
		s.SetError(s.pointIterator.Error())
		return nil
	}
	value, err := s.pointIterator.ValueAndErr()
	s.SetError(err)
	return value
}

// getWithoutIterator reopens each level that it searches, but stops at the first that has key. That is faster than
// pointIterator for a recently written key.
func (s *Shard) getWithoutIterator(key []byte) []byte {
	if s.err != nil {
		return nil
	}
	value, closer, err := s.store.db.Get(s.buildStorageKey(key))
	if err != nil {
		if !errors.Is(err, pebble.ErrNotFound) {
			s.SetError(err)
		}
		return nil
	}
	s.valueBuffer = append(s.valueBuffer[:0], value...)
	s.SetError(closer.Close())
	return s.valueBuffer
}

// Scan visits the keys that start with prefix in ascending order from startKey, until visit returns false.
func (s *Shard) Scan(prefix, startKey []byte, visit func(key, value []byte) bool) {
	if s.err != nil {
		return
	}
	iterator := s.newIterator(prefix)
	if iterator == nil {
		return
	}
	isValid := iterator.SeekGE(append(s.prefix, startKey...))
	for isValid && visit(iterator.Key()[len(s.prefix):], iterator.Value()) {
		isValid = iterator.Next()
	}
	s.SetError(iterator.Close())
}

// Walk is a paginated Scan of about maxBytes. cursor is empty for the first page, and nextCursor is nil after the
// last. visit receives each key without prefix, and may use the shard.
func (s *Shard) Walk(prefix, cursor []byte, maxBytes int, visit func(key, value []byte)) (nextCursor []byte) {
	s.Scan(prefix, slices.Concat(prefix, cursor), func(key, value []byte) bool {
		if maxBytes <= 0 && len(key) > len(prefix) {
			nextCursor = slices.Clone(key[len(prefix):])
			return false
		}
		maxBytes -= len(key) + len(value)
		visit(key[len(prefix):], value)
		return true
	})
	return nextCursor
}

func (s *Shard) getBatch() *pebble.Batch {
	if s.batch == nil {
		s.batch = s.store.db.NewBatch()
	}
	if smallBatch := s.batch; !s.isBatchLarge && smallBatch.Len() > largeBatchBytes {
		s.batch, s.isBatchLarge = s.store.largeBatches.Get(), true
		if s.batch == nil {
			s.batch = s.store.db.NewBatch(pebble.WithMaxRetainedSizeBytes(maxRetainedBatchBytes))
		}
		s.SetError(errors.Join(s.batch.Apply(smallBatch, nil), smallBatch.Close()))
	}
	return s.batch
}

func (s *Shard) GetPendingBytes() int { return s.getBatch().Len() }

func (s *Shard) Set(key, value []byte) {
	s.getFilter().addKey(key)
	s.SetError(s.getBatch().Set(s.buildStorageKey(key), value, nil))
}

func (s *Shard) Delete(key []byte) {
	s.getFilter().countDeletion()
	s.SetError(s.getBatch().Delete(s.buildStorageKey(key), nil))
}

// DeletePrefix removes the keys that start with prefix at the next Commit. An empty prefix also removes the position.
func (s *Shard) DeletePrefix(prefix []byte) {
	startKey := s.buildStorageKey(prefix)
	s.SetError(s.getBatch().DeleteRange(startKey, getPrefixEnd(startKey), nil))
	if len(prefix) == 0 {
		s.filter = nil
		s.store.filters.Delete(string(s.prefix))
	}
}

// EstimateDiskBytes returns the approximate size of the shard's sstables. It excludes the memtables.
func (s *Shard) EstimateDiskBytes() (uint64, error) {
	return s.store.db.EstimateDiskUsage(s.prefix, getPrefixEnd(s.prefix))
}

// Commit applies the pending writes atomically.
func (s *Shard) Commit() error {
	writeCount := int(s.getBatch().Count())
	if s.err == nil && writeCount > 0 {
		s.SetError(s.batch.Commit(pebble.NoSync))
	}
	s.Close()
	if s.err == nil && s.filter != nil {
		s.filter.rebuildIncrementally(s, int(s.store.maxFilterBytes.Load()), writeCount)
	}
	return s.err
}

// Close discards the uncommitted writes, and releases the step's resources. The shard remains usable.
func (s *Shard) Close() {
	if s.pointIterator != nil {
		s.SetError(s.pointIterator.Close())
	}
	if s.isBatchLarge {
		s.batch.Reset()
		s.store.largeBatches.Put(s.batch)
	} else if s.batch != nil {
		_ = s.batch.Close()
	}
	s.pointIterator, s.batch, s.isBatchLarge = nil, nil, false
}

// Position identifies the input that a shard's state reflects.
type Position struct {
	// Offset is that of the next record.
	Offset int64
	// Fingerprint is a hash of the record before Offset. It detects a recreated or truncated partition.
	Fingerprint uint64
	// Generation is that of the plan under which that record was processed.
	Generation int64
}

var positionKey = []byte{0}

func (p Position) Append(dst []byte) []byte {
	return binary.AppendVarint(binary.AppendUvarint(binary.AppendVarint(dst, p.Offset), p.Fingerprint), p.Generation)
}

func ReadPosition(reader *varint.Reader) Position {
	return Position{reader.ReadVarint(), reader.ReadUvarint(), reader.ReadVarint()}
}

// GetPosition returns the committed position, or zero. It may run concurrently with another Shard of the partition.
func (s *Shard) GetPosition() Position {
	reader := varint.NewReader(s.getWithoutIterator(positionKey))
	return ReadPosition(&reader)
}

func (s *Shard) SetPosition(position Position) { s.Set(positionKey, position.Append(nil)) }

// maxIteratorBytes is how much Snapshot.Scan reads through one iterator. An iterator pins memtables and table files,
// whereas a snapshot pins only the versions of keys that it can see.
const maxIteratorBytes = 4 << 20

// Snapshot is a read-only view of a shard's committed state. It may be used concurrently with the shard.
type Snapshot struct {
	// Position is the shard's position when the snapshot was created.
	Position Position

	snapshot *pebble.Snapshot
	prefix   []byte
}

// NewSnapshot returns a snapshot, which must be closed before the store.
func (s *Shard) NewSnapshot() (*Snapshot, error) {
	position := s.GetPosition()
	if s.err != nil {
		return nil, s.err
	}
	return &Snapshot{position, s.store.db.NewSnapshot(), s.prefix}, nil
}

// Scan visits every key except the position in ascending order, and stops at the first error.
// key and value are valid only during the call to visit.
func (s *Snapshot) Scan(visit func(key, value []byte) error) (err error) {
	for startKey := slices.Concat(s.prefix, getPrefixEnd(positionKey)); startKey != nil && err == nil; {
		startKey, err = s.scanChunk(startKey, visit)
	}
	return err
}

// scanChunk visits about maxIteratorBytes from startKey, and returns the next key, or nil at the end of the shard.
func (s *Snapshot) scanChunk(startKey []byte, visit func(key, value []byte) error) (nextKey []byte, err error) {
	iterator, err := s.snapshot.NewIter(&pebble.IterOptions{LowerBound: startKey, UpperBound: getPrefixEnd(s.prefix)})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, iterator.Close()) }()
	sizeBytes := 0
	for iterator.First(); iterator.Valid(); iterator.Next() {
		if sizeBytes >= maxIteratorBytes {
			return slices.Clone(iterator.Key()), nil
		}
		value, err := iterator.ValueAndErr()
		if err == nil {
			err = visit(iterator.Key()[len(s.prefix):], value)
		}
		if err != nil {
			return nil, err
		}
		sizeBytes += len(iterator.Key()) + len(value)
	}
	return nil, nil
}

func (s *Snapshot) Close() error { return s.snapshot.Close() }
