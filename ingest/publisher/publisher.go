// Package publisher writes the changes topic. It enforces the order of ingest's writes: changes, then the checkpoint
// that covers them, then the watermark. Each write starts after Kafka has acknowledged the previous one.
package publisher

import (
	"context"
	"sync"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/kafka"
)

const (
	// batchBytes is the size at which a Writer flushes.
	batchBytes = 1 << 20
	// The last watermarks are repeated if there is no checkpoint for this long, as during a large transaction.
	watermarkRepeatInterval = time.Second
)

// Producer is the part of kafka.Client that this package uses.
type Producer interface {
	Produce(ctx context.Context, outbox kafka.Outbox) error
}

// Checkpoint is written after the changes that were queued before it.
type Checkpoint struct {
	// Records are for the status topic.
	Records    kafka.Outbox
	Watermarks []change.Watermark
	// OnDurable, if set, is called by Publisher.Run when all of the above is acknowledged. It must not block.
	OnDurable func()
}

// batch is pooled to avoid allocation on the hot path. The keys and values of records alias buffer.
type batch struct {
	buffer      []byte
	records     kafka.Outbox
	changeCount int
}

var batchPool = sync.Pool{New: func() any {
	return &batch{buffer: make([]byte, 0, batchBytes+batchBytes/8), records: kafka.Outbox{}}
}}

type request struct {
	changes *batch
	Checkpoint
}

// Publisher produces requests in order, concurrently with the Writers that build the next ones.
type Publisher struct {
	producer     Producer
	topic        kafka.Topic
	queue        chan request
	countChanges func(float64)
}

// New returns a Publisher for the changes topic. It calls countChanges with the size of each acknowledged batch.
func New(producer Producer, topic kafka.Topic, countChanges func(float64)) *Publisher {
	return &Publisher{producer, topic, make(chan request, 1), countChanges}
}

// Run produces until ctx ends or a write fails.
func (p *Publisher) Run(ctx context.Context) error {
	var lastWatermarks []change.Watermark
	repeatTicker := time.NewTicker(watermarkRepeatInterval)
	defer repeatTicker.Stop()
	for {
		var next request
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-repeatTicker.C:
			next.Watermarks = lastWatermarks
		case next = <-p.queue:
		}
		if err := p.produceRequest(ctx, next); err != nil {
			return err
		}
		if next.Records != nil {
			lastWatermarks = next.Watermarks
			repeatTicker.Reset(watermarkRepeatInterval)
		}
	}
}

func (p *Publisher) produceRequest(ctx context.Context, r request) error {
	if b := r.changes; b != nil {
		if err := p.producer.Produce(ctx, b.records); err != nil {
			return err
		}
		p.countChanges(float64(b.changeCount))
		for partition, records := range b.records {
			b.records[partition] = records[:0]
		}
		b.buffer, b.changeCount = b.buffer[:0], 0
		batchPool.Put(b)
	}
	err := p.producer.Produce(ctx, r.Records)
	if err == nil {
		err = BroadcastWatermarks(ctx, p.producer, p.topic, r.Watermarks...)
	}
	if err == nil && r.OnDurable != nil {
		r.OnDurable()
	}
	return err
}

// BroadcastWatermarks writes watermarks to every partition of topic.
func BroadcastWatermarks(ctx context.Context, producer Producer, topic kafka.Topic, watermarks ...change.Watermark) error {
	if len(watermarks) == 0 {
		return nil
	}
	outbox, value := kafka.Outbox{}, change.EncodeWatermarks(watermarks)
	for i := range topic.PartitionCount {
		outbox.Add(topic.Partition(i), kafka.Record{Value: value})
	}
	return producer.Produce(ctx, outbox)
}

// Writer batches the changes of one goroutine.
type Writer struct {
	publisher *Publisher
	batch     *batch
}

func (p *Publisher) NewWriter() *Writer { return &Writer{publisher: p} }

// HasUnflushed reports whether a change was added since the last flush.
func (w *Writer) HasUnflushed() bool { return w.batch != nil }

// Add encodes envelope into the current batch, and flushes the batch if it is full.
func (w *Writer) Add(ctx context.Context, envelope *change.Envelope) error {
	if w.batch == nil {
		w.batch, _ = batchPool.Get().(*batch)
	}
	b := w.batch
	keyStart, valueStart := len(b.buffer), len(b.buffer)+len(envelope.ID)
	b.buffer = envelope.AppendJSON(append(b.buffer, envelope.ID...))
	b.records.AddKeyed(w.publisher.topic, b.buffer[keyStart:valueStart], b.buffer[valueStart:])
	b.changeCount++
	if len(b.buffer) < batchBytes {
		return nil
	}
	return w.Flush(ctx)
}

// Flush queues the current batch. It does not wait for Kafka's acknowledgement.
func (w *Writer) Flush(ctx context.Context) error { return w.FlushWithCheckpoint(ctx, Checkpoint{}) }

// FlushWithCheckpoint queues the current batch, followed by checkpoint.
func (w *Writer) FlushWithCheckpoint(ctx context.Context, checkpoint Checkpoint) error {
	select {
	case w.publisher.queue <- request{w.batch, checkpoint}:
		w.batch = nil
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
