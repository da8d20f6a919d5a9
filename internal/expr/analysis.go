package expr

import (
	"slices"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/operators"
	"cel.dev/cel-go/common/types"
)

// The analyses in this file must run before the rewrite, which replaces the nodes that they match.

// Condition is the syntax tree of an expression that only compares the row's fields with literals and with each other.
// The gate evaluates it on decoded values, without converting them to Value.
type Condition struct {
	Op Op
	// Parts are the arguments of OpAnd, OpOr and OpNot.
	Parts []*Condition
	// Operands has one element for OpHas and two for OpCompare.
	Operands []Operand
	// ResultByOrder is the result of OpCompare if its first operand is less than, equal to or greater than its second.
	ResultByOrder [3]bool
}

type Op int

// The operator `in` is represented as an OpOr of comparisons.
const (
	OpCompare Op = iota
	OpHas
	OpAnd
	OpOr
	OpNot
)

// Operand is a field such as row.payer.id, or else a literal.
type Operand struct {
	Path    []string
	Literal Value
}

var (
	logicalOps        = map[string]Op{operators.LogicalAnd: OpAnd, operators.LogicalOr: OpOr, operators.LogicalNot: OpNot}
	comparisonResults = map[string][3]bool{
		operators.Less: {true, false, false}, operators.LessEquals: {true, true, false},
		operators.Equals: {false, true, false}, operators.NotEquals: {true, false, true},
		operators.Greater: {false, false, true}, operators.GreaterEquals: {false, true, true},
	}
)

// buildCondition returns the Condition of e, or nil if e is more complex.
func (r *rewriter) buildCondition(e ast.Expr) *Condition {
	name, args := e.AsCall().FunctionName(), e.AsCall().Args()
	if op, ok := logicalOps[name]; ok {
		return buildLogicalCondition(op, args, r.buildCondition)
	}
	if resultByOrder, ok := comparisonResults[name]; ok {
		return r.buildLeafCondition(OpCompare, resultByOrder, args...)
	}
	if name == operators.In && args[1].Kind() == ast.ListKind && args[1].AsList().Size() > 0 {
		return buildLogicalCondition(OpOr, args[1].AsList().Elements(), func(item ast.Expr) *Condition {
			if item.Kind() != ast.LiteralKind {
				return nil // An error in one item fails the entire list, whereas OpOr could short-circuit.
			}
			return r.buildLeafCondition(OpCompare, comparisonResults[operators.Equals], args[0], item)
		})
	}
	if s := e.AsSelect(); s.IsTestOnly() {
		return r.buildLeafCondition(OpHas, [3]bool{}, factory.NewSelect(e.ID(), s.Operand(), s.FieldName()))
	}
	return nil
}

func buildLogicalCondition(op Op, parts []ast.Expr, buildPart func(ast.Expr) *Condition) *Condition {
	c := &Condition{Op: op, Parts: make([]*Condition, len(parts))}
	for i, part := range parts {
		c.Parts[i] = buildPart(part)
		if c.Parts[i] == nil {
			return nil
		}
	}
	return c
}

func (r *rewriter) buildLeafCondition(op Op, resultByOrder [3]bool, operands ...ast.Expr) *Condition {
	c := &Condition{Op: op, ResultByOrder: resultByOrder}
	for _, e := range operands {
		var o Operand
		switch e.AsLiteral().(type) {
		case types.Int, types.Uint, types.Double, types.String:
			o.Literal = r.getExactLiteral(e)
		default:
			o.Path = getRowPath(e)
			if len(o.Path) == 0 {
				return nil
			}
		}
		c.Operands = append(c.Operands, o)
	}
	return c
}

// getRowPath returns [a b] for row.a.b, and nil for any expression that is not such a path.
func getRowPath(e ast.Expr) []string {
	if e.AsIdent() == "row" {
		return []string{}
	}
	if s := e.AsSelect(); e.Kind() == ast.SelectKind && !s.IsTestOnly() {
		if path := getRowPath(s.Operand()); path != nil {
			return append(path, s.FieldName())
		}
	}
	return nil
}

// Reference is one field that an expression reads.
type Reference struct {
	// Input is row (also for old), meta, lookup.NAME, or in a check a side's name. It is empty for a row whose
	// side is not known, such as a loop variable.
	Input string
	// Field is empty if the expression reads the entire input.
	Field string
	// IsTest is set for the argument of has().
	IsTest bool
}

// listReferences lists each Reference once. sides is nil unless root is a check.
func listReferences(root ast.Expr, sides []string) (references []Reference) {
	isSelectionOperand := map[int64]bool{}
	ast.PreOrderVisit(root, ast.NewExprVisitor(func(e ast.Expr) {
		operand, field, isSelection := splitSelection(e)
		switch {
		case isSelection:
			isSelectionOperand[operand.ID()] = true
		case isSelectionOperand[e.ID()]:
			return
		default:
			operand = e
		}
		reference := Reference{getInputName(operand, sides), field, e.AsSelect().IsTestOnly()}
		_, _, isNested := splitSelection(operand)
		isRowOfSide := sides != nil && isSelection && !isNested
		if (reference.Input != "" || isRowOfSide) && !slices.Contains(references, reference) {
			references = append(references, reference)
		}
	}))
	return references
}

// splitSelection matches operand.field and operand['field'].
func splitSelection(e ast.Expr) (operand ast.Expr, field string, ok bool) {
	if e.Kind() == ast.SelectKind {
		return e.AsSelect().Operand(), e.AsSelect().FieldName(), true
	}
	if call := e.AsCall(); call.FunctionName() == operators.Index {
		name, isString := call.Args()[1].AsLiteral().(types.String)
		return call.Args()[0], string(name), isString
	}
	return nil, "", false
}

func getInputName(e ast.Expr, sides []string) string {
	switch name, call := e.AsIdent(), e.AsCall(); {
	case slices.Contains(sides, name), sides == nil && name == "meta":
		return name
	case sides == nil && (name == "row" || name == "old"):
		return "row"
	case call.IsMemberFunction() && call.Target().AsIdent() == "lookup":
		return "lookup." + call.FunctionName()
	}
	return ""
}

func listPlainColumns(e ast.Expr) (columns []string) {
	parts := []ast.Expr{e}
	if e.Kind() == ast.ListKind {
		parts = e.AsList().Elements()
	}
	for _, part := range parts {
		path := getRowPath(part)
		if len(path) != 1 {
			return nil
		}
		columns = append(columns, path[0])
	}
	return columns
}
