package state

import (
	"cmp"
	"math/bits"
	"runtime"
	"slices"

	"github.com/cespare/xxhash/v2"
)

const (
	// keysPerBlock gives a false-positive rate of about 1%.
	keysPerBlock = 48
	blockBytes   = 64
	growthFactor = 8
	// recentFilterDivisor sizes the filter of recent keys for about as many keys as a memtable has.
	recentFilterDivisor = 512
	// Each commit advances a rebuild by minRebuildKeys, plus rebuildKeysPerWrite for each key that it wrote.
	minRebuildKeys      = 20_000
	rebuildKeysPerWrite = 64
)

// bloomFilter is a blocked Bloom filter: all bits of a key are in one cache line.
type bloomFilter struct {
	blocks [][blockBytes / 8]uint64
	// deletedCount counts the deleted keys, whose bits remain set.
	addedCount, deletedCount int
}

func newBloomFilter(blockCount int) *bloomFilter {
	return &bloomFilter{blocks: make([][blockBytes / 8]uint64, blockCount)}
}

func (b *bloomFilter) isSaturated() bool { return b.addedCount > len(b.blocks)*keysPerBlock }

// probeHash reports whether hash may have been added before this call. If shouldAdd is set, it also adds hash.
func (b *bloomFilter) probeHash(hash uint64, shouldAdd bool) bool {
	index, bitSelector := bits.Mul64(hash, uint64(len(b.blocks)))
	block, missingBits := &b.blocks[index], uint64(0)
	bitSelector *= 0x9e3779b97f4a7c15
	for i := range block {
		bit := uint64(1) << (bitSelector >> (58 - 6*i) & 63)
		missingBits |= bit &^ block[i]
		if shouldAdd {
			block[i] |= bit
		}
	}
	if shouldAdd && missingBits != 0 {
		b.addedCount++
	}
	return missingBits == 0
}

// keyFilter is a Bloom filter of a shard's keys. Most lookups are for new keys, and a miss in Pebble, which searches
// every level, costs more than the rest of a record's processing. The filter is not stored: it is built from an
// incremental scan when the store is opened, and again when it is saturated.
type keyFilter struct {
	// current has all keys. next is being rebuilt: it has the keys before rebuildCursor, and those set since the
	// rebuild started. Either may be nil.
	current, next *bloomFilter
	rebuildCursor []byte
	// recent has two generations of recently set keys. They rotate when recent[0] is saturated.
	recent [2]*bloomFilter
}

func (f *keyFilter) lookUpKey(key []byte) (mayExist, isRecent bool) {
	hash := xxhash.Sum64(key)
	if f.current != nil && !f.current.probeHash(hash, false) {
		return false, false
	}
	return true, slices.ContainsFunc(f.recent[:], func(b *bloomFilter) bool { return b != nil && b.probeHash(hash, false) })
}

// prefetchBlocks loads the filters into the CPU cache, if a sequential read is cheaper than keyCount cache misses.
func (f *keyFilter) prefetchBlocks(keyCount int) {
	const blocksPerCacheMiss = 32
	for _, filter := range [...]*bloomFilter{f.current, f.next} {
		if filter != nil && len(filter.blocks) < keyCount*blocksPerCacheMiss {
			var sum uint64
			for i := range filter.blocks {
				sum += filter.blocks[i][0]
			}
			runtime.KeepAlive(sum)
		}
	}
}

func (f *keyFilter) addKey(key []byte) {
	hash := xxhash.Sum64(key)
	for _, filter := range [...]*bloomFilter{f.current, f.next, f.recent[0]} {
		if filter != nil {
			filter.probeHash(hash, true)
		}
	}
}

func (f *keyFilter) countDeletion() {
	if f.current != nil {
		f.current.deletedCount++
	}
}

// startRebuildIfNeeded starts a rebuild if there is no filter, if the filter is far above maxBlocks, or if it is
// saturated and can either grow or drop many deleted keys.
func (f *keyFilter) startRebuildIfNeeded(maxBlocks int) {
	latest, blockCount := cmp.Or(f.next, f.current), maxBlocks/growthFactor
	if latest != nil {
		liveKeyCount := latest.addedCount - latest.deletedCount
		blockCount = min(max(growthFactor*liveKeyCount/keysPerBlock, blockCount), maxBlocks)
		size := len(latest.blocks)
		canImprove := blockCount > size+size/4 || latest.deletedCount > latest.addedCount/4
		if size <= 2*maxBlocks && (!latest.isSaturated() || !canImprove) {
			return
		}
	}
	f.next, f.rebuildCursor = newBloomFilter(blockCount), nil
}

// rebuildIncrementally runs after a commit of writeCount writes to shard. A new filter has at most maxBytes.
func (f *keyFilter) rebuildIncrementally(shard *Shard, maxBytes, writeCount int) {
	maxBlocks := max(maxBytes/blockBytes, recentFilterDivisor)
	if f.recent[0] == nil || f.recent[0].isSaturated() {
		f.recent = [2]*bloomFilter{newBloomFilter(maxBlocks / recentFilterDivisor), f.recent[0]}
	}
	f.startRebuildIfNeeded(maxBlocks)
	if f.next == nil {
		return
	}
	keyBudget, startKey := minRebuildKeys+rebuildKeysPerWrite*writeCount, f.rebuildCursor
	f.rebuildCursor = nil
	shard.Scan(nil, startKey, func(key, _ []byte) bool {
		if keyBudget == 0 {
			f.rebuildCursor = slices.Clone(key)
			return false
		}
		keyBudget--
		if f.next.probeHash(xxhash.Sum64(key), true) {
			// Count false positives too. Otherwise an undersized filter would undercount, and be rebuilt too often.
			f.next.addedCount++
		}
		return true
	})
	if shard.err != nil {
		f.next = nil
	} else if f.rebuildCursor == nil {
		f.current, f.next = f.next, nil
	}
}
