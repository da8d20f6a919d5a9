package backtest

import (
	"cmp"
	"context"
	"fmt"
	"slices"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/internal/violation"
	"tallygate/proxy/validate"
)

// GateFailure identifies a retained record, and lists the draft's gate rules that it fails.
type GateFailure struct {
	// Effect is always "fails", which distinguishes it from an Effect in the same output.
	Effect string `json:"effect"`
	kafka.Partition
	Offset       int64                   `json:"offset"`
	Team         string                  `json:"team"`
	RuleFailures []violation.RuleFailure `json:"broken"`
}

// RedactValues returns a copy of f whose messages contain no value from the record.
func (f GateFailure) RedactValues() GateFailure {
	f.RuleFailures = slices.Clone(f.RuleFailures)
	for i, failure := range f.RuleFailures {
		f.RuleFailures[i].Message = fmt.Sprintf("%s fails the gate rule %q", cmp.Or(failure.Field, "the record"), failure.Rule)
	}
	return f
}

// gateChecker applies the gate rules of one topology to retained records.
type gateChecker struct {
	validate.Checker
	// rules is nil if the topology has no gate.
	rules *validate.Rules
}

func newGateChecker(topology *config.Topology) *gateChecker {
	if topology == nil || topology.Gate == nil {
		return new(gateChecker)
	}
	return &gateChecker{rules: validate.NewRules(topology)}
}

// listTopics returns the users' topics that the gate entry entryName covers, or any entry if entryName is empty.
func (g *gateChecker) listTopics(ctx context.Context, client *topics.Client, entryName string) ([]string, error) {
	return client.ListTopics(ctx, func(topic string) bool {
		entry := g.rules.FindTopic(topic)
		return entry != nil && (entryName == "" || entry.Name == entryName) && !client.Topics.Contains(topic)
	})
}

// checkRecord returns a result whose RuleFailures is empty if record passes. findings is valid until the next call.
// isChecked is false if no gate rule applies to record.
func (g *gateChecker) checkRecord(
	partition kafka.Partition, record *kafka.Record,
) (result GateFailure, findings []validate.Finding, isChecked bool) {
	if g.rules == nil || record.Unreadable != nil || violation.IsMarker(record) {
		return result, nil, false
	}
	entry := g.rules.FindTopic(partition.Topic)
	if entry == nil {
		return result, nil, false
	}
	team, findings := g.CheckRecord(entry, partition.Topic, record)
	return GateFailure{"fails", partition, record.Offset, team, g.ListFailures(findings)}, findings, true
}

// compareGates reports the records that fail the rules of draft and pass those of current.
func (b *Backtest) compareGates(current, draft *gateChecker, partition kafka.Partition, records []kafka.Record) error {
	for i := range records {
		failure, findings, isChecked := draft.checkRecord(partition, &records[i])
		if isChecked {
			b.GateRecordCount++
		}
		if len(findings) == 0 {
			continue
		}
		if _, currentFindings, _ := current.checkRecord(partition, &records[i]); len(currentFindings) > 0 {
			continue
		}
		b.GateFailureCount++
		if b.RedactsValues {
			failure = failure.RedactValues()
		}
		if err := b.OnGateFailure(failure); err != nil {
			return err
		}
	}
	return nil
}

// maxFailedRules limits the length of GatePreview.FailedRules.
const maxFailedRules = 100

type GatePreview struct {
	Topics []string `json:"topics"`
	// Teams has the counts of each team's records.
	Teams map[string]*GateCount `json:"teams"`
	// FailedRules is in descending order of RecordCount.
	FailedRules []BrokenCount `json:"broken"`
	// Samples has the last failing records that were read, in reverse order.
	Samples []GateSample `json:"samples"`
}

type GateCount struct {
	CheckedCount int `json:"checked"`
	FailedCount  int `json:"failed"`
}

type BrokenCount struct {
	Field       string `json:"field"`
	Rule        string `json:"rule"`
	RecordCount int    `json:"records"`
}

// GateSample is a failing record, with its sensitive fields masked.
type GateSample struct {
	GateFailure
	Sample string `json:"sample"`
}

// PreviewGate runs the gate entry entryName of draft on the latest records. An empty entryName selects all entries.
func PreviewGate(
	ctx context.Context, client *topics.Client, draft *config.Topology, entryName string,
) (_ *GatePreview, err error) {
	preview, checker := &GatePreview{Teams: map[string]*GateCount{}}, newGateChecker(draft)
	if preview.Topics, err = checker.listTopics(ctx, client, entryName); err != nil {
		return nil, err
	}
	for _, topic := range preview.Topics {
		ranges, _, err := FindRecentRanges(ctx, client, topic, RecordBudgets[0]/int64(len(preview.Topics)))
		if err != nil {
			return nil, err
		}
		for partition, offsets := range ranges {
			err := client.ScanPartition(ctx, partition, offsets.Start, offsets.End, func(record *kafka.Record) error {
				preview.addRecord(checker, partition, record)
				return nil
			})
			if err != nil {
				return nil, err
			}
		}
	}
	slices.SortStableFunc(preview.FailedRules, func(a, b BrokenCount) int { return b.RecordCount - a.RecordCount })
	slices.Reverse(preview.Samples)
	return preview, nil
}

func (p *GatePreview) addRecord(checker *gateChecker, partition kafka.Partition, record *kafka.Record) {
	result, findings, isChecked := checker.checkRecord(partition, record)
	if !isChecked {
		return
	}
	if p.Teams[result.Team] == nil {
		p.Teams[result.Team] = new(GateCount)
	}
	p.Teams[result.Team].CheckedCount++
	if len(findings) == 0 {
		return
	}
	p.Teams[result.Team].FailedCount++
	for _, finding := range findings {
		isSameRule := func(count BrokenCount) bool { return count.Field == finding.Field && count.Rule == finding.Rule }
		i := slices.IndexFunc(p.FailedRules, isSameRule)
		if i >= 0 {
			p.FailedRules[i].RecordCount++
		} else if len(p.FailedRules) < maxFailedRules {
			p.FailedRules = append(p.FailedRules, BrokenCount{finding.Field, finding.Rule, 1})
		}
	}
	sample := GateSample{result, checker.FormatSample(findings...)}
	p.Samples = append(p.Samples[max(0, len(p.Samples)-maxSamples+1):], sample)
}
