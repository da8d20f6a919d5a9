package expr

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"cel.dev/cel-go/common/types"
	"github.com/cespare/xxhash/v2"

	"tallygate/internal/decimal"
)

// Checks are the compiled checks of one rule. They share one AggregateState per key.
type Checks struct {
	Items []Check
	// SideFields has the fields that the checks read, by side index.
	SideFields []FieldUsage

	sides      []string
	aggregates []aggregate
	// unattributedFields are read from values whose side is unknown, such as loop variables.
	unattributedFields []string
	fingerprint        uint64
}

type Check struct {
	Name string
	*Program
}

// FieldUsage lists the fields of one side that checks read.
type FieldUsage struct {
	// Required fields are read as side.field, so every row must have them. Summed fields must also be numbers.
	Required, Summed []string
	// Optional fields may be read from individual rows.
	Optional []string

	readsRows bool
}

func NewChecks(sides []string) *Checks {
	return &Checks{sides: sides, SideFields: make([]FieldUsage, len(sides))}
}

// AddCheck compiles a check. Its errors are of type *CompileError.
func (c *Checks) AddCheck(name, source string) error {
	program, err := compileProgram(source, &rewriter{variables: c.sides, checks: c, sides: c.sides})
	if err != nil {
		return err
	}
	c.Items = append(c.Items, Check{name, program})
	c.fingerprint = xxhash.Sum64String(fmt.Sprint(c.fingerprint, strings.Join(c.sides, ","), source))
	for i := range c.SideFields {
		usage := &c.SideFields[i]
		if usage.readsRows {
			usage.Optional = slices.DeleteFunc(slices.Clone(c.unattributedFields), func(name string) bool {
				return slices.Contains(usage.Required, name)
			})
		}
	}
	return nil
}

// EvalAll evaluates the checks on the scope's key. A false check takes precedence over an evaluation error, so err is
// set only if there is no verdict.
func (c *Checks) EvalAll(s *Scope) (areAllTrue bool, err error) {
	for _, check := range c.Items {
		switch isTrue, cause := check.EvalBool(s); {
		case cause != nil && !errors.Is(cause, ErrNoRow):
			err = fmt.Errorf("check %s: %w", check.Name, cause)
		case !isTrue:
			return false, nil
		}
	}
	return err == nil, err
}

type Failure struct {
	Name       string `json:"name"`
	Expression string `json:"expression"`
	// Left and Right are the operands of the comparison that failed; numbers are decimal text.
	Left  json.RawMessage `json:"left,omitempty"`
	Right json.RawMessage `json:"right,omitempty"`
	// Difference is Left minus Right, if both are amounts.
	Difference *decimal.Number `json:"difference,omitempty"`
	Error      string          `json:"error,omitempty"`
}

// ListFailures describes each check that is not true for the scope's key.
func (c *Checks) ListFailures(s *Scope) (failures []Failure) {
	for _, check := range c.Items {
		s.lastComparison = comparison{}
		isTrue, err := check.EvalBool(s)
		if isTrue {
			continue
		}
		failure := Failure{Name: check.Name, Expression: check.Source}
		if err != nil {
			failure.Error = err.Error()
		} else if last := s.lastComparison; last.node != nil {
			failure.Left, failure.Right = formatOperand(last.left), formatOperand(last.right)
			if x, y, ok := asNumbers(last.left, last.right); ok && !last.node.isRowCount {
				if !last.node.isTolerance {
					x = x.Sub(y)
				}
				failure.Difference = &x
			}
		}
		failures = append(failures, failure)
	}
	return failures
}

// These limits bound the size of a case whose operand is a long list or string.
const (
	maxOperandItems = 20
	maxOperandBytes = 4096
)

func formatOperand(v Value) json.RawMessage {
	if n, ok := AsNumber(v); ok {
		v = types.String(n.String())
	}
	if items, ok := asList(v); ok && len(items) > maxOperandItems {
		v = newList(items[:maxOperandItems])
	}
	text, _ := json.Marshal(ToNative(v)) // ToNative returns only types that JSON can represent.
	if len(text) > maxOperandBytes {
		text, _ = json.Marshal(DescribeValue(v))
	}
	return text
}
