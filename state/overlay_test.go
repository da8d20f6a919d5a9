package state

import (
	"testing"

	"github.com/stretchr/testify/require"
)

func TestOverlayReadsItsOwnWrites(t *testing.T) {
	shard := openShard(t, 0)
	for _, key := range []string{"k/deleted", "k/replaced", "k/unchanged", "other"} {
		shard.Set([]byte(key), []byte("old"))
	}
	require.NoError(t, shard.Commit())
	overlay := NewOverlay(shard)
	overlay.Delete("k/deleted")
	overlay.Set("k/replaced", []byte("new"))
	overlay.Set("k/added", []byte("new"))
	overlay.Set("unrelated", []byte("new"))
	requireContents := func() {
		require.Equal(t, []string{"k/added", "k/replaced", "k/unchanged"}, overlay.ListKeys("k/"))
		require.Nil(t, overlay.Get("k/deleted"))
		require.Equal(t, "new", string(overlay.Get("k/replaced")))
		require.Equal(t, "old", string(overlay.Get("k/unchanged")))
	}
	requireContents()
	require.Equal(t, "old", string(shard.Get([]byte("k/replaced"))))

	overlay.Flush()
	require.NoError(t, shard.Commit())
	requireContents()
	require.Equal(t, "new", string(shard.Get([]byte("k/replaced"))))
}
