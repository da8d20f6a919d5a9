package logging_test

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/logging"
)

func TestWarningsAreLimitedPerMessageAndKeyAttribute(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var output strings.Builder
		log := logging.NewRateLimited(slog.New(slog.NewTextHandler(&output, nil)), time.Minute, "topic")
		for attempt := range 90 {
			log.With("attempt", attempt).Warn("write failed", "topic", "orders")
			log.Warn("write failed", "topic", "refunds")
			log.Error("disk full")
			time.Sleep(time.Second) // Advances the fake clock.
		}
		for text, expectedCount := range map[string]int{"orders": 2, "refunds": 2, "disk full": 90} {
			require.Equal(t, expectedCount, strings.Count(output.String(), text), text)
		}
	})
}
