package cli

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/internal/backtest"
	"tallygate/internal/command"
	"tallygate/internal/violation"
	"tallygate/stages/filter"
)

type replayFlags struct {
	command.FileBacktestRequest
	isApply bool
	actor   string
}

func (a *app) newReplayCommand() *cobra.Command {
	var replay replayFlags
	cmd := newCommand("replay", "Backtest the topology file on the retained topics, or backfill its rules from them",
		func([]string) error {
			if err := replay.validate(); err != nil {
				return err
			}
			file, err := a.loadRedactedFile()
			if err != nil {
				return err
			}
			replay.File = file
			if replay.isApply {
				return a.runBackfill(&replay)
			}
			return a.runBacktest(replay.FileBacktestRequest)
		})
	cmd.Long = `Backtest the topology file against the published version, on the records that the topics retain. The output
lists the cases that would open or close, and the records that only the file's gate rules would fail. A backtest
changes no live state. If it is interrupted, the same command resumes it. With --to, it re-reads no rows from
the databases. With --rule, it skips the gate's rules.

Reading the input of map or match is faster, and is possible if the file leaves that input unchanged. After a
repartition, that input starts at the repartition.

With --apply, publish the file, backfill its rules even if they are unchanged, and wait for the rollout. --apply
accepts neither --to nor --stage.`
	cmd.Example = formatExamples("replay --from 7d", "replay --from 2024-02-01 --to 2024-02-02 --rule net-settlement",
		"replay --from 0 --apply")
	cmd.Annotations = map[string]string{
		interruptHintKey: "the same command resumes a backtest; a published backfill continues in the background",
	}
	flags := cmd.Flags()
	flags.StringVar(&replay.From, "from", "0",
		"start position: a time, an age such as 12h, or an offset in each partition; 0 is the oldest retained record")
	flags.StringVar(&replay.To, "to", "", "end position of a backtest, in the same forms as --from (default: now)")
	flags.StringSliceVar(&replay.Rules, "rule", nil, "names of the rules to replay (default: all)")
	flags.StringVar(&replay.Stage, "stage", filter.Name, "stage whose input a backtest reads: filter, map or match")
	flags.IntVar(&replay.Rate, "rate", 0, "maximum Kafka records per second (default: unlimited)")
	flags.BoolVar(&replay.isApply, "apply", false,
		"publish the file and backfill its rules; teams are notified only of new cases")
	addActorFlag(cmd, &replay.actor)
	return cmd
}

func (r *replayFlags) validate() error {
	switch _, err := r.ParseOptions("--"); {
	case err != nil:
		return err
	case r.Rate < 0:
		return fmt.Errorf("--rate is %d; expected a positive rate, or 0 for none", r.Rate)
	case r.isApply && (r.To != "" || r.Stage != filter.Name):
		return errors.New("--apply reads the sources up to the current time, so it accepts neither --to nor --stage")
	}
	return nil
}

func (a *app) runBacktest(request command.FileBacktestRequest) error {
	var effects []backtest.Effect
	updateProgress := a.newProgressBar("backtesting", false)
	return readStream(a, "/files/backtest", request, func(event command.BacktestEvent) error {
		switch {
		case event.Note != "":
			a.printNotes(event.Note)
		case event.Failure != nil:
			failure := event.Failure
			return a.printTextOrJSON(fmt.Sprintf("fails   %s@%d  %s\n",
				failure.Partition, failure.Offset, sanitizeValue(violation.JoinMessages(failure.RuleFailures))), failure)
		case event.Effect != nil:
			effects = append(effects, *event.Effect)
		case event.Result != nil:
			return a.printBacktestResult(event.BaseVersion, event.Result, effects)
		default:
			updateProgress(event.ReadCount, event.TotalCount)
		}
		return nil
	})
}

func (a *app) printBacktestResult(baseVersion int, result *backtest.Result, effects []backtest.Effect) error {
	err := printList(a, effects, "EFFECT RULE KEY FAILED DIFFERENCE", func(e backtest.Effect) []any {
		return []any{e.Effect, e.Rule, e.Key, strings.Join(e.Failed, ","), cmp.Or(e.LatestDifference, &e.Difference)}
	})
	fmt.Fprintf(a.stderr,
		"Against version %d: %d cases would open, %d close and %d stay open. Dead letters: %d, against %d.\n",
		baseVersion, result.OpenedCount, result.ClosedCount, result.StillOpenCount,
		result.DraftDeadLetterCount, result.CurrentDeadLetterCount)
	if result.GateRecordCount > 0 {
		fmt.Fprintf(a.stderr, "The gate would newly fail %d of %d records.\n", result.GateFailureCount, result.GateRecordCount)
	}
	return err
}

func (a *app) runBackfill(flags *replayFlags) error {
	request := command.RebuildRequest{
		File: flags.File, From: flags.From, Rules: flags.Rules, Rate: flags.Rate, Actor: flags.actor,
	}
	return a.publishVersion("/files/rebuild", request, publishFlags{waitsForRollout: true}, a.topology.ListRedactedFields())
}
