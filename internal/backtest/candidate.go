package backtest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"tallygate/ingest/connectors"
	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages/dryrun"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
)

// candidate runs one of the compared topologies.
type candidate struct {
	*dryrun.Engine
	database *database.Client
	// sideIDs maps the live plan's side IDs to the candidate's. It is empty if Options.Stage is filter.
	sideIDs map[uint32]uint32
}

// SelectRules returns a copy of topology with only the rules that o.Rules selects.
func (o Options) SelectRules(topology *config.Topology) *config.Topology {
	return topology.SelectRules(func(r *config.Rule) bool { return len(o.Rules) == 0 || slices.Contains(o.Rules, r.Name) })
}

// openCandidate appends to b.candidates. The caller must call closeCandidates even after an error.
func (b *Backtest) openCandidate(topology *config.Topology, stateDirectory string, observer dryrun.Observer) error {
	selected := b.SelectRules(topology)
	selected.Kafka = b.LivePlan.Topology.Kafka
	db := connectors.NewDatabaseClient(selected, b.Client)
	engine, err := dryrun.Open(selected, dryrun.Options{
		Observer: observer, Database: db, StateDirectory: stateDirectory, DisablesRetries: true,
		DisablesRereads: b.To != nil, // A re-read returns the current rows, not those at To.
	})
	if err != nil {
		db.Close()
		return err
	}
	c := &candidate{engine, db, map[uint32]uint32{}}
	b.candidates = append(b.candidates, c)
	if b.Stage == filter.Name {
		return nil
	}
	return c.mapSideIDs(b.LivePlan, b.Stage)
}

func (b *Backtest) closeCandidates() (err error) {
	for _, c := range b.candidates {
		c.database.Close()
		err = errors.Join(err, c.Close())
	}
	b.candidates = nil
	return err
}

// mapSideIDs pairs each side with a live side for which the stages before stage have the same output.
func (c *candidate) mapSideIDs(livePlan *plan.Plan, stage string) error {
	getFingerprint := (*plan.Side).GetRowFingerprint
	if stage == plan.MapStage {
		getFingerprint = (*plan.Side).GetFilterFingerprint
	}
	for _, rule := range c.Plan.Rules {
		var liveSides []*plan.Side
		if revision := livePlan.FindLiveRevision(rule.Name); revision != nil {
			_, liveRule := livePlan.FindRevision(revision.ID)
			liveSides = liveRule.Sides
		}
		for _, side := range rule.Sides {
			i := slices.IndexFunc(liveSides, func(live *plan.Side) bool { return getFingerprint(live) == getFingerprint(side) })
			if i < 0 {
				return fmt.Errorf("stage %s: side %s of rule %s differs from the published version; replay from an earlier stage",
					stage, side.Name, rule.Name)
			}
			c.sideIDs[liveSides[i].ID] = side.ID
		}
	}
	return nil
}

// setSideHistories records in each candidate's plan which rows are missing, as the plan of a backfill does. It must
// be called before the first record is processed.
func (b *Backtest) setSideHistories() {
	for _, c := range b.candidates {
		for i, rule := range c.Plan.Rules {
			for _, side := range rule.Sides {
				history := plan.SideHistory{MissingBeforeMicros: b.MissingBeforeMicros[b.getInputTopic(side.Source.Source)]}
				c.Plan.Revisions[i].Sides = append(c.Plan.Revisions[i].Sides, history)
			}
		}
	}
}

func (b *Backtest) processBatch(ctx context.Context, r *inputRange, records []kafka.Record) (err error) {
	metadata := r.FilterMetadata
	for _, c := range b.candidates {
		c.Now = time.Now()
		if b.Stage == filter.Name {
			r.FilterMetadata, err = c.FilterRecords(ctx, r.Partition, metadata, records)
		} else {
			err = c.processFrames(ctx, b.Stage, records)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// processFrames runs the stages on the data entries of the candidate's sides. records are live input of stage.
func (c *candidate) processFrames(ctx context.Context, stage string, records []kafka.Record) (err error) {
	c.SendEntries(stage, func(writer *frame.Writer) {
		var entry frame.Entry
		copyEntry := func([]byte) {
			// A row in the input of the map stage is its own loopback output.
			isData := entry.Kind == frame.KindChange || entry.Kind == frame.KindTruncate ||
				entry.Kind == frame.KindRow && stage == plan.MatchStage
			entry.ID = c.sideIDs[entry.ID]
			if entry.ID != 0 && isData && !entry.HasFlag(frame.FlagBackfill) {
				writer.Write(nil, &entry)
			}
		}
		for _, record := range records {
			if err = frame.DecodeEntries(record.Value, &entry, copyEntry); err != nil {
				err = fmt.Errorf("offset %d: %w", record.Offset, err)
				return
			}
		}
	})
	if err != nil {
		return err
	}
	return c.RunUntilIdle(ctx)
}

// Effect is a case that applying the draft would open or close. The field Effect is "opens" or "closes".
type Effect struct {
	Effect     string         `json:"effect"`
	Rule       string         `json:"rule"`
	Key        string         `json:"key"`
	Failed     []string       `json:"failed"`
	Difference decimal.Number `json:"difference"`
	// LatestDifference is nil unless the case has been revised since it opened.
	LatestDifference *decimal.Number `json:"latest_difference,omitempty"`
}

type Result struct {
	Effects []Effect `json:"-"`

	OpenedCount    int `json:"opens"`
	ClosedCount    int `json:"closes"`
	StillOpenCount int `json:"stay_open"`
	// Unpredicted counts the keys that have rows outside the ranges that were read. Effects omits them.
	Unpredicted            int64 `json:"unpredicted_keys"`
	DraftDeadLetterCount   int   `json:"dead_letters"`
	CurrentDeadLetterCount int   `json:"dead_letters_before"`
	// GateRecordCount counts the records that the draft's gate rules checked, and GateFailureCount the new failures.
	GateRecordCount  int64 `json:"gate_records"`
	GateFailureCount int64 `json:"gate_failures"`
}

// compareCases uses Matcher.KeepsCase, which also decides which cases a real apply hands over to a new revision.
func (b *Backtest) compareCases() *Result {
	current, draft := b.candidates[currentIndex], b.candidates[draftIndex]
	result := &Result{
		DraftDeadLetterCount: b.DeadLetterCounts[draftIndex], CurrentDeadLetterCount: b.DeadLetterCounts[currentIndex],
		GateRecordCount: b.GateRecordCount, GateFailureCount: b.GateFailureCount,
	}
	addEffect := func(effect string, c *event.Case) {
		result.Effects = append(result.Effects, Effect{effect, c.Rule, c.Key, c.FailedChecks, c.Difference, c.LatestDifference})
	}
	type caseKey struct{ rule, key string }
	stillOpen := map[caseKey]bool{}
	for _, rule := range current.Plan.Rules {
		draftRule := draft.Plan.FindRule(rule.Name)
		current.Matcher.VisitOpenCases(rule, func(c *event.Case) {
			if draftRule != nil && draft.Matcher.KeepsCase(draftRule, c) {
				stillOpen[caseKey{c.Rule, c.Key}] = true
			} else {
				addEffect("closes", c)
			}
		})
	}
	result.ClosedCount, result.StillOpenCount = len(result.Effects), len(stillOpen)
	for _, rule := range draft.Plan.Rules {
		draft.Matcher.VisitOpenCases(rule, func(c *event.Case) {
			if !stillOpen[caseKey{c.Rule, c.Key}] {
				addEffect("opens", c)
			}
		})
	}
	result.OpenedCount = len(result.Effects) - result.ClosedCount
	for _, count := range draft.Matcher.GetStatus().UnverifiableCounts {
		result.Unpredicted += count
	}
	if result.Unpredicted > 0 {
		b.OnNote(fmt.Sprintf("%d keys have rows from before the records that were read, so their verdicts are not predicted",
			result.Unpredicted))
	}
	slices.SortStableFunc(result.Effects, func(a, b Effect) int { return cmp.Compare(a.Rule, b.Rule) })
	return result
}
