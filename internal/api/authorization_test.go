package api_test

import (
	"cmp"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/auth"
	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
)

const (
	tokensYAML = `tokens: {
  viewer: {token: test-token-of-viewer},
  member: {token: test-token-of-member, role: member, teams: payments},
  billing: {token: test-token-of-billing, role: member, teams: billing},
  admin: {token: test-token-of-admin, role: admin}}`

	// The Authorization headers of the tokens. The team of memberToken owns the fixture's rule.
	tokenPrefix  = "Authorization: Bearer test-token-of-"
	viewerToken  = tokenPrefix + "viewer"
	memberToken  = tokenPrefix + "member"
	billingToken = tokenPrefix + "billing"
	adminToken   = tokenPrefix + "admin"
)

// newTokenHandler returns the API of f.store, with the tokens of tokensYAML.
func (f *fixture) newTokenHandler() http.Handler {
	return newAuthenticatingHandler(f.t, f.store, tokensYAML, wildcardAddress)
}

// roleOverrides has the routes whose minimum role is not the default: viewer for GET, and member for POST.
var roleOverrides = map[string]auth.Role{
	"GET /openapi.json":             auth.Anyone,
	"GET /breakers/{rule}/state":    auth.Anyone,
	"POST /login":                   auth.Anyone,
	"POST /logout":                  auth.Anyone,
	"POST /drafts/check":            auth.Viewer,
	"POST /files/inspect":           auth.Admin,
	"GET /stages/{name}/input":      auth.Admin,
	"POST /stages/{name}/control":   auth.Admin,
	"POST /sources/{name}/control":  auth.Admin,
	"POST /sources/{name}/snapshot": auth.Admin,
	"POST /sources/{name}/import":   auth.Admin,
}

func TestEachRouteRequiresItsDocumentedRole(t *testing.T) {
	t.Parallel()
	handler, documentedRoles := newFixture(t).newTokenHandler(), listRouteRoles()
	require.Greater(t, len(documentedRoles), 50)
	pathParameterPattern := regexp.MustCompile(`\{\w+\}`)
	for route, documentedRole := range documentedRoles {
		method, _, _ := strings.Cut(route, " ")
		minRole := cmp.Or(roleOverrides[route], map[string]auth.Role{"GET": auth.Viewer, "POST": auth.Member}[method])
		require.Equal(t, minRole, documentedRole, route)
		requestLine := pathParameterPattern.ReplaceAllString(route, "x")
		for rank, role := range auth.Roles {
			statusCode := sendRequest(handler, requestLine, `{"unknown field": 1}`, tokenPrefix+string(role)).Code
			switch {
			case rank >= slices.Index(auth.Roles, minRole):
				require.NotContains(t, []int{401, 403}, statusCode, "%s as %s", route, role)
			case role == auth.Anyone:
				require.Equal(t, 401, statusCode, route)
			default:
				require.Equal(t, 403, statusCode, "%s as %s", route, role)
			}
		}
	}
}

func TestMemberModifiesOnlyOwnTeamsResourcesUnderOwnName(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.produceSampleRecords()
	f.produceValues(f.client.Topics.Breakers,
		event.Marshal(&event.Breaker{Rule: "removed", Team: "payments", State: event.BreakerTripped, TripID: "u"}))
	handler := f.newTokenHandler()
	const auditFields = `"by": "claimed name", "reason": "test"`
	addSilence := func(token, matchers string) string {
		body := `{"for": "1h", "matchers": {` + matchers + `}, ` + auditFields + `}`
		return sendRequest(handler, "POST /silences", body, token).Body.String()
	}
	teamSilence := decodeJSON[event.Silence](t, addSilence(memberToken, `"rule": "*"`))
	globalSilence := decodeJSON[event.Silence](t, addSilence(adminToken, `"rule": "*"`))
	require.Equal(t, map[string]string{"rule": "*", "team": "payments"}, teamSilence.Matchers)
	require.Contains(t, addSilence(memberToken, `"team": "*"`), "not allowed")
	require.Equal(t, 403, sendRequest(handler, "POST /silences/"+globalSilence.ID+"/end", "{}", memberToken).Code)

	draft := quoteJSON(strings.Replace(f.store.Plans.ListVersions()[0].SourceText, "cases: 5", "cases: 6", 1))
	for _, test := range []struct{ path, body, expectedSubstring string }{
		{"/actions", `{"kind": "comment", "by": "claimed name", "text": "test", "cases": ["a"]}`, `"by":"member"`},
		{"/actions", `{"kind": "acknowledge", "filter": {"rule": "settle"}}`, `"by":"member"`},
		{"/silences", `{"for": "1h", "matchers": {"team": "payments"}, ` + auditFields + `}`, `"by":"member"`},
		{"/silences/" + teamSilence.ID + "/end", `{"by": "claimed name"}`, `"ended_by":"member"`},
		{"/breakers/removed/reset", `{` + auditFields + `}`, `"by":"member"`},
		{"/versions", `{"base": 1, "text": ` + draft + `, "by": "claimed name"}`, `"published":true`},
		{"/versions/1/rollback", `{"base": 2}`, `"published":true`},
		{"/receivers/hook/test", `{"preview": true}`, `"receiver":"hook"`},
	} {
		require.Equal(t, 403, sendRequest(handler, "POST "+test.path, test.body, billingToken).Code, test.path)
		response := sendRequest(handler, "POST "+test.path, test.body, memberToken)
		require.Contains(t, response.Body.String(), test.expectedSubstring)
	}
	versions := sendRequest(handler, "GET /versions", "", viewerToken).Body.String()
	require.Equal(t, 2, strings.Count(versions, `"author":"member"`))
	require.Len(t, getJSON[caseindex.CaseView](f, "/cases/a").Actions, 2, "a forbidden request must record no action")
}
