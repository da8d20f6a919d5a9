package caseindex_test

import (
	"bytes"
	"encoding/csv"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/decimal"
	"tallygate/internal/query/caseindex"
)

func TestWriteCSVEscapesFormulasAndLossyNumbers(t *testing.T) {
	for text, expectedCell := range map[string]string{
		"=1+1": "'=1+1", " @SUM(A1)": "' @SUM(A1)", "\t-2+3": "' -2+3", "＝1": "'＝1",
		`a;=1`: `a;'=1`, "a\r\n=1": "a  =1", `a,"=1"`: `a,"=1"`,
		"007": "'007", "9007199254740993": "'9007199254740993", "12e3": "'12e3", "A-1": "A-1",
		strings.Repeat("账", 34_000): strings.Repeat("账", 16_000),
	} {
		var output bytes.Buffer
		cases := []*caseindex.CaseView{{Key: text, Assignee: text, Difference: decimal.FromInt(-3)}}
		require.NoError(t, caseindex.WriteCSV(&output, slices.Values(cases)))
		rows, err := csv.NewReader(&output).ReadAll()
		require.NoError(t, err)
		key, assignee, difference := rows[1][2], rows[1][5], rows[1][7]
		require.Equal(t, []string{expectedCell, expectedCell, "-3"}, []string{key, assignee, difference})
	}
}
