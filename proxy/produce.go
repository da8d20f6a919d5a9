package proxy

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/config"
	"tallygate/internal/violation"
	"tallygate/proxy/validate"
)

// produceRequest is a produce request in which at least one topic has rules.
type produceRequest struct {
	request
	batches batchMap
	// isAcksZero is set if the client sent acks=0, and so expects no response.
	isAcksZero     bool
	hasBrokerError bool
	// resendDone is non-nil if a batch has a fallback encoding; see resendOversizedBatches.
	resendDone chan struct{}
	// pendingWrite delays the release of the frame until the write to the broker has returned.
	pendingWrite sync.WaitGroup
}

// requestInfo is shared by the batches of a request, and outlives its frame.
type requestInfo struct {
	clientID string
	// decompressedBytes is the total for the batches that have been decoded.
	decompressedBytes atomic.Int64
}

const (
	maxClientIDBytes = 200
	// elementBytes estimates the memory of one decoded topic or partition of a request, with its partitionBatch.
	elementBytes = 512
)

type topicPartition struct {
	topic     string
	partition int32
}

type batchMap = map[topicPartition]*partitionBatch

// partitionBatch is the record batch for one partition of a produceRequest.
type partitionBatch struct {
	topicPartition
	rules   *validate.Topic
	request *requestInfo
	// original is the batch as the client sent it.
	original []byte
	// records points into the decoded request, so assigning to it changes what is forwarded.
	records *[]byte
	// rewrite is non-nil if the gate has re-encoded the batch.
	rewrite *batchRewrite
	results batchStats
	action  string
	// isCleared is set if the partition is forwarded without records. The broker then only checks the client's
	// authorization, and its response preserves the order of the connection's responses.
	isCleared bool
	// rejection, if non-nil, replaces the broker's error for the missing records.
	rejection *rejection
	// hasRemovedRecords is set if the invalid records were removed, and so have no offset.
	hasRemovedRecords bool
	// isCompleted is set when the broker has appended the batch, or the gate has rejected it.
	isCompleted bool
	baseOffset  int64
}

func (s *session) relayProduce(ctx context.Context, r request) error {
	elementCount, err := countElements(r)
	if err != nil {
		return err
	}
	r.reservation.add(elementCount * elementBytes)
	if err := r.decodeBody(); err != nil {
		return err
	}
	body := r.body.(*kmsg.ProduceRequest)
	batches, err := collectBatches(body, r.clientID, s.gate.rules.Load())
	if err != nil {
		return err
	}
	if len(batches) == 0 {
		defer r.release()
		if body.Acks == 0 {
			if err = s.waitForResend(); err == nil {
				_, err = s.broker.Write(r.bytes)
			}
			return err
		}
		return s.sendRequest(r.frame, r.newExchange())
	}

	p := &produceRequest{request: r, batches: batches, isAcksZero: body.Acks == 0}
	changed, err := s.enforceRules(ctx, p)
	if err != nil {
		return err
	}
	if p.isAcksZero {
		// The gate needs a response, for the offsets and for the result of the client's authorization.
		body.Acks, changed = 1, true
	}
	forwarded := r.frame
	if changed {
		forwarded = r.copyWithBody(r.bodyOffset, body)
		defer forwarded.release()
		r.reservation.add(2 * len(forwarded.bytes)) // This covers the copy and the re-encoded batches.
	}
	e := r.newExchange()
	e.produce, e.discardsResponse = p, p.isAcksZero
	p.pendingWrite.Add(1)
	defer p.pendingWrite.Done()
	err = s.sendRequest(forwarded, e)
	if errors.Is(err, errDraining) {
		p.release()
	}
	return err
}

func collectBatches(body *kmsg.ProduceRequest, clientID []byte, rules *validate.Rules) (batches batchMap, err error) {
	var info *requestInfo
	for _, t := range body.Topics {
		topic := rules.FindTopic(t.Topic)
		if topic == nil {
			continue
		}
		if batches == nil {
			batches = batchMap{}
			info = &requestInfo{clientID: validate.TruncateText(clientID, maxClientIDBytes)}
		}
		for i := range t.Partitions {
			key := topicPartition{t.Topic, t.Partitions[i].Partition}
			if batches[key] != nil {
				return nil, fmt.Errorf("%w: a produce request has partition %d of topic %.250q twice", errMalformed,
					key.partition, key.topic)
			}
			records := &t.Partitions[i].Records
			batches[key] = &partitionBatch{
				topicPartition: key, rules: topic, request: info, original: *records, records: records,
				action: violation.ActionPassed,
			}
		}
	}
	return batches, nil
}

// applyResponse stores the broker's result in each batch, and writes the gate's rejections into response.
func (p *produceRequest) applyResponse(response *kmsg.ProduceResponse) (changed bool, err error) {
	for _, t := range response.Topics {
		for i := range t.Partitions {
			result := &t.Partitions[i]
			batch := p.batches[topicPartition{t.Topic, result.Partition}]
			switch {
			case batch == nil || !batch.isCleared:
				p.hasBrokerError = p.hasBrokerError || result.ErrorCode != 0
			case !isMissingRecordsError(result.ErrorCode):
				p.hasBrokerError = true
				continue
			case batch.rejection == nil:
				return false, fmt.Errorf("%w: the client's authorization for topic %s changed during the request",
					errNotForwarded, batch.topic)
			default:
				result.ErrorCode, result.BaseOffset = kerr.InvalidRecord.Code, -1
				result.ErrorMessage, result.ErrorRecords = &batch.rejection.message, batch.rejection.records
				changed = true
			}
			if batch != nil && (batch.isCleared || result.ErrorCode == 0) {
				batch.isCompleted, batch.baseOffset = true, result.BaseOffset
			}
		}
	}
	return changed, nil
}

// isMissingRecordsError reports whether code is a broker's error for a partition without records. It implies that the
// authorization and the partition, which the broker checks first, are valid.
func isMissingRecordsError(code int16) bool {
	return code == kerr.InvalidRecord.Code || code == kerr.CorruptMessage.Code
}

// completeProduce reports the completed batches and releases p. A batch that the broker rejected is not reported,
// because it is either retried or unauthorized.
func (s *session) completeProduce(p *produceRequest) {
	for _, batch := range p.batches {
		if !batch.isCompleted {
			continue
		}
		if batch.rules.Mode == config.Observe {
			s.gate.queue.enqueue(batch)
		} else {
			s.gate.reporter.addBatch(batch)
		}
	}
	if p.isAcksZero && p.hasBrokerError {
		s.drain() // A broker does the same: with acks=0, only a disconnect makes the client refresh its metadata.
	}
	p.pendingWrite.Wait()
	p.release()
}

// maxElementCount limits the total number of topics, partitions and tagged fields in one produce request.
const maxElementCount = 100_000

// countElements scans a produce request without allocating. It guards kmsg, which allocates about 20 times an element's
// encoded size, against requests from unauthenticated clients.
func countElements(r request) (int, error) {
	counter := elementCounter{Src: r.bytes[r.bodyOffset:], isFlexible: r.body.IsFlexible()}
	if r.body.GetVersion() >= 3 {
		counter.skipString() // transactional id
	}
	counter.Span(2 + 4) // acks, timeout
	for topics := counter.readLength(); counter.nextElement(&topics); counter.skipTags() {
		counter.skipString()
		for partitions := counter.readLength(); counter.nextElement(&partitions); counter.skipTags() {
			counter.Int32()
			counter.Span(counter.readLength())
		}
	}
	counter.skipTags()
	if counter.elementCount > maxElementCount {
		return 0, fmt.Errorf("%w: a produce request has more than %d topics and partitions", errMalformed, maxElementCount)
	}
	return counter.elementCount, nil // kmsg reports any other decoding error.
}

type elementCounter struct {
	kbin.Reader
	isFlexible   bool
	elementCount int
}

// nextElement decrements remainingCount and counts an element. It returns false at the end of the array or of the scan.
func (s *elementCounter) nextElement(remainingCount *int) bool {
	if *remainingCount <= 0 || !s.Ok() || s.elementCount > maxElementCount {
		return false
	}
	*remainingCount--
	s.elementCount++
	return true
}

// readLength reads the length of an array or a byte array. It returns 0 for null.
func (s *elementCounter) readLength() int {
	if s.isFlexible {
		return max(0, int(s.Uvarint())-1)
	}
	return max(0, int(s.Int32()))
}

func (s *elementCounter) skipString() {
	if s.isFlexible {
		s.Span(s.readLength())
	} else {
		s.Span(max(0, int(s.Int16())))
	}
}

func (s *elementCounter) skipTags() {
	if !s.isFlexible {
		return
	}
	for tags := int(s.Uvarint()); s.nextElement(&tags); {
		s.Uvarint()
		s.Span(int(s.Uvarint()))
	}
}
