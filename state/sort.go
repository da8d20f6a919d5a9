package state

import (
	"bytes"
	"encoding/binary"
	"iter"
	"math/bits"
	"slices"

	"tallygate/internal/bufferpool"
)

var abbreviatedKeyPool bufferpool.Slices[uint64]

// SortIndexes yields the indexes [0, count) in the order of compare, which must order by getKey first. A result of
// getKey only needs to be valid until the next call.
//
// It sorts abbreviated keys: integers that have the first bytes after the keys' common prefix in their high bits, and
// the index in their low bits. It calls compare only for ties, which avoids most cache misses.
func SortIndexes(count int, getKey func(i int) []byte, compare func(a, b int) int) iter.Seq[int] {
	return func(yield func(int) bool) {
		abbreviated := slices.Grow(abbreviatedKeyPool.Get(), count)[:count]
		defer abbreviatedKeyPool.Put(abbreviated)
		indexMask, prefixLength := uint64(1)<<bits.Len(uint(count))-1, findCommonPrefixLength(count, getKey)
		for i := range abbreviated {
			var leadingBytes [8]byte
			copy(leadingBytes[:], getKey(i)[prefixLength:])
			abbreviated[i] = binary.BigEndian.Uint64(leadingBytes[:])&^indexMask | uint64(i)
		}
		slices.Sort(abbreviated)
		for remaining := abbreviated; len(remaining) > 0; {
			tieCount := 1
			for tieCount < len(remaining) && remaining[tieCount]|indexMask == remaining[0]|indexMask {
				tieCount++
			}
			ties := remaining[:tieCount]
			if tieCount > 1 {
				slices.SortFunc(ties, func(a, b uint64) int { return compare(int(a&indexMask), int(b&indexMask)) })
			}
			for _, key := range ties {
				if !yield(int(key & indexMask)) {
					return
				}
			}
			remaining = remaining[tieCount:]
		}
	}
}

func findCommonPrefixLength(count int, getKey func(i int) []byte) int {
	if count == 0 {
		return 0
	}
	prefix := slices.Clone(getKey(0))
	for i := 1; i < count && len(prefix) > 0; i++ {
		for key := getKey(i); !bytes.HasPrefix(key, prefix); {
			prefix = prefix[:len(prefix)-1]
		}
	}
	return len(prefix)
}
