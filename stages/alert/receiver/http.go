package receiver

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-retryablehttp"

	"tallygate/internal/retry"
)

const (
	// A failed request is retried once in process, if the rate limit allows it within maxRetryDelay. Longer delays use
	// the delay topics, which survive a restart.
	minRetryDelay = 250 * time.Millisecond
	maxRetryDelay = 3 * time.Second

	maxRetryAfter    = 10 * time.Minute
	maxResponseBytes = 64 << 10
)

// protocol is the HTTP API of one service.
type protocol interface {
	// buildRequest is called for each attempt. A retry reuses the first body, which must stay valid for a few seconds.
	buildRequest(m *Message, now time.Time) request
	// checkResponse returns nil if the service accepted the message.
	checkResponse(status int, body []byte) error
}

// request has a JSON body, and the path and query to append to the receiver's URL.
type request struct {
	path   string
	query  url.Values
	header http.Header
	body   []byte
	// skip makes Send return ErrSkipped.
	skip bool
}

type jsonObject = map[string]any

func encodeJSON(value any) []byte {
	body, _ := json.Marshal(value) // No caller passes a value whose encoding can fail.
	return body
}

// httpClient follows no redirect, which could disclose the message and a token to another host.
var httpClient = &http.Client{
	Timeout:       RequestTimeout,
	CheckRedirect: func(*http.Request, []*http.Request) error { return http.ErrUseLastResponse },
}

// httpSender posts a message to all urls, which are replicas of one service. It succeeds if at least one accepts it.
type httpSender struct {
	protocol
	urls       []*url.URL
	retryDelay time.Duration
}

func (s *httpSender) Send(ctx context.Context, m *Message) error {
	errs := make([]error, len(s.urls))
	var posts sync.WaitGroup
	for i, baseURL := range s.urls {
		posts.Go(func() { errs[i] = s.postMessage(ctx, baseURL, *m) })
	}
	posts.Wait()
	if slices.Contains(errs, nil) {
		return nil
	}
	return errs[0]
}

func (s *httpSender) postMessage(ctx context.Context, baseURL *url.URL, m Message) error {
	firstAttempt := s.buildRequest(&m, time.Now())
	if firstAttempt.skip {
		return ErrSkipped
	}
	httpRequest, err := retryablehttp.NewRequestWithContext(ctx, http.MethodPost, baseURL.String(), firstAttempt.body)
	if err != nil {
		return newPermanentError("url is malformed")
	}
	firstAttempt.setURLAndHeaders(httpRequest.Request, baseURL)
	var failure error
	// The library's log and errors include the URL, so it gets no logger and its error is discarded.
	client := &retryablehttp.Client{
		HTTPClient: httpClient, RetryMax: 1,
		Backoff: func(_, _ time.Duration, _ int, _ *http.Response) time.Duration { return s.retryDelay },
		CheckRetry: func(ctx context.Context, response *http.Response, err error) (bool, error) {
			failure = s.checkAttempt(response, err)
			isRetryable := failure != nil && !retry.IsPermanent(failure) && GetRetryAfter(failure) == 0
			return isRetryable && s.retryDelay <= maxRetryDelay, ctx.Err()
		},
		PrepareRetry: func(retried *http.Request) error {
			s.buildRequest(&m, time.Now()).setURLAndHeaders(retried, baseURL)
			return nil
		},
	}
	response, err := client.Do(httpRequest)
	if err == nil {
		_ = response.Body.Close()
	}
	if err == nil && failure == nil {
		return nil
	}
	if ctx.Err() != nil || failure == nil {
		return context.Canceled
	}
	return failure
}

// setURLAndHeaders is repeated for a retry, because the query and the headers can have a timestamped signature.
func (r request) setURLAndHeaders(httpRequest *http.Request, baseURL *url.URL) {
	target := *baseURL
	if r.path != "" && !strings.HasSuffix(target.Path, r.path) {
		target.Path = strings.TrimSuffix(target.Path, "/") + r.path
	}
	if r.query != nil {
		target.RawQuery = strings.TrimPrefix(target.RawQuery+"&"+r.query.Encode(), "&")
	}
	httpRequest.URL = &target
	httpRequest.Header = http.Header{"Content-Type": {"application/json"}, "User-Agent": {"tallygate"}}
	maps.Copy(httpRequest.Header, r.header)
}

func (s *httpSender) checkAttempt(response *http.Response, transportErr error) error {
	if transportErr != nil {
		return redactNetworkError(transportErr)
	}
	body, _ := io.ReadAll(io.LimitReader(response.Body, maxResponseBytes)) // A truncated body is checked as it is.
	err := s.checkResponse(response.StatusCode, body)
	if err != nil && response.Header.Get("Retry-After") != "" {
		return throttledError{err, min(retryablehttp.DefaultBackoff(0, 0, 0, response), maxRetryAfter)}
	}
	return err
}

// checkStatus returns nil for 2xx, a retryable error for 408, 429 and 5xx, and a permanent error otherwise.
func checkStatus(status int) error {
	switch {
	case status/100 == 2:
		return nil
	case status >= 500 || status == http.StatusTooManyRequests || status == http.StatusRequestTimeout:
		return newStatusError(status)
	}
	return retry.MarkPermanent(newStatusError(status))
}

func newStatusError(status int) error {
	return errors.New(strings.TrimSpace(fmt.Sprintf("HTTP %d %s", status, http.StatusText(status))))
}

// redactNetworkError returns an error that has the category of err, but not its text, which can include the URL.
func redactNetworkError(err error) error {
	var netErr net.Error
	var errno syscall.Errno
	switch {
	case errors.As(err, new(*net.DNSError)):
		return errors.New("DNS lookup of the host failed")
	case errors.As(err, &netErr) && netErr.Timeout():
		return fmt.Errorf("request timed out after %s", RequestTimeout)
	case errors.As(err, new(*tls.CertificateVerificationError)):
		return errors.New("the server's certificate is expired, for another host name or from an unknown authority")
	case errors.As(err, &errno):
		return errno
	}
	return errors.New("the connection was closed, or the response is in another protocol")
}
