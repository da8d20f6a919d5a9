package binlog

import (
	"bytes"
	"encoding/binary"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestSpoolRetainsEventsBeforeTruncation(t *testing.T) {
	for seed := range uint64(4) {
		random := rand.New(rand.NewPCG(seed, 0))
		var (
			s          spool
			expected   [][]byte
			endOffsets []int64
		)
		for step := range 120 {
			if len(expected) > 0 && random.IntN(12) == 0 {
				retainedCount := len(expected) - random.IntN(min(len(expected), 12))
				expected, endOffsets = expected[:retainedCount], endOffsets[:retainedCount]
				s.truncate(endOffsets[retainedCount-1])
			}
			event := bytes.Repeat([]byte{byte(step)}, headerSize+random.IntN(spillThresholdBytes/8))
			binary.LittleEndian.PutUint32(event[eventSizeOffset:], uint32(len(event)))
			require.NoError(t, s.add(event))
			expected, endOffsets = append(expected, event), append(endOffsets, s.size())
		}
		require.Positive(t, s.fileBytes, "seed %d", seed)
		var actual [][]byte
		require.NoError(t, s.visitEvents(func(event []byte) error {
			actual = append(actual, slices.Clone(event))
			return nil
		}))
		require.True(t, slices.EqualFunc(expected, actual, bytes.Equal), "seed %d", seed)
		s.reset()
	}
}
