package stages

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
)

// offsetResolver computes a session's startCommits from the group's commits, their backup and the partitions' logs.
type offsetResolver struct {
	*session
	// readBackup is lazy and memoized, because it reads the entire offsets topic.
	readBackup func() (*topics.Backup, error)
	// lineages has an entry for each partition of an external topic.
	lineages map[kafka.Partition]*topics.Lineage
}

// resolveOffsets also stores the start times and lineages, which must be durable before any record is processed.
func (s *session) resolveOffsets(ctx context.Context, partitions []kafka.Partition) (err error) {
	r := &offsetResolver{session: s, lineages: map[kafka.Partition]*topics.Lineage{}}
	r.readBackup = sync.OnceValues(func() (*topics.Backup, error) { return s.client.ReadBackup(ctx, s.groupID) })
	// The identities are read first, so that the reader detects any later recreation or truncation.
	if s.identities, err = s.client.IdentifyLogs(ctx, partitions); err != nil {
		return err
	}
	if s.startCommits, err = s.client.FetchCommits(ctx, s.groupID, partitions); err != nil {
		return err
	}
	if s.startRanges, err = s.client.GetRanges(ctx, partitions); err != nil {
		return err
	}
	if err := r.storeTopicStarts(ctx); err != nil {
		return err
	}
	for _, partition := range partitions {
		if s.startCommits[partition], err = r.resolveCommit(ctx, partition); err != nil {
			return err
		}
	}
	return r.storeInitialCommits(ctx)
}

// resolveCommit returns an error if the committed offset is outside the range that Kafka retains.
func (r *offsetResolver) resolveCommit(ctx context.Context, partition kafka.Partition) (_ kafka.Commit, err error) {
	_, isExternal := r.stage.ExternalTopics[partition.Topic]
	offsetRange, retained := r.stage.findOffsetRange(partition), r.startRanges[partition]
	commit, hasCommit := r.startCommits[partition]
	if !hasCommit {
		backup, err := r.readBackup()
		if err != nil {
			return commit, err
		}
		saved, found := backup.Commits[partition.String()]
		if found && (isExternal || offsetRange != nil || !saved.Value.Log.IsRecreatedAs(r.identities[partition])) {
			commit, hasCommit = kafka.Commit{Offset: saved.Value.Offset, Metadata: saved.Value.Metadata}, true
		}
	}
	switch {
	case offsetRange != nil:
		commit.Offset = max(commit.Offset, offsetRange.From)
		return commit, r.checkRangeRetained(ctx, offsetRange, commit.Offset)
	case isExternal:
		if commit, err = r.resolveExternalCommit(ctx, partition, commit, hasCommit); err != nil {
			return commit, err
		}
	case !hasCommit:
		commit.Offset = retained.Start
	}
	cause := "Kafka deleted records before they were processed"
	if commit.Offset > retained.End && !isExternal {
		cause = "the topic was recreated or truncated"
	} else if commit.Offset >= retained.Start {
		return commit, nil
	}
	return commit, fmt.Errorf("%s has offsets %d to %d, but group %s committed offset %d: %s. To continue with the "+
		"retained records, reset the group's offset with Kafka's own tools",
		partition, retained.Start, retained.End, r.groupID, commit.Offset, cause)
}

// checkRangeRetained returns errRejoin while offsetRange has lost records from offset on, until a later plan narrows it.
func (s *session) checkRangeRetained(ctx context.Context, offsetRange *OffsetRange, offset int64) error {
	if offset >= offsetRange.Until {
		return nil
	}
	isReplaced, err := IsRangeReplaced(ctx, s.client, offsetRange)
	if err == nil && (isReplaced || offset < s.startRanges[offsetRange.Partition].Start) {
		return errRejoin
	}
	return err
}

// IsRangeReplaced reports whether the topic of offsetRange has been recreated, or truncated below offsetRange.Until.
func IsRangeReplaced(ctx context.Context, client *topics.Client, offsetRange *OffsetRange) (bool, error) {
	metadata, err := parseMetadata(offsetRange.CommitMetadata)
	if err != nil || metadata.lineage == nil {
		return false, err
	}
	partition, endOffset := offsetRange.Partition, offsetRange.Until
	identities, err := client.IdentifyLogs(ctx, []kafka.Partition{partition})
	if err != nil {
		return false, err
	}
	offset, err := client.FindDivergence(ctx, partition, metadata.lineage.LogIdentity, identities[partition], endOffset)
	return err == nil && offset < endOffset, err
}

// resolveExternalCommit returns the commit for a partition of an external topic, with its current lineage.
func (r *offsetResolver) resolveExternalCommit(
	ctx context.Context, partition kafka.Partition, commit kafka.Commit, hasCommit bool,
) (kafka.Commit, error) {
	metadata, err := parseMetadata(commit.Metadata)
	if err != nil {
		return commit, err
	}
	if metadata.lineage == nil { // The partition is new, or its offset was reset with Kafka's tools.
		backup, err := r.readBackup()
		if err != nil {
			return commit, err
		}
		metadata.lineage = new(backup.Lineages[partition.String()].Value)
		metadata.lineage.LeaderEpoch = kafka.UnknownEpoch
	}
	lineage, previousIncarnation := metadata.lineage, metadata.lineage.Incarnation
	offset, err := r.client.UpdateLineage(
		ctx, partition, lineage, r.identities[partition], r.startRanges[partition], commit.Offset)
	if err != nil {
		return commit, err
	}
	if lineage.Incarnation != previousIncarnation {
		r.log.Warn("a source topic was recreated or truncated",
			"partition", partition, "previous_offset", commit.Offset, "offset", offset)
	}
	if !hasCommit || slices.Contains(r.stage.AddedTopics, partition.Topic) {
		firstOffset, err := r.findFirstOffset(ctx, partition)
		if err != nil {
			return commit, err
		}
		offset = max(offset, firstOffset)
	}
	r.lineages[partition] = lineage
	return kafka.Commit{Offset: offset, Metadata: metadata.String()}, nil
}

// findFirstOffset returns the offset at the topic's start time, or the earliest offset if partition was added later.
func (r *offsetResolver) findFirstOffset(ctx context.Context, partition kafka.Partition) (int64, error) {
	startTime := r.stage.ExternalTopics[partition.Topic]
	if startTime.IsZero() {
		return r.startRanges[partition].Start, nil
	}
	backup, err := r.readBackup()
	if err != nil || int(partition.Index) >= backup.Starts[partition.Topic].Value.PartitionCount {
		return r.startRanges[partition].Start, err
	}
	ranges, err := r.client.GetRangesSince(ctx, []kafka.Partition{partition}, startTime)
	return ranges[partition].Start, err
}

// storeTopicStarts stores the current partition count of each external topic that has a new start time.
func (r *offsetResolver) storeTopicStarts(ctx context.Context) error {
	outbox := kafka.Outbox{}
	for topic, startTime := range r.stage.ExternalTopics {
		if startTime.IsZero() {
			continue
		}
		backup, err := r.readBackup()
		if err != nil {
			return err
		}
		if backup.Starts[topic].Value.Time.Equal(startTime) {
			continue
		}
		start := topics.TopicStart{Time: startTime}
		if start.PartitionCount, err = r.client.CountPartitions(ctx, topic); err != nil {
			return err
		}
		if err := r.client.Topics.PutTopicStart(outbox, topic, start); err != nil {
			return err
		}
		backup.Starts[topic] = topics.Entry[topics.TopicStart]{Value: start}
	}
	return r.client.Produce(ctx, outbox)
}

// storeInitialCommits stores each lineage before a row ID can depend on its incarnation. A paused stage runs no task,
// so it acknowledges its generation here, by committing every active partition.
func (r *offsetResolver) storeInitialCommits(ctx context.Context) error {
	commits, outbox := kafka.Commits{}, kafka.Outbox{}
	for _, partition := range r.membership.Active {
		commit, lineage := r.startCommits[partition], r.lineages[partition]
		if r.stage.Control.Paused {
			_, processorMetadata := ReadCommitMetadata(commit)
			commit.Metadata = commitMetadata{r.stage.Generation, processorMetadata, lineage}.String()
			commits[partition] = commit
		}
		if lineage != nil {
			commits[partition] = commit
			r.client.Topics.PutLineage(outbox, partition, lineage)
		}
	}
	return r.storeCommits(ctx, commits, outbox)
}

// storeCommits commits to the group, which fences a member that has lost its assignment. It then produces outbox,
// with a backup of each commit added.
func (s *session) storeCommits(ctx context.Context, commits kafka.Commits, outbox kafka.Outbox) error {
	if err := s.membership.Commit(ctx, commits); err != nil {
		return err
	}
	for partition, commit := range commits {
		saved := topics.SavedCommit{Offset: commit.Offset, Metadata: commit.Metadata, Log: s.identities[partition]}
		s.client.Topics.PutCommit(outbox, s.groupID, partition, saved)
	}
	return s.client.Produce(ctx, outbox)
}

// Format version 1 is "GENERATION PROCESSOR". Version 2, for an external topic, is "GENERATION/2/LINEAGE PROCESSOR",
// where LINEAGE is JSON without spaces.
const metadataFormatVersion = 2

// MetadataStateExported is the Output.CommitMetadata of a task that has exported all its state to a new topic.
const MetadataStateExported = "moved"

// commitMetadata is the parsed form of kafka.Commit.Metadata.
type commitMetadata struct {
	generation int64
	// processorMetadata is Output.CommitMetadata.
	processorMetadata string
	// lineage is nil for an internal topic.
	lineage *topics.Lineage
}

func (m commitMetadata) String() string {
	if m.lineage == nil {
		return fmt.Sprint(m.generation, " ", m.processorMetadata)
	}
	lineage, _ := json.Marshal(m.lineage) // Every field is encodable.
	return fmt.Sprintf("%d/%d/%s %s", m.generation, metadataFormatVersion, lineage, m.processorMetadata)
}

// parseMetadata also accepts the empty string, which Kafka's own tools commit.
func parseMetadata(text string) (metadata commitMetadata, err error) {
	header, processorMetadata, _ := strings.Cut(text, " ")
	fields := strings.SplitN(header, "/", 3)
	metadata.processorMetadata = processorMetadata
	metadata.generation, _ = strconv.ParseInt(fields[0], 10, 64)
	if len(fields) < 3 {
		return metadata, nil
	}
	version, _ := strconv.Atoi(fields[1])
	if err = varint.CheckVersion("an offset's metadata", version, metadataFormatVersion); err == nil {
		err = json.Unmarshal([]byte(fields[2]), &metadata.lineage)
	}
	if err != nil {
		return metadata, fmt.Errorf("parse offset metadata %q: %w", text, err)
	}
	return metadata, nil
}

// ReadCommitMetadata returns the Stage.Generation and the Output.CommitMetadata that were committed with an offset.
func ReadCommitMetadata(commit kafka.Commit) (generation int64, processorMetadata string) {
	metadata, _ := parseMetadata(commit.Metadata) // Only the lineage can be invalid.
	return metadata.generation, metadata.processorMetadata
}

// ExtractLineageMetadata returns commit metadata that has only the lineage of commit. A task that starts with it, at
// any offset, assigns each record the same incarnation as the group did.
func ExtractLineageMetadata(commit kafka.Commit) string {
	metadata, _ := parseMetadata(commit.Metadata)
	return commitMetadata{lineage: metadata.lineage}.String()
}
