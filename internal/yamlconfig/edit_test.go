package yamlconfig

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

const sample = `# The top.
teams:
  甲方:   {receivers: [a], owns: [x]}   # aligned

rules:
  # About one.
  one:
    key: &key row.no   # the key
    check: |   # a header
      a # not a comment
      && b
    trigger:
      - a
    empty:
    # last: of one

  two: {key: *key, note: "a \" # b"}
  three: &three {}
  four: *three
`

func applyEdit(source, path, change string) (string, error) {
	text, err := Parse(source)
	if err != nil {
		return "", err
	}
	e := Edit{Path: strings.Split(path, ".")}
	if name, renames := strings.CutPrefix(change, "as "); renames {
		e.Rename = name
	} else {
		e.Value = json.RawMessage(change)
	}
	return text.ApplyEdit(e)
}

func TestApplyEditPreservesOtherText(t *testing.T) {
	for _, c := range []struct{ path, change, before, after string }{
		{"rules.one.key", `"row.id"`, "row.no", "row.id"},
		{"rules.one.key", `"!has(row.a) ? 1 : 2"`, "row.no", `"!has(row.a) ? 1 : 2"`},
		{"rules.one.check", `"round(a, 2) == '是'"`, "|   # a header\n      a # not a comment\n      && b", "round(a, 2) == '是'"},
		{"rules.one.trigger", `["a", "b"]`, "trigger:\n      - a", "trigger: [a, b]"},
		{"rules.one.empty", `"12.50"`, "empty:", "empty: 12.50"},
		{"rules.one.empty.z.a", `"null"`, "empty:", "empty:\n      z:\n        a: \"null\""},
		{"rules.one.shadow", `true`, "empty:\n", "empty:\n    shadow: true\n"},
		{"rules.five", `{"z": {}, "a": "x\ny"}`, "*three\n", "*three\n  five:\n    z: {}\n    a: \"x\\ny\"\n"},
		{"rules.two.key", `"round(a, 2)"`, "*key", `"round(a, 2)"`},
		{"rules.two.map.a", `"b"`, `# b"}`, `# b", map: {a: b}}`},
		{"rules.three.a", `"b"`, "&three {}", "&three {a: b}"},
		{"teams.甲方.owns", `["y, z"]`, "[x]", `["y, z"]`},
		{"teams.甲方.owns", ``, ", owns: [x]", ""},
		{"teams.甲方.receivers", `null`, "receivers: [a], ", ""},
		{"teams.甲方", `as a: b`, "甲方", `"a: b"`},
		{"rules.one.trigger", ``, "    trigger:\n      - a\n", ""},
		{"rules.one", ``, sample[strings.Index(sample, "  # About"):strings.Index(sample, "\n  two")], ""},
		{"rules.none.a", ``, "", ""},
	} {
		for _, newline := range []string{"\n", "\r\n"} {
			edited, err := applyEdit(strings.ReplaceAll(sample, "\n", newline), c.path, c.change)
			require.NoError(t, err, c.path)
			require.Equal(t, strings.ReplaceAll(strings.Replace(sample, c.before, c.after, 1), "\n", newline), edited, c.path)
		}
	}
	_, err := applyEdit(sample, "rules.four.a", `"b"`)
	require.ErrorContains(t, err, "comes from an anchor")
	_, err = applyEdit(sample, "rules.four", "as two")
	require.ErrorContains(t, err, "is taken")
}

func TestListCommentsAndFindPathAt(t *testing.T) {
	text, err := Parse(sample)
	require.NoError(t, err)
	var comments []string
	for _, span := range text.ListComments() {
		comments = append(comments, sample[span.Start:span.End])
	}
	require.Equal(t, []string{"# The top.", "# aligned", "# About one.", "# the key", "# a header", "# last: of one"}, comments)
	require.Equal(t, []string{"rules", "one", "check"}, text.FindPathAt(11, 8))
	require.Equal(t, []string{"rules", "one"}, text.FindPathAt(8, 5))
	require.Equal(t, []string{"teams", "甲方", "owns", "0"}, text.FindPathAt(3, 33))
}

func TestEncodeOutlineExpandsAliasesWithinALimit(t *testing.T) {
	outline := func(source string) (string, error) {
		text, err := Parse(source)
		require.NoError(t, err)
		json, err := text.EncodeOutline()
		return string(json), err
	}
	actual, err := outline("z: &z {b: 0.10, a: ~}\na: {<<: [*z], b: [true]}")
	require.NoError(t, err)
	require.Equal(t, `{"z":{"b":"0.10","a":null},"a":{"b":["true"],"a":null}}`, actual)
	_, err = outline("a: &a {<<: [*a, *a]}")
	require.ErrorContains(t, err, "too large")
}

func FuzzApply(f *testing.F) {
	f.Add(sample, "rules.one.key", "a")
	f.Fuzz(func(t *testing.T, source, path, value string) {
		quoted, _ := json.Marshal(value)
		if edited, err := applyEdit(source, path, string(quoted)); err == nil {
			require.NotEmpty(t, edited)
			text, _ := Parse(source)
			text.ListComments()
			_, _ = applyEdit(source, path, "")
		}
	})
}
