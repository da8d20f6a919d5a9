package proxy

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/bits"
	"sync"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// maxRequestBytes is Kafka's default for socket.request.max.bytes.
const maxRequestBytes = 100 << 20

// Sizes and offsets in a frame, which starts with its size field.
const (
	sizeFieldBytes       = 4
	requestVersionOffset = 6
	correlationIDOffset  = 8
	clientIDOffset       = 12
	responseHeaderBytes  = 8
)

var errMalformed = errors.New("malformed frame")

// frame is one encoded request or response, in a pooled buffer.
type frame struct {
	bytes []byte
	// unreadBytes is the size of the remainder that has not been read from the connection. A frameStream relays it.
	unreadBytes int
	// reservation is the zero value if the frame is not counted in a memoryPool.
	reservation reservation[*session]
}

// Buffers of up to 1<<maxPooledBits bytes are pooled by size class, so that a small frame never retains a large buffer.
const minPooledBits, maxPooledBits = 9, 21

var framePools [maxPooledBits + 1]sync.Pool

func getSizeClass(size int) int { return max(minPooledBits, bits.Len(uint(max(size, 1)-1))) }

// getBufferSize returns the capacity of the buffer that newFrame(size) returns.
func getBufferSize(size int) int {
	if class := getSizeClass(size); class <= maxPooledBits {
		return 1 << class
	}
	return size
}

// newFrame returns a frame of size bytes with undefined content.
func newFrame(size int) *frame {
	if class := getSizeClass(size); class <= maxPooledBits {
		if f, ok := framePools[class].Get().(*frame); ok {
			f.bytes = f.bytes[:size]
			return f
		}
	}
	return &frame{bytes: make([]byte, size, getBufferSize(size))}
}

func (f *frame) release() {
	f.reservation.release()
	f.unreadBytes = 0
	if class := bits.Len(uint(cap(f.bytes))) - 1; class >= minPooledBits && class <= maxPooledBits {
		framePools[class].Put(f)
	}
}

// peekFrameSize returns the size of the next frame, including its size field. It returns io.EOF only between frames.
func peekFrameSize(r *bufio.Reader, limit int) (int, error) {
	prefix, err := r.Peek(sizeFieldBytes)
	if err != nil {
		if len(prefix) > 0 {
			err = io.ErrUnexpectedEOF
		}
		return 0, err
	}
	size := int64(binary.BigEndian.Uint32(prefix))
	if size > int64(limit) {
		return 0, fmt.Errorf("%w: size %d exceeds the limit of %d bytes (is TLS enabled on only one side?)",
			errMalformed, size, limit)
	}
	return sizeFieldBytes + int(size), nil
}

// readFrameStart reads up to streamChunkBytes of a frame of size bytes.
func readFrameStart(r io.Reader, size int) (*frame, error) {
	f := newFrame(min(size, streamChunkBytes))
	f.unreadBytes = size - len(f.bytes)
	return f, readFully(r, f.bytes)
}

// readFully fills buffer from within a frame, so it reports any error as io.ErrUnexpectedEOF.
func readFully(r io.Reader, buffer []byte) error {
	if n, err := io.ReadFull(r, buffer); err != nil {
		return fmt.Errorf("%d more bytes of a frame were expected: %w", len(buffer)-n, io.ErrUnexpectedEOF)
	}
	return nil
}

// copyWithBody returns a new frame with the first bodyOffset bytes of f, followed by body.
func (f *frame) copyWithBody(bodyOffset int, body interface{ AppendTo([]byte) []byte }) *frame {
	copied := newFrame(min(len(f.bytes), 1<<maxPooledBits))
	copied.bytes = body.AppendTo(append(copied.bytes[:0], f.bytes[:bodyOffset]...))
	binary.BigEndian.PutUint32(copied.bytes, uint32(len(copied.bytes)-sizeFieldBytes))
	return copied
}

// request is a client's frame with its parsed header.
type request struct {
	*frame
	// body has only the API key and version until decodeBody is called.
	body          kmsg.Request
	bodyOffset    int
	correlationID uint32
	clientID      []byte
}

func readInt16(data []byte) int16 { return int16(binary.BigEndian.Uint16(data)) }

func parseRequest(f *frame) (request, error) {
	data := f.bytes
	if len(data) < clientIDOffset+2 {
		return request{}, fmt.Errorf("%w: %d bytes are too few for a request header", errMalformed, len(data))
	}
	key, version := readInt16(data[sizeFieldBytes:]), readInt16(data[requestVersionOffset:])
	maxVersion, isSupported := getMaxVersion(key)
	if !isSupported || version < 0 || version > maxVersion && key != kmsg.ApiVersions.Int16() {
		return request{}, fmt.Errorf("%w: the gate does not support version %d of API %d (%s)", errMalformed, version,
			key, kmsg.NameForKey(key))
	}
	r := request{frame: f, body: kmsg.RequestForKey(key), correlationID: binary.BigEndian.Uint32(data[correlationIDOffset:])}
	r.body.SetVersion(version)
	if f.unreadBytes > 0 {
		return r, nil // The header of a streamed request can extend past its first chunk.
	}
	r.bodyOffset = clientIDOffset + 2 + max(0, int(readInt16(data[clientIDOffset:])))
	if r.bodyOffset > len(data) {
		return request{}, fmt.Errorf("%w: the client ID ends at byte %d of %d", errMalformed, r.bodyOffset, len(data))
	}
	r.clientID = data[clientIDOffset+2 : r.bodyOffset]
	var err error
	if r.body.IsFlexible() {
		r.bodyOffset, err = skipTags(data, r.bodyOffset)
	}
	return r, err
}

// decodeBody decodes into r.body, whose byte slices then alias the frame.
func (r request) decodeBody() error {
	if r.unreadBytes > 0 {
		return fmt.Errorf("%w: a %s request is larger than %d bytes", errMalformed, kmsg.NameForKey(r.body.Key()),
			streamChunkBytes)
	}
	if err := r.body.ReadFrom(r.bytes[r.bodyOffset:]); err != nil {
		return fmt.Errorf("%w: %s request: %w", errMalformed, kmsg.NameForKey(r.body.Key()), err)
	}
	return nil
}

func decodeResponse(f *frame, req kmsg.Request) (body kmsg.Response, bodyOffset int, err error) {
	body, bodyOffset = req.ResponseKind(), responseHeaderBytes
	if req.Key() == kmsg.ApiVersions.Int16() {
		// An ApiVersions response has no tagged fields in its header, since it precedes version negotiation.
		if len(f.bytes) >= bodyOffset+2 && readInt16(f.bytes[bodyOffset:]) == kerr.UnsupportedVersion.Code {
			body.SetVersion(0) // The body of this error always has version 0.
		}
	} else if body.IsFlexible() {
		if bodyOffset, err = skipTags(f.bytes, bodyOffset); err != nil {
			return nil, 0, err
		}
	}
	if err := body.ReadFrom(f.bytes[bodyOffset:]); err != nil {
		return nil, 0, fmt.Errorf("%w: %s response: %w", errMalformed, kmsg.NameForKey(req.Key()), err)
	}
	return body, bodyOffset, nil
}

// skipTags returns the offset after the tagged fields that start at data[offset].
func skipTags(data []byte, offset int) (int, error) {
	ok := true
	readUvarint := func() uint64 {
		value, n := binary.Uvarint(data[offset:])
		ok = ok && n > 0
		offset += max(n, 0)
		return value
	}
	for count := readUvarint(); ok && count > 0; count-- {
		readUvarint() // the tag
		size := readUvarint()
		ok = ok && size <= uint64(len(data)-offset)
		if ok {
			offset += int(size)
		}
	}
	if !ok {
		return 0, fmt.Errorf("%w: the header's tagged fields are truncated", errMalformed)
	}
	return offset, nil
}
