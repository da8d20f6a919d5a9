package editor

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/plan"
	"tallygate/internal/yamlconfig"
)

const (
	maxDraftBytes = 1 << 20
	maxEdits      = 100
)

// Draft is the complete text of an edited topology. The client stores it; the server does not.
type Draft struct {
	// BaseVersion is the version from which Text was derived.
	BaseVersion int    `json:"base"`
	Text        string `json:"text"`
}

// Diagnostic is an error in a draft. Path has the YAML keys that identify its form field.
type Diagnostic struct {
	Line    int      `json:"line"`
	Column  int      `json:"column"`
	Path    []string `json:"path"`
	Message string   `json:"message"`
}

type CheckResult struct {
	// Text is the draft's text after the edits.
	Text        string       `json:"text"`
	Diagnostics []Diagnostic `json:"mistakes"`
	// Outline is Text as JSON in which every scalar is a string. It is null if Text is not YAML.
	Outline json.RawMessage `json:"outline"`
	// Lines has the first and the last line of the requested entry, or two zeros.
	Lines []int `json:"lines"`
	// ColumnReads is empty if Text is not a valid topology.
	ColumnReads []ColumnRead `json:"column_reads"`
}

// getBaseVersion also validates the size of draft.
func (e *Editor) getBaseVersion(ctx context.Context, draft Draft) (plan.Version, error) {
	if len(draft.Text) > maxDraftBytes {
		return plan.Version{}, apierror.NewInvalid(
			"the draft has %d bytes, and the limit is %d; publish it with `tallygate apply`", len(draft.Text), maxDraftBytes)
	}
	if draft.BaseVersion < 0 {
		return plan.Version{}, apierror.NewInvalid(
			"base is %d; expected the number of the version that the draft was derived from", draft.BaseVersion)
	}
	return e.GetVersion(ctx, draft.BaseVersion)
}

// parseDraft returns the topologies of draft and of its base version. An invalid draft gives a config.Diagnostics.
func (e *Editor) parseDraft(ctx context.Context, draft Draft) (base, topology *config.Topology, err error) {
	version, err := e.getBaseVersion(ctx, draft)
	if err == nil {
		base, err = e.parseVersion(version)
	}
	if err == nil {
		topology, err = e.parseText(draft.Text)
	}
	if err != nil {
		return nil, nil, err
	}
	if diagnostics := topology.CheckPublishable(base); len(diagnostics) > 0 {
		return nil, nil, diagnostics
	}
	return base, topology, nil
}

// parseAuthorizedDraft returns the topology of a draft that the principal may publish or run. A run queries databases,
// so it needs the same permissions. They are checked against the live version: an older one may have since-removed SQL.
func (e *Editor) parseAuthorizedDraft(ctx context.Context, draft Draft) (*config.Topology, error) {
	_, topology, err := e.parseDraft(ctx, draft)
	if diagnostics, isInvalid := errors.AsType[config.Diagnostics](err); isInvalid {
		first := diagnostics[0]
		return nil, apierror.NewInvalid("line %d, column %d: %s", first.Line, first.Column, first.Message)
	} else if err != nil {
		return nil, err
	}
	livePlan, err := e.plans.FetchEffective(ctx)
	if err != nil {
		return nil, err
	}
	if draft.BaseVersion != len(e.plans.ListVersions()) {
		return nil, e.newStaleBaseError(draft.BaseVersion)
	}
	return topology, authorizeEdit(auth.FromContext(ctx), livePlan.Topology, topology)
}

// ParseFile parses the redacted source text of a command's topology file. An admin's text may have new redacted
// secrets, which each process takes from its local file. Any other text is checked as a draft of the latest version.
func (e *Editor) ParseFile(ctx context.Context, text string) (*config.Topology, error) {
	if auth.FromContext(ctx).Role != auth.Admin {
		latest, err := e.GetVersion(ctx, LatestVersion)
		if err != nil {
			return nil, err
		}
		return e.parseAuthorizedDraft(ctx, Draft{BaseVersion: latest.Number, Text: text})
	}
	topology, err := e.parseText(text)
	if err != nil {
		return nil, apierror.NewInvalid("%w", err)
	}
	return topology, nil
}

// CheckRequest applies Edits to a draft and validates the result.
type CheckRequest struct {
	Draft
	Edits []yamlconfig.Edit `json:"edits,omitempty"`
	// EntryPath is the YAML path of the entry that the client's form displays.
	EntryPath []string `json:"entry,omitempty"`
}

func (e *Editor) CheckDraft(ctx context.Context, request CheckRequest) (*CheckResult, error) {
	draft, edits := request.Draft, request.Edits
	if len(edits) > maxEdits {
		return nil, apierror.NewInvalid("the request has %d edits; the limit is %d", len(edits), maxEdits)
	}
	for i := 0; i < len(edits) && len(draft.Text) <= maxDraftBytes; i++ {
		text, err := yamlconfig.Parse(draft.Text)
		if err == nil {
			draft.Text, err = text.ApplyEdit(edits[i])
		}
		if err != nil {
			return nil, apierror.NewInvalid("%w", err)
		}
	}
	base, topology, err := e.parseDraft(ctx, draft)
	diagnostics, isInvalid := errors.AsType[config.Diagnostics](err)
	if err != nil && !isInvalid {
		return nil, err
	}
	result := &CheckResult{Text: draft.Text, Diagnostics: []Diagnostic{}, Lines: []int{0, 0}, ColumnReads: []ColumnRead{}}
	text, err := yamlconfig.Parse(draft.Text)
	if err == nil {
		result.Lines[0], result.Lines[1] = text.GetLineRange(request.EntryPath)
		result.Outline, _ = text.EncodeOutline() // Without an outline, the console edits the text as YAML.
	}
	for _, d := range diagnostics {
		path := text.FindPathAt(d.Line, d.Column)
		result.Diagnostics = append(result.Diagnostics, Diagnostic{d.Line, d.Column, path, d.Message})
	}
	if isInvalid {
		return result, nil
	}
	result.ColumnReads = listColumnReads(base, topology, text, request.EntryPath)
	err = authorizeEdit(auth.FromContext(ctx), base, topology)
	if denied, isDenied := errors.AsType[forbiddenEditError](err); isDenied {
		line, _ := text.GetLineRange(denied.path)
		result.Diagnostics = append(result.Diagnostics, Diagnostic{max(line, 1), 1, slices.Clone(denied.path), denied.Error()})
	}
	return result, nil
}

// ColumnRead is a column that an expression requires of one of Sources, or of the gate entry Topic. The client compares
// it with their columns, which take too long to list in each call of CheckDraft.
type ColumnRead struct {
	Path    []string `json:"path"`
	Line    int      `json:"line"`
	Name    string   `json:"name"`
	Sources []string `json:"sources,omitempty"`
	Topic   string   `json:"topic,omitempty"`
}

// listColumnReads covers the entry at entryPath, and each rule and gate entry that differs from base.
func listColumnReads(base, draft *config.Topology, text *yamlconfig.Text, entryPath []string) []ColumnRead {
	edit, reads := topologyEdit{before: base, after: draft}, []ColumnRead{}
	isListed := func(path ...string) bool { return slices.Equal(path, entryPath) || edit.isChanged(path) }
	for _, rule := range draft.Rules {
		if isListed("rules", rule.Name) {
			reads = append(reads, listRuleReads(rule)...)
		}
	}
	// ListColumns describes only published sources, so the client cannot check the reads of an edited one.
	reads = slices.DeleteFunc(reads, func(read ColumnRead) bool {
		return slices.ContainsFunc(read.Sources, func(name string) bool { return edit.isChanged([]string{"sources", name}) })
	})
	for _, topic := range cmp.Or(draft.Gate, new(config.Gate)).Topics {
		if isListed("gate", "topics", topic.Name) {
			reads = append(reads, listTopicReads(topic)...)
		}
	}
	for i, read := range reads {
		for path := read.Path; reads[i].Line == 0 && len(path) > 0; path = path[:len(path)-1] {
			reads[i].Line, _ = text.GetLineRange(path)
		}
	}
	return reads
}

// listRequiredFields returns the references of program, which may be nil, to fields that it does not test with has().
func listRequiredFields(program *expr.Program) []expr.Reference {
	if program == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(program.References), func(reference expr.Reference) bool {
		hasTest := expr.Reference{Input: reference.Input, Field: reference.Field, IsTest: true}
		return reference.Field == "" || slices.Contains(program.References, hasTest)
	})
}

// appendRowReads appends a copy of read for each column of row that program requires, with keys added to its Path.
func appendRowReads(reads []ColumnRead, read ColumnRead, program *expr.Program, keys ...string) []ColumnRead {
	read.Path = slices.Concat(read.Path, keys)
	for _, reference := range listRequiredFields(program) {
		if reference.Input == "row" {
			read.Name = reference.Field
			reads = append(reads, read)
		}
	}
	return reads
}

func listRuleReads(rule *config.Rule) (reads []ColumnRead) {
	for _, side := range rule.Sides {
		base := ColumnRead{Path: []string{"rules", rule.Name, "sides", side.Name}, Sources: []string{side.SourceName}}
		reads = appendRowReads(reads, base, side.Filter.Program, "filter")
		reads = appendRowReads(reads, base, side.Key.Program, "key")
		for _, field := range side.Map {
			reads = appendRowReads(reads, base, field.Program, "map", field.Name)
		}
	}
	for _, check := range rule.Checks.Items {
		for _, reference := range listRequiredFields(check.Program) {
			read := ColumnRead{Path: []string{"rules", rule.Name, "check", check.Name}, Name: reference.Field}
			isComputed := false
			for _, side := range rule.Sides {
				if reference.Input == side.Name || reference.Input == "" {
					read.Sources = append(read.Sources, side.SourceName)
					isComputed = isComputed || config.Find(side.Map, reference.Field) != nil
				}
			}
			if !isComputed {
				reads = append(reads, read)
			}
		}
	}
	return reads
}

func listTopicReads(topic *config.GateTopic) []ColumnRead {
	base := ColumnRead{Path: []string{"gate", "topics", topic.Name}, Topic: topic.Name}
	reads := appendRowReads(nil, base, topic.Owner.Program, "owner")
	var appendFields func(fields []*config.GateField, parentKeys []string)
	appendFields = func(fields []*config.GateField, parentKeys []string) {
		for _, field := range fields {
			keys := slices.Concat(parentKeys, []string{"fields", field.Name})
			reads = appendRowReads(reads, base, field.Rule.Program, append(keys, "rule")...)
			appendFields(field.Fields, keys)
		}
	}
	appendFields(topic.Fields, nil)
	for _, check := range topic.Checks {
		reads = appendRowReads(reads, base, check.Program, "checks", check.Name)
	}
	// A declared field may be optional, and the gate reports a required one that is missing.
	return slices.DeleteFunc(reads, func(read ColumnRead) bool { return config.Find(topic.Fields, read.Name) != nil })
}
