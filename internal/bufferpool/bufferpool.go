// Package bufferpool reuses large buffers between tasks. A process has many tasks, of which few run at a time, so a
// pool needs less memory than a buffer per task, and creates no garbage.
package bufferpool

import (
	"slices"
	"sync"
	"time"
)

const trimInterval = time.Second

// Pool is a stack that drops the values that were idle for a trimInterval. The zero value is ready to use. sync.Pool
// drops them after two garbage collections, which during a backlog is sooner than their next use.
type Pool[T any] struct {
	mu     sync.Mutex
	values []T
	// idleCount is the length of the prefix of values that has not been used since the last trim.
	idleCount       int
	isTrimScheduled bool
}

// Get returns the zero value if the pool is empty.
func (p *Pool[T]) Get() (value T) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if lastIndex := len(p.values) - 1; lastIndex >= 0 {
		value = p.values[lastIndex]
		p.values, p.idleCount = slices.Delete(p.values, lastIndex, lastIndex+1), min(p.idleCount, lastIndex)
	}
	return value
}

// Put adds value, which the caller must no longer reference.
func (p *Pool[T]) Put(value T) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.values = append(p.values, value)
	if !p.isTrimScheduled {
		p.scheduleTrim()
	}
}

func (p *Pool[T]) trimIdleValues() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.values = slices.Delete(p.values, 0, p.idleCount)
	p.idleCount, p.isTrimScheduled = len(p.values), false
	if len(p.values) > 0 {
		p.scheduleTrim()
	}
}

// scheduleTrim aligns the timer to a multiple of trimInterval, when an idle process wakes up anyway.
func (p *Pool[T]) scheduleTrim() {
	p.isTrimScheduled = true
	time.AfterFunc(time.Until(time.Now().Add(trimInterval*3/2).Truncate(trimInterval)), p.trimIdleValues)
}

// Slices is a pool of empty slices.
type Slices[T any] struct{ Pool[[]T] }

// Put clears slice, so that it retains no pointers, and adds it to the pool.
func (s *Slices[T]) Put(slice []T) {
	clear(slice)
	if cap(slice) > 0 {
		s.Pool.Put(slice[:0])
	}
}

// Append is append, except that it takes a nil slice from the pool and doubles the capacity of a full one.
func (s *Slices[T]) Append(slice []T, values ...T) []T {
	if slice == nil {
		slice = s.Get()
	}
	if cap(slice)-len(slice) < len(values) {
		slice = slices.Grow(slice, max(len(slice), len(values)))
	}
	return append(slice, values...)
}
