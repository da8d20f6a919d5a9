package dispatch

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
	"tallygate/stages"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

var seedCount = flag.Uint64("seeds", 10, "number of random scenarios for the property test")

// baseTopology has one partition. No test connects to its addresses.
const baseTopology = `
kafka: {brokers: ["127.0.0.1:1"]}
receivers:
  hook: {webhook: "http://127.0.0.1:1"}
  chat: {slack: "http://127.0.0.1:1"}
  pager: {alertmanager: "http://127.0.0.1:1"}
teams: {payments: {receivers: [hook, chat]}}
`

// mockSender records its calls, and returns the result of respond.
type mockSender struct {
	respond            func(ctx context.Context) error
	mu                 sync.Mutex
	callTimes          []time.Time
	deliveredIDsByRule map[string][]string
}

func newMockSender(respond func(context.Context) error) *mockSender {
	return &mockSender{respond: respond, deliveredIDsByRule: map[string][]string{}}
}

func (s *mockSender) Send(ctx context.Context, message *receiver.Message) error {
	s.mu.Lock()
	s.callTimes = append(s.callTimes, time.Now())
	s.mu.Unlock()
	err := s.respond(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	if err == nil {
		s.deliveredIDsByRule[message.Rule] = append(s.deliveredIDsByRule[message.Rule], message.ID)
	}
	return err
}

// fixture runs the stage on in-memory partitions. It requires the fake clock of synctest.
type fixture struct {
	t          *testing.T
	topics     topics.Catalog
	stage      *stages.Stage
	partitions map[kafka.Partition][]kafka.Record
	commits    map[kafka.Partition]kafka.Commit

	task       *stages.Task
	taskCtx    context.Context
	cancelTask context.CancelFunc
}

// newFixture sets stages.alert.retries to the comma-separated retryDelays, unless it is empty.
func newFixture(t *testing.T, retryDelays string, senders map[string]receiver.Sender) *fixture {
	if retryDelays != "" {
		retryDelays = ", retries: [" + retryDelays + "]"
	}
	topology, err := config.Parse("topology.yaml", []byte(baseTopology+"stages: {alert: {partitions: 1"+retryDelays+"}}"))
	require.NoError(t, err)
	f := &fixture{t: t, topics: plan.NewCatalog(topology), partitions: map[kafka.Partition][]kafka.Record{}}
	getSenders := func() (map[string]receiver.Sender, error) { return senders, nil }
	f.stage = NewStage(&plan.Plan{Topology: topology, Topics: f.topics}, getSenders, slog.New(slog.DiscardHandler))
	f.stage.Name = "alert"
	f.startTask()
	return f
}

func (f *fixture) startTask() {
	f.taskCtx, f.cancelTask = context.WithCancel(f.t.Context())
	input := f.topics.Deliveries.Partition(0)
	var err error
	f.task, err = stages.NewTask(f.stage, f.topics, stages.TaskContext{Partition: input, PartitionCount: 1}, f.commits)
	require.NoError(f.t, err)
	for _, delayPartition := range f.stage.ListTaskPartitions(input)[1:] {
		uncommitted := f.partitions[delayPartition][f.commits[delayPartition].Offset:]
		require.NoError(f.t, f.task.TrackPendingRetries(delayPartition, uncommitted))
	}
}

// produce appends outbox to the partitions, and assigns offsets and timestamps as a broker does.
func (f *fixture) produce(outbox kafka.Outbox) {
	for partition, records := range outbox {
		for i := range records {
			records[i].Offset = int64(len(f.partitions[partition]) + i)
			records[i].TimeMillis = cmp.Or(records[i].TimeMillis, time.Now().UnixMilli())
		}
		f.partitions[partition] = append(f.partitions[partition], records...)
	}
}

// produceRequest uses sequence as the message's ID too.
func (f *fixture) produceRequest(receiverName string, sequence int64, message receiver.Message) {
	message.ID = fmt.Sprint(sequence)
	request := notification.DeliveryRequest{Receiver: receiverName, Sequence: sequence, CreatedMillis: sequence,
		Message: message}
	f.produce(kafka.Outbox{f.topics.Deliveries.Partition(0): {{Value: event.Marshal(&request)}}})
}

// runStep restarts the task if shouldCrash is set, after its output is produced and before its offsets are committed.
func (f *fixture) runStep(shouldCrash bool) {
	f.task.ListFetchOffsets(func(partition kafka.Partition, offset int64) {
		if records := f.partitions[partition]; offset >= 0 {
			f.task.AddRecords(&kafka.FetchResult{Partition: partition, Records: records[offset:],
				NextOffset: int64(len(records))})
		}
	})
	outbox, err := f.task.RunStep(f.taskCtx, time.Now())
	require.NoError(f.t, err)
	f.produce(outbox)
	if shouldCrash {
		f.cancelTask()
		f.startTask()
		return
	}
	require.NoError(f.t, f.task.CompleteStep(outbox))
	f.commits = f.task.GetCommits()
	time.Sleep(pollDelay)
}

func (f *fixture) runFor(duration time.Duration) {
	for deadline := time.Now().Add(duration); time.Now().Before(deadline); {
		f.runStep(false)
	}
	synctest.Wait()
}

func readTopic[T any](f *fixture, topic kafka.Topic) []T {
	records := f.partitions[topic.Partition(0)]
	decoded := make([]T, len(records))
	for i, record := range records {
		require.NoError(f.t, json.Unmarshal(record.Value, &decoded[i]))
	}
	return decoded
}

func TestOrderAndRateLimitHoldAcrossFailuresAndCrashes(t *testing.T) {
	for seed := range *seedCount {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) { checkOrderAndRateLimit(t, seed) })
		})
	}
}

func checkOrderAndRateLimit(t *testing.T, seed uint64) {
	random, failureRandom := rand.New(rand.NewPCG(seed, 1)), rand.New(rand.NewPCG(seed, 2))
	recoveryTime := time.Now().Add(time.Minute)
	chat := newMockSender(func(context.Context) error {
		if time.Now().Before(recoveryTime) && failureRandom.IntN(2) == 0 {
			return errors.New("unavailable")
		}
		return nil
	})
	f := newFixture(t, "", map[string]receiver.Sender{"chat": chat})
	expectedIDsByRule := map[string][]string{}
	for sequence := int64(1); sequence <= 20; f.runStep(random.IntN(15) == 0) {
		rule := fmt.Sprint(random.IntN(3))
		if random.IntN(10) == 0 {
			for range 1 + random.IntN(2) {
				f.produceRequest("chat", sequence, receiver.Message{Rule: rule})
			}
			expectedIDsByRule[rule] = append(expectedIDsByRule[rule], fmt.Sprint(sequence))
			sequence++
		}
	}
	f.runFor(3 * time.Minute)
	for rule, expectedIDs := range expectedIDsByRule {
		require.Equal(t, expectedIDs, slices.Compact(chat.deliveredIDsByRule[rule]),
			"a crash may duplicate only the last message")
	}
	for i, callTime := range chat.callTimes[1:] {
		require.GreaterOrEqual(t, callTime.Sub(chat.callTimes[i]), time.Second)
	}
}

func TestUnresponsiveReceiverDelaysNoOtherAndIsDeadLettered(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		hook := newMockSender(func(context.Context) error { return nil })
		chat := newMockSender(func(ctx context.Context) error {
			_ = retry.Sleep(ctx, receiver.RequestTimeout)
			return errors.New("timeout")
		})
		f := newFixture(t, "1s", map[string]receiver.Sender{"hook": hook, "chat": chat})
		f.produceRequest("chat", 1, receiver.Message{Rule: "a"})
		f.runFor(2 * time.Second)
		f.produceRequest("hook", 2, receiver.Message{Rule: "a"})
		f.runFor(500 * time.Millisecond)
		require.Equal(t, []string{"2"}, hook.deliveredIDsByRule["a"])

		f.runFor(time.Minute)
		var outcomes []string
		for _, entry := range readTopic[event.Delivery](f, f.topics.History) {
			outcomes = append(outcomes, entry.Receiver+" "+entry.Outcome)
		}
		require.Equal(t, []string{"hook delivered", "chat failed", "chat given up"}, outcomes)
		require.Len(t, f.partitions[f.topics.GetDeadLetterTopic("alert").Partition(0)], 1)
		records := readTopic[notification.Record](f, f.topics.Notifications)
		require.Equal(t, []string{"2", "1"}, []string{records[0].AckedMessageID, records[len(records)-1].AckedMessageID})
	})
}

func TestDeadLetteredMessageIsReportedOnceToTheTeamsOtherReceivers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		rejecting := newMockSender(func(context.Context) error { return retry.MarkPermanent(errors.New("HTTP 410")) })
		f := newFixture(t, "", map[string]receiver.Sender{"hook": rejecting, "chat": rejecting})
		f.produceRequest("chat", 1,
			receiver.Message{Type: receiver.CaseOpened, Team: "payments", Summary: "1 case opened"})
		f.produceRequest("hook", 2, receiver.Message{Type: receiver.Undelivered, Team: "payments"})
		f.runFor(5 * time.Second)
		require.Len(t, f.partitions[f.topics.GetDeadLetterTopic("alert").Partition(0)], 2)

		reports := slices.DeleteFunc(readTopic[notification.Record](f, f.topics.Notifications),
			func(record notification.Record) bool { return record.Alert == nil })
		require.Len(t, reports, 1, "an undelivered report is not reported, and pager is not in the team")
		require.Equal(t,
			notification.GroupKey{Receiver: "hook", Kind: receiver.KindUndelivered, Team: "payments",
				FailedReceiver: "chat"},
			reports[0].Key)
		require.Equal(t, "HTTP 410; the notice was: 1 case opened", reports[0].Alert.Line)
		require.NotEmpty(t, reports[0].Alert.ID, "the group stage deduplicates by ID")
	})
}

func TestCommitMetadataOfNewerVersionIsRejected(t *testing.T) {
	_, err := newFixture(t, "", nil).stage.NewProcessor(stages.TaskContext{CommitMetadata: "v2 anything"})
	require.ErrorIs(t, err, varint.ErrNewerFormat)
}
