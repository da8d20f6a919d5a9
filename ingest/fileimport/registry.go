package fileimport

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"time"

	"tallygate/ingest/publisher"
	"tallygate/internal/kafka"
	"tallygate/internal/sourcestate"
	"tallygate/internal/topics"
)

const (
	entryKeyPrefix = "import/"
	// firstPeriodDuration is the period that a source's first file is assumed to cover.
	firstPeriodDuration = 24 * time.Hour
)

// registry is the durable state of one file source, which is stored in the status topic.
type registry struct {
	client     *topics.Client
	store      *topics.Store
	sourceName string
	source     sourcestate.FileRecord
	entries    entryList
}

func openRegistry(ctx context.Context, client *topics.Client, sourceName string) (*registry, error) {
	store, err := sourcestate.OpenStore(ctx, client)
	if err != nil {
		return nil, err
	}
	r := &registry{client: client, store: store, sourceName: sourceName}
	return r, r.decodeRecords()
}

func (r *registry) formatKey(entry *fileEntry) string {
	return entryKeyPrefix + r.sourceName + "/" + entry.formatIDPrefix()
}

func (r *registry) decodeRecords() error {
	sources, err := topics.DecodeEntries[sourcestate.FileRecord](r.store, sourcestate.FormatFileKey(r.sourceName))
	if err != nil {
		return err
	}
	entries, err := topics.DecodeEntries[*fileEntry](r.store, entryKeyPrefix+r.sourceName+"/")
	r.source, r.entries = sources[""].Value, nil
	for _, entry := range entries {
		r.entries = append(r.entries, entry.Value)
	}
	slices.SortFunc(r.entries, func(a, b *fileEntry) int { return cmp.Compare(b.Version, a.Version) })
	return err
}

// beginImport stores entry as pending, with a new version. The event time of its changes is the source's watermark,
// which is the start of the file's period.
func (r *registry) beginImport(ctx context.Context, entry *fileEntry, periodEnd time.Time) error {
	nowMicros, previousSource, isNew := time.Now().UnixMicro(), r.source, entry.ID == 0
	entry.Version, entry.IsPending = max(uint64(nowMicros), entry.Version+1), true
	entry.EventTimeMicros = min(cmp.Or(r.source.WatermarkMicros, periodEnd.Add(-firstPeriodDuration).UnixMicro()), nowMicros)
	entry.PartitionCount = cmp.Or(entry.PartitionCount, r.client.Topics.Changes.ActivePartitionCount)
	retainedRanges, err := r.fetchRetainedRanges(ctx)
	if err != nil {
		return err
	}
	for i, retained := range retainedRanges {
		if isNew {
			entry.ID, entry.Ranges = entry.Version, append(entry.Ranges, kafka.Range{Start: retained.End})
		} else if i < len(entry.Ranges) && entry.Ranges[i].Start < min(retained.Start, entry.Ranges[i].End) {
			return errors.New("the rows of the earlier file have expired from the changes topic, so they cannot be " +
				"retracted: import only the missing rows with --add, and accept the cases that remain")
		}
	}
	// Each import writes before it reads, so of two concurrent imports at least one detects the other.
	err = sourcestate.PutRecords(ctx, r.client, map[string]any{r.formatKey(entry): entry})
	if err := errors.Join(err, r.store.Refresh(ctx), r.decodeRecords()); err != nil {
		return err
	}
	isConcurrent := func(other *fileEntry) bool { return other.IsPending && other.Version != entry.Version }
	if r.source == previousSource && !slices.ContainsFunc(r.entries, isConcurrent) {
		return nil
	}
	err = fmt.Errorf("another import into %s is running: retry when it has finished", r.sourceName)
	if isNew {
		err = errors.Join(err, sourcestate.PutRecords(ctx, r.client, map[string]any{r.formatKey(entry): nil}))
	}
	return err
}

// commitImport atomically stores entry as complete and advances the source's watermark, which it then publishes.
func (r *registry) commitImport(ctx context.Context, entry *fileEntry, periodEnd time.Time) error {
	source := &r.source
	if source.WatermarkMicros == 0 {
		source.CompleteFromMicros = entry.EventTimeMicros
	}
	// A correction of an earlier period advances the watermark just past its changes.
	source.WatermarkMicros = max(source.WatermarkMicros, periodEnd.UnixMicro(), entry.EventTimeMicros+1)
	source.Progress = "imported " + entry.FileName
	source.Cause = "no file has been imported for the time after " +
		time.UnixMicro(source.WatermarkMicros).UTC().Format(time.RFC3339)
	if entry.IsPending {
		retainedRanges, err := r.fetchRetainedRanges(ctx)
		if err != nil {
			return err
		}
		for i := range min(len(retainedRanges), len(entry.Ranges)) {
			entry.Ranges[i].End = retainedRanges[i].End
		}
		entry.IsPending, entry.PeriodEndMicros = false, periodEnd.UnixMicro()
	}
	records := map[string]any{r.formatKey(entry): entry, sourcestate.FormatFileKey(r.sourceName): source}
	if err := sourcestate.PutRecords(ctx, r.client, records); err != nil {
		return err
	}
	return publisher.BroadcastWatermarks(ctx, r.client, r.client.Topics.Changes, source.ToWatermark(r.sourceName))
}

// fileEntry is the registry's record of one imported file. A correction updates the entry of the file it replaces.
type fileEntry struct {
	// ID is the Version of the first import.
	ID              uint64 `json:"id"`
	FileName        string `json:"name"`
	PeriodEndMicros int64  `json:"through"`
	Checksum        string `json:"sum"`
	// Version and EventTimeMicros are those of the changes of the latest import.
	Version         uint64 `json:"version"`
	EventTimeMicros int64  `json:"time"`
	// IsPending is set between registry.beginImport and registry.commitImport.
	IsPending bool `json:"pending,omitempty"`
	// Ranges contain the entry's records in each partition of the changes topic.
	Ranges []kafka.Range `json:"spans"`
	// PartitionCount is fixed at the first import, so that a retraction goes to the same partition as its row.
	PartitionCount int `json:"spread"`
}

// formatIDPrefix returns the start of the ID of each of the entry's rows.
func (e *fileEntry) formatIDPrefix() string { return strconv.FormatUint(e.ID, 36) + "/" }

// entryList has the entries of one source, newest first.
type entryList []*fileEntry

func (l entryList) findFirst(predicate func(*fileEntry) bool) *fileEntry {
	if i := slices.IndexFunc(l, predicate); i >= 0 {
		return l[i]
	}
	return nil
}

// findByName prefers an entry with periodEndMicros.
func (l entryList) findByName(fileName string, periodEndMicros int64) *fileEntry {
	return cmp.Or(
		l.findFirst(func(e *fileEntry) bool { return e.FileName == fileName && e.PeriodEndMicros == periodEndMicros }),
		l.findFirst(func(e *fileEntry) bool { return e.FileName == fileName }))
}

// selectTarget returns the entry that im resumes, repeats or corrects, or a zero entry if the file is new.
// It calls listLiveRows only if names, periods and checksums are inconclusive.
func (l entryList) selectTarget(
	im *Import, summary fileSummary, listLiveRows func(*fileEntry) ([]rowID, error),
) (*fileEntry, error) {
	if pending := l.findFirst(func(e *fileEntry) bool { return e.IsPending }); pending != nil {
		if pending.FileName != im.FileName && pending.FileName != im.ReplacedFileName {
			return nil, fmt.Errorf("the import of %s has not finished: run it again, or give --replaces %[1]s", pending.FileName)
		}
		return pending, nil
	}
	periodEndMicros := im.PeriodEnd.UnixMicro()
	sameName := l.findByName(im.FileName, periodEndMicros)
	isRepeat := sameName != nil && sameName.Checksum == summary.checksum
	if im.ReplacedFileName != "" {
		if replaced := l.findByName(im.ReplacedFileName, periodEndMicros); replaced != nil {
			return replaced, nil
		}
		if isRepeat { // The first run of this correction renamed the entry.
			return sameName, nil
		}
		return nil, fmt.Errorf("source %s has no file named %s", im.Source.Name, im.ReplacedFileName)
	}
	sameContent := l.findFirst(func(e *fileEntry) bool { return e.Checksum == summary.checksum })
	samePeriod := l.findFirst(func(e *fileEntry) bool { return e.PeriodEndMicros == periodEndMicros })
	switch {
	case sameName != nil && sameName.PeriodEndMicros == periodEndMicros && (isRepeat || !im.IsAdditional):
		return sameName, nil
	case im.IsAdditional:
		return new(fileEntry), nil
	case sameContent != nil && summary.rowCount > 0:
		return sameContent, nil
	case samePeriod != nil:
		return nil, newAmbiguityError(samePeriod, "was imported for the same period")
	case sameName == nil:
		return new(fileEntry), nil
	}
	// A reused name is either a new daily file, with no rows in common, or a cumulative file, with most in common.
	liveRows, err := listLiveRows(sameName)
	sharedCount := 0
	for _, id := range liveRows {
		sharedCount += int(min(1, summary.countsByRow[id.content]))
	}
	switch {
	case err != nil || sharedCount == 0:
		return new(fileEntry), err
	case 2*sharedCount > len(liveRows):
		return sameName, nil
	}
	return nil, newAmbiguityError(sameName, "was imported for another period, with some of the same rows")
}

func newAmbiguityError(entry *fileEntry, reason string) error {
	return fmt.Errorf("%s %s: give --replaces %[1]s if this file corrects it, or --add to keep both", entry.FileName, reason)
}
