package controller

import (
	"context"
	"errors"
	"maps"
	"slices"
	"strconv"
	"time"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/filter"
	"tallygate/stages/frame"
)

// acknowledgeGeneration is due when every filter task runs the applied generation.
func (r *reconciler) acknowledgeGeneration(ctx context.Context) (transition string, err error) {
	current := r.current
	commits, err := r.cluster.fetchAcknowledgedCommits(ctx, filter.NewStage(current), current.AppliedGeneration)
	if commits == nil || err != nil {
		return "", err
	}
	r.next.AcknowledgedGeneration = current.AppliedGeneration
	r.next.ActivePartitionCount = current.Topology.Stages.Filter.Partitions
	if current.Backfill != nil && current.Backfill.Ranges == nil {
		if err := r.setBackfillRanges(ctx, commits); err != nil {
			return "", err
		}
		current.ApplyEarliestTimes(&r.next)
	}
	dataTopics := []kafka.Topic{current.Topics.Changes, current.Topics.Filtered, current.Topics.Mapped}
	err = errors.Join(r.cluster.EnsureTopics(ctx, dataTopics...), r.cluster.ExtendRetention(ctx, dataTopics...))
	return "the filter stage acknowledged the topology", err
}

// setBackfillRanges selects the retained records before filterCommits. The filter stage sends all later records to
// the new revisions itself.
func (r *reconciler) setBackfillRanges(ctx context.Context, filterCommits commitMap) error {
	backfillPlan, err := r.current.CompileForBackfill()
	if err != nil {
		return err
	}
	backfill := r.next.Backfill
	for topic, startTime := range backfillPlan.ListInputs() {
		partitions := slices.SortedFunc(maps.Keys(filterCommits), kafka.ComparePartitions)
		partitions = slices.DeleteFunc(partitions, func(partition kafka.Partition) bool { return partition.Topic != topic })
		retained, earliestTime, err := r.cluster.GetRetainedRanges(ctx, partitions, startTime, backfill.From)
		if err != nil {
			return err
		}
		for _, partition := range partitions {
			commit := filterCommits[partition]
			backfill.Ranges = append(backfill.Ranges, stages.OffsetRange{
				Partition: partition, From: retained[partition].Start, Until: commit.Offset, CommitMetadata: commit.Metadata,
			})
		}
		backfill.RecordEarliestTime(topic, earliestTime)
	}
	if backfill.Ranges == nil { // Revisions wait for the watermark that ends a range, so there must be at least one.
		backfill.Ranges = []stages.OffsetRange{{Partition: r.current.Topics.Changes.Partition(0)}}
	}
	return nil
}

// skipDeletedRecords advances the start of each range whose next record Kafka deleted before the backfill read it.
func (r *reconciler) skipDeletedRecords(ctx context.Context) (transition string, err error) {
	stage := filter.NewBackfillStage(r.current)
	partitions := stage.ListStaticPartitions()
	retained, err := r.cluster.GetRanges(ctx, partitions)
	if err != nil {
		return "", err
	}
	commits, err := r.cluster.FetchCommits(ctx, stage.GetGroupID(r.current.Topics), partitions)
	if err != nil {
		return "", err
	}
	for i, offsets := range r.current.Backfill.Ranges {
		nextOffset, available := max(offsets.From, commits[offsets.Partition].Offset), retained[offsets.Partition]
		if nextOffset >= offsets.Until {
			continue
		}
		isReplaced, err := r.cluster.isRangeReplaced(ctx, &offsets)
		var earliestTime time.Time
		switch {
		case err != nil:
		case isReplaced:
			r.next.Backfill.Ranges[i].From, earliestTime = offsets.Until, time.Now()
			transition = "topic " + offsets.Topic + " was recreated or truncated before its backfill"
		case nextOffset < available.Start:
			r.next.Backfill.Ranges[i].From = available.Start
			earliestTime, err = r.cluster.GetFirstRecordTime(ctx, offsets.Partition, available)
			transition = "Kafka deleted records of topic " + offsets.Topic + " before their backfill"
		default:
			continue
		}
		if err != nil {
			return "", err
		}
		r.next.Backfill.RecordEarliestTime(offsets.Topic, earliestTime)
		r.current.ApplyEarliestTimes(&r.next)
	}
	return transition, nil
}

// promoteRevisions promotes each backfilling revision that has caught up in every partition of the match stage.
func (r *reconciler) promoteRevisions(ctx context.Context) (transition string, err error) {
	statuses, err := r.cluster.fetchMatchStatuses(ctx)
	if err != nil {
		return "", err
	}
	for _, revision := range r.current.Revisions {
		isCaughtUp := revision.Backfilling
		for i := range r.current.Mapped.PartitionCount {
			isCaughtUp = isCaughtUp && slices.Contains(statuses[strconv.Itoa(i)].Value.BackfilledRevisionIDs, revision.ID)
		}
		if !isCaughtUp {
			continue
		}
		if err := r.sendFormat1Cases(ctx, &revision); err != nil {
			return "", err
		}
		r.next.PromoteRevision(revision.Rule)
		transition = "promoted the rule revisions whose backfill is complete"
	}
	return transition, nil
}

// sendFormat1Cases sends the rule's open cases to its frozen revision, if successor is an upgrade from state format 1.
// A task that restores that revision from its input does not expire rows as format 1 did. It can therefore lack the
// false cases that the expiry opened, and would never close them.
func (r *reconciler) sendFormat1Cases(ctx context.Context, successor *plan.RuleRevision) error {
	live := r.current.FindLiveRevision(successor.Rule)
	if live == nil || !slices.ContainsFunc(successor.Sides, plan.SideHistory.IsUpgrade) {
		return nil
	}
	casesByID := map[string]*event.Case{} // A resolved case is nil.
	err := r.cluster.ScanTopic(ctx, r.current.Topics.Cases.Name, func(_ kafka.Partition, record *kafka.Record) error {
		c, err := event.DecodeCase(record.Value)
		if err != nil || c.Rule != successor.Rule {
			return nil // The route stage reports a record that cannot be decoded.
		}
		if c.State == event.CaseResolved {
			casesByID[c.ID] = nil
		} else if _, isKnown := casesByID[c.ID]; !isKnown {
			casesByID[c.ID] = c
		}
		return nil
	})
	if err != nil {
		return err
	}
	writer, outbox := frame.NewWriter(r.current.Topics.Mapped), kafka.Outbox{}
	for _, c := range casesByID {
		if c != nil {
			key := []byte(c.Key)
			writer.Write(key, &frame.Entry{Kind: frame.KindOpenCase, ID: live.ID, Key: key, After: c.Encode()})
		}
	}
	writer.Flush(outbox)
	return r.cluster.Produce(ctx, outbox)
}
