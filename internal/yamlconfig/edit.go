package yamlconfig

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// Edit renames the entry at Path or sets its value. If Rename and Value are both empty, it removes the entry.
type Edit struct {
	Path   []string        `json:"path"`
	Value  json.RawMessage `json:"value,omitempty"`
	Rename string          `json:"rename,omitempty"`
}

const maxPathLength = 32

// pathMatch is the longest prefix of a path that exists: the entry whose key is parent.Content[index].
type pathMatch struct {
	parent      *yaml.Node
	index       int
	missingKeys []string
}

func findKeyIndex(mapping *yaml.Node, key string) int {
	for i := 0; mapping.Kind == yaml.MappingNode && i < len(mapping.Content); i += 2 {
		if mapping.Content[i].Value == key {
			return i
		}
	}
	return -1
}

// matchPath returns the deepest existing node on path.
func (t *Text) matchPath(path []string) (*yaml.Node, pathMatch) {
	node, match := t.Root, pathMatch{missingKeys: path}
	for len(match.missingKeys) > 0 {
		i := findKeyIndex(node, match.missingKeys[0])
		if i < 0 {
			break
		}
		node, match = node.Content[i+1], pathMatch{node, i, match.missingKeys[1:]}
	}
	return node, match
}

// GetLineRange returns the first and last line number of the entry at path, or zeros.
func (t *Text) GetLineRange(path []string) (first, last int) {
	node, match := t.matchPath(path)
	if len(match.missingKeys) > 0 || match.parent == nil {
		return 0, 0
	}
	return match.parent.Content[match.index].Line, t.GetLineNumber(t.GetSpan(node).End)
}

// ApplyEdit returns the source with e applied, and all other text unchanged.
func (t *Text) ApplyEdit(e Edit) (string, error) {
	if len(e.Path) == 0 || len(e.Path) > maxPathLength {
		return "", fmt.Errorf("the path has %d keys; expected 1 to %d", len(e.Path), maxPathLength)
	}
	node, match := t.matchPath(e.Path)
	name, isMissing := strings.Join(e.Path, "."), len(match.missingKeys) > 0
	isRemoval := e.Rename == "" && (len(e.Value) == 0 || string(e.Value) == "null")
	switch {
	case t.Root.Kind != yaml.MappingNode:
		return "", errors.New("the document is not a YAML mapping")
	case isMissing && (node.Kind == yaml.AliasNode || findKeyIndex(node, "<<") >= 0 && (isRemoval || len(match.missingKeys) > 1)):
		return "", fmt.Errorf("%s comes from an anchor; change it in the YAML", name)
	case isMissing && e.Rename != "":
		return "", fmt.Errorf("there is no %s to rename", name)
	case isMissing && isRemoval:
		return t.Source, nil
	case isRemoval:
		return t.ApplySplices(t.buildRemoval(match)), nil
	case e.Rename != "" && e.Rename != e.Path[len(e.Path)-1] && findKeyIndex(match.parent, e.Rename) >= 0:
		return "", fmt.Errorf("the name %s is taken", e.Rename)
	case e.Rename != "":
		key := match.parent.Content[match.index]
		return t.ApplySplices(Splice{t.GetSpan(key), formatInline(newScalar(e.Rename), true)}), nil
	}
	value, err := parseJSON(e.Value)
	if err != nil {
		return "", fmt.Errorf("the value of %s: %w", name, err)
	}
	return t.setValue(e.Path, value), nil
}

// setValue returns the source with value at path. It creates missing parent mappings.
func (t *Text) setValue(path []string, value *yaml.Node) string {
	node, match := t.matchPath(path)
	for _, key := range slices.Backward(match.missingKeys) {
		value = &yaml.Node{Kind: yaml.MappingNode, Content: []*yaml.Node{newScalar(key), value}}
	}
	if len(match.missingKeys) > 0 && node.Kind == yaml.MappingNode && len(node.Content) > 0 {
		return t.ApplySplices(t.buildAddition(node, value))
	}
	if match.parent == nil {
		return t.ApplySplices(Splice{t.GetSpan(node), formatInline(value, true)})
	}
	return t.ApplySplices(t.buildReplacement(match, value))
}

var (
	colonPattern     = regexp.MustCompile(`^\s*:`)
	commaPattern     = regexp.MustCompile(`^\s*,[ \t]*`)
	lineStartPattern = regexp.MustCompile(`(?m)^.`)
)

func (t *Text) detectNewline() string {
	if strings.Contains(t.Source, "\r\n") {
		return "\r\n"
	}
	return "\n"
}

// formatBlock formats mapping in block style, indented to column.
func (t *Text) formatBlock(mapping *yaml.Node, column int) string {
	indented := lineStartPattern.ReplaceAllString(formatNode(mapping), strings.Repeat(" ", column-1)+"$0")
	return strings.ReplaceAll(indented, "\n", t.detectNewline())
}

func (t *Text) buildReplacement(match pathMatch, value *yaml.Node) Splice {
	key, old := match.parent.Content[match.index], match.parent.Content[match.index+1]
	colon := t.skipPattern(colonPattern, t.GetSpan(key).End)
	span := t.GetSpan(old)
	valueSpan := Span{colon, max(colon, span.End)}
	switch keepsFlow := isFlow(old) && len(old.Content) > 0; {
	case value.Kind == yaml.MappingNode && len(value.Content) > 0 && !isFlow(match.parent) && !keepsFlow && old.Anchor == "":
		return Splice{valueSpan, t.detectNewline() + t.formatBlock(value, key.Column+2)}
	case span.Start < span.End && (old.Line == key.Line || old.Kind == yaml.ScalarNode):
		return Splice{span, formatInline(value, isFlow(match.parent))}
	case colon == t.GetSpan(key).End:
		return Splice{Span{colon, colon}, ": " + formatInline(value, true)}
	}
	return Splice{valueSpan, " " + formatInline(value, isFlow(match.parent))}
}

func (t *Text) buildAddition(mapping, entry *yaml.Node) Splice {
	last := len(mapping.Content) - 2
	if isFlow(mapping) {
		end, text := t.GetSpan(mapping.Content[last+1]).End, formatInline(entry, true)
		return Splice{Span{end, end}, ", " + text[1:len(text)-1]}
	}
	end, text := t.GetEntrySpan(mapping, last).End, t.formatBlock(entry, mapping.Content[last].Column)+t.detectNewline()
	if t.Source[end-1] != '\n' {
		text = t.detectNewline() + text
	}
	return Splice{Span{end, end}, text}
}

// buildRemoval also removes the comment lines directly above the entry.
func (t *Text) buildRemoval(match pathMatch) Splice {
	if !isFlow(match.parent) {
		span, minOffset := t.GetEntrySpan(match.parent, match.index), 0
		if match.index > 0 {
			minOffset = t.GetEntrySpan(match.parent, match.index-2).End
		}
		for span.Start > minOffset &&
			strings.HasPrefix(strings.TrimSpace(t.Source[t.findLineStart(span.Start-1):span.Start]), "#") {
			span.Start = t.findLineStart(span.Start - 1)
		}
		return Splice{Span: span}
	}
	span := Span{t.getStartOffset(match.parent.Content[match.index]), t.GetSpan(match.parent.Content[match.index+1]).End}
	if match.index > 0 && match.index == len(match.parent.Content)-2 {
		span.Start = t.GetSpan(match.parent.Content[match.index-1]).End
	} else {
		span.End = t.skipPattern(commaPattern, span.End)
	}
	return Splice{Span: span}
}

var decimalPattern = regexp.MustCompile(`^-?\d+(\.\d+)?$`)

// newScalar leaves a decimal unquoted. Decimals arrive as strings, so that no float conversion rounds them.
func newScalar(text string) *yaml.Node {
	if decimalPattern.MatchString(text) {
		return &yaml.Node{Kind: yaml.ScalarNode, Value: text}
	}
	return newString(text)
}

// newString returns a string that is written on one line.
func newString(text string) *yaml.Node {
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	if strings.Contains(text, "\n") {
		node.Style = yaml.DoubleQuotedStyle
	}
	return node
}

// parseJSON converts JSON to a YAML tree with the same key order. Lists keep flow style.
func parseJSON(text []byte) (*yaml.Node, error) {
	var doc yaml.Node
	if err := yaml.Unmarshal(text, &doc); err != nil {
		return nil, err
	}
	New("", doc.Content[0]).Walk(func(_ []string, node *yaml.Node, _ bool) {
		if node.Kind == yaml.MappingNode {
			node.Style = 0
		} else if node.ShortTag() == "!!str" {
			*node = *newScalar(node.Value)
		}
	})
	return doc.Content[0], nil
}

func formatNode(node *yaml.Node) string {
	if node == nil {
		return ""
	}
	// Encoding cannot fail, since this package built or parsed the nodes.
	text, _ := yaml.Dump(node, yaml.WithIndent(2), yaml.WithLineWidth(-1), yaml.WithQuotePreference(yaml.QuoteDouble))
	return strings.TrimSuffix(string(text), "\n")
}

// formatInline formats value on one line, quoted as flow context or block context requires.
func formatInline(value *yaml.Node, isInFlow bool) string {
	if value.Kind == yaml.ScalarNode && !isInFlow {
		return strings.TrimPrefix(formatNode(&yaml.Node{Kind: yaml.SequenceNode, Content: []*yaml.Node{value}}), "- ")
	}
	text := formatNode(&yaml.Node{Kind: yaml.SequenceNode, Style: yaml.FlowStyle, Content: []*yaml.Node{value}})
	return text[1 : len(text)-1]
}
