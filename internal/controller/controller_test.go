package controller

import (
	"context"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/frame"
)

// committedOffset is that of every group in every partition.
const committedOffset = 100

// fakeCluster implements cluster. The embedded interface is nil, so an unexpected call panics.
type fakeCluster struct {
	cluster
	// generationsByStage has the last generation that all tasks of a stage have committed.
	generationsByStage map[string]int64
	isStateExported    bool
	// startOffset is the first retained offset of every partition, and earliestTime is that record's time.
	startOffset    int64
	earliestTime   time.Time
	isReplaced     bool
	backfillOffset int64
	matchStatuses  map[string]topics.Entry[event.MatchStatus]

	createdTopics, deletedTopics, sealedPartitions []string
}

func (c *fakeCluster) EnsureTopics(_ context.Context, list ...kafka.Topic) error {
	for _, topic := range list {
		c.createdTopics = append(c.createdTopics, topic.Name)
	}
	return nil
}

func (*fakeCluster) ExtendRetention(context.Context, ...kafka.Topic) error { return nil }

func (c *fakeCluster) DeleteTopics(_ context.Context, names ...string) error {
	c.deletedTopics = append(c.deletedTopics, names...)
	return nil
}

func (c *fakeCluster) Produce(_ context.Context, outbox kafka.Outbox) error {
	for partition, records := range outbox {
		var entry frame.Entry
		if err := frame.DecodeEntries(records[len(records)-1].Value, &entry, func([]byte) {}); err != nil {
			return err
		}
		if entry.Kind == frame.KindSeal {
			c.sealedPartitions = append(c.sealedPartitions, fmt.Sprint(partition.Topic, "/", partition.Index))
		}
	}
	return nil
}

func newPartitionMap[T any](partitions []kafka.Partition, value T) map[kafka.Partition]T {
	values := map[kafka.Partition]T{}
	for _, partition := range partitions {
		values[partition] = value
	}
	return values
}

func (c *fakeCluster) FetchCommits(_ context.Context, _ string, partitions []kafka.Partition) (commitMap, error) {
	return newPartitionMap(partitions, kafka.Commit{Offset: c.backfillOffset}), nil
}

func (c *fakeCluster) GetRanges(_ context.Context, partitions []kafka.Partition) (rangeMap, error) {
	return newPartitionMap(partitions, kafka.Range{Start: c.startOffset}), nil
}

func (c *fakeCluster) GetRetainedRanges(
	_ context.Context, partitions []kafka.Partition, _, _ time.Time,
) (rangeMap, time.Time, error) {
	return newPartitionMap(partitions, kafka.Range{Start: c.startOffset}), c.earliestTime, nil
}

func (c *fakeCluster) GetFirstRecordTime(context.Context, kafka.Partition, kafka.Range) (time.Time, error) {
	return c.earliestTime, nil
}

func (c *fakeCluster) fetchAcknowledgedCommits(_ context.Context, s *stages.Stage, generation int64) (commitMap, error) {
	if c.generationsByStage[s.Name] < generation {
		return nil, nil
	}
	commit := kafka.Commit{Offset: committedOffset, Metadata: fmt.Sprint(c.generationsByStage[s.Name])}
	if c.isStateExported {
		commit.Metadata += " " + stages.MetadataStateExported
	}
	return newPartitionMap(s.ListStaticPartitions(), commit), nil
}

func (c *fakeCluster) isRangeReplaced(context.Context, *stages.OffsetRange) (bool, error) {
	return c.isReplaced, nil
}

func (*fakeCluster) listOwnedTopics(_ context.Context, stage *stages.Stage) ([]kafka.Topic, error) {
	return stage.Inputs, nil
}

func (c *fakeCluster) fetchMatchStatuses(context.Context) (map[string]topics.Entry[event.MatchStatus], error) {
	return c.matchStatuses, nil
}

// fixture has a reconciler, a fakeCluster and an in-memory plan log.
type fixture struct {
	*fakeCluster
	t          *testing.T
	plans      *plan.Log
	reconciler reconciler
}

// topologySettings has the parts of the topology that the tests edit.
type topologySettings struct {
	filter                                 string
	mapPartitionCount, matchPartitionCount int
}

var initialSettings = topologySettings{"row.n > 0", 2, 2}

func parseTopology(t *testing.T, settings topologySettings) *config.Topology {
	topology, err := config.Parse("topology.yaml", fmt.Appendf(nil, `
databases: {shop: {url: "mysql://host"}}
sources: {a: {table: shop.a}}
stages: {filter: {partitions: 1}, map: {partitions: %d}, match: {partitions: %d}}
rules: {rule: {sides: {a: {key: row.k, filter: %s}}, check: sum(a.n) == 0}}`,
		settings.mapPartitionCount, settings.matchPartitionCount, settings.filter))
	require.NoError(t, err)
	topology.Kafka = &config.Kafka{Prefix: "test."}
	return topology
}

// startRollout publishes settings as the successor of initialSettings.
func startRollout(t *testing.T, settings topologySettings) *fixture {
	plans, first, err := plan.NewInMemoryLog(parseTopology(t, initialSettings))
	require.NoError(t, err)
	topology := parseTopology(t, settings)
	_, err = plans.PublishTopology(t.Context(), first.Version, topology, plan.RebuildRequest{}, "test", plan.OriginApply)
	require.NoError(t, err)
	fake := &fakeCluster{
		generationsByStage: map[string]int64{}, matchStatuses: map[string]topics.Entry[event.MatchStatus]{},
	}
	return &fixture{fakeCluster: fake, t: t, plans: plans, reconciler: reconciler{cluster: fake}}
}

func (f *fixture) getPlan() *plan.Plan {
	latest, err := f.plans.GetLatest()
	require.NoError(f.t, err)
	return latest
}

// expectTransition reconciles once, and publishes the result unless expected is "".
func (f *fixture) expectTransition(expected string) {
	f.t.Helper()
	f.reconciler.current, f.reconciler.next = f.getPlan(), f.getPlan().NewSuccessor()
	actual, err := f.reconciler.reconcile(f.t.Context())
	require.NoError(f.t, err)
	require.Equal(f.t, expected, actual)
	if actual != "" {
		require.NoError(f.t, f.plans.PublishState(f.t.Context(), f.reconciler.next, nil))
	}
}

// commitLatestPlan makes all tasks of the named stages commit under the latest generation.
func (f *fixture) commitLatestPlan(stageNames ...string) {
	for _, name := range stageNames {
		f.generationsByStage[name] = f.getPlan().Generation
	}
}

func (f *fixture) acknowledgeTopology() {
	f.expectTransition("")
	f.commitLatestPlan("filter")
	f.expectTransition("the filter stage acknowledged the topology")
}

func (f *fixture) reportCaughtUp(partitionIndex int) {
	status := event.MatchStatus{BackfilledRevisionIDs: []uint32{f.getPlan().FindRule("rule").ID}}
	f.matchStatuses[strconv.Itoa(partitionIndex)] = topics.Entry[event.MatchStatus]{Value: status}
}

func TestRevisionIsPromotedWhenEveryPartitionHasCaughtUp(t *testing.T) {
	f := startRollout(t, topologySettings{"row.n > 1", 2, 3})
	f.startOffset = 10
	f.acknowledgeTopology()
	ranges := f.getPlan().Backfill.Ranges
	require.Len(t, ranges, 1)
	require.Equal(t, [2]int64{10, committedOffset}, [2]int64{ranges[0].From, ranges[0].Until})

	f.reportCaughtUp(0)
	f.expectTransition("")
	f.reportCaughtUp(1)
	f.expectTransition("promoted the rule revisions whose backfill is complete")
	require.Nil(t, f.getPlan().Backfill)
	require.Len(t, f.getPlan().Revisions, 1)
	f.expectTransition("started repartitioning stage match") // It has waited for the backfill.
}

func TestBackfillSkipsDeletedRecords(t *testing.T) {
	for name, test := range map[string]struct {
		backfillOffset, startOffset int64
		isReplaced                  bool
		expectedFrom                int64
		// expectedTransition is a format for the topic's name.
		expectedTransition string
	}{
		"retention is behind the backfill": {backfillOffset: 50, startOffset: 40},
		"retention has overtaken the backfill": {
			backfillOffset: 30, startOffset: 40, expectedFrom: 40,
			expectedTransition: "Kafka deleted records of topic %s before their backfill",
		},
		"the topic was recreated": {
			isReplaced: true, expectedFrom: committedOffset,
			expectedTransition: "topic %s was recreated or truncated before its backfill",
		},
		"the topic was recreated after the backfill": {backfillOffset: committedOffset, isReplaced: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := startRollout(t, topologySettings{"row.n > 1", 2, 2})
			f.acknowledgeTopology()
			f.backfillOffset, f.startOffset, f.isReplaced = test.backfillOffset, test.startOffset, test.isReplaced
			f.earliestTime = time.Now()
			topic := f.getPlan().Topics.Changes.Name
			if test.expectedTransition != "" {
				f.expectTransition(fmt.Sprintf(test.expectedTransition, topic))
				require.NotZero(t, f.getPlan().Backfill.EarliestTimesMicros[topic])
			}
			f.expectTransition("")
			require.Equal(t, test.expectedFrom, f.getPlan().Backfill.Ranges[0].From)
		})
	}
}

func TestRepartition(t *testing.T) {
	for stageName, test := range map[string]struct {
		settings  topologySettings
		producers [2]string
	}{
		plan.MapStage:   {topologySettings{initialSettings.filter, 3, 2}, [2]string{"filter", "map"}},
		plan.MatchStage: {topologySettings{initialSettings.filter, 2, 3}, [2]string{"map", "reread"}},
	} {
		t.Run(stageName, func(t *testing.T) {
			f := startRollout(t, test.settings)
			getInputTopic := func() string {
				return f.getPlan().GetInputTopic(stageName, *f.getPlan().GetLayout(stageName)).Name
			}
			oldTopic := getInputTopic()
			f.acknowledgeTopology()
			f.expectTransition("started repartitioning stage " + stageName)
			require.NotEqual(t, oldTopic, getInputTopic())
			require.Contains(t, f.createdTopics, getInputTopic())

			f.commitLatestPlan(test.producers[0])
			f.expectTransition("")
			require.Empty(t, f.sealedPartitions, "one producer has not paused")
			f.commitLatestPlan(test.producers[1], stageName)
			f.expectTransition("")
			f.isStateExported = true
			f.expectTransition("finished repartitioning stage " + stageName)
			require.ElementsMatch(t, []string{oldTopic + "/0", oldTopic + "/1"}, f.sealedPartitions)

			f.expectTransition("")
			require.Empty(t, f.deletedTopics, "the tasks can still be consuming the old topic")
			f.commitLatestPlan(plan.MapStage, plan.MatchStage)
			f.expectTransition("the old topics are deleted")
			require.Equal(t, []string{oldTopic}, f.deletedTopics)
			f.expectTransition("")
		})
	}
}
