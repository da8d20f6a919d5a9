package binlog

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"io"
	"os"
)

// spillThresholdBytes is the size at which a spool moves its buffer to its file.
const spillThresholdBytes = 4 << 20

// spool buffers a transaction's row events until it commits, and spills a large one to a temporary file.
type spool struct {
	file      *os.File
	fileBytes int64
	buffer    []byte // the events after those in file
}

func (s *spool) size() int64 { return s.fileBytes + int64(len(s.buffer)) }

func (s *spool) add(raw []byte) (err error) {
	s.buffer = append(s.buffer, raw...)
	if len(s.buffer) < spillThresholdBytes {
		return nil
	}
	if s.file == nil {
		s.file, err = os.CreateTemp("", "tallygate-transaction-")
		if err != nil {
			return fmt.Errorf("spool a large transaction: %w", err)
		}
		_ = os.Remove(s.file.Name()) // An unlinked file is freed even if the process crashes.
	}
	if _, err := s.file.WriteAt(s.buffer, s.fileBytes); err != nil {
		return fmt.Errorf("spool a large transaction: %w", err)
	}
	s.fileBytes, s.buffer = s.size(), s.buffer[:0]
	return nil
}

// truncate discards the events after sizeBytes, which is an earlier result of size.
func (s *spool) truncate(sizeBytes int64) {
	s.fileBytes = min(s.fileBytes, sizeBytes)
	s.buffer = s.buffer[:sizeBytes-s.fileBytes]
}

func (s *spool) reset() {
	if s.file != nil {
		_ = s.file.Close()
		s.file = nil
	}
	s.truncate(0)
}

// visitEvents visits the events in order. raw is valid only during the call.
func (s *spool) visitEvents(visit func(raw []byte) error) error {
	if s.fileBytes > 0 {
		if err := splitEvents(bufio.NewReader(io.NewSectionReader(s.file, 0, s.fileBytes)), visit); err != nil {
			return err
		}
	}
	for remaining := s.buffer; len(remaining) > 0; {
		size := binary.LittleEndian.Uint32(remaining[eventSizeOffset:])
		if err := visit(remaining[:size:size]); err != nil {
			return err
		}
		remaining = remaining[size:]
	}
	return nil
}
