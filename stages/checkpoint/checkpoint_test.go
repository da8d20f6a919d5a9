package checkpoint

import (
	"encoding/binary"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/kafka"
	"tallygate/internal/varint"
	"tallygate/state"
)

// setRows writes the rows with indexes in [start, end).
func setRows(shard *state.Shard, start, end, version int) {
	for i := start; i < end; i++ {
		shard.Set(fmt.Appendf(nil, "k%06d", i), fmt.Appendf(nil, "%040d", version))
	}
}

func TestThreeYearsOfSlowChangeWriteLessThanOneFullCopy(t *testing.T) {
	f := newFixture(t)
	setRows(f.shard, 0, 2000, 0)
	baseBytes, deltaBytes := f.saveCheckpoint(), int64(0)
	for i := range 110 { // One checkpoint in 10 days, in which 0.2% of the rows change.
		setRows(f.shard, 4*i, 4*i+4, 1)
		deltaBytes += f.saveCheckpoint()
	}
	require.Less(t, deltaBytes, baseBytes)
	require.Zero(t, f.startOffset, "the base was replaced")
	require.Equal(t, readShard(t, f.shard), f.restoreLatest())
}

func TestRetainedBytesStayProportionalToLiveState(t *testing.T) {
	f := newFixture(t)
	getRetainedBytes := func() (sizeBytes int64) {
		for _, record := range f.records[f.startOffset:] {
			sizeBytes += int64(len(record.Value))
		}
		return sizeBytes
	}
	for version := range 40 {
		setRows(f.shard, 0, 200, version)
		f.saveCheckpoint()
		require.Less(t, getRetainedBytes(), (maxSpaceAmplification+2)*f.findLatest().LiveBytes)
	}
	f.shard.DeletePrefix([]byte("k"))
	f.saveCheckpoint()
	f.saveCheckpoint()
	require.Less(t, getRetainedBytes(), int64(100))
}

func TestReplicaExtendsCheckpointWithDelta(t *testing.T) {
	f := newFixture(t)
	setRows(f.shard, 0, 1000, 0)
	f.shard.Set([]byte("q1"), []byte("chunk of the active task"))
	baseBytes := f.saveCheckpoint()

	f.shard, f.replica = f.replica, f.shard
	setRows(f.shard, 0, 1001, 0)
	f.shard.Set([]byte("q2"), []byte("chunk of the standby"))
	require.Less(t, f.saveCheckpoint(), baseBytes/100)
	require.Equal(t, readShard(t, f.shard), f.restoreLatest())
}

func TestVersion1CheckpointIsRestoredAndExtended(t *testing.T) {
	f := newFixture(t)
	f.shard.Set([]byte("a"), []byte("first"))
	f.shard.Set([]byte("b"), nil)
	f.commitStep()
	sizeBytes := int64(0)
	for _, part := range []string{"\x01a\x05first", "\x01b\x00", ""} {
		key := binary.AppendVarint(f.shard.GetPosition().Append([]byte{1, 99, 0}), sizeBytes)
		f.appendRecord(kafka.Record{Key: key, Value: []byte(part)})
		sizeBytes += int64(len(part))
	}
	require.Equal(t, readShard(t, f.shard), f.restoreLatest())

	f.shard.Delete([]byte("a"))
	f.saveCheckpoint()
	require.Len(t, f.findLatest().runs, 2)
	require.Equal(t, readShard(t, f.shard), f.restoreLatest())
}

func TestCorruptRunFailsRestoreAndIsReplacedByNewBase(t *testing.T) {
	f := newFixture(t)
	setRows(f.shard, 0, 100, 0)
	f.saveCheckpoint()
	f.records[3].Value = f.records[3].Value[:10]
	err := f.log.Restore(t.Context(), f.findLatest(), f.replica)
	require.ErrorIs(t, err, errCorrupt)
	require.False(t, state.IsCorruption(err), "the runner would delete the local store")
	f.replica.Close()
	require.Zero(t, f.replica.GetPosition())

	f.saveCheckpoint()
	require.Equal(t, readShard(t, f.shard), f.restoreLatest())
}

func TestLaterFormatVersionIsRejected(t *testing.T) {
	f := newFixture(t)
	f.appendRecord(kafka.Record{Key: []byte{state.FormatVersion + 1}})
	_, err := f.log.FindLatest(t.Context())
	require.ErrorIs(t, err, varint.ErrNewerFormat)
}

func TestTrimInputKeepsRecentAndUncoveredRecords(t *testing.T) {
	f := newFixture(t)
	f.input.End = 49
	f.saveCheckpoint()
	f.input.End = 100
	for _, step := range []struct{ cutoff, expectedStart int64 }{{0, 0}, {20, 20}, {80, 50}} {
		require.NoError(t, f.log.TrimInput(t.Context(), f.findLatest(), time.Unix(step.cutoff, 0)))
		require.Equal(t, step.expectedStart, f.input.Start)
	}
}
