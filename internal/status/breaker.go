package status

import (
	"context"
	"fmt"
	"time"

	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/watermark"
)

// maxAlertLag is the lag of the route or group stage above which a breaker's state is unknown.
const maxAlertLag = 30 * time.Second

// BreakerSample is the state of the stages that a case passes through before it trips a breaker.
type BreakerSample struct {
	watermarks *watermark.Snapshot
	// stages has match, route and group. They are read in that order, after watermarks.
	stages [3]Stage
}

// ReadBreakerSample reads the offsets of the match, route and group stages. watermarks must have been read first.
func ReadBreakerSample(
	ctx context.Context, client *topics.Client, watermarks *watermark.Snapshot, allStages []*stages.Stage,
) (*BreakerSample, error) {
	match, group := stages.FindByName(allStages, plan.MatchStage), stages.FindByName(allStages, "group")
	route := *stages.FindByName(allStages, "route")
	route.Inputs = []kafka.Topic{client.Topics.Cases} // Lag on the violations topic does not delay a trip.
	sample, reader := &BreakerSample{watermarks: watermarks}, &stageReader{client: client}
	for i, stage := range []*stages.Stage{match, &route, group} {
		if err := reader.readStage(ctx, stage, &sample.stages[i]); err != nil {
			return nil, err
		}
	}
	return sample, nil
}

// findFault returns why the breaker of ruleName cannot trip, or "". The text is safe for anonymous callers.
func (s *BreakerSample) findFault(ruleName string, now time.Time) string {
	maxLag := maxAlertLag
	if rule := s.watermarks.Plan.FindRule(ruleName); rule != nil {
		maxLag = watermark.GetMinStalledAfter(rule.Sides)
	}
	for _, stage := range s.stages {
		if stage.Name != plan.MatchStage {
			maxLag = min(maxLag, maxAlertLag)
		}
		switch {
		case stage.Paused:
			return "stage " + stage.Name + " is paused"
		case stage.WorkerCount == 0:
			return "stage " + stage.Name + " has no worker"
		case stage.LagSeconds > maxLag.Seconds():
			return fmt.Sprintf("stage %s is %s behind", stage.Name, time.Duration(stage.LagSeconds)*time.Second)
		}
	}
	if lag, isStalled := s.watermarks.FindStall(ruleName, now); isStalled {
		lag.CaptureCause = "" // It may contain a database error.
		return lag.Subject + " is stalled: " + lag.Describe(now)
	}
	return ""
}

// BreakerMonitor decides whether the absence of a trip is reliable. A current watermark is not sufficient: after a
// stall, the delayed cases must still pass the route and group stages. A sample is therefore confirmed only when
// each of those stages in turn has committed up to its log end offsets. The zero value is ready to use.
type BreakerMonitor struct {
	latest, confirmed *BreakerSample
	// pending is the sample under confirmation. It waits until the stage at stageIndex has committed endOffsets.
	pending    *BreakerSample
	stageIndex int
	endOffsets map[kafka.Partition]int64
}

// AddSample advances the confirmation with sample, which must be newer than all earlier samples.
func (m *BreakerMonitor) AddSample(sample *BreakerSample) {
	m.latest = sample
	for m.confirmed != sample {
		if m.pending == nil {
			m.pending, m.stageIndex, m.endOffsets = sample, 0, nil
		}
		for _, partition := range sample.stages[m.stageIndex].Partitions {
			if partition.uncommitted.Start < m.endOffsets[partition.Partition] {
				return
			}
		}
		m.stageIndex++
		if m.stageIndex == len(sample.stages) {
			m.confirmed, m.pending = m.pending, nil
			continue
		}
		m.endOffsets = map[kafka.Partition]int64{}
		for _, partition := range sample.stages[m.stageIndex].Partitions {
			m.endOffsets[partition.Partition] = partition.uncommitted.End
		}
	}
}

// FindFault returns why the breaker of rule may have missed a trip, or "". isTransient reports whether the next
// samples are expected to clear the fault. AddSample must have been called.
func (m *BreakerMonitor) FindFault(rule string, now time.Time) (cause string, isTransient bool) {
	if cause := m.latest.findFault(rule, now); cause != "" {
		return cause, false
	}
	if m.confirmed == nil || m.confirmed.findFault(rule, now) != "" {
		return "stage " + m.latest.stages[m.stageIndex].Name + " has yet to process the latest cases", true
	}
	return "", false
}
