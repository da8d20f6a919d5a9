package group

import (
	"fmt"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

// breakerState is the stored state of one rule's breaker, with the totals of the open cases that it counts.
type breakerState struct {
	event.Header
	CaseCount int64          `json:"cases"`
	Amount    decimal.Number `json:"amount"`
	// TripID is empty while the breaker is armed.
	TripID string `json:"trip,omitempty"`
}

// applyToBreaker updates the totals and trips the breaker if they exceed a threshold. After a reset, only a new case or
// a larger difference trips it again.
func (p *processor) applyToBreaker(record *notification.Record) {
	var breaker breakerState
	rule, alert := record.Key.Rule, record.Alert
	p.store.loadRecord(breakerPrefix+rule, &breaker)
	defer p.store.saveRecord(breakerPrefix+rule, &breaker)
	if alert != nil && alert.Type == receiver.BreakerReset {
		if breaker.TripID == alert.ID {
			breaker.TripID = ""
		}
		return
	}
	p.updateCase(record, func(caseID string, before, after *caseState) {
		if before.IsCounted {
			breaker.CaseCount, breaker.Amount = breaker.CaseCount-1, breaker.Amount.Sub(before.Amount)
		}
		after.IsCounted = after.isOpen() && (before.IsCounted || alert != nil && !alert.IsBreakerExempt)
		if !after.IsCounted {
			return
		}
		breaker.CaseCount, breaker.Amount = breaker.CaseCount+1, breaker.Amount.Add(after.Amount)
		hasIncreased := !before.IsCounted || after.Amount.Cmp(before.Amount) > 0
		reason := breaker.checkThresholds(record.Policy.Breaker)
		if !hasIncreased || reason == "" || breaker.TripID != "" {
			return
		}
		breaker.TripID = notification.HashID(caseID, p.nowMillis)
		p.outbox.Add(p.topics.Breakers.Partition(0), kafka.Record{Key: []byte(rule), Value: event.Marshal(&event.Breaker{
			Rule: rule, Team: record.Policy.Team, State: event.BreakerTripped, TripID: breaker.TripID, Reason: reason,
			Time: time.UnixMilli(p.nowMillis).UTC(), CaseCount: breaker.CaseCount, Amount: breaker.Amount,
		})})
	})
}

// checkThresholds describes the threshold that the totals exceed. It returns "" if there is none.
func (b *breakerState) checkThresholds(thresholds *config.Breaker) string {
	switch {
	case thresholds == nil:
	case thresholds.Cases != nil && b.CaseCount > int64(*thresholds.Cases):
		return fmt.Sprintf("open cases: %d, which is more than %d", b.CaseCount, *thresholds.Cases)
	case thresholds.Amount != nil && b.Amount.Cmp(*thresholds.Amount) > 0:
		return fmt.Sprintf("open cases are off by %s in all, which is more than %s", b.Amount, thresholds.Amount)
	}
	return ""
}
