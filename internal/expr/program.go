// Package expr compiles and evaluates the topology's CEL expressions, with exact numbers.
//
// cel-go parses, type-checks and plans an expression. After parsing, rewrite.go replaces numeric literals, operators
// and field selections with custom nodes, because CEL's use floats and compare different types without an error.
package expr

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"sync"

	"cel.dev/cel-go/cel"
	"cel.dev/cel-go/common"
	"cel.dev/cel-go/common/ast"
	"cel.dev/cel-go/common/types"
	"cel.dev/cel-go/ext"
	"cel.dev/cel-go/interpreter"
)

// CompileError is a syntax or type error in an expression.
type CompileError struct {
	// Line and Column are 1-based positions within the expression.
	Line, Column int
	Message      string
}

func (e *CompileError) Error() string { return e.Message }

// Options enables the inputs of a row expression other than row and meta.
type Options struct {
	AllowsOld bool
	// LookupArities has the argument count of each allowed lookup.
	LookupArities map[string]int
}

// Usage lists the inputs that an expression reads, so that upstream stages can project them.
type Usage struct {
	// Columns are the fields read from row or old. If ReadsAllColumns is set, any field may be read.
	Columns                                    []string
	ReadsAllColumns                            bool
	ReadsRow, ReadsOld, ReadsMeta, CallsLookup bool
}

// Merge adds the inputs of another expression.
func (u *Usage) Merge(other Usage) {
	for _, column := range other.Columns {
		u.Columns = appendUnique(u.Columns, column)
	}
	u.ReadsAllColumns, u.CallsLookup = u.ReadsAllColumns || other.ReadsAllColumns, u.CallsLookup || other.CallsLookup
	u.ReadsRow, u.ReadsOld = u.ReadsRow || other.ReadsRow, u.ReadsOld || other.ReadsOld
	u.ReadsMeta = u.ReadsMeta || other.ReadsMeta
}

func appendUnique(names []string, name string) []string {
	if slices.Contains(names, name) {
		return names
	}
	return append(names, name)
}

// Program is a compiled expression, safe for concurrent use.
type Program struct {
	Source string
	Usage  Usage
	// PlainColumns is set if the expression is only row.a, or a list of such selections.
	PlainColumns []string
	// Condition is nil unless the expression only compares fields and literals.
	Condition *Condition
	// References lists the fields that the expression reads from each input.
	References []Reference

	root planNode
}

// Compile compiles an expression over one row. Its errors are of type *CompileError.
func Compile(source string, options Options) (*Program, error) {
	variables := []string{"row", "meta"}
	if options.AllowsOld {
		variables = append(variables, "old")
	}
	return compileProgram(source, &rewriter{variables: variables, lookupArities: options.LookupArities})
}

// Eval evaluates the program. Objects in the result alias the scope's rows.
func (p *Program) Eval(s *Scope) (Value, error) {
	result := s.evalNode(p.root)
	if err, isError := result.(*types.Err); isError {
		return nil, err.Unwrap()
	}
	return result, nil
}

func (p *Program) EvalBool(s *Scope) (bool, error) {
	result, err := p.Eval(s)
	if err != nil {
		return false, err
	}
	isTrue, ok := result.(types.Bool)
	if !ok {
		return false, fmt.Errorf("expected true or false, not %s", DescribeValue(result))
	}
	return bool(isTrue), nil
}

// customNodeFunction is the function that every custom node is declared as, with one or two arguments.
const customNodeFunction = "@custom"

var getEnvironment = sync.OnceValues(func() (*cel.Env, error) {
	return cel.NewEnv(
		ext.Strings(), ext.Lists(ext.ListsMaxRangeSize(MaxSteps)), ext.Bindings(),
		cel.ParserExpressionSizeLimit(20_000),
		cel.Function(customNodeFunction,
			cel.Overload("custom_1", []*cel.Type{cel.DynType}, cel.DynType),
			cel.Overload("custom_2", []*cel.Type{cel.DynType, cel.DynType}, cel.DynType)),
	)
})

func compileProgram(source string, r *rewriter) (*Program, error) {
	env, err := getEnvironment()
	if err != nil {
		return nil, err
	}
	parsed, issues := env.Parse(source)
	if issues.Err() != nil {
		return nil, convertIssues(issues)
	}
	tree := parsed.NativeRep()
	r.source, r.sourceInfo = []rune(source), tree.SourceInfo()
	r.nextID, r.builders = ast.MaxID(tree), map[int64]nodeBuilder{}
	root := tree.Expr()
	p := &Program{Source: source, PlainColumns: listPlainColumns(root), References: listReferences(root, r.sides)}
	p.Condition = r.buildCondition(root)
	r.rewriteNode(root)
	if r.err != nil {
		return nil, r.err
	}
	checked, issues := env.Check(parsed)
	if issues.Err() != nil {
		return nil, convertIssues(issues)
	}
	// CEL decorates the plan bottom-up, so the last node is the root.
	_, err = env.Program(checked, cel.CustomDecoratorV2(func(planned planNode) (planNode, error) {
		if call, ok := planned.(interpreter.InterpretableCall); ok && call.Function() == customNodeFunction {
			planned = &customNode{call.ID(), r.builders[call.ID()](call.Args())}
		}
		p.root = planned
		return planned, nil
	}))
	if err != nil {
		return nil, &CompileError{1, 1, err.Error()}
	}
	p.Usage = r.usage
	return p, nil
}

func newCompileError(location common.Location, message string) error {
	return &CompileError{max(location.Line(), 1), max(location.Column(), 0) + 1, message}
}

// convertIssues returns the first issue as an error, with the first of syntaxHints that matches it.
func convertIssues(issues *cel.Issues) error {
	if len(issues.Errors()) == 0 {
		return errors.New(issues.String())
	}
	first := issues.Errors()[0]
	message := strings.TrimSuffix(first.Message, " (in container '')")
	for _, hint := range syntaxHints {
		if hint.pattern.MatchString(message) {
			return newCompileError(first.Location, message+"; "+hint.text)
		}
	}
	return newCompileError(first.Location, message)
}

// syntaxHints maps parser errors to hints for common causes: SQL operators, typographic quotes and non-ASCII names.
var syntaxHints = []struct {
	pattern *regexp.Regexp
	text    string
}{
	{regexp.MustCompile(`error at: '=`), "compare with =="},
	{regexp.MustCompile(`(?i)input '(and|or|not)'`), "write &&, || and ! for and, or and not"},
	{regexp.MustCompile(`(?i)input 'is'`), "write == null or != null"},
	{regexp.MustCompile(`error at: '[‘’“”]`), "a string literal needs ASCII quotes"},
	{regexp.MustCompile(`error at: '[\x{a0}\x{3000}（），]`),
		"this is a no-break or full-width character; use its ASCII equivalent"},
	{regexp.MustCompile(`error at: '\pL`),
		"a string literal needs quotes, and so does a column whose name is not ASCII, as in row['金额']"},
}
