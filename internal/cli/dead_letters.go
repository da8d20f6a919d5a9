package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"strconv"

	"github.com/spf13/cobra"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/query"
	"tallygate/stages"
)

func (a *app) newDeadLettersCommand() *cobra.Command {
	var selection command.DeadLetterSelection
	var listsDiscarded bool
	list := newCommand("list", "List the pending dead letters", func([]string) error {
		return a.listDeadLetters(selection.DeadLetterSelector, listsDiscarded)
	})
	list.Flags().BoolVar(&listsDiscarded, "discarded", false,
		"list the discarded dead letters instead, with the time, actor and reason")
	show := newCommand("show ID", "Show a dead letter with its record", func(args []string) error {
		return callAndPrintDetail(a, api.BuildPath(nil, "dead-letters", args[0]), a.printDeadLetter)
	})
	var audit command.AuditInfo
	redrive := newCommand("redrive [ID...]", "Write the inputs of dead letters back to their stages, for reprocessing",
		func([]string) error {
			var result command.RedriveResult
			request := command.RedriveRequest{DeadLetterSelection: selection, Actor: audit.Actor}
			err := a.callAPI("/dead-letters/redrive", request, &result)
			if err == nil {
				fmt.Fprintf(a.stderr, "Redriven: %d. An input that fails again is dead-lettered again.\n", result.Count)
			}
			return err
		})
	redrive.Example = formatExamples("dead-letters redrive --rule net-settlement")
	discard := newCommand("discard [ID...]", "Discard dead letters without reprocessing; their rows remain unchecked",
		func([]string) error {
			if audit.Reason == "" {
				return errors.New("--reason is required")
			}
			var result command.DiscardResult
			request := command.DiscardRequest{DeadLetterSelection: selection, AuditInfo: audit}
			err := a.callAPI("/dead-letters/discard", request, &result)
			if err == nil {
				fmt.Fprintf(a.stderr, "Discarded: %d.\n", result.Count)
			}
			return err
		})
	discard.Example = formatExamples("dead-letters discard 5f0c2a9e41d7b3c8 --reason 'test record'")
	discard.Flags().StringVar(&audit.Reason, "reason", "", "reason for discarding the dead letters (required)")
	for _, cmd := range []*cobra.Command{redrive, discard} {
		cmd.Flags().BoolVar(&selection.All, "all", false, "select all pending dead letters")
		addActorFlag(cmd, &audit.Actor)
		cmd.PreRunE = func(cmd *cobra.Command, ids []string) error {
			selection.IDs = ids
			if selection.IsEmpty() && !selection.All {
				return fmt.Errorf("%s requires IDs, --rule, --team, --stage or --all", cmd.Name())
			}
			return validateStageFlag(selection.Stage)
		}
	}
	group := a.newCommandGroup("dead-letters", "Inspect, redrive and discard the inputs that a stage could not process",
		list, show, redrive, discard)
	flags := group.PersistentFlags()
	flags.StringVar(&selection.Stage, "stage", "", "select by stage name")
	flags.StringVar(&selection.Rule, "rule", "", "select by rule name")
	flags.StringVar(&selection.Team, "team", "", "select by team name")
	flags.BoolVar(&selection.Keyless, "keyless", false,
		"select dead letters whose key is unknown; with --rule, also those without a rule")
	return group
}

func validateStageFlag(stageName string) error {
	if stageName == "" {
		return nil
	}
	return validateStageName(stageName)
}

func (a *app) listDeadLetters(selector query.DeadLetterSelector, listsDiscarded bool) error {
	if err := validateStageFlag(selector.Stage); err != nil {
		return err
	}
	path := api.BuildPath(url.Values{
		"stage": {selector.Stage}, "rule": {selector.Rule}, "team": {selector.Team},
		"keyless": {strconv.FormatBool(selector.Keyless)}, "discarded": {strconv.FormatBool(listsDiscarded)},
	}, "dead-letters")
	return callAndPrintList(a, path, "No dead letters.", func(deadLetters []stages.DeadLetter) error {
		if listsDiscarded {
			return printList(a, deadLetters, "ID STAGE RULE ROW DISCARDED BY REASON", func(d stages.DeadLetter) []any {
				return []any{d.ID, d.Stage, d.Rule, cmp.Or(d.Row, d.Position), d.Discard.Time, d.Discard.By, d.Discard.Reason}
			})
		}
		return printList(a, deadLetters, "ID TIME STAGE RULE ROW CAUSE", func(d stages.DeadLetter) []any {
			return []any{d.ID, d.Time, d.Stage, d.Rule, cmp.Or(d.Row, d.Position), d.Cause}
		})
	})
}

func (a *app) printDeadLetter(detail *query.DeadLetterDetail) error {
	a.printFields(
		"id", detail.ID, "time", detail.Time, "stage", detail.Stage, "rule", detail.Rule, "side", detail.Side,
		"team", detail.Team, "row", detail.Row, "position", detail.Position, "attempts", max(detail.AttemptCount, 1),
		"cause", detail.Cause, "record", string(detail.Record),
	)
	if detail.IsRedacted {
		a.printNotes("the record is redacted; only an admin can read all its columns.")
	}
	if detail.Discard != nil {
		a.printFields("discarded", detail.Discard.Time, "by", detail.Discard.By, "reason", detail.Discard.Reason)
	}
	return nil
}
