//go:build real

package console_test

import (
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

const (
	// defaultLatency makes every test's input overlap with requests in flight.
	defaultLatency = 50 * time.Millisecond
	highLatency    = 250 * time.Millisecond
)

// faultProxy is a reverse proxy between the browser and a console. It delays, fails and blocks API requests.
type faultProxy struct {
	t            *testing.T
	reverseProxy *httputil.ReverseProxy

	mu      sync.Mutex
	latency time.Duration
	// faults are the injected faults that no request has matched yet.
	faults []*fault
}

// fault applies to the next API request whose path and query contain pattern.
type fault struct {
	t       *testing.T
	pattern string
	// matched is closed when that request arrives.
	matched chan struct{}
	// released is closed to forward the request. If it is nil, the connection is closed with no response.
	released chan struct{}
}

// startFaultProxy returns a proxy for the console at consoleAddress, and the proxy's URL.
func startFaultProxy(t *testing.T, consoleAddress string) (*faultProxy, string) {
	n := &faultProxy{t: t, latency: defaultLatency, reverseProxy: &httputil.ReverseProxy{
		Rewrite: func(r *httputil.ProxyRequest) {
			r.SetURL(&url.URL{Scheme: "http", Host: consoleAddress})
			r.Out.Host = r.In.Host
		},
		Transport:    &http.Transport{DisableKeepAlives: true},
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
	}}
	listener, err := net.Listen("tcp", servers.ReserveAddress(t))
	require.NoError(t, err)
	server := &http.Server{Handler: n, ReadHeaderTimeout: servers.DefaultTimeout}
	server.SetKeepAlivesEnabled(false) // Chromium retries a request that fails on a reused connection.
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(func() { server.Close() })
	return n, "http://" + listener.Addr().String()
}

func (n *faultProxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	if strings.HasPrefix(r.URL.Path, "/api/") {
		latency, f := n.matchRequest(r)
		time.Sleep(latency)
		if f != nil && f.released == nil {
			panic(http.ErrAbortHandler)
		} else if f != nil {
			select {
			case <-f.released:
			case <-n.t.Context().Done():
			}
		}
	}
	n.reverseProxy.ServeHTTP(w, r)
}

// matchRequest returns the latency of a request, and consumes its fault if it has one.
func (n *faultProxy) matchRequest(r *http.Request) (time.Duration, *fault) {
	n.mu.Lock()
	defer n.mu.Unlock()
	index := slices.IndexFunc(n.faults, func(f *fault) bool { return strings.Contains(r.URL.RequestURI(), f.pattern) })
	if index < 0 {
		return n.latency, nil
	}
	f := n.faults[index]
	n.faults = slices.Delete(n.faults, index, index+1)
	close(f.matched)
	return n.latency, f
}

// setLatency delays each later API request.
func (n *faultProxy) setLatency(latency time.Duration) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.latency = latency
}

// failNextRequest closes the connection of the next request that matches pattern. The console never receives it.
func (n *faultProxy) failNextRequest(pattern string) *fault { return n.addFault(pattern, nil) }

// blockNextRequest blocks the next request that matches pattern until release is called.
func (n *faultProxy) blockNextRequest(pattern string) *fault {
	return n.addFault(pattern, make(chan struct{}))
}

func (n *faultProxy) addFault(pattern string, released chan struct{}) *fault {
	n.mu.Lock()
	defer n.mu.Unlock()
	f := &fault{n.t, pattern, make(chan struct{}), released}
	n.faults = append(n.faults, f)
	return f
}

// waitForRequest waits until a request has matched the fault.
func (f *fault) waitForRequest() {
	f.t.Helper()
	select {
	case <-f.matched:
	case <-time.After(servers.DefaultTimeout):
		require.FailNow(f.t, "no request matched "+f.pattern)
	}
}

func (f *fault) release() { close(f.released) }
