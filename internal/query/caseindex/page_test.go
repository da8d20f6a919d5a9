package caseindex_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
)

func TestConcatenatedPagesEqualSortedList(t *testing.T) {
	const caseCount, pageSize = 700, 30
	var (
		random      = rand.New(rand.NewPCG(1, 2))
		index       caseindex.Index
		records     []*event.Case
		totalAmount decimal.Number
	)
	for i := range caseCount {
		record := &event.Case{
			ID: fmt.Sprint(i), Rule: "r", Key: fmt.Sprintf("%03d", i), State: event.CaseOpen,
			OpenedAt: time.Unix(random.Int64N(50), 0), Difference: decimal.FromInt(random.Int64N(40) - 20),
		}
		index.AddCase(record, caseindex.RecordLocation{})
		records, totalAmount = append(records, record), totalAmount.Add(record.GetAbsoluteDifference())
	}
	compareNewestFirst := func(a, b *event.Case) int {
		return cmp.Or(b.OpenedAt.Compare(a.OpenedAt), cmp.Compare(b.Key, a.Key))
	}
	for order, compare := range map[string]func(a, b *event.Case) int{
		caseindex.OrderNewest: compareNewestFirst,
		caseindex.OrderOldest: func(a, b *event.Case) int { return compareNewestFirst(b, a) },
		caseindex.OrderLargest: func(a, b *event.Case) int {
			return cmp.Or(b.GetAbsoluteDifference().Cmp(a.GetAbsoluteDifference()), compareNewestFirst(a, b))
		},
	} {
		var expectedIDs, actualIDs []string
		for offset := 0; offset < caseCount+pageSize; offset += pageSize {
			page := index.GetPage(caseindex.Filter{}, order, offset, pageSize)
			require.Equal(t, caseCount, page.TotalCount)
			require.Equal(t, totalAmount.String(), page.TotalAmount.String())
			for _, c := range page.Items {
				actualIDs = append(actualIDs, c.ID)
			}
		}
		for _, c := range slices.SortedFunc(slices.Values(records), compare) {
			expectedIDs = append(expectedIDs, c.ID)
		}
		require.Equal(t, expectedIDs, actualIDs, order)
	}
}
