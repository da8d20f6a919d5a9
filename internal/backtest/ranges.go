package backtest

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"tallygate/ingest"
	"tallygate/internal/cdc"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/filter"
)

// getInputTopic returns the live topic from which the backtest reads the changes of source.
func (b *Backtest) getInputTopic(source *config.Source) string {
	if b.Stage == filter.Name {
		return b.LivePlan.GetInputTopicName(source)
	}
	return b.LivePlan.GetInputTopic(b.Stage, b.LivePlan.GetConsumedLayout(b.Stage)).Name
}

// selectRanges initializes b.checkpoint. It reads the watermarks before the end offsets, so that the ranges have
// every change that the watermarks cover.
func (b *Backtest) selectRanges(ctx context.Context) error {
	if err := b.readWatermarks(ctx); err != nil {
		return err
	}
	b.MissingBeforeMicros = map[string]int64{}
	var inputTopics []string
	for _, source := range b.listSources() {
		inputTopics = append(inputTopics, b.getInputTopic(source))
	}
	slices.Sort(inputTopics)
	startTimes := b.LivePlan.ListInputs()
	for _, topic := range slices.Compact(inputTopics) {
		if err := b.addRanges(ctx, topic, startTimes[topic], false); err != nil {
			return err
		}
	}
	if b.Draft.Gate == nil || len(b.Rules) > 0 {
		return nil
	}
	gateTopics, err := newGateChecker(b.Draft).listTopics(ctx, b.Client, "")
	if err != nil {
		return err
	}
	for _, topic := range gateTopics {
		if err := b.addRanges(ctx, topic, time.Time{}, true); err != nil {
			return err
		}
	}
	return nil
}

// addRanges adds a range for each partition of topic. startTime, unless zero, is when the live stages began to read it.
func (b *Backtest) addRanges(ctx context.Context, topic string, startTime time.Time, isForGate bool) error {
	partitions, err := b.Client.ListPartitions(ctx, topic)
	if err != nil {
		return err
	}
	retained, missingBefore, err := b.Client.GetRetainedRanges(ctx, partitions, startTime, b.From.Time)
	if err != nil {
		return err
	}
	if !isForGate && !missingBefore.IsZero() {
		b.MissingBeforeMicros[topic] = missingBefore.UnixMicro()
	}
	_, deletedBefore, err := b.Client.GetRetainedRanges(ctx, partitions, startTime, time.Time{})
	if err != nil {
		return err
	}
	deletedBeforeText := deletedBefore.UTC().Format(time.RFC3339)
	var excluded map[kafka.Partition]kafka.Range
	if b.To != nil && !b.To.Time.IsZero() {
		if excluded, err = b.Client.GetRangesSince(ctx, partitions, b.To.Time); err != nil {
			return err
		}
		if !deletedBefore.IsZero() && !b.To.Time.After(deletedBefore) {
			return fmt.Errorf("that range is no longer retained: %s starts at %s", topic, deletedBeforeText)
		}
	}
	isIncomplete := !b.From.Time.IsZero() && deletedBefore.After(b.From.Time)
	for _, partition := range partitions {
		start, end := retained[partition].Start, retained[partition].End
		if excluded != nil {
			end = excluded[partition].Start
		} else if b.To != nil {
			end = min(end, b.To.Offset)
		}
		isIncomplete = isIncomplete || b.From.Time.IsZero() && !deletedBefore.IsZero() && start > b.From.Offset
		offsets := stages.OffsetRange{Partition: partition, From: min(max(start, b.From.Offset), end), Until: end}
		b.Ranges = append(b.Ranges, &inputRange{OffsetRange: offsets, NextOffset: offsets.From, IsForGate: isForGate})
		if !isForGate {
			if err := b.capWatermarks(ctx, partition, max(end, start)); err != nil {
				return err
			}
		}
	}
	if isIncomplete {
		b.OnNote(fmt.Sprintf("records of %s from before %s are no longer retained", topic, deletedBeforeText))
	}
	return nil
}

// getWatermarkKey includes the origin, because a draft can point a source's name at other data.
func getWatermarkKey(source *config.Source) string { return source.Name + "/" + source.GetOrigin() }

// listSources returns the sources that each candidate's rules read.
func (b *Backtest) listSources() (sources []*config.Source) {
	for _, c := range b.candidates {
		for _, source := range c.Plan.Sources {
			if len(source.Sides) > 0 {
				sources = append(sources, source.Source)
			}
		}
	}
	return sources
}

// readWatermarks sets b.Watermarks to the current watermarks, capped at b.To.
func (b *Backtest) readWatermarks(ctx context.Context) error {
	statusStore, maxMicros := b.Client.NewStatusStore(), int64(math.MaxInt64)
	if b.To != nil && !b.To.Time.IsZero() {
		maxMicros = b.To.Time.UnixMicro()
	}
	if err := statusStore.Refresh(ctx); err != nil {
		return err
	}
	b.Watermarks = map[string]int64{}
	for _, source := range b.listSources() {
		if _, found := b.Watermarks[getWatermarkKey(source)]; found {
			continue
		}
		watermarkMicros, err := b.readWatermark(ctx, statusStore, source)
		if err != nil {
			return err
		}
		b.Watermarks[getWatermarkKey(source)] = min(watermarkMicros, maxMicros)
		if watermarkMicros == 0 {
			b.OnNote("source " + source.Name + " has not been captured yet, so its rules have no verdicts")
		}
	}
	return nil
}

// readWatermark returns the time before which the input of b.Stage has every change of source, or 0.
func (b *Backtest) readWatermark(ctx context.Context, statusStore *topics.Store, source *config.Source) (int64, error) {
	liveSource := config.Find(b.LivePlan.Sources, source.Name)
	switch {
	case b.Stage == filter.Name && source.HasOwnTopic():
		return filter.ReadWatermark(ctx, b.Client, source)
	case liveSource == nil || liveSource.GetOrigin() != source.GetOrigin():
		return 0, nil
	case b.Stage == filter.Name:
		return ingest.ReadSourceWatermark(statusStore, source.Name)
	}
	statuses, err := topics.DecodeEntries[event.MatchStatus](statusStore, event.MatchStatusPrefix)
	getWatermark := func(status event.MatchStatus) int64 { return status.SourceWatermarks[source.Name] }
	return event.GetMinWatermark(statuses, b.LivePlan.Mapped.PartitionCount, getWatermark), err
}

// capWatermarks keeps b.Watermarks from passing the record at endOffset, the first that is not read. The fetch is
// uncommitted, because that record may belong to an open transaction, which hides all later records.
func (b *Backtest) capWatermarks(ctx context.Context, partition kafka.Partition, endOffset int64) error {
	unread, err := b.Client.FetchUncommitted(ctx, partition, endOffset)
	if err != nil || len(unread.Records) == 0 || unread.Records[0].TimeMillis <= 0 {
		return err
	}
	for _, source := range b.listSources() {
		key := getWatermarkKey(source)
		b.Watermarks[key] = min(b.Watermarks[key], unread.Records[0].TimeMillis*1000)
		if !source.HasCapturer() || source.Topic != partition.Topic {
			continue
		}
		for _, record := range unread.Records { // The first unread change may have been committed earlier.
			progress := cdc.ReadProgress(source.Format, &record, record.TimeMillis*1000)
			if progress.Kind == cdc.Commit && progress.TimeMicros > 0 {
				b.Watermarks[key] = min(b.Watermarks[key], progress.TimeMicros)
				break
			}
		}
	}
	return nil
}

// advanceWatermarks advances each candidate to b.Watermarks plus extraTime. It first stops 1 microsecond earlier, so
// that the second step applies the rows of any re-read.
func (b *Backtest) advanceWatermarks(ctx context.Context, extraTime time.Duration) error {
	for _, c := range b.candidates {
		nowMicros := time.Now().UnixMicro()
		for _, offsetMicros := range []int64{extraTime.Microseconds() - 1, extraTime.Microseconds()} {
			getTimeMicros := func(source *config.Source) int64 {
				if watermarkMicros := b.Watermarks[getWatermarkKey(source)]; watermarkMicros > 0 {
					return watermarkMicros + offsetMicros
				}
				return 0
			}
			for _, source := range c.Plan.Sources { // Re-read rows get the event time Now.
				if timeMicros := getTimeMicros(source.Source); timeMicros > 0 {
					nowMicros = min(nowMicros, timeMicros)
				}
			}
			c.Now = time.UnixMicro(nowMicros)
			if err := c.AdvanceWatermarks(ctx, getTimeMicros); err != nil {
				return err
			}
		}
	}
	return nil
}
