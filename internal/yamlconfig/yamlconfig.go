// Package yamlconfig locates, edits and merges the parts of a YAML text in place. Re-encoding a parsed tree would
// lose blank lines and alignment.
package yamlconfig

import (
	"cmp"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
)

// Text is a YAML document with its tree.
type Text struct {
	Source string
	Root   *yaml.Node
	// lineOffsets has the byte offset of each line's start.
	lineOffsets []int
	// lastPosition caches getOffset's last result, so that a traversal of one long line takes linear time.
	lastPosition struct{ line, column, offset int }
}

// Span is the bytes from Start up to End.
type Span struct{ Start, End int }

// New pairs a text with the tree that was parsed from it.
func New(source string, root *yaml.Node) *Text {
	t := &Text{Source: source, Root: root, lineOffsets: []int{len(source) - len(strings.TrimPrefix(source, "\ufeff"))}}
	for i := range len(source) {
		if source[i] == '\n' {
			t.lineOffsets = append(t.lineOffsets, i+1)
		}
	}
	return t
}

// Parse reads a text's first document. An empty one has a null Root.
func Parse(source string) (*Text, error) {
	var doc yaml.Node
	err := yaml.Unmarshal([]byte(source), &doc)
	t := New(source, &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!null", Line: 1, Column: 1})
	if len(doc.Content) > 0 {
		t.Root = doc.Content[0]
	}
	return t, err
}

// getOffset converts a line and a column of characters, both from 1.
func (t *Text) getOffset(line, column int) int {
	if line < 1 || line > len(t.lineOffsets) {
		return len(t.Source)
	}
	position := &t.lastPosition
	if position.line != line || position.column > column {
		position.line, position.column, position.offset = line, 1, t.lineOffsets[line-1]
	}
	for ; position.column < column && position.offset < len(t.Source); position.column++ {
		_, size := utf8.DecodeRuneInString(t.Source[position.offset:])
		position.offset += size
	}
	return position.offset
}

// GetLineNumber returns the 1-based line number of a byte offset.
func (t *Text) GetLineNumber(offset int) int {
	line, _ := slices.BinarySearch(t.lineOffsets, offset+1)
	return max(line, 1)
}

// GetColumnNumber returns the 1-based column, in characters, of a byte offset.
func (t *Text) GetColumnNumber(offset int) int {
	return 1 + utf8.RuneCountInString(t.Source[min(t.findLineStart(offset), offset):offset])
}

func (t *Text) findLineStart(offset int) int { return t.lineOffsets[t.GetLineNumber(offset)-1] }

// findNextLine returns the offset of the line after the one that contains offset.
func (t *Text) findNextLine(offset int) int { return t.getOffset(t.GetLineNumber(offset)+1, 1) }

var (
	propertiesPattern = regexp.MustCompile(`^(?:(?:&[^\s,\[\]{}]+|!\S*)\s+(?:#.*\s+)*)+`)
	quotedPattern     = regexp.MustCompile(`^(?s:"(?:[^"\\]|\\.)*"|'(?:[^']|'')*')`)
	closingPattern    = regexp.MustCompile(`^(?:[\s,:]|#.*)*[\]}]`)
	commentPattern    = regexp.MustCompile(`#[^\r\n]*`)
)

func (t *Text) getStartOffset(node *yaml.Node) int { return t.getOffset(node.Line, node.Column) }

func (t *Text) skipPattern(pattern *regexp.Regexp, offset int) int {
	return offset + len(pattern.FindString(t.Source[offset:]))
}

func isFlow(node *yaml.Node) bool { return node.Style&yaml.FlowStyle != 0 }

func isBlockScalar(node *yaml.Node) bool { return node.Style&(yaml.LiteralStyle|yaml.FoldedStyle) != 0 }

// GetSpan returns the source range of node, without its anchor and tag. The parser provides only the start.
func (t *Text) GetSpan(node *yaml.Node) Span {
	start := t.getStartOffset(node)
	if node.Kind != yaml.ScalarNode || node.Value != "" || node.Style != 0 {
		start = t.skipPattern(propertiesPattern, start)
	}
	end := start
	switch {
	case node.Kind == yaml.AliasNode:
		end = min(end+1+len(node.Value), len(t.Source))
	case node.Kind != yaml.ScalarNode:
		bracketed := isFlow(node) && strings.IndexAny(t.Source[start:], "[{") == 0
		if len(node.Content) > 0 {
			end = t.GetSpan(node.Content[len(node.Content)-1]).End
		} else if bracketed {
			end++
		}
		if bracketed {
			end = t.skipPattern(closingPattern, end)
		}
	case node.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0:
		end = t.skipPattern(quotedPattern, start)
	default: // A plain or block scalar differs from its source only in white space.
		if isBlockScalar(node) {
			end = t.findNextLine(start)
		}
		for word := range strings.FieldsSeq(node.Value) {
			if i := strings.Index(t.Source[end:], word); i >= 0 {
				end += i + len(word)
			}
		}
	}
	return Span{start, end}
}

// Walk visits each node in source order, without following aliases. A key has the same path as its value. path is
// valid only during the call.
func (t *Text) Walk(visit func(path []string, node *yaml.Node, isKey bool)) {
	var walk func(path []string, node *yaml.Node, isKey bool)
	walk = func(path []string, node *yaml.Node, isKey bool) {
		visit(path, node, isKey)
		for i, child := range node.Content {
			if node.Kind == yaml.MappingNode {
				walk(append(path, node.Content[i&^1].Value), child, i%2 == 0)
			} else {
				walk(append(path, strconv.Itoa(i)), child, false)
			}
		}
	}
	walk(nil, t.Root, false)
}

// ListComments returns the span of each comment, from its # to the end of its line.
func (t *Text) ListComments() (comments []Span) {
	from := 0
	scanUpTo := func(to int) {
		for _, found := range commentPattern.FindAllStringIndex(t.Source[from:max(from, to)], -1) {
			comments = append(comments, Span{from + found[0], from + found[1]})
		}
	}
	t.Walk(func(_ []string, node *yaml.Node, _ bool) {
		if node.Kind == yaml.ScalarNode {
			span := t.GetSpan(node)
			if isBlockScalar(node) {
				span.Start = t.findNextLine(span.Start)
			}
			scanUpTo(span.Start)
			from = max(from, span.End)
		}
	})
	scanUpTo(len(t.Source))
	return comments
}

// FindPathAt returns the path of the innermost node that starts last at or before line and column.
func (t *Text) FindPathAt(line, column int) []string {
	found, foundAt := []string{}, [2]int{}
	t.Walk(func(path []string, node *yaml.Node, isKey bool) {
		position := [2]int{node.Line, node.Column}
		// A block mapping starts at its first key, and a diagnostic at that position refers to the mapping.
		if cmp.Or(node.Line-line, node.Column-column) <= 0 &&
			(!isKey || position != foundAt || position != [2]int{line, column}) {
			found, foundAt = append(found[:0], path...), position
		}
	})
	return found
}

// GetEntrySpan returns the lines of the entry of a block mapping whose key is Content[i], with the comments that are
// indented under it.
func (t *Text) GetEntrySpan(mapping *yaml.Node, i int) Span {
	key := mapping.Content[i]
	end := t.findNextLine(max(t.GetSpan(key).End, t.GetSpan(mapping.Content[i+1]).End) - 1)
	for offset := end; offset < len(t.Source); offset = t.findNextLine(offset) {
		line := t.Source[offset:t.findNextLine(offset)]
		if text := strings.TrimLeft(line, " \t\r\n"); strings.HasPrefix(text, "#") && len(line)-len(text) >= key.Column {
			end = offset + len(line)
		} else if text != "" {
			break
		}
	}
	return Span{t.findLineStart(t.getStartOffset(key)), end}
}

type Splice struct {
	Span
	Text string
}

// ApplySplices returns the source with splices applied. It skips a splice that starts inside an earlier one.
func (t *Text) ApplySplices(splices ...Splice) string {
	var text strings.Builder
	copied := 0
	for _, s := range slices.SortedStableFunc(slices.Values(splices), func(a, b Splice) int { return a.Start - b.Start }) {
		if s.Start >= copied {
			text.WriteString(t.Source[copied:s.Start])
			text.WriteString(s.Text)
			copied = s.End
		}
	}
	return text.String() + t.Source[copied:]
}

func isMapping(node *yaml.Node) bool { return node != nil && node.Kind == yaml.MappingNode }

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

// listEntries returns a mapping's keys in order, and its values by key. Any other node, or nil, has none.
func listEntries(node *yaml.Node) (keys []string, values map[string]*yaml.Node) {
	if !isMapping(node) {
		return nil, nil
	}
	values = map[string]*yaml.Node{}
	for pair := range slices.Chunk(node.Content, 2) {
		keys, values[pair[0].Value] = append(keys, pair[0].Value), pair[1]
	}
	return keys, values
}
