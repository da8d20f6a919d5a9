package route

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/stages/alert/receiver"
)

func TestNewCaseAlertSetsTypeAndLine(t *testing.T) {
	amountCheck, five := []string{"amount"}, decimal.FromInt(5)
	for _, test := range []struct {
		record                     event.Case
		expectedType, expectedLine string
	}{
		{event.Case{FailedChecks: amountCheck}, receiver.CaseOpened, "key A fails check amount"},
		{event.Case{FailedChecks: []string{"a", "b"}, Initial: true}, receiver.CaseInitial, "key A fails checks a, b"},
		{
			event.Case{FailedChecks: []string{"check"},
				Failures: []expr.Failure{{Name: "check", Expression: "count(pay)\n  <= 1"}}},
			receiver.CaseOpened, "key A fails count(pay) <= 1",
		},
		{
			event.Case{FailedChecks: amountCheck, Difference: five, Unconfirmed: true},
			receiver.CaseOpened, "key A is off by 5 and fails check amount (unconfirmed: the database could not be asked)",
		},
		{
			event.Case{FailedChecks: amountCheck, Initial: true, ReopenCount: 1},
			receiver.CaseOpened, "key A is open again after a rollback, and fails check amount",
		},
		{event.Case{State: event.CaseResolved}, receiver.CaseResolved, "key A now passes"},
		{
			event.Case{State: event.CaseResolved, FinalDifference: &five},
			receiver.CaseResolved, "key A now passes, and was off by 5",
		},
		{event.Case{State: event.CaseResolved, CloseCause: "edited"}, receiver.CaseResolved, "key A is closed: edited"},
	} {
		test.record.Key = "A"
		alert := newCaseAlert(&test.record)
		require.Equal(t, test.expectedLine, alert.Line)
		require.Equal(t, test.expectedType, alert.Type, test.expectedLine)
	}
}
