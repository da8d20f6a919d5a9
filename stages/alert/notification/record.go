// Package notification defines the records of the alert role's internal topics, notices and deliveries, and formats
// the text of a message.
package notification

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strings"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/stages/alert/receiver"
)

// GroupKey identifies a notification group: the messages to one receiver about one subject. A GroupKey with an empty
// Receiver identifies a rule's breaker.
type GroupKey struct {
	Receiver string `json:"receiver,omitempty"`
	receiver.Subject
}

func NewBreakerKey(rule string) GroupKey { return GroupKey{Kind: receiver.KindBreaker, Rule: rule} }

// Encode returns the form of the key that is used in the state store and in message IDs.
func (k GroupKey) Encode() string {
	// No subject has both a Source and a FailedReceiver, so the stored format has one component for both.
	components := []string{k.Receiver, k.Kind, k.Team, k.Rule, k.Topic, k.Field, k.Source + k.FailedReceiver, ""}
	return strings.Join(components, "\x00")
}

// Record is a record of the notices topic, the input of the group stage. At most one of the fields from Alert on is
// set. The zero value is a tick, whose Kafka timestamp fires the timers that are due.
type Record struct {
	event.Header
	Key    GroupKey `json:"to,omitzero"`
	Policy Policy   `json:"policy,omitzero"`
	// IsBroadcast applies the record to every existing group of Key.Subject, and to the breaker of Key.Rule.
	IsBroadcast bool `json:"everyone,omitempty"`

	Alert   *Alert         `json:"event,omitempty"`
	Action  *event.Action  `json:"action,omitempty"`
	Silence *event.Silence `json:"silence,omitempty"`
	// AckedMessageID acknowledges a message that was delivered, skipped or dead-lettered.
	AckedMessageID string `json:"settled,omitempty"`
	// TransferredCaseID identifies a case that was reassigned to Key.Team.
	TransferredCaseID string   `json:"transferred_case,omitempty"`
	Redrive           *Redrive `json:"redriven,omitempty"`
}

// Redrive requests another delivery of a dead-lettered message.
type Redrive struct {
	Message receiver.Message `json:"message"`
	// AbandonedMillis distinguishes successive dead letters of the same message.
	AbandonedMillis int64 `json:"given_up"`
}

// FingerprintBytes is the size of one element of Alert.Fingerprints.
const FingerprintBytes = 8

// Alert is one occurrence to notify, such as an opened case. A message aggregates alerts of one Type.
type Alert struct {
	// Type is the receiver.Message.Type.
	Type string `json:"type"`
	// ID is the deduplication key. It is empty for stalls and recoveries, which the monitor repeats periodically.
	ID          string         `json:"id,omitempty"`
	Revision    int64          `json:"revision,omitempty"`
	ReopenCount int64          `json:"reopen_count,omitempty"`
	Count       int64          `json:"count"`
	Amount      decimal.Number `json:"amount"`
	Key         string         `json:"key,omitempty"`
	Owner       string         `json:"owner,omitempty"`
	// Line is a one-line description; see FormatLine.
	Line string `json:"line,omitempty"`
	// Sample is the input record. It is set only if Policy.IncludesSamples is.
	Sample json.RawMessage `json:"sample,omitempty"`
	// Fingerprints concatenates the deduplication keys of unverifiable keys.
	Fingerprints []byte `json:"fingerprints,omitempty"`
	// IsBreakerExempt is set for a preexisting case, which a breaker does not count.
	IsBreakerExempt bool `json:"old,omitempty"`
}

// IsReopened selects the record's format version; see event.Marshal.
func (r Record) IsReopened() bool { return r.Alert != nil && r.Alert.ReopenCount > 0 }

func (r Record) Encode() kafka.Record { return kafka.Record{Value: event.Marshal(&r)} }

// AddTo adds the record to outbox. Records are partitioned by receiver, so one task enforces a receiver's rate limit.
// Records for a breaker are partitioned by rule.
func (r Record) AddTo(outbox kafka.Outbox, topic kafka.Topic) {
	partitionKey := []byte(cmp.Or(r.Key.Receiver, r.Key.Rule))
	outbox.Add(topic.Partition(kafka.PartitionForKey(partitionKey, topic.PartitionCount)), r.Encode())
}

// Broadcast adds the record to outbox for every partition of topic.
func (r Record) Broadcast(outbox kafka.Outbox, topic kafka.Topic) {
	encoded := r.Encode()
	for i := range topic.PartitionCount {
		outbox.Add(topic.Partition(i), encoded)
	}
}

// DeliveryRequest is a record of the deliveries topic and of its delay topics.
type DeliveryRequest struct {
	event.Header
	Receiver string           `json:"receiver"`
	Message  receiver.Message `json:"message"`
	// Sequence increases within a partition. It is deterministic, so a duplicate has the same value.
	Sequence int64 `json:"serial"`
	// CreatedMillis is the timestamp of the notices record that produced the request.
	CreatedMillis int64 `json:"made"`
	// IsRefresh is set if the message is resent only to keep an Alertmanager alert firing.
	IsRefresh    bool `json:"refresh,omitempty"`
	AttemptCount int  `json:"attempts,omitempty"`
}

func (d *DeliveryRequest) GetGroupKey() GroupKey { return GroupKey{d.Receiver, d.Message.Subject} }

// HashID returns a deterministic ID of components. IDs are stored, so the encoding must not change.
func HashID(components ...any) string {
	return fmt.Sprintf("%016x", xxhash.Sum64(fmt.Appendln(nil, components...)))
}

// Policy is the configuration of a notification group. Each record carries it, so that restoring the group stage's
// state is deterministic after a configuration change.
type Policy struct {
	// GroupInterval is the minimum time between two messages of one type.
	GroupInterval  time.Duration `json:"every,omitempty"`
	RemindInterval time.Duration `json:"remind,omitempty"`
	// RefreshInterval is the period at which the last message is resent while the subject is firing.
	RefreshInterval time.Duration `json:"refresh,omitempty"`
	// MinFiringDuration delays the message that resolves the subject.
	MinFiringDuration time.Duration `json:"linger,omitempty"`
	// IncludesSamples is set if messages have Alert.Sample as well as Alert.Line.
	IncludesSamples bool `json:"whole,omitempty"`
	// MaxPendingMessages limits the messages that are queued so that every alert has a sample. Beyond it, alerts are
	// only counted.
	MaxPendingMessages int `json:"backlog,omitempty"`
	// Breaker and Team are set, and no other field is, in a record for a breaker.
	Breaker *config.Breaker `json:"breaker,omitempty"`
	Team    string          `json:"team,omitempty"`
}

func NewPolicy(settings *config.Receiver) Policy {
	// maxDrainTime limits the time to send all pending messages at the receiver's rate limit.
	const maxPendingMessages, maxDrainTime = 32, 10 * time.Second
	policy := Policy{
		GroupInterval: settings.GroupInterval.Duration, RemindInterval: settings.RemindInterval.Duration,
		IncludesSamples: settings.Webhook != nil,
	}
	if policy.IncludesSamples && policy.GroupInterval == 0 {
		policy.MaxPendingMessages = min(maxPendingMessages, int(maxDrainTime/settings.Limit.MinInterval))
	}
	if settings.Alertmanager != nil {
		policy.RefreshInterval, policy.MinFiringDuration = receiver.RefreshInterval, receiver.MinFiringDuration
	}
	return policy
}
