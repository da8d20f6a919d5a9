package cdc

import (
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"math/big"
	"strconv"
	"strings"
	"time"

	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/decimal"
)

// converter returns a non-null member of a row image in the representation of native capture. An absent result
// defers to the column's declared type. An error must not quote the value, because viewers can read dead letters.
type converter func(column codec.Value) (codec.Value, error)

// convertImage applies convert, which may be nil, and the source's declared column types to a row image. It returns
// image itself if no column is converted.
func (e *emitter) convertImage(image codec.Value, convert converter) (codec.Value, error) {
	var result codec.Value
	for column := range image.Members() {
		converted, err := e.convertColumn(column, convert)
		if err != nil {
			return result, fmt.Errorf("column %s: %w", column.Name(), err)
		}
		if converted.Exists() && !result.Exists() {
			result = e.images.BeginContainer(nil, codec.Object)
			for earlier := range image.Members() {
				if earlier == column {
					break
				}
				e.images.AddCopy(earlier.Name(), earlier)
			}
		}
		if result.Exists() {
			e.images.AddCopy(column.Name(), cmp.Or(converted, column))
		}
	}
	if !result.Exists() {
		return image, nil
	}
	e.images.EndContainer(result)
	return result, nil
}

func (e *emitter) convertColumn(column codec.Value, convert converter) (converted codec.Value, err error) {
	if column.Kind() == codec.Null {
		return converted, nil
	}
	if convert != nil {
		if converted, err = convert(column); converted.Exists() || err != nil {
			return converted, err
		}
	}
	declared := config.Find(e.source.Columns, string(column.Name()))
	if declared == nil {
		return converted, nil
	}
	if scale, isEncoded := strings.CutPrefix(declared.Type, "decimal("); isEncoded {
		return e.decodeConnectDecimal(column, strings.TrimSuffix(scale, ")"))
	}
	if declared.Type != "int" && declared.Type != "decimal" {
		return e.formatTemporal(declared.Type, column)
	}
	converted, err = e.parseNumber(column)
	if err != nil && e.source.Format == config.FormatDebezium {
		err = fmt.Errorf("%w; if Debezium encodes it, declare its scale, as in decimal(2)", err)
	}
	return converted, err
}

// buildBeforeImage overlays an update's after image with the previous values of the changed columns.
func (e *emitter) buildBeforeImage(after, previousValues codec.Value) codec.Value {
	if previousValues.Kind() != codec.Object {
		return codec.Value{}
	}
	before := e.images.BeginContainer(nil, codec.Object)
	for column := range after.Members() {
		e.images.AddCopy(column.Name(), cmp.Or(previousValues.Get(string(column.Name())), column))
	}
	for column := range previousValues.Members() {
		if !after.Get(string(column.Name())).Exists() {
			e.images.AddCopy(column.Name(), column)
		}
	}
	e.images.EndContainer(before)
	return before
}

func (e *emitter) newString(text string) codec.Value {
	return e.scalars.AddScalar(nil, codec.String, []byte(text))
}

func (e *emitter) newNumber(text string) codec.Value {
	if strings.Contains(text, ".") {
		return e.scalars.AddScalar(nil, codec.Decimal, []byte(text))
	}
	return e.scalars.AddScalar(nil, codec.Integer, []byte(text))
}

// parseNumber converts a string to a number, and returns any other value unchanged.
func (e *emitter) parseNumber(value codec.Value) (codec.Value, error) {
	if value.Kind() != codec.String {
		return value, nil
	}
	number, err := decimal.Parse(value.Bytes())
	if err != nil {
		return codec.Value{}, errors.New("the text is not a number")
	}
	return e.newNumber(number.String()), nil
}

// decodeConnectDecimal decodes Kafka Connect's Decimal: the unscaled two's complement integer, in base64.
func (e *emitter) decodeConnectDecimal(value codec.Value, scale string) (codec.Value, error) {
	if value.Kind().IsNumber() { // The converter has decimal.format=NUMERIC.
		return value, nil
	}
	data, err := base64.StdEncoding.AppendDecode(nil, value.Bytes())
	if err != nil || len(data) == 0 || len(data) > decimal.MaxDigits {
		return codec.Value{}, errors.New(
			"the value is not an encoded decimal; if it is plain text, declare it as decimal, with no scale")
	}
	unscaled := new(big.Int).SetBytes(data)
	if data[0] >= 0x80 {
		unscaled.Sub(unscaled, new(big.Int).Lsh(big.NewInt(1), uint(8*len(data))))
	}
	number, err := decimal.Parse(unscaled.String() + "e-" + scale)
	return e.newNumber(number.String()), err
}

// formatTemporal formats a date or time as MySQL prints it, without trailing zeros in the fraction. The result is
// absent if columnType is not temporal, or if a timestamp is not in RFC 3339.
func (e *emitter) formatTemporal(columnType string, value codec.Value) (codec.Value, error) {
	const layout = time.DateTime + ".999999"
	if columnType == "timestamp" {
		if t, err := time.Parse(time.RFC3339, value.String()); err == nil {
			return e.newString(t.UTC().Format(layout)), nil
		}
	}
	if !strings.HasPrefix(columnType, "date") && columnType != "time(us)" {
		return codec.Value{}, nil
	}
	unitCount, err := strconv.ParseInt(string(value.OfKind(codec.Integer).Text()), 10, 64)
	if err != nil {
		return codec.Value{}, fmt.Errorf("a %s must be an integer", columnType)
	}
	switch columnType {
	case "date":
		return e.newString(time.Unix(unitCount*24*60*60, 0).UTC().Format(time.DateOnly)), nil
	case "datetime(ms)":
		return e.newString(time.UnixMilli(unitCount).UTC().Format(layout)), nil
	case "datetime(us)":
		return e.newString(time.UnixMicro(unitCount).UTC().Format(layout)), nil
	}
	sign := ""
	if unitCount < 0 {
		sign, unitCount = "-", -unitCount
	}
	hours, remainder := unitCount/time.Hour.Microseconds(), time.UnixMicro(unitCount).UTC().Format("04:05.999999")
	return e.newString(fmt.Sprintf("%s%02d:%s", sign, hours, remainder)), nil
}
