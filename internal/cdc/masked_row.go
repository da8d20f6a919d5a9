package cdc

import (
	"bytes"
	"regexp"
	"slices"

	"cel.dev/cel-go/common/types"

	"tallygate/internal/change"
	"tallygate/internal/codec"
	"tallygate/internal/expr"
)

const (
	causeNoBeforeImage = "Debezium sent no before image; in PostgreSQL, the table needs REPLICA IDENTITY FULL"
	causePlaceholder   = "Debezium sent a placeholder; the table needs REPLICA IDENTITY FULL, " +
		"and the connector value.converter.schemas.enable = true"
	causeUnchangedTOAST = "Debezium leaves out a large value that did not change; the table needs REPLICA IDENTITY FULL"

	toastPlaceholder = "__debezium_unavailable_value"
)

// zeroValuePattern matches the JSON that Debezium writes for a missing value: null, or its column type's zero value.
var zeroValuePattern = regexp.MustCompile(`^(?:null|false|0(?:\.0*)?|\[\]|\{"scale":\d+,"value":"AA=="\}|` +
	`"(?:|0(?:\.0*)?|AA==|\{\}|(?:1970-01-01T?)?(?:00:00(?::00(?:\.0+)?)?Z?)?|0{8}(?:-0{4}){3}-0{12})")$`)

// maskedRow is a row image in which the capturer did not send the values of maskedColumns. Reading one is an error,
// so that no expression evaluates a placeholder as data.
type maskedRow struct {
	expr.Row
	maskedColumns []string
	cause         string
}

func maskColumns(row expr.Row, columns []string, cause string) expr.Row {
	if len(columns) == 0 {
		return row
	}
	return &maskedRow{row, columns, cause}
}

func (r *maskedRow) GetField(name string) expr.Value {
	if slices.Contains(r.maskedColumns, name) {
		return types.NewErr("the value of column %s is unknown: %s", name, r.cause)
	}
	return r.Row.GetField(name)
}

// maskNonKeyColumns returns a before image for an update that has none. The row is assumed to keep its id.
func (e *emitter) maskNonKeyColumns(after expr.Row, cause string) expr.Row {
	if after == nil {
		return nil
	}
	idUsage := e.source.RowID.GetUses()
	return maskColumns(after, slices.DeleteFunc(after.ListFieldNames(), func(name string) bool {
		return slices.Contains(e.keyColumns, name) || idUsage.ReadsAllColumns || slices.Contains(idUsage.Columns, name)
	}), cause)
}

// listPlaceholderColumns returns the columns of an unconverted PostgreSQL before image that may be placeholders.
//
// Without REPLICA IDENTITY FULL, each column outside the key holds null, zero or its default, and the record has no
// flag for that. Any other value therefore implies a complete image. In a delete without rowSchema that value may be
// a default, so the nulls and zeros are still returned. Updates rarely have placeholders and often have a zero
// balance, so an update's columns are returned only if one is an empty string.
func (p *debeziumParser) listPlaceholderColumns(op change.Op, before, rowSchema codec.Value) (columns []string) {
	keyColumns := p.keyColumns
	if len(keyColumns) == 0 {
		keyColumns = p.source.RowID.GetUses().Columns
	}
	hasOtherValue, hasEmptyString := false, false
	for column := range before.Members() {
		if slices.Contains(keyColumns, string(column.Name())) {
			continue
		}
		text, defaultValue := column.AppendJSON(nil), findFieldSchema(rowSchema, column.Name()).Get("default")
		if zeroValuePattern.Match(text) || bytes.Equal(text, defaultValue.AppendJSON(nil)) {
			columns, hasEmptyString = append(columns, string(column.Name())), hasEmptyString || string(text) == `""`
		} else {
			hasOtherValue = true
		}
	}
	isDelete := op == change.Delete
	if isDelete && hasOtherValue && rowSchema.Get("fields").Exists() || !isDelete && (hasOtherValue || !hasEmptyString) {
		return nil
	}
	return columns
}

// maskUnchangedTOAST masks the columns of row whose value in image is Debezium's placeholder for a TOAST value.
func maskUnchangedTOAST(row expr.Row, image codec.Value) expr.Row {
	var columns []string
	for column := range image.Members() {
		if string(column.Bytes()) == toastPlaceholder {
			columns = append(columns, string(column.Name()))
		}
	}
	return maskColumns(row, columns, causeUnchangedTOAST)
}
