// Package redact removes the columns that no rule reads from responses to the roles viewer and member.
package redact

import (
	"encoding/json"
	"maps"
	"slices"
	"strings"

	"tallygate/internal/config"
	"tallygate/internal/expr"
)

// Columns is an allowlist of the top-level names that expressions select. An expression that reads an entire row adds
// none.
type Columns []string

func (c Columns) Contains(name string) bool { return slices.Contains(c, name) }

// ListSourceColumns returns the columns that a source's own expressions and all its sides read.
func ListSourceColumns(source *config.Source) Columns {
	columns := slices.Concat(source.RowID.GetUses().Columns, source.Purge.GetUses().Columns)
	for _, side := range source.Sides {
		columns = slices.Concat(columns, side.Filter.GetUses().Columns, side.Projection.Columns)
	}
	return columns
}

// ListLookupColumns returns the columns that a side reads from the results of its lookups.
func ListLookupColumns(side *config.Side) (columns Columns) {
	programs := []*expr.Program{side.Key.Program}
	for _, field := range side.Map {
		programs = append(programs, field.Program)
	}
	for _, program := range programs {
		for i := 0; program != nil && i < len(program.References); i++ {
			if reference := program.References[i]; strings.HasPrefix(reference.Input, "lookup.") {
				columns = append(columns, reference.Field)
			}
		}
	}
	return columns
}

// ListGateColumns returns the fields that a gated topic's configuration declares or reads, or that a source reads.
func ListGateColumns(t *config.Topology, topicName string, topic *config.GateTopic) Columns {
	columns := slices.Concat(config.ListNames(topic.Fields), topic.Owner.GetUses().Columns)
	for _, source := range t.Sources {
		if source.Topic == topicName && !source.HasCapturer() {
			columns = append(columns, ListSourceColumns(source)...)
		}
	}
	for _, check := range topic.Checks {
		columns = append(columns, check.GetUses().Columns...)
	}
	for field := range topic.IterateFields() {
		columns = append(columns, field.Rule.GetUses().Columns...)
	}
	return columns
}

// ProjectRow returns the allowed columns of a row as native values, or nil for a nil row.
func (c Columns) ProjectRow(row expr.Row) any {
	if row == nil {
		return nil
	}
	fields := map[string]any{}
	for _, name := range row.ListFieldNames() {
		if c.Contains(name) {
			fields[strings.Clone(name)] = expr.ToNative(row.GetField(name))
		}
	}
	return fields
}

// ProjectJSONRow returns the allowed members of a JSON object, or of each object in an array. It returns nil for
// any other value.
func (c Columns) ProjectJSONRow(value json.RawMessage) json.RawMessage {
	var members map[string]json.RawMessage
	var rows []json.RawMessage
	switch {
	case json.Unmarshal(value, &members) == nil:
		maps.DeleteFunc(members, func(name string, _ json.RawMessage) bool { return !c.Contains(name) })
		return encodeJSON(members)
	case json.Unmarshal(value, &rows) == nil:
		for i, row := range rows {
			rows[i] = c.ProjectJSONRow(row)
		}
		return encodeJSON(rows)
	}
	return nil
}

// These are the envelope members of Tallygate, Debezium, Canal and Maxwell that hold row images and metadata.
var (
	rowMembers      = []string{"before", "after", "data", "old"}
	metadataMembers = []string{"op", "type", "database", "table"}
)

// ProjectJSONChange returns a change with only its operation, its table and the allowed columns of its rows. Other
// members are removed, since some contain SQL text. It returns nil unless value is a JSON object.
func (c Columns) ProjectJSONChange(value json.RawMessage) json.RawMessage {
	var members map[string]json.RawMessage
	if json.Unmarshal(value, &members) != nil {
		return nil
	}
	for name, member := range members {
		switch {
		case name == "payload":
			members[name] = c.ProjectJSONChange(member)
		case slices.Contains(rowMembers, name):
			members[name] = c.ProjectJSONRow(member)
		case !slices.Contains(metadataMembers, name):
			delete(members, name)
		}
	}
	return encodeJSON(members)
}

func encodeJSON(value any) json.RawMessage {
	text, _ := json.Marshal(value) // value contains only valid JSON, so Marshal cannot fail.
	return text
}
