package expr

import (
	"encoding/json"
	"errors"
	"fmt"

	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/common/types/traits"

	"tallygate/internal/decimal"
)

// MaxKeyBytes bounds the text of a key or a row id.
const MaxKeyBytes = 4096

// FormatKey returns the text of a key: that of a scalar, or a JSON list of the texts of a composite key's parts.
func FormatKey(v Value) (string, error) {
	var text string
	switch v := v.(type) {
	case types.Null:
		return "", errors.New("the value is null")
	case traits.Mapper:
		return "", errors.New("the value is an object; expected a scalar or a list of scalars")
	case traits.Lister:
		var parts []string
		for i, item := range listElements(v) {
			part, err := FormatKey(item)
			if err != nil {
				return "", fmt.Errorf("part %d: %w", i+1, err)
			}
			parts, text = append(parts, part), part
		}
		if len(parts) > 1 {
			list, _ := json.Marshal(parts)
			text = string(list)
		}
	default:
		text = FormatValue(v)
	}
	if text == "" {
		return "", errors.New("the value is empty")
	}
	if len(text) > MaxKeyBytes {
		return "", fmt.Errorf("the value is longer than %d bytes: it has %d", MaxKeyBytes, len(text))
	}
	return text, nil
}

// SplitKey is the inverse of FormatKey for a key of partCount parts.
func SplitKey(key string, partCount int) (parts []string, ok bool) {
	if partCount == 1 {
		return []string{key}, true
	}
	err := json.Unmarshal([]byte(key), &parts)
	return parts, err == nil && len(parts) == partCount
}

// AppendKey evaluates p, and appends the result as FormatKey formats it.
func (p *Program) AppendKey(dst []byte, s *Scope) ([]byte, error) {
	if len(p.PlainColumns) == 1 {
		key := appendColumnText(dst, s.Row, p.PlainColumns[0])
		if len(key) > len(dst) && len(key)-len(dst) <= MaxKeyBytes {
			return key, nil
		}
	}
	result, err := p.Eval(s)
	if err != nil {
		return dst, err
	}
	key, err := FormatKey(result)
	return append(dst, key...), err
}

// appendColumnText is the allocation-free path of FormatValue for a string or number column, which nearly every key
// and id is. It appends nothing for any other column.
func appendColumnText(dst []byte, row Row, name string) []byte {
	switch tag, payload := getEncodedField(row, name); tag {
	case tagString:
		return append(dst, payload...)
	case tagNumber:
		if n, err := decimal.Parse(payload); err == nil {
			return n.TrimZeros().Append(dst)
		}
	}
	return dst
}
