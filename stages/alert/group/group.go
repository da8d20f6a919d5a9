package group

import (
	"cmp"
	"encoding/json"
	"math"
	"slices"
	"strings"
	"time"

	"tallygate/internal/event"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

// noDeadline is the deadline of a timer that is not set. Deadlines are in Unix milliseconds.
const noDeadline = math.MaxInt64

const (
	// stallExpiry ends the refreshes of a stall that the monitor no longer repeats, because its source was removed.
	stallExpiry = 10 * time.Minute
	// ackTimeout unblocks a group whose acknowledgement was lost, for example by a truncation of the deliveries topic.
	ackTimeout = time.Hour
)

// throttle limits a message type whose alerts arrive in bursts. A message is due when no alert was added for debounce,
// or maxDelay after its first alert. minInterval is a lower bound on Policy.GroupInterval.
type throttle struct{ debounce, maxDelay, minInterval time.Duration }

var throttleByType = map[string]throttle{
	receiver.CaseInitial: {3 * time.Second, 5 * time.Minute, 0},
	// An invalid expression fails for every row, and an invalid receiver for every message.
	receiver.DeadLetter:  {2 * time.Second, 10 * time.Second, 15 * time.Minute},
	receiver.Undelivered: {2 * time.Second, 10 * time.Second, 15 * time.Minute},
	// With retain, keys can become unverifiable continuously.
	receiver.Unverifiable: {5 * time.Second, 5 * time.Minute, time.Hour},
}

// notificationGroup is the stored state of one GroupKey: its message queue and its timers.
type notificationGroup struct {
	event.Header
	Key     notification.GroupKey `json:"to"`
	Policy  notification.Policy   `json:"policy"`
	Pending []*pendingMessage     `json:"drafts,omitempty"`
	// IsFiring is set if the last enqueued alert was a stall or a breaker trip.
	IsFiring bool `json:"raised,omitempty"`
	// LastAlertMillis is also updated by duplicates.
	LastAlertMillis int64 `json:"heard,omitempty"`
	// OpenCount is the number of alerts that emitted messages have opened and not closed. FiringSinceMillis is the time
	// of the first acknowledgement after OpenCount became positive.
	OpenCount         int64 `json:"open,omitempty"`
	FiringSinceMillis int64 `json:"since,omitempty"`

	// InFlightID is the ID of the last emitted message, until it is acknowledged. SentMillis is when it was emitted.
	InFlightID       string           `json:"awaited,omitempty"`
	SentMillis       int64            `json:"sent,omitempty"`
	SentMillisByType map[string]int64 `json:"sent_by_type"`
	// LastMessage is stored only if Policy.RefreshInterval is set.
	LastMessage *receiver.Message `json:"latest,omitempty"`
	// RemindedMillis is the start of the current Policy.RemindInterval.
	RemindedMillis int64 `json:"reminded,omitempty"`
	// SilenceEndMillis is the earliest end of a silence that suppressed a case, or 0.
	SilenceEndMillis int64 `json:"unhush,omitempty"`
	// IsReminderDue requests a reminder regardless of Policy.RemindInterval.
	IsReminderDue bool `json:"owed,omitempty"`
}

// matchesSubject reports whether a broadcast record for subject applies to g. The team is ignored for cases and
// breakers, which keep their identity when their rule is reassigned.
func (g *notificationGroup) matchesSubject(subject receiver.Subject) bool {
	if g.Key.Kind == receiver.KindCases || g.Key.Kind == receiver.KindBreaker {
		subject.Team = g.Key.Team
	}
	return g.Key.Subject == subject
}

// hasBinaryState reports whether the subject is either firing or not, as opposed to having a count of alerts.
func (g *notificationGroup) hasBinaryState() bool {
	return g.Key.Kind == receiver.KindSource || g.Key.Kind == receiver.KindBreaker
}

// enqueueAlert merges alert into a pending message or appends a new one, and returns that message's ID.
func (g *notificationGroup) enqueueAlert(alert *notification.Alert, nowMillis int64) (messageID string) {
	message := g.findMergeTarget(alert)
	if message == nil {
		id := notification.HashID(g.Key.Encode(), alert.Type, alert.ID, alert.Revision, nowMillis)
		message = &pendingMessage{ID: id, Type: alert.Type, Subject: g.Key.Subject, FirstAlertMillis: nowMillis}
		g.Pending = append(g.Pending, message)
	}
	message.addAlert(alert, g.Policy)
	message.LastAlertMillis = nowMillis
	return message.ID
}

// findMergeTarget returns the last pending message of alert's type. It returns nil if there is none, if merging could
// reorder the alerts of one case, or if a new message should be started to retain alert's sample.
func (g *notificationGroup) findMergeTarget(alert *notification.Alert) *pendingMessage {
	if g.hasBinaryState() {
		return nil
	}
	_, isThrottled := throttleByType[alert.Type]
	canSplit := !isThrottled && alert.Type != receiver.CaseReminder && len(g.Pending) < g.Policy.MaxPendingMessages
	for _, message := range slices.Backward(g.Pending) {
		mayHaveClosedCase := message.Type == receiver.CaseAccepted && alert.Revision > 0 ||
			receiver.IsClosingType(message.Type) && alert.ReopenCount > 0
		switch {
		case message.Type == alert.Type && !message.IsRedrive:
			if canSplit && !message.hasCapacity(alert, g.Policy) {
				return nil
			}
			return message
		case receiver.IsClosingType(alert.Type) && !receiver.IsClosingType(message.Type),
			receiver.IsOpeningType(alert.Type) && mayHaveClosedCase:
			return nil
		}
	}
	return nil
}

// getAckDeadline returns the earliest time at which g may emit another message.
func (g *notificationGroup) getAckDeadline() int64 {
	if g.InFlightID != "" {
		return g.SentMillis + ackTimeout.Milliseconds()
	}
	return 0
}

// findNextMessage returns the index in Pending of the next message to emit, and its deadline. The order is FIFO, except
// that case.opened may precede delayed messages other than case.opened and case.accepted, unless it reopens a case.
func (g *notificationGroup) findNextMessage() (index int, deadline int64) {
	deadline = noDeadline
	for i, message := range g.Pending {
		isEligible := i == 0 || message.Type == receiver.CaseOpened && !message.HasReopenedCase
		if messageDeadline := g.getMessageDeadline(message); isEligible && messageDeadline < deadline {
			index, deadline = i, messageDeadline
		}
		if message.Type == receiver.CaseOpened || message.Type == receiver.CaseAccepted {
			break
		}
	}
	return index, max(deadline, g.getAckDeadline())
}

func (g *notificationGroup) getMessageDeadline(message *pendingMessage) int64 {
	deadline := message.FirstAlertMillis
	limits, isThrottled := throttleByType[message.Type]
	if isThrottled {
		deadline = min(message.LastAlertMillis+limits.debounce.Milliseconds(), deadline+limits.maxDelay.Milliseconds())
	}
	if receiver.IsClosingType(message.Type) && message.Count >= g.OpenCount && g.Policy.MinFiringDuration > 0 {
		deadline = max(deadline, g.FiringSinceMillis+g.Policy.MinFiringDuration.Milliseconds())
	}
	interval := max(g.Policy.GroupInterval, limits.minInterval)
	if interval > 0 && !message.IsRedrive && message.Kind != receiver.KindBreaker {
		deadline = max(deadline, g.SentMillisByType[message.Type]+interval.Milliseconds())
	}
	return deadline
}

// getPeriodicDeadline returns the deadline of a periodic timer that runs only while OpenCount is not 0.
func (g *notificationGroup) getPeriodicDeadline(lastMillis int64, interval time.Duration) int64 {
	if g.OpenCount == 0 || interval == 0 {
		return noDeadline
	}
	return max(lastMillis+interval.Milliseconds(), g.getAckDeadline())
}

func (g *notificationGroup) getRefreshDeadline() int64 {
	isExpired := g.Key.Kind == receiver.KindSource && g.SentMillis > g.LastAlertMillis+stallExpiry.Milliseconds()
	if g.LastMessage == nil || isExpired {
		return noDeadline
	}
	return g.getPeriodicDeadline(g.SentMillis, g.Policy.RefreshInterval)
}

// getReminderDeadline waits until Pending is empty, so that a reminder never follows the resolution of its cases.
func (g *notificationGroup) getReminderDeadline() int64 {
	if g.Key.Kind != receiver.KindCases || len(g.Pending) > 0 {
		return noDeadline
	}
	if g.IsReminderDue {
		return g.getAckDeadline()
	}
	return g.getPeriodicDeadline(g.RemindedMillis, g.Policy.RemindInterval)
}

func (g *notificationGroup) getSilenceDeadline() int64 { return cmp.Or(g.SilenceEndMillis, noDeadline) }

func (g *notificationGroup) getNextDeadline() int64 {
	_, deadline := g.findNextMessage()
	return min(deadline, g.getRefreshDeadline(), g.getReminderDeadline(), g.getSilenceDeadline())
}

// dequeueMessage removes Pending[index], formats it, and marks it as in flight.
func (g *notificationGroup) dequeueMessage(index int, nowMillis int64) receiver.Message {
	message := g.Pending[index]
	g.Pending = slices.Delete(g.Pending, index, index+1)
	switch {
	case message.IsRedrive:
	case receiver.IsOpeningType(message.Type):
		if g.OpenCount == 0 {
			g.RemindedMillis, g.FiringSinceMillis = nowMillis, 0
		}
		g.OpenCount += message.Count
	case receiver.IsClosingType(message.Type):
		g.OpenCount -= message.Count
	}
	message.OpenCount, g.LastMessage = g.OpenCount, nil
	if !message.IsRedrive {
		message.formatText(nowMillis)
	}
	if g.Policy.RefreshInterval > 0 {
		g.LastMessage = &message.Message
	}
	g.InFlightID, g.SentMillis, g.SentMillisByType[message.Type] = message.ID, nowMillis, nowMillis
	return message.Message
}

func (g *notificationGroup) acknowledgeMessage(messageID string, nowMillis int64) {
	if g.InFlightID == messageID {
		g.InFlightID, g.FiringSinceMillis = "", cmp.Or(g.FiringSinceMillis, nowMillis)
	}
}

// These limits on the samples of one message keep a webhook's body under 20 KB.
const (
	maxSampleBytes = 14 << 10
	maxLineCount   = 10
)

// pendingMessage is a queued message, into which further alerts can be merged.
type pendingMessage struct {
	receiver.Message
	FirstAlertMillis int64 `json:"first"`
	LastAlertMillis  int64 `json:"last"`
	SampleBytes      int   `json:"bytes"`
	// IsRedrive is set for a message that was emitted before: it is immutable, and its group's OpenCount includes it.
	IsRedrive bool `json:"redriven,omitempty"`
	// HasReopenedCase prevents the message from preceding the one that closed the case.
	HasReopenedCase bool `json:"reopens,omitempty"`
}

// getEncodedSize returns an upper bound on the bytes that alert adds to the JSON of a message.
func getEncodedSize(alert *notification.Alert) int {
	encoded, _ := json.Marshal([]string{alert.Line, alert.Key, alert.ID})
	return len(encoded) + len(alert.Sample) + 1
}

// hasCapacity reports whether the line and the sample of alert fit. Those of the first alert always do.
func (m *pendingMessage) hasCapacity(alert *notification.Alert, policy notification.Policy) bool {
	return m.Count == 0 ||
		(policy.IncludesSamples || len(m.Lines) < maxLineCount) && m.SampleBytes+getEncodedSize(alert) <= maxSampleBytes
}

func (m *pendingMessage) addAlert(alert *notification.Alert, policy notification.Policy) {
	if m.hasCapacity(alert, policy) {
		m.addSample(alert)
	}
	m.HasReopenedCase = m.HasReopenedCase || alert.ReopenCount > 0
	m.Count, m.TotalAmount = m.Count+alert.Count, m.TotalAmount.Add(alert.Amount)
}

func (m *pendingMessage) addSample(alert *notification.Alert) {
	m.SampleBytes += getEncodedSize(alert)
	if !slices.Contains(m.Lines, alert.Line) {
		m.Lines = append(m.Lines, alert.Line)
	}
	if m.Kind == receiver.KindCases {
		m.CaseIDs, m.Keys = append(m.CaseIDs, alert.ID), append(m.Keys, alert.Key)
	}
	switch {
	case alert.Sample == nil:
	case m.Kind == receiver.KindCases:
		m.Cases = append(m.Cases, alert.Sample)
	case m.Kind == receiver.KindViolations:
		m.Violations = append(m.Violations, alert.Sample)
	case m.Kind == receiver.KindDeadLetters:
		m.DeadLetters = append(m.DeadLetters, alert.Sample)
	default:
		m.Breaker = alert.Sample
	}
}

// formatText sets Time, Summary and Link. Link is a path, to which the dispatch stage prepends the console's URL.
func (m *pendingMessage) formatText(nowMillis int64) {
	m.Time = time.UnixMilli(nowMillis).UTC()
	m.Summary, m.Link = notification.FormatSummary(&m.Message), notification.BuildConsolePath(&m.Message)
	m.Lines = slices.DeleteFunc(m.Lines, func(line string) bool { return strings.HasSuffix(m.Summary, line) })
}
