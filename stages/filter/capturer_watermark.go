package filter

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/logging"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/frame"
)

const (
	progressPollInterval = 500 * time.Millisecond
	// maxPartitionSkew is how long a capturer's record may still be in flight to one partition after a later
	// record, or a heartbeat, has reached another.
	maxPartitionSkew = time.Second
	// maxPendingObservations covers maxPartitionSkew, and bounds what a partition with a backlog accumulates.
	maxPendingObservations = 8
)

// NewLiveStage is NewStage for a process that runs the stage. It reads the capturers' progress through client.
func NewLiveStage(p *plan.Plan, client *topics.Client, log *slog.Logger) *stages.Stage {
	monitors := map[uint32]*progressMonitor{}
	for _, source := range p.Topology.Sources {
		if source.HasCapturer() {
			sourceLog := logging.NewRateLimited(log.With("source", source.Name), time.Minute)
			monitors[source.ID] = &progressMonitor{reader: newProgressReader(client, source), log: sourceLog}
		}
	}
	return NewStageWithOptions(p, Options{monitors: monitors})
}

// observation records that, at time, a capturer had produced every change committed before watermarkMicros.
type observation struct {
	watermarkMicros int64
	time            time.Time
}

// progressMonitor polls one source's progress for all the tasks of a process. Every process reads the end of every
// partition, so an idle partition advances with the others, wherever those are assigned.
type progressMonitor struct {
	reader *progressReader
	log    *slog.Logger

	mu           sync.Mutex
	latest       observation
	isPolling    bool
	lastPollTime time.Time
}

// getObservation returns the latest observation without blocking, and starts the next poll if it is due.
func (m *progressMonitor) getObservation(ctx context.Context) observation {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.isPolling && time.Since(m.lastPollTime) >= progressPollInterval {
		m.isPolling, m.lastPollTime = true, time.Now()
		go m.pollProgress(ctx)
	}
	return m.latest
}

func (m *progressMonitor) pollProgress(ctx context.Context) {
	watermarkMicros, err := m.reader.readWatermark(ctx)
	if err != nil && ctx.Err() == nil {
		m.log.Warn("cannot read the capturer's progress", "error", err)
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	m.isPolling = false
	if watermarkMicros > m.latest.watermarkMicros {
		m.latest = observation{watermarkMicros, time.Now()}
	}
}

// capturerWatermark is one partition's watermark of a source that has a capturer. An observation applies once the
// task has caught up with a log end that was fetched after it, since no earlier change can then follow.
type capturerWatermark struct {
	maxDelay config.OptionalDuration
	pending  []observation

	observedMicros, currentMicros, emittedMicros int64
}

func (w *capturerWatermark) addObservation(latest observation) {
	if latest.watermarkMicros > w.observedMicros {
		w.observedMicros = latest.watermarkMicros
		w.pending = append(w.pending[:min(len(w.pending), maxPendingObservations-1)], latest)
	}
}

// advanceWatermark returns the watermark, and whether to emit it. caughtUpTime is stages.Batch.CaughtUpTime. A
// snapshot is incomplete until its last row, so no key is evaluated before maxSnapshotMicros.
func (w *capturerWatermark) advanceWatermark(caughtUpTime time.Time, maxSnapshotMicros int64) (frame.Watermark, bool) {
	if caughtUpTime.IsZero() {
		return frame.Watermark{}, false
	}
	for len(w.pending) > 0 && caughtUpTime.Sub(w.pending[0].time) >= maxPartitionSkew {
		w.currentMicros, w.pending = max(w.currentMicros, w.pending[0].watermarkMicros), w.pending[1:]
	}
	w.currentMicros = max(w.currentMicros, getDelayWatermark(w.maxDelay, caughtUpTime.Truncate(watermarkInterval)))
	if w.currentMicros <= max(w.emittedMicros, maxSnapshotMicros) {
		return frame.Watermark{}, false
	}
	w.emittedMicros = w.currentMicros
	return frame.Watermark{TimeMicros: w.currentMicros, CompleteFromMicros: maxSnapshotMicros}, true
}

// getDelayWatermark returns caughtUpTime minus maxDelay in Unix microseconds, or 0 if max_delay is not set.
func getDelayWatermark(maxDelay config.OptionalDuration, caughtUpTime time.Time) int64 {
	if !maxDelay.IsSet {
		return 0
	}
	return caughtUpTime.Add(-maxDelay.Duration).UnixMicro()
}

// ReadWatermark returns the watermark at the current end of source's topic in Unix microseconds, or 0 if it has none.
func ReadWatermark(ctx context.Context, client *topics.Client, source *config.Source) (int64, error) {
	now := time.Now()
	if !source.HasCapturer() {
		return now.UnixMicro(), nil
	}
	watermarkMicros, err := newProgressReader(client, source).readWatermark(ctx)
	if errors.Is(err, errNoHeartbeatTopic) { // The live stage also continues without it.
		err = nil
	}
	return max(watermarkMicros, getDelayWatermark(source.MaxDelay, now)), err
}
