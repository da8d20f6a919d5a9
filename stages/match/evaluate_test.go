package match

import "testing"

// Each script has one key, and at most one row on each side. The arguments of upsertRow are the side, the event time
// in seconds and the amount.
func TestKeyStateMachine(t *testing.T) {
	withReread := ruleOptions{canReread: true}
	for name, test := range map[string]struct {
		options ruleOptions
		script  []scriptStep
	}{
		"a change is applied when the watermark passes it": {script: []scriptStep{
			advanceWatermarks(1), expectVerdict(VerdictUnknown),
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 10, 5),
			advanceWatermarks(10), expectVerdict(VerdictPending),
			advanceWatermarks(11), expectVerdict(VerdictOK),
		}},
		"a case opens after the grace period, and resolves when the key passes": {script: []scriptStep{
			upsertRow(orderSide, 10, 5),
			advanceWatermarks(70), expectVerdict(VerdictPending),
			advanceWatermarks(71), expectVerdict(VerdictCase, "open at 70, difference 5"),
			upsertRow(paymentSide, 80, 5),
			advanceWatermarks(81), expectVerdict(VerdictOK, "resolve at 80"),
		}},
		"a correction at the end of the grace period opens no case": {script: []scriptStep{
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 70, 5),
			advanceWatermarks(1000), expectVerdict(VerdictOK),
		}},
		"a change that still fails does not restart the grace period": {script: []scriptStep{
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 50, 3),
			advanceWatermarks(71), expectVerdict(VerdictCase, "open at 70, difference 2"),
		}},
		"one watermark can open and resolve a case": {script: []scriptStep{
			upsertRow(paymentSide, 90, 5), upsertRow(orderSide, 10, 5),
			advanceWatermarks(1000), expectVerdict(VerdictOK, "open at 70, difference 5", "resolve at 90"),
		}},
		"the slowest side determines the watermark": {script: []scriptStep{
			upsertRow(orderSide, 10, 5),
			advanceSideWatermark(orderSide, 1000), expectVerdict(VerdictPending),
			upsertRow(paymentSide, 20, 5),
			advanceSideWatermark(paymentSide, 1000), expectVerdict(VerdictOK),
		}},
		"a late change takes effect at the watermark": {script: []scriptStep{
			advanceWatermarks(100), upsertRow(orderSide, 10, 5),
			advanceWatermarks(1000), expectVerdict(VerdictCase, "open at 160, difference 5"),
		}},
		"a retraction is subtracted from the aggregates": {script: []scriptStep{
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 10, 5), retractRow(orderSide, 20),
			advanceWatermarks(81), expectVerdict(VerdictCase, "open at 80, difference -5"),
			retractRow(paymentSide, 90),
			advanceWatermarks(91), expectVerdict(VerdictOK, "resolve at 90"),
		}},
		"an older version is ignored": {script: []scriptStep{
			upsertRow(orderSide, 20, 5), upsertRow(paymentSide, 20, 5), advanceWatermarks(30),
			upsertRow(orderSide, 10, 9),
			advanceWatermarks(1000), expectVerdict(VerdictOK),
		}},
		"a tombstone suppresses a redelivered insert": {script: []scriptStep{
			upsertRow(orderSide, 10, 5), retractRow(orderSide, 20), advanceWatermarks(30),
			upsertRow(orderSide, 10, 5),
			advanceWatermarks(1000), expectVerdict(VerdictOK),
		}},
		"a truncation retracts the rows of its table": {script: []scriptStep{
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 10, 5), truncateTable(paymentSide, 20),
			advanceWatermarks(81), expectVerdict(VerdictCase, "open at 80, difference 5"),
		}},
		"a row that cannot be mapped opens no case until it is redriven": {script: []scriptStep{
			upsertRow(orderSide, 10, 5), sendFailedRow(paymentSide, 10),
			advanceWatermarks(1000), expectVerdict(VerdictError),
			upsertRow(paymentSide, 10, 4),
			advanceWatermarks(2000), expectVerdict(VerdictCase, "open at 1060, difference 1"),
		}},
		// An acceptance applies to one revision of a case, so each revision ends it.
		"only a change of content revises a case": {script: []scriptStep{
			upsertRow(orderSide, 10, 5),
			advanceWatermarks(71), expectVerdict(VerdictCase, "open at 70, difference 5"),
			upsertRow(orderSide, 80, 5),
			advanceWatermarks(81), expectVerdict(VerdictCase),
			upsertRow(orderSide, 90, 6),
			advanceWatermarks(91), expectVerdict(VerdictCase, "revise at 90, difference 6"),
		}},
		"a re-read that equals the state confirms the case on arrival": {withReread, []scriptStep{
			upsertRow(orderSide, 10, 5),
			advanceWatermarks(71), expectVerdict(VerdictPending, "re-read at 70"),
			completeReread(69, 75, 5), expectVerdict(VerdictPending), // This responds to another request.
			completeReread(70, 75, 5), expectVerdict(VerdictCase, "open at 70, difference 5"),
		}},
		"a re-read that differs corrects the state when the watermark passes it": {withReread, []scriptStep{
			upsertRow(orderSide, 10, 5),
			advanceWatermarks(71), expectVerdict(VerdictPending, "re-read at 70"),
			completeReread(70, 75, 5, 5), expectVerdict(VerdictPending),
			advanceWatermarks(76), expectVerdict(VerdictOK),
		}},
		"a failed re-read of a complete key opens an unconfirmed case": {withReread, []scriptStep{
			upsertRow(orderSide, 10, 5),
			advanceWatermarks(71), expectVerdict(VerdictPending, "re-read at 70"),
			failReread(70, 75), expectVerdict(VerdictCase, "open unconfirmed at 70, difference 5"),
		}},
		"a change of an expired key waits for a re-read": {ruleOptions{true, "retain: 1h"}, []scriptStep{
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 10, 5),
			advanceWatermarks(4000), expectVerdict(VerdictOK),
			upsertRow(paymentSide, 5000, 4),
			advanceWatermarks(5001), expectVerdict(VerdictPending, "re-read at 5000"),
			completeReread(5000, 5002, 5, 4),
			advanceWatermarks(5061), expectVerdict(VerdictCase, "open at 5060, difference 1"),
		}},
		"a change of an expired key that cannot be re-read is unverifiable": {ruleOptions{false, "retain: 1h"}, []scriptStep{
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 10, 5), advanceWatermarks(4000),
			upsertRow(paymentSide, 5000, 4),
			advanceWatermarks(9000), expectVerdict(VerdictUnverifiable, "unverifiable at 5000"),
		}},
		"an unverifiable key is re-read again after ten minutes": {ruleOptions{true, "retain: 1h"}, []scriptStep{
			upsertRow(orderSide, 10, 5), upsertRow(paymentSide, 10, 5), upsertRow(paymentSide, 5000, 5),
			advanceWatermarks(5001), expectVerdict(VerdictPending, "re-read at 5000"),
			failReread(5000, 5002), expectVerdict(VerdictUnverifiable, "unverifiable at 5000"),
			advanceWatermarks(5602), expectVerdict(VerdictUnverifiable, "re-read at 5600"),
			completeReread(5600, 5603, 5, 5),
			advanceWatermarks(5604), expectVerdict(VerdictOK, "verifiable at 5603"),
		}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			newFixture(t, test.options, 0).runScript(test.script...)
		})
		t.Run(name+", with minimal steps and restarts", func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, test.options, 1)
			f.restartsAfterEntry = true
			f.runScript(test.script...)
		})
	}
}
