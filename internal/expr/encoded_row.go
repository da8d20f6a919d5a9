package expr

import (
	"encoding/binary"
	"encoding/json"
	"time"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/traits"

	"tallygate/internal/codec"
	"tallygate/internal/decimal"
	"tallygate/internal/varint"
)

// EncodedRow is the binary form of a Row: pairs of a length-prefixed name and value. A value is a tag byte and a
// payload. Names are included so that a stored row remains readable after its rule is edited. The formats that embed
// an EncodedRow carry its format version.
type EncodedRow []byte

const (
	tagNull      = 'n'
	tagTrue      = 't'
	tagFalse     = 'f'
	tagNumber    = '#' // decimal text
	tagString    = '"'
	tagBytes     = 'b'
	tagTimestamp = '@' // varint seconds, uvarint nanoseconds
	tagDuration  = 'd' // varint nanoseconds
	tagList      = '[' // length-prefixed values
	tagObject    = '{' // EncodedRow
	tagError     = '!' // the error message of an unknown value
)

func (e EncodedRow) AppendField(name string, v Value) EncodedRow {
	return appendValue(varint.AppendBytes(e, name), v)
}

// CopyField appends the named field of row, if it exists. Strings and numbers are copied without conversion.
func (e EncodedRow) CopyField(row Row, name string) (_ EncodedRow, found bool) {
	if tag, payload := getEncodedField(row, name); tag != 0 {
		dst := binary.AppendUvarint(varint.AppendBytes(e, name), uint64(1+len(payload)))
		return append(append(dst, tag), payload...), true
	}
	if v := row.GetField(name); v != nil {
		return e.AppendField(name, v), true
	}
	return e, false
}

// getEncodedField returns the encoding of a field if that needs no conversion. Otherwise tag is 0.
func getEncodedField(row Row, name string) (tag byte, payload []byte) {
	switch row := row.(type) {
	case *EncodedRow:
		if encoded := row.findValue(name); len(encoded) > 0 {
			return encoded[0], encoded[1:]
		}
	case *DecodedRow:
		switch v := row.object.Get(name); v.Kind() {
		case codec.String:
			return tagString, v.Text()
		case codec.Integer, codec.Decimal:
			return tagNumber, v.Text()
		}
	}
	return 0, nil
}

func (e EncodedRow) findValue(name string) []byte {
	for r := varint.NewReader(e); r.HasMore(); {
		key, value := r.ReadBytes(), r.ReadBytes()
		if string(key) == name {
			return value
		}
	}
	return nil
}

func (e *EncodedRow) GetField(name string) Value {
	if encoded := e.findValue(name); encoded != nil {
		return decodeValue(encoded)
	}
	return nil
}

// GetNumber returns the named field if it is a number, without allocating.
func (e EncodedRow) GetNumber(name string) (decimal.Number, bool) {
	encoded := e.findValue(name)
	if len(encoded) == 0 || encoded[0] != tagNumber {
		return decimal.Number{}, false
	}
	n, err := decimal.Parse(encoded[1:])
	return n, err == nil
}

func (e *EncodedRow) ListFieldNames() (names []string) {
	for r := varint.NewReader(*e); r.HasMore(); r.ReadBytes() {
		names = append(names, string(r.ReadBytes()))
	}
	return names
}

// MarshalJSON writes the row as a JSON object with exact numbers.
func (e EncodedRow) MarshalJSON() ([]byte, error) { return json.Marshal(ToNative(object{&e})) }

// appendValue appends the length-prefixed encoding of v.
func appendValue(dst []byte, v Value) []byte {
	dst, start := varint.BeginLengthPrefix(dst)
	switch v := v.(type) {
	case types.String:
		dst = append(append(dst, tagString), v...)
	case types.Int, decimalValue:
		n, _ := AsNumber(v)
		dst = n.Append(append(dst, tagNumber))
	case types.Null:
		dst = append(dst, tagNull)
	case types.Bool:
		if v {
			dst = append(dst, tagTrue)
		} else {
			dst = append(dst, tagFalse)
		}
	case types.Bytes:
		dst = append(append(dst, tagBytes), v...)
	case types.Timestamp:
		dst = binary.AppendUvarint(binary.AppendVarint(append(dst, tagTimestamp), v.Unix()), uint64(v.Nanosecond()))
	case types.Duration:
		dst = binary.AppendVarint(append(dst, tagDuration), int64(v.Duration))
	case *types.Err:
		dst = append(append(dst, tagError), v.Error()...)
	case traits.Lister:
		dst = append(dst, tagList)
		for _, item := range listElements(v) {
			dst = appendValue(dst, item)
		}
	case traits.Mapper:
		dst = append(dst, tagObject)
		for _, key := range sortByText(listElements(v)) {
			dst = EncodedRow(dst).AppendField(FormatValue(key), v.Get(key))
		}
	default:
		dst = append(append(dst, tagString), FormatValue(v)...)
	}
	return varint.EndLengthPrefix(dst, start)
}

// decodeValue is the inverse of appendValue. encoded excludes the length prefix.
func decodeValue(encoded []byte) Value {
	r := varint.NewReader(encoded)
	tag := r.ReadUint8()
	switch tag {
	case tagString:
		return types.String(r.GetRemaining())
	case tagNumber:
		return toNumberOrError(decimal.Parse(r.GetRemaining()))
	case tagNull:
		return types.NullValue
	case tagTrue, tagFalse:
		return types.Bool(tag == tagTrue)
	case tagBytes:
		return types.Bytes(r.GetRemaining())
	case tagTimestamp:
		return types.Timestamp{Time: time.Unix(r.ReadVarint(), int64(r.ReadUvarint())).UTC()}
	case tagDuration:
		return types.Duration{Duration: time.Duration(r.ReadVarint())}
	case tagError:
		return types.NewErr("%s", r.GetRemaining())
	case tagList:
		var items []Value
		for r.HasMore() {
			items = append(items, decodeValue(r.ReadBytes()))
		}
		return newList(items)
	case tagObject:
		fields := EncodedRow(r.GetRemaining())
		return object{&fields}
	}
	return types.NewErr("a stored value is corrupt: it has the unknown tag %q", tag)
}
