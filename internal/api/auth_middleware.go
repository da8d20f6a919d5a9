package api

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
	"time"

	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/config"
	"tallygate/internal/query"
)

const (
	sessionCookieName = "tallygate_session"
	// sessionTimeout bounds the Kafka requests that check or revoke a session.
	sessionTimeout = 15 * time.Second
)

var errUnauthenticated = errors.New(
	"log in, or send one of console.tokens as a bearer token; the command line reads it from TALLYGATE_TOKEN")

// responseHeaderKey is the context key of the response's http.Header, through which a handler sets a cookie.
type responseHeaderKey struct{}

// AuthMiddleware authenticates requests by bearer token or session cookie. If the console has no accounts, it accepts
// only loopback requests, and treats them as an admin's.
type AuthMiddleware struct {
	accounts *auth.Accounts
	csrf     http.CrossOriginProtection
	// isHTTPS is set if console.url is an https URL.
	isHTTPS bool
}

// NewAuthMiddleware resolves the accounts in settings. If there are none, listenAddress must be a loopback address.
func NewAuthMiddleware(settings config.Console, listenAddress net.Addr) (*AuthMiddleware, error) {
	m := &AuthMiddleware{isHTTPS: strings.HasPrefix(settings.URL, "https:")}
	var errs []error
	resolveSecret := func(path string, secret config.Secret, use func(string) error) {
		value, err := secret.Resolve()
		if err = cmp.Or(err, use(strings.TrimSpace(value))); err != nil {
			errs = append(errs, fmt.Errorf("console.%s: %w", path, err))
		}
	}
	resolveSecret("session_key", settings.SessionKey, func(key string) (err error) {
		m.accounts, err = auth.NewAccounts(key)
		return err
	})
	for _, user := range settings.Users {
		resolveSecret("users."+user.Name+".password", user.Password, func(password string) error {
			return m.accounts.AddUser(auth.Principal{Name: user.Name, Role: user.Role, Teams: user.Teams}, password)
		})
	}
	for _, token := range settings.Tokens {
		resolveSecret("tokens."+token.Name+".token", token.Token, func(value string) error {
			return m.accounts.AddToken(auth.Principal{Name: token.Name, Role: token.Role, Teams: token.Teams}, value)
		})
	}
	if len(errs) == 0 && m.accounts.IsEmpty() && !isLoopback(listenAddress.String()) {
		return nil, fmt.Errorf("the console would be open to everyone who can reach %s: add console.users or "+
			"console.tokens to the topology, listen on 127.0.0.1, or run without the console role", listenAddress)
	}
	return m, errors.Join(errs...)
}

func isLoopback(hostAndPort string) bool {
	host := (&url.URL{Host: hostAndPort}).Hostname()
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

// requireRole wraps next so that it serves only principals with at least minRole, and finds the principal in the
// request's context. If m is nil, it returns next.
func (m *AuthMiddleware) requireRole(store *query.Store, minRole auth.Role, next http.HandlerFunc) http.HandlerFunc {
	if m == nil {
		return next
	}
	return func(w http.ResponseWriter, r *http.Request) {
		principal, err := auth.Principal{Role: auth.Anyone}, m.checkOrigin(r)
		if err == nil && minRole != auth.Anyone {
			principal, err = m.authenticate(store, r)
		}
		if errors.Is(err, errUnauthenticated) {
			w.Header().Set("WWW-Authenticate", `Bearer realm="tallygate"`)
		}
		if err := cmp.Or(err, principal.RequireRole(minRole)); err != nil {
			writeError(w, err)
			return
		}
		ctx := context.WithValue(auth.NewContext(r.Context(), principal), responseHeaderKey{}, w.Header())
		next(w, r.WithContext(ctx))
	}
}

// checkOrigin rejects cross-site writes. Without accounts, it also rejects DNS rebinding and proxied requests.
func (m *AuthMiddleware) checkOrigin(r *http.Request) error {
	switch {
	case m.csrf.Check(r) != nil:
		return auth.NewForbiddenError("cross-origin %s request", r.Method)
	case !m.accounts.IsEmpty():
	case !isLoopback(r.Host):
		return auth.NewForbiddenError("Host is %q; without console.users or console.tokens it must be localhost", r.Host)
	case r.Header.Get("Forwarded") != "" || r.Header.Get("X-Forwarded-For") != "":
		return auth.NewForbiddenError("a console behind a proxy requires console.users or console.tokens")
	}
	return nil
}

// authenticate returns the principal of r, or errUnauthenticated if r has no valid token or session.
func (m *AuthMiddleware) authenticate(store *query.Store, r *http.Request) (auth.Principal, error) {
	if m.accounts.IsEmpty() {
		return auth.GetLocalPrincipal(), nil
	}
	if token, hasToken := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer "); hasToken {
		if principal, isValid := m.accounts.AuthenticateToken(token); isValid {
			return principal, nil
		}
	} else if session, isValid := m.verifyCookie(r); isValid {
		ctx, cancel := context.WithTimeout(r.Context(), sessionTimeout)
		defer cancel()
		revocations, err := store.ListRevokedSessions(ctx)
		if err != nil {
			return auth.Principal{}, fmt.Errorf("cannot read the revoked sessions from Kafka: %w", err)
		}
		if _, isRevoked := revocations[session.ID]; !isRevoked {
			return session.Principal, nil
		}
	}
	return auth.Principal{}, errUnauthenticated
}

func (m *AuthMiddleware) verifyCookie(r *http.Request) (_ auth.Session, isValid bool) {
	cookie, err := r.Cookie(sessionCookieName)
	if err != nil {
		return auth.Session{}, false
	}
	return m.accounts.VerifySession(cookie.Value, time.Now())
}

// setCookie sets the session cookie in the response to r. A negative maxAgeSeconds deletes it.
func (m *AuthMiddleware) setCookie(r *http.Request, value string, maxAgeSeconds int) {
	cookie := http.Cookie{
		Name: sessionCookieName, Value: value, Path: "/", MaxAge: maxAgeSeconds, HttpOnly: true,
		SameSite: http.SameSiteStrictMode, Secure: m.isHTTPS || r.Header.Get("X-Forwarded-Proto") == "https",
	}
	r.Context().Value(responseHeaderKey{}).(http.Header).Add("Set-Cookie", cookie.String())
}

// LoginRequest has a user's name and password, or a token's name and value.
type LoginRequest struct {
	Name     string `json:"name"`
	Password string `json:"password"`
}

// LogoutRequest is the empty body of the request and the response of POST /logout.
type LogoutRequest struct{}

// listSessionRoutes returns no routes if m is nil.
func (m *AuthMiddleware) listSessionRoutes(commands *command.Service) []route {
	if m == nil {
		return nil
	}
	return []route{
		{"GET /me", auth.Viewer, "Get the caller's name, role and teams", nil,
			handleCall(func(ctx context.Context) (auth.Principal, error) { return auth.FromContext(ctx), nil })},
		{"POST /login", auth.Anyone, "Create a session, and set its cookie; 429 after too many attempts", nil,
			handleRequestAndBody(func(r *http.Request, body LoginRequest) (auth.Principal, error) {
				principal, cookie, err := m.accounts.Login(body.Name, body.Password, time.Now())
				if err == nil {
					m.setCookie(r, cookie, int(auth.SessionTTL.Seconds()))
				}
				return principal, err
			})},
		{"POST /logout", auth.Anyone, "Revoke the session at every console, and delete its cookie", nil,
			handleRequestAndBody(func(r *http.Request, body LogoutRequest) (LogoutRequest, error) {
				if session, isValid := m.verifyCookie(r); isValid {
					if err := commands.RevokeSession(r.Context(), session); err != nil { // Keep the cookie for a retry.
						return body, fmt.Errorf("the session is still valid, because Kafka did not store its revocation: %w", err)
					}
				}
				m.setCookie(r, "", -1)
				return body, nil
			}).withTimeout(sessionTimeout)},
	}
}
