package fileimport

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"maps"
	"slices"
	"strconv"

	"tallygate/internal/change"
	"tallygate/internal/kafka"
)

// digest is a truncated SHA-256. It replaces a row's content in maps, to limit memory.
type digest [16]byte

func computeDigest(data []byte) digest {
	sum := sha256.Sum256(data)
	return digest(sum[:len(digest{})])
}

// rowID identifies a row within a file. Identical rows are distinct transactions, so occurrence numbers them from 1.
type rowID struct {
	content    digest
	occurrence uint32
}

func (id rowID) appendText(dst []byte) []byte {
	return strconv.AppendUint(append(hex.AppendEncode(dst, id.content[:]), '.'), uint64(id.occurrence), 10)
}

// parseRowID is the inverse of appendText. It ignores errors, so a corrupt ID matches no row and is retracted.
func parseRowID(text []byte) (id rowID) {
	content, occurrence, _ := bytes.Cut(text, []byte{'.'})
	_, _ = hex.Decode(id.content[:], content[:min(len(content), 2*len(id.content))])
	number, _ := strconv.ParseUint(string(occurrence), 10, 32)
	id.occurrence = max(uint32(number), 1)
	return id
}

// fetchRetainedRanges returns the offset range of each partition of the changes topic.
func (r *registry) fetchRetainedRanges(ctx context.Context) ([]kafka.Range, error) {
	topic := r.client.Topics.Changes
	partitions := make([]kafka.Partition, topic.PartitionCount)
	for i := range partitions {
		partitions[i] = topic.Partition(i)
	}
	rangesByPartition, err := r.client.GetRanges(ctx, partitions)
	ranges := make([]kafka.Range, len(partitions))
	for i, partition := range partitions {
		ranges[i] = rangesByPartition[partition]
	}
	return ranges, err
}

// visitLiveRows reads the changes of entry back from the changes topic, and visits each after image that no later
// change retracted. It scans each partition twice, so that it holds only offsets in memory.
func (r *registry) visitLiveRows(ctx context.Context, entry *fileEntry, visit func(encodedID, image []byte) error) error {
	ranges, err := r.fetchRetainedRanges(ctx)
	if err != nil {
		return err
	}
	var decoder change.Decoder
	var buffer []byte
	idPrefix := []byte(entry.formatIDPrefix())
	for i, offsets := range ranges {
		if i < len(entry.Ranges) {
			offsets.Start = max(offsets.Start, entry.Ranges[i].Start)
			if !entry.IsPending {
				offsets.End = min(offsets.End, entry.Ranges[i].End)
			}
		}
		partition, offsetsByImage := r.client.Topics.Changes.Partition(i), map[digest]int64{}
		err := r.client.ScanPartition(ctx, partition, offsets.Start, offsets.End, func(record *kafka.Record) error {
			decoded, _, _ := decoder.Decode(record.Value) // An undecodable record never reached a rule.
			if decoded == nil || string(decoded.Origin) != r.sourceName || !bytes.HasPrefix(decoded.ID, idPrefix) {
				return nil
			}
			buffer = decoder.AppendImage(append(buffer[:0], decoded.ID...), "before")
			delete(offsetsByImage, computeDigest(buffer))
			if decoded.After != nil {
				buffer = decoder.AppendImage(buffer[:len(decoded.ID)], "after")
				offsetsByImage[computeDigest(buffer)] = record.Offset
			}
			return nil
		})
		if err != nil {
			return err
		}
		liveOffsets := slices.Sorted(maps.Values(offsetsByImage))
		if len(liveOffsets) == 0 {
			continue
		}
		start, end := liveOffsets[0], liveOffsets[len(liveOffsets)-1]+1
		err = r.client.ScanPartition(ctx, partition, start, end, func(record *kafka.Record) error {
			if _, isLive := slices.BinarySearch(liveOffsets, record.Offset); !isLive {
				return nil
			}
			decoded, _, err := decoder.Decode(record.Value)
			if err != nil {
				return err
			}
			buffer = decoder.AppendImage(buffer[:0], "after")
			return visit(decoded.ID, buffer)
		})
		if err != nil {
			return err
		}
	}
	return nil
}

func (r *registry) listLiveRowIDs(ctx context.Context, entry *fileEntry) (ids []rowID, err error) {
	prefixBytes := len(entry.formatIDPrefix())
	err = r.visitLiveRows(ctx, entry, func(encodedID, _ []byte) error {
		ids = append(ids, parseRowID(encodedID[prefixBytes:]))
		return nil
	})
	return ids, err
}
