// Package group is the alert role's stateful stage. It deduplicates alerts, applies silences, evaluates breakers, and
// batches the alerts of each notification group into messages.
//
// Its state and its output depend only on the records of its partition. The current time is the timestamp of the
// current record, in Unix milliseconds. To fire a timer, the processor writes a tick to its own input.
package group

import (
	"context"
	"maps"
	"slices"
	"time"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
	"tallygate/state"
)

const (
	// minTickInterval allows for the round trip of a tick through Kafka.
	minTickInterval = 500 * time.Millisecond
	// A DeliveryRequest.Sequence is the input offset shifted by sequenceCounterBits, plus a counter.
	sequenceCounterBits = 20
)

// NewStage returns the stage, without its name, generation and control.
func NewStage(p *plan.Plan) *stages.Stage {
	return &stages.Stage{
		Inputs: []kafka.Topic{p.Topics.Notifications}, Stateful: true,
		Outputs:      []kafka.Topic{p.Topics.Deliveries, p.Topics.History, p.Topics.Breakers},
		NewProcessor: func(task stages.TaskContext) (stages.Processor, error) { return newProcessor(p.Topics, task) },
	}
}

type processor struct {
	topics    topics.Catalog
	partition kafka.Partition
	store     *store
	// groups and silences are small, so they are cached in full. groups is keyed by GroupKey.Encode.
	groups       map[string]*notificationGroup
	silences     event.SilenceTable
	lastTickTime time.Time

	// These fields are reset for each batch.
	outbox       kafka.Outbox
	dirtyGroups  map[string]*notificationGroup
	history      []*event.Delivery
	historyByKey map[historyKey]*event.Delivery
	// These fields are reset for each record.
	nowMillis, sequence int64
}

func newProcessor(catalog topics.Catalog, task stages.TaskContext) (*processor, error) {
	p := &processor{
		topics: catalog, partition: task.Partition, silences: event.SilenceTable{},
		store:  &store{state.NewOverlay(task.State), task.State, state.OpenQueue(task.State, []byte(expiryPrefix))},
		groups: map[string]*notificationGroup{}, historyByKey: map[historyKey]*event.Delivery{},
	}
	for _, key := range p.store.ListKeys(groupPrefix) {
		g := new(notificationGroup)
		p.store.loadRecord(key, g)
		p.groups[g.Key.Encode()] = g
	}
	for _, key := range p.store.ListKeys(silencePrefix) {
		var silence event.Silence
		p.store.loadRecord(key, &silence)
		p.silences.Apply(silence)
	}
	return p, task.State.Err()
}

func (p *processor) Process(_ context.Context, in *stages.Batch, out *stages.Output) error {
	p.outbox, p.dirtyGroups, p.history = out.Outbox, map[string]*notificationGroup{}, nil
	clear(p.historyByKey)
	for _, input := range in.Records {
		var record notification.Record
		if decodeErr := event.Unmarshal("a notification", input.Value, &record); decodeErr != nil {
			if err := out.RejectUndecodable(&input, decodeErr); err != nil {
				return err
			}
			continue
		}
		out.Counts[stages.OutcomeRead]++
		out.Counts[stages.OutcomePassed]++
		p.nowMillis, p.sequence = input.TimeMillis, input.Offset<<sequenceCounterBits
		p.applyRecord(&record)
	}
	if len(in.Records) > 0 {
		for key, g := range p.dirtyGroups {
			p.store.saveRecord(groupPrefix+key, g)
		}
		p.store.expireAndFlush(p.nowMillis)
		p.writeHistory()
	}
	if !in.Restoring {
		p.writeTickIfDue(in.Now)
	}
	return nil
}

// writeTickIfDue records the wall-clock time in the input partition, so that a restore fires timers at the same
// offsets.
func (p *processor) writeTickIfDue(now time.Time) {
	for _, g := range p.groups {
		if now.Sub(p.lastTickTime) >= minTickInterval && g.getNextDeadline() <= now.UnixMilli() {
			p.lastTickTime = now
			p.outbox.Add(p.partition, notification.Record{}.Encode())
		}
	}
}

func (p *processor) applyRecord(record *notification.Record) {
	switch {
	case record.Silence != nil:
		p.applySilence(*record.Silence)
	case record.Key == notification.GroupKey{}: // A tick.
		for _, key := range slices.Sorted(maps.Keys(p.groups)) {
			p.fireTimers(p.groups[key])
		}
	case record.TransferredCaseID != "":
		p.transferCase(record.TransferredCaseID, record.Key)
	case record.IsBroadcast:
		p.applyBroadcast(record)
	case record.Key.Receiver == "":
		p.applyToBreaker(record)
	default:
		key := record.Key.Encode()
		if p.groups[key] == nil {
			p.groups[key] = &notificationGroup{Key: record.Key, SentMillisByType: map[string]int64{}}
		}
		if record.Alert != nil {
			p.groups[key].Policy = record.Policy
		}
		p.applyToGroup(p.groups[key], record)
	}
}

func (p *processor) applyBroadcast(record *notification.Record) {
	var keys []string
	for key, g := range p.groups {
		if g.matchesSubject(record.Key.Subject) {
			keys = append(keys, key)
		}
	}
	slices.Sort(keys)
	addressed := *record
	for _, key := range keys {
		addressed.Key = p.groups[key].Key
		p.applyToGroup(p.groups[key], &addressed)
	}
	if record.Key.Kind == receiver.KindCases && p.store.Get(breakerPrefix+record.Key.Rule) != nil {
		addressed.Key = notification.NewBreakerKey(record.Key.Rule)
		p.applyToBreaker(&addressed)
	}
	if record.Action != nil {
		p.saveAction(record.Action)
	}
}

func (p *processor) applyToGroup(g *notificationGroup, record *notification.Record) {
	p.dirtyGroups[g.Key.Encode()] = g
	switch {
	case record.AckedMessageID != "":
		g.acknowledgeMessage(record.AckedMessageID, p.nowMillis)
	case record.Redrive != nil:
		p.redriveMessage(g, record.Redrive)
	case g.Key.Kind == receiver.KindCases:
		p.applyCaseUpdate(g, record)
	case record.Alert != nil && g.Key.Kind == receiver.KindUnverifiable:
		p.applyUnverifiableAlert(g, *record.Alert)
	case record.Alert != nil:
		p.applyAlert(g, record.Alert)
	}
	p.fireTimers(g)
}

// applyAlert enqueues an alert that does not concern a case, unless it is a duplicate or silenced. Silences apply
// neither to breakers nor to closing alerts.
func (p *processor) applyAlert(g *notificationGroup, alert *notification.Alert) {
	isOpening, isClosing := receiver.IsOpeningType(alert.Type), receiver.IsClosingType(alert.Type)
	g.LastAlertMillis = p.nowMillis
	if alert.ID != "" && !p.store.markSeen(notification.HashID(g.Key.Encode(), alert.ID), p.nowMillis) ||
		isOpening && g.IsFiring || isClosing && !g.IsFiring {
		return
	}
	if silence := p.findSilence(g, "", alert.Owner); silence != nil && !isClosing && g.Key.Kind != receiver.KindBreaker {
		p.addSilencedHistory(g, alert, silence.ID)
		return
	}
	g.IsFiring = isOpening
	g.enqueueAlert(alert, p.nowMillis)
}

// applyUnverifiableAlert counts only the fingerprints that are new to g. They never expire, because the compacted
// unverifiable topic can be consumed again at any time.
func (p *processor) applyUnverifiableAlert(g *notificationGroup, alert notification.Alert) {
	prefix := fingerprintPrefix + notification.HashID(g.Key.Encode())
	alert.Count = 0
	for fingerprint := range slices.Chunk(alert.Fingerprints, notification.FingerprintBytes) {
		if key := prefix + string(fingerprint); p.store.Get(key) == nil {
			p.store.Set(key, presenceMarker)
			alert.Count++
		}
	}
	if alert.Count > 0 {
		p.applyAlert(g, &alert)
	}
}

// fireTimers runs the timers of g that are due, and emits at most one DeliveryRequest.
func (p *processor) fireTimers(g *notificationGroup) {
	if g.getNextDeadline() > p.nowMillis {
		return
	}
	p.dirtyGroups[g.Key.Encode()] = g
	if g.getSilenceDeadline() <= p.nowMillis {
		p.notifyUnsilencedCases(g)
	}
	if g.getReminderDeadline() <= p.nowMillis {
		p.enqueueReminders(g)
	}
	request := notification.DeliveryRequest{Receiver: g.Key.Receiver, CreatedMillis: p.nowMillis}
	switch index, deadline := g.findNextMessage(); {
	case deadline <= p.nowMillis:
		request.Message = g.dequeueMessage(index, p.nowMillis)
	case g.getRefreshDeadline() <= p.nowMillis:
		request.Message, request.IsRefresh = *g.LastMessage, true
		g.InFlightID, g.SentMillis = g.LastMessage.ID, p.nowMillis
	default:
		return
	}
	p.sequence++
	request.Sequence = p.sequence
	encoded := kafka.Record{Key: []byte(request.Receiver), Value: event.Marshal(&request)}
	p.outbox.Add(p.topics.Deliveries.Partition(int(p.partition.Index)), encoded)
}

// applySilence stores a record of the silences topic, and deletes silences that ended over deduplicationWindow ago.
func (p *processor) applySilence(silence event.Silence) {
	p.silences.Apply(silence)
	silence = p.silences[silence.ID]
	p.store.saveRecord(silencePrefix+silence.ID, &silence)
	for id, stored := range p.silences {
		if stored.EndsAt.Add(deduplicationWindow).UnixMilli() < p.nowMillis {
			delete(p.silences, id)
			p.store.Delete(silencePrefix + id)
		}
	}
	for key, g := range p.groups {
		if endMillis := silence.EndsAt.UnixMilli(); g.SilenceEndMillis > endMillis { // The record may end a silence early.
			g.SilenceEndMillis, p.dirtyGroups[key] = max(endMillis, p.nowMillis), g
		}
	}
}

// findSilence returns the active silence with the latest end that matches an alert of g, or nil. The lowest ID breaks
// a tie.
func (p *processor) findSilence(g *notificationGroup, caseKey, owner string) (latest *event.Silence) {
	labels := map[string]string{
		"receiver": g.Key.Receiver, "team": g.Key.Team, "rule": g.Key.Rule, "topic": g.Key.Topic, "field": g.Key.Field,
		"source": g.Key.Source, "key": caseKey, "owner": owner,
	}
	for _, s := range p.silences {
		if s.EndsAt.UnixMilli() <= p.nowMillis || !s.Matches(labels) {
			continue
		}
		if latest == nil || s.EndsAt.After(latest.EndsAt) || s.EndsAt.Equal(latest.EndsAt) && s.ID < latest.ID {
			latest = &s
		}
	}
	return latest
}
