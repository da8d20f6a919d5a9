package api_test

import (
	"fmt"
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/api"
	"tallygate/internal/editor"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/status"
	"tallygate/stages"
)

func TestReleasedComponentNamesAreUnchanged(t *testing.T) {
	releasedNames, err := os.ReadFile("testdata/component_names.txt")
	require.NoError(t, err)
	components := decodeJSON[struct {
		Components struct{ Schemas map[string]any }
	}](
		t, sendRequest(newHandlerWithoutKafka(t), "GET /openapi.json", "").Body.String()).Components
	for name := range strings.FieldsSeq(string(releasedNames)) {
		require.NotNil(t, components.Schemas[name], "add the renamed type of %s to componentNames", name)
	}
}

func TestCoreRoutesMatchOpenAPIDocument(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	require.JSONEq(t, `{"items":[]}`, f.getBody("/cases"))
	require.JSONEq(t, `{"items":[]}`, f.getBody("/stats"))
	f.joinBreakerStages()
	f.produceMatchStatus(time.Now(), nil)
	require.JSONEq(t, `{"rule":"settle","tripped":false}`, f.getBody("/breakers/settle/state"))
	f.produceSampleRecords()

	f.checkAggregateRoutes()
	f.checkDeadLetterRoutes()
	f.checkCaseRoutes()
	f.checkAlertRoutes()
	f.getBody("/openapi.json")
	otherRoutes := []*regexp.Regexp{editorRoutes, operationRoutes, sessionRoutes, sourceRoutes}
	f.requireRoutesSucceeded(func(route string) bool {
		return !slices.ContainsFunc(otherRoutes, func(pattern *regexp.Regexp) bool { return pattern.MatchString(route) })
	})
}

func (f *fixture) checkAggregateRoutes() {
	t := f.t
	require.JSONEq(t, `{"items":[{"team":"payments","keys_checked":300,"keys_matched":297,"match_rate":"99.00%",
		"cases_opened":3,"amount":"90","cases_open":2,"at_stake":"60","cases_resolved":1,"cases_accepted":0,
		"median_seconds_to_resolve":40,"keys_unverifiable":0,"gate_checked":8,"gate_failed":1,"gate_pass_rate":"87.50%"}]}`,
		f.getBody("/stats?by=team&since=1h"))
	require.Len(t, getItems[any](f, "/violations?topic=usage"), 1)
	require.Contains(t, f.getBody("/quality?since=15m"), `"topic":"usage","team":"payments","checked":[0,`)
	require.JSONEq(t, `{"rules":["settle"],"teams":["payments"],"topics":[]}`, f.getBody("/names"))
	require.JSONEq(t, `{"items":[],"total":0,"causes":[]}`, f.getBody("/unverifiable"))
}

func (f *fixture) checkDeadLetterRoutes() {
	t, catalog := f.t, f.client.Topics
	f.produceValues(catalog.Filtered)
	withInput := stages.DeadLetter{
		ID: "small", Stage: "filter", Rule: "settle", Team: "payments",
		Input: &stages.DeadLetterInput{Partition: catalog.Filtered.Partition(0), Value: []byte(`{"fee":1.10}`)},
	}
	withoutInput := stages.DeadLetter{ID: "large", Stage: "filter"}
	f.produceValues(catalog.GetDeadLetterTopic("filter"), withInput.EncodeRecord().Value, withoutInput.EncodeRecord().Value)
	report := getJSON[status.Report](f, "/status")
	rule := report.Rules[0]
	require.Equal(t, "2 60 2", fmt.Sprint(rule.OpenCaseCount, rule.OpenAmount, report.Stages[0].DeadLetterCount))
	page := getJSON[api.DeadLetterPage](f, "/dead-letters?offset=1")
	require.Equal(t, []any{"large", 2}, []any{page.Items[0].ID, page.Total})
	require.Contains(t, f.getBody("/dead-letters/small"), `"record":{"fee":1.10}`)

	require.Contains(t, f.callAPI(400, "/dead-letters/redrive", `{"by":"ann"}`), "redrive requires one of ids")
	require.Contains(t, f.callAPI(409, "/dead-letters/redrive", `{"by":"ann","all":true}`), "too large")
	response := sendRequest(f.newTokenHandler(), "POST /dead-letters/redrive", `{"ids":["small"]}`, billingToken)
	require.Equal(t, 403, response.Code)
	require.JSONEq(t, `{"redriven":1}`, f.callAPI(200, "/dead-letters/redrive", `{"by":"ann","rule":"settle"}`))
	f.callAPI(404, "/dead-letters/small", "")

	discardAll := func(expectedStatus int, precondition string) string {
		return f.callAPI(expectedStatus, "/dead-letters/discard", `{"by":"ann","reason":"test","all":true,`+precondition+`}`)
	}
	require.Contains(t, discardAll(409, `"expected_count":2`), "is 1, not the expected 2")
	require.Contains(t, discardAll(409, `"revision":"`+page.Revision+`"`), "the list of dead letters has changed")
	page = getJSON[api.DeadLetterPage](f, "/dead-letters")
	require.JSONEq(t, `{"discarded":1}`, discardAll(200, `"revision":"`+page.Revision+`"`))
}

func (f *fixture) checkCaseRoutes() {
	t := f.t
	page := getJSON[caseindex.Page](f, "/cases/page?state=all&sort=oldest&offset=1&limit=1")
	require.Equal(t, "b 1 3 90", fmt.Sprint(page.Items[0].ID, " ", len(page.Items), page.TotalCount, page.TotalAmount))
	require.Contains(t, f.getBody("/cases"), `"fields":{"amount":70}`, "unlike a page, a list includes the rows")

	assigned := f.callAPI(200, "/actions", `{"kind":"assign","by":"ann","text":"bo","filter":{"state":"all"}}`)
	require.Len(t, decodeJSON[api.List[any]](t, assigned).Items, 2)
	f.callAPI(409, "/actions", `{"kind":"accept","by":"ann","text":"a fee","cases":["b","c"]}`)
	f.callAPI(200, "/actions", `{"kind":"accept","by":"ann","text":"a fee","cases":["a"]}`)
	accepted := getJSON[caseindex.CaseView](f, "/cases/a")
	require.Equal(t, []string{event.CaseAccepted, "bo"}, []string{accepted.State, accepted.Assignee})
	var deliveries []string
	for _, delivery := range accepted.Deliveries {
		deliveries = append(deliveries, fmt.Sprint(delivery.Outcome, " ", delivery.AttemptCount))
	}
	require.Equal(t, []string{"queued 0", "failed 2", "delivered 3"}, deliveries)
	require.Equal(t, []string{"b"}, f.listCaseIDs("/cases?min-amount=30"))
	require.Contains(t, f.getBody("/cases/revisions"),
		`{"id":"b","rule":"settle","key":"A","state":"open","revision":0,"difference":"-30"}`)
	require.Contains(t, f.getBody("/cases.csv?state=accepted"), "\na,settle,A,accepted,payments,bo,amount,-30,")

	require.Contains(t, f.getBody("/trace?key=A"), "accept by ann: a fee")
	f.callAPI(400, "/trace?key=", "")
	require.JSONEq(t, `{"rows":[],"partial":false}`, f.getBody("/cases/a/present"))
}

func (f *fixture) checkAlertRoutes() {
	t := f.t
	created := f.callAPI(200, "/silences", `{"by":"ann","reason":"test","for":"2h","matchers":{"rule":"settle"}}`)
	silenceID := decodeJSON[event.Silence](t, created).ID
	require.Contains(t, f.getBody("/silences"), silenceID)
	f.callAPI(200, "/silences/"+silenceID+"/end", `{"by":"bo"}`)
	require.Contains(t, f.getBody("/silences/"+silenceID), `"ended_by":"bo"`)
	require.NotContains(t, f.getBody("/silences"), silenceID)
	require.Contains(t, f.getBody("/silences?all=true"), silenceID)

	require.Contains(t, f.getBody("/breakers/settle/state"), `"tripped":true`)
	require.Contains(t, f.getBody("/breakers"), event.BreakerTripped)
	f.callAPI(200, "/breakers/settle/reset", `{"by":"ann","reason":"rolled back"}`)
	f.callAPI(409, "/breakers/settle/reset", `{"by":"ann","reason":"rolled back"}`)
	f.produceSampleRecords()
	require.Contains(t, f.getBody("/breakers/settle"), "rolled back", "a duplicate of the trip must not undo its reset")

	require.Contains(t, f.getBody("/receivers"), `"kind":"webhook"`)
	require.Contains(t, f.callAPI(200, "/receivers/hook/test", `{"preview":true}`), `"delivered":false`)
	require.Contains(t, f.callAPI(200, "/receivers/hook/test", `{}`), `"delivered":true`)
}

// producePayment writes a record to the source pay, for which the source ledger has no record.
func (f *fixture) producePayment() {
	f.produceValues(kafka.Topic{Name: "pay", PartitionCount: 1, Retention: kafka.Forever}, []byte(`{"no": "A", "amount": 5}`))
}

func TestEditorRoutesMatchOpenAPIDocument(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.producePayment()
	encodeDraft := func(baseVersion int, text, extraFields string) string {
		return fmt.Sprintf(`{"base": %d, "text": %s%s}`, baseVersion, quoteJSON(text), extraFields)
	}
	originalText := getJSON[plan.Version](f, "/versions/latest").SourceText
	editedText := decodeJSON[editor.CheckResult](t, f.callAPI(200, "/drafts/check", encodeDraft(1, originalText, `, "edits": [
		{"path": ["rules", "settle", "grace"], "value": "0s"},
		{"path": ["gate", "topics", "pay", "fields", "no"], "value": "int"}]`))).Text
	setGrace := func(grace string) string { return strings.Replace(editedText, "0s", grace, 1) }

	// The steps depend on their order.
	for _, step := range []struct {
		expectedStatus                int
		path, body, expectedSubstring string
	}{
		{200, "/topics", "", `["pay"]`},
		{200, "/topics/pay/fields", "", `{"name":"amount","type":"int"}`},
		{200, "/sources/pay/columns", "", `{"name":"no","type":"string"}`},
		{200, "/drafts/trial", encodeDraft(1, editedText, `, "rule": "settle"`), `"verdicts":{"case":1}`},
		{200, "/drafts/trial", encodeDraft(1, editedText, `, "topic": "pay"`), `"checked":1,"failed":1`},
		{200, "/drafts/backtest", encodeDraft(1, editedText, ""), `"opens":1`},
		{400, "/versions", encodeDraft(1, setGrace("soon"), ""), "line 5, column"},
		{200, "/versions", encodeDraft(1, editedText, `, "by": "ann"`), `"version":2,"published":true`},
		{409, "/versions", encodeDraft(1, originalText, ""), ""},
		{200, "/drafts/rebase", encodeDraft(1, originalText, ""), `{"base":2,"text":` + quoteJSON(editedText) + `}`},
		{200, "/versions/2/diff", "", "+    grace: 0s"},
		{409, "/versions/1/rollback", `{"base": 1}`, ""},
		{200, "/versions/1/rollback", `{"base": 2, "by": "bo"}`, ""},
		{200, "/versions", "", `"number":3,"author":"bo"`},
		{200, "/versions/3/export", "", `{"text":` + quoteJSON(originalText+"\n") + `}`},
		{
			409, "/drafts/rebase", encodeDraft(2, setGrace("7s"), ""),
			`"latest":3,"conflicts":[{"path":["rules","settle","grace"],"base":"0s","ours":"7s","theirs":""}]`,
		},
		{200, "/versions/3/revert", `{"base": 3, "dry_run": true}`, "+    grace: 0s"},
		{404, "/versions/4", "", ""},
		{400, "/versions/first", "", ""},
	} {
		require.Contains(t, f.callAPI(step.expectedStatus, step.path, step.body), step.expectedSubstring, step.path)
	}
	f.requireRoutesSucceeded(editorRoutes.MatchString)
}

func TestOperationRoutesMatchOpenAPIDocument(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.producePayment()
	f.produceSampleRecords()
	editedText := strings.Replace(getJSON[plan.Version](f, "/versions/1").SourceText, "breaker:", "grace: 0s, breaker:", 1)
	encodeFile := func(extraFields string) string { return `{"text": ` + quoteJSON(editedText) + extraFields + `}` }

	// The steps depend on their order.
	for _, step := range []struct {
		expectedStatus                int
		path, body, expectedSubstring string
	}{
		{200, "/stages/map/control", `{"paused": true}`, `{"paused":true,"limit":0}`},
		{200, "/stages/map/control", `{"limit": 50}`, `{"paused":true,"limit":50}`},
		{400, "/stages/map/control", `{}`, "requires paused or limit"},
		{404, "/stages/mop/control", `{"paused": true}`, "there is no stage"},
		{200, "/stages/filter/input?from=0&exit=true", "", `"value":{"no":"A","amount":5}`},
		{400, "/sources/pay/control", `{"paused": true}`, "pay is not captured from a database server"},
		{404, "/sources/pey/snapshot", `{}`, "did you mean pay?"},
		{200, "/violations/all", "", `"id":"v"`},
		{200, "/violations/v", "", `"id":"v"`},
		{404, "/violations/v?team=billing", "", "there is no violation"},
		{200, "/violations/stats", "", `"checked":8`},
		{200, "/quarantine", "", `{"done":true}`},
		{200, "/quarantine/redrive", `{"topic": "usage"}`, `{"done":true}`},
		{404, "/quarantine/redrive", `{"ids": ["none"]}`, "not held: none"},
		{200, "/files/inspect", encodeFile(""), `"items"`},
		{200, "/files/backtest", encodeFile(""), `"opens":1`},
		{409, "/files/apply", encodeFile(`, "base": 0`), ""},
		{200, "/files/apply", encodeFile(`, "base": 1, "dry_run": true`), `"version":2,"published":false`},
		{200, "/files/rebuild", encodeFile(""), `"version":2,"published":true`},
		{200, "/rollout", "", `"version":2`},
	} {
		require.Contains(t, f.callAPI(step.expectedStatus, step.path, step.body), step.expectedSubstring, step.path)
	}
	f.requireRoutesSucceeded(operationRoutes.MatchString)
}

func TestInvalidRequestReturnsItsCause(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const silence, accept = `{"by":"ann","reason":"test",`, `{"kind":"accept","by":"ann",`
	generateText := func(sizeBytes int) string { return `"` + strings.Repeat("x", sizeBytes) + `"` }
	for _, test := range []struct {
		expectedStatus            int
		path, body, expectedError string
	}{
		{400, "/cases?rul=a", "", "did you mean rule?"},
		{400, "/cases?min-amount=many", "", "min-amount: "},
		{400, "/cases?rule=setle", "", "did you mean settle?"},
		{400, "/cases/page?sort=up", "", `sort is "up"; expected one of`},
		{400, "/cases/page?offset=10001", "", "expected an integer from 0 to 10000"},
		{400, "/cases/page?limit=501", "", "to 500"},
		{404, "/cases/none", "", `there is no case "none"`},
		{400, "/actions", `{"kind":"acknowledge","by":"ann","filter":{"team":"payment"}}`, "did you mean payments?"},
		{400, "/actions", `{"kind":"assign","by":"ann","cases":["a"],"text":` + generateText(201) + `}`, "maximum is 200"},
		{400, "/actions", `{"kind":"comment","by":"ann","cases":["a"],"text":` + generateText(5000) + `}`, "maximum is 4000"},
		{400, "/actions", accept + `"text":"test"}`, "by their ids or by a filter"},
		{400, "/actions", accept + `"cases":["a"]}`, "the reason is missing"},
		{400, "/actions", accept + `"text":"test","filter":{"rule":""}}`, "exactly one value"},
		{400, "/actions", `{"text":` + generateText(5<<20) + `}`, "too large"},
		{400, "/actions", `{"case":"a"}`, `unknown field "case"`},
		{400, "/violations?limit=1001", "", "to 1000"},
		{400, "/unverifiable?rule=setle", "", "did you mean settle?"},
		{400, "/stats?by=week", "", `by contains "week"`},
		{400, "/dead-letters?keyless=maybe", "", "expected true or false"},
		{400, "/dead-letters/discard", `{"by":"ann","reason":"test"}`, "discard requires one of ids"},
		{400, "/dead-letters/discard", `{"by":"ann","all":true,"reason":" "}`, "the reason is missing"},
		{404, "/dead-letters/discard", `{"by":"ann","ids":["none"],"reason":"test"}`, `no dead letter "none"`},
		{400, "/silences?all=maybe", "", "expected true or false"},
		{400, "/silences", silence + `"for":"1h","matchers":{"key":` + generateText(201) + `}}`, "maximum is 200"},
		{400, "/silences", silence + `"matchers":{"rule":"settle"}}`, "exactly one of for and until"},
		{400, "/silences", silence + `"for":"1h"}`, "requires a matcher"},
		{400, "/silences", silence + `"for":"1h","matchers":{"rule":"setle"}}`, "did you mean settle?"},
		{404, "/breakers/setle/state", "", `no rule named "setle"`},
		{404, "/receivers/hok/test", "{}", "did you mean hook?"},
	} {
		problem := decodeJSON[api.Problem](t, f.callAPI(test.expectedStatus, test.path, test.body))
		require.Contains(t, problem.Error, test.expectedError)
	}
}
