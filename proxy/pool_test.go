package proxy

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
)

// startAcquire returns a reservation whose pool is set once it is granted.
func startAcquire(t *testing.T, pool *memoryPool[string], owner string, size int) *reservation[string] {
	granted := new(reservation[string])
	go func() { *granted, _ = pool.acquire(owner, size, t.Context().Done()) }()
	synctest.Wait()
	return granted
}

func TestPoolReservesHeadroomForOtherOwners(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := newMemoryPool[string](1000)
		for range 20 {
			startAcquire(t, pool, "large", 100)
		}
		require.Equal(t, 800+100, pool.getUsedBytes(), "800 within the capacity, and one overflow")
		require.NotNil(t, startAcquire(t, pool, "other", 150).pool)
	})
}

func TestPoolServesSmallestWaiterFirstAndOldestWithOverflow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := newMemoryPool[string](1000)
		initial, overflow := startAcquire(t, pool, "a", 800), startAcquire(t, pool, "b", 5000)
		huge, medium, small := startAcquire(t, pool, "c", 5000), startAcquire(t, pool, "d", 600), startAcquire(t, pool,
			"e", 500)
		require.Equal(t, 3, pool.countWaiters())

		initial.release()
		synctest.Wait()
		require.NotNil(t, small.pool)
		require.Nil(t, medium.pool)

		overflow.release()
		synctest.Wait()
		require.NotNil(t, huge.pool)
		require.Nil(t, medium.pool)

		pool.releaseOwner("c")
		small.release()
		synctest.Wait()
		medium.release()
		require.Zero(t, pool.getUsedBytes())
		require.Empty(t, pool.listOwners())
	})
}

func TestCancelledAcquireLeavesNoWaiter(t *testing.T) {
	pool, cancel := newMemoryPool[string](10), make(chan struct{})
	close(cancel)
	_, ok := pool.acquire("a", 100, cancel)
	require.True(t, ok)
	_, ok = pool.acquire("b", 100, cancel)
	require.False(t, ok)
	require.Zero(t, pool.countWaiters())
}

func (p *memoryPool[Owner]) getUsedBytes() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.usedBytes + p.overflow.size
}
