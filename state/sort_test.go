package state

import (
	"bytes"
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSortIndexesEqualsStableSort(t *testing.T) {
	for seed := range uint64(50) {
		random := rand.New(rand.NewPCG(seed, 0))
		var keys [][]byte
		var expected []int
		commonPrefix := bytes.Repeat([]byte{1}, random.IntN(12))
		for i := range random.IntN(1 << random.IntN(13)) {
			key := make([]byte, random.IntN(20))
			if len(key) > 0 {
				key[random.IntN(len(key))] = byte(random.IntN(3))
			}
			keys, expected = append(keys, slices.Concat(commonPrefix, key)), append(expected, i)
		}
		slices.SortStableFunc(expected, func(a, b int) int { return bytes.Compare(keys[a], keys[b]) })
		compare := func(a, b int) int { return cmp.Or(bytes.Compare(keys[a], keys[b]), a-b) }
		actual := slices.Collect(SortIndexes(len(keys), func(i int) []byte { return keys[i] }, compare))
		require.Equal(t, expected, actual, "seed %d", seed)
	}
}
