package simulation

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/cockroachdb/pebble/v2/vfs"
	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/database"
	"tallygate/internal/kafka"
	"tallygate/state"
)

const day = 24 * time.Hour

// The definitions of the sources a and b.
const (
	tableA, tableB = "table: s.a", "table: s.b"
	topicA, topicB = "topic: a, id: row.id", "topic: b, id: row.id"
)

// scenario runs the rule sum(a.n) == sum(b.n) on a cluster with one partition for each stage, without faults.
type scenario struct {
	*cluster
	sourceTables
	lastVersion uint64
	// rereadError, if set, is the result of every re-read.
	rereadError error
}

func startScenario(tb testing.TB, sourceA, sourceB, ruleOptions string) *scenario {
	return startScenarioWithState(tb, sourceA, sourceB, ruleOptions, newMemoryOptions(vfs.NewMem()))
}

func startScenarioWithState(tb testing.TB, sourceA, sourceB, ruleOptions string, options state.Options) *scenario {
	s := &scenario{sourceTables: sourceTables{{}, {}}}
	s.cluster = startCluster(tb, fmt.Sprintf(`
databases: {server: {url: "mysql://host"}}
sources: {a: {%s}, b: {%s}}
stages: {filter: {partitions: 1}, map: {partitions: 1, retries: [1s]}, match: {partitions: 1}, alert: {partitions: 1}}
rules: {rule: {sides: {a: {filter: row.paid, key: row.k}, b: {key: row.k}}, check: sum(a.n) == sum(b.n), %s}}`,
		sourceA, sourceB, ruleOptions), s, options)
	return s
}

func (s *scenario) Reread(ctx context.Context, source string, columns, values []string) ([]database.Row, error) {
	if s.rereadError != nil {
		return nil, s.rereadError
	}
	return s.sourceTables.Reread(ctx, source, columns, values)
}

// sendChange sends envelope with the next version. Its time defaults to s.now.
func (s *scenario) sendChange(side int, envelope change.Envelope) {
	s.lastVersion++
	envelope.Version, envelope.TargetSource = change.Version{s.lastVersion}, getSourceName(side)
	if envelope.TimeMicros == 0 {
		envelope.TimeMicros = s.now.UnixMicro()
	}
	s.broker.SendChange(s.plan.Topics.Changes, &envelope)
}

// writeRow changes a table and sends the change. A nil after deletes the row.
func (s *scenario) writeRow(side int, id string, after *sourceRow) {
	before := s.sourceTables[side][id]
	envelope := change.Envelope{Op: change.Update, ID: []byte(id), Before: before.encodeJSON(), After: after.encodeJSON()}
	s.sourceTables[side][id] = after
	if after == nil {
		envelope.Op = change.Delete
		delete(s.sourceTables[side], id)
	} else if before == nil {
		envelope.Op = change.Create
	}
	s.sendChange(side, envelope)
}

func (s *scenario) writePair(key, amount int) {
	for side := range 2 {
		s.writeRow(side, fmt.Sprintf("s.%s/%d", getSourceName(side), key), &sourceRow{key, amount, true})
	}
}

// advanceWatermarks advances s.now and both watermarks by duration, and runs the stages until they are idle.
func (s *scenario) advanceWatermarks(duration time.Duration) {
	s.now = s.now.Add(duration)
	s.broker.SendWatermarks(s.plan.Topics.Changes,
		change.Watermark{Source: "a", ShardCount: 1, TimeMicros: s.now.UnixMicro()},
		change.Watermark{Source: "b", ShardCount: 1, TimeMicros: s.now.UnixMicro()})
	fetchAll := func(partition kafka.Partition, offset int64) *kafka.FetchResult {
		return s.broker.Fetch(partition, offset, math.MaxInt)
	}
	for isBusy := true; isBusy; {
		isBusy = false
		for _, worker := range s.workers {
			if slices.ContainsFunc(worker.Tasks, s.hasWork) {
				outbox := s.runStep(worker.Tasks[0], fetchAll)
				s.broker.WriteRecords(outbox)
				require.NoError(s.tb, worker.Tasks[0].CompleteStep(outbox))
				isBusy = true
			}
		}
	}
}

// advanceTime is advanceWatermarks followed by three more seconds, in which re-reads and their retries complete.
func (s *scenario) advanceTime(duration time.Duration) {
	for _, increment := range []time.Duration{duration, time.Second, time.Second, time.Second} {
		s.advanceWatermarks(increment)
	}
}

// requireVerdicts compares the verdicts of the keys 0, 1 and so on with expected. A case is written as its difference.
func (s *scenario) requireVerdicts(expected ...string) {
	s.tb.Helper()
	var actual []string
	for key := range expected {
		if status := s.inspectKey(fmt.Sprint(key)); status.Case != nil {
			actual = append(actual, status.Case.Difference.String())
		} else {
			actual = append(actual, string(status.Verdict))
		}
	}
	require.Equal(s.tb, expected, actual)
}
