package embedded

import (
	"context"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAttachConnectsOnlyToASharedBroker(t *testing.T) {
	dataDirectory := t.TempDir()
	canceledCtx, cancel := context.WithCancel(t.Context())
	cancel()

	shared, err := Attach(t.Context(), dataDirectory, true)
	require.NoError(t, err)
	attached, err := Attach(t.Context(), dataDirectory, false)
	require.NoError(t, err)
	require.Equal(t, shared.Address, attached.Address)
	attached.Close()
	shared.Close()

	private, err := Attach(t.Context(), dataDirectory, false)
	require.NoError(t, err)
	_, err = Attach(canceledCtx, dataDirectory, true)
	require.ErrorIs(t, err, context.Canceled, "neither the private broker's address nor the stale one may be returned")
	go private.Close()
	successor, err := Attach(t.Context(), dataDirectory, true)
	require.NoError(t, err)
	defer successor.Close()
	require.NotNil(t, successor.cluster)
}
