package api

import (
	"cmp"
	"context"
	"encoding/json"
	"math"
	"net/http"
	"net/url"
	"reflect"
	"regexp"
	"strconv"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/query"
)

const (
	maxBodyBytes = 4 << 20
	// maxFileBodyBytes applies under /files/. It allows for the JSON escapes in a topology file of the maximum size.
	maxFileBodyBytes = 4 * config.MaxFileBytes

	// Kafka requests are retried until the route's timeout expires.
	defaultTimeout = 2 * time.Minute
	// breakerPollTimeout is short, so that a payout service soon learns that the state is unknown.
	breakerPollTimeout = 3 * time.Second
	// importTimeout includes the upload.
	importTimeout = 6 * time.Hour

	jsonContentType   = "application/json"
	uploadContentType = "application/octet-stream"
)

// handler executes a route, and has the body types for its OpenAPI description. Each handle function builds one from a
// typed function of some parts of the request.
type handler struct {
	// requestType is nil if the request has no body.
	requestType, responseType reflect.Type
	timeout                   time.Duration
	execute                   func(*http.Request) (any, error)
}

func (h handler) withTimeout(timeout time.Duration) handler {
	h.timeout = timeout
	return h
}

// List is the response of a route that returns a slice. It is complete, unless the route has a limit parameter.
type List[T any] struct {
	Items []T `json:"items"`
}

// handleRequest returns a handler that responds with the result of execute. A slice is wrapped like a List.
func handleRequest[Response any](execute func(*http.Request) (Response, error)) handler {
	responseType := reflect.TypeFor[Response]()
	isList := responseType.Kind() == reflect.Slice
	if isList {
		responseType = reflect.StructOf([]reflect.StructField{{Name: "Items", Type: responseType, Tag: `json:"items"`}})
	}
	return handler{responseType: responseType, timeout: defaultTimeout, execute: func(r *http.Request) (any, error) {
		response, err := execute(r)
		switch {
		case !isList:
			return response, err
		case reflect.ValueOf(response).IsNil():
			return List[any]{[]any{}}, err
		}
		return jsonObject{"items": response}, err
	}}
}

func handleCall[Response any](call func(context.Context) (Response, error)) handler {
	return handleRequest(func(r *http.Request) (Response, error) { return call(r.Context()) })
}

func handlePath[Response any](call func(context.Context, string) (Response, error)) handler {
	return handleRequest(func(r *http.Request) (Response, error) { return call(r.Context(), getPathParameter(r)) })
}

func handleQuery[Response any](call func(context.Context, queryValues) (Response, error)) handler {
	return handleRequest(func(r *http.Request) (Response, error) { return call(r.Context(), queryValues{r.URL.Query()}) })
}

func handleBody[Body, Response any](call func(context.Context, Body) (Response, error)) handler {
	return handleRequestAndBody(func(r *http.Request, body Body) (Response, error) { return call(r.Context(), body) })
}

func handlePathAndBody[Body, Response any](call func(context.Context, string, Body) (Response, error)) handler {
	return handleRequestAndBody(func(r *http.Request, body Body) (Response, error) {
		return call(r.Context(), getPathParameter(r), body)
	})
}

// handleRequestAndBody decodes the JSON body. If Body has a field Actor, that is set to the caller's recorded name.
func handleRequestAndBody[Body, Response any](execute func(*http.Request, Body) (Response, error)) handler {
	h := handleRequest(func(r *http.Request) (response Response, _ error) {
		limitBytes := int64(maxBodyBytes)
		if strings.HasPrefix(r.URL.Path, PathPrefix+"/files/") {
			limitBytes = maxFileBodyBytes
		}
		var body Body
		decoder := json.NewDecoder(http.MaxBytesReader(nil, r.Body, limitBytes))
		decoder.DisallowUnknownFields()
		if err := decoder.Decode(&body); err != nil {
			return response, apierror.NewInvalid(
				"the body does not match the schema in %s/openapi.json: %w", PathPrefix, err)
		}
		if actor := findActorField(&body); actor.IsValid() {
			actor.SetString(auth.FromContext(r.Context()).GetRecordedName(actor.String()))
		}
		return execute(r, body)
	})
	h.requestType = reflect.TypeFor[Body]()
	return h
}

// findActorField returns the field Actor of body, or the zero Value if it has none.
func findActorField(body any) reflect.Value {
	if value := reflect.Indirect(reflect.ValueOf(body)); value.Kind() == reflect.Struct {
		return value.FieldByName("Actor")
	}
	return reflect.Value{}
}

// HasActor reports whether a request with body is recorded under the caller's name.
func HasActor(body any) bool { return findActorField(body).IsValid() }

var pathParameterPattern = regexp.MustCompile(`\{(\w+)\}`)

func getPathParameter(r *http.Request) string {
	return r.PathValue(pathParameterPattern.FindStringSubmatch(r.Pattern)[1])
}

// queryValues parses query parameters. An empty parameter has its default value.
type queryValues struct{ url.Values }

func (q queryValues) parseInt(name string, defaultValue, maxValue int) (int, error) {
	value, err := strconv.Atoi(cmp.Or(q.Get(name), strconv.Itoa(defaultValue)))
	if err != nil || value < 0 || value > maxValue {
		return 0, apierror.NewInvalid("%s is %q; expected an integer from 0 to %d", name, q.Get(name), maxValue)
	}
	return value, nil
}

func (q queryValues) parseBool(name string) (bool, error) {
	value, err := strconv.ParseBool(cmp.Or(q.Get(name), "false"))
	if err != nil {
		return false, apierror.NewInvalid("%s is %q; expected true or false", name, q.Get(name))
	}
	return value, nil
}

// parseSince returns the start time that the age in the parameter "since" denotes. The default age is 7 days.
func (q queryValues) parseSince() (time.Time, error) {
	return query.ParseSince(cmp.Or(q.Get("since"), "7d"))
}

// parsePaging returns the parameters "offset" and "limit" of a list that is complete by default.
func (q queryValues) parsePaging() (offset, limit int, _ error) {
	offset, offsetErr := q.parseInt("offset", 0, math.MaxInt32)
	limit, limitErr := q.parseInt("limit", math.MaxInt32, math.MaxInt32)
	return offset, limit, cmp.Or(offsetErr, limitErr)
}

const (
	ruleDescription   = "select by rule name"
	teamDescription   = "select by team name"
	topicDescription  = "select by topic name"
	sinceDescription  = "maximum age, such as 1h or 30d (default: 7d)"
	offsetDescription = "number of items to skip (default: 0)"
	limitDescription  = "maximum number of items (default: unlimited)"
)
