// Package kafka is a Kafka client on kafka-go's transport: batch produce and fetch, consumer groups with standby
// assignments, and topic administration.
//
// Each call retries transient errors until its context ends, and logs an outage.
package kafka

import (
	"cmp"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"slices"
	"strings"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/sasl"
	"github.com/segmentio/kafka-go/sasl/plain"
	"github.com/segmentio/kafka-go/sasl/scram"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/bufferpool"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/logging"
	"tallygate/internal/retry"
)

const (
	clientID       = "tallygate"
	requestTimeout = 30 * time.Second
)

type Record = recordbatch.Record

// Visitor receives the records of a scan. Its error ends the scan.
type Visitor = func(Partition, *Record) error

type Partition struct {
	Topic string `json:"topic"`
	Index int32  `json:"partition"`
}

func (p Partition) String() string { return fmt.Sprintf("%s/%d", p.Topic, p.Index) }

type Options struct {
	// Seeds are the bootstrap addresses.
	Seeds []string
	// LoadTLS is nil for plaintext. It is called for each connection, so certificates rotate without a restart.
	LoadTLS func() (*tls.Config, error)
	SASL    *SASL
	// ReplicationFactor applies to created topics. 0 means the broker count, up to 3.
	ReplicationFactor int
	// IsTrustedTopic selects the topics in which an undecodable batch fails the fetch. In any other topic the batch
	// becomes a placeholder record. It may be nil.
	IsTrustedTopic func(topicName string) bool
	Log            *slog.Logger
}

// SASL has the credentials for the mechanism plain, scram-sha-256 or scram-sha-512.
type SASL struct{ Mechanism, Username, Password string }

func (s *SASL) newMechanism() (sasl.Mechanism, error) {
	switch {
	case s == nil:
		return nil, nil
	case s.Mechanism == "scram-sha-256":
		return scram.Mechanism(scram.SHA256, s.Username, s.Password)
	case s.Mechanism == "scram-sha-512":
		return scram.Mechanism(scram.SHA512, s.Username, s.Password)
	}
	return plain.Mechanism{Username: s.Username, Password: s.Password}, nil
}

// Client is safe for concurrent use.
type Client struct {
	Seeds []string

	options                Options
	api                    *kafkago.Client
	transport              *kafkago.Transport
	retryLog, partitionLog *slog.Logger
	// metadataVersions has the Metadata request version for each broker ID.
	metadataVersions sync.Map
}

// NewClient opens no connection yet. It fails only if options.SASL is invalid.
func NewClient(options Options) (*Client, error) {
	mechanism, err := options.SASL.newMechanism()
	if err != nil {
		return nil, err
	}
	c := &Client{
		Seeds:        options.Seeds,
		options:      options,
		retryLog:     logging.NewRateLimited(options.Log, 30*time.Second),
		partitionLog: logging.NewRateLimited(options.Log, time.Hour, "topic"),
	}
	c.transport = &kafkago.Transport{ClientID: clientID, Dial: c.dial, SASL: mechanism, MetadataTTL: 3 * time.Second}
	c.api = &kafkago.Client{Addr: kafkago.TCP(c.Seeds...), Transport: c.transport}
	return c, nil
}

func (c *Client) dial(ctx context.Context, network, address string) (net.Conn, error) {
	dialer := &net.Dialer{Timeout: 3 * time.Second}
	if c.options.LoadTLS == nil {
		return dialer.DialContext(ctx, network, address)
	}
	tlsConfig, err := c.options.LoadTLS()
	if err != nil {
		return nil, fmt.Errorf("load TLS files: %w", err)
	}
	return (&tls.Dialer{NetDialer: dialer, Config: tlsConfig}).DialContext(ctx, network, address)
}

func (c *Client) Close() { c.transport.CloseIdleConnections() }

// Ping makes one attempt to reach the cluster, for commands that must fail fast.
func (c *Client) Ping(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	if _, err := c.api.Metadata(ctx, &kafkago.MetadataRequest{Topics: []string{}}); err != nil {
		return fmt.Errorf("cannot reach Kafka at %s: %w", strings.Join(c.Seeds, ", "), unwrapClientError(err))
	}
	return nil
}

// unwrapClientError removes the method name that kafka-go prefixes to err, and explains an unexpected EOF.
func unwrapClientError(err error) error {
	if cause := errors.Unwrap(err); cause != nil && strings.HasPrefix(err.Error(), "kafka.(") {
		err = cause
	}
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, io.EOF) {
		return fmt.Errorf("%w: the server closed the connection; it is not a Kafka broker, "+
			"or expects other kafka.tls or kafka.sasl settings", err)
	}
	return err
}

func isPermanent(err error) bool {
	if code, ok := errors.AsType[kafkago.Error](err); ok {
		return !code.Temporary() && code != kafkago.BrokerNotAvailable && code != kafkago.ReplicaNotAvailable
	}
	return retry.IsPermanent(err)
}

// runWithRetries calls attempt until it succeeds, fails permanently or ctx ends. operation is a verb phrase for
// the error message.
func (c *Client) runWithRetries(ctx context.Context, operation string, attempt func(context.Context) error) error {
	backoff := retry.Backoff{Initial: 20 * time.Millisecond, Max: time.Second}
	for {
		attemptCtx, cancel := context.WithTimeout(ctx, requestTimeout)
		err := attempt(attemptCtx)
		cancel()
		if err == nil {
			return nil
		}
		if isPermanent(err) || backoff.Wait(ctx) != nil {
			return fmt.Errorf("cannot %s: %w", operation, err)
		}
		if backoff.IsAtMax() {
			c.logRetry(operation, err)
		}
	}
}

func (c *Client) logRetry(operation string, err error) {
	c.retryLog.Warn("cannot "+operation+"; trying again",
		"kafka", strings.Join(c.Seeds, ","), "error", unwrapClientError(err))
}

func decodeErrorCode(code int16) error {
	if code == 0 {
		return nil
	}
	return kafkago.Error(code)
}

const maxResponseBytes = 256 << 20

var requestBuffers bufferpool.Pool[[]byte]

// rawRequest sends a kmsg request over kafka-go's transport, which manages connections, authentication and metadata.
// Fetch and produce need raw record batches: kafka-go's decoder hides a batch's last offset, without which a
// consumer cannot advance past a compacted gap.
type rawRequest struct {
	request  kmsg.Request
	brokerID int
	// usePool reads a large response into a pooled fetchBuffer.
	usePool bool
}

type rawResponse struct {
	kmsg.Response
	// buffer, unless nil, holds the bytes that Response points to.
	buffer *fetchBuffer
}

func (r rawResponse) ApiKey() protocol.ApiKey { return protocol.ApiKey(r.Key()) }
func (r *rawRequest) ApiKey() protocol.ApiKey { return protocol.ApiKey(r.request.Key()) }

// Broker implements protocol.BrokerMessage.
func (r *rawRequest) Broker(protocol.Cluster) (protocol.Broker, error) {
	return protocol.Broker{ID: int32(r.brokerID)}, nil
}

// Required implements protocol.RawExchanger. A request with version 0 gets the version that kafka-go negotiated.
func (r *rawRequest) Required(versions map[protocol.ApiKey]int16) bool {
	if r.request.GetVersion() == 0 {
		r.request.SetVersion(versions[r.ApiKey()])
	}
	return true
}

// RawExchange implements protocol.RawExchanger.
func (r *rawRequest) RawExchange(conn io.ReadWriter) (protocol.Message, error) {
	// A connection has one request in flight and is closed on any error, so the correlation ID can be constant.
	formatter := kmsg.NewRequestFormatter(kmsg.FormatterClientID(clientID))
	encoded := formatter.AppendRequest(requestBuffers.Get()[:0], r.request, 0)
	_, err := conn.Write(encoded)
	requestBuffers.Put(encoded)
	if err != nil {
		return nil, err
	}
	var header [8]byte // The size and the correlation ID.
	if _, err := io.ReadFull(conn, header[:]); err != nil {
		return nil, err
	}
	bodyBytes := int(binary.BigEndian.Uint32(header[:])) - 4
	if bodyBytes < 1 || bodyBytes > maxResponseBytes {
		return nil, fmt.Errorf("the response has %d bytes; expected 1 to %d", bodyBytes, maxResponseBytes)
	}
	var buffer *fetchBuffer
	var body []byte
	if r.usePool && bodyBytes >= minPooledBytes {
		buffer = cmp.Or(fetchBuffers.Get(), new(fetchBuffer))
		buffer.body = slices.Grow(buffer.body[:0], bodyBytes)
		body = buffer.body
	}
	body = slices.Grow(body, bodyBytes)[:bodyBytes]
	if _, err := io.ReadFull(conn, body); err != nil {
		return nil, err
	}
	response := r.request.ResponseKind()
	if response.IsFlexible() {
		body = body[1:] // The response header's tagged fields, of which none is defined.
	}
	return rawResponse{response, buffer}, response.ReadFrom(body)
}

func (c *Client) roundTrip(ctx context.Context, request *rawRequest) (rawResponse, error) {
	response, err := c.transport.RoundTrip(ctx, c.api.Addr, request)
	if err != nil {
		return rawResponse{}, err
	}
	return response.(rawResponse), nil
}

// sendRequest makes one attempt.
func (c *Client) sendRequest(ctx context.Context, brokerID int, request kmsg.Request) (kmsg.Response, error) {
	response, err := c.roundTrip(ctx, &rawRequest{request: request, brokerID: brokerID})
	return response.Response, err
}

// sendToLeader sends request to the leader of partition, and retries until handleResponse returns nil.
func (c *Client) sendToLeader(ctx context.Context, operation string, partition Partition, request kmsg.Request,
	handleResponse func(kmsg.Response) error,
) error {
	return c.callLeaders(ctx, operation, []Partition{partition}, func(ctx context.Context, brokerID int, _ []Partition) error {
		response, err := c.sendRequest(ctx, brokerID, request)
		if err != nil {
			return err
		}
		return handleResponse(response)
	})
}
