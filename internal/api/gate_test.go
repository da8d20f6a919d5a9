package api_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/query"
	"tallygate/internal/violation"
)

func TestQualityCountsEachReportOnceInItsStep(t *testing.T) {
	t.Parallel()
	f, now := newFixture(t), time.Now()
	encodeReport := func(id string, age time.Duration, team string) []byte {
		rules := []violation.RuleCount{{Field: "Cost", Rule: "type", FailedCount: 2}}
		return violation.Encode(violation.CountReport{
			FormatVersion: 1, ID: id, Time: now.Add(-age),
			Counts: []violation.TeamCount{{Topic: "usage", Team: team, CheckedCount: 10, FailedCount: 2, Rules: rules}},
		})
	}
	const oldAge = 3 * time.Hour
	newReport := encodeReport("new", 0, "a")
	f.produceValues(f.client.Topics.GateCounts,
		encodeReport("old", oldAge, "a"), newReport, encodeReport("other", 0, "b"), newReport)
	for since, reportAges := range map[string][]time.Duration{"15m": {0}, "1h": {0}, "24h": {0, oldAge}, "90d": {0, oldAge}} {
		quality := getJSON[query.Quality](f, "/quality?team=a&since="+since)
		checkedCounts, failedCounts := make([]int64, quality.StepCount), make([]int64, quality.StepCount)
		for _, age := range reportAges {
			stepIndex := int64(now.Add(-age).Sub(quality.Start).Seconds()) / quality.StepSeconds
			checkedCounts[stepIndex] += 10
			failedCounts[stepIndex] += 2
		}
		require.Equal(t, []*query.Series{
			{Topic: "usage", Team: "a", CheckedCounts: checkedCounts, FailedCounts: failedCounts},
			{Topic: "usage", Team: "a", Field: "Cost", Rule: "type", FailedCounts: failedCounts},
		}, quality.Series, since)
	}
}

func TestViolationListFindsNewestOfRarelyViolatedRule(t *testing.T) {
	t.Parallel()
	f, now := newFixture(t), time.Now()
	var values [][]byte
	for i := range 300 { // Every 100th violation is of rule-0.
		value := violation.Encode(violation.Violation{
			FormatVersion: 1, ID: fmt.Sprint(i), Time: now.Add(time.Duration(i)), Rule: fmt.Sprint("rule-", min(i%100, 1)),
		})
		values = append(values, value, value)
	}
	f.produceValues(f.client.Topics.Violations, values...)
	violations := getItems[violation.Violation](f, "/violations?rule=rule-0&limit=2")
	require.Len(t, violations, 2)
	require.Equal(t, []string{"200", "100"}, []string{violations[0].ID, violations[1].ID})
}
