// Package quarantine lists and redrives the records that the gate has quarantined.
//
// The gate writes to the quarantine topic before it forwards a batch, so that topic also has copies from retries,
// aborted transactions and batches that the broker rejected. A record is therefore redriven once for each committed
// marker that references it in the original topic.
package quarantine

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/topics"
	"tallygate/internal/violation"
	"tallygate/proxy/validate"
)

// State determines whether a record can be redriven.
type State string

const (
	// Held means that the producer's write was committed, and the record has not been redriven.
	Held State = "held"
	// Redriven means that the record was produced to its original topic.
	Redriven State = "redriven"
	// Unconfirmed means that the topic has no committed marker for the record.
	Unconfirmed State = "unconfirmed"
	// Expired means that retention has deleted the offset range that would contain the marker.
	Expired State = "expired"
)

// maxClockSkew is how far a broker's clock may lag the gate's.
const maxClockSkew = time.Hour

// Record is one write of an invalid record by a producer.
type Record struct {
	violation.Entry
	// ID combines Entry.ID with the marker's partition and offset, because a producer can send a record twice.
	ID    string    `json:"id"`
	State State     `json:"state"`
	Time  time.Time `json:"time"`
	// Offset is the marker's offset, or -1 if there is no marker.
	Offset int64 `json:"offset"`
	// QuarantineOffset is the offset of the original record in the quarantine topic.
	QuarantineOffset int64 `json:"kept_at"`

	original kafka.Record
}

// IsRedrivable reports whether the record is, or may be, missing from its topic.
func (r *Record) IsRedrivable() bool { return r.State == Held || r.State == Expired }

func (r *Record) getPartition() kafka.Partition {
	return kafka.Partition{Topic: r.Topic, Index: r.Partition}
}

// entryKey identifies a quarantine entry in one partition of its original topic.
type entryKey struct {
	kafka.Partition
	entryID string
}

// markerJoin joins the quarantine topic with the markers in the original topics.
type markerJoin struct {
	entries map[entryKey]Record
	// scanStartTimes has a lower bound on the timestamps of each partition's markers.
	scanStartTimes        map[kafka.Partition]time.Time
	earliestRetainedTimes map[kafka.Partition]time.Time
	records               []Record
	redrivenIDs           map[string]bool
}

// ListRecords returns the records that were quarantined at or after since and that filter accepts, oldest first. It
// scans each of their partitions from the time of its oldest such record.
func ListRecords(
	ctx context.Context, client *topics.Client, since time.Time, filter func(*violation.Entry) bool,
) ([]Record, error) {
	j := markerJoin{
		entries: map[entryKey]Record{}, redrivenIDs: map[string]bool{},
		scanStartTimes: map[kafka.Partition]time.Time{}, earliestRetainedTimes: map[kafka.Partition]time.Time{},
	}
	err := client.ScanTopicSince(ctx, client.Topics.Quarantine.Name, since,
		func(partition kafka.Partition, r *kafka.Record) error {
			if err := j.addQuarantineRecord(r, filter); err != nil {
				return fmt.Errorf("%s at offset %d: %w", partition, r.Offset, err)
			}
			return nil
		})
	if err != nil {
		return nil, err
	}
	confirmed := map[entryKey]bool{}
	for partition, startTime := range j.scanStartTimes {
		err := client.ScanPartitionSince(ctx, partition, startTime, func(r *kafka.Record) error {
			j.recordRedrive(r)
			key := entryKey{partition, string(violation.GetHeader(r, violation.MarkerHeader))}
			if record, ok := j.entries[key]; ok {
				record.ID, record.Offset = fmt.Sprintf("%s-%d-%d", key.entryID, partition.Index, r.Offset), r.Offset
				j.records, confirmed[key] = append(j.records, record), true
			}
			return nil
		})
		if err == nil {
			j.earliestRetainedTimes[partition], err = client.GetEarliestRetainedTime(ctx, partition)
		}
		if err != nil {
			return nil, err
		}
	}
	maps.DeleteFunc(j.entries, func(key entryKey, _ Record) bool { return confirmed[key] })
	return j.listRecords(), nil
}

func (j *markerJoin) addQuarantineRecord(r *kafka.Record, filter func(*violation.Entry) bool) error {
	if len(r.Headers) == 1 && j.recordRedrive(r) {
		return nil
	}
	entry, original, err := violation.DecodeEntry(r)
	if err != nil || !filter(&entry) {
		return err
	}
	record := Record{
		Entry: entry, State: Held, Time: time.UnixMilli(r.TimeMillis).UTC(), Offset: -1, QuarantineOffset: r.Offset,
		original: original,
	}
	partition := record.getPartition()
	if entry.HasNoMarker {
		record.ID = fmt.Sprintf("%s-q%d", entry.ID, r.Offset)
		j.records = append(j.records, record)
	} else {
		j.entries[entryKey{partition, entry.ID}] = record
	}
	// A marker has the original record's timestamp, or the broker's on a LogAppendTime topic.
	startTime := time.UnixMilli(min(entry.RecordTimeMillis, r.TimeMillis-maxClockSkew.Milliseconds()))
	if earlier, ok := j.scanStartTimes[partition]; !ok || startTime.Before(earlier) {
		j.scanStartTimes[partition] = startTime
	}
	return nil
}

func (j *markerJoin) recordRedrive(r *kafka.Record) bool {
	id := violation.GetHeader(r, violation.RedrivenHeader)
	if id != nil {
		entryID, _, _ := strings.Cut(string(id), "-")
		j.redrivenIDs[string(id)], j.redrivenIDs[entryID] = true, true
	}
	return id != nil
}

// listRecords adds the entries that have no marker, sets each State, and sorts the records.
func (j *markerJoin) listRecords() []Record {
	for key, record := range j.entries {
		record.ID, record.State = record.Entry.ID, Unconfirmed
		markerTime := time.UnixMilli(min(record.RecordTimeMillis, record.Time.UnixMilli()))
		if !markerTime.After(j.earliestRetainedTimes[key.Partition]) {
			record.State = Expired
		}
		j.records = append(j.records, record)
	}
	for i := range j.records {
		if j.redrivenIDs[j.records[i].ID] {
			j.records[i].State = Redriven
		}
	}
	slices.SortFunc(j.records, func(a, b Record) int {
		return cmp.Or(cmp.Compare(a.QuarantineOffset, b.QuarantineOffset), cmp.Compare(a.Offset, b.Offset))
	})
	return j.records
}

// Revalidate checks the record against rules, sets Failures, and reports whether it is valid.
func (r *Record) Revalidate(rules *validate.Rules) bool {
	r.Failures = nil
	if topic := rules.FindTopic(r.Topic); topic != nil {
		var checker validate.Checker
		_, findings := checker.CheckRecord(topic, r.Topic, &r.original)
		r.Failures = checker.ListFailures(findings)
	}
	return len(r.Failures) == 0
}

// RedriveRecords produces each redrivable record to its original partition, and sets its State. The new record has the
// current timestamp, and its ID in violation.RedrivenHeader.
//
// ListRecords detects an interrupted redrive by that header. A receipt in the quarantine topic records the redrive
// after retention or compaction has deleted the new record.
func RedriveRecords(ctx context.Context, client *topics.Client, records []Record) error {
	originals, receipts := kafka.Outbox{}, kafka.Outbox{}
	for i := range records {
		r := &records[i]
		if !r.IsRedrivable() {
			continue
		}
		header := recordbatch.Header{Key: violation.RedrivenHeader, Value: []byte(r.ID)}
		originals.Add(r.getPartition(), kafka.Record{
			Key: r.original.Key, Value: r.original.Value, Headers: append(slices.Clone(r.original.Headers), header),
		})
		receipts.Add(client.Topics.Quarantine.Partition(0), kafka.Record{Headers: []recordbatch.Header{header}})
		r.State = Redriven
	}
	if err := client.Produce(ctx, originals); err != nil {
		return err
	}
	return client.Produce(ctx, receipts)
}
