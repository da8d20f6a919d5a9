package stages_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
	"tallygate/stages"
	"tallygate/test/servers"
)

func TestRunReturnsNilWhenPlanRemovesStage(t *testing.T) {
	t.Parallel()
	// The provider is called by Run itself, before the first join, and before the first session.
	for removedAtCall := 1; removedAtCall <= 3; removedAtCall++ {
		for name, successor := range map[string]*stages.Stage{"removed": nil, "new ID": {Name: "test", Suffix: "-2"}} {
			t.Run(fmt.Sprint(name, " at call ", removedAtCall), func(t *testing.T) {
				f := newStatefulFixture(t)
				callCount := 0
				err := f.newRunner().Run(t.Context(), func(context.Context) (*stages.Stage, <-chan struct{}, error) {
					callCount++
					switch {
					case callCount < removedAtCall:
						return &f.stage, nil, nil
					case callCount == removedAtCall:
						return successor, nil, nil
					}
					return nil, nil, nil
				})
				require.NoError(t, err)
				require.GreaterOrEqual(t, callCount, removedAtCall)
			})
		}
	}
}

func TestNewGenerationRestartsSessionWithoutRebalance(t *testing.T) {
	f := newStatefulFixture(t)
	first, second, planChanged := f.stage, f.stage, make(chan struct{})
	second.Generation = 2
	stop := f.startProvider(func(context.Context) (*stages.Stage, <-chan struct{}, error) {
		select {
		case <-planChanged:
			return &second, nil, nil
		default:
			return &first, planChanged, nil
		}
	})
	f.produce(inputPartition, "a")
	f.expectProcessed("a")
	// A plan change that cancels a read of the input's retention causes a rejoin. The runner reads and caches the
	// retention after its first commit, and before its next report.
	f.waitForCommit(inputPartition, 1)
	countReports := func() int { return len(f.readValues(f.client.Topics.Status)) }
	reportCount := countReports()
	servers.WaitUntil(t, "a worker report", func() bool { return countReports() > reportCount })
	var hasRejoined atomic.Bool
	f.cluster.ControlKey(kmsg.JoinGroup.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		hasRejoined.Store(true)
		return nil, nil, false
	})
	require.Nil(t, f.fetchAcknowledgedCommits(2))

	close(planChanged)
	servers.WaitUntil(t, "a commit of generation 2", func() bool { return f.fetchAcknowledgedCommits(2) != nil })
	f.produce(inputPartition, "b")
	f.expectProcessed("ab")
	stop()
	require.False(t, hasRejoined.Load())
}

func (f *fixture) fetchAcknowledgedCommits(generation int64) map[kafka.Partition]kafka.Commit {
	commits, err := f.stage.FetchAcknowledgedCommits(f.Context(), f.client, generation)
	require.NoError(f, err)
	return commits
}

func TestPausedStageAcknowledgesGenerationWithoutProcessing(t *testing.T) {
	f := newFixture(t)
	f.produce(externalPartition, "a")
	f.runUntilProcessed("a 0 0 1")
	f.produce(externalPartition, "b")

	f.stage.Generation, f.stage.Control.Paused = 2, true
	stop := f.startStage()
	servers.WaitUntil(t, "a commit of generation 2", func() bool { return f.fetchAcknowledgedCommits(2) != nil })
	stop()
	require.Empty(t, f.takeProcessed(0))

	f.stage.Generation, f.stage.Control.Paused = 3, false
	f.runUntilProcessed("b 1 0 2")
}

// rejectNextProduce fails the next produce request for outputTopic with an error that the client does not retry.
func (f *fixture) rejectNextProduce() {
	outputID := f.cluster.TopicInfo(outputTopic.Name).TopicID
	f.cluster.ControlKey(kmsg.Produce.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		topic := request.(*kmsg.ProduceRequest).Topics[0]
		if topic.Topic != outputTopic.Name && topic.TopicID != outputID {
			return nil, nil, false
		}
		response := request.ResponseKind().(*kmsg.ProduceResponse)
		response.Topics = []kmsg.ProduceResponseTopic{{
			Topic: topic.Topic, TopicID: topic.TopicID,
			Partitions: []kmsg.ProduceResponseTopicPartition{{ErrorCode: kerr.TopicAuthorizationFailed.Code}},
		}}
		return response, nil, true
	})
}

func TestStateAndOffsetAreCommittedOnlyAfterOutputIsAcknowledged(t *testing.T) {
	f := newStatefulFixture(t)
	f.produce(inputPartition, "a")
	f.runUntilProcessed("a")

	f.produce(inputPartition, "b")
	f.rejectNextProduce()
	require.ErrorContains(t, f.runUntilFailure(), outputTopic.Name)
	f.expectProcessed("ab")
	require.EqualValues(t, 1, f.fetchCommit(inputPartition).Offset)

	f.runUntilProcessed("ab")
	require.EqualValues(t, 2, f.fetchCommit(inputPartition).Offset)
	require.Equal(t, []string{"a", "ab"}, f.readValues(outputTopic))
}

func TestProcessorErrorDeterminesRecovery(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		err      error
		isFatal  bool
		expected []string
	}{
		"stale generation restarts the session": {err: stages.ErrStaleGeneration, expected: []string{"ab"}},
		"corruption wipes the store":            {err: varint.ErrTruncated, expected: []string{"restored a", "ab"}},
		"any other error stops the stage":       {err: errors.New("injected"), isFatal: true},
	} {
		t.Run(name, func(t *testing.T) {
			f := newStatefulFixture(t)
			f.produce(inputPartition, "a")
			f.runUntilProcessed("a")
			f.produce(inputPartition, "b")
			f.stage.NewProcessor = func(task stages.TaskContext) (stages.Processor, error) {
				if err := test.err; err != nil {
					test.err = nil
					return processorFunc(func(*stages.Batch, *stages.Output) error { return err }), nil
				}
				return f.newConcatenatingProcessor(task)
			}
			if test.isFatal {
				require.EqualError(t, f.runUntilFailure(), "tallygate.input/0: injected")
			} else {
				f.runUntilProcessed(test.expected...)
			}
		})
	}
}

// newFailingProcessor logs each attempt as "value attemptCount", and fails it.
func (f *fixture) newFailingProcessor(stages.TaskContext) (stages.Processor, error) {
	return processorFunc(func(in *stages.Batch, out *stages.Output) error {
		attempts := slices.Clone(in.Retries)
		for _, record := range in.Records {
			attempts = append(attempts, stages.Retry{Value: record.Value, OrderingKey: 1, EventTime: 100})
		}
		for _, attempt := range attempts {
			f.logProcessed(fmt.Sprint(string(attempt.Value), " ", attempt.AttemptCount))
			if !out.ScheduleRetry(attempt) {
				out.AddDeadLetter(stages.DeadLetter{Cause: "failed"}, stages.DeadLetterInput{Value: attempt.Value})
			}
		}
		return nil
	}), nil
}

func TestRecordPassesEachDelayTopicAndBecomesDeadLetter(t *testing.T) {
	f := newStatefulFixture(t)
	f.stage.NewProcessor, f.stage.RetryDelays = f.newFailingProcessor, []time.Duration{0, time.Millisecond}
	f.produce(inputPartition, "a")
	f.runUntilProcessed("a 0", "a 1", "a 2")

	for tier := range 2 {
		require.EqualValues(t, 1, f.fetchCommit(topics.GetDelayTopic(inputTopic, tier).Partition(0)).Offset)
	}
	values := f.readValues(f.client.Topics.GetDeadLetterTopic("test"))
	require.Len(t, values, 1)
	letter, err := stages.DecodeDeadLetter([]byte(values[0]))
	require.NoError(t, err)
	require.Equal(t, &stages.DeadLetterInput{Partition: inputPartition, Value: []byte("a")}, letter.Input)
}

func TestPendingRetrySurvivesRestartAndRemovalOfItsTier(t *testing.T) {
	f := newStatefulFixture(t)
	f.stage.NewProcessor, f.stage.RetryDelays = f.newFailingProcessor, []time.Duration{time.Hour}
	f.produce(inputPartition, "a")
	f.runUntilProcessed("a 0")

	f.stage.NewProcessor = func(stages.TaskContext) (stages.Processor, error) {
		return processorFunc(func(_ *stages.Batch, out *stages.Output) error {
			return fmt.Errorf("first step: %s", fmt.Sprint(out.GetEarliestPendingTime(1)))
		}), nil
	}
	require.ErrorContains(t, f.runUntilFailure(), "first step: 100 true")

	f.stage.NewProcessor, f.stage.RetryDelays = f.newFailingProcessor, nil
	f.runUntilProcessed("a 1")
}

func TestStandbyTakesOverWithoutRestoring(t *testing.T) {
	f := newStatefulFixture(t)
	f.stage.StandbyCount = 1
	stopActive := f.startStage()
	f.produce(inputPartition, "a")
	f.expectProcessed("a")

	f.discardLocalState()
	stopStandby := f.startStage()
	f.expectProcessed("restored a")
	stopActive()
	f.produce(inputPartition, "b")
	f.expectProcessed("ab")
	stopStandby()
	require.Equal(t, []string{"a", "ab"}, f.readValues(outputTopic))
}

func TestHeartbeatsAreSentToTheGroupCoordinator(t *testing.T) {
	t.Parallel()
	for _, suffix := range []string{"-1", "-2", "-3", "-4"} { // The groups have different coordinators.
		t.Run(suffix, func(t *testing.T) {
			f := newFixture(t)
			f.stage.Suffix = suffix
			brokerIDs := make(chan int32, 1)
			f.cluster.ControlKey(kmsg.Heartbeat.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
				f.cluster.DropControl()
				brokerIDs <- f.cluster.CurrentNode()
				return nil, nil, false
			})
			f.startStage()
			servers.WaitUntil(t, "a heartbeat", func() bool { return len(brokerIDs) > 0 })
			require.Equal(t, f.cluster.CoordinatorFor(f.stage.GetGroupID(f.client.Topics)), <-brokerIDs)
		})
	}
}

func TestRepartitionedStageRemovesOnlyItsObsoleteStores(t *testing.T) {
	f := newStatefulFixture(t)
	for _, name := range []string{"other-3", "test", "test-3", "test-backup"} {
		require.NoError(t, os.Mkdir(filepath.Join(f.dataDirectory, name), 0o700))
	}
	f.stage.Suffix = "-7"
	f.produce(inputPartition, "a")
	f.runUntilProcessed("a")

	entries, err := os.ReadDir(f.dataDirectory)
	require.NoError(t, err)
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Name())
	}
	require.Equal(t, []string{"other-3", "test-7", "test-backup"}, names)
}
