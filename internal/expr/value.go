package expr

import (
	"encoding/json"
	"fmt"
	"reflect"
	"strconv"
	"time"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"

	"tallygate/internal/decimal"
)

// Value is the result of an expression. A number is a CEL int if possible, so that CEL's functions accept it, and
// otherwise a decimal. There are no floats.
type Value = ref.Val

type decimalValue struct{ decimal.Number }

var decimalType = types.NewObjectType("decimal", traits.ComparerType)

func (decimalValue) Type() ref.Type { return decimalType }
func (d decimalValue) Value() any   { return d.Number }

func (d decimalValue) ConvertToNative(reflect.Type) (any, error) { return d.String(), nil }

func (d decimalValue) ConvertToType(t ref.Type) Value {
	if t == types.TypeType {
		return decimalType
	}
	return types.NewErr("cannot convert %s to %s", DescribeValue(d), t.TypeName())
}

func (d decimalValue) Equal(other Value) Value   { return evalEqual(d, other) }
func (d decimalValue) Compare(other Value) Value { return compareValues(d, other) }

func FromNumber(n decimal.Number) Value {
	if i, ok := n.AsInt64(); ok {
		return types.Int(i)
	}
	return decimalValue{n}
}

func toNumberOrError(n decimal.Number, err error) Value {
	if err != nil {
		return types.WrapErr(err)
	}
	return FromNumber(n)
}

func AsNumber(v Value) (decimal.Number, bool) {
	switch v := v.(type) {
	case types.Int:
		return decimal.FromInt(int64(v)), true
	case decimalValue:
		return v.Number, true
	}
	return decimal.Number{}, false
}

func newList(items []Value) Value { return types.NewRefValList(types.DefaultTypeAdapter, items) }

func listElements(v traits.Iterable) []Value {
	var items []Value
	for it := v.Iterator(); it.HasNext() == types.True; {
		items = append(items, it.Next())
	}
	return items
}

func asList(v Value) ([]Value, bool) {
	if list, ok := v.(traits.Lister); ok {
		return listElements(list), true
	}
	return nil, false
}

// ToNative converts v to a Go value for encoding/json. Numbers become int64 or json.Number.
func ToNative(v Value) any {
	switch v := v.(type) {
	case decimalValue:
		return json.Number(v.String())
	case types.Null:
		return nil
	case types.Timestamp:
		return v.UTC().Format(time.RFC3339Nano)
	case types.Duration:
		return v.String()
	case *types.Err:
		return v.Error()
	case traits.Lister:
		items := []any{}
		for _, item := range listElements(v) {
			items = append(items, ToNative(item))
		}
		return items
	case traits.Mapper:
		fields := map[string]any{}
		for _, key := range listElements(v) {
			fields[FormatValue(key)] = ToNative(v.Get(key))
		}
		return fields
	}
	return v.Value()
}

// FormatValue returns the canonical text by which keys are compared: 7, 7.0 and "7" have the same. Lists and objects
// are formatted as JSON.
func FormatValue(v Value) string {
	if text, ok := v.(types.String); ok {
		return string(text)
	}
	if n, ok := AsNumber(v); ok {
		return n.TrimZeros().String()
	}
	native := ToNative(v)
	if text, ok := native.(string); ok {
		return text
	}
	text, _ := json.Marshal(native) // ToNative returns only types that JSON can represent.
	return string(text)
}

// DescribeValue returns the type and value of v, for an error message.
func DescribeValue(v Value) string {
	switch v := v.(type) {
	case types.String:
		return fmt.Sprintf("the text %.60q", string(v))
	case types.Int, decimalValue:
		return fmt.Sprint("the number ", ToNative(v))
	case types.Null:
		return "null"
	case types.Bool:
		return strconv.FormatBool(bool(v))
	case traits.Lister:
		return "a list"
	case traits.Mapper:
		return "an object"
	case *types.Err:
		return fmt.Sprintf("an unreadable value (%s)", v)
	}
	return fmt.Sprintf("the %s %.60s", v.Type().TypeName(), FormatValue(v))
}
