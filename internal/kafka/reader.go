package kafka

import (
	"context"
	"slices"
	"time"

	"tallygate/internal/retry"
)

// Reader consumes a set of partitions, and prefetches while its caller processes a response. It is for one goroutine.
type Reader struct {
	// PollWhenIdle keeps long polls short, for a caller that needs a recent FetchResult.HighWatermark.
	PollWhenIdle bool

	client  *Client
	offsets map[Partition]int64
	// expectedIdentities are verified after each fetch.
	expectedIdentities map[Partition]LogIdentity
	// fetchOrder rotates: a partition moves to the end when it has returned records or has no more.
	fetchOrder []Partition
	schedulers map[int]*fetchScheduler
	responses  chan fetchResponse
	// usePool is set by the first Recycle. polledBuffer holds the records of the last Poll.
	usePool      bool
	polledBuffer *fetchBuffer
	// assignmentTime is when a partition was last added, paused or resumed.
	assignmentTime time.Time
	// needsFetch is set if a partition may have no fetch in flight.
	needsFetch bool
	// firstFailureTime is zero while fetches succeed.
	firstFailureTime time.Time
}

func (c *Client) NewReader() *Reader {
	return &Reader{
		client: c, offsets: map[Partition]int64{}, expectedIdentities: map[Partition]LogIdentity{},
		schedulers: map[int]*fetchScheduler{}, responses: make(chan fetchResponse),
	}
}

// Seek sets the next offset of partition, and adds the partition if it is new. Offset -1 pauses it.
func (r *Reader) Seek(partition Partition, offset int64) {
	previousOffset, isAssigned := r.offsets[partition]
	if !isAssigned {
		r.fetchOrder = append(r.fetchOrder, partition)
	}
	if !isAssigned || previousOffset < 0 || offset < 0 {
		r.assignmentTime, r.needsFetch = time.Now(), r.needsFetch || offset >= 0
	}
	r.offsets[partition] = offset
}

// SetExpectedIdentity makes the fetches of partition fail with ErrLogChanged if its log has another identity.
func (r *Reader) SetExpectedIdentity(partition Partition, identity LogIdentity) {
	r.expectedIdentities[partition] = identity
}

// Poll returns at most one result per partition, or none after timeout. A result's Err is set only if it is
// permanent. ctx also bounds the prefetches, so every call must pass the same one.
func (r *Reader) Poll(ctx context.Context, timeout time.Duration) ([]FetchResult, error) {
	if r.needsFetch {
		r.startFetches(ctx)
	}
	var response fetchResponse
	r.polledBuffer = nil
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case <-time.After(timeout):
		return nil, nil
	case response = <-r.responses:
	}
	r.schedulers[response.brokerID].recordResponse(&response)
	r.polledBuffer = response.buffer
	var results []FetchResult
	isServed := map[Partition]bool{}
	for _, result := range response.results {
		isStale := r.offsets[result.Partition] != result.StartOffset // Seek was called during the fetch.
		if isStale || result.Err != nil && !isPermanent(result.Err) {
			continue
		}
		r.offsets[result.Partition] = result.NextOffset
		isServed[result.Partition] = result.NextOffset > result.StartOffset || result.NextOffset >= result.LastStableOffset
		results = append(results, result)
	}
	served := slices.DeleteFunc(slices.Clone(r.fetchOrder), func(p Partition) bool { return !isServed[p] })
	unserved := slices.DeleteFunc(r.fetchOrder, func(p Partition) bool { return isServed[p] })
	r.fetchOrder = append(unserved, served...)
	r.trackFailure(response.err)
	r.startFetches(ctx)
	return results, nil
}

// Recycle releases the memory of the last Poll's records, which the caller must no longer reference.
func (r *Reader) Recycle() {
	r.usePool = true
	if r.polledBuffer != nil {
		r.polledBuffer.recycle()
		r.polledBuffer = nil
	}
}

func (r *Reader) trackFailure(err error) {
	switch {
	case err == nil:
		r.firstFailureTime = time.Time{}
	case r.firstFailureTime.IsZero():
		r.firstFailureTime = time.Now()
	case time.Since(r.firstFailureTime) > 5*time.Second:
		r.client.logRetry("read from Kafka", err)
	}
}

// startFetches starts a fetch on each leader that has none in flight.
func (r *Reader) startFetches(ctx context.Context) {
	unpaused := slices.DeleteFunc(slices.Clone(r.fetchOrder), func(p Partition) bool { return r.offsets[p] < 0 })
	if len(unpaused) == 0 {
		return
	}
	partitionsByLeader, err := r.client.groupByLeader(ctx, unpaused)
	r.needsFetch = err != nil
	if err != nil && ctx.Err() == nil {
		r.trackFailure(err)
	}
	maxWait := defaultMaxWait
	if !r.PollWhenIdle && time.Since(r.assignmentTime) > stableAssignmentTime {
		maxWait = idleMaxWait
	}
	for brokerID, partitions := range partitionsByLeader {
		if r.schedulers[brokerID] == nil {
			r.schedulers[brokerID] = new(fetchScheduler)
		}
		scheduler := r.schedulers[brokerID]
		if scheduler.isInFlight {
			continue
		}
		positions := make([]position, len(partitions))
		for i, partition := range partitions {
			positions[i] = position{partition, r.offsets[partition]}
		}
		request, delay := scheduler.planRequest(positions, maxWait)
		request.brokerID, request.usePool = brokerID, r.usePool
		expected := map[Partition]LogIdentity{}
		for _, position := range request.positions {
			if identity, ok := r.expectedIdentities[position.Partition]; ok {
				expected[position.Partition] = identity
			}
		}
		go func() {
			_ = retry.Sleep(ctx, delay)
			select {
			case r.responses <- r.client.fetchAndVerify(ctx, request, expected):
			case <-ctx.Done():
			}
		}()
	}
}

func (c *Client) fetchAndVerify(ctx context.Context, request fetchRequest, expected map[Partition]LogIdentity) fetchResponse {
	requestCtx, cancel := context.WithTimeout(ctx, requestTimeout)
	defer cancel()
	response, hasProgress := c.fetch(requestCtx, request), false
	response.brokerID = request.brokerID
	if len(expected) > 0 && len(response.results) > 0 {
		c.verifyLogs(requestCtx, request.brokerID, expected, response.results)
	}
	for _, result := range response.results {
		hasProgress = hasProgress || result.NextOffset > result.StartOffset
		if result.Err != nil {
			response.err = result.Err
		}
	}
	if response.err != nil && !hasProgress {
		_ = retry.Sleep(ctx, 100*time.Millisecond) // A broker returns an error without waiting for maxWait.
	}
	return response
}

const (
	// A long poll also delays a partition that is assigned while it is in flight. So a Reader uses idleMaxWait only
	// after its partitions have been unchanged for stableAssignmentTime, and defaultMaxWait before that.
	defaultMaxWait       = 250 * time.Millisecond
	idleMaxWait          = 2 * time.Second
	stableAssignmentTime = 5 * time.Second
	// minFetchInterval applies unless there is a backlog, since a small fetch costs nearly as much as a large one.
	minFetchInterval = 80 * time.Millisecond
	// minBacklogPartitions is the fewest partitions that a request lists during a backlog, when the first few fill
	// the response.
	minBacklogPartitions = 32
)

// fetchScheduler sizes and times a Reader's fetches from one broker.
type fetchScheduler struct {
	isInFlight      bool
	lastRequestTime time.Time
	// isPartial is set if the last request omitted some partitions.
	isPartial bool
	// backlogCount is the number of partitions with records in the last response, or 0 if that response was small.
	backlogCount int
	// partitionBytes decompress to about maxDecompressedBytes, at the ratio of the last large response.
	partitionBytes int
}

func (s *fetchScheduler) recordResponse(response *fetchResponse) {
	s.isInFlight, s.backlogCount = false, 0
	compressedBytes := response.compressedBytes
	if compressedBytes < defaultPartitionBytes/2 {
		return
	}
	s.partitionBytes = maxDecompressedBytes * compressedBytes / max(compressedBytes, response.decompressedBytes)
	for i := range response.results {
		if response.results[i].NextOffset > response.results[i].StartOffset {
			s.backlogCount++
		}
	}
}

// planRequest returns the next request, for a prefix of positions, and the delay before sending it.
func (s *fetchScheduler) planRequest(positions []position, maxWait time.Duration) (fetchRequest, time.Duration) {
	request := fetchRequest{
		positions: positions, maxWait: maxWait, maxPartitionBytes: max(defaultPartitionBytes, s.partitionBytes),
	}
	var delay time.Duration
	if s.backlogCount == 0 && !s.isPartial {
		delay = max(minFetchInterval-time.Since(s.lastRequestTime), 0)
	}
	partitionLimit := max(minBacklogPartitions, 2*s.backlogCount)
	s.isPartial = s.backlogCount > 0 && len(positions) > partitionLimit
	if s.isPartial {
		request.positions, request.maxWait = positions[:partitionLimit], 0 // The omitted partitions may have records.
	}
	s.isInFlight, s.lastRequestTime = true, time.Now().Add(delay)
	return request, delay
}
