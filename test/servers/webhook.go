package servers

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"net/url"
	"slices"
	"sync"
	"time"
)

// Webhook is an HTTP server that records the requests that it receives.
type Webhook struct {
	// URL accepts any path suffix, so that one Webhook can serve several teams.
	URL string

	mu       sync.Mutex
	status   int
	reply    string
	requests []Request
}

// Request is a request that a Webhook received.
type Request struct {
	Time   time.Time
	Path   string
	Query  url.Values
	Header http.Header
	Body   string
	// Status is the status code of the response.
	Status int
}

// StartWebhook starts a Webhook that responds with status 200 until SetStatus is called.
func StartWebhook(t T) *Webhook {
	w := &Webhook{status: http.StatusOK}
	server := httptest.NewServer(http.HandlerFunc(w.recordRequest))
	t.Cleanup(func() {
		server.Close()
		if t.Failed() {
			for _, r := range w.ListRequests() {
				t.Logf("webhook %s responded with %d to %.1000s", r.Path, r.Status, r.Body)
			}
		}
	})
	w.URL = server.URL
	return w
}

func (w *Webhook) recordRequest(response http.ResponseWriter, request *http.Request) {
	body, err := io.ReadAll(request.Body)
	if err != nil {
		return // The sender disconnected during the request, so nothing was delivered.
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.requests = append(w.requests,
		Request{time.Now(), request.URL.Path, request.URL.Query(), request.Header, string(body), w.status})
	response.WriteHeader(w.status)
	fmt.Fprint(response, w.reply)
}

// SetReply sets the body of later responses.
func (w *Webhook) SetReply(body string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.reply = body
}

// SetStatus sets the status of later responses.
func (w *Webhook) SetStatus(status int) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.status = status
}

// ListRequests returns the requests whose bodies contain all of substrings, oldest first.
func (w *Webhook) ListRequests(substrings ...string) []Request {
	w.mu.Lock()
	defer w.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(w.requests), func(r Request) bool { return !containsAll(r.Body, substrings) })
}

// WaitForRequest waits for a request whose body contains all of substrings, and returns the first.
func (w *Webhook) WaitForRequest(t T, substrings ...string) Request {
	t.Helper()
	WaitUntil(t, fmt.Sprintf("a webhook request containing %q", substrings), func() bool {
		return len(w.ListRequests(substrings...)) > 0
	})
	return w.ListRequests(substrings...)[0]
}
