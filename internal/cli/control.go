package cli

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/server"
)

type controlFunc func(name string, request command.ControlRequest) error

func (a *app) newStagesCommand() *cobra.Command {
	return a.newCommandGroup("stages", "Pause, resume or rate-limit a stage in every process",
		newPauseCommand(a.controlStage, true, "pause STAGE", "stages pause map",
			"Pause a stage; its input accumulates in Kafka"),
		newPauseCommand(a.controlStage, false, "resume STAGE", "stages resume map", "Resume a paused stage"),
		newLimitCommand(a.controlStage, "limit STAGE INPUTS", "stages limit map 5000",
			"Limit a stage to INPUTS inputs per second in each process; 0 removes the limit"),
	)
}

func (a *app) newSourcesCommand() *cobra.Command {
	controlSource := func(name string, request command.ControlRequest) error {
		return a.sendSourceRequest(name, "control", request)
	}
	snapshot := newCommand("snapshot SOURCE [SCHEMA.TABLE]", "Take a new snapshot of a source or of one of its tables",
		func(args []string) error {
			return a.sendSourceRequest(args[0], "snapshot", command.SnapshotRequest{Table: strings.Join(args[1:], "")})
		})
	snapshot.Long = "Take a new snapshot, and retract the rows that no longer exist. " +
		`Without a table, the snapshot covers the tables
that have stalled the source's watermark or, if there are none, all its tables.`
	snapshot.Example = formatExamples("sources snapshot pay", "sources snapshot pay pay_0.payment")
	return a.newCommandGroup("sources", "Pause, resume, rate-limit or snapshot a database source",
		newPauseCommand(controlSource, true, "pause SOURCE", "sources pause pay",
			"Pause the capture of a source; its watermark stops, which delays its rules"),
		newPauseCommand(controlSource, false, "resume SOURCE", "sources resume pay", "Resume the capture of a source"),
		newLimitCommand(controlSource, "limit SOURCE ROWS", "sources limit pay 5000",
			"Limit the capture of a source to ROWS rows per second from each shard; 0 removes the limit"),
		snapshot)
}

func newPauseCommand(applyControl controlFunc, isPaused bool, use, example, short string) *cobra.Command {
	cmd := newCommand(use, short, func(args []string) error {
		return applyControl(args[0], command.ControlRequest{Paused: &isPaused})
	})
	cmd.Example = formatExamples(example)
	return cmd
}

func newLimitCommand(applyControl controlFunc, use, example, short string) *cobra.Command {
	cmd := newCommand(use, short, func(args []string) error {
		limit, err := strconv.Atoi(args[1])
		if err != nil || limit < 0 {
			return fmt.Errorf("the limit is %q; expected a positive integer, or 0 for none", args[1])
		}
		return applyControl(args[0], command.ControlRequest{Limit: &limit})
	})
	cmd.Example = formatExamples(example)
	return cmd
}

func validateStageName(name string) error {
	if stageNames := server.ListStageNames(); !slices.Contains(stageNames, name) {
		return fmt.Errorf("there is no stage %q; the stages are %s", name, strings.Join(stageNames, ", "))
	}
	return nil
}

func (a *app) controlStage(name string, request command.ControlRequest) error {
	if err := validateStageName(name); err != nil {
		return err
	}
	var control command.Control
	if err := a.callAPI(api.BuildPath(nil, "stages", name, "control"), request, &control); err != nil {
		return err
	}
	newState := "not limited"
	switch {
	case request.Paused != nil && control.Paused:
		newState = "paused"
	case request.Paused != nil:
		newState = "resumed"
	case control.Limit > 0:
		newState = fmt.Sprintf("limited to %d inputs per second in each process", control.Limit)
	}
	fmt.Fprintf(a.stderr, "Stage %s is %s.\n", name, newState)
	return nil
}

func (a *app) sendSourceRequest(name, operation string, request any) error {
	err := a.callAPI(api.BuildPath(nil, "sources", name, operation), request, new(command.Control))
	if err == nil {
		fmt.Fprintf(a.stderr, "Request recorded; `tallygate status` shows the state of %s.\n", name)
	}
	return err
}
