// Package validate checks records against the gate's rules. It does no I/O and does not read the system clock.
package validate

import (
	"path"
	"slices"

	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/expr"
)

// Rules holds the compiled rules of every gated topic. It is immutable.
type Rules struct {
	topicsByName map[string]*Topic
	topics       []*Topic
}

// Topic holds the compiled rules of one topic name or glob.
type Topic struct {
	*config.GateTopic
	value        *field
	key          *field
	headers      []*field
	checks       []*rule
	teamsByOwner map[string]string
	// ownerField is set if the owner is a top-level field, which is read without CEL.
	ownerField *operand
}

// field is a compiled field declaration.
type field struct {
	*config.GateField
	// path is the field's name in violations, such as lines[].amount.
	path   string
	fields []*field
	items  *field
	// projection starts with the names of fields. That of Topic.value also has the names that predicates read.
	projection codec.Projection
	rule       *rule
	// containsSensitive is set if this field or a descendant is sensitive.
	containsSensitive bool
}

// rule is a field's rule or a check. predicate is nil if program is not an expr.Condition.
type rule struct {
	name      string
	program   *expr.Program
	predicate *predicate
}

func NewRules(topology *config.Topology) *Rules {
	rules := &Rules{topicsByName: map[string]*Topic{}}
	if topology.Gate == nil {
		return rules
	}
	teamsByOwner := map[string]string{}
	for _, team := range topology.Teams {
		for _, owner := range team.Owns {
			teamsByOwner[owner] = team.Name
		}
	}
	for _, declared := range topology.Gate.Topics {
		topic := newTopic(declared, teamsByOwner)
		rules.topicsByName[declared.Name], rules.topics = topic, append(rules.topics, topic)
	}
	return rules
}

// FindTopic returns the rules for a topic, or nil. An exact name takes precedence over the first matching glob.
func (r *Rules) FindTopic(name string) *Topic {
	if topic := r.topicsByName[name]; topic != nil {
		return topic
	}
	for _, topic := range r.topics {
		if isMatch, _ := path.Match(topic.Name, name); isMatch {
			return topic
		}
	}
	return nil
}

func newTopic(declared *config.GateTopic, teamsByOwner map[string]string) *Topic {
	t := &Topic{GateTopic: declared, teamsByOwner: teamsByOwner, value: new(field)}
	t.compileField(t.value, config.GateField{Fields: declared.Fields}, "", false)
	if declared.Key != nil {
		t.key = t.compileField(new(field), *declared.Key, "meta.key", false)
	}
	for _, header := range declared.Headers {
		t.headers = append(t.headers, t.compileField(new(field), *header, "meta.headers."+header.Name, false))
	}
	for _, check := range declared.Checks {
		t.checks = append(t.checks, t.compileRule(check.Name, check.Program))
	}
	if owner := declared.Owner; owner.IsSet() && len(owner.PlainColumns) == 1 &&
		owner.Source == "row."+owner.PlainColumns[0] {
		t.ownerField = &operand{memberIndex: t.value.projection.AddName(owner.PlainColumns[0])}
	}
	return t
}

// compileField initializes f and returns it. The caller allocates f, because nested rules refer to t.value.
func (t *Topic) compileField(f *field, declared config.GateField, fieldPath string, isParentSensitive bool) *field {
	declared.Sensitive = declared.Sensitive || isParentSensitive
	f.GateField, f.path = &declared, fieldPath
	for _, nested := range declared.Fields {
		f.projection.AddName(nested.Name)
	}
	for _, nested := range declared.Fields {
		nestedPath := nested.Name
		if fieldPath != "" {
			nestedPath = fieldPath + "." + nested.Name
		}
		f.fields = append(f.fields, t.compileField(new(field), *nested, nestedPath, declared.Sensitive))
	}
	if declared.Items != nil {
		f.items = t.compileField(new(field), *declared.Items, fieldPath+"[]", declared.Sensitive)
	}
	if declared.Rule.IsSet() {
		f.rule = t.compileRule(declared.Rule.Source, declared.Rule.Program)
	}
	f.containsSensitive = declared.Sensitive || containsSensitive(f.items) ||
		slices.ContainsFunc(f.fields, containsSensitive)
	return f
}

func (t *Topic) compileRule(name string, program *expr.Program) *rule {
	r := &rule{name: name, program: program}
	if program.Condition != nil {
		r.predicate = new(compilePredicate(program.Condition, &t.value.projection))
	}
	return r
}

func containsSensitive(f *field) bool { return f != nil && f.containsSensitive }

// readsSensitiveField reports whether the evaluation errors of program could quote a sensitive value.
func (t *Topic) readsSensitiveField(program *expr.Program) bool {
	usage := program.Usage
	if usage.ReadsMeta && (containsSensitive(t.key) || slices.ContainsFunc(t.headers, containsSensitive)) {
		return true
	}
	return slices.ContainsFunc(t.value.fields, func(f *field) bool {
		return f.containsSensitive && (usage.ReadsAllColumns || slices.Contains(usage.Columns, f.Name))
	})
}
