package api

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
)

// Client calls the API of a remote console or of a handler in this process. The command line uses it for both, so
// that a command behaves the same with and without --server.
type Client struct {
	baseURL, token string
	httpClient     *http.Client
}

// NewRemoteClient returns a client of the console at serverURL. token may be empty.
func NewRemoteClient(serverURL, token string) *Client {
	return &Client{strings.TrimSuffix(serverURL, "/"), token, new(http.Client)}
}

func NewLocalClient(handler http.Handler) *Client {
	return &Client{baseURL: "http://localhost", httpClient: &http.Client{Transport: localTransport{handler}}}
}

// BuildPath escapes and joins segments and parameters into a path relative to PathPrefix.
func BuildPath(parameters url.Values, segments ...string) (path string) {
	for _, segment := range segments {
		path += "/" + url.PathEscape(segment)
	}
	if len(parameters) > 0 {
		path += "?" + parameters.Encode()
	}
	return path
}

// StatusError is a response of the API whose status is not 200.
type StatusError struct {
	StatusCode int
	Problem    Problem
}

func (e *StatusError) Error() string { return e.Problem.Error }

// Call sends a GET if request is nil, and otherwise a POST with request as its body: raw for an io.Reader, else JSON.
// It copies the response body to response if that is an io.Writer, and otherwise decodes it into response.
func (c *Client) Call(ctx context.Context, path string, request, response any) error {
	serverTimeout := defaultTimeout
	if _, isUpload := request.(io.Reader); isUpload {
		serverTimeout = importTimeout
	}
	ctx, cancel := context.WithTimeout(ctx, 2*serverTimeout)
	defer cancel()
	body, err := c.sendRequest(ctx, path, request)
	if err != nil {
		return err
	}
	defer body.Close()
	if w, isWriter := response.(io.Writer); isWriter {
		_, err = io.Copy(w, body)
		return err
	}
	return decodeResponse(json.NewDecoder(body), response)
}

// ReadStream is like Client.Call for a route that streams JSON lines. It calls visit for each item until visit fails.
func ReadStream[T any](ctx context.Context, c *Client, path string, request any, visit func(T) error) error {
	body, err := c.sendRequest(ctx, path, request)
	if err != nil {
		return err
	}
	defer body.Close()
	for decoder := json.NewDecoder(body); ; {
		var line streamLine[T]
		if err := decodeResponse(decoder, &line); err != nil || line.Done {
			return err
		}
		if line.Item == nil {
			return errors.New(line.Error)
		}
		if err := visit(*line.Item); err != nil {
			return err
		}
	}
}

// ReadList gets a List and calls visit for each item. It holds one item in memory at a time.
func ReadList[T any](ctx context.Context, c *Client, path string, visit func(T) error) error {
	body, err := c.sendRequest(ctx, path, nil)
	if err != nil {
		return err
	}
	defer body.Close()
	decoder := json.NewDecoder(body)
	err = expectTokens(decoder, json.Delim('{'), "items", json.Delim('['))
	for err == nil && decoder.More() {
		var item T
		if err = decodeResponse(decoder, &item); err == nil {
			err = visit(item)
		}
	}
	if err != nil {
		return err
	}
	return expectTokens(decoder, json.Delim(']'), json.Delim('}'))
}

func decodeResponse(decoder *json.Decoder, value any) error {
	if err := decoder.Decode(value); err != nil {
		return fmt.Errorf("the console's response is truncated or malformed: %w", err)
	}
	return nil
}

func expectTokens(decoder *json.Decoder, tokens ...json.Token) error {
	for _, expected := range tokens {
		if actual, err := decoder.Token(); err != nil {
			return fmt.Errorf("the console's response is truncated or malformed: %w", err)
		} else if actual != expected {
			return fmt.Errorf("the console's response has the token %v; expected %v", actual, expected)
		}
	}
	return nil
}

// sendRequest returns the body of a 200 response, which the caller must close.
func (c *Client) sendRequest(ctx context.Context, path string, payload any) (io.ReadCloser, error) {
	method, contentType := http.MethodPost, jsonContentType
	body, isUpload := payload.(io.Reader)
	switch {
	case payload == nil:
		method, body = http.MethodGet, http.NoBody
	case isUpload:
		contentType = uploadContentType
	default:
		encoded, _ := json.Marshal(payload) // Every request type is encodable.
		body = bytes.NewReader(encoded)
	}
	request, err := http.NewRequestWithContext(ctx, method, c.baseURL+PathPrefix+path, body)
	if err != nil {
		return nil, err
	}
	request.Header.Set("Content-Type", contentType)
	if isUpload {
		request.Header.Set("Expect", "100-continue") // An error response then arrives before the file is sent.
	}
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	response, err := c.httpClient.Do(request)
	if err != nil {
		return nil, fmt.Errorf("cannot reach the console: %w", err)
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	statusErr := &StatusError{StatusCode: response.StatusCode}
	if json.NewDecoder(response.Body).Decode(&statusErr.Problem) != nil || statusErr.Problem.Error == "" {
		return nil, fmt.Errorf("%s returned %s; only a process with the console role serves the API",
			request.URL.Redacted(), response.Status)
	}
	return nil, statusErr
}

// localTransport calls a handler in this process, and streams its response through a pipe.
type localTransport struct{ handler http.Handler }

func (t localTransport) RoundTrip(request *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancel(request.Context())
	reader, writer := io.Pipe()
	body := &localBody{PipeReader: reader, cancel: cancel}
	w := &localResponseWriter{PipeWriter: writer, header: http.Header{}, status: make(chan int, 1)}
	body.handlerGroup.Go(func() {
		t.handler.ServeHTTP(w, request.WithContext(ctx))
		w.WriteHeader(http.StatusOK)
		_ = writer.Close() // Closing a pipe never fails.
	})
	status := <-w.status
	return &http.Response{StatusCode: status, Status: http.StatusText(status), Header: w.header, Body: body}, nil
}

type localResponseWriter struct {
	*io.PipeWriter
	header     http.Header
	status     chan int
	statusOnce sync.Once
}

func (w *localResponseWriter) Header() http.Header { return w.header }

func (w *localResponseWriter) WriteHeader(status int) { w.statusOnce.Do(func() { w.status <- status }) }

func (w *localResponseWriter) Write(data []byte) (int, error) {
	w.WriteHeader(http.StatusOK)
	return w.PipeWriter.Write(data)
}

// Flush implements http.Flusher. A pipe has no buffer.
func (*localResponseWriter) Flush() {}

type localBody struct {
	*io.PipeReader
	cancel       context.CancelFunc
	handlerGroup sync.WaitGroup
}

// Close cancels the handler and waits for it, so that a backtest can save its state before the process exits.
func (b *localBody) Close() error {
	b.cancel()
	defer b.handlerGroup.Wait()
	return b.PipeReader.Close()
}
