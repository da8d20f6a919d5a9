package proxy

import (
	"encoding/binary"
	"fmt"
	"io"
	"math"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// decodedResponseFactor estimates the memory for rewriting a response, as a multiple of its size.
const decodedResponseFactor = 4

func (s *session) relayResponses() error {
	for {
		size, err := peekFrameSize(s.brokerReader, math.MaxInt32)
		if err != nil {
			return err
		}
		s.lastProgress.setNow()
		select {
		case e := <-s.exchanges:
			if err := s.relayResponse(size, e); err != nil {
				return err
			}
			s.updateState(func() { s.addInFlight(e, -1) })
		default:
			return fmt.Errorf("%w: a response of %d bytes arrived with no request in flight", errMalformed, size)
		}
	}
}

func (e *exchange) needsDecoding() bool {
	return e.produce != nil || e.responseChannel != nil || e.body != nil && needsRewriting(e.body)
}

// readResponse reads all size bytes of the response to e if it needs decoding, and otherwise its first chunk.
func (s *session) readResponse(size int, e *exchange) (f *frame, err error) {
	if size <= streamChunkBytes || !e.needsDecoding() {
		f, err = readFrameStart(s.brokerReader, size)
	} else if f, err = s.reserveFrame(s.gate.memory.responses, size, decodedResponseFactor*size); err == nil {
		err = readFully(s.brokerReader, f.bytes)
	}
	if err == nil && e.body != nil &&
		(size < responseHeaderBytes || binary.BigEndian.Uint32(f.bytes[sizeFieldBytes:]) != e.correlationID) {
		err = fmt.Errorf("%w: the response does not have the expected correlation ID %d", errMalformed, e.correlationID)
	}
	return f, err
}

func (s *session) relayResponse(size int, e *exchange) error {
	f, err := s.readResponse(size, e)
	if err != nil {
		return err
	}
	defer f.release()
	if !e.needsDecoding() {
		return s.writeResponse(f, e)
	}

	response, bodyOffset, err := decodeResponse(f, e.body)
	if err != nil {
		return err
	}
	changed := false
	if e.produce != nil {
		resent, err := s.resendOversizedBatches(e, response.(*kmsg.ProduceResponse))
		if err != nil {
			return err
		}
		hasRejection, err := e.produce.applyResponse(response.(*kmsg.ProduceResponse))
		if err != nil {
			return err
		}
		changed = resent || hasRejection
		// This is deferred so that the response is written before a full check queue can block.
		defer s.completeProduce(e.produce)
	}
	if rewriteResponse(response, s.gate.brokers.advertiseBroker) || changed {
		f = f.copyWithBody(bodyOffset, response)
		defer f.release()
	}
	err = s.writeResponse(f, e)
	if e.responseChannel != nil {
		e.responseChannel <- response
	}
	return err
}

// writeResponse streams f to the client. It fails only if the remainder of f cannot be read from the broker.
func (s *session) writeResponse(f *frame, e *exchange) error {
	if e.discardsResponse {
		return nil
	}
	s.writeStarted.setNow()
	defer s.writeStarted.unset()
	return streamResponse(&frameStream{frame: f, source: s.brokerReader, destination: clientWriter{s}}, e.body)
}

// clientWriter ignores write errors: after a client disconnects, the session must still count its in-flight batches.
type clientWriter struct{ session *session }

func (w clientWriter) Write(data []byte) (int, error) {
	if _, err := w.session.client.Write(data); err != nil {
		w.session.drain()
	}
	return len(data), nil
}

// resendOversizedBatches resends, in its next encoding, each rewritten batch that the broker rejected as too large,
// and merges the new results into response. The gate cannot always predict that error: the topic's limit may be
// unreadable or stale in the cache, and the broker may recompress the batch with another codec.
//
// waitForResend blocks the session's later requests, which preserves the client's order and sequence numbers.
func (s *session) resendOversizedBatches(e *exchange, response *kmsg.ProduceResponse) (resent bool, err error) {
	p := e.produce
	if p.resendDone == nil {
		return false, nil
	}
	p.pendingWrite.Wait()
	for {
		request := *p.body.(*kmsg.ProduceRequest)
		request.Topics = nil
		results := map[topicPartition]*kmsg.ProduceResponseTopicPartition{}
		for _, t := range response.Topics {
			topic := kmsg.ProduceRequestTopic{Topic: t.Topic}
			for i, result := range t.Partitions {
				batch := p.batches[topicPartition{t.Topic, result.Partition}]
				isTooLarge := result.ErrorCode == kerr.MessageTooLarge.Code ||
					result.ErrorCode == kerr.RecordListTooLarge.Code
				if batch != nil && batch.rewrite != nil && isTooLarge && s.gate.applyNextEncoding(batch) {
					results[batch.topicPartition] = &t.Partitions[i]
					partition := kmsg.ProduceRequestTopicPartition{Partition: batch.partition, Records: *batch.records}
					topic.Partitions = append(topic.Partitions, partition)
				}
			}
			if len(topic.Partitions) > 0 {
				request.Topics = append(request.Topics, topic)
			}
		}
		if len(results) == 0 {
			close(p.resendDone)
			return resent, nil
		}
		next, err := s.roundTrip(e, &request)
		if err != nil {
			return false, err
		}
		mergeResponse(response, next, results)
		resent = true
	}
}

// roundTrip sends request with the header of e, and reads the response. Only the response goroutine may call it.
func (s *session) roundTrip(e *exchange, request *kmsg.ProduceRequest) (*kmsg.ProduceResponse, error) {
	resent := e.produce.copyWithBody(e.produce.bodyOffset, request)
	defer resent.release()
	if _, err := s.broker.Write(resent.bytes); err != nil {
		return nil, err
	}
	size, err := peekFrameSize(s.brokerReader, math.MaxInt32)
	if err != nil {
		return nil, err
	}
	f, err := s.readResponse(size, e)
	if err != nil {
		return nil, err
	}
	defer f.release()
	// The response outlives f, and its unknown tags alias the bytes that it is decoded from.
	response, _, err := decodeResponse(&frame{bytes: slices.Clone(f.bytes)}, request)
	if err != nil {
		return nil, err
	}
	return response.(*kmsg.ProduceResponse), nil
}

// mergeResponse overwrites results, which point into response, with those of next.
func mergeResponse(response, next *kmsg.ProduceResponse, results map[topicPartition]*kmsg.ProduceResponseTopicPartition) {
	for _, t := range next.Topics {
		for _, result := range t.Partitions {
			if target := results[topicPartition{t.Topic, result.Partition}]; target != nil {
				*target = result
			}
		}
	}
	response.ThrottleMillis = max(response.ThrottleMillis, next.ThrottleMillis)
	for _, broker := range next.Brokers {
		hasSameID := func(known kmsg.ProduceResponseBroker) bool { return known.NodeID == broker.NodeID }
		if !slices.ContainsFunc(response.Brokers, hasSameID) {
			response.Brokers = append(response.Brokers, broker)
		}
	}
}

// waitForResend waits until the previous request can no longer be resent. A broker processes a connection's requests
// sequentially, so the added latency is one network round trip.
func (s *session) waitForResend() error {
	if s.resendDone == nil {
		return nil
	}
	select {
	case <-s.resendDone:
		s.resendDone = nil
		return nil
	case <-s.brokerClosed:
		return io.EOF
	}
}
