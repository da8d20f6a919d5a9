package query

import (
	"context"
	"slices"
	"sort"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/codec"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/query/caseindex"
	"tallygate/internal/topics"
)

// historyIndex is a secondary index of the history topic. Each partition's entries are in offset order.
type historyIndex map[kafka.Partition][]historyEntry

// silenceKeyPrefix precedes a silence ID in an index key. The other keys are case IDs and notification IDs.
const silenceKeyPrefix = "silence/"

type historyEntry struct {
	keyHash uint64
	offset  int64
}

func (h historyIndex) addRecord(decoder *codec.JSONDecoder, partition kafka.Partition, record *kafka.Record) error {
	delivery, err := decoder.Parse(record.Value)
	if err != nil {
		return err
	}
	entries := h[partition]
	for caseID := range delivery.Get("cases").Items() {
		entries = append(entries, historyEntry{xxhash.Sum64(caseID.Bytes()), record.Offset})
	}
	if notificationID := delivery.Get("notice"); notificationID.Exists() && len(entries) == len(h[partition]) {
		entries = append(entries, historyEntry{xxhash.Sum64(notificationID.Bytes()), record.Offset})
	}
	if string(delivery.Get("outcome").Bytes()) == event.DeliverySilenced {
		key := silenceKeyPrefix + delivery.Get("detail").String()
		entries = append(entries, historyEntry{xxhash.Sum64String(key), record.Offset})
	}
	h[partition] = entries
	return nil
}

func (h historyIndex) deleteExpired(retained topics.Cursor) {
	for partition, entries := range h {
		start := sort.Search(len(entries), func(i int) bool { return entries[i].offset >= retained[partition].Start })
		h[partition] = entries[start:]
	}
}

func (h historyIndex) findLocations(keys []string) (locations []caseindex.RecordLocation) {
	for _, key := range keys {
		keyHash := xxhash.Sum64String(key)
		for partition, entries := range h {
			for _, entry := range entries {
				if entry.keyHash == keyHash {
					locations = append(locations, caseindex.RecordLocation{Partition: partition.Index, Offset: entry.offset})
				}
			}
		}
	}
	return locations
}

// visitDeliveries catches up on the history topic, and visits the records that are indexed under any of keys.
func (s *Store) visitDeliveries(ctx context.Context, keys []string, visit func(event.Delivery)) error {
	var locations []caseindex.RecordLocation
	err := s.history.WithLock(ctx, func(index *historyIndex, cursor topics.Cursor) error {
		decoder := codec.JSONDecoder{IsLenient: true}
		err := s.catchUp(ctx, s.client.Topics.History, time.Time{}, cursor, func(p kafka.Partition, r *kafka.Record) error {
			return index.addRecord(&decoder, p, r)
		})
		index.deleteExpired(cursor)
		locations = index.findLocations(keys)
		return err
	})
	if err != nil {
		return err
	}
	return s.fetchRecords(ctx, s.client.Topics.History, locations, newDecodingVisitor("a delivery", visit))
}

// listCaseDeliveries returns the delivery history of a case, oldest first. It takes two lookups: the group stage
// records which notifications include the case, and the dispatch stage records each notification's outcome. Of the
// records with the same receiver, notification and outcome, only the last is returned.
func (s *Store) listCaseDeliveries(ctx context.Context, caseID string) (deliveries []event.Delivery, err error) {
	addDelivery := func(next event.Delivery) {
		next.CaseIDs = nil
		deliveries = append(slices.DeleteFunc(deliveries, func(previous event.Delivery) bool {
			return previous.Receiver == next.Receiver && previous.NotificationID == next.NotificationID &&
				previous.Outcome == next.Outcome && (next.NotificationID != "" || previous.Detail == next.Detail)
		}), next)
	}
	var notificationIDs []string
	err = s.visitDeliveries(ctx, []string{caseID}, func(delivery event.Delivery) {
		if slices.Contains(delivery.CaseIDs, caseID) {
			addDelivery(delivery)
			if delivery.Outcome == event.DeliveryQueued {
				notificationIDs = append(notificationIDs, delivery.NotificationID)
			}
		}
	})
	if err == nil && len(notificationIDs) > 0 {
		err = s.visitDeliveries(ctx, notificationIDs, func(delivery event.Delivery) {
			if delivery.CaseIDs == nil && slices.Contains(notificationIDs, delivery.NotificationID) {
				addDelivery(delivery)
			}
		})
	}
	slices.SortStableFunc(deliveries, func(a, b event.Delivery) int { return a.Time.Compare(b.Time) })
	return deliveries, err
}
