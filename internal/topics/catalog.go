// Package topics has the catalog of Tallygate's own Kafka topics, and the key-value stores and materialized views
// that are built on them.
package topics

import (
	"fmt"
	"strings"
	"time"

	"tallygate/internal/kafka"
)

const week = 7 * 24 * time.Hour

// Catalog has the name, size and retention of each of Tallygate's own topics.
type Catalog struct {
	// Prefix starts the name of each topic and consumer group.
	Prefix string

	// Changes, Filtered, Mapped, Rereads and Cases connect the stages.
	Changes, Filtered, Mapped, Rereads, Cases kafka.Topic
	// Violations, Notifications and Deliveries are the inputs of the alert stages.
	Violations, Notifications, Deliveries kafka.Topic
	// GateCounts and Quarantine are written by the gate.
	GateCounts, Quarantine kafka.Topic
	// VerdictCounts has the match stage's verdict counts, and History the outcome of each notification.
	VerdictCounts, History kafka.Topic
	// Actions has users' actions on cases, and Breakers each trip and reset.
	Actions, Silences, Breakers kafka.Topic
	// Unverifiable has the keys that have no verdict because rows are missing.
	Unverifiable kafka.Topic
	// Status is a key-value store. Besides progress reports it has durable state, which is stored nowhere else:
	// capture checkpoints, the import registry and source controls.
	Status kafka.Topic
	// Offsets is a key-value store with a backup of the consumer groups' commits.
	Offsets kafka.Topic
	// Plans has each published topology, and each step of its rollout.
	Plans kafka.Topic
}

// Layout is the part of a topology that determines a Catalog.
type Layout struct {
	Prefix string
	// Each partition count is that of a stage's input.
	FilterPartitions, MapPartitions, MatchPartitions, AlertPartitions int
	// Retention applies to the topics between the stages.
	Retention time.Duration
}

// NewCatalog returns the topics of layout, as they are before any repartitioning.
func NewCatalog(layout Layout) Catalog {
	prefix := layout.Prefix + "."
	newTopic := func(name string, partitionCount int, retention time.Duration) kafka.Topic {
		return kafka.Topic{Name: prefix + name, PartitionCount: partitionCount, Retention: retention}
	}
	newStatefulInput := func(name string, partitionCount int) kafka.Topic {
		return kafka.Topic{Name: prefix + name, PartitionCount: partitionCount, Retention: layout.Retention, Trimmed: true}
	}
	return Catalog{
		Prefix:        prefix,
		Changes:       newTopic("changes", layout.FilterPartitions, layout.Retention),
		Filtered:      newStatefulInput("filtered", layout.MapPartitions),
		Mapped:        newStatefulInput("mapped", layout.MatchPartitions),
		Rereads:       newTopic("rereads", 1, layout.Retention),
		Cases:         newTopic("cases", layout.AlertPartitions, kafka.Forever),
		Violations:    newTopic("violations", layout.AlertPartitions, week),
		Notifications: newStatefulInput("notices", layout.AlertPartitions),
		Deliveries:    newTopic("deliveries", layout.AlertPartitions, week),
		GateCounts:    newTopic("counts", 1, 13*week),
		Quarantine:    newTopic("quarantine", 1, kafka.Forever),
		VerdictCounts: newTopic("tallies", 1, 13*week),
		History:       newTopic("history", layout.AlertPartitions, layout.Retention),
		Actions:       newTopic("actions", 1, kafka.Forever),
		Silences:      newTopic("silences", 1, kafka.Forever),
		Breakers:      newTopic("breakers", 1, kafka.Forever),
		Plans:         newTopic("plans", 1, kafka.Forever),
		Unverifiable:  kafka.Topic{Name: prefix + "unverifiable", PartitionCount: 1, Compacted: true},
		Offsets:       kafka.Topic{Name: prefix + "offsets", PartitionCount: 1, Compacted: true},
		Status:        kafka.Topic{Name: prefix + "status", PartitionCount: 1, Compacted: true},
	}
}

// Contains reports whether topicName is one of Tallygate's own topics.
func (c Catalog) Contains(topicName string) bool { return strings.HasPrefix(topicName, c.Prefix) }

func (c Catalog) GetDeadLetterTopic(stage string) kafka.Topic {
	return kafka.Topic{Name: c.Prefix + stage + ".dead-letters", PartitionCount: 1, Retention: kafka.Forever}
}

// GetCheckpointTopic returns the topic where the stage that consumes input stores checkpoints of its state.
func GetCheckpointTopic(input kafka.Topic) kafka.Topic {
	return kafka.Topic{Name: input.Name + ".checkpoints", PartitionCount: input.PartitionCount, Trimmed: true}
}

// GetDelayTopic returns the topic where records of input wait for retry number tier+1.
func GetDelayTopic(input kafka.Topic, tier int) kafka.Topic {
	name := fmt.Sprintf("%s.delay-%d", input.Name, tier+1)
	return kafka.Topic{Name: name, PartitionCount: input.PartitionCount, Retention: input.Retention}
}

// Client is a Kafka client with the catalog of one installation. It is safe for concurrent use.
type Client struct {
	*kafka.Client
	Topics Catalog
}

// WithTopics returns a client that shares c's connections and uses catalog, such as that of a plan.
func (c *Client) WithTopics(catalog Catalog) *Client { return &Client{c.Client, catalog} }
