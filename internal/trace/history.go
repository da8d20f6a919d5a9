package trace

import (
	"bytes"
	"context"
	"maps"
	"slices"

	"tallygate/internal/change"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages/frame"
)

// maxBufferedEntries limits the entries that a scan keeps for one key.
const maxBufferedEntries = 10 * maxChangesPerKey

// keyHistory has the evidence that a key's mappedRows are incomplete, in which case a recomputed verdict may be wrong.
type keyHistory struct {
	// isExpired means that Kafka has deleted the start of the key's partition.
	isExpired bool
	// isPartial means that the key has too many entries, or state that a repartition transferred.
	isPartial bool
	// earlierRows belong to sides of earlier revisions, from which a new revision may have inherited them.
	earlierRows []frame.Entry
	// rereadRows were read from the database.
	rereadRows  []frame.Entry
	retractions []bulkRetraction
	// unverifiableRules names the rules under which the key is currently unverifiable.
	unverifiableRules []string
}

// bulkRetraction is a truncation or a re-read, which retracts rows without an entry for each.
type bulkRetraction struct {
	timeMicros int64
	isCovered  func(mappedRow) bool
}

func newTruncation(entry *frame.Entry) bulkRetraction {
	sideID, version, table := entry.ID, entry.Version, change.ParseTableID(slices.Clone(entry.RowID))
	return bulkRetraction{entry.TimeMicros, func(row mappedRow) bool {
		return row.ID == sideID && row.Version.Compare(version) < 0 && table.Contains(row.RowID)
	}}
}

func isSameRow(a, b *frame.Entry) bool { return a.ID == b.ID && bytes.Equal(a.RowID, b.RowID) }

// copyIdentity returns the fields that identify a row version, without aliasing row.
func copyIdentity(row *frame.Entry) frame.Entry {
	return frame.Entry{ID: row.ID, RowID: slices.Clone(row.RowID), Version: row.Version, TimeMicros: row.TimeMicros}
}

func (t *tracer) getHistory(key string) *keyHistory {
	if t.histories[key] == nil {
		t.histories[key] = new(keyHistory)
	}
	return t.histories[key]
}

// addEntry records a truncation, or an entry of the key other than a traced side's row. isSideInPlan means that
// entry.ID is a side of the latest plan.
func (h *keyHistory) addEntry(entry *frame.Entry, isSideInPlan bool) {
	switch {
	case len(h.earlierRows)+len(h.rereadRows)+len(h.retractions) > maxBufferedEntries:
		h.isPartial = true
	case entry.Kind == frame.KindRow && entry.HasFlag(frame.FlagLive) && !isSideInPlan:
		h.earlierRows = append(h.earlierRows, copyIdentity(entry))
	case entry.Kind == frame.KindTruncate:
		h.retractions = append(h.retractions, newTruncation(entry))
	case entry.Kind == frame.KindRereadResponse && entry.GetRereadResponse().IsComplete:
		h.addReread(entry)
	}
}

// addReread records a re-read, which retracts the rule's older rows that the database no longer has.
func (h *keyHistory) addReread(entry *frame.Entry) {
	var rereadRows []frame.Entry
	var row frame.Entry
	response := entry.GetRereadResponse()
	// Decoding fails if Rows is empty, which means that the key has no rows.
	_ = frame.DecodeEntries(response.Rows, &row, func([]byte) { rereadRows = append(rereadRows, copyIdentity(&row)) })
	ruleID, requestTimeMicros := entry.ID, response.RequestTimeMicros
	h.rereadRows = append(h.rereadRows, rereadRows...)
	h.retractions = append(h.retractions, bulkRetraction{entry.TimeMicros, func(row mappedRow) bool {
		return row.side.Rule.ID == ruleID && row.TimeMicros < requestTimeMicros &&
			!slices.ContainsFunc(rereadRows, func(reread frame.Entry) bool { return isSameRow(&reread, &row.Entry) })
	}})
}

// isAnyRetracted reports whether a bulkRetraction covers one of rows that is live, and not superseded, at its time.
func (h *keyHistory) isAnyRetracted(rows []mappedRow) bool {
	for _, r := range h.retractions {
		for _, row := range rows {
			supersedesRow := func(next mappedRow) bool {
				return isSameRow(&next.Entry, &row.Entry) && next.Supersedes(&row.Entry) && next.TimeMicros <= r.timeMicros
			}
			isLive := row.HasFlag(frame.FlagLive) && !row.HasFlag(frame.FlagPurged) && row.TimeMicros <= r.timeMicros
			if isLive && r.isCovered(row) && !slices.ContainsFunc(rows, supersedesRow) {
				return true
			}
		}
	}
	return false
}

// explainMissingRows returns the reason why rows, the key's mappedRows under rule, may be incomplete; or "".
func (h *keyHistory) explainMissingRows(rule *plan.Rule, rows []mappedRow) string {
	isInherited := func(earlier frame.Entry) bool {
		return earlier.ID < rule.ID && !slices.ContainsFunc(rows, func(row mappedRow) bool {
			return bytes.Equal(row.RowID, earlier.RowID) && row.Version == earlier.Version && row.TimeMicros == earlier.TimeMicros
		})
	}
	isOnlyReread := func(reread frame.Entry) bool {
		return slices.ContainsFunc(rule.Sides, func(side *plan.Side) bool { return side.ID == reread.ID }) &&
			!slices.ContainsFunc(rows, func(row mappedRow) bool { return isSameRow(&row.Entry, &reread) })
	}
	switch {
	case slices.Contains(h.unverifiableRules, rule.Name):
		return "it is unverifiable"
	case h.isExpired:
		return "Kafka has deleted the start of the mapped topic, which may have had older rows of it"
	case slices.ContainsFunc(h.earlierRows, isInherited):
		return "the rule may have inherited older rows from an earlier revision"
	case h.isAnyRetracted(rows):
		return "a truncation, a snapshot or a re-read retracted some of its rows"
	case slices.ContainsFunc(h.rereadRows, isOnlyReread):
		return "some of its rows were read from the database"
	}
	return ""
}

// readUnverifiableKeys adds an event for each traced rule under which a traced key is currently unverifiable.
func (t *tracer) readUnverifiableKeys(ctx context.Context) error {
	byRecordKey := map[string]*event.UnverifiableKey{}
	for _, rule := range t.plan.Rules {
		for key := range t.keys {
			if t.isTraced(rule) {
				latest := &event.UnverifiableKey{Rule: rule.Name, Key: key, Cleared: true}
				byRecordKey[string(latest.GetPartitionKey())] = latest
			}
		}
	}
	err := t.client.ScanTopic(ctx, t.plan.Topics.Unverifiable.Name, func(_ kafka.Partition, record *kafka.Record) error {
		latest := byRecordKey[string(record.Key)]
		if latest == nil {
			return nil
		}
		latest.Cleared = record.Value == nil
		if latest.Cleared {
			return nil
		}
		return event.Unmarshal("an unverifiable key", record.Value, latest)
	})
	for _, recordKey := range slices.Sorted(maps.Keys(byRecordKey)) {
		if latest := byRecordKey[recordKey]; !latest.Cleared {
			history := t.getHistory(latest.Key)
			history.unverifiableRules = append(history.unverifiableRules, latest.Rule)
			t.addEvent(Event{
				Time: latest.Time.UTC(), Stage: "match", Kind: "unverifiable", Rule: latest.Rule, Key: latest.Key,
				Text: "the key is unverifiable: " + latest.Cause,
			})
		}
	}
	return err
}
