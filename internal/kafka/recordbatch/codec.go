package recordbatch

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
)

// MaxDecompressedBytes limits the decompressed size of one batch. It equals the window size of zstd's highest
// level, so every valid level is accepted.
const MaxDecompressedBytes = 128 << 20

// Codec is a compression codec, numbered as in a batch's attributes.
type Codec int8

const (
	None Codec = iota
	Gzip
	Snappy
	LZ4
	Zstd
)

// The constructors fail only on invalid options, and these are constant.
var (
	zstdDecoder, _ = zstd.NewReader(nil, zstd.WithDecoderMaxMemory(MaxDecompressedBytes), zstd.WithDecoderConcurrency(0))
	// zstdCappedDecoder writes no more than its destination's capacity.
	zstdCappedDecoder, _ = zstd.NewReader(nil, zstd.WithDecoderMaxMemory(MaxDecompressedBytes),
		zstd.WithDecoderConcurrency(0), zstd.WithDecodeAllCapLimit(true))

	zstdEncoder, _ = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderCRC(false),
		zstd.WithWindowSize(1<<20), zstd.WithZeroFrames(true))

	gzipReaders = sync.Pool{New: func() any { return new(gzip.Reader) }}
	gzipWriters = sync.Pool{New: func() any { return gzip.NewWriter(nil) }}
	lz4Readers  = sync.Pool{New: func() any { return lz4.NewReader(nil) }}
	lz4Writers  = sync.Pool{New: func() any {
		w := lz4.NewWriter(nil)
		_ = w.Apply(lz4.BlockSizeOption(lz4.Block64Kb))
		return w
	}}
)

// decompress appends the decompressed src to dst. It allocates for at most maxBytes.
func (c Codec) decompress(dst, src []byte, maxBytes int) (out []byte, err error) {
	switch c {
	case Gzip:
		r := gzipReaders.Get().(*gzip.Reader)
		defer gzipReaders.Put(r)
		if err = r.Reset(bytes.NewReader(src)); err == nil {
			out, err = readCapped(dst, r, maxBytes)
		}
	case Snappy:
		out, err = readSnappy(dst, src, maxBytes)
	case LZ4:
		r := lz4Readers.Get().(*lz4.Reader)
		defer lz4Readers.Put(r)
		r.Reset(bytes.NewReader(src))
		out, err = readCapped(dst, r, maxBytes)
	case Zstd:
		if maxBytes < MaxDecompressedBytes {
			out, err = zstdCappedDecoder.DecodeAll(src, slices.Grow(dst, maxBytes))
			break
		}
		// DecodeAll grows dst by exactly what it needs, which is quadratic over many batches.
		out, err = zstdDecoder.DecodeAll(src, slices.Grow(dst, min(8*len(src), MaxDecompressedBytes)))
	default:
		err = fmt.Errorf("unknown codec %d", c)
	}
	switch {
	case errors.Is(err, ErrTooLarge), errors.Is(err, zstd.ErrDecoderSizeExceeded):
		return nil, fmt.Errorf("%w: it decompresses to more than %d MiB", ErrTooLarge, maxBytes>>20)
	case err != nil:
		return nil, fmt.Errorf("%w: %w", ErrCorrupt, err)
	}
	return out, nil
}

func readCapped(dst []byte, r io.Reader, maxBytes int) ([]byte, error) {
	buf := bytes.NewBuffer(dst)
	n, err := buf.ReadFrom(io.LimitReader(r, int64(maxBytes)+1))
	if n > int64(maxBytes) {
		return nil, ErrTooLarge
	}
	return buf.Bytes(), err
}

// The Java client prefixes its snappy blocks with xerialMagic and two version numbers;
// other clients send one unframed block.
const (
	xerialMagic      = "\x82SNAPPY\x00"
	xerialHeaderSize = 16
)

func readSnappy(dst, src []byte, maxBytes int) (out []byte, err error) {
	limit := len(dst) + maxBytes
	if len(src) < xerialHeaderSize || !bytes.HasPrefix(src, []byte(xerialMagic)) {
		return readSnappyBlock(dst, src, limit)
	}
	for src = src[xerialHeaderSize:]; len(src) > 0 && err == nil; {
		if len(src) < 4 || int64(binary.BigEndian.Uint32(src)) > int64(len(src)-4) {
			return nil, io.ErrUnexpectedEOF
		}
		end := 4 + int(binary.BigEndian.Uint32(src))
		dst, err = readSnappyBlock(dst, src[4:end], limit)
		src = src[end:]
	}
	return dst, err
}

func readSnappyBlock(dst, block []byte, limit int) ([]byte, error) {
	n, err := s2.DecodedLen(block)
	switch {
	case err != nil:
		return nil, err
	case n > limit-len(dst):
		return nil, ErrTooLarge
	case n > 32*len(block): // Snappy expands 3 bytes to at most 64, so the declared length is invalid.
		return nil, s2.ErrCorrupt
	}
	dst = slices.Grow(dst, n)
	_, err = s2.Decode(dst[len(dst):len(dst)+n], block)
	return dst[:len(dst)+n], err
}

// compress appends the compressed form of src to dst.
func (c Codec) compress(dst, src []byte) []byte {
	switch c {
	case Gzip:
		return writeStream(dst, src, &gzipWriters)
	case Snappy:
		buffer := buffers.Get().(*[]byte)
		defer buffers.Put(buffer)
		*buffer = s2.EncodeSnappy((*buffer)[:cap(*buffer)], src)
		return append(dst, *buffer...)
	case LZ4:
		return writeStream(dst, src, &lz4Writers)
	case Zstd:
		return zstdEncoder.EncodeAll(src, dst)
	}
	panic(fmt.Sprintf("recordbatch: cannot compress with codec %d", c))
}

func writeStream(dst, src []byte, writers *sync.Pool) []byte {
	w := writers.Get().(interface {
		io.WriteCloser
		Reset(io.Writer)
	})
	defer writers.Put(w)
	buf := bytes.NewBuffer(dst)
	w.Reset(buf)
	_, _ = w.Write(src) // A write to a bytes.Buffer cannot fail.
	_ = w.Close()
	return buf.Bytes()
}
