package retry_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/retry"
)

func TestWaitDoublesTheDelayUntilTheContextEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), 14*time.Second)
		defer cancel()
		backoff, startTime := retry.Backoff{Initial: time.Second, Max: 5 * time.Second}, time.Now()
		var attemptSeconds []int
		for backoff.Wait(ctx) == nil {
			attemptSeconds = append(attemptSeconds, int(time.Since(startTime).Seconds()))
		}
		require.Equal(t, []int{1, 3, 7, 12}, attemptSeconds)
		require.True(t, backoff.IsAtMax())
	})
}

func TestPermanentMarkerSurvivesWrapping(t *testing.T) {
	cause := errors.New("denied")
	err := fmt.Errorf("write: %w", retry.MarkPermanent(cause))
	require.True(t, retry.IsPermanent(err))
	require.ErrorIs(t, err, cause)
	require.False(t, retry.IsPermanent(cause))
}
