// Package ruletest runs rule tests: timelines of changes with expected verdicts, in simulated time.
package ruletest

import (
	"strconv"
	"strings"

	"tallygate/internal/config"
	"tallygate/internal/decimal"
)

type File struct {
	// ConfigPath is relative to the file. If it is empty, the caller selects the topology.
	ConfigPath string  `yaml:"topology"`
	Tests      []*Test `yaml:"tests"`

	root config.Cursor
}

// Test is one timeline, which starts with empty state.
type Test struct {
	config.Named
	// Rule is optional if the topology has exactly one rule.
	Rule     string `yaml:"rule"`
	Timeline []Step `yaml:"timeline"`
}

// Step has at most one action, followed by any assertions.
type Step struct {
	// At is the time since the start of the timeline. The default is that of the previous step.
	At *config.Duration `yaml:"at"`

	// These name a row as SOURCE/ID. For Update, Row has only the changed columns. Repeat redelivers the row's last
	// change, or the last import with that name.
	Insert string `yaml:"insert"`
	Update string `yaml:"update"`
	Delete string `yaml:"delete"`
	Repeat string `yaml:"repeat"`
	// Lookup names a lookup that returns Row for Args from this step on.
	Lookup string      `yaml:"lookup"`
	Args   []string    `yaml:"args"`
	Row    config.JSON `yaml:"row"`
	// Import loads Rows as the file SOURCE/NAME, and advances that source's watermark to Through.
	Import  string          `yaml:"import"`
	Rows    []config.JSON   `yaml:"rows"`
	Through config.Duration `yaml:"through"`
	// Stall buffers a source's changes and stops its watermark until Resume.
	Stall  string `yaml:"stall"`
	Resume string `yaml:"resume"`

	Expect []*Expectation `yaml:"expect"`
	// Errors lists rows, as SOURCE/ID, that must have a dead letter which no earlier step has listed.
	Errors []string `yaml:"errors"`
	// Opened is the expected number of cases that the rule has opened since the start.
	Opened *int `yaml:"opened"`
}

// Expectation is the expected verdict of the key Name. Difference and Failed apply only to a case.
type Expectation struct {
	config.Named
	Verdict    string          `yaml:"verdict" short:"" default:"case" enum:"ok,pending,case,error,unverifiable,unknown"`
	Difference *decimal.Number `yaml:"difference"`
	Failed     []string        `yaml:"failed"`
}

func LoadFile(path string) (*File, error) {
	text, err := config.ReadText(path)
	if err != nil {
		return nil, err
	}
	f := new(File)
	f.root, err = config.Decode(path, text, f)
	return f, err
}

func (f *File) getStepCursor(test *Test, stepIndex int) config.Cursor {
	return f.root.Descend("tests", test.Name, "timeline", strconv.Itoa(stepIndex))
}

// Validate checks f against topology, and sets the defaults of Test.Rule and Step.At.
func (f *File) Validate(topology *config.Topology) error {
	if len(f.Tests) == 0 {
		f.root.Errorf("the file has no tests")
	}
	for _, test := range f.Tests {
		cursor := f.root.Descend("tests", test.Name)
		if test.Rule == "" && len(topology.Rules) == 1 {
			test.Rule = topology.Rules[0].Name
		}
		config.ResolveReference(cursor.Descend("rule"), "rule", topology.Rules, test.Rule)
		hasAssertions, previousAt := false, new(config.Duration)
		for i := range test.Timeline {
			step, stepCursor := &test.Timeline[i], f.getStepCursor(test, i)
			if step.At == nil {
				step.At = previousAt
			} else if step.At.Duration < previousAt.Duration {
				stepCursor.Descend("at").Errorf("the time goes backwards, from %s to %s", previousAt, step.At)
			}
			previousAt, hasAssertions = step.At, hasAssertions || step.hasAssertions()
			step.validateAction(stepCursor, topology)
		}
		if !hasAssertions {
			cursor.Errorf("the test expects nothing: no step has expect, errors or opened")
		}
	}
	return f.root.Err()
}

func (s *Step) hasAssertions() bool { return s.Expect != nil || s.Errors != nil || s.Opened != nil }

func (s *Step) validateAction(cursor config.Cursor, topology *config.Topology) {
	actionCount := 0
	for action, target := range map[string]string{
		"insert": s.Insert, "update": s.Update, "delete": s.Delete, "repeat": s.Repeat, "import": s.Import,
		"stall": s.Stall, "resume": s.Resume, "lookup": s.Lookup,
	} {
		if target == "" {
			continue
		}
		actionCount++
		if action == "lookup" {
			config.ResolveReference(cursor.Descend(action), "lookup", topology.Lookups, target)
			continue
		}
		source, id, _ := strings.Cut(target, "/")
		config.ResolveReference(cursor.Descend(action), "source", topology.Sources, source)
		if id == "" && action != "stall" && action != "resume" {
			cursor.Descend(action).Errorf("expected SOURCE/ID, such as %s/1", source)
		}
	}
	if actionCount > 1 || actionCount == 0 && !s.hasAssertions() {
		cursor.Errorf("a step needs one action, expectations, or both; this one has %d actions", actionCount)
	}
	if (s.Row != nil) != (s.Insert+s.Update+s.Lookup != "") {
		cursor.Errorf("row is required with insert, update and lookup, and not allowed otherwise")
	}
}
