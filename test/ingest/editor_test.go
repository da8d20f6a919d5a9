//go:build real

package ingest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/api"
	"tallygate/internal/editor"
	"tallygate/internal/plan"
	"tallygate/stages/match"
	"tallygate/test/servers"
)

func TestEditorListsColumnsAndPreviewsRule(t *testing.T) {
	runOnSharedServers(t, []string{servers.MySQL84}, func(t *testing.T, f *fixture) {
		f.runSQL(createPayTable)
		f.startCapture("pay")
		address := servers.ReserveAddress(t)
		servers.StartTallygate(t, "-f", f.topologyPath, "run", "console", "--listen", address).WaitForPort(t, address)
		client := api.NewRemoteClient("http://"+address, "")

		var columns api.List[editor.Column]
		require.NoError(t, client.Call(t.Context(), "/sources/pay/columns", nil, &columns))
		expectedColumns := []editor.Column{{Name: "id", Type: "int"}, {Name: "amount", Type: "decimal"}}
		require.Equal(t, expectedColumns, columns.Items, "an empty table's columns come from the catalog")

		f.runSQL("INSERT INTO pay VALUES (1, 5), (2, -0.01), (3, -1); UPDATE pay SET amount = 1 WHERE id = 3")
		f.waitForCatchUp("pay")
		var latest plan.Version
		require.NoError(t, client.Call(t.Context(), "/versions/latest", nil, &latest))
		const rules = "\nrules: {positive: {sides: {pay: {key: row.id}}, check: sum(pay.amount) > 0}}"
		request := editor.PreviewRequest{BaseVersion: 1, Text: latest.SourceText + rules, Rule: "positive"}
		var preview editor.Preview
		require.NoError(t, client.Call(t.Context(), "/drafts/trial", request, &preview))
		require.Equal(t, map[match.Verdict]int{match.VerdictOK: 2, match.VerdictPending: 1}, preview.Rule.Verdicts)
		require.Equal(t, `"-0.01"`, string(preview.Rule.Keys[0].Checks[0].Left))
	})
}
