package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/bufferpool"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/retry"
)

const (
	// defaultPartitionBytes is the fetch size per partition until the compression ratio is known.
	defaultPartitionBytes = 512 << 10
	// maxDecompressedBytes is a soft limit per partition and fetch. Batches beyond it are fetched again.
	maxDecompressedBytes = 3 << 20
	// readCommitted is the isolation level that hides open transactions.
	readCommitted = 1
)

// GetFetchConcurrency returns how many lagging partitions one consumer fetches at a time. It is half the cores,
// since several stages share them.
func GetFetchConcurrency() int { return min(max(runtime.GOMAXPROCS(0)/2, 1), 8) }

// ErrOutOfRange means that the requested offset is outside the partition's log.
var ErrOutOfRange error = kafkago.OffsetOutOfRange

// FetchResult is one partition's part of a fetch response.
type FetchResult struct {
	Partition
	// Records are the committed records from StartOffset up to NextOffset. That range can contain none.
	Records                 []Record
	StartOffset, NextOffset int64
	// HighWatermark and LastStableOffset were read by the broker at or after RequestTime.
	HighWatermark, LastStableOffset int64
	RequestTime                     time.Time
	Err                             error

	isCorrupt bool
}

type position struct {
	Partition
	offset int64
}

// fetchRequest is one fetch from one broker. The broker fills the response in the order of positions.
type fetchRequest struct {
	brokerID          int
	positions         []position
	maxWait           time.Duration
	maxPartitionBytes int
	// usePool decodes a large response into a pooled fetchBuffer.
	usePool bool
	// isUncommitted includes the records of open and aborted transactions.
	isUncommitted bool
}

type fetchResponse struct {
	brokerID                           int
	results                            []FetchResult
	compressedBytes, decompressedBytes int
	// buffer, unless nil, holds the records of results.
	buffer *fetchBuffer
	err    error
}

// fetch repeats request once if the response has a corrupt batch, which may have been corrupted in transit.
func (c *Client) fetch(ctx context.Context, request fetchRequest) fetchResponse {
	response := c.fetchOnce(ctx, request)
	if slices.ContainsFunc(response.results, func(result FetchResult) bool { return result.isCorrupt }) {
		return c.fetchOnce(ctx, request)
	}
	return response
}

func (r *fetchRequest) encode() *kmsg.FetchRequest {
	request := kmsg.NewPtrFetchRequest()
	request.MinBytes, request.MaxBytes = 1, int32(r.maxPartitionBytes*GetFetchConcurrency())
	request.MaxWaitMillis, request.SessionEpoch = int32(r.maxWait.Milliseconds()), -1
	if !r.isUncommitted {
		request.IsolationLevel = readCommitted
	}
	for _, position := range r.positions {
		if len(request.Topics) == 0 || request.Topics[len(request.Topics)-1].Topic != position.Topic {
			request.Topics = append(request.Topics, kmsg.FetchRequestTopic{Topic: position.Topic})
		}
		partition, topic := kmsg.NewFetchRequestTopicPartition(), &request.Topics[len(request.Topics)-1]
		partition.Partition, partition.FetchOffset = position.Index, position.offset
		partition.PartitionMaxBytes = int32(r.maxPartitionBytes)
		topic.Partitions = append(topic.Partitions, partition)
	}
	return request
}

func (c *Client) fetchOnce(ctx context.Context, request fetchRequest) fetchResponse {
	startOffsets := map[Partition]int64{}
	for _, position := range request.positions {
		startOffsets[position.Partition] = position.offset
	}
	requestTime := time.Now()
	raw, err := c.roundTrip(ctx, &rawRequest{request.encode(), request.brokerID, request.usePool})
	if err != nil {
		return fetchResponse{err: err}
	}
	message, buffer := raw.Response.(*kmsg.FetchResponse), cmp.Or(raw.buffer, new(fetchBuffer))
	response := fetchResponse{buffer: raw.buffer, err: decodeErrorCode(message.ErrorCode)}
	for _, topic := range message.Topics {
		isTrusted := c.options.IsTrustedTopic != nil && c.options.IsTrustedTopic(topic.Topic)
		for i := range topic.Partitions {
			data := &topic.Partitions[i]
			partition := Partition{topic.Topic, data.Partition}
			result := FetchResult{
				Partition: partition, StartOffset: startOffsets[partition], NextOffset: startOffsets[partition],
				HighWatermark: data.HighWatermark, LastStableOffset: data.LastStableOffset,
				RequestTime: requestTime, Err: decodeErrorCode(data.ErrorCode),
			}
			if result.Err == nil {
				result.Err = result.decodeBatches(data, buffer, !isTrusted)
			}
			if result.Err != nil {
				result.Err = fmt.Errorf("%s at offset %d: %w", partition, result.NextOffset, result.Err)
			}
			response.results = append(response.results, result)
			response.compressedBytes += len(data.RecordBatches)
		}
	}
	response.decompressedBytes = buffer.decompressedBytes
	return response
}

// decodeBatches sets r.Records to the committed records of data. The broker also sends aborted records, with the
// first offset of each aborted transaction; that transaction ends at its producer's next control batch. A batch that
// cannot be decoded is an error or, with usePlaceholder, becomes the last record.
func (r *FetchResult) decodeBatches(data *kmsg.FetchResponseTopicPartition, buffer *fetchBuffer, usePlaceholder bool) error {
	aborts := data.AbortedTransactions
	slices.SortFunc(aborts, func(a, b kmsg.FetchResponseTopicPartitionAbortedTransaction) int {
		return cmp.Compare(a.FirstOffset, b.FirstOffset)
	})
	isProducerAborted := map[int64]bool{}
	records, limitBytes := buffer.freeRecords, buffer.decompressedBytes+maxDecompressedBytes
	for input := data.RecordBatches; len(input) > 0 && buffer.decompressedBytes < limitBytes; {
		batch, remaining, err := recordbatch.ReadBatch(input)
		if errors.Is(err, recordbatch.ErrPartial) {
			break
		}
		if err != nil {
			batch, r.isCorrupt = recordbatch.SalvageHeader(input), true
		}
		input = remaining
		lastOffset := batch.FirstOffset + int64(batch.LastOffsetDelta)
		for ; len(aborts) > 0 && aborts[0].FirstOffset <= lastOffset; aborts = aborts[1:] {
			isProducerAborted[aborts[0].ProducerID] = true
		}
		switch {
		case err != nil:
		case batch.IsControl():
			delete(isProducerAborted, batch.ProducerID)
		case !batch.IsTransactional() || !isProducerAborted[batch.ProducerID]:
			// freeBytes is empty for each batch, so growing it copies and retains no earlier batch.
			records, err = batch.DecodeRecords(records, &buffer.freeBytes)
			buffer.decompressedBytes += len(buffer.freeBytes)
			buffer.freeBytes = buffer.freeBytes[len(buffer.freeBytes):]
		}
		if err != nil && !usePlaceholder {
			r.NextOffset = r.StartOffset
			return retry.MarkPermanent(err)
		}
		if err != nil {
			// The broker returned the batch because it contains NextOffset, even if its corrupt header disagrees.
			lastOffset = max(lastOffset, r.NextOffset)
			records, input = append(records, batch.MakePlaceholder(err)), nil
		}
		r.NextOffset = max(r.NextOffset, lastOffset+1)
	}
	r.Records, buffer.freeRecords = slices.Clip(records), records[len(records):]
	buffer.recordCount += len(records)
	for len(r.Records) > 0 && r.Records[0].Offset < r.StartOffset {
		r.Records = r.Records[1:]
	}
	return nil
}

// minPooledBytes is the smallest response that uses a pooled buffer, so that the pool of an idle consumer drains.
const minPooledBytes = 128 << 10

// fetchBuffer is the memory into which one fetch response is read and decoded. Data that exceeds its capacity is
// allocated separately, and recycle grows the buffer to fit it.
type fetchBuffer struct {
	body, decompressed []byte
	records            []Record
	// freeBytes and freeRecords have length 0 and the unused capacity of decompressed and records.
	freeBytes   []byte
	freeRecords []Record
	// decompressedBytes and recordCount include what was allocated separately.
	decompressedBytes, recordCount int
}

var fetchBuffers bufferpool.Pool[*fetchBuffer]

func (b *fetchBuffer) recycle() {
	if b.decompressedBytes > cap(b.decompressed) {
		b.decompressed = make([]byte, 0, b.decompressedBytes+b.decompressedBytes/4)
	}
	clear(b.records[:cap(b.records)])
	if b.recordCount > cap(b.records) {
		b.records = make([]Record, 0, b.recordCount+b.recordCount/4)
	}
	b.freeBytes, b.freeRecords, b.decompressedBytes, b.recordCount = b.decompressed, b.records, 0, 0
	fetchBuffers.Put(b)
}
