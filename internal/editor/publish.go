package editor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/internal/yamlconfig"
)

const maxAuthorBytes = 200

type PublishOptions struct {
	// BaseVersion must be the number of the latest version, unless it is LatestVersion.
	BaseVersion    int
	Author, Origin string
	DryRun         bool
	Backfill       plan.RebuildRequest
}

// PublishResult describes what PublishConfig did, or with DryRun would do.
type PublishResult struct {
	Version   int  `json:"version"`
	Published bool `json:"published"`
	// Unchanged means that the topology equals the latest version, and that no backfill is requested.
	Unchanged bool        `json:"unchanged,omitempty"`
	Steps     []plan.Step `json:"steps"`
	Diff
}

// PublishConfig publishes topology as the next version. It returns apierror.ErrConflict if options.BaseVersion is stale.
func (e *Editor) PublishConfig(
	ctx context.Context, topology *config.Topology, options PublishOptions,
) (*PublishResult, error) {
	if len(options.Author) > maxAuthorBytes {
		return nil, apierror.NewInvalid("by is longer than %d bytes", maxAuthorBytes)
	}
	unpublished, err := plan.NewUnpublishedVersion(topology)
	if err != nil {
		return nil, apierror.NewInvalid("%w", err)
	}
	livePlan, err := e.plans.FetchLatest(ctx)
	if err != nil {
		return nil, err
	}
	latest, liveTopology := plan.Version{}, e.plans.GetLocalConfig()
	if livePlan != nil {
		latest, liveTopology = e.plans.ListVersions()[livePlan.Version-1], livePlan.Topology
	}
	if options.BaseVersion != LatestVersion && options.BaseVersion != latest.Number {
		return nil, e.newStaleBaseError(options.BaseVersion)
	}
	if err := authorizeEdit(auth.FromContext(ctx), liveTopology, topology); err != nil {
		return nil, err
	}
	nextState, err := livePlan.ApplyTopology(topology, options.Backfill, time.Now())
	if err != nil {
		return nil, apierror.NewInvalid("%w", err)
	}
	result := &PublishResult{
		Version: nextState.Version, Steps: append([]plan.Step{}, livePlan.DescribeApply(topology, nextState)...),
		Diff: CompareVersions(latest, unpublished),
	}
	if result.Diff == (Diff{}) && len(options.Backfill.Rules) == 0 {
		result.Version, result.Unchanged = latest.Number, true
	}
	if result.Unchanged || options.DryRun {
		return result, nil
	}
	result.Published = true
	_, err = e.plans.PublishTopology(ctx, latest.Number, topology, options.Backfill, options.Author, options.Origin)
	if !errors.Is(err, plan.ErrVersionConflict) {
		return result, err
	}
	// `run` publishes its file when that is saved, which races with an `apply` of the same file.
	if options.BaseVersion == LatestVersion && e.plans.ListVersions()[latest.Number].Origin == plan.OriginRun {
		return e.PublishConfig(ctx, topology, options)
	}
	return nil, e.newStaleBaseError(latest.Number)
}

func (e *Editor) newStaleBaseError(baseVersion int) error {
	versions := e.plans.ListVersions()
	if len(versions) == 0 {
		return apierror.NewConflict("%w", plan.ErrNoPlan)
	}
	latest := versions[len(versions)-1]
	return apierror.NewConflict(
		"nothing was published: this was an edit of version %d, and %s published version %d at %s",
		baseVersion, latest.Author, latest.Number, latest.Time.Format(time.RFC3339))
}

// RollBackToVersion publishes the text of version number as the next version.
func (e *Editor) RollBackToVersion(ctx context.Context, number int, options PublishOptions) (*PublishResult, error) {
	version, err := e.GetVersion(ctx, number)
	if err != nil {
		return nil, err
	}
	topology, err := e.parseVersion(version)
	if err != nil {
		return nil, err
	}
	options.Origin = plan.OriginRollback
	result, err := e.PublishConfig(ctx, topology, options)
	if errors.Is(err, auth.ErrForbidden) {
		err = fmt.Errorf("%w; a rollback undoes every later version, and a revert only one", err)
	}
	return result, err
}

// PublishRequest publishes a draft. With DryRun, the response has only the plan.
type PublishRequest struct {
	Draft
	Actor  string `json:"by,omitempty"`
	DryRun bool   `json:"dry_run,omitempty"`
}

func (e *Editor) PublishDraft(ctx context.Context, request PublishRequest) (*PublishResult, error) {
	topology, err := e.parseAuthorizedDraft(ctx, request.Draft)
	if err != nil {
		return nil, err
	}
	return e.PublishConfig(ctx, topology, PublishOptions{
		BaseVersion: request.BaseVersion, Author: request.Actor, Origin: plan.OriginConsole, DryRun: request.DryRun,
	})
}

var mergeSchema = yamlconfig.Schema{
	// The first matching glob takes precedence, and the order of sides and checks determines a case's difference.
	Ordered: [][]string{{"gate", "topics"}, {"rules", "*", "sides"}, {"rules", "*", "check"}},
	Entities: [][]string{
		{"receivers", "*"}, {"databases", "*"}, {"lookups", "*"}, {"sources", "*"},
		{"rules", "*"}, {"rules", "*", "sides", "*"}, {"gate", "topics", "*"},
	},
}

// MergeError is an apierror.ErrConflict with the settings that need a resolution. "Theirs" is version Latest.
type MergeError struct {
	message   string
	Latest    int                   `json:"latest"`
	Conflicts []yamlconfig.Conflict `json:"conflicts"`
}

func (e *MergeError) Error() string { return e.message }

func (e *MergeError) Unwrap() error { return apierror.ErrConflict }

// mergeIntoLatest applies the changes from base to ours to the latest version. ourName describes ours in errors.
func mergeIntoLatest(
	base, ours, ourName string, latest plan.Version, resolutions []yamlconfig.Resolution,
) (string, error) {
	text, conflicts, err := yamlconfig.Merge(base, ours, latest.SourceText, mergeSchema, resolutions)
	if err != nil {
		return "", apierror.NewInvalid("%s cannot be merged with version %d: %w", ourName, latest.Number, err)
	}
	if len(conflicts) == 0 {
		return text, nil
	}
	formatValue := func(value string) string { return cmp.Or(strings.Join(strings.Fields(value), " "), "not set") }
	var descriptions []string
	for _, conflict := range conflicts {
		descriptions = append(descriptions, fmt.Sprintf("%s is %s in %s and %s in version %d",
			strings.Join(conflict.Path, "."), formatValue(conflict.Ours), ourName, formatValue(conflict.Theirs), latest.Number))
	}
	return "", &MergeError{"conflicting changes: " + strings.Join(descriptions, "; "), latest.Number, conflicts}
}

// RebaseRequest rebases a draft. Resolutions resolves the merge conflicts with LatestVersion.
type RebaseRequest struct {
	Draft
	LatestVersion int                     `json:"latest,omitempty"`
	Resolutions   []yamlconfig.Resolution `json:"resolutions,omitempty"`
}

// RebaseDraft merges the changes of the draft into the latest version. request.Resolutions apply only if
// request.LatestVersion, the version whose conflicts the client displayed, is still the latest.
func (e *Editor) RebaseDraft(ctx context.Context, request RebaseRequest) (Draft, error) {
	latest, err := e.GetVersion(ctx, LatestVersion)
	if err != nil || request.BaseVersion == latest.Number {
		return request.Draft, err
	}
	base, err := e.getBaseVersion(ctx, request.Draft)
	if err != nil {
		return request.Draft, err
	}
	if request.LatestVersion != latest.Number {
		request.Resolutions = nil
	}
	text, err := mergeIntoLatest(base.SourceText, request.Text, "the draft", latest, request.Resolutions)
	return Draft{latest.Number, text}, err
}

// RevertVersion publishes the latest version without the changes of version number. It keeps all later changes.
func (e *Editor) RevertVersion(
	ctx context.Context, number int, options PublishOptions, resolutions []yamlconfig.Resolution,
) (*PublishResult, error) {
	latest, err := e.GetVersion(ctx, LatestVersion)
	if err != nil {
		return nil, err
	}
	reverted, err := e.GetVersion(ctx, number)
	switch {
	case err != nil:
		return nil, err
	case reverted.Number < 2:
		return nil, apierror.NewInvalid("version %d cannot be reverted: no version precedes it", reverted.Number)
	case options.BaseVersion != LatestVersion && options.BaseVersion != latest.Number:
		return nil, e.newStaleBaseError(options.BaseVersion)
	}
	previous := e.plans.ListVersions()[reverted.Number-2]
	previousName := fmt.Sprint("version ", previous.Number)
	text, err := mergeIntoLatest(reverted.SourceText, previous.SourceText, previousName, latest, resolutions)
	if err != nil {
		return nil, err
	}
	topology, err := e.parseText(text)
	if diagnostics, isInvalid := errors.AsType[config.Diagnostics](err); isInvalid {
		return nil, apierror.NewConflict("a later version depends on version %d: %s",
			reverted.Number, diagnostics[0].Message)
	} else if err != nil {
		return nil, err
	}
	options.BaseVersion, options.Origin = latest.Number, plan.OriginRevert
	return e.PublishConfig(ctx, topology, options)
}
