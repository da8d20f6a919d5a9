package expr

import (
	"maps"
	"reflect"
	"slices"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/ref"
	"cel.dev/cel-go/common/types/traits"

	"tallygate/internal/codec"
	"tallygate/internal/decimal"
)

// Row is a set of named values, which are converted when an expression reads them.
type Row interface {
	// GetField returns nil if the row has no such field.
	GetField(name string) Value
	ListFieldNames() []string
}

// MapRow is a Row of values that are already converted.
type MapRow map[string]Value

func (m MapRow) GetField(name string) Value { return m[name] }
func (m MapRow) ListFieldNames() []string   { return slices.Sorted(maps.Keys(m)) }

// FromRow returns a Row as a Value; a nil Row is null.
func FromRow(r Row) Value {
	if r == nil {
		return types.NullValue
	}
	return object{r}
}

// object adapts a Row to a CEL map. Selecting a field converts only that field.
type object struct{ Row }

func (o object) toMap() traits.Mapper {
	fields := map[Value]Value{}
	for _, name := range o.ListFieldNames() {
		fields[types.String(name)] = o.GetField(name)
	}
	return types.NewRefValMap(types.DefaultTypeAdapter, fields)
}

func (o object) Find(key Value) (Value, bool) {
	name, ok := key.(types.String)
	if !ok {
		return nil, false
	}
	v := o.GetField(string(name))
	return v, v != nil
}

func (o object) Iterator() traits.Iterator {
	return types.NewStringList(types.DefaultTypeAdapter, o.ListFieldNames()).Iterator()
}

func (object) Type() ref.Type                                { return types.MapType }
func (o object) Get(key Value) Value                         { return evalIndex(o, key) }
func (o object) Contains(key Value) Value                    { return evalIn(key, o) }
func (o object) Equal(other Value) Value                     { return evalEqual(o, other) }
func (o object) Size() Value                                 { return types.Int(len(o.ListFieldNames())) }
func (o object) Value() any                                  { return o.toMap().Value() }
func (o object) ConvertToType(t ref.Type) Value              { return o.toMap().ConvertToType(t) }
func (o object) ConvertToNative(t reflect.Type) (any, error) { return o.toMap().ConvertToNative(t) }

// maxUncachedReads is how many fields a DecodedRow converts one at a time before it caches them all. Without the
// cache, an expression that reads a field in each iteration over a large record would take quadratic time.
const maxUncachedReads = 64

// DecodedRow adapts a decoded object to Row. It is valid for as long as the object is.
type DecodedRow struct {
	object    codec.Value
	readCount int
	cache     MapRow
}

// NewDecodedRow returns object as a Row, or nil if it is not of kind codec.Object.
func NewDecodedRow(object codec.Value) Row { return new(DecodedRow).Reset(object) }

// Reset is NewDecodedRow without the allocation: it reuses r.
func (r *DecodedRow) Reset(object codec.Value) Row {
	if object.Kind() != codec.Object {
		return nil
	}
	*r = DecodedRow{object: object}
	return r
}

func (r *DecodedRow) GetField(name string) Value {
	r.readCount++
	if r.readCount <= maxUncachedReads {
		return FromDecoded(r.object.Get(name))
	}
	if r.cache == nil {
		r.cache = MapRow{}
		for member := range r.object.Children() {
			r.cache[string(member.Name())] = FromDecoded(member)
		}
	}
	return r.cache[name]
}

func (r *DecodedRow) ListFieldNames() (names []string) {
	for member := range r.object.Children() {
		names = append(names, string(member.Name()))
	}
	return names
}

// FromDecoded converts a decoded value, keeping numbers exact. It returns nil for an absent value.
func FromDecoded(v codec.Value) Value {
	switch v.Kind() {
	case codec.Null:
		return types.NullValue
	case codec.Bool:
		return types.Bool(v.Bool())
	case codec.Integer, codec.Decimal:
		return toNumberOrError(decimal.Parse(v.Text()))
	case codec.String:
		return types.String(v.Text())
	case codec.List:
		items := make([]Value, 0, v.Len())
		for item := range v.Children() {
			items = append(items, FromDecoded(item))
		}
		return newList(items)
	case codec.Object:
		return object{NewDecodedRow(v)}
	}
	return nil
}
