package api_test

import (
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"

	"tallygate/internal/api"
	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/config"
	"tallygate/internal/query"
)

// These listen addresses are only arguments of NewAuthMiddleware. No socket is opened.
var loopbackAddress, wildcardAddress = &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)}, &net.TCPAddr{IP: net.IPv4zero}

// newMiddleware takes the content of the topology's console section, in YAML flow style.
func newMiddleware(consoleYAML string, listenAddress net.Addr) (*api.AuthMiddleware, error) {
	topology, err := config.Parse("topology.yaml", []byte("teams: {payments: {}, billing: {}}\nconsole: {"+consoleYAML+"}"))
	if err != nil {
		return nil, err
	}
	return api.NewAuthMiddleware(topology.Console, listenAddress)
}

func newAuthenticatingHandler(t *testing.T, store *query.Store, consoleYAML string, listenAddress net.Addr) http.Handler {
	middleware, err := newMiddleware(consoleYAML, listenAddress)
	require.NoError(t, err)
	return api.NewHandler(store, command.NewService(store, t.TempDir()), middleware)
}

// newHandlerWithoutKafka returns the API of a console that has no accounts and no Kafka client.
func newHandlerWithoutKafka(t *testing.T) http.Handler {
	return newAuthenticatingHandler(t, query.NewStore(new(config.Topology), nil, slog.Default()), "", loopbackAddress)
}

// startConsole returns the API of another console process on the fixture's broker.
func (f *fixture) startConsole(consoleYAML string) http.Handler {
	store := query.NewStore(f.store.GetConfig(), f.client, slog.Default())
	return newAuthenticatingHandler(f.t, store, consoleYAML, wildcardAddress)
}

// sendRequest takes a requestLine such as "GET /me", and headers such as "Host: localhost".
func sendRequest(handler http.Handler, requestLine, body string, headers ...string) *httptest.ResponseRecorder {
	method, path, _ := strings.Cut(requestLine, " ")
	request := httptest.NewRequest(method, "http://localhost:8080"+api.PathPrefix+path, strings.NewReader(body))
	for _, header := range headers {
		if name, value, _ := strings.Cut(header, ": "); name == "Host" {
			request.Host = value
		} else if name != "" {
			request.Header.Set(name, value)
		}
	}
	response := httptest.NewRecorder()
	handler.ServeHTTP(response, request)
	return response
}

func TestConsoleWithoutAccountsServesOnlySameOriginLoopbackRequests(t *testing.T) {
	handler := newHandlerWithoutKafka(t)
	const postRequestLine = "POST /receivers/none/test"
	for _, test := range []struct {
		requestLine, header string
		expectedStatus      int
	}{
		{"GET /receivers", "", 200},
		{"GET /receivers", "Host: [::1]:8080", 200},
		{"GET /receivers", "Host: other.test", 403},
		{"GET /openapi.json", "Host: other.test", 403},
		{"GET /receivers", "X-Forwarded-For: 192.0.2.1", 403},
		{postRequestLine, "Sec-Fetch-Site: same-origin", 404},
		{postRequestLine, "Sec-Fetch-Site: cross-site", 403},
		{postRequestLine, "Sec-Fetch-Site: same-site", 403},
		{postRequestLine, "Origin: http://localhost:3000", 403},
	} {
		require.Equal(t, test.expectedStatus, sendRequest(handler, test.requestLine, "{}", test.header).Code, test)
	}
	principal := decodeJSON[auth.Principal](t, sendRequest(handler, "GET /me", "").Body.String())
	require.Equal(t, auth.GetLocalPrincipal(), principal)
}

func TestInsecureSettingsAreRejectedWithoutLeakingSecrets(t *testing.T) {
	const token = "{token: t0ps3cret-t0ps3cret}"
	for _, test := range []struct{ consoleYAML, expectedError string }{
		{"", "open to everyone who can reach 0.0.0.0:0"},
		{"users: {ann: {}}", "topology.yaml:2:24: console.users.ann: password is missing"},
		{"users: {ann: {password: t0ps3c}}", "console.users.ann.password: the password must have at least 8"},
		{"users: {ann: {password: '${NO_SUCH_PASSWORD}'}}", "NO_SUCH_PASSWORD is not set"},
		{"users: {ann: {password: $2y$05$t0ps3cret}}", "not a valid bcrypt hash"},
		{"users: {ann: {password: t0ps3cret, role: member}}", "teams is required with role: member"},
		{"users: {ann: {password: t0ps3cret, role: member, teams: payment}}", "did you mean payments?"},
		{"users: {ann: {password: t0ps3cret, role: anyone}}", "not one of viewer, member, admin"},
		{"tokens: {ci: {token: t0ps3cret}}", "console.tokens.ci.token: the token must have at least 16"},
		{"tokens: {a: " + token + ", b: " + token + "}", "a has the same token"},
		{"tokens: {a: " + token + "}, users: {a: {password: x}}", "a user has this name too"},
		{"session_key: t0ps3cret", "console.session_key: the key must have at least 16"},
	} {
		_, err := newMiddleware(test.consoleYAML, wildcardAddress)
		require.ErrorContains(t, err, test.expectedError)
		require.NotContains(t, err.Error(), "t0ps3c")
	}
}

func sendLogin(handler http.Handler, name, password string, headers ...string) *httptest.ResponseRecorder {
	return sendRequest(handler, "POST /login", fmt.Sprintf(`{"name": %q, "password": %q}`, name, password), headers...)
}

// parseSetCookie returns the Cookie header for the session that response sets, and the cookie's attributes.
func parseSetCookie(response *httptest.ResponseRecorder) (header, attributes string) {
	header, attributes, _ = strings.Cut("Cookie: "+response.Header().Get("Set-Cookie"), ";")
	return header, attributes
}

func TestSessionIsValidAtEveryConsoleWithSameKeyAndPassword(t *testing.T) {
	t.Parallel()
	const password = "correct password"
	hash, err := bcrypt.GenerateFromPassword([]byte(password), bcrypt.MinCost)
	require.NoError(t, err)
	consoleYAML := fmt.Sprintf(`url: 'https://console.test', session_key: original session key,
  users: {ann: {password: '%s', role: member, teams: billing}}`, hash)
	f := newFixture(t)
	handler := f.startConsole(consoleYAML)
	require.Equal(t, 401, sendLogin(handler, "ann", string(hash)).Code)
	require.Equal(t, sendLogin(handler, "ann", "incorrect").Body.String(), sendLogin(handler, "bo", password).Body.String(),
		"the response must not reveal whether a name exists")
	require.Equal(t, 403, sendLogin(handler, "ann", password, "Sec-Fetch-Site: cross-site").Code)
	require.Equal(t, 401, sendRequest(handler, "GET /me", "", "Authorization: Bearer "+password).Code)

	cookie, attributes := parseSetCookie(sendLogin(handler, "ann", password))
	require.Contains(t, attributes, "HttpOnly; Secure; SameSite=Strict")
	require.JSONEq(t, `{"name": "ann", "role": "member", "teams": ["billing"], "authenticated": true}`,
		sendRequest(f.startConsole(consoleYAML), "GET /me", "", cookie, "Host: console.test").Body.String())
	for _, secret := range []string{"original session key", string(hash)} {
		modifiedYAML := strings.Replace(consoleYAML, secret, "a replacement secret", 1)
		require.Equal(t, 401, sendRequest(f.startConsole(modifiedYAML), "GET /me", "", cookie).Code)
	}

	for range 10 {
		sendLogin(handler, "ann", "incorrect")
	}
	require.Equal(t, 429, sendLogin(handler, "ann", password).Code)
	require.Equal(t, 200, sendRequest(handler, "GET /me", "", cookie).Code, "the rate limit must not affect sessions")
}

func TestLogoutRevokesOneSessionAtEveryConsole(t *testing.T) {
	t.Parallel()
	const consoleYAML = "session_key: original session key, users: {ann: {password: correct password}}"
	f := newFixture(t)
	first, second := f.startConsole(consoleYAML), f.startConsole(consoleYAML)
	createSession := func() string {
		cookie, _ := parseSetCookie(sendLogin(first, "ann", "correct password"))
		return cookie
	}
	revokedCookie, otherCookie := createSession(), createSession()
	require.Equal(t, 200, sendRequest(second, "GET /me", "", revokedCookie).Code)

	require.Contains(t, sendRequest(first, "POST /logout", "{}", revokedCookie).Header().Get("Set-Cookie"), "Max-Age=0")
	expiredSession := auth.Session{ID: "expired", Expiry: time.Now().Add(-2 * time.Hour)}
	require.NoError(t, command.NewService(f.store, "").RevokeSession(t.Context(), expiredSession))
	require.Equal(t, 200, sendRequest(second, "POST /logout", "{}", createSession()).Code)

	handlers := map[string]http.Handler{"first": first, "second": second, "restarted": f.startConsole(consoleYAML)}
	for name, handler := range handlers {
		require.Equal(t, 401, sendRequest(handler, "GET /me", "", revokedCookie).Code, "%s console", name)
		require.Equal(t, 200, sendRequest(handler, "GET /me", "", otherCookie).Code, "%s console", name)
	}
	revocations, err := f.store.ListRevokedSessions(t.Context())
	require.NoError(t, err)
	require.NotContains(t, revocations, "expired", "a later logout deletes the revocation of an expired session")
}
