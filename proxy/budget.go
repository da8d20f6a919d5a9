package proxy

import (
	"context"
	"io"
	"runtime"
	"sync/atomic"
	"time"

	"tallygate/internal/retry"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// While any session waits for memory, a session that has a reservation is evicted if it exceeds one of these timeouts.
const (
	// clientStallTimeout applies to reading one chunk of a produce request, and to writing one response.
	clientStallTimeout = time.Second
	// progressTimeout applies to session.lastProgress. It covers a broker that is unresponsive or throttles the client.
	progressTimeout = 10 * time.Second

	evictionInterval = 500 * time.Millisecond
)

// A produce request is read in readChunkCount chunks, each between minReadChunkBytes and maxReadChunkBytes.
const (
	readChunkCount                       = 8
	minReadChunkBytes, maxReadChunkBytes = 32 << 10, 1 << 20
)

// forcedGCThresholdBytes is the frame size from which runtime.GC runs before the allocation, so that the memory of
// released frames is reused. With the default GC pacing, several of them would accumulate.
const forcedGCThresholdBytes = 16 << 20

// memoryBudget divides gate.memory_mib into separate pools. A single pool could deadlock, because a session needs
// response and workspace memory before it can release its request memory.
type memoryBudget struct {
	// requests covers each produce request until its response arrives.
	requests *memoryPool[*session]
	// responses covers the decoded responses that exceed streamChunkBytes.
	responses *memoryPool[*session]
	// workspaces covers the batches that are being checked. The owner is the topic's key in gate.topics.
	workspaces *memoryPool[string]
	// queueBytes is the capacity of the checkQueue.
	queueBytes int

	evictions prometheus.Counter
}

func newMemoryBudget(totalBytes int, metrics promauto.Factory) *memoryBudget {
	eighth := totalBytes / 8
	b := &memoryBudget{
		requests: newMemoryPool[*session](3 * eighth), responses: newMemoryPool[*session](eighth),
		workspaces: newMemoryPool[string](2 * eighth), queueBytes: 2 * eighth,
		evictions: metrics.NewCounter(prometheus.CounterOpts{
			Name: "tallygate_gate_evicted_connections_total",
			Help: "Stalled connections closed to free memory for others.",
		}),
	}
	b.requests.onGrant = func(s *session) { s.lastProgress.setNow() }
	b.responses.onGrant = b.requests.onGrant
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "tallygate_gate_connections_waiting_for_memory",
		Help: "Connections that are paused because of gate.memory_mib.",
	}, func() float64 { return float64(b.requests.countWaiters() + b.responses.countWaiters()) })
	return b
}

func (b *memoryBudget) runEviction(ctx context.Context) {
	for retry.WaitForTick(ctx, evictionInterval) == nil {
		b.evictStalledSessions(b.requests)
		b.evictStalledSessions(b.responses)
	}
}

func (b *memoryBudget) evictStalledSessions(pool *memoryPool[*session]) {
	if pool.countWaiters() == 0 {
		return
	}
	for _, s := range pool.listOwners() {
		var cause string
		switch {
		case s.readStarted.isOlderThan(clientStallTimeout):
			cause = "the client sends its request too slowly"
		case s.writeStarted.isOlderThan(clientStallTimeout):
			cause = "the client does not read its response"
		case s.lastProgress.isOlderThan(progressTimeout):
			cause = "no response from the broker for " + progressTimeout.String()
			_ = s.broker.Close()
		default:
			continue
		}
		if s.socket.Close() == nil {
			b.evictions.Inc()
			s.log.Warn("evicting a stalled connection to free memory for others", "cause", cause)
		}
	}
}

// timestamp is an atomic, monotonic time. The zero value is unset.
type timestamp struct{ sinceStart atomic.Int64 }

var processStart = time.Now()

func (t *timestamp) setNow() { t.sinceStart.Store(int64(time.Since(processStart)) + 1) }
func (t *timestamp) unset()  { t.sinceStart.Store(0) }

func (t *timestamp) isOlderThan(age time.Duration) bool {
	value := time.Duration(t.sinceStart.Load())
	return value != 0 && time.Since(processStart)-value > age
}

// reserveFrame acquires reservedBytes from pool, and returns a frame of size bytes that owns the reservation.
func (s *session) reserveFrame(pool *memoryPool[*session], size, reservedBytes int) (*frame, error) {
	reserved, ok := pool.acquire(s, reservedBytes, s.brokerClosed)
	if !ok {
		return nil, io.EOF
	}
	if size >= forcedGCThresholdBytes {
		runtime.GC()
	}
	f := newFrame(size)
	f.reservation = reserved
	return f, nil
}

// readProduceRequest reserves size bytes before it reads. Incremental reservations could deadlock, with the pool
// exhausted by partial requests.
func (s *session) readProduceRequest(size int) (*frame, error) {
	f, err := s.reserveFrame(s.gate.memory.requests, size, getBufferSize(size))
	if err != nil {
		return nil, err
	}
	defer s.readStarted.unset()
	chunkBytes := min(max(size/readChunkCount, minReadChunkBytes), maxReadChunkBytes)
	for offset := 0; offset < size; offset += chunkBytes {
		s.readStarted.setNow()
		if err := readFully(s.clientReader, f.bytes[offset:min(offset+chunkBytes, size)]); err != nil {
			f.release()
			return nil, err
		}
		s.lastProgress.setNow()
	}
	return f, nil
}
