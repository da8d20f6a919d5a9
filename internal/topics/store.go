package topics

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/varint"
)

const entryFormatVersion = 1

// entryEnvelope is the value of each record of a key-value topic. Its key has the form "kind/name".
type entryEnvelope struct {
	Version int             `json:"v"`
	Value   json.RawMessage `json:"value"`
}

// PutStatus adds a record to outbox that sets key in the status topic. A nil value deletes the key.
func (c Catalog) PutStatus(outbox kafka.Outbox, key string, value any) error {
	return putEntry(outbox, c.Status, key, value)
}

func putEntry(outbox kafka.Outbox, topic kafka.Topic, key string, value any) error {
	record := kafka.Record{Key: []byte(key)}
	if value != nil {
		encoded, err := json.Marshal(value)
		if err != nil {
			return err
		}
		record.Value, _ = json.Marshal(entryEnvelope{entryFormatVersion, encoded})
	}
	outbox.Add(topic.Partition(0), record)
	return nil
}

// Store has the latest value of each key of a compacted topic. It is for one goroutine.
type Store struct {
	client  *Client
	topic   kafka.Topic
	cursor  Cursor
	entries map[string]kafka.Record
}

// NewStatusStore returns a store of the status topic. It is empty until its first Refresh.
func (c *Client) NewStatusStore() *Store { return c.newStore(c.Topics.Status) }

func (c *Client) newStore(topic kafka.Topic) *Store {
	return &Store{client: c, topic: topic, cursor: Cursor{}, entries: map[string]kafka.Record{}}
}

// Refresh applies the records written since the last call. If the topic was truncated, it rereads the topic.
func (s *Store) Refresh(ctx context.Context) error {
	err := s.client.CatchUp(ctx, s.topic, time.Time{}, s.cursor, s.applyRecord)
	if errors.Is(err, ErrTruncated) || errors.Is(err, kafka.ErrOutOfRange) {
		clear(s.cursor)
		return s.client.CatchUp(ctx, s.topic, time.Time{}, s.cursor, s.applyRecord)
	}
	return err
}

func (s *Store) applyRecord(_ kafka.Partition, record *kafka.Record) error {
	if record.Value == nil {
		delete(s.entries, string(record.Key))
	} else {
		s.entries[string(record.Key)] = kafka.Record{TimeMillis: record.TimeMillis, Value: slices.Clone(record.Value)}
	}
	return nil
}

// Entry is a decoded value of a Store, with the timestamp of its record.
type Entry[T any] struct {
	Value T
	Time  time.Time
}

// DecodeEntries returns the entries of store whose keys start with prefix, by the remainder of their keys.
func DecodeEntries[T any](store *Store, prefix string) (map[string]Entry[T], error) {
	entries := map[string]Entry[T]{}
	for key, record := range store.entries {
		name, hasPrefix := strings.CutPrefix(key, prefix)
		if !hasPrefix {
			continue
		}
		var envelope entryEnvelope
		entry := Entry[T]{Time: time.UnixMilli(record.TimeMillis)}
		err := json.Unmarshal(record.Value, &envelope)
		if err == nil {
			err = varint.CheckVersion("the record", envelope.Version, entryFormatVersion)
		}
		if err == nil {
			err = json.Unmarshal(envelope.Value, &entry.Value)
		}
		if err != nil {
			return nil, fmt.Errorf("decode key %q of %s: %w", key, store.topic.Name, err)
		}
		entries[name] = entry
	}
	return entries, nil
}

// Kafka deletes a group's offsets when the group has been empty for offsets.retention.minutes, and when their
// topic is deleted. The offsets topic is a Store that backs them up, under these key prefixes.
const (
	commitPrefix  = "commit/"
	lineagePrefix = "lineage/"
	startPrefix   = "start/"
)

// SavedCommit is the backup of a group's commit for one partition.
type SavedCommit struct {
	Offset   int64             `json:"offset"`
	Metadata string            `json:"note,omitempty"`
	Log      kafka.LogIdentity `json:"log"`
}

// TopicStart has the partition count that a user's topic had when it was first read from Time on.
type TopicStart struct {
	Time           time.Time `json:"time"`
	PartitionCount int       `json:"partition_count"`
}

// Backup is the contents of the offsets topic.
type Backup struct {
	// Commits are those of one group. They and Lineages are keyed by Partition.String.
	Commits  map[string]Entry[SavedCommit]
	Lineages map[string]Entry[Lineage]
	// Starts is keyed by topic name.
	Starts map[string]Entry[TopicStart]
}

// ReadBackup reads the offsets topic from its start.
func (c *Client) ReadBackup(ctx context.Context, group string) (*Backup, error) {
	store := c.newStore(c.Topics.Offsets)
	if err := store.Refresh(ctx); err != nil {
		return nil, err
	}
	commits, commitsErr := DecodeEntries[SavedCommit](store, commitPrefix+group+"/")
	lineages, lineagesErr := DecodeEntries[Lineage](store, lineagePrefix)
	starts, startsErr := DecodeEntries[TopicStart](store, startPrefix)
	return &Backup{commits, lineages, starts}, errors.Join(commitsErr, lineagesErr, startsErr)
}

// PutCommit adds a record to outbox that sets an entry of Backup.Commits.
func (c Catalog) PutCommit(outbox kafka.Outbox, group string, partition kafka.Partition, commit SavedCommit) {
	_ = putEntry(outbox, c.Offsets, commitPrefix+group+"/"+partition.String(), commit) // Every field is encodable.
}

// PutLineage adds a record to outbox that sets an entry of Backup.Lineages.
func (c Catalog) PutLineage(outbox kafka.Outbox, partition kafka.Partition, lineage *Lineage) {
	_ = putEntry(outbox, c.Offsets, lineagePrefix+partition.String(), lineage) // Every field is encodable.
}

// PutTopicStart adds a record to outbox that sets an entry of Backup.Starts.
func (c Catalog) PutTopicStart(outbox kafka.Outbox, topicName string, start TopicStart) error {
	return putEntry(outbox, c.Offsets, startPrefix+topicName, start)
}
