package caseindex_test

import (
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
)

func parseFilter(t *testing.T, query string, now time.Time) (caseindex.Filter, error) {
	values, err := url.ParseQuery(query)
	require.NoError(t, err)
	return caseindex.ParseFilter(values, now)
}

func TestFilterSelectsCases(t *testing.T) {
	now := time.Now()
	var index caseindex.Index
	for _, record := range []event.Case{
		{ID: "old", Rule: "a", State: event.CaseOpen, OpenedAt: now.Add(-48 * time.Hour), Difference: decimal.FromInt(-100)},
		{ID: "new", Team: "y", State: event.CaseOpen, OpenedAt: now.Add(-time.Minute), Difference: decimal.FromInt(5)},
		{ID: "closed", Rule: "a", Key: "K", State: event.CaseResolved, OpenedAt: now},
	} {
		index.AddCase(&record, caseindex.RecordLocation{})
	}
	index.AddAction(event.Action{CaseID: "new", Kind: event.ActionAssign, Text: "bo"})
	for query, expectedIDs := range map[string]string{
		"":                              "old new",
		"state=all":                     "old new closed",
		"state=resolved,accepted&key=K": "closed",
		"rule=a":                        "old",
		"team=y":                        "new",
		"assignee=bo":                   "new",
		"older-than=1d":                 "old",
		"newer-than=1h":                 "new",
		"min-amount=5.01":               "old",
		"max-amount=5.00":               "new",
	} {
		filter, err := parseFilter(t, query, now)
		require.NoError(t, err, query)
		var actualIDs []string
		for _, c := range index.ListCases(filter) {
			actualIDs = append(actualIDs, c.ID)
		}
		require.Equal(t, expectedIDs, strings.Join(actualIDs, " "), query)
	}
}

func TestParseFilterRejectsInvalidQueries(t *testing.T) {
	for query, expectedError := range map[string]string{
		"rul=a":        "rul: there is no such filter (did you mean rule?)",
		"rule=":        "rule: needs exactly one value",
		"state=closed": `state: "closed" is not all or one of open, acknowledged, resolved, accepted`,
	} {
		_, err := parseFilter(t, query, time.Now())
		require.EqualError(t, err, expectedError)
	}
}
