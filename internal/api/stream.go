package api

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"reflect"
	"sync"
	"time"

	"tallygate/internal/retry"
)

const (
	streamContentType   = "application/x-ndjson"
	streamFlushInterval = 50 * time.Millisecond
	streamBufferBytes   = 64 << 10
	// streamKeepAliveInterval is below the idle timeouts of common proxies.
	streamKeepAliveInterval = 15 * time.Second
)

// streamedBody is a response body that is written incrementally. The route's timeout does not apply to writeTo.
type streamedBody interface {
	writeTo(ctx context.Context, w http.ResponseWriter)
	// describeContent returns the content type and the schema's Go type. It is called on the zero value.
	describeContent() (string, reflect.Type)
}

// streamLine is one line of a stream. The last line has Done or Error, so that a client can detect truncation.
type streamLine[T any] struct {
	Item  *T     `json:"item,omitempty"`
	Done  bool   `json:"done,omitempty"`
	Error string `json:"error,omitempty"`
}

// stream is a streamedBody of JSON lines, with unbounded length and duration.
type stream[T any] func(ctx context.Context, emit func(T) error) error

func newStream[Request, T any](produce func(context.Context, Request, func(T) error) error, request Request) stream[T] {
	return func(ctx context.Context, emit func(T) error) error { return produce(ctx, request, emit) }
}

// newListStream streams the result of listItems, which may take longer than a route's timeout.
func newListStream[Request, T any](listItems func(context.Context, Request) ([]T, error), request Request) stream[T] {
	return func(ctx context.Context, emit func(T) error) error {
		items, err := listItems(ctx, request)
		for i := 0; i < len(items) && err == nil; i++ {
			err = emit(items[i])
		}
		return err
	}
}

func (stream[T]) describeContent() (string, reflect.Type) {
	return streamContentType, reflect.TypeFor[streamLine[T]]()
}

// writeTo reports an error with its HTTP status if no output precedes it, and otherwise in the last line.
func (s stream[T]) writeTo(ctx context.Context, w http.ResponseWriter) {
	writer := &lineWriter{response: w, lastFlushTime: time.Now()}
	flushCtx, stopFlushing := context.WithCancel(ctx)
	var flusher sync.WaitGroup
	flusher.Go(func() { writer.flushPeriodically(flushCtx) })
	err := s(ctx, func(item T) error { return writer.writeLine(streamLine[T]{Item: &item}) })
	stopFlushing()
	flusher.Wait()
	if err != nil && !writer.hasSentHeader && writer.buffer.Len() == 0 {
		writeError(w, err)
		return
	}
	lastLine := streamLine[T]{Done: err == nil}
	if err != nil {
		lastLine.Error = err.Error()
	}
	_ = writer.writeLine(lastLine) // The write fails only if the client has disconnected.
	writer.flush()
}

// lineWriter batches JSON lines into few writes.
type lineWriter struct {
	mutex         sync.Mutex
	response      http.ResponseWriter
	buffer        bytes.Buffer
	hasSentHeader bool
	lastFlushTime time.Time
	err           error
}

func (w *lineWriter) writeLine(line any) error {
	w.mutex.Lock()
	defer w.mutex.Unlock()
	encoder := json.NewEncoder(&w.buffer)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(line)
	if w.buffer.Len() >= streamBufferBytes {
		w.flush()
	}
	return cmp.Or(err, w.err)
}

func (w *lineWriter) flushPeriodically(ctx context.Context) {
	for retry.Sleep(ctx, streamFlushInterval) == nil {
		w.mutex.Lock()
		if time.Since(w.lastFlushTime) >= streamKeepAliveInterval {
			w.buffer.WriteByte('\n')
		}
		if w.buffer.Len() > 0 {
			w.flush()
		}
		w.mutex.Unlock()
	}
}

// flush writes the buffer to the client. While flushPeriodically runs, the caller must hold the mutex.
func (w *lineWriter) flush() {
	if !w.hasSentHeader {
		setContentHeaders(w.response, streamContentType)
		w.response.Header().Set("X-Accel-Buffering", "no")
	}
	_, err := w.response.Write(w.buffer.Bytes())
	w.buffer.Reset()
	w.hasSentHeader, w.lastFlushTime = true, time.Now()
	w.err = cmp.Or(w.err, err, http.NewResponseController(w.response).Flush())
}
