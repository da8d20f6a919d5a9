package redact_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/redact"
)

func TestListColumnsReturnsSelectedColumns(t *testing.T) {
	parsed, err := config.Parse("topology.yaml", []byte(`
databases: {shop: {url: "mysql://reader@127.0.0.1/"}}
lookups: {customer: {database: shop, sql: "SELECT * FROM shop.customer WHERE id = ?"}}
sources: {pay: {topic: pay, id: row.id}}
gate:
  topics:
    usage:
      owner: row.service
      fields: {lines: {type: object, fields: {count: {type: int, rule: row.limit > 0}}}}
      checks: {ordered: row.start < row.end}
rules:
  first:
    sides:
      pay:
        filter: row.status == 'PAID' && size(row) > 0
        key: row.no
        map: {fee: lookup.customer(row.customer_id).fee}
    check: sum(pay.amount) > sum(pay.fee)
  second: {sides: {pay: {key: "row['批次']"}}, check: count(pay) < 9}`))
	require.NoError(t, err)
	sortNames := func(columns redact.Columns) []string { return slices.Compact(slices.Sorted(slices.Values(columns))) }
	require.Equal(t, []string{"amount", "customer_id", "id", "no", "status", "批次"},
		sortNames(redact.ListSourceColumns(parsed.Sources[0])))
	require.Equal(t, []string{"fee"}, sortNames(redact.ListLookupColumns(parsed.Rules[0].Sides[0])))
	require.Equal(t, []string{"end", "limit", "lines", "service", "start"},
		sortNames(redact.ListGateColumns(parsed, "usage", parsed.Gate.Topics[0])))
}

func TestProjectJSONChangeKeepsOnlyReadColumnsInEveryFormat(t *testing.T) {
	const row = `{"amount":12345678901234567890.10,"email":"a@example.test"}`
	const projected = `{"amount":12345678901234567890.10}`
	for _, test := range []struct{ change, expected string }{
		{`{"op":"u","before":null,"after":` + row + `}`, `{"after":` + projected + `,"before":null,"op":"u"}`},
		{`{"schema":{},"payload":{"after":` + row + `,"source":{"query":"text"}}}`,
			`{"payload":{"after":` + projected + `}}`},
		{`{"type":"UPDATE","data":[` + row + `],"old":[` + row + `],"sql":"text"}`,
			`{"data":[` + projected + `],"old":[` + projected + `],"type":"UPDATE"}`},
		{`{"data":"a@example.test","email":"a@example.test"}`, `{"data":null}`},
		{`"a@example.test"`, ``},
	} {
		actual := redact.Columns{"amount", "data", "sql"}.ProjectJSONChange([]byte(test.change))
		require.Equal(t, test.expected, string(actual), test.change)
	}
}

func TestProjectSampleOmitsUnreadFieldsOfIncompleteJSON(t *testing.T) {
	for sample, expected := range map[string]string{
		`{"cost":-1,"lines":[{"n":1}]}`:                          `{"cost":-1,"lines":[{"n":1}]}`,
		`{"email":"a\",\"cost\":1","name":{"cost":2},"cost":-1}`: `{…, "cost":-1}`,
		`{…, "email": "a…", "lines": […(3), {"n": 1}], …}`:       `{…, "lines": […(3), {"n": 1}], …}`,
		`{"cost":-1,"email":"a@exam…`:                            `{"cost":-1, …}`,
		`{"email":"a","lines":[1,2…`:                             `{…, "lines":[1,2…, …}`,
		`{"cost":-1 "email":"a@example.test"}`:                   `{"cost":-1, …}`,
		`{"lines":[1,"email":"a@example.test"}`:                  `{…}`,
		`{"cost":-1}{"email":"a@example.test"}`:                  `{"cost":-1, …}`,
		`a@example.test,-1`:                                      redact.WithheldSample,
		`…"email":"a@example.test"}`:                             redact.WithheldSample,
		`{}`:                                                     `{}`,
		``:                                                       ``,
	} {
		require.Equal(t, expected, redact.Columns{"cost", "lines"}.ProjectSample(sample), sample)
	}
}
