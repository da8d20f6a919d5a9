package filter

import (
	"fmt"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/metadata"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/deadletter"
	"tallygate/stages/frame"
)

// changeFilter turns a change into at most one entry of the filtered topic for each side of its source.
type changeFilter struct {
	options      Options
	sources      []*plan.Source
	changesTopic kafka.Topic
	output       *frame.Writer

	scope expr.Scope
	meta  metadata.Row
	// entry and rowID are reused to avoid allocations.
	entry frame.Entry
	rowID []byte

	// These describe the current record. isRedriven means that it is the input of a dead letter.
	isRedriven, hasPassed bool
	deadLetters           []stages.DeadLetter
}

func newChangeFilter(p *plan.Plan, options Options) *changeFilter {
	f := &changeFilter{
		options: options, sources: p.Sources, changesTopic: p.Topics.Changes, output: frame.NewWriter(p.Topics.Filtered),
	}
	f.scope.Log = options.OnLog
	f.output.BroadcastPlanBarrier(p.Generation)
	return f
}

// flushOutput ends a step. It drops the reference to the input, whose buffers the runner reuses.
func (f *changeFilter) flushOutput(out *stages.Output) {
	f.meta.Record = nil
	f.output.Flush(out.Outbox)
}

func (f *changeFilter) emitWatermark(watermark frame.Watermark, id uint32, channel, channelCount int) {
	if !f.options.IsReplay {
		f.output.Broadcast(watermark.NewUpdate(id, channel, channelCount))
	}
}

// finishRecord counts the current record's outcome, and emits its dead letters with the result of getInput.
func (f *changeFilter) finishRecord(out *stages.Output, getInput func() stages.DeadLetterInput) {
	out.Counts[stages.OutcomeRead]++
	switch {
	case len(f.deadLetters) > 0:
		out.Counts[stages.OutcomeDead]++
	case f.hasPassed:
		out.Counts[stages.OutcomePassed]++
	default:
		out.Counts[stages.OutcomeFiltered]++
	}
	for _, deadLetter := range f.deadLetters {
		out.AddDeadLetter(deadLetter, getInput())
	}
	f.hasPassed, f.deadLetters = false, f.deadLetters[:0]
}

// rejectChange adds one dead letter for each team that reads source.
func (f *changeFilter) rejectChange(source *plan.Source, c *change.Change, cause error) {
	seenTeams := map[string]bool{}
	for _, side := range source.Sides {
		if !seenTeams[side.Rule.Team] {
			seenTeams[side.Rule.Team] = true
			deadLetter := deadletter.New(side, c.ID, string(c.Position), cause)
			deadLetter.Keyless = true
			f.deadLetters = append(f.deadLetters, deadLetter)
		}
	}
}

func (f *changeFilter) filterChange(source *plan.Source, c *change.Change) {
	f.meta.Change, f.scope.Meta = c, &f.meta
	if f.options.OnChange != nil {
		f.options.OnChange(source, c)
	}
	isPurged := false
	// This includes the retractions of a snapshot, such as those that follow the drop of an old table partition.
	if c.After == nil && c.Before != nil && !source.IsImported() && source.Purge.IsSet() {
		var err error
		f.scope.Row = c.Before
		if isPurged, err = source.Purge.EvalBool(&f.scope); err != nil {
			f.rejectChange(source, c, fmt.Errorf("purge: %w", err))
			for i := 0; i < len(source.Sides) && f.options.OnDecision != nil; i++ {
				f.options.OnDecision(Decision{Side: source.Sides[i], Change: c, Meta: &f.meta, Err: err})
			}
			return
		}
	}
	for _, side := range source.Sides {
		if c.IsBackfill && !side.Backfilling {
			continue
		}
		if c.Op == change.Truncate {
			if !side.IsPerChange() {
				f.emitEntry(side, &frame.Entry{
					Kind: frame.KindTruncate, ID: side.ID, TimeMicros: c.TimeMicros, Version: c.Version, RowID: c.ID,
				})
				f.hasPassed = true
			}
			continue
		}
		err := f.filterSide(side, c, isPurged)
		if err != nil {
			deadLetter := deadletter.New(side, c.ID, string(c.Position), err)
			deadLetter.RowVersion = c.Version
			f.deadLetters = append(f.deadLetters, deadLetter)
		}
		if f.options.OnDecision != nil {
			f.options.OnDecision(Decision{side, c, &f.meta, &f.entry, isPurged, err})
		}
	}
}

func (f *changeFilter) emitEntry(side *plan.Side, entry *frame.Entry) {
	if f.options.IsReplay && side.IsInherited() && side.Backfilling {
		entry.Flags |= frame.FlagBackfill
	}
	f.output.Write(entry.RowID, entry)
}

// evaluateFilter returns false for a nil row.
func (f *changeFilter) evaluateFilter(side *plan.Side, row expr.Row) (bool, error) {
	if row == nil || !side.Filter.IsSet() {
		return row != nil, nil
	}
	f.scope.Row = row
	return side.Filter.EvalBool(&f.scope)
}

// filterSide sets f.entry, and emits it if it has any flags. An error becomes a dead letter; the entry is then
// emitted with FlagEvaluationFailed, so that its key has no verdict.
func (f *changeFilter) filterSide(side *plan.Side, c *change.Change, isPurged bool) error {
	entry := &f.entry
	entry.Kind, entry.Flags, entry.ID = frame.KindChange, 0, side.ID
	entry.TimeMicros, entry.Version, entry.RowID = c.TimeMicros, c.Version, c.ID
	entry.Position = frame.CompressPosition(entry.Position[:0], c.Position, side.Source.Topic)
	after, before := c.After, c.Before
	if side.IsPerChange() {
		if c.Op == change.Read || isPurged {
			return nil
		}
		if after == nil {
			after = before
		}
		f.rowID = fmt.Appendf(f.rowID[:0], "%s#%d.%d", c.ID, c.Version[0], c.Version[1])
		f.scope.Old, entry.RowID = before, f.rowID
	} else if isPurged {
		after = before
	}

	var cause error
	switch passes, err := f.evaluateFilter(side, after); {
	case err != nil && !isPurged:
		entry.Flags, cause = frame.FlagLive|frame.FlagEvaluationFailed, fmt.Errorf("filter: %w", err)
	case passes:
		entry.Flags = frame.FlagLive
	}
	entry.Flags |= f.getBeforeImageFlags(side, c, entry.HasFlag(frame.FlagLive), isPurged)
	// A row that does not pass is retracted in two cases. After a redrive, that removes the failed first attempt.
	// If the side can miss inserts, it records this one, so that a later update does not make the key unverifiable.
	if entry.Flags == 0 && after != nil && !isPurged &&
		(f.isRedriven || before == nil && side.CanStartLate() && !side.IsPerChange()) {
		entry.Flags, before = frame.FlagHasBefore, after
	}
	if side.NeedsKeyIndex() {
		entry.Flags |= frame.FlagUsesKeyIndex
	}
	if entry.Flags == 0 {
		return nil
	}
	if c.Op == change.Read && !side.Source.IsImported() {
		entry.Flags |= frame.FlagSnapshot
	}

	if err := f.projectImages(side, after, before); err != nil {
		if len(entry.RowID) > expr.MaxKeyBytes {
			return err
		}
		// The entry must still replace the row's previous version, so it keeps the key columns.
		entry.After, entry.Before, entry.Meta = projectKeyColumns(side, after), projectKeyColumns(side, before), nil
		entry.Flags |= frame.FlagEvaluationFailed
		cause = err
	}
	f.emitEntry(side, entry)
	f.hasPassed = f.hasPassed || entry.HasFlag(frame.FlagLive|frame.FlagHasBefore) && !isPurged
	return cause
}

// getBeforeImageFlags returns the flags for the row's previous version. isLive means that the entry has FlagLive.
func (f *changeFilter) getBeforeImageFlags(side *plan.Side, c *change.Change, isLive, isPurged bool) frame.Flags {
	switch {
	case isPurged:
		if isLive || side.NeedsKeyIndex() {
			return frame.FlagPurged
		}
	case side.IsPerChange():
		if c.Before != nil && isLive && side.Projection.ReadsOld {
			return frame.FlagHasBefore
		}
	case c.Before != nil && (isLive && side.CanStartLate() || f.mayHavePassed(side, c.Before)):
		return frame.FlagHasBefore | frame.FlagReplaces
	case c.Before == nil && isLive && c.Op == change.Update:
		return frame.FlagReplaces
	}
	return 0
}

// mayHavePassed reports whether before can be on the side. A filter that reads meta may have had a different result
// for the change that created before.
func (f *changeFilter) mayHavePassed(side *plan.Side, before expr.Row) bool {
	passes, err := f.evaluateFilter(side, before)
	return passes || err != nil || side.Filter.GetUses().ReadsMeta
}

// projectImages sets After, Before and Meta of f.entry according to its flags. It fails if they are too large.
func (f *changeFilter) projectImages(side *plan.Side, after, before expr.Row) error {
	entry := &f.entry
	entry.After, entry.Before, entry.Meta = entry.After[:0], entry.Before[:0], entry.Meta[:0]
	if entry.HasFlag(frame.FlagLive) {
		entry.After = projectColumns(entry.After, side, after)
	}
	if entry.HasFlag(frame.FlagHasBefore) {
		entry.Before = projectColumns(entry.Before, side, before)
	}
	if side.Projection.ReadsMeta {
		entry.Meta = copyAllColumns(entry.Meta, &f.meta)
	}
	sizeBytes := len(entry.RowID) + len(entry.After) + len(entry.Before) + len(entry.Meta)
	if sizeBytes > frame.MaxEntryBytes {
		return fmt.Errorf("the columns that the side reads have %d bytes; the limit is %d", sizeBytes, frame.MaxEntryBytes)
	}
	return nil
}

// projectKeyColumns returns the columns that the side's key reads, or nil if they are too large for an entry.
func projectKeyColumns(side *plan.Side, row expr.Row) (projection expr.EncodedRow) {
	if row == nil {
		return nil
	}
	for _, column := range side.Key.GetUses().Columns {
		projection, _ = projection.CopyField(row, column)
	}
	if len(projection) > frame.MaxEntryBytes/4 {
		return nil
	}
	return projection
}

// projectColumns copies the columns that side reads into the empty buffer dst. If row lacks one, it copies all
// columns: after a rename, the dead letter needs the new name for its hint and for a redrive under a corrected rule.
func projectColumns(dst expr.EncodedRow, side *plan.Side, row expr.Row) expr.EncodedRow {
	if side.Projection.ReadsAllColumns {
		return copyAllColumns(dst, row)
	}
	for _, column := range side.Projection.Columns {
		var found bool
		if dst, found = dst.CopyField(row, column); !found {
			return copyAllColumns(dst[:0], row)
		}
	}
	return dst
}

func copyAllColumns(dst expr.EncodedRow, row expr.Row) expr.EncodedRow {
	for _, name := range row.ListFieldNames() {
		dst, _ = dst.CopyField(row, name)
	}
	return dst
}
