package proxy

import (
	"encoding/binary"
	"slices"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/violation"
)

// recordEditor modifies a batch's records in place, and returns the records to forward.
type recordEditor func([]recordbatch.Record) []recordbatch.Record

// encoding is a candidate form of a rewritten batch. The zero value is the original batch.
type encoding struct {
	edit  recordEditor
	codec recordbatch.Codec
}

// batchRewrite has the encodings of a batch that have not been tried, in order of preference.
type batchRewrite struct {
	encodings     []encoding
	maxBatchBytes int
}

// applyEditors applies the first of editors whose result is within limits, and reports whether there is one. If not,
// b.records has the last result. A nil editor selects the original batch, regardless of its size.
func (b *invalidBatch) applyEditors(limits kafka.WriteLimits, editors ...recordEditor) bool {
	codecs := []recordbatch.Codec{b.header.GetCodec()}
	if limits.Uncompressed {
		codecs[0] = recordbatch.None // The limit applies to the decompressed batch.
	} else if codecs[0] != recordbatch.Gzip {
		codecs = append(codecs, recordbatch.Gzip) // Gzip is the only codec that every consumer supports.
	}
	// A broker closes the connection if the whole request is too large.
	growthBytes := (maxRequestBytes-len(b.produce.bytes))/len(b.produce.batches) - binary.MaxVarintLen32
	b.rewrite = &batchRewrite{maxBatchBytes: len(b.original) + growthBytes}
	if limits.MaxBatchBytes > 0 {
		b.rewrite.maxBatchBytes = min(b.rewrite.maxBatchBytes, limits.MaxBatchBytes)
	}
	for _, edit := range editors {
		if edit == nil {
			b.rewrite.encodings = append(b.rewrite.encodings, encoding{})
			break
		}
		for _, codec := range codecs {
			b.rewrite.encodings = append(b.rewrite.encodings, encoding{edit, codec})
		}
	}
	isWithinLimits := b.gate.applyNextEncoding(b.partitionBatch)
	if b.produce.resendDone == nil && b.rewrite != nil && len(b.rewrite.encodings) > 0 {
		b.produce.resendDone = make(chan struct{})
	}
	return isWithinLimits
}

// applyNextEncoding sets batch.records to the next encoding within maxBatchBytes, and reports whether there is one.
func (g *Gate) applyNextEncoding(batch *partitionBatch) bool {
	for rewrite := batch.rewrite; len(rewrite.encodings) > 0; {
		next := rewrite.encodings[0]
		rewrite.encodings = rewrite.encodings[1:]
		if next.edit == nil {
			*batch.records, batch.action = batch.original, violation.ActionPassed
			return true
		}
		g.encodeBatch(batch, next)
		if len(*batch.records) <= rewrite.maxBatchBytes {
			return true
		}
	}
	return false
}

// encodeBatch preserves the producer ID and the sequence number, so that idempotent retries are still deduplicated.
func (g *Gate) encodeBatch(batch *partitionBatch, e encoding) {
	w, _ := g.openBatch(batch) // validateBatch has decoded the same bytes.
	defer w.release()
	records := e.edit(w.records)
	if len(records) == 0 {
		batch.clearRecords(&rejection{})
		return
	}
	w.header.SetCodec(e.codec)
	*batch.records = w.header.Encode(make([]byte, 0, len(batch.original)*5/4), records)
}

// markRecords adds a header that lists its failed rules to each invalid record. If the batch exceeds limits, the header
// has only the first rule and an empty message. If it still does, the original batch is forwarded.
func (b *invalidBatch) markRecords(limits kafka.WriteLimits) {
	addHeaders := func(encode func([]violation.RuleFailure) []byte) recordEditor {
		return func(records []recordbatch.Record) []recordbatch.Record {
			for _, record := range b.invalid {
				r := &records[record.index]
				r.Headers = append(r.Headers, recordbatch.Header{Key: violation.MarkHeader, Value: encode(record.failures)})
			}
			return records
		}
	}
	b.action = violation.ActionMarked
	b.applyEditors(limits, addHeaders(violation.Encode), addHeaders(violation.EncodeShortMark), nil)
}

// replaceWithMarkers replaces each invalid record with a marker, and returns the records for the quarantine topic.
// Markers preserve the record count, on which sequence numbers and offsets depend. If the batch exceeds limits even
// with empty marker values, ok is false and b is unchanged.
func (b *invalidBatch) replaceWithMarkers(limits kafka.WriteLimits) (quarantined []recordbatch.Record, ok bool) {
	entries, quarantined := b.buildQuarantineRecords(false)
	addMarkers := func(withValue bool) recordEditor {
		return func(records []recordbatch.Record) []recordbatch.Record {
			for i, record := range b.invalid {
				records[record.index] = entries[i].NewMarker(&records[record.index])
				if !withValue {
					records[record.index].Value = []byte{}
				}
			}
			return records
		}
	}
	if !b.applyEditors(limits, addMarkers(true), addMarkers(false)) {
		*b.records, b.rewrite = b.original, nil
		return nil, false
	}
	b.action = violation.ActionQuarantined
	return quarantined, true
}

// removeRecords quarantines without markers. It is for acks=0, where a producer has no sequence numbers or offsets.
func (b *invalidBatch) removeRecords() (quarantined []recordbatch.Record) {
	_, quarantined = b.buildQuarantineRecords(true)
	b.action, b.hasRemovedRecords = violation.ActionQuarantined, true
	b.applyEditors(kafka.WriteLimits{}, func(records []recordbatch.Record) []recordbatch.Record {
		for _, record := range b.invalid {
			records[record.index].Offset = -1
		}
		return slices.DeleteFunc(records, func(r recordbatch.Record) bool { return r.Offset == -1 })
	})
	return quarantined
}

// buildQuarantineRecords returns the entry of each invalid record, and its record for the quarantine topic.
func (b *invalidBatch) buildQuarantineRecords(hasNoMarker bool) (entries []violation.Entry, records []recordbatch.Record) {
	w, _ := b.gate.openBatch(b.partitionBatch) // validateBatch has decoded the same bytes.
	defer w.release()
	now := time.Now()
	for _, record := range b.invalid {
		entry := violation.Entry{
			Topic: b.topic, Partition: b.partition, Team: record.team, Owner: record.owner,
			ClientID: b.request.clientID, Failures: record.failures, HasNoMarker: hasNoMarker,
		}
		records = append(records, entry.NewQuarantineRecord(&w.records[record.index], now))
		entries = append(entries, entry)
	}
	return entries, records
}
