package ingest

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"tallygate/ingest/publisher"
	"tallygate/internal/change"
	"tallygate/internal/database"
	"tallygate/internal/retry"
)

// snapshot is the checkpointed state of an unfinished snapshot.
//
// All its rows have the same version, which is above that of every change published before it started and below
// that of every later one. So a concurrent change always overrides the snapshot's row, and chunks need no locks.
type snapshot struct {
	// Scopes contain the tables to read, in the sense of isInScope.
	Scopes []database.TableName `json:"scope"`
	// Version is that of the retractions. The rows have the next minor version.
	Version    change.Version `json:"version"`
	TimeMicros int64          `json:"time"`
	// NeedsRetraction is set until the previously published rows of Scopes have been retracted.
	NeedsRetraction bool `json:"withdraw,omitempty"`
	// IsBackfill is set if only the rule revisions that are being backfilled need the snapshot.
	IsBackfill bool `json:"backfill,omitempty"`

	// Table is being read. Cursor has the values of its KeyColumns in the last row that was queued.
	Table      database.TableName `json:"table,omitzero"`
	KeyColumns string             `json:"key,omitempty"`
	Cursor     database.Cursor    `json:"after,omitempty"`

	RowCount          int64 `json:"rows"`
	EstimatedRowCount int64 `json:"estimate"`
	IsThrottled       bool  `json:"slowed,omitempty"`
}

func (s *snapshot) containsTable(table database.TableName) bool {
	return slices.ContainsFunc(s.Scopes, func(scope database.TableName) bool { return isInScope(table, scope) })
}

func (s *snapshot) formatProgress() string {
	switch {
	case s.NeedsRetraction:
		return "snapshot: retracting the earlier rows"
	case s.Table == allTables:
		return "snapshot: starting"
	}
	text := fmt.Sprintf("snapshot: %d of about %d rows, now in %s", s.RowCount, max(s.RowCount, s.EstimatedRowCount), s.Table)
	if s.IsThrottled {
		text += ", throttled because the server is busy"
	}
	return text
}

// startSnapshot starts a snapshot of scopes, and restarts the scopes of an unfinished one as part of it.
func (s *sourceState) startSnapshot(nowMicros int64, scopes ...database.TableName) {
	if s.Snapshot != nil {
		scopes = append(scopes, s.Snapshot.Scopes...)
	}
	slices.SortFunc(scopes, database.TableName.Compare)
	scopes = slices.Compact(scopes)
	// A timestamp exceeds any row index of the last transaction, and orders two snapshots at the same position.
	s.SnapshotMinorVersion = max(s.SnapshotMinorVersion+2, uint64(nowMicros))
	version := change.Version{s.MajorVersion, s.SnapshotMinorVersion}
	s.Snapshot = &snapshot{Scopes: scopes, Version: version, TimeMicros: s.MinEventTimeMicros, NeedsRetraction: true}
	s.Gaps = slices.DeleteFunc(s.Gaps, func(gap openGap) bool { return s.Snapshot.containsTable(gap.Table) })
	for _, scope := range scopes {
		for _, table := range s.listPublishedTables(scope) {
			delete(s.KeyColumns[table.Schema], table.Name)
		}
	}
}

// snapshotProgress is what a snapshotReader sends to the capture after it has queued the corresponding rows.
type snapshotProgress struct {
	source   *sourceState
	snapshot snapshot
	// endMicros is the server's time after the last row was read, or 0 if the snapshot is unfinished.
	endMicros int64
	lastError string
}

func (c *capture) applySnapshotProgress(ctx context.Context, progress snapshotProgress) error {
	source, state := progress.source, &progress.snapshot
	source.Snapshot, source.snapshotError = state, progress.lastError
	if state.KeyColumns != "" {
		c.recordKeyColumns(source, state.Table, state.KeyColumns)
	}
	if progress.endMicros == 0 {
		return nil
	}
	c.log.Info("snapshot completed", "source", source.config.Name, "rows", state.RowCount)
	source.Snapshot, source.SnapshotEndMicros = nil, max(progress.endMicros, source.MinEventTimeMicros)
	return c.saveCheckpoints(ctx)
}

// startSnapshotWorker runs the sources' snapshots sequentially, to limit the load on the server to one query.
// A snapshot that fails is retried after the others.
func (c *capture) startSnapshotWorker(ctx context.Context) {
	var readers []*snapshotReader
	for _, source := range c.activeSources {
		if source.Snapshot != nil {
			readers = append(readers, &snapshotReader{
				snapshotProgress: snapshotProgress{source: source, snapshot: *source.Snapshot},
				shard:            c.config.shard, log: c.log, progress: c.snapshotProgress,
				writer: c.checkpoints.publisher.NewWriter(),
			})
		}
	}
	c.workers.Go(func() {
		for {
			readers = slices.DeleteFunc(readers, func(reader *snapshotReader) bool { return reader.tryComplete(ctx, c.stream) })
			if len(readers) == 0 || retry.Sleep(ctx, maxRetryDelay) != nil {
				return
			}
		}
	})
}

const (
	initialChunkRows = 256
	maxChunkRows     = 20_000
	targetChunkBytes = 4 << 20
	// chunkTimeout detects an unresponsive server.
	chunkTimeout = 10 * time.Minute
	// While the server has more than busyQueryCount active queries, each chunk is followed by a delay of
	// throttleFactor times its duration. The snapshot therefore completes even on a server that is always busy.
	busyQueryCount = 16
	throttleFactor = 3
)

// snapshotReader reads the snapshot of one source, concurrently with the change log. It owns a copy of the snapshot
// state, and reads only the immutable fields of source.
type snapshotReader struct {
	snapshotProgress
	shard    int
	log      *slog.Logger
	progress chan<- snapshotProgress
	writer   *publisher.Writer
	conn     SnapshotConn
}

// tryComplete resumes after the last chunk, and reports whether the snapshot has completed.
func (r *snapshotReader) tryComplete(ctx context.Context, stream ChangeStream) bool {
	err := r.readTables(ctx, stream)
	if err != nil && ctx.Err() == nil && r.lastError != err.Error() {
		r.lastError = err.Error()
		r.log.Error("snapshot failed; retrying", "source", r.source.config.Name, "error", err)
		_ = sendWithContext(ctx, r.progress, r.snapshotProgress)
	}
	return err == nil
}

func (r *snapshotReader) reportProgress(ctx context.Context) error {
	if err := r.writer.Flush(ctx); err != nil {
		return err
	}
	return sendWithContext(ctx, r.progress, r.snapshotProgress)
}

func (r *snapshotReader) readTables(ctx context.Context, stream ChangeStream) (err error) {
	r.conn, err = stream.OpenSnapshotConn(ctx)
	if err != nil {
		return err
	}
	defer r.conn.Close()
	if r.snapshot.NeedsRetraction {
		if err := r.publishTruncations(ctx); err != nil {
			return err
		}
	}
	tables, err := r.listRemainingTables(ctx)
	if err != nil {
		return err
	}
	for _, table := range tables {
		if err := r.readTable(ctx, table); err != nil {
			return fmt.Errorf("snapshot of %s: %w", table, err)
		}
	}
	endMicros, err := r.conn.FetchTimeMicros(ctx)
	if err != nil {
		return err
	}
	r.endMicros, r.lastError = endMicros, ""
	return r.reportProgress(ctx)
}

func (r *snapshotReader) listRemainingTables(ctx context.Context) (tables []*database.Table, _ error) {
	source := r.source.config.Source
	names, err := r.conn.ListTables(ctx, source)
	if err != nil {
		return nil, err
	}
	if len(names) == 0 {
		r.log.Warn("no table matches the source", "source", source.Name, "table", source.Table)
	}
	if err := r.conn.CheckTablesLogged(ctx, names); err != nil {
		return nil, err
	}
	var estimatedRowCount int64
	for _, name := range names {
		if !r.snapshot.containsTable(name) || name.Compare(r.snapshot.Table) < 0 {
			continue
		}
		table, err := describeKeyedTable(ctx, r.conn, name)
		if err != nil {
			return nil, err
		}
		tables, estimatedRowCount = append(tables, table), estimatedRowCount+table.EstimatedRowCount
	}
	r.snapshot.EstimatedRowCount = max(r.snapshot.EstimatedRowCount, estimatedRowCount)
	return tables, nil
}

func describeKeyedTable(ctx context.Context, conn database.Conn, name database.TableName) (*database.Table, error) {
	table, err := conn.DescribeTable(ctx, name)
	if err == nil && len(table.Key) == 0 {
		return nil, fmt.Errorf("%s: %s", name, missingKeyCause)
	}
	return table, err
}

func (r *snapshotReader) newEnvelope(op change.Op, table database.TableName) *change.Envelope {
	return &change.Envelope{
		Op: op, Version: r.snapshot.Version, TimeMicros: r.snapshot.TimeMicros, IsBackfill: r.snapshot.IsBackfill,
		Origin: r.source.config.Database, TargetSource: r.source.config.Name, Schema: table.Schema, Table: table.Name,
	}
}

// publishTruncations retracts all published rows of the snapshot's scopes. The rows that still exist are published
// again with a higher version and the same event time, so no rule observes the intermediate state.
func (r *snapshotReader) publishTruncations(ctx context.Context) error {
	for _, scope := range r.snapshot.Scopes {
		envelope := r.newEnvelope(change.Truncate, scope)
		envelope.ID = []byte(database.FormatTableID(r.shard, scope))
		if err := r.writer.Add(ctx, envelope); err != nil {
			return err
		}
	}
	r.snapshot.NeedsRetraction = false
	return r.reportProgress(ctx)
}

func (r *snapshotReader) readTable(ctx context.Context, table *database.Table) error {
	state := &r.snapshot
	if keyColumns := table.FormatKeyColumns(); table.TableName != state.Table || keyColumns != state.KeyColumns {
		state.Table, state.KeyColumns, state.Cursor = table.TableName, keyColumns, nil
	}
	// The capture must record the table as published before any row is read. Otherwise it would ignore a TRUNCATE.
	if err := r.reportProgress(ctx); err != nil {
		return err
	}
	for limit := initialChunkRows; ; {
		if r.source.limiter != nil {
			limit = min(limit, r.source.limiter.Burst())
		}
		startTime := time.Now()
		rowCount, sizeBytes, err := r.readChunk(ctx, table, limit)
		duration := time.Since(startTime)
		if err != nil {
			return err
		}
		r.lastError = ""
		if err := r.reportProgress(ctx); err != nil || rowCount < limit {
			return err
		}
		if err := r.throttleIfBusy(ctx, duration); err != nil {
			return err
		}
		limit = max(1, min(2*limit, maxChunkRows, targetChunkBytes*rowCount/sizeBytes))
	}
}

func (r *snapshotReader) readChunk(
	ctx context.Context, table *database.Table, limit int,
) (rowCount, sizeBytes int, _ error) {
	envelope := r.newEnvelope(change.Read, table.TableName)
	envelope.Version[1]++
	publishRow := func(encoder *database.RowEncoder, row *database.Values) error {
		envelope.ID, envelope.After = encoder.AppendID(envelope.ID[:0], row), encoder.AppendJSON(envelope.After[:0], row)
		rowCount, sizeBytes = rowCount+1, sizeBytes+len(envelope.After)
		if err := r.source.waitForRateLimit(ctx); err != nil {
			return err
		}
		return r.writer.Add(ctx, envelope)
	}
	queryCtx, cancel := context.WithTimeout(ctx, chunkTimeout)
	defer cancel()
	cursor, err := r.conn.ScanRows(queryCtx, r.shard, table, r.snapshot.Cursor, limit, publishRow)
	if err == nil && rowCount > 0 {
		r.snapshot.Cursor, r.snapshot.RowCount = cursor, r.snapshot.RowCount+int64(rowCount)
	}
	return rowCount, sizeBytes, err
}

func (r *snapshotReader) throttleIfBusy(ctx context.Context, chunkDuration time.Duration) error {
	queryCount, err := r.conn.CountActiveQueries(ctx)
	r.snapshot.IsThrottled = queryCount > busyQueryCount
	if !r.snapshot.IsThrottled {
		return err
	}
	return retry.Sleep(ctx, min(throttleFactor*chunkDuration, time.Minute))
}
