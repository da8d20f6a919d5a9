package cdc

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
)

const benchmarkRow = `{"id":1048576,"order_no":"A20270110001048576","merchant_id":4711,"amount":1234.56,` +
	`"currency":"CNY","status":"PAID","channel":"wechat","note":null,"created_at":"2027-01-10 03:04:05.120"}`

// newFilterStub returns the work of the filter stage on one image: evaluating a filter and copying three columns.
func newFilterStub(b *testing.B) func(*change.Change) {
	filter, err := expr.Compile("row.status == 'PAID'", expr.Options{})
	require.NoError(b, err)
	var (
		scope   expr.Scope
		encoded expr.EncodedRow
	)
	return func(c *change.Change) {
		scope.Row, encoded = c.After, encoded[:0]
		if isTrue, err := filter.EvalBool(&scope); !isTrue {
			b.Fatal("the filter is not true: ", err)
		}
		for _, column := range []string{"order_no", "amount", "currency"} {
			encoded, _ = encoded.CopyField(c.After, column)
		}
	}
}

func BenchmarkReadChanges(b *testing.B) {
	const debeziumValue = `{"before":null,"after":` + benchmarkRow + `,"op":"c","ts_ms":1799550245120,` +
		`"source":{"name":"eu","db":"d","table":"pay","ts_ms":1799550245000,"file":"binlog.000007","pos":123456}}`
	for _, test := range []struct{ name, options, key, value string }{
		{"plain", "id: row.id", "", benchmarkRow},
		{"debezium", "format: debezium", `{"id":1048576}`, debeziumValue},
		{"debezium_converted", "format: debezium, columns: {amount: decimal(2)}", `{"id":1048576}`, debeziumValue},
		{"maxwell", "format: maxwell", `{"pk.id":1048576}`,
			`{"database":"d","table":"pay","type":"update","ts":1799550245,"data":` + benchmarkRow + `,"old":{"note":"x"}}`},
		{"canal", "format: canal", "", `{"database":"d","table":"pay","type":"INSERT","es":1799550245000,` +
			`"pkNames":["id"],"mysqlType":{"id":"bigint","amount":"decimal(9,2)","status":"varchar(9)"},` +
			`"data":[{"id":"1048576","order_no":"A2027","amount":"1234.56","currency":"CNY","status":"PAID"}]}`},
	} {
		b.Run(test.name, func(b *testing.B) {
			reader, emit, c := newTestReader(b, test.options), newFilterStub(b), new(change.Change)
			record := &recordbatch.Record{Key: []byte(test.key), Value: []byte(test.value)}
			for b.Loop() {
				if err := reader.ReadChanges(record, nil, c, emit); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

// BenchmarkDecodeChange is BenchmarkReadChanges for the changes topic.
func BenchmarkDecodeChange(b *testing.B) {
	envelope := change.Envelope{
		Op: change.Create, ID: []byte("shop.pay/1048576"), Version: change.Version{1799550245000000, 123456},
		TimeMicros: 1799550245000000, After: []byte(benchmarkRow), Origin: "shop", Schema: "shop", Table: "pay",
		File: "binlog.000007", Offset: 123456,
	}
	value, emit, decoder := envelope.AppendJSON(nil), newFilterStub(b), new(change.Decoder)
	for b.Loop() {
		c, _, err := decoder.Decode(value)
		if err != nil {
			b.Fatal(err)
		}
		emit(c)
	}
}
