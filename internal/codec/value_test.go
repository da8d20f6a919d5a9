package codec

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func mustParse(t *testing.T, text string) Value {
	root, err := ParseJSON([]byte(text))
	require.NoError(t, err)
	return root
}

func TestAccessorsReturnZeroForOtherKinds(t *testing.T) {
	for _, test := range []struct {
		text                                string
		expectedString                      string
		expectedInt                         int64
		expectedUint                        uint64
		expectedBool                        bool
		expectedMemberCount, expectedLength int
	}{
		{text: `null`},
		{text: `true`, expectedBool: true},
		{text: `"true"`, expectedString: "true"},
		{text: `"7"`, expectedString: "7"},
		{text: `7`, expectedInt: 7, expectedUint: 7},
		{text: `7.0`},
		{text: `-9223372036854775808`, expectedInt: math.MinInt64},
		{text: `-9223372036854775809`},
		{text: `9223372036854775808`, expectedUint: 1 << 63},
		{text: `18446744073709551615`, expectedUint: math.MaxUint64},
		{text: `18446744073709551616`},
		{text: `[1, [2, 3]]`, expectedLength: 2},
		{text: `{"b": {"a": 1}}`, expectedMemberCount: 1, expectedLength: 1},
	} {
		value := mustParse(t, test.text)
		assert.Equal(t, test.expectedString, value.String(), test.text)
		assert.Equal(t, test.expectedInt, value.Int64(), test.text)
		assert.Equal(t, test.expectedUint, value.Uint64(), test.text)
		assert.Equal(t, test.expectedBool, value.Bool(), test.text)
		assert.Equal(t, test.expectedLength, value.Len(), test.text)
		assert.Len(t, slices.Collect(value.Members()), test.expectedMemberCount, test.text)
		assert.Len(t, slices.Collect(value.Items()), test.expectedLength-test.expectedMemberCount, test.text)
		assert.Equal(t, Absent, value.Get("a").Get("").Kind(), test.text)
	}
}

func TestLastRepeatedMemberIsSelected(t *testing.T) {
	root := mustParse(t, `{"a": 1, "b": {"a": 2}, "\u0061": 3, "axb": 4}`)
	require.EqualValues(t, 3, root.Get("a").Int64())

	var projection Projection
	for _, name := range []string{"a", "b", "a", "axb", "ayb"} { // The last two have the same hash.
		projection.AddName(name)
	}
	expected := []Member{{root.Get("a"), true}, {root.Get("b"), false}, {root.Get("axb"), false}, {}}
	require.Equal(t, expected, projection.Select(nil, root))
}

func TestSourceRangeAndContains(t *testing.T) {
	const text = `{"a": [ "x\n" ], "b": 1}`
	root := mustParse(t, text)
	item := slices.Collect(root.Get("a").Items())[0]
	start, end := item.SourceRange()
	require.Equal(t, `"x\n"`, text[start:end])
	require.True(t, root.Get("a").Contains(item))
	require.False(t, root.Get("a").Contains(root.Get("b")))
	require.False(t, root.Contains(Value{}))
}

func TestParsingAndReadingDoNotAllocate(t *testing.T) {
	var decoder JSONDecoder
	text := []byte(`{"n\u0061me": "line\n", "lines": [{"cents": 1790003600000000}]}`)
	var total int64
	require.Zero(t, testing.AllocsPerRun(10, func() {
		root, _ := decoder.Parse(text)
		total = int64(len(root.Get("name").Bytes()))
		for line := range root.Get("lines").Items() {
			total += line.Get("cents").Int64()
		}
	}))
	require.EqualValues(t, 1790003600000005, total)
}
