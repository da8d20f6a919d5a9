package deadletter

import (
	"encoding/json"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/stages"
)

func buildIndex(t *testing.T, letters ...stages.DeadLetter) *Index {
	index := NewIndex(func(letter stages.DeadLetter) *stages.DeadLetter { return &letter })
	for offset, letter := range letters {
		record := letter.EncodeRecord()
		record.Offset = int64(offset)
		require.NoError(t, index.AddRecord(&record))
	}
	return index
}

func TestMarkersClearPendingDeadLetters(t *testing.T) {
	newFailure := func(version uint64) stages.DeadLetter {
		return stages.DeadLetter{ID: "a", Stage: "map", Rule: "settle", Keyless: true, RowVersion: change.Version{version}}
	}
	newSupersededMarker := func(version uint64) stages.DeadLetter {
		return stages.DeadLetter{ID: "a", Superseded: true, RowVersion: change.Version{version}}
	}
	type records = []stages.DeadLetter
	discarded := stages.DeadLetter{ID: "a", Discard: &stages.Discard{By: "ann", Reason: "test data"}}
	for name, test := range map[string]struct {
		records       records
		expectedCount int
	}{
		"duplicate letter":                   {records{newFailure(5), newFailure(5)}, 1},
		"superseded afterwards":              {records{newFailure(5), newSupersededMarker(5)}, 0},
		"superseded beforehand":              {records{newSupersededMarker(5), newFailure(5)}, 0},
		"written again after superseded":     {records{newFailure(5), newSupersededMarker(5), newFailure(5)}, 0},
		"letter without a row version":       {records{newFailure(0), newSupersededMarker(5)}, 0},
		"higher row version fails":           {records{newSupersededMarker(5), newFailure(6)}, 1},
		"lower row version is superseded":    {records{newFailure(6), newSupersededMarker(5)}, 1},
		"duplicate of an earlier marker":     {records{newSupersededMarker(6), newSupersededMarker(5), newFailure(6)}, 0},
		"redriven":                           {records{newFailure(5), {ID: "a", Redriven: true}}, 0},
		"fails again before redrive is done": {records{newFailure(5), newFailure(5), {ID: "a", Redriven: true}}, 1},
		"discarded":                          {records{newFailure(5), discarded, discarded}, 0},
		"fails again after a discard":        {records{newFailure(5), discarded, newFailure(5), discarded}, 1},
	} {
		index := buildIndex(t, test.records...)
		require.Len(t, index.ListPending(), test.expectedCount, name)
		require.Equal(t, test.expectedCount, index.CountKeyless("settle"), name)
	}
}

func TestKeylessDeadLetterWithoutRuleCountsForEveryRule(t *testing.T) {
	index := buildIndex(t,
		stages.DeadLetter{ID: "key", Stage: "map", Rule: "settle", Keyless: true},
		stages.DeadLetter{ID: "amount", Stage: "map", Rule: "settle"},
		stages.DeadLetter{ID: "record", Stage: "filter"},
		stages.DeadLetter{ID: "notification", Stage: "alert"},
	)
	require.Equal(t, []int{2, 1}, []int{index.CountKeyless("settle"), index.CountKeyless("refund")})
}

func TestOnlyNewMarkersRaiseFormatVersion(t *testing.T) {
	var versions []int
	letters := []stages.DeadLetter{{Keyless: true}, {Redriven: true}, {Superseded: true}, {Discard: &stages.Discard{}}}
	for _, letter := range letters {
		require.NoError(t, json.Unmarshal(letter.EncodeRecord().Value, &letter))
		versions = append(versions, letter.Version)
	}
	require.Equal(t, []int{1, 1, 2, 2}, versions)
}
