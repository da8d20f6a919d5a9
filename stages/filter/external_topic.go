package filter

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"math"
	"slices"
	"strconv"
	"time"

	"tallygate/internal/cdc"
	"tallygate/internal/change"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/metadata"
	"tallygate/internal/plan"
	"tallygate/internal/varint"
	"tallygate/internal/violation"
	"tallygate/stages"
	"tallygate/stages/deadletter"
	"tallygate/stages/frame"
)

const (
	// watermarkInterval is the minimum advance of a caught-up partition's watermark between two updates.
	watermarkInterval = 400 * time.Millisecond
	// Within a backlog, the watermark advances to the minimum record time of each block of offsetsPerBlock offsets.
	// With the maximum, one producer whose clock is ahead would make the following records late.
	offsetsPerBlock = 1024

	originHeader        = "tallygate-origin"
	originFormatVersion = 2
)

// partitionTimes is the state of a partition of a user's topic. It is stored in the commit metadata.
type partitionTimes struct {
	// maxRecordMicros is the source of recordOrigin.MaxTimeMicros.
	maxRecordMicros int64
	// These are the maximum times of a capturer's changes and of its snapshot rows.
	maxCommitMicros, maxSnapshotMicros int64
}

func parsePartitionTimes(metadata string) (t partitionTimes) {
	_, _ = fmt.Sscan(metadata, &t.maxRecordMicros, &t.maxCommitMicros, &t.maxSnapshotMicros) // Missing times are 0.
	return t
}

func (t partitionTimes) formatMetadata() string {
	if t.maxCommitMicros == 0 && t.maxSnapshotMicros == 0 {
		return strconv.FormatInt(t.maxRecordMicros, 10)
	}
	return fmt.Sprint(t.maxRecordMicros, t.maxCommitMicros, t.maxSnapshotMicros)
}

// getRecordTimeMicros returns the Kafka timestamp of record, or nowMicros if that is missing or in the future.
func getRecordTimeMicros(record *kafka.Record, nowMicros int64) int64 {
	if record.TimeMillis > 0 && record.TimeMillis <= nowMicros/1000 {
		return record.TimeMillis * 1000
	}
	return nowMicros
}

// topicProcessor filters one partition of a user's topic. The topic has no watermarks, so it generates them.
type topicProcessor struct {
	*recordFilter
	task stages.TaskContext
	// timeLimitMicros caps record times and versions in a backfill. If it is 0, it caps only the versions.
	timeLimitMicros int64
	// capturers has the watermark of each source that has a capturer, by source ID.
	capturers map[uint32]*capturerWatermark

	// These generate the watermark of the sources that have no capturer.
	blockIndex, blockMinTimeMicros          int64
	watermarkMicros, emittedWatermarkMicros int64
}

func newTopicProcessor(filter *changeFilter, task stages.TaskContext) *topicProcessor {
	p := &topicProcessor{
		recordFilter: newRecordFilter(filter, task.Partition), task: task, timeLimitMicros: math.MaxInt64,
		capturers: map[uint32]*capturerWatermark{}, blockIndex: -1,
	}
	p.times = parsePartitionTimes(task.CommitMetadata)
	for _, source := range p.topicSources {
		if source.HasCapturer() {
			p.capturers[source.ID] = &capturerWatermark{maxDelay: source.MaxDelay}
		}
	}
	return p
}

func (p *topicProcessor) Process(ctx context.Context, in *stages.Batch, out *stages.Output) error {
	nowMicros := min(in.Now.UnixMicro(), cmp.Or(p.timeLimitMicros, math.MaxInt64))
	versionLimit := max(p.timeLimitMicros, 1) // The zero version is reserved for re-read rows.
	for i := range in.Records {
		record := &in.Records[i]
		timeMicros := getRecordTimeMicros(record, nowMicros)
		if blockIndex := record.Offset / offsetsPerBlock; blockIndex != p.blockIndex {
			p.watermarkMicros = max(p.watermarkMicros, p.blockMinTimeMicros)
			p.blockIndex, p.blockMinTimeMicros = blockIndex, math.MaxInt64
		}
		p.blockMinTimeMicros = min(p.blockMinTimeMicros, timeMicros)
		p.times.maxRecordMicros = max(p.times.maxRecordMicros, min(timeMicros, versionLimit))
		p.filterRecord(record, recordOrigin{
			Partition: p.task.Partition, Incarnation: p.task.Incarnation, Offset: record.Offset,
			TimeMicros: timeMicros, MaxTimeMicros: p.times.maxRecordMicros,
		}, out)
	}
	p.advanceWatermarks(ctx, in.CaughtUpTime)
	out.CommitMetadata = p.times.formatMetadata()
	p.flushOutput(out)
	return nil
}

func (p *topicProcessor) advanceWatermarks(ctx context.Context, caughtUpTime time.Time) {
	minAdvanceMicros := int64(1)
	if !caughtUpTime.IsZero() {
		// Kafka truncates timestamps to milliseconds, so the next record's may precede caughtUpTime.
		p.watermarkMicros = max(p.watermarkMicros, caughtUpTime.UnixMilli()*1000)
		minAdvanceMicros = watermarkInterval.Microseconds()
	}
	hasAdvanced := p.watermarkMicros-p.emittedWatermarkMicros >= minAdvanceMicros
	if hasAdvanced {
		p.emittedWatermarkMicros = p.watermarkMicros
	}
	for _, source := range p.topicSources {
		watermark, isDue := frame.Watermark{TimeMicros: p.watermarkMicros}, hasAdvanced
		if capturer := p.capturers[source.ID]; capturer != nil {
			if monitor := p.options.monitors[source.ID]; monitor != nil {
				capturer.addObservation(monitor.getObservation(ctx))
			}
			watermark, isDue = capturer.advanceWatermark(caughtUpTime, p.times.maxSnapshotMicros)
		}
		if isDue {
			p.emitWatermark(watermark, source.ID, int(p.task.Index), p.task.PartitionCount)
		}
	}
}

// recordFilter decodes the records of one partition of a user's topic, and filters their changes.
type recordFilter struct {
	*changeFilter
	topicSources []topicSource
	times        partitionTimes
	change       change.Change
	// position is the current record's "TOPIC/PARTITION@OFFSET". The offset starts at index offsetIndex.
	position    []byte
	offsetIndex int
}

type topicSource struct {
	*plan.Source
	reader *cdc.Reader
	// onChange is stored to avoid allocating a closure for each record.
	onChange func(*change.Change)
}

func newRecordFilter(filter *changeFilter, partition kafka.Partition) *recordFilter {
	prefix := partition.String() + "@"
	f := &recordFilter{changeFilter: filter, position: []byte(prefix), offsetIndex: len(prefix)}
	for _, source := range filter.sources {
		if source.Topic == partition.Topic && (len(source.Sides) > 0 || filter.options.OnChange != nil) {
			f.topicSources = append(f.topicSources, topicSource{source, cdc.NewReader(source.Source), func(c *change.Change) {
				f.trackCapturerTime(source, c)
				f.filterChange(source, c)
			}})
		}
	}
	return f
}

// trackCapturerTime updates f.times, and makes the commit times of a partition monotonic.
func (f *recordFilter) trackCapturerTime(source *plan.Source, c *change.Change) {
	switch {
	case !source.HasCapturer():
	case c.Op == change.Read:
		f.times.maxSnapshotMicros = max(f.times.maxSnapshotMicros, c.TimeMicros)
	default:
		// Some capturers report the statement's start time. Its commit was no earlier than the preceding commits.
		f.times.maxCommitMicros = max(f.times.maxCommitMicros, c.TimeMicros)
		c.TimeMicros = f.times.maxCommitMicros
	}
}

func (f *recordFilter) filterRecord(record *kafka.Record, origin recordOrigin, out *stages.Output) {
	f.position = strconv.AppendInt(f.position[:f.offsetIndex], origin.Offset, 10)
	// Offsets restart in each incarnation, so the incarnation is part of the default row ID and of the version.
	rowID, version := f.position, change.Version{uint64(origin.MaxTimeMicros + origin.Incarnation), uint64(origin.Offset)}
	if origin.Incarnation > 0 {
		rowID = strconv.AppendInt(append(rowID, '~'), origin.Incarnation, 10)
	}
	if record.Unreadable != nil {
		f.rejectBatch(rowID, record.Unreadable, out)
		return
	}
	if !violation.IsMarker(record) {
		for _, source := range f.topicSources {
			c := &f.change
			*c = change.Change{
				Op: change.Create, ID: rowID, Position: f.position, TimeMicros: origin.TimeMicros, Version: version,
			}
			f.meta = metadata.Row{Change: c, Record: record, Topic: origin.Topic}
			if err := source.reader.ReadChanges(record, &f.meta, c, source.onChange); err != nil {
				f.rejectChange(source.Source, c, err)
			}
		}
	}
	f.finishRecord(out, func() stages.DeadLetterInput {
		return newRedriveInput(record, origin, f.changesTopic.Partition(0))
	})
}

// rejectBatch emits a dead letter for each side that reads the partition. These have no input to redrive.
func (f *recordFilter) rejectBatch(rowID []byte, batch *recordbatch.Unreadable, out *stages.Output) {
	out.Counts[stages.OutcomeRead] += batch.RecordCount
	out.Counts[stages.OutcomeDead] += batch.RecordCount
	for _, source := range f.topicSources {
		for _, side := range source.Sides {
			deadLetter := deadletter.New(side, rowID, string(f.position), batch)
			deadLetter.Keyless = true
			out.AddDeadLetter(deadLetter, stages.DeadLetterInput{})
		}
	}
}

// recordOrigin is the position and time of a record in a user's topic. A redrive must not write to that topic, so it
// writes to the changes topic with this in originHeader. For a record of the changes topic, Topic is empty.
type recordOrigin struct {
	FormatVersion int `json:"v"`
	kafka.Partition
	// Incarnation is stages.TaskContext.Incarnation.
	Incarnation int64 `json:"incarnation,omitempty"`
	Offset      int64 `json:"offset"`
	TimeMicros  int64 `json:"ts_us"`
	// MaxTimeMicros is the partition's maximum record time up to Offset. Row versions start with it, so they
	// increase with the offset despite producers' clock skew, and follow time across partitions.
	MaxTimeMicros int64 `json:"latest_us"`
}

// decodeOrigin returns nil if record is not redriven.
func decodeOrigin(record *kafka.Record) (*recordOrigin, error) {
	if len(record.Headers) == 0 || record.Headers[len(record.Headers)-1].Key != originHeader {
		return nil, nil
	}
	origin := new(recordOrigin)
	if err := json.Unmarshal(record.Headers[len(record.Headers)-1].Value, origin); err != nil {
		return nil, err
	}
	return origin, varint.CheckVersion("a redriven record", origin.FormatVersion, originFormatVersion)
}

// newRedriveInput returns a copy of record for the partition target, with origin as its last header.
func newRedriveInput(record *kafka.Record, origin recordOrigin, target kafka.Partition) stages.DeadLetterInput {
	origin.FormatVersion = originFormatVersion
	encoded, _ := json.Marshal(origin) // Strings and integers cannot fail to encode.
	headers := slices.DeleteFunc(slices.Clone(record.Headers), func(header recordbatch.Header) bool {
		return header.Key == originHeader
	})
	headers = append(headers, recordbatch.Header{Key: originHeader, Value: encoded})
	return stages.DeadLetterInput{Partition: target, Key: record.Key, Value: record.Value, Headers: headers}
}
