package mysql

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/ingest/mysql/binlog"
)

func TestEventQueuePreservesOrderAndBoundsSize(t *testing.T) {
	const eventCount, maxEventBytes = 20_000, maxQueueBytes / 4
	queue, raw, random := newEventQueue(), make([]byte, maxEventBytes), rand.New(rand.NewPCG(1, 1))
	go func() {
		for i := range uint64(eventCount) {
			assert.NoError(t, queue.push(t.Context(), binlog.Event{Offset: i, Raw: raw[:random.IntN(maxEventBytes)]}))
		}
	}()
	for nextOffset := uint64(0); nextOffset < eventCount; {
		<-queue.notEmpty
		sizeBytes := 0
		for _, event := range queue.drain() {
			require.Equal(t, nextOffset, event.Offset)
			nextOffset, sizeBytes = nextOffset+1, sizeBytes+len(event.Raw)
		}
		require.Less(t, sizeBytes, maxQueueBytes+maxEventBytes)
	}
}
