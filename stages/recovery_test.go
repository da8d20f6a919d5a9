package stages_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"

	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
	"tallygate/state"
	"tallygate/test/servers"
)

// Each test starts with local state "ab" and committed offset 2.
func TestRecovery(t *testing.T) {
	t.Parallel()
	deleteInputBefore := func(f *fixture, offset int64) {
		require.NoError(f, f.cluster.DeleteRecords(inputTopic.Name, 0, offset))
	}
	for name, test := range map[string]struct {
		prepare func(*fixture)
		// expected is what the stage logs until it has processed one more record, "c".
		expected      []string
		expectedError string
	}{
		"local state is reused": {
			prepare:  func(*fixture) {},
			expected: []string{"abc"},
		},
		"missing state is restored from the input": {
			prepare:  (*fixture).discardLocalState,
			expected: []string{"restored a", "restored b", "abc"},
		},
		"local state covers deleted input": {
			prepare:  func(f *fixture) { deleteInputBefore(f, 2) },
			expected: []string{"abc"},
		},
		"state ahead of the commit is reused": {
			prepare:  func(f *fixture) { f.resetOffset(inputPartition, 1) },
			expected: []string{"abc"},
		},
		"state ahead of the commit is discarded after a repartition of the output": {
			prepare: func(f *fixture) {
				f.resetOffset(inputPartition, 1)
				f.stage.Generation, f.stage.OutputGeneration = 2, 2
			},
			expected: []string{"restored a", "ab", "abc"},
		},
		"recreated topic that is shorter than the commit": {
			prepare:       func(f *fixture) { f.recreateTopic(inputTopic.Name); f.resetOffset(inputPartition, 2) },
			expectedError: "has offsets 0 to 1, but group tallygate.test committed offset 2: the topic was recreated",
		},
		"recreated topic that is shorter than the state": {
			prepare:       func(f *fixture) { f.recreateTopic(inputTopic.Name); f.resetOffset(inputPartition, 0) },
			expectedError: "is at offset 2 of tallygate.input/0, which does not match Kafka's log",
		},
		"recreated topic with other records at the same offsets": {
			prepare: func(f *fixture) {
				f.recreateTopic(inputTopic.Name)
				f.produce(inputPartition, "x", "y")
			},
			expectedError: "is at offset 2 of tallygate.input/0, which does not match Kafka's log",
		},
		"unprocessed records were deleted": {
			prepare: func(f *fixture) {
				f.produce(inputPartition, "deleted")
				deleteInputBefore(f, 3)
			},
			expectedError: "has offsets 3 to 4, but group tallygate.test committed offset 2: Kafka deleted records",
		},
		"input topic has a size limit": {
			prepare: func(f *fixture) {
				limit := []kadm.AlterConfig{{Name: "retention.bytes", Value: new("1000000")}}
				_, err := f.admin.AlterTopicConfigs(f.Context(), limit, inputTopic.Name)
				require.NoError(f, err)
			},
			expectedError: "retention.bytes=1000000",
		},
		"commit metadata has a later format version": {
			prepare:       func(f *fixture) { f.commitOffset(inputPartition, kafka.Commit{Offset: 2, Metadata: "1/99/{} "}) },
			expectedError: `parse offset metadata "1/99/{} "`,
		},
		"checkpoint has a later format version": {
			prepare: func(f *fixture) {
				outbox := kafka.Outbox{}
				outbox.Add(topics.GetCheckpointTopic(inputTopic).Partition(0), kafka.Record{Key: []byte{state.FormatVersion + 1}})
				require.NoError(f, f.client.Produce(f.Context(), outbox))
			},
			expectedError: varint.ErrNewerFormat.Error(),
		},
		"neither state nor checkpoint covers deleted input": {
			prepare: func(f *fixture) {
				f.discardLocalState()
				deleteInputBefore(f, 1)
			},
			expectedError: "cannot be rebuilt: Kafka has deleted the records before offset 1",
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newStatefulFixture(t)
			f.produce(inputPartition, "a", "b")
			f.runUntilProcessed("a", "ab")
			test.prepare(f)
			f.produce(inputPartition, "c")
			if test.expectedError == "" {
				f.runUntilProcessed(test.expected...)
				require.EqualValues(t, 3, f.fetchCommit(inputPartition).Offset)
			} else {
				require.ErrorContains(t, f.runUntilFailure(), test.expectedError)
				require.Empty(t, f.takeProcessed(0))
			}
		})
	}
}

func TestCheckpointReplacesExpiredInput(t *testing.T) {
	f := newStatefulFixture(t)
	f.produceAt(time.Now().Add(-2*inputTopic.Retention), inputPartition, "a", "b")
	stop := f.startStage()
	f.expectProcessed("a", "ab")
	servers.WaitUntil(t, "the deletion of the expired input", func() bool {
		ranges, err := f.client.GetRanges(t.Context(), []kafka.Partition{inputPartition})
		require.NoError(t, err)
		return ranges[inputPartition].Start == 2
	})
	f.produce(inputPartition, "c")
	f.expectProcessed("abc")
	stop()

	f.discardLocalState()
	f.produce(inputPartition, "d")
	f.runUntilProcessed("restored c", "abcd")
	require.Equal(t, []string{"a", "ab", "abc", "abcd"}, f.readValues(outputTopic))
}
