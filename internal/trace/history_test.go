package trace

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/stages/frame"
)

func TestExplainMissingRows(t *testing.T) {
	const earlierSideID, ruleID, sideID, laterSideID = 2, 100, 101, 202
	newRows := func(id uint32, primaryKey string) []frame.Entry {
		return []frame.Entry{{
			Flags: frame.FlagLive, ID: id, RowID: []byte("shop.pay/" + primaryKey), Version: change.Version{1}, TimeMicros: 5,
		}}
	}
	newTruncatedHistory := func(table string, version uint64) keyHistory {
		entry := &frame.Entry{ID: sideID, RowID: []byte(table), Version: change.Version{version}, TimeMicros: 6}
		return keyHistory{retractions: []bulkRetraction{newTruncation(entry)}}
	}
	rule := &plan.Rule{Rule: &config.Rule{Name: "settle"}, ID: ruleID, Sides: []*plan.Side{{ID: sideID}}}
	rows := []mappedRow{{Entry: newRows(sideID, "mapped")[0]}}
	for name, test := range map[string]struct {
		history        keyHistory
		expectedRegexp string
	}{
		"complete":                  {keyHistory{}, "^$"},
		"start of topic deleted":    {keyHistory{isExpired: true}, "Kafka has deleted"},
		"unverifiable":              {keyHistory{unverifiableRules: []string{"settle"}}, "unverifiable"},
		"backfilled row":            {keyHistory{earlierRows: newRows(earlierSideID, "mapped")}, "^$"},
		"inherited row":             {keyHistory{earlierRows: newRows(earlierSideID, "old")}, "inherited older rows"},
		"row of a later rule":       {keyHistory{earlierRows: newRows(laterSideID, "old")}, "^$"},
		"re-read confirms the rows": {keyHistory{rereadRows: newRows(sideID, "mapped")}, "^$"},
		"table truncated":           {newTruncatedHistory("shop.pay", 2), "retracted some"},
		"other table truncated":     {newTruncatedHistory("shop.refund", 2), "^$"},
		"row is from the snapshot":  {newTruncatedHistory("shop.pay", 1), "^$"},
		"re-read adds a row":        {keyHistory{rereadRows: newRows(sideID, "old")}, "read from the database"},
	} {
		require.Regexp(t, test.expectedRegexp, test.history.explainMissingRows(rule, rows), name)
	}
}
