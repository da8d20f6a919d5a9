package api

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"strconv"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/editor"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/internal/yamlconfig"
)

type RollbackRequest struct {
	// BaseVersion is a required precondition: the number of the latest version.
	BaseVersion int    `json:"base"`
	Actor       string `json:"by,omitempty"`
	DryRun      bool   `json:"dry_run,omitempty"`
}

func (r RollbackRequest) toPublishOptions() editor.PublishOptions {
	// A negative number would be editor.LatestVersion, which disables the precondition.
	return editor.PublishOptions{BaseVersion: max(r.BaseVersion, 0), Author: r.Actor, DryRun: r.DryRun}
}

// RevertRequest reverts one version. Resolutions resolves the merge conflicts with BaseVersion.
type RevertRequest struct {
	RollbackRequest
	Resolutions []yamlconfig.Resolution `json:"resolutions,omitempty"`
}

type ExportedVersion struct {
	Text string `json:"text"`
}

func listVersionRoutes(store *query.Store, commands *command.Service) []route {
	e := commands.Editor
	getVersion := func(ctx context.Context, text string) (plan.Version, error) {
		number, err := parseVersionNumber(text)
		if err != nil {
			return plan.Version{}, err
		}
		return e.GetVersion(ctx, number)
	}
	return []route{
		{"GET /versions", auth.Viewer, "List the published versions without their texts, oldest first", nil,
			handleCall(func(ctx context.Context) ([]plan.Version, error) {
				versions, err := e.ListVersions(ctx)
				versions = slices.Clone(versions)
				for i := range versions {
					versions[i].Text, versions[i].SourceText = "", ""
				}
				return versions, err
			})},
		{"GET /versions/{version}", auth.Viewer, "Get a version; {version} is a number or latest", nil,
			handlePath(getVersion)},
		{"GET /versions/{version}/diff", auth.Viewer, "Get the diff from another version to this one",
			map[string]string{"from": "the other version (default: the preceding one)"},
			handleRequest(func(r *http.Request) (editor.Diff, error) {
				var from plan.Version
				to, err := getVersion(r.Context(), r.PathValue("version"))
				if fromText := r.URL.Query().Get("from"); err == nil && (fromText != "" || to.Number > 1) {
					from, err = getVersion(r.Context(), cmp.Or(fromText, strconv.Itoa(to.Number-1)))
				}
				return editor.CompareVersions(from, to), err
			})},
		{"GET /versions/{version}/export", auth.Viewer, "Export a version as a topology file, without secrets", nil,
			handlePath(func(ctx context.Context, version string) (exported ExportedVersion, _ error) {
				number, err := parseVersionNumber(version)
				if err == nil {
					exported.Text, err = e.ExportVersion(ctx, number, false)
				}
				return exported, err
			})},
		{"POST /versions", auth.Member, "Publish a draft as the next version; 409 if base is not the latest", nil,
			handleBody(e.PublishDraft)},
		{"POST /versions/{version}/rollback", auth.Member,
			"Republish an earlier version as the next version; 409 if base is not the latest", nil,
			handlePathAndBody(func(ctx context.Context, version string, body RollbackRequest) (*editor.PublishResult, error) {
				number, err := parseVersionNumber(version)
				if err != nil {
					return nil, err
				}
				return e.RollBackToVersion(ctx, number, body.toPublishOptions())
			})},
		{"POST /versions/{version}/revert", auth.Member,
			"Revert the changes of one version, and keep later changes; 409 lists the merge conflicts", nil,
			handlePathAndBody(func(ctx context.Context, version string, body RevertRequest) (*editor.PublishResult, error) {
				number, err := parseVersionNumber(version)
				if err != nil {
					return nil, err
				}
				return e.RevertVersion(ctx, number, body.toPublishOptions(), body.Resolutions)
			})},
		{"GET /rollout", auth.Viewer, "Get the pending steps and the backfill progress of the latest version", nil,
			handleCall(store.GetRollout)},

		{"POST /files/apply", auth.Member, "Publish a topology file as the next version; 409 if base is not the latest", nil,
			handleBody(commands.ApplyFile)},
		{"POST /files/rebuild", auth.Member, "Publish a topology file, and backfill its rules from the retained topics", nil,
			handleBody(commands.RebuildRules)},
		{"POST /files/backtest", auth.Member, "Backtest a topology file, and stream the progress and the result", nil,
			handleBody(func(_ context.Context, body command.FileBacktestRequest) (stream[command.BacktestEvent], error) {
				return newStream(commands.BacktestFile, body), nil
			})},
		{"POST /files/inspect", auth.Admin, "Check a topology file against the settings and schemas of its databases", nil,
			handleBody(commands.InspectFile)},
	}
}

func parseVersionNumber(text string) (int, error) {
	if text == "latest" {
		return editor.LatestVersion, nil
	}
	number, err := strconv.Atoi(text)
	if err != nil || number < 0 {
		return 0, apierror.NewInvalid("version is %q; expected a number or latest", text)
	}
	return number, nil
}

func listDraftRoutes(e *editor.Editor) []route {
	return []route{
		{"POST /drafts/check", auth.Viewer, "Apply edits to a draft, and get its text and diagnostics", nil,
			handleBody(e.CheckDraft)},
		{"POST /drafts/rebase", auth.Member, "Rebase a draft onto the latest version; 409 lists the merge conflicts", nil,
			handleBody(e.RebaseDraft)},
		{"POST /drafts/trial", auth.Member, "Preview a draft's rule or gate topic on the latest records", nil,
			handleBody(e.PreviewDraft)},
		{"POST /drafts/backtest", auth.Member,
			"Run a draft's backtest for a few seconds; repeat with the same run at the same console until there is a result", nil,
			handleBody(e.ContinueBacktest)},
		{"GET /sources/{name}/columns", auth.Viewer, "List the columns of a published source, with their types", nil,
			handlePath(e.ListColumns)},
		{"GET /topics", auth.Viewer, "List the Kafka topics, except Tallygate's own", nil, handleCall(e.ListTopics)},
		{"GET /topics/{name}/fields", auth.Viewer, "List the fields of a topic's latest records, with their types", nil,
			handlePath(e.ListTopicFields)},
	}
}
