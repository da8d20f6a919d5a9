// Package metadata provides the variable meta of expressions, for both the gate and the sources.
package metadata

import (
	"maps"
	"slices"
	"time"

	"cel.dev/cel-go/common/types"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
)

// Row is an expr.Row of the metadata of a change or a record.
type Row struct {
	// Change is nil at the gate.
	Change *change.Change
	// Record and Topic are set only for a record of a user's topic.
	Record *recordbatch.Record
	Topic  string
}

func (r *Row) ListFieldNames() []string {
	switch {
	case r.Change == nil:
		return []string{"headers", "key", "time", "topic"}
	case r.Record == nil:
		return []string{"schema", "table", "op", "time"}
	}
	return []string{"schema", "table", "op", "time", "topic", "key", "headers"}
}

func (r *Row) GetField(name string) expr.Value {
	if r.Change != nil {
		switch name {
		case "schema":
			return types.String(r.Change.Schema)
		case "table":
			return types.String(r.Change.Table)
		case "op":
			return types.String(r.Change.Op.String())
		case "time":
			return types.Timestamp{Time: time.UnixMicro(r.Change.TimeMicros).UTC()}
		}
	}
	if r.Record != nil {
		switch name {
		case "time":
			return types.Timestamp{Time: time.UnixMilli(r.Record.TimeMillis).UTC()}
		case "topic":
			return types.String(r.Topic)
		case "key":
			return toStringOrNull(r.Record.Key)
		case "headers":
			return expr.FromRow((*headerRow)(r))
		}
	}
	return nil
}

// headerRow is meta.headers. For a repeated name it returns the last value, as Kafka's Java client does. A header
// whose value is null is null for a source. At the gate it is missing, so that has() agrees with the rule "required".
type headerRow Row

func (r *headerRow) GetField(name string) expr.Value {
	for _, header := range slices.Backward(r.Record.Headers) {
		if header.Key != name {
			continue
		}
		if header.Value == nil && r.Change == nil {
			return nil
		}
		return toStringOrNull(header.Value)
	}
	return nil
}

func (r *headerRow) ListFieldNames() []string {
	isPresent := map[string]bool{}
	for _, header := range r.Record.Headers {
		isPresent[header.Key] = header.Value != nil || r.Change != nil
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(isPresent)), func(name string) bool { return !isPresent[name] })
}

func toStringOrNull(text []byte) expr.Value {
	if text == nil {
		return types.NullValue
	}
	return types.String(text)
}
