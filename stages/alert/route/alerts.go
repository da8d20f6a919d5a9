package route

import (
	"encoding/json"
	"slices"
	"strings"

	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/violation"
	"tallygate/stages"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

const (
	maxSampleBytes          = 12 << 10
	maxViolationSampleBytes = 1024
)

func truncateKey(text string) string  { return receiver.TruncateLine(text, notification.MaxKeyBytes) }
func truncateLine(text string) string { return receiver.TruncateLine(text, notification.MaxLineBytes) }

func newCaseAlert(c *event.Case) *notification.Alert {
	alert := &notification.Alert{
		Type: receiver.CaseOpened, ID: c.ID, Revision: c.Revision, ReopenCount: c.ReopenCount, Count: 1,
		Amount: c.GetAbsoluteDifference(), Key: truncateKey(c.Key), Sample: encodeCaseSample(*c),
	}
	description, difference := "fails "+formatFailedChecks(c), c.GetCurrentDifference()
	if difference.Sign() != 0 {
		description = "is off by " + difference.String() + " and " + description
	}
	if c.Unconfirmed {
		description += " (unconfirmed: the database could not be asked)"
	}
	switch {
	case c.CloseCause != "":
		alert.Type, description = receiver.CaseResolved, "is closed: "+c.CloseCause
	case c.State == event.CaseResolved && difference.Sign() != 0:
		alert.Type, description = receiver.CaseResolved, "now passes, and was off by "+difference.String()
	case c.State == event.CaseResolved:
		alert.Type, description = receiver.CaseResolved, "now passes"
	case c.IsReopened():
		description = "is open again after a rollback, and " + description
	case c.Initial:
		alert.Type = receiver.CaseInitial
	}
	alert.Line = notification.FormatLine("key %s %s", alert.Key, description)
	return alert
}

// formatFailedChecks returns the names of the failed checks, or the expression of a check with the default name.
func formatFailedChecks(c *event.Case) string {
	failures, names := c.GetCurrentFailures(), c.GetCurrentFailedChecks()
	switch {
	case len(failures) == 1 && failures[0].Name == "check":
		return strings.Join(strings.Fields(failures[0].Expression), " ")
	case len(names) == 1:
		return "check " + names[0]
	}
	return "checks " + strings.Join(names, ", ")
}

// encodeCaseSample encodes c within maxSampleBytes. It truncates long values first, then halves the number of rows,
// and finally omits all rows and failures.
func encodeCaseSample(c event.Case) json.RawMessage {
	sample := c.Encode()
	for maxRows := event.MaxRowsPerSide; len(sample) > maxSampleBytes && maxRows > 0; maxRows /= 2 {
		c.Key, c.Sides = truncateKey(c.Key), truncateSides(c.Sides, maxRows)
		c.Failures, c.LatestFailures = truncateFailures(c.Failures), truncateFailures(c.LatestFailures)
		sample = c.Encode()
	}
	if len(sample) > maxSampleBytes {
		c.Failures, c.LatestFailures, c.Sides = nil, nil, truncateSides(c.Sides, 0)
		sample = c.Encode()
	}
	return omitOversizedSample(sample)
}

func omitOversizedSample(sample []byte) json.RawMessage {
	if len(sample) > maxSampleBytes {
		return nil
	}
	return sample
}

func truncateFailures(failures []expr.Failure) []expr.Failure {
	failures = slices.Clone(failures)
	for i := range failures {
		f := &failures[i]
		f.Left, f.Right, f.Error = truncateValue(f.Left), truncateValue(f.Right), truncateLine(f.Error)
	}
	return failures
}

func truncateSides(sides map[string]event.CaseSide, maxRows int) map[string]event.CaseSide {
	truncated := map[string]event.CaseSide{}
	for name, side := range sides {
		side.Rows = slices.Clone(side.Rows[:min(len(side.Rows), maxRows)])
		for i, row := range side.Rows {
			var fields map[string]json.RawMessage
			_ = json.Unmarshal(row.Fields, &fields) // DecodeCase has validated the JSON, and Fields is an object.
			for field, value := range fields {
				fields[field] = truncateValue(value)
			}
			side.Rows[i].ID = truncateKey(row.ID)
			side.Rows[i].Fields, _ = json.Marshal(fields)
		}
		truncated[name] = side
	}
	return truncated
}

// truncateValue replaces a JSON value that exceeds MaxLineBytes with a JSON string of its prefix.
func truncateValue(value json.RawMessage) json.RawMessage {
	if len(value) <= notification.MaxLineBytes {
		return value
	}
	var text string
	if json.Unmarshal(value, &text) != nil {
		text = string(value)
	}
	value, _ = json.Marshal(truncateKey(text))
	return value
}

func newViolationAlert(v violation.Violation) *notification.Alert {
	v.Owner, v.ClientID = truncateKey(v.Owner), truncateKey(v.ClientID)
	v.Message, v.Sample = truncateLine(v.Message), receiver.TruncateLine(v.Sample, maxViolationSampleBytes)
	line := v.Message
	if v.Owner != "" {
		line = notification.FormatLine("%s (from %s)", v.Message, v.Owner)
	}
	sample, _ := json.Marshal(v)
	return &notification.Alert{
		Type: receiver.Violation, ID: v.ID, Count: max(v.RecordCount, 1), Owner: v.Owner,
		Line: line, Sample: omitOversizedSample(sample),
	}
}

func newDeadLetterAlert(deadLetter stages.DeadLetter) *notification.Alert {
	deadLetter.Input, deadLetter.Row, deadLetter.Cause = nil, truncateKey(deadLetter.Row), truncateLine(deadLetter.Cause)
	origin := "stage " + deadLetter.Stage
	if deadLetter.Side != "" {
		origin += ", side " + deadLetter.Side
	}
	return &notification.Alert{
		Type: receiver.DeadLetter, ID: deadLetter.ID, Count: 1,
		Sample: omitOversizedSample(deadLetter.EncodeRecord().Value),
		Line:   notification.FormatLine("%s (%s)", deadLetter.Cause, origin),
	}
}

func newBreakerAlert(breaker event.Breaker) *notification.Alert {
	breaker.Reason = truncateLine(breaker.Reason)
	alert := &notification.Alert{
		Type: receiver.BreakerTripped, ID: breaker.TripID + breaker.State, Count: 1, Amount: breaker.Amount,
		Line: breaker.Reason, Sample: event.Marshal(&breaker),
	}
	if breaker.State == event.BreakerArmed {
		alert.Type, alert.Line = receiver.BreakerReset, notification.FormatLine("%s (%s)", breaker.Reason, breaker.Actor)
	}
	return alert
}
