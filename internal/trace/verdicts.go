package trace

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/plan"
	"tallygate/internal/query/caseindex"
	"tallygate/stages/dryrun"
	"tallygate/stages/frame"
	"tallygate/stages/match"
)

// openEngine returns an engine whose only rule is the revision rule. Its sides have new IDs.
func (t *tracer) openEngine(rule *plan.Rule, options dryrun.Options) (*dryrun.Engine, error) {
	revision, _ := t.plan.FindRevision(rule.ID)
	topology, err := t.store.Plans.ParseVersion(revision.Version)
	if err != nil {
		return nil, err
	}
	options.DisablesRereads, options.DisablesRetries = true, true
	return dryrun.Open(topology.SelectRules(func(other *config.Rule) bool { return other.Name == rule.Name }), options)
}

// recomputeVerdicts adds the verdicts of key under each rule for which t.mappedRows has all its rows.
func (t *tracer) recomputeVerdicts(ctx context.Context, key string) (err error) {
	history := t.getHistory(key)
	for _, rule := range t.plan.Rules {
		rows := slices.DeleteFunc(slices.Clone(t.mappedRows), func(row mappedRow) bool {
			return row.side.Rule != rule || string(row.Key) != key
		})
		if len(rows) == 0 || history.isPartial {
			continue
		}
		if reason := history.explainMissingRows(rule, rows); reason != "" {
			t.addNote("rule %s: the verdicts of key %s are not recomputed, because %s; its cases are the real ones",
				rule.Name, key, reason)
		} else {
			err = errors.Join(err, t.matchRows(ctx, rule, key, rows))
		}
	}
	return err
}

// matchRows runs the match stage on rows, which are in time order, and adds the verdict after each event time.
func (t *tracer) matchRows(ctx context.Context, liveRule *plan.Rule, key string, rows []mappedRow) (err error) {
	var logs []Event
	base := Event{Stage: "match", Rule: liveRule.Name, Key: key}
	engine, err := t.openEngine(liveRule, dryrun.Options{OnLog: func(label string, value expr.Value) {
		if log := base.withLog(label, value); !slices.Contains(logs, log) {
			logs = append(logs, log)
		}
	}})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, engine.Close()) }()
	rule := engine.Plan.Rules[0]
	verdictTexts := map[match.Verdict]string{
		match.VerdictOK:           "the key passes",
		match.VerdictPending:      "the key fails, and is within its grace of " + rule.Grace.String(),
		match.VerdictCase:         "the key fails, past its grace",
		match.VerdictError:        "the key cannot be evaluated",
		match.VerdictUnverifiable: "the key has older rows, so its verdict depends on a re-read from the database",
		match.VerdictUnknown:      "no row of the key has been seen",
	}
	for i, row := range rows {
		row.ID = rule.Sides[row.side.Index].ID
		engine.SendEntries(plan.MatchStage, func(writer *frame.Writer) { writer.Write(row.Key, &row.Entry) })
		if i+1 < len(rows) && rows[i+1].TimeMicros == row.TimeMicros {
			continue
		}
		base.Time, engine.Now, logs = toUTCTime(row.TimeMicros), toUTCTime(row.TimeMicros), nil
		if err := engine.AdvanceWatermarks(ctx, func(*config.Source) int64 { return row.TimeMicros + 1 }); err != nil {
			return err
		}
		verdict := engine.Matcher.InspectKeys(rule, []string{key})[key].Verdict
		t.events = append(t.events, logs...)
		t.addEvent(base.withText("verdict", verdictTexts[verdict]))
	}
	return nil
}

// readCases adds the events of the latest maxCasesPerKey cases of key. These are stored, not recomputed.
func (t *tracer) readCases(ctx context.Context, key string) error {
	summaries, err := t.store.ListCaseSummaries(ctx, caseindex.Filter{States: event.CaseStates, Rule: t.Rule, Key: key})
	for _, summary := range summaries[max(0, len(summaries)-maxCasesPerKey):] {
		c, err := t.store.GetCase(ctx, summary.ID)
		if err != nil {
			return err
		}
		addCaseEvent := func(eventTime time.Time, stage, kind, text string, data any) {
			t.addEvent(Event{
				Time: eventTime.UTC(), Stage: stage, Kind: kind, Text: text, Rule: c.Rule, Key: key, Case: c.ID, Data: data,
			})
		}
		if c.KeylessDeadLetterCount > 0 {
			t.addNote("rule %s has dead letters that are under no key (%d), and one may be a row of key %s",
				c.Rule, c.KeylessDeadLetterCount, key)
		}
		const failureFormat = "%s: it fails %s, with a difference of %s"
		text := fmt.Sprintf(failureFormat, "a case opens", strings.Join(c.FailedChecks, ", "), c.Difference)
		addCaseEvent(c.OpenedAt, "match", "opened", text, c.Failures)
		if c.LatestDifference != nil {
			failedChecks := strings.Join(c.GetCurrentFailedChecks(), ", ")
			text := fmt.Sprintf(failureFormat, "the case is revised", failedChecks, c.LatestDifference)
			addCaseEvent(time.UnixMicro(c.Revision), "match", "revised", text, c.LatestFailures)
		}
		if c.State == event.CaseResolved {
			addCaseEvent(c.ClosedAt, "match", "resolved", "the case resolves: "+cmp.Or(c.CloseCause, "the key passes"), nil)
		}
		for _, action := range c.Actions {
			text := fmt.Sprintf("%s by %s: %s", action.Kind, action.Actor, action.Text)
			addCaseEvent(action.Time, "alert", "action", strings.TrimSuffix(text, ": "), nil)
		}
		for _, delivery := range c.Deliveries {
			text := fmt.Sprintf("%s to %s is %s: %s", delivery.Type, delivery.Receiver, delivery.Outcome, delivery.Detail)
			addCaseEvent(delivery.Time, "alert", "notice", strings.TrimSuffix(text, ": "), nil)
		}
	}
	if len(summaries) > maxCasesPerKey {
		t.addNote("key %s has had %d cases, and the latest %d are shown", key, len(summaries), maxCasesPerKey)
	}
	return err
}
