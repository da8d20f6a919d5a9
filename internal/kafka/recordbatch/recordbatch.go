// Package recordbatch reads and writes Kafka's record batches, format v2.
//
// Reading copies nothing: records point into the input, or into the caller's scratch buffer for a compressed batch.
package recordbatch

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"sync"
)

// The errors of this package wrap one of these.
var (
	ErrPartial   = errors.New("record batch is truncated")    // This is legal at the end of a fetch response.
	ErrOldFormat = errors.New("records are not in format v2") // They are from before Kafka 0.11.
	ErrCorrupt   = errors.New("record batch is corrupt")
	ErrTooLarge  = errors.New("record batch is too large") // It exceeds MaxDecompressedBytes or MaxEntries.
)

// Byte offsets in a batch's header.
const (
	lengthOffset     = 8
	epochOffset      = 12 // the length counts from here
	magicOffset      = 16
	crcOffset        = 17
	attributesOffset = 21 // the checksum covers from here
	headerSize       = 61
)

const (
	magic = 2

	codecBits        = 0x07
	logAppendTimeBit = 0x08
	transactionalBit = 0x10
	controlBit       = 0x20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Batch is the header of a record batch, with its records still encoded.
type Batch struct {
	FirstOffset int64
	LeaderEpoch int32
	Attributes  int16
	// LastOffsetDelta survives compaction, so it gives the batch's last offset even when RecordCount is 0.
	LastOffsetDelta int32
	FirstTimeMillis int64
	MaxTimeMillis   int64
	ProducerID      int64 // -1 unless the producer is idempotent
	ProducerEpoch   int16
	FirstSequence   int32
	RecordCount     int32

	body []byte
}

func (b *Batch) IsTransactional() bool { return b.Attributes&transactionalBit != 0 }

// IsControl reports whether the batch holds a commit or abort marker.
func (b *Batch) IsControl() bool { return b.Attributes&controlBit != 0 }

func (b *Batch) GetCodec() Codec { return Codec(b.Attributes & codecBits) }

func (b *Batch) SetCodec(codec Codec) { b.Attributes = b.Attributes&^codecBits | int16(codec) }

// ReadBatch checks the format and checksum of the first batch in src. rest is the bytes after it, or src on an error.
func ReadBatch(src []byte) (b Batch, rest []byte, err error) {
	if len(src) <= magicOffset {
		return b, src, ErrPartial
	}
	if src[magicOffset] != magic {
		return b, src, fmt.Errorf("%w: found v%d", ErrOldFormat, src[magicOffset])
	}
	be := binary.BigEndian
	size := epochOffset + int64(int32(be.Uint32(src[lengthOffset:])))
	if size < headerSize {
		return b, src, fmt.Errorf("%w: its length is %d, and the header needs %d bytes", ErrCorrupt, size, headerSize)
	}
	if size > int64(len(src)) {
		return b, src, ErrPartial
	}
	if crc32.Checksum(src[attributesOffset:size], castagnoli) != be.Uint32(src[crcOffset:]) {
		return b, src, fmt.Errorf("%w: wrong checksum", ErrCorrupt)
	}
	b = parseHeader(src)
	b.body = src[headerSize:size]
	return b, src[size:], nil
}

func parseHeader(src []byte) Batch {
	be := binary.BigEndian
	return Batch{
		FirstOffset:     int64(be.Uint64(src)),
		LeaderEpoch:     int32(be.Uint32(src[epochOffset:])),
		Attributes:      int16(be.Uint16(src[attributesOffset:])),
		LastOffsetDelta: int32(be.Uint32(src[23:])),
		FirstTimeMillis: int64(be.Uint64(src[27:])),
		MaxTimeMillis:   int64(be.Uint64(src[35:])),
		ProducerID:      int64(be.Uint64(src[43:])),
		ProducerEpoch:   int16(be.Uint16(src[51:])),
		FirstSequence:   int32(be.Uint32(src[53:])),
		RecordCount:     int32(be.Uint32(src[57:])),
	}
}

// Encode appends to dst a batch from a non-idempotent producer. It numbers records by index, and ignores their Offset.
func Encode(dst []byte, codec Codec, records []Record) []byte {
	b := Batch{LeaderEpoch: -1, Attributes: int16(codec), ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1}
	return b.Encode(dst, records)
}

// Encode appends to dst a batch of records with b's first offset, attributes, codec and producer fields.
func (b *Batch) Encode(dst []byte, records []Record) []byte {
	var firstTimeMillis, maxTimeMillis int64
	for i := range records {
		if i == 0 {
			firstTimeMillis, maxTimeMillis = records[0].TimeMillis, records[0].TimeMillis
		}
		maxTimeMillis = max(maxTimeMillis, records[i].TimeMillis)
	}

	be, start := binary.BigEndian, len(dst)
	dst = be.AppendUint64(dst, uint64(b.FirstOffset))
	dst = be.AppendUint32(dst, 0) // length
	dst = be.AppendUint32(dst, uint32(b.LeaderEpoch))
	dst = append(dst, magic)
	dst = be.AppendUint32(dst, 0) // checksum
	dst = be.AppendUint16(dst, uint16(b.Attributes))
	dst = be.AppendUint32(dst, uint32(len(records)-1))
	dst = be.AppendUint64(dst, uint64(firstTimeMillis))
	dst = be.AppendUint64(dst, uint64(maxTimeMillis))
	dst = be.AppendUint64(dst, uint64(b.ProducerID))
	dst = be.AppendUint16(dst, uint16(b.ProducerEpoch))
	dst = be.AppendUint32(dst, uint32(b.FirstSequence))
	dst = be.AppendUint32(dst, uint32(len(records)))

	if codec := b.GetCodec(); codec == None {
		dst = appendRecords(dst, records, firstTimeMillis)
	} else {
		uncompressed := buffers.Get().(*[]byte)
		*uncompressed = appendRecords((*uncompressed)[:0], records, firstTimeMillis)
		dst = codec.compress(dst, *uncompressed)
		buffers.Put(uncompressed)
	}

	encoded := dst[start:]
	be.PutUint32(encoded[lengthOffset:], uint32(len(encoded)-epochOffset))
	be.PutUint32(encoded[crcOffset:], crc32.Checksum(encoded[attributesOffset:], castagnoli))
	return dst
}

var buffers = sync.Pool{New: func() any { return new([]byte) }}

// Unreadable describes a batch that cannot be decoded.
type Unreadable struct {
	FirstOffset, LastOffset int64
	// RecordCount is at least 1.
	RecordCount int
	Cause       error
}

func (u *Unreadable) Error() string {
	return fmt.Sprintf("cannot decode the batch of %d records at offsets %d to %d: %v",
		u.RecordCount, u.FirstOffset, u.LastOffset, u.Cause)
}

// MakePlaceholder returns a record that replaces the batch, which failed to decode with cause.
func (b *Batch) MakePlaceholder(cause error) Record {
	lastOffset := b.FirstOffset + int64(b.LastOffsetDelta)
	count := min(max(int(b.RecordCount), 1), int(b.LastOffsetDelta)+1)
	unreadable := &Unreadable{b.FirstOffset, lastOffset, count, cause}
	return Record{Offset: lastOffset, TimeMillis: b.MaxTimeMillis, Unreadable: unreadable}
}

// SalvageHeader returns the header of a batch that ReadBatch rejected with an error other than ErrPartial. The broker
// assigns FirstOffset, outside the checksum. The other fields are used only if RecordCount and LastOffsetDelta agree.
// Otherwise the header covers one offset, so that no later record is skipped.
func SalvageHeader(src []byte) Batch {
	if len(src) >= headerSize && src[magicOffset] == magic {
		if b := parseHeader(src); b.RecordCount > 0 && b.RecordCount-1 == b.LastOffsetDelta {
			return b
		}
	}
	return Batch{FirstOffset: int64(binary.BigEndian.Uint64(src)), ProducerID: -1}
}
