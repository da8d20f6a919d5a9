package state

import (
	"errors"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"testing"

	"github.com/cockroachdb/pebble/v2"
	"github.com/stretchr/testify/require"

	"tallygate/internal/varint"
)

func newMemoryOptions() Options {
	return Options{FS: NewMemoryFS(), MemoryBytes: SmallMemoryBytes, Log: slog.New(slog.DiscardHandler)}
}

func openShard(t *testing.T, partition int32) *Shard {
	store, err := Open("/", newMemoryOptions())
	require.NoError(t, err)
	shard := store.OpenShard("topic", partition)
	t.Cleanup(func() {
		shard.Close()
		require.NoError(t, store.Close())
	})
	return shard
}

func TestQueuePopsEachItemOnceInTimeOrder(t *testing.T) {
	t.Parallel()
	for seed := range uint64(20) {
		random, shard := rand.New(rand.NewPCG(seed, 0)), openShard(t, 0)
		queue, pending := OpenQueue(shard, []byte("q")), map[string]int64{}
		var watermark, reachedTime int64
		for step := 0; step < 40 || len(pending) > 0; step++ {
			var due []Item
			for i := range random.IntN(30) * min(1, max(0, 40-step)) {
				item := Item{watermark + random.Int64N(100), fmt.Appendf(nil, "%d.%d.%0*d", step, i, random.IntN(3000), 0)}
				queue.Add(item.Time, item.Data)
				pending[string(item.Data)] = item.Time
			}
			watermark += random.Int64N(20)
			due, reachedTime = queue.PopBefore(watermark, 1<<random.IntN(18))
			for _, item := range due {
				time, found := pending[string(item.Data)]
				require.True(t, found && item.Time == time && item.Time < watermark && item.Time <= reachedTime, "seed %d", seed)
				delete(pending, string(item.Data))
			}
			for _, time := range pending {
				if time < reachedTime {
					t.Fatalf("seed %d: an item at time %d is pending after reachedTime %d", seed, time, reachedTime)
				}
			}
			queue.Flush()
			require.NoError(t, shard.Commit())
			if random.IntN(5) == 0 {
				queue = OpenQueue(shard, []byte("q"))
			}
		}
	}
}

func TestSnapshotIgnoresLaterWritesAndOtherShards(t *testing.T) {
	shard := openShard(t, 255)
	var expected, actual []string
	for i := range 100 {
		expected = append(expected, fmt.Sprintf("k%03d", i))
		shard.Set([]byte(expected[i]), make([]byte, maxIteratorBytes/40))
	}
	shard.SetPosition(Position{7, 8, 3})
	neighbor := shard.store.OpenShard("topic", 256)
	neighbor.Set([]byte("other"), nil)
	require.NoError(t, errors.Join(shard.Commit(), neighbor.Commit()))
	snapshot, err := shard.NewSnapshot()
	require.NoError(t, err)
	defer snapshot.Close()
	shard.DeletePrefix(nil)
	require.NoError(t, errors.Join(shard.Commit(), shard.store.Flush()))

	require.NoError(t, snapshot.Scan(func(key, value []byte) error {
		require.Len(t, value, maxIteratorBytes/40)
		actual = append(actual, string(key))
		return nil
	}))
	require.Equal(t, expected, actual)
	require.Equal(t, Position{7, 8, 3}, snapshot.Position)
}

func TestOpenUpgradesVersion1Store(t *testing.T) {
	options := newMemoryOptions()
	store, err := Open("/", options)
	require.NoError(t, err)
	require.NoError(t, errors.Join(store.db.Set(versionKey, []byte("1"), pebble.NoSync), store.Close()))
	store, err = Open("/", options)
	require.NoError(t, err)
	defer store.Close()
	version, closer, err := store.db.Get(versionKey)
	require.NoError(t, err)
	defer closer.Close()
	require.Equal(t, fmt.Sprint(FormatVersion), string(version))
}

func TestOpenRejectsAndPreservesStoreOfLaterVersion(t *testing.T) {
	options := newMemoryOptions()
	store, err := Open("/", options)
	require.NoError(t, err)
	require.NoError(t, store.db.Set(versionKey, fmt.Append(nil, FormatVersion+1), pebble.NoSync))
	require.NoError(t, store.Close())
	for range 2 {
		_, err = Open("/", options)
		require.ErrorIs(t, err, varint.ErrNewerFormat)
	}
}

func TestQueueScanStartsAfterTombstones(t *testing.T) {
	shard := openShard(t, 0)
	queue := OpenQueue(shard, []byte("q"))
	queue.PopBefore(1, 1)
	for range 100 {
		queue.Add(7, []byte("same time"))
		queue.Flush()
	}
	for remainingCount := 100; remainingCount > 0; remainingCount-- {
		require.NoError(t, shard.Commit())
		require.NotNil(t, shard.Get(queue.scanStartKey), "%d chunks remain", remainingCount)
		due, _ := queue.PopBefore(8, 1)
		require.Len(t, due, 1)
		queue.Flush()
	}
}
