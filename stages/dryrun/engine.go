// Package dryrun runs the production filter, map and match stages in one goroutine, on in-memory topics and with a
// processing time that the caller sets. Backtests, previews, traces, column sampling, `check` and `test` select the
// input of an Engine and format what its Observer receives, so their results cannot diverge from production.
package dryrun

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
	"tallygate/stages/mapper"
	"tallygate/stages/match"
	"tallygate/state"
)

const (
	maxBatchRecords = 1 << 14
	// With these, most keys of a bulk load get all their changes in one step, so their state is never read back.
	bulkMatchPartitionCount = 128
	bulkStepBudgetBytes     = 16 << 20
)

type Options struct {
	Observer
	// Database may be nil if the rules make no lookups and no re-reads.
	Database mapper.Database
	// DisablesRereads makes each key that needs a re-read unverifiable. Database then serves only lookups.
	DisablesRereads bool
	// DisablesRetries makes a failed lookup a dead letter at once.
	DisablesRetries bool
	// StateDirectory has the stages' state. If it is empty, the state is in memory.
	StateDirectory string
	// IsBulkLoad optimizes the match stage for many changes that have the same event time.
	IsBulkLoad bool
}

// Engine runs the stages of one plan. It is not safe for concurrent use.
type Engine struct {
	Plan *plan.Plan
	// Now is the processing time of each step.
	Now time.Time
	// Matcher is the processor of the match stage's first partition, which has all keys unless IsBulkLoad is set.
	Matcher *match.Matcher

	observer Observer
	broker   Broker
	workers  []*Worker
	// consumed has the partitions that a task reads. The records of any other are discarded.
	consumed map[kafka.Partition]bool
}

// NewFilterEngine returns an engine that supports only FilterRecords. It has no state, and needs no Close.
func NewFilterEngine(p *plan.Plan, observer Observer) *Engine {
	return &Engine{Plan: p, Now: time.Now(), observer: observer, broker: Broker{}, consumed: map[kafka.Partition]bool{}}
}

// Open returns an engine for topology. It resumes from the state that SaveState left in options.StateDirectory.
func Open(topology *config.Topology, options Options) (*Engine, error) {
	local := *topology
	local.Kafka = cmp.Or(local.Kafka, &config.Kafka{Prefix: "local"})
	settings := &local.Stages
	settings.Filter.Partitions, settings.Map.Partitions, settings.Match.Partitions, settings.Alert.Partitions = 1, 1, 1, 1
	db, matchOptions := options.Database, match.Options{OnLog: options.OnLog}
	if options.IsBulkLoad {
		settings.Match.Partitions, matchOptions.StepBudgetBytes = bulkMatchPartitionCount, bulkStepBudgetBytes
	}
	if options.DisablesRetries {
		settings.Map.Retries = nil
	}
	if options.DisablesRereads {
		db = unindexedDatabase{db}
	}
	_, p, err := plan.NewInMemoryLog(&local)
	if err != nil {
		return nil, err
	}

	e := NewFilterEngine(p, options.Observer)
	stateOptions := state.Options{Log: slog.New(slog.DiscardHandler)}
	if options.StateDirectory == "" {
		stateOptions.FS, stateOptions.MemoryBytes = state.NewMemoryFS(), state.SmallMemoryBytes
	}
	for _, stage := range []*stages.Stage{
		e.newFilterStage(false),
		mapper.NewStageWithOptions(p, db, mapper.Options{OnLog: options.OnLog, OnLookup: options.OnLookup}),
		match.NewStageWithOptions(p, matchOptions),
		mapper.NewRereadStage(p, db, func() time.Time { return e.Now }, stateOptions.Log),
	} {
		worker := &Worker{Stage: stage}
		e.workers = append(e.workers, worker)
		if err := worker.Start(e.broker, p.Topics, options.StateDirectory, stateOptions, nil); err != nil {
			return nil, errors.Join(err, e.Close())
		}
		for _, task := range worker.Tasks {
			task.ListFetchOffsets(func(partition kafka.Partition, _ int64) { e.consumed[partition] = true })
			if e.Matcher == nil {
				e.Matcher, _ = task.GetProcessor().(*match.Matcher)
			}
		}
	}
	return e, nil
}

func (e *Engine) newFilterStage(isReplay bool) *stages.Stage {
	return filter.NewStageWithOptions(e.Plan, filter.Options{Callbacks: e.observer.Callbacks, IsReplay: isReplay})
}

// unindexedDatabase fails each re-read as if the key's columns had no index.
type unindexedDatabase struct{ mapper.Database }

func (unindexedDatabase) Reread(context.Context, string, []string, []string) ([]database.Row, error) {
	return nil, database.ErrUnindexed
}

func (unindexedDatabase) WaitForCapture(context.Context, string) error { return nil }

// SaveState flushes the state of an idle engine to Options.StateDirectory.
func (e *Engine) SaveState() (err error) {
	for _, worker := range e.workers {
		if worker.Store != nil {
			err = errors.Join(err, worker.Store.Flush())
		}
	}
	return err
}

// Close releases the state without saving it.
func (e *Engine) Close() (err error) {
	for _, worker := range e.workers {
		err = errors.Join(err, worker.Stop())
	}
	return err
}

// SendChange queues envelope, which should have a TargetSource, for the next RunUntilIdle.
func (e *Engine) SendChange(envelope *change.Envelope) {
	e.broker.SendChange(e.Plan.Topics.Changes, envelope)
}

// SendEntries queues the entries that write emits as input of stage, which is plan.MapStage or plan.MatchStage.
func (e *Engine) SendEntries(stage string, write func(*frame.Writer)) {
	writer, outbox := frame.NewWriter(e.Plan.GetInputTopic(stage, *e.Plan.GetLayout(stage))), kafka.Outbox{}
	write(writer)
	writer.Flush(outbox)
	e.broker.WriteRecords(outbox)
}

// FilterRecords runs the filter stage on records of a Kafka partition, and then calls RunUntilIdle. It advances no
// watermark. It returns the commitMetadata for the partition's next records.
func (e *Engine) FilterRecords(
	ctx context.Context, partition kafka.Partition, commitMetadata string, records []kafka.Record,
) (string, error) {
	if len(records) == 0 {
		return commitMetadata, nil
	}
	commits := map[kafka.Partition]kafka.Commit{partition: {Metadata: commitMetadata}}
	task, err := stages.NewTask(e.newFilterStage(true), e.Plan.Topics, stages.TaskContext{Partition: partition}, commits)
	if err != nil {
		return "", err
	}
	nextOffset := records[len(records)-1].Offset + 1
	task.AddRecords(&kafka.FetchResult{Partition: partition, Records: records, NextOffset: nextOffset})
	for task.IsRunnable() {
		if err := e.runStep(ctx, task); err != nil {
			return "", err
		}
	}
	return task.GetCommits()[partition].Metadata, e.RunUntilIdle(ctx)
}

// AdvanceWatermarks sets each source's watermark to the result of getTimeMicros, unless that is 0, and then calls
// RunUntilIdle. A re-read that this causes has the event time Now, so its rows need a later watermark.
func (e *Engine) AdvanceWatermarks(ctx context.Context, getTimeMicros func(*config.Source) int64) error {
	for _, source := range e.Plan.Sources {
		if timeMicros := getTimeMicros(source.Source); timeMicros != 0 {
			watermark := change.Watermark{Source: source.Name, ShardCount: 1, TimeMicros: timeMicros}
			e.broker.SendWatermarks(e.Plan.Topics.Changes, watermark)
		}
	}
	return e.RunUntilIdle(ctx)
}

// RunUntilIdle runs the stages until no task has work at Now, and then reports their cases and dead letters.
func (e *Engine) RunUntilIdle(ctx context.Context) error {
	for hasWork := true; hasWork && ctx.Err() == nil; {
		hasWork = false
		for _, worker := range e.workers {
			for _, task := range worker.Tasks {
				if !e.broker.HasWork(task, e.Now) {
					continue
				}
				hasWork = true
				if err := e.consumeBatch(ctx, task); err != nil {
					return err
				}
			}
		}
	}
	return cmp.Or(ctx.Err(), e.drainOutputs())
}

// consumeBatch runs one step of task on records from the broker, and deletes the records that it commits.
func (e *Engine) consumeBatch(ctx context.Context, task *stages.Task) error {
	task.ListFetchOffsets(func(partition kafka.Partition, offset int64) {
		if offset >= 0 {
			task.AddRecords(e.broker.Fetch(partition, offset, maxBatchRecords))
		}
	})
	if err := e.runStep(ctx, task); err != nil {
		return err
	}
	for partition, commit := range task.GetCommits() {
		log := e.broker.GetLog(partition)
		// The copy releases the committed records' memory.
		log.Records = append([]kafka.Record(nil), log.Records[commit.Offset-log.StartOffset:]...)
		log.StartOffset = commit.Offset
	}
	return nil
}

func (e *Engine) runStep(ctx context.Context, task *stages.Task) error {
	outbox, err := task.RunStep(ctx, e.Now)
	if err != nil {
		return err
	}
	e.broker.WriteRecords(outbox)
	return cmp.Or(task.CompleteStep(outbox), e.reportMappedRows(outbox))
}

// GetNextRetryTime returns the earliest due time of a pending retry, or zero if there is none.
func (e *Engine) GetNextRetryTime() (earliest time.Time) {
	for _, worker := range e.workers {
		for _, task := range worker.Tasks {
			dueTime := task.GetNextRetryTime()
			if !dueTime.IsZero() && (earliest.IsZero() || dueTime.Before(earliest)) {
				earliest = dueTime
			}
		}
	}
	return earliest
}

// Observer receives the results of each stage. Each callback may be nil. Only cases and dead letters remain valid
// after the call.
type Observer struct {
	// These observe the filter stage. OnLog also receives the log() calls of the later stages.
	filter.Callbacks
	// OnLookup receives each lookup call of the map stage, with its result.
	OnLookup func(call string, row expr.Row, err error)
	// OnMappedRow receives each row or retraction that the map stage emits, unless its key could not be evaluated.
	OnMappedRow func(*frame.Entry)
	OnCase      func(*event.Case)
	// OnDeadLetter receives each new dead letter, with the name of its stage.
	OnDeadLetter func(stage string, deadLetter stages.DeadLetter)
}

func (e *Engine) reportMappedRows(outbox kafka.Outbox) error {
	if e.observer.OnMappedRow == nil {
		return nil
	}
	var entry frame.Entry
	for i := range e.Plan.Topics.Mapped.PartitionCount {
		for _, record := range outbox[e.Plan.Topics.Mapped.Partition(i)] {
			err := frame.DecodeEntries(record.Value, &entry, func([]byte) {
				if entry.Kind == frame.KindRow && !frame.IsPlaceholderKey(entry.Key) {
					e.observer.OnMappedRow(&entry)
				}
			})
			if err != nil {
				return err
			}
		}
	}
	return nil
}

// drainOutputs reports the cases and dead letters, and then deletes the partitions that no task consumes.
func (e *Engine) drainOutputs() error {
	defer maps.DeleteFunc(e.broker, func(partition kafka.Partition, _ *Log) bool { return !e.consumed[partition] })
	if e.observer.OnDeadLetter != nil {
		for _, worker := range e.workers {
			topic := e.Plan.Topics.GetDeadLetterTopic(worker.Stage.Name)
			err := visitTopic(e.broker, topic, stages.DecodeDeadLetter, func(deadLetter stages.DeadLetter) {
				if !deadLetter.Superseded {
					e.observer.OnDeadLetter(worker.Stage.Name, deadLetter)
				}
			})
			if err != nil {
				return err
			}
		}
	}
	if e.observer.OnCase == nil {
		return nil
	}
	return visitTopic(e.broker, e.Plan.Topics.Cases, event.DecodeCase, e.observer.OnCase)
}

func visitTopic[T any](broker Broker, topic kafka.Topic, decode func([]byte) (T, error), visit func(T)) error {
	for i := range topic.PartitionCount {
		for _, record := range broker.GetLog(topic.Partition(i)).Records {
			value, err := decode(record.Value)
			if err != nil {
				return err
			}
			visit(value)
		}
	}
	return nil
}
