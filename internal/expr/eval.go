package expr

import (
	"fmt"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/traits"
	"cel.dev/cel-go/interpreter"
)

// MaxSteps limits the loop steps of one evaluation. Without loops, cost is bounded by the expression's size.
const MaxSteps = 1_000_000

// Scope holds the inputs of an evaluation. Programs are shared, and each goroutine has its own Scope. The zero value
// is ready, and must not be copied after use.
type Scope struct {
	Row, Old, Meta Row
	// Lookup evaluates lookup.NAME(args).
	Lookup func(name string, args []Value) (Row, error)
	// Log, if set, receives log(label, value).
	Log func(label string, v Value)
	// Aggregates and Sides provide the aggregates and the rows of a check's key.
	Aggregates *AggregateState
	Sides      SideReader

	frame     interpreter.ExecutionFrame
	stepCount int
	// singleRow, if set, is the only row of every side while an aggregate evaluates it.
	singleRow *EncodedRow
	// lastComparison is the most recent comparison. If a check is false, it is the comparison that failed.
	lastComparison comparison
}

// SideReader reads the current rows of one key.
type SideReader interface {
	ListRows(side int) ([]EncodedRow, error)
}

type comparison struct {
	left, right Value
	node        *compareNode
}

// scopeName is not a valid identifier, so no expression can read it.
const scopeName = "@"

type activation Scope

func (a *activation) ResolveName(name string) (any, bool) { return (*Scope)(a), name == scopeName }
func (*activation) Parent() interpreter.Activation        { return nil }

func getScope(f *frame) *Scope {
	if a, ok := f.Scope().(*activation); ok {
		return (*Scope)(a)
	}
	s, _ := f.ResolveName(scopeName)
	return s.(*Scope)
}

// evalNode evaluates root. It converts a panic, from the step limit or from a library function, to an error value.
func (s *Scope) evalNode(root planNode) (result Value) {
	defer func() {
		if cause := recover(); cause != nil {
			result = types.NewErr("%v", cause)
		}
	}()
	s.frame.SetScope((*activation)(s))
	s.stepCount = 0
	return root.Exec(&s.frame)
}

// GetStepCount returns how many loop steps the last evaluation took.
func (s *Scope) GetStepCount() int { return s.stepCount }

func (s *Scope) evalOnSingleRow(row *EncodedRow, node planNode) Value {
	stepCount, last := s.stepCount, s.lastComparison
	s.singleRow = row
	result := s.evalNode(node)
	s.singleRow, s.stepCount, s.lastComparison = nil, stepCount, last
	return result
}

func (s *Scope) getSideRows(i int) Value {
	if s.singleRow != nil {
		return newList([]Value{object{s.singleRow}})
	}
	rows, err := s.Sides.ListRows(i)
	if err != nil {
		return types.WrapErr(err)
	}
	items := make([]Value, len(rows))
	for i := range rows {
		items[i] = object{&rows[i]}
	}
	return newList(items)
}

type (
	planNode = interpreter.InterpretableV2
	frame    = interpreter.ExecutionFrame
	// execFunc evaluates a custom node of CEL's execution plan.
	execFunc func(*frame) Value
	// nodeBuilder creates a custom node's execFunc from its planned arguments.
	nodeBuilder func(args []planNode) execFunc
)

type customNode struct {
	id   int64
	exec execFunc
}

func (n *customNode) ID() int64           { return n.id }
func (n *customNode) Exec(f *frame) Value { return n.exec(f) }

func (n *customNode) Eval(a interpreter.Activation) Value {
	var f frame
	f.SetScope(a)
	return n.exec(&f)
}

func buildLeaf(body func(*Scope) Value) nodeBuilder {
	return func([]planNode) execFunc { return func(f *frame) Value { return body(getScope(f)) } }
}

func buildConstant(v Value) nodeBuilder {
	return func([]planNode) execFunc { return func(*frame) Value { return v } }
}

func buildUnary(fn func(Value) Value) nodeBuilder {
	return func(args []planNode) execFunc {
		return func(f *frame) Value {
			v := args[0].Exec(f)
			if types.IsError(v) {
				return v
			}
			return fn(v)
		}
	}
}

func buildBinary(fn func(f *frame, a, b Value) Value) nodeBuilder {
	return func(args []planNode) execFunc {
		left, right := args[0], args[1]
		return func(f *frame) Value {
			a := left.Exec(f)
			if types.IsError(a) {
				return a
			}
			b := right.Exec(f)
			if types.IsError(b) {
				return b
			}
			return fn(f, a, b)
		}
	}
}

// compareNode is a comparison that records its operands in the scope, for ListFailures.
type compareNode struct {
	compare func(a, b Value) Value
	// isTolerance is set for abs(x - y) <= limit, where the difference is the left operand.
	isTolerance bool
	// isRowCount is set for a comparison of row counts, whose difference is not an amount.
	isRowCount bool
}

func (c *compareNode) evaluate(f *frame, a, b Value) Value {
	getScope(f).lastComparison = comparison{a, b, c}
	return c.compare(a, b)
}

func buildLoopStep(args []planNode) execFunc {
	return func(f *frame) Value {
		s := getScope(f)
		s.stepCount++
		if s.stepCount > MaxSteps {
			// CEL's && and || could absorb an error value, and the loop would continue.
			panic(fmt.Sprintf("the expression takes more than %d steps", MaxSteps))
		}
		return args[0].Exec(f)
	}
}

func buildHasField(name string) nodeBuilder {
	return buildUnary(func(v Value) Value {
		fields, ok := v.(traits.Mapper)
		if !ok {
			return types.False
		}
		_, found := fields.Find(types.String(name))
		return types.Bool(found)
	})
}

func logValue(f *frame, label, v Value) Value {
	if log := getScope(f).Log; log != nil {
		log(FormatValue(label), v)
	}
	return v
}

// buildLookup builds lookup.NAME(...). The node's one argument is the list of the call's arguments.
func buildLookup(name string) nodeBuilder {
	return func(args []planNode) execFunc {
		return func(f *frame) Value {
			list := args[0].Exec(f)
			values, ok := asList(list)
			if !ok {
				return list
			}
			row, err := getScope(f).Lookup(name, values)
			if err != nil {
				return types.WrapErr(err)
			}
			return FromRow(row)
		}
	}
}
