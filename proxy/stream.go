package proxy

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/twmb/franz-go/pkg/kmsg"
)

// streamChunkBytes is the buffer size of each direction of a connection. It is not counted in the memory budget.
const streamChunkBytes = 32 << 10

// frameStream copies a frame from source to destination, one chunk at a time through the frame's buffer. Its methods
// advance through the frame, and do nothing after an error.
type frameStream struct {
	*frame
	source      io.Reader
	destination io.Writer
	// offset is the position in the current chunk.
	offset int
	err    error
}

func (s *frameStream) countRemainingBytes() int { return len(s.bytes) - s.offset + s.unreadBytes }

// skip advances by size bytes. It writes each chunk that it completes, and reads the next.
func (s *frameStream) skip(size int) {
	if s.err == nil && (size < 0 || size > s.countRemainingBytes()) {
		s.err = fmt.Errorf("%w: a field of %d bytes extends past the end of the frame", errMalformed, size)
	}
	for s.err == nil && size > len(s.bytes)-s.offset {
		size -= len(s.bytes) - s.offset
		_, s.err = s.destination.Write(s.bytes)
		if s.err == nil {
			s.bytes, s.offset = s.bytes[:min(cap(s.bytes), s.unreadBytes)], 0
			s.unreadBytes -= len(s.bytes)
			s.err = readFully(s.source, s.bytes)
		}
	}
	if s.err == nil {
		s.offset += size
	}
}

func (s *frameStream) ReadByte() (byte, error) {
	s.skip(1)
	if s.err != nil {
		return 0, s.err
	}
	return s.bytes[s.offset-1], nil
}

func (s *frameStream) readUvarint() int {
	value, err := binary.ReadUvarint(s)
	if err != nil {
		s.err = err
		return 0
	}
	return int(value)
}

// copyRest copies the rest of the frame unchanged.
func (s *frameStream) copyRest() error {
	s.skip(s.countRemainingBytes())
	if s.err == nil {
		_, s.err = s.destination.Write(s.bytes)
	}
	return s.err
}

// replaceRest writes replacement instead of the rest of the frame, which must have the same size.
func (s *frameStream) replaceRest(replacement []byte) error {
	if _, err := io.CopyN(io.Discard, s.source, int64(s.unreadBytes)); err != nil {
		return err
	}
	_, err := s.destination.Write(append(s.bytes[:s.offset], replacement...))
	return err
}

// Field sizes in fetch responses.
const (
	int16Bytes, int32Bytes, int64Bytes = 2, 4, 8
	uuidBytes                          = 16
)

const (
	// paddingTag is a tag that no response defines, so clients skip its field.
	paddingTag = 127
	// maxEndpointsBytes limits the bytes after the topics array of a fetch response.
	maxEndpointsBytes = 1 << 20
)

// streamResponse copies the response to request, which is nil for a raw SASL token.
//
// After a leader change, a fetch response ends with broker addresses. They are replaced with padding, because the
// frame's size has already been written and the gate's addresses have a different length. The addresses are only a
// hint: without them a client refreshes its metadata.
func streamResponse(s *frameStream, request kmsg.Request) error {
	var emptyEndpoints []byte
	switch request.(type) {
	case *kmsg.FetchRequest:
		if !request.IsFlexible() {
			return s.copyRest()
		}
		s.skipFetchTopics(request.GetVersion()) // The endpoints are a tagged field.
	case *kmsg.ShareFetchRequest:
		s.skipShareFetchTopics(request.GetVersion())
		emptyEndpoints = []byte{1}
	default:
		return s.copyRest()
	}
	tagsSize := s.countRemainingBytes() - len(emptyEndpoints)
	switch {
	case s.err != nil || tagsSize == 1: // There are no endpoints and no tagged fields.
		return s.copyRest()
	case tagsSize < 3 || tagsSize > maxEndpointsBytes:
		return fmt.Errorf("%w: %d bytes follow the topics of a fetch response", errMalformed, s.countRemainingBytes())
	}
	return s.replaceRest(append(emptyEndpoints, buildPadding(tagsSize)...))
}

// buildPadding returns a tagged-field section of exactly size bytes that clients ignore. size must be at least 3.
func buildPadding(size int) []byte {
	// One total size is unreachable wherever the length varint grows by a byte. The next tag's varint is a byte longer.
	for tag := uint64(paddingTag); ; tag++ {
		prefix := binary.AppendUvarint([]byte{1}, tag)
		for length := size - len(prefix) - 1; length >= max(0, size-len(prefix)-binary.MaxVarintLen32); length-- {
			if section := binary.AppendUvarint(prefix, uint64(length)); len(section)+length == size {
				return append(section, make([]byte, length)...)
			}
		}
	}
}

func (s *frameStream) skipFetchTopics(version int16) {
	s.skipResponseHeader()
	s.skip(int32Bytes + int16Bytes + int32Bytes) // throttle time, error code, session id
	s.skipArray(func() {
		if version < 13 {
			s.skipBytes() // topic name
		} else {
			s.skip(uuidBytes)
		}
		s.skipArray(func() {
			s.skip(int32Bytes + int16Bytes + 3*int64Bytes) // partition, error code, three offsets
			s.skipArray(func() { s.skip(2 * int64Bytes) }) // aborted transactions
			s.skip(int32Bytes)                             // preferred read replica
			s.skipBytes()                                  // records
		})
	})
}

func (s *frameStream) skipShareFetchTopics(version int16) {
	skipError := func() {
		s.skip(int16Bytes)
		s.skipBytes()
	}
	s.skipResponseHeader()
	s.skip(int32Bytes) // throttle time
	skipError()
	if version >= 1 {
		s.skip(int32Bytes) // acquisition lock timeout
	}
	s.skipArray(func() {
		s.skip(uuidBytes)
		s.skipArray(func() {
			s.skip(int32Bytes)     // partition
			skipError()            // of the fetch
			skipError()            // of the acknowledgement
			s.skip(2 * int32Bytes) // current leader
			s.skipTags()
			s.skipBytes()                                             // records
			s.skipArray(func() { s.skip(2*int64Bytes + int16Bytes) }) // acquired records
		})
	})
}

func (s *frameStream) skipResponseHeader() {
	s.skip(responseHeaderBytes)
	s.skipTags()
}

// skipBytes skips a nullable compact string or byte array.
func (s *frameStream) skipBytes() { s.skip(max(0, s.readUvarint()-1)) }

// skipArray skips a compact array of structs. skipFields must skip the fields of one element, except its tagged fields.
func (s *frameStream) skipArray(skipFields func()) {
	for count := s.readUvarint() - 1; count > 0 && s.err == nil; count-- {
		skipFields()
		s.skipTags()
	}
}

func (s *frameStream) skipTags() {
	for count := s.readUvarint(); count > 0 && s.err == nil; count-- {
		s.readUvarint()
		s.skip(s.readUvarint())
	}
}
