package config

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"tallygate/internal/expr"
)

const MaxSides = 32

// Rule groups the rows of its sides by key, and has the checks that each key must pass.
type Rule struct {
	Named
	// Team is the owner of the rule's cases and dead letters. It is optional if there is only one team.
	Team string `yaml:"team"`
	// Sides are the named sets of rows that the checks compare. Required.
	Sides []*Side `yaml:"sides"`
	// Check is one expression, or several by name, all of which must hold. The default is `amount` (the sides' sums
	// of the column `amount` are equal) and `present` (every side has a row).
	Check []*NamedExpression `yaml:"check" single:"check"`
	// Trigger lists sides. A key passes if it has no live row on any of them. The default is every side.
	Trigger []string `yaml:"trigger"`
	// Grace is how long a key must fail continuously before its case opens.
	Grace Duration `yaml:"grace" default:"5m"`
	// Retain is how long a passing key's rows are kept after its last change; at least `grace`. By default rows
	// never expire.
	Retain Duration `yaml:"retain"`
	// Breaker sets the thresholds at which payouts should stop. It needs `cases`, `amount` or both.
	Breaker *Breaker `yaml:"breaker"`
	// Shadow opens cases without sending notifications.
	Shadow bool `yaml:"shadow"`

	Checks *expr.Checks
}

// Side is the live rows of one source that pass a filter, grouped by a key.
type Side struct {
	Named
	// SourceName is a name under `sources`. The default is the side's name.
	SourceName string `yaml:"source"`
	// Filter is the condition for a row to belong to the side. By default every row does.
	Filter Expression `yaml:"filter"`
	// Key computes a value or a list. Rows with equal keys are checked together. Required.
	Key Expression `yaml:"key"`
	// Map defines computed fields. Other columns are available under their own names.
	Map []*NamedExpression `yaml:"map"`
	// Per selects whether the side has one row per source row, or one per change, with access to `old`.
	Per string `yaml:"per" default:"row" enum:"row,change"`

	// Index is the side's index in Rule.Sides.
	Index  int
	Rule   *Rule
	Source *Source
	// IsTrigger is false if a key that has rows only on this side opens no case.
	IsTrigger bool
	// CopiedColumns are the columns that the checks read directly, with no entry in Map.
	CopiedColumns []string
	// Projection is the input of the map stage, and so all that the filter stage forwards.
	Projection expr.Usage
	// CanReread is set if the rows of a key can be queried from the source's database.
	CanReread bool
	// CanSnapshot is set if a new snapshot of the source restores all of the side's rows.
	CanSnapshot bool

	lookups []Lookup
}

// IsPerChange reports whether each change counts as a separate row.
func (s *Side) IsPerChange() bool { return s.Per == "change" }

// NeedsKeyIndex reports whether the map stage stores each row's key. It must if a row can change and its old key
// cannot be computed: only native capture guarantees a complete before image, and a lookup's result can change.
func (s *Side) NeedsKeyIndex() bool {
	isMutable := s.Source.HasBeforeImage() || s.Source.RowID.IsSet()
	return isMutable && !s.IsPerChange() && (s.Source.HasOwnTopic() || s.Projection.CallsLookup)
}

// CanStartLate reports whether the side can receive an update of a row whose insert it has missed.
func (s *Side) CanStartLate() bool { return s.Source.StartsNow() || s.Source.HasCapturer() }

// GetCheckFields returns the fields that the checks read from this side's rows.
func (s *Side) GetCheckFields() *expr.FieldUsage { return &s.Rule.Checks.SideFields[s.Index] }

// SelectRules returns a copy of the topology that has only the rules for which isSelected is true.
func (t *Topology) SelectRules(isSelected func(*Rule) bool) *Topology {
	selected := *t
	selected.Rules = slices.DeleteFunc(slices.Clone(t.Rules), func(rule *Rule) bool { return !isSelected(rule) })
	return &selected
}

func (t *Topology) validateRules(rules Cursor) {
	lookups := map[string]int{}
	for _, lookup := range t.Lookups {
		lookups[lookup.Name] = lookup.CountParameters()
	}
	for _, rule := range t.Rules {
		cursor := rules.Descend(rule.Name)
		rule.Team = t.resolveTeam(cursor.Descend("team"), rule.Team)
		if rule.Retain.Duration != 0 && rule.Retain.Duration < rule.Grace.Duration {
			cursor.Descend("retain").Errorf("must be at least as long as grace; omit it to keep rows for ever")
		}
		if len(rule.Sides) == 0 || len(rule.Sides) > MaxSides {
			cursor.Descend("sides").Errorf("a rule has from 1 to %d sides", MaxSides)
			continue
		}
		for i, name := range rule.Trigger {
			ResolveReference(cursor.Descend("trigger", strconv.Itoa(i)), "side", rule.Sides, name)
		}
		rule.compileChecks(cursor)
		for i, side := range rule.Sides {
			side.Index, side.Rule = i, rule
			t.validateSide(cursor.Descend("sides", side.Name), side, lookups)
		}
	}
}

var identifierPattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)

func (r *Rule) compileChecks(cursor Cursor) {
	sides := ListNames(r.Sides)
	r.Checks = expr.NewChecks(sides)
	for _, name := range sides {
		if !identifierPattern.MatchString(name) {
			cursor.Descend("sides", name).Errorf(
				"checks use a side's name, so it must be of ASCII letters, digits and _; name the source with source:")
			return
		}
	}
	for _, check := range r.Check {
		check.reportError(r.Checks.AddCheck(check.Name, check.text))
	}
	if len(r.Check) > 0 {
		return
	}
	if len(sides) == 1 {
		cursor.Errorf("a rule with one side needs a check")
		return
	}
	var equal, present []string
	for i, name := range sides {
		present = append(present, fmt.Sprintf("count(%s) > 0", name))
		if i > 0 {
			equal = append(equal, fmt.Sprintf("sum(%s.amount) == sum(%s.amount)", sides[0], name))
		}
	}
	for _, check := range [][2]string{{"amount", strings.Join(equal, " && ")}, {"present", strings.Join(present, " && ")}} {
		if err := r.Checks.AddCheck(check[0], check[1]); err != nil {
			cursor.Descend("sides").Errorf("a side's name cannot be used in a check: %v", err)
		}
	}
}

func (t *Topology) validateSide(cursor Cursor, s *Side, lookups map[string]int) {
	s.SourceName = cmp.Or(s.SourceName, s.Name)
	s.Source = ResolveReference(cursor.Descend("source"), "source", t.Sources, s.SourceName)
	if s.Source == nil {
		return
	}
	s.Source.Sides = append(s.Source.Sides, s)
	s.IsTrigger = len(s.Rule.Trigger) == 0 || slices.Contains(s.Rule.Trigger, s.Name)
	if !s.Key.IsSet() {
		cursor.Errorf("key is missing, such as key: row.order_no")
	}
	s.Filter.Compile(expr.Options{AllowsOld: s.IsPerChange()})
	mapping := expr.Options{AllowsOld: s.IsPerChange(), LookupArities: lookups}
	s.Key.Compile(mapping)
	s.Projection.Merge(s.Key.GetUses())
	for _, field := range s.Map {
		field.Compile(mapping)
		s.Projection.Merge(field.GetUses())
	}
	if !s.Source.HasBeforeImage() && (s.Projection.ReadsOld || s.Filter.GetUses().ReadsOld) {
		cursor.Errorf("old is not known for source %s: a plain JSON record has no before image", s.Source.Name)
	}
	for _, name := range slices.Concat(s.GetCheckFields().Required, s.GetCheckFields().Optional) {
		if Find(s.Map, name) == nil {
			s.CopiedColumns = append(s.CopiedColumns, name)
		}
	}
	s.Projection.Merge(expr.Usage{Columns: s.CopiedColumns})
	purge := s.Source.Purge.GetUses()
	s.Projection.Merge(expr.Usage{Columns: purge.Columns, ReadsAllColumns: purge.ReadsAllColumns})
	s.lookups = s.findCalledLookups(t.Lookups)
	db := Find(t.Databases, s.Source.Database)
	isQueryable := db != nil && len(db.URL) > 0 && !s.IsPerChange()
	s.CanSnapshot = isQueryable && !s.Source.StartsNow()
	readsMeta := s.Projection.ReadsMeta || s.Filter.GetUses().ReadsMeta // A re-read cannot reproduce a change's meta.
	s.CanReread = isQueryable && s.Key.Program != nil && s.Key.PlainColumns != nil && !readsMeta
}
