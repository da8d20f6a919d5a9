// Package embedded runs an in-process Kafka broker, for evaluation and for tests.
package embedded

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/retry"
	"tallygate/state"
)

type Broker struct {
	// Address is on loopback.
	Address string

	cluster *kfake.Cluster
	lock    io.Closer
}

// Open starts a broker that stores its topics in directory, or in memory if directory is empty.
func Open(directory string) (*Broker, error) {
	options := []kfake.Opt{kfake.NumBrokers(1), kfake.AllowAutoTopicCreation(), kfake.DefaultNumPartitions(3)}
	if directory != "" {
		options = append(options, kfake.DataDir(directory))
	}
	cluster, err := kfake.NewCluster(options...)
	if err != nil {
		return nil, fmt.Errorf("cannot start the embedded broker: %w", err)
	}
	return &Broker{Address: cluster.ListenAddrs()[0], cluster: cluster}, nil
}

// Close stops the broker, if this process runs it.
func (b *Broker) Close() {
	if b.cluster != nil {
		b.cluster.Close()
	}
	if b.lock != nil {
		_ = b.lock.Close()
	}
}

const (
	attachTimeout = 30 * time.Second
	pollInterval  = 50 * time.Millisecond
)

// Attach connects to the broker that another process shares in dataDirectory, or else starts it. isShared lets other
// processes connect. Only a long-running process should set it, because the broker stops when its process exits.
func Attach(ctx context.Context, dataDirectory string, isShared bool) (*Broker, error) {
	directory := filepath.Join(dataDirectory, "broker")
	if err := os.MkdirAll(directory, 0o700); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, attachTimeout, fmt.Errorf("another command is using the embedded "+
		"broker in %s: wait for it to exit, or start `tallygate run` first to share the broker", directory))
	defer cancel()
	for {
		lock, err := state.LockFile(filepath.Join(directory, "lock"))
		if err == nil {
			broker, err := startBroker(directory, isShared)
			if err != nil {
				return nil, errors.Join(err, lock.Close())
			}
			broker.lock = lock
			return broker, nil
		}
		if !errors.Is(err, state.ErrLocked) {
			return nil, err
		}
		if address := findSharedAddress(directory); address != "" {
			return &Broker{Address: address}, nil
		}
		if retry.Sleep(ctx, pollInterval) != nil {
			return nil, context.Cause(ctx)
		}
	}
}

func getAddressPath(directory string) string { return filepath.Join(directory, "address") }

func startBroker(directory string, isShared bool) (*Broker, error) {
	if err := os.RemoveAll(getAddressPath(directory)); err != nil {
		return nil, err
	}
	broker, err := Open(filepath.Join(directory, "topics"))
	if err == nil && isShared {
		if err = os.WriteFile(getAddressPath(directory), []byte(broker.Address), 0o600); err != nil {
			broker.Close()
		}
	}
	return broker, err
}

// findSharedAddress returns the published address, or "" if it accepts no connection. The address file can be
// partly written, or left by an earlier process.
func findSharedAddress(directory string) string {
	address, _ := os.ReadFile(getAddressPath(directory))
	conn, err := net.DialTimeout("tcp", string(address), time.Second)
	if err != nil {
		return ""
	}
	_ = conn.Close()
	return string(address)
}

// Producer is a standard Kafka client with default settings, with which the demo writes through the gate.
type Producer struct{ *kgo.Client }

func NewProducer(bootstrap string) (*Producer, error) {
	client, err := kgo.NewClient(kgo.SeedBrokers(bootstrap), kgo.AllowAutoTopicCreation())
	return &Producer{client}, err
}

// Send returns once the record is acknowledged.
func (p *Producer) Send(ctx context.Context, topic, value string) error {
	return p.ProduceSync(ctx, &kgo.Record{Topic: topic, Value: []byte(value)}).FirstErr()
}
