package notification

import (
	"cmp"
	"fmt"
	"net/url"
	"strings"

	"tallygate/internal/violation"
	"tallygate/stages/alert/receiver"
)

// User data is truncated to these sizes. A message's link leads to the full text.
const (
	MaxKeyBytes     = 200
	MaxLineBytes    = 400
	maxSummaryBytes = 600
	maxSummaryKeys  = 5
)

// FormatLine is fmt.Sprintf, truncated to one line of MaxLineBytes.
func FormatLine(format string, args ...any) string {
	return receiver.TruncateLine(fmt.Sprintf(format, args...), MaxLineBytes)
}

func FormatSummary(m *receiver.Message) string {
	headline, detail := formatHeadline(m), ""
	if len(m.Lines) > 0 {
		detail = ": " + m.Lines[0]
	}
	if m.Kind == receiver.KindCases && m.Count > 1 {
		keys := m.Keys[:min(len(m.Keys), maxSummaryKeys)]
		detail = ": keys " + strings.Join(keys, ", ")
		if omittedCount := m.Count - int64(len(keys)); omittedCount > 0 {
			detail += fmt.Sprintf(" and %d more", omittedCount)
		}
		if m.TotalAmount.Sign() != 0 {
			headline += fmt.Sprintf(", off by %s in all", m.TotalAmount)
		}
	}
	if m.Kind == receiver.KindCases && receiver.IsClosingType(m.Type) && m.OpenCount > 0 {
		headline += fmt.Sprintf(" (%d still open)", m.OpenCount)
	}
	return receiver.TruncateLine(headline+detail, maxSummaryBytes)
}

func formatHeadline(m *receiver.Message) string {
	formatCount := func(noun string) string {
		if m.Count != 1 {
			noun += "s"
		}
		return fmt.Sprintf("%s: %d %s", cmp.Or(m.Topic, m.Rule, m.FailedReceiver, "pipeline"), m.Count, noun)
	}
	switch m.Type {
	case receiver.CaseOpened:
		return formatCount("case") + " opened"
	case receiver.CaseInitial:
		return formatCount("old fault") + " found by a snapshot or a rebuild"
	case receiver.CaseReminder:
		return formatCount("case") + " still open and not acknowledged"
	case receiver.CaseResolved:
		return formatCount("case") + " resolved"
	case receiver.CaseAccepted:
		return formatCount("case") + " accepted"
	case receiver.Violation:
		if m.Rule == violation.UncheckedRule {
			return formatCount("record") + " passed unchecked"
		}
		return formatCount("bad record")
	case receiver.DeadLetter:
		return formatCount("record") + " could not be checked"
	case receiver.Unverifiable:
		return formatCount("key") + " became unverifiable"
	case receiver.Undelivered:
		return "receiver " + formatCount("notice") + " could not be delivered"
	case receiver.SourceStalled:
		if m.Source == "" {
			return "rule " + m.Rule + " is stalled, and its verdicts wait"
		}
		return "source " + m.Source + " is stalled, and its rules' verdicts wait"
	case receiver.SourceRecovered:
		if m.Source == "" {
			return "rule " + m.Rule + " has recovered"
		}
		return "source " + m.Source + " has recovered"
	case receiver.BreakerTripped:
		return m.Rule + ": the breaker has tripped"
	case receiver.BreakerReset:
		return m.Rule + ": the breaker was reset"
	}
	return m.Type
}

// BuildConsolePath returns the path and query of the console page for m.
func BuildConsolePath(m *receiver.Message) string {
	query := url.Values{"rule": {m.Rule}}
	switch m.Kind {
	case receiver.KindCases:
		if m.Count == 1 {
			return "/cases/" + url.PathEscape(m.CaseIDs[0])
		}
		if receiver.IsClosingType(m.Type) {
			query.Set("state", strings.TrimPrefix(m.Type, "case."))
		}
		return "/cases?" + query.Encode()
	case receiver.KindViolations:
		query = url.Values{"topic": {m.Topic}, "team": {m.Team}, "field": {m.Field}, "rule": {m.Rule}, "since": {"24h"}}
		return "/quality?" + query.Encode()
	case receiver.KindBreaker:
		return "/breakers"
	case receiver.KindUnverifiable:
		return "/unverifiable?" + query.Encode()
	case receiver.KindUndelivered:
		return "/dead-letters?" + url.Values{"stage": {"alert"}, "team": {m.Team}}.Encode()
	case receiver.KindDeadLetters:
		return "/dead-letters?" + query.Encode()
	}
	return "/"
}
