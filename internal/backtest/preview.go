package backtest

import (
	"cmp"
	"context"
	"encoding/json"
	"maps"
	"slices"
	"strings"
	"time"

	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/dryrun"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
	"tallygate/stages/match"
)

const (
	maxInspectedKeys = 1000
	// maxSamples limits a preview's keys of each verdict, its row errors and its gate samples.
	maxSamples = 10
	// maxSampleRows limits the rows of each side of a KeyPreview.
	maxSampleRows = 5
)

var verdictOrder = []match.Verdict{
	match.VerdictCase, match.VerdictError, match.VerdictUnverifiable, match.VerdictPending, match.VerdictOK,
	match.VerdictUnknown,
}

type RulePreview struct {
	// Since is zero if all retained records were read.
	Since time.Time    `json:"since,omitzero"`
	Sides []SideCounts `json:"sides"`
	// Verdicts counts the maxInspectedKeys most recently changed keys.
	Verdicts        map[match.Verdict]int `json:"verdicts"`
	Keys            []KeyPreview          `json:"keys"`
	DeadLetterCount int                   `json:"dead_letters"`
	// Errors describes the first maxSamples dead letters.
	Errors []RowError `json:"errors"`
}

// SideCounts counts the changes of a side's source, and those that passed its filter.
type SideCounts struct {
	Name        string `json:"name"`
	ReadCount   int    `json:"read"`
	PassedCount int    `json:"passed"`
}

// KeyPreview has a key's failed checks, and the mapped fields of its first rows by side name.
type KeyPreview struct {
	Key     string                       `json:"key"`
	Verdict match.Verdict                `json:"verdict"`
	Checks  []expr.Failure               `json:"checks"`
	Rows    map[string][]json.RawMessage `json:"rows"`
}

// RowError is a row on which an expression failed.
type RowError struct {
	Side  string `json:"side"`
	Row   string `json:"row"`
	Cause string `json:"cause"`
}

// previewBuilder builds a RulePreview from the callbacks of a dryrun.Observer.
type previewBuilder struct {
	RulePreview
	keys map[string]*keyRows
}

// keyRows has the highest version of each row of one key.
type keyRows struct {
	lastChangeMicros int64
	rows             map[sideRowID]frame.Entry
}

type sideRowID struct {
	sideID uint32
	rowID  string
}

// PreviewRule runs the draft's rule ruleName on up to recordBudget of the latest records of each topic. The caller
// sets only Client, LivePlan, Draft, Directory and OnNote.
func (b *Backtest) PreviewRule(ctx context.Context, ruleName string, recordBudget int64) (_ *RulePreview, err error) {
	b.Options, b.OnProgress = Options{Stage: filter.Name, Rules: []string{ruleName}}, func(int64, int64) {}
	p := &previewBuilder{RulePreview{Verdicts: map[match.Verdict]int{}}, map[string]*keyRows{}}
	defer func() { err = cmp.Or(err, b.closeCandidates()) }()
	observer := dryrun.Observer{OnDecision: p.countDecision, OnMappedRow: p.addRow, OnDeadLetter: p.addDeadLetter}
	if err := b.openCandidate(b.Draft, b.Directory, observer); err != nil {
		return nil, err
	}
	rule, matcher := b.candidates[0].Plan.Rules[0], b.candidates[0].Matcher
	for _, side := range rule.Sides {
		p.Sides = append(p.Sides, SideCounts{Name: side.Name})
	}
	if err := b.selectRanges(ctx); err != nil {
		return nil, err
	}
	if p.Since, err = b.trimRanges(ctx, recordBudget); err != nil {
		return nil, err
	}
	if err := b.readRanges(ctx); err != nil {
		return nil, err
	}
	if err := b.advanceWatermarks(ctx, 0); err != nil {
		return nil, err
	}
	keys := slices.SortedFunc(maps.Keys(p.keys), func(x, y string) int {
		return cmp.Or(cmp.Compare(p.keys[y].lastChangeMicros, p.keys[x].lastChangeMicros), strings.Compare(x, y))
	})
	keys = keys[:min(len(keys), maxInspectedKeys)]
	statuses := matcher.InspectKeys(rule, keys)
	// Only a case lists failed checks, so those of a pending key come from the case that it has after its grace period.
	if err := b.advanceWatermarks(ctx, rule.Grace.Duration); err != nil {
		return nil, err
	}
	statusesAfterGrace := matcher.InspectKeys(rule, keys)
	for _, key := range keys {
		sample := KeyPreview{Key: key, Verdict: statuses[key].Verdict}
		if c := cmp.Or(statuses[key].Case, statusesAfterGrace[key].Case); c != nil {
			sample.Checks = c.Failures
		}
		p.Verdicts[sample.Verdict]++
		if p.Verdicts[sample.Verdict] <= maxSamples {
			sample.Rows = p.keys[key].formatRows(rule)
			p.Keys = append(p.Keys, sample)
		}
	}
	slices.SortStableFunc(p.Keys, func(a, b KeyPreview) int {
		return slices.Index(verdictOrder, a.Verdict) - slices.Index(verdictOrder, b.Verdict)
	})
	return &p.RulePreview, nil
}

func (p *previewBuilder) countDecision(decision filter.Decision) {
	p.Sides[decision.Side.Index].ReadCount++
	if decision.IsPassed() {
		p.Sides[decision.Side.Index].PassedCount++
	}
}

func (p *previewBuilder) addDeadLetter(_ string, deadLetter stages.DeadLetter) {
	p.DeadLetterCount++
	if len(p.Errors) < maxSamples {
		p.Errors = append(p.Errors, RowError{deadLetter.Side, deadLetter.Row, deadLetter.Cause})
	}
}

func (p *previewBuilder) addRow(entry *frame.Entry) {
	key, id := p.keys[string(entry.Key)], sideRowID{entry.ID, string(entry.RowID)}
	if key == nil {
		key = &keyRows{rows: map[sideRowID]frame.Entry{}}
		p.keys[string(entry.Key)] = key
	}
	key.lastChangeMicros = max(key.lastChangeMicros, entry.TimeMicros)
	if previous, found := key.rows[id]; !found || entry.Supersedes(&previous) {
		key.rows[id] = frame.Entry{Flags: entry.Flags, Version: entry.Version, After: slices.Clone(entry.After)}
	}
}

func (k *keyRows) formatRows(rule *plan.Rule) map[string][]json.RawMessage {
	rowsBySide := map[string][]json.RawMessage{}
	compareIDs := func(a, b sideRowID) int { return strings.Compare(a.rowID, b.rowID) }
	for _, id := range slices.SortedFunc(maps.Keys(k.rows), compareIDs) {
		entry, side := k.rows[id], rule.Sides[id.sideID-rule.Sides[0].ID].Name
		if entry.HasFlag(frame.FlagLive) && len(rowsBySide[side]) < maxSampleRows {
			fields, _ := entry.After.MarshalJSON() // The map stage's output is a valid encoding.
			rowsBySide[side] = append(rowsBySide[side], fields)
		}
	}
	return rowsBySide
}

// RecordBudgets are the numbers of a topic's latest records that a preview reads. The second is used if the first
// has too few relevant records, since the changes topic also has other tables' changes and watermarks.
var RecordBudgets = []int64{10_000, 300_000}

// FindRecentRanges returns the latest offsets of topic, with recordBudget divided equally among its partitions.
// isComplete means that no retained record is excluded.
func FindRecentRanges(
	ctx context.Context, client *topics.Client, topic string, recordBudget int64,
) (ranges map[kafka.Partition]kafka.Range, isComplete bool, err error) {
	partitions, err := client.ListPartitions(ctx, topic)
	if err == nil {
		ranges, err = client.GetRanges(ctx, partitions)
	}
	isComplete = true
	for partition, retained := range ranges {
		if start := retained.End - max(1, recordBudget/int64(len(ranges))); start > retained.Start {
			ranges[partition], isComplete = kafka.Range{Start: start, End: retained.End}, false
		}
	}
	return ranges, isComplete, err
}

// trimRanges limits b.Ranges to recordBudget for each topic, and then to the period that all of them cover. Otherwise
// the older rows of a low-volume source would lack their counterparts. startTime is zero if no range was trimmed.
func (b *Backtest) trimRanges(ctx context.Context, recordBudget int64) (startTime time.Time, err error) {
	recentByTopic := map[string]map[kafka.Partition]kafka.Range{}
	var partitions []kafka.Partition
	for _, r := range b.Ranges {
		partitions = append(partitions, r.Partition)
		if recentByTopic[r.Topic] == nil {
			if recentByTopic[r.Topic], _, err = FindRecentRanges(ctx, b.Client, r.Topic, recordBudget); err != nil {
				return startTime, err
			}
		}
		if start := recentByTopic[r.Topic][r.Partition].Start; start > r.From {
			r.From = start
			firstTime, err := b.Client.GetFirstRecordTime(ctx, r.Partition, kafka.Range{Start: r.From, End: r.Until})
			if err != nil {
				return startTime, err
			}
			if firstTime.After(startTime) {
				startTime = firstTime
			}
		}
	}
	covered, err := b.Client.GetRangesSince(ctx, partitions, startTime)
	for _, r := range b.Ranges {
		r.From = min(max(r.From, covered[r.Partition].Start), r.Until)
		r.NextOffset = r.From
	}
	return startTime, err
}
