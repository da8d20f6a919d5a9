package stages_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/kafka"
	"tallygate/stages"
)

// electLeader starts a new leader epoch, whose broker reports that the previous one ended at endOffset.
func (f *fixture) electLeader(endOffset int64) {
	f.cluster.ControlKey(kmsg.OffsetForLeaderEpoch.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		response := request.ResponseKind().(*kmsg.OffsetForLeaderEpochResponse)
		response.Topics = []kmsg.OffsetForLeaderEpochResponseTopic{{
			Topic: "pay", Partitions: []kmsg.OffsetForLeaderEpochResponseTopicPartition{{EndOffset: endOffset}},
		}}
		return response, nil, true
	})
	require.NoError(f, f.cluster.MoveTopicPartition("pay", 0, 1-f.cluster.LeaderFor("pay", 0)))
}

// getCompleteSince returns the time from which the topic has every record, or zero if it has all since start.
func (f *fixture) getCompleteSince(start time.Time) time.Time {
	_, since, err := f.client.GetRetainedRanges(f.Context(), []kafka.Partition{externalPartition}, start, time.Time{})
	require.NoError(f, err)
	return since
}

func TestRecreatedTopicIsReadFromItsStart(t *testing.T) {
	t.Parallel()
	for _, isStopped := range []bool{false, true} {
		for _, recordCount := range []int{1, 2, 3} {
			t.Run(fmt.Sprint("stopped=", isStopped, " records=", recordCount), func(t *testing.T) {
				f := newFixture(t)
				f.produce(externalPartition, "a", "b")
				stop := f.startStage()
				f.expectProcessed("a 0 0 1", "b 1 0 2")
				require.Zero(t, f.getCompleteSince(time.Time{}))
				for incarnation, count := 1, 2; incarnation <= 2; incarnation++ {
					if isStopped {
						stop()
					}
					recreationTime := time.Now()
					f.recreateTopic("pay")
					f.produce(externalPartition, slices.Repeat([]string{"c"}, recordCount)...)
					require.True(t, f.getCompleteSince(time.Time{}).After(recreationTime), "before the stage has resumed")
					if isStopped {
						stop = f.startStage()
					}
					var expected []string
					for offset := range recordCount {
						count++
						expected = append(expected, fmt.Sprint("c ", offset, incarnation, count))
					}
					f.expectProcessed(expected...)
					require.WithinRange(t, f.getCompleteSince(time.Time{}), recreationTime, time.Now())
					require.Zero(t, f.getCompleteSince(time.Now()), "a later start time needs no lost record")
				}
			})
		}
	}
}

func TestLeaderChangeRereadsOnlyAfterTruncation(t *testing.T) {
	f := newFixture(t)
	f.produce(externalPartition, "a", "b")
	stop := f.startStage()
	f.expectProcessed("a 0 0 1", "b 1 0 2")
	f.electLeader(2)
	f.produce(externalPartition, "c")
	f.expectProcessed("c 2 0 3")
	require.Zero(t, f.getCompleteSince(time.Time{}))

	f.electLeader(1)
	f.expectProcessed("b 1 1 4", "c 2 1 5")
	require.NotZero(t, f.getCompleteSince(time.Time{}))
	stop()

	// A bounded stage assigns each record the incarnation in which it was first read.
	commit := f.waitForCommit(externalPartition, 3)
	offsetRange := stages.OffsetRange{Partition: externalPartition, Until: 3, CommitMetadata: commit.Metadata}
	f.stage.Name, f.stage.ExternalTopics, f.stage.OffsetRanges = "replay", nil, []stages.OffsetRange{offsetRange}
	f.runUntilProcessed("a 0 0 1", "b 1 1 2", "c 2 1 3")
	for _, expected := range []bool{false, true} {
		isReplaced, err := stages.IsRangeReplaced(t.Context(), f.client, &offsetRange)
		require.NoError(t, err)
		require.Equal(t, expected, isReplaced)
		f.recreateTopic("pay")
	}
}

func TestStartTimeAppliesOnlyToExistingPartitions(t *testing.T) {
	f := newFixture(t)
	longAgo := time.UnixMilli(1) // All records are older than the start time.
	f.produceAt(longAgo, externalPartition, "skipped")
	f.stage.ExternalTopics = map[string]time.Time{"pay": time.Now(), "later": time.Now()}
	stop := f.startStage()
	f.waitForCommit(externalPartition, 1)
	stop()

	f.expireOffsets()
	_, err := f.admin.CreatePartitions(t.Context(), 1, "pay")
	require.NoError(t, err)
	f.produceAt(longAgo, externalPartition, "a")
	f.produceAt(longAgo, kafka.Partition{Topic: "pay", Index: 1}, "a", "a")
	f.startStage()
	require.ElementsMatch(t, []string{"a 0 0 1", "a 1 0 1", "a 1 0 2"}, f.takeProcessed(3))

	require.NoError(t, f.cluster.CreateTopic("later", 1, nil))
	f.produceAt(longAgo, kafka.Partition{Topic: "later"}, "b")
	f.expectProcessed("b 0 0 1")
}

func TestTopicThatIsAddedAgainIgnoresItsOldOffset(t *testing.T) {
	f := newFixture(t)
	f.produce(externalPartition, "a")
	f.runUntilProcessed("a 0 0 1")
	f.produce(externalPartition, "deleted", "b")
	require.NoError(t, f.cluster.DeleteRecords("pay", 0, 2))
	f.stage.AddedTopics = []string{"pay"}
	f.runUntilProcessed("b 2 0 2")
}

func TestExpiredOffsetsAreRestoredFromBackup(t *testing.T) {
	t.Parallel()
	// A stateful stage counts record "a" again while it restores its state.
	for isStateful, expected := range map[bool]string{false: "b 1 0 2", true: "b 1 0 3"} {
		t.Run(fmt.Sprint("stateful=", isStateful), func(t *testing.T) {
			f := newStatefulFixture(t)
			f.stage.Stateful, f.stage.NewProcessor = isStateful, f.newLoggingProcessor
			f.produce(inputPartition, "a")
			f.runUntilProcessed("a 0 0 1")
			f.expireOffsets()
			f.discardLocalState()
			f.produce(inputPartition, "b")
			f.runUntilProcessed(expected)
		})
	}
}

func TestOffsetResetKeepsTheIncarnation(t *testing.T) {
	f := newFixture(t)
	stop := f.startStage()
	f.produce(externalPartition, "a")
	f.expectProcessed("a 0 0 1")
	f.recreateTopic("pay")
	f.produce(externalPartition, "b", "c")
	f.expectProcessed("b 0 1 2", "c 1 1 3")
	stop()
	f.resetOffset(externalPartition, 1)
	f.runUntilProcessed("c 1 1 1")
}
