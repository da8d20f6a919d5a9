package editor

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/backtest"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/plan"
	"tallygate/internal/suggest"
	"tallygate/stages/filter"
)

const (
	// minChangesPerSide is the number of changes below which a preview is repeated with the next record budget.
	minChangesPerSide = 100
	// tempRetention is how long the state of an unfinished backtest is kept after its last step.
	tempRetention = 5 * time.Minute
	// maxListedItems limits BacktestProgress.Failures and BacktestProgress.Effects.
	maxListedItems = 200
)

// Preview is the result of one rule of a draft, or of its gate, on the latest records.
type Preview struct {
	Rule  *backtest.RulePreview `json:"rule,omitempty"`
	Gate  *backtest.GatePreview `json:"gate,omitempty"`
	Notes []string              `json:"notes"`
}

// acquireDryRun blocks until no other preview or backtest step is running. The caller must release e.dryRuns.
func (e *Editor) acquireDryRun(ctx context.Context) error {
	if err := e.dryRuns.Acquire(ctx, 1); err != nil {
		return fmt.Errorf("wait for another preview or backtest to finish: %w", err)
	}
	return nil
}

// PreviewRequest previews the Rule or the gate Topic of a draft, or all its gate topics if both are empty.
type PreviewRequest struct {
	Draft
	Rule  string `json:"rule,omitempty"`
	Topic string `json:"topic,omitempty"`
}

// PreviewDraft runs the selected part of the draft on the latest records. request.Rule takes precedence over Topic.
func (e *Editor) PreviewDraft(ctx context.Context, request PreviewRequest) (*Preview, error) {
	topology, err := e.parseAuthorizedDraft(ctx, request.Draft)
	if err != nil {
		return nil, err
	}
	if err := e.acquireDryRun(ctx); err != nil {
		return nil, err
	}
	defer e.dryRuns.Release(1)
	livePlan, err := e.plans.FetchEffective(ctx)
	switch {
	case err != nil:
		return nil, err
	case request.Rule != "":
		return e.previewRule(ctx, livePlan, topology, request.Rule)
	case topology.Gate == nil:
		return nil, apierror.NewNotFound("the draft has no gate section")
	case request.Topic != "" && config.Find(topology.Gate.Topics, request.Topic) == nil:
		return nil, apierror.NewNotFound("the draft has no gate entry named %q", request.Topic)
	}
	principal := auth.FromContext(ctx)
	if err := authorizeGateRun(principal, livePlan.Topology, topology, request.Topic); err != nil {
		return nil, err
	}
	preview, err := backtest.PreviewGate(ctx, e.client, topology, request.Topic)
	if err == nil && principal.Role != auth.Admin {
		redactGatePreview(preview, livePlan.Topology)
	}
	return &Preview{Gate: preview}, err
}

func (e *Editor) previewRule(
	ctx context.Context, livePlan *plan.Plan, draft *config.Topology, ruleName string,
) (preview *Preview, err error) {
	rule := config.Find(draft.Rules, ruleName)
	if rule == nil {
		return nil, apierror.NewNotFound("the draft has no rule named %q", ruleName)
	}
	if err := authorizeRuleRun(auth.FromContext(ctx), livePlan.Topology, rule); err != nil {
		return nil, err
	}
	hasFewChanges := func(side backtest.SideCounts) bool { return side.ReadCount < minChangesPerSide }
	for _, recordBudget := range backtest.RecordBudgets {
		preview = new(Preview)
		job := &backtest.Backtest{
			Client: e.client.WithTopics(livePlan.Topics), LivePlan: livePlan, Draft: draft,
			Directory: filepath.Join(e.prepareTempDirectory(), rand.Text()),
			OnNote:    func(note string) { preview.Notes = append(preview.Notes, note) },
		}
		preview.Rule, err = job.PreviewRule(ctx, ruleName, recordBudget)
		_ = os.RemoveAll(job.Directory) // prepareTempDirectory retries after a failure.
		if err != nil || preview.Rule.Since.IsZero() || !slices.ContainsFunc(preview.Rule.Sides, hasFewChanges) {
			break
		}
	}
	return preview, err
}

// NewBacktest returns a backtest of draft against the live version. The caller must set its callbacks. By
// default, it reads the input of the filter stage from offset 0.
func (e *Editor) NewBacktest(
	ctx context.Context, draft *config.Topology, arguments ReplayArguments,
) (*backtest.Backtest, error) {
	arguments.From, arguments.Stage = cmp.Or(arguments.From, "0"), cmp.Or(arguments.Stage, filter.Name)
	options, err := arguments.ParseOptions("")
	if err != nil {
		return nil, err
	}
	livePlan, err := e.plans.FetchEffective(ctx)
	if err != nil {
		return nil, err
	}
	principal := auth.FromContext(ctx)
	err = authorizeRuleRun(principal, livePlan.Topology, options.SelectRules(draft).Rules...)
	if err == nil && len(options.Rules) == 0 {
		err = authorizeGateRun(principal, livePlan.Topology, draft, "")
	}
	if err != nil {
		return nil, err
	}
	draftText, err := draft.MarshalRedacted()
	if err != nil {
		return nil, err
	}
	// A stored backtest is found by the hash of name, so its format must not change.
	name := fmt.Sprintf("%q", []any{
		livePlan.Topics.Prefix, livePlan.Version, draftText, arguments.From, arguments.To, arguments.Stage, arguments.Rules,
	})
	return &backtest.Backtest{
		Options: options, Client: e.client.WithTopics(livePlan.Topics), LivePlan: livePlan,
		Current: livePlan.Topology, Draft: draft, RedactsValues: principal.Role != auth.Admin,
		Directory: filepath.Join(e.dataDirectory, "backtests"), Name: name,
	}, arguments.ValidateRuleNames(livePlan.Topology, draft)
}

// BacktestProgress is the result of one step of a backtest.
type BacktestProgress struct {
	ReadCount  int64    `json:"read"`
	TotalCount int64    `json:"total"`
	Notes      []string `json:"notes"`
	// Failures has this step's first records that fail only the draft's gate rules.
	Failures []backtest.GateFailure `json:"failures"`
	// Result and its first Effects are set by the last step.
	Result  *backtest.Result  `json:"result,omitempty"`
	Effects []backtest.Effect `json:"effects"`
}

// BacktestRequest continues the backtest of a draft. The client repeats it with the same RunID until the response
// has a result.
type BacktestRequest struct {
	Draft
	RunID string   `json:"run,omitempty"`
	From  string   `json:"from,omitempty"`
	To    string   `json:"to,omitempty"`
	Rules []string `json:"rules,omitempty"`
}

// ContinueBacktest runs one step of a backtest. A call with the same principal and request resumes it.
func (e *Editor) ContinueBacktest(ctx context.Context, request BacktestRequest) (*BacktestProgress, error) {
	topology, err := e.parseAuthorizedDraft(ctx, request.Draft)
	if err != nil {
		return nil, err
	}
	job, err := e.NewBacktest(ctx, topology, ReplayArguments{From: request.From, To: request.To, Rules: request.Rules})
	if err != nil {
		return nil, err
	}
	if err := e.acquireDryRun(ctx); err != nil {
		return nil, err
	}
	defer e.dryRuns.Release(1)
	progress := new(BacktestProgress)
	job.Name = fmt.Sprintf("%q %q %s", auth.FromContext(ctx).Name, request.RunID, job.Name)
	job.Directory, job.Deadline = e.prepareTempDirectory(), time.Now().Add(e.backtestStepDuration)
	job.OnNote = func(note string) { progress.Notes = append(progress.Notes, note) }
	job.OnProgress = func(readCount, totalCount int64) { progress.ReadCount, progress.TotalCount = readCount, totalCount }
	job.OnGateFailure = func(failure backtest.GateFailure) error {
		if len(progress.Failures) < maxListedItems {
			progress.Failures = append(progress.Failures, failure)
		}
		return nil
	}
	progress.Result, err = job.Run(ctx)
	if err == nil {
		progress.Effects = progress.Result.Effects[:min(len(progress.Result.Effects), maxListedItems)]
	} else if errors.Is(err, backtest.ErrStopped) {
		err = ctx.Err()
	}
	return progress, err
}

// prepareTempDirectory returns the parent of the state directories of the console's previews and backtests, after
// deleting those that are older than tempRetention.
func (e *Editor) prepareTempDirectory() string {
	directory := filepath.Join(e.dataDirectory, "backtests", "console")
	backtest.RemoveExpired(directory, tempRetention)
	return directory
}

// ReplayArguments are the unparsed parameters of a backtest or a replay.
type ReplayArguments struct {
	From  string   `json:"from,omitempty"`
	To    string   `json:"to,omitempty"`
	Stage string   `json:"stage,omitempty"`
	Rules []string `json:"rules,omitempty"`
}

// ParseBound parses text as an offset, a time, or a duration before now. Its error names parameterName.
func ParseBound(parameterName, text string) (backtest.Bound, error) {
	if offset, err := strconv.ParseInt(text, 10, 64); err == nil && offset >= 0 {
		return backtest.Bound{Offset: offset}, nil
	}
	if t, isTime := expr.ParseTime(text); isTime && t.Unix() > 0 {
		return backtest.Bound{Time: t}, nil
	}
	var age config.Duration
	if age.UnmarshalText([]byte(text)) == nil {
		return backtest.Bound{Time: time.Now().Add(-age.Duration)}, nil
	}
	return backtest.Bound{}, apierror.NewInvalid(
		"%s %q is not an offset, a time such as 2024-02-01T08:00:00Z, or an age such as 12h", parameterName, text)
}

// ParseOptions validates r. In its errors, each parameter name has namePrefix, which is "--" for the command line.
func (r ReplayArguments) ParseOptions(namePrefix string) (options backtest.Options, err error) {
	options.Stage, options.Rules = r.Stage, r.Rules
	options.From, err = ParseBound(namePrefix+"from", r.From)
	if err == nil && r.To != "" {
		options.To = new(backtest.Bound)
		*options.To, err = ParseBound(namePrefix+"to", r.To)
	}
	switch from, to := options.From, options.To; {
	case err != nil:
	case !slices.Contains([]string{filter.Name, plan.MapStage, plan.MatchStage}, r.Stage):
		err = apierror.NewInvalid("%sstage is filter, map or match, not %q", namePrefix, r.Stage)
	case from.Time.After(time.Now()):
		err = apierror.NewInvalid("%sfrom is in the future: %q", namePrefix, r.From)
	case to != nil && (to.Time.IsZero() && to.Offset <= from.Offset || !to.Time.IsZero() && !to.Time.After(from.Time)):
		err = apierror.NewInvalid("%[1]sto must be after %[1]sfrom: %[2]q is not after %[3]q", namePrefix, r.To, r.From)
	}
	return options, err
}

// ValidateRuleNames returns apierror.ErrInvalid if a name in r.Rules is in none of topologies.
func (r ReplayArguments) ValidateRuleNames(topologies ...*config.Topology) error {
	var knownNames []string
	for _, topology := range topologies {
		knownNames = append(knownNames, config.ListNames(topology.Rules)...)
	}
	for _, name := range r.Rules {
		if !slices.Contains(knownNames, name) {
			return apierror.NewInvalid("there is no rule %q%s", name, suggest.FormatHint(name, knownNames))
		}
	}
	return nil
}
