package api_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/api"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/query"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/status"
	"tallygate/stages"
)

func TestBreakerPollFailsWhileKafkaIsDown(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.joinBreakerStages()
	f.produceMatchStatus(time.Now(), nil)
	f.getBody("/breakers/settle/state")
	f.broker.Close()

	// A request with a longer timeout may hold the view's lock, which must not block the poll.
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	listRequest := httptest.NewRequestWithContext(ctx, http.MethodGet, api.PathPrefix+"/breakers", nil)
	go f.handler.ServeHTTP(httptest.NewRecorder(), listRequest)
	f.callAPI(503, "/breakers/settle/state", "")
}

func TestStalledRuleIsReportedInStatusAndBreaker(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.joinBreakerStages()
	f.produceMatchStatus(time.Now().Add(-time.Hour), nil)
	require.Contains(t, f.callAPI(503, "/breakers/settle/state", ""), "rule settle is stalled: its watermark is 1h")
	require.Equal(t, query.UnknownState, getItems[query.BreakerStatus](f, "/breakers")[0].State)
	report := getJSON[status.Report](f, "/status")
	require.Contains(t, report.Bottleneck, "rule settle: its watermark is 1h")
	require.True(t, report.Rules[0].Stalled)

	f.produceSampleRecords()
	require.JSONEq(t, `{"rule":"settle","tripped":true}`, f.getBody("/breakers/settle/state"))
}

func TestCaseCountsKeylessDeadLettersUntilDiscardedOrSuperseded(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.produceSampleRecords()
	topic := f.client.Topics.GetDeadLetterTopic("filter")
	for _, deadLetter := range []stages.DeadLetter{
		{ID: "no-key", Rule: "settle", Team: "payments", Keyless: true},
		{ID: "no-rule"},
		{ID: "keyed", Rule: "settle"},
		{ID: "other-rule", Rule: "refund", Keyless: true},
	} {
		deadLetter.Stage = "filter"
		f.produceValues(topic, deadLetter.EncodeRecord().Value)
	}
	countKeyless := func() int {
		keylessCount := getJSON[caseindex.CaseView](f, "/cases/a").KeylessDeadLetterCount
		require.Equal(t, keylessCount, getJSON[api.DeadLetterPage](f, "/dead-letters?rule=settle&keyless=true").Total)
		return keylessCount
	}
	require.Equal(t, 2, countKeyless())

	discardAsMember := func(body string) int {
		return sendRequest(f.newTokenHandler(), "POST /dead-letters/discard", body, memberToken).Code
	}
	require.Equal(t, 403, discardAsMember(`{"rule":"settle","keyless":true,"reason":"test data"}`),
		"a dead letter without a team requires an admin")
	require.Equal(t, 200, discardAsMember(`{"ids":["no-key"],"by":"claimed name","reason":"test data"}`))
	require.Equal(t, 1, countKeyless())
	discard := getJSON[query.DeadLetterDetail](f, "/dead-letters/no-key").Discard
	require.Equal(t, []string{"member", "test data"}, []string{discard.By, discard.Reason})
	require.NotZero(t, discard.Time)
	require.Equal(t, 1, getJSON[api.DeadLetterPage](f, "/dead-letters?discarded=true").Total)

	f.produceValues(topic, stages.DeadLetter{ID: "no-rule", Superseded: true}.EncodeRecord().Value)
	require.Zero(t, countKeyless())
}

func TestUnverifiableKeysAreListedCountedAndTraced(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	topic, outbox := f.client.Topics.Unverifiable, kafka.Outbox{}
	f.produceValues(topic)
	for _, update := range []event.UnverifiableKey{
		{Key: "D", Cause: "expired"},
		{Key: "C/1", Cause: "expired"},
		{Key: "B", Cause: "expired"},
		{Key: "A", Cause: "expired"},
		{Key: "E", Cause: "expired"},
		{Key: "B", Cleared: true},
		{Key: "A", Cause: "expired"},
		{Key: "C/1", Cause: "too many rows"},
	} {
		update.Rule, update.Team, update.Time = "settle", "payments", time.Now()
		outbox.Add(topic.Partition(0), kafka.Record{Key: update.GetPartitionKey(), Value: event.Marshal(&update)})
	}
	outbox.Add(topic.Partition(0), kafka.Record{Key: []byte("settle/E")}) // A tombstone.
	require.NoError(t, f.client.Produce(t.Context(), outbox))

	page := getJSON[query.UnverifiablePage](f, "/unverifiable?rule=settle&offset=1&limit=1")
	require.Len(t, page.Items, 1)
	require.Equal(t, []any{"C/1", "too many rows", 3}, []any{page.Items[0].Key, page.Items[0].Cause, page.Total})
	require.Equal(t, "[{{settle payments expired false} 2} {{settle payments too many rows false} 1}]",
		fmt.Sprint(page.Causes))
	require.Empty(t, getJSON[query.UnverifiablePage](f, "/unverifiable?offset=4").Items)
	require.Contains(t, f.getBody("/trace?key=A"), "the key is unverifiable: expired")
	for _, key := range []string{"B", "E"} {
		require.NotContains(t, f.getBody("/trace?key="+key), "unverifiable")
	}

	f.produceMatchStatus(time.Now(), map[string]int64{"settle": 3})
	expectedCount := int64(3 * f.client.Topics.Mapped.PartitionCount)
	require.Equal(t, expectedCount, getJSON[status.Report](f, "/status").Rules[0].UnverifiableKeyCount)
	require.Equal(t, expectedCount, getItems[query.StatsRow](f, "/stats")[0].UnverifiableKeyCount)
}
