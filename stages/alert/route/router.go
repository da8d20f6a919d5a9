package route

import (
	"log/slog"
	"slices"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

// Router fans a notification out to the receivers of its team. It is for one goroutine.
type Router struct {
	// Outbox receives the records. The caller sets it for each batch.
	Outbox   kafka.Outbox
	topology *config.Topology
	topics   topics.Catalog
	log      *slog.Logger
}

func NewRouter(p *plan.Plan, log *slog.Logger) *Router {
	return &Router{nil, p.Topology, p.Topics, log}
}

func (r *Router) addRecord(record notification.Record) {
	record.AddTo(r.Outbox, r.topics.Notifications)
}
func (r *Router) broadcastRecord(record notification.Record) {
	record.Broadcast(r.Outbox, r.topics.Notifications)
}

// RouteAlert addresses alert to the receivers of subject.Team and to extraReceivers, and reports whether there is any.
func (r *Router) RouteAlert(subject receiver.Subject, alert *notification.Alert, extraReceivers ...string) bool {
	record := notification.Record{Key: notification.GroupKey{Subject: subject}, Alert: alert}
	return r.routeToReceivers(record, extraReceivers...)
}

// LogUnroutedAlert logs an alert for which RouteAlert returned false.
func (r *Router) LogUnroutedAlert(subject receiver.Subject, alert *notification.Alert) {
	message := receiver.Message{Type: alert.Type, Subject: subject, Count: alert.Count, Lines: []string{alert.Line}}
	r.log.Warn("the team has no receiver for this notification",
		"team", subject.Team, "type", alert.Type, "summary", notification.FormatSummary(&message))
}

func (r *Router) routeOrLogAlert(subject receiver.Subject, alert *notification.Alert, extraReceivers ...string) bool {
	isRouted := r.RouteAlert(subject, alert, extraReceivers...)
	if !isRouted {
		r.LogUnroutedAlert(subject, alert)
	}
	return isRouted
}

func (r *Router) routeToReceivers(record notification.Record, extraReceivers ...string) bool {
	withoutSample := record
	if record.Alert != nil {
		withoutSample.Alert = new(*record.Alert)
		withoutSample.Alert.Sample = nil
	}
	names := slices.Concat(r.topology.ListReceivers(record.Key.Team), extraReceivers)
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		addressed, policy := withoutSample, notification.NewPolicy(config.Find(r.topology.Receivers, name))
		if policy.IncludesSamples {
			addressed = record
		}
		addressed.Key.Receiver, addressed.Policy = name, policy
		r.addRecord(addressed)
	}
	// A receiver that was sent an opening alert must get the closing one, even if it is no longer in the team.
	if record.Alert == nil || receiver.IsClosingType(record.Alert.Type) {
		withoutSample.IsBroadcast = true
		r.broadcastRecord(withoutSample)
	}
	return len(names) > 0
}
