package state

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var restartCount = flag.Int("restarts", 4, "the number of times that the randomized shard test opens its store")

// The store is small enough that its key filters are rebuilt and its sstables are compacted.
func TestShardEqualsMapUnderRandomWritesAndRestarts(t *testing.T) {
	t.Parallel()
	random, options := rand.New(rand.NewPCG(1, 0)), newMemoryOptions()
	options.MemoryBytes = 512 << 10
	model := map[string]string{}
	var compactionCount int64
	for range *restartCount {
		store, err := Open("/", options)
		require.NoError(t, err)
		store.SetShardCount(8)
		for step := range 15 {
			shard, writes := store.OpenShard("topic", 0), map[string]string{}
			if random.IntN(20) == 0 {
				prefix := []string{"", "k1"}[random.IntN(2)]
				shard.DeletePrefix([]byte(prefix))
				require.NoError(t, shard.Commit())
				maps.DeleteFunc(model, func(key, _ string) bool { return strings.HasPrefix(key, prefix) })
			}
			for range 500 {
				key := fmt.Sprint("k", random.IntN(20_000))
				if actual := string(shard.Get([]byte(key))); actual != model[key] {
					require.Equal(t, model[key], actual, "%s in step %d", key, step)
				}
				if random.IntN(4) == 0 {
					writes[key] = ""
					shard.Delete([]byte(key))
				} else {
					writes[key] = fmt.Sprintf("%0*d", random.IntN(200), random.Int())
					shard.Set([]byte(key), []byte(writes[key]))
				}
			}
			if random.IntN(20) > 0 {
				require.NoError(t, shard.Commit())
				maps.Copy(model, writes)
			}
			shard.Close()
		}
		shard, stored := store.OpenShard("topic", 0), map[string]string{}
		shard.Scan(nil, nil, func(key, value []byte) bool {
			stored[string(key)] = string(value)
			return true
		})
		maps.DeleteFunc(model, func(_, value string) bool { return value == "" })
		require.True(t, maps.Equal(model, stored), "the %d scanned keys differ from the model's %d", len(stored), len(model))
		shard.Close()
		compactionCount += store.db.Metrics().Compact.Count
		require.NoError(t, store.Close())
	}
	require.Positive(t, compactionCount)
}

func TestKeyFilterRespectsMemoryLimitAndRejectsMostAbsentKeys(t *testing.T) {
	t.Parallel()
	shard := openShard(t, 0)
	const maxFilterBytes = SmallMemoryBytes / filterMemoryDivisor / 8
	shard.store.SetShardCount(8)
	for i := range 100_000 {
		shard.Set(fmt.Append(nil, "k", i), []byte{1})
		if i%1000 == 999 {
			require.NoError(t, shard.Commit())
		}
	}
	require.Equal(t, maxFilterBytes, len(shard.filter.current.blocks)*blockBytes)
	negativeCount := 0
	for i := range 10_000 {
		if mayExist, _ := shard.filter.lookUpKey(fmt.Append(nil, "other", i)); !mayExist {
			negativeCount++
		}
	}
	require.Greater(t, negativeCount, 9_800)
}

func TestUndersizedKeyFilterIsNotRebuiltRepeatedly(t *testing.T) {
	t.Parallel()
	shard := openShard(t, 0)
	shard.store.SetShardCount(1024)
	const keyCount = 200_000
	for i := range keyCount {
		shard.Set(fmt.Append(nil, "k", i), []byte{1})
	}
	for shard.filter.current == nil || len(shard.filter.current.blocks) < recentFilterDivisor {
		require.NoError(t, shard.Commit())
	}
	original := shard.filter.current
	for i := range keyCount / 5 {
		shard.Delete(fmt.Append(nil, "k", i))
		if i%100 == 99 {
			require.NoError(t, shard.Commit())
		}
	}
	require.Equal(t, keyCount/5, original.deletedCount)
	require.Empty(t, shard.filter.rebuildCursor, "a rebuild has started")
}

func TestLargeBatchIsAtomic(t *testing.T) {
	shard, value := openShard(t, 0), make([]byte, largeBatchBytes/10)
	for step, shouldCommit := range []bool{true, false, true} {
		for i := range 25 {
			shard.Set([]byte{'k', byte(step), byte(i)}, value)
		}
		if shouldCommit {
			require.NoError(t, shard.Commit())
		}
		shard.Close()
	}
	stored := map[byte]int{}
	shard.Scan(nil, nil, func(key, _ []byte) bool {
		stored[key[1]]++
		return true
	})
	require.Equal(t, map[byte]int{0: 25, 2: 25}, stored)
}
