package bufferpool

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestPoolDropsIdleValues(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var pool Pool[string]
		pool.Put("idle")
		pool.Put("busy")
		for range 10 {
			time.Sleep(trimInterval / 3)
			require.Equal(t, "busy", pool.Get())
			pool.Put("busy")
		}
		require.Equal(t, []string{"busy", ""}, []string{pool.Get(), pool.Get()})
		pool.Put("last")
		time.Sleep(3 * trimInterval)
		require.Empty(t, pool.Get())
	})
}

func TestSlicesReusesCapacity(t *testing.T) {
	var pool Slices[string]
	first := pool.Append(nil, "a", "b")
	pool.Put(first)
	require.Equal(t, []string{"c"}, pool.Append(nil, "c"))
	require.Equal(t, []string{"c", ""}, first)
}
