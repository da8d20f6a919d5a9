package simulation

import (
	"context"
	"encoding/binary"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/database"
	"tallygate/internal/event"
	"tallygate/internal/plan"
)

// The stages must publish the model's cases under duplicates, reordering, lag, failing lookups, crashes that lose
// unsynced writes, deleted disks, and any batch sizes and partition counts.
func TestSimulationMatchesModel(t *testing.T) {
	t.Parallel()
	caseCount := 0
	runSeeds(t, 25, nil, func(t *testing.T, seed uint64) {
		s := newSimulation(t, seed)
		expected := s.computeExpectedCases()
		require.ElementsMatch(t, expected, s.runWorkload())
		caseCount += len(expected)
	})
	t.Logf("%d cases", caseCount)
	require.NotZero(t, caseCount)
}

func TestSimulationWithRepartitionsMatchesModel(t *testing.T) {
	t.Parallel()
	repartitionCount := 0
	runSeeds(t, 10, nil, func(t *testing.T, seed uint64) {
		s := newSimulation(t, seed)
		s.changePlan = func() {
			s.beginRandomRepartition(4)
			repartitionCount++
		}
		require.ElementsMatch(t, s.computeExpectedCases(), s.runWorkload())
	})
	require.NotZero(t, repartitionCount)
}

// The rule starts with a wrong filter. Whenever that is corrected, the model's keys have open cases at the end.
func TestSimulationWithBackfillsEndsWithModelCases(t *testing.T) {
	t.Parallel()
	listOpenKeys := func(summaries []caseSummary) (keys []string) {
		for _, summary := range summaries {
			if summary.ClosedSecond == 0 {
				keys = append(keys, summary.Key)
			}
		}
		return keys
	}
	runSeeds(t, 6, nil, func(t *testing.T, seed uint64) {
		s := newSimulation(t, seed)
		rebuild := plan.RebuildRequest{Rules: []string{"rule"}}
		s.applyTopology(strings.Replace(s.topologyText, "row.paid", "row.paid || row.n > 1", 1+int(seed%2)), rebuild)
		s.changePlan = func() { s.applyTopology(s.topologyText, rebuild) }
		s.sendAllChanges()
		s.changePlan()
		s.runToCompletion()
		s.requireOldRevisionsDeleted()
		require.ElementsMatch(t, listOpenKeys(s.computeExpectedCases()), listOpenKeys(s.summarizeCases()))
	})
}

// simulation feeds a workload to a faultyCluster, and is that cluster's database.
type simulation struct {
	*workload
	*faultyCluster
	topologyText               string
	sentChanges, unsentChanges []*rowChange
	// lookupRowTimes has, for each key, the time at which the replica gets the row that the key's lookup needs.
	lookupRowTimes [keyCount]time.Time
	// changePlan, if set, is called at random while the plan has no pending work.
	changePlan func()
}

func newSimulation(t *testing.T, seed uint64) *simulation {
	random := rand.New(rand.NewPCG(seed, 0))
	s := &simulation{
		workload:      newWorkload(random),
		faultyCluster: &faultyCluster{random: random, crashInterval: 150, maxBatchBits: 6},
	}
	s.topologyText, s.unsentChanges = s.formatTopology(random), slices.Clone(s.changes)
	s.startWorkers(t, s.topologyText, s)
	for key := range s.lookupRowTimes {
		s.lookupRowTimes[key] = toTime(random.IntN(60))
	}
	return s
}

func (s *simulation) Lookup(_ context.Context, _ string, args []any) ([]byte, error) {
	if s.now.Before(s.lookupRowTimes[args[0].(int64)]) {
		return nil, database.ErrNoRow
	}
	return fmt.Appendf(nil, `{"k": %d}`, args[0]), nil
}

func (*simulation) WaitForCapture(context.Context, string) error { return nil }

func (s *simulation) Reread(ctx context.Context, source string, columns, values []string) ([]database.Row, error) {
	return s.computeTables(toSecond(s.now)).Reread(ctx, source, columns, values)
}

func (s *simulation) runWorkload() []caseSummary {
	s.sendAllChanges()
	s.runToCompletion()
	return s.summarizeCases()
}

// sendAllChanges interleaves the workload with advances of s.now, watermarks, plan changes and task steps.
func (s *simulation) sendAllChanges() {
	for len(s.unsentChanges) > 0 {
		switch percentile := s.random.IntN(100); {
		case percentile < 10:
			s.now = s.now.Add(time.Duration(s.random.IntN(4000)) * time.Millisecond)
		case percentile < 25:
			s.sendDueChanges()
		case percentile < 40:
			s.sendWatermark(s.random.IntN(2), s.random.IntN(s.shardCount))
		case percentile < 45 && s.changePlan != nil:
			if !s.reconcilePlan() && s.random.IntN(4) == 0 {
				s.changePlan()
			}
		default:
			s.runRandomStep(s.workers)
		}
	}
}

// runToCompletion advances s.now until every retry, re-read and plan change is complete.
func (s *simulation) runToCompletion() {
	for remainingRounds := 4; remainingRounds > 0; remainingRounds-- {
		s.now = s.now.Add(time.Hour)
		for i := range 2 * s.shardCount {
			s.sendWatermark(i%2, i/2)
		}
		s.runUntilIdle()
		if s.reconcilePlan() {
			remainingRounds = 5
			require.Less(s.tb, s.now.Sub(toTime(0)), 600*time.Hour, "pending work: %v", s.plan.ListPendingWork())
		}
	}
	for _, worker := range s.workers {
		require.Empty(s.tb, s.listRecords(s.plan.Topics.GetDeadLetterTopic(worker.Stage.Name)))
	}
}

// sendDueChanges sends a few changes whose time has passed, out of order and with duplicates.
func (s *simulation) sendDueChanges() {
	for range 1 + s.random.IntN(5) {
		dueCount := slices.IndexFunc(s.unsentChanges, func(c *rowChange) bool { return toTime(c.second).After(s.now) })
		if dueCount < 0 {
			dueCount = len(s.unsentChanges)
		}
		var next *rowChange
		switch {
		case len(s.sentChanges) > 0 && s.random.IntN(5) == 0:
			next = s.sentChanges[s.random.IntN(len(s.sentChanges))]
		case dueCount > 0:
			next = s.takeUnsentChange(s.random.IntN(min(dueCount, 8)))
		default:
			return
		}
		s.broker.SendChange(s.plan.Topics.Changes, &change.Envelope{
			Op: change.Update, ID: []byte(next.getRowID()), Version: change.Version{uint64(next.version)},
			TimeMicros: toTime(next.second).UnixMicro(), TargetSource: getSourceName(next.sideIndex),
			Before: next.before.encodeJSON(), After: next.after.encodeJSON(),
		})
	}
}

// takeUnsentChange marks the change at index as sent. A topic keeps a row's records in order, so for a topic
// source it takes that row's earliest unsent change instead.
func (s *simulation) takeUnsentChange(index int) *rowChange {
	if selected := s.unsentChanges[index]; s.hasTopicSource && selected.sideIndex == 1 {
		index = slices.IndexFunc(s.unsentChanges, func(other *rowChange) bool {
			return other.sideIndex == 1 && other.getRowID() == selected.getRowID()
		})
	}
	taken := s.unsentChanges[index]
	s.sentChanges, s.unsentChanges = append(s.sentChanges, taken), slices.Delete(s.unsentChanges, index, index+1)
	return taken
}

func (s *simulation) sendWatermark(sideIndex, shard int) {
	watermark := change.Watermark{
		Source: getSourceName(sideIndex), Shard: shard, ShardCount: s.shardCount, TimeMicros: s.now.UnixMicro(),
	}
	for _, unsent := range s.unsentChanges {
		if unsent.sideIndex == sideIndex && unsent.shard == shard {
			watermark.TimeMicros = min(watermark.TimeMicros, toTime(unsent.second).UnixMicro())
		}
	}
	if sideIndex == 0 && s.snapshotEndSecond > 0 {
		watermark.CompleteFromMicros = toTime(s.snapshotEndSecond).UnixMicro()
		if watermark.TimeMicros < watermark.CompleteFromMicros {
			return
		}
	}
	s.broker.SendWatermarks(s.plan.Topics.Changes, watermark)
}

// summarizeCases folds the cases topic. A record may be repeated, but not with other contents.
func (s *simulation) summarizeCases() []caseSummary {
	summariesByID, openedIDs := map[string]caseSummary{}, map[string]bool{}
	for _, record := range s.listCaseRecords() {
		previous, isRepeated := summariesByID[record.ID]
		summary := caseSummary{
			Key: record.Key, OpenedSecond: toSecond(record.OpenedAt), ClosedSecond: previous.ClosedSecond,
			FailedChecks: record.FailedChecks,
		}
		for i := range summary.Rows {
			side := record.Sides[getSourceName(i)]
			summary.RowCounts[i] = side.RowCount
			for _, row := range side.Rows {
				summary.Rows[i] = append(summary.Rows[i], row.ID+" "+string(row.Fields))
			}
		}
		if isRepeated {
			require.Equal(s.tb, previous, summary, "case %s differs from its first record", record.ID)
		}
		if record.State == event.CaseOpen {
			openedIDs[record.ID] = true
		} else {
			require.True(s.tb, openedIDs[record.ID], "case %s was resolved before it was opened", record.ID)
			summary.ClosedSecond = toSecond(record.ClosedAt)
		}
		summariesByID[record.ID] = summary
	}
	return slices.Collect(maps.Values(summariesByID))
}

func (s *simulation) requireOldRevisionsDeleted() {
	for _, shard := range s.workers[matchWorker].Shards {
		for _, prefix := range []byte("adgqtkrou") { // The storage key prefixes that a revision ID follows.
			shard.Walk([]byte{prefix}, nil, math.MaxInt, func(storageKey, _ []byte) {
				require.Equal(s.tb, s.plan.Revisions[0].ID, binary.BigEndian.Uint32(storageKey), "prefix %c", prefix)
			})
		}
	}
}
