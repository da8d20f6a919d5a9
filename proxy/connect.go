package proxy

import (
	"bufio"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/retry"
)

const (
	handshakeTimeout = 10 * time.Second
	dialTimeout      = 3 * time.Second
)

// acceptConnections starts a session for each connection, until listener is closed.
func (g *Gate) acceptConnections(ctx context.Context, listener net.Listener, brokerID int32) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // The usual cause is the file descriptor limit.
			g.log.Warn("cannot accept a connection", "error", err)
			_ = retry.Sleep(ctx, 100*time.Millisecond)
			continue
		}
		if g.connectionCount.Add(1) > int64(g.settings.MaxConnections) {
			g.connectionCount.Add(-1)
			g.rejectedConnections.Inc()
			g.log.Warn("rejecting a connection: gate.max_connections is reached", "limit", g.settings.MaxConnections)
			_ = conn.Close()
			continue
		}
		g.goroutines.Go(func() {
			defer g.connectionCount.Add(-1)
			g.serveConnection(ctx, conn, brokerID)
		})
	}
}

func (g *Gate) serveConnection(ctx context.Context, client net.Conn, brokerID int32) {
	defer client.Close()
	s := &session{
		gate: g, log: g.log.With("client", client.RemoteAddr().String()), client: client, socket: client,
		exchanges: make(chan *exchange, maxInFlight), brokerClosed: make(chan struct{}),
		authorizedTimes: map[string]time.Time{},
	}
	if config := g.clientTLS.config.Load(); config != nil {
		tlsConn := tls.Server(client, config)
		handshakeCtx, cancel := context.WithTimeout(ctx, handshakeTimeout)
		defer cancel()
		if err := tlsConn.HandshakeContext(handshakeCtx); err != nil {
			s.logError(err)
			return
		}
		s.client = tlsConn
	}
	var err error
	// Shutdown does not cancel the dial, because the client may already have sent records with acks=0.
	if s.broker, err = g.dialBroker(context.WithoutCancel(ctx), brokerID); err != nil {
		s.log.Warn("cannot reach a broker", "error", err)
		return
	}
	s.clientReader, s.brokerReader = bufio.NewReader(s.client), bufio.NewReader(s.broker)
	// Requests that are in flight when the session closes still have their reservations.
	defer g.memory.responses.releaseOwner(s)
	defer g.memory.requests.releaseOwner(s)
	s.run(ctx)
}

// dialBroker opens an unauthenticated connection, over which the client authenticates with its own credentials.
func (g *Gate) dialBroker(ctx context.Context, brokerID int32) (conn net.Conn, err error) {
	dialer := &net.Dialer{Timeout: dialTimeout}
	dial := dialer.DialContext
	if config := g.brokerTLS.config.Load(); config != nil {
		dial = (&tls.Dialer{NetDialer: dialer, Config: config}).DialContext
	}
	err = errors.New("kafka.brokers is empty")
	for _, address := range g.brokers.listDialAddresses(brokerID) {
		if conn, err = dial(ctx, "tcp", address); err == nil {
			break
		}
	}
	return conn, err
}

// tlsReloader has the TLS configuration for client or broker connections, and reloads it when its files change. Open
// connections are unaffected.
type tlsReloader struct {
	topology *config.Topology
	// files is nil if TLS is disabled.
	files *config.TLS
	// isServer is set for client connections.
	isServer    bool
	config      atomic.Pointer[tls.Config]
	fingerprint string
}

// reloadIfChanged compares the files' modification times and sizes with those of the last call. After an error the
// previous configuration remains in use, as is needed when a certificate is replaced before its key.
func (c *tlsReloader) reloadIfChanged() error {
	if c.files == nil {
		return nil
	}
	fingerprint := "files:" // The prefix makes it differ from the initial value even if no file exists.
	for _, name := range []string{c.files.CA, c.files.Cert, c.files.Key} {
		if info, err := os.Stat(c.topology.ResolvePath(name)); err == nil {
			fingerprint += fmt.Sprint(" ", info.ModTime().UnixNano(), info.Size())
		}
	}
	if fingerprint == c.fingerprint {
		return nil
	}
	c.fingerprint = fingerprint
	config, err := c.topology.LoadClientTLS(c.files)
	if err != nil {
		return err
	}
	if c.isServer && config.RootCAs != nil {
		config.ClientCAs, config.ClientAuth = config.RootCAs, tls.RequireAndVerifyClientCert
	}
	c.config.Store(config)
	return nil
}
