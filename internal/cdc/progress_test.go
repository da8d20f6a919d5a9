package cdc

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
)

func TestReadProgress(t *testing.T) {
	const sendMicros, commitMicros = 1700000009_000000, 1700000001_000000
	for _, test := range []struct {
		format, key, value string
		expected           Progress
	}{
		{"debezium", `{"id":1}`,
			`{"op":"c","after":{"id":1},"ts_ms":1700000008000,"source":{"name":"eu","ts_ms":1700000001000}}`,
			Progress{Kind: Commit, TimeMicros: commitMicros, Connector: "eu"}},
		{"debezium", `{"id":1}`,
			`{"schema":{},"payload":{"op":"c","after":{"id":1},` +
				`"source":{"ts_ms":1700000001000,"ts_us":1700000001000007}}}`,
			Progress{Kind: Commit, TimeMicros: commitMicros + 7}},
		{"debezium", `{"id":1}`, `{"op":"c","after":{"id":1}}`, Progress{Kind: Commit, TimeMicros: sendMicros}},
		{"debezium", `{"id":1}`, `{"op":"c","after":{"id":1},"source":{"ts_ms":1700000601000}}`,
			Progress{Kind: Commit, TimeMicros: sendMicros}},
		{"debezium", `{"id":1}`, `{"op":"r","after":{"id":1},"source":{"ts_ms":1700000001000}}`,
			Progress{Kind: Snapshot, TimeMicros: sendMicros}},
		{"debezium", `{"schema":{},"payload":{"serverName":"eu"}}`, `{"schema":{},"payload":{"ts_ms":1700000001000}}`,
			Progress{Kind: Heartbeat, TimeMicros: commitMicros, Connector: "eu"}},
		{"debezium", `Struct{serverName=eu}`, `{"ts_ms":1700000001000}`,
			Progress{Kind: Heartbeat, TimeMicros: commitMicros, Connector: "eu"}},
		{"debezium", ``, `{"ddl":"","source":{"ts_ms":1700000001000}}`, Progress{TimeMicros: sendMicros}},
		{"canal", ``, `{"database":"d","type":"INSERT","es":1700000001000,"ts":1700000008000,"data":[{"id":"1"}]}`,
			Progress{Kind: Commit, TimeMicros: commitMicros}},
		{"canal", ``, `{"database":"d","type":"INIT","es":1700000001000,"data":[{"id":"1"}]}`,
			Progress{Kind: Snapshot, TimeMicros: sendMicros}},
		{"maxwell", ``, `{"database":"d","type":"insert","ts":1700000001,"data":{"id":1}}`,
			Progress{Kind: Commit, TimeMicros: commitMicros}},
		{"maxwell", ``, `{"database":"d","table":"pay","type":"table-drop","ts":1700000001000}`,
			Progress{Kind: Commit, TimeMicros: commitMicros}},
		{"maxwell", ``, `{"database":"d","type":"bootstrap-insert","ts":1700000001,"data":{"id":1}}`,
			Progress{Kind: Snapshot, TimeMicros: sendMicros}},
	} {
		headers := []recordbatch.Header{{Key: runIDHeader, Value: []byte("run")}}
		record := &recordbatch.Record{Key: []byte(test.key), Value: []byte(test.value), Headers: headers}
		test.expected.SendTimeMicros, test.expected.RunID = sendMicros, "run"
		assert.Equal(t, test.expected, ReadProgress(test.format, record, sendMicros), test.value)

		var changeTimes []int64
		reader := newTestReader(t, "format: "+test.format)
		emit := func(emitted *change.Change) { changeTimes = append(changeTimes, emitted.TimeMicros) }
		require.NoError(t, reader.ReadChanges(record, expr.MapRow{}, &change.Change{TimeMicros: sendMicros}, emit))
		if test.expected.Kind == Commit || test.expected.Kind == Snapshot {
			assert.Equal(t, []int64{test.expected.TimeMicros}, changeTimes, test.value)
		}
	}
}

func TestMaskedColumnIsAnErrorInLaterStages(t *testing.T) {
	row := &maskedRow{expr.MapRow{}, []string{"amount"}, causeNoBeforeImage}
	stored, found := expr.EncodedRow{}.CopyField(row, "amount")
	require.True(t, found)
	program, err := expr.Compile("old != null && old.amount == 0", expr.Options{AllowsOld: true})
	require.NoError(t, err)
	_, err = program.EvalBool(&expr.Scope{Old: &stored})
	require.ErrorContains(t, err, "the value of column amount is unknown: Debezium sent no before image")
}
