// Package route is the alert role's first stage. It is stateless: it converts each input record to an alert, and writes
// that to the notices topic once for each receiver of the owning team.
package route

import (
	"cmp"
	"context"
	"encoding/binary"
	"fmt"
	"log/slog"
	"slices"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/violation"
	"tallygate/stages"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

// NewStage returns the stage, without its name, generation and control.
func NewStage(p *plan.Plan, log *slog.Logger) *stages.Stage {
	catalog := p.Topics
	return &stages.Stage{
		Inputs: []kafka.Topic{
			catalog.Cases, catalog.Violations, catalog.Actions, catalog.Silences, catalog.Breakers, catalog.Unverifiable,
			catalog.GetDeadLetterTopic("filter"), catalog.GetDeadLetterTopic("map"), catalog.GetDeadLetterTopic("match"),
		},
		Outputs: []kafka.Topic{catalog.Notifications},
		NewProcessor: func(task stages.TaskContext) (stages.Processor, error) {
			return processor{NewRouter(p, log), task.Topic}, nil
		},
	}
}

// processor routes the records of one partition of inputTopic.
type processor struct {
	*Router
	inputTopic string
}

func (p processor) Process(_ context.Context, in *stages.Batch, out *stages.Output) error {
	p.Outbox = out.Outbox
	if p.inputTopic == p.topics.Unverifiable.Name {
		return p.routeUnverifiableKeys(in.Records, out)
	}
	for i := range in.Records {
		isRouted, decodeErr := p.routeRecord(in.Records[i].Value)
		if decodeErr == nil {
			countOutcome(out, isRouted)
		} else if err := out.RejectUndecodable(&in.Records[i], decodeErr); err != nil {
			return err
		}
	}
	return nil
}

func countOutcome(out *stages.Output, isRouted bool) {
	out.Counts[stages.OutcomeRead]++
	if isRouted {
		out.Counts[stages.OutcomePassed]++
	} else {
		out.Counts[stages.OutcomeFiltered]++
	}
}

// routeRecord reports whether the record had a destination. It returns an error only if value cannot be decoded.
func (p processor) routeRecord(value []byte) (isRouted bool, err error) {
	switch p.inputTopic {
	case p.topics.Cases.Name:
		c, err := event.DecodeCase(value)
		return err == nil && !c.Shadow && p.routeCase(c), err
	case p.topics.Violations.Name:
		v, err := violation.Decode(value)
		subject := receiver.Subject{Kind: receiver.KindViolations, Team: v.Team, Topic: v.Topic, Field: v.Field, Rule: v.Rule}
		return err == nil && p.routeOrLogAlert(subject, newViolationAlert(v)), err
	case p.topics.Actions.Name:
		var action event.Action
		err := event.Unmarshal("an action", value, &action)
		return err == nil && p.routeAction(&action), err
	case p.topics.Silences.Name:
		var silence event.Silence
		err := event.Unmarshal("a silence", value, &silence)
		if err == nil {
			p.broadcastRecord(notification.Record{Silence: &silence})
		}
		return true, err
	case p.topics.Breakers.Name:
		var breaker event.Breaker
		err := event.Unmarshal("a breaker record", value, &breaker)
		return err == nil && p.routeBreaker(breaker), err
	}
	deadLetter, err := stages.DecodeDeadLetter(value)
	return err == nil && !deadLetter.IsMarker() && p.routeDeadLetter(deadLetter), err
}

func (p processor) routeCase(c *event.Case) bool {
	alert := newCaseAlert(c)
	hasBreaker := p.routeToBreaker(c.Rule, notification.Record{Alert: &notification.Alert{
		Type: alert.Type, ID: alert.ID, Revision: alert.Revision, ReopenCount: alert.ReopenCount, Amount: alert.Amount,
		// An increase of a preexisting difference is a new failure.
		IsBreakerExempt: c.Preexisting && alert.Amount.Cmp(c.Difference.Abs()) <= 0,
	}})
	subject := receiver.Subject{Kind: receiver.KindCases, Team: c.Team, Rule: c.Rule}
	if c.TeamChanged {
		key := notification.GroupKey{Subject: subject}
		p.broadcastRecord(notification.Record{Key: key, IsBroadcast: true, TransferredCaseID: c.ID})
	}
	return p.routeOrLogAlert(subject, alert) || hasBreaker
}

func (p processor) routeAction(action *event.Action) bool {
	if action.Kind != event.ActionAccept && action.Kind != event.ActionAcknowledge {
		return false
	}
	key := notification.GroupKey{Kind: receiver.KindCases, Team: action.Team, Rule: action.Rule}
	record := notification.Record{Key: key, Action: action}
	hasBreaker := p.routeToBreaker(action.Rule, record)
	return p.routeToReceivers(record) || hasBreaker
}

// routeToBreaker addresses record to the breaker of a rule, and reports whether the rule has one.
func (p processor) routeToBreaker(ruleName string, record notification.Record) bool {
	rule := config.Find(p.topology.Rules, ruleName)
	if rule == nil || rule.Breaker == nil {
		return false
	}
	record.Key = notification.NewBreakerKey(ruleName)
	record.Policy = notification.Policy{Breaker: rule.Breaker, Team: rule.Team}
	p.addRecord(record)
	return true
}

func (p processor) routeBreaker(breaker event.Breaker) bool {
	var extraReceivers []string
	if rule := config.Find(p.topology.Rules, breaker.Rule); rule != nil && rule.Breaker != nil {
		extraReceivers = rule.Breaker.Receivers
	}
	if breaker.State == event.BreakerArmed {
		// The reset is routed even if the rule has no breaker now, or one that is added later would start as tripped.
		reset := &notification.Alert{Type: receiver.BreakerReset, ID: breaker.TripID}
		p.addRecord(notification.Record{Key: notification.NewBreakerKey(breaker.Rule), Alert: reset})
	}
	subject := receiver.Subject{Kind: receiver.KindBreaker, Team: breaker.Team, Rule: breaker.Rule}
	return p.routeOrLogAlert(subject, newBreakerAlert(breaker), extraReceivers...)
}

// routeDeadLetter routes a dead letter with an empty Rule to the teams of all rules, because any of them may be
// missing the row.
func (p processor) routeDeadLetter(deadLetter stages.DeadLetter) (isRouted bool) {
	var teams []string
	for _, rule := range p.topology.Rules {
		if cmp.Or(deadLetter.Rule, rule.Name) == rule.Name {
			teams = append(teams, rule.Team)
		}
	}
	if len(teams) == 0 {
		teams = []string{deadLetter.Team}
	}
	for _, team := range slices.Compact(slices.Sorted(slices.Values(teams))) {
		subject := receiver.Subject{Kind: receiver.KindDeadLetters, Team: team, Rule: deadLetter.Rule}
		isRouted = p.routeOrLogAlert(subject, newDeadLetterAlert(deadLetter)) || isRouted
	}
	return isRouted
}

// maxFingerprintsPerAlert keeps a record far below Kafka's size limit.
const maxFingerprintsPerAlert = 8192

// routeUnverifiableKeys aggregates a batch into one alert for each rule and cause, because one rule edit can make
// millions of keys unverifiable.
func (p processor) routeUnverifiableKeys(records []kafka.Record, out *stages.Output) error {
	type aggregateKey struct{ rule, team, cause string }
	var aggregateKeys []aggregateKey
	fingerprints := map[aggregateKey][]byte{}
	for i, record := range records {
		key := event.UnverifiableKey{Cleared: record.Value == nil}
		if record.Value != nil {
			if decodeErr := event.Unmarshal("an unverifiable key", record.Value, &key); decodeErr != nil {
				if err := out.RejectUndecodable(&records[i], decodeErr); err != nil {
					return err
				}
				continue
			}
		}
		isRouted := !key.Cleared && !key.Shadow
		countOutcome(out, isRouted)
		if !isRouted {
			continue
		}
		aggregate := aggregateKey{key.Rule, key.Team, key.Cause}
		if fingerprints[aggregate] == nil {
			aggregateKeys = append(aggregateKeys, aggregate)
		}
		fingerprint := xxhash.Sum64(fmt.Appendf(key.GetPartitionKey(), "\x00%d", key.Time.UnixMicro()))
		fingerprints[aggregate] = binary.BigEndian.AppendUint64(fingerprints[aggregate], fingerprint)
	}
	for _, aggregate := range aggregateKeys {
		subject := receiver.Subject{Kind: receiver.KindUnverifiable, Team: aggregate.team, Rule: aggregate.rule}
		for chunk := range slices.Chunk(fingerprints[aggregate], maxFingerprintsPerAlert*notification.FingerprintBytes) {
			p.routeOrLogAlert(subject, &notification.Alert{
				Type: receiver.Unverifiable, Count: int64(len(chunk) / notification.FingerprintBytes),
				Line: truncateLine(aggregate.cause), Fingerprints: chunk,
			})
		}
	}
	return nil
}
