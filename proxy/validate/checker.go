package validate

import (
	"cmp"
	"unicode/utf8"

	"cel.dev/cel-go/common/types"

	"tallygate/internal/codec"
	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/metadata"
	"tallygate/internal/violation"
)

// Checker checks one record at a time. Its other methods describe the last record, and their results are valid until
// the next CheckRecord. The zero value is ready, and must not be copied after use.
type Checker struct {
	topic *Topic
	// decoder is created on first use. The samples rely on the source offsets that a JSONDecoder records.
	decoder codec.Decoder
	// root is the record's value. It is absent for a tombstone, and if decodeErr is set.
	root      codec.Value
	decodeErr error
	row       expr.DecodedRow
	meta      metadata.Row
	scope     expr.Scope
	owner     []byte
	findings  []Finding
	// members is a stack: the selected members of root, then those of each nested object that is being checked.
	members []codec.Member
	// costliestRule is the rule with the most loop steps, and maxStepCount is their number.
	costliestRule string
	maxStepCount  int
}

// CheckRecord returns the team that owns a record, and a Finding for each rule that the record violates.
func (c *Checker) CheckRecord(topic *Topic, topicName string, record *recordbatch.Record) (string, []Finding) {
	c.topic, c.findings, c.costliestRule, c.maxStepCount = topic, c.findings[:0], "", 0
	c.meta.Topic, c.meta.Record, c.root, c.decodeErr = topicName, record, codec.Value{}, nil
	if c.decoder == nil {
		c.decoder = new(codec.JSONDecoder)
	}
	if record.Value != nil {
		c.root, c.decodeErr = c.decoder.Decode(record.Value, record.Headers)
	}
	c.scope.Meta, c.scope.Row = &c.meta, c.row.Reset(c.root)

	switch {
	case c.scope.Row != nil:
		c.members = c.members[:0]
		c.checkMembers(topic.value, c.root, 0)
	case record.Value != nil:
		c.addFinding(Finding{Rule: ruleJSON})
	case topic.Tombstones == "deny":
		c.addFinding(Finding{Rule: ruleTombstone})
	}
	if topic.key != nil {
		c.checkText(topic.key, record.Key)
	}
	for _, header := range topic.headers {
		c.checkText(header, violation.GetHeader(record, header.Name))
	}
	for _, check := range topic.checks {
		c.evaluateRule(check, nil, codec.Value{}, nil)
	}

	c.owner = c.evaluateOwner()
	if team, found := topic.teamsByOwner[string(c.owner)]; found {
		return team, c.findings
	}
	return topic.Team, c.findings
}

// GetOwner returns the result of the topic's owner expression, truncated.
func (c *Checker) GetOwner() string { return TruncateText(c.owner, maxOwnerBytes) }

// GetCostliestRule returns the rule that took the most loop steps, or "" if no rule looped.
func (c *Checker) GetCostliestRule() string { return c.costliestRule }

// evaluateOwner accepts only a string or a number, because a list or an object could contain a sensitive field.
func (c *Checker) evaluateOwner() []byte {
	if !c.topic.Owner.IsSet() {
		return nil
	}
	if c.topic.ownerField != nil && c.scope.Row != nil {
		if text, kind := c.readOperand(c.topic.ownerField); kind == codec.String || kind == codec.Absent {
			return text
		}
	}
	owner, _ := c.topic.Owner.Eval(&c.scope) // A record without an owner belongs to the topic's team.
	_, isString := owner.(types.String)
	if _, isNumber := expr.AsNumber(owner); isString || isNumber {
		return []byte(expr.FormatValue(owner))
	}
	return nil
}

// addFinding keeps only the first finding for each field and rule, since every item of a list can violate one rule.
func (c *Checker) addFinding(finding Finding) {
	if finding.field != nil {
		finding.Field = finding.field.path
	}
	for i := range c.findings {
		if c.findings[i].Field == finding.Field && c.findings[i].Rule == finding.Rule {
			return
		}
	}
	c.findings = append(c.findings, finding)
}

func (c *Checker) checkMembers(parent *field, object codec.Value, itemIndex int) {
	start := len(c.members)
	c.members = parent.projection.Select(c.members, object)
	for i, f := range parent.fields {
		member := c.members[start+i]
		if member.IsRepeated { // Consumers differ in which of the values they read.
			c.addFinding(Finding{Rule: ruleUnique, field: f, value: member.Value, itemIndex: itemIndex})
		}
		c.checkValue(f, member.Value, object, itemIndex)
	}
}

// checkValue checks a child of parent. itemIndex is the index of the enclosing item in the innermost list.
func (c *Checker) checkValue(f *field, value, parent codec.Value, itemIndex int) {
	switch kind := value.Kind(); {
	case kind == codec.Absent || kind == codec.Null:
		if !f.Optional {
			c.addFinding(Finding{Rule: ruleRequired, field: f, value: cmp.Or(value, parent), itemIndex: itemIndex})
		}
		return
	case !hasType(value, kind, f.Type):
		c.addFinding(Finding{Rule: ruleType, field: f, value: value, itemIndex: itemIndex})
		return
	}
	if f.fields != nil {
		stackSize := len(c.members)
		c.checkMembers(f, value, itemIndex)
		c.members = c.members[:stackSize]
	}
	if f.items != nil {
		i := 0
		for item := range value.Children() {
			c.checkValue(f.items, item, value, i)
			i++
		}
	}
	if f.rule != nil {
		c.evaluateRule(f.rule, f, value, nil)
	}
}

func hasType(value codec.Value, kind codec.Kind, expected config.FieldType) bool {
	switch expected {
	case config.StringField:
		return kind == codec.String
	case config.IntField:
		return kind == codec.Integer || kind == codec.Decimal && isTextOfType(value.Text(), expected)
	case config.DecimalField:
		return kind.IsNumber()
	case config.BoolField:
		return kind == codec.Bool
	case config.TimestampField:
		return kind == codec.String && isTextOfType(value.Text(), expected)
	case config.ListField:
		return kind == codec.List
	case config.ObjectField:
		return kind == codec.Object
	}
	return true
}

// checkText checks a key or a header.
func (c *Checker) checkText(f *field, text []byte) {
	switch {
	case text == nil:
		if !f.Optional {
			c.addFinding(Finding{Rule: ruleRequired, field: f})
		}
	case !isTextOfType(text, f.Type):
		c.addFinding(Finding{Rule: ruleType, field: f, text: text})
	case f.rule != nil:
		c.evaluateRule(f.rule, f, codec.Value{}, text)
	}
}

func isTextOfType(text []byte, expected config.FieldType) bool {
	switch expected {
	case config.StringField:
		return utf8.Valid(text)
	case config.IntField, config.DecimalField:
		number, err := decimal.Parse(text)
		if err != nil || expected == config.DecimalField {
			return err == nil
		}
		fraction, err := number.Mod(decimal.FromInt(1))
		return err == nil && fraction.Sign() == 0
	case config.BoolField:
		return string(text) == "true" || string(text) == "false"
	case config.TimestampField:
		_, isValid := expr.ParseTime(string(text))
		return isValid
	}
	return true
}

// evaluateRule adds a finding if r is false or returns an error. f is nil for a check. Otherwise value, or text for
// a key or a header, is the value of f.
func (c *Checker) evaluateRule(r *rule, f *field, value codec.Value, text []byte) {
	if c.scope.Row == nil && r.program.Usage.ReadsRow {
		return // The value is a tombstone, or it already has a finding.
	}
	result := resultUnknown
	if r.predicate != nil {
		result = c.evaluatePredicate(r.predicate)
	}
	var err error
	if result == resultUnknown {
		var isTrue bool
		isTrue, err = r.program.EvalBool(&c.scope)
		result = toResult(isTrue)
		if stepCount := c.scope.GetStepCount(); stepCount > c.maxStepCount {
			c.costliestRule, c.maxStepCount = r.name, stepCount
		}
	}
	if result == resultFalse {
		c.addFinding(Finding{Rule: r.name, field: f, value: value, text: text, program: r.program, err: err})
	}
}
