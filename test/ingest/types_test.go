//go:build real

package ingest

import (
	"fmt"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/ingest/connectors"
	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/test/servers"
)

// columnType is a SQL type with boundary values. selectFormat is the expression for which the server returns the
// text that capture must produce.
type columnType struct {
	definition, selectFormat string
	values                   []string
}

const (
	asIs     = "%s"
	asNumber = "%s + 0"
	asBase64 = `REPLACE(TO_BASE64(%s), '\n', '')`
	asDouble = "%s + 0e0"
)

func newColumnType(definition, selectFormat string, values ...string) columnType {
	return columnType{definition, selectFormat, values}
}

var (
	maxDecimal = strings.Repeat("9", 35) + "." + strings.Repeat("9", 30)
	nestedJSON = `'{"b": [1, 2.50, 1e30, -0.0, null, true], "a": "<é\\"\\\\, :>\\n\\u0001\\u2028", ` +
		`"big": 18446744073709551615, "": {}}'`

	commonTypes = []columnType{
		newColumnType("YEAR", asNumber, "0", "1901", "2155"),
		newColumnType("BIT(1)", asNumber, "0", "1"),
		newColumnType("BIT(10)", asNumber, "1023"),
		newColumnType("BIT(64)", asNumber, "18446744073709551615", "1"),
		newColumnType("TINYINT", asIs, "-128", "127"),
		newColumnType("TINYINT UNSIGNED", asIs, "255"),
		newColumnType("SMALLINT", asIs, "-32768", "32767"),
		newColumnType("SMALLINT UNSIGNED", asIs, "65535"),
		newColumnType("MEDIUMINT", asIs, "-8388608", "8388607"),
		newColumnType("MEDIUMINT UNSIGNED", asIs, "16777215"),
		newColumnType("INT", asIs, "-2147483648", "2147483647"),
		newColumnType("INT(12) ZEROFILL", asNumber, "4294967295", "7"),
		newColumnType("BIGINT", asIs, "-9223372036854775808", "9223372036854775807"),
		newColumnType("BIGINT UNSIGNED", asIs, "18446744073709551615", "18446744073709551614"),
		newColumnType("DECIMAL(65,30)", asIs, maxDecimal, "-"+maxDecimal, "0", "-0.000000000000000000000000000001"),
		newColumnType("DECIMAL(10,2)", asIs, "100.50", "-0.01", "0"),
		newColumnType("DECIMAL(20,0)", asIs, "99999999999999999999", "99999999999999999998"),
		newColumnType("DECIMAL(9,9)", asIs, "0.000000001"),
		newColumnType("DECIMAL(8,2) ZEROFILL", "CAST(%s AS DECIMAL(8,2))", "1.50", "0"),
		newColumnType("FLOAT", asDouble, "3.4028234e38", "1.17549435e-38", "0.1", "16777215"),
		newColumnType("DOUBLE", asDouble, "1.7976931348623157e308", "-2.2250738585072014e-308", "0.1", "0"),
		newColumnType("DATE", asIs, "'1000-01-01'", "'9999-12-31'", "'0000-00-00'", "'2024-00-00'"),
		newColumnType("DATETIME", asIs, "'0000-00-00 00:00:00'", "'9999-12-31 23:59:59'", "'2024-02-29 00:00:00'"),
		newColumnType("DATETIME(3)", asIs, "'0000-00-00 00:00:00'", "'1000-01-01 00:00:00.001'", "'2024-02-29 00:00:00'"),
		newColumnType("DATETIME(1)", asIs, "'2024-00-00 10:20:30.9'"),
		newColumnType("DATETIME(6)", asIs, "'9999-12-31 23:59:59.999999'", "'0001-01-01 00:00:00.000001'"),
		newColumnType("TIMESTAMP", asIs, "'1970-01-01 00:00:01'", "'2038-01-19 03:14:07'", "'0000-00-00 00:00:00'"),
		newColumnType("TIMESTAMP(5)", asIs, "'2024-03-31 02:30:00.00001'", "'0000-00-00 00:00:00'"),
		newColumnType("TIME", asIs, "'-838:59:59'", "'838:59:59'", "'00:00:00'"),
		newColumnType("TIME(2)", asIs, "'-00:00:00.01'", "'-01:00:00'", "'00:00:00'"),
		newColumnType("TIME(6)", asIs, "'-00:00:01.000001'", "'838:59:58.999999'"),
		newColumnType("CHAR(255)", asIs, "'pad  '", "REPEAT('😀', 255)", "''"),
		newColumnType("VARCHAR(300)", asIs, `'"a/%\\\n\0 '`, "REPEAT('é', 300)", "'B'", "'a'"),
		newColumnType("BINARY(8)", asBase64, "x'ff00'", "x''", "x'0102030405060708'"),
		newColumnType("VARBINARY(8)", asBase64, "x'00ff00'", "x''"),
		newColumnType("ENUM('z','é','a,b')", asIs, "'z'", "'é'", "'a,b'"),
		newColumnType("ENUM('é','x') CHARACTER SET latin1", asIs, "'é'", "'x'"),
		newColumnType("SET('z','é','a')", asIs, "'z,a'", "''", "'é'"),
		newColumnType("SET('中','文') CHARACTER SET gbk", asIs, "'中,文'"),
		newColumnType("VARCHAR(9) CHARACTER SET latin1", asIs, "'€é'", "x'818d8f909d'"),
		newColumnType("VARCHAR(9) CHARACTER SET gbk", asIs, "'支付'", "'对账'"),
		newColumnType("CHAR(9) CHARACTER SET utf16", asIs, "'😀a '", "'b'"),
	}
	// unindexedTypes are not tested as primary keys.
	unindexedTypes = []columnType{
		newColumnType("GEOMETRY", asBase64, "ST_GeomFromText('LINESTRING(0 0, 1.5 2)')"),
		newColumnType("POINT", asBase64, "POINT(1, 2)"),
		newColumnType("TINYTEXT CHARACTER SET latin1", asIs, "'é'"),
		newColumnType("TEXT", asIs, "''", "'é'"),
		newColumnType("LONGTEXT", asIs, "REPEAT('x', 70000)"),
		newColumnType("TINYBLOB", asBase64, "x'00'"),
		newColumnType("MEDIUMBLOB", asBase64, "REPEAT(x'fe', 70000)"),
		newColumnType("JSON", asIs, nestedJSON, "'null'", `'"text"'`,
			"JSON_OBJECT('n', 10.50, 'at', CAST('2024-01-02 03:04:05' AS DATETIME), 'on', DATE '2024-01-02')"),
		newColumnType("INT INVISIBLE", asIs, "5"),
	}
	samplesByCharset = map[string]string{
		"ascii": "a", "utf8mb3": "é中", "ucs2": "é中", "utf16le": "😀", "utf32": "😀", "gb2312": "支付",
		"gb18030": "支😀", "big5": "對帳", "sjis": "支払ｱ", "cp932": "支払①", "ujis": "支払", "eucjpms": "支払",
		"euckr": "결제", "tis620": "เงิน", "latin2": "žł", "latin5": "ğş", "latin7": "ąž", "greek": "λό",
		"hebrew": "שם", "cp1250": "žł", "cp1251": "счёт", "cp1256": "مال", "cp1257": "ąž", "cp850": "éø",
		"cp852": "žł", "cp866": "счёт", "koi8r": "счёт", "koi8u": "їжа", "macroman": "é†",
	}
)

func listColumnTypes(f *fixture) []columnType {
	var serverTypes []columnType
	if f.isMariaDB {
		serverTypes = []columnType{
			newColumnType("UUID", asIs, "'123e4567-e89b-12d3-a456-426614174000'",
				"'00000000-0000-0000-0000-000000000000'", "'018f6b1e-7c2a-7def-8abc-0123456789ab'"),
			newColumnType("INET6", asIs, "'2001:db8::'", "'::ffff:192.0.2.1'"),
			newColumnType("INET4", asIs, "'192.0.2.0'"),
			newColumnType("TEXT COMPRESSED", asIs, "REPEAT('é', 5000)", "'short'", "''"),
			newColumnType("VARCHAR(255) COMPRESSED CHARACTER SET latin1", asIs, "REPEAT('é', 255)", "'a'"),
			newColumnType("VARCHAR(9) COLLATE utf8mb4_uca1400_ai_ci", asIs, "'é'"),
			newColumnType("VARCHAR(9) COLLATE latin1_nopad_bin", asIs, "'é '"),
		}
	} else if f.version == servers.MySQL96 {
		serverTypes = []columnType{newColumnType("VECTOR(2)", asBase64, "STRING_TO_VECTOR('[1.5, -2]')")}
	}
	all := slices.Concat(serverTypes, commonTypes, unindexedTypes)
	for name, text := range samplesByCharset {
		if !f.isMariaDB || name != "gb18030" {
			all = append(all, newColumnType("VARCHAR(9) CHARACTER SET "+name, asIs, "'"+text+"'"))
		}
	}
	return all
}

func assertValue(t *testing.T, sqlType columnType, expected, actual, origin string) {
	if sqlType.selectFormat == asDouble && expected != "NULL" {
		bitSize := map[string]int{"FLOAT": 32, "DOUBLE": 64}[sqlType.definition]
		for _, text := range []*string{&expected, &actual} {
			value, err := strconv.ParseFloat(*text, bitSize)
			require.NoError(t, err)
			*text = strconv.FormatFloat(value, 'x', -1, bitSize)
		}
	}
	if expected != actual { // assert.Equal would print values of up to 70 KB.
		t.Errorf("%s from %s is %.200q; expected %.200q", sqlType.definition, origin, actual, expected)
	}
}

func TestColumnEncodingMatchesServer(t *testing.T) {
	runOnSharedServers(t, allVersions, func(t *testing.T, f *fixture) {
		const rowCount = 5
		types := listColumnTypes(f)
		var names, definitions, selectExpressions []string
		for i, sqlType := range types {
			name := fmt.Sprint("c", i)
			names, selectExpressions = append(names, name), append(selectExpressions, fmt.Sprintf(sqlType.selectFormat, name))
			definitions = append(definitions, name+" "+sqlType.definition+" NULL")
		}
		f.runSQL("CREATE TABLE t (id INT PRIMARY KEY, %s, twice INT AS (id * 2) VIRTUAL, KEY (twice)) ROW_FORMAT = DYNAMIC",
			strings.Join(definitions, ", "))
		if f.isMariaDB {
			f.runSQL("ALTER TABLE t ADD note TEXT UNIQUE")
		} else {
			f.runSQL("ALTER TABLE t ADD note TEXT, ADD KEY ((id + 1))")
		}
		insertRows := func(firstID int) {
			for row := range rowCount {
				values := make([]string, len(types))
				for i, sqlType := range types {
					values[i] = append(slices.Clone(sqlType.values), slices.Repeat([]string{"NULL"}, rowCount)...)[row]
				}
				f.runSQL("SET sql_mode = 'STRICT_ALL_TABLES'; INSERT INTO t (id, %s) VALUES (%d, %s)",
					strings.Join(names, ", "), firstID+row, strings.Join(values, ", "))
			}
		}
		insertRows(0)
		f.startCapture("t")
		insertRows(rowCount)
		f.runSQL("UPDATE t SET note = id WHERE id < %d", rowCount)
		f.waitForCatchUp("pay")

		expected := f.runSQL("SELECT %s FROM t ORDER BY id", strings.Join(selectExpressions, ", "))
		snapshot := map[string]string{}
		for _, change := range f.changes {
			actual := decodeColumns(t, change.After)
			id, _ := strconv.Atoi(actual["id"])
			for i, sqlType := range types {
				assertValue(t, sqlType, expected[id][i], actual[names[i]], "op "+change.Op)
			}
			assert.Len(t, actual, len(types)+3)
			assert.Equal(t, strconv.Itoa(2*id), actual["twice"])
			switch change.Op {
			case "r":
				snapshot[change.ID] = string(change.After)
			case "u":
				assert.Equal(t, snapshot[change.ID], string(change.Before), "row %s in the snapshot and the log", change.ID)
			}
		}
		assert.Len(t, f.changes, 3*rowCount)

		query := "SELECT " + strings.Join(names, ", ") + " FROM $S.t WHERE id = ?"
		f.writeTopology("databases: {shop: {url: '$URL'}}\nlookups: {one: {sql: '" + query + "'}}")
		client := newDatabaseClient(f)
		for id := range rowCount {
			row, err := client.Lookup(t.Context(), "one", []any{int64(id)})
			require.NoError(t, err)
			for i, sqlType := range types {
				assertValue(t, sqlType, expected[id][i], decodeColumns(t, row)[names[i]], "lookup")
			}
		}
	})
}

func newDatabaseClient(f *fixture) *database.Client {
	topology, err := config.Load(f.topologyPath)
	require.NoError(f.t, err)
	client := connectors.NewDatabaseClient(topology, nil)
	f.t.Cleanup(client.Close)
	return client
}

// Each table has a composite key of one type and an integer. The rate limit makes each snapshot chunk a single row.
func TestEveryTypeIsSupportedAsPrimaryKey(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		types, rowCount := commonTypes, 0
		if f.isMariaDB {
			types = slices.Concat(types, listColumnTypes(f)[:3])
		}
		topology := "databases: {shop: {url: '$URL'}}\nsources:\n  pay: {table: '$S.*'}\n"
		for i, sqlType := range types {
			f.runSQL("CREATE TABLE k%d (n INT, k %s NOT NULL, PRIMARY KEY (k, n))", i, sqlType.definition)
			for _, value := range sqlType.values {
				f.runSQL("SET sql_mode = ''; INSERT INTO k%d VALUES (1, %[2]s), (2, %[2]s)", i, value)
				rowCount += 2
			}
		}
		f.writeTopology(topology)
		f.requireCommand("sources", "limit", "pay", "19")
		f.startRoles("ingest")
		f.waitForCatchUp("pay")
		require.Len(t, f.changes, rowCount)
		require.Len(t, f.listLiveRows("pay", ""), rowCount)

		for i := range types {
			topology += fmt.Sprintf("  k%d: {table: $S.k%[1]d}\n", i)
		}
		f.writeTopology(topology)
		client := newDatabaseClient(f)
		for _, change := range f.changes {
			key := decodeColumns(t, change.After)["k"]
			i, _ := strconv.Atoi(change.Source.Table[1:])
			found, err := client.Reread(t.Context(), change.Source.Table, []string{"k"}, []string{key})
			require.NoError(t, err, types[i].definition)
			if assert.Len(t, found, 2, "%s %.50q", types[i].definition, key) {
				expected := database.Row{ID: change.ID, Schema: f.name, Table: change.Source.Table, JSON: change.After}
				assert.Contains(t, found, expected)
			}
		}
	})
}
