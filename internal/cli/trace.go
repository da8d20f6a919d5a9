package cli

import (
	"encoding/json"
	"errors"
	"fmt"
	"net/url"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/internal/api"
	"tallygate/internal/editor"
	"tallygate/internal/trace"
)

func (a *app) newTraceCommand() *cobra.Command {
	var rule, since string
	cmd := newCommand("trace KEY", "Trace a rule's key, a primary key or a row ID through every stage",
		func(args []string) error {
			parameters := url.Values{"key": args, "rule": {rule}}
			if since != "" {
				parameters.Set("since", since)
			}
			var response struct {
				trace.Trace
				Events []traceEvent `json:"events"`
			}
			if err := a.callAPI(api.BuildPath(parameters, "trace"), nil, &response); err != nil {
				return err
			}
			err := printList(a, response.Events, "TIME STAGE RULE WHAT", traceEvent.getCells)
			if len(response.Events) == 0 {
				fmt.Fprintf(a.stderr, "Nothing was found for %q.\n", args[0])
			}
			a.printNotes(response.Notes...)
			return err
		})
	cmd.Example = formatExamples("trace A-1005", "trace pay.payment/17 --since 12h")
	cmd.Flags().StringVar(&rule, "rule", "", "select by rule name")
	cmd.Flags().StringVar(&since, "since", "", "scan all changes up to this age, such as 12h (default: a bounded search)")
	return cmd
}

// traceEvent leaves an event's Data encoded, so that no amount is converted to a float.
type traceEvent struct {
	trace.Event
	Data json.RawMessage `json:"data,omitempty"`
}

func (e traceEvent) getCells() []any {
	text := e.Text
	if e.Stage == "source" && e.Position != "" {
		text += " at " + e.Position
	}
	if e.Data != nil && e.Kind != "opened" {
		text += " " + string(e.Data)
	}
	return []any{e.Time.Format("2006-01-02 15:04:05.000"), e.Stage, strings.Trim(e.Rule+"."+e.Side, "."), text}
}

var errCountReached = errors.New("--count inputs have been printed")

func (a *app) newTapCommand() *cobra.Command {
	var (
		from                           string
		stopsAtEnd, includesWatermarks bool
		remainingCount                 int
	)
	printInput := func(input json.RawMessage) (err error) {
		if remainingCount != 0 {
			_, err = fmt.Fprintf(a.stdout, "%s\n", input)
			remainingCount--
		}
		if err == nil && remainingCount == 0 {
			return errCountReached
		}
		return err
	}
	cmd := newCommand("tap STAGE", "Stream a stage's input as JSON lines", func(args []string) error {
		err := validateStageName(args[0])
		if err == nil && from != "" {
			_, err = editor.ParseBound("--from", from)
		}
		if err != nil {
			return err
		}
		parameters := url.Values{
			"from": {from}, "exit": {strconv.FormatBool(stopsAtEnd)}, "clocks": {strconv.FormatBool(includesWatermarks)},
		}
		err = readStream(a, api.BuildPath(parameters, "stages", args[0], "input"), nil, printInput)
		if errors.Is(err, errCountReached) || a.cmd.Context().Err() != nil {
			return nil
		}
		return err
	})
	cmd.Example = formatExamples("tap match", "tap filter --from 10m --exit | jq .value.after")
	flags := cmd.Flags()
	flags.StringVar(&from, "from", "",
		"start position: a time, an age, or an offset in each partition (default: the log end)")
	flags.BoolVarP(&stopsAtEnd, "exit", "e", false, "exit at the current log end")
	flags.IntVarP(&remainingCount, "count", "n", -1, "exit after this number of inputs; -1 is unlimited")
	flags.BoolVar(&includesWatermarks, "clocks", false, "include watermarks and plan barriers")
	return cmd
}
