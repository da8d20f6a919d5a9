package event

import (
	"math"
	"strconv"
	"time"

	"tallygate/internal/topics"
)

// MatchStatusPrefix, followed by a partition index, is the key of a MatchStatus in the status topic.
const MatchStatusPrefix = "match/"

// MatchStatus is the progress of one partition of the match stage. It is published when a watermark advances.
// Watermarks are in Unix microseconds, and 0 before the first update.
type MatchStatus struct {
	// SourceWatermarks has an entry for each source that a rule reads.
	SourceWatermarks map[string]int64 `json:"sources"`
	// RuleWatermarks can lag SourceWatermarks while a change waits for the retry of a lookup.
	RuleWatermarks map[string]int64 `json:"rules"`
	// UnverifiableCounts has the number of unverifiable keys of each rule.
	UnverifiableCounts map[string]int64 `json:"unverifiable,omitempty"`
	// BackfilledRevisionIDs lists the rule revisions whose backfill is complete, so that they can be activated.
	BackfilledRevisionIDs []uint32 `json:"built,omitempty"`
	// VerdictCounts has the windows that are still open.
	VerdictCounts []VerdictCounts `json:"tallies,omitempty"`
}

// GetMinWatermark returns the minimum of one watermark over all partitions, or 0 if a partition has not published it.
// statuses is keyed by partition index.
func GetMinWatermark(
	statuses map[string]topics.Entry[MatchStatus], partitionCount int, selectWatermark func(MatchStatus) int64,
) int64 {
	minMicros := int64(math.MaxInt64)
	for i := range partitionCount {
		minMicros = min(minMicros, selectWatermark(statuses[strconv.Itoa(i)].Value))
	}
	return minMicros
}

// VerdictCounts is a record of the tallies topic: the number of verdicts of one rule in one match partition and one
// one-minute event-time window. Of several records for the same window, the one with the highest CheckedCount applies.
type VerdictCounts struct {
	Header
	Rule string `json:"rule"`
	// RevisionID, Epoch and Partition identify the writer. The counts of different writers are summed.
	RevisionID uint32    `json:"edition"`
	Epoch      int64     `json:"epoch"`
	Partition  int32     `json:"partition"`
	Minute     time.Time `json:"minute"`
	// CheckedCount is the number of keys with a verdict. MatchedCount is the number that passed within the grace period.
	CheckedCount int64 `json:"checked"`
	MatchedCount int64 `json:"matched"`
}

func (c VerdictCounts) Encode() []byte { return Marshal(&c) }

// UnverifiableKey is a record of the compacted unverifiable topic: a key that has no verdict because some of its rows
// are missing.
type UnverifiableKey struct {
	Header
	Rule string `json:"rule"`
	Key  string `json:"key"`
	Team string `json:"team"`
	// Cause describes why the rows are missing. It has few distinct values for one rule.
	Cause string `json:"cause,omitempty"`
	// Time is an event time, so a duplicate record has the same value.
	Time time.Time `json:"time"`
	// Cleared is set if the key has a verdict again, or was removed from the rule's state.
	Cleared bool `json:"cleared,omitempty"`
	// Shadow is set for a shadow rule, whose keys cause no notification.
	Shadow bool `json:"shadow,omitempty"`
}

// GetPartitionKey returns the Kafka record key, which all records of one rule and key share.
func (u *UnverifiableKey) GetPartitionKey() []byte { return []byte(u.Rule + "/" + u.Key) }
