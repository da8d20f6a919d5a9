package fileformat

import (
	"encoding/json"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var (
	settlementOptions = Options{ColumnTypes: map[string]string{"gross": "decimal"}, RequiredColumns: []string{"order_no"}}
	exportOptions     = Options{RequiredColumns: []string{"gross"}, InfersTypes: true}
)

func readAllRows(text string, options Options) (rows []string, err error) {
	err = ReadRows(strings.NewReader(text), options, func(_ int, object []byte) error {
		rows = append(rows, string(object))
		return nil
	})
	return rows, err
}

func encodeUTF16(ascii string) string {
	return "\xff\xfe" + strings.Join(strings.Split(ascii, ""), "\x00") + "\x00"
}

var equivalentFiles = map[string]string{
	"plain":            "order_no,gross\n007,1234.50\nB,-0.10\n",
	"BOM and CRLF":     "\ufefforder_no,gross\r\n007,1234.50\r\nB,-0.10",
	"lone CR":          "order_no,gross\r007,1234.50\rB,-0.10\r",
	"UTF-16":           encodeUTF16("order_no\tgross\n007\t1234.50\nB\t-0.10\n"),
	"title":            "Bank \"X\", daily, gross, net, fees\nsep=;\n\nOrder No;GROSS\n007;1.234,50\n;\n\nB;-0,10\n",
	"grouped":          "order_no, gross\n007, \"$1,234.50\"\nB, (0.10)\n",
	"spaces and minus": "order_no|gross|\n007|1\u00a0234,50|\nB|0,10-\n",
	"concatenated":     "order_no,gross\n007,1'234.50\n\ufefforder_no,gross\nB,−.10,,\n",
	"full width":       "order_no,gross\n007,１，２３４．５０\nB,－０．１０\n",
	"JSON Lines":       "{\"OrderNo\":\"007\",\"gross\":\"1,234.50\"}\r\n\n{\"order_no\":\"B\",\"gross\":-0.10}",
}

func TestEquivalentFilesHaveEqualRows(t *testing.T) {
	for name, text := range equivalentFiles {
		rows, err := readAllRows(text, settlementOptions)
		assert.NoError(t, err, name)
		assert.Equal(t, []string{`{"order_no":"007","gross":1234.50}`, `{"order_no":"B","gross":-0.10}`}, rows, name)
	}
}

func TestErrorHasLineAndCause(t *testing.T) {
	const header = "Title\norder_no,gross\n"
	for text, expected := range map[string]string{
		"order,gross\n":                   `line 1: the header has no column order_no; it has ["order" "gross"]`,
		"order_no,gross,Gross ,gross\n":   `line 1: two columns are named "gross"`,
		"PK\x03\x04":                      "line 1: this is not a text file",
		header + "A,1\nB,1,2\n":           "line 4: the row has 3 cells",
		header + "A,1\nB\n":               "line 4: the row has 1 cells",
		header + "\"A\nB\",1\nC,12.3.4\n": `line 5: column gross: "12.3.4" is not a number`,
		header + "A,\"1,234\"\n":          `line 3: column gross: "1,234" has an ambiguous decimal separator`,
		"order_no;gross\nA;1.234\n":       `line 2: column gross: "1.234" has an ambiguous decimal separator`,
		header + "A,1.50\nB,\"1,50\"\n":   `line 4: column gross: "1,50" does not have the decimal separator '.', which "1.50" has`,
		header + "A,1.23457E+11\n":        "may have lost digits",
		header + "A,1\n\"B,2\nC,3\n":      "line 4: a quote is misplaced or never closed",
		header + "caf\xe9,1\n":            "line 3: this is not UTF-8",
		header + "A,1\n,1\nTotal,\n":      "line 5: this is a row of totals",
		header + "A,1\nB\x00,2\n":         "line 4: NUL byte",
		"[\n{}\n]":                        "line 1: this is a JSON array",
		" \n":                             "line 1: the file is empty",
		"{}\n[1]\n":                       "line 2: each line must be one JSON object",
		`{"gross":1,"gross":2}`:           "line 1: two columns",
		`{"gross":NaN}`:                   "line 1: each line must be one JSON object",
	} {
		_, err := readAllRows(text, settlementOptions)
		assert.ErrorContains(t, err, expected)
	}
	_, err := readAllRows(header+`"A`+strings.Repeat("x\n", maxRowBytes), settlementOptions)
	assert.ErrorContains(t, err, "line 3: the row is longer")
}

func TestDecimalSeparatorDetection(t *testing.T) {
	declared := settlementOptions
	declared.DecimalSeparator = ","
	for _, test := range []struct {
		text, expected string
		options        Options
	}{
		{"order_no;gross\nA;1.234\nB;0,5", "1234", settlementOptions},
		{"order_no;gross\nA;1.234\nB;0.500", "1.234", settlementOptions},
		{"order_no,gross\nA,1.234", "1.234", settlementOptions},
		{"order_no,gross\nA,\"1,23,456\"", "123456", settlementOptions},
		{"order_no,gross\nA,\"1,234\"", "1.234", declared},
		{"order_no,gross\nA,1.5E-3", "0.0015", settlementOptions},
	} {
		rows, err := readAllRows(test.text, test.options)
		require.NoError(t, err, test.text)
		assert.Equal(t, fmt.Sprintf(`{"order_no":"A","gross":%s}`, test.expected), rows[0])
	}
}

func TestExportInfersNumbersAndNulls(t *testing.T) {
	const text = "id\tcode\tgross\ta\tb\tc\text\n18446744073709551615\t007\t1,234.50\tNULL\t\\N\t\t{\"k\":1}\n"
	rows, err := readAllRows(text, exportOptions)
	require.NoError(t, err)
	expected := `{"id":18446744073709551615,"code":"007","gross":1234.50,"a":null,"b":null,"c":null,"ext":"{\"k\":1}"}`
	assert.Equal(t, []string{expected}, rows)
}

func TestExportInfersFormattedNumbers(t *testing.T) {
	const text = "gross\n(7.25)\n7.25-\n−7.25\n$7.25\n1 234.50\n1.2345e3\n2024-01-02\n10.0.0.1\n(7)\n"
	rows, err := readAllRows(text, exportOptions)
	require.NoError(t, err)
	assert.Equal(t, `-7.25 -7.25 -7.25 7.25 1234.50 1234.5 "2024-01-02" "10.0.0.1" "(7)"`,
		strings.NewReplacer(`{"gross":`, "", "}", "").Replace(strings.Join(rows, " ")))
}

func TestNormalizeTimeRejectsAmbiguousDates(t *testing.T) {
	for text, expected := range map[string]string{
		"02.01.2024":                "2024-01-02",
		"2 Jan 2024":                "2024-01-02",
		"02-JAN-2024":               "2024-01-02",
		"January 2, 2024":           "2024-01-02",
		"20240102":                  "2024-01-02",
		"2024/1/2 9:30":             "2024-01-02 09:30:00",
		"2.1.2024 09:30:01.25":      "2024-01-02 09:30:01.25",
		"2024-01-02T09:30:00+08:00": "2024-01-02T09:30:00+08:00",
		"01/02/2024":                "",
		"01-02-2024":                "",
		"45293":                     "",
		"31.02.2024":                "",
	} {
		actual, ok := normalizeTime(text)
		assert.Equal(t, expected, actual, text)
		assert.Equal(t, expected != "", ok, text)
	}
}

func TestDeclaredTypes(t *testing.T) {
	const header = "n,ok,at,tags,s\n"
	options := Options{ColumnTypes: map[string]string{
		"n": "int", "ok": "bool", "at": "timestamp", "tags": "list", "s": "string",
	}}
	rows, err := readAllRows(header+"\"1,234\",Yes,2024/01/02,[ 1 ],12\n,,,,x\n", options)
	require.NoError(t, err)
	assert.Equal(t, []string{
		`{"n":1234,"ok":true,"at":"2024-01-02","tags":[1],"s":"12"}`,
		`{"n":null,"ok":null,"at":null,"tags":null,"s":"x"}`,
	}, rows)
	for row, expected := range map[string]string{
		"1.5,,,,":        "not an integer",
		",,01/02/2024,,": "is not a time",
		",maybe,,,":      "not true or false",
		",,,{},":         "not a JSON list",
	} {
		_, err := readAllRows(header+row, options)
		assert.ErrorContains(t, err, expected)
	}
}

// Row IDs are digests of these bytes. If they changed, a corrected file would replace rows that are unchanged.
func TestJSONLinesEncodingIsStable(t *testing.T) {
	options := Options{ColumnTypes: map[string]string{"n": "int", "s": "string", "tags": "list"}}
	const text = `{"n": 1.0e2, "s": 5, "tags": [ "\u00e9" ], "\u0061": "\u00e9\/", "o": { "\u0062": 1.50 }}` + "\n{}"
	rows, err := readAllRows(text, options)
	require.NoError(t, err)
	assert.Equal(t, []string{`{"n":100,"s":"5","tags":["\u00e9"],"a":"é/","o":{"\u0062":1.50}}`, "{}"}, rows)
}

func FuzzRead(f *testing.F) {
	for _, text := range equivalentFiles {
		f.Add(text)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for _, options := range []Options{settlementOptions, exportOptions, {ColumnTypes: map[string]string{"gross": "int"}}} {
			rows, err := readAllRows(text, options)
			for _, row := range rows {
				require.True(t, json.Valid([]byte(row)), row)
			}
			if err != nil {
				require.ErrorAs(t, err, new(*Error))
			}
		}
	})
}
