package status

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/filter"
	"tallygate/stages/watermark"
)

const (
	// workerReportTTL is the age at which a worker's report is ignored.
	workerReportTTL = 4 * stages.ReportInterval
	// minBottleneckLag is well above the commit interval.
	minBottleneckLag = 5 * time.Second
)

// Stage is the status of a stage's consumer group. Lag and DelayedCount count Kafka records; a record of the
// filtered or mapped topic contains many changes.
type Stage struct {
	Name           string `json:"name"`
	WorkerCount    int    `json:"workers"`
	PartitionCount int    `json:"partitions"`
	stages.Control
	// InputsPerSecond is the recent rate of changes, cases or notifications over all workers.
	InputsPerSecond float64 `json:"per_second"`
	// Lag is the number of uncommitted records in the input topics, and DelayedCount that in the delay topics.
	Lag             int64 `json:"lag"`
	DelayedCount    int64 `json:"waiting"`
	DeadLetterCount int   `json:"dead_letters"`
	// LagSeconds is the age of the oldest uncommitted input record.
	LagSeconds float64     `json:"behind_seconds"`
	Partitions []Partition `json:"by_partition"`
}

type Partition struct {
	kafka.Partition
	// Owner is empty if no report within workerReportTTL claims the partition.
	Owner    string   `json:"owner"`
	Standbys []string `json:"standbys,omitempty"`
	Lag      int64    `json:"lag"`
	// Watermark is the minimum over all rules in the match stage. In other stages it is the timestamp of the first
	// uncommitted record, or zero if Lag is 0.
	Watermark time.Time `json:"clock,omitzero"`
	DiskBytes uint64    `json:"state_bytes"`
	// RestoredPercent is the progress of the owner's state restoration, or nil if it is not restoring.
	RestoredPercent *int64 `json:"rebuilt_percent,omitempty"`

	uncommitted     kafka.Range
	ownerReportTime time.Time
}

// stageReader combines a stage's offsets in Kafka with the entries of the status topic.
type stageReader struct {
	client *topics.Client
	// matchStatuses is keyed by partition index.
	matchStatuses map[string]topics.Entry[event.MatchStatus]
	workerReports map[string]topics.Entry[stages.WorkerReport]
}

// readStage fills in result, which must be zero.
func (r *stageReader) readStage(ctx context.Context, stage *stages.Stage, result *Stage) (err error) {
	result.Name, result.Control = stage.Name, stage.Control
	result.WorkerCount, err = r.client.CountMembers(ctx, stage.GetGroupID(r.client.Topics))
	if err == nil {
		err = r.readPartitions(ctx, stage, result)
	}
	if err == nil {
		result.DelayedCount, err = r.countDelayedRecords(ctx, stage)
	}
	if err != nil {
		return fmt.Errorf("stage %s: %w", stage.Name, err)
	}
	for _, report := range r.workerReports {
		if report.Value.Stage == stage.ID() && time.Since(report.Time) < workerReportTTL {
			result.InputsPerSecond += report.Value.InputsPerSecond
			result.addWorkerReport(report)
		}
	}
	return nil
}

func (r *stageReader) readPartitions(ctx context.Context, stage *stages.Stage, result *Stage) error {
	partitions, err := stage.ListInputPartitions(ctx, r.client)
	if err != nil {
		return err
	}
	existing, err := r.client.ListPartitions(ctx, stage.ListInputTopics()...)
	if err != nil {
		return err
	}
	partitions = slices.DeleteFunc(partitions, func(p kafka.Partition) bool { return !slices.Contains(existing, p) })
	uncommitted, err := stage.FetchUncommittedRanges(ctx, r.client, partitions)
	if err != nil {
		return err
	}
	for _, partition := range partitions {
		offsets := uncommitted[partition]
		p := Partition{Partition: partition, Lag: offsets.End - offsets.Start, uncommitted: offsets}
		if p.Lag > 0 {
			if p.Watermark, err = r.client.GetFirstRecordTime(ctx, partition, p.uncommitted); err != nil {
				return err
			}
			result.LagSeconds = max(result.LagSeconds, time.Since(p.Watermark).Seconds())
		}
		if stage.Name == plan.MatchStage {
			p.Watermark = getMinRuleWatermark(r.matchStatuses[fmt.Sprint(partition.Index)].Value)
		}
		result.Lag, result.Partitions = result.Lag+p.Lag, append(result.Partitions, p)
	}
	result.PartitionCount = len(partitions)
	return nil
}

func (r *stageReader) countDelayedRecords(ctx context.Context, stage *stages.Stage) (recordCount int64, _ error) {
	partitions, err := r.client.ListPartitions(ctx, stage.ListDelayTopics()...)
	if err != nil {
		return 0, err
	}
	uncommitted, err := stage.FetchUncommittedRanges(ctx, r.client, partitions)
	for _, offsets := range uncommitted {
		recordCount += offsets.End - offsets.Start
	}
	return recordCount, err
}

func getMinRuleWatermark(matchStatus event.MatchStatus) time.Time {
	if len(matchStatus.RuleWatermarks) == 0 {
		return time.Time{}
	}
	return watermark.ToTime(slices.Min(slices.Collect(maps.Values(matchStatus.RuleWatermarks))))
}

// addWorkerReport records the worker as a standby or the owner of its partitions. If several workers claim a
// partition, the latest report wins.
func (s *Stage) addWorkerReport(report topics.Entry[stages.WorkerReport]) {
	for _, assigned := range report.Value.Partitions {
		i := slices.IndexFunc(s.Partitions, func(p Partition) bool { return p.Partition == assigned.Partition })
		if i < 0 {
			continue
		}
		p := &s.Partitions[i]
		if assigned.Standby {
			p.Standbys = append(p.Standbys, report.Value.Process)
			slices.Sort(p.Standbys)
		} else if report.Time.After(p.ownerReportTime) {
			p.Owner, p.ownerReportTime = report.Value.Process, report.Time
			p.DiskBytes, p.RestoredPercent = assigned.DiskBytes, nil
			if assigned.ProcessedOffset < assigned.CommittedOffset {
				p.RestoredPercent = new(100 * assigned.ProcessedOffset / assigned.CommittedOffset)
			}
		}
	}
}

// describeBottleneck names the stage with the highest LagSeconds, and the cause or a remedy. It returns "" if that
// lag is below minBottleneckLag. The backfill stage is excluded, because its records are always old.
func describeBottleneck(allStages []Stage) string {
	liveStages := slices.DeleteFunc(slices.Clone(allStages), func(s Stage) bool { return s.Name == filter.BackfillName })
	slowest := slices.MaxFunc(liveStages, func(a, b Stage) int { return cmp.Compare(a.LagSeconds, b.LagSeconds) })
	detail := "add processes, or partitions if each has one"
	switch {
	case slowest.LagSeconds < minBottleneckLag.Seconds():
		return ""
	case slowest.WorkerCount == 0:
		detail = "it has no worker"
	case slowest.Paused:
		detail = "it is paused"
	case slowest.Rate > 0:
		detail = fmt.Sprintf("it is limited to %d inputs per second", slowest.Rate)
	case slices.ContainsFunc(slowest.Partitions, func(p Partition) bool { return p.RestoredPercent != nil }):
		detail = "it is restoring its state"
	}
	return fmt.Sprintf("%s is %s behind: %s", slowest.Name, time.Duration(slowest.LagSeconds)*time.Second, detail)
}
