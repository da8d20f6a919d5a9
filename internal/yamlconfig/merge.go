package yamlconfig

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// Schema identifies the mappings that Merge must not simply merge by key. In its patterns, "*" matches any key.
type Schema struct {
	// Ordered matches the mappings whose key order has a meaning.
	Ordered [][]string
	// Entities matches the mappings that define one named thing. Two that are added under one name conflict.
	Entities [][]string
}

func matchesAny(patterns [][]string, path []string) bool {
	return slices.ContainsFunc(patterns, func(pattern []string) bool {
		return slices.EqualFunc(pattern, path, func(expected, key string) bool { return expected == "*" || expected == key })
	})
}

// Conflict is a path that both sides changed, to different values. A value is YAML, or empty if the path is absent.
type Conflict struct {
	Path   []string `json:"path"`
	Base   string   `json:"base"`
	Ours   string   `json:"ours"`
	Theirs string   `json:"theirs"`
}

// The values of Resolution.Keep.
const (
	Ours   = "ours"
	Theirs = "theirs"
)

// Resolution selects one side's value for a Conflict.
type Resolution struct {
	Path []string `json:"path"`
	Keep string   `json:"keep"`
}

// Merge is a three-way merge by path. In the result, with aliases expanded, each path has the value of the side
// that changed it; a list is one value. Comments and layout are merged entry by entry. If a conflict has no
// resolution, Merge returns the unresolved conflicts and no text.
func Merge(base, ours, theirs string, schema Schema, resolutions []Resolution) (string, []Conflict, error) {
	for _, r := range resolutions {
		if r.Keep != Ours && r.Keep != Theirs {
			return "", nil, fmt.Errorf("the resolution of %s has keep %q; expected %q or %q",
				strings.Join(r.Path, "."), r.Keep, Ours, Theirs)
		}
	}
	if theirs == base {
		return ours, nil, nil
	}
	var texts [3]*Text
	var roots [3]*yaml.Node
	for i, source := range []string{base, ours, theirs} {
		var err error
		texts[i], roots[i], err = parseForMerge(source)
		if err != nil {
			return "", nil, err
		}
	}
	m := &merger{Schema: schema, resolutions: resolutions}
	expected := m.mergeValues(nil, roots[0], roots[1], roots[2])
	if len(m.conflicts) > 0 {
		return "", m.conflicts, nil
	}
	merged, err := schema.patchText(mergeLayout(texts, expected), expected)
	if err != nil { // One side may have removed an anchor that the other side uses.
		for i, text := range texts {
			texts[i], err = Parse(text.inlineAliases())
			if err != nil {
				return "", nil, err
			}
		}
		merged, err = schema.patchText(mergeLayout(texts, expected), expected)
	}
	return merged, nil, err
}

// parseForMerge returns a text that ends with a newline, and its expanded tree.
func parseForMerge(source string) (*Text, *yaml.Node, error) {
	text, err := Parse(strings.TrimSuffix(source, "\n") + "\n")
	if err == nil && text.Root.Kind != yaml.MappingNode {
		err = errors.New("the document is not a YAML mapping")
	}
	text.Walk(func(_ []string, node *yaml.Node, _ bool) {
		if node.Kind != yaml.MappingNode || err != nil {
			return
		}
		_, values := listEntries(node)
		for pair := range slices.Chunk(node.Content, 2) {
			if values[pair[0].Value] != pair[1] { // The merge would drop one of the values.
				err = fmt.Errorf("line %d: duplicate key %s", pair[0].Line, pair[0].Value)
			}
		}
	})
	if err != nil {
		return nil, nil, err
	}
	root, err := expandAliases(text.Root)
	return text, root, err
}

type merger struct {
	Schema
	resolutions []Resolution
	conflicts   []Conflict
}

// mergeValues merges three expanded nodes. A nil node stands for an absent path.
func (m *merger) mergeValues(path []string, base, ours, theirs *yaml.Node) *yaml.Node {
	switch {
	case m.isEqual(path, ours, base), m.isEqual(path, ours, theirs):
		return theirs
	case m.isEqual(path, theirs, base):
		return ours
	case m.canMergeByKey(path, base, ours, theirs):
		return m.mergeMappings(path, base, ours, theirs)
	}
	index := slices.IndexFunc(m.resolutions, func(r Resolution) bool { return slices.Equal(r.Path, path) })
	if index < 0 {
		conflict := Conflict{slices.Clone(path), formatNode(base), formatNode(ours), formatNode(theirs)}
		m.conflicts = append(m.conflicts, conflict)
	} else if m.resolutions[index].Keep == Ours {
		return ours
	}
	return theirs
}

func (m *merger) canMergeByKey(path []string, base, ours, theirs *yaml.Node) bool {
	// A block mapping is null once its last entry is removed.
	isMappingOrNull := func(node *yaml.Node) bool { return isMapping(node) || node != nil && isNull(node) }
	switch {
	case !isMappingOrNull(ours) || !isMappingOrNull(theirs):
		return false
	case base == nil:
		return !matchesAny(m.Entities, path)
	}
	baseKeys, _ := listEntries(base)
	ourKeys, _ := listEntries(ours)
	theirKeys, _ := listEntries(theirs)
	hasOrderConflict := isReordered(baseKeys, ourKeys) && isReordered(baseKeys, theirKeys) && isReordered(ourKeys, theirKeys)
	return isMappingOrNull(base) && (!hasOrderConflict || !matchesAny(m.Ordered, path))
}

func (m *merger) mergeMappings(path []string, base, ours, theirs *yaml.Node) *yaml.Node {
	baseKeys, baseValues := listEntries(base)
	ourKeys, ourValues := listEntries(ours)
	theirKeys, theirValues := listEntries(theirs)
	merged := &yaml.Node{Kind: yaml.MappingNode}
	for _, key := range mergeKeyOrder(baseKeys, ourKeys, theirKeys) {
		if value := m.mergeValues(append(path, key), baseValues[key], ourValues[key], theirValues[key]); value != nil {
			merged.Content = append(merged.Content, newScalar(key), value)
		}
	}
	return merged
}

func toSet(keys []string) map[string]bool {
	set := make(map[string]bool, len(keys))
	for _, key := range keys {
		set[key] = true
	}
	return set
}

// isReordered reports whether the keys that a and b share are in different orders.
func isReordered(a, b []string) bool {
	intersect := func(keys []string, other map[string]bool) []string {
		return slices.DeleteFunc(slices.Clone(keys), func(key string) bool { return !other[key] })
	}
	return !slices.Equal(intersect(a, toSet(b)), intersect(b, toSet(a)))
}

// mergeKeyOrder returns the union of ours and theirs, in the order of the side that reordered base. A key that
// only the other side has stays before the next key that both sides have.
func mergeKeyOrder(base, ours, theirs []string) (keys []string) {
	primary, secondary := theirs, ours
	if isReordered(base, ours) {
		primary, secondary = ours, theirs
	}
	inPrimary, preceding := toSet(primary), map[string][]string{}
	var pending []string
	for _, key := range secondary {
		if inPrimary[key] {
			preceding[key], pending = pending, nil
		} else {
			pending = append(pending, key)
		}
	}
	for _, key := range primary {
		keys = append(append(keys, preceding[key]...), key)
	}
	return append(keys, pending...)
}
