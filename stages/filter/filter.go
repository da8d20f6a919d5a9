// Package filter is the first stage. It consumes the changes topic and users' topics, evaluates each side's filter
// on each change, and emits the columns that the side reads. It also generates the watermarks of users' topics.
package filter

import (
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"sort"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/frame"
)

// Name identifies the stage in consumer groups, dead letters and metrics.
const Name = "filter"

// Callbacks observe a dry run. Each may be nil, and its arguments are valid only during the call.
type Callbacks struct {
	// OnChange receives each decoded change, even if no side reads its source.
	OnChange   func(*plan.Source, *change.Change)
	OnDecision func(Decision)
	// OnLog receives the arguments of each log() call of an expression.
	OnLog func(label string, value expr.Value)
}

type Options struct {
	Callbacks
	// IsReplay means that the input is a range of retained records, which must not advance any watermark.
	IsReplay bool
	// monitors has the progressMonitor of each source that has a capturer, by source ID. Only NewLiveStage sets it.
	monitors map[uint32]*progressMonitor
}

// Decision is the result of filtering one change for one side.
type Decision struct {
	Side   *plan.Side
	Change *change.Change
	Meta   expr.Row
	// Entry has no flags if nothing is emitted. It is nil if the source's purge expression failed.
	Entry    *frame.Entry
	IsPurged bool
	Err      error
}

// IsPassed reports whether the row is on the side after the change.
func (d Decision) IsPassed() bool { return d.Err == nil && d.Entry.HasFlag(frame.FlagLive) }

// NewStage returns the filter stage of p. A process that runs the stage on Kafka needs NewLiveStage.
func NewStage(p *plan.Plan) *stages.Stage { return NewStageWithOptions(p, Options{}) }

func NewStageWithOptions(p *plan.Plan, options Options) *stages.Stage {
	externalTopics := p.ListInputs()
	delete(externalTopics, p.Topics.Changes.Name)
	return &stages.Stage{
		Name: Name, Generation: p.Generation, Control: p.GetControl(Name, plan.MapStage),
		Inputs: []kafka.Topic{p.Topics.Changes}, Outputs: []kafka.Topic{p.Topics.Filtered},
		ExternalTopics: externalTopics, AddedTopics: listAddedTopics(p), ReusesInputBuffers: true,
		NewProcessor: func(task stages.TaskContext) (stages.Processor, error) {
			return newProcessor(newChangeFilter(p, options), task), nil
		},
	}
}

func newProcessor(filter *changeFilter, task stages.TaskContext) stages.Processor {
	if task.Topic == filter.changesTopic.Name {
		return &changesProcessor{changeFilter: filter, task: task, sourcesByTable: map[string][]*plan.Source{}}
	}
	return newTopicProcessor(filter, task)
}

// listAddedTopics returns the users' topics that only backfilling revisions read. It returns nil once the backfill's
// offset ranges are fixed.
func listAddedTopics(p *plan.Plan) []string {
	if p.Backfill == nil || p.Backfill.Ranges != nil {
		return nil
	}
	inputs := p.ListInputs()
	for i, revision := range p.Revisions {
		if revision.Backfilling || revision.Frozen {
			continue
		}
		for _, side := range p.Rules[i].Sides {
			delete(inputs, side.Source.Topic)
		}
	}
	return slices.Collect(maps.Keys(inputs))
}

// BackfillName identifies the backfill stage, which runs in the filter role.
const BackfillName = "replay"

// NewBackfillStage returns the stage that filters the retained changes for the backfilling rule revisions of p.
// It returns nil unless p has a backfill whose offset ranges are fixed.
func NewBackfillStage(p *plan.Plan) *stages.Stage {
	if p.Backfill == nil || p.Backfill.Ranges == nil {
		return nil
	}
	return &stages.Stage{
		Name: BackfillName, Suffix: fmt.Sprint("-", p.Backfill.Generation), DeadLetterStage: Name,
		Generation: p.Generation, Control: p.Controls[BackfillName],
		OffsetRanges: p.Backfill.Ranges, Outputs: []kafka.Topic{p.Topics.Filtered},
		NewProcessor: func(task stages.TaskContext) (stages.Processor, error) {
			backfillPlan, err := p.CompileForBackfill()
			if err != nil {
				return nil, err
			}
			filter := newChangeFilter(backfillPlan, Options{IsReplay: true})
			processor, ranges := newProcessor(filter, task), p.Backfill.Ranges
			rangeIndex := slices.IndexFunc(ranges, func(r stages.OffsetRange) bool { return r.Partition == task.Partition })
			if topic, isTopic := processor.(*topicProcessor); isTopic {
				topic.timeLimitMicros = getMaxLiveTimeMicros(ranges[rangeIndex])
			}
			return &backfillProcessor{processor, filter.output, p, rangeIndex}, nil
		},
	}
}

// backfillProcessor filters one offset range. Each backfilling revision has a watermark with one channel per range,
// which advances from 0 to 1 when that range is complete.
type backfillProcessor struct {
	// processor is nil once the range is complete.
	processor  stages.Processor
	output     *frame.Writer
	plan       *plan.Plan
	rangeIndex int
}

// getMaxLiveTimeMicros returns the maximum time that the live stage assigned to a record of offsets. A future
// timestamp is replaced by the processing time, so without this cap its backfill would supersede later changes.
func getMaxLiveTimeMicros(offsets stages.OffsetRange) int64 {
	if offsets.CommitMetadata == "" { // An earlier release planned the backfill.
		return math.MaxInt64
	}
	_, metadata := stages.ReadCommitMetadata(kafka.Commit{Metadata: offsets.CommitMetadata})
	return parsePartitionTimes(metadata).maxRecordMicros
}

func (p *backfillProcessor) Process(ctx context.Context, in *stages.Batch, out *stages.Output) error {
	ranges := p.plan.Backfill.Ranges
	endOffset := ranges[p.rangeIndex].Until
	out.Finished = in.NextOffset >= endOffset
	if p.processor == nil {
		return nil
	}
	batch := *in
	batch.Records = in.Records[:sort.Search(len(in.Records), func(i int) bool { return in.Records[i].Offset >= endOffset })]
	if err := p.processor.Process(ctx, &batch, out); err != nil || !out.Finished {
		return err
	}
	p.processor = nil
	for _, revision := range p.plan.Revisions {
		if revision.Backfilling {
			p.output.Broadcast(frame.Watermark{TimeMicros: 1}.NewUpdate(revision.ID, p.rangeIndex, len(ranges)))
		}
	}
	p.output.Flush(out.Outbox)
	return nil
}
