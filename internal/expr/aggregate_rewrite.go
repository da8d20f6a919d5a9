package expr

import (
	"slices"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"
)

// This file finds the subexpressions of a check that can be maintained incrementally.

var aggregateFunctions = map[string]aggregateKind{
	"count": aggregateCount, "size": aggregateCount,
	"sum": aggregateSum, "min": aggregateMin, "max": aggregateMax, "set": aggregateSet,
}

// findSideIndex returns the index of the side that e names, or -1.
func (r *rewriter) findSideIndex(e ast.Expr) int { return slices.Index(r.sides, e.AsIdent()) }

// rewriteAggregate replaces e with an incremental aggregate if e aggregates the rows of one side.
func (r *rewriter) rewriteAggregate(e ast.Expr) bool {
	kind, perRow, input, ok := matchAggregate(e)
	if !ok {
		return false
	}
	a := aggregate{kind: kind, side: r.findRowWiseSide(input)}
	if a.side < 0 || perRow == e && !r.isSelfContained(e) {
		return false
	}
	checks, i := r.checks, len(r.checks.aggregates)
	result := buildLeaf(func(s *Scope) Value { return s.Aggregates.getResult(s, i) })
	if kind == aggregateCount && r.findSideIndex(perRow) >= 0 {
		checks.aggregates = append(checks.aggregates, a)
		r.replaceNode(e, result)
		return true
	}
	if s := perRow.AsSelect(); perRow.Kind() == ast.SelectKind && r.findSideIndex(s.Operand()) >= 0 {
		a.field = s.FieldName()
		if kind == aggregateSum {
			checks.SideFields[a.side].Summed = appendUnique(checks.SideFields[a.side].Summed, a.field)
		}
	}
	checks.aggregates = append(checks.aggregates, a)
	r.isInAggregate = true
	r.rewriteNode(perRow)
	r.isInAggregate = false
	build := func(args []planNode) execFunc {
		checks.aggregates[i].perRow = args[0]
		return result(nil)
	}
	if perRow == e {
		r.wrapNode(e, build)
	} else {
		r.replaceNode(e, build, perRow)
	}
	return true
}

// matchAggregate matches sum(list) and the other aggregate functions, and the comprehensions that all, exists and
// exists_one expand to. perRow is the expression to evaluate for each row, and input is the aggregated list.
func matchAggregate(e ast.Expr) (kind aggregateKind, perRow, input ast.Expr, ok bool) {
	if e.Kind() == ast.ComprehensionKind {
		c := e.AsComprehension()
		switch c.AccuInit().AsLiteral() {
		case types.True:
			return aggregateAll, e, c.IterRange(), true
		case types.False:
			return aggregateExists, e, c.IterRange(), true
		case types.IntZero:
			return aggregateExistsOne, e, c.IterRange(), true
		}
	}
	call := e.AsCall()
	operands := call.Args()
	if call.IsMemberFunction() {
		operands = append([]ast.Expr{call.Target()}, operands...)
	}
	kind, ok = aggregateFunctions[call.FunctionName()]
	if !ok || len(operands) != 1 {
		return 0, nil, nil, false
	}
	return kind, operands[0], operands[0], true
}

// findRowWiseSide returns a side's index if each row of that side contributes items to the list e independently of the
// other rows. That holds for the side itself, a field of it, and a map or filter of those. Otherwise it returns -1.
func (r *rewriter) findRowWiseSide(e ast.Expr) int {
	switch c := e.AsComprehension(); {
	case e.Kind() == ast.SelectKind && !e.AsSelect().IsTestOnly():
		return r.findRowWiseSide(e.AsSelect().Operand())
	case e.Kind() == ast.ComprehensionKind && c.AccuInit().Kind() == ast.ListKind && r.isSelfContained(e):
		return r.findRowWiseSide(c.IterRange())
	}
	return r.findSideIndex(e)
}

// isSelfContained reports whether a comprehension's body reads no side and no variable of an enclosing scope.
func (r *rewriter) isSelfContained(loop ast.Expr) bool {
	c, isIndependent := loop.AsComprehension(), true
	ast.PreOrderVisit(c.LoopStep(), ast.NewExprVisitor(func(e ast.Expr) {
		name := e.AsIdent()
		isOuterVariable := slices.Contains(r.boundVariables, name) && name != c.IterVar() && name != c.AccuVar()
		if r.findSideIndex(e) >= 0 || isOuterVariable {
			isIndependent = false
		}
	}))
	return isIndependent
}

func isRowCount(e ast.Expr) bool {
	name := e.AsCall().FunctionName()
	return name == "count" || name == "size"
}
