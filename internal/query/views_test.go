package query

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/apierror"
	"tallygate/internal/event"
	"tallygate/stages"
)

func TestTimeSeriesCountsEachRecordOnceAtEveryResolution(t *testing.T) {
	now := time.Now()
	series := newTimeSeries[string](now.Add(-100 * time.Hour))
	for _, age := range []time.Duration{time.Minute, 3 * time.Hour, 50 * time.Hour} {
		series.addCounts(now.Add(-age), "a", counts{10, 1})
	}
	series.deleteExpired()
	for maxAge, recordCount := range map[time.Duration]int64{
		time.Second: 0, 15 * time.Minute: 1, time.Hour: 1, 24 * time.Hour: 2, 72 * time.Hour: 3,
	} {
		var actual counts
		series.visitBuckets(now.Add(-maxAge), func(_ time.Time, _ string, c counts) { actual = actual.add(c) })
		require.Equal(t, counts{10 * recordCount, recordCount}, actual, maxAge)
	}
	require.False(t, series.covers(now.Add(-102*time.Hour)))
}

func TestVerdictCountsApplyHighestReportOfEachWindow(t *testing.T) {
	since := time.Now().Add(-time.Hour)
	view := verdictCounts{timeSeries: newTimeSeries[string](since)}
	for _, step := range []struct {
		name     string
		report   event.VerdictCounts
		expected counts
	}{
		{"first report", event.VerdictCounts{CheckedCount: 10, MatchedCount: 9}, counts{10, 1}},
		{"duplicate", event.VerdictCounts{CheckedCount: 10, MatchedCount: 9}, counts{10, 1}},
		{"higher report", event.VerdictCounts{CheckedCount: 15, MatchedCount: 12}, counts{15, 3}},
		{"lower report", event.VerdictCounts{CheckedCount: 12, MatchedCount: 11}, counts{15, 3}},
		{"other partition", event.VerdictCounts{Partition: 1, CheckedCount: 5, MatchedCount: 5}, counts{20, 3}},
	} {
		step.report.Rule, step.report.Minute = "settle", since.Add(time.Minute)
		view.applyReport(step.report)
		var actual counts
		view.visitBuckets(since, func(_ time.Time, _ string, c counts) { actual = actual.add(c) })
		require.Equal(t, step.expected, actual, step.name)
	}
}

func TestSelectDeadLetters(t *testing.T) {
	listCandidates := func() []stages.DeadLetter {
		return []stages.DeadLetter{
			{ID: "keyed", Rule: "settle", Team: "payments"},
			{ID: "keyless", Rule: "settle", Team: "payments", Keyless: true},
			{ID: "no-rule", Stage: "filter"},
			{ID: "other-rule", Rule: "refund", Team: "billing"},
		}
	}
	for _, test := range []struct {
		selector    DeadLetterSelector
		expectedIDs []string
	}{
		{DeadLetterSelector{}, []string{"keyed", "keyless", "no-rule", "other-rule"}},
		{DeadLetterSelector{Rule: "settle"}, []string{"keyed", "keyless"}},
		{DeadLetterSelector{Rule: "settle", Keyless: true}, []string{"keyless", "no-rule"}},
		{DeadLetterSelector{Team: "billing"}, []string{"other-rule"}},
		{DeadLetterSelector{IDs: []string{"no-rule", "keyed"}}, []string{"keyed", "no-rule"}},
	} {
		selected, err := test.selector.SelectDeadLetters(listCandidates())
		require.NoError(t, err)
		var actualIDs []string
		for _, deadLetter := range selected {
			actualIDs = append(actualIDs, deadLetter.ID)
		}
		require.Equal(t, test.expectedIDs, actualIDs, test.selector)
	}
	_, err := DeadLetterSelector{Team: "billing", IDs: []string{"keyed"}}.SelectDeadLetters(listCandidates())
	require.ErrorIs(t, err, apierror.ErrNotFound)
}
