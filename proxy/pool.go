package proxy

import (
	"maps"
	"slices"
	"sync"
)

// headroomDivisor makes each owner leave at least 1/headroomDivisor of its usage free, so that owners with large
// reservations cannot starve those with small ones.
const headroomDivisor = 8

// memoryPool is a weighted semaphore of bytes that is fair between owners.
//
// Waiters are granted in ascending order of their size plus their owner's usage. One overflow reservation at a time
// may exceed the capacity. It is granted to the oldest waiter, so every size is eventually granted.
type memoryPool[Owner comparable] struct {
	capacity int
	// onGrant, if set, is called before an owner of a new reservation appears in listOwners.
	onGrant func(Owner)

	mu               sync.Mutex
	usedBytes        int
	usedBytesByOwner map[Owner]int
	// overflow is not included in usedBytes. Its pool is nil if there is no overflow reservation.
	overflow reservation[Owner]
	// waiters are in order of arrival.
	waiters []*waiter[Owner]
}

// reservation is a share of a memoryPool. Releasing the zero value does nothing.
type reservation[Owner comparable] struct {
	pool       *memoryPool[Owner]
	owner      Owner
	size       int
	isOverflow bool
}

type waiter[Owner comparable] struct {
	reservation[Owner]
	granted chan struct{}
}

func newMemoryPool[Owner comparable](capacity int) *memoryPool[Owner] {
	return &memoryPool[Owner]{capacity: capacity, usedBytesByOwner: map[Owner]int{}}
}

// acquire waits for size bytes. It returns false if cancel is closed first.
func (p *memoryPool[Owner]) acquire(owner Owner, size int, cancel <-chan struct{}) (reservation[Owner], bool) {
	r := reservation[Owner]{pool: p, owner: owner, size: size}
	p.mu.Lock()
	if p.canReserve(&r) || p.overflow.pool == nil {
		p.grant(&r)
		p.mu.Unlock()
		return r, true
	}
	w := &waiter[Owner]{r, make(chan struct{})}
	p.waiters = append(p.waiters, w)
	p.mu.Unlock()

	select {
	case <-w.granted:
		return w.reservation, true
	case <-cancel:
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if i := slices.Index(p.waiters, w); i >= 0 {
		p.waiters = slices.Delete(p.waiters, i, i+1)
		return reservation[Owner]{}, false
	}
	return w.reservation, true
}

func (p *memoryPool[Owner]) canReserve(r *reservation[Owner]) bool {
	freeBytes := p.capacity - p.usedBytes - r.size
	return freeBytes >= 0 && freeBytes >= (p.usedBytesByOwner[r.owner]+r.size)/headroomDivisor
}

// grant adds r to usedBytes if canReserve allows it, and otherwise makes it the overflow reservation.
func (p *memoryPool[Owner]) grant(r *reservation[Owner]) {
	if p.onGrant != nil {
		p.onGrant(r.owner)
	}
	if p.canReserve(r) {
		p.addUsage(r.owner, r.size)
	} else {
		r.isOverflow = true
		p.overflow = *r
	}
}

func (p *memoryPool[Owner]) addUsage(owner Owner, size int) {
	p.usedBytes += size
	if ownerBytes := p.usedBytesByOwner[owner] + size; ownerBytes > 0 {
		p.usedBytesByOwner[owner] = ownerBytes
	} else {
		delete(p.usedBytesByOwner, owner)
	}
}

func (p *memoryPool[Owner]) grantWaiters() {
	for len(p.waiters) > 0 {
		next, smallest := -1, 0
		for i, w := range p.waiters {
			if !p.canReserve(&w.reservation) {
				continue
			}
			if total := p.usedBytesByOwner[w.owner] + w.size; next < 0 || total < smallest {
				next, smallest = i, total
			}
		}
		if next < 0 && p.overflow.pool != nil {
			return
		}
		next = max(next, 0)
		p.grant(&p.waiters[next].reservation)
		close(p.waiters[next].granted)
		p.waiters = slices.Delete(p.waiters, next, next+1)
	}
}

// add resizes the reservation by size bytes without blocking, for memory whose size is known only after allocation.
// Usage above the capacity delays later reservations.
func (r *reservation[Owner]) add(size int) {
	if r.pool == nil || r.isOverflow {
		return
	}
	r.pool.mu.Lock()
	defer r.pool.mu.Unlock()
	r.size += size
	r.pool.addUsage(r.owner, size)
	if size < 0 {
		r.pool.grantWaiters()
	}
}

func (r *reservation[Owner]) release() {
	if r.isOverflow {
		r.pool.mu.Lock()
		r.pool.overflow = reservation[Owner]{}
		r.pool.grantWaiters()
		r.pool.mu.Unlock()
	} else {
		r.add(-r.size)
	}
	*r = reservation[Owner]{}
}

// releaseOwner releases all reservations of an owner, which must not use them again.
func (p *memoryPool[Owner]) releaseOwner(owner Owner) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.addUsage(owner, -p.usedBytesByOwner[owner])
	if p.overflow.owner == owner {
		p.overflow = reservation[Owner]{}
	}
	p.grantWaiters()
}

func (p *memoryPool[Owner]) countWaiters() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return len(p.waiters)
}

// listOwners returns the owners that have a reservation. The owner of the overflow can appear twice.
func (p *memoryPool[Owner]) listOwners() []Owner {
	p.mu.Lock()
	defer p.mu.Unlock()
	owners := slices.Collect(maps.Keys(p.usedBytesByOwner))
	if p.overflow.pool != nil {
		owners = append(owners, p.overflow.owner)
	}
	return owners
}
