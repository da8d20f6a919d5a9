// Package alert assembles the alert role, which notifies teams of cases, violations, dead letters and stalls. The role
// is a pipeline of three stages:
//
//	cases, violations, dead letters, actions ─▶ route ─▶ notices ─▶ group ─▶ deliveries ─▶ dispatch ─▶ receivers
//	                                                        ▲                                  │ ↺ retries
//	                                                        └───────── acknowledgements ───────┘
//
// Package route fans each input out to the team's receivers. Package group deduplicates, applies silences, evaluates
// breakers and batches alerts into messages. Package dispatch sends the messages within each receiver's rate limit.
//
// A notification group has at most one unacknowledged message. This preserves the order of its messages, and applies
// backpressure: for a slow receiver the messages aggregate more alerts, and the deliveries topic has no backlog.
package alert

import (
	"log/slog"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/alert/dispatch"
	"tallygate/stages/alert/group"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
	"tallygate/stages/alert/route"
)

// The names of the role's stages, as they appear in consumer groups, metrics and commands.
const (
	RouteName    = "route"
	GroupName    = "group"
	DeliveryName = "alert"
)

// NewStages returns the role's stages in pipeline order. It does no I/O and resolves no secret. keyless may be nil if
// the stages are not run.
func NewStages(p *plan.Plan, keyless *KeylessCounter, log *slog.Logger) []*stages.Stage {
	newAnnotatingSenders := func() (map[string]receiver.Sender, error) {
		senders, err := NewSenders(p.Topology)
		for name, sender := range senders {
			senders[name] = keylessAnnotator{sender, keyless, p.Topology.Console, log}
		}
		return senders, err
	}
	all := []*stages.Stage{route.NewStage(p, log), group.NewStage(p), dispatch.NewStage(p, newAnnotatingSenders, log)}
	for i, name := range []string{RouteName, GroupName, DeliveryName} {
		all[i].Name, all[i].Generation, all[i].Control = name, p.Generation, p.Controls[name]
	}
	return all
}

// NewSenders resolves the secrets of all receivers, and returns their senders by receiver name.
func NewSenders(topology *config.Topology) (senders map[string]receiver.Sender, err error) {
	senders = map[string]receiver.Sender{}
	for _, settings := range topology.Receivers {
		if senders[settings.Name], err = receiver.New(settings); err != nil {
			return nil, err
		}
	}
	return senders, nil
}

// BroadcastSilence adds silence to outbox for every partition of the group stage, which ignores duplicates.
func BroadcastSilence(outbox kafka.Outbox, catalog topics.Catalog, silence *event.Silence) {
	notification.Record{Silence: silence}.Broadcast(outbox, catalog.Notifications)
}
