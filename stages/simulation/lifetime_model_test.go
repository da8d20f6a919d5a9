package simulation

import (
	"context"
	"fmt"
	"maps"
	"slices"

	"tallygate/internal/database"
	"tallygate/stages/match"
)

// This file is the reference model of a key's verdict: a query on the sources' current rows. It has no history
// and no expiry, and shares no code with the stages.

const lifetimeKeyCount = 8

// sourceRow is a row of either source. A negative key or amount is NULL.
type sourceRow struct {
	key, amount int
	isPaid      bool
}

func (r *sourceRow) encodeJSON() []byte {
	if r == nil {
		return nil
	}
	formatColumn := func(value int) string {
		if value < 0 {
			return "null"
		}
		return fmt.Sprint(value)
	}
	return fmt.Appendf(nil, `{"k": %s, "n": %s, "paid": %t}`, formatColumn(r.key), formatColumn(r.amount), r.isPaid)
}

// ruleSettings has the parts of the rule that edits change. The arrays are indexed by side.
type ruleSettings struct {
	checkIndex, graceSeconds, retainDays, teamIndex int
	isOneSided                                      bool
	amountOffsets                                   [2]int
	isFiltered                                      [2]bool
}

// sourceTables has each side's current rows by ID. It implements mapper.Database.
type sourceTables [2]map[string]*sourceRow

func (tables sourceTables) queryAmounts(rule ruleSettings, key int) (amounts [2][]int, hasNullAmount bool) {
	for side, table := range tables {
		for _, row := range table {
			if row.key == key && (row.isPaid || !rule.isFiltered[side]) {
				amounts[side] = append(amounts[side], row.amount+rule.amountOffsets[side])
				hasNullAmount = hasNullAmount || row.amount < 0
			}
		}
	}
	return amounts, hasNullAmount
}

func (tables sourceTables) queryVerdict(rule ruleSettings, key int) match.Verdict {
	switch amounts, hasNullAmount := tables.queryAmounts(rule, key); {
	case len(amounts[0]) == 0 && (rule.isOneSided || len(amounts[1]) == 0):
		return match.VerdictOK
	case hasNullAmount:
		return match.VerdictError
	case allChecks[rule.checkIndex].evaluate(amounts[0], amounts[1]):
		return match.VerdictOK
	}
	return match.VerdictCase
}

func (sourceTables) Lookup(_ context.Context, _ string, args []any) ([]byte, error) {
	if args[0] == nil {
		return []byte(`{"k": null}`), nil
	}
	return fmt.Appendf(nil, `{"k": %d}`, args[0]), nil
}

func (sourceTables) WaitForCapture(context.Context, string) error { return nil }

func (tables sourceTables) Reread(_ context.Context, source string, _, values []string) ([]database.Row, error) {
	var rows []database.Row
	table := tables[source[0]-'a']
	for _, id := range slices.Sorted(maps.Keys(table)) {
		if fmt.Sprint(table[id].key) == values[0] {
			rows = append(rows, database.Row{ID: id, JSON: table[id].encodeJSON()})
		}
	}
	return rows, nil
}
