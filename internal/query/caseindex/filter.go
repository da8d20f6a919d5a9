package caseindex

import (
	"fmt"
	"maps"
	"math"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/suggest"
)

// Filter selects cases. The zero value selects all open and acknowledged cases.
type Filter struct {
	States                    []string
	Rule, Team, Key, Assignee string
	// OpenedBefore and OpenedAfter are inclusive bounds.
	OpenedBefore, OpenedAfter time.Time
	// MinAmount and MaxAmount are inclusive bounds on the absolute difference.
	MinAmount, MaxAmount *decimal.Number
	// Shadow, if not nil, must equal event.Case.Shadow.
	Shadow *bool
}

// FilterKeys has the help text of each key that ParseFilter accepts. The keys are API parameters and CLI flags.
var FilterKeys = map[string]string{
	"rule":       "the rule's name",
	"team":       "the team's name",
	"key":        "the key, as text",
	"assignee":   "the assignee's name",
	"state":      "all, or a comma-separated list of open, acknowledged, resolved, accepted (default: open,acknowledged)",
	"shadow":     "true selects the cases of shadow rules, false those of other rules, all selects both",
	"older-than": "minimum age, such as 2h or 7d",
	"newer-than": "maximum age",
	"min-amount": "minimum absolute difference",
	"max-amount": "maximum absolute difference",
}

// ParseFilter rejects unknown keys and empty values, because ignoring one would apply a bulk action to more cases.
// Ages are relative to now.
func ParseFilter(query url.Values, now time.Time) (filter Filter, err error) {
	for _, key := range slices.Sorted(maps.Keys(query)) {
		if len(query[key]) != 1 || query.Get(key) == "" {
			return filter, apierror.NewInvalid("%s: needs exactly one value", key)
		}
		if err := filter.setField(key, query.Get(key), now); err != nil {
			return filter, apierror.NewInvalid("%s: %w", key, err)
		}
	}
	return filter, nil
}

func (f *Filter) setField(key, value string, now time.Time) (err error) {
	parseAge := func() (time.Time, error) {
		var age config.Duration
		err := age.UnmarshalText([]byte(value))
		return now.Add(-age.Duration), err
	}
	switch key {
	case "rule":
		f.Rule = value
	case "team":
		f.Team = value
	case "key":
		f.Key = value
	case "assignee":
		f.Assignee = value
	case "older-than":
		f.OpenedBefore, err = parseAge()
	case "newer-than":
		f.OpenedAfter, err = parseAge()
	case "min-amount":
		f.MinAmount = new(decimal.Number)
		*f.MinAmount, err = ParseAmount(value)
	case "max-amount":
		f.MaxAmount = new(decimal.Number)
		*f.MaxAmount, err = ParseAmount(value)
	case "shadow":
		if value != "true" && value != "false" && value != "all" {
			return fmt.Errorf("%q is not true, false or all", value)
		}
		if value != "all" {
			f.Shadow = new(value == "true")
		}
	case "state":
		f.States = event.CaseStates
		if value != "all" {
			f.States = strings.Split(value, ",")
		}
		for _, state := range f.States {
			if !slices.Contains(event.CaseStates, state) {
				return fmt.Errorf("%q is not all or one of %s", state, strings.Join(event.CaseStates, ", "))
			}
		}
	default:
		return fmt.Errorf("there is no such filter%s", suggest.FormatHint(key, slices.Sorted(maps.Keys(FilterKeys))))
	}
	return err
}

var groupedAmountPattern = regexp.MustCompile(`^-?[1-9]\d{0,2}(,\d{3})+(\.\d+)?$`)

// ParseAmount parses a decimal number that may have commas as thousands separators, as the console displays it.
// It rejects any other comma, which could be a decimal separator.
func ParseAmount(text string) (decimal.Number, error) {
	text = strings.ReplaceAll(text, "，", ",")
	if groupedAmountPattern.MatchString(text) {
		text = strings.ReplaceAll(text, ",", "")
	}
	if strings.Contains(text, ",") {
		return decimal.Number{}, fmt.Errorf("%q is not a number; a comma separates thousands, as in 1,234.50", text)
	}
	return decimal.Parse(text)
}

// predicate is a Filter with its defaults applied and its times converted to the representation of entry.
type predicate struct {
	Filter
	minOpenedMicros, maxOpenedMicros int64
}

func newPredicate(filter Filter) *predicate {
	p := &predicate{filter, math.MinInt64, math.MaxInt64}
	if !filter.OpenedBefore.IsZero() {
		p.maxOpenedMicros = filter.OpenedBefore.UnixMicro()
	}
	if !filter.OpenedAfter.IsZero() {
		p.minOpenedMicros = filter.OpenedAfter.UnixMicro()
	}
	if filter.States == nil {
		p.States = []string{event.CaseOpen, event.CaseAcknowledged}
	}
	return p
}

func (p *predicate) matches(e *entry) bool {
	isUnsetOrEqual := func(expected, actual string) bool { return expected == "" || expected == actual }
	return e.caseClass != nil && isUnsetOrEqual(p.Rule, e.rule) && isUnsetOrEqual(p.Team, e.team) &&
		e.openedMicros <= p.maxOpenedMicros && e.openedMicros >= p.minOpenedMicros &&
		(p.Shadow == nil || *p.Shadow == e.shadow) &&
		(p.MinAmount == nil || e.amount.Cmp(*p.MinAmount) >= 0) &&
		(p.MaxAmount == nil || e.amount.Cmp(*p.MaxAmount) <= 0) &&
		(p.Assignee == "" || e.actionLog != nil && e.actionLog.assignee == p.Assignee) &&
		isUnsetOrEqual(p.Key, e.key) && slices.Contains(p.States, e.status.GetState())
}

// scanEntries visits the entries that match filter, in insertion order or in its reverse.
func (x *Index) scanEntries(filter Filter, reverse bool, visit func(*entry)) {
	predicate := newPredicate(filter)
	mapIndex := func(index, length int) int {
		if reverse {
			return length - 1 - index
		}
		return index
	}
	for i := range x.blocks {
		block := x.blocks[mapIndex(i, len(x.blocks))]
		for j := range block {
			if e := &block[mapIndex(j, len(block))]; predicate.matches(e) {
				visit(e)
			}
		}
	}
}
