package validate

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/kafka/recordbatch"
)

const excerptRules = `
gate:
  topics:
    t:
      fields:
        n: {type: int, optional: true}
        lines: {optional: true, items: {fields: {cents: int, code: {optional: true, sensitive: true}}}}
      checks:
        amount: "!('金额' in row) || row['金额'] > 0"
        payer: "!has(row.payer) || row.payer.id > 0"
    public: {}
`

// getSample returns the sample of value's first finding.
func getSample(t *testing.T, topic, value string) string {
	checker, rules := new(Checker), parseRules(t, excerptRules)
	_, findings := checker.CheckRecord(rules.FindTopic(topic), topic, &recordbatch.Record{Value: []byte(value)})
	require.NotEmpty(t, findings)
	sample := checker.FormatSample(findings[0])
	require.LessOrEqual(t, len(sample), maxSampleBytes, sample)
	require.NotContains(t, sample, "SECRET")
	return sample
}

func TestSampleOfLongRecordContainsInvalidField(t *testing.T) {
	padding := `"note": "` + strings.Repeat(`账\\`, 700) + `"`
	lines := strings.Repeat(`{"cents": 1, "code": "SECRET"}, `, 500)
	for _, test := range []struct{ topic, value, expected string }{
		{"t", `{"id": 7, ` + padding + `, "n": "x"}`, `^\{"id": 7, "note": "账[账\\]+…", "n": "x"\}$`},
		{"t", `{` + padding + `, "金额": -1}`, `"金额": -1\}$`},
		{"t", `{"payer": {` + generateMembers(200) + `"id": 0}}`, `…, "id": 0\}\}$`},
		{"t", `{"lines": [` + lines + `{"cents": "x", "code": "SECRET"}]}`,
			`…\(4\d\d\), \{"cents": "x", "code": "\*\*\*"\}\]\}$`},
		{"t", `{"lines": [` + lines + `{"sku": 9}]}`, `\{"sku": 9\}\]\}$`},
		{"t", `{"n": 1, ` + generateMembers(200) + `"n": 2}`, `"n": 2\}$`},
		{"public", `{` + generateMembers(200) + `"n": NaN}`, `^….*"n": NaN\}$`},
	} {
		require.Regexp(t, test.expected, getSample(t, test.topic, test.value))
	}
}

func generateMembers(count int) (members string) {
	for i := range count {
		members += fmt.Sprintf(`"k%d": %[1]d, `, i)
	}
	return members
}

func TestSampleIsBoundedAndMaskedForRandomRecords(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 1))
	var generateValue func(depth int) string
	generateValue = func(depth int) string {
		switch kind := random.IntN(4); {
		case depth == 0 || kind == 0:
			return `"` + strings.Repeat(`é\"`, random.IntN(100)) + `"`
		case kind == 1:
			items := strings.Repeat(generateValue(depth-1)+",", random.IntN(5))
			return "[" + items + strings.Repeat("9", 1+random.IntN(300)) + "]"
		}
		name := strings.Repeat("k", random.IntN(60))
		return `{"` + name + `":` + generateValue(depth-1) + `,"z":` + generateValue(depth-1) + "}"
	}
	for range *iterationCount {
		line := `{"a":` + generateValue(3) + `,"code":["SECRET",` + generateValue(2) + `],"cents":`
		value := `{"a":` + generateValue(4) + `,"lines":[` + strings.Repeat(line+"1},", random.IntN(20)) + line + "true}]}"
		require.Regexp(t, `"cents": ?true`, getSample(t, "t", value))
	}
}
