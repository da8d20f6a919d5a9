package expr

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"testing"

	"cel.dev/cel-go/common/types"
	"github.com/stretchr/testify/require"

	"tallygate/internal/codec"
)

const sampleRow = `{"id": 9007199254740993, "fen": 1299, "yuan": 12.990, "status": "PAID", "batch": null, "st": 2,
	"ext": "{\"order\": \"A\", \"n\": 0.1}", "created": "2026-01-01 08:00:00", "tags": ["a", 1.50], "who": {"name": "张三"}}`

func parseRow(t testing.TB, text string) Row {
	root, err := codec.ParseJSON([]byte(text))
	require.NoError(t, err)
	return NewDecodedRow(root)
}

func encodeRow(t testing.TB, text string) EncodedRow {
	var fields EncodedRow
	row := parseRow(t, text)
	for _, name := range row.ListFieldNames() {
		fields, _ = fields.CopyField(row, name)
	}
	return fields
}

// evalOnSample evaluates source on sampleRow, as a DecodedRow and as an EncodedRow.
func evalOnSample(t *testing.T, source string, verify func(isTrue bool, err error)) {
	t.Helper()
	p, err := Compile(source, Options{})
	require.NoError(t, err, source)
	encoded := encodeRow(t, sampleRow)
	for _, row := range []Row{parseRow(t, sampleRow), &encoded} {
		verify(p.EvalBool(&Scope{Row: row}))
	}
}

func TestExpressionsEvaluateToTrue(t *testing.T) {
	for _, source := range []string{
		"0.1 + 0.2 == 0.3", "10 == 10.00", "1299 / 100 == 12.99", "row.fen / 100 == row.yuan", "-0.5 < 0", "1 - -0.5 == 1.5",
		"'é张' != '' && 0.30000000000000001 != 0.3", "row.id == 9007199254740993 && row.id != 9007199254740992",
		"9223372036854775807 + 1 > 9223372036854775807", "1e2 == 100u", "row.fen % 100 == 99",
		"row.batch == null && row.status != null", "{1: 'NEW', 2: 'PAID'}[row.st] == row['status']", "{1: 'a'}[1.0] == 'a'",
		"json(row.ext).n * 3 == 0.3", "row.who.name.size() == 2", "has(row.who.name) && !has(row.nobody)", "'fen' in row",
		"row.tags == ['a', 1.5]", "1.5 in row.tags", "round(2.345, 2) == 2.35", "abs(-row.yuan) == dec('12.99')",
		"int(row.yuan) == 12", "string(row.yuan) == '12.990'", "[10, 10.00].distinct().size() == 1",
		"timestamp('2026-01-02T08:00:00Z') - timestamp(row.created) == duration('24h')",
		"cel.bind(x, row.fen, [1, 2].map(i, i * x).all(y, y >= x))", "row.status.lowerAscii().startsWith('pa')",
		"sum([0.1, 0.2]) == 0.3 && max([1, 2.5]) == 2.5 && set([10, 2, 2.0]) == [2, 10]", "log('x', 1) == 1",
		"[1, 2].exists_one(i, i == 2)", "(row.st == 2 ? 0.5 : 1) == 0.50", "row.who == {'name': '张三'}",
	} {
		evalOnSample(t, source, func(isTrue bool, err error) {
			require.NoError(t, err, source)
			require.True(t, isTrue, source)
		})
	}
}

func TestEvalReturnsErrorOnInvalidOperands(t *testing.T) {
	t.Parallel()
	for source, message := range map[string]string{
		"row.fen == '1299'":       `cannot compare the number 1299 and the text "1299"`,
		"row.status != 1":         `the text "PAID" and the number 1`,
		"row.st in ['1', '2']":    "cannot compare",
		"row.st == true":          "cannot compare",
		"row.batch > 1":           "cannot compare null",
		"row.Fen > 1":             "there is no field Fen (did you mean fen?)",
		"row.fen / 0 > 1":         "division by zero",
		"{1: 'a'}[9] == 'a'":      "no entry for the number 9",
		"json(row.status).a == 1": "expected JSON",
		"row.fen":                 "expected true or false",
	} {
		evalOnSample(t, source, func(_ bool, err error) { require.ErrorContains(t, err, message, source) })
	}
}

func TestEvalStopsAtMaxSteps(t *testing.T) {
	t.Parallel()
	p, err := Compile("cel.bind(l, lists.range(2000), l.all(a, l.all(b, true)))", Options{})
	require.NoError(t, err)
	_, err = p.EvalBool(new(Scope))
	require.ErrorContains(t, err, "more than 1000000 steps")
}

func TestCompileErrorHasLineAndColumn(t *testing.T) {
	for source, expected := range map[string]string{
		"1 + rw.a":      "1:5 unknown name rw (did you mean row?)",
		"row.a ==":      "1:9 Syntax error",
		"now() > 1":     "1:4 undeclared reference to 'now'",
		"old.a":         "1:1 old is known only",
		"lookup.pay(1)": "1:11 lookups can be used only",
	} {
		_, err := Compile(source, Options{})
		var compileErr *CompileError
		require.ErrorAs(t, err, &compileErr, source)
		require.Contains(t, fmt.Sprintf("%d:%d %s", compileErr.Line, compileErr.Column, compileErr), expected)
	}
}

func TestAppendKeyReturnsCanonicalText(t *testing.T) {
	formatKey := func(source string) (string, error) {
		p, err := Compile(source, Options{})
		require.NoError(t, err)
		key, err := p.AppendKey(nil, new(Scope))
		return string(key), err
	}
	for source, expected := range map[string]string{
		"7": "7", "7.0": "7", "'7'": "7", "[7]": "7", "['a,b', 1.50]": `["a,b","1.5"]`,
	} {
		actual, err := formatKey(source)
		require.NoError(t, err)
		require.Equal(t, expected, actual)
	}
	for _, source := range []string{"null", "''", "[]", "[1, null]"} {
		_, err := formatKey(source)
		require.Error(t, err, source)
	}
}

type fakeSideReader struct {
	rows      [2][]EncodedRow
	readCount int
}

func (s *fakeSideReader) ListRows(side int) ([]EncodedRow, error) {
	s.readCount++
	return s.rows[side], nil
}

// The reference check aggregates a concatenation, which rewriteAggregate does not match.
func TestIncrementalAggregatesMatchRecomputation(t *testing.T) {
	for _, source := range []string{
		"sum(%s.n)", "count(%s)", "min(%s.n)", "max(%s.map(r, r.n * 2))", "set(%s.n)", "%s.all(r, r.n > 0)",
		"%s.exists(r, r.n == 3)", "%s.exists_one(r, r.n == 3)", "%s.filter(r, r.n > 2).size()", "sum(%s.filter(r, r.n > 2).n)",
	} {
		checks, sides, random := NewChecks([]string{"a", "b"}), new(fakeSideReader), rand.New(rand.NewPCG(2, 2))
		require.NoError(t, checks.AddCheck("incremental", fmt.Sprintf(source, "a")))
		require.NoError(t, checks.AddCheck("reference", fmt.Sprintf(source, "(a + [])")))
		require.Len(t, checks.aggregates, 1, source)
		scope := &Scope{Aggregates: new(AggregateState), Sides: sides}
		scope.Aggregates.Reset(checks)
		for range 500 {
			if rows := sides.rows[0]; len(rows) > random.IntN(8) {
				i := random.IntN(len(rows))
				scope.Aggregates.AddRow(scope, 0, rows[i], -1)
				sides.rows[0] = append(rows[:i], rows[i+1:]...)
			} else {
				row := EncodedRow(nil).AppendField("n", types.Int(random.IntN(6)))
				scope.Aggregates.AddRow(scope, 0, row, 1)
				sides.rows[0] = append(rows, row)
			}
			require.NoError(t, scope.Aggregates.Restore(checks, scope.Aggregates.AppendEncoded(nil)))
			sides.readCount = 0
			incremental, incrementalErr := checks.Items[0].Eval(scope)
			if source[0] != 'm' {
				require.Zero(t, sides.readCount, source)
			}
			reference, referenceErr := checks.Items[1].Eval(scope)
			require.Equal(t, referenceErr, incrementalErr, source)
			if incrementalErr == nil {
				require.Equal(t, FormatValue(reference), FormatValue(incremental), source)
			}
		}
	}
}

func TestListFailuresIncludesOperands(t *testing.T) {
	checks := NewChecks([]string{"pay", "ledger"})
	require.NoError(t, checks.AddCheck("once", "count(pay) == 1 && count(ledger) == 1"))
	require.NoError(t, checks.AddCheck("amount", "sum(pay.fen) / 100 == sum(ledger.yuan)"))
	require.NoError(t, checks.AddCheck("near", "abs(sum(pay.fen) - 1) <= 0.01"))
	require.NoError(t, checks.AddCheck("first", "pay[0].status == ledger[0].status"))
	require.Equal(t, FieldUsage{[]string{"fen"}, []string{"fen"}, []string{"status"}, true}, checks.SideFields[0])
	sides := &fakeSideReader{rows: [2][]EncodedRow{{encodeRow(t, sampleRow)}}}
	scope := &Scope{Aggregates: new(AggregateState), Sides: sides}
	scope.Aggregates.Reset(checks)
	scope.Aggregates.AddRow(scope, 0, sides.rows[0][0], 1)
	failures := checks.ListFailures(scope)
	for i := range failures {
		failures[i].Expression = ""
	}
	actual, err := json.Marshal(failures)
	require.NoError(t, err)
	require.JSONEq(t, `[{"name": "once", "expression": "", "left": "0", "right": "1"},
		{"name": "amount", "expression": "", "left": "12.99", "right": "0", "difference": "12.99"},
		{"name": "near", "expression": "", "left": "1298", "right": "0.01", "difference": "1298"},
		{"name": "first", "expression": "", "error": "item 0 of a list of 0: there is no such row"}]`, string(actual))
}

func FuzzEncodedRowMarshalJSON(f *testing.F) {
	f.Add([]byte(encodeRow(f, sampleRow)))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		text, err := json.Marshal(EncodedRow(encoded))
		require.True(t, err != nil || json.Valid(text))
	})
}
