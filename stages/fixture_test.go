package stages_test

import (
	"context"
	"flag"
	"fmt"
	"log/slog"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/state"
	"tallygate/test/servers"
)

var (
	externalPartition = kafka.Partition{Topic: "pay"}

	inputTopic     = kafka.Topic{Name: "tallygate.input", PartitionCount: 1, Retention: time.Hour, Trimmed: true}
	outputTopic    = kafka.Topic{Name: "tallygate.output", PartitionCount: 1, Retention: kafka.Forever}
	inputPartition = inputTopic.Partition(0)
)

// TestMain raises the default of -parallel from GOMAXPROCS, because these tests spend their time waiting for timers.
func TestMain(m *testing.M) {
	testing.Init()
	if err := flag.Set("test.parallel", "64"); err != nil {
		panic(err)
	}
	m.Run()
}

// processorFunc adapts a function to stages.Processor.
type processorFunc func(in *stages.Batch, out *stages.Output) error

func (f processorFunc) Process(_ context.Context, in *stages.Batch, out *stages.Output) error {
	return f(in, out)
}

// fixture runs one stage against an in-process Kafka cluster.
type fixture struct {
	*testing.T
	cluster *kfake.Cluster
	client  *topics.Client
	admin   *kadm.Client
	// stage and dataDirectory are copied by each call of startStage.
	stage         stages.Stage
	dataDirectory string

	mutex sync.Mutex
	// processed has the processor's log entries that expectProcessed has not consumed.
	processed []string
}

// newFixture returns a fixture whose stage consumes externalPartition with newLoggingProcessor.
func newFixture(t *testing.T) *fixture {
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(2), kfake.SeedTopics(1, "pay"))
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	section := &config.Kafka{Brokers: []config.Secret{config.Secret(cluster.ListenAddrs()[0])}, Prefix: "tallygate"}
	client, err := plan.NewClient(&config.Topology{Kafka: section}, slog.Default())
	require.NoError(t, err)
	t.Cleanup(client.Close)
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
	require.NoError(t, err)
	t.Cleanup(admin.Close)
	f := &fixture{T: t, cluster: cluster, client: client, admin: admin, dataDirectory: t.TempDir()}
	f.stage = stages.Stage{
		Name: "test", Generation: 1, ExternalTopics: map[string]time.Time{"pay": {}},
		PollTimeout: 20 * time.Millisecond, NewProcessor: f.newLoggingProcessor,
	}
	return f
}

// newStatefulFixture returns a fixture whose stage consumes inputPartition with newConcatenatingProcessor.
func newStatefulFixture(t *testing.T) *fixture {
	f := newFixture(t)
	f.stage.ExternalTopics, f.stage.Inputs, f.stage.Outputs = nil, []kafka.Topic{inputTopic}, []kafka.Topic{outputTopic}
	f.stage.Stateful, f.stage.NewProcessor = true, f.newConcatenatingProcessor
	require.NoError(t, f.client.EnsureTopics(t.Context(), inputTopic, outputTopic))
	return f
}

// newLoggingProcessor logs each record as "value offset incarnation count". count is the number of records so far,
// which the processor stores in its commit metadata.
func (f *fixture) newLoggingProcessor(task stages.TaskContext) (stages.Processor, error) {
	count, _ := strconv.Atoi(task.CommitMetadata)
	return processorFunc(func(in *stages.Batch, out *stages.Output) error {
		for _, record := range in.Records {
			count++
			if !in.Restoring {
				f.logProcessed(fmt.Sprint(string(record.Value), " ", record.Offset, task.Incarnation, count))
			}
		}
		out.CommitMetadata = strconv.Itoa(count)
		return nil
	}), nil
}

// newConcatenatingProcessor stores the concatenation of all values as its state, and produces it after each record.
// It logs the same string, or "restored VALUE" for a record that is reprocessed.
func (f *fixture) newConcatenatingProcessor(task stages.TaskContext) (stages.Processor, error) {
	return processorFunc(func(in *stages.Batch, out *stages.Output) error {
		concatenation := string(task.State.Get([]byte("values")))
		for _, record := range in.Records {
			concatenation += string(record.Value)
			task.State.Set([]byte("values"), []byte(concatenation))
			out.Add(outputTopic.Partition(0), kafka.Record{Value: []byte(concatenation)})
			if in.Restoring {
				f.logProcessed("restored " + string(record.Value))
			} else {
				f.logProcessed(concatenation)
			}
		}
		return nil
	}), nil
}

func (f *fixture) logProcessed(entry string) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.processed = append(f.processed, entry)
}

// expectProcessed waits for len(expected) log entries, and compares all entries since its last call with expected.
func (f *fixture) expectProcessed(expected ...string) {
	f.Helper()
	require.Equal(f, expected, f.takeProcessed(len(expected)))
}

func (f *fixture) takeProcessed(minCount int) (entries []string) {
	servers.WaitUntil(f, fmt.Sprint(minCount, " processed records"), func() bool {
		f.mutex.Lock()
		defer f.mutex.Unlock()
		entries, f.processed = append(entries, f.processed...), nil
		return len(entries) >= minCount
	})
	return entries
}

func (f *fixture) newRunner() *stages.Runner {
	log := slog.New(slog.DiscardHandler)
	return stages.NewRunner(f.client, f.dataDirectory, state.SmallMemoryBytes, log, prometheus.NewRegistry())
}

func newStaticProvider(stage stages.Stage) stages.StageProvider {
	return func(context.Context) (*stages.Stage, <-chan struct{}, error) { return &stage, nil, nil }
}

// startStage runs f.stage in the background. stop shuts it down cleanly, and fails the test if the stage failed.
func (f *fixture) startStage() (stop func()) { return f.startProvider(newStaticProvider(f.stage)) }

func (f *fixture) startProvider(provider stages.StageProvider) (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	runner, result := f.newRunner(), make(chan error)
	go func() { result <- runner.Run(ctx, provider) }()
	stop = sync.OnceFunc(func() {
		cancel()
		require.NoError(f, <-result)
	})
	f.Cleanup(stop)
	return stop
}

// runUntilFailure runs f.stage and returns its error, which is nil if it has not failed within the default timeout.
func (f *fixture) runUntilFailure() error {
	ctx, cancel := context.WithTimeout(f.Context(), servers.DefaultTimeout)
	defer cancel()
	return f.newRunner().Run(ctx, newStaticProvider(f.stage))
}

// runUntilProcessed runs f.stage until expectProcessed returns, and then stops it, which commits its offset.
func (f *fixture) runUntilProcessed(expected ...string) {
	f.Helper()
	defer f.startStage()()
	f.expectProcessed(expected...)
}

// produce writes records with the current time.
func (f *fixture) produce(partition kafka.Partition, values ...string) {
	f.produceAt(time.Now(), partition, values...)
}

func (f *fixture) produceAt(timestamp time.Time, partition kafka.Partition, values ...string) {
	outbox := kafka.Outbox{}
	for _, value := range values {
		outbox.Add(partition, kafka.Record{Value: []byte(value), TimeMillis: timestamp.UnixMilli()})
	}
	require.NoError(f, f.client.Produce(f.Context(), outbox))
}

func (f *fixture) readValues(topic kafka.Topic) (values []string) {
	require.NoError(f, f.client.ScanTopic(f.Context(), topic.Name, func(_ kafka.Partition, record *kafka.Record) error {
		values = append(values, string(record.Value))
		return nil
	}))
	return values
}

func (f *fixture) fetchCommit(partition kafka.Partition) kafka.Commit {
	commits, err := f.client.FetchCommits(f.Context(), f.stage.GetGroupID(f.client.Topics), []kafka.Partition{partition})
	require.NoError(f, err)
	return commits[partition]
}

func (f *fixture) waitForCommit(partition kafka.Partition, offset int64) (commit kafka.Commit) {
	servers.WaitUntil(f, fmt.Sprint("a commit of offset ", offset), func() bool {
		commit = f.fetchCommit(partition)
		return commit.Offset == offset && commit.Metadata != ""
	})
	return commit
}

// resetOffset commits offset without metadata, as Kafka's own tools do.
func (f *fixture) resetOffset(partition kafka.Partition, offset int64) {
	f.commitOffset(partition, kafka.Commit{Offset: offset})
}

func (f *fixture) commitOffset(partition kafka.Partition, commit kafka.Commit) {
	var offsets kadm.Offsets
	offsets.Add(kadm.Offset{
		Topic: partition.Topic, Partition: partition.Index, At: commit.Offset, LeaderEpoch: -1, Metadata: commit.Metadata,
	})
	require.NoError(f, f.admin.CommitAllOffsets(f.Context(), f.stage.GetGroupID(f.client.Topics), offsets))
}

func (f *fixture) expireOffsets() {
	response, err := f.admin.DeleteGroup(f.Context(), f.stage.GetGroupID(f.client.Topics))
	require.NoError(f, err)
	require.NoError(f, response.Err)
}

func (f *fixture) recreateTopic(topic string) {
	require.NoError(f, f.cluster.DeleteTopic(topic))
	require.NoError(f, f.cluster.CreateTopic(topic, 1, nil))
}

// discardLocalState makes the next run start with an empty state directory.
func (f *fixture) discardLocalState() { f.dataDirectory = f.TempDir() }
