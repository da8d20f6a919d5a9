// Package status reads the health of the pipeline from Kafka: consumer lag, watermarks, stalls and the bottleneck. It
// requires no running process.
package status

import (
	"cmp"
	"context"
	"time"

	"golang.org/x/sync/errgroup"

	"tallygate/ingest"
	"tallygate/internal/decimal"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/watermark"
)

type Report struct {
	Version int `json:"version"`
	// PendingSteps describes the unfinished steps of the rollout of Version.
	PendingSteps []string `json:"pending,omitempty"`
	Bottleneck   string   `json:"bottleneck,omitempty"`
	Stages       []Stage  `json:"stages"`
	Sources      []Source `json:"sources"`
	Rules        []Rule   `json:"rules"`
	Gate         *Gate    `json:"gate,omitempty"`
}

// Gate has the gate's topic names and globs, and the recent throughput of all its instances.
type Gate struct {
	Topics           []string `json:"topics"`
	RecordsPerSecond float64  `json:"per_second"`
}

// Source is the status of a source that at least one rule reads.
type Source struct {
	Name string `json:"name"`
	// Kind is table, topic or file.
	Kind string `json:"kind"`
	// Watermark is the minimum over the match stage's partitions. It is zero until each has received one.
	Watermark time.Time `json:"clock,omitzero"`
	Stalled   bool      `json:"stalled"`
	// Notes has the ingest role's messages about snapshot progress or a stalled watermark.
	Notes []string `json:"notes,omitempty"`
}

// Rule is the status of a rule. Its verdicts are complete up to Watermark.
type Rule struct {
	Name      string    `json:"name"`
	Team      string    `json:"team"`
	Watermark time.Time `json:"clock,omitzero"`
	// Stalled reports whether the watermark of the rule or of one of its sources lags by more than stalled_after.
	Stalled bool `json:"stalled"`
	// Notes explains why the rule's watermark lags behind those of its sources.
	Notes                []string `json:"notes,omitempty"`
	UnverifiableKeyCount int64    `json:"unverifiable_keys"`
	CaseCounts
}

// CaseCounts aggregates a rule's open and acknowledged cases. Shadow cases are counted separately.
type CaseCounts struct {
	OpenCaseCount    int            `json:"open_cases"`
	OpenAmount       decimal.Number `json:"at_stake"`
	ShadowCaseCount  int            `json:"shadow_cases"`
	ShadowOpenAmount decimal.Number `json:"shadow_at_stake"`
}

// AddCase counts one case whose absolute difference is amount.
func (c *CaseCounts) AddCase(amount decimal.Number, isShadow bool) {
	if isShadow {
		c.ShadowCaseCount, c.ShadowOpenAmount = c.ShadowCaseCount+1, c.ShadowOpenAmount.Add(amount)
	} else {
		c.OpenCaseCount, c.OpenAmount = c.OpenCaseCount+1, c.OpenAmount.Add(amount)
	}
}

// ReadReport returns the status of allStages, and of the sources and rules of p. It leaves Gate, CaseCounts and
// DeadLetterCount unset.
func ReadReport(
	ctx context.Context, p *plan.Plan, client *topics.Client, statusStore *topics.Store, allStages []*stages.Stage,
) (*Report, error) {
	watermarks, err := watermark.ReadSnapshot(statusStore, p)
	if err != nil {
		return nil, err
	}
	reader, now := &stageReader{client: client, matchStatuses: watermarks.Watermarks}, time.Now()
	reader.workerReports, err = topics.DecodeEntries[stages.WorkerReport](statusStore, stages.ReportKeyPrefix)
	if err != nil {
		return nil, err
	}
	report := &Report{
		Version: p.Version, PendingSteps: p.ListPendingWork(),
		Stages: make([]Stage, len(allStages)), Sources: []Source{}, Rules: []Rule{},
	}
	var group errgroup.Group
	for i, stage := range allStages {
		group.Go(func() error { return reader.readStage(ctx, stage, &report.Stages[i]) })
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	report.Bottleneck = describeBottleneck(report.Stages)
	for _, source := range p.Sources {
		if len(source.Sides) == 0 {
			continue
		}
		lag := watermarks.GetSourceLag(source)
		isStalled := !lag.Watermark.IsZero() && lag.Exceeds(lag.StalledAfter, now)
		notes, err := ingest.ReadStatusMessages(statusStore, source.Name)
		if err != nil {
			return nil, err
		}
		report.Sources = append(report.Sources, Source{source.Name, getSourceKind(source), lag.Watermark, isStalled, notes})
	}
	for _, rule := range p.ListNewestRules() {
		ruleStatus, lagCause := getRuleStatus(watermarks, rule, now)
		report.Rules, report.Bottleneck = append(report.Rules, ruleStatus), cmp.Or(report.Bottleneck, lagCause)
	}
	return report, nil
}

// getRuleStatus also returns why the watermark of rule lags, or "" if it does not.
func getRuleStatus(watermarks *watermark.Snapshot, rule *plan.Rule, now time.Time) (result Rule, lagCause string) {
	lag, lagBehindSources := watermarks.GetRuleLag(rule.Name, now)
	result = Rule{Name: rule.Name, Team: rule.Team, Watermark: lag.Watermark}
	result.UnverifiableKeyCount = watermarks.CountUnverifiable(rule.Name)
	switch stall, isStalled := watermarks.FindStall(rule.Name, now); {
	case isStalled && stall.Subject != lag.Subject:
		lag, result.Stalled = stall, !stall.Watermark.IsZero()
	case isStalled || lagBehindSources >= minBottleneckLag:
		result.Notes, result.Stalled = []string{lag.Cause}, isStalled && !lag.Watermark.IsZero()
	default:
		return result, ""
	}
	return result, lag.Subject + ": " + lag.Describe(now)
}

func getSourceKind(source *plan.Source) string {
	switch {
	case source.HasOwnTopic():
		return "topic"
	case source.IsImported():
		return "file"
	}
	return "table"
}
