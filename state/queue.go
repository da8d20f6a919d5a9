package state

import (
	"bytes"
	"cmp"
	"encoding/binary"
	"math"
	"slices"

	"tallygate/internal/bufferpool"
	"tallygate/internal/varint"
)

const (
	chunkBytes  = 16 << 10
	maxHeadKeys = 32
)

var (
	itemPool  bufferpool.Slices[Item]
	chunkPool bufferpool.Slices[byte]
)

// Item is an element of a Queue. Time must not be negative; the queue's owner chooses its unit.
type Item struct {
	Time int64
	Data []byte
}

// Queue is a persistent priority queue by event time. It has timers, and changes that are ahead of a watermark.
//
// Items are stored in sorted chunks, keyed by their earliest time, which costs far less than one key per item. An
// item cannot be canceled, so its owner must ignore a stale one. Between two commits of the shard, call PopBefore at
// most once, and before Flush.
type Queue struct {
	shard  *Shard
	prefix []byte
	// headKeys has the sorted keys of the earliest chunks. Point lookups of these let most steps avoid a scan, which
	// reads a block in every level.
	headKeys [][]byte
	// scanStartKey is above headKeys, and at most the key of any other chunk. Seeking to it skips the tombstones of
	// popped chunks, of which a single time can have very many.
	scanStartKey []byte
	// sequence makes the keys of chunks with the same time unique. It is stored under prefix itself.
	sequence uint64

	// items has the added and loaded items until Flush, and PopBefore has returned the first poppedCount of them.
	// Loaded items point into loadedChunks.
	items        []Item
	poppedCount  int
	loadedChunks []byte
}

// OpenQueue returns the queue that is stored in the keys of shard that start with prefix.
func OpenQueue(shard *Shard, prefix []byte) *Queue {
	reader := varint.NewReader(shard.Get(prefix))
	q := &Queue{shard: shard, prefix: slices.Clip(prefix), sequence: reader.ReadUvarint()}
	q.scanStartKey = q.encodeKey(0)
	return q
}

// Add buffers an item. data must not be modified until Flush.
func (q *Queue) Add(time int64, data []byte) { q.items = itemPool.Append(q.items, Item{time, data}) }

// PopBefore removes and returns the stored and buffered items whose Time is less than watermark. They are unordered,
// and valid until Flush.
//
// It loads about maxBytes at most. If that is not enough, reachedTime is less than watermark, and due has every item
// before reachedTime and some of those at reachedTime.
func (q *Queue) PopBefore(watermark int64, maxBytes int) (due []Item, reachedTime int64) {
	reachedTime = watermark
	loadChunk := func(key, chunk []byte) {
		q.shard.Delete(key)
		q.loadedChunks = chunkPool.Append(q.loadedChunks, chunk...)
		q.decodeChunk(q.loadedChunks[len(q.loadedChunks)-len(chunk):], func(item Item) { q.Add(item.Time, item.Data) })
	}
	shouldLoad := func(key []byte) bool {
		if len(q.loadedChunks) >= maxBytes {
			reachedTime = min(reachedTime, q.decodeTime(key))
		}
		return q.decodeTime(key) < reachedTime
	}
	for ; len(q.headKeys) > 0 && shouldLoad(q.headKeys[0]); q.headKeys = q.headKeys[1:] {
		loadChunk(q.headKeys[0], q.shard.Get(q.headKeys[0]))
	}
	if startKey := q.scanStartKey; q.decodeTime(startKey) < reachedTime {
		q.scanStartKey = q.encodeKey(math.MaxInt64)
		q.shard.Scan(q.prefix, startKey, func(key, chunk []byte) bool {
			if !shouldLoad(key) {
				q.scanStartKey = slices.Clone(key)
				return false
			}
			loadChunk(key, chunk)
			return true
		})
	}
	for i, item := range q.items {
		if item.Time < watermark && item.Time <= reachedTime {
			q.items[i], q.items[q.poppedCount] = q.items[q.poppedCount], item
			q.poppedCount++
		}
	}
	return slices.Clip(q.items[:q.poppedCount]), reachedTime
}

// decodeChunk visits the items of chunk. Each is stored as a time delta and length-prefixed data.
func (q *Queue) decodeChunk(chunk []byte, visit func(Item)) {
	reader, time := varint.NewReader(chunk), int64(0)
	for reader.HasMore() {
		time += int64(reader.ReadUvarint())
		visit(Item{time, reader.ReadBytes()})
	}
	q.shard.SetError(reader.Err())
}

// Walk visits one page of the stored items, unordered. cursor and maxBytes are as in Shard.Walk.
func (q *Queue) Walk(cursor []byte, maxBytes int, visit func(Item)) (nextCursor []byte) {
	return q.shard.Walk(q.prefix, cursor, maxBytes, func(key, chunk []byte) {
		if len(key) > 0 {
			q.decodeChunk(chunk, visit)
		}
	})
}

func (q *Queue) encodeKey(time int64) []byte {
	return binary.BigEndian.AppendUint64(q.prefix, uint64(time))
}

func (q *Queue) decodeTime(key []byte) int64 {
	return int64(binary.BigEndian.Uint64(key[len(q.prefix):]))
}

// Flush writes the buffered items that were not popped to the shard.
func (q *Queue) Flush() {
	if len(q.items) > q.poppedCount {
		q.writeItems(q.items[q.poppedCount:])
	}
	itemPool.Put(q.items)
	chunkPool.Put(q.loadedChunks)
	q.items, q.poppedCount, q.loadedChunks = nil, 0, nil
}

func (q *Queue) writeItems(items []Item) {
	var firstTime, previousTime int64
	chunk, sortKey := chunkPool.Get(), make([]byte, 8)
	getSortKey := func(i int) []byte { return binary.BigEndian.AppendUint64(sortKey[:0], uint64(items[i].Time)) }
	compareTimes := func(a, b int) int { return cmp.Compare(items[a].Time, items[b].Time) }
	for i := range SortIndexes(len(items), getSortKey, compareTimes) {
		if len(chunk) >= chunkBytes {
			q.writeChunk(firstTime, chunk)
			chunk = chunk[:0]
		}
		if len(chunk) == 0 {
			firstTime, previousTime = items[i].Time, 0
		}
		chunk = varint.AppendBytes(binary.AppendUvarint(chunk, uint64(items[i].Time-previousTime)), items[i].Data)
		previousTime = items[i].Time
	}
	q.writeChunk(firstTime, chunk)
	chunkPool.Put(chunk)
	q.shard.Set(q.prefix, binary.AppendUvarint(nil, q.sequence))
}

func (q *Queue) writeChunk(firstTime int64, chunk []byte) {
	q.sequence++
	key := binary.AppendUvarint(q.encodeKey(firstTime), q.sequence)
	q.shard.Set(key, chunk)
	if bytes.Compare(key, q.scanStartKey) < 0 {
		index, _ := slices.BinarySearchFunc(q.headKeys, key, bytes.Compare)
		q.headKeys = slices.Insert(q.headKeys, index, key)
		if len(q.headKeys) > maxHeadKeys {
			q.headKeys, q.scanStartKey = q.headKeys[:maxHeadKeys], q.headKeys[maxHeadKeys]
		}
	}
}
