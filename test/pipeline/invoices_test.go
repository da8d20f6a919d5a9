//go:build real

package pipeline_test

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/test/servers"
)

func TestInvoiceSumsAreExactInPipelineAndFileCheck(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.createTables("store.invoice (total DECIMAL(10,2))",
		"store.line (invoice INT, price DECIMAL(10,2), quantity INT, KEY (invoice))")
	f.writeConfig(`
databases: {shop: {url: "${SHOP_URL}"}}
sources: {invoice: {table: $_store.invoice}, line: {table: $_store.line}}
rules:
  total:
    sides:
      invoice: {key: row.id}
      line: {key: row.invoice, map: {amount: row.price * row.quantity}}
    check: sum(invoice.total) == sum(line.amount)
    grace: 1s`)
	f.startWorker()
	f.expectCases()

	random, floatErrorCount := rand.New(rand.NewPCG(1, 1)), 0
	var statements []string
	for invoice := range 400 {
		cents, floatTotal := 0, 0.0
		for line := range 1 + random.IntN(14) {
			price := 99 + 100*random.IntN(2)
			cents, floatTotal = cents+price, floatTotal+float64(price)/100
			statements = append(statements,
				fmt.Sprintf("INSERT $_store.line VALUES (%d, %d, %d / 100, 1)", 100*invoice+line, invoice, price))
		}
		statements = append(statements, fmt.Sprintf("INSERT $_store.invoice VALUES (%d, %d / 100)", invoice, cents))
		if floatTotal != float64(cents)/100 {
			floatErrorCount++
		}
	}
	require.NotZero(t, floatErrorCount, "the data must cause a floating-point rounding error")
	f.runTransaction(statements...)
	f.expectCases()
	exportTable := func(source, columns string) string {
		text := columns + "\n"
		for _, row := range f.runSQL("SELECT " + columns + " FROM $_store." + source) {
			text += strings.Join(row, ",") + "\n"
		}
		return source + "=" + servers.WriteFile(t, source+".csv", text)
	}
	runFileCheck := func() []event.Case {
		return runJSONCommand[event.Case](f, "check", exportTable("invoice", "id,total"),
			exportTable("line", "id,invoice,price,quantity"))
	}
	require.Empty(t, runFileCheck())

	f.runSQL("UPDATE $_store.line SET price = price + 0.01 WHERE id = 7700")
	liveCase, fileCases := f.expectCases("77 open -0.01")[0], runFileCheck()
	require.Len(t, fileCases, 1)
	require.Equal(t, []any{liveCase.Key, liveCase.Failures}, []any{fileCases[0].Key, fileCases[0].Failures})
}
