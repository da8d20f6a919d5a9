package api_test

import (
	"encoding/csv"
	"fmt"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/api"
	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/query"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/status"
)

// acceptPrefix is the start of the body of an accept action.
const acceptPrefix = `{"kind":"accept","by":"ann","text":"a fee",`

// newCase returns an open case whose key is id.
func newCase(id string, difference int64) *event.Case {
	return &event.Case{
		ID: id, Key: id, Rule: "settle", Team: "payments", State: event.CaseOpen, OpenedAt: time.Now(),
		Difference: decimal.FromInt(difference),
	}
}

func (f *fixture) produceCases(cases ...*event.Case) {
	var values [][]byte
	for _, c := range cases {
		values = append(values, c.Encode())
	}
	f.produceValues(f.client.Topics.Cases, values...)
}

func (f *fixture) reviseCase(c *event.Case, difference int64) {
	c.Revision, c.LatestDifference = c.Revision+1, new(decimal.FromInt(difference))
	f.produceCases(c)
}

func (f *fixture) listCaseIDs(path string) (ids []string) {
	for _, c := range getItems[caseindex.CaseView](f, path) {
		ids = append(ids, c.ID)
	}
	return ids
}

func TestActionIsRejectedUnlessItsPreconditionsHold(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	revised, resolved, ofOtherRule := newCase("revised", 11), newCase("resolved", 1), newCase("other", 1)
	resolved.State, ofOtherRule.Rule = event.CaseResolved, "removed"
	f.produceCases(newCase("unchanged", -5), revised, resolved, newCase("new", 750_000), ofOtherRule)
	f.reviseCase(revised, 88_000)
	const ruleFilter = `"filter":{"rule":"settle"},`
	for _, test := range []struct {
		expectedStatus                       int
		body, expectedChanges, expectedError string
	}{
		{
			409, `"revisions":{"unchanged":0,"revised":0}}`,
			"revised revised 88000", "now at revision 1, with a difference of 88000",
		},
		{409, `"cases":["unchanged","resolved"]}`, "resolved closed 1", "is already resolved"},
		{
			409, ruleFilter + `"revisions":{"unchanged":0,"revised":1,"resolved":0}}`,
			"new added 750000, resolved closed 1", "not among the revisions",
		},
		{
			409, `"filter":{"rule":"settle","max-amount":"20"},"revisions":{"unchanged":0,"revised":0}}`,
			"revised removed 88000", "no longer among",
		},
		{409, ruleFilter + `"expected_count":2}`, "", "the count of cases is 3, not the expected 2"},
		{409, ruleFilter + `"expected_count":3,"expected_total":"750016"}`, "", "is 838005, not the expected 750016"},
		{400, `"filter":{"state":"open"},"expected_total":"838006"}`, "", "requires cases of one rule"},
		{400, `"cases":["unchanged","revised"],"revisions":{"unchanged":0}}`, "", "case revised has no revision"},
		{404, `"revisions":{"none":0}}`, "", `there is no case "none"`},
	} {
		problem := decodeJSON[api.Problem](t, f.callAPI(test.expectedStatus, "/actions", acceptPrefix+test.body))
		var changes []string
		for _, change := range problem.Changes {
			changes = append(changes, fmt.Sprint(change.ID, " ", change.Kind, " ", change.Difference))
		}
		require.Equal(t, test.expectedChanges, strings.Join(changes, ", "), test.body)
		require.Contains(t, problem.Error, test.expectedError)
	}
	require.Empty(t, f.listCaseIDs("/cases?state=accepted"))

	response := f.callAPI(200, "/actions", acceptPrefix+`"revisions":{"unchanged":0,"revised":1},"expected_total":"88005.00"}`)
	var acceptedDifferences []string
	for _, action := range decodeJSON[api.List[event.Action]](t, response).Items {
		acceptedDifferences = append(acceptedDifferences, fmt.Sprint(action.CaseID, " ", action.Difference))
	}
	require.Equal(t, []string{"revised 88000", "unchanged -5"}, acceptedDifferences)
	require.ElementsMatch(t, []string{"unchanged", "revised"}, f.listCaseIDs("/cases?state=accepted"))
}

func TestResetOfOlderTripIsRejected(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	encodeBreaker := func(tripID, state string) []byte {
		return event.Marshal(&event.Breaker{Rule: "settle", TripID: tripID, State: state, Reason: "reason of " + tripID})
	}
	f.produceValues(f.client.Topics.Breakers, encodeBreaker("older", event.BreakerTripped),
		encodeBreaker("older", event.BreakerArmed), encodeBreaker("newer", event.BreakerTripped))
	const resetPath = "/breakers/settle/reset"
	require.Contains(t, f.callAPI(409, resetPath, `{"by":"ann","reason":"fixed","trip":"older"}`), "reason of newer")
	require.Contains(t, f.getBody("/breakers/settle/state"), `"tripped":true`)
	require.Contains(t, f.callAPI(200, resetPath, `{"by":"ann","reason":"fixed","trip":"newer"}`), event.BreakerArmed)
}

func TestExportAndStatsUseCurrentDifference(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	revised, resolved := newCase("revised", 1), newCase("resolved", 2)
	f.produceCases(newCase("unchanged", 70), revised, resolved)
	f.reviseCase(revised, 5000)
	resolved.State, resolved.ClosedAt, resolved.FinalDifference = event.CaseResolved, time.Now(), new(decimal.FromInt(-300))
	f.produceCases(resolved)
	response := f.callAPI(200, "/actions", acceptPrefix+`"cases":["revised"]}`)
	acceptTime := decodeJSON[api.List[event.Action]](t, response).Items[0].Time
	f.reviseCase(revised, 6000)

	rows, err := csv.NewReader(strings.NewReader(f.getBody("/cases.csv?state=all&sort=largest"))).ReadAll()
	require.NoError(t, err)
	for i, row := range rows {
		rows[i] = append([]string{row[2], row[7]}, row[11:15]...)
	}
	require.Equal(t, [][]string{
		{"key", "difference", "opening_difference", "accepted_by", "accepted_at", "accepted_difference"},
		{"revised", "6000", "1", "ann", acceptTime.Format(time.RFC3339), "5000"},
		{"resolved", "-300", "2", "", "", ""},
		{"unchanged", "70", "70", "", "", ""},
	}, rows)
	stats := getItems[query.StatsRow](f, "/stats?by=rule")[0]
	require.Equal(t, "6370 6070", fmt.Sprint(stats.OpenedAmount, stats.OpenAmount))
	require.Equal(t, []string{"revised"}, f.listCaseIDs("/cases?min-amount=1,000"))
}

func TestShadowCasesAreCountedSeparately(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	live, shadow := newCase("live", 5), newCase("shadow", 700)
	shadow.Shadow = true
	f.produceCases(live, shadow)
	for path, expectedIDs := range map[string][]string{
		"/cases": {"live", "shadow"}, "/cases?shadow=false": {"live"}, "/cases?shadow=true": {"shadow"},
		"/cases/page": {"live"}, "/cases/page?shadow=all": {"shadow", "live"},
	} {
		require.Equal(t, expectedIDs, f.listCaseIDs(path), path)
	}
	require.Contains(t, f.getBody("/cases/page"),
		`"total":1,"at_stake":"5","rules":[{"rule":"settle","count":1,"at_stake":"5"}]`)
	require.Equal(t, "{1 5 1 700}", fmt.Sprint(getJSON[status.Report](f, "/status").Rules[0].CaseCounts))
	stats := getItems[query.StatsRow](f, "/stats?by=rule")[0]
	require.Equal(t, "1 5 1 5", fmt.Sprint(stats.OpenedCount, stats.OpenedAmount, stats.OpenCount, stats.OpenAmount))
	require.Equal(t, "1 1 700", fmt.Sprint(stats.ShadowOpenedCount, stats.ShadowOpenCount, stats.ShadowOpenAmount))
}

func TestCasesAndBreakerBelongToCurrentTeamOfRule(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.produceCases(newCase("a", 5))
	f.produceValues(f.client.Topics.Breakers,
		event.Marshal(&event.Breaker{Rule: "settle", Team: "payments", State: event.BreakerTripped, TripID: "t"}))
	require.Equal(t, []string{"a"}, f.listCaseIDs("/cases?team=payments"))
	reassignRule := strings.NewReplacer("teams: {", "teams: {billing: {}, ", "{settle: {", "{settle: {team: billing, ")
	text := fmt.Appendf(nil, reassignRule.Replace(topologyFormat), "http://127.0.0.1:1")
	topology, err := config.Parse("topology.yaml", text)
	require.NoError(t, err)
	f.store.GetConfig = func() *config.Topology { return topology }

	require.Empty(t, f.listCaseIDs("/cases?team=payments"))
	require.Equal(t, []string{"a"}, f.listCaseIDs("/cases?team=billing"))
	stats := getItems[query.StatsRow](f, "/stats?by=team")
	require.Len(t, stats, 1)
	require.Equal(t, []any{"billing", int64(1)}, []any{stats[0].Team, stats[0].OpenCount})
	handler := f.newTokenHandler()
	for requestLine, body := range map[string]string{
		"POST /actions": `{"kind":"acknowledge","cases":["a"]}`, "POST /breakers/settle/reset": `{"reason":"fixed"}`,
	} {
		require.Equal(t, 403, sendRequest(handler, requestLine, body, memberToken).Code, requestLine)
		require.Contains(t, sendRequest(handler, requestLine, body, billingToken).Body.String(), `"team":"billing"`)
	}
}

func TestMultiBatchCaseListIsCompleteOrFails(t *testing.T) {
	t.Parallel()
	const caseCount = 2500
	f := newFixture(t)
	var cases []*event.Case
	var expected, actual []string
	for i := range caseCount {
		c := newCase(fmt.Sprintf("%04d", i), 1)
		c.Sides = map[string]event.CaseSide{"pay": {RowCount: i}}
		cases, expected = append(cases, c), append(expected, fmt.Sprint(c.ID, i))
	}
	f.produceCases(cases...)
	server := httptest.NewServer(f.handler)
	defer server.Close()
	client := api.NewRemoteClient(server.URL, "")
	appendCase := func(c caseindex.CaseView) error {
		actual = append(actual, fmt.Sprint(c.ID, c.Sides["pay"].RowCount))
		return nil
	}
	require.NoError(t, api.ReadList(t.Context(), client, "/cases", appendCase))
	require.Equal(t, expected, actual)
	require.Equal(t, 1+caseCount, strings.Count(f.getBody("/cases.csv"), "\n"))

	// Delete the record of the oldest case, so that only the last batch fails.
	require.NoError(t, f.client.DeleteRecords(t.Context(), f.client.Topics.Cases.Partition(0), 1))
	require.Error(t, api.ReadList(t.Context(), client, "/cases?sort=newest", appendCase))
}
