package proxy

import (
	"cmp"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/violation"
)

const (
	// workerBacklogBytes is the backlog per worker above which a topic gets another worker.
	workerBacklogBytes = 1 << 20
	// queuedBatchBytes estimates the memory of a queuedBatch, excluding its buffer.
	queuedBatchBytes = 512
	// queueDrainTimeout is how long shutdown waits for the checks of slow topics.
	queueDrainTimeout = 5 * time.Second
)

// checkQueue buffers the acknowledged batches of topics in observe mode until they are checked.
//
// Each topic has its own queue and workers, and admits a batch while its usage is below the free capacity. Beyond that,
// it applies backpressure to its producers, unless it is slow: then the batch is counted as unchecked.
type checkQueue struct {
	gate       *Gate
	maxWorkers int
	// slowSemaphore limits the number of cores that all slow topics use.
	slowSemaphore chan struct{}
	workers       sync.WaitGroup
	// drainTimedOut makes slow topics skip the rest of their batches.
	drainTimedOut atomic.Bool

	mu sync.Mutex
	// stateChanged is signalled when a batch has been checked, or a topic becomes slow.
	stateChanged sync.Cond
	usedBytes    int
	// topics has only the topics with a queued or running batch.
	topics map[string]*topicQueue
}

type topicQueue struct {
	name   string
	isSlow atomic.Bool

	// The remaining fields are guarded by checkQueue.mu.
	batches []*queuedBatch
	// usedBytes includes the batches that are being checked.
	usedBytes   int
	workerCount int
	// excessTime is the time by which recent checks have exceeded their budget.
	excessTime time.Duration
	// costliestRule is the rule with the most loop iterations, or empty if it is unknown.
	costliestRule string
}

// queuedBatch owns a copy of the batch's bytes, so that the request's frame can be released immediately.
type queuedBatch struct {
	*partitionBatch
	buffer     *frame
	size       int
	enqueuedAt time.Time
}

func newCheckQueue(g *Gate) *checkQueue {
	coreCount := runtime.GOMAXPROCS(0)
	q := &checkQueue{
		gate: g, maxWorkers: coreCount, slowSemaphore: make(chan struct{}, max(1, coreCount/2)),
		topics: map[string]*topicQueue{},
	}
	q.stateChanged.L = &q.mu
	return q
}

// enqueue takes ownership of a completed batch, which a worker checks and reports.
func (q *checkQueue) enqueue(batch *partitionBatch) {
	q.mu.Lock()
	for !q.hasCapacity(batch.topic) {
		if t := q.topics[batch.topic]; t != nil && t.isSlow.Load() {
			q.mu.Unlock()
			q.countUnchecked(t, batch, 0)
			q.gate.reporter.addBatch(batch)
			return
		}
		q.stateChanged.Wait()
	}
	defer q.mu.Unlock()
	size := len(batch.original)
	b := &queuedBatch{batch, newFrame(size), getBufferSize(size) + queuedBatchBytes, time.Now()}
	copy(b.buffer.bytes, batch.original)
	batch.original, batch.records = b.buffer.bytes, nil

	t := q.topics[batch.topic]
	if t == nil {
		t = &topicQueue{name: batch.topic}
		q.topics[batch.topic] = t
	}
	t.batches = append(t.batches, b)
	t.usedBytes += b.size
	q.usedBytes += b.size
	if t.workerCount < q.maxWorkers && t.usedBytes > t.workerCount*workerBacklogBytes {
		t.workerCount++
		q.workers.Go(func() { q.runWorker(t) })
	}
}

func (q *checkQueue) hasCapacity(topic string) bool {
	freeBytes := q.gate.memory.queueBytes - q.usedBytes
	if t := q.topics[topic]; t != nil && t.usedBytes > 0 {
		return t.usedBytes < freeBytes
	}
	if freeBytes > 0 {
		return true
	}
	// If only slow topics occupy the queue, waiting would not free capacity soon.
	for _, t := range q.topics {
		if t.usedBytes > 0 && !t.isSlow.Load() {
			return false
		}
	}
	return true
}

// runWorker checks the batches of t until its queue is empty.
func (q *checkQueue) runWorker(t *topicQueue) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for len(t.batches) > 0 {
		b, excessTime := t.batches[0], t.excessTime
		t.batches[0], t.batches = nil, t.batches[1:]
		q.mu.Unlock()

		overrun := q.checkBatch(t, b, slowThreshold-excessTime)
		q.gate.reporter.addBatch(b.partitionBatch)
		b.buffer.release()

		q.mu.Lock()
		t.excessTime = min(max(t.excessTime+overrun, 0), 2*slowThreshold)
		t.isSlow.Store(t.excessTime > slowThreshold)
		t.usedBytes -= b.size
		q.usedBytes -= b.size
		q.stateChanged.Broadcast()
	}
	t.workerCount--
	if t.workerCount == 0 {
		delete(q.topics, t.name)
	}
}

// drain waits until every batch is reported. It must not be called concurrently with enqueue.
func (q *checkQueue) drain() {
	defer time.AfterFunc(queueDrainTimeout, func() { q.drainTimedOut.Store(true) }).Stop()
	q.workers.Wait()
}

// A topic is slow when its checks have exceeded their time budget by slowThreshold. The budget is about 50 times the
// cost of typical rules.
const (
	timeBudgetPerRecord = 20 * time.Microsecond
	timeBudgetPerByte   = 200 * time.Nanosecond
	slowThreshold       = time.Second
)

const (
	// slowTimeSlice is how long a slow topic's worker holds checkQueue.slowSemaphore.
	slowTimeSlice = 50 * time.Millisecond
	// maxSlowDelay is the time after its acknowledgement at which a slow topic's batch is skipped.
	maxSlowDelay = 30 * time.Second
)

// checkBatch sets b.results, and returns the time by which the checks exceeded their budget. If that reaches tolerance
// while they are running, the topic is marked as slow immediately.
func (q *checkQueue) checkBatch(t *topicQueue, b *queuedBatch, tolerance time.Duration) (overrun time.Duration) {
	if t.isSlow.Load() && q.isExpired(b) {
		q.countUnchecked(t, b.partitionBatch, 0)
		return 0
	}
	w, err := q.gate.openBatchForCheck(b.partitionBatch)
	defer w.release()
	if err != nil || len(w.records) == 0 {
		return 0
	}
	recordCount := len(w.records)
	sizeBytes := max(len(b.original), len(w.decompressed))
	recordBudget := timeBudgetPerRecord + timeBudgetPerByte*time.Duration(sizeBytes/recordCount)
	defer time.AfterFunc(tolerance+recordBudget*time.Duration(recordCount), func() { q.markSlow(t) }).Stop()

	index, start := 0, time.Now()
	for ; index < recordCount && !t.isSlow.Load(); index++ {
		q.gate.checkRecord(w, b.partitionBatch, index)
	}
	elapsed := time.Since(start)
	// A slow topic releases its workspace as soon as another topic waits for one.
	for index < recordCount && !q.isExpired(b) && q.gate.memory.workspaces.countWaiters() == 0 {
		q.slowSemaphore <- struct{}{}
		for start = time.Now(); index < recordCount && time.Since(start) < slowTimeSlice; index++ {
			q.gate.checkRecord(w, b.partitionBatch, index)
		}
		elapsed += time.Since(start)
		<-q.slowSemaphore
		q.setCostliestRule(t, w.checker.GetCostliestRule())
	}
	if index < recordCount {
		q.countUnchecked(t, b.partitionBatch, index)
	}
	return elapsed - recordBudget*time.Duration(index)
}

func (q *checkQueue) isExpired(b *queuedBatch) bool {
	return q.drainTimedOut.Load() || time.Since(b.enqueuedAt) > maxSlowDelay
}

func (q *checkQueue) markSlow(t *topicQueue) {
	q.mu.Lock()
	defer q.mu.Unlock()
	t.isSlow.Store(true)
	q.stateChanged.Broadcast()
}

func (q *checkQueue) setCostliestRule(t *topicQueue, rule string) {
	q.mu.Lock()
	defer q.mu.Unlock()
	t.costliestRule = cmp.Or(rule, t.costliestRule)
}

// countUnchecked adds the records from firstIndex on to batch.results as unchecked. Their owners are unknown, so the
// violation is attributed to the topic's team.
func (q *checkQueue) countUnchecked(t *topicQueue, batch *partitionBatch, firstIndex int) {
	message := "the record passed unchecked, because the topic's rules are too slow for its traffic"
	q.mu.Lock()
	if t.costliestRule != "" {
		message += "; the most loop steps are in " + t.costliestRule
	}
	q.mu.Unlock()
	header, _, _ := recordbatch.ReadBatch(batch.original) // The broker has validated the batch.
	key := groupKey{teamKey{batch.topic, batch.rules.Team}, "", violation.UncheckedRule}
	batch.results.getTeamCount(key.team)
	uncheckedCount := getRecordCount(&header) - int64(firstIndex)
	batch.results.addViolation(key, "", uncheckedCount, q.gate.reporter.getRemainingQuota, func() *sample {
		v := violation.Violation{Offset: int64(firstIndex), ClientID: batch.request.clientID, Message: message}
		return &sample{v, header.FirstTimeMillis}
	})
	q.gate.log.Warn("records pass unchecked, because a topic's rules are too slow", "topic", batch.topic)
}
