package api_test

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/getkin/kin-openapi/routers/legacy"
	"github.com/stretchr/testify/require"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/embedded"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/internal/topics"
	"tallygate/internal/violation"
	"tallygate/test/servers"
)

// topologyFormat takes the base URL of a webhook. No response may contain the URL's secret path.
const topologyFormat = `
receivers: {hook: {webhook: "%s/t0ps3cret"}}
teams: {payments: {receivers: [hook]}}
sources: {pay: {topic: pay}, ledger: {topic: ledger}}
rules: {settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, breaker: {cases: 5}}}`

// loadOpenAPIRouter validates the OpenAPI document, and returns a router whose schemas reject undeclared fields.
var loadOpenAPIRouter = sync.OnceValues(func() (routers.Router, error) {
	openapi3filter.RegisterBodyDecoder("application/x-ndjson", openapi3filter.JSONBodyDecoder) // Validates the first line.
	encoded, err := json.Marshal(api.NewOpenAPIDocument())
	if err != nil {
		return nil, err
	}
	document, err := openapi3.NewLoader().LoadFromData(encoded)
	if err != nil {
		return nil, err
	}
	for _, schema := range document.Components.Schemas {
		schema.Value.WithoutAdditionalProperties()
	}
	return legacy.NewRouter(document)
})

// fixture is the API, without authentication, on an embedded broker that has version 1 of topologyFormat.
type fixture struct {
	t       *testing.T
	broker  *embedded.Broker
	client  *topics.Client
	store   *query.Store
	handler http.Handler
	// succeededRoutes has the routes, such as "GET /cases/{id}", for which callAPI has received a 200.
	succeededRoutes map[string]bool
}

func newFixture(t *testing.T) *fixture {
	topology, err := config.Parse("topology.yaml", fmt.Appendf(nil, topologyFormat, servers.StartWebhook(t).URL))
	require.NoError(t, err)
	f, log := &fixture{t: t, succeededRoutes: map[string]bool{}}, slog.New(slog.DiscardHandler)
	f.broker, err = embedded.Open("")
	require.NoError(t, err)
	t.Cleanup(f.broker.Close)
	topology = topology.WithBroker(f.broker.Address)
	f.client, err = plan.NewClient(topology, log)
	require.NoError(t, err)
	t.Cleanup(f.client.Close)
	f.store = query.NewStore(topology, f.client, log)
	_, err = f.store.Plans.PublishTopology(t.Context(), 0, topology, plan.RebuildRequest{}, "test", plan.OriginApply)
	require.NoError(t, err)
	f.handler = api.NewHandler(f.store, command.NewService(f.store, t.TempDir()), nil)
	return f
}

// callAPI sends a POST with body, or a GET if body is empty, and returns the response body. It validates the
// response, and a successful request, against the OpenAPI document.
func (f *fixture) callAPI(expectedStatus int, path, body string) string {
	t := f.t
	t.Helper()
	request := httptest.NewRequest(http.MethodGet, api.PathPrefix+path, strings.NewReader(body))
	request.Header.Set("Content-Type", "application/json")
	if body != "" {
		request.Method = http.MethodPost
	}
	router, err := loadOpenAPIRouter()
	require.NoError(t, err)
	route, pathParameters, err := router.FindRoute(request)
	require.NoError(t, err, path)
	input := &openapi3filter.RequestValidationInput{
		Request: request, PathParams: pathParameters, Route: route,
		Options: &openapi3filter.Options{AuthenticationFunc: openapi3filter.NoopAuthenticationFunc},
	}
	if expectedStatus == http.StatusOK {
		require.NoError(t, openapi3filter.ValidateRequest(t.Context(), input), path)
		f.succeededRoutes[route.Method+" "+route.Path] = true
	}
	response := httptest.NewRecorder()
	f.handler.ServeHTTP(response, request)
	responseBody := response.Body.String()
	require.Equal(t, expectedStatus, response.Code, "%s: %s", path, responseBody)
	require.NoError(t, openapi3filter.ValidateResponse(t.Context(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: input, Status: expectedStatus, Header: response.Header(), Body: io.NopCloser(response.Body),
	}), path)
	require.NotContains(t, responseBody, "t0ps3cret")
	return responseBody
}

// getBody calls callAPI for a GET that must succeed.
func (f *fixture) getBody(path string) string {
	f.t.Helper()
	return f.callAPI(http.StatusOK, path, "")
}

func getJSON[T any](f *fixture, path string) T {
	f.t.Helper()
	return decodeJSON[T](f.t, f.getBody(path))
}

func getItems[T any](f *fixture, path string) []T {
	f.t.Helper()
	return getJSON[api.List[T]](f, path).Items
}

func decodeJSON[T any](t *testing.T, text string) (value T) {
	t.Helper()
	require.NoError(t, json.Unmarshal([]byte(text), &value))
	return value
}

func quoteJSON(text string) string {
	quoted, _ := json.Marshal(text) // A string is always encodable.
	return string(quoted)
}

// listRouteRoles returns the x-role of each route in the OpenAPI document, keyed by method and path.
func listRouteRoles() map[string]any {
	roles := map[string]any{}
	for path, operations := range api.NewOpenAPIDocument()["paths"].(map[string]map[string]any) {
		for method, operation := range operations {
			roles[strings.ToUpper(method)+" "+path] = operation.(map[string]any)["x-role"]
		}
	}
	return roles
}

// requireRoutesSucceeded fails unless callAPI has received a 200 from each route for which isRequired is true.
func (f *fixture) requireRoutesSucceeded(isRequired func(route string) bool) {
	f.t.Helper()
	for route := range listRouteRoles() {
		require.True(f.t, f.succeededRoutes[route] || !isRequired(route), "%s was not validated", route)
	}
}

// Each pattern matches the routes that one test validates. TestCoreRoutesMatchOpenAPIDocument has all other routes.
var (
	editorRoutes    = regexp.MustCompile(` /(drafts|versions|topics|sources/\{name\}/columns)`)
	operationRoutes = regexp.MustCompile(` /(files|stages|rollout|quarantine|violations/)`)
	sessionRoutes   = regexp.MustCompile(` /(me|login|logout)$`)
	// sourceRoutes require a database or a file source, and are covered by the tests in test/ingest.
	sourceRoutes = regexp.MustCompile(`^POST /sources/`)
)

// produceValues appends values to the first partition of topic, which it creates if necessary.
func (f *fixture) produceValues(topic kafka.Topic, values ...[]byte) {
	require.NoError(f.t, f.client.EnsureTopics(f.t.Context(), topic))
	outbox := kafka.Outbox{}
	for _, value := range values {
		outbox.Add(topic.Partition(0), kafka.Record{Value: value})
	}
	require.NoError(f.t, f.client.Produce(f.t.Context(), outbox))
}

// produceSampleRecords writes the open cases a and b, the resolved case c, a delivery history, a breaker trip, counts
// and a violation. Each topic also gets a duplicate record.
func (f *fixture) produceSampleRecords() {
	catalog, now, difference := f.client.Topics, time.Now(), decimal.FromInt(-30)
	caseA := event.Case{
		ID: "a", Rule: "settle", Team: "payments", Key: "A", State: event.CaseOpen, OpenedAt: now.Add(-time.Minute),
		Difference: difference, FailedChecks: []string{"amount"},
		Failures: []expr.Failure{{Name: "amount", Left: []byte(`"70"`), Right: []byte(`"100"`), Difference: &difference}},
		Sides: map[string]event.CaseSide{
			"pay": {RowCount: 1, Rows: []event.CaseRow{{ID: "1", Fields: []byte(`{"amount":70}`)}}},
		},
	}
	caseB, caseC := caseA, caseA
	caseB.ID, caseC.ID, caseC.State, caseC.ClosedAt = "b", "c", event.CaseResolved, caseA.OpenedAt.Add(40*time.Second)
	f.produceValues(catalog.Cases, caseA.Encode(), []byte("malformed"), caseB.Encode(), caseC.Encode(), caseA.Encode())

	encodeDelivery := func(outcome string, attemptCount int, caseIDs ...string) []byte {
		return event.Marshal(&event.Delivery{
			Time: now.Add(time.Duration(attemptCount)), Receiver: "hook", NotificationID: "n", Outcome: outcome,
			AttemptCount: attemptCount, CaseIDs: caseIDs,
		})
	}
	queued := encodeDelivery(event.DeliveryQueued, 0, "a")
	f.produceValues(catalog.History, encodeDelivery(event.DeliveryFailed, 1), queued,
		encodeDelivery(event.DeliveryFailed, 2), queued, encodeDelivery(event.DeliverySucceeded, 3))

	verdictCounts := event.VerdictCounts{Rule: "settle", Minute: now.Add(-time.Minute), CheckedCount: 300, MatchedCount: 297}
	gateCounts := []violation.TeamCount{{Topic: "usage", Team: "payments", CheckedCount: 8, FailedCount: 1}}
	produceTwice := func(topic kafka.Topic, value []byte) { f.produceValues(topic, value, value) }
	produceTwice(catalog.Breakers,
		event.Marshal(&event.Breaker{Rule: "settle", State: event.BreakerTripped, TripID: "t", Time: now}))
	produceTwice(catalog.VerdictCounts, verdictCounts.Encode())
	produceTwice(catalog.GateCounts,
		violation.Encode(violation.CountReport{FormatVersion: 1, ID: "c", Time: now, Counts: gateCounts}))
	produceTwice(catalog.Violations,
		violation.Encode(violation.Violation{FormatVersion: 1, ID: "v", Time: now, Topic: "usage", Team: "payments"}))
}

// joinBreakerStages adds an idle member to the consumer group of each stage that a breaker's health depends on.
func (f *fixture) joinBreakerStages() {
	var joinedGroups sync.WaitGroup
	for _, name := range []string{"match", "route", "group"} {
		joinedGroups.Add(1)
		markJoined := sync.OnceFunc(joinedGroups.Done)
		go func() {
			_ = f.client.RunAsLeader(f.t.Context(), f.client.Topics.Prefix+name, func(ctx context.Context) error {
				markJoined()
				<-ctx.Done()
				return nil
			})
		}()
	}
	joinedGroups.Wait()
}

// produceMatchStatus writes the status of each partition of the match stage, with current source watermarks.
func (f *fixture) produceMatchStatus(ruleWatermark time.Time, unverifiableCounts map[string]int64) {
	catalog, outbox, nowMicros := f.client.Topics, kafka.Outbox{}, time.Now().UnixMicro()
	f.produceValues(catalog.Status)
	for i := range catalog.Mapped.PartitionCount {
		require.NoError(f.t, catalog.PutStatus(outbox, event.MatchStatusPrefix+strconv.Itoa(i), event.MatchStatus{
			SourceWatermarks:   map[string]int64{"pay": nowMicros, "ledger": nowMicros},
			RuleWatermarks:     map[string]int64{"settle": ruleWatermark.UnixMicro()},
			UnverifiableCounts: unverifiableCounts,
		}))
	}
	require.NoError(f.t, f.client.Produce(f.t.Context(), outbox))
}
