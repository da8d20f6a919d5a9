package group

import (
	"slices"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/stages/alert/notification"
)

// maxIDsPerRecord limits the length of CaseIDs and EventCounts in one record of the history topic.
const maxIDsPerRecord = 10_000

// historyKey aggregates the history records of one batch: one for each message, and one for each silenced subject.
type historyKey struct{ receiver, notificationID, messageType, detail, subject string }

// getHistoryEntry returns the batch's entry that has the same historyKey as entry, which it adds if there is none.
func (p *processor) getHistoryEntry(g *notificationGroup, alert *notification.Alert, entry event.Delivery) *event.Delivery {
	key := historyKey{g.Key.Receiver, entry.NotificationID, alert.Type, entry.Detail, entry.Subject}
	if p.historyByKey[key] == nil || len(p.historyByKey[key].EventCounts) >= maxIDsPerRecord {
		entry.Time, entry.Receiver, entry.Type = time.UnixMilli(p.nowMillis).UTC(), g.Key.Receiver, alert.Type
		p.historyByKey[key], p.history = &entry, append(p.history, &entry)
	}
	return p.historyByKey[key]
}

func (p *processor) addCaseHistory(g *notificationGroup, alert *notification.Alert, entry event.Delivery) {
	buffered := p.getHistoryEntry(g, alert, entry)
	buffered.CaseIDs = append(buffered.CaseIDs, alert.ID)
}

// addSilencedHistory records an alert that does not concern a case. All repetitions of a stall get the same ID.
func (p *processor) addSilencedHistory(g *notificationGroup, alert *notification.Alert, silenceID string) {
	subject := strings.Join([]string{g.Key.Topic, g.Key.Field, g.Key.Rule, g.Key.Source, g.Key.FailedReceiver}, " ")
	buffered := p.getHistoryEntry(g, alert, event.Delivery{
		Outcome: event.DeliverySilenced, Detail: silenceID,
		Subject: strings.Join(strings.Fields(subject), " "), EventCounts: map[string]int64{},
	})
	buffered.EventCounts[notification.HashID(alert.ID, xxhash.Sum64(alert.Fingerprints))] = alert.Count
}

func (p *processor) writeHistory() {
	partition := p.topics.History.Partition(int(p.partition.Index))
	for _, entry := range p.history {
		if entry.CaseIDs == nil {
			p.outbox.Add(partition, kafka.Record{Value: event.Marshal(entry)})
		}
		for entry.CaseIDs = range slices.Chunk(entry.CaseIDs, maxIDsPerRecord) {
			p.outbox.Add(partition, kafka.Record{Value: event.Marshal(entry)})
		}
	}
}
