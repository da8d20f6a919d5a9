package main

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// streamsPeer is the Kafka Streams peer. One JVM runs every round of a workload, so that its JIT stays warm.
type streamsPeer struct {
	*servers.Process
	kafka    *servers.Kafka
	stdin    io.Writer
	runCount int
}

// startStreams starts the peer. Its input records are Debezium envelopes if isDebezium is set, and otherwise rows.
func startStreams(t servers.T, kafka *servers.Kafka, w workload, grace time.Duration, isDebezium bool) *streamsPeer {
	sources, err := filepath.Glob(servers.ResolveRepositoryPath(t, "test/bench/streams/*.java"))
	require.NoError(t, err)
	classpath := servers.CompileJava(t,
		servers.FetchClasspath(t, "org.apache.kafka:kafka-streams:"+servers.KafkaVersion), sources...)
	args := prependJVMFlags("-Xmx512m", "--enable-native-access=ALL-UNNAMED",
		"-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
		"-Djava.io.tmpdir="+t.TempDir(), // A killed JVM does not delete the library that RocksDB extracts there.
		"-cp", classpath, "Reconcile")
	args = append(args, strings.Fields(fmt.Sprintln(kafka.GetBootstrapServers(), partitionCount, grace.Milliseconds(),
		w.hasManyRowsPerKey, isDebezium))...)
	for i, table := range w.tables {
		args = append(args,
			fmt.Sprintf("%s:%s:%t:%t", w.listSources()[i], table.status, table.isInYuan, getSign(w.tables, i) < 0))
	}
	cmd := servers.NewCommand(t, "java", args...)
	// Without this limit, malloc retains the memory that RocksDB frees from round to round.
	cmd.Env = append(os.Environ(), "MALLOC_ARENA_MAX=2")
	stdin, err := cmd.StdinPipe()
	require.NoError(t, err)
	return &streamsPeer{Process: servers.StartProcess(t, "Kafka Streams", cmd), kafka: kafka, stdin: stdin}
}

// createApplication creates the topics of a new application, and returns its id.
func (s *streamsPeer) createApplication(t servers.T) string {
	id := newPrefix(t, s.kafka)
	s.kafka.CreateTopic(t, id+".cases", 3)
	s.kafka.CreateTopic(t, id+".rows", partitionCount)
	return id
}

// startApplication starts an application with an empty state directory, on the topics that start with inputPrefix.
func (s *streamsPeer) startApplication(t servers.T, id, inputPrefix string) {
	s.runCount++
	fmt.Fprintf(s.stdin, "%s\n%s\n%s\n", id, inputPrefix, t.TempDir())
}

// waitForEvent waits until the current run has logged event.
func (s *streamsPeer) waitForEvent(t servers.T, event string) {
	waitForLogPrecisely(t, s.Process, fmt.Sprintf("run %d %s\n", s.runCount, event))
}

func (s *streamsPeer) stopApplication(t servers.T) {
	fmt.Fprintln(s.stdin, "stop")
	s.waitForEvent(t, "stopped")
}

func (s *streamsPeer) runRound(t servers.T, input *topicInput) sample {
	id := s.createApplication(t)
	s.startApplication(t, id, input.prefix)
	s.waitForEvent(t, "working")
	return input.measureUntilVerdicts(t, s.kafka, id, func() { s.stopApplication(t) }, s.Process)
}
