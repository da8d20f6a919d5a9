package group

import (
	"bytes"
	"slices"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

// caseState is the stored state of one case in one group or breaker.
type caseState struct {
	event.Header
	event.CaseStatus
	// HasRecord is false while only actions have been applied.
	HasRecord bool `json:"seen,omitempty"`
	// IsCounted is set while the case is open for the group's receiver, or included in the breaker's totals.
	IsCounted bool           `json:"told,omitempty"`
	Amount    decimal.Number `json:"amount"`
	Key       string         `json:"key,omitempty"`
	Line      string         `json:"line,omitempty"`
	// IsTransferred is set if the case was reassigned to another team.
	IsTransferred bool `json:"transferred,omitempty"`
}

// defaultResolvedStatus is the status of most resolved cases. It is stored as presenceMarker.
var defaultResolvedStatus = event.CaseStatus{Resolved: true}

func (c *caseState) isOpen() bool { return c.HasRecord && !event.IsClosed(c.GetState()) }

func (c *caseState) newAlert(messageType, caseID string) *notification.Alert {
	return &notification.Alert{
		Type: messageType, ID: caseID, Revision: c.Revision, ReopenCount: c.ReopenCount,
		Count: 1, Amount: c.Amount, Key: c.Key, Line: c.Line,
	}
}

// updateCase applies record.Action or record.Alert to the caseState of record.Key. Unless the alert is a duplicate, it
// calls onUpdate, which may modify after, and stores the result.
func (p *processor) updateCase(record *notification.Record, onUpdate func(caseID string, before, after *caseState)) {
	var caseID string
	if record.Action != nil {
		caseID = record.Action.CaseID
	} else if record.Alert != nil {
		caseID = record.Alert.ID
	}
	if caseID == "" {
		return
	}
	groupKey := record.Key.Encode()
	key, resolvedKey := casePrefix+groupKey+caseID, resolvedCasePrefix+notification.HashID(groupKey)+caseID
	var before caseState
	switch {
	case p.store.loadRecord(key, &before):
	case bytes.Equal(p.store.Get(resolvedKey), presenceMarker):
		before = caseState{CaseStatus: defaultResolvedStatus, HasRecord: true}
	case !p.store.loadRecord(resolvedKey, &before):
		p.store.loadRecord(actionPrefix+caseID, &before)
	}

	after := before
	switch alert := record.Alert; {
	case record.Action != nil:
		after.ApplyAction(record.Action.Kind, record.Action.Revision)
	case after.ApplyRecord(getCaseState(alert), alert.Revision, alert.ReopenCount) || !after.HasRecord:
		after.HasRecord, after.Amount, after.Key, after.Line = true, alert.Amount, alert.Key, alert.Line
	case after.CaseStatus == before.CaseStatus:
		return
	}
	onUpdate(caseID, &before, &after)

	if !after.Resolved {
		p.store.saveRecord(key, &after)
		return
	}
	// The status of a resolved case is retained, because a rollback can reopen the case.
	p.store.Delete(key)
	if after.CaseStatus == defaultResolvedStatus {
		p.store.Set(resolvedKey, presenceMarker)
	} else {
		p.store.saveRecord(resolvedKey, &caseState{CaseStatus: after.CaseStatus, HasRecord: true})
	}
}

func getCaseState(alert *notification.Alert) string {
	if alert.Type == receiver.CaseResolved {
		return event.CaseResolved
	}
	return event.CaseOpen
}

// saveAction stores an action for any group or breaker that receives its first record of the case later, as the
// groups of a rule's new team do. Actions are broadcast to all partitions.
func (p *processor) saveAction(action *event.Action) {
	var c caseState
	p.store.loadRecord(actionPrefix+action.CaseID, &c)
	c.ApplyAction(action.Kind, action.Revision)
	p.store.saveRecord(actionPrefix+action.CaseID, &c)
}

// transferCase sets IsTransferred in the groups of teams other than target.Team, and clears it in that team's groups.
// The match stage republishes each open case of a reassigned rule. The new team's receivers get it as a new case, and
// the previous team's receivers get only its closing message.
func (p *processor) transferCase(caseID string, target notification.GroupKey) {
	for groupKey, g := range p.groups {
		var c caseState
		if key := casePrefix + groupKey + caseID; g.matchesSubject(target.Subject) && p.store.loadRecord(key, &c) {
			c.IsTransferred = g.Key.Team != target.Team
			p.store.saveRecord(key, &c)
		}
	}
}

// visitOpenCases calls visit for each open case of g that is not transferred. It stores a change to IsCounted.
func (p *processor) visitOpenCases(g *notificationGroup, visit func(caseID string, c *caseState)) {
	prefix := casePrefix + g.Key.Encode()
	for _, key := range p.store.ListKeys(prefix) {
		var c caseState
		p.store.loadRecord(key, &c)
		if !c.isOpen() || c.IsTransferred {
			continue
		}
		wasCounted := c.IsCounted
		visit(key[len(prefix):], &c)
		if c.IsCounted != wasCounted {
			p.store.saveRecord(key, &c)
		}
	}
}

// applyCaseUpdate enqueues an alert when a case opens, and when a case that was notified closes.
func (p *processor) applyCaseUpdate(g *notificationGroup, record *notification.Record) {
	p.updateCase(record, func(caseID string, before, after *caseState) {
		alert := record.Alert
		switch {
		case after.isOpen() && !before.isOpen():
			if receiver.IsClosingType(alert.Type) { // A superseded record has raised the revision past the accepted one.
				alert = after.newAlert(receiver.CaseOpened, caseID)
			}
			if before.HasRecord && !before.Resolved && after.Revision > before.Revision {
				alert.Line = notification.FormatLine("key %s has changed since it was accepted, and still fails", after.Key)
				if after.Amount.Sign() != 0 {
					alert.Line = notification.FormatLine("%s, off by %s", alert.Line, after.Amount)
				}
			}
			p.notifyUnlessSilenced(g, after, alert)
		case !after.isOpen() && after.IsCounted:
			if action := record.Action; action != nil {
				alert = after.newAlert(receiver.CaseAccepted, caseID)
				alert.Line = notification.FormatLine("key %s: %s (%s)", after.Key, action.Text, action.Actor)
			}
			after.IsCounted = false
			p.enqueueCaseAlert(g, alert)
		}
	})
}

func (p *processor) enqueueCaseAlert(g *notificationGroup, alert *notification.Alert) {
	messageID := g.enqueueAlert(alert, p.nowMillis)
	p.addCaseHistory(g, alert, event.Delivery{Outcome: event.DeliveryQueued, NotificationID: messageID})
}

func (p *processor) notifyUnlessSilenced(g *notificationGroup, c *caseState, alert *notification.Alert) {
	silence := p.findSilence(g, c.Key, "")
	c.IsCounted = silence == nil
	if silence == nil {
		p.enqueueCaseAlert(g, alert)
		return
	}
	g.SilenceEndMillis = min(g.getSilenceDeadline(), silence.EndsAt.UnixMilli())
	p.addCaseHistory(g, alert, event.Delivery{Outcome: event.DeliverySilenced, Detail: silence.ID})
}

// notifyUnsilencedCases enqueues the suppressed cases that are still open at the end of a silence.
func (p *processor) notifyUnsilencedCases(g *notificationGroup) {
	g.SilenceEndMillis = 0
	p.visitOpenCases(g, func(caseID string, c *caseState) {
		if !c.IsCounted {
			p.notifyUnlessSilenced(g, c, c.newAlert(receiver.CaseOpened, caseID))
		}
	})
}

func (p *processor) enqueueReminders(g *notificationGroup) {
	g.RemindedMillis, g.IsReminderDue = p.nowMillis, false
	p.visitOpenCases(g, func(caseID string, c *caseState) {
		if c.IsCounted && !c.Acknowledged && p.findSilence(g, c.Key, "") == nil {
			p.enqueueCaseAlert(g, c.newAlert(receiver.CaseReminder, caseID))
		}
	})
}

// redriveMessage enqueues a dead-lettered message again, unless it is stale: it opens a case that has since closed, or
// closes one that has since reopened. A reminder of the cases that are still open replaces a stale opening message.
func (p *processor) redriveMessage(g *notificationGroup, redrive *notification.Redrive) {
	message := redrive.Message
	if !p.store.markSeen(notification.HashID(message.ID, redrive.AbandonedMillis), p.nowMillis) {
		return
	}
	isClosing := receiver.IsClosingType(message.Type)
	isStale := slices.ContainsFunc(message.CaseIDs, func(caseID string) bool {
		var c caseState
		p.store.loadRecord(casePrefix+g.Key.Encode()+caseID, &c)
		return c.IsCounted == isClosing
	})
	if g.hasBinaryState() {
		isStale = g.IsFiring == isClosing
	}
	if isStale {
		g.IsReminderDue = g.IsReminderDue || !isClosing
	} else {
		g.Pending = append(g.Pending, &pendingMessage{Message: message, FirstAlertMillis: p.nowMillis, IsRedrive: true})
	}
}
