package yamlconfig

import (
	"encoding/json"
	"encoding/json/jsontext"
	"errors"
	"slices"

	"go.yaml.in/yaml/v4"
)

const (
	maxExpandedDepth = 100
	maxExpandedBytes = 16 << 20
	// nodeOverheadBytes is counted for each visit, so that a cycle of merge keys, which adds no value, ends too.
	nodeOverheadBytes = 32
)

// expandAliases returns a copy of a tree with its aliases and merge keys resolved, and without anchors or comments.
func expandAliases(root *yaml.Node) (*yaml.Node, error) {
	var e expander
	expanded := e.expandNode(root, 0)
	if e.size > maxExpandedBytes {
		return nil, errors.New("with its aliases expanded, the text is too large")
	}
	return expanded, nil
}

type expander struct{ size int }

// resolveAlias counts a visit, and reports whether the limits allow it.
func (e *expander) resolveAlias(node *yaml.Node, depth int) (_ *yaml.Node, ok bool) {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	e.size += nodeOverheadBytes + len(node.Value)
	if depth > maxExpandedDepth {
		e.size = maxExpandedBytes + 1
	}
	return node, e.size <= maxExpandedBytes
}

func (e *expander) expandNode(node *yaml.Node, depth int) *yaml.Node {
	node, ok := e.resolveAlias(node, depth)
	expanded := &yaml.Node{Kind: node.Kind}
	switch {
	case !ok:
	case node.Kind == yaml.MappingNode:
		e.appendEntries(expanded, node, map[string]bool{}, depth+1)
	case node.Kind == yaml.SequenceNode:
		expanded.Style = yaml.FlowStyle
		for _, item := range node.Content {
			expanded.Content = append(expanded.Content, e.expandNode(item, depth+1))
		}
	case isNull(node):
		expanded.Tag, expanded.Value = "!!null", "null"
	case node.ShortTag() == "!!str":
		return newString(node.Value)
	default:
		expanded.Value = node.Value
	}
	return expanded
}

// appendEntries adds the entries of a mapping, or of a merge key's list of mappings, whose keys are not in seen.
func (e *expander) appendEntries(expanded, node *yaml.Node, seen map[string]bool, depth int) {
	node, ok := e.resolveAlias(node, depth)
	if !ok {
		return
	}
	inherited := node.Content
	if node.Kind == yaml.MappingNode {
		inherited = nil
		for pair := range slices.Chunk(node.Content, 2) {
			e.size++
			if pair[0].ShortTag() == "!!merge" {
				inherited = append(inherited, pair[1])
			} else if key, _ := e.resolveAlias(pair[0], depth); !seen[key.Value] {
				seen[key.Value] = true
				expanded.Content = append(expanded.Content, newScalar(key.Value), e.expandNode(pair[1], depth))
			}
		}
	}
	for _, mapping := range inherited {
		e.appendEntries(expanded, mapping, seen, depth+1)
	}
}

// inlineAliases returns the text with each alias replaced by its value.
func (t *Text) inlineAliases() string {
	var splices []Splice
	t.Walk(func(_ []string, node *yaml.Node, _ bool) {
		if node.Kind != yaml.AliasNode {
			return
		}
		if value, err := expandAliases(node); err == nil { // Any other alias stays, with the same meaning.
			splices = append(splices, Splice{t.GetSpan(node), formatInline(value, true)})
		}
	})
	return t.ApplySplices(splices...)
}

// EncodeOutline returns the document as JSON for a form: keys in their order, aliases and merges expanded, and
// every value but null as text.
func (t *Text) EncodeOutline() (json.RawMessage, error) {
	root, err := expandAliases(t.Root)
	if err != nil {
		return nil, err
	}
	return appendJSON(nil, root), nil
}

func appendJSON(dst []byte, node *yaml.Node) []byte {
	if isNull(node) {
		return append(dst, "null"...)
	}
	if node.Kind == yaml.ScalarNode {
		dst, _ = jsontext.AppendQuote(dst, node.Value) // The parser accepts only valid UTF-8.
		return dst
	}
	brackets, separators := "[]", ",,"
	if node.Kind == yaml.MappingNode {
		brackets, separators = "{}", ",:"
	}
	dst = append(dst, brackets[0])
	for i, child := range node.Content {
		if i > 0 {
			dst = append(dst, separators[i%2])
		}
		dst = appendJSON(dst, child)
	}
	return append(dst, brackets[1])
}
