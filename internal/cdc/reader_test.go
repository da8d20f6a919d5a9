package cdc

import (
	"encoding/json"
	"fmt"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/kafka/recordbatch"
)

func newTestReader(t testing.TB, options string) *Reader {
	parsed, err := config.Parse("t.yaml", []byte("sources: {s: {topic: t, "+options+"}}"))
	require.NoError(t, err)
	return NewReader(parsed.Sources[0])
}

var unknownValuePattern = regexp.MustCompile(`"the value of column \w+ is unknown: [^"]+"`)

// describeChanges formats the changes in a record, and asserts that their versions do not decrease.
func describeChanges(t testing.TB, reader *Reader, key, value string) (changes []string, err error) {
	var lastVersion change.Version
	c := &change.Change{ID: []byte("t/0@7"), Version: change.Version{5, 7}}
	record := &recordbatch.Record{Key: []byte(key), Value: []byte(value)}
	err = reader.ReadChanges(record, expr.MapRow{}, c, func(c *change.Change) {
		require.GreaterOrEqual(t, c.Version.Compare(lastVersion), 0)
		lastVersion = c.Version
		before, _ := json.Marshal(expr.ToNative(expr.FromRow(c.Before)))
		after, _ := json.Marshal(expr.ToNative(expr.FromRow(c.After)))
		description := fmt.Sprintf("%c %s %s %s", c.Op, c.ID, before, after)
		changes = append(changes, unknownValuePattern.ReplaceAllString(description, "unknown"))
	})
	return changes, err
}

const (
	debeziumSchema = `{"schema":{"fields":[{"field":"after","fields":[{"field":"id"},
		{"field":"amount","name":"org.apache.kafka.connect.data.Decimal","parameters":{"scale":"2"}},
		{"field":"at","name":"io.debezium.time.MicroTimestamp"}]}]},"payload":`
	debeziumSource = `"source":{"name":"eu","db":"d","table":"pay"}}`
	postgresSchema = `{"schema":{"fields":[{"field":"after","fields":[{"field":"id"},
		{"field":"amount","name":"io.debezium.data.VariableScaleDecimal"},{"field":"st","default":"NEW"}]}]},"payload":`
	postgresSource = `"source":{"name":"eu","db":"d","schema":"public","table":"pay"}}`
	tenantSource   = `"source":{"name":"eu","db":"d","schema":"tenant2","table":"pay"}}`
	canalPrefix    = `{"database":"d","table":"pay","pkNames":["id"],"isDdl":false,
		"mysqlType":{"id":"bigint(20) unsigned","amount":"DECIMAL(9,2)","no":"varchar(9)","st":"enum('NEW','it''s')",
		"raw":"blob","at":"timestamp(3)","day":"datetime"},`
	maxwellKey = `{"database":"d","table":"pay","pk.id":1}`
)

var envelopeTests = []struct {
	options, key, value string
	expected            []string
	expectedError       string
}{
	{options: "format: debezium", key: `{"schema":{},"payload":{"id":1}}`,
		value: debeziumSchema + `{"op":"u","before":{"id":1,"amount":"J0I=","at":null},` +
			`"after":{"id":1,"amount":"2L4=","at":1704164645120000},` + debeziumSource + `}`,
		expected: []string{`u eu:d.pay/1 {"amount":100.50,"at":null,"id":1} ` +
			`{"amount":-100.50,"at":"2024-01-02 03:04:05.12","id":1}`}},
	{options: "format: debezium, columns: {amount: decimal(2), day: date}", key: `{"id":"a/b"}`,
		value: `{"op":"r","before":null,"after":{"id":"a/b","amount":"/w==","day":19724,` +
			`"ok":true},` + debeziumSource,
		expected: []string{`r eu:d.pay/a%2Fb null {"amount":-0.01,"day":"2024-01-02","id":"a/b","ok":1}`}},
	{options: "format: debezium, id: row.id, columns: {amount: decimal}",
		value:    `{"op":"d","before":{"id":1,"amount":"1.50"},"after":null}`,
		expected: []string{`d ./1 {"amount":1.50,"id":1} null`}},
	{options: "format: debezium, columns: {amount: decimal}", value: `{"op":"c","after":{"amount":"J0I="}}`,
		expectedError: "declare its scale"},
	{options: "format: debezium", value: `{"op":"d","before":{"id":1}}`, expectedError: "give the source an id"},
	{options: "format: debezium", key: `{"id":1}`, value: `{"op":"u","before":{"id":1},"after":null}`,
		expectedError: "lacks a row image"},
	{options: "format: debezium", value: `{"op":"t",` + debeziumSource, expected: []string{"t eu:d.pay null null"}},
	{options: "format: debezium", key: `Struct{id=1}`, value: `{"op":"c","after":{"id":1},` + debeziumSource,
		expected: []string{`c eu:d.pay/1 null {"id":1}`}},
	{options: "format: debezium", key: `Struct{no=a,n=b,id=1,__dbz__physicalTableIdentifier=eu.d.pay}`,
		value:    `{"op":"c","after":{"id":1,"n":5,"no":"a,n=b"},` + debeziumSource,
		expected: []string{`c eu:d.pay/a,n=b/1 null {"id":1,"n":5,"no":"a,n=b"}`}},
	{options: "format: debezium", key: `1`, value: `{"op":"c","after":{"id":1},` + debeziumSource,
		expectedError: "key does not name the primary key's columns"},
	{options: "format: debezium, id: row.id", key: `1`, value: `{"op":"c","after":{"id":1},` + debeziumSource,
		expected: []string{`c eu:d.pay/1 null {"id":1}`}},
	{options: "format: debezium", key: `{"schema":null,"payload":null}`,
		value:    `{"op":"c","after":{"n":1},` + debeziumSource,
		expected: []string{`c eu:d.pay/t/0@7#1 null {"n":1}`}},

	{options: "format: debezium, table: d.pay", key: `{"id":1}`,
		value:    `{"op":"c","after":{"id":1,"ok":true},` + postgresSource,
		expected: []string{`c eu:d.pay/1 null {"id":1,"ok":true}`}},
	{options: "format: debezium, table: tenant*.pay", key: `{"id":1}`,
		value:    `{"op":"c","after":{"id":1},` + tenantSource,
		expected: []string{`c eu:d.tenant2.pay/1 null {"id":1}`}},
	{options: "format: debezium, table: public.pay", key: `{"id":1}`,
		value: `{"op":"c","after":{"id":1},` + tenantSource},
	{options: "format: debezium", value: `{"op":"t",` + tenantSource,
		expected: []string{"t eu:d.tenant2.pay null null"}},
	{options: "format: debezium", key: `{"id":1}`,
		value:    `{"op":"u","before":null,"after":{"id":1,"amount":5},` + postgresSource,
		expected: []string{`u eu:d.pay/1 {"amount":unknown,"id":1} {"amount":5,"id":1}`}},
	{options: "format: debezium", key: `{"id":1}`,
		value: `{"op":"u","before":{"id":1,"amount":0,"note":null},` +
			`"after":{"id":1,"amount":5,"note":null},` + postgresSource,
		expected: []string{`u eu:d.pay/1 {"amount":0,"id":1,"note":null} {"amount":5,"id":1,"note":null}`}},
	{options: "format: debezium", key: `{"id":1}`,
		value: `{"op":"u","before":{"id":1,"amount":0,"no":""},` +
			`"after":{"id":1,"amount":5,"no":"__debezium_unavailable_value"},` + postgresSource,
		expected: []string{`u eu:d.pay/1 {"amount":unknown,"id":1,"no":unknown} {"amount":5,"id":1,"no":unknown}`}},
	{options: "format: debezium, columns: {amount: decimal(2)}", key: `{"id":0}`,
		value: `{"op":"d","before":{"id":0,"amount":"AA==","at":"1970-01-01T00:00:00.000000Z","no":"",` +
			`"note":null,"st":"NEW"},` + postgresSource,
		expected: []string{`d eu:d.pay/0 {"amount":unknown,"at":unknown,"id":0,"no":unknown,"note":unknown,` +
			`"st":"NEW"} null`}},
	{options: "format: debezium", key: `{"id":1}`,
		value: postgresSchema + `{"op":"d","before":{"id":1,"amount":{"scale":0,"value":"AA=="},` +
			`"st":"NEW"},` + postgresSource + `}`,
		expected: []string{`d eu:d.pay/1 {"amount":unknown,"id":1,"st":unknown} null`}},
	{options: "format: debezium", key: `{"id":1}`,
		value: postgresSchema + `{"op":"d","before":{"id":1,"amount":{"scale":2,"value":"J0I="},` +
			`"note":null,"st":"NEW"},` + postgresSource + `}`,
		expected: []string{`d eu:d.pay/1 {"amount":100.50,"id":1,"note":null,"st":"NEW"} null`}},
	{options: "format: debezium", key: `{"id":1}`, value: `{"op":"d","before":null,` + postgresSource,
		expected: []string{`d eu:d.pay/1 {"id":1} null`}},
	{options: "format: debezium, id: row.no", key: `{"id":1}`,
		value: `{"op":"d","before":{"id":1,"no":0},` + postgresSource, expectedError: "column no is unknown"},

	{options: "format: debezium", value: `{"id":1}`, expectedError: "not a Debezium envelope"},
	{options: "format: debezium", value: `{"ts_ms":1}`},
	{options: "format: debezium, table: d.other", value: `{"op":"t",` + debeziumSource},

	{options: "format: canal, table: d.p*",
		value: canalPrefix + `"type":"UPDATE","data":[{"id":"18446744073709551615","amount":"2.50",` +
			`"no":"007"},{"id":"3","st":"2"}],"old":[{"amount":null},{"id":"2"}]}`,
		expected: []string{
			`u d.pay/18446744073709551615 {"amount":null,"id":18446744073709551615,"no":"007"} ` +
				`{"amount":2.50,"id":18446744073709551615,"no":"007"}`,
			`d d.pay/2 {"id":2,"st":"it's"} null`, `c d.pay/3 null {"id":3,"st":"it's"}`,
		}},
	{options: "format: canal", value: canalPrefix + `"type":"DELETE","data":[{"id":"1","raw":"\u00ff\u0000"}]}`,
		expected: []string{`d d.pay/1 {"id":1,"raw":"/wA="} null`}},
	{options: "format: canal", value: `{"database":"d","table":"log","type":"INSERT","data":[{"n":"1"},{"n":"1"}]}`,
		expected: []string{`c d.log/t/0@7#1 null {"n":"1"}`, `c d.log/t/0@7#2 null {"n":"1"}`}},
	{options: "format: canal", value: canalPrefix + `"type":"ALTER"}`},
	{options: "format: canal", value: canalPrefix + `"type":"TRUNCATE"}`, expected: []string{"t d.pay null null"}},
	{options: "format: canal", value: canalPrefix + `"type":"ERASE","sql":"DROP TABLE pay"}`,
		expected: []string{"t d.pay null null"}},
	{options: "format: canal",
		value: canalPrefix + `"type":"ERASE","sql":"DROP /*!40005 TEMPORARY */ TABLE IF EXISTS pay"}`},
	{options: "format: canal, table: d.pay",
		value:    `{"database":"","type":"QUERY","sql":"/* x */ drop database if exists d"}`,
		expected: []string{"t d. null null"}},
	{options: "format: canal", value: canalPrefix + `"type":"QUERY","sql":"UPDATE pay SET no = 'drop database d'"}`},
	{options: "format: canal", value: canalPrefix + `"type":"UPDATE","data":[{"id":"1","no":"Y"}],"old":[{}]}`,
		expected: []string{`u d.pay/1 {"id":1,"no":unknown} {"id":1,"no":"Y"}`}},
	{options: "format: canal, time_zone: Asia/Shanghai",
		value: canalPrefix + `"type":"UPDATE","data":[{"id":"1","at":"2024-01-02 03:04:05.120",` +
			`"day":"2024-01-02 03:04:05"}],"old":[{"at":"0000-00-00 00:00:00"}]}`,
		expected: []string{`u d.pay/1 {"at":"0000-00-00 00:00:00","day":"2024-01-02 03:04:05","id":1} ` +
			`{"at":"2024-01-01 19:04:05.120","day":"2024-01-02 03:04:05","id":1}`}},
	{options: "format: canal, time_zone: '-03:30'",
		value:    canalPrefix + `"type":"INSERT","data":[{"id":"1","at":"2024-01-02 03:04:05"}]}`,
		expected: []string{`c d.pay/1 null {"at":"2024-01-02 06:34:05","id":1}`}},
	{options: "format: canal", value: canalPrefix + `"type":"INSERT","data":[{"id":"x"}]}`, expectedError: "column id"},
	{options: "format: canal", value: `{"database":"d","table":"pay","type":"insert","data":{"id":1}}`,
		expectedError: "not a flat message"},

	{options: "format: maxwell", key: maxwellKey,
		value:    `{"database":"d","table":"pay","type":"update","data":{"id":1,"amount":0.10},"old":{"amount":0.20}}`,
		expected: []string{`u d.pay/1 {"amount":0.20,"id":1} {"amount":0.10,"id":1}`}},
	{options: "format: maxwell", key: `["d","pay",[{"id":1}]]`,
		value:    `{"database":"d","table":"pay","type":"delete","data":{"id":1}}`,
		expected: []string{`d d.pay/1 {"id":1} null`}},
	{options: "format: maxwell", key: maxwellKey,
		value:    `{"database":"d","table":"pay","type":"bootstrap-insert","data":{"id":1}}`,
		expected: []string{`r d.pay/1 null {"id":1}`}},
	{options: "format: maxwell", value: `{"database":"d","table":"pay","type":"bootstrap-start","data":{}}`},
	{options: "format: maxwell", value: `{"database":"d","table":"pay","type":"table-drop"}`,
		expected: []string{"t d.pay null null"}},
	{options: "format: maxwell, table: d.pay", value: `{"database":"d","type":"database-drop"}`,
		expected: []string{"t d. null null"}},
	{options: "format: maxwell", value: canalPrefix + `"type":"INSERT"}`, expectedError: "not a message of Maxwell"},
}

func TestReadChangesParsesEnvelopes(t *testing.T) {
	for _, test := range envelopeTests {
		actual, err := describeChanges(t, newTestReader(t, test.options), test.key, test.value)
		if test.expectedError != "" {
			assert.ErrorContains(t, err, test.expectedError, test.value)
			continue
		}
		assert.NoError(t, err, test.value)
		assert.Equal(t, test.expected, actual)
	}
}

func FuzzReadChanges(f *testing.F) {
	var readers []*Reader
	for _, test := range envelopeTests {
		f.Add(uint(len(readers)), test.key, test.value)
		readers = append(readers, newTestReader(f, test.options))
	}
	f.Fuzz(func(t *testing.T, readerIndex uint, key, value string) {
		reader := readers[readerIndex%uint(len(readers))]
		first, _ := describeChanges(t, reader, key, value)
		second, _ := describeChanges(t, reader, key, value)
		require.Equal(t, first, second, "the reader must keep no state between records")
		for _, format := range []string{config.FormatDebezium, config.FormatCanal, config.FormatMaxwell} {
			progress := ReadProgress(format, &recordbatch.Record{Key: []byte(key), Value: []byte(value)}, 1e15)
			require.True(t, progress.TimeMicros > 0 && progress.TimeMicros <= 1e15, "time %d", progress.TimeMicros)
		}
	})
}
