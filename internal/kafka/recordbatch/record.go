package recordbatch

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"slices"

	"tallygate/internal/varint"
)

// MaxEntries limits the record count and the header count of one batch. MaxDecompressedBytes does not bound memory,
// since an empty entry is many times larger decoded than encoded.
const MaxEntries = 1 << 20

const minRecordBytes = 7

// Header is a record header. A null value is nil.
type Header struct {
	Key   string
	Value []byte
}

// Record is one record. A null key or value is nil; an empty one is not.
type Record struct {
	Offset     int64
	TimeMillis int64 // The broker's time if the topic uses LogAppendTime.
	Key, Value []byte
	Headers    []Header
	// Unreadable is set in the placeholder for an undecodable batch. Only Offset and TimeMillis are then valid.
	Unreadable *Unreadable
}

// Size returns the bytes in the record's key, value and headers.
func (r *Record) Size() int {
	size := len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		size += len(h.Key) + len(h.Value)
	}
	return size
}

// DecodeRecords appends the batch's records to records. It decompresses by appending to *scratch, so the results of
// earlier calls stay valid until the caller truncates that. On an error, records keeps its length.
func (b *Batch) DecodeRecords(records []Record, scratch *[]byte) ([]Record, error) {
	return b.DecodeRecordsWithLimit(records, scratch, MaxDecompressedBytes)
}

// DecodeRecordsWithLimit is DecodeRecords, but returns ErrTooLarge if the batch decompresses to more than maxBytes.
func (b *Batch) DecodeRecordsWithLimit(records []Record, scratch *[]byte, maxBytes int) ([]Record, error) {
	if b.RecordCount > MaxEntries {
		return records, fmt.Errorf("%w: more than %d records", ErrTooLarge, MaxEntries)
	}
	if b.RecordCount == 0 && len(b.body) == 0 {
		return records, nil // Compaction emptied the batch, so its codec is irrelevant.
	}
	body := b.body
	if codec := b.GetCodec(); codec != None {
		grown, err := codec.decompress(*scratch, body, maxBytes)
		if err != nil {
			return records, err
		}
		body, *scratch = grown[len(*scratch):], grown
	}

	start := len(records)
	records = slices.Grow(records, min(max(int(b.RecordCount), 0), len(body)/minRecordBytes))
	batchReader := fieldReader{varint.NewReader(body)}
	var headers headerSlab
	for i := range b.RecordCount {
		fields := fieldReader{varint.NewReader(batchReader.readField())}
		fields.ReadFixedBytes(1) // The attributes, which Kafka does not use.
		record := Record{
			TimeMillis: b.FirstTimeMillis + fields.ReadVarint(), Offset: b.FirstOffset + fields.ReadVarint(),
			Key: fields.readField(), Value: fields.readField(),
		}
		if b.Attributes&logAppendTimeBit != 0 {
			record.TimeMillis = b.MaxTimeMillis
		}
		headerCount := fields.ReadVarint()
		if headerCount > int64(MaxEntries-len(headers.headers)) {
			return records[:start], fmt.Errorf("%w: more than %d headers", ErrTooLarge, MaxEntries)
		} else if headerCount > 0 {
			record.Headers = headers.readHeaders(&fields, int(headerCount))
		}
		if !fields.isFullyRead() || int64(len(record.Headers)) != headerCount {
			return records[:start], fmt.Errorf("%w: record %d is malformed", ErrCorrupt, i)
		}
		records = append(records, record)
	}
	if b.RecordCount < 0 || !batchReader.isFullyRead() {
		return records[:start], fmt.Errorf("%w: it does not hold the %d records that it declares", ErrCorrupt, b.RecordCount)
	}
	return records, nil
}

// headerSlab stores the headers of a batch in one slice, which avoids an allocation per record.
type headerSlab struct {
	headers  []Header
	previous []Header
}

func (s *headerSlab) readHeaders(fields *fieldReader, count int) []Header {
	start := len(s.headers)
	for i := range count {
		key, value := fields.readField(), fields.readField()
		if key == nil {
			break
		}
		// Consecutive records usually have the same header keys, so the string is reused.
		if i < len(s.previous) && s.previous[i].Key == string(key) {
			s.headers = append(s.headers, Header{s.previous[i].Key, value})
		} else {
			s.headers = append(s.headers, Header{string(key), value})
		}
	}
	s.previous = s.headers[start:len(s.headers):len(s.headers)]
	return s.previous
}

type fieldReader struct{ varint.Reader }

func (r *fieldReader) isFullyRead() bool { return r.Err() == nil && !r.HasMore() }

func (r *fieldReader) readField() []byte {
	length := r.ReadVarint()
	if length < 0 {
		return nil // Kafka reads any negative length as null.
	}
	return r.ReadFixedBytes(uint64(length))
}

func appendRecords(dst []byte, records []Record, firstTimeMillis int64) []byte {
	for i := range records {
		r := &records[i]
		size := 1 + getVarintSize(r.TimeMillis-firstTimeMillis) + getVarintSize(int64(i)) +
			getFieldSize(len(r.Key)) + getFieldSize(len(r.Value)) + getVarintSize(int64(len(r.Headers)))
		for _, h := range r.Headers {
			size += getFieldSize(len(h.Key)) + getFieldSize(len(h.Value))
		}

		dst = append(binary.AppendVarint(dst, int64(size)), 0)
		dst = binary.AppendVarint(dst, r.TimeMillis-firstTimeMillis)
		dst = binary.AppendVarint(dst, int64(i))
		dst = appendField(appendField(dst, r.Key), r.Value)
		dst = binary.AppendVarint(dst, int64(len(r.Headers)))
		for _, h := range r.Headers {
			dst = append(binary.AppendVarint(dst, int64(len(h.Key))), h.Key...)
			dst = appendField(dst, h.Value)
		}
	}
	return dst
}

func appendField(dst, field []byte) []byte {
	if field == nil {
		return binary.AppendVarint(dst, -1)
	}
	return append(binary.AppendVarint(dst, int64(len(field))), field...)
}

// getFieldSize is also correct for null, since the lengths -1 and 0 both take one byte.
func getFieldSize(n int) int { return getVarintSize(int64(n)) + n }

func getVarintSize(v int64) int {
	zigzag := uint64(v<<1 ^ v>>63)
	return (bits.Len64(zigzag|1) + 6) / 7
}
