package yamlconfig

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const mergeBase = `# Header.

x-grace: &grace 1m
x-defaults: &defaults {team: a, retain: 9d}
topics:
  "pay*": {team: a}   # all payments
  "*": {team: b}
rules:
  # About one.
  one:
    <<: *defaults
    grace: *grace
    receivers: [chat]

  last:
    team: a
    check: |
      x > 0
`

var testSchema = Schema{Ordered: [][]string{{"topics"}}, Entities: [][]string{{"rules", "*"}}}

// editBase applies pairs of old and new text to mergeBase. An empty old text appends.
func editBase(t *testing.T, pairs ...string) string {
	text := mergeBase
	for i := 0; i < len(pairs); i += 2 {
		require.Contains(t, text, pairs[i])
		if pairs[i] == "" {
			text += pairs[i+1]
		} else {
			text = strings.Replace(text, pairs[i], pairs[i+1], 1)
		}
	}
	return text
}

func TestMergeAppliesEachChangeAtItsPath(t *testing.T) {
	const newRule = "  new:\n    team: b\n"
	for name, c := range map[string]struct{ ours, theirs, expected []string }{
		"a key of the last rule, and an appended rule": {
			[]string{"", "    shadow: true\n"}, []string{"", newRule}, nil,
		},
		"two appended rules": {
			[]string{"", "  ours: {}\n"}, []string{"", newRule}, []string{"", newRule + "  ours: {}\n"},
		},
		"two keys on one line": {
			[]string{"{team: b}", "{team: c}"}, []string{"}\nrules", ", mode: mark}\nrules"}, nil,
		},
		"a comment and the value on its line": {
			[]string{"all payments", "payments"}, []string{"{team: a}  ", "{team: c}  "}, nil,
		},
		"comments on both sides": {
			[]string{"About one", "The first"}, []string{"Header", "Title", "[chat]", "[mail] # moved"}, nil,
		},
		"a removed rule": {
			[]string{"\n  last:\n    team: a\n    check: |\n      x > 0\n", ""}, []string{"[chat]", "[]"}, nil,
		},
		"an anchor's value": {
			[]string{"&grace 1m", "&grace 2m"}, []string{"", newRule}, nil,
		},
		"an inherited key": {
			[]string{"retain: 9d", "retain: 8d"}, []string{"[chat]\n", "[chat]\n    team: b\n"}, nil,
		},
		"a glob's position": {
			[]string{"topics:\n", "topics:\n  payout*: {}\n"}, []string{"rules:\n", "  log: {}\nrules:\n"}, nil,
		},
		"a new alias keeps the value that its author saw": {
			[]string{"&grace 1m", "&grace 2m"}, []string{"", "    grace: *grace\n"},
			[]string{"&grace 1m", "&grace 2m", "", "    grace: 1m\n"},
		},
		"a new alias of a removed anchor": {
			[]string{"x-grace: &grace 1m\n", "", "*grace", "1m"}, []string{"", "    grace: *grace\n"},
			[]string{"x-grace: &grace 1m\n", "", "*grace", "1m", "*defaults", "{team: a, retain: 9d}", "", "    grace: 1m\n"},
		},
	} {
		if c.expected == nil {
			c.expected = append(c.ours, c.theirs...)
		}
		for _, newline := range []string{"\n", "\r\n"} {
			convert := strings.NewReplacer("\n", newline).Replace
			ours, theirs := convert(editBase(t, c.ours...)), convert(editBase(t, c.theirs...))
			merged, conflicts, err := Merge(convert(mergeBase), ours, theirs, testSchema, nil)
			require.NoError(t, err, name)
			require.Empty(t, conflicts, name)
			require.Equal(t, convert(editBase(t, c.expected...)), merged, name)
		}
	}
}

func TestMergeReportsBothValuesOfAConflict(t *testing.T) {
	for _, c := range []struct {
		ours, theirs []string
		expected     Conflict
	}{
		{
			[]string{"x > 0", "x > 1"}, []string{"|\n      x > 0", "x > 2"},
			Conflict{[]string{"rules", "last", "check"}, `"x > 0\n"`, `"x > 1\n"`, "x > 2"},
		},
		{
			[]string{"[chat]", "[chat, a]"}, []string{"[chat]", "[b]"},
			Conflict{[]string{"rules", "one", "receivers"}, "[chat]", "[chat, a]", "[b]"},
		},
		{
			[]string{"  \"*\": {team: b}\n", ""}, []string{"{team: b}", "{team: c}"},
			Conflict{[]string{"topics", "*"}, "team: b", "", "team: c"},
		},
		{
			[]string{"", "  new: {shadow: true}\n"}, []string{"", "  new: {team: b}\n"},
			Conflict{[]string{"rules", "new"}, "", "shadow: true", "team: b"},
		},
	} {
		sides := map[string]string{Ours: editBase(t, c.ours...), Theirs: editBase(t, c.theirs...)}
		merged, conflicts, err := Merge(mergeBase, sides[Ours], sides[Theirs], testSchema, nil)
		require.NoError(t, err)
		require.Empty(t, merged)
		require.Equal(t, []Conflict{c.expected}, conflicts)
		for keep, text := range sides {
			merged, _, err = Merge(mergeBase, sides[Ours], sides[Theirs], testSchema, []Resolution{{c.expected.Path, keep}})
			require.NoError(t, err)
			require.Equal(t, flattenText(t, text), flattenText(t, merged))
		}
	}
}

func TestMergeRejectsInvalidInput(t *testing.T) {
	theirs := editBase(t, "1m", "2m")
	for ours, message := range map[string]string{
		"a: [": "line", "- a": "not a YAML mapping", mergeBase + "  one: {}\n": "duplicate key one",
	} {
		_, _, err := Merge(mergeBase, ours, theirs, testSchema, nil)
		require.ErrorContains(t, err, message)
	}
	_, _, err := Merge(mergeBase, mergeBase, theirs, testSchema, []Resolution{{[]string{"a"}, "mine"}})
	require.ErrorContains(t, err, `keep "mine"`)
}
