package validate

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"tallygate/internal/codec"
	"tallygate/internal/config"
)

const (
	maxSampleBytes = 1024
	maxQuoteBytes  = 80
	maxOwnerBytes  = 200
	mask           = `"***"`
	ellipsis       = "…"
)

// FormatSample returns the record's value, with sensitive fields masked. A value over maxSampleBytes is abbreviated
// to the parts that findings refer to.
func (c *Checker) FormatSample(findings ...Finding) string {
	text, hasSensitiveField := c.meta.Record.Value, c.topic.value.containsSensitive
	syntaxErr, isSyntaxError := errors.AsType[*codec.SyntaxError](c.decodeErr)
	switch {
	case c.root.Kind() == codec.Object || c.root.Exists() && !hasSensitiveField:
		return c.formatExcerpt(c.root, c.topic.value, c.findTargets(findings), maxSampleBytes)
	case hasSensitiveField && text != nil: // The sensitive fields cannot be located.
		return fmt.Sprintf("(%d bytes, withheld)", len(text))
	case isSyntaxError && len(text) > maxSampleBytes && syntaxErr.Offset > maxSampleBytes*3/4:
		return ellipsis + TruncateText(text[syntaxErr.Offset-maxSampleBytes/2:], maxSampleBytes-2*len(ellipsis))
	}
	return TruncateText(text, maxSampleBytes)
}

// formatMasked returns the JSON text of value, which f describes, masked and truncated to limitBytes.
func (c *Checker) formatMasked(value codec.Value, f *field, limitBytes int) string {
	start, end := value.SourceRange()
	m := masker{input: c.meta.Record.Value, inputOffset: start, limitBytes: limitBytes}
	m.maskValue(value, f)
	m.copyInput(end)
	return TruncateText(m.output, limitBytes)
}

// masker copies JSON text and replaces its sensitive values with mask. It stops soon after limitBytes.
type masker struct {
	input, output []byte
	inputOffset   int
	limitBytes    int
}

func (m *masker) copyInput(end int) {
	m.output = append(m.output, m.input[m.inputOffset:min(end, m.inputOffset+m.limitBytes+1)]...)
}

func (m *masker) maskValue(value codec.Value, f *field) {
	switch {
	case !containsSensitive(f) || len(m.output) > m.limitBytes:
	case f.isMasked(value.Kind()):
		start, end := value.SourceRange()
		m.copyInput(start)
		m.output, m.inputOffset = append(m.output, mask...), end
	default:
		for child := range value.Children() {
			m.maskValue(child, f.findSensitiveChild(child))
		}
	}
}

// isMasked reports whether a value of the given kind is masked entirely: either f is sensitive, or kind is not the
// declared one, so that a sensitive descendant cannot be located. f may be nil.
func (f *field) isMasked(kind codec.Kind) bool {
	return containsSensitive(f) &&
		(f.Sensitive || (kind != codec.Object || f.items != nil) && (kind != codec.List || f.items == nil))
}

var sensitiveField = &field{GateField: &config.GateField{Sensitive: true}, containsSensitive: true}

// findSensitiveChild returns the field that describes a child of f's value, or nil if the child contains nothing
// sensitive. f may be nil.
func (f *field) findSensitiveChild(child codec.Value) (match *field) {
	if !containsSensitive(f) {
		return nil
	}
	if f.items != nil {
		return f.items
	}
	for _, nested := range f.fields {
		// A name in the wrong case is a violation, and its value is still sensitive.
		if nested.containsSensitive && strings.EqualFold(string(child.Name()), nested.Name) {
			if match != nil {
				return sensitiveField
			}
			match = nested
		}
	}
	return match
}

// TruncateText returns the first limitBytes of text as valid UTF-8, followed by an ellipsis if text is longer.
func TruncateText[T string | []byte](text T, limitBytes int) string {
	if len(text) <= limitBytes {
		return strings.ToValidUTF8(string(text), "\uFFFD")
	}
	return strings.TrimSuffix(TruncateText(text[:limitBytes], limitBytes), "\uFFFD") + ellipsis
}

const (
	// maxTargetCount limits the targets, which are the values that an excerpt must include.
	maxTargetCount = 8
	// minExcerptBytes is the smallest limit at which a value is abbreviated and not omitted.
	minExcerptBytes = 16
	// separatorBytes bounds the separators and the omission mark that one child adds to an excerpt.
	separatorBytes = len(", …(1048576), ")
)

// findTargets returns each invalid value of findings, and the members that their expressions read.
func (c *Checker) findTargets(findings []Finding) (targets []codec.Value) {
	for _, f := range findings {
		if f.value.Exists() && f.value != c.root {
			targets = append(targets, f.value)
		}
		if f.program == nil {
			continue
		}
		for _, column := range f.program.Usage.Columns {
			if member := c.root.Get(column); member.Exists() {
				targets = appendNamedMembers(append(targets, member), member, f.program.Source)
			}
		}
	}
	return targets[:min(len(targets), maxTargetCount)]
}

// appendNamedMembers appends the nested members of object whose names occur in expression.
func appendNamedMembers(targets []codec.Value, object codec.Value, expression string) []codec.Value {
	for member := range object.Members() {
		if len(targets) >= maxTargetCount {
			break
		}
		name := string(member.Name())
		if strings.Contains(expression, "."+name) || strings.Contains(expression, "'"+name+"'") ||
			strings.Contains(expression, `"`+name+`"`) {
			targets = appendNamedMembers(append(targets, member), member, expression)
		}
	}
	return targets
}

// formatExcerpt returns value, which f describes, masked and in at most limitBytes. It keeps brackets and quotes
// balanced, and writes … for omitted members of an object and …(n) for n omitted items of a list. The console
// relies on both to find a field by its path.
func (c *Checker) formatExcerpt(value codec.Value, f *field, targets []codec.Value, limitBytes int) string {
	kind, text := value.Kind(), c.formatMasked(value, f, max(limitBytes, 0)+len(ellipsis))
	switch {
	case len(text) <= limitBytes:
		return text
	case limitBytes < minExcerptBytes || f.isMasked(kind):
		return ellipsis
	case kind == codec.Object:
		return "{" + c.formatChildren(value, f, targets, limitBytes) + "}"
	case kind == codec.List:
		return "[" + c.formatChildren(value, f, targets, limitBytes) + "]"
	case kind == codec.String:
		return strings.TrimRight(strings.TrimSuffix(TruncateText(text, limitBytes-len(`…"`)), ellipsis), `\`) + `…"`
	}
	return TruncateText(text, limitBytes-len(ellipsis))
}

// formatChildren joins the excerpts of the children of container that fit limitBytes. Those that contain a target
// share 7/8 of the limit, and the others fill the remainder in order.
func (c *Checker) formatChildren(container codec.Value, f *field, targets []codec.Value, limitBytes int) string {
	excerpts, remainingBytes := map[codec.Value]string{}, limitBytes-separatorBytes
	addChild := func(child codec.Value, childLimitBytes int) {
		prefix := ""
		if container.Kind() == codec.Object {
			prefix = string(child.AppendNameJSON(nil)) + ": "
		}
		if valueLimitBytes := childLimitBytes - len(prefix) - separatorBytes; valueLimitBytes >= len(ellipsis) {
			excerpts[child] = prefix + c.formatExcerpt(child, f.findSensitiveChild(child), targets, valueLimitBytes)
			remainingBytes -= len(excerpts[child]) + separatorBytes
		}
	}
	var required []codec.Value
	for child := range container.Children() {
		if slices.ContainsFunc(targets, child.Contains) {
			required = append(required, child)
		}
	}
	for i, child := range required {
		addChild(child, remainingBytes*7/8/(len(required)-i))
	}
	for child := range container.Children() {
		if remainingBytes < separatorBytes+minExcerptBytes {
			break
		}
		if !slices.Contains(required, child) {
			addChild(child, min(remainingBytes, max(remainingBytes/2, maxQuoteBytes)))
		}
	}
	return joinChildren(container, excerpts)
}

// joinChildren joins excerpts in the order of container, with an omission mark for each run of other children.
func joinChildren(container codec.Value, excerpts map[codec.Value]string) string {
	var parts []string
	omittedCount := 0
	for child := range container.Children() {
		if excerpt, isSelected := excerpts[child]; isSelected {
			parts, omittedCount = append(appendOmission(parts, container.Kind(), omittedCount), excerpt), 0
		} else {
			omittedCount++
		}
	}
	return strings.Join(appendOmission(parts, container.Kind(), omittedCount), ", ")
}

func appendOmission(parts []string, containerKind codec.Kind, omittedCount int) []string {
	switch {
	case omittedCount == 0:
		return parts
	case containerKind == codec.List:
		return append(parts, fmt.Sprintf("%s(%d)", ellipsis, omittedCount))
	}
	return append(parts, ellipsis)
}
