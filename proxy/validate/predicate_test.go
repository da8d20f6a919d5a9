package validate

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/cdc"
	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
)

type generator struct{ *rand.Rand }

func (g generator) choose(options ...string) string { return options[g.IntN(len(options))] }

func (g generator) generatePath() string {
	return "row." + g.choose("a", "a", "b", "b", "o", "o.a", "o.o.a", "a.b")
}

func (g generator) generateOperand() string {
	if g.IntN(2) == 0 {
		return g.generatePath()
	}
	return g.generateLiteral()
}

func (g generator) generateLiteral() string {
	return g.choose("0", "1", "-1", "1u", "9", "10", "1.0", "-0.10", "1e2",
		"0.1000000000000000000000001", "''", "'1'", "'a'", "'é'")
}

func (g generator) generateCondition(depth int) string {
	switch g.IntN(3 + 3*min(depth, 1)) {
	case 0:
		return "has(" + g.generatePath() + ")"
	case 1:
		return fmt.Sprintf("%s in [%s, %s]", g.generateOperand(), g.generateLiteral(), g.generateLiteral())
	case 2:
		return g.generateOperand() + g.choose(" < ", " <= ", " == ", " != ", " > ", " >= ") + g.generateOperand()
	case 3:
		return "!(" + g.generateCondition(depth-1) + ")"
	}
	return "(" + g.generateCondition(depth-1) + g.choose(" && ", " || ") + g.generateCondition(depth-1) + ")"
}

func (g generator) generateObject(depth int) string {
	var members []string
	for range g.IntN(6) {
		value := g.choose("0", "-0", "1", "2", "10", "-1", "-10", "1.00", "-0.1", "100", "0.1", "1e2", "1e9999",
			`""`, `"1"`, `"a"`, `"\u00e9"`, "null", "true", "[]", `[{"a":1}]`)
		name := g.choose(`"a"`, `"b"`, `"o"`, `"\u0061"`, `""`)
		if depth > 0 && name == `"o"` && g.IntN(4) > 0 {
			value = g.generateObject(depth - 1)
		}
		members = append(members, name+":"+value)
	}
	return "{" + strings.Join(members, ",") + "}"
}

func TestPredicateAgreesWithItsExpression(t *testing.T) {
	t.Parallel()
	g, checker, resultCounts := generator{rand.New(rand.NewPCG(1, 2))}, new(Checker), map[predicateResult]int{}
	for range 4 * *iterationCount {
		source := g.generateCondition(2)
		topic := parseRules(t, fmt.Sprintf("gate: {topics: {t: {checks: {c: %q}}}}", source)).FindTopic("t")
		check := topic.checks[0]
		require.NotNil(t, check.predicate, source)
		for range 50 {
			value := g.generateObject(2)
			checker.CheckRecord(topic, "t", &recordbatch.Record{Value: []byte(value)})
			actual := checker.evaluatePredicate(check.predicate)
			resultCounts[actual]++
			if actual != resultUnknown {
				expected, err := check.program.EvalBool(&checker.scope)
				require.NoError(t, err, "%s on %s", source, value)
				require.Equal(t, toResult(expected), actual, "%s on %s", source, value)
			}
		}
	}
	for _, result := range []predicateResult{resultTrue, resultFalse, resultUnknown} {
		require.Greater(t, resultCounts[result], 20**iterationCount)
	}
}

func TestGateAndSourceReadTheSameValues(t *testing.T) {
	topology, err := config.Parse("t.yaml", []byte("{gate: {topics: {t: {}}}, sources: {s: {topic: t}}}"))
	require.NoError(t, err)
	topic, reader := NewRules(topology).FindTopic("t"), cdc.NewReader(topology.Sources[0])
	g, checker, validCount := generator{rand.New(rand.NewPCG(3, 4))}, new(Checker), 0
	for range 3000 {
		value := g.generateObject(2)
		if g.IntN(3) == 0 {
			i := g.IntN(len(value))
			value = value[:i] + g.choose("NaN", ".2.3", `\x`, "0", "\t", "\xff", ",") + value[i:]
		}
		record := &recordbatch.Record{Value: []byte(value)}
		_, findings := checker.CheckRecord(topic, "t", record)
		var sourceRow expr.Row
		err := reader.ReadChanges(record, nil, new(change.Change), func(c *change.Change) { sourceRow = c.After })
		if err != nil {
			require.Len(t, findings, 1, value)
			require.Equal(t, ruleJSON, findings[0].Rule, value)
			require.ErrorIs(t, err, change.ErrInvalidJSON, value)
			continue
		}
		validCount++
		require.Empty(t, findings, value)
		// Later stages read the encoded row that the filter stage copies.
		var encoded expr.EncodedRow
		for _, name := range sourceRow.ListFieldNames() {
			encoded, _ = encoded.CopyField(sourceRow, name)
		}
		expected := expr.ToNative(expr.FromRow(checker.scope.Row))
		require.Equal(t, expected, expr.ToNative(expr.FromRow(sourceRow)), value)
		require.Equal(t, expr.FormatValue(expr.FromRow(checker.scope.Row)), expr.FormatValue(expr.FromRow(&encoded)), value)
	}
	require.InDelta(t, 2250, validCount, 350)
}
