package binlog

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"math"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/go-mysql-org/go-mysql/replication"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/ingest"
	"tallygate/internal/database"
	"tallygate/internal/database/mysql"
)

const samplePath = "../../../examples/demo/binlog.000001"

func newTestReader(t testing.TB) *Reader {
	reader := NewReader(new(mysql.Position), Options{MatchesTable: func(database.TableName) bool { return true }})
	t.Cleanup(reader.Close)
	return reader
}

// feedEvent returns the row images that event commits.
func feedEvent(reader *Reader, event Event) (images []string, _ error) {
	tx, err := reader.Feed(event)
	if tx == nil {
		return nil, err
	}
	err = tx.ReadChanges(func(change ingest.RowChange) error {
		for _, values := range []*database.Values{change.Before, change.After} {
			if values != nil {
				images = append(images, string(change.Encoder.AppendJSON(nil, values)))
			}
		}
		return nil
	})
	return images, err
}

func TestCorruptFileErrorHasPathAndCause(t *testing.T) {
	original, err := os.ReadFile(samplePath)
	require.NoError(t, err)
	modified := slices.Clone(original)
	modified[bytes.LastIndex(original, []byte("BEGIN"))]++
	for expected, content := range map[string][]byte{
		"its checksum is":             modified,
		"the last event is truncated": original[:len(original)-3],
		"not a binlog file":           []byte("id,amount\n"),
	} {
		path, reader := filepath.Join(t.TempDir(), "binlog.000007"), newTestReader(t)
		require.NoError(t, os.WriteFile(path, content, 0o600))
		err := ReadFile(path, func(event Event) error {
			_, err := feedEvent(reader, event)
			return err
		})
		assert.ErrorContains(t, err, expected)
		assert.ErrorContains(t, err, path)
	}
}

func TestListFilesRequiresConsecutiveNumbers(t *testing.T) {
	directory := t.TempDir()
	for _, name := range []string{"b.1000000", "b.999999", "b.index", "c.000001", "c.000003"} {
		require.NoError(t, os.WriteFile(filepath.Join(directory, name), nil, 0o600))
	}
	paths, err := ListFiles(filepath.Join(directory, "b.*"))
	require.NoError(t, err)
	assert.Equal(t, []string{filepath.Join(directory, "b.999999"), filepath.Join(directory, "b.1000000")}, paths)
	_, err = ListFiles(filepath.Join(directory, "c.*"))
	assert.ErrorContains(t, err, "c.000003 does not follow")
}

func TestOffsetDoesNotWrapAtFourGiB(t *testing.T) {
	reader, commit := newTestReader(t), make([]byte, headerSize+8)
	commit[eventTypeOffset] = byte(replication.XID_EVENT)
	binary.LittleEndian.PutUint32(commit[endPositionOffset:], 17)
	for _, event := range []Event{{File: "b.1", Offset: math.MaxUint32 - 9}, {Raw: commit}} {
		_, err := reader.Feed(event)
		require.NoError(t, err)
	}
	assert.Equal(t, uint64(1<<32+17), reader.Position().Offset)
}

// FuzzReader mutates the sample's transactions, with checksums disabled so that corrupt events reach the decoder.
func FuzzReader(f *testing.F) {
	var formatDescription, events []byte
	sampleReader, seedCount := newTestReader(f), 0
	require.NoError(f, ReadFile(samplePath, func(event Event) error {
		if event.Raw != nil && formatDescription == nil {
			formatDescription = slices.Clone(event.Raw)
		} else if event.Raw != nil {
			raw, err := sampleReader.stripChecksum(slices.Clone(event.Raw))
			require.NoError(f, err)
			events = append(events, raw...)
		}
		images, err := feedEvent(sampleReader, event)
		if len(images) > 0 && seedCount < 8 {
			f.Add(events)
			events, seedCount = nil, seedCount+1
		}
		return err
	}))
	require.Positive(f, seedCount)
	f.Fuzz(func(t *testing.T, events []byte) {
		reader := newTestReader(t)
		require.NoError(t, reader.applyFormatDescription(formatDescription))
		reader.hasChecksum = false
		_ = splitEvents(bytes.NewReader(events), func(raw []byte) error {
			images, err := feedEvent(reader, Event{Raw: raw})
			for _, image := range images {
				require.True(t, json.Valid([]byte(image)), image)
			}
			return err
		})
	})
}
