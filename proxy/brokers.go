package proxy

import (
	"context"
	"fmt"
	"log/slog"
	"maps"
	"math"
	"math/rand/v2"
	"net"
	"slices"
	"strconv"
	"sync"

	"tallygate/internal/config"
)

// bootstrapID is the broker ID of the bootstrap port, whose connections go to a random broker.
const bootstrapID = -1

// brokerRegistry maps each broker to a port of the gate. The port is a function of the broker ID, so all instances
// agree on it without coordination.
type brokerRegistry struct {
	listenAddress, advertisedAddress hostPort
	firstBrokerID                    int
	seeds                            []string
	log                              *slog.Logger
	// onListen starts to accept connections on a new listener. It must not block.
	onListen func(listener net.Listener, brokerID int32)

	mu        sync.Mutex
	addresses map[int32]string
	listeners map[int32]net.Listener
	// listenErrors has the brokers for which openListener failed, so that the error is logged once.
	listenErrors map[int32]error
	isClosed     bool
}

type hostPort struct {
	host string
	port int
}

// parseHostPort requires an address that package config has validated.
func parseHostPort(text string) hostPort {
	host, port, _ := net.SplitHostPort(text)
	portNumber, _ := strconv.Atoi(port)
	return hostPort{host, portNumber}
}

func newBrokerRegistry(settings *config.Gate, seeds []string, log *slog.Logger) *brokerRegistry {
	return &brokerRegistry{
		listenAddress: parseHostPort(settings.Listen), advertisedAddress: parseHostPort(settings.GetAdvertisedAddress()),
		firstBrokerID: settings.FirstBrokerID, seeds: seeds, log: log,
		addresses: map[int32]string{}, listeners: map[int32]net.Listener{}, listenErrors: map[int32]error{},
	}
}

// getPortOffset returns the difference between the port of broker id and the bootstrap port.
func (b *brokerRegistry) getPortOffset(id int32) (int, error) {
	if id == bootstrapID {
		return 0, nil
	}
	offset := 1 + int(id) - b.firstBrokerID
	if offset < 1 || offset+max(b.listenAddress.port, b.advertisedAddress.port) > math.MaxUint16 {
		return 0, fmt.Errorf("the port of broker %d is out of range: set gate.first_broker (%d) to the lowest broker ID",
			id, b.firstBrokerID)
	}
	return offset, nil
}

// advertiseBroker registers a broker's address, and returns the gate's address for it. It opens the port before it
// returns, so a new broker is immediately reachable.
func (b *brokerRegistry) advertiseBroker(id int32, host string, port int32) (string, int32) {
	_ = b.registerBroker(id, net.JoinHostPort(host, strconv.Itoa(int(port)))) // registerBroker logs the error.
	// After an error the offset is 0: the client gets the bootstrap port, and still cannot bypass the gate.
	offset, _ := b.getPortOffset(id)
	return b.advertisedAddress.host, int32(b.advertisedAddress.port + offset)
}

// registerBroker stores a broker's address, and opens its port if it is not open.
func (b *brokerRegistry) registerBroker(id int32, address string) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if id != bootstrapID {
		b.addresses[id] = address
	}
	if b.isClosed || b.listeners[id] != nil {
		return nil
	}
	listener, err := b.openListener(id)
	if err != nil {
		if b.listenErrors[id] == nil && id != bootstrapID {
			b.log.Error("clients cannot reach a broker through the gate", "error", err)
		}
		b.listenErrors[id] = err
		return err
	}
	b.listeners[id] = listener
	b.onListen(listener, id)
	if id != bootstrapID {
		b.log.Info("serving a broker", "broker", id, "listen", listener.Addr().String())
	}
	return nil
}

func (b *brokerRegistry) openListener(id int32) (net.Listener, error) {
	offset, err := b.getPortOffset(id)
	if err != nil {
		return nil, err
	}
	address := net.JoinHostPort(b.listenAddress.host, strconv.Itoa(b.listenAddress.port+offset))
	listener, err := new(net.ListenConfig).Listen(context.Background(), "tcp", address)
	if err != nil && id == bootstrapID {
		return nil, fmt.Errorf("gate.listen: %w", err)
	}
	if err != nil {
		return nil, fmt.Errorf("the port of broker %d, derived from gate.listen: %w", id, err)
	}
	return listener, nil
}

// listDialAddresses returns the broker addresses to try, in order, for a connection to the port of broker id.
func (b *brokerRegistry) listDialAddresses(id int32) []string {
	b.mu.Lock()
	defer b.mu.Unlock()
	if id != bootstrapID {
		return []string{b.addresses[id]}
	}
	addresses := slices.AppendSeq(slices.Clone(b.seeds), maps.Values(b.addresses))
	addresses = slices.Compact(slices.Sorted(slices.Values(addresses)))
	rand.Shuffle(len(addresses), func(i, j int) { addresses[i], addresses[j] = addresses[j], addresses[i] })
	return addresses
}

func (b *brokerRegistry) closeListeners() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.isClosed = true
	for _, listener := range b.listeners {
		_ = listener.Close()
	}
}
