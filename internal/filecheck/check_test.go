package filecheck

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
)

const topologyText = `
databases: {shop: {url: "${UNSET_DATABASE_URL}"}}
lookups: {order: {sql: "SELECT no FROM orders WHERE id = ?"}}
sources:
  pay: {table: shop.pay}
  ledger: {topic: ledger, id: row.id}
  bank: {file: csv}
rules:
  booked:
    sides: {pay: {key: row.no}, ledger: {key: row.no}}
    check: sum(pay.amount) == sum(ledger.amount)
    grace: 1h
  settled: {sides: {pay: {key: row.no}, bank: {key: row.no}}}
  ordered: {sides: {pay: {key: lookup.order(row.id).no}}, check: count(pay) == 1}
  unedited: {sides: {ledger: {key: row.no, per: change}}, check: count(ledger) == 1}
  deposited: {sides: {bank: {key: row.no}}, check: count(bank) == 1}
`

// selectPayAndLedger returns what SelectRules gives for the sources pay and ledger.
func selectPayAndLedger(t *testing.T) (*config.Topology, []error) {
	topology, err := config.Parse("topology.yaml", []byte(topologyText))
	require.NoError(t, err)
	return SelectRules(topology, topology.Sources[:2])
}

func TestSelectRulesExplainsEachSkippedRuleThatReadsAGivenSource(t *testing.T) {
	selected, skipped := selectPayAndLedger(t)
	require.Equal(t, []string{"booked"}, config.ListNames(selected.Rules))
	require.Len(t, skipped, 3)
	require.ErrorContains(t, skipped[0], "rule settled also needs bank=FILE")
	require.ErrorContains(t, skipped[1], "rule ordered needs a database")
	require.ErrorContains(t, skipped[2], "rule unedited ")
}

func TestCheckFiles(t *testing.T) {
	for name, test := range map[string]struct {
		payRows, ledgerRows                string
		expectedCases, expectedDeadLetters []string
	}{
		"equal sums": {payRows: "1,A,5\n2,A,0.10", ledgerRows: "1,A,5.1"},
		"a difference and a missing row": {
			payRows: "1,A,5\n2,B,7", ledgerRows: "1,A,4.75", expectedCases: []string{"A 0.25", "B 7"},
		},
		"the last line of a topic's row replaces earlier ones": {payRows: "1,A,5", ledgerRows: "1,A,4\n1,A,5"},
		"every line of a table is a row": {
			payRows: "1,A,5\n1,A,5", ledgerRows: "1,A,5", expectedCases: []string{"A 5"},
		},
		"a failed row is a dead letter, and its key has no case": {
			payRows: "1,A,five", ledgerRows: "1,A,5", expectedDeadLetters: []string{"pay 1:2"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			topology, _ := selectPayAndLedger(t)
			result, err := CheckFiles(t.Context(), topology, []Input{
				{topology.Sources[0], "pay.csv", strings.NewReader("id,no,amount\n" + test.payRows)},
				{topology.Sources[1], "ledger.csv", strings.NewReader("id,no,amount\n" + test.ledgerRows)},
			})
			require.NoError(t, err)
			var cases, deadLetters []string
			for _, c := range result.Cases {
				cases = append(cases, fmt.Sprint(c.Key, " ", c.Difference))
			}
			for _, deadLetter := range result.DeadLetters {
				deadLetters = append(deadLetters, deadLetter.Side+" "+deadLetter.Row)
			}
			require.ElementsMatch(t, test.expectedCases, cases)
			require.Equal(t, test.expectedDeadLetters, deadLetters)
			require.Equal(t, 2+strings.Count(test.payRows+test.ledgerRows, "\n"), result.RowCount)
		})
	}
}

func TestCheckFilesNamesTheFileThatLacksAColumn(t *testing.T) {
	topology, _ := selectPayAndLedger(t)
	_, err := CheckFiles(t.Context(), topology, []Input{{topology.Sources[0], "pay.csv", strings.NewReader("id,no\n1,A")}})
	require.ErrorContains(t, err, "pay.csv: ")
	require.ErrorContains(t, err, "amount")
}
