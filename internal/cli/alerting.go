package cli

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/event"
	"tallygate/internal/query"
)

func (a *app) newSilencesCommand() *cobra.Command {
	var includesExpired bool
	list := newCommand("list", "List the active silences", func([]string) error {
		path := api.BuildPath(url.Values{"all": {strconv.FormatBool(includesExpired)}}, "silences")
		return callAndPrintList(a, path, "No silences.", a.printSilences)
	})
	list.Flags().BoolVar(&includesExpired, "all", false, "include expired silences")
	show := newCommand("show ID", "Show a silence and the notifications that it has suppressed", func(args []string) error {
		return callAndPrintItem(a, api.BuildPath(nil, "silences", args[0]), nil, a.printSilences)
	})
	var request command.EndSilenceRequest
	end := newCommand("end ID", "Expire a silence now, and list the notifications that it suppressed",
		func(args []string) error {
			return callAndPrintItem(a, api.BuildPath(nil, "silences", args[0], "end"), request, a.printSilences)
		})
	addActorFlag(end, &request.Actor)
	return a.newCommandGroup("silences", "Suppress notifications temporarily; cases still open, and breakers still trip",
		list, show, a.newSilenceAddCommand(), end)
}

func (a *app) newSilenceAddCommand() *cobra.Command {
	request := command.SilenceRequest{Matchers: map[string]string{}}
	cmd := newCommand("add LABEL=PATTERN...", "Create a silence that starts now", func(matchers []string) error {
		for _, matcher := range matchers {
			label, pattern, hasPattern := strings.Cut(matcher, "=")
			if _, isDuplicate := request.Matchers[label]; !hasPattern || isDuplicate {
				return fmt.Errorf("invalid matcher %q; expected LABEL=PATTERN, at most once for each label", matcher)
			}
			request.Matchers[label] = pattern
		}
		return callAndPrintItem(a, "/silences", request, a.printSilences)
	})
	cmd.Long = `Create a silence that starts now. It suppresses the notifications that satisfy all its matchers. In a pattern,
* matches any text. Exactly one of --for and --until is required.

The labels are ` + strings.Join(event.SilenceLabels, ", ") + "."
	cmd.Example = formatExamples("silences add rule=net-settlement 'key=TEST-*' --for 2h --reason 'load test'")
	flags := cmd.Flags()
	flags.StringVar(&request.Duration, "for", "", "duration, such as 2h or 3d")
	flags.TimeVar(&request.EndTime, "until", time.Time{}, []string{time.RFC3339},
		"end time, such as 2030-01-02T15:00:00+08:00")
	flags.StringVar(&request.Reason, "reason", "", "reason for the silence (required)")
	addActorFlag(cmd, &request.Actor)
	return cmd
}

func (a *app) printSilences(silences []query.SilenceStatus) error {
	err := printList(a, silences, "ID MATCHERS UNTIL BY REASON", func(s query.SilenceStatus) []any {
		var matchers []string
		for _, label := range slices.Sorted(maps.Keys(s.Matchers)) {
			matchers = append(matchers, label+"="+s.Matchers[label])
		}
		return []any{s.ID, strings.Join(matchers, " "), s.EndsAt, s.Actor, s.Reason}
	})
	for _, silence := range silences {
		if silence.UnmatchableCause != "" {
			fmt.Fprintf(a.stderr, "Silence %s matches nothing: %s\n", silence.ID, sanitizeValue(silence.UnmatchableCause))
		}
		if err == nil && silence.Suppressed != nil && !a.isJSONOutput() {
			err = a.printSuppressed(silence.Suppressed)
		}
	}
	return err
}

func (a *app) printSuppressed(suppressed *query.Suppressed) error {
	a.printLine("\nSuppressed cases: %s. Still open, and notified when the silence ends: %s.",
		suppressed.CaseCount, suppressed.OpenCaseCount)
	err := printList(a, suppressed.Cases, "CASE RULE KEY STATE DIFFERENCE", func(c query.SuppressedCase) []any {
		return []any{c.ID, c.Rule, c.Key, c.State, c.Difference}
	})
	if omittedCount := suppressed.CaseCount - len(suppressed.Cases); omittedCount > 0 {
		a.printLine("and %s more", omittedCount)
	}
	if err != nil || len(suppressed.Notifications) == 0 {
		return err
	}
	a.printLine("\nOther suppressed notifications. Of these, only an ongoing stall is notified when the silence ends.")
	return printList(a, suppressed.Notifications, "TYPE SUBJECT COUNT", func(n query.SuppressedNotifications) []any {
		return []any{n.Type, n.Subject, n.Count}
	})
}

func (a *app) newBreakersCommand() *cobra.Command {
	list := newCommand("list", "List the breakers with their states", func([]string) error {
		return callAndPrintList(a, "/breakers", "No rule has a breaker.", a.printBreakers)
	})
	show := newCommand("show RULE", "Show a rule's breaker; exit with 1 if it has tripped, or 2 if its state is unknown",
		func(args []string) error {
			return callAndPrintItem(a, api.BuildPath(nil, "breakers", args[0]), nil, func(breakers []query.BreakerStatus) error {
				if err := a.printBreakers(breakers); err != nil || breakers[0].State != event.BreakerTripped {
					return cmp.Or(err, breakers[0].CheckKnown())
				}
				return errCheckFailed
			})
		})
	var request command.ResetRequest
	reset := newCommand("reset RULE", "Reset a tripped breaker to the armed state", func(args []string) error {
		return callAndPrintItem(a, api.BuildPath(nil, "breakers", args[0], "reset"), request, a.printBreakers)
	})
	reset.Example = formatExamples("breakers reset net-settlement --trip 9c41d07be2a35f68 --reason 'release rolled back'")
	reset.Flags().StringVar(&request.Reason, "reason", "", "reason for the reset (required)")
	reset.Flags().StringVar(&request.TripID, "trip", "", "fail unless this `id`, from the TRIP column, is the current trip")
	addActorFlag(reset, &request.Actor)
	return a.newCommandGroup("breakers", "Inspect and reset the rules' circuit breakers", list, show, reset)
}

func (a *app) printBreakers(breakers []query.BreakerStatus) error {
	return printList(a, breakers, "RULE STATE SINCE BY TRIP REASON", func(b query.BreakerStatus) []any {
		if b.Time.IsZero() || b.Cause != "" {
			return []any{b.Rule, b.State, "", "", "", b.Cause}
		}
		return []any{b.Rule, b.State, b.Time, b.Actor, b.TripID, b.Reason}
	})
}

func (a *app) newReceiversCommand() *cobra.Command {
	list := newCommand("list", "List the receivers with their teams and notification intervals", func([]string) error {
		var receivers api.List[query.Receiver]
		if err := a.callAPIWithoutKafka("/receivers", nil, &receivers); err != nil {
			return err
		}
		return printList(a, receivers.Items, "NAME KIND TEAMS GAP GROUP_EVERY REMIND", func(r query.Receiver) []any {
			return []any{r.Name, r.Kind, strings.Join(r.Teams, ","), r.MinInterval, r.GroupInterval, r.ReminderInterval}
		})
	})
	return a.newCommandGroup("receivers", "List and test the receivers of notifications", list, a.newReceiverTestCommand())
}

func (a *app) callAPIWithoutKafka(path string, request, response any) error {
	client, err := a.newAPIClient(false)
	if err != nil {
		return err
	}
	return client.Call(a.cmd.Context(), path, request, response)
}

func (a *app) newReceiverTestCommand() *cobra.Command {
	var request command.ReceiverTestRequest
	cmd := newCommand("test NAME", "Send a test notification to a receiver; exit with 1 if the delivery fails",
		func(args []string) error {
			var result command.ReceiverTestResult
			err := a.callAPIWithoutKafka(api.BuildPath(nil, "receivers", args[0], "test"), request, &result)
			switch {
			case err != nil:
			case a.isJSONOutput():
				err = a.printJSON(result)
			case request.Preview:
				fmt.Fprintln(a.stdout, result.Body)
			case result.Delivered:
				fmt.Fprintf(a.stderr, "The notification was delivered to %s.\n", result.Receiver)
			default:
				fmt.Fprintf(a.stderr, "The delivery to %s failed: %s\n", result.Receiver, result.Failure)
			}
			if err == nil && result.Failure != "" {
				return errCheckFailed
			}
			return err
		})
	cmd.Example = formatExamples("receivers test billing-chat", "receivers test oncall --preview")
	cmd.Flags().BoolVar(&request.Preview, "preview", false, "print the request body without sending it; requires no secrets")
	return cmd
}
