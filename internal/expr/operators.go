package expr

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/traits"

	"tallygate/internal/decimal"
	"tallygate/internal/suggest"
)

// ErrNoRow is returned if a check reads a row, the minimum or the maximum of an empty side. The check then counts as
// false, and not as an evaluation error.
var ErrNoRow = errors.New("there is no such row")

// comparisons replace CEL's, which return false and no error for operands of different types.
var comparisons = map[string]func(a, b Value) Value{
	operators.Equals: evalEqual,
	operators.NotEquals: func(a, b Value) Value {
		result := evalEqual(a, b)
		if isEqual, ok := result.(types.Bool); ok {
			return !isEqual
		}
		return result
	},
	operators.Less:          newOrderingOperator(func(order types.Int) bool { return order < 0 }),
	operators.LessEquals:    newOrderingOperator(func(order types.Int) bool { return order <= 0 }),
	operators.Greater:       newOrderingOperator(func(order types.Int) bool { return order > 0 }),
	operators.GreaterEquals: newOrderingOperator(func(order types.Int) bool { return order >= 0 }),
}

var binaryFunctions = map[string]func(a, b Value) Value{
	operators.Add:      addValues,
	operators.Subtract: subtractValues,
	operators.Multiply: newArithmeticOperator("multiply", decimal.Number.Mul),
	operators.Divide:   newArithmeticOperator("divide", decimal.Number.Div),
	operators.Modulo:   newArithmeticOperator("take the remainder of", decimal.Number.Mod),
	operators.In:       evalIn,
	operators.Index:    evalIndex,
	"round":            roundNumber,
}

func newOperandError(verb string, a, b Value) Value {
	return types.NewErr("cannot %s %s and %s", verb, DescribeValue(a), DescribeValue(b))
}

func asNumbers(a, b Value) (x, y decimal.Number, ok bool) {
	x, ok = AsNumber(a)
	if ok {
		y, ok = AsNumber(b)
	}
	return x, y, ok
}

func evalEqual(a, b Value) Value {
	if x, y, ok := asNumbers(a, b); ok {
		return types.Bool(x.Cmp(y) == 0)
	}
	_, isLeftNull := a.(types.Null)
	_, isRightNull := b.(types.Null)
	if isLeftNull || isRightNull {
		return types.Bool(isLeftNull && isRightNull)
	}
	if a.Type() != b.Type() {
		return newOperandError("compare", a, b)
	}
	switch a := a.(type) {
	case types.String:
	case traits.Lister:
		other := b.(traits.Lister)
		if a.Size() != other.Size() {
			return types.False
		}
		for i, item := range listElements(a) {
			if isEqual := evalEqual(item, other.Get(types.Int(i))); isEqual != types.True {
				return isEqual
			}
		}
		return types.True
	case traits.Mapper:
		other := b.(traits.Mapper)
		for _, key := range sortByText(listElements(a)) {
			otherValue, found := other.Find(key)
			if !found {
				return types.False
			}
			if isEqual := evalEqual(a.Get(key), otherValue); isEqual != types.True {
				return isEqual
			}
		}
		return types.Bool(a.Size() == other.Size())
	}
	return a.Equal(b)
}

// compareValues returns -1, 0, 1 or an error.
func compareValues(a, b Value) Value {
	if x, y, ok := asNumbers(a, b); ok {
		return types.Int(x.Cmp(y))
	}
	if comparer, ok := a.(traits.Comparer); ok && a.Type() == b.Type() {
		return comparer.Compare(b)
	}
	return newOperandError("compare", a, b)
}

func newOrderingOperator(acceptOrder func(order types.Int) bool) func(a, b Value) Value {
	return func(a, b Value) Value {
		result := compareValues(a, b)
		if order, ok := result.(types.Int); ok {
			return types.Bool(acceptOrder(order))
		}
		return result
	}
}

func sortByText(items []Value) []Value {
	slices.SortFunc(items, func(a, b Value) int { return strings.Compare(FormatValue(a), FormatValue(b)) })
	return items
}

// maxStringBytes limits string concatenation, which can double a length in each step.
const maxStringBytes = 16 << 20

func addValues(a, b Value) Value {
	if x, y, ok := asNumbers(a, b); ok {
		return FromNumber(x.Add(y))
	}
	if adder, ok := a.(traits.Adder); ok {
		sum := adder.Add(b)
		if text, ok := sum.(types.String); ok && len(text) > maxStringBytes {
			return types.NewErr("a concatenated string has %d bytes; the limit is %d", len(text), maxStringBytes)
		}
		if !types.IsError(sum) {
			return sum
		}
	}
	return newOperandError("add", a, b)
}

func subtractValues(a, b Value) Value {
	if x, y, ok := asNumbers(a, b); ok {
		return FromNumber(x.Sub(y))
	}
	if subtractor, ok := a.(traits.Subtractor); ok {
		if difference := subtractor.Subtract(b); !types.IsError(difference) {
			return difference
		}
	}
	return newOperandError("subtract", a, b)
}

func newArithmeticOperator(verb string, op func(x, y decimal.Number) (decimal.Number, error)) func(a, b Value) Value {
	return func(a, b Value) Value {
		x, y, ok := asNumbers(a, b)
		if !ok {
			return newOperandError(verb, a, b)
		}
		return toNumberOrError(op(x, y))
	}
}

// evalIn searches a list's items or a map's keys.
func evalIn(item, collection Value) Value {
	iterable, ok := collection.(traits.Iterable)
	if !ok {
		return types.NewErr("the operator in expects a list or a map, not %s", DescribeValue(collection))
	}
	var result Value = types.False
	for it := iterable.Iterator(); it.HasNext() == types.True; {
		if isEqual := evalEqual(item, it.Next()); isEqual == types.True {
			return isEqual
		} else if isEqual != types.False {
			result = isEqual
		}
	}
	return result
}

func asInteger(v Value) (int64, bool) {
	if n, ok := AsNumber(v); ok {
		return n.ToInt64()
	}
	return 0, false
}

func evalIndex(collection, key Value) Value {
	i, isInteger := asInteger(key)
	if isInteger {
		key = types.Int(i)
	}
	switch collection := collection.(type) {
	case traits.Mapper:
		if name, ok := key.(types.String); ok {
			return selectField(collection, string(name))
		}
		if v, found := collection.Find(key); found {
			return v
		}
		return types.NewErr("the map has no entry for %s", DescribeValue(key))
	case traits.Lister:
		if size := collection.Size().(types.Int); isInteger && i >= int64(size) {
			return types.NewErr("item %d of a list of %d: %w", i, size, ErrNoRow)
		}
		return collection.Get(key)
	}
	return types.NewErr("cannot index %s", DescribeValue(collection))
}

// selectField selects a field of an object, or of each object in a list.
func selectField(v Value, name string) Value {
	switch v := v.(type) {
	case object:
		return selectRowField(v.Row, name)
	case *types.Err:
		return v
	case traits.Mapper:
		if item, found := v.Find(types.String(name)); found {
			return item
		}
		return types.NewErr("the map has no entry for the text %.60q", name)
	case traits.Lister:
		items := listElements(v)
		for i, item := range items {
			items[i] = selectField(item, name)
			if types.IsError(items[i]) {
				return items[i]
			}
		}
		return newList(items)
	}
	return types.NewErr("cannot read the field %s of %s", name, DescribeValue(v))
}

func selectRowField(row Row, name string) Value {
	if row == nil {
		return selectField(types.NullValue, name)
	}
	if v := row.GetField(name); v != nil {
		return v
	}
	return types.WrapErr(NewMissingFieldError(row, name))
}

// NewMissingFieldError returns the error for a field that row lacks, with a suggestion or the existing names.
func NewMissingFieldError(row Row, name string) error {
	names := row.ListFieldNames()
	hint := suggest.FormatHint(name, names)
	if hint == "" && len(names) > 0 {
		hint = fmt.Sprintf(" (the row has %.300s)", strings.Join(names, ", "))
	}
	return fmt.Errorf("there is no field %.60s%s", name, hint)
}
