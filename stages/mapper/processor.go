// Package mapper is the map stage. It computes each change's key and fields, calling lookups if the side has any, and
// sends the row to its key's partition of the mapped topic. It also has the reread stage, which maps the rows that
// the match stage requests from the database.
package mapper

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"time"

	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/deadletter"
	"tallygate/stages/frame"
	"tallygate/stages/migration"
)

const StageName = plan.MapStage

// maxLookupBatchRecords limits a batch that can block on a database, so that watermarks and commits keep advancing.
const maxLookupBatchRecords = 16

// Options has the hooks of a dry run. Each may be nil.
type Options struct {
	// OnLog receives the arguments of log() in a key or map expression.
	OnLog func(label string, value expr.Value)
	// OnLookup receives each lookup call, such as `lookup.user(7)`, with its result.
	OnLookup func(call string, row expr.Row, err error)
}

func NewStage(p *plan.Plan, db Database) *stages.Stage { return NewStageWithOptions(p, db, Options{}) }

func NewStageWithOptions(p *plan.Plan, db Database, options Options) *stages.Stage {
	layout := p.GetConsumedLayout(StageName)
	stage := &stages.Stage{
		Name: StageName, Suffix: layout.GetSuffix(), Generation: p.Generation, OutputGeneration: p.Mapped.Epoch,
		Control: p.GetControl(StageName, plan.MatchStage), RetryDelays: listRetryDelays(p),
		Inputs: []kafka.Topic{p.GetInputTopic(StageName, layout)}, Outputs: []kafka.Topic{p.Topics.Mapped},
		FramedInput: true, PollTimeout: time.Second, ReusesInputBuffers: true, Stateful: true,
		GetRedrivePartition: frame.NewRouter(p.Topics.Filtered, func(entry *frame.Entry) []byte { return entry.RowID }),
		NewProcessor: func(task stages.TaskContext) (stages.Processor, error) {
			return newProcessor(p, db, task, options), nil
		},
	}
	if len(p.Topology.Lookups) > 0 {
		stage.BlocksOnIO, stage.MaxBatchRecords = true, maxLookupBatchRecords
	}
	needsKeyIndex := func(rule *plan.Rule) bool { return slices.ContainsFunc(rule.Sides, (*plan.Side).NeedsKeyIndex) }
	if p.IsRepartitioning(StageName) { // Pending retries are forwarded to the new topic without their delay.
		stage.Outputs, stage.RetryDelays = append(stage.Outputs, p.Topics.Filtered), nil
	} else if slices.ContainsFunc(p.Rules, needsKeyIndex) { // The rest of the state is too small to need a standby.
		stage.StandbyCount = p.Topology.Stages.Match.Standbys
	}
	return stage
}

func listRetryDelays(p *plan.Plan) (delays []time.Duration) {
	for _, delay := range p.Topology.Stages.Map.Retries {
		delays = append(delays, delay.Duration)
	}
	return delays
}

// processor maps one partition of the filtered topic.
type processor struct {
	*rowMapper
	plan      *plan.Plan
	task      stages.TaskContext
	sidesByID map[uint32]*plan.Side
	keyIndex  keyIndex

	watermarks     *frame.WatermarkTracker
	sentWatermarks map[uint32]frame.Watermark
	hasSentBarrier bool

	mapped *frame.Writer
	// loopback writes to the stage's input topic, or to its replacement during a repartition. The key index must be a
	// function of that input, so an indexed row with a lookup result passes through the topic again, followed by its
	// side's watermark.
	loopback           *frame.Writer
	loopbackWatermarks []frame.Entry
	// exportProgress is nil until a repartition seals the input topic.
	exportProgress *migration.Progress

	// output and isRestoring belong to the current step.
	output      *stages.Output
	isRestoring bool
}

func newProcessor(current *plan.Plan, db Database, task stages.TaskContext, options Options) *processor {
	p := &processor{
		rowMapper: newRowMapper(db, options), plan: current, task: task, sidesByID: map[uint32]*plan.Side{},
		watermarks: frame.OpenWatermarkTracker(task.State), sentWatermarks: map[uint32]frame.Watermark{},
		mapped: frame.NewWriter(current.Topics.Mapped), loopback: frame.NewWriter(current.Topics.Filtered),
	}
	for _, source := range current.Sources {
		for _, side := range source.Sides {
			p.sidesByID[side.ID] = side
		}
	}
	p.keyIndex = keyIndex{shard: task.State, processor: p, pendingRows: map[uint32][][]byte{}}
	if current.IsRepartitioning(StageName) {
		p.exportProgress = loadExportProgress(task.State)
	}
	return p
}

func (p *processor) Process(ctx context.Context, batch *stages.Batch, output *stages.Output) error {
	p.beginStep(ctx)
	p.output, p.isRestoring = output, batch.Restoring
	if !p.hasSentBarrier && !batch.Restoring {
		p.hasSentBarrier = true
		p.mapped.BroadcastPlanBarrier(p.plan.Generation)
	}
	var entry frame.Entry
	for _, retry := range batch.Retries {
		decodeErr := frame.DecodeEntries(retry.Value, &entry, func([]byte) {
			output.Counts[stages.OutcomeResumed]++
			output.Counts[p.mapChange(&entry, retry.AttemptCount)]++
		})
		if err := output.RejectUndecodable(&kafka.Record{Value: retry.Value}, decodeErr); err != nil {
			return err
		}
	}
	isStale := false
	visit := func(encoded []byte) { isStale = p.handleEntry(&entry, encoded) || isStale }
	for i := 0; i < len(batch.Records) && p.exportProgress == nil; i++ {
		record := &batch.Records[i]
		if err := output.RejectUndecodable(record, frame.DecodeEntries(record.Value, &entry, visit)); err != nil {
			return err
		}
		if isStale {
			return stages.ErrStaleGeneration
		}
	}
	p.keyIndex.applyPendingRows()
	p.after, p.before, p.meta = nil, nil, nil // They alias the step's input, and would prevent its collection.
	p.watermarks.Save()
	// A repartition holds all watermarks, so that none overtakes a forwarded change.
	if !p.plan.IsRepartitioning(StageName) && !batch.Restoring {
		p.sendWatermarks()
	}
	err := p.runExportStep(batch)
	p.loopbackWatermarks = nil
	p.mapped.Flush(output.Outbox)
	p.loopback.Flush(output.Outbox)
	return errors.Join(err, ctx.Err()) // A cancelled lookup must not count as a failed attempt.
}

// handleEntry reports whether entry is the barrier of a later plan than p.plan.
func (p *processor) handleEntry(entry *frame.Entry, encoded []byte) (isStale bool) {
	side := p.sidesByID[entry.ID]
	switch {
	case entry.Kind == frame.KindWatermark && side != nil:
		p.loopbackWatermarks = append(p.loopbackWatermarks, *entry)
		p.watermarks.Advance(frame.Watermark{TimeMicros: entry.TimeMicros}.NewUpdate(entry.ID, 0, 1))
	case entry.Kind == frame.KindWatermark:
		p.watermarks.Advance(entry)
	case entry.Kind == frame.KindPlanBarrier || entry.Kind == frame.KindSeal:
		if entry.Kind == frame.KindSeal && p.plan.IsRepartitioning(StageName) {
			p.exportProgress = new(migration.Progress)
		}
		return entry.GetGeneration() > p.plan.Generation
	case entry.Kind == frame.KindStateTransfer || entry.Kind == frame.KindRow:
		p.keyIndex.addEncodedRow(entry.ID, encoded)
	case !p.isRestoring || side != nil && entry.HasFlag(frame.FlagUsesKeyIndex) && !side.Projection.CallsLookup:
		p.output.Counts[stages.OutcomeRead]++
		p.output.Counts[p.mapChange(entry, 0)]++
	}
	return false
}

// sendWatermarks forwards the watermarks that have advanced. A side with its own watermark holds it at the side's
// earliest pending retry, and during a backfill sends none until the watermark with the rule's ID marks its end.
func (p *processor) sendWatermarks() {
	for i := range p.loopbackWatermarks {
		p.mapped.Broadcast(&p.loopbackWatermarks[i])
	}
	for _, source := range p.plan.Sources {
		p.sendWatermark(source.ID, p.watermarks.Get(source.ID))
		p.sendWatermark(source.GetSnapshotWatermarkID(), p.watermarks.Get(source.GetSnapshotWatermarkID()))
	}
	for i, rule := range p.plan.Rules {
		revision, backfillWatermark := p.plan.Revisions[i], p.watermarks.Get(rule.ID)
		if revision.Frozen || revision.Backfilling && backfillWatermark.TimeMicros == 0 {
			continue
		}
		p.sendWatermark(rule.ID, backfillWatermark)
		for _, side := range rule.Sides {
			if side.GetWatermarkID() == side.Source.ID {
				continue
			}
			watermark := p.watermarks.Get(side.Source.ID)
			if retryMicros, found := p.output.GetEarliestPendingTime(uint64(side.ID)); found {
				watermark.TimeMicros = min(watermark.TimeMicros, retryMicros)
			}
			p.sendWatermark(side.ID, watermark)
		}
	}
}

func (p *processor) sendWatermark(id uint32, watermark frame.Watermark) {
	if watermark == p.sentWatermarks[id] {
		return
	}
	p.sentWatermarks[id] = watermark
	update := watermark.NewUpdate(id, int(p.task.Index), p.task.PartitionCount)
	if side := p.sidesByID[id]; side != nil && side.NeedsKeyIndex() {
		p.loopback.WriteToPartition(int(p.task.Index), update)
	} else {
		p.mapped.Broadcast(update)
	}
}

// rowStateFlags are those that mapping determines.
const rowStateFlags = frame.FlagLive | frame.FlagEvaluationFailed

// mapChange upserts the row under its new key, and retracts it from its old key if that differs.
func (p *processor) mapChange(change *frame.Entry, attemptCount int) stages.Outcome {
	side := p.sidesByID[change.ID]
	if side == nil {
		return stages.OutcomeFiltered
	}
	if change.Kind == frame.KindTruncate {
		p.mapped.Broadcast(change)
		return stages.OutcomePassed
	}
	row := frame.Entry{
		Kind: frame.KindRow, Flags: change.Flags &^ (rowStateFlags | frame.FlagHasBefore), ID: change.ID,
		TimeMicros: change.TimeMicros, Version: change.Version, RowID: change.RowID, Position: change.Position,
	}
	p.bindChange(change, side)
	outcome := stages.OutcomeFiltered
	if change.HasFlag(frame.FlagLive) {
		outcome = p.mapAfterImage(side, change, attemptCount, &row)
	} else if change.HasFlag(frame.FlagHasBefore) {
		outcome = stages.OutcomePassed
	}
	if outcome == stages.OutcomeDelayed {
		return outcome
	}
	if change.HasFlag(frame.FlagHasBefore) && !side.IsPerChange() {
		row.Meta = p.computeOldKey(side, change)
	}
	switch {
	case !change.HasFlag(frame.FlagUsesKeyIndex):
		p.emitRow(&row, row.Meta)
	case side.Projection.CallsLookup:
		p.loopback.Write(row.RowID, &row)
	default:
		p.keyIndex.addRow(&row)
	}
	return outcome
}

// mapAfterImage sets the key, fields and flags of row from the after image of change.
func (p *processor) mapAfterImage(side *plan.Side, change *frame.Entry, attemptCount int, row *frame.Entry) stages.Outcome {
	err := p.mapKey(side, &p.after, row)
	if err == nil && !p.isRestoring { // Restoring the key index needs only the key.
		err = p.mapFields(side, &p.after, row)
	}
	if err == nil && !change.HasFlag(frame.FlagEvaluationFailed) {
		row.Flags |= frame.FlagLive
		return stages.OutcomePassed
	}
	row.After = nil
	if change.HasFlag(frame.FlagPurged) {
		return stages.OutcomePassed
	}
	row.Flags |= frame.FlagEvaluationFailed
	isKeyless := len(row.Key) == 0
	if isKeyless {
		row.Key = frame.AppendPlaceholderKey(nil, change.RowID)
	}
	if change.HasFlag(frame.FlagEvaluationFailed) { // The filter stage has written the dead letter.
		return stages.OutcomePassed
	}
	change.Flags &^= frame.FlagBackfill // A retry or redrive applies to the revision that is live at that time.
	value := frame.AppendEntry(nil, change)
	_, isRetryable := errors.AsType[retryableLookupError](err)
	if isRetryable && p.scheduleRetry(change, value, attemptCount) {
		return stages.OutcomeDelayed
	}
	deadLetter := deadletter.New(side, change.RowID, frame.ExpandPosition(change.Position, side.Source.Topic), err)
	deadLetter.AttemptCount, deadLetter.RowVersion, deadLetter.Keyless = attemptCount+1, change.Version, isKeyless
	p.output.AddDeadLetter(deadLetter, stages.DeadLetterInput{Value: value})
	return stages.OutcomeDead
}

// scheduleRetry returns false if change has used all its attempts. value is a frame that has only change.
func (p *processor) scheduleRetry(change *frame.Entry, value []byte, attemptCount int) bool {
	if p.plan.IsRepartitioning(StageName) {
		p.loopback.Write(change.RowID, change)
		return true
	}
	return p.output.ScheduleRetry(stages.Retry{
		Value: value, AttemptCount: attemptCount, OrderingKey: uint64(change.ID), EventTime: change.TimeMicros,
	})
}

// computeOldKey returns the key of the before image of change, or nil. The result is valid until the next call.
func (p *processor) computeOldKey(side *plan.Side, change *frame.Entry) []byte {
	var err error
	p.oldKey, err = p.appendKey(p.oldKey[:0], side, &p.before)
	switch {
	case err == nil:
		return p.oldKey
	case change.HasFlag(frame.FlagReplaces):
		return frame.AppendPlaceholderKey(nil, change.RowID)
	}
	return nil
}

// emitRow sends row to its key if it has one, and a retraction to oldKey if that is a different key.
func (p *processor) emitRow(row *frame.Entry, oldKey []byte) {
	if p.isRestoring {
		return
	}
	upsert := *row
	upsert.Flags, upsert.Meta = row.Flags&^frame.FlagUsesKeyIndex, nil
	if len(oldKey) > 0 && !bytes.Equal(oldKey, row.Key) {
		retraction := upsert
		retraction.Flags &^= rowStateFlags | frame.FlagPurged
		retraction.Key, retraction.After, retraction.Before = oldKey, nil, nil
		p.mapped.Write(oldKey, &retraction)
		upsert.Flags &^= frame.FlagReplaces
	}
	if len(upsert.Key) > 0 {
		p.mapped.Write(upsert.Key, &upsert)
	}
}
