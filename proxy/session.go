package proxy

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"
)

const (
	// maxInFlight limits the requests of one connection that await a response. At the limit the gate stops reading,
	// which applies backpressure as a broker does.
	maxInFlight = 32
	// drainTimeout is how long a closing connection waits for the remaining responses.
	drainTimeout = 15 * time.Second
	// lingerTimeout is how long the client then has to close its side.
	lingerTimeout = 2 * time.Second
)

// session proxies one client connection to a dedicated broker connection. One goroutine relays requests, and another
// relays responses, which Kafka sends in request order.
type session struct {
	gate           *Gate
	log            *slog.Logger
	client, broker net.Conn
	// socket is client without TLS. Closing it never blocks.
	socket                     net.Conn
	clientReader, brokerReader *bufio.Reader
	exchanges                  chan *exchange
	brokerClosed               chan struct{}
	// authorizedTimes has, for each topic, when the broker last confirmed the client's write authorization.
	authorizedTimes map[string]time.Time
	// resendDone, if non-nil, is closed when the last request can no longer be resent; see resendOversizedBatches.
	resendDone chan struct{}
	// These timestamps detect a stalled session. readStarted and writeStarted are set during a transfer from and to the
	// client. lastProgress is when the session last acquired memory, read a chunk of a request, or received a response.
	readStarted, writeStarted, lastProgress timestamp

	mu                   sync.Mutex
	inFlightCount        int  // Exchanges that await a response from the broker.
	pendingResponseCount int  // The subset of those whose response the client expects.
	isDraining           bool // The client gets its pending responses, and then EOF.
	isWriteClosed        bool // CloseWrite was called on client.
	isReadFinished       bool // No more requests will be forwarded.
}

// exchange is an in-flight request.
type exchange struct {
	// body is nil for a raw SASL token, which has no header.
	body          kmsg.Request
	correlationID uint32
	// discardsResponse is set if the client expects no response.
	discardsResponse bool
	// responseChannel, if non-nil, receives the decoded response.
	responseChannel chan kmsg.Response
	// produce is non-nil if a topic of the request has rules.
	produce *produceRequest
}

// run returns when both connections are closed. It drains the session when ctx is done.
func (s *session) run(ctx context.Context) {
	defer context.AfterFunc(ctx, s.drain)()
	go func() {
		s.logError(s.relayResponses())
		close(s.brokerClosed)
		_ = s.broker.Close()
		s.updateState(func() { s.isDraining, s.pendingResponseCount = true, 0 })
	}()

	// Shutdown does not cancel a request that is being processed.
	s.logError(s.relayRequests(context.WithoutCancel(ctx)))
	s.drain()
	s.updateState(func() { s.isReadFinished = true })
	// Closing a socket with unread bytes sends a TCP RST, which can discard the last responses.
	_, _ = io.Copy(io.Discard, s.clientReader)
	<-s.brokerClosed
	_ = s.client.Close()
}

func (s *session) logError(err error) {
	var networkErr *net.OpError
	switch {
	case err == nil, err == io.EOF, err == errDraining: //nolint:errorlint // If wrapped, they are not a normal close.
	case errors.As(err, &networkErr) && !errors.Is(err, errNotForwarded), errors.Is(err, io.ErrUnexpectedEOF):
		s.log.Debug("connection lost", "error", err)
	default:
		s.log.Warn("closing a connection", "error", err)
	}
}

var (
	errDraining     = errors.New("the connection is closing")
	errNotForwarded = errors.New("the request was not forwarded, and the client will retry it")
)

// drain rejects new requests, and closes the connection after the responses to the in-flight ones.
func (s *session) drain() {
	s.updateState(func() {
		if !s.isDraining {
			s.isDraining = true
			deadline := time.Now().Add(drainTimeout)
			_, _ = s.client.SetDeadline(deadline), s.broker.SetDeadline(deadline)
		}
	})
}

// updateState calls mutate under the lock, and then closes each direction that has become idle.
func (s *session) updateState(mutate func()) {
	s.mu.Lock()
	mutate()
	shouldCloseWrite := s.isDraining && s.pendingResponseCount <= 0 && !s.isWriteClosed
	isIdle := s.isReadFinished && s.inFlightCount == 0
	s.isWriteClosed = s.isWriteClosed || shouldCloseWrite
	s.mu.Unlock()
	if shouldCloseWrite {
		_ = s.client.SetDeadline(time.Now().Add(lingerTimeout))
		_ = s.client.(interface{ CloseWrite() error }).CloseWrite()
	}
	if isIdle {
		_ = s.broker.Close()
	}
}

func (s *session) relayRequests(ctx context.Context) error {
	for {
		f, err := s.readRequest()
		if err != nil {
			return err
		}
		r, err := parseRequest(f)
		if err == nil {
			err = s.relayRequest(ctx, r)
		}
		// Reading continues during a drain, because requests with acks=0 are never retried and must be forwarded.
		if err != nil && !errors.Is(err, errDraining) {
			return err
		}
	}
}

// readRequest reads a whole produce request, or the first chunk of any other.
func (s *session) readRequest() (*frame, error) {
	size, err := peekFrameSize(s.clientReader, maxRequestBytes)
	if err != nil {
		return nil, err
	}
	prefix, _ := s.clientReader.Peek(min(size, requestVersionOffset)) // After an error, the following read fails too.
	if len(prefix) < requestVersionOffset || readInt16(prefix[sizeFieldBytes:]) != kmsg.Produce.Int16() {
		return readFrameStart(s.clientReader, size)
	}
	return s.readProduceRequest(size)
}

func (s *session) relayRequest(ctx context.Context, r request) error {
	switch kmsg.Key(r.body.Key()) {
	case kmsg.Produce:
		return s.relayProduce(ctx, r)
	case kmsg.SASLHandshake:
		if r.body.GetVersion() == 0 {
			return s.relaySASLHandshakeV0(r)
		}
	case kmsg.ApiVersions:
		if r.body.GetVersion() > r.body.MaxVersion() {
			// The broker must reject this version even if it supports it, so that the client retries with a lower one.
			binary.BigEndian.PutUint16(r.bytes[requestVersionOffset:], math.MaxInt16)
		}
	}
	defer r.release()
	return s.sendRequest(r.frame, r.newExchange())
}

func (r request) newExchange() *exchange {
	return &exchange{body: r.body, correlationID: r.correlationID}
}

// sendRequest registers e as in flight, and streams f to the broker.
func (s *session) sendRequest(f *frame, e *exchange) error {
	if err := s.waitForResend(); err != nil {
		return err
	}
	isRejected := false
	s.updateState(func() {
		isRejected = s.isDraining && !e.discardsResponse
		if !isRejected {
			s.addInFlight(e, 1)
		}
	})
	if isRejected {
		_, err := s.clientReader.Discard(f.unreadBytes)
		return cmp.Or(err, errDraining)
	}
	if e.produce != nil {
		s.resendDone = e.produce.resendDone
	}
	select {
	case s.exchanges <- e:
	case <-s.brokerClosed:
		return io.EOF
	}
	stream := frameStream{frame: f, source: s.clientReader, destination: s.broker}
	err := stream.copyRest()
	if err != nil {
		s.updateState(func() { s.addInFlight(e, -1) }) // A truncated request gets no response.
	}
	return err
}

func (s *session) addInFlight(e *exchange, delta int) {
	s.inFlightCount += delta
	if !e.discardsResponse {
		s.pendingResponseCount += delta
	}
}

func (s *session) sendAndWait(f *frame, e *exchange) (kmsg.Response, error) {
	e.responseChannel = make(chan kmsg.Response, 1)
	if err := s.sendRequest(f, e); err != nil {
		return nil, err
	}
	select {
	case response := <-e.responseChannel:
		return response, nil
	case <-s.brokerClosed:
		return nil, io.EOF
	}
}

// maxTokenBytes is Kafka's default for sasl.server.max.receive.size.
const maxTokenBytes = 512 << 10

// tokenCountByMechanism has the number of tokens that a client sends to authenticate.
var tokenCountByMechanism = map[string]int{"PLAIN": 1, "OAUTHBEARER": 1, "SCRAM-SHA-256": 2, "SCRAM-SHA-512": 2}

// relaySASLHandshakeV0 relays a version 0 handshake, whose tokens follow as raw frames. Later versions send tokens in
// SaslAuthenticate requests, which need no special handling.
//
// A raw frame bypasses all checks, so one is relayed only when the broker expects a token. This excludes mechanisms
// with a variable number of round trips.
func (s *session) relaySASLHandshakeV0(r request) error {
	defer r.release()
	if err := r.decodeBody(); err != nil {
		return err
	}
	mechanism := r.body.(*kmsg.SASLHandshakeRequest).Mechanism
	tokenCount, ok := tokenCountByMechanism[mechanism]
	if !ok {
		return fmt.Errorf("the gate supports SASL mechanism %.40q only with SaslHandshake version 1", mechanism)
	}
	response, err := s.sendAndWait(r.frame, r.newExchange())
	if err != nil || response.(*kmsg.SASLHandshakeResponse).ErrorCode != 0 {
		return err
	}
	for range tokenCount {
		size, err := peekFrameSize(s.clientReader, maxTokenBytes)
		if err != nil {
			return err
		}
		token, err := readFrameStart(s.clientReader, size)
		if err == nil {
			err = s.sendRequest(token, &exchange{})
		}
		token.release()
		if err != nil {
			return err
		}
	}
	return nil
}
