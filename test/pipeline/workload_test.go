//go:build real

package pipeline_test

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"

	"github.com/stretchr/testify/require"
	"golang.org/x/time/rate"

	"tallygate/stages/alert/receiver"
	"tallygate/test/servers"
)

// workload generates orders. After each transaction, payments and ledger entries match except for faultKeys.
type workload struct {
	*fixture
	random                  *rand.Rand
	orderCount, changeCount int
	faultKeys               []string
}

// A transaction's inserts, updates and deletes total changesPerTransaction row changes.
const (
	ordersPerTransaction  = 400
	changesPerTransaction = 1000
)

// writeTransaction inserts new orders, and injects a fault into faultCount of them. It also updates, re-keys and
// deletes rows of the previous transaction.
func (w *workload) writeTransaction(faultCount int) {
	firstID := w.orderCount
	var payments, entries []string
	for ; w.orderCount < firstID+ordersPerTransaction; w.orderCount++ {
		cents := 1 + w.random.IntN(100_000)
		payments = append(payments, fmt.Sprintf("(%d, 'N%d', %d)", w.orderCount, w.orderCount, cents))
		entries = append(entries, fmt.Sprintf("(%d, 'N%d', %d / 100)", w.orderCount, w.orderCount, cents))
	}
	statements := []string{"INSERT $_pay.payment VALUES " + strings.Join(payments, ","),
		"INSERT $_books.entry VALUES " + strings.Join(entries, ",")}
	previousFirstID := max(firstID-ordersPerTransaction, 0)
	formatIDRange := func(from, to int) string {
		return fmt.Sprintf(" WHERE id >= %d AND id < %d", previousFirstID+from, previousFirstID+to)
	}
	statements = append(statements,
		"UPDATE $_pay.payment SET fen = fen + 100"+formatIDRange(0, 50),
		"UPDATE $_books.entry SET yuan = yuan + 1"+formatIDRange(0, 50),
		"UPDATE $_pay.payment SET no = CONCAT(no, 'x')"+formatIDRange(50, 80),
		"UPDATE $_books.entry SET no = CONCAT(no, 'x')"+formatIDRange(50, 80),
		"DELETE FROM $_pay.payment"+formatIDRange(80, 100), "DELETE FROM $_books.entry"+formatIDRange(80, 100))
	for i := range faultCount {
		id := firstID + 100 + i
		w.faultKeys = append(w.faultKeys, fmt.Sprint("N", id))
		faultStatement := []string{"UPDATE $_books.entry SET yuan = yuan + 0.01", "DELETE FROM $_books.entry",
			"DELETE FROM $_pay.payment"}[w.random.IntN(3)]
		statements = append(statements, fmt.Sprint(faultStatement, " WHERE id = ", id))
	}
	w.runTransaction(statements...)
	w.changeCount += changesPerTransaction
}

const workloadSources = `
databases: {shop: {url: "${SHOP_URL}"}}
sources: {pay: {table: $_pay.payment}, ledger: {table: $_books.entry}}`

const workloadRule = `
rules:
  booked:
    sides: {pay: {key: row.no, map: {amount: row.fen / 100}}, ledger: {key: row.no, map: {amount: row.yuan}}}
    grace: 1s`

func newWorkload(f *fixture) *workload {
	f.createTables("pay.payment (no VARCHAR(20), fen BIGINT, KEY (no))",
		"books.entry (no VARCHAR(20), yuan DECIMAL(12,2), KEY (no))")
	return &workload{fixture: f, random: rand.New(rand.NewPCG(3, 3))}
}

// startWriting writes five transactions per second, each with one fault, until stop is called.
func (w *workload) startWriting() (stop func()) {
	ctx, cancel := context.WithTimeout(w.Context(), 4*servers.DefaultTimeout)
	var writers sync.WaitGroup
	writers.Go(func() {
		for limiter := rate.NewLimiter(5, 1); limiter.Wait(ctx) == nil; {
			w.writeTransaction(1)
		}
	})
	stop = func() {
		cancel()
		writers.Wait()
	}
	w.Cleanup(stop)
	return stop
}

// expectFaults waits for the verdicts, and requires exactly one open case and one notification for each of faultKeys.
func (w *workload) expectFaults() {
	w.Helper()
	w.waitForVerdicts()
	var actualKeys []string
	for _, listedCase := range w.listAllCases() {
		require.Equal(w, "open", listedCase.State, listedCase.Key)
		actualKeys = append(actualKeys, listedCase.Key)
	}
	require.Equal(w, slices.Sorted(slices.Values(w.faultKeys)), slices.Sorted(slices.Values(actualKeys)))
	require.Empty(w, w.listDeadLetters())
	servers.WaitUntil(w, "the notifications to count every case", func() bool {
		return w.countNotifiedCases() >= len(actualKeys)
	})
	require.Equal(w, len(actualKeys), w.countNotifiedCases())
}

// countNotifiedCases sums the case counts of all notifications, deduplicated by notification ID.
func (f *fixture) countNotifiedCases() (total int) {
	seenIDs := map[string]bool{}
	opened := f.webhook.ListRequests(formatTypeField(receiver.CaseOpened))
	for _, request := range append(opened, f.webhook.ListRequests(formatTypeField(receiver.CaseInitial))...) {
		var notification receiver.Message
		require.NoError(f, json.Unmarshal([]byte(request.Body), &notification))
		if !seenIDs[notification.ID] {
			seenIDs[notification.ID], total = true, total+int(notification.Count)
		}
	}
	return total
}
