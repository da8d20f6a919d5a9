// Package stages is the stream-processing runtime: it runs stages over Kafka partitions.
//
// A Processor is a function from its state and a batch of records to state writes and output records. It reads no
// wall clock, and does I/O only through the dependencies that it was constructed with. A Task applies a Processor to
// one partition. The Runner joins the consumer group, and fetches and produces for its tasks.
//
// Each step commits in this order:
//
//  1. Kafka acknowledges the outputs, retries and dead letters.
//  2. The state writes and the input offset are applied to the local store in one batch.
//  3. The offset is committed to the consumer group, and then copied to the offsets topic.
//
// Output is therefore at-least-once. The outputs of all records before the committed offset are durable, so state is
// restored by reprocessing those records and discarding their outputs.
package stages

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
)

// Stage describes one consumer group and its processor, at one plan generation.
type Stage struct {
	// Name determines the dead-letter topic. Name and Suffix together determine the group and the state directory,
	// so that two instances of a stage can run concurrently, as they do during a repartition.
	Name, Suffix string
	// DeadLetterStage, if set, is the name of another stage whose dead-letter topic this one shares.
	DeadLetterStage string
	// Generation is that of the plan from which the stage was built. It is committed with each offset.
	Generation int64
	// OutputGeneration is the first generation that wrote to the current output topic.
	OutputGeneration int64
	Control          Control

	// Inputs and Outputs are internal topics, which the runner creates.
	Inputs, Outputs []kafka.Topic
	// ExternalTopics maps each user-owned input topic to its start time. A zero time selects the earliest offset.
	ExternalTopics map[string]time.Time
	// AddedTopics are the ExternalTopics that are new in this generation. An offset that an earlier generation
	// committed for one of them is only a lower bound.
	AddedTopics []string
	// OffsetRanges are the input of a bounded stage, which has neither Inputs nor ExternalTopics.
	OffsetRanges []OffsetRange

	// Stateful gives each task a shard, whose contents must be a function of its partition's records alone.
	Stateful bool
	// StandbyCount is the number of standby replicas of each shard.
	StandbyCount int
	// RetryDelays has the delay before each retry. Each entry has its own delay topic.
	RetryDelays []time.Duration
	// PollTimeout is the interval between steps while no record arrives. The default is 250 ms.
	PollTimeout time.Duration
	// MaxBatchRecords, if set, limits a batch's input records, and its retries from each delay topic.
	MaxBatchRecords int
	// FramedInput means that each input record is a frame of many entries, and that Control.Rate counts entries.
	FramedInput bool
	// ReusesInputBuffers allows the runner to overwrite a batch's records after its step.
	ReusesInputBuffers bool
	// BlocksOnIO means that a step may call an external system. The runner then runs all tasks concurrently, and
	// commits offsets after each step so that a crash repeats few calls.
	BlocksOnIO bool

	// NewProcessor is called for each assigned partition, and again when its incarnation changes.
	NewProcessor func(TaskContext) (Processor, error)
	// GetRedrivePartition, if set, returns the current destination of a dead letter's input, whose original topic
	// a repartition may have replaced.
	GetRedrivePartition func(value []byte) kafka.Partition

	// retiredTierCount is the number of delay topics beyond RetryDelays that an earlier generation created.
	retiredTierCount int
}

// Control has an operator's flow-control settings for a stage.
type Control struct {
	Paused bool `json:"paused,omitempty"`
	// Rate, if set, is the maximum number of inputs per second in each process.
	Rate int `json:"rate,omitempty"`
}

// OffsetRange is the offsets [From, Until) of a partition.
type OffsetRange struct {
	kafka.Partition
	From  int64 `json:"from"`
	Until int64 `json:"until"`
	// CommitMetadata is what the partition's unbounded consumer committed with offset Until. It has the lineage
	// that assigns each record its incarnation.
	CommitMetadata string `json:"commit_note,omitempty"`
}

func FindByName(all []*Stage, name string) *Stage {
	if i := slices.IndexFunc(all, func(s *Stage) bool { return s.Name == name }); i >= 0 {
		return all[i]
	}
	return nil
}

// ID is unique among the stages of a plan.
func (s *Stage) ID() string { return s.Name + s.Suffix }

// getBatchLimit returns the maximum record count of a batch. It is small under a rate limit, to avoid bursts.
func (s *Stage) getBatchLimit() int {
	limit := cmp.Or(s.MaxBatchRecords, math.MaxInt)
	switch {
	case s.Control.Rate <= 0:
		return limit
	case s.FramedInput:
		return 1
	}
	return min(limit, 1+s.Control.Rate/100)
}

func (s *Stage) GetGroupID(catalog topics.Catalog) string { return catalog.Prefix + s.ID() }

func (s *Stage) getDeadLetterStage() string { return cmp.Or(s.DeadLetterStage, s.Name) }

// ListInputTopics returns the topics whose partitions are assigned to the group's members.
func (s *Stage) ListInputTopics() []string {
	names := slices.Sorted(maps.Keys(s.ExternalTopics))
	for _, input := range s.Inputs {
		names = append(names, input.Name)
	}
	for _, offsetRange := range s.OffsetRanges {
		names = append(names, offsetRange.Topic)
	}
	return slices.Compact(names)
}

func (s *Stage) listSubscribedTopics() []string {
	return append(s.ListInputTopics(), s.ListDelayTopics()...)
}

// hasSameAssignment reports whether an assignment that was computed for other is valid for s too.
func (s *Stage) hasSameAssignment(other *Stage) bool {
	return s.StandbyCount == other.StandbyCount &&
		slices.Equal(s.listSubscribedTopics(), other.listSubscribedTopics()) &&
		slices.Equal(s.ListStaticPartitions(), other.ListStaticPartitions())
}

// ListStaticPartitions returns the partitions of Inputs and OffsetRanges. It does not use broker metadata, because
// no stage produces to a partition that an operator has added to an internal topic.
func (s *Stage) ListStaticPartitions() (partitions []kafka.Partition) {
	for _, input := range s.Inputs {
		for i := range input.PartitionCount {
			partitions = append(partitions, input.Partition(i))
		}
	}
	for _, offsetRange := range s.OffsetRanges {
		partitions = append(partitions, offsetRange.Partition)
	}
	return partitions
}

// ListInputPartitions returns the static partitions and the current partitions of ExternalTopics. Each has one task.
func (s *Stage) ListInputPartitions(ctx context.Context, client *topics.Client) ([]kafka.Partition, error) {
	external, err := client.ListPartitions(ctx, slices.Sorted(maps.Keys(s.ExternalTopics))...)
	return append(s.ListStaticPartitions(), external...), err
}

func (s *Stage) findOffsetRange(partition kafka.Partition) *OffsetRange {
	if i := slices.IndexFunc(s.OffsetRanges, func(r OffsetRange) bool { return r.Partition == partition }); i >= 0 {
		return &s.OffsetRanges[i]
	}
	return nil
}

// FetchAcknowledgedCommits returns the group's commits if every input partition has one from generation or later.
// Otherwise it returns nil.
func (s *Stage) FetchAcknowledgedCommits(
	ctx context.Context, client *topics.Client, generation int64,
) (kafka.Commits, error) {
	partitions, err := s.ListInputPartitions(ctx, client)
	if err != nil {
		return nil, err
	}
	commits, err := client.FetchCommits(ctx, s.GetGroupID(client.Topics), partitions)
	for _, partition := range partitions {
		if committedGeneration, _ := ReadCommitMetadata(commits[partition]); committedGeneration < generation {
			return nil, err
		}
	}
	return commits, err
}

// FetchUncommittedRanges returns the offsets that the group has yet to commit in each of partitions.
func (s *Stage) FetchUncommittedRanges(
	ctx context.Context, client *topics.Client, partitions []kafka.Partition,
) (kafka.Ranges, error) {
	commits, err := client.FetchCommits(ctx, s.GetGroupID(client.Topics), partitions)
	if err != nil {
		return nil, err
	}
	ranges, err := client.GetRanges(ctx, partitions)
	for partition, input := range ranges {
		if offsetRange := s.findOffsetRange(partition); offsetRange != nil {
			input = kafka.Range{Start: offsetRange.From, End: offsetRange.Until}
		}
		input.Start = min(max(input.Start, commits[partition].Offset), input.End)
		ranges[partition] = input
	}
	return ranges, err
}

// FetchRangeProgress returns the number of committed offsets in OffsetRanges, and their total number of offsets.
func (s *Stage) FetchRangeProgress(ctx context.Context, client *topics.Client) (committed, total int64, err error) {
	uncommitted, err := s.FetchUncommittedRanges(ctx, client, s.ListStaticPartitions())
	for _, offsetRange := range s.OffsetRanges {
		from := min(offsetRange.From, offsetRange.Until)
		committed += uncommitted[offsetRange.Partition].Start - from
		total += offsetRange.Until - from
	}
	return committed, total, err
}

func (s *Stage) countTiers() int { return len(s.RetryDelays) + s.retiredTierCount }

// DiscoverDelayTopics returns a copy of the stage that also consumes the delay topics of earlier generations, with no
// delay. Shortening RetryDelays therefore loses no record.
func (s *Stage) DiscoverDelayTopics(ctx context.Context, client *topics.Client) (*Stage, error) {
	if len(s.Inputs) == 0 {
		return s, nil
	}
	for extended := *s; ; extended.retiredTierCount++ {
		partitions, err := client.ListPartitions(ctx, topics.GetDelayTopic(s.Inputs[0], extended.countTiers()).Name)
		if len(partitions) == 0 || err != nil {
			return &extended, err
		}
	}
}

func (s *Stage) ListDelayTopics() (names []string) {
	for _, input := range s.Inputs {
		for tier := range s.countTiers() {
			names = append(names, topics.GetDelayTopic(input, tier).Name)
		}
	}
	return names
}

// ListTaskPartitions returns input, followed by the partition with the same index in each of its delay topics.
func (s *Stage) ListTaskPartitions(input kafka.Partition) []kafka.Partition {
	partitions, topic := []kafka.Partition{input}, kafka.Topic{Name: input.Topic}
	for tier := range s.countTiers() {
		partitions = append(partitions, topics.GetDelayTopic(topic, tier).Partition(int(input.Index)))
	}
	return partitions
}

// ListOwnedTopics returns Inputs, with their delay and checkpoint topics.
func (s *Stage) ListOwnedTopics() []kafka.Topic {
	owned := slices.Clone(s.Inputs)
	for _, input := range s.Inputs {
		for tier := range s.countTiers() {
			owned = append(owned, topics.GetDelayTopic(input, tier))
		}
		if s.Stateful {
			owned = append(owned, topics.GetCheckpointTopic(input))
		}
	}
	return owned
}

// listRequiredTopics returns every internal topic that the stage reads or writes.
func (s *Stage) listRequiredTopics(catalog topics.Catalog) []kafka.Topic {
	all := slices.Concat(s.ListOwnedTopics(), s.Outputs)
	all = append(all, catalog.GetDeadLetterTopic(s.getDeadLetterStage()), catalog.Status, catalog.Offsets)
	slices.SortFunc(all, func(a, b kafka.Topic) int { return cmp.Compare(a.Name, b.Name) })
	return slices.Compact(all)
}
