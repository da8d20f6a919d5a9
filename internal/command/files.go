package command

import (
	"cmp"
	"context"
	"fmt"
	"path/filepath"
	"time"

	"tallygate/ingest"
	"tallygate/ingest/connectors"
	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/backtest"
	"tallygate/internal/config"
	"tallygate/internal/editor"
	"tallygate/internal/plan"
	"tallygate/stages/filter"
)

// File is the text of a topology file without its secrets and process-local sections, as returned by
// config.Topology.GetRedactedSource.
type File struct {
	Text string `json:"text"`
}

type ApplyRequest struct {
	File
	// BaseVersion is an optional precondition: the number of the latest version.
	BaseVersion *int   `json:"base,omitempty"`
	Actor       string `json:"by,omitempty"`
	DryRun      bool   `json:"dry_run,omitempty"`
}

func (s *Service) ApplyFile(ctx context.Context, request ApplyRequest) (*editor.PublishResult, error) {
	topology, err := s.Editor.ParseFile(ctx, request.Text)
	if err != nil {
		return nil, err
	}
	return s.Editor.PublishConfig(ctx, topology, editor.PublishOptions{
		BaseVersion: *cmp.Or(request.BaseVersion, new(editor.LatestVersion)),
		Author:      request.Actor, Origin: plan.OriginApply, DryRun: request.DryRun,
	})
}

// InspectFile connects to the databases of file from this process, and checks their settings and schemas.
func (s *Service) InspectFile(ctx context.Context, file File) ([]ingest.Finding, error) {
	topology, err := s.Editor.ParseFile(ctx, file.Text)
	if err != nil {
		return nil, err
	}
	return ingest.InspectDatabases(ctx, topology, connectors.Get), nil
}

type RebuildRequest struct {
	File
	// From is a time, an age or an offset. The default is offset 0.
	From string `json:"from,omitempty"`
	// Rules defaults to all the rules of File.
	Rules []string `json:"rules,omitempty"`
	// Rate is the backfill stage's limit in records per second. Only an admin may set it.
	Rate  int    `json:"rate,omitempty"`
	Actor string `json:"by,omitempty"`
}

// RebuildResult is the published version. Notes names the topics whose retention does not cover the range.
type RebuildResult struct {
	*editor.PublishResult
	Notes []string `json:"notes"`
}

// RebuildRules publishes request.File with a new revision of each of request.Rules, which starts their backfill.
func (s *Service) RebuildRules(ctx context.Context, request RebuildRequest) (result RebuildResult, err error) {
	arguments := editor.ReplayArguments{From: cmp.Or(request.From, "0"), Stage: filter.Name, Rules: request.Rules}
	options, err := arguments.ParseOptions("")
	if err != nil {
		return result, err
	}
	topology, err := s.Editor.ParseFile(ctx, request.Text)
	if err != nil {
		return result, err
	}
	if len(request.Rules) == 0 {
		request.Rules = config.ListNames(topology.Rules)
	}
	principal := auth.FromContext(ctx)
	if err := cmp.Or(arguments.ValidateRuleNames(topology), authorizeRebuild(principal, topology, request)); err != nil {
		return result, err
	}
	p, err := s.store.FetchPublishedPlan(ctx)
	if err != nil {
		return result, err
	}
	backfill := plan.RebuildRequest{Rules: request.Rules}
	if backfill.From, result.Notes, err = s.findBackfillStart(ctx, p, options.From); err != nil {
		return result, err
	}
	if principal.Role == auth.Admin && p.Controls[filter.BackfillName].Rate != request.Rate {
		if _, err := s.ControlStage(ctx, filter.BackfillName, ControlRequest{Limit: &request.Rate}); err != nil {
			return result, err
		}
	}
	result.PublishResult, err = s.Editor.PublishConfig(ctx, topology, editor.PublishOptions{
		BaseVersion: editor.LatestVersion, Author: request.Actor, Origin: plan.OriginReplay, Backfill: backfill,
	})
	return result, err
}

func authorizeRebuild(principal auth.Principal, topology *config.Topology, request RebuildRequest) error {
	if request.Rate != 0 && principal.Role != auth.Admin {
		return auth.NewForbiddenError("only an admin may set the rate of the replay stage")
	}
	for _, name := range request.Rules {
		if rule := config.Find(topology.Rules, name); rule != nil {
			if err := principal.RequireOwnership(rule.Team, "rule "+name); err != nil {
				return err
			}
		}
	}
	return nil
}

// findBackfillStart returns from.Time or, if from.Offset is positive, the earliest timestamp at that offset in any
// input partition. notes is for RebuildResult.Notes.
func (s *Service) findBackfillStart(
	ctx context.Context, p *plan.Plan, from backtest.Bound,
) (startTime time.Time, notes []string, _ error) {
	startTime = from.Time
	for topic, topicStartTime := range p.ListInputs() {
		partitions, err := s.client.ListPartitions(ctx, topic)
		if err != nil {
			return startTime, nil, err
		}
		ranges, earliestRetainedTime, err := s.client.GetRetainedRanges(ctx, partitions, topicStartTime, time.Time{})
		if err != nil {
			return startTime, nil, err
		}
		if earliestRetainedTime.After(from.Time) {
			notes = append(notes, fmt.Sprintf("records of %s from before %s are no longer retained",
				topic, earliestRetainedTime.UTC().Format(time.RFC3339)))
		}
		for i := 0; i < len(partitions) && from.Offset > 0; i++ {
			retained := ranges[partitions[i]]
			retained.Start = max(retained.Start, from.Offset)
			firstTime, err := s.client.GetFirstRecordTime(ctx, partitions[i], retained)
			if err != nil {
				return startTime, nil, err
			}
			if startTime.IsZero() || firstTime.Before(startTime) {
				startTime = firstTime
			}
		}
	}
	return startTime, notes, nil
}

// interruptedBacktestRetention is how long a console keeps the state of an authenticated caller's interrupted backtest.
const interruptedBacktestRetention = 24 * time.Hour

// FileBacktestRequest compares a file with the published version. Repeating an interrupted request resumes it.
type FileBacktestRequest struct {
	File
	editor.ReplayArguments
	// Rate is the maximum number of records per second, or 0 for no limit.
	Rate int `json:"rate,omitempty"`
}

// BacktestEvent has one of Note, ReadCount with TotalCount, Failure, and Effect. The last event has Result and
// BaseVersion.
type BacktestEvent struct {
	Note        string                `json:"note,omitempty"`
	ReadCount   int64                 `json:"read,omitempty"`
	TotalCount  int64                 `json:"total,omitempty"`
	Failure     *backtest.GateFailure `json:"failure,omitempty"`
	Effect      *backtest.Effect      `json:"effect,omitempty"`
	Result      *backtest.Result      `json:"result,omitempty"`
	BaseVersion int                   `json:"version,omitempty"`
}

// BacktestFile runs a backtest to completion. It ignores emit's errors for notes and progress, because emit fails
// only after the client has disconnected, which also cancels ctx.
func (s *Service) BacktestFile(ctx context.Context, request FileBacktestRequest, emit func(BacktestEvent) error) error {
	if request.Rate < 0 {
		return apierror.NewInvalid("rate is %d; expected a positive rate, or 0 for none", request.Rate)
	}
	if _, err := s.store.FetchPublishedPlan(ctx); err != nil {
		return err
	}
	topology, err := s.Editor.ParseFile(ctx, request.Text)
	if err != nil {
		return err
	}
	job, err := s.Editor.NewBacktest(ctx, topology, request.ReplayArguments)
	if err != nil {
		return err
	}
	if !s.backtestLock.TryAcquire(1) {
		_ = emit(BacktestEvent{Note: "waiting for another backtest on this console"})
		if err := s.backtestLock.Acquire(ctx, 1); err != nil {
			return err
		}
	}
	defer s.backtestLock.Release(1)
	if principal := auth.FromContext(ctx); principal.Authenticated {
		job.Directory, job.Name = filepath.Join(job.Directory, "api"), fmt.Sprintf("%q %s", principal.Name, job.Name)
		backtest.RemoveExpired(job.Directory, interruptedBacktestRetention)
	}
	job.MaxRecordsPerSecond = request.Rate
	job.OnNote = func(note string) { _ = emit(BacktestEvent{Note: note}) }
	job.OnProgress = func(read, total int64) { _ = emit(BacktestEvent{ReadCount: read, TotalCount: total}) }
	job.OnGateFailure = func(failure backtest.GateFailure) error { return emit(BacktestEvent{Failure: &failure}) }
	result, err := job.Run(ctx)
	for i := 0; err == nil && i < len(result.Effects); i++ {
		err = emit(BacktestEvent{Effect: &result.Effects[i]})
	}
	if err != nil {
		return err
	}
	return emit(BacktestEvent{Result: result, BaseVersion: job.LivePlan.Version})
}
