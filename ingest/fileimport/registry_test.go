package fileimport

import (
	"encoding/json"
	"io"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
)

// testFile is a CSV file with one column, and a row for each word of rows.
type testFile struct {
	name string
	day  int
	rows string
}

func (f testFile) scanRows(t *testing.T) (im *Import, summary fileSummary, ids []rowID) {
	im = &Import{
		Source: &config.Source{Name: "psp", File: "csv"}, FileName: f.name,
		PeriodEnd: time.Date(2024, 1, f.day, 0, 0, 0, 0, time.UTC),
		OpenFile: func() (io.Reader, error) {
			return strings.NewReader("ref\n" + strings.ReplaceAll(f.rows, " ", "\n")), nil
		},
	}
	summary, err := im.scanFile(map[digest]uint32{}, func(_ int, _ []byte, id rowID) error {
		ids = append(ids, id)
		return nil
	})
	require.NoError(t, err)
	return im, summary, ids
}

func TestSelectTarget(t *testing.T) {
	const newEntry, firstEntry = "entry ", "entry one.csv"
	imported := []testFile{{"empty.csv", 2, ""}, {"one.csv", 1, "a b c d"}}
	for _, test := range []struct {
		name                    string
		file                    testFile
		replaces                string
		isAdditional, isPending bool // isPending applies to one.csv.
		expected                string
	}{
		{name: "next period", file: testFile{"three.csv", 3, "x"}, expected: newEntry},
		{name: "repeat", file: testFile{"one.csv", 1, "a b c d"}, expected: firstEntry},
		{name: "repeat, renamed and reordered", file: testFile{"copy.csv", 3, "d c b a"}, expected: firstEntry},
		{name: "a duplicated row is not a repeat", file: testFile{"copy.csv", 3, "a b c d d"}, expected: newEntry},
		{name: "empty files are not repeats", file: testFile{"three.csv", 3, ""}, expected: newEntry},
		{name: "same name and period", file: testFile{"one.csv", 1, "x"}, expected: firstEntry},
		{
			name: "same period only", file: testFile{"other.csv", 1, "x"},
			expected: "one.csv was imported for the same period: " +
				"give --replaces one.csv if this file corrects it, or --add to keep both",
		},
		{name: "same name, no shared row", file: testFile{"one.csv", 3, "x y"}, expected: newEntry},
		{name: "same name, most rows shared", file: testFile{"one.csv", 3, "a b c x"}, expected: firstEntry},
		{
			name: "same name, half the rows shared", file: testFile{"one.csv", 3, "a b x"},
			expected: "one.csv was imported for another period, with some of the same rows: " +
				"give --replaces one.csv if this file corrects it, or --add to keep both",
		},
		{name: "--add", file: testFile{"one.csv", 1, "x"}, isAdditional: true, expected: newEntry},
		{name: "--add repeated", file: testFile{"one.csv", 1, "a b c d"}, isAdditional: true, expected: firstEntry},
		{name: "--replaces", file: testFile{"fixed.csv", 1, "x"}, replaces: "one.csv", expected: firstEntry},
		{name: "--replaces repeated", file: testFile{"one.csv", 1, "a b c d"}, replaces: "old.csv", expected: firstEntry},
		{
			name: "--replaces an unknown file", file: testFile{"fixed.csv", 1, "x"}, replaces: "old.csv",
			expected: "source psp has no file named old.csv",
		},
		{name: "pending, resumed", file: testFile{"one.csv", 3, "x"}, isPending: true, expected: firstEntry},
		{
			name: "pending, replaced", file: testFile{"fixed.csv", 1, "x"}, replaces: "one.csv", isPending: true,
			expected: firstEntry,
		},
		{
			name: "pending, another file", file: testFile{"three.csv", 3, "x"}, isPending: true,
			expected: "the import of one.csv has not finished: run it again, or give --replaces one.csv",
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			var entries entryList
			rowsByEntry := map[*fileEntry][]rowID{}
			for _, file := range imported {
				im, summary, ids := file.scanRows(t)
				entry := &fileEntry{FileName: file.name, PeriodEndMicros: im.PeriodEnd.UnixMicro(), Checksum: summary.checksum}
				entries, rowsByEntry[entry] = append(entries, entry), ids
			}
			entries[1].IsPending = test.isPending
			im, summary, _ := test.file.scanRows(t)
			im.ReplacedFileName, im.IsAdditional = test.replaces, test.isAdditional
			entry, err := entries.selectTarget(im, summary, func(e *fileEntry) ([]rowID, error) { return rowsByEntry[e], nil })
			if err != nil {
				assert.EqualError(t, err, test.expected)
			} else {
				assert.Equal(t, test.expected, "entry "+entry.FileName)
			}
		})
	}
}

func TestRowIDAndChecksumKeepTheirStoredForm(t *testing.T) {
	_, summary, ids := testFile{rows: "a a"}.scanRows(t)
	assert.Equal(t, "7c792d9ba71ce72ef8f9cf5750b897ce", summary.checksum)
	assert.Equal(t, "767a2a184b2454ce7bd326dcc82ae12a.2", string(ids[1].appendText(nil)))
	assert.Equal(t, ids[1], parseRowID(ids[1].appendText(nil)))
}

func TestEntryKeepsItsStoredForm(t *testing.T) {
	const stored = `{"id":1,"name":"a.csv","through":2,"sum":"ff","version":3,"time":4,"pending":true,"spans":[],"spread":5}`
	var entry fileEntry
	require.NoError(t, json.Unmarshal([]byte(stored), &entry))
	encoded, err := json.Marshal(entry)
	require.NoError(t, err)
	assert.Equal(t, stored, string(encoded))
}
