package state

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"strings"

	"github.com/cockroachdb/pebble/v2"
	"github.com/cockroachdb/pebble/v2/bloom"
	"github.com/cockroachdb/pebble/v2/sstable"
	"github.com/cockroachdb/pebble/v2/vfs"

	"tallygate/internal/bufferpool"
)

// Values for Options.MemoryBytes. A store with SmallMemoryBytes opens quickly, and suits a few rows.
const (
	DefaultMemoryBytes = 96 << 20
	SmallMemoryBytes   = 2 << 20
)

// The shards' key filters may use up to 1/filterMemoryDivisor of Options.MemoryBytes.
const filterMemoryDivisor = 2

// newPebbleOptions optimizes for writes, because the key filters resolve most reads: level 0 has many sublevels
// before it is compacted. Value separation is off, because Pebble reads a block for each value when it merges more
// than a few blob files.
func newPebbleOptions(memoryBytes int) *pebble.Options {
	const sublevelCount = 64 // Pebble starts a compaction at half this count.
	memTableBytes := int64(memoryBytes / 8)
	options := &pebble.Options{
		DisableWAL: true, FormatMajorVersion: pebble.FormatTableFormatV6,
		// Pebble charges memtables to the block cache: two, and a third while an iterator pins one. The cache must
		// have capacity even then, or every read reloads its blocks.
		CacheSize:    3*memTableBytes + int64(memoryBytes/48),
		MemTableSize: uint64(memTableBytes), MemTableStopWritesThreshold: 2,
		L0CompactionThreshold: sublevelCount, L0StopWritesThreshold: 2 * sublevelCount,
		LBaseMaxBytes: 64 * memTableBytes, FlushSplitBytes: memTableBytes / 4,
	}
	options.TargetFileSizes[0] = memTableBytes / 4
	// Only level 0 has sstable filters. Those of the other levels would not fit in the block cache.
	options.Levels[0] = pebble.LevelOptions{
		FilterPolicy: bloom.FilterPolicy(10), BlockSize: 16 << 10, IndexBlockSize: 64 << 10,
		Compression: func() *sstable.CompressionProfile { return sstable.NoCompression },
	}
	options.Levels[1].FilterPolicy, options.Levels[1].IndexBlockSize = pebble.NoFilterPolicy, 4<<10
	// Levels inherit from the one above. Blocks of compact rows often shrink by less than Pebble's default threshold
	// of 12%. Zstandard would save another third, but triples the cost of a block read and of a compaction.
	compression := *sstable.MinLZCompression
	compression.MinReductionPercent = 3
	options.Levels[1].Compression = func() *sstable.CompressionProfile { return &compression }
	options.Experimental.ReadSamplingMultiplier = -1
	return options
}

// Writes of writeBufferBytes cost a third of the system time of Pebble's writes, which are one block each.
const writeBufferBytes = 256 << 10

var writerPool bufferpool.Pool[*bufio.Writer]

// bufferedFS buffers the writes to sstables. That is safe because Pebble reads an sstable only after closing it.
type bufferedFS struct{ vfs.FS }

func (fs bufferedFS) Create(name string, category vfs.DiskWriteCategory) (vfs.File, error) {
	file, err := fs.FS.Create(name, category)
	if err != nil || !strings.HasSuffix(name, ".sst") {
		return file, err
	}
	writer := writerPool.Get()
	if writer == nil {
		writer = bufio.NewWriterSize(nil, writeBufferBytes)
	}
	writer.Reset(file)
	return &bufferedFile{file, writer}, nil
}

type bufferedFile struct {
	vfs.File
	writer *bufio.Writer
}

func (f *bufferedFile) Write(data []byte) (int, error) { return f.writer.Write(data) }
func (f *bufferedFile) Sync() error                    { return errors.Join(f.writer.Flush(), f.File.Sync()) }
func (f *bufferedFile) SyncData() error                { return errors.Join(f.writer.Flush(), f.File.SyncData()) }

func (f *bufferedFile) SyncTo(length int64) (bool, error) {
	if err := f.writer.Flush(); err != nil {
		return false, err
	}
	return f.File.SyncTo(length)
}

func (f *bufferedFile) Close() error {
	err := f.writer.Flush()
	writerPool.Put(f.writer)
	f.writer = nil
	return errors.Join(err, f.File.Close())
}

type pebbleLogger struct{ log *slog.Logger }

func (pebbleLogger) Infof(string, ...any)                {}
func (l pebbleLogger) Errorf(format string, args ...any) { l.log.Error(fmt.Sprintf(format, args...)) }

// Fatalf must not return: Pebble calls it when the contents of its files are unknown.
func (l pebbleLogger) Fatalf(format string, args ...any) {
	l.log.Error("cannot write the local state; no data is lost, and a restart resumes from Kafka",
		"error", fmt.Sprintf(format, args...))
	os.Exit(2)
}

var ErrLocked = errors.New("the lock file is already held")

// LockFile creates path and takes an exclusive lock on it, without waiting. It is a POSIX record lock, which every
// release uses; flock(2) would not exclude the processes of an earlier release.
func LockFile(path string) (io.Closer, error) {
	lock, err := vfs.Default.Lock(path)
	if err != nil && !errors.As(err, new(*fs.PathError)) {
		return nil, ErrLocked
	}
	return lock, err
}
