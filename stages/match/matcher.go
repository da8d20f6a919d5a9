// Package match is the stage that evaluates rules. For each rule revision it buffers a partition of the mapped topic,
// applies the changes in event-time order up to the revision's watermark, and opens and resolves cases. Its state and
// output are a function of the partition's records and of the immutable plans that their barriers name.
//
// All times are event times in Unix microseconds. A timestamp is complete when the watermark is later than it.
//
// The state machine of one key is in evaluate.go, and keystate.go has its state. Deployment operations are separate:
// plan_switch.go runs the phases of a repartition, and those in seed.go and handover.go.
package match

import (
	"cmp"
	"context"
	"slices"
	"time"

	"tallygate/internal/event"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/frame"
	"tallygate/stages/migration"
	"tallygate/state"
)

const (
	StageName              = plan.MatchStage
	defaultStepBudgetBytes = 1 << 20
)

// The first bytes of the storage keys of a rule revision. The revision ID follows, and for the first five the key.
const (
	prefixKey = 'k'
	// prefixRow has the rows of spilled keys.
	prefixRow          = 'r'
	prefixOpenCase     = 'o'
	prefixUnverifiable = 'u'
	// prefixReread marks the keys that requested a re-read during a backfill.
	prefixReread      = 'a'
	prefixTruncations = 'd'
	prefixWatermark   = 'g'
	prefixQueue       = 'q'
	prefixCounts      = 't'
)

// The first bytes of the other storage keys. frame.WatermarkTracker uses 'c'.
const (
	prefixClosedCase = 'x'
	prefixPlan       = 'v'
)

// Options customize the stage for a dry run.
type Options struct {
	// OnLog, if set, receives the arguments of log() in a check.
	OnLog func(label string, value expr.Value)
	// StepBudgetBytes, unless 0, is the initial Matcher.StepBudgetBytes.
	StepBudgetBytes int
}

// NewStage returns the match stage of p. It evaluates the rules of the plans that its input's barriers name.
func NewStage(p *plan.Plan) *stages.Stage { return NewStageWithOptions(p, Options{}) }

func NewStageWithOptions(p *plan.Plan, options Options) *stages.Stage {
	layout := p.GetConsumedLayout(StageName)
	stage := &stages.Stage{
		Name: StageName, Suffix: layout.GetSuffix(), Generation: p.Generation, Control: p.Controls[StageName],
		Inputs:      []kafka.Topic{p.GetInputTopic(StageName, layout)},
		Outputs:     []kafka.Topic{p.Topics.Cases, p.Topics.Rereads, p.Topics.VerdictCounts, p.Topics.Unverifiable},
		FramedInput: true, PollTimeout: time.Second, ReusesInputBuffers: true,
		Stateful: true, StandbyCount: p.Topology.Stages.Match.Standbys,
		GetRedrivePartition: frame.NewRouter(p.Topics.Mapped, func(entry *frame.Entry) []byte { return entry.Key }),
		NewProcessor: func(task stages.TaskContext) (stages.Processor, error) {
			return &Matcher{
				index: task.Index, epoch: layout.Epoch, topics: p.Topics, onLog: options.OnLog, fetchPlan: p.FetchGeneration,
				shard: task.State, watermarks: frame.OpenWatermarkTracker(task.State),
				planState:       loadPlanState(task.State, layout.Epoch),
				StepBudgetBytes: cmp.Or(options.StepBudgetBytes, defaultStepBudgetBytes),
			}, nil
		},
	}
	if p.IsRepartitioning(StageName) {
		stage.Outputs = append(stage.Outputs, p.Topics.Mapped)
	}
	return stage
}

// Matcher is the processor of one partition. It routes entries to the rule revisions of the active plan.
type Matcher struct {
	// StepBudgetBytes is the approximate number of queue or state bytes that a rule revision processes in one step.
	StepBudgetBytes int

	index      int32
	epoch      int64
	topics     topics.Catalog
	onLog      func(label string, value expr.Value)
	fetchPlan  func(ctx context.Context, generation int64) (*plan.Plan, error)
	shard      *state.Shard
	watermarks *frame.WatermarkTracker
	// output belongs to the current step.
	output            *stages.Output
	isStatusPublished bool

	planState planState
	// plan is the active plan, or nil until it and its rules are loaded.
	plan                              *plan.Plan
	rules                             []*ruleState
	rulesByID                         map[uint32]*ruleState
	rulesBySideID, rulesByWatermarkID map[uint32][]*ruleState

	// isDrained and switchPhases are set during a plan switch. See runSwitchStep.
	isDrained    bool
	switchPhases []migration.Phase
}

func (m *Matcher) loadRules(ctx context.Context) (err error) {
	m.plan, err = m.fetchPlan(ctx, m.planState.generation)
	if err != nil {
		return err
	}
	m.rules, m.rulesByID, m.isStatusPublished = nil, map[uint32]*ruleState{}, false
	m.rulesBySideID, m.rulesByWatermarkID = map[uint32][]*ruleState{}, map[uint32][]*ruleState{}
	for i, rule := range m.plan.Rules {
		r := m.loadRule(rule, m.plan.Revisions[i])
		m.rules, m.rulesByID[rule.ID], m.rulesByWatermarkID[rule.ID] = append(m.rules, r), r, []*ruleState{r}
		for _, side := range rule.Sides {
			m.rulesBySideID[side.ID] = append(m.rulesBySideID[side.ID], r)
			for _, id := range []uint32{side.GetWatermarkID(), side.Source.GetSnapshotWatermarkID()} {
				if !slices.Contains(m.rulesByWatermarkID[id], r) {
					m.rulesByWatermarkID[id] = append(m.rulesByWatermarkID[id], r)
				}
			}
		}
	}
	return nil
}

// findLiveRule returns the live revision of the rule called name, or nil.
func (m *Matcher) findLiveRule(name string) *ruleState {
	if revision := m.plan.FindLiveRevision(name); revision != nil {
		return m.rulesByID[revision.ID]
	}
	return nil
}

func (m *Matcher) Process(ctx context.Context, batch *stages.Batch, output *stages.Output) error {
	m.output = output
	if m.planState.isSealed && !m.planState.isSwitching() {
		output.CommitMetadata = stages.MetadataStateExported
		return nil
	}
	if m.plan == nil {
		if err := m.loadRules(ctx); err != nil {
			return err
		}
	}
	if m.planState.isSwitching() {
		output.HasPendingWork = true
		return m.runSwitchStep(ctx)
	}
	var entry frame.Entry
	visit := func(encoded []byte) { m.routeEntry(&entry, encoded) }
	for i := 0; i < len(batch.Records) && !m.planState.isSwitching(); i++ {
		record := &batch.Records[i]
		output.UnprocessedCount = len(batch.Records) - i - 1
		if err := output.RejectUndecodable(record, frame.DecodeEntries(record.Value, &entry, visit)); err != nil {
			return err
		}
	}
	for _, r := range m.rules {
		if m.isImporting() {
			r.queue.Flush()
		} else if r.processQueue() && !r.isBackfilling { // A backfill must not delay live input.
			output.HasPendingWork = true
		}
	}
	m.watermarks.Save()
	output.HasPendingWork = output.HasPendingWork || m.planState.isSwitching()
	// Breakers rely on every case before a published watermark having been written.
	if !m.isStatusPublished && !batch.Restoring && !output.HasPendingWork {
		output.Status, m.isStatusPublished = m.GetStatus(), true
	}
	return nil
}

// routeEntry must be called in offset order. A late change takes the watermark at its offset as its time, which makes
// the result independent of batching.
func (m *Matcher) routeEntry(entry *frame.Entry, encoded []byte) {
	switch entry.Kind {
	case frame.KindWatermark:
		if m.watermarks.Advance(entry) {
			m.isStatusPublished = false
			for _, r := range m.rulesByWatermarkID[entry.ID] {
				r.updateWatermark()
			}
		}
	case frame.KindPlanBarrier, frame.KindSeal:
		if generation := entry.GetGeneration(); generation > m.planState.generation {
			m.planState.nextGeneration, m.planState.isSealed = generation, entry.Kind == frame.KindSeal
			m.savePlanState()
		}
	case frame.KindStateTransfer:
		if m.isImporting() { // A later transfer is a duplicate from a task that had lost its partition.
			m.importState(entry.GetStateTransfer())
		}
	default:
		outcome := m.enqueueEntry(entry, encoded)
		m.output.Counts[stages.OutcomeRead]++
		m.output.Counts[outcome]++
	}
}

// enqueueEntry queues entry for each rule revision that entry.ID selects. There is none if the rule was removed.
func (m *Matcher) enqueueEntry(entry *frame.Entry, encoded []byte) stages.Outcome {
	outcome, isBackfilled := stages.OutcomeFiltered, entry.HasFlag(frame.FlagBackfill)
	if r := m.rulesByID[entry.ID]; r != nil {
		outcome = stages.OutcomePassed
		r.enqueueEntry(entry, encoded, 0)
	}
	for _, r := range m.rulesBySideID[entry.ID] {
		if isBackfilled && !r.isBackfilling {
			continue
		}
		var minTimeMicros int64
		// A live change of an inherited side must sort after the seeds, which have the live revision's state.
		if isInherited := entry.ID < r.ID; isInherited && r.isBackfilling && !isBackfilled {
			minTimeMicros = m.findLiveRule(r.Name).watermark.TimeMicros
		}
		outcome = stages.OutcomePassed
		r.enqueueEntry(entry, encoded, minTimeMicros)
	}
	return outcome
}

// GetStatus returns the partition's value for the status topic.
func (m *Matcher) GetStatus() event.MatchStatus {
	status := event.MatchStatus{
		SourceWatermarks: map[string]int64{}, RuleWatermarks: map[string]int64{}, UnverifiableCounts: map[string]int64{},
	}
	for _, r := range m.rules {
		if !r.isBackfilling {
			status.RuleWatermarks[r.Name], status.UnverifiableCounts[r.Name] = r.watermark.TimeMicros, r.unverifiableCount
		} else if m.isCaughtUp(r) {
			status.BackfilledRevisionIDs = append(status.BackfilledRevisionIDs, r.ID)
		}
		for _, counts := range r.countsByMinute {
			status.VerdictCounts = append(status.VerdictCounts, *counts)
		}
		for _, side := range r.Sides {
			if !r.isFrozen {
				status.SourceWatermarks[side.Source.Name] = m.watermarks.Get(side.Source.ID).TimeMicros
			}
		}
	}
	return status
}
