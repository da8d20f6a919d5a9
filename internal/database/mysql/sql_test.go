package mysql

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"tallygate/internal/database"
)

var testTable = &database.Table{
	Columns: []database.Column{
		{Name: "id", Type: "bigint", IsNumeric: true},
		{Name: "ratio", Type: "float", IsNumeric: true},
		{Name: "code", Type: "varchar", Charset: "latin1", Collation: "latin1_bin"},
		{Name: "kind", Type: "enum", Charset: "ascii", Collation: "ascii_bin"},
		{Name: "hash", Type: "varbinary"},
		{Name: "day", Type: "date"},
		{Name: "uuid", Type: "uuid"},
	},
	Key:     []int{0, 4},
	Indexes: []database.Index{{Name: "by`day", Columns: []string{"day", "id", "hash"}}},
}

func getColumn(name string) database.Column { return testTable.Columns[testTable.FindColumn(name)] }

func TestFormatTextLiteral(t *testing.T) {
	for _, test := range []struct{ column, text, expected string }{
		{"id", "18446744073709551615", "18446744073709551615"},
		{"id", "-1.5e3", "-1.5e3"},
		{"id", "1 OR 1", "NULL"},
		{"id", "1\n", "NULL"},
		{"id", "", "NULL"},
		{"ratio", "0.1", "1.0000000149011612e-01"},
		{"ratio", "NaN", "NULL"},
		{"ratio", "text", "NULL"},
		{"code", "é'", "CONVERT(_utf8mb4 x'c3a927' USING latin1) COLLATE `latin1_bin`"},
		{"kind", "a", "CONVERT(_utf8mb4 x'61' USING ascii) COLLATE `ascii_bin`"},
		{"hash", "/wA=", "_binary x'ff00'"},
		{"hash", "not base64", "NULL"},
		{"day", "2024-01-02", "_utf8mb4 x'323032342d30312d3032'"},
		{"day", "yesterday", "NULL"},
		{"uuid", "a'", "_utf8mb4 x'6127'"},
	} {
		assert.Equal(t, test.expected, formatTextLiteral(getColumn(test.column), test.text), "%s %q", test.column, test.text)
	}
}

func TestCursorExpressionAndStoredLiteral(t *testing.T) {
	for _, test := range []struct{ column, expectedExpression, stored, expectedLiteral string }{
		{"id", "CAST(`id` AS CHAR)", "7", "7"},
		{"ratio", "CAST(`ratio` + 0e0 AS BINARY)", "1e-7", "1e-7"},
		{"code", "CAST(`code` AS BINARY)", "\xe9", "_latin1 x'e9' COLLATE `latin1_bin`"},
		{"kind", "CAST(CAST(`kind` AS UNSIGNED) AS BINARY)", "2", "2"},
		{"hash", "CAST(`hash` AS BINARY)", "", "_binary x''"},
		{"day", "CAST(`day` AS CHAR)", "0", "_utf8mb4 x'30'"},
	} {
		assert.Equal(t, test.expectedExpression, formatCursorExpression(getColumn(test.column)))
		assert.Equal(t, test.expectedLiteral, formatStoredLiteral(getColumn(test.column), []byte(test.stored)))
	}
}

func TestFormatClauses(t *testing.T) {
	assert.Equal(t, " ORDER BY `id`, `hash` LIMIT 9", formatScanClauses(testTable, nil, 9))
	assert.Equal(t, " WHERE `id` > 7 OR `id` = 7 AND `hash` > _binary x'ff' ORDER BY `id`, `hash` LIMIT 9",
		formatScanClauses(testTable, database.Cursor{[]byte("7"), {0xff}}, 9))
	assert.Equal(t, " FORCE INDEX (`by``day`) WHERE `id` = 7 AND `day` = NULL LIMIT 9",
		formatFindClauses(testTable, []string{"id", "day"}, []string{"7", ""}, 9))
}
