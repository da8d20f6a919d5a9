package topics

import (
	"context"
	"errors"
	"slices"
	"time"

	"tallygate/internal/kafka"
)

// Lineage records the recreations and truncations that a consumer has detected in a partition of a user's topic.
type Lineage struct {
	kafka.LogIdentity
	// Incarnation counts how often the partition was recreated or truncated.
	Incarnation int64 `json:"incarnation,omitempty"`
	// Truncations has the first offset of each incarnation that follows retained records of an earlier one.
	Truncations []int64 `json:"truncations,omitempty"`
	// ResetTime is when the latest incarnation was detected. All the lost records are older.
	ResetTime time.Time `json:"reset_time,omitzero"`
}

// GetIncarnation returns the incarnation of the record at offset.
func (l *Lineage) GetIncarnation(offset int64) int64 {
	earlierCount, _ := slices.BinarySearch(l.Truncations, offset+1)
	return l.Incarnation - int64(len(l.Truncations)-earlierCount)
}

// startIncarnation records that the log was replaced from offset on.
func (l *Lineage) startIncarnation(offset, logStartOffset int64) {
	var truncations []int64
	for _, previousOffset := range append(l.Truncations, offset) {
		if firstOffset := min(previousOffset, offset); firstOffset > logStartOffset {
			truncations = append(truncations, firstOffset)
		}
	}
	l.Incarnation, l.Truncations, l.ResetTime = l.Incarnation+1, truncations, time.Now().UTC()
}

// UpdateLineage updates lineage to the current log, which has the offsets in retained. It returns the offset at
// which a consumer that had reached nextOffset resumes.
func (c *Client) UpdateLineage(ctx context.Context, partition kafka.Partition, lineage *Lineage,
	current kafka.LogIdentity, retained kafka.Range, nextOffset int64,
) (int64, error) {
	offset, err := c.FindDivergence(ctx, partition, lineage.LogIdentity, current, nextOffset)
	if err == nil && offset > retained.End { // An open transaction also keeps retained.End below the high watermark.
		_, err = c.FetchUncommitted(ctx, partition, offset)
		if errors.Is(err, kafka.ErrOutOfRange) {
			offset, err = retained.End, nil
			if lineage.TopicID == "" { // Without an ID, a shorter log may be a recreated topic.
				offset = 0
			}
		}
	}
	if err != nil {
		return 0, err
	}
	if offset < nextOffset || lineage.IsRecreatedAs(current) {
		offset = max(offset, retained.Start)
		lineage.startIncarnation(offset, retained.Start)
	}
	lineage.LogIdentity = current
	return offset, nil
}

// findResetTime returns the latest time at which one of partitions was recreated or truncated, or zero.
func (c *Client) findResetTime(ctx context.Context, partitions []kafka.Partition) (latest time.Time, err error) {
	if len(partitions) == 0 || c.Topics.Contains(partitions[0].Topic) {
		return latest, nil
	}
	backup, err := c.ReadBackup(ctx, "")
	if err != nil {
		return latest, err
	}
	identities, err := c.IdentifyLogs(ctx, partitions)
	for partition, current := range identities {
		lineage := backup.Lineages[partition.String()].Value
		if lineage.IsRecreatedAs(current) { // The filter stage has not detected it yet.
			lineage.ResetTime = time.Now()
		}
		if lineage.ResetTime.After(latest) {
			latest = lineage.ResetTime
		}
	}
	return latest, err
}

// GetRetainedRanges returns the offsets to reprocess for a source that starts at sourceStart, limited to the records
// at or after from. Either time may be zero. If the ranges lack some of the source's records, completeSince is a
// time from which they are complete; otherwise it is zero.
func (c *Client) GetRetainedRanges(ctx context.Context, partitions []kafka.Partition, sourceStart, from time.Time) (
	ranges kafka.Ranges, completeSince time.Time, err error,
) {
	retained, err := c.GetRanges(ctx, partitions)
	if err == nil {
		completeSince, err = c.findResetTime(ctx, partitions)
	}
	if err != nil {
		return nil, time.Time{}, err
	}
	if completeSince.Before(sourceStart) {
		completeSince = time.Time{}
	}
	sourceRanges, err := c.GetRangesSince(ctx, partitions, sourceStart)
	ranges = sourceRanges
	if err == nil && from.After(sourceStart) {
		ranges, err = c.GetRangesSince(ctx, partitions, from)
	}
	for _, partition := range partitions {
		missingBefore := from
		switch logStartOffset := retained[partition].Start; {
		case err != nil:
			return nil, completeSince, err
		case ranges[partition].Start > sourceRanges[partition].Start:
		case logStartOffset > 0 && sourceRanges[partition].Start == logStartOffset:
			missingBefore, err = c.estimateDeletionTime(ctx, partition, retained[partition])
		default:
			continue
		}
		if missingBefore.After(completeSince) {
			completeSince = missingBefore
		}
	}
	return ranges, completeSince, err
}

// estimateDeletionTime returns an upper bound on the timestamps of the records that partition has deleted. For an
// empty partition it assumes that retention.ms deleted them.
func (c *Client) estimateDeletionTime(ctx context.Context, partition kafka.Partition, retained kafka.Range) (time.Time, error) {
	if retained.Start < retained.End {
		return c.GetFirstRecordTime(ctx, partition, retained)
	}
	retention, err := c.GetRetention(ctx, partition.Topic)
	return time.Now().Add(-max(retention, 0)), err
}
