package fileformat

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"time"

	"tallygate/internal/decimal"
	"tallygate/internal/expr"
	"tallygate/internal/varint"
)

var (
	// jsonNumberPattern rejects leading zeros, so that a code such as 007 remains a string.
	jsonNumberPattern = regexp.MustCompile(`^-?(0|[1-9]\d*)(\.\d+)?$`)
	// formattedNumberPattern matches an unsigned number with a decimal or grouping separator.
	formattedNumberPattern = regexp.MustCompile(`^(0|[1-9][\d'’ \x{a0}\x{202f}]*)([.,]\d+)+([eE][-+]?\d+)?$`)

	booleanLiterals = map[string]string{
		"true": "true", "t": "true", "yes": "true", "y": "true", "1": "true",
		"false": "false", "f": "false", "no": "false", "n": "false", "0": "false",
	}
	// dateLayouts excludes 01/02/2024 and 01-02-2024, in which the order of day and month is ambiguous.
	dateLayouts = []string{
		"2006-1-2", "2006/1/2", "2006.1.2", "20060102", "2.1.2006", "2 Jan 2006", "2-Jan-2006", "2 January 2006",
		"Jan 2, 2006", "January 2, 2006",
	}
)

// cellConverter converts the text of one file's cells to JSON values.
type cellConverter struct {
	options Options
	numbers numberParser
}

func newCellConverter(options Options) cellConverter {
	c := cellConverter{options: options}
	if options.DecimalSeparator != "" {
		c.numbers = numberParser{separator: options.DecimalSeparator[0], separatorOrigin: "decimal_mark"}
	}
	return c
}

// appendCell appends text as a value of the type of column. If that type is inferred, formatted numbers are parsed
// only if isUsed, so that an unused column cannot cause an error.
func (c *cellConverter) appendCell(dst []byte, column, text string, isUsed bool) (_ []byte, err error) {
	columnType := c.options.ColumnTypes[column]
	isString, isNumber := columnType == "" || columnType == "string", columnType == "int" || columnType == "decimal"
	isInferred := columnType == "" && c.options.InfersTypes
	switch {
	case (text == "" || text == "NULL" || text == `\N`) && (c.options.InfersTypes || !isString):
		return append(dst, "null"...), nil
	case (isNumber || isInferred) && isPositiveJSONInteger(text): // the common case
		return append(dst, text...), nil
	case isInferred:
		dst, err = c.appendInferred(dst, text, isUsed)
	case isString:
		return varint.AppendJSONString(dst, text), nil
	case isNumber:
		var number string
		number, err = c.numbers.parseNumber(text, columnType == "int")
		if err == nil && columnType == "int" {
			return appendInteger(dst, column, number)
		}
		dst = append(dst, number...)
	case columnType == "bool":
		if literal, ok := booleanLiterals[strings.ToLower(text)]; ok {
			return append(dst, literal...), nil
		}
		err = errors.New("is not true or false")
	case columnType == "timestamp":
		if normalized, ok := normalizeTime(text); ok {
			return varint.AppendJSONString(dst, normalized), nil
		}
		err = errors.New("is not a time such as 2024-01-31, 31.01.2024, 31 Jan 2024, 2024-01-31 09:30:00 or " +
			"2024-01-31T09:30:00+08:00")
	default:
		dst, err = appendContainer(dst, text, columnType)
	}
	if err != nil {
		return nil, fmt.Errorf("column %s: %.80q %w", column, text, err)
	}
	return dst, nil
}

func isPositiveJSONInteger(text string) bool {
	return text[0] != '0' && len(text) <= decimal.MaxDigits && hasOnlyDigits(text)
}

func (c *cellConverter) appendInferred(dst []byte, text string, isUsed bool) ([]byte, error) {
	if isUsed && strings.ContainsAny(text, ".,") {
		if magnitude, _ := stripSign(text); formattedNumberPattern.MatchString(magnitude) {
			if number, err := c.numbers.parseNumber(text, false); !errors.Is(err, errNotNumber) {
				return append(dst, number...), err
			}
		}
	}
	if len(text) <= decimal.MaxDigits && jsonNumberPattern.MatchString(text) {
		return append(dst, text...), nil
	}
	return varint.AppendJSONString(dst, text), nil
}

// normalizeTime converts text to a layout that expr.ParseTime accepts.
func normalizeTime(text string) (_ string, ok bool) {
	if _, ok := expr.ParseTime(text); ok {
		return text, true
	}
	for _, dateLayout := range dateLayouts {
		if parsed, err := time.Parse(dateLayout, text); err == nil {
			return parsed.Format(time.DateOnly), true
		}
		for _, timeLayout := range []string{" 15:04:05", " 15:04"} {
			if parsed, err := time.Parse(dateLayout+timeLayout, text); err == nil {
				return parsed.Format(time.DateTime + ".999999999"), true
			}
		}
	}
	return "", false
}

// appendInteger accepts a JSON number whose fraction is zero.
func appendInteger(dst []byte, column, text string) ([]byte, error) {
	number, err := decimal.Parse(text)
	if trimmed := number.TrimZeros().String(); err == nil && !strings.Contains(trimmed, ".") {
		return append(dst, trimmed...), nil
	}
	return nil, fmt.Errorf("column %s: %.80q is not an integer", column, text)
}

// appendContainer compacts text, which must be JSON of columnType "list" or "object".
func appendContainer(dst []byte, text, columnType string) ([]byte, error) {
	output := bytes.NewBuffer(dst)
	if json.Compact(output, []byte(text)) != nil || text[0] != map[string]byte{"list": '[', "object": '{'}[columnType] {
		return nil, fmt.Errorf("is not a JSON %s", columnType)
	}
	return output.Bytes(), nil
}
