package violation

import (
	"cmp"
	"fmt"
	"slices"
	"time"
)

// CountReport has the record counts of one gate instance since its previous report. It is stored as JSON.
type CountReport struct {
	FormatVersion int `json:"v"`
	// ID is stable across retries, so that readers can deduplicate reports.
	ID     string      `json:"id"`
	Time   time.Time   `json:"time"`
	Counts []TeamCount `json:"counts"`
}

// TeamCount counts one team's records on one topic.
type TeamCount struct {
	Topic        string `json:"topic"`
	Team         string `json:"team"`
	CheckedCount int64  `json:"checked"`
	// FailedCount counts a record once, even if it violates several rules.
	FailedCount int64       `json:"failed"`
	Rules       []RuleCount `json:"rules,omitempty"`
}

// RuleCount counts the records that violated one rule.
type RuleCount struct {
	Field       string `json:"field"`
	Rule        string `json:"rule"`
	FailedCount int64  `json:"failed"`
}

func DecodeCountReport(value []byte) (c CountReport, err error) {
	err = decodeVersioned("count report", value, &c, &c.FormatVersion)
	return c, err
}

// Add adds another count of the same topic and team.
func (c *TeamCount) Add(other *TeamCount) {
	c.CheckedCount += other.CheckedCount
	c.FailedCount += other.FailedCount
	for _, rule := range other.Rules {
		i := slices.IndexFunc(c.Rules, func(r RuleCount) bool { return r.Field == rule.Field && r.Rule == rule.Rule })
		if i < 0 {
			c.Rules = append(c.Rules, rule)
		} else {
			c.Rules[i].FailedCount += rule.FailedCount
		}
	}
}

// Totals aggregates the CountReports of all instances. The zero value is ready.
type Totals struct {
	seenIDs map[string]bool
	counts  map[[2]string]*TeamCount
}

// AddReport decodes and adds a CountReport, unless it is a duplicate.
func (t *Totals) AddReport(value []byte) error {
	report, err := DecodeCountReport(value)
	if err != nil || t.seenIDs[report.ID] {
		return err
	}
	if t.seenIDs == nil {
		t.seenIDs, t.counts = map[string]bool{}, map[[2]string]*TeamCount{}
	}
	t.seenIDs[report.ID] = true
	for _, count := range report.Counts {
		key := [2]string{count.Topic, count.Team}
		if t.counts[key] == nil {
			t.counts[key] = &TeamCount{Topic: count.Topic, Team: count.Team}
		}
		t.counts[key].Add(&count)
	}
	return nil
}

// Rate counts a team's records on a topic that violated Rule, or any rule if Rule is empty.
type Rate struct {
	Topic        string `json:"topic"`
	Team         string `json:"team"`
	Field        string `json:"field"`
	Rule         string `json:"rule"`
	CheckedCount int64  `json:"checked"`
	FailedCount  int64  `json:"failed"`
}

// FormatPassRate returns the pass rate, rounded down so that 100.00% means no failure.
func (r Rate) FormatPassRate() string {
	if r.Rule == UncheckedRule {
		return "-"
	}
	basisPoints := (r.CheckedCount - r.FailedCount) * 10_000 / max(r.CheckedCount, 1)
	return fmt.Sprintf("%d.%02d%%", basisPoints/100, basisPoints%100)
}

// ListRates returns, for each topic and team, the overall rate and then that of each violated rule.
func (t *Totals) ListRates() (rates []Rate) {
	for _, c := range t.counts {
		rates = append(rates, Rate{Topic: c.Topic, Team: c.Team, CheckedCount: c.CheckedCount, FailedCount: c.FailedCount})
		for _, rule := range c.Rules {
			rates = append(rates, Rate{c.Topic, c.Team, rule.Field, rule.Rule, c.CheckedCount, rule.FailedCount})
		}
	}
	slices.SortFunc(rates, func(a, b Rate) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Team, b.Team),
			cmp.Compare(a.Field, b.Field), cmp.Compare(a.Rule, b.Rule))
	})
	return rates
}
