package expr

import (
	"fmt"
	"maps"
	"regexp"
	"slices"

	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"

	"tallygate/internal/decimal"
	"tallygate/internal/suggest"
)

var factory = ast.NewExprFactory()

// rewriter replaces nodes of a parsed expression with calls of customNodeFunction, and records the inputs that the
// expression reads.
type rewriter struct {
	lookupArities map[string]int
	// variables are the names that the expression may use.
	variables []string
	// checks and sides are set for a check, whose variables are sides and not row.
	checks *Checks
	sides  []string

	source     []rune
	sourceInfo *ast.SourceInfo
	nextID     int64
	builders   map[int64]nodeBuilder
	// boundVariables lists the comprehension and cel.bind variables in scope.
	boundVariables []string
	// isInAggregate is set inside an aggregate, which is evaluated on one row at a time.
	isInAggregate bool
	usage         Usage
	err           error
}

func (r *rewriter) setError(e ast.Expr, format string, args ...any) {
	if r.err == nil {
		r.err = newCompileError(r.sourceInfo.GetStartLocation(e.ID()), fmt.Sprintf(format, args...))
	}
}

func (r *rewriter) newID() int64 {
	r.nextID++
	return r.nextID
}

// replaceNode replaces e with a custom node.
func (r *rewriter) replaceNode(e ast.Expr, build nodeBuilder, args ...ast.Expr) {
	if len(args) == 0 { // CEL plans a call without arguments only if the function has an implementation.
		args = append(args, factory.NewLiteral(r.newID(), types.True))
	}
	r.builders[e.ID()] = build
	e.SetKindCase(factory.NewCall(e.ID(), customNodeFunction, args...))
}

// wrapNode makes e the argument of a custom node.
func (r *rewriter) wrapNode(e ast.Expr, build nodeBuilder) {
	inner := factory.NewUnspecifiedExpr(r.newID())
	inner.SetKindCase(e)
	r.builders[inner.ID()] = r.builders[e.ID()]
	r.replaceNode(e, build, inner)
}

func (r *rewriter) rewriteNodes(list ...ast.Expr) {
	for _, e := range list {
		r.rewriteNode(e)
	}
}

func (r *rewriter) rewriteNode(e ast.Expr) {
	if r.checks != nil && !r.isInAggregate && r.rewriteAggregate(e) {
		return
	}
	switch e.Kind() {
	case ast.LiteralKind:
		if t := e.AsLiteral().Type(); t == types.UintType || t == types.DoubleType {
			r.replaceNode(e, buildConstant(r.getExactLiteral(e)))
		}
	case ast.IdentKind:
		r.rewriteIdentifier(e)
	case ast.SelectKind:
		s := e.AsSelect()
		r.rewriteSelection(e, s.Operand(), s.FieldName(), s.IsTestOnly())
	case ast.CallKind:
		r.rewriteCall(e)
	case ast.ComprehensionKind:
		r.rewriteComprehension(e)
	case ast.ListKind:
		r.rewriteNodes(e.AsList().Elements()...)
	case ast.MapKind:
		for _, entry := range e.AsMap().Entries() {
			r.rewriteNodes(entry.AsMapEntry().Key(), entry.AsMapEntry().Value())
		}
	default:
		r.setError(e, "message literals are not supported")
	}
}

var decimalLiteralPattern = regexp.MustCompile(`^-?\s*(\d*\.?\d+(?:[eE][+-]?\d+)?)`)

// getExactLiteral returns a literal's value. It parses a decimal from the source text, because CEL has rounded it to a
// float.
func (r *rewriter) getExactLiteral(e ast.Expr) Value {
	switch v := e.AsLiteral().(type) {
	case types.Uint:
		return toNumberOrError(decimal.Parse(fmt.Sprint(uint64(v))))
	case types.Double:
		offsets, _ := r.sourceInfo.GetOffsetRange(e.ID())
		match := decimalLiteralPattern.FindStringSubmatch(string(r.source[offsets.Start:]))
		if match == nil {
			r.setError(e, "cannot parse the number %v", v)
			return v
		}
		n, err := decimal.Parse(match[1])
		if err != nil {
			r.setError(e, "%v", err)
		}
		if v < 0 {
			n = n.Neg()
		}
		return FromNumber(n)
	default:
		return v
	}
}

// matchRowVariable returns an accessor if e is row, old or meta, and otherwise nil.
func (r *rewriter) matchRowVariable(e ast.Expr) func(*Scope) Row {
	if r.checks != nil || !slices.Contains(r.variables, e.AsIdent()) {
		return nil
	}
	switch e.AsIdent() {
	case "row":
		r.usage.ReadsRow = true
		return func(s *Scope) Row { return s.Row }
	case "old":
		r.usage.ReadsOld = true
		return func(s *Scope) Row { return s.Old }
	}
	r.usage.ReadsMeta = true
	return func(s *Scope) Row { return s.Meta }
}

var typeNames = []string{"bool", "bytes", "int", "list", "map", "null_type", "string", "type"}

func (r *rewriter) rewriteIdentifier(e ast.Expr) {
	name, getRow, side := e.AsIdent(), r.matchRowVariable(e), r.findSideIndex(e)
	switch {
	case getRow != nil:
		r.usage.ReadsAllColumns = r.usage.ReadsAllColumns || name != "meta"
		r.replaceNode(e, buildLeaf(func(s *Scope) Value { return FromRow(getRow(s)) }))
	case side >= 0:
		r.checks.SideFields[side].readsRows = true
		r.replaceNode(e, buildLeaf(func(s *Scope) Value { return s.getSideRows(side) }))
	case slices.Contains(r.boundVariables, name) || slices.Contains(typeNames, name):
	case name == "old" && r.checks == nil:
		r.setError(e, "old is known only on a side with per: change")
	default:
		r.setError(e, "unknown name %s%s; the variables are %v, and a string literal needs quotes",
			name, suggest.FormatHint(name, r.variables), r.variables)
	}
}

var metaFields = []string{"schema", "table", "op", "time", "topic", "key", "headers"}

func (r *rewriter) rewriteSelection(e, operand ast.Expr, name string, isPresenceTest bool) {
	getRow := r.matchRowVariable(operand)
	switch side := r.findSideIndex(operand); {
	case getRow != nil && operand.AsIdent() == "meta":
		if !slices.Contains(metaFields, name) {
			r.setError(e, "meta has no field %s%s", name, suggest.FormatHint(name, metaFields))
		}
	case getRow != nil:
		r.usage.Columns = appendUnique(r.usage.Columns, name)
	case side >= 0:
		r.checks.SideFields[side].Required = appendUnique(r.checks.SideFields[side].Required, name)
	case r.checks != nil:
		r.checks.unattributedFields = appendUnique(r.checks.unattributedFields, name)
	}
	switch {
	case getRow == nil:
		r.rewriteNode(operand)
	case isPresenceTest:
		r.replaceNode(operand, buildLeaf(func(s *Scope) Value { return FromRow(getRow(s)) }))
	default:
		r.replaceNode(e, buildLeaf(func(s *Scope) Value { return selectRowField(getRow(s), name) }))
		return
	}
	if isPresenceTest {
		r.replaceNode(e, buildHasField(name), operand)
	} else {
		r.replaceNode(e, buildUnary(func(v Value) Value { return selectField(v, name) }), operand)
	}
}

func (r *rewriter) rewriteCall(e ast.Expr) {
	name, args := e.AsCall().FunctionName(), e.AsCall().Args()
	if e.AsCall().IsMemberFunction() {
		r.rewriteMethodCall(e, e.AsCall().Target(), name, args)
		return
	}
	if operand, field, isSelection := splitSelection(e); isSelection {
		r.rewriteSelection(e, operand, field, false)
		return
	}
	var build nodeBuilder
	arity := 2
	if fn := comparisons[name]; fn != nil {
		isTolerance := args[0].AsCall().FunctionName() == "abs"
		build = buildBinary((&compareNode{fn, isTolerance, slices.ContainsFunc(args, isRowCount)}).evaluate)
	} else if fn := binaryFunctions[name]; fn != nil {
		build = buildBinary(func(_ *frame, a, b Value) Value { return fn(a, b) })
	} else if name == "log" {
		build = buildBinary(logValue)
	} else if fn := unaryFunctions[name]; fn != nil {
		build, arity = buildUnary(fn), 1
	}
	r.rewriteNodes(args...)
	switch {
	case build == nil:
	case len(args) != arity:
		r.setError(e, "%s takes %d arguments, not %d", name, arity, len(args))
	default:
		r.replaceNode(e, build, args...)
	}
}

func (r *rewriter) rewriteMethodCall(e, target ast.Expr, name string, args []ast.Expr) {
	r.rewriteNodes(args...)
	switch namespace := target.AsIdent(); {
	case namespace == "lookup":
		arity, isDeclared := r.lookupArities[name]
		if r.lookupArities == nil {
			r.setError(e, "lookups can be used only in a side's key and map")
		} else if !isDeclared {
			r.setError(e, "unknown lookup %s%s", name, suggest.FormatHint(name, slices.Sorted(maps.Keys(r.lookupArities))))
		} else if arity != len(args) {
			r.setError(e, "lookup %s takes %d arguments, not %d", name, arity, len(args))
		}
		r.usage.CallsLookup = true
		r.replaceNode(e, buildLookup(name), factory.NewList(r.newID(), args, nil))
	case (namespace == "strings" || namespace == "lists") && r.findSideIndex(target) < 0:
	default:
		r.rewriteNode(target)
		if name == "distinct" && len(args) == 0 {
			r.replaceNode(e, buildUnary(removeDuplicates), target)
		}
	}
}

func (r *rewriter) rewriteComprehension(e ast.Expr) {
	c := e.AsComprehension()
	for _, name := range []string{c.IterVar(), c.AccuVar()} {
		if slices.Contains(r.variables, name) {
			r.setError(e, "the variable %s shadows another variable", name)
		}
	}
	r.rewriteNodes(c.IterRange(), c.AccuInit())
	outer := r.boundVariables
	r.boundVariables = append(r.boundVariables, c.IterVar(), c.AccuVar())
	r.rewriteNodes(c.LoopCondition(), c.LoopStep(), c.Result())
	r.wrapNode(c.LoopStep(), buildLoopStep)
	r.boundVariables = outer
}
