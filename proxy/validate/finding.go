package validate

import (
	"bytes"
	"strconv"
	"strings"

	"tallygate/internal/codec"
	"tallygate/internal/expr"
	"tallygate/internal/violation"
)

const (
	ruleJSON      = "json"
	ruleTombstone = "tombstone"
	ruleRequired  = "required"
	ruleType      = "type"
	ruleUnique    = "unique"
)

const maxCauseBytes = 300

// Finding is one rule that a record violates. Its message is formatted on demand, because at a high violation rate
// most findings are only counted.
type Finding struct {
	Field, Rule string

	field *field
	// The invalid value is text for a key or a header, and otherwise value. For a missing field, value is its parent.
	text      []byte
	value     codec.Value
	itemIndex int
	// program is nil for a built-in rule. err is its evaluation error, if any.
	program *expr.Program
	err     error
}

// FormatMessage describes a finding. The message contains no sensitive value.
func (c *Checker) FormatMessage(f Finding) string {
	path := f.Field
	if i := strings.LastIndex(path, "[]"); i >= 0 {
		path = path[:i+1] + strconv.Itoa(f.itemIndex) + path[i+1:]
	}
	switch {
	case f.program != nil:
		return c.formatExpressionMessage(path, f)
	case f.Rule == ruleTombstone:
		return "the value is null, and the topic denies tombstones"
	case f.Rule == ruleRequired:
		return path + " is required, but missing or null"
	case f.Rule == ruleUnique:
		return path + " is given more than once"
	case f.Rule == ruleType:
		return path + " is " + c.formatInvalidValue(f) + ", which is not of type " + string(f.field.Type)
	case c.decodeErr == nil:
		return "the value is JSON, but not an object"
	case bytes.HasPrefix(c.meta.Record.Value, []byte("\uFEFF")):
		return "the value is not JSON: it starts with a byte order mark"
	default:
		return "the value is not JSON: " + c.decodeErr.Error()
	}
}

func (c *Checker) formatExpressionMessage(path string, f Finding) string {
	message := "the record fails check " + f.Rule + ": " + f.program.Source
	if f.field != nil {
		message = path + " is " + c.formatInvalidValue(f) + ", which breaks " + f.Rule
	}
	switch {
	case f.err == nil:
		return message
	case c.topic.readsSensitiveField(f.program):
		return message + " (it cannot be evaluated)"
	}
	return message + " (" + TruncateText(f.err.Error(), maxCauseBytes) + ")"
}

func (c *Checker) formatInvalidValue(f Finding) string {
	switch {
	case f.text == nil:
		return c.formatMasked(f.value, f.field, maxQuoteBytes)
	case f.field.Sensitive:
		return mask
	}
	return strconv.Quote(TruncateText(f.text, maxQuoteBytes))
}

func (c *Checker) ListFailures(findings []Finding) []violation.RuleFailure {
	failures := make([]violation.RuleFailure, len(findings))
	for i, f := range findings {
		failures[i] = violation.RuleFailure{Field: f.Field, Rule: f.Rule, Message: c.FormatMessage(f)}
	}
	return failures
}
