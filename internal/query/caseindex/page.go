package caseindex

import (
	"cmp"
	"math"
	"slices"
	"strings"

	"tallygate/internal/decimal"
)

const (
	OrderOldest  = "oldest"
	OrderNewest  = "newest"
	OrderLargest = "largest"
)

var Orders = []string{OrderNewest, OrderOldest, OrderLargest}

// Page is a slice of the sorted cases that match a filter. The totals cover all matching cases.
type Page struct {
	Items       []*CaseView    `json:"items"`
	TotalCount  int            `json:"total"`
	TotalAmount decimal.Number `json:"at_stake"`
	RuleTotals  []RuleTotal    `json:"rules"`
}

// RuleTotal has the number of one rule's cases and the sum of their absolute differences.
type RuleTotal struct {
	Rule   string         `json:"rule"`
	Shadow bool           `json:"shadow,omitempty"`
	Count  int            `json:"count"`
	Amount decimal.Number `json:"at_stake"`
}

// mergeTotals groups totals by Rule and Shadow, and sorts the non-empty groups by Rule.
func mergeTotals(totals []RuleTotal) []RuleTotal {
	merged := []RuleTotal{}
	for _, total := range totals {
		i := slices.IndexFunc(merged, func(m RuleTotal) bool { return m.Rule == total.Rule && m.Shadow == total.Shadow })
		if i >= 0 {
			merged[i].Count, merged[i].Amount = merged[i].Count+total.Count, merged[i].Amount.Add(total.Amount)
		} else if total.Count > 0 {
			merged = append(merged, total)
		}
	}
	slices.SortStableFunc(merged, func(a, b RuleTotal) int { return strings.Compare(a.Rule, b.Rule) })
	return merged
}

func compareOldestFirst(a, b *entry) int {
	if a.openedMicros != b.openedMicros {
		return cmp.Compare(a.openedMicros, b.openedMicros)
	}
	if order := cmp.Or(strings.Compare(a.rule, b.rule), strings.Compare(a.key, b.key)); order != 0 {
		return order
	}
	return strings.Compare(a.id, b.id)
}

func compareNewestFirst(a, b *entry) int { return compareOldestFirst(b, a) }

func compareLargestFirst(a, b *entry) int {
	if order := b.amount.Cmp(a.amount); order != 0 {
		return order
	}
	return compareNewestFirst(a, b)
}

var comparators = map[string]func(a, b *entry) int{
	OrderOldest: compareOldestFirst, OrderNewest: compareNewestFirst, OrderLargest: compareLargestFirst,
}

// GetPage skips offset matching cases and returns the next limit. It does a top-k selection, not a full sort.
func (x *Index) GetPage(filter Filter, order string, offset, limit int) Page {
	compare, totalsByClass, topCount := comparators[order], make([]RuleTotal, len(x.classes)), offset+limit
	var candidates []*entry
	var cutoff *entry // An entry that sorts after cutoff is not among the first topCount.
	pruneCandidates := func() {
		slices.SortFunc(candidates, compare)
		if len(candidates) > topCount {
			candidates, cutoff = candidates[:topCount], candidates[topCount]
		}
	}
	// Insertion order approximates OrderOldest, so scanning in the direction of order yields few candidates.
	x.scanEntries(filter, order != OrderOldest, func(e *entry) {
		total := &totalsByClass[e.classID]
		total.Count, total.Amount = total.Count+1, total.Amount.Add(e.amount)
		if cutoff == nil || compare(e, cutoff) < 0 {
			candidates = append(candidates, e)
			if len(candidates)/2 > topCount {
				pruneCandidates()
			}
		}
	})
	pruneCandidates()

	page := Page{Items: []*CaseView{}}
	for _, class := range x.classes {
		total := &totalsByClass[class.classID]
		total.Rule, total.Shadow = class.rule, class.shadow
		page.TotalCount, page.TotalAmount = page.TotalCount+total.Count, page.TotalAmount.Add(total.Amount)
	}
	page.RuleTotals = mergeTotals(totalsByClass)
	for _, e := range candidates[min(offset, len(candidates)):] {
		page.Items = append(page.Items, e.buildView())
	}
	return page
}

// ListCases returns all cases that match filter, oldest first.
func (x *Index) ListCases(filter Filter) []*CaseView {
	return x.GetPage(filter, OrderOldest, 0, math.MaxInt).Items
}

// Cursor reads a result set in batches. ReadBatch needs the lock that guards the Index, which may be modified between
// two calls.
type Cursor struct {
	predicate *predicate
	entries   []*entry
}

// OpenCursor returns a cursor over the cases that match filter at the time of the call.
func (x *Index) OpenCursor(filter Filter, order string) *Cursor {
	c := &Cursor{predicate: newPredicate(filter)}
	x.scanEntries(filter, false, func(e *entry) { c.entries = append(c.entries, e) })
	slices.SortFunc(c.entries, comparators[order])
	return c
}

// ReadBatch returns the next limit cases that still match the filter. It returns an empty batch at the end.
func (c *Cursor) ReadBatch(limit int) (batch []*CaseView) {
	for ; len(c.entries) > 0 && len(batch) < limit; c.entries = c.entries[1:] {
		if c.predicate.matches(c.entries[0]) {
			batch = append(batch, c.entries[0].buildView())
		}
	}
	return batch
}
