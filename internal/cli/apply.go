package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/editor"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/internal/retry"
)

type publishFlags struct {
	editor.PublishOptions
	waitsForRollout bool
}

func (p *publishFlags) addTo(cmd *cobra.Command) {
	cmd.Annotations = map[string]string{
		interruptHintKey: "the rollout of a published version continues; see `tallygate status`",
	}
	addActorFlag(cmd, &p.Author)
	flags := cmd.Flags()
	flags.BoolVar(&p.DryRun, "dry-run", false, "print the plan without publishing")
	flags.BoolVar(&p.waitsForRollout, "wait", false, "wait until every rule is live and repartitioning is complete")
	flags.IntVar(&p.BaseVersion, "base", editor.LatestVersion, "fail unless this `version` is the latest")
}

func (a *app) newApplyCommand() *cobra.Command {
	var flags publishFlags
	cmd := newCommand("apply", "Publish the topology file to every running process", func([]string) error {
		file, err := a.loadRedactedFile()
		if err != nil {
			return err
		}
		request := command.ApplyRequest{File: file, Actor: flags.Author, DryRun: flags.DryRun}
		if flags.BaseVersion != editor.LatestVersion {
			request.BaseVersion = &flags.BaseVersion
		}
		return a.publishVersion("/files/apply", request, flags, a.topology.ListRedactedFields())
	})
	cmd.Long = `Publish the topology file as the next version, and print its diff and rollout plan. Every running process
loads the new version without a restart. Secrets and process-local sections are not published.`
	cmd.Example = formatExamples("apply --dry-run", "apply --base 7 --wait", "apply history")
	flags.addTo(cmd)
	cmd.AddCommand(a.newHistoryCommand(), a.newDiffCommand(), a.newExportCommand(),
		a.newUndoCommand("rollback [VERSION]", "Republish an earlier version (default: the one before the latest)"),
		a.newUndoCommand("revert VERSION", "Revert the changes of one version, and keep those of later versions"))
	return cmd
}

// newUndoCommand returns a command that calls POST /versions/{version}/NAME, where NAME is the command's name.
func (a *app) newUndoCommand(usage, short string) *cobra.Command {
	var flags publishFlags
	cmd := newCommand(usage, short, func(args []string) error {
		version, latestNumber, err := a.getVersion(args, 1)
		if err != nil {
			return err
		}
		request := api.RollbackRequest{BaseVersion: flags.BaseVersion, Actor: flags.Author, DryRun: flags.DryRun}
		if flags.BaseVersion == editor.LatestVersion {
			request.BaseVersion = latestNumber
		}
		return a.publishVersion(fmt.Sprintf("/versions/%d/%s", version.Number, a.cmd.Name()), request, flags, nil)
	})
	flags.addTo(cmd)
	return cmd
}

// loadRedactedFile returns the topology file without its secrets and process-local sections.
func (a *app) loadRedactedFile() (file command.File, _ error) {
	topology, err := a.loadTopology()
	if err == nil {
		file.Text, err = topology.GetRedactedSource()
	}
	return file, err
}

// publishVersion sends request to path, prints the result, and waits for the rollout if flags requests that.
func (a *app) publishVersion(path string, request any, flags publishFlags, redactedFields []string) error {
	result := command.RebuildResult{PublishResult: new(editor.PublishResult)} // Only a rebuild has Notes.
	err := a.callAPI(path, request, &result)
	statusErr, isStatusErr := errors.AsType[*api.StatusError](err)
	if isStatusErr && statusErr.StatusCode == http.StatusConflict && err.Error() != plan.ErrNoPlan.Error() {
		return fmt.Errorf("%s; see `tallygate apply diff`", sanitizeValue(err.Error())) // It contains an author's name.
	}
	if err != nil {
		return err
	}
	a.printNotes(result.Notes...)
	err = a.printPublishResult(result.PublishResult, redactedFields)
	if err != nil || !flags.waitsForRollout || flags.DryRun {
		return err
	}
	return a.waitForRollout()
}

func (a *app) printPublishResult(result *editor.PublishResult, redactedFields []string) error {
	if a.isJSONOutput() {
		return a.printJSON(result)
	}
	if result.Unchanged {
		fmt.Fprintf(a.stderr, "Nothing to do: version %d is identical.\n", result.Version)
		return nil
	}
	fmt.Fprintln(a.stdout, cmp.Or(result.Settings, result.SourceText))
	err := printList(a, result.Steps, "KIND NAME PLAN", func(s plan.Step) []any { return []any{s.Kind, s.Name, s.Action} })
	if len(redactedFields) > 0 {
		fmt.Fprintf(a.stderr, "Each process reads these secrets from its own file, because they are not a single "+
			"${NAME}: %s.\n", strings.Join(redactedFields, ", "))
	}
	if result.Published {
		fmt.Fprintf(a.stderr, "Published version %d.\n", result.Version)
	} else {
		fmt.Fprintf(a.stderr, "Not published. To publish exactly this plan, replace --dry-run with --base %d.\n",
			result.Version-1)
	}
	return err
}

// waitForRollout polls the rollout of the latest version until it is complete, and prints each new pending step.
func (a *app) waitForRollout() error {
	const pollInterval = 200 * time.Millisecond
	updateProgress := a.newProgressBar("backfilling", false)
	var printedSteps []string
	for {
		var rollout query.Rollout
		if err := a.callAPI("/rollout", nil, &rollout); err != nil {
			return err
		}
		if len(rollout.PendingSteps) == 0 {
			fmt.Fprintf(a.stderr, "Version %d is live.\n", rollout.Version)
			return nil
		}
		for _, step := range rollout.PendingSteps {
			if !slices.Contains(printedSteps, step) {
				fmt.Fprintln(a.stderr, "Waiting:", sanitizeValue(step))
			}
		}
		printedSteps = rollout.PendingSteps
		if rollout.BackfillTotal > 0 {
			updateProgress(rollout.BackfilledCount, rollout.BackfillTotal)
		}
		if err := retry.Sleep(a.cmd.Context(), pollInterval); err != nil {
			return err
		}
	}
}

// listVersions returns the published versions without their texts, or plan.ErrNoPlan if there are none.
func (a *app) listVersions() ([]plan.Version, error) {
	var versions api.List[plan.Version]
	err := a.callAPI("/versions", nil, &versions)
	if err == nil && len(versions.Items) == 0 {
		err = plan.ErrNoPlan
	}
	return versions.Items, err
}

// getVersion returns the version whose number is args[0] or, if args is empty, latestNumber minus defaultOffset.
func (a *app) getVersion(args []string, defaultOffset int) (version plan.Version, latestNumber int, _ error) {
	versions, err := a.listVersions()
	if err != nil {
		return version, 0, err
	}
	latestNumber = len(versions)
	number := latestNumber - defaultOffset
	if len(args) > 0 {
		if number, err = strconv.Atoi(args[0]); err != nil || number < 1 {
			return version, 0, fmt.Errorf("there is no version %q; the latest is %d", args[0], latestNumber)
		}
	} else if number < 1 {
		return version, 0, errors.New("there is no version before the first")
	}
	err = a.callAPI(fmt.Sprint("/versions/", number), nil, &version)
	return version, latestNumber, err
}

func (a *app) newHistoryCommand() *cobra.Command {
	return newCommand("history [VERSION]", "List the published versions, or print the text of one",
		func(args []string) error {
			if len(args) == 0 {
				return a.printVersions()
			}
			version, _, err := a.getVersion(args, 0)
			if err != nil {
				return err
			}
			return a.printTextOrJSON(version.SourceText, version)
		})
}

func (a *app) printVersions() error {
	versions, err := a.listVersions()
	for i := 0; i < len(versions) && err == nil && a.isJSONOutput(); i++ { // JSON output includes the texts.
		err = a.callAPI(fmt.Sprint("/versions/", versions[i].Number), nil, &versions[i])
	}
	if err != nil {
		return err
	}
	return printList(a, versions, "VERSION TIME AUTHOR HOW", func(v plan.Version) []any {
		return []any{v.Number, v.Time, v.Author, v.Origin}
	})
}

func (a *app) newDiffCommand() *cobra.Command {
	cmd := newCommand("diff [VERSION [VERSION]]",
		"Compare a version (default: the latest) with the topology file or with another version",
		func(args []string) error {
			from, _, err := a.getVersion(args, 0)
			if err != nil {
				return err
			}
			var to plan.Version
			if len(args) == 2 {
				to, _, err = a.getVersion(args[1:], 0)
			} else if _, err = a.loadTopology(); err == nil {
				to, err = plan.NewUnpublishedVersion(a.topology)
			}
			if err != nil {
				return err
			}
			diff := editor.CompareVersions(from, to)
			return a.printTextOrJSON(cmp.Or(diff.Settings, diff.SourceText), diff)
		})
	cmd.Example = formatExamples("apply diff", "apply diff 6 7")
	return cmd
}

func (a *app) newExportCommand() *cobra.Command {
	cmd := newCommand("export [VERSION]", "Print a version (default: the latest) as a topology file",
		func(args []string) error {
			version, _, err := a.getVersion(args, 0)
			if err != nil {
				return err
			}
			var exported api.ExportedVersion
			if _, statErr := os.Stat(a.topologyPath); a.serverURL != "" && errors.Is(statErr, fs.ErrNotExist) {
				err = a.callAPI(fmt.Sprintf("/versions/%d/export", version.Number), nil, &exported)
			} else if _, err = a.loadTopology(); err == nil {
				exported.Text, err = a.topology.RestoreLocalSections(version.SourceText, true)
			}
			if err != nil {
				return err
			}
			return a.printTextOrJSON(exported.Text, exported)
		})
	cmd.Long = `Print a version (default: the latest) as a topology file, with the secrets and process-local sections of the
local file. With --server and no local file, the output has no secrets.`
	cmd.Example = formatExamples("apply export > published.yaml && mv published.yaml topology.yaml")
	return cmd
}
