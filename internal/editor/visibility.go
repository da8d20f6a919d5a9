package editor

import (
	"cmp"
	"slices"
	"strings"

	"tallygate/internal/auth"
	"tallygate/internal/backtest"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/redact"
	"tallygate/proxy/validate"
)

// inputField is a field of a source's row or meta, or of a lookup's result.
type inputField struct {
	source, input, name string
	// expression replaces name if the expression reads the entire input. Only the same expression matches it.
	expression string
}

func (f inputField) String() string {
	if f.source == "" {
		return f.input + "." + cmp.Or(f.name, "*")
	}
	return f.input + "." + cmp.Or(f.name, "*") + " of source " + f.source
}

// listInputFields returns the fields with users' data that side reads.
func listInputFields(side *config.Side) (fields []inputField) {
	source := side.Source
	for _, name := range side.CopiedColumns {
		fields = append(fields, inputField{source.Name, "row", name, ""})
	}
	programs := []*expr.Program{side.Filter.Program, side.Key.Program}
	for _, field := range side.Map {
		programs = append(programs, field.Program)
	}
	for _, program := range append(programs, source.RowID.Program, source.Purge.Program) {
		if program == nil {
			continue
		}
		for _, reference := range program.References {
			field := inputField{source: source.Name, input: reference.Input, name: reference.Field}
			if field.name == "" {
				field.expression = program.Source
			}
			if strings.HasPrefix(field.input, "lookup.") {
				field.source = ""
			}
			if field.input != "meta" || slices.Contains([]string{"key", "headers", ""}, field.name) {
				fields = append(fields, field)
			}
		}
	}
	return fields
}

// authorizeRuleRun forbids running a rule that reads a field which principal may not see. Masking the output is not
// sufficient: a filter such as row.id == 7 && row.salary > 5000 reveals the value through the counts.
func authorizeRuleRun(principal auth.Principal, published *config.Topology, rules ...*config.Rule) error {
	if principal.Role == auth.Admin {
		return nil
	}
	visible := map[inputField]bool{} // A member may see only the fields that published rules read.
	for _, rule := range published.Rules {
		for _, side := range rule.Sides {
			for _, field := range listInputFields(side) {
				visible[field] = true
			}
		}
	}
	for _, rule := range rules {
		var hidden []string
		for _, side := range rule.Sides {
			for _, field := range listInputFields(side) {
				if !visible[field] && !slices.Contains(hidden, field.String()) {
					hidden = append(hidden, field.String())
				}
			}
		}
		if len(hidden) > 0 {
			return auth.NewForbiddenError("only an admin may try or backtest rule %s, because no published rule reads %s. "+
				"To see its cases without notifying anybody, publish it in shadow", rule.Name, strings.Join(hidden, ", "))
		}
	}
	return nil
}

func hasOwningTeam(rules *validate.Rules, topic string) bool {
	entry := rules.FindTopic(topic)
	return entry != nil && entry.Team != ""
}

// authorizeGateRun forbids a member to run a new gate entry on a topic that no team's published entry covers. An empty
// entryName selects all entries. authorizeEdit ensures that a member's new entry is not a glob.
func authorizeGateRun(principal auth.Principal, published, draft *config.Topology, entryName string) error {
	if principal.Role == auth.Admin || draft.Gate == nil {
		return nil
	}
	rules := validate.NewRules(published)
	for _, entry := range draft.Gate.Topics {
		isNew := config.Find(cmp.Or(published.Gate, new(config.Gate)).Topics, entry.Name) == nil
		if isNew && (entryName == "" || entryName == entry.Name) && !hasOwningTeam(rules, entry.Name) {
			return auth.NewForbiddenError(
				"only an admin may try or backtest topic %s, because no team's published entry covers it", entry.Name)
		}
	}
	return nil
}

// redactGatePreview removes the samples and values that a member may not see.
func redactGatePreview(preview *backtest.GatePreview, published *config.Topology) {
	rules := validate.NewRules(published)
	preview.Samples = slices.DeleteFunc(preview.Samples, func(sample backtest.GateSample) bool {
		return !hasOwningTeam(rules, sample.Topic)
	})
	for i, sample := range preview.Samples {
		entry := rules.FindTopic(sample.Topic).GateTopic
		// The sample was masked under the draft, which may have removed a field's sensitive setting.
		visibleColumns := slices.DeleteFunc(redact.ListGateColumns(published, sample.Topic, entry), func(name string) bool {
			return hasSensitiveField(config.Find(entry.Fields, name))
		})
		preview.Samples[i].GateFailure = sample.RedactValues()
		preview.Samples[i].Sample = visibleColumns.ProjectSample(sample.Sample)
	}
}

func hasSensitiveField(field *config.GateField) bool {
	return field != nil &&
		(field.Sensitive || hasSensitiveField(field.Items) || slices.ContainsFunc(field.Fields, hasSensitiveField))
}
