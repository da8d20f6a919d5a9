// Package receiver sends a message to a webhook, a chat service, a paging service or an SMTP server.
//
// URLs contain tokens, and a server can echo them. Errors from this package therefore never include a URL, a response
// body, or the text of another package's error.
package receiver

import (
	"encoding/json"
	"slices"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
)

// The values of Message.Type.
const (
	CaseOpened      = "case.opened"
	CaseInitial     = "case.initial"
	CaseReminder    = "case.reminder"
	CaseResolved    = "case.resolved"
	CaseAccepted    = "case.accepted"
	Violation       = "violation"
	DeadLetter      = "dead_letter"
	Unverifiable    = "unverifiable"
	Undelivered     = "notice.undelivered"
	SourceStalled   = "source.stalled"
	SourceRecovered = "source.recovered"
	BreakerTripped  = "breaker.tripped"
	BreakerReset    = "breaker.reset"
	Test            = "test"
)

// The values of Subject.Kind. A test message has the kind Test.
const (
	KindCases        = "cases"
	KindViolations   = "violations"
	KindDeadLetters  = "dead_letters"
	KindUnverifiable = "unverifiable"
	KindUndelivered  = "undelivered"
	KindSource       = "source"
	KindBreaker      = "breaker"
)

// Subject has the labels by which alerts are grouped. In a paging service, it corresponds to one incident.
type Subject struct {
	Kind string `json:"about"`
	Team string `json:"team"`
	// Rule is a gate rule for KindViolations, and a reconciliation rule otherwise.
	Rule   string `json:"rule,omitempty"`
	Topic  string `json:"topic,omitempty"`
	Field  string `json:"field,omitempty"`
	Source string `json:"source,omitempty"`
	// FailedReceiver is set for KindUndelivered.
	FailedReceiver string `json:"failed_receiver,omitempty"`
}

// Message is a notification. Its JSON encoding is the body of a webhook request.
type Message struct {
	event.Header
	// ID is an idempotency key: it is the same on each attempt.
	ID   string    `json:"id"`
	Type string    `json:"type"`
	Time time.Time `json:"time"`
	Subject
	Summary string `json:"summary"`
	// Count is the number of cases, records or dead letters. TotalAmount is the sum of the cases' absolute differences.
	Count       int64          `json:"count"`
	TotalAmount decimal.Number `json:"total"`
	// OpenCount is the number of the subject's alerts that are open for this receiver after this message.
	OpenCount int64  `json:"open"`
	Link      string `json:"link,omitempty"`
	// KeylessDeadLetters is set only on a message about open cases, and only if its Count is positive.
	KeylessDeadLetters *KeylessDeadLetters `json:"keyless_letters,omitempty"`

	// Lines describes the sampled alerts, except one that Summary includes. CaseIDs and Keys list the sampled cases.
	Lines   []string `json:"lines,omitempty"`
	CaseIDs []string `json:"ids,omitempty"`
	Keys    []string `json:"keys,omitempty"`
	// The sampled records are sent only to webhooks.
	Cases       []json.RawMessage `json:"cases,omitempty"`
	Violations  []json.RawMessage `json:"violations,omitempty"`
	DeadLetters []json.RawMessage `json:"letters,omitempty"`
	Breaker     json.RawMessage   `json:"breaker,omitempty"`
}

// KeylessDeadLetters counts a rule's pending dead letters without a key. Each is a missing row that can cause a case.
type KeylessDeadLetters struct {
	Count int    `json:"count"`
	Link  string `json:"link"`
}

// IsOpeningType reports whether a message of messageType increases OpenCount.
func IsOpeningType(messageType string) bool {
	return slices.Contains([]string{CaseOpened, CaseInitial, SourceStalled, BreakerTripped}, messageType)
}

// IsClosingType reports whether a message of messageType decreases OpenCount.
func IsClosingType(messageType string) bool {
	return slices.Contains([]string{CaseResolved, CaseAccepted, SourceRecovered, BreakerReset}, messageType)
}

// resolvesSubject reports whether the message closes the last open alert of its subject.
func (m *Message) resolvesSubject() bool { return IsClosingType(m.Type) && m.OpenCount == 0 }

// TruncateLine replaces line breaks and control characters with spaces, and truncates to maxBytes at a rune boundary.
func TruncateLine(text string, maxBytes int) string {
	const ellipsis = "…"
	text = strings.Map(func(r rune) rune {
		if unicode.IsControl(r) || unicode.In(r, unicode.Zl, unicode.Zp, unicode.Bidi_Control) {
			return ' '
		}
		return r
	}, text[:min(len(text), maxBytes+utf8.UTFMax)])
	if len(text) <= maxBytes {
		return text
	}
	return strings.ToValidUTF8(text[:max(maxBytes-len(ellipsis), 0)], "") + ellipsis
}

// escapeMentions replaces the characters that start a mention with full-width forms, since plain text has no escapes.
var escapeMentions = strings.NewReplacer("<", "＜", "@", "＠").Replace

// formatText renders the message as plain text of at most maxBytes. The link has priority over Lines.
func (m *Message) formatText(escape func(string) string, maxBytes int) string {
	link := ""
	if m.Link != "" && len(m.Link) < maxBytes/2 {
		link = "\n" + escape(m.Link)
	}
	text := TruncateLine(escape(m.Summary), maxBytes-len(link))
	for _, line := range m.Lines {
		if item := "\n- " + escape(line); len(text)+len(item)+len(link) <= maxBytes {
			text += item
		}
	}
	return text + link
}
