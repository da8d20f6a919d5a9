package checkpoint

import (
	"context"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/kafka"
	"tallygate/state"
)

var inputPartition = kafka.Partition{Topic: "input"}

type rangeMap = map[kafka.Partition]kafka.Range

// fakeBroker has an input partition and its checkpoint partition. The input record at offset n has Unix time n.
type fakeBroker struct {
	input kafka.Range
	// records includes the deleted ones, which are those before startOffset.
	records       []kafka.Record
	startOffset   int64
	producedBytes int64
}

// fakeClient calls intercept before each request, and fails the request if that returns an error.
type fakeClient struct {
	*fakeBroker
	intercept func() error
}

func isPositionRetained(_ context.Context, _ kafka.Partition, p state.Position, retained kafka.Range) (bool, error) {
	return p.Offset <= retained.End, nil
}

func (b *fakeBroker) newLog(intercept func() error) *Log {
	if intercept == nil {
		intercept = func() error { return nil }
	}
	log := NewLog(fakeClient{b, intercept}, inputPartition, isPositionRetained)
	log.partBytes = 256
	return log
}

func (b *fakeBroker) appendRecord(record kafka.Record) int64 {
	record.Offset, record.Value = int64(len(b.records)), slices.Clone(record.Value)
	b.records = append(b.records, record)
	b.producedBytes += int64(len(record.Value))
	return record.Offset
}

func (c fakeClient) GetRanges(_ context.Context, partitions []kafka.Partition) (rangeMap, error) {
	err := c.intercept()
	if partitions[0] == inputPartition {
		return rangeMap{inputPartition: c.input}, err
	}
	return rangeMap{partitions[0]: {Start: c.startOffset, End: int64(len(c.records))}}, err
}

func (c fakeClient) GetRangesSince(_ context.Context, _ []kafka.Partition, since time.Time) (rangeMap, error) {
	err := c.intercept()
	startOffset := min(max(c.input.Start, since.Unix()), c.input.End)
	return rangeMap{inputPartition: {Start: startOffset, End: c.input.End}}, err
}

func (c fakeClient) ScanPartition(
	_ context.Context, _ kafka.Partition, from, to int64, visit func(*kafka.Record) error,
) error {
	for offset := from; offset < to; offset++ {
		if err := c.intercept(); err != nil {
			return err
		}
		if offset < c.startOffset {
			return kafka.ErrOutOfRange
		}
		if err := visit(new(c.records[offset])); err != nil {
			return err
		}
	}
	return nil
}

func (c fakeClient) Produce(_ context.Context, outbox kafka.Outbox) error {
	if err := c.intercept(); err != nil {
		return err
	}
	for _, records := range outbox {
		for i := range records {
			records[i].Offset = c.appendRecord(records[i])
		}
	}
	return nil
}

func (c fakeClient) DeleteRecords(_ context.Context, p kafka.Partition, before int64) error {
	if err := c.intercept(); err != nil {
		return err
	}
	if p == inputPartition {
		c.input.Start = max(c.input.Start, before)
	} else {
		c.startOffset = max(c.startOffset, before)
	}
	return nil
}

// fixture has a shard to checkpoint, and a replica to restore into.
type fixture struct {
	*fakeBroker
	t              *testing.T
	log            *Log
	shard, replica *state.Shard
}

func newFixture(t *testing.T) *fixture {
	t.Parallel()
	log := slog.New(slog.DiscardHandler)
	store, err := state.Open("/", state.Options{FS: state.NewMemoryFS(), MemoryBytes: state.SmallMemoryBytes, Log: log})
	require.NoError(t, err)
	f := &fixture{fakeBroker: new(fakeBroker), t: t}
	f.log, f.shard, f.replica = f.newLog(nil), store.OpenShard("input", 0), store.OpenShard("input", 1)
	t.Cleanup(func() {
		f.shard.Close()
		f.replica.Close()
		require.NoError(t, store.Close())
	})
	return f
}

// commitStep commits the shard's writes as the result of one more input record.
func (f *fixture) commitStep() {
	f.input.End++
	f.shard.SetPosition(state.Position{Offset: f.input.End, Fingerprint: uint64(f.input.End) * 31, Generation: 7})
	require.NoError(f.t, f.shard.Commit())
}

// saveCheckpoint commits, writes a checkpoint, deletes what it supersedes, and returns the bytes that it produced.
func (f *fixture) saveCheckpoint() int64 {
	f.commitStep()
	snapshot, err := f.shard.NewSnapshot()
	require.NoError(f.t, err)
	defer snapshot.Close()
	initialBytes := f.producedBytes
	require.NoError(f.t, f.log.Save(f.t.Context(), snapshot))
	require.NoError(f.t, f.log.DeleteSuperseded(f.t.Context(), f.findLatest()))
	return f.producedBytes - initialBytes
}

func (f *fixture) findLatest() Checkpoint {
	latest, err := f.log.FindLatest(f.t.Context())
	require.NoError(f.t, err)
	return latest
}

// restoreLatest returns the contents of the latest checkpoint.
func (f *fixture) restoreLatest() map[string]string {
	require.NoError(f.t, f.log.Restore(f.t.Context(), f.findLatest(), f.replica))
	return readShard(f.t, f.replica)
}

// readShard returns every key of shard, including its position.
func readShard(t *testing.T, shard *state.Shard) map[string]string {
	contents := map[string]string{}
	shard.Scan(nil, nil, func(key, value []byte) bool {
		contents[string(key)] = string(value)
		return true
	})
	require.NoError(t, shard.Err())
	return contents
}
