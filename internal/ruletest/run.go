package ruletest

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/stages"
	"tallygate/stages/dryrun"
	"tallygate/stages/match"
)

type Result struct {
	File     string             `json:"file"`
	Test     string             `json:"test"`
	Rule     string             `json:"rule"`
	Passed   bool               `json:"passed"`
	Failures config.Diagnostics `json:"failures,omitempty"`
	// Log has a line for each log() call of an expression, without consecutive duplicates.
	Log []string `json:"log,omitempty"`
}

type testRun struct {
	*fakeSources
	result Result
	// flushCount is the number of calls of flushChanges.
	flushCount int
	// openedCases has the first record of each case of the rule, by case ID.
	openedCases map[string]*event.Case
	// assertedKeys has the keys whose cases an assertion has covered.
	assertedKeys map[string]bool
	// deadLetterCauses has the cause of each dead letter that no step has listed in Errors, by row ID.
	deadLetterCauses map[string]string
}

// RunTest runs one test of f, which must have passed Validate.
func (f *File) RunTest(ctx context.Context, topology *config.Topology, test *Test) (_ Result, err error) {
	sources := &fakeSources{
		rows: map[string]config.JSON{}, lastChanges: map[string][]change.Envelope{}, lookupRows: map[string]config.JSON{},
		stalledChanges: map[string][]change.Envelope{}, importWatermarks: map[string]time.Time{},
	}
	r := &testRun{
		fakeSources: sources, result: Result{File: f.root.NewDiagnostic("").File, Test: test.Name, Rule: test.Rule},
		openedCases: map[string]*event.Case{}, assertedKeys: map[string]bool{}, deadLetterCauses: map[string]string{},
	}
	r.engine, err = dryrun.Open(topology, dryrun.Options{
		Database: sources, OnLog: r.recordLog, OnCase: r.recordCase, OnDeadLetter: r.recordDeadLetter,
	})
	if err != nil {
		return r.result, err
	}
	defer func() { err = errors.Join(err, r.engine.Close()) }()
	r.engine.Now = startTime
	for i := range test.Timeline {
		if err := r.runStep(ctx, &test.Timeline[i], f.getStepCursor(test, i)); err != nil {
			return r.result, err
		}
	}
	if err := r.flushChanges(ctx, test.Timeline[len(test.Timeline)-1].At.Duration); err != nil {
		return r.result, err
	}
	r.reportUnexpectedOutput(f.root.Descend("tests", test.Name))
	r.result.Passed = len(r.result.Failures) == 0
	return r.result, nil
}

func (r *testRun) addFailure(cursor config.Cursor, format string, args ...any) {
	r.result.Failures = append(r.result.Failures, cursor.NewDiagnostic(fmt.Sprintf(format, args...)))
}

func (r *testRun) recordLog(label string, value expr.Value) {
	line := fmt.Sprintf("at %s: %s = %s", getElapsedTime(r.engine.Now), label, expr.FormatValue(value))
	r.result.Log = slices.Compact(append(r.result.Log, line))
}

func (r *testRun) recordCase(c *event.Case) {
	if c.Rule == r.result.Rule && r.openedCases[c.ID] == nil {
		r.openedCases[c.ID] = c
	}
}

func (r *testRun) recordDeadLetter(_ string, deadLetter stages.DeadLetter) {
	if deadLetter.Rule == r.result.Rule {
		rowID, _, _ := strings.Cut(deadLetter.Row, "#") // A side with per: change appends #VERSION.
		r.deadLetterCauses[rowID] = deadLetter.Cause
	}
}

func getElapsedTime(t time.Time) config.Duration {
	return config.Duration{Duration: t.Sub(startTime).Truncate(time.Millisecond)}
}

func (r *testRun) runStep(ctx context.Context, step *Step, cursor config.Cursor) error {
	if err := r.advanceTime(ctx, startTime.Add(step.At.Duration)); err != nil {
		return err
	}
	if err := r.applyAction(step); err != nil {
		return config.Diagnostics{cursor.NewDiagnostic(err.Error())}
	}
	if !step.hasAssertions() {
		return nil
	}
	if err := r.flushChanges(ctx, step.At.Duration); err != nil {
		return err
	}
	for _, expected := range step.Expect {
		if mismatch := r.compareVerdict(expected); mismatch != "" {
			r.addFailure(cursor.Descend("expect", expected.Name), "at %s: key %s: %s", step.At, expected.Name, mismatch)
		}
	}
	for _, rowID := range step.Errors {
		if _, found := r.deadLetterCauses[rowID]; !found {
			r.addFailure(cursor.Descend("errors"), "at %s: expected a dead letter for %s, and there is none", step.At, rowID)
		}
		delete(r.deadLetterCauses, rowID)
	}
	if step.Opened == nil {
		return nil
	}
	if *step.Opened != len(r.openedCases) {
		r.addFailure(cursor.Descend("opened"), "at %s: expected %d cases to have opened, got %d",
			step.At, *step.Opened, len(r.openedCases))
	}
	for _, c := range r.openedCases {
		r.assertedKeys[c.Key] = true
	}
	return nil
}

// flushChanges advances the watermarks a few microseconds past elapsed, and then one more to apply any re-read. A
// later step with the same At gets that time as its event time, so each call must advance further than the last.
func (r *testRun) flushChanges(ctx context.Context, elapsed time.Duration) error {
	r.flushCount++
	target := startTime.Add(elapsed + time.Duration(4*r.flushCount)*time.Microsecond)
	if err := r.advanceTime(ctx, target); err != nil {
		return err
	}
	return r.advanceTime(ctx, target.Add(time.Microsecond))
}

// compareVerdict describes how the key's status differs from expected, or returns "".
func (r *testRun) compareVerdict(expected *Expectation) (mismatch string) {
	key, expectedVerdict := expected.Name, match.Verdict(expected.Verdict)
	actual := r.engine.Matcher.InspectKeys(r.engine.Plan.FindRule(r.result.Rule), []string{key})[key]
	c := actual.Case
	if c != nil || expectedVerdict == match.VerdictCase {
		r.assertedKeys[key] = true
	}
	sortNames := func(names []string) []string { return slices.Sorted(slices.Values(names)) }
	switch {
	case actual.Verdict == match.VerdictUnknown && expectedVerdict == match.VerdictOK: // A key without rows passes.
	case actual.Verdict != expectedVerdict:
		return fmt.Sprintf("expected %s, got %s%s", expectedVerdict, actual.Verdict, formatCase(c))
	case c == nil:
	case expected.Difference != nil && expected.Difference.Cmp(c.Difference) != 0:
		return fmt.Sprintf("expected a difference of %s, got %s%s", expected.Difference, c.Difference, formatCase(c))
	case expected.Failed != nil && !slices.Equal(sortNames(expected.Failed), sortNames(c.FailedChecks)):
		return fmt.Sprintf("expected %v to fail, got %v%s", expected.Failed, c.FailedChecks, formatCase(c))
	}
	return ""
}

// reportUnexpectedOutput adds a failure for each case and dead letter that no assertion has covered.
func (r *testRun) reportUnexpectedOutput(cursor config.Cursor) {
	for _, caseID := range slices.Sorted(maps.Keys(r.openedCases)) {
		if c := r.openedCases[caseID]; !r.assertedKeys[c.Key] {
			r.addFailure(cursor, "at %s: key %s: a case opened that no step expects%s",
				getElapsedTime(c.OpenedAt), c.Key, formatCase(c))
		}
	}
	for _, rowID := range slices.Sorted(maps.Keys(r.deadLetterCauses)) {
		r.addFailure(cursor, "%s became a dead letter that no step expects: %s", rowID, r.deadLetterCauses[rowID])
	}
}

// formatCase returns an indented line for each failed check and row of c, which may be nil.
func formatCase(c *event.Case) string {
	if c == nil {
		return ""
	}
	var text strings.Builder
	for _, check := range c.Failures {
		fmt.Fprintf(&text, "\n    %s: %s", check.Name, check.Expression)
		if check.Error != "" {
			fmt.Fprintf(&text, "\n      %s", check.Error)
		} else if check.Left != nil {
			fmt.Fprintf(&text, "\n      left %s, right %s", check.Left, check.Right)
		}
	}
	for _, side := range slices.Sorted(maps.Keys(c.Sides)) {
		if c.Sides[side].RowCount == 0 {
			fmt.Fprintf(&text, "\n    %s: no rows", side)
		}
		for _, row := range c.Sides[side].Rows {
			fmt.Fprintf(&text, "\n    %s: %s %s", side, row.ID, row.Fields)
		}
	}
	return text.String()
}
