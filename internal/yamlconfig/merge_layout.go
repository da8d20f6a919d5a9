package yamlconfig

import (
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// section is the source lines of a document, or of one entry of a block mapping.
type section struct {
	// leading is the comments and blank lines before the key, and body is the rest.
	leading, body string
	// column is that of the children's keys. It is 0, and the fields below are empty, unless the value is a block mapping.
	column int
	// header and footer are the parts of body before and after the children.
	header, footer string
	keys           []string
	children       map[string]section
}

// splitSection returns the section of value that lies in body. Its children start at or after headerEnd.
func (t *Text) splitSection(value *yaml.Node, body Span, headerEnd int) section {
	s := section{body: t.Source[body.Start:body.End]}
	if !isMapping(value) || isFlow(value) || t.getStartOffset(value.Content[0]) < headerEnd {
		return s
	}
	s.column, s.header, s.children = value.Content[0].Column, t.Source[body.Start:headerEnd], map[string]section{}
	offset := headerEnd
	for i := 0; i < len(value.Content); i += 2 {
		key, span := value.Content[i].Value, t.GetEntrySpan(value, i)
		if span.Start < offset || span.End > body.End { // Explicit keys ("? key") can share a line.
			return section{body: s.body}
		}
		child := t.splitSection(value.Content[i+1], span, t.findNextLine(span.Start))
		child.leading, offset = t.Source[offset:span.Start], span.End
		s.keys, s.children[key] = append(s.keys, key), child
	}
	s.footer = t.Source[offset:body.End]
	return s
}

// mergeLayout merges the source lines of base, ours and theirs, entry by entry. It keeps the keys that expected
// has; patchText corrects the values.
func mergeLayout(texts [3]*Text, expected *yaml.Node) string {
	var sections [3]section
	for i, t := range texts {
		sections[i] = t.splitSection(t.Root, Span{0, len(t.Source)}, t.findLineStart(t.getStartOffset(t.Root)))
	}
	return mergeSections(sections[0], sections[1], sections[2], expected)
}

func selectChanged(base, ours, theirs string) string {
	if ours == base {
		return theirs
	}
	return ours
}

func mergeSections(base, ours, theirs section, expected *yaml.Node) string {
	leading := selectChanged(base.leading, ours.leading, theirs.leading)
	switch {
	case ours.body == base.body || theirs.body == base.body:
		return leading + selectChanged(base.body, ours.body, theirs.body)
	case ours.column > 0 && ours.column == theirs.column && isMapping(expected):
	// commentPattern also matches a # within a value. That affects only which side's layout is kept.
	case slices.Equal(commentPattern.FindAllString(ours.body, -1), commentPattern.FindAllString(base.body, -1)):
		return leading + theirs.body
	default:
		return leading + ours.body
	}
	var merged strings.Builder
	merged.WriteString(leading + selectChanged(base.header, ours.header, theirs.header))
	_, values := listEntries(expected)
	for _, key := range mergeKeyOrder(base.keys, ours.keys, theirs.keys) {
		_, inBase := base.children[key]
		ourChild, inOurs := ours.children[key]
		theirChild, inTheirs := theirs.children[key]
		switch isMergeKey := key == "<<"; {
		case values[key] == nil && (!isMergeKey || inBase && inOurs != inTheirs):
		case inOurs && inTheirs:
			merged.WriteString(mergeSections(base.children[key], ourChild, theirChild, values[key]))
		default: // One of the two is empty.
			merged.WriteString(ourChild.leading + ourChild.body + theirChild.leading + theirChild.body)
		}
	}
	return merged.String() + selectChanged(base.footer, ours.footer, theirs.footer)
}

// maxPatches bounds patchText, which parses the text again after each edit.
const maxPatches = 500

func (s Schema) isEqual(path []string, a, b *yaml.Node) bool {
	_, differs := s.findDifference(path, a, b)
	return !differs
}

// findDifference returns the first path at which two expanded nodes differ. Either node may be nil.
func (s Schema) findDifference(path []string, actual, expected *yaml.Node) (_ []string, differs bool) {
	switch {
	case actual == nil || expected == nil:
		return path, actual != expected
	case actual.Kind != expected.Kind || isNull(actual) != isNull(expected) || actual.Value != expected.Value:
		return path, true
	case actual.Kind != yaml.MappingNode:
		isEqual := func(a, b *yaml.Node) bool { return Schema{}.isEqual(nil, a, b) }
		return path, !slices.EqualFunc(actual.Content, expected.Content, isEqual)
	}
	actualKeys, actualValues := listEntries(actual)
	expectedKeys, expectedValues := listEntries(expected)
	for _, key := range mergeKeyOrder(nil, expectedKeys, actualKeys) {
		if inner, differs := s.findDifference(append(slices.Clip(path), key), actualValues[key], expectedValues[key]); differs {
			return inner, true
		}
	}
	return path, matchesAny(s.Ordered, path) && !slices.Equal(actualKeys, expectedKeys)
}

// patchText edits source, one path at a time, until its expanded tree equals expected.
func (s Schema) patchText(source string, expected *yaml.Node) (string, error) {
	for range maxPatches {
		text, actual, err := parseForMerge(source)
		if err != nil {
			return "", err
		}
		path, differs := s.findDifference(nil, actual, expected)
		if !differs {
			return source, nil
		}
		source = text.copyValue(path, expected)
	}
	return "", fmt.Errorf("the merge needs more than %d edits; format both texts alike", maxPatches)
}

// copyValue returns the text with the value that the tree from has at path. Where path leads into an alias or an
// inherited key, it writes out the enclosing value instead, so that the anchor's other users keep theirs.
func (t *Text) copyValue(path []string, from *yaml.Node) string {
	node := t.Root
	for depth, key := range path {
		_, values := listEntries(from)
		index := findKeyIndex(node, key)
		switch {
		case node.Kind == yaml.AliasNode, index < 0 && values[key] == nil:
			return t.setValue(path[:depth], from)
		case index < 0:
			return t.setValue(path[:depth+1], values[key])
		case values[key] == nil:
			return t.ApplySplices(t.buildRemoval(pathMatch{parent: node, index: index}))
		}
		node, from = node.Content[index+1], values[key]
	}
	return t.setValue(path, from)
}
