package proxy

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/violation"
	"tallygate/proxy/validate"
)

const (
	// enforceTimeout limits the gate's own Kafka requests for one produce request. It is below the default request
	// timeouts of clients.
	enforceTimeout = 10 * time.Second
	// cacheTTL applies to a client's write authorization and to a topic's configuration.
	cacheTTL = 10 * time.Second
)

// invalidBatch is a batch to which its topic's mode applies, because it has an invalid record or cannot be decoded.
type invalidBatch struct {
	*partitionBatch
	gate      *Gate
	produce   *produceRequest
	header    recordbatch.Batch
	invalid   []invalidRecord
	decodeErr error
}

// enforceRules applies each topic's mode to its batches, and reports whether it modified the request.
//
// After an error the connection is closed without a response. A synthetic retriable error would be unsafe, because
// librdkafka treats the success of a later batch as an acknowledgement of this one.
func (s *session) enforceRules(ctx context.Context, p *produceRequest) (changed bool, err error) {
	var quarantined []recordbatch.Record
	for _, batch := range p.batches {
		if batch.rules.Mode == config.Observe {
			continue
		}
		header, invalid, decodeErr := s.gate.validateBatch(batch)
		if len(invalid) == 0 && (decodeErr == nil || batch.rules.Mode == config.Mark) {
			continue
		}
		if !changed {
			var cancel context.CancelFunc
			ctx, cancel = context.WithTimeout(ctx, enforceTimeout)
			defer cancel()
		}
		changed = true
		p.reservation.add(len(invalid) * invalidRecordBytes)
		b := &invalidBatch{batch, s.gate, p, header, invalid, decodeErr}
		if batch.rules.Mode == config.Mark {
			b.markRecords(s.gate.getLimitsOrDefault(ctx, batch.topic))
			continue
		}
		originals, err := s.blockInvalidRecords(ctx, b)
		if err != nil {
			return false, err
		}
		quarantined = append(quarantined, originals...)
	}
	// The original records must be durable before the broker can acknowledge their markers.
	if err := s.gate.writeQuarantine(ctx, quarantined); err != nil {
		return false, fmt.Errorf("%w: writing to the quarantine topic: %w", errNotForwarded, err)
	}
	return changed, nil
}

// blockInvalidRecords applies the quarantine or reject mode to b, and returns the records to quarantine.
func (s *session) blockInvalidRecords(ctx context.Context, b *invalidBatch) ([]recordbatch.Record, error) {
	// The following requests use the gate's credentials, so the client's authorization is verified first.
	if isAuthorized, err := s.checkWriteAccess(b.produce, b.partitionBatch); err != nil || !isAuthorized {
		b.clearRecords(nil)
		return nil, err
	}
	reason, canQuarantine := "", b.decodeErr == nil
	if slices.ContainsFunc(b.invalid, func(r invalidRecord) bool { return r.sizeBytes > kafka.MaxRecordBytes }) {
		reason = fmt.Sprintf(" (a record over %d MiB cannot be quarantined)", kafka.MaxRecordBytes>>20)
		canQuarantine = false
	}
	if b.rules.Mode == config.Quarantine && canQuarantine {
		limits, err := s.gate.getLimits(ctx, b.topic)
		if err != nil {
			return nil, fmt.Errorf("%w: reading cleanup.policy, which needs DescribeConfigs on topic %s: %w",
				errNotForwarded, b.topic, err)
		}
		if limits.Compacted {
			reason = " (a compacted topic cannot quarantine, since a marker would replace the key's value)"
		} else if quarantined, ok := b.replaceWithMarkers(limits); ok {
			return quarantined, nil
		} else {
			reason = fmt.Sprintf(" (with quarantine markers it would exceed the topic's max.message.bytes of %d)",
				limits.MaxBatchBytes)
		}
	}
	if b.produce.isAcksZero && canQuarantine {
		return b.removeRecords(), nil // With acks=0, a rejection would silently lose the batch.
	}

	isDuplicate, err := b.isDuplicate(ctx)
	if err != nil {
		return nil, fmt.Errorf("%w: describing producers, which needs Read on topic %s: %w", errNotForwarded, b.topic, err)
	}
	if !isDuplicate {
		b.action = violation.ActionRejected
		b.clearRecords(b.newRejection(reason))
	}
	return nil, nil
}

func (batch *partitionBatch) clearRecords(r *rejection) {
	*batch.records, batch.isCleared, batch.rejection, batch.rewrite = []byte{}, true, r, nil
}

// checkWriteAccess reports whether the client is authorized to write to the topic of batch. It sends a produce
// request without records on the client's broker connection.
func (s *session) checkWriteAccess(p *produceRequest, batch *partitionBatch) (bool, error) {
	if time.Since(s.authorizedTimes[batch.topic]) < cacheTTL {
		return true, nil
	}
	probe := *p.body.(*kmsg.ProduceRequest)
	probe.Acks = 1
	partitions := []kmsg.ProduceRequestTopicPartition{{Partition: batch.partition, Records: []byte{}}}
	probe.Topics = []kmsg.ProduceRequestTopic{{Topic: batch.topic, Partitions: partitions}}
	f := p.copyWithBody(p.bodyOffset, &probe)
	defer f.release()
	response, err := s.sendAndWait(f, &exchange{body: &probe, correlationID: p.correlationID, discardsResponse: true})
	if err != nil {
		return false, err
	}
	for _, t := range response.(*kmsg.ProduceResponse).Topics {
		if len(t.Partitions) == 1 && isMissingRecordsError(t.Partitions[0].ErrorCode) {
			s.authorizedTimes[batch.topic] = time.Now()
			return true, nil
		}
	}
	return false, nil
}

// writeQuarantine produces to the quarantine topic, which it creates on first use.
func (g *Gate) writeQuarantine(ctx context.Context, quarantined []recordbatch.Record) error {
	if len(quarantined) == 0 {
		return nil
	}
	topic := g.client.Topics.Quarantine
	if err := g.client.EnsureTopics(ctx, topic); err != nil {
		return err
	}
	return g.client.Produce(ctx, kafka.Outbox{topic.Partition(0): quarantined})
}

// isDuplicate reports whether b is a retry of a batch that the broker has already appended, under previous rules.
// Such a retry must be forwarded, so that the broker acknowledges it. After a rejection, the application would resend
// stored records, and a client that reuses the sequence numbers would have its next batch dropped as a duplicate.
func (b *invalidBatch) isDuplicate(ctx context.Context) (bool, error) {
	if b.header.ProducerID < 0 || b.header.RecordCount == 0 {
		return false, nil
	}
	partition := kafka.Partition{Topic: b.topic, Index: b.partition}
	lastSequence, isKnown, err := b.gate.client.GetLastSequence(ctx, partition, b.header.ProducerID, b.header.ProducerEpoch)
	const maxSequence = 1<<31 - 1 // Sequence numbers wrap around to 0.
	return isKnown && (lastSequence-b.header.FirstSequence)&maxSequence < maxSequence/2, err
}

const (
	// maxRecordMessageCount limits the records of a rejected batch that get an individual error message.
	maxRecordMessageCount = 100
	maxRecordMessageBytes = 2000
)

// rejection is the error that a producer receives for a rejected batch.
type rejection struct {
	message string
	// records is sorted by offset and has no duplicates, which librdkafka requires.
	records []kmsg.ProduceResponseTopicPartitionErrorRecord
}

func (b *invalidBatch) newRejection(reason string) *rejection {
	if b.decodeErr != nil {
		return &rejection{message: "tallygate cannot check this batch: " + b.decodeErr.Error()}
	}
	r := &rejection{message: fmt.Sprintf("tallygate rejected the batch%s: %d bad, the first is record %d: %s",
		reason, len(b.invalid), b.invalid[0].index, formatFailures(b.invalid[0]))}
	for i, record := range b.invalid {
		recordError := kmsg.ProduceResponseTopicPartitionErrorRecord{RelativeOffset: int32(record.index)}
		if i < maxRecordMessageCount {
			recordError.ErrorMessage = new("tallygate rejected the record" + reason + ": " + formatFailures(record))
		}
		r.records = append(r.records, recordError)
	}
	return r
}

func formatFailures(record invalidRecord) string {
	return validate.TruncateText(violation.JoinMessages(record.failures), maxRecordMessageBytes)
}

// optionalLimitsTimeout limits the lookup of getLimitsOrDefault.
const optionalLimitsTimeout = time.Second

// topicLimitsEntry caches a topic's limits for cacheTTL.
type topicLimitsEntry struct {
	limits    kafka.WriteLimits
	isFailure bool
	expiresAt time.Time
}

func (g *Gate) findCachedLimits(topic string) (topicLimitsEntry, bool) {
	value, _ := g.topicLimits.Load(topic)
	entry, _ := value.(topicLimitsEntry)
	return entry, time.Now().Before(entry.expiresAt)
}

// getLimits retries a cached failure.
func (g *Gate) getLimits(ctx context.Context, topic string) (kafka.WriteLimits, error) {
	if entry, ok := g.findCachedLimits(topic); ok && !entry.isFailure {
		return entry.limits, nil
	}
	limits, err := g.client.GetWriteLimits(ctx, topic)
	g.topicLimits.Store(topic, topicLimitsEntry{limits, err != nil, time.Now().Add(cacheTTL)})
	return limits, err
}

// getLimitsOrDefault returns zero limits if the lookup fails, or if a failure is cached.
func (g *Gate) getLimitsOrDefault(ctx context.Context, topic string) kafka.WriteLimits {
	if entry, ok := g.findCachedLimits(topic); ok {
		return entry.limits
	}
	ctx, cancel := context.WithTimeout(ctx, optionalLimitsTimeout)
	defer cancel()
	limits, err := g.getLimits(ctx, topic)
	if err != nil {
		g.log.Warn("cannot read max.message.bytes; marked batches that exceed it will be resent",
			"topic", topic, "error", err)
	}
	return limits
}

func (g *Gate) deleteExpiredLimits() {
	for topic := range g.topicLimits.Range {
		if _, ok := g.findCachedLimits(topic.(string)); !ok {
			g.topicLimits.Delete(topic)
		}
	}
}
