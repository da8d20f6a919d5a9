package ruletest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
)

const topologyText = `
databases: {shop: {url: "${UNSET_DATABASE_URL}"}}
lookups: {order: {sql: "SELECT no FROM orders WHERE id = ?"}}
sources: {pay: {table: shop.pay}, ledger: {table: shop.ledger}, refund: {table: shop.refund}, bank: {file: csv}}
stages: {map: {retries: [10s]}}
rules:
  booked:
    sides: {pay: {key: row.no}, ledger: {key: row.no}}
    check: sum(pay.amount) == log('booked', sum(ledger.amount))
    grace: 1m
  settled: {sides: {pay: {key: row.no}, bank: {key: row.no}}, grace: 24h}
  refunded: {sides: {refund: {key: lookup.order(row.order).no}}, check: count(refund) == 0, grace: 1s}
`

const (
	insertPayment = "{at: 0s, insert: pay/1, row: {no: A, amount: 5}}"
	insertLedger  = "{insert: ledger/1, row: {no: A, amount: 5}}"
	insertRefund  = "{at: 0s, insert: refund/1, row: {order: 7}}"
)

// runTimeline loads, validates and runs a file with one test.
func runTimeline(t *testing.T, rule string, steps ...string) (Result, error) {
	topology, err := config.Parse("topology.yaml", []byte(topologyText))
	require.NoError(t, err)
	path, text := filepath.Join(t.TempDir(), "test.yaml"), "tests:\n example:\n  rule: "+rule+"\n  timeline:\n"
	for _, step := range steps {
		text += "  - " + step + "\n"
	}
	require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
	file, err := LoadFile(path)
	require.NoError(t, err)
	if err := file.Validate(topology); err != nil {
		return Result{}, err
	}
	return file.RunTest(t.Context(), topology, file.Tests[0])
}

func TestPassingTimelines(t *testing.T) {
	for name, test := range map[string]struct {
		rule  string
		steps []string
	}{
		"a case opens at the end of the grace, and resolves": {"booked", []string{
			insertPayment,
			"{at: 59s, expect: {A: pending, B: unknown}, opened: 0}",
			"{at: 1m, expect: {A: {difference: 5}}, opened: 1}",
			insertLedger,
			"{expect: {A: ok}}",
		}},
		"update and delete": {"booked", []string{
			insertPayment, insertLedger,
			"{at: 1s, update: pay/1, row: {amount: 6}, expect: {A: pending}}",
			"{at: 2s, delete: pay/1}",
			"{delete: ledger/1, expect: {A: ok}}",
		}},
		"a repeated change counts once": {"booked", []string{
			insertPayment, insertLedger, "{at: 1s, repeat: pay/1}", "{at: 1h, expect: {A: ok}}",
		}},
		"a stalled source opens no case": {"booked", []string{
			"{stall: ledger}", insertPayment, insertLedger,
			"{at: 1h, expect: {A: pending}}",
			"{resume: ledger}",
			"{at: 2h, expect: {A: ok}, opened: 0}",
		}},
		"an import advances the file's watermark up to through": {"settled", []string{
			insertPayment,
			"{at: 72h, import: bank/first, rows: [], through: 24h, expect: {A: pending}}",
			"{import: bank/second, rows: [], through: 48h, expect: {A: case}}",
		}},
		"a retry finds a lookup's row": {"refunded", []string{
			insertRefund, "{at: 5s, lookup: order, args: [7], row: {no: A}}", "{at: 1m, expect: {A: case}}",
		}},
		"exhausted retries give a dead letter": {"refunded", []string{insertRefund, "{at: 1m, errors: [refund/1]}"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			result, err := runTimeline(t, test.rule, test.steps...)
			require.NoError(t, err)
			require.Empty(t, result.Failures)
			require.True(t, result.Passed)
		})
	}
}

func TestFailingTimelines(t *testing.T) {
	for expectedMessage, lastStep := range map[string]string{
		"at 1s: key A: expected ok, got pending":         "{at: 1s, expect: {A: ok}}",
		"expected a difference of 4, got 5":              "{at: 1m, expect: {A: {difference: 4}}}",
		"expected [other] to fail":                       "{at: 1m, expect: {A: {failed: [other]}}}",
		"expected 2 cases to have opened, got 1":         "{at: 1m, opened: 2}",
		"expected a dead letter for pay/1":               "{errors: [pay/1]}",
		"at 1m: key A: a case opened that no step":       "{at: 1h, expect: {B: ok}}",
		"pay/2 became a dead letter that no step expect": "{insert: pay/2, row: {amount: 1}, opened: 0}",
	} {
		result, err := runTimeline(t, "booked", insertPayment, lastStep)
		require.NoError(t, err)
		require.False(t, result.Passed)
		require.Len(t, result.Failures, 1, lastStep)
		require.Contains(t, result.Failures[0].Message, expectedMessage)
	}
}

func TestInvalidTimelines(t *testing.T) {
	for expectedError, steps := range map[string][]string{
		"the test expects nothing": {insertPayment},
		"backwards":                {"{at: 2s, opened: 0}", "{at: 1s, opened: 0}"},
		"expected SOURCE/ID":       {"{delete: pay, opened: 0}"},
		"one action":               {"{stall: pay, resume: pay, opened: 0}"},
		"row is required":          {"{insert: pay/1, opened: 0}"},
		"pay/1 exists already":     {insertPayment, insertPayment, "{opened: 0}"},
		"pay/1 does not exist":     {"{delete: pay/1, opened: 0}"},
		"no change to repeat":      {"{repeat: pay/1, opened: 0}"},
	} {
		_, err := runTimeline(t, "booked", steps...)
		require.ErrorContains(t, err, expectedError)
	}
}

func TestResultHasTheLogOfTheExpressions(t *testing.T) {
	result, err := runTimeline(t, "booked", insertPayment, "{at: 2s, insert: ledger/1, row: {no: A, amount: 5}, opened: 0}")
	require.NoError(t, err)
	require.Equal(t, []string{"at 2s: booked = 0", "at 2s: booked = 5"}, result.Log)
}
