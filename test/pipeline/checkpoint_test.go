//go:build real

package pipeline_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

func TestCheckpointsPreserveStateBeyondInputRetention(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	mapped, checkpoints := f.prefix+".mapped", f.prefix+".mapped.checkpoints"
	admin := kadm.NewClient(f.kafka.NewClient(t))
	getStartOffset := func(topic string) int64 {
		offsets, err := admin.ListStartOffsets(t.Context(), topic)
		require.NoError(t, err)
		return offsets[topic][0].Offset
	}

	// The topics have the settings of format version 1, and the input has one expired record, an empty frame.
	const day = 24 * time.Hour
	for _, topic := range []string{mapped, checkpoints} {
		f.kafka.CreateTopic(t, topic, 1, fmt.Sprint("retention.ms=", (30*day).Milliseconds()))
	}
	f.produce(&kgo.Record{Topic: mapped, Value: []byte("T\x01"), Timestamp: time.Now().Add(-31 * day)},
		&kgo.Record{Topic: mapped, Value: []byte("T\x01")})
	process := startWorkerWithOpenCase(f)
	servers.WaitUntil(t, "the deletion of the expired record", func() bool { return getStartOffset(mapped) == 1 })
	servers.WaitUntil(t, "unlimited broker retention", func() bool {
		return f.getTopicConfig(mapped, "retention.ms") == "-1" && f.getTopicConfig(checkpoints, "retention.ms") == "-1"
	})
	require.Zero(t, process.Stop(t))

	// An operator shortens both retentions, which makes checkpoints frequent.
	f.setTopicConfig(mapped, "retention.ms", "1500")
	f.setTopicConfig(checkpoints, "retention.ms", "3600000")
	servers.WaitUntil(t, "the shorter retention", func() bool {
		return f.getTopicConfig(checkpoints, "retention.ms") == "3600000"
	})
	inputEnd, checkpointEnd := f.getEndOffset(mapped), f.getEndOffset(checkpoints)
	process.restart(f)
	servers.WaitUntil(t, "the deletion of the first base", func() bool {
		return getStartOffset(checkpoints) >= checkpointEnd
	})
	servers.WaitUntil(t, "a delta", func() bool { return f.getEndOffset(checkpoints) >= getStartOffset(checkpoints)+4 })
	require.Equal(t, "-1", f.getTopicConfig(checkpoints, "retention.ms"))
	require.Equal(t, "1500", f.getTopicConfig(mapped, "retention.ms"))
	process.Kill()
	f.deleteRecordsBefore(mapped, inputEnd)

	process = f.startWorker()
	process.WaitForLog(t, "restoring a checkpoint")
	expectIntactState(f)
	require.NotContains(t, process.ReadLog(), "cannot delete")

	require.Zero(t, process.Stop(t))
	f.deleteRecordsBefore(checkpoints, f.getEndOffset(checkpoints))
	expectFatalError(t, f.startWorker("match"), "cannot be rebuilt: Kafka has deleted the records before offset")
}
