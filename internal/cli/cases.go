package cli

import (
	"cmp"
	"fmt"
	"maps"
	"net/url"
	"os"
	"runtime/debug"
	"slices"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/query"
	"tallygate/internal/query/caseindex"
	"tallygate/stages/alert/receiver"
)

// maxTableRows limits the text output of `cases list` and `unverifiable list`.
const maxTableRows = 200

func (a *app) newCasesCommand() *cobra.Command {
	list := newCommand("list", "List cases, oldest first; closed cases are excluded by default", func([]string) error {
		lowerGCPercent()
		if a.isJSONOutput() {
			return a.printCasesAsJSON(a.getCaseFilter())
		}
		return a.printNewestCases(a.getCaseFilter())
	})
	list.Long = `List cases, oldest first. Closed cases are excluded unless --state selects them. Text output has the newest
200 cases, followed by each rule's count and total. JSON output has all cases, including their rows.`
	list.Example = formatExamples(
		"cases list --team payments --older-than 1d --min-amount 100", "cases list --state all -o json")
	show := newCommand("show ID", "Show a case with its rows, actions and delivery history", func(args []string) error {
		return callAndPrintDetail(a, api.BuildPath(nil, "cases", args[0]), a.printCase)
	})
	export := newCommand("export", "Export cases as CSV that is safe to open in a spreadsheet", func([]string) error {
		lowerGCPercent()
		return a.callAPI(api.BuildPath(a.getCaseFilter(), "cases.csv"), nil, a.stdout)
	})
	export.Example = formatExamples("cases export --state all --newer-than 30d > cases.csv")
	addCaseFilterFlags(list)
	addCaseFilterFlags(export)
	return a.newCommandGroup("cases", "Inspect and act on cases, the keys that have failed a rule", list, show, export,
		a.newActionCommand(event.ActionAcknowledge, "Acknowledge cases, which stops their reminders", "", ""),
		a.newActionCommand(event.ActionAssign, "Set the assignee of cases", "to", "name of the assignee"),
		a.newActionCommand(event.ActionComment, "Add a comment to cases", "text", "text of the comment"),
		a.newActionCommand(event.ActionAccept, "Close cases as accepted, until their rows change again",
			"reason", "reason for accepting the cases"),
	)
}

func addCaseFilterFlags(cmd *cobra.Command) {
	for name, usage := range caseindex.FilterKeys {
		cmd.Flags().String(name, "", usage)
	}
}

// getCaseFilter returns the flags of addCaseFilterFlags that were set, as query parameters.
func (a *app) getCaseFilter() url.Values {
	filter := url.Values{}
	for name := range caseindex.FilterKeys {
		if flag := a.cmd.Flags().Lookup(name); flag.Changed {
			filter.Set(name, flag.Value.String())
		}
	}
	return filter
}

// lowerGCPercent is for a command whose heap is mostly the case index, which the default GOGC would double.
func lowerGCPercent() {
	if os.Getenv("GOGC") == "" {
		debug.SetGCPercent(30)
	}
}

func (a *app) printCasesAsJSON(filter url.Values) error {
	client, err := a.newAPIClient(true)
	if err != nil {
		return err
	}
	isEmpty := true
	err = api.ReadList(a.cmd.Context(), client, api.BuildPath(filter, "cases"), func(c *caseindex.CaseView) error {
		isEmpty = false
		return a.printJSON(c)
	})
	if isEmpty && err == nil {
		fmt.Fprintln(a.stderr, "No cases.")
	}
	return err
}

// printNewestCases writes a table of up to maxTableRows cases to stdout, and the totals of all cases to stderr.
func (a *app) printNewestCases(parameters url.Values) error {
	parameters.Set("sort", caseindex.OrderNewest)
	parameters.Set("limit", strconv.Itoa(maxTableRows))
	if !parameters.Has("shadow") {
		parameters.Set("shadow", "all")
	}
	var page caseindex.Page
	if err := a.callAPI(api.BuildPath(parameters, "cases", "page"), nil, &page); err != nil {
		return err
	}
	slices.Reverse(page.Items)
	err := a.printCaseTable(page.Items)
	if page.TotalCount == 0 {
		fmt.Fprintln(a.stderr, "No cases.")
	} else if page.TotalCount > len(page.Items) {
		a.printTruncationNote("last", len(page.Items), page.TotalCount)
	}
	for _, total := range page.RuleTotals {
		fmt.Fprintf(a.stderr, "%s: count %d, total %s\n", formatRuleName(total.Rule, total.Shadow), total.Count, total.Amount)
	}
	return err
}

// newActionCommand returns the command for the action kind. textFlag names the required flag for the action's text,
// and is empty for acknowledge.
func (a *app) newActionCommand(kind, short, textFlag, textUsage string) *cobra.Command {
	request := command.ActionRequest{Kind: kind, Filter: map[string]string{}}
	cmd := newCommand(kind+" [ID[@REVISION]...]", short, func(args []string) error {
		for name, values := range a.getCaseFilter() {
			request.Filter[name] = values[0]
		}
		if err := parseCaseArguments(&request, args); err != nil {
			return err
		}
		var actions api.List[event.Action]
		if err := a.callAPI("/actions", request, &actions); err != nil {
			return err
		}
		fmt.Fprintf(a.stderr, "Cases changed: %d.\n", len(actions.Items))
		if !a.isJSONOutput() {
			return nil
		}
		return printList(a, actions.Items, "", nil)
	})
	cmd.Long = short + `.

Select the cases either by ID or with the filter flags. The action applies to all of them or to none. A revision,
--expect-count and --expect-total are preconditions: the command fails if the cases no longer match them.`
	flags, exampleSuffix := cmd.Flags(), ""
	if textFlag == "" {
		cmd.Aliases = []string{"ack"}
	} else {
		flags.StringVar(&request.Text, textFlag, "", textUsage+" (required)")
		_ = cmd.MarkFlagRequired(textFlag) // It fails only for an undefined flag.
		exampleSuffix = " --" + textFlag + " '...'"
	}
	cmd.Example = formatExamples("cases "+kind+" 5f0c2a9e41d7b3c8@0"+exampleSuffix,
		"cases "+kind+" --rule net-settlement --max-amount 0.01 --expect-count 141"+exampleSuffix)
	addCaseFilterFlags(cmd)
	addActorFlag(cmd, &request.Actor)
	flags.Func("expect-count", "fail unless exactly this `number` of cases is selected", func(text string) error {
		count, err := strconv.Atoi(text)
		request.ExpectedCount = &count
		return err
	})
	flags.Func("expect-total", "fail unless the absolute differences sum to this `amount`", func(text string) error {
		total, err := caseindex.ParseAmount(text)
		request.ExpectedTotal = &total
		return err
	})
	return cmd
}

// parseCaseArguments adds each ID in args to request.CaseIDs, and each ID@REVISION to request.Revisions.
func parseCaseArguments(request *command.ActionRequest, args []string) error {
	for _, arg := range args {
		id, revisionText, hasRevision := strings.Cut(arg, "@")
		if !hasRevision {
			request.CaseIDs = append(request.CaseIDs, id)
			continue
		}
		revision, err := strconv.ParseInt(revisionText, 10, 64)
		if err != nil {
			return fmt.Errorf("the revision in %q is not an integer; see the REVISION column of `cases list`", arg)
		}
		if request.Revisions == nil {
			request.Revisions = map[string]int64{}
		}
		request.Revisions[id] = revision
	}
	return nil
}

func (a *app) printCaseTable(cases []*caseindex.CaseView) error {
	const header, maxKeyBytes = "ID RULE KEY STATE TEAM FAILED DIFFERENCE OPENED ASSIGNEE REVISION", 80
	return printList(a, cases, header, func(c *caseindex.CaseView) []any {
		return []any{
			c.ID, formatRuleName(c.Rule, c.Shadow), receiver.TruncateLine(c.Key, maxKeyBytes), c.State, c.Team,
			strings.Join(c.GetCurrentFailedChecks(), ","), c.GetCurrentDifference(), c.OpenedAt, c.Assignee, c.Revision,
		}
	})
}

func formatRuleName(name string, isShadow bool) string {
	if isShadow {
		return name + "(shadow)"
	}
	return name
}

func (a *app) printCase(c *caseindex.CaseView) error {
	a.printLine("case %s of rule %s, key %s: %s", c.ID, formatRuleName(c.Rule, c.Shadow), c.Key, c.State)
	if difference := c.GetCurrentDifference(); difference.Cmp(c.Difference) != 0 {
		a.printLine("  difference %s (when opened: %s), revision %s", difference, c.Difference, c.Revision)
	} else {
		a.printLine("  difference %s, revision %s", difference, c.Revision)
	}
	a.printLine("  failing since %s, opened %s", c.FailingSince, c.OpenedAt)
	if event.IsClosed(c.State) {
		a.printLine("  closed %s", c.ClosedAt)
	}
	if c.Team != "" || c.Assignee != "" {
		a.printLine("  team %s, assigned to %s", cmp.Or(c.Team, "none"), cmp.Or(c.Assignee, "nobody"))
	}
	if c.Initial {
		a.printLine("  a preexisting failure, found by a snapshot or a backfill")
	}
	if c.Unconfirmed {
		a.printLine("  unconfirmed: the key may have missing rows, and the database could not be queried for them")
	}
	if c.KeylessDeadLetterCount > 0 {
		a.printLine("  the cause may be the rule's keyless dead letters (%s): "+
			"see `tallygate dead-letters list --keyless --rule %s`", c.KeylessDeadLetterCount, c.Rule)
	}
	if c.ReopenCount > 0 {
		a.printLine("  closed by an edit of its rule, and reopened by a rollback")
	}
	a.printFailures("failed", c.LatestFailures)
	if c.LatestDifference != nil || c.FinalDifference != nil {
		a.printFailures("when opened, failed", c.Failures)
	} else {
		a.printFailures("failed", c.Failures)
	}
	a.printSides(c.Sides)
	a.printCaseHistory(c)
	return nil
}

func (a *app) printFailures(label string, failures []expr.Failure) {
	for _, failure := range failures {
		a.printLine("\n%s %s: %s", label, failure.Name, failure.Expression)
		left, right := string(failure.Left), string(failure.Right)
		switch {
		case failure.Error != "":
			a.printLine("  error: %s", failure.Error)
		case failure.Difference != nil: // The operands are decimals, encoded as JSON strings.
			a.printLine("  left %s, right %s, difference %s",
				strings.Trim(left, `"`), strings.Trim(right, `"`), failure.Difference)
		case failure.Left != nil:
			a.printLine("  left %s, right %s", left, right)
		}
	}
}

func (a *app) printSides(sides map[string]event.CaseSide) {
	for _, name := range slices.Sorted(maps.Keys(sides)) {
		side := sides[name]
		a.printLine("\nside %s (rows when opened: %s)", name, side.RowCount)
		for _, row := range side.Rows {
			a.printLine("  %s  %s  at %s %s", row.ID, string(row.Fields), row.Time, row.Position)
		}
		if omittedCount := side.RowCount - len(side.Rows); omittedCount > 0 {
			a.printLine("  and %s more", omittedCount)
		}
	}
}

func (a *app) printCaseHistory(c *caseindex.CaseView) {
	if len(c.Actions) > 0 {
		a.printLine("\nactions")
	}
	for _, action := range c.Actions {
		if action.Difference != nil {
			action.Kind += " of " + action.Difference.String()
		}
		a.printLine("  %s  %s by %s  %s", action.Time, action.Kind, action.Actor, action.Text)
	}
	if len(c.Deliveries) > 0 {
		a.printLine("\ndeliveries")
	}
	for _, delivery := range c.Deliveries {
		outcome := delivery.Outcome
		if delivery.AttemptCount > 1 {
			outcome += fmt.Sprintf(" at attempt %d", delivery.AttemptCount)
		}
		a.printLine("  %s  %s to %s: %s  %s", delivery.Time, delivery.Type, delivery.Receiver, outcome, delivery.Detail)
	}
}

func (a *app) newUnverifiableCommand() *cobra.Command {
	var rule, team string
	list := newCommand("list", "List the unverifiable keys with their causes", func([]string) error {
		parameters := url.Values{"rule": {rule}, "team": {team}}
		if !a.isJSONOutput() {
			parameters.Set("limit", strconv.Itoa(maxTableRows))
		}
		var page query.UnverifiablePage
		if err := a.callAPI(api.BuildPath(parameters, "unverifiable"), nil, &page); err != nil {
			return err
		}
		err := printList(a, page.Items, "RULE KEY SINCE CAUSE", func(k query.UnverifiableKey) []any {
			return []any{k.Rule, k.Key, k.Since, k.Cause}
		})
		if page.Total == 0 {
			fmt.Fprintln(a.stderr, "No unverifiable keys.")
		} else if len(page.Items) < page.Total {
			a.printTruncationNote("first", len(page.Items), page.Total)
			for _, group := range page.Causes {
				fmt.Fprintf(a.stderr, "%d of rule %s: %s\n", group.Count, sanitizeValue(group.Rule), sanitizeValue(group.Cause))
			}
		}
		return err
	})
	list.Example = formatExamples("unverifiable list --rule net-settlement")
	list.Flags().StringVar(&rule, "rule", "", "select by rule name")
	list.Flags().StringVar(&team, "team", "", "select by team name")
	return a.newCommandGroup("unverifiable", "Inspect the keys that have no verdict because rows are missing", list)
}
