package validate

import (
	"flag"
	"fmt"
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/kafka/recordbatch"
)

var iterationCount = flag.Int("iterations", 100, "scales the number of random inputs")

const testTopology = `
teams:
  billing: {owns: [Service A, "7"]}
  platform: {}
gate:
  topics:
    usage.*: {team: billing}
    usage.records:
      owner: row.Name
      team: platform
      fields:
        Name: string
        Timestamp: {type: int, optional: true, rule: row.Timestamp > 0}
        Cost: {type: decimal, optional: true, rule: row.Cost + 0.2 == 0.3}
        At: {type: timestamp, optional: true}
      checks:
        period: "!has(row.End) || row.End > row.Start"
    orders:
      owner: meta.headers.service
      team: platform
      tombstones: deny
      key: {type: int, rule: int(meta.key) > 0}
      headers:
        service: string
        token: {optional: true, sensitive: true, rule: int(meta.headers.token) > 0}
      fields:
        payer:
          fields:
            card: {type: string, sensitive: true, rule: int(row.payer.card) > 0}
        lines:
          rule: row.lines.all(line, !has(line.cents) || line.cents > 0)
          items:
            fields: {cents: int, code: {optional: true, sensitive: true}}
    slow:
      checks:
        loops: row.a.all(x, row.a.all(y, true))
    wide:
      checks:
        tags: row.tags.all(name, row.tags[name] <= size(row.lines))
`

func parseRules(t testing.TB, text string) *Rules {
	topology, err := config.Parse("t.yaml", []byte(text))
	require.NoError(t, err)
	return NewRules(topology)
}

// describeFindings checks record, and returns its team and a line for each finding.
func describeFindings(c *Checker, rules *Rules, topic string, record recordbatch.Record) (team string, lines []string) {
	team, findings := c.CheckRecord(rules.FindTopic(topic), topic, &record)
	for _, failure := range c.ListFailures(findings) {
		lines = append(lines, failure.Field+"|"+failure.Rule+"|"+failure.Message)
	}
	return team, lines
}

func TestCheckRecordFindsEveryViolatedRule(t *testing.T) {
	rules, checker := parseRules(t, testTopology), new(Checker)
	for _, test := range []struct {
		value, team string
		expected    []string
	}{
		{`{"Name":"Service A","Timestamp":5.0,"Cost":0.1,"At":"2026-01-31T08:00:00Z"}`, "billing", nil},
		{`{"N\u0061me":"Service \u0041","Timestamp":null}`, "billing", nil},
		{`{"Name":"Service B","Timestamp":123456789012345678901234567890}`, "platform", nil},
		{`{"Name":"Service A","Timestamp":0}`, "billing", []string{
			"Timestamp|row.Timestamp > 0|Timestamp is 0, which breaks row.Timestamp > 0",
		}},
		{`{"Timestamp":1.5,"Cost":"0.1","At":"today","Start":2,"End":1}`, "platform", []string{
			"Name|required|Name is required, but missing or null",
			"Timestamp|type|Timestamp is 1.5, which is not of type int",
			`Cost|type|Cost is "0.1", which is not of type decimal`,
			`At|type|At is "today", which is not of type timestamp`,
			"|period|the record fails check period: !has(row.End) || row.End > row.Start",
		}},
		{`{"Name":7}`, "billing", []string{"Name|type|Name is 7, which is not of type string"}},
		{`{"Name":"x","Start":"2","End":1}`, "platform", []string{
			`|period|the record fails check period: !has(row.End) || row.End > row.Start ` +
				`(cannot compare the number 1 and the text "2")`,
		}},
		{`{"Name":"x","Timestamp":-1,"Timestamp":1}`, "platform", []string{
			"Timestamp|unique|Timestamp is given more than once",
		}},
		{`{"Name":"Service A","Cost":NaN}`, "platform", []string{"|json|the value is not JSON: expected a value at byte 27"}},
		{``, "platform", []string{"|json|the value is not JSON: unexpected end of input at byte 0"}},
		{"\uFEFF{}", "platform", []string{"|json|the value is not JSON: it starts with a byte order mark"}},
		{`[]`, "platform", []string{"|json|the value is JSON, but not an object"}},
	} {
		team, lines := describeFindings(checker, rules, "usage.records", recordbatch.Record{Value: []byte(test.value)})
		require.Equal(t, test.expected, lines, test.value)
		require.Equal(t, test.team, team, test.value)
	}
}

func TestFindTopicPrefersExactNameToGlob(t *testing.T) {
	rules := parseRules(t, testTopology)
	require.Equal(t, "platform", rules.FindTopic("usage.records").Team)
	require.Equal(t, "billing", rules.FindTopic("usage.eu.other").Team)
	require.Nil(t, rules.FindTopic("usage"))
}

func newOrderRecord(value string) recordbatch.Record {
	headers := []recordbatch.Header{{Key: "service", Value: []byte("Service A")}}
	return recordbatch.Record{Key: []byte("1"), Value: []byte(value), Headers: headers}
}

func TestNestedFieldsKeysHeadersAndTombstones(t *testing.T) {
	rules, checker := parseRules(t, testTopology), new(Checker)
	team, lines := describeFindings(checker, rules, "orders", newOrderRecord(`{"payer":{"card":"4"},"lines":[{"cents":1}]}`))
	require.Equal(t, "billing", team)
	require.Empty(t, lines)

	_, lines = describeFindings(checker, rules, "orders", newOrderRecord(`{"payer":{},"lines":[{"cents":-1},{},{}]}`))
	require.Len(t, lines, 3)
	require.Equal(t, "payer.card|required|payer.card is required, but missing or null", lines[0])
	require.Equal(t, "lines[].cents|required|lines[1].cents is required, but missing or null", lines[1])
	require.Contains(t, lines[2], "lines|row.lines.all(")

	_, lines = describeFindings(checker, rules, "orders", recordbatch.Record{Key: []byte("x")})
	require.Equal(t, []string{
		"|tombstone|the value is null, and the topic denies tombstones",
		`meta.key|type|meta.key is "x", which is not of type int`,
		"meta.headers.service|required|meta.headers.service is required, but missing or null",
	}, lines)

	_, lines = describeFindings(checker, rules, "usage.records", recordbatch.Record{})
	require.Empty(t, lines, "tombstones are allowed by default")
}

func TestSensitiveValuesAreMaskedInAllOutput(t *testing.T) {
	rules, checker := parseRules(t, testTopology), new(Checker)
	for _, value := range []string{
		`{"payer":{"card":"SECRET"},"lines":[]}`,
		`{"payer":{"card":["SECRET"],"c\u0061rd":{"a":"SECRET"},"CARD":"SECRET"}}`,
		`{"payer":"SECRET","lines":{"code":"SECRET"}}`,
		`{"payer":[{"card":"SECRET"}],"lines":[{"cents":0,"code":"SECRET"},["SECRET"]]}`,
		`[{"payer":{"card":"SECRET"}}]`,
		`{"payer":{"card":"SECRET"`,
	} {
		record := newOrderRecord(value)
		record.Headers = append(record.Headers, recordbatch.Header{Key: "token", Value: []byte("SECRET")})
		_, lines := describeFindings(checker, rules, "orders", record)
		require.NotEmpty(t, lines)
		require.NotContains(t, fmt.Sprint(lines, checker.FormatSample(), checker.GetOwner()), "SECRET", value)
	}
	describeFindings(checker, rules, "orders", newOrderRecord(`{"id": 5, "payer": {"card": "4111", "name": "A"}}`))
	require.JSONEq(t, `{"id": 5, "payer": {"card": "***", "name": "A"}}`, checker.FormatSample())
}

func TestSamplesAndOwnersAreTruncated(t *testing.T) {
	checker := new(Checker)
	record := recordbatch.Record{Value: []byte(`{"Name":"` + strings.Repeat("账", 5000) + `"}`)}
	describeFindings(checker, parseRules(t, testTopology), "usage.records", record)
	require.Equal(t, strings.Repeat("账", maxOwnerBytes/3)+"…", checker.GetOwner())
	require.LessOrEqual(t, len(checker.FormatSample()), maxSampleBytes+len("…"))
}

func TestExpressionStopsAtStepLimit(t *testing.T) {
	t.Parallel()
	record := recordbatch.Record{Value: []byte(`{"a":[` + strings.Repeat("1,", 1100) + `1]}`)}
	_, lines := describeFindings(new(Checker), parseRules(t, testTopology), "slow", record)
	require.Len(t, lines, 1)
	require.Contains(t, lines[0], "takes more than 1000000 steps")
}

// Without the cache of expr.DecodedRow, each iteration would convert row.lines again: 1.6 GB in total. The test is
// not parallel, because TotalAlloc covers the process.
func TestLoopOverLargeRecordConvertsFieldsOnce(t *testing.T) {
	const itemCount = 10_000
	prefix := []byte(`{"lines":[` + strings.Repeat("0,", itemCount-1) + `0],"tags":{`)
	for i := range itemCount {
		prefix = fmt.Appendf(prefix, `"%d":%[1]d,`, i)
	}
	rules, checker := parseRules(t, testTopology), new(Checker)
	for lastValue, findingCount := range map[int]int{itemCount: 0, itemCount + 1: 1} {
		record := recordbatch.Record{Value: fmt.Appendf(prefix, `"last":%d}}`, lastValue)}
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		_, lines := describeFindings(checker, rules, "wide", record)
		runtime.ReadMemStats(&after)
		require.Len(t, lines, findingCount)
		require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(100<<20))
	}
}

func TestSensitiveOwnerIsRejected(t *testing.T) {
	for owner, isRejected := range map[string]bool{
		"row.payer.card": true, "string(row.payer.card)": true, "meta.headers.token": true, "row.lines[0].code": true,
		"row['payer']['card']": true, "row.payer.cardinal": false, "row.payer.name": false,
	} {
		_, err := config.Parse("t.yaml", []byte(strings.Replace(testTopology, "meta.headers.service", owner, 1)))
		require.Equal(t, isRejected, err != nil && strings.Contains(err.Error(), "is sensitive"), "%s: %v", owner, err)
	}
}

func FuzzCheckRecord(f *testing.F) {
	f.Add([]byte(`{"payer":{"card":"4"},"lines":[{"cents":1,"code":5}],"Name":"x","Timestamp":1e3}`))
	rules, checker := parseRules(f, testTopology), new(Checker)
	f.Fuzz(func(t *testing.T, value []byte) {
		for _, topic := range []string{"orders", "usage.records"} {
			describeFindings(checker, rules, topic, recordbatch.Record{Key: value, Value: value})
			require.LessOrEqual(t, len(checker.FormatSample()), 3*maxSampleBytes+len("…"))
		}
	})
}

func BenchmarkCheckRecord(b *testing.B) {
	topic, checker := parseRules(b, testTopology).FindTopic("usage.records"), new(Checker)
	record := &recordbatch.Record{Value: []byte(`{"Id":"6c62272e07bb014262b821756295c58d","Name":"Service A",` +
		`"Timestamp":1790003600,"Start":1790000000,"End":1790003600,"Price":1234.56,"Currency":"CNY","Quantity":1234,` +
		`"Region":"cn-shanghai-1","Resource":"projects/123456/instances/vm-07bb0142","Billable":true,` +
		`"Lines":[{"Sku":"SKU-07BB0142","Units":12}]}`)}
	for b.Loop() {
		if _, findings := checker.CheckRecord(topic, "usage.records", record); len(findings) > 0 {
			b.Fatal(checker.ListFailures(findings))
		}
	}
}
