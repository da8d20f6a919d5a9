// Package varint has the encoding primitives of Tallygate's stored formats: varints, length prefixes and versions.
package varint

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
)

// ErrTruncated is the error of a Reader that read past the end of its input, or read an invalid varint.
var ErrTruncated = errors.New("the data is truncated or corrupt")

// AppendBytes appends b after its length.
func AppendBytes[T ~string | ~[]byte](dst []byte, b T) []byte {
	return append(binary.AppendUvarint(dst, uint64(len(b))), b...)
}

// BeginLengthPrefix reserves a byte for the length of the data that is appended next. EndLengthPrefix writes it.
func BeginLengthPrefix(dst []byte) (_ []byte, start int) { return append(dst, 0), len(dst) }

// EndLengthPrefix writes the length of the data after start, which BeginLengthPrefix returned.
func EndLengthPrefix(dst []byte, start int) []byte {
	size := len(dst) - start - 1
	if size < 0x80 {
		dst[start] = byte(size)
		return dst
	}
	var lengthBuffer [binary.MaxVarintLen64]byte
	return slices.Replace(dst, start, start+1, binary.AppendUvarint(lengthBuffer[:0], uint64(size))...)
}

// Reader decodes values sequentially. After an error it returns zero values, so a decoder checks Err once, at its end.
type Reader struct {
	// A read advances offset and does not reslice data, which avoids a GC write barrier.
	data      []byte
	offset    int
	hasFailed bool
}

// NewReader returns a Reader whose results alias b.
func NewReader(b []byte) Reader { return Reader{data: b} }

func (r *Reader) HasMore() bool { return r.offset < len(r.data) }

func (r *Reader) GetRemaining() []byte { return r.data[r.offset:] }

func (r *Reader) Err() error {
	if r.hasFailed {
		return ErrTruncated
	}
	return nil
}

func (r *Reader) ReadFixedBytes(n uint64) []byte {
	if n > uint64(len(r.data)-r.offset) {
		r.offset, r.hasFailed = len(r.data), true
		return nil
	}
	r.offset += int(n)
	return r.data[r.offset-int(n) : r.offset : r.offset]
}

func (r *Reader) ReadUint8() byte {
	if b := r.ReadFixedBytes(1); b != nil {
		return b[0]
	}
	return 0
}

// ReadUint32 reads four bytes, big-endian.
func (r *Reader) ReadUint32() uint32 {
	if b := r.ReadFixedBytes(4); b != nil {
		return binary.BigEndian.Uint32(b)
	}
	return 0
}

func (r *Reader) ReadUvarint() uint64 {
	v, n := binary.Uvarint(r.GetRemaining())
	if n <= 0 {
		r.offset, r.hasFailed = len(r.data), true
		return 0
	}
	r.offset += n
	return v
}

func (r *Reader) ReadVarint() int64 {
	v := r.ReadUvarint()
	return int64(v>>1) ^ -int64(v&1)
}

// ReadBytes reads a length-prefixed slice, as AppendBytes writes it.
func (r *Reader) ReadBytes() []byte {
	if r.HasMore() && r.data[r.offset] < 0x80 { // Nearly every length is one byte.
		r.offset++
		return r.ReadFixedBytes(uint64(r.data[r.offset-1]))
	}
	return r.ReadFixedBytes(r.ReadUvarint())
}

// ErrNewerFormat means that a later release wrote the data. A consumer must stop, since skipping the record would lose it.
var ErrNewerFormat = errors.New("a later release of Tallygate wrote it; upgrade this one")

// CheckVersion returns an error unless version is from 1 to maxVersion. subject names the data in the message.
func CheckVersion(subject string, version, maxVersion int) error {
	switch {
	case version > maxVersion:
		return fmt.Errorf("%s has format version %d: %w", subject, version, ErrNewerFormat)
	case version < 1:
		return fmt.Errorf("%s has no format version", subject)
	}
	return nil
}
