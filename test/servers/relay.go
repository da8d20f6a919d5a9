package servers

import (
	"context"
	"io"
	"math"
	"net"
	"sync"
	"sync/atomic"

	"github.com/stretchr/testify/require"
)

// Relay is a TCP proxy for fault injection: a test can disconnect, redirect or stall it.
type Relay struct {
	Address string

	// remainingBytes is the number of bytes that may still be forwarded to the server, over all connections.
	remainingBytes atomic.Int64

	mu                sync.Mutex
	target            string
	connectionContext context.Context
	cancelConnections context.CancelFunc
}

// StartRelay starts a relay to target, which stops when t ends.
func StartRelay(t T, target string) *Relay {
	t.Helper()
	r := &Relay{Address: ReserveAddress(t), target: target}
	listener, err := net.Listen("tcp", r.Address)
	require.NoError(t, err)
	r.Reconnect()
	t.Cleanup(func() { listener.Close(); r.Disconnect() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go r.forwardConnection(client)
		}
	}()
	return r
}

// GetMySQLURL returns the URL of a MySQL server behind the relay.
func (r *Relay) GetMySQLURL() string { return formatRootURL(r.Address) }

// SetTarget forwards new connections to target and keeps the existing ones, like a change of a DNS record.
func (r *Relay) SetTarget(target string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.target = target
}

// Disconnect closes all connections, and closes each new one until Reconnect.
func (r *Relay) Disconnect() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.cancelConnections()
}

// StallAfter forwards byteCount more bytes from clients, then discards their data and keeps their connections open.
// It blocks a client in the middle of an operation, independently of timing.
func (r *Relay) StallAfter(byteCount int64) { r.remainingBytes.Store(byteCount) }

// IsStalled reports whether clients have exceeded the byteCount of StallAfter.
func (r *Relay) IsStalled() bool { return r.remainingBytes.Load() < 0 }

// Reconnect undoes Disconnect and StallAfter for new connections.
func (r *Relay) Reconnect() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.remainingBytes.Store(math.MaxInt64)
	if r.connectionContext == nil || r.connectionContext.Err() != nil {
		r.connectionContext, r.cancelConnections = context.WithCancel(context.Background())
	}
}

func (r *Relay) forwardConnection(client net.Conn) {
	defer client.Close()
	r.mu.Lock()
	ctx, target := r.connectionContext, r.target
	r.mu.Unlock()
	server, err := new(net.Dialer).DialContext(ctx, "tcp", target)
	if err != nil {
		return
	}
	defer context.AfterFunc(ctx, func() { server.Close() })()
	go func() {
		defer server.Close()
		_, _ = io.Copy(&limitedWriter{destination: server, remainingBytes: &r.remainingBytes}, client)
	}()
	_, _ = io.Copy(client, server)
}

// limitedWriter discards the write that makes remainingBytes negative, and all later ones.
type limitedWriter struct {
	destination    io.Writer
	remainingBytes *atomic.Int64
}

func (w *limitedWriter) Write(data []byte) (int, error) {
	if w.remainingBytes.Add(-int64(len(data))) < 0 {
		w.destination = io.Discard
	}
	return w.destination.Write(data)
}
