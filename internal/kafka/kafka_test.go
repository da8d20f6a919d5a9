package kafka

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/kafka/embedded"
)

func newTestClient(t *testing.T) *Client {
	broker, err := embedded.Open("")
	require.NoError(t, err)
	t.Cleanup(broker.Close)
	c, err := NewClient(Options{Seeds: []string{broker.Address}, Log: slog.Default()})
	require.NoError(t, err)
	t.Cleanup(c.Close)
	return c
}

func TestFetchReturnsRecordsInProduceOrder(t *testing.T) {
	c, topic := newTestClient(t), Topic{Name: "t", PartitionCount: 2, Retention: time.Hour}
	require.NoError(t, c.EnsureTopics(t.Context(), topic))
	err := c.EnsureTopics(t.Context(), Topic{Name: "t", PartitionCount: 3})
	require.ErrorContains(t, err, "has 2 partitions; expected 3")
	retention, err := c.GetRetention(t.Context(), "t")
	require.NoError(t, err)
	require.Equal(t, time.Hour, retention)
	outbox := Outbox{}
	for i := range 3000 {
		outbox.Add(topic.Partition(1), Record{Value: fmt.Appendf(nil, "%01000d", i)})
	}
	require.NoError(t, c.Produce(t.Context(), outbox))
	require.EqualValues(t, 2999, outbox[topic.Partition(1)][2999].Offset)
	reader := c.NewReader()
	reader.Seek(topic.Partition(1), 5)
	for nextOffset := 5; nextOffset < 3000; {
		results, err := reader.Poll(t.Context(), time.Second)
		require.NoError(t, err)
		for _, f := range results {
			for _, r := range f.Records {
				require.Equal(t, fmt.Sprintf("%01000d", nextOffset), string(r.Value))
				nextOffset++
			}
		}
	}
	_, err = c.Fetch(t.Context(), topic.Partition(1), 5000)
	require.ErrorIs(t, err, ErrOutOfRange)
	err = c.ScanPartition(t.Context(), topic.Partition(1), 2999, 3001, func(*Record) error { return nil })
	require.ErrorIs(t, err, ErrOutOfRange)
}

func TestScanOmitsAbortedRecords(t *testing.T) {
	c := newTestClient(t)
	require.NoError(t, c.EnsureTopics(t.Context(), Topic{Name: "t", PartitionCount: 1}))
	producer, err := kgo.NewClient(kgo.SeedBrokers(c.Seeds...), kgo.TransactionalID("x"))
	require.NoError(t, err)
	defer producer.Close()
	for i, outcome := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit, kgo.TryAbort, kgo.TryCommit} {
		require.NoError(t, producer.BeginTransaction())
		require.NoError(t, producer.ProduceSync(t.Context(), &kgo.Record{Topic: "t", Value: fmt.Append(nil, i)}).FirstErr())
		require.NoError(t, producer.EndTransaction(t.Context(), outcome))
	}
	var values []string
	require.NoError(t, c.ScanTopic(t.Context(), "t", func(_ Partition, r *Record) error {
		values = append(values, string(r.Value))
		return nil
	}))
	require.Equal(t, []string{"1", "3"}, values)
}

func TestGroupMembersSplitPartitionsAndCommit(t *testing.T) {
	c, topic := newTestClient(t), Topic{Name: "t", PartitionCount: 4}
	require.NoError(t, c.EnsureTopics(t.Context(), topic))
	group := Group{Name: "g", Topics: []string{"t"}, StandbyCount: 1}
	group.ListPartitions = func(ctx context.Context) ([]Partition, error) { return c.ListPartitions(ctx, "t") }
	ctx, stop := context.WithCancel(t.Context())
	assignments, done := make(chan Assignment, 2), make(chan error, 2)
	first := make(chan struct{}, 1)
	for i := range 2 {
		if i == 1 {
			<-first // The first member then detects the rebalance through its heartbeat.
		}
		go func() {
			done <- c.JoinGroup(ctx, group, func(ctx context.Context, s *Session) error {
				if len(s.Active) == 4 && len(first) == 0 {
					first <- struct{}{}
				}
				if len(s.Active) == 2 {
					if err := s.Commit(ctx, map[Partition]Commit{s.Active[0]: {7, "note"}}); err != nil {
						return err
					}
					assignments <- s.Assignment
				}
				<-ctx.Done()
				return nil
			})
		}()
	}
	a, b := <-assignments, <-assignments
	stop()
	require.NoError(t, <-done)
	require.NoError(t, <-done)
	require.ElementsMatch(t, a.Active, b.Standby)
	commits, err := c.FetchCommits(t.Context(), "g", a.Active)
	require.NoError(t, err)
	require.Equal(t, map[Partition]Commit{a.Active[0]: {7, "note"}}, commits)
}

func TestAssignmentIsEvenAndSticky(t *testing.T) {
	r := rand.New(rand.NewPCG(3, 3))
	for range 200 {
		var partitions []Partition
		for i := range 1 + r.IntN(40) {
			partitions = append(partitions, Partition{fmt.Sprint(r.IntN(3)), int32(i)})
		}
		before := assignPartitions(partitions, make([]Assignment, 1+r.IntN(6)), 1)
		after := assignPartitions(partitions, append(slices.Clone(before), Assignment{}), 1)
		var all []Partition
		for i, assignment := range after {
			all = append(all, assignment.Active...)
			require.InDelta(t, len(partitions)/len(after), len(assignment.Active), 1)
			if i < len(before) {
				require.Subset(t, before[i].Active, assignment.Active, "only the new member gains partitions")
			}
		}
		require.ElementsMatch(t, partitions, all)
	}
}
