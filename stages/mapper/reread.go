package mapper

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"tallygate/internal/database"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/logging"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/frame"
)

// RereadStageName is the name of the map role's second stage. It has its own input topic, so that the rate limit on
// re-reads delays no change.
const RereadStageName = "reread"

const maxRereadResponseBytes = 3 * frame.MaxEntryBytes

// NewRereadStage returns the stage that queries db for all rows of a key. getTime timestamps each response.
func NewRereadStage(p *plan.Plan, db Database, getTime func() time.Time, log *slog.Logger) *stages.Stage {
	log = logging.NewRateLimited(log, time.Hour, "rule", "failure")
	return &stages.Stage{
		Name: RereadStageName, Generation: p.Generation, Control: p.GetControl(RereadStageName, plan.MatchStage),
		Inputs: []kafka.Topic{p.Topics.Rereads}, Outputs: []kafka.Topic{p.Topics.Mapped}, RetryDelays: listRetryDelays(p),
		FramedInput: true, PollTimeout: time.Second, BlocksOnIO: true, MaxBatchRecords: 64,
		NewProcessor: func(stages.TaskContext) (stages.Processor, error) {
			mapped := frame.NewWriter(p.Topics.Mapped)
			return &rereader{rowMapper: newRowMapper(db, Options{}), plan: p, mapped: mapped, getTime: getTime, log: log}, nil
		},
	}
}

type rereader struct {
	*rowMapper
	plan    *plan.Plan
	mapped  *frame.Writer
	getTime func() time.Time
	log     *slog.Logger
	// sourceErrors has an entry for each source that this step has waited for. It is nil if the source is available.
	sourceErrors map[string]error
	output       *stages.Output
}

func (r *rereader) Process(ctx context.Context, batch *stages.Batch, output *stages.Output) (err error) {
	r.beginStep(ctx)
	r.output, r.sourceErrors = output, map[string]error{}
	isStale := false
	handleRecord := func(record *kafka.Record, attemptCount int, origin stages.Outcome) {
		var entry frame.Entry
		err = errors.Join(err, output.RejectUndecodable(record, frame.DecodeEntries(record.Value, &entry, func([]byte) {
			isStale = isStale || entry.ID >= r.plan.NextID
			output.Counts[origin]++
			output.Counts[r.handleRequest(ctx, entry.GetRereadRequest(), attemptCount)]++
		})))
	}
	for _, retry := range batch.Retries {
		handleRecord(&kafka.Record{Value: retry.Value}, retry.AttemptCount, stages.OutcomeResumed)
	}
	for i := range batch.Records {
		handleRecord(&batch.Records[i], 0, stages.OutcomeRead)
	}
	r.mapped.Flush(output.Outbox)
	if isStale {
		return stages.ErrStaleGeneration
	}
	return errors.Join(err, ctx.Err())
}

func (r *rereader) handleRequest(ctx context.Context, request frame.RereadRequest, attemptCount int) stages.Outcome {
	revision, rule := r.plan.FindRevision(request.RevisionID)
	if revision == nil || revision.Frozen {
		return stages.OutcomeFiltered
	}
	rows, err := r.readKey(ctx, rule, string(request.Key))
	response := frame.RereadResponse{
		RevisionID: request.RevisionID, Key: request.Key, RequestTimeMicros: request.TimeMicros,
		IsComplete: err == nil, Rows: rows,
	}
	if err != nil {
		response.Failure = classifyFailure(err)
		retry := stages.Retry{Value: frame.AppendEntry(nil, request.ToEntry()), AttemptCount: attemptCount}
		if response.Failure == frame.RereadUnavailable && request.IsRequired && r.output.ScheduleRetry(retry) {
			return stages.OutcomeDelayed
		}
		r.log.Warn("a key cannot be re-read", "rule", rule.Name, "failure", failureLabels[response.Failure], "error", err)
	}
	response.ReadTimeMicros = r.getTime().UnixMicro()
	r.mapped.Write(response.Key, response.ToEntry())
	return stages.OutcomePassed
}

var errInvalidRow = errors.New("a row cannot be mapped")

var failureLabels = [...]string{
	frame.RereadUnsupported: "unsupported", frame.RereadUnavailable: "unavailable",
	frame.RereadTooLarge: "too_large", frame.RereadInvalidRow: "invalid_row",
}

func classifyFailure(err error) frame.RereadFailure {
	switch {
	case errors.Is(err, errInvalidRow):
		return frame.RereadInvalidRow
	case errors.Is(err, database.ErrUnindexed):
		return frame.RereadUnsupported
	case errors.Is(err, database.ErrTooManyRows):
		return frame.RereadTooLarge
	}
	return frame.RereadUnavailable
}

// readKey returns a frame with the rows of key on every side of rule. It never returns a partial result.
func (r *rereader) readKey(ctx context.Context, rule *plan.Rule, key string) (rowsFrame []byte, err error) {
	if !rule.CanReread() {
		return nil, database.ErrUnindexed
	}
	for _, side := range rule.Sides {
		rowsFrame, err = r.appendSideRows(ctx, rowsFrame, side, key)
		if err != nil {
			return nil, fmt.Errorf("side %s: %w", side.Name, err)
		}
	}
	return rowsFrame, nil
}

// queryRows first waits for the capture of the side's source, once in each step.
func (r *rereader) queryRows(ctx context.Context, side *plan.Side, keyValues []string) ([]database.Row, error) {
	sourceName := side.Source.Name
	if _, hasWaited := r.sourceErrors[sourceName]; !hasWaited {
		r.sourceErrors[sourceName] = r.db.WaitForCapture(ctx, sourceName)
	}
	if err := r.sourceErrors[sourceName]; err != nil {
		return nil, err
	}
	rows, err := r.db.Reread(ctx, sourceName, side.Key.PlainColumns, keyValues)
	if err != nil && classifyFailure(err) == frame.RereadUnavailable {
		r.sourceErrors[sourceName] = err
	}
	return rows, err
}

func (r *rereader) appendSideRows(ctx context.Context, rowsFrame []byte, side *plan.Side, key string) ([]byte, error) {
	keyValues, isValid := expr.SplitKey(key, len(side.Key.PlainColumns))
	if !isValid {
		return rowsFrame, nil
	}
	rows, err := r.queryRows(ctx, side, keyValues)
	if err != nil {
		return nil, err
	}
	for _, row := range rows {
		entry := frame.Entry{Kind: frame.KindRow, Flags: frame.FlagLive, ID: side.ID, RowID: []byte(row.ID)}
		if err := r.filterAndMapRow(side, row.JSON, &entry); err != nil {
			return nil, fmt.Errorf("%w: %s: %w", errInvalidRow, row.ID, err)
		}
		// The server compares by collation, so it can return rows of another key, such as "a" for "A".
		if string(entry.Key) == key {
			entry.Key = nil
			rowsFrame = frame.AppendEntry(rowsFrame, &entry)
		}
		if len(rowsFrame) > maxRereadResponseBytes {
			return nil, database.ErrTooManyRows
		}
	}
	return rowsFrame, nil
}

// filterAndMapRow leaves target unchanged if the row does not pass the side's filter.
func (r *rereader) filterAndMapRow(side *plan.Side, rowJSON []byte, target *frame.Entry) error {
	row, err := parseRow(rowJSON)
	if err != nil {
		return err
	}
	if side.Filter.IsSet() {
		r.scope.Row = row
		if isPassing, err := side.Filter.EvalBool(&r.scope); !isPassing || err != nil {
			return err
		}
	}
	if err := r.mapKey(side, row, target); err != nil {
		return err
	}
	return r.mapFields(side, row, target)
}
