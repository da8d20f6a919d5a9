package cdc

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/metadata"
)

// readRowID returns the id of the change in a record. An empty value is a tombstone.
func readRowID(reader *Reader, key, value string) (id string, err error) {
	record, c := &recordbatch.Record{Key: []byte(key)}, new(change.Change)
	if value != "" {
		record.Value = []byte(value)
	}
	meta := &metadata.Row{Change: c, Record: record}
	err = reader.ReadChanges(record, meta, c, func(c *change.Change) { id = string(c.ID) })
	return id, err
}

var tombstoneTests = []struct{ id, key, value string }{
	{"row.id", `2`, `{"id":2}`},
	{"row.id", `007`, `{"id":"007"}`},
	{"row.id", `p4`, `{"id":"p4"}`},
	{"row.id", `"p4"`, `{"id":"p4"}`},
	{"row.id", `{p4}`, `{"id":"{p4}"}`},
	{"row.id", `{"id":2}`, `{"id":2.0}`},
	{"row.id", `{"id":2,"region":"eu"}`, `{"id":2}`},
	{"row.id", `{"schema":{"type":"struct"},"payload":{"id":2}}`, `{"id":2}`},
	{"row.id", `{"schema":{"type":"int64"},"payload":2}`, `{"id":2}`},
	{"row.id", `Struct{id=2}`, `{"id":2}`},
	{"row.id", "\x00\x00\x01\x02", `{"id":258}`},
	{"row.id", "\x00\x00\x00\x00\x00\x00\x01\x02", `{"id":258}`},
	{"row.payload.id", `{"schema":{},"payload":{"id":2}}`, `{"schema":{},"payload":{"id":2}}`},
	{"[row.region, row.id]", `{"id":2,"region":"eu"}`, `{"id":2,"region":"eu"}`},
	{"[row.region, row.id]", `["eu", 2]`, `{"id":2,"region":"eu"}`},
	{"[row.region, row.id]", `Struct{id=2,region=eu}`, `{"id":2,"region":"eu"}`},
	{`'row.region + "-" + string(row.id)'`, `{"id":2,"region":"eu"}`, `{"id":2,"region":"eu"}`},
	{`'row.region + "-" + string(row.id)'`, `eu-2`, `{"id":2,"region":"eu"}`},
	{"meta.key", `{"id":2}`, `{"amount":5}`},
	{"meta.key", `"p4"`, `{"amount":5}`},
}

func TestTombstoneHasTheIDOfItsRow(t *testing.T) {
	for _, test := range tombstoneTests {
		reader := newTestReader(t, "id: "+test.id)
		expected, err := readRowID(reader, test.key, test.value)
		require.NoError(t, err)
		actual, err := readRowID(reader, test.key, "")
		assert.NoError(t, err)
		assert.Equal(t, expected, actual, "id: %s, key: %s", test.id, test.key)
	}
}

func TestTombstoneWhoseKeyLacksTheIDIsAnError(t *testing.T) {
	id, err := readRowID(newTestReader(t, "id: row.id"), `{"payment":2}`, "")
	require.ErrorContains(t, err, "id, on the key of a tombstone: there is no field id")
	require.Empty(t, id)
}

func FuzzRecordKey(f *testing.F) {
	for _, test := range tombstoneTests {
		f.Add(test.key)
	}
	reader := newTestReader(f, "id: row.id")
	f.Fuzz(func(t *testing.T, key string) {
		if id, err := readRowID(reader, key, ""); err == nil && key != "" {
			require.NotEmpty(t, id)
		}
		// A string column may hold any text, separators included.
		var builder codec.Builder
		image := builder.BeginContainer(nil, codec.Object)
		builder.AddScalar([]byte("no"), codec.String, []byte(key))
		builder.AddScalar([]byte("id"), codec.String, []byte("1"))
		builder.EndContainer(image)
		fields := parseStructKey([]byte("Struct{no="+key+",id=1}"), image)
		if len(key) < expr.MaxKeyBytes/2 {
			require.Equal(t, key, fields.Get("no").String())
			require.Equal(t, image.AppendJSON(nil), fields.AppendJSON(nil))
		}
	})
}
