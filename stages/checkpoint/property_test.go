package checkpoint

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/kafka"
	"tallygate/state"
)

var seedCount = flag.Uint64("seeds", 3, "the number of seeds of the property test")

var errCrashed = errors.New("crashed")

// writer runs a checkpoint job that is suspended before each Kafka request, so that a test controls the interleaving.
type writer struct {
	resume    chan error
	suspended chan struct{}
	err       error
}

func startWriter(ctx context.Context, broker *fakeBroker, snapshot *state.Snapshot, cutoff time.Time) *writer {
	w := &writer{resume: make(chan error), suspended: make(chan struct{})}
	log := broker.newLog(func() error {
		w.suspended <- struct{}{}
		return <-w.resume
	})
	go func() {
		defer close(w.suspended)
		if w.err = errors.Join(log.Save(ctx, snapshot), snapshot.Close()); w.err != nil {
			return
		}
		var latest Checkpoint
		if latest, w.err = log.FindLatest(ctx); w.err == nil {
			w.err = errors.Join(log.DeleteSuperseded(ctx, latest), log.TrimInput(ctx, latest, cutoff))
		}
	}()
	<-w.suspended
	return w
}

// runRequests executes up to requestCount requests, each failing with injected unless that is nil. It reports whether
// the job ended.
func (w *writer) runRequests(t *testing.T, requestCount int, injected error) bool {
	for range requestCount {
		w.resume <- injected
		if _, isRunning := <-w.suspended; !isRunning {
			if !errors.Is(w.err, errCrashed) && !errors.Is(w.err, kafka.ErrOutOfRange) {
				require.NoError(t, w.err)
			}
			return true
		}
	}
	return false
}

func writeRandomKeys(random *rand.Rand, shard *state.Shard) {
	if random.IntN(30) == 0 {
		shard.DeletePrefix([]byte([]string{"k", "k1", "k2"}[random.IntN(3)]))
	}
	for range random.IntN(1 << random.IntN(7)) {
		key := fmt.Append(nil, "k", random.IntN(300))
		if random.IntN(4) == 0 {
			shard.Delete(key)
		} else {
			shard.Set(key, []byte(strings.Repeat(fmt.Sprint(random.IntN(3)), random.IntN(20))))
		}
	}
}

func TestRestoreEqualsShardUnderCrashesZombiesAndRetention(t *testing.T) {
	for seed := range *seedCount {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) { simulateWriters(t, rand.New(rand.NewPCG(seed, 0))) })
	}
}

func simulateWriters(t *testing.T, random *rand.Rand) {
	f := newFixture(t)
	var writers []*writer
	defer func() {
		for _, w := range writers {
			w.runRequests(t, 1000, errCrashed)
		}
	}()
	expectedByOffset, previousOffset := map[int64]map[string]string{}, int64(0)
	for step := range 300 {
		switch action := random.IntN(20); {
		case action < 2:
			writeRandomKeys(random, f.shard)
			f.saveCheckpoint()
			expectedByOffset[f.input.End] = readShard(t, f.shard)
			require.Equal(t, f.input.End, f.findLatest().Offset, "step %d: an uncontended checkpoint must commit", step)
		case action < 4 && len(f.records) > 0: // A request that timed out is appended late.
			f.appendRecord(f.records[len(f.records)-1-random.IntN(min(len(f.records), 3))])
		case action < 8 || len(writers) == 0:
			writeRandomKeys(random, f.shard)
			f.commitStep()
			expectedByOffset[f.input.End] = readShard(t, f.shard)
			snapshot, err := f.shard.NewSnapshot()
			require.NoError(t, err)
			cutoff := time.Unix(f.input.End+5-random.Int64N(10), 0)
			writers = append(writers, startWriter(t.Context(), f.fakeBroker, snapshot, cutoff))
		default:
			i, requestCount, injected := random.IntN(len(writers)), 1+random.IntN(1<<random.IntN(7)), error(nil)
			if action == 8 {
				requestCount, injected = 1000, errCrashed
			}
			if writers[i].runRequests(t, requestCount, injected) {
				writers = slices.Delete(writers, i, i+1)
			}
		}
		latest := f.findLatest()
		require.GreaterOrEqual(t, latest.Offset, previousOffset, "step %d: a committed checkpoint was lost", step)
		require.GreaterOrEqual(t, latest.Offset, f.input.Start, "step %d: input after the checkpoint was deleted", step)
		require.LessOrEqual(t, len(latest.runs), maxRuns)
		previousOffset = latest.Offset
		if latest.Offset > 0 {
			require.Equal(t, expectedByOffset[latest.Offset], f.restoreLatest(), "step %d", step)
		}
	}
	require.Positive(t, f.startOffset, "no superseded record was deleted")
	require.Positive(t, f.input.Start, "no input record was deleted")
}
