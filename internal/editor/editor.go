// Package editor changes the published topology: it validates and previews drafts, compares versions, publishes and
// rolls back. The command line and the API both use it. It authorizes each call for the principal in its context.
package editor

import (
	"context"
	"fmt"
	"time"

	"github.com/aymanbagabas/go-udiff"
	"golang.org/x/sync/semaphore"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
)

// LatestVersion selects the latest version wherever a version number is expected.
const LatestVersion = -1

// Editor is safe for concurrent use.
type Editor struct {
	client *topics.Client
	plans  *plan.Log
	// dataDirectory has the state of previews and backtests.
	dataDirectory string
	// dryRuns admits one preview or backtest step at a time, since the process may run other roles too.
	dryRuns *semaphore.Weighted
	// backtestStepDuration is how long one call of ContinueBacktest reads records.
	backtestStepDuration time.Duration
}

func New(client *topics.Client, plans *plan.Log, dataDirectory string) *Editor {
	return &Editor{client, plans, dataDirectory, semaphore.NewWeighted(1), 3 * time.Second}
}

// ListVersions returns the published versions, oldest first.
func (e *Editor) ListVersions(ctx context.Context) ([]plan.Version, error) {
	err := e.plans.Refresh(ctx)
	return e.plans.ListVersions(), err
}

// GetVersion returns version number. Version 0 is the process's local file, and is the latest until one is published.
func (e *Editor) GetVersion(ctx context.Context, number int) (plan.Version, error) {
	if number < 0 || number > len(e.plans.ListVersions()) { // Any other version is cached and immutable.
		if err := e.plans.Refresh(ctx); err != nil {
			return plan.Version{}, err
		}
	}
	versions := e.plans.ListVersions()
	if number == LatestVersion {
		number = len(versions)
	}
	switch {
	case number == 0:
		return plan.NewUnpublishedVersion(e.plans.GetLocalConfig())
	case number < 1 || number > len(versions):
		return plan.Version{}, apierror.NewNotFound("there is no version %d; the latest is %d", number, len(versions))
	}
	return versions[number-1], nil
}

// parseText parses a topology whose redacted secrets come from the process's local file.
func (e *Editor) parseText(text string) (*config.Topology, error) {
	return e.plans.GetLocalConfig().ParseWithSecrets(text)
}

// parseVersion does not wrap its error, because a caller would attribute the diagnostics' positions to the draft.
func (e *Editor) parseVersion(version plan.Version) (*config.Topology, error) {
	topology, err := e.parseText(version.SourceText)
	if err != nil {
		return nil, fmt.Errorf("version %d cannot be read: %s", version.Number, err.Error())
	}
	return topology, nil
}

// Diff has two unified diffs between two versions.
type Diff struct {
	// Settings compares the normalized texts, which have no comments and no aliases.
	Settings   string `json:"diff"`
	SourceText string `json:"written_diff"`
}

// CompareVersions takes a to.Number of 0 for an unpublished version.
func CompareVersions(from, to plan.Version) Diff {
	fromLabel, toLabel := fmt.Sprint("version ", from.Number), fmt.Sprint("version ", to.Number)
	if to.Number == 0 {
		toLabel = "the new version"
	}
	return Diff{
		Settings:   udiff.Unified(fromLabel, toLabel, from.Text, to.Text),
		SourceText: udiff.Unified(fromLabel, toLabel, from.SourceText, to.SourceText),
	}
}

// ExportVersion returns version number as a topology file. An admin also gets the kafka and console sections of the
// process's local file, and with withSecrets the redacted values.
func (e *Editor) ExportVersion(ctx context.Context, number int, withSecrets bool) (string, error) {
	version, err := e.GetVersion(ctx, number)
	if err != nil || auth.FromContext(ctx).Role != auth.Admin {
		return version.SourceText, err
	}
	return e.plans.GetLocalConfig().RestoreLocalSections(version.SourceText, withSecrets)
}
