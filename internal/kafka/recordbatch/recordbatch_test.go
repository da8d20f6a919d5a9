package recordbatch

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"testing"

	"github.com/klauspost/compress/snappy/xerial"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

var codecs = []Codec{None, Gzip, Snappy, LZ4, Zstd}

func generateRecords(rng *rand.Rand, n int) []Record {
	field := func() []byte {
		if rng.IntN(5) == 0 {
			return nil
		}
		return bytes.Repeat([]byte{byte(rng.Int())}, rng.IntN(3)*rng.IntN(200))
	}
	records := make([]Record, n)
	for i := range records {
		records[i] = Record{Offset: int64(i), TimeMillis: 1e12 + rng.Int64N(1e9), Key: field(), Value: field()}
		for range rng.IntN(3) {
			records[i].Headers = append(records[i].Headers, Header{fmt.Sprint(rng.IntN(2)), field()})
		}
	}
	return records
}

func decodeBatch(src []byte) ([]Record, error) {
	b, _, err := ReadBatch(src)
	if err != nil {
		return nil, err
	}
	return b.DecodeRecords(nil, new([]byte))
}

// fixHeader recomputes the length and the checksum of a modified batch.
func fixHeader(encoded []byte) []byte {
	binary.BigEndian.PutUint32(encoded[lengthOffset:], uint32(len(encoded)-epochOffset))
	binary.BigEndian.PutUint32(encoded[crcOffset:], crc32.Checksum(encoded[attributesOffset:], castagnoli))
	return encoded
}

func TestDecodeKeepsEarlierRecordsValid(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 1))
	var src, scratch []byte
	var expected, actual []Record
	for i := range 50 {
		records := generateRecords(rng, rng.IntN(400))
		src, expected = Encode(src, codecs[i%len(codecs)], records), append(expected, records...)
	}
	for len(src) > 0 {
		b, rest, err := ReadBatch(src)
		require.NoError(t, err)
		actual, err = b.DecodeRecords(actual, &scratch)
		require.NoError(t, err)
		src = rest
	}
	require.Equal(t, expected, actual)
}

func TestFranzGoDecodesEncodedBatches(t *testing.T) {
	expected := generateRecords(rand.New(rand.NewPCG(2, 2)), 100)
	for _, codec := range codecs {
		b := Batch{Attributes: int16(codec) | transactionalBit, ProducerID: 7, ProducerEpoch: 3}
		actual, _ := kgo.ProcessFetchPartition(kgo.ProcessFetchPartitionOpts{},
			&kmsg.FetchResponseTopicPartition{RecordBatches: b.Encode(nil, expected)}, kgo.DefaultDecompressor(), nil)
		require.NoError(t, actual.Err)
		require.Len(t, actual.Records, len(expected))
		for i, r := range actual.Records {
			require.Equal(t, expected[i].Value, r.Value)
			require.Equal(t, expected[i].TimeMillis, r.Timestamp.UnixMilli())
			require.Len(t, r.Headers, len(expected[i].Headers))
			require.EqualValues(t, 7, r.ProducerID)
			require.True(t, r.Attrs.IsTransactional())
		}
	}
}

func TestXerialFraming(t *testing.T) {
	expected := generateRecords(rand.New(rand.NewPCG(3, 3)), 2000)
	header := Encode(nil, Snappy, expected)[:headerSize]
	actual, err := decodeBatch(fixHeader(append(header, xerial.Encode(nil, Encode(nil, None, expected)[headerSize:])...)))
	require.NoError(t, err)
	require.Equal(t, expected, actual)
}

func TestLogAppendTimeReplacesTheProducersTimes(t *testing.T) {
	b := Batch{Attributes: logAppendTimeBit, FirstOffset: 40}
	actual, err := decodeBatch(b.Encode(nil, []Record{{TimeMillis: 5}, {TimeMillis: 9}}))
	require.NoError(t, err)
	require.Equal(t, []Record{{Offset: 40, TimeMillis: 9}, {Offset: 41, TimeMillis: 9}}, actual)
}

func TestInvalidBatchesReturnSpecificErrors(t *testing.T) {
	valid := Encode(nil, None, []Record{{Value: []byte("v")}})
	for n := range valid {
		_, err := decodeBatch(valid[:n])
		require.ErrorIs(t, err, ErrPartial)
	}
	withByte := func(at int, to byte) []byte {
		c := bytes.Clone(valid)
		c[at] = to
		return c
	}
	for _, c := range []struct {
		src      []byte
		expected error
	}{
		{withByte(magicOffset, 1), ErrOldFormat},
		{withByte(len(valid)-2, 'w'), ErrCorrupt},
		{fixHeader(withByte(headerSize-1, 2)), ErrCorrupt},
		{fixHeader(withByte(headerSize-1, 0)), ErrCorrupt},
		{fixHeader(withByte(headerSize-4, 1)), ErrTooLarge},
		{fixHeader(withByte(attributesOffset+1, 7)), ErrCorrupt},
	} {
		_, err := decodeBatch(c.src)
		require.ErrorIs(t, err, c.expected)
	}
}

func TestDecompressedSizeIsCapped(t *testing.T) {
	huge := make([]byte, MaxDecompressedBytes+1)
	for _, codec := range codecs[1:] {
		_, err := codec.decompress(nil, codec.compress(nil, huge), MaxDecompressedBytes)
		require.ErrorIs(t, err, ErrTooLarge, "codec %d", codec)
	}
}

func TestDecodeDoesNotAllocatePerRecord(t *testing.T) {
	records := make([]Record, 1000)
	for i := range records {
		records[i] = Record{Value: []byte("value"), Headers: []Header{{"trace", []byte("1")}}}
	}
	b, _, err := ReadBatch(Encode(nil, Zstd, records))
	require.NoError(t, err)
	var scratch []byte
	require.Less(t, testing.AllocsPerRun(5, func() {
		scratch = scratch[:0]
		records, _ = b.DecodeRecords(records[:0], &scratch)
	}), 30.0)
}

func FuzzRecords(f *testing.F) {
	for _, codec := range codecs {
		f.Add(Encode(nil, codec, generateRecords(rand.New(rand.NewPCG(4, 4)), 3)))
	}
	f.Fuzz(func(t *testing.T, src []byte) {
		_, _ = decodeBatch(src)
		if len(src) < headerSize {
			return
		}
		first, err := decodeBatch(fixHeader(bytes.Clone(src)))
		if err != nil {
			return
		}
		for i := range first {
			first[i].Offset = int64(i)
		}
		second, err := decodeBatch(Encode(nil, None, first))
		require.NoError(t, err)
		require.Equal(t, first, second)
	})
}
