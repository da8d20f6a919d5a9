package query

import (
	"context"
	"maps"
	"slices"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/topics"
	"tallygate/internal/violation"
)

// StatsKey is the grouping key of a StatsRow. A row of the gate has a Topic and no Rule.
type StatsKey struct {
	// Day is a UTC date in event time.
	Day   string `json:"day,omitempty"`
	Team  string `json:"team,omitempty"`
	Rule  string `json:"rule,omitempty"`
	Topic string `json:"topic,omitempty"`
}

type StatsRow struct {
	StatsKey
	CheckedKeyCount int64  `json:"keys_checked"`
	MatchedKeyCount int64  `json:"keys_matched"`
	MatchRate       string `json:"match_rate,omitempty"`
	// These four fields count a case on the day when it opened. OpenCount and OpenAmount exclude closed cases.
	OpenedCount  int64          `json:"cases_opened"`
	OpenedAmount decimal.Number `json:"amount"`
	OpenCount    int64          `json:"cases_open"`
	OpenAmount   decimal.Number `json:"at_stake"`
	// These three fields count a case on the day when it closed.
	ResolvedCount           int64  `json:"cases_resolved"`
	AcceptedCount           int64  `json:"cases_accepted"`
	MedianResolutionSeconds *int64 `json:"median_seconds_to_resolve,omitempty"`
	// The cases of shadow rules are counted only in these three fields.
	ShadowOpenedCount int64          `json:"shadow_cases_opened,omitzero"`
	ShadowOpenCount   int64          `json:"shadow_cases_open,omitzero"`
	ShadowOpenAmount  decimal.Number `json:"shadow_at_stake,omitzero"`
	// UnverifiableKeyCount is a current value, so only the row of the current day has it.
	UnverifiableKeyCount int64 `json:"keys_unverifiable"`

	GateCheckedCount int64  `json:"gate_checked"`
	GateFailedCount  int64  `json:"gate_failed"`
	GatePassRate     string `json:"gate_pass_rate,omitempty"`

	resolutionSeconds []int64
}

type statsTable struct {
	groupBy []string
	since   time.Time
	rows    map[StatsKey]*StatsRow
}

// getRow returns the row for timestamp and key, after clearing the fields of key that are not in t.groupBy.
func (t *statsTable) getRow(timestamp time.Time, key StatsKey) *StatsRow {
	if slices.Contains(t.groupBy, "day") {
		key.Day = timestamp.UTC().Format(time.DateOnly)
	}
	if !slices.Contains(t.groupBy, "team") {
		key.Team = ""
	}
	if !slices.Contains(t.groupBy, "rule") {
		key.Rule, key.Topic = "", ""
	}
	if t.rows[key] == nil {
		t.rows[key] = &StatsRow{StatsKey: key}
	}
	return t.rows[key]
}

// ListStats returns the statistics from the time since, grouped by groupBy, which is a subset of "rule", "team" and "day".
func (s *Store) ListStats(ctx context.Context, groupBy []string, since time.Time) ([]*StatsRow, error) {
	for _, name := range groupBy {
		if name != "rule" && name != "team" && name != "day" {
			return nil, apierror.NewInvalid("by contains %q; expected rule, team or day", name)
		}
	}
	table := &statsTable{groupBy, since, map[StatsKey]*StatsRow{}}
	for _, addStats := range []func(context.Context, *statsTable) error{
		s.addCaseStats, s.addVerdictStats, s.addUnverifiableStats, s.addGateStats,
	} {
		if err := addStats(ctx, table); err != nil {
			return nil, err
		}
	}
	for _, row := range table.rows {
		row.MatchRate = formatPassRate(row.CheckedKeyCount, row.CheckedKeyCount-row.MatchedKeyCount)
		row.GatePassRate = formatPassRate(row.GateCheckedCount, row.GateFailedCount)
		if seconds := row.resolutionSeconds; len(seconds) > 0 {
			slices.Sort(seconds)
			row.MedianResolutionSeconds = new((seconds[(len(seconds)-1)/2] + seconds[len(seconds)/2]) / 2)
		}
	}
	return slices.SortedFunc(maps.Values(table.rows), func(a, b *StatsRow) int {
		return slices.Compare([]string{a.Day, a.Team, a.Topic, a.Rule}, []string{b.Day, b.Team, b.Topic, b.Rule})
	}), nil
}

func formatPassRate(checkedCount, failedCount int64) string {
	if checkedCount == 0 {
		return ""
	}
	return violation.Rate{CheckedCount: checkedCount, FailedCount: failedCount}.FormatPassRate()
}

func (s *Store) addCaseStats(ctx context.Context, table *statsTable) error {
	// An integer key of day number and class ID avoids formatting a date and hashing strings for each case.
	rowCache := map[int64]*StatsRow{}
	getRow := func(c *caseindex.Summary, timeMicros int64) *StatsRow {
		cacheKey := timeMicros/(24*time.Hour).Microseconds()<<32 + int64(c.ClassID)
		row := rowCache[cacheKey]
		if row == nil {
			row = table.getRow(time.UnixMicro(timeMicros), StatsKey{Team: c.Team, Rule: c.Rule})
			rowCache[cacheKey] = row
		}
		return row
	}
	sinceMicros := table.since.UnixMicro()
	return s.visitCaseSummaries(ctx, caseindex.Filter{States: event.CaseStates}, func(c *caseindex.Summary) {
		isClosed := event.IsClosed(c.State)
		if c.OpenedMicros >= sinceMicros {
			getRow(c, c.OpenedMicros).addOpenedCase(c, isClosed)
		}
		if isClosed && !c.Shadow && c.ClosedMicros >= sinceMicros {
			getRow(c, c.ClosedMicros).addClosedCase(c)
		}
	})
}

func (r *StatsRow) addOpenedCase(c *caseindex.Summary, isClosed bool) {
	if c.Shadow {
		r.ShadowOpenedCount++
	} else {
		r.OpenedCount, r.OpenedAmount = r.OpenedCount+1, r.OpenedAmount.Add(c.Amount)
	}
	switch {
	case isClosed:
	case c.Shadow:
		r.ShadowOpenCount, r.ShadowOpenAmount = r.ShadowOpenCount+1, r.ShadowOpenAmount.Add(c.Amount)
	default:
		r.OpenCount, r.OpenAmount = r.OpenCount+1, r.OpenAmount.Add(c.Amount)
	}
}

func (r *StatsRow) addClosedCase(c *caseindex.Summary) {
	r.resolutionSeconds = append(r.resolutionSeconds, max(0, c.ClosedMicros/1e6-c.OpenedMicros/1e6))
	if c.State == event.CaseResolved {
		r.ResolvedCount++
	} else {
		r.AcceptedCount++
	}
}

func (s *Store) addVerdictStats(ctx context.Context, table *statsTable) error {
	rules := s.GetConfig().Rules
	return s.visitVerdictCounts(ctx, table.since, func(timestamp time.Time, ruleName string, c counts) {
		key := StatsKey{Rule: ruleName}
		if rule := config.Find(rules, ruleName); rule != nil {
			key.Team = rule.Team
		}
		row := table.getRow(timestamp, key)
		row.CheckedKeyCount += c.checked
		row.MatchedKeyCount += c.checked - c.failed
	})
}

func (s *Store) addUnverifiableStats(ctx context.Context, table *statsTable) error {
	watermarks, err := s.readWatermarks(ctx)
	if err != nil {
		return err
	}
	for _, rule := range watermarks.Plan.Topology.Rules {
		if keyCount := watermarks.CountUnverifiable(rule.Name); keyCount > 0 {
			table.getRow(time.Now(), StatsKey{Team: rule.Team, Rule: rule.Name}).UnverifiableKeyCount += keyCount
		}
	}
	return nil
}

func (s *Store) addGateStats(ctx context.Context, table *statsTable) error {
	return s.visitGateCounts(ctx, table.since, func(bucketStart time.Time, labels GateLabels, c counts) {
		if labels.Rule == "" {
			row := table.getRow(bucketStart, StatsKey{Team: labels.Team, Topic: labels.Topic})
			row.GateCheckedCount += c.checked
			row.GateFailedCount += c.failed
		}
	})
}

// verdictCounts is the materialized view of the match stage's per-minute verdict counts, keyed by rule name.
type verdictCounts struct {
	timeSeries[string]
	applied dedupCache[verdictWindow]
}

// verdictWindow identifies a cumulative counter. It may be reported several times, and the highest report wins.
type verdictWindow struct {
	revisionID   uint32
	epoch        int64
	partition    int32
	startSeconds int64
}

// computeDelta returns the window and the counts of report, and their increase over the counts already applied.
func (v *verdictCounts) computeDelta(report event.VerdictCounts) (window verdictWindow, total, delta counts) {
	window = verdictWindow{report.RevisionID, report.Epoch, report.Partition, report.Minute.Unix()}
	total = counts{report.CheckedCount, report.CheckedCount - report.MatchedCount}
	if applied, _ := v.applied.get(window); total.checked > applied.checked {
		delta = counts{total.checked - applied.checked, total.failed - applied.failed}
	}
	return window, total, delta
}

func (v *verdictCounts) applyReport(report event.VerdictCounts) {
	if window, total, delta := v.computeDelta(report); delta.checked > 0 {
		v.addCounts(report.Minute.Add(time.Minute-1), report.Rule, delta)
		v.applied.put(window, total)
	}
}

// withVerdictCounts catches up on the verdict counts topic, which has the closed windows, and calls use.
func (s *Store) withVerdictCounts(ctx context.Context, since time.Time, use func(*verdictCounts)) error {
	return s.verdictCounts.WithLock(ctx, func(v *verdictCounts, cursor topics.Cursor) error {
		if !v.covers(since) {
			*v = verdictCounts{timeSeries: newTimeSeries[string](since)}
			clear(cursor)
		}
		applyRecord := newDecodingVisitor("verdict counts", v.applyReport)
		err := s.catchUp(ctx, s.client.Topics.VerdictCounts, v.startTime, cursor, applyRecord)
		v.deleteExpired()
		if err == nil {
			use(v)
		}
		return err
	})
}

// visitVerdictCounts visits the closed windows from the time since, and the open windows in the match stage's status.
func (s *Store) visitVerdictCounts(ctx context.Context, since time.Time, visit func(time.Time, string, counts)) error {
	var statuses map[string]topics.Entry[event.MatchStatus]
	err := s.withStatusStore(ctx, func(statusStore *topics.Store) (err error) {
		statuses, err = topics.DecodeEntries[event.MatchStatus](statusStore, event.MatchStatusPrefix)
		return err
	})
	if err != nil {
		return err
	}
	return s.withVerdictCounts(ctx, since, func(v *verdictCounts) {
		v.visitBuckets(since, visit)
		for _, entry := range statuses {
			for _, report := range entry.Value.VerdictCounts {
				if _, _, delta := v.computeDelta(report); delta.checked > 0 && report.Minute.Add(time.Minute).After(since) {
					visit(report.Minute, report.Rule, delta)
				}
			}
		}
	})
}
