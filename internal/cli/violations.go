package cli

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"slices"

	"github.com/spf13/cobra"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/query"
	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
)

func (a *app) newViolationsCommand() *cobra.Command {
	filter := new(query.GateFilter)
	list := newCommand("list", "List violations, oldest first", func([]string) error {
		return a.listViolations(filter)
	})
	list.Example = formatExamples("violations list --team billing --since 1h")
	show := newCommand("show ID", "Show a violation with its sample record", func(args []string) error {
		return callAndPrintDetail(a, buildGatePath(filter, "violations", args[0]), a.printViolation)
	})
	stats := newCommand("stats", "Count checked and failed records by topic, team and rule, over all gate instances",
		func([]string) error {
			rates, err := collectStream[violation.Rate](a, buildGatePath(filter, "violations", "stats"), nil)
			if err != nil {
				return err
			}
			return a.printGateRates(rates)
		})
	stats.Example = formatExamples("violations stats --since 1d")
	group := a.newCommandGroup("violations", "Inspect the gate's violations, and redrive quarantined records",
		list, show, stats, a.newQuarantinedCommand(filter), a.newQuarantineRedriveCommand(filter))
	flags := group.PersistentFlags()
	flags.StringVar(&filter.Topic, "topic", "", "select by topic name")
	flags.StringVar(&filter.Team, "team", "", "select by team name")
	flags.StringVar(&filter.Since, "since", "", "maximum age, such as 15m or 2d (default: unlimited)")
	return group
}

func buildGatePath(filter *query.GateFilter, segments ...string) string {
	return api.BuildPath(url.Values{"topic": {filter.Topic}, "team": {filter.Team}, "since": {filter.Since}}, segments...)
}

func (a *app) listViolations(filter *query.GateFilter) error {
	const maxPrintedCount = 100
	byID := map[string]violation.Violation{}
	err := readStream(a, buildGatePath(filter, "violations", "all"), nil, func(v violation.Violation) error {
		if _, isDuplicate := byID[v.ID]; !isDuplicate {
			byID[v.ID] = v
		}
		return nil
	})
	if err != nil {
		return err
	}
	violations := slices.SortedFunc(maps.Values(byID), func(a, b violation.Violation) int {
		return cmp.Or(a.Time.Compare(b.Time), cmp.Compare(a.Offset, b.Offset), cmp.Compare(a.ID, b.ID))
	})
	if len(violations) == 0 {
		fmt.Fprintln(a.stderr, "No violations.")
	} else if len(violations) > maxPrintedCount && !a.isJSONOutput() {
		a.printTruncationNote("last", maxPrintedCount, len(violations))
		violations = violations[len(violations)-maxPrintedCount:]
	}
	return printList(a, violations, "ID TIME TOPIC TEAM OWNER COUNT ACTION MESSAGE", func(v violation.Violation) []any {
		return []any{v.ID, v.Time, v.Topic, v.Team, v.Owner, v.RecordCount, v.Action, v.Message}
	})
}

func (a *app) printViolation(v *violation.Violation) error {
	a.printFields(
		"message", v.Message, "field", v.Field, "rule", v.Rule, "team", v.Team, "owner", v.Owner, "client id", v.ClientID,
		"time", v.Time, "topic", v.Topic, "partition", v.Partition, "offset", v.Offset, "action", v.Action,
		"count", v.RecordCount, "sample", v.Sample,
	)
	return nil
}

func (a *app) printGateRates(rates []violation.Rate) error {
	if len(rates) == 0 {
		fmt.Fprintln(a.stderr, "No records have been checked.")
	}
	return printList(a, rates, "TOPIC TEAM FIELD RULE CHECKED FAILED PASSED", func(r violation.Rate) []any {
		return []any{r.Topic, r.Team, r.Field, cmp.Or(r.Rule, "(all)"), r.CheckedCount, r.FailedCount, r.FormatPassRate()}
	})
}

func (a *app) printQuarantine(records []quarantine.Record) error {
	if len(records) == 0 {
		fmt.Fprintln(a.stderr, "No records are held.")
	}
	return printList(a, records, "ID TIME TOPIC TEAM STATE BROKEN", func(r quarantine.Record) []any {
		return []any{r.ID, r.Time, r.Topic, r.Team, r.State, violation.JoinMessages(r.Failures)}
	})
}

func (a *app) newQuarantinedCommand(filter *query.GateFilter) *cobra.Command {
	var includesAllStates bool
	cmd := newCommand("quarantined", "List the quarantined records that can be redriven", func([]string) error {
		records, err := collectStream[quarantine.Record](a, buildGatePath(filter, "quarantine"), nil)
		if err != nil {
			return err
		}
		if !includesAllStates {
			records = slices.DeleteFunc(records, func(r quarantine.Record) bool { return !r.IsRedrivable() })
		}
		return a.printQuarantine(records)
	})
	cmd.Flags().BoolVar(&includesAllStates, "all", false,
		"include redriven records, and those whose write was not committed")
	return cmd
}

func (a *app) newQuarantineRedriveCommand(filter *query.GateFilter) *cobra.Command {
	var request command.QuarantineRedriveRequest
	cmd := newCommand("redrive [ID...]", "Revalidate quarantined records, and write those that pass to their topics",
		func(ids []string) error {
			if len(ids) == 0 && filter.Topic == "" {
				return errors.New("redrive requires --topic, or IDs from `tallygate violations quarantined`")
			}
			request.GateFilter, request.IDs = *filter, ids
			records, err := collectStream[quarantine.Record](a, "/quarantine/redrive", request)
			if err != nil {
				return err
			}
			// The redriven records precede those that still fail.
			redrivenCount := slices.IndexFunc(records, func(r quarantine.Record) bool { return r.IsRedrivable() })
			if err := a.printQuarantine(records); err != nil || redrivenCount < 0 {
				return err
			}
			fmt.Fprintf(a.stderr, "%d redriven. %d still violate a rule: change the rule, or use --force.\n",
				redrivenCount, len(records)-redrivenCount)
			return errCheckFailed
		})
	cmd.Long = `Revalidate quarantined records, and write those that pass to their topics. Select the records by ID or with
--topic. The exit code is 1 if a record still violates a rule.`
	cmd.Example = formatExamples("violations redrive --topic usage.records")
	cmd.Flags().BoolVar(&request.Force, "force", false, "also redrive the records that still violate a rule (admin only)")
	return cmd
}
