package config

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"

	"tallygate/internal/suggest"
)

// Diagnostic is one error in a file. Line and Column start at 1.
type Diagnostic struct {
	File    string `json:"file"`
	Line    int    `json:"line"`
	Column  int    `json:"column"`
	Message string `json:"message"`
}

func (d Diagnostic) String() string {
	return fmt.Sprintf("%s:%d:%d: %s", d.File, d.Line, d.Column, d.Message)
}

// Diagnostics are the errors of one file, in order of position.
type Diagnostics []Diagnostic

func (d Diagnostics) Error() string {
	lines := make([]string, len(d))
	for i, diagnostic := range d {
		lines[i] = diagnostic.String()
	}
	return strings.Join(lines, "\n")
}

func compareDiagnostics(a, b Diagnostic) int { return cmp.Or(a.Line-b.Line, a.Column-b.Column) }

const maxDiagnostics = 50

type nodeSet = map[*yaml.Node]bool

type document struct {
	file, text string
	// lines are in runes, as the parser's columns are.
	lines       [][]rune
	diagnostics Diagnostics
	// visitCount counts decoded nodes, because aliases can expand a small file exponentially.
	visitCount int
	secrets    *secretIndex
	// ignored has the keys that start with "x-".
	ignored nodeSet
	// decoding has the mappings on the current path, to detect one that contains itself.
	decoding nodeSet
	// values caches the entries of each mapping that Descend has entered.
	values map[*yaml.Node]map[string]*yaml.Node
}

func newDocument(file, text string, localSecrets map[string]Secret) *document {
	d := &document{
		file: file, text: text, secrets: newSecretIndex(localSecrets),
		ignored: nodeSet{}, decoding: nodeSet{}, values: map[*yaml.Node]map[string]*yaml.Node{},
	}
	for line := range strings.SplitSeq(text, "\n") {
		d.lines = append(d.lines, []rune(line))
	}
	return d
}

// isAtLimit reports whether further diagnostics are dropped, so that callers can skip computing them.
func (d *document) isAtLimit() bool { return len(d.diagnostics) >= maxDiagnostics }

// getLine returns nil if number, which starts at 1, is out of range.
func (d *document) getLine(number int) []rune {
	if number < 1 || number > len(d.lines) {
		return nil
	}
	return d.lines[number-1]
}

// Cursor points to a YAML node, and records diagnostics at its position and path.
type Cursor struct {
	doc  *document
	node *yaml.Node
	path string
}

func (c Cursor) withNode(node *yaml.Node) Cursor { return Cursor{c.doc, node, c.path} }

func (c Cursor) newChild(key string, node *yaml.Node) Cursor {
	return Cursor{c.doc, node, strings.TrimPrefix(c.path+"."+key, ".")}
}

// Descend follows mapping keys or list indexes. For a missing key it extends the path and keeps the node.
func (c Cursor) Descend(keys ...string) Cursor {
	for _, key := range keys {
		node := c.node
		if i, err := strconv.Atoi(key); err == nil && node.Kind == yaml.SequenceNode && i < len(node.Content) {
			node = node.Content[i]
		} else if node.Kind == yaml.MappingNode {
			node = cmp.Or(c.getValuesByKey()[key], node)
		}
		c = c.newChild(key, resolveAlias(node))
	}
	return c
}

func (c Cursor) getValuesByKey() map[string]*yaml.Node {
	if c.doc.values[c.node] == nil {
		c.doc.values[c.node] = map[string]*yaml.Node{}
		for _, e := range c.listEntries() {
			c.doc.values[c.node][e.key.Value] = e.value
		}
	}
	return c.doc.values[c.node]
}

// NewDiagnostic returns message at the cursor's position, without recording it.
func (c Cursor) NewDiagnostic(message string) Diagnostic {
	return Diagnostic{c.doc.file, c.node.Line, c.node.Column, message}
}

func (c Cursor) Errorf(format string, args ...any) {
	c.addDiagnostic(c.node.Line, c.node.Column, fmt.Sprintf(format, args...))
}

func (c Cursor) addDiagnostic(line, column int, message string) {
	if c.path != "" {
		message = c.path + ": " + message
	}
	diagnostic := Diagnostic{c.doc.file, line, column, message}
	if !c.doc.isAtLimit() && !slices.Contains(c.doc.diagnostics, diagnostic) {
		c.doc.diagnostics = append(c.doc.diagnostics, diagnostic)
	}
}

// Err returns the Diagnostics recorded for the document, or nil.
func (c Cursor) Err() error {
	if len(c.doc.diagnostics) == 0 {
		return nil
	}
	slices.SortStableFunc(c.doc.diagnostics, compareDiagnostics)
	return c.doc.diagnostics
}

// ResolveReference returns the entry called name. If there is none, it records a diagnostic that mentions kind.
func ResolveReference[T interface {
	namedEntry
	comparable
}](cursor Cursor, kind string, entries []T, name string) T {
	found := Find(entries, name)
	if none := new(T); found == *none && !cursor.doc.isAtLimit() {
		cursor.Errorf("there is no %s named %q%s", kind, name, suggest.FormatHint(name, ListNames(entries)))
	}
	return found
}

func validateAddress(cursor Cursor, address string) {
	_, port, err := net.SplitHostPort(address)
	if _, portErr := strconv.ParseUint(port, 10, 16); err != nil || portErr != nil {
		cursor.Errorf("%q is not an address such as 127.0.0.1:8080", address)
	}
}

// syntaxHints are the common causes of a syntax error. Each pattern's group captures the offending character.
var syntaxHints = []struct {
	pattern *regexp.Regexp
	cause   string
}{
	{regexp.MustCompile(`^ *(\t)`), "YAML is indented with spaces, not tabs"},
	{
		regexp.MustCompile(`^ *(?:[\pL\pN_.-]+:)?([\x{a0}\x{3000}])`),
		"this is a no-break or full-width space; type a plain one",
	},
	{regexp.MustCompile(`^ *[\pL\pN_.-]+(：)`), "this is a full-width colon; type a plain one and a space"},
	{regexp.MustCompile(`^ *[\pL\pN_.-]+(:)[^\s/]`), "a key's colon needs a space after it"},
}

// explainSyntaxError converts err to a Diagnostics with a hint. The parser often reports the line after the cause.
func (d *document) explainSyntaxError(err error) error {
	loadErr, ok := errors.AsType[*yaml.LoadError](err)
	if !ok {
		return fmt.Errorf("%s: %w", d.file, err)
	}
	line := max(loadErr.Mark.Line, 1)
	for _, candidate := range []int{line, loadErr.ContextMark.Line, line - 1} {
		text := string(d.getLine(candidate))
		for _, hint := range syntaxHints {
			if found := hint.pattern.FindStringSubmatchIndex(text); found != nil {
				return Diagnostics{{d.file, candidate, 1 + utf8.RuneCountInString(text[:found[2]]), hint.cause}}
			}
		}
	}
	column := max(loadErr.Mark.Column, 1)
	suggestion := "a value that contains YAML indicators, such as ': ', !, *, { or [, needs quotes"
	lineText := d.getLine(line)
	isAtIndentation := strings.TrimSpace(string(lineText[:min(column-1, len(lineText))])) == ""
	if strings.HasPrefix(loadErr.Message, "did not find expected key") && isAtIndentation {
		suggestion = "the line is not indented like its sibling keys"
	}
	return Diagnostics{{d.file, line, column, loadErr.Message + "; " + suggestion}}
}

// validateEncoding reports the position of the first invalid UTF-8 byte, which the parser's error lacks.
func (d *document) validateEncoding() error {
	line, column := 1, 1
	for i, r := range d.text {
		if r == utf8.RuneError && !strings.HasPrefix(d.text[i:], string(utf8.RuneError)) {
			return Diagnostics{{d.file, line, column, "this is not UTF-8 text: save the file as UTF-8"}}
		}
		column++
		if r == '\n' {
			line, column = line+1, 1
		}
	}
	return nil
}
