package yamlconfig

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"
)

var seedCount = flag.Uint64("seeds", 500, "the number of random merges")

// flattenText maps the path of each value that is no mapping to that value. It uses the library's decoder, so
// that it shares no code with Merge.
func flattenText(t *testing.T, source string) map[string]string {
	var root any
	require.NoError(t, yaml.Unmarshal([]byte(source), &root), source)
	values := map[string]string{}
	var visit func(path string, value any)
	visit = func(path string, value any) {
		if mapping, ok := value.(map[string]any); ok {
			for key, inner := range mapping {
				visit(path+key+"/", inner)
			}
		} else if value != nil {
			values[path] = fmt.Sprintf("%#v", value)
		}
	}
	visit("", root)
	return values
}

// randomNode is a value of a generated document. It is a mapping if scalar is empty.
type randomNode struct {
	key, scalar, comment string
	isFlow               bool
	children             []randomNode
}

type generator struct{ *rand.Rand }

func (g generator) selectOne(options ...string) string { return options[g.IntN(len(options))] }

func (g generator) generateNode(key string, depth int) randomNode {
	node := randomNode{key: key, isFlow: g.IntN(4) == 0, comment: g.selectOne("", "", "", fmt.Sprint("# note ", g.Int()))}
	switch {
	case key == "<<":
		node.scalar = "*mapping"
	case depth >= 3 || g.IntN(4) < depth:
		node.scalar = g.selectOne("1", "2", "true", "5m", "[a, b]", `"a # b"`, `"12"`, `"x\ny"`, "金额", "*scalar", "*mapping")
	default:
		for range 1 + g.IntN(4) {
			g.insertChild(&node, depth)
		}
	}
	return node
}

func (g generator) insertChild(node *randomNode, depth int) {
	key := g.selectOne("a", "b", "c", "d", "e", "f", "<<")
	if !slices.ContainsFunc(node.children, func(child randomNode) bool { return child.key == key }) {
		index := min(g.IntN(2*len(node.children)+1), len(node.children))
		node.children = slices.Insert(node.children, index, g.generateNode(key, depth+1))
	}
}

// mutateNode returns a copy of a mapping with one random change.
func (g generator) mutateNode(node randomNode, depth int) randomNode {
	node.children = slices.Clone(node.children)
	if len(node.children) == 0 || g.IntN(4) == 0 {
		g.insertChild(&node, depth)
		return node
	}
	index := g.IntN(len(node.children))
	switch child := &node.children[index]; {
	case child.scalar == "" && g.IntN(5) > 0:
		*child = g.mutateNode(*child, depth+1)
	case g.IntN(4) == 0:
		node.children = slices.Delete(node.children, index, index+1)
	case g.IntN(5) == 0:
		child.isFlow, child.comment = !child.isFlow, "# edited"
	case g.IntN(6) == 0:
		slices.Reverse(node.children)
	default:
		*child = g.generateNode(child.key, depth+1)
	}
	return node
}

func (n randomNode) formatFlow() string {
	if n.scalar != "" {
		return n.scalar
	}
	var entries []string
	for _, child := range n.children {
		entries = append(entries, child.key+": "+child.formatFlow())
	}
	return "{" + strings.Join(entries, ", ") + "}"
}

func (n randomNode) formatBlock(indent, step string) string {
	if n.scalar != "" || n.isFlow || len(n.children) == 0 {
		return strings.TrimRight(indent+n.key+": "+n.formatFlow()+" "+n.comment, " ") + "\n"
	}
	text := indent + n.comment + "\n" + indent + n.key + ":\n"
	for _, child := range n.children {
		text += child.formatBlock(indent+step, step)
	}
	return text
}

// generateEdit returns a document with some changes to root, and sometimes to the anchors and the indentation.
func (g generator) generateEdit(root randomNode) string {
	for range 1 + g.IntN(3) {
		root = g.mutateNode(root, 0)
	}
	anchors := strings.Replace(randomAnchors, g.selectOne("s1", "m1", "-", "-", "-", "-"), g.selectOne("v1", "v2"), 1)
	text := anchors + root.formatBlock("", g.selectOne("  ", "  ", "  ", "  ", "    "))
	if g.IntN(8) == 0 {
		text = strings.NewReplacer("&scalar", "&renamed", "*scalar", "*renamed").Replace(text)
	}
	return text
}

const randomAnchors = "scalar: &scalar s1\nmapping: &mapping\n  a: m1\n  b: {c: m2}\n"

func TestMergedPathsHaveTheValueOfTheSideThatChangedThem(t *testing.T) {
	conflictCount := 0
	for seed := range *seedCount {
		g := generator{rand.New(rand.NewPCG(seed, 0))}
		root := g.generateNode("root", 0)
		base, ours, theirs := randomAnchors+root.formatBlock("", "  "), g.generateEdit(root), g.generateEdit(root)
		merged, conflicts, err := Merge(base, ours, theirs, Schema{}, nil)
		var resolutions []Resolution
		for _, c := range conflicts {
			resolutions = append(resolutions, Resolution{c.Path, g.selectOne(Ours, Theirs)})
			require.True(t, c.Ours != c.Base && c.Theirs != c.Base && c.Ours != c.Theirs, "seed %d: %+v is no conflict", seed, c)
		}
		if len(conflicts) > 0 {
			conflictCount++
			merged, _, err = Merge(base, ours, theirs, Schema{}, resolutions)
		}
		description := fmt.Sprintf("seed %d\n--- base\n%s--- ours\n%s--- theirs\n%s--- merged\n%s",
			seed, base, ours, theirs, merged)
		require.NoError(t, err, description)

		baseValues, actual := flattenText(t, base), flattenText(t, merged)
		sides := map[string]map[string]string{Ours: flattenText(t, ours), Theirs: flattenText(t, theirs)}
		paths := maps.Clone(actual)
		maps.Copy(paths, sides[Ours])
		maps.Copy(paths, sides[Theirs])
		for path := range paths {
			side := Ours
			coversPath := func(r Resolution) bool { return strings.HasPrefix(path, strings.Join(r.Path, "/")+"/") }
			if index := slices.IndexFunc(resolutions, coversPath); index >= 0 {
				side = resolutions[index].Keep
			} else if sides[Ours][path] == baseValues[path] {
				side = Theirs
			} else {
				require.Contains(t, []string{baseValues[path], sides[Ours][path]}, sides[Theirs][path],
					"unreported conflict at %s, %s", path, description)
			}
			require.Equal(t, sides[side][path], actual[path], "path %s, %s", path, description)
		}
	}
	t.Logf("%d of %d merges had conflicts", conflictCount, *seedCount)
	require.InDelta(t, 0.5, float64(conflictCount)/float64(*seedCount), 0.4,
		"the generator must produce both clean merges and conflicts")
}
