package trace

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/kafka"
	"tallygate/internal/varint"
	"tallygate/stages"
	"tallygate/stages/dryrun"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
)

const (
	// searchRangeSize is the number of offsets that are prioritized as a unit.
	searchRangeSize = 20_000
	// maxTimeLookups limits the requests that convert times to offsets.
	maxTimeLookups = 8
	// scanConcurrency is the number of ranges that are fetched at a time.
	scanConcurrency = 4
	// maxBufferedBatches limits the fetches with matching records that each range buffers.
	maxBufferedBatches = 8
)

// searchBudget limits a search without Request.Since. Ranges of priorityExact are searched regardless.
type searchBudget struct {
	// offsetCount limits what is fetched, and matchCount the records that the filter stage runs on.
	offsetCount, matchCount int64
}

var defaultSearchBudget = searchBudget{offsetCount: 1_000_000, matchCount: 200_000}

var errBudgetExhausted = errors.New("the search budget is exhausted")

// searchPriority orders the ranges by how likely they are to have a relevant change.
type searchPriority int

const (
	// priorityExact is for a range that has the source offset of a mapped row.
	priorityExact searchPriority = iota
	// priorityPrimaryKey is for the partition of a row whose primary key or ID is Request.Key.
	priorityPrimaryKey
	// priorityNearby is for a partition with an offsetHint. Its ranges are ordered by their distance from one.
	priorityNearby
	// priorityOther is for all other ranges, which are searched latest first.
	priorityOther
)

type searchRange struct {
	stages.OffsetRange
	priority searchPriority
	// distance orders the ranges of one priority. Its unit is searchRangeSize.
	distance int64
}

// offsetHint is the approximate offset of a mapped row's change if isExact, and otherwise an offset of the same time.
type offsetHint struct {
	offset  int64
	isExact bool
}

type offsetHints map[kafka.Partition][]offsetHint

// searchSources runs engine on the retained changes that may be relevant, in order of priority.
func (t *tracer) searchSources(ctx context.Context, engine *dryrun.Engine) error {
	partitions, err := t.client.ListPartitions(ctx, slices.Sorted(maps.Keys(t.plan.ListInputs()))...)
	if err != nil {
		return err
	}
	commits, err := t.client.FetchCommits(ctx, filter.NewStage(t.plan).GetGroupID(t.plan.Topics), partitions)
	if err != nil {
		return err
	}
	ranges, err := t.listSearchRanges(ctx, partitions)
	if err != nil {
		return err
	}
	isBudgeted := func(i int) bool { return t.Since.IsZero() && ranges[i].priority != priorityExact }
	var selected []stages.OffsetRange
	var offsetCount, matchCount int64
	for i := 0; i < len(ranges) && (!isBudgeted(i) || offsetCount < t.budget.offsetCount); i++ {
		selected, offsetCount = append(selected, ranges[i].OffsetRange), offsetCount+ranges[i].Until-ranges[i].From
	}
	searchedCount, previousIndex := len(selected), -1
	err = t.scanRanges(ctx, selected, t.newRecordMatcher(), func(i int, records []kafka.Record) error {
		if i != previousIndex && isBudgeted(i) && matchCount >= t.budget.matchCount {
			searchedCount = i
			return errBudgetExhausted
		}
		previousIndex, matchCount = i, matchCount+int64(len(records))
		partition := ranges[i].Partition
		engine.Now = time.Now()
		_, err := engine.FilterRecords(ctx, partition, stages.ExtractLineageMetadata(commits[partition]), records)
		return err
	})
	if searchedCount < len(ranges) {
		t.addNote("%d%% of the retained changes were searched, the likeliest first, so a change that passed no filter "+
			"may be missing; give a time to search all from then on", 100*searchedCount/len(ranges))
	}
	if errors.Is(err, errBudgetExhausted) {
		return nil
	}
	return err
}

// listSearchRanges returns the ranges of partitions from Request.Since on, in search order.
func (t *tracer) listSearchRanges(ctx context.Context, partitions []kafka.Partition) ([]searchRange, error) {
	retained, err := t.client.GetRangesSince(ctx, partitions, t.Since)
	if err != nil {
		return nil, err
	}
	hints, err := t.listOffsetHints(ctx, partitions)
	if err != nil {
		return nil, err
	}
	// These are the partitions of the changes topic for Request.Key as a row ID or as a primary key.
	keyPartitions := map[kafka.Partition]bool{}
	if strings.Contains(t.Key, "/") {
		keyPartitions[t.getChangesPartition(t.Key)] = true
	}
	for _, source := range t.plan.Sources {
		if source.IsCaptured() && !strings.ContainsAny(source.Table, "*?[") {
			keyPartitions[t.getChangesPartition(source.Table+"/"+string(change.AppendIDPart(nil, t.Key)))] = true
		}
	}
	var ranges []searchRange
	for _, partition := range partitions {
		for i, offsets := range splitRange(partition, retained[partition], searchRangeSize) {
			r := searchRange{offsets, priorityOther, int64(i)}
			if len(t.mappedRows) == 0 && keyPartitions[partition] {
				r.priority = priorityPrimaryKey
			}
			for _, hint := range hints[partition] {
				r.applyHint(hint)
			}
			ranges = append(ranges, r)
		}
	}
	slices.SortStableFunc(ranges, compareSearchRanges)
	return ranges, nil
}

func compareSearchRanges(a, b searchRange) int {
	return cmp.Or(cmp.Compare(a.priority, b.priority), cmp.Compare(a.distance, b.distance))
}

// applyHint can only move r earlier in the search order.
func (r *searchRange) applyHint(hint offsetHint) {
	offsetDistance := max(r.From-hint.offset, hint.offset-r.Until+1, 0)
	hinted := searchRange{r.OffsetRange, priorityNearby, offsetDistance / searchRangeSize}
	if offsetDistance == 0 && hint.isExact {
		hinted.priority = priorityExact
	}
	if compareSearchRanges(hinted, *r) < 0 {
		*r = hinted
	}
}

// listOffsetHints derives hints from the times and positions of t.mappedRows.
func (t *tracer) listOffsetHints(ctx context.Context, partitions []kafka.Partition) (_ offsetHints, err error) {
	hints := offsetHints{}
	var rangesSinceRow map[kafka.Partition]kafka.Range
	var previousSeconds, lookupCount int64
	for _, row := range slices.Backward(t.mappedRows) {
		if seconds := row.TimeMicros / 1e6; seconds != previousSeconds && lookupCount < maxTimeLookups {
			if rangesSinceRow, err = t.client.GetRangesSince(ctx, partitions, time.Unix(seconds, 0)); err != nil {
				return nil, err
			}
			previousSeconds, lookupCount = seconds, lookupCount+1
			for partition, offsets := range rangesSinceRow {
				hints[partition] = append(hints[partition], offsetHint{offset: offsets.Start})
			}
		}
		if !row.side.Source.HasOwnTopic() {
			partition := t.getChangesPartition(string(row.RowID))
			hints[partition] = append(hints[partition], offsetHint{rangesSinceRow[partition].Start, true})
		}
		partitionName, offset, isFromTopic := row.parsePosition()
		for _, partition := range partitions {
			if isFromTopic && partition.String() == partitionName {
				hints[partition] = append(hints[partition], offsetHint{offset, true})
			}
		}
	}
	return hints, nil
}

func (t *tracer) getChangesPartition(rowID string) kafka.Partition {
	changes := t.plan.Topics.Changes
	return changes.Partition(kafka.PartitionForKey([]byte(rowID), changes.ActivePartitionCount))
}

// newRecordMatcher returns a fast predicate, which may have false positives. It is safe for concurrent use.
func (t *tracer) newRecordMatcher() func(*kafka.Record) bool {
	var keyParts []string
	if err := json.Unmarshal([]byte(t.Key), &keyParts); err != nil || len(keyParts) == 0 {
		keyParts = []string{t.Key}
	}
	compareLengths := func(a, b string) int { return len(a) - len(b) }
	// JSON has several encodings of some characters, so the pattern is the longest substring without them.
	hasEscape := func(r rune) bool { return strings.ContainsRune(`"\/<>&`, r) || r < ' ' }
	substrings := append(strings.FieldsFunc(slices.MaxFunc(keyParts, compareLengths), hasEscape), "")
	pattern, rowIDs, offsets := []byte(slices.MaxFunc(substrings, compareLengths)), maps.Clone(t.rowIDs), map[int64]bool{}
	for _, row := range t.mappedRows {
		if _, offset, isFromTopic := row.parsePosition(); isFromTopic {
			offsets[offset] = true
		}
	}
	return func(record *kafka.Record) bool {
		return bytes.Contains(record.Value, pattern) || rowIDs[string(record.Key)] || offsets[record.Offset] ||
			record.Value == nil && string(record.Key) == t.Key
	}
}

// splitRange divides offsets into ranges of at most maxSize offsets, the latest first.
func splitRange(partition kafka.Partition, offsets kafka.Range, maxSize int64) (ranges []stages.OffsetRange) {
	for end := offsets.End; end > offsets.Start; end -= maxSize {
		ranges = append(ranges, stages.OffsetRange{Partition: partition, From: max(offsets.Start, end-maxSize), Until: end})
	}
	return ranges
}

// scanRanges calls visit with the records of ranges that pass isMatch. Fetches and isMatch run concurrently. visit is
// called on the caller's goroutine and in the order of ranges, so that a trace is deterministic.
func (t *tracer) scanRanges(
	ctx context.Context, ranges []stages.OffsetRange, isMatch func(*kafka.Record) bool,
	visit func(rangeIndex int, records []kafka.Record) error,
) error {
	var scanners sync.WaitGroup
	defer scanners.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	batches, errs := make([]chan []kafka.Record, len(ranges)), make([]error, len(ranges))
	startScan := func(i int) {
		batches[i] = make(chan []kafka.Record, maxBufferedBatches)
		sendMatches := func(records []kafka.Record, _ int64) error {
			records = slices.DeleteFunc(records, func(record kafka.Record) bool { return !isMatch(&record) })
			if len(records) > 0 {
				select {
				case batches[i] <- records:
				case <-ctx.Done():
				}
			}
			return ctx.Err()
		}
		scanners.Go(func() {
			defer close(batches[i])
			errs[i] = t.client.ScanBatches(ctx, ranges[i].Partition, ranges[i].From, ranges[i].Until, sendMatches)
		})
	}
	startedCount := 0
	for i := range ranges {
		for ; startedCount < min(i+scanConcurrency, len(ranges)); startedCount++ {
			startScan(startedCount)
		}
		for records := range batches[i] {
			if err := visit(i, records); err != nil {
				return err
			}
		}
		if errs[i] != nil {
			return errs[i]
		}
	}
	return nil
}

// scanEntries calls visit with each entry, and its encoding, of the retained records that pass isMatch. It returns the
// offsets that it scanned. An undecodable record is skipped, since its stage has made it a dead letter.
func (t *tracer) scanEntries(
	ctx context.Context, partition kafka.Partition, isMatch func(*kafka.Record) bool,
	visit func(record *kafka.Record, entry *frame.Entry, encoded []byte),
) (kafka.Range, error) {
	retained, err := t.client.GetRange(ctx, partition)
	if err != nil {
		return retained, err
	}
	var entry frame.Entry
	ranges := splitRange(partition, retained, 1+(retained.End-retained.Start)/scanConcurrency)
	return retained, t.scanRanges(ctx, ranges, isMatch, func(_ int, records []kafka.Record) error {
		for i := range records {
			err := frame.DecodeEntries(records[i].Value, &entry, func(encoded []byte) { visit(&records[i], &entry, encoded) })
			if errors.Is(err, varint.ErrNewerFormat) {
				return err
			}
		}
		return nil
	})
}

func containsAny(record *kafka.Record, substrings ...string) bool {
	return slices.ContainsFunc(substrings, func(s string) bool { return bytes.Contains(record.Value, []byte(s)) })
}
