package api

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestRequestTimesOutAfterTwoMinutes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		blockingRoute := route{handler: handleCall(func(ctx context.Context) (any, error) {
			<-ctx.Done()
			return nil, ctx.Err()
		})}
		response, startTime := httptest.NewRecorder(), time.Now()
		blockingRoute.serveRequest(response, httptest.NewRequestWithContext(t.Context(), http.MethodGet, "/", http.NoBody))
		require.Equal(t, 2*time.Minute, time.Since(startTime))
		require.Equal(t, http.StatusServiceUnavailable, response.Code)
		require.Contains(t, response.Body.String(), "the request timed out after 2m0s")
	})
}
