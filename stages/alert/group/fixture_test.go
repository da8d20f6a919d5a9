package group

import (
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
	"tallygate/stages/alert/route"
	"tallygate/state"
)

var discardLog = slog.New(slog.DiscardHandler)

// baseTopology has one partition, so that all records are totally ordered. No test connects to its addresses.
const baseTopology = `
kafka: {brokers: ["127.0.0.1:1"]}
stages: {alert: {partitions: 1}, match: {partitions: 1}}
sources: {pay: {topic: pay}, ledger: {topic: ledger}}
rules: {settle: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, breaker: {cases: 5, amount: 100}}}
receivers:
  hook: {webhook: "http://127.0.0.1:1", remind: 10m}
  chat: {slack: "http://127.0.0.1:1", remind: 10m}
  pager: {alertmanager: "http://127.0.0.1:1", remind: 0s}
`

// parseTopology returns baseTopology with the team payments, whose receivers are the comma-separated receiverNames.
func parseTopology(t *testing.T, receiverNames string) *config.Topology {
	topology, err := config.Parse("topology.yaml",
		[]byte(baseTopology+"teams: {payments: {receivers: ["+receiverNames+"]}}"))
	require.NoError(t, err)
	return topology
}

func decodeRecords[T any, P interface {
	*T
	event.Record
}](t *testing.T, records []kafka.Record) []T {
	decoded := make([]T, len(records))
	for i, record := range records {
		require.NoError(t, event.Unmarshal("a record", record.Value, P(&decoded[i])))
	}
	return decoded
}

// fixture runs the route and group stages on in-memory partitions and a fake clock, and mocks the dispatch stage.
type fixture struct {
	t          *testing.T
	topology   *config.Topology
	topics     topics.Catalog
	now        time.Time
	partitions map[kafka.Partition][]kafka.Record
	task       *stages.Task
	// isUnavailable is keyed by receiver name. The requests for an unavailable receiver remain in inFlight.
	isUnavailable map[string]bool
	inFlight      []notification.DeliveryRequest
	// requests has all output to the deliveries topic.
	requests []notification.DeliveryRequest
	// breakerOffset is the next offset of the breakers topic to route.
	breakerOffset int
}

func newFixture(t *testing.T, receiverNames string) *fixture {
	topology := parseTopology(t, receiverNames)
	f := &fixture{
		t: t, topology: topology, topics: plan.NewCatalog(topology), now: time.Unix(1700000000, 0),
		partitions: map[kafka.Partition][]kafka.Record{}, isUnavailable: map[string]bool{},
	}
	f.task = f.newTask(f.openShard())
	return f
}

func (f *fixture) getPlan() *plan.Plan { return &plan.Plan{Topology: f.topology, Topics: f.topics} }

func (f *fixture) openShard() *state.Shard {
	options := state.Options{Log: discardLog, FS: state.NewMemoryFS(), MemoryBytes: state.SmallMemoryBytes}
	stateStore, err := state.Open("state", options)
	require.NoError(f.t, err)
	shard := stateStore.OpenShard("notices", 0)
	f.t.Cleanup(func() {
		shard.Close()
		require.NoError(f.t, stateStore.CloseWithoutFlush())
	})
	return shard
}

func (f *fixture) newTask(shard *state.Shard) *stages.Task {
	taskContext := stages.TaskContext{Partition: f.topics.Notifications.Partition(0), PartitionCount: 1, State: shard}
	task, err := stages.NewTask(NewStage(f.getPlan()), f.topics, taskContext, nil)
	require.NoError(f.t, err)
	return task
}

// produce appends outbox to the partitions, and assigns offsets and timestamps as a broker does.
func (f *fixture) produce(outbox kafka.Outbox) {
	for partition, records := range outbox {
		for i := range records {
			records[i].Offset, records[i].TimeMillis = int64(len(f.partitions[partition])+i), f.now.UnixMilli()
		}
		f.partitions[partition] = append(f.partitions[partition], records...)
	}
}

// runStep passes up to maxRecords of its input to task, and returns its output.
func (f *fixture) runStep(task *stages.Task, now time.Time, maxRecords int) kafka.Outbox {
	task.ListFetchOffsets(func(partition kafka.Partition, offset int64) {
		if offset >= 0 {
			records := f.partitions[partition][offset:min(int(offset)+maxRecords, len(f.partitions[partition]))]
			task.AddRecords(&kafka.FetchResult{Partition: partition, Records: records,
				NextOffset: offset + int64(len(records))})
		}
	})
	outbox, err := task.RunStep(f.t.Context(), now)
	require.NoError(f.t, err)
	return outbox
}

// routeValues runs the route stage on one batch of topic.
func (f *fixture) routeValues(topic kafka.Topic, values ...[]byte) {
	router, err := route.NewStage(f.getPlan(), discardLog).NewProcessor(stages.TaskContext{Partition: topic.Partition(0)})
	require.NoError(f.t, err)
	batch, out := new(stages.Batch), &stages.Output{Outbox: kafka.Outbox{}}
	for _, value := range values {
		batch.Records = append(batch.Records, kafka.Record{Value: value})
	}
	require.NoError(f.t, router.Process(f.t.Context(), batch, out))
	require.Equal(f.t, len(values), out.Counts[stages.OutcomeRead])
	f.produce(out.Outbox)
}

func (f *fixture) produceNotification(record notification.Record) {
	f.produce(kafka.Outbox{f.topics.Notifications.Partition(0): {record.Encode()}})
}

func (f *fixture) redriveMessage(receiverName string, message receiver.Message, abandonedMillis int64) {
	f.produceNotification(notification.Record{
		Key:     notification.GroupKey{Receiver: receiverName, Subject: message.Subject},
		Redrive: &notification.Redrive{Message: message, AbandonedMillis: abandonedMillis},
	})
}

func (f *fixture) newCase(key string, difference int64) *event.Case {
	return &event.Case{
		ID: "id-" + key, Rule: "settle", Team: "payments", Key: key, State: event.CaseOpen, OpenedAt: f.now,
		FailedChecks: []string{"amount"}, Difference: decimal.FromInt(difference),
	}
}

func (f *fixture) routeCase(c *event.Case) { f.routeValues(f.topics.Cases, c.Encode()) }

func (f *fixture) openCase(key string, difference int64) *event.Case {
	c := f.newCase(key, difference)
	f.routeCase(c)
	return c
}

func (f *fixture) resolveCase(c *event.Case) {
	c.State = event.CaseResolved
	f.routeCase(c)
}

func (f *fixture) reviseCase(c *event.Case, difference int64) {
	c.Revision, c.LatestDifference = c.Revision+1, new(decimal.FromInt(difference))
	f.routeCase(c)
}

func (f *fixture) routeAction(kind string, c *event.Case) {
	f.routeValues(f.topics.Actions, event.Marshal(&event.Action{
		Kind: kind, Actor: "ann", Text: "a fee", CaseID: c.ID, Rule: c.Rule, Team: c.Team, Revision: c.Revision,
	}))
}

func (f *fixture) routeSilence(id, label, pattern string, duration time.Duration) {
	silence := event.Silence{ID: id, Matchers: map[string]string{label: pattern}, EndsAt: f.now.Add(duration)}
	f.routeValues(f.topics.Silences, event.Marshal(&silence))
}

// runUntilIdle runs the stages until the group stage has consumed its input. It does not advance the clock.
func (f *fixture) runUntilIdle() {
	input := f.topics.Notifications.Partition(0)
	for step := 0; step == 0 || f.task.GetCommits()[input].Offset < int64(len(f.partitions[input])); step++ {
		require.Less(f.t, step, 1000, "the group stage does not become idle")
		outbox := f.runStep(f.task, f.now, 1000)
		f.produce(outbox)
		require.NoError(f.t, f.task.CompleteStep(outbox))
		f.dispatchRequests(decodeRecords[notification.DeliveryRequest](f.t, outbox[f.topics.Deliveries.Partition(0)]))
		for records := f.partitions[f.topics.Breakers.Partition(0)]; f.breakerOffset < len(records); f.breakerOffset++ {
			f.routeValues(f.topics.Breakers, records[f.breakerOffset].Value)
		}
	}
}

// dispatchRequests adds requests to inFlight, and acknowledges all in-flight requests of available receivers.
func (f *fixture) dispatchRequests(requests []notification.DeliveryRequest) {
	for _, request := range requests {
		require.False(f.t, slices.ContainsFunc(f.inFlight, func(earlier notification.DeliveryRequest) bool {
			return earlier.GetGroupKey() == request.GetGroupKey() &&
				request.CreatedMillis-earlier.CreatedMillis < ackTimeout.Milliseconds()
		}), "a group has two messages in flight")
		f.inFlight, f.requests = append(f.inFlight, request), append(f.requests, request)
	}
	f.inFlight = slices.DeleteFunc(f.inFlight, func(request notification.DeliveryRequest) bool {
		if !f.isUnavailable[request.Receiver] {
			f.produceNotification(notification.Record{Key: request.GetGroupKey(), AckedMessageID: request.Message.ID})
		}
		return !f.isUnavailable[request.Receiver]
	})
}

// advanceClock runs the stages after each increment, which is a tenth of the remaining duration and at least a second.
func (f *fixture) advanceClock(duration time.Duration) {
	for f.runUntilIdle(); duration > 0; f.runUntilIdle() {
		increment := min(duration, max(duration/10, time.Second))
		f.now, duration = f.now.Add(increment), duration-increment
	}
}

// listMessages returns a receiver's messages whose Subject.Kind is kind, except refreshes.
func (f *fixture) listMessages(receiverName, kind string) (messages []receiver.Message) {
	f.runUntilIdle()
	for _, request := range f.requests {
		if request.Receiver == receiverName && request.Message.Kind == kind && !request.IsRefresh {
			messages = append(messages, request.Message)
		}
	}
	return messages
}

func (f *fixture) listSummaries(receiverName, kind string) (summaries []string) {
	for _, message := range f.listMessages(receiverName, kind) {
		summaries = append(summaries, message.Summary)
	}
	return summaries
}

func (f *fixture) listTrips() []event.Breaker {
	f.runUntilIdle()
	return decodeRecords[event.Breaker](f.t, f.partitions[f.topics.Breakers.Partition(0)])
}
