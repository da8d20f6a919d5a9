package cli

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"tallygate/ingest"
	"tallygate/internal/api"
	"tallygate/internal/query"
	"tallygate/internal/status"
)

func (a *app) newStatusCommand() *cobra.Command {
	var listsPartitions bool
	cmd := newCommand("status", "Show each stage's lag, each source's watermark, and each rule's open cases",
		func([]string) error {
			if listsPartitions {
				return callAndPrintDetail(a, "/status", a.printPartitions)
			}
			return callAndPrintDetail(a, "/status", a.printStatus)
		})
	cmd.Long = `Show the rollout of the latest version, the bottleneck, each stage's lag, each source's and rule's watermark
(the CLOCK column), and each rule's open cases and unverifiable keys.`
	cmd.Flags().BoolVarP(&listsPartitions, "partitions", "p", false,
		"show each partition's owner, lag, watermark, state size, restore progress and standbys")
	return cmd
}

func (a *app) printStatus(report *status.Report) error {
	a.printLine("%s", strings.Join(append([]string{fmt.Sprint("Version ", report.Version)}, report.PendingSteps...), "; "))
	a.printLine("Bottleneck: %s\n", cmp.Or(report.Bottleneck, "none"))
	const stageHeader = "STAGE WORKERS PARTITIONS LAG WAITING DEAD-LETTERS NOTE"
	stagesErr := printList(a, report.Stages, stageHeader, func(s status.Stage) []any {
		note := ""
		if s.Paused {
			note = "paused"
		} else if s.Rate > 0 {
			note = fmt.Sprintf("limited to %d per second", s.Rate)
		}
		return []any{s.Name, s.WorkerCount, s.PartitionCount, s.Lag, s.DelayedCount, s.DeadLetterCount, note}
	})
	fmt.Fprintln(a.stdout)
	sourcesErr := printList(a, report.Sources, "SOURCE CLOCK NOTE", func(s status.Source) []any {
		return []any{s.Name, formatWatermark(s.Watermark), joinNotes(s.Stalled, s.Notes)}
	})
	fmt.Fprintln(a.stdout)
	rulesErr := printList(a, report.Rules, "RULE CLOCK OPEN-CASES UNVERIFIABLE NOTE", func(r status.Rule) []any {
		if r.ShadowCaseCount > 0 {
			r.Notes = append(r.Notes, fmt.Sprint("shadow cases: ", r.ShadowCaseCount))
		}
		notes := joinNotes(r.Stalled, r.Notes)
		return []any{r.Name, formatWatermark(r.Watermark), r.OpenCaseCount, r.UnverifiableKeyCount, notes}
	})
	return errors.Join(stagesErr, sourcesErr, rulesErr)
}

func joinNotes(isStalled bool, notes []string) string {
	if isStalled {
		notes = append([]string{"STALLED"}, notes...)
	}
	return strings.Join(notes, "; ")
}

func (a *app) printPartitions(report *status.Report) error {
	var rows [][]any
	for _, stage := range report.Stages {
		for _, p := range stage.Partitions {
			var watermark, restoreProgress string
			if !p.Watermark.IsZero() {
				watermark = formatWatermark(p.Watermark)
			}
			if p.RestoredPercent != nil {
				restoreProgress = fmt.Sprint(*p.RestoredPercent, "%")
			}
			rows = append(rows, []any{
				stage.Name, p.Partition, cmp.Or(p.Owner, "none"), p.Lag, watermark,
				fmt.Sprintf("%d KiB", p.DiskBytes>>10), restoreProgress, strings.Join(p.Standbys, ","),
			})
		}
	}
	return printList(a, rows, "STAGE PARTITION OWNER LAG CLOCK STATE REBUILT STANDBYS", slices.Clone)
}

func formatWatermark(watermark time.Time) string {
	switch {
	case watermark.IsZero():
		return "not started"
	case watermark.UnixMicro() >= ingest.MaxWatermarkMicros:
		return "finished"
	}
	lag := max(time.Since(watermark), 0).Round(100 * time.Millisecond)
	return fmt.Sprintf("%s (%s behind)", sanitizeValue(watermark), lag)
}

func (a *app) newStatsCommand() *cobra.Command {
	var groupBy, since string
	cmd := newCommand("stats", "Show the counts of checked keys and cases, open amounts, and the gate's pass rate",
		func([]string) error {
			path := api.BuildPath(url.Values{"by": {groupBy}, "since": {since}}, "stats")
			return callAndPrintList(a, path, "Nothing was checked in that period.", a.printStats)
		})
	cmd.Example = formatExamples("stats", "stats --by team --since 30d")
	cmd.Flags().StringVar(&groupBy, "by", "rule,team,day", "comma-separated grouping fields: rule, team, day")
	cmd.Flags().StringVar(&since, "since", "7d", "maximum age, such as 1h or 30d")
	return cmd
}

func (a *app) printStats(rows []*query.StatsRow) error {
	const header = "DAY TEAM RULE/TOPIC KEYS MATCHED OPENED RESOLVED ACCEPTED OPEN AT_STAKE TO_RESOLVE RECORDS PASSED " +
		"UNVERIFIABLE SHADOW_OPEN"
	return printList(a, rows, header, func(row *query.StatsRow) []any {
		medianResolutionTime := "-"
		if row.MedianResolutionSeconds != nil {
			medianResolutionTime = (time.Duration(*row.MedianResolutionSeconds) * time.Second).String()
		}
		return []any{
			cmp.Or(row.Day, "-"), cmp.Or(row.Team, "-"), cmp.Or(row.Rule, row.Topic, "-"),
			row.CheckedKeyCount, cmp.Or(row.MatchRate, "-"),
			row.OpenedCount, row.ResolvedCount, row.AcceptedCount, row.OpenCount, row.OpenAmount, medianResolutionTime,
			row.GateCheckedCount, cmp.Or(row.GatePassRate, "-"), row.UnverifiableKeyCount, row.ShadowOpenCount,
		}
	})
}
