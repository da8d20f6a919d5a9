package frame

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/varint"
)

// Topics retain frames of format 1, so every release must decode format1Frame.
const format1Frame = "T\x01\x1dr\x01\x00\x00\x00\x07" +
	"\x00\x00\x00\x00\x00\x00\x00\x09\x01A\x0f\x02\x02id\x01p\x05\x01n\x02#5"

func TestFormat1FrameDecodes(t *testing.T) {
	expected := Entry{
		Kind: KindRow, Flags: FlagLive, ID: 7, TimeMicros: 9, Key: []byte("A"), Version: change.Version{1, 2},
		RowID: []byte("id"), Position: []byte("p"), After: expr.EncodedRow("\x01n\x02#5"),
	}
	require.Equal(t, "T\x02"+format1Frame[2:], string(AppendEntry(nil, &expected)))
	var actual Entry
	require.NoError(t, DecodeEntries([]byte(format1Frame), &actual, func([]byte) {}))
	require.Equal(t, expected, actual)
	require.ErrorIs(t, DecodeEntries([]byte("T\x03"), &actual, func([]byte) {}), varint.ErrNewerFormat)
}

// Each entry that decodes must round-trip, and its fields must be safe to read.
func FuzzDecodeEntries(f *testing.F) {
	f.Add([]byte(format1Frame))
	f.Add(AppendEntry([]byte(format1Frame), Watermark{TimeMicros: 5, CompleteFromMicros: 3}.NewUpdate(1, 0, 2)))
	f.Fuzz(func(t *testing.T, data []byte) {
		var entry, decodedAgain Entry
		_ = DecodeEntries(data, &entry, func(encoded []byte) {
			require.Equal(t, string(entry.Key), string(PeekKey(encoded)))
			require.NoError(t, decodedAgain.Decode(entry.Append(nil)))
			require.Equal(t, entry.Append(nil), decodedAgain.Append(nil))
			_, err := entry.After.MarshalJSON()
			require.NoError(t, err)
		})
	})
}

func TestPositionRoundTrips(t *testing.T) {
	positions := []string{"usage/3@17", "usage", "usage.csv:4", "/exports/usage.csv:4", "binlog.000002:157", ""}
	for _, topic := range []string{"usage", ""} {
		for _, position := range positions {
			require.Equal(t, position, ExpandPosition(CompressPosition(nil, []byte(position), topic), topic))
		}
	}
	require.Equal(t, "\x00/3@17", string(CompressPosition(nil, []byte("usage/3@17"), "usage")))
}
