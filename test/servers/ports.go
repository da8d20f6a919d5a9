package servers

import (
	"io"
	"math/rand/v2"
	"net"
	"strconv"

	"github.com/stretchr/testify/require"
)

// This range is below the kernel's ephemeral ports, so no outgoing connection takes a server's port during a restart.
const (
	firstPort = 10000
	lastPort  = 32000
)

// FormatAddress returns the loopback address with the given port.
func FormatAddress(port int) string { return "127.0.0.1:" + strconv.Itoa(port) }

// ReserveAddress returns a loopback address that is reserved until t ends.
func ReserveAddress(t T) string { return FormatAddress(ReservePorts(t, 1)) }

// ReservePorts reserves count consecutive ports until t ends, and returns the first.
func ReservePorts(t T, count int) int {
	t.Helper()
	for range 1000 {
		first := firstPort + rand.IntN(lastPort-firstPort-count)
		if sockets := tryReservePorts(first, count); sockets != nil {
			t.Cleanup(func() { closeAll(sockets) })
			return first
		}
	}
	require.FailNow(t, "no range of free ports was found", "count is %d", count)
	return 0
}

// tryReservePorts returns nil if any port in the range is in use. It binds the UDP port of the same number as a
// cross-process lock, which leaves the TCP port free for the server.
func tryReservePorts(first, count int) (sockets []io.Closer) {
	for port := first; port < first+count; port++ {
		udpSocket, err := net.ListenPacket("udp", FormatAddress(port))
		if err != nil {
			closeAll(sockets)
			return nil
		}
		sockets = append(sockets, udpSocket)
		probe, err := net.Listen("tcp", FormatAddress(port))
		if err != nil {
			closeAll(sockets)
			return nil
		}
		probe.Close()
	}
	return sockets
}

func closeAll(sockets []io.Closer) {
	for _, socket := range sockets {
		socket.Close()
	}
}

func isListening(address string) bool {
	conn, err := net.Dial("tcp", address)
	if err == nil {
		conn.Close()
	}
	return err == nil
}
