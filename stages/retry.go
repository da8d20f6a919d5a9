package stages

import (
	"encoding/binary"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/varint"
)

// A failed record is produced to a delay topic that is co-partitioned with its input. One task consumes both, so it
// tracks all pending retries without locks: it scans its delay partitions at startup, and is their only producer.

const (
	retryHeaderKey     = "tallygate-retry"
	retryFormatVersion = 1
)

// Retry is a record of a delay topic.
type Retry struct {
	Key, Value []byte
	// AttemptCount is the number of failed attempts.
	AttemptCount int
	// OrderingKey identifies a side or a notification group; 0 means none. Its watermark must not exceed EventTime
	// until this retry completes. The processor chooses the unit of EventTime.
	OrderingKey uint64
	EventTime   int64
}

type pendingRetry struct {
	eventTime int64
	tier      int
}

// ScheduleRetry counts a failed attempt, and adds retry to the next delay topic. It returns false if
// Stage.RetryDelays is exhausted.
func (o *Output) ScheduleRetry(retry Retry) bool {
	retry.AttemptCount++
	if retry.AttemptCount > len(o.task.stage.RetryDelays) {
		return false
	}
	o.addToTier(retry.AttemptCount-1, retry)
	return true
}

// EnqueueBehindPending adds retry to the delay topic of the earliest pending retry with the same OrderingKey, without
// counting an attempt. It returns false if no such retry has an earlier EventTime.
func (o *Output) EnqueueBehindPending(retry Retry) bool {
	earliest, found := o.findEarliestPending(retry.OrderingKey)
	if !found || earliest.eventTime >= retry.EventTime {
		return false
	}
	o.addToTier(earliest.tier, retry)
	return true
}

// GetEarliestPendingTime returns the minimum EventTime of the pending retries that have orderingKey.
func (o *Output) GetEarliestPendingTime(orderingKey uint64) (eventTime int64, found bool) {
	earliest, found := o.findEarliestPending(orderingKey)
	return earliest.eventTime, found
}

func (o *Output) findEarliestPending(orderingKey uint64) (earliest pendingRetry, found bool) {
	earliest, found = o.earliestRetries[orderingKey]
	for i, tier := range o.task.tiers {
		if minima := tier.minima[orderingKey]; len(minima) > 0 && (!found || minima[0].eventTime < earliest.eventTime) {
			earliest, found = pendingRetry{minima[0].eventTime, i}, true
		}
	}
	return earliest, found
}

func (o *Output) addToTier(tier int, retry Retry) {
	header := []byte{retryFormatVersion, byte(retry.AttemptCount)}
	header = binary.AppendVarint(binary.AppendUvarint(header, retry.OrderingKey), retry.EventTime)
	o.Add(o.task.tiers[tier].Partition, kafka.Record{
		Key: retry.Key, Value: retry.Value, TimeMillis: o.now.UnixMilli(),
		Headers: []recordbatch.Header{{Key: retryHeaderKey, Value: header}},
	})
	earliest, found := o.earliestRetries[retry.OrderingKey]
	if retry.OrderingKey != 0 && (!found || retry.EventTime < earliest.eventTime) {
		if o.earliestRetries == nil {
			o.earliestRetries = map[uint64]pendingRetry{}
		}
		o.earliestRetries[retry.OrderingKey] = pendingRetry{retry.EventTime, tier}
	}
}

// decodeRetry accepts a record without a retry header, and gives it no OrderingKey.
func decodeRetry(record *kafka.Record) (Retry, error) {
	retry := Retry{Key: record.Key, Value: record.Value}
	for _, header := range record.Headers {
		if header.Key == retryHeaderKey {
			reader := varint.NewReader(header.Value)
			err := varint.CheckVersion("a delayed record", int(reader.ReadUint8()), retryFormatVersion)
			retry.AttemptCount = int(reader.ReadUint8())
			retry.OrderingKey, retry.EventTime = reader.ReadUvarint(), reader.ReadVarint()
			return retry, err
		}
	}
	return retry, nil
}

// delayTier is a task's partition of one delay topic.
type delayTier struct {
	fetchBuffer
	delay time.Duration
	// minima has a monotonic queue for each ordering key: event times and offsets both increase, so the head is the
	// minimum pending event time. It has at most one entry per batch of records, which bounds its memory.
	minima map[uint64][]batchMinimum
	// evictions has an entry for each insertion into minima, in offset order.
	evictions []eviction
}

type batchMinimum struct{ eventTime, lastOffset int64 }

type eviction struct {
	orderingKey uint64
	lastOffset  int64
}

// trackPending adds a batch of the tier's records to minima.
func (t *delayTier) trackPending(records []kafka.Record) error {
	minimumTimes := map[uint64]int64{}
	for i := range records {
		retry, err := decodeRetry(&records[i])
		if err != nil {
			return err
		}
		minimum, found := minimumTimes[retry.OrderingKey]
		if retry.OrderingKey != 0 && (!found || retry.EventTime < minimum) {
			minimumTimes[retry.OrderingKey] = retry.EventTime
		}
	}
	for orderingKey, eventTime := range minimumTimes {
		minima, lastOffset := t.minima[orderingKey], records[len(records)-1].Offset
		for len(minima) > 0 && minima[len(minima)-1].eventTime >= eventTime {
			minima = minima[:len(minima)-1]
		}
		t.minima[orderingKey] = append(minima, batchMinimum{eventTime, lastOffset})
		t.evictions = append(t.evictions, eviction{orderingKey, lastOffset})
	}
	return nil
}

// appendDueRetries consumes up to limit records whose delay has elapsed, and evicts consumed batches from minima.
func (t *delayTier) appendDueRetries(retries []Retry, now time.Time, limit int) ([]Retry, error) {
	count := 0
	for count < min(len(t.records), limit) && t.records[count].TimeMillis <= now.Add(-t.delay).UnixMilli() {
		count++
	}
	for _, record := range t.takeRecords(count) {
		retry, err := decodeRetry(&record)
		if err != nil {
			return nil, err
		}
		retries = append(retries, retry)
	}
	for ; len(t.evictions) > 0 && t.evictions[0].lastOffset < t.nextOffset; t.evictions = t.evictions[1:] {
		orderingKey := t.evictions[0].orderingKey
		if minima := t.minima[orderingKey]; len(minima) > 1 && minima[0].lastOffset < t.nextOffset {
			t.minima[orderingKey] = minima[1:]
		} else if len(minima) == 1 && minima[0].lastOffset < t.nextOffset {
			delete(t.minima, orderingKey)
		}
	}
	return retries, nil
}
