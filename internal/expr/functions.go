package expr

import (
	"slices"
	"strings"
	"time"

	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/traits"

	"tallygate/internal/codec"
	"tallygate/internal/decimal"
)

// unaryFunctions has Tallygate's functions, and replacements for those of CEL that convert to float or reject a
// decimal.
var unaryFunctions = map[string]func(Value) Value{
	operators.Negate: negateValue,
	"abs":            getAbsoluteValue,
	"dec":            toDecimal,
	"double":         toDecimal,
	"int":            toInt,
	"uint":           toInt,
	"string":         toString,
	"timestamp":      toTimestamp,
	"json":           parseJSON,
	"count":          countItems,
	"sum":            newListAggregator(aggregateSum),
	"min":            newListAggregator(aggregateMin),
	"max":            newListAggregator(aggregateMax),
	"set":            newListAggregator(aggregateSet),
}

func newTypeError(expected string, v Value) Value {
	return types.NewErr("expected %s, not %s", expected, DescribeValue(v))
}

func negateValue(v Value) Value {
	if d, ok := v.(types.Duration); ok {
		return d.Negate()
	}
	if n, ok := AsNumber(v); ok {
		return FromNumber(n.Neg())
	}
	return newTypeError("a number", v)
}

func getAbsoluteValue(v Value) Value {
	if d, ok := v.(types.Duration); ok {
		return types.Duration{Duration: d.Abs()}
	}
	if n, ok := AsNumber(v); ok {
		return FromNumber(n.Abs())
	}
	return newTypeError("a number", v)
}

func roundNumber(v, scaleValue Value) Value {
	n, isNumber := AsNumber(v)
	scale, isInteger := asInteger(scaleValue)
	if !isNumber || !isInteger {
		return types.NewErr("round() expects a number and an integer scale, not %s and %s",
			DescribeValue(v), DescribeValue(scaleValue))
	}
	return toNumberOrError(n.Round(scale))
}

func toDecimal(v Value) Value {
	if text, ok := v.(types.String); ok {
		return toNumberOrError(decimal.Parse(strings.TrimSpace(string(text))))
	}
	if _, ok := AsNumber(v); ok {
		return v
	}
	return newTypeError("a number or its text", v)
}

func toInt(v Value) Value {
	if t, ok := v.(types.Timestamp); ok {
		return types.Int(t.Unix())
	}
	v = toDecimal(v)
	n, ok := AsNumber(v)
	if !ok {
		return v
	}
	fraction, _ := n.Mod(decimal.FromInt(1))
	return FromNumber(n.Sub(fraction).TrimZeros())
}

func toString(v Value) Value {
	if d, ok := v.(decimalValue); ok {
		return types.String(d.String())
	}
	if _, ok := v.(types.Null); ok {
		return newTypeError("a value", v)
	}
	return v.ConvertToType(types.StringType)
}

var timeLayouts = []string{
	time.RFC3339, time.DateTime, "2006-01-02T15:04:05", "2006-01-02 15:04:05Z07:00", time.DateOnly,
}

// ParseTime parses RFC 3339, and MySQL's DATETIME and DATE, which it interprets as UTC.
func ParseTime(text string) (time.Time, bool) {
	for _, layout := range timeLayouts {
		if t, err := time.Parse(layout, text); err == nil {
			return t, true
		}
	}
	return time.Time{}, false
}

func toTimestamp(v Value) Value {
	text, ok := v.(types.String)
	if !ok {
		return v.ConvertToType(types.TimestampType)
	}
	if t, ok := ParseTime(string(text)); ok {
		return types.Timestamp{Time: t}
	}
	return newTypeError("a time such as 2026-01-31T08:00:00Z", v)
}

// parseJSON returns any value other than a string unchanged, since a JSON column may already be decoded.
func parseJSON(v Value) Value {
	text, ok := v.(types.String)
	if !ok {
		return v
	}
	parsed, err := codec.ParseJSON([]byte(text))
	if err != nil {
		return newTypeError("JSON", v)
	}
	return FromDecoded(parsed)
}

func countItems(v Value) Value {
	if list, ok := v.(traits.Lister); ok {
		return list.Size()
	}
	return newTypeError("a list", v)
}

// newListAggregator returns a function that aggregates a materialized list.
func newListAggregator(kind aggregateKind) func(Value) Value {
	return func(v Value) Value {
		items, ok := asList(v)
		if !ok {
			return newTypeError("a list", v)
		}
		var result accumulator
		for _, item := range items {
			if err := result.addValue(kind, item, 1); err != nil {
				return err
			}
		}
		return result.getResult(kind)
	}
}

// removeDuplicates keeps the first of equal items. CEL's version would distinguish 10 from 10.00.
func removeDuplicates(v Value) Value {
	items, ok := asList(v)
	if !ok {
		return newTypeError("a list", v)
	}
	var seen accumulator
	return newList(slices.DeleteFunc(items, func(item Value) bool { return seen.addMember(item, 1) > 1 }))
}
