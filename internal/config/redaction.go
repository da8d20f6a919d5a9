package config

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"

	"tallygate/internal/yamlconfig"
)

// MarshalRedacted returns the normalized YAML that is published to other processes. It has no secrets, comments or
// process-local sections. Files that differ only in layout give the same text.
func (t *Topology) MarshalRedacted() (string, error) {
	var text strings.Builder
	encoder := yaml.NewEncoder(&text)
	encoder.SetIndent(2)
	if err := encoder.Encode(t.root.copyRedacted(nodeSet{})); err != nil {
		return "", err
	}
	if text.Len() > MaxFileBytes {
		return "", fmt.Errorf("with its aliases expanded, %s is larger than %d bytes", t.File, MaxFileBytes)
	}
	return text.String(), encoder.Close()
}

// copyRedacted returns the redacted tree at c with aliases expanded. It adds the nodes that it reads to used.
func (c Cursor) copyRedacted(used nodeSet) *yaml.Node {
	used[c.node] = true
	node := &yaml.Node{Kind: c.node.Kind, Tag: c.node.ShortTag(), Value: c.node.Value}
	if c.doc.secrets.isLiteral[c.node] {
		node.Tag, node.Value = "!!str", secretPlaceholder
	}
	switch node.Kind {
	case yaml.SequenceNode:
		for _, item := range c.node.Content {
			node.Content = append(node.Content, c.withNode(resolveAlias(item)).copyRedacted(used))
		}
	case yaml.MappingNode:
		for _, e := range c.listEntries() {
			if !c.doc.ignored[e.key] && (c.path != "" || !isLocalSection(e.key.Value)) {
				key := Cursor{c.doc, e.key, "key"}.copyRedacted(used)
				node.Content = append(node.Content, key, c.newChild(e.key.Value, e.value).copyRedacted(used))
			}
		}
	}
	return node
}

// ListRedactedFields returns the fields that MarshalRedacted omits, which each process reads from its own file.
func (t *Topology) ListRedactedFields() (names []string) {
	for name, value := range t.root.doc.secrets.values {
		if !value.isReference() && !strings.HasPrefix(name, "kafka.") && !strings.HasPrefix(name, "console.") {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// ListSections returns the top-level keys of MarshalRedacted's text.
func (t *Topology) ListSections() (keys []string) {
	for pair := range slices.Chunk(t.root.copyRedacted(nodeSet{}).Content, 2) {
		keys = append(keys, pair[0].Value)
	}
	return keys
}

// MarshalPath is MarshalRedacted for the value at path, without its keys in except. It returns "" if the value is
// absent or empty.
func (t *Topology) MarshalPath(path []string, except ...string) string {
	cursor := t.root
	for _, key := range path {
		inner := cursor.Descend(key)
		if inner.node == cursor.node {
			return ""
		}
		cursor = inner
	}
	node := cursor.copyRedacted(nodeSet{})
	for i := len(node.Content) - 2; i >= 0 && node.Kind == yaml.MappingNode; i -= 2 {
		if slices.Contains(except, node.Content[i].Value) {
			node.Content = slices.Delete(node.Content, i, i+2)
		}
	}
	if isNull(node) || node.Kind == yaml.MappingNode && len(node.Content) == 0 {
		return ""
	}
	text, _ := yaml.Marshal(node) // It was parsed from YAML.
	return string(text)
}

// ParseWithSecrets parses a published text, and takes its secrets and process-local sections from t.
func (t *Topology) ParseWithSecrets(text string) (*Topology, error) {
	parsed, err := parseTopology(t.File, []byte(text), t.root.doc.secrets.values)
	if err != nil {
		return nil, err
	}
	parsed.Kafka, parsed.Console = t.Kafka, t.Console
	return parsed, nil
}

// Each published version has the file's source text, with its layout and comments, in addition to MarshalRedacted's
// text. GetRedactedSource removes what must not be published, and RestoreLocalSections reverses that.

type redactionKind int

const (
	literalSecret redactionKind = iota
	// unusedValue is a scalar that no setting refers to, such as an old secret under an x- key.
	unusedValue
	secretComment
	// localSection is a top-level section that applies to one process.
	localSection
)

// redaction replaces a part of the source text. name is the path of a value, the placeholder of a comment, or the
// key of the published section that precedes a local one.
type redaction struct {
	yamlconfig.Splice
	kind redactionKind
	name string
}

func isLocalSection(key string) bool { return key == "kafka" || key == "console" }

func (t *Topology) getSourceText() *yamlconfig.Text {
	return yamlconfig.New(t.root.doc.text, t.root.node)
}

var headerPattern = regexp.MustCompile(`^((?:#.*\n)+)\r?\n`)

// findHeader returns the comment at the start of text, if a blank line separates it from the first section.
func findHeader(text *yamlconfig.Text) string {
	if match := headerPattern.FindStringSubmatch(text.Source); match != nil {
		return match[1]
	}
	return ""
}

// splitSections returns the key and span of each top-level entry. A span includes the lines that precede its key.
func splitSections(text *yamlconfig.Text) (keys []string, spans []yamlconfig.Span) {
	if text.Root.Kind != yaml.MappingNode || text.Root.Style&yaml.FlowStyle != 0 {
		return nil, nil
	}
	for i, start := 0, len(findHeader(text)); i < len(text.Root.Content); i += 2 {
		end := max(start, text.GetEntrySpan(text.Root, i).End)
		keys, spans = append(keys, text.Root.Content[i].Value), append(spans, yamlconfig.Span{Start: start, End: end})
		start = end
	}
	return keys, spans
}

func (t *Topology) listRedactions(text *yamlconfig.Text) (redactions []redaction) {
	keys, spans := splitSections(text)
	for i, previousKey := 0, ""; i < len(keys); i++ {
		if isLocalSection(keys[i]) {
			redactions = append(redactions, redaction{yamlconfig.Splice{Span: spans[i]}, localSection, previousKey})
		} else {
			previousKey = keys[i]
		}
	}
	localSections, isUsed := slices.Clone(redactions), nodeSet{}
	t.root.copyRedacted(isUsed)
	secrets, lineHasSecret := t.root.doc.secrets, map[int]bool{}
	text.Walk(func(path []string, node *yaml.Node, isKey bool) {
		if node.Kind != yaml.ScalarNode {
			return
		}
		splice := yamlconfig.Splice{Span: text.GetSpan(node), Text: `"` + secretPlaceholder + `"`}
		isLiteral, isSecret := secrets.isLiteral[node]
		lineHasSecret[node.Line] = lineHasSecret[node.Line] || isSecret
		isUnused := !isKey && !isUsed[node] && !isNull(node) && !Secret(node.Value).isReference()
		if isLiteral {
			redactions = append(redactions, redaction{splice, literalSecret, fmt.Sprintf("%q", path)})
		} else if isUnused && len(path) > 0 && !isLocalSection(path[0]) {
			redactions = append(redactions, redaction{splice, unusedValue, fmt.Sprintf("%q", path)})
		}
	})
	commentCount, fragments := 0, secrets.listFragments()
	for _, span := range text.ListComments() {
		comment, placeholder := text.Source[span.Start:span.End], commentPlaceholder
		isPlaceholder := strings.TrimRight(comment, " 0123456789") == placeholder
		if isPlaceholder || !lineHasSecret[text.GetLineNumber(span.Start)] && !mayContainSecret(comment, fragments) {
			continue
		}
		containsComment := func(section redaction) bool { return section.Start <= span.Start && span.Start < section.End }
		if !slices.ContainsFunc(localSections, containsComment) {
			commentCount++
			placeholder += fmt.Sprint(" ", commentCount)
		}
		splice := yamlconfig.Splice{Span: span, Text: placeholder}
		redactions = append(redactions, redaction{splice, secretComment, placeholder})
	}
	return redactions
}

// redactSource parses the source text after its redactions. isValid is false if the result has other settings or
// still needs a redaction, for example because a rule uses an anchor from a removed section.
func (t *Topology) redactSource(keepLocalSections bool) (redacted *Topology, isValid bool) {
	listSplices := func(t *Topology) (splices []yamlconfig.Splice) {
		for _, r := range t.listRedactions(t.getSourceText()) {
			if r.kind != localSection || !keepLocalSections {
				splices = append(splices, r.Splice)
			}
		}
		return splices
	}
	redacted = &Topology{File: t.File}
	var err error
	redacted.root, err = decodeDocument(t.File, []byte(t.getSourceText().ApplySplices(listSplices(t)...)), redacted, nil)
	if err != nil {
		return nil, false
	}
	expected, _ := t.MarshalRedacted()
	actual, err := redacted.MarshalRedacted()
	hasLocalSection := slices.ContainsFunc(redacted.root.listEntries(), func(e entry) bool {
		return isLocalSection(e.key.Value)
	})
	isComplete := len(listSplices(redacted)) == 0 && (keepLocalSections || !hasLocalSection)
	return redacted, err == nil && actual == expected && isComplete
}

// GetRedactedSource returns the source text without secrets, process-local sections and comments that may contain a
// secret. If they cannot be removed in place, it returns MarshalRedacted's text.
func (t *Topology) GetRedactedSource() (string, error) {
	if redacted, isValid := t.redactSource(false); isValid {
		return redacted.getSourceText().Source, nil
	}
	return t.MarshalRedacted()
}

// RestoreLocalSections inserts t's process-local sections into published, a text from GetRedactedSource. With
// withSecrets, it also restores each redacted value and comment that t has.
func (t *Topology) RestoreLocalSections(published string, withSecrets bool) (string, error) {
	target, err := yamlconfig.Parse(strings.TrimSuffix(published, "\n") + "\n")
	if err != nil {
		return "", err
	}
	if !withSecrets {
		redacted, isValid := t.redactSource(true)
		if !isValid {
			return published, nil
		}
		t = redacted
	}
	local, originals := t.getSourceText(), map[string]string{}
	keys, spans := splitSections(target)
	var splices []yamlconfig.Splice
	for _, r := range t.listRedactions(local) {
		original, offset := local.Source[r.Start:r.End], len(target.Source)
		if r.kind != localSection {
			originals[r.name] = original
			continue
		}
		if i := slices.Index(keys, r.name); i >= 0 {
			offset = spans[i].End
		} else if r.name == "" && strings.HasPrefix(target.Source, findHeader(local)) {
			offset = len(findHeader(local))
		} else if r.name == "" {
			offset = len(findHeader(target))
		}
		section := strings.TrimSuffix(original, "\n") + "\n"
		splices = append(splices, yamlconfig.Splice{Start: offset, End: offset, Text: section})
	}
	restoreSpan := func(span yamlconfig.Span, name string) {
		if original, ok := originals[name]; ok {
			splices = append(splices, yamlconfig.Splice{Span: span, Text: original})
		}
	}
	target.Walk(func(path []string, node *yaml.Node, _ bool) {
		if node.Value == secretPlaceholder {
			restoreSpan(target.GetSpan(node), fmt.Sprintf("%q", path))
		}
	})
	for _, span := range target.ListComments() {
		restoreSpan(span, target.Source[span.Start:span.End])
	}
	return target.ApplySplices(splices...), nil
}

// CheckPublishable reports the parts of a draft that publishing would redact. They would be lost, since no process
// has the draft as its file. base is the version that the draft edits.
func (t *Topology) CheckPublishable(base *Topology) (diagnostics Diagnostics) {
	text := t.getSourceText()
	messages := map[redactionKind]string{
		literalSecret: "a secret cannot be published: write ${NAME}, and set that variable where the processes run",
		secretComment: "this comment may hold a secret, so it cannot be published",
	}
	for _, r := range t.listRedactions(text) {
		if messages[r.kind] != "" && len(diagnostics) < maxDiagnostics {
			line, column := text.GetLineNumber(r.Start), text.GetColumnNumber(r.Start)
			diagnostics = append(diagnostics, Diagnostic{t.File, line, column, messages[r.kind]})
		}
	}
	for _, e := range t.root.listEntries() {
		if isLocalSection(e.key.Value) {
			message := "the " + e.key.Value + " section is never published: change it in each process's file"
			diagnostics = append(diagnostics, t.root.withNode(e.key).NewDiagnostic(message))
		}
	}
	for name, cursor := range t.root.doc.secrets.placeholders {
		if _, isInBase := base.root.doc.secrets.placeholders[name]; !isInBase {
			message := "no process's file is known to have a secret at " + name + ": write ${NAME} here"
			diagnostics = append(diagnostics, cursor.NewDiagnostic(message))
		}
	}
	slices.SortFunc(diagnostics, compareDiagnostics)
	return diagnostics
}
