package validate

import (
	"bytes"
	"cmp"

	"cel.dev/cel-go/common/types"

	"tallygate/internal/codec"
	"tallygate/internal/decimal"
	"tallygate/internal/expr"
)

// predicate is a compiled expr.Condition. It is evaluated on decoded values without converting them, which is
// several times as fast as CEL. Its result is unknown wherever CEL could return an error, and CEL then decides.
type predicate struct {
	op            expr.Op
	parts         []predicate
	left, right   operand
	resultByOrder [3]bool
}

// operand is a field or a literal.
type operand struct {
	// memberIndex is the index of a top-level field in the value's projection. nestedPath continues from there.
	memberIndex int
	nestedPath  []string
	// literalKind is codec.Absent for a field.
	literalKind codec.Kind
	literalText []byte
}

// predicateResult is a truth value of three-valued logic. Unary minus negates it.
type predicateResult int8

const (
	resultFalse predicateResult = iota - 1
	resultUnknown
	resultTrue
)

func toResult(isTrue bool) predicateResult {
	if isTrue {
		return resultTrue
	}
	return resultFalse
}

// compilePredicate adds the top-level fields that condition reads to projection.
func compilePredicate(condition *expr.Condition, projection *codec.Projection) predicate {
	p := predicate{op: condition.Op, resultByOrder: condition.ResultByOrder}
	for _, part := range condition.Parts {
		p.parts = append(p.parts, compilePredicate(part, projection))
	}
	for i, source := range condition.Operands {
		o := []*operand{&p.left, &p.right}[i]
		if source.Literal == nil {
			o.memberIndex, o.nestedPath = projection.AddName(source.Path[0]), source.Path[1:]
			continue
		}
		o.literalKind, o.literalText = codec.Decimal, []byte(expr.FormatValue(source.Literal))
		switch source.Literal.(type) {
		case types.String:
			o.literalKind = codec.String
		case types.Int:
			o.literalKind = codec.Integer
		}
	}
	return p
}

func (c *Checker) evaluatePredicate(p *predicate) predicateResult {
	switch p.op {
	case expr.OpCompare:
		if order, isComparable := c.compareOperands(&p.left, &p.right); isComparable {
			return toResult(p.resultByOrder[order+1])
		}
		return resultUnknown
	case expr.OpHas:
		if value, hasParent := c.resolvePath(&p.left); hasParent {
			return toResult(value.Exists())
		}
		return resultUnknown
	case expr.OpNot:
		return -c.evaluatePredicate(&p.parts[0])
	}
	// As in CEL, && and || short-circuit on any part, even if another part has an error.
	shortCircuitResult := toResult(p.op == expr.OpOr)
	result := -shortCircuitResult
	for i := range p.parts {
		switch c.evaluatePredicate(&p.parts[i]) {
		case shortCircuitResult:
			return shortCircuitResult
		case resultUnknown:
			result = resultUnknown
		}
	}
	return result
}

// resolvePath returns the value of a field operand. hasParent is false unless all its ancestors are objects.
func (c *Checker) resolvePath(o *operand) (value codec.Value, hasParent bool) {
	value = c.members[o.memberIndex].Value
	for _, name := range o.nestedPath {
		if value.Kind() != codec.Object {
			return codec.Value{}, false
		}
		value = value.Get(name)
	}
	return value, true
}

// compareOperands compares two strings or two numbers.
func (c *Checker) compareOperands(left, right *operand) (order int, isComparable bool) {
	leftText, leftKind := c.readOperand(left)
	rightText, rightKind := c.readOperand(right)
	switch {
	case leftKind == codec.String && rightKind == codec.String:
		return bytes.Compare(leftText, rightText), true
	case !leftKind.IsNumber() || !rightKind.IsNumber():
		return 0, false
	case leftKind == codec.Integer && rightKind == codec.Integer && leftText[0] != '-' && rightText[0] != '-' &&
		len(leftText)+len(rightText) < decimal.MaxDigits:
		if len(leftText) != len(rightText) { // An Integer has no leading zeros.
			return cmp.Compare(len(leftText), len(rightText)), true
		}
		return bytes.Compare(leftText, rightText), true
	}
	leftNumber, leftErr := decimal.Parse(leftText)
	rightNumber, rightErr := decimal.Parse(rightText)
	return leftNumber.Cmp(rightNumber), leftErr == nil && rightErr == nil
}

func (c *Checker) readOperand(o *operand) (text []byte, kind codec.Kind) {
	if o.literalKind != codec.Absent {
		return o.literalText, o.literalKind
	}
	value, _ := c.resolvePath(o)
	return value.Text(), value.Kind()
}
