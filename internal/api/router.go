// Package api has the HTTP API: its routes, authentication middleware, OpenAPI document and client, and the metrics
// and health endpoints. The route tables are the only definition of the API.
package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/editor"
	"tallygate/internal/query"
	"tallygate/internal/suggest"
)

const PathPrefix = "/api/v1"

type route struct {
	// pattern is a method and a path under PathPrefix, with at most one path parameter.
	pattern string
	// minRole is checked by AuthMiddleware. The handler of a route for members must also call RequireOwnership.
	minRole auth.Role
	summary string
	// parameters describes the query parameters. A request with any other is rejected.
	parameters map[string]string
	handler
}

// NewHandler returns the handler of all paths under PathPrefix. A nil middleware disables authentication and the
// session routes, for calls within the process.
func NewHandler(store *query.Store, commands *command.Service, middleware *AuthMiddleware) http.Handler {
	mux := http.NewServeMux()
	for _, rt := range listRoutes(store, commands, middleware) {
		method, path, _ := strings.Cut(rt.pattern, " ")
		mux.Handle(method+" "+PathPrefix+path, middleware.requireRole(store, rt.minRole, rt.serveRequest))
	}
	mux.HandleFunc(PathPrefix+"/", func(w http.ResponseWriter, r *http.Request) {
		writeError(w, apierror.NewNotFound(
			"there is no route %s %s; see %s/openapi.json", r.Method, r.URL.Path, PathPrefix))
	})
	return mux
}

func listRoutes(store *query.Store, commands *command.Service, middleware *AuthMiddleware) []route {
	routes := slices.Concat(
		listCaseRoutes(store, commands), listAlertRoutes(store, commands), listPipelineRoutes(store, commands),
		listGateRoutes(store, commands), listVersionRoutes(store, commands), listDraftRoutes(commands.Editor),
		middleware.listSessionRoutes(commands),
	)
	routes = append(routes, route{"GET /openapi.json", auth.Anyone, "Get this OpenAPI document", nil,
		handleCall(func(context.Context) (jsonObject, error) { return buildOpenAPIDocument(routes), nil })})
	return routes
}

func (rt route) serveRequest(w http.ResponseWriter, r *http.Request) {
	ctx, cancel := context.WithTimeout(r.Context(), rt.timeout)
	defer cancel()
	var response any
	err := rt.validateQuery(r.URL.RawQuery)
	if err == nil {
		response, err = rt.execute(r.WithContext(ctx))
	}
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		err = fmt.Errorf("the request timed out after %s: %w", rt.timeout, err)
	}
	if err != nil {
		writeError(w, err)
	} else if body, isStreamed := response.(streamedBody); isStreamed {
		body.writeTo(r.Context(), w)
	} else {
		writeJSON(w, http.StatusOK, response)
	}
}

func (rt route) validateQuery(rawQuery string) error {
	values, err := url.ParseQuery(rawQuery)
	if err != nil {
		return apierror.NewInvalid("malformed query string: %w", err)
	}
	for name := range values {
		if _, isKnown := rt.parameters[name]; !isKnown {
			hint := suggest.FormatHint(name, slices.Sorted(maps.Keys(rt.parameters)))
			return apierror.NewInvalid("unknown query parameter %q%s", name, hint)
		}
	}
	return nil
}

// Problem is the body of every response whose status is not 200.
type Problem struct {
	Error string `json:"error"`
	// Merge is set if a rebase or a revert has conflicts.
	Merge *editor.MergeError `json:"merge,omitempty"`
	// Changes is set if cases violate the precondition of an action.
	Changes []command.CaseChange `json:"changes,omitempty"`
}

func writeError(w http.ResponseWriter, err error) {
	problem := Problem{Error: err.Error()}
	problem.Merge, _ = errors.AsType[*editor.MergeError](err)
	if changed, isChanged := errors.AsType[*command.ChangedError](err); isChanged {
		problem.Changes = changed.Changes
	}
	writeJSON(w, getStatusCode(err), problem)
}

func getStatusCode(err error) int {
	switch {
	case errors.Is(err, apierror.ErrInvalid):
		return http.StatusBadRequest
	case errors.Is(err, auth.ErrInvalidCredentials), errors.Is(err, errUnauthenticated):
		return http.StatusUnauthorized
	case errors.Is(err, auth.ErrTooManyAttempts):
		return http.StatusTooManyRequests
	case errors.Is(err, auth.ErrForbidden):
		return http.StatusForbidden
	case errors.Is(err, apierror.ErrNotFound):
		return http.StatusNotFound
	case errors.Is(err, apierror.ErrConflict):
		return http.StatusConflict
	}
	return http.StatusServiceUnavailable
}

func setContentHeaders(w http.ResponseWriter, contentType string) {
	w.Header().Set("Cache-Control", "no-store")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Content-Type", contentType)
}

func writeJSON(w http.ResponseWriter, statusCode int, body any) {
	setContentHeaders(w, jsonContentType)
	w.WriteHeader(statusCode)
	_ = json.NewEncoder(w).Encode(body) // The write fails only if the client has disconnected.
}

// NewProbeMux returns the endpoints that every process serves. /healthz has no dependencies, and /readyz fails while
// checkReady does.
func NewProbeMux(metrics prometheus.Gatherer, checkReady func() error) *http.ServeMux {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(metrics, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "ok") })
	mux.HandleFunc("GET /readyz", func(w http.ResponseWriter, _ *http.Request) {
		if err := checkReady(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return mux
}

func Serve(ctx context.Context, listener net.Listener, handler http.Handler) error {
	httpServer := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second, IdleTimeout: 2 * time.Minute}
	defer context.AfterFunc(ctx, func() { _ = httpServer.Close() })()
	if err := httpServer.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
