package query

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/redact"
	"tallygate/internal/topics"
	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
	"tallygate/proxy/validate"
)

// MaxViolations is the maximum limit of ListViolations.
const MaxViolations = 1000

// GateFilter selects the gate's violations, counts or quarantined records. An empty field matches all.
type GateFilter struct {
	Topic string `json:"topic,omitempty"`
	Team  string `json:"team,omitempty"`
	// Since is a maximum age, such as 15m.
	Since string `json:"since,omitempty"`
}

func (f GateFilter) matches(topic, team string) bool {
	return matchesFilter(f.Topic, topic) && matchesFilter(f.Team, team)
}

// ParseSince returns the current time minus age, or the zero time if age is empty.
func ParseSince(age string) (time.Time, error) {
	if age == "" {
		return time.Time{}, nil
	}
	var duration config.Duration
	if err := duration.UnmarshalText([]byte(age)); err != nil {
		return time.Time{}, apierror.NewInvalid("since: %w", err)
	}
	return time.Now().Add(-duration.Duration), nil
}

// ScanViolations visits the violations that match filter, partition by partition. It does not remove duplicates.
func (s *Store) ScanViolations(ctx context.Context, filter GateFilter, visit func(violation.Violation) error) error {
	since, err := ParseSince(filter.Since)
	if err != nil {
		return err
	}
	redactSample := s.newSampleRedactor(ctx)
	topic := s.client.Topics.Violations.Name
	return s.client.ScanTopicSince(ctx, topic, since, func(partition kafka.Partition, record *kafka.Record) error {
		v, err := violation.Decode(record.Value)
		if err != nil || !filter.matches(v.Topic, v.Team) {
			return s.skipIfMalformed(partition, record, err)
		}
		redactSample(&v)
		return visit(v)
	})
}

func (s *Store) GetViolation(ctx context.Context, filter GateFilter, id string) (found violation.Violation, err error) {
	errStopScan := errors.New("violation found")
	err = s.ScanViolations(ctx, filter, func(v violation.Violation) error {
		if v.ID != id {
			return nil
		}
		found = v
		return errStopScan
	})
	if errors.Is(err, errStopScan) {
		return found, nil
	}
	return found, cmp.Or(err, apierror.NewNotFound(
		"there is no violation %q; `tallygate violations list` shows their ids", id))
}

// ListViolations returns up to limit violations that match labels, newest first. An empty label matches all.
func (s *Store) ListViolations(
	ctx context.Context, labels GateLabels, since time.Time, limit int,
) (violations []violation.Violation, err error) {
	partitions, err := s.client.ListPartitions(ctx, s.client.Topics.Violations.Name)
	if err != nil {
		return nil, err
	}
	ranges, err := s.client.GetRangesSince(ctx, partitions, since)
	for partition, unread := range ranges {
		// Scan backwards from the end, in exponentially growing chunks, until the partition has yielded limit IDs.
		foundIDs := map[string]bool{}
		for chunkSize := int64(limit); err == nil && len(foundIDs) < limit && unread.Start < unread.End; chunkSize *= 4 {
			chunkStart := max(unread.Start, unread.End-chunkSize)
			err = s.client.ScanPartition(ctx, partition, chunkStart, unread.End, func(record *kafka.Record) error {
				v, err := violation.Decode(record.Value)
				if err == nil && labels.matches(GateLabels{v.Topic, v.Team, v.Field, v.Rule}) {
					violations, foundIDs[v.ID] = append(violations, v), true
				}
				if len(violations) > 2*MaxViolations {
					violations = selectNewest(violations, limit)
				}
				return s.skipIfMalformed(partition, record, err)
			})
			unread.End = chunkStart
		}
	}
	violations = selectNewest(violations, limit)
	redactSample := s.newSampleRedactor(ctx)
	for i := range violations {
		redactSample(&violations[i])
	}
	return violations, err
}

// selectNewest sorts violations newest first, removes duplicates, and truncates the result to limit.
func selectNewest(violations []violation.Violation, limit int) []violation.Violation {
	slices.SortFunc(violations, func(a, b violation.Violation) int {
		return cmp.Or(b.Time.Compare(a.Time), cmp.Compare(a.ID, b.ID))
	})
	violations = slices.CompactFunc(violations, func(a, b violation.Violation) bool { return a.ID == b.ID })
	return violations[:min(len(violations), limit)]
}

// newSampleRedactor returns a function that reduces a violation's sample to the columns that the caller may read.
func (s *Store) newSampleRedactor(ctx context.Context) func(*violation.Violation) {
	if auth.FromContext(ctx).Role == auth.Admin {
		return func(*violation.Violation) {}
	}
	topology := s.GetConfig()
	rules := validate.NewRules(topology)
	return func(v *violation.Violation) {
		if topic := rules.FindTopic(v.Topic); topic != nil && v.Team != "" {
			v.Sample = redact.ListGateColumns(topology, v.Topic, topic.GateTopic).ProjectSample(v.Sample)
		} else if v.Sample != "" {
			v.Sample = redact.WithheldSample
		}
	}
}

// ListGateRates sums the checked and failed records by topic, team and rule, over all instances of the gate.
func (s *Store) ListGateRates(ctx context.Context, filter GateFilter) ([]violation.Rate, error) {
	since, err := ParseSince(filter.Since)
	if err != nil {
		return nil, err
	}
	var totals violation.Totals
	topic := s.client.Topics.GateCounts.Name
	err = s.client.ScanTopicSince(ctx, topic, since, func(partition kafka.Partition, record *kafka.Record) error {
		return s.skipIfMalformed(partition, record, totals.AddReport(record.Value))
	})
	return slices.DeleteFunc(totals.ListRates(), func(r violation.Rate) bool { return !filter.matches(r.Topic, r.Team) }), err
}

// ListQuarantine returns the quarantined records that match filter, in any state, oldest first.
func (s *Store) ListQuarantine(ctx context.Context, filter GateFilter) ([]quarantine.Record, error) {
	since, err := ParseSince(filter.Since)
	if err != nil {
		return nil, err
	}
	return quarantine.ListRecords(ctx, s.client, since, func(entry *violation.Entry) bool {
		return filter.matches(entry.Topic, entry.Team)
	})
}

// GateLabels identifies one team's records on a topic or, if Rule is set, those of them that violated the rule.
type GateLabels struct {
	Topic string `json:"topic"`
	Team  string `json:"team"`
	Field string `json:"field,omitempty"`
	Rule  string `json:"rule,omitempty"`
}

// matches reports whether each non-empty label of l equals that of actual.
func (l GateLabels) matches(actual GateLabels) bool {
	return matchesFilter(l.Topic, actual.Topic) && matchesFilter(l.Team, actual.Team) &&
		matchesFilter(l.Field, actual.Field) && matchesFilter(l.Rule, actual.Rule)
}

// gateCounts is the materialized view of the gate's count reports.
type gateCounts struct {
	timeSeries[GateLabels]
	seenReportIDs dedupCache[string]
}

func (g *gateCounts) addRecord(_ kafka.Partition, record *kafka.Record) error {
	report, err := violation.DecodeCountReport(record.Value)
	if _, isDuplicate := g.seenReportIDs.get(report.ID); err != nil || isDuplicate {
		return err
	}
	g.seenReportIDs.put(report.ID, counts{})
	for _, c := range report.Counts {
		g.addCounts(report.Time, GateLabels{Topic: c.Topic, Team: c.Team}, counts{c.CheckedCount, c.FailedCount})
		for _, rule := range c.Rules {
			g.addCounts(report.Time, GateLabels{c.Topic, c.Team, rule.Field, rule.Rule}, counts{failed: rule.FailedCount})
		}
	}
	return nil
}

// visitGateCounts catches up on the gate's count reports, and calls timeSeries.visitBuckets.
func (s *Store) visitGateCounts(ctx context.Context, since time.Time, visit func(time.Time, GateLabels, counts)) error {
	view := s.recentGateCounts
	if findResolution(since) == len(resolutions)-1 {
		view = s.longTermGateCounts
	}
	return view.WithLock(ctx, func(g *gateCounts, cursor topics.Cursor) error {
		if !g.covers(since) {
			*g = gateCounts{timeSeries: newTimeSeries[GateLabels](since)}
			clear(cursor)
		}
		err := s.catchUp(ctx, s.client.Topics.GateCounts, g.startTime, cursor, g.addRecord)
		g.deleteExpired()
		if err == nil {
			g.visitBuckets(since, visit)
		}
		return err
	})
}

// Quality has the gate's counts in equal time steps, from Start to the current time.
type Quality struct {
	Start       time.Time `json:"start"`
	StepSeconds int64     `json:"step_seconds"`
	StepCount   int       `json:"steps"`
	Series      []*Series `json:"series"`
}

// Series has one count for each step. If Rule is set, CheckedCounts is nil: the series of its topic and team has it.
type Series struct {
	GateLabels
	CheckedCounts []int64 `json:"checked,omitempty"`
	FailedCounts  []int64 `json:"failed"`
}

// chooseStep returns a round multiple of the bucket width that divides the interval from since to now into at
// most 100 steps.
func chooseStep(since time.Time) time.Duration {
	const maxStepCount, day = 100, 24 * time.Hour
	minStep := max(time.Since(since)/maxStepCount, resolutions[findResolution(since)].bucketWidth)
	for _, step := range []time.Duration{
		15 * time.Second, time.Minute, 5 * time.Minute, 15 * time.Minute, time.Hour, 3 * time.Hour, 12 * time.Hour,
	} {
		if step >= minStep {
			return step
		}
	}
	return minStep.Truncate(day) + day
}

// GetQuality returns the series that match selector, in which an empty label matches all.
func (s *Store) GetQuality(ctx context.Context, selector GateLabels, since time.Time) (*Quality, error) {
	step := chooseStep(since)
	quality := &Quality{Start: since.Truncate(step).UTC(), StepSeconds: int64(step.Seconds()), Series: []*Series{}}
	quality.StepCount = int(time.Since(quality.Start)/step) + 1
	byLabels := map[GateLabels]*Series{}
	err := s.visitGateCounts(ctx, since, func(bucketStart time.Time, labels GateLabels, c counts) {
		if !selector.matches(labels) {
			return
		}
		series := byLabels[labels]
		if series == nil {
			series = &Series{GateLabels: labels, FailedCounts: make([]int64, quality.StepCount)}
			if labels.Rule == "" {
				series.CheckedCounts = make([]int64, quality.StepCount)
			}
			byLabels[labels], quality.Series = series, append(quality.Series, series)
		}
		i := max(0, min(int(bucketStart.Sub(quality.Start)/step), quality.StepCount-1)) // Tolerate clock skew.
		series.FailedCounts[i] += c.failed
		if labels.Rule == "" {
			series.CheckedCounts[i] += c.checked
		}
	})
	slices.SortFunc(quality.Series, func(a, b *Series) int {
		return slices.Compare([]string{a.Topic, a.Team, a.Field, a.Rule}, []string{b.Topic, b.Team, b.Field, b.Rule})
	})
	return quality, err
}
