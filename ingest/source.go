package ingest

import (
	"cmp"
	"context"
	"fmt"

	"golang.org/x/time/rate"

	"tallygate/internal/database"
	"tallygate/internal/plan"
	"tallygate/internal/sourcestate"
)

// sourceState is one shard of one source during a capture.
type sourceState struct {
	checkpoint
	config  *plan.Source
	control Control
	limiter *rate.Limiter // nil if control has no rate limit
	// isCaughtUp is set when the stream has reached Processed. The stream starts earlier if another source needs that.
	isCaughtUp    bool
	snapshotError string // the error of the last snapshot attempt, or ""
}

func newSourceState(config *plan.Source, control Control) *sourceState {
	s := &sourceState{config: config, control: control}
	if limit := control.RowsPerSecond; limit > 0 {
		s.limiter = rate.NewLimiter(rate.Limit(limit), max(1, limit/10))
	}
	return s
}

// isStarted reports whether the checkpoint has positions in the configured database.
func (s *sourceState) isStarted() bool { return s.Database == s.config.Database }

func (s *sourceState) hasSnapshotRequest() bool { return s.control.Request.ID != s.LastRequestID }

func (s *sourceState) matchesTable(table database.TableName) bool {
	return s.config.MatchesTable(table.Schema, table.Name)
}

func (s *sourceState) waitForRateLimit(ctx context.Context) error {
	if s.limiter == nil {
		return nil
	}
	return s.limiter.Wait(ctx)
}

func (s *sourceState) seekToEnd(end LogEnd) {
	s.Processed, s.Resume, s.isCaughtUp = end.Position, end.Position, false
	s.MajorVersion = max(s.MajorVersion, uint64(end.NowMicros))
	s.MinEventTimeMicros = max(s.MinEventTimeMicros, end.NowMicros)
	s.SnapshotEndMicros = s.MinEventTimeMicros
}

// applyConfig reconciles the checkpoint with config and control, and starts the snapshot that they require.
func (s *sourceState) applyConfig(end LogEnd) {
	isNew := s.Database == ""
	if !s.isStarted() || s.TablePattern != s.config.Table {
		s.WatermarkMicros = 0 // The watermark was that of other tables.
		if !s.isStarted() {
			s.seekToEnd(end)
		}
		if !s.config.StartsNow() {
			s.startSnapshot(end.NowMicros, allTables)
			s.Snapshot.NeedsRetraction = !isNew
		}
	}
	s.Database, s.TablePattern = s.config.Database, s.config.Table
	if s.StartedGeneration < s.config.SnapshotGeneration {
		isBackfill := len(s.Gaps) == 0 && (s.Snapshot == nil || s.Snapshot.IsBackfill)
		s.startSnapshot(end.NowMicros, allTables)
		s.StartedGeneration, s.Snapshot.IsBackfill = s.config.SnapshotGeneration, isBackfill
	}

	request := s.control.Request
	var tables []database.TableName
	for _, gap := range s.Gaps {
		if gap.AutoResnapshot || s.hasSnapshotRequest() && request.Table == allTables {
			tables = append(tables, gap.Table)
		}
	}
	if s.hasSnapshotRequest() && (len(tables) == 0 || request.Table != allTables) {
		tables = append(tables, request.Table)
	}
	s.LastRequestID = request.ID
	if len(tables) > 0 {
		s.startSnapshot(end.NowMicros, tables...)
	}
}

// updateWatermark advances the watermark to MinEventTimeMicros, unless a pause, a gap or a snapshot stalls it.
// It also sets Status, which includes shardStallReason.
func (s *sourceState) updateWatermark(shardStallReason string) {
	s.Status = sourcestate.Status{}
	if s.Snapshot != nil {
		s.Progress = s.Snapshot.formatProgress()
	} else if s.control.RowsPerSecond > 0 {
		s.Progress = fmt.Sprintf("limited to %d rows per second", s.control.RowsPerSecond)
	}
	switch {
	case s.control.Paused:
		s.Cause = "paused; to resume, run: tallygate sources resume " + s.config.Name
	case len(s.Gaps) > 0:
		s.Cause = fmt.Sprintf("%s; to recover, run: tallygate sources snapshot %s", s.Gaps[0], s.config.Name)
		if shardStallReason != "" {
			s.Cause += "; also: " + shardStallReason
		}
	case s.Snapshot != nil:
		s.Cause = cmp.Or(s.snapshotError, shardStallReason, "waiting for its snapshot")
	default:
		s.Cause = shardStallReason
		if s.isStarted() && s.MinEventTimeMicros >= s.SnapshotEndMicros {
			s.WatermarkMicros, s.CompleteFromMicros = s.MinEventTimeMicros, s.SnapshotEndMicros
			s.CompletedGeneration = s.StartedGeneration
		}
	}
}
