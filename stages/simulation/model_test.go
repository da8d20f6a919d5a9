package simulation

import (
	"fmt"
	"maps"
	"slices"

	"tallygate/internal/event"
)

// This file is the reference model of a workload's cases. It evaluates every key at every second, and shares no
// code with the stages.

// caseSummary has the parts of a case that the stages and the model must agree on. The arrays are indexed by side.
type caseSummary struct {
	Key string
	// ClosedSecond is 0 while the case is open.
	OpenedSecond, ClosedSecond int
	FailedChecks               []string
	RowCounts                  [2]int
	Rows                       [2][]string
}

// computeTables returns the rows of both sides at the end of second.
func (w *workload) computeTables(second int) sourceTables {
	tables := sourceTables{{}, {}}
	for _, c := range w.changes {
		switch {
		case c.second > second:
		case c.after == nil:
			delete(tables[c.sideIndex], c.getRowID())
		default:
			tables[c.sideIndex][c.getRowID()] = c.after
		}
	}
	return tables
}

func (w *workload) computeExpectedCases() (summaries []caseSummary) {
	failureStartByKey, openIndexByKey := map[int]int{}, map[int]int{}
	for second := max(1, w.snapshotEndSecond); second < w.endSecond; second++ {
		tables := w.computeTables(second)
		for key := range keyCount {
			summary := w.evaluateKey(tables, key)
			if len(summary.FailedChecks) == 0 {
				if index, isOpen := openIndexByKey[key]; isOpen {
					summaries[index].ClosedSecond = second
				}
				delete(openIndexByKey, key)
				delete(failureStartByKey, key)
				continue
			}
			if failureStartByKey[key] == 0 {
				failureStartByKey[key] = second
			}
			if second == failureStartByKey[key]+w.graceSeconds {
				summary.OpenedSecond, openIndexByKey[key] = second, len(summaries)
				summaries = append(summaries, summary)
			}
		}
	}
	return summaries
}

// evaluateKey returns a summary without times. Its FailedChecks is empty if key passes.
func (w *workload) evaluateKey(tables sourceTables, key int) caseSummary {
	summary := caseSummary{Key: fmt.Sprint(key)}
	var amounts [2][]int
	for side, table := range tables {
		for _, id := range slices.Sorted(maps.Keys(table)) {
			if row := table[id]; row.isPaid && row.key == key {
				amounts[side] = append(amounts[side], row.amount)
				if len(amounts[side]) <= event.MaxRowsPerSide {
					summary.Rows[side] = append(summary.Rows[side], fmt.Sprintf(`%s {"n":%d}`, id, row.amount))
				}
			}
		}
		summary.RowCounts[side] = len(amounts[side])
	}
	if len(amounts[0]) == 0 && (w.isOneSided || len(amounts[1]) == 0) {
		return summary
	}
	for i, check := range w.checks {
		if !check.evaluate(amounts[0], amounts[1]) {
			summary.FailedChecks = append(summary.FailedChecks, fmt.Sprint("c", i))
		}
	}
	return summary
}
