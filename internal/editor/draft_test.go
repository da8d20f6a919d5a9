package editor

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestCheckDraftListsTheColumnsThatAChangedEntryReads(t *testing.T) {
	f := newFixture(t)
	const billed = "sides: {pay: {key: row.no}}, check: count(pay) < 9"
	for _, test := range []struct{ oldText, newText, expected string }{
		{billed, "sides: {p: {source: pay, key: '1'}}, check: sum(p.amuont) > 0", "check.check amuont [pay]"},
		{billed, "sides: {pay: {key: '1', map: {fen: row.cents}}}, check: sum(pay.fen) > 0", "sides.pay.map.fen cents [pay]"},
		{billed, `sides: {pay: {key: '1'}}, check: {ok: "pay.all(p, p.payer.id > 0)"}`, "check.ok payer [pay]"},
		{billed, `sides: {pay: {key: "row['金额']", filter: "has(row.x) && row.x > 0"}}, check: 'true'`, "sides.pay.key 金额 [pay]"},
		{billed, "sides: {pay: {key: '1'}, ledger: {key: '1', map: {amount: '1'}}}", "check.amount amount [pay]"},
		{"owner: row.no", "checks: {ok: row.card != row.crad}", "pay.checks.ok crad [] pay"},
	} {
		checkResult, err := f.CheckDraft(t.Context(), CheckRequest{Draft: f.newDraft(test.oldText, test.newText)})
		require.NoError(t, err)
		require.Len(t, checkResult.ColumnReads, 1, test.newText)
		read := checkResult.ColumnReads[0]
		actual := fmt.Sprintln(strings.Join(read.Path[2:], "."), read.Name, read.Sources, read.Topic)
		require.Equal(t, test.expected, strings.TrimSpace(actual))
		require.Contains(t, strings.Split(checkResult.Text, "\n")[read.Line-1], test.newText)
	}
}
