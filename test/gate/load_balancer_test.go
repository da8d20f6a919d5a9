//go:build real

package gate

import (
	"bytes"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// loadBalancer is a TCP proxy with the same port layout as a gate. It can inject a blackholeFault.
type loadBalancer struct {
	bootstrapPort int
	backendPort   atomic.Int64
	fault         atomic.Pointer[blackholeFault]
}

// blackholeFault drops all further traffic of the first connection on which a request contains triggerText.
type blackholeFault struct {
	triggerText string
	// forwardsTrigger is set if that request is still forwarded, so that only its response is lost.
	forwardsTrigger bool
	isTriggered     atomic.Bool
}

func startLoadBalancer(t *testing.T) *loadBalancer {
	b := &loadBalancer{bootstrapPort: servers.ReservePorts(t, portCount)}
	for offset := range portCount {
		l, err := net.Listen("tcp", servers.FormatAddress(b.bootstrapPort+offset))
		require.NoError(t, err)
		t.Cleanup(func() { l.Close() })
		go func() {
			for client, err := l.Accept(); err == nil; client, err = l.Accept() {
				go b.relayConnection(client, offset)
			}
		}()
	}
	return b
}

func (b *loadBalancer) getAddress() string { return servers.FormatAddress(b.bootstrapPort) }

// routeTo makes g the backend for new connections, and returns g.
func (b *loadBalancer) routeTo(g *gateProcess) *gateProcess {
	b.backendPort.Store(int64(g.bootstrapPort))
	return g
}

// injectBlackhole installs a blackholeFault, and returns a function that waits until it is triggered.
func (b *loadBalancer) injectBlackhole(t *testing.T, text string, forwardsTrigger bool) (wait func()) {
	fault := &blackholeFault{triggerText: text, forwardsTrigger: forwardsTrigger}
	b.fault.Store(fault)
	return func() { servers.WaitUntil(t, "a request with "+text, fault.isTriggered.Load) }
}

func (b *loadBalancer) relayConnection(client net.Conn, portOffset int) {
	defer client.Close()
	backend, err := net.Dial("tcp", servers.FormatAddress(int(b.backendPort.Load())+portOffset))
	if err != nil {
		return
	}
	var isBlackholed atomic.Bool
	go func() {
		defer backend.Close()
		for request := readFrame(client); request != nil; request = readFrame(client) {
			shouldForward := !isBlackholed.Load()
			if fault := b.fault.Load(); fault != nil && bytes.Contains(request, []byte(fault.triggerText)) &&
				!fault.isTriggered.Swap(true) {
				isBlackholed.Store(true)
				shouldForward = fault.forwardsTrigger
			}
			if shouldForward {
				_, _ = backend.Write(request)
			}
		}
	}()
	for response := readFrame(backend); response != nil; response = readFrame(backend) {
		if !isBlackholed.Load() {
			_, _ = client.Write(response)
		}
	}
}

func readFrame(r io.Reader) []byte {
	frame := make([]byte, 4)
	if _, err := io.ReadFull(r, frame); err != nil {
		return nil
	}
	frame = slices.Concat(frame, make([]byte, binary.BigEndian.Uint32(frame)))
	if _, err := io.ReadFull(r, frame[4:]); err != nil {
		return nil
	}
	return frame
}
