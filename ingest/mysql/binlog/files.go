package binlog

import (
	"bufio"
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/go-mysql-org/go-mysql/replication"

	"tallygate/internal/database/mysql"
)

// ListFiles returns the binlog files that pattern matches, oldest first. Their sequence numbers must be consecutive.
func ListFiles(pattern string) ([]string, error) {
	paths, err := filepath.Glob(pattern)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", pattern, err)
	}
	paths = slices.DeleteFunc(paths, func(path string) bool { return filepath.Ext(path) == ".index" })
	if len(paths) == 0 {
		return nil, fmt.Errorf("no binlog file matches %s", pattern)
	}
	slices.SortFunc(paths, func(a, b string) int { return mysql.CompareFileNames(filepath.Base(a), filepath.Base(b)) })
	for i := 1; i < len(paths); i++ {
		if parseSequenceNumber(paths[i]) != parseSequenceNumber(paths[i-1])+1 {
			return nil, fmt.Errorf("%s does not follow %s: expected consecutive files of one server", paths[i], paths[i-1])
		}
	}
	return paths, nil
}

func parseSequenceNumber(path string) int {
	number, _ := strconv.Atoi(strings.TrimPrefix(filepath.Ext(path), "."))
	return number
}

// ReadFile calls emit with a rotation to the binlog file at path, and then with each of its events.
func ReadFile(path string, emit func(Event) error) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	input, magic := bufio.NewReaderSize(file, 256<<10), make([]byte, len(replication.BinLogFileHeader))
	if _, err := io.ReadFull(input, magic); err != nil || !bytes.Equal(magic, replication.BinLogFileHeader) {
		return fmt.Errorf("%s is not a binlog file, or is encrypted", path)
	}
	err = emit(Event{File: filepath.Base(path), Offset: uint64(len(magic))})
	if err == nil {
		err = splitEvents(input, func(raw []byte) error { return emit(Event{Raw: slices.Clone(raw)}) })
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// splitEvents visits each event of input. raw is valid only during the call.
func splitEvents(input io.Reader, visit func(raw []byte) error) error {
	var event bytes.Buffer
	for {
		event.Reset()
		readBytes, err := io.CopyN(&event, input, headerSize)
		if readBytes == 0 && errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			size := int64(binary.LittleEndian.Uint32(event.Bytes()[eventSizeOffset:]))
			if size < headerSize {
				return fmt.Errorf("corrupt event: its size is %d bytes; expected at least %d", size, headerSize)
			}
			// The buffer is not preallocated, because size may be corrupt.
			_, err = io.CopyN(&event, input, size-headerSize)
		}
		if errors.Is(err, io.EOF) {
			return fmt.Errorf("the last event is truncated after %d bytes", event.Len())
		}
		if err != nil {
			return err
		}
		if err := visit(slices.Clip(event.Bytes())); err != nil {
			return err
		}
	}
}
