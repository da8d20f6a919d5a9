package kafka

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestBacklogInFewPartitionsIsFetchedWithoutDelay(t *testing.T) {
	var scheduler fetchScheduler
	positions := make([]position, 1000)
	large := fetchResponse{results: []FetchResult{{NextOffset: 1}}, compressedBytes: 1 << 20, decompressedBytes: 3 << 20}
	scheduler.planRequest(positions, defaultMaxWait)
	for range 3 {
		scheduler.recordResponse(&large)
		request, delay := scheduler.planRequest(positions, defaultMaxWait)
		require.Len(t, request.positions, minBacklogPartitions)
		require.Zero(t, request.maxWait+delay)

		scheduler.recordResponse(&fetchResponse{})
		request, delay = scheduler.planRequest(positions, defaultMaxWait)
		require.Len(t, request.positions, len(positions))
		require.Zero(t, delay)
		require.Equal(t, maxDecompressedBytes/3, request.maxPartitionBytes)
	}
}
