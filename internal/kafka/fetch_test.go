package kafka

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/kafka/recordbatch"
)

func TestUnreadableBatchBecomesOnePlaceholder(t *testing.T) {
	encode := func(offset int64, codec recordbatch.Codec, values ...[]byte) []byte {
		var records []Record
		for _, value := range values {
			records = append(records, Record{Value: value})
		}
		return (&recordbatch.Batch{FirstOffset: offset, Attributes: int16(codec)}).Encode(nil, records)
	}
	value := []byte("x")
	corruptAt := func(index int) []byte {
		encoded := encode(1, recordbatch.None, value, value, value)
		encoded[index] ^= 0x40
		return encoded
	}
	tooLarge := encode(1, recordbatch.Zstd, value, make([]byte, recordbatch.MaxDecompressedBytes), value)
	for name, test := range map[string]struct {
		encoded  []byte
		expected string
	}{
		"too large":         {tooLarge, "3 records at offsets 1 to 3: record batch is too large"},
		"record":            {corruptAt(65), "3 records at offsets 1 to 3: record batch is corrupt"},
		"last offset delta": {corruptAt(25), "1 records at offsets 1 to 1: record batch is corrupt"},
		"magic":             {corruptAt(16), "1 records at offsets 1 to 1: records are not in format v2"},
	} {
		t.Run(name, func(t *testing.T) {
			batches := [][]byte{encode(0, recordbatch.None, value), test.encoded, encode(4, recordbatch.None, value)}
			var actual []string
			for offset := int64(0); offset < 5; {
				// A broker starts its response at the batch that contains the offset.
				firstBatchIndex := []int{0, 1, 1, 1, 2}[offset]
				response := &kmsg.FetchResponseTopicPartition{RecordBatches: slices.Concat(batches[firstBatchIndex:]...)}
				result := FetchResult{StartOffset: offset, NextOffset: offset}
				if offset == 0 {
					require.Error(t, new(FetchResult).decodeBatches(response, new(fetchBuffer), false))
				}
				require.NoError(t, result.decodeBatches(response, new(fetchBuffer), true))
				require.Greater(t, result.NextOffset, offset)
				for _, record := range result.Records {
					actual = append(actual, fmt.Sprint(record.Offset))
					if record.Unreadable != nil {
						require.ErrorContains(t, record.Unreadable, test.expected)
						actual[len(actual)-1] = "placeholder"
					}
				}
				offset = result.NextOffset
			}
			require.Equal(t, []string{"0", "placeholder", "4"}, actual)
		})
	}
}
