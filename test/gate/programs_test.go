//go:build real

package gate

import (
	"fmt"
	"io"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// clientProgram returns a command for a client in testdata. The first argument is the bootstrap address.
//
// Further arguments are topics: the program consumes them in a group, and prints "record", the topic and the value of
// each record. Without topics, it reads lines with a topic, producer settings and values. It produces the values of a
// line with one flush, in a transaction if transactional.id is set, and prints "result" and the error for each value.
// Fields are separated by tabs.
type clientProgram func(t *testing.T, args ...string) *exec.Cmd

var getJavaClasspath = sync.OnceValue(func() string {
	libraries := servers.FetchClasspath(packageT, "org.apache.kafka:kafka_2.13:"+servers.KafkaVersion)
	return servers.CompileJava(packageT, libraries, "testdata/Client.java")
})

func newJavaCommand(t *testing.T, args ...string) *exec.Cmd {
	return servers.NewCommand(t, "java", slices.Concat(servers.FastStartJVMFlags,
		[]string{"-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", getJavaClasspath(), "Client"}, args)...)
}

func newPythonCommand(t *testing.T, args ...string) *exec.Cmd {
	return exec.Command(servers.FetchPython(t, "confluent-kafka==2.16.2"),
		append([]string{"testdata/client.py"}, args...)...)
}

// producerProcess is a running producer that reads its records from stdin.
type producerProcess struct {
	*servers.Process
	stdin io.Writer
	// sentCount is the number of records written to stdin.
	sentCount int
}

func startProducerProcess(t *testing.T, cmd *exec.Cmd) *producerProcess {
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	return &producerProcess{Process: servers.StartProcess(t, "the producer", cmd), stdin: input}
}

// readOutputLines returns each complete output line that starts with prefix, without that prefix.
func readOutputLines(p *servers.Process, prefix string) (suffixes []string) {
	for line := range strings.Lines(p.ReadLog()) {
		if suffix, ok := strings.CutPrefix(line, prefix); ok && strings.HasSuffix(line, "\n") {
			suffixes = append(suffixes, strings.TrimSuffix(suffix, "\n"))
		}
	}
	return suffixes
}

// sendValues returns a function that waits for the error text of each value.
func (f *producerProcess) sendValues(t *testing.T, topic, settings string, values []string) (wait func() []string) {
	_, err := fmt.Fprintf(f.stdin, "%s\t%s\t%s\n", topic, settings, strings.Join(values, "\t"))
	require.NoError(t, err)
	from, to := f.sentCount, f.sentCount+len(values)
	f.sentCount = to
	return func() []string {
		f.WaitUntil(t, "the producer's results", func() bool { return len(readOutputLines(f.Process, "result\t")) >= to })
		return readOutputLines(f.Process, "result\t")[from:to]
	}
}

func requireAcknowledged(t *testing.T, results []string) {
	t.Helper()
	require.Empty(t, strings.Join(results, ""))
}

func (p clientProgram) newLibrary(settings string) clientLibrary {
	return clientLibrary{
		startProducer: func(t *testing.T, address string) sender {
			f := startProducerProcess(t, p(t, address))
			return func(topic string, values ...string) []string { return f.sendValues(t, topic, settings, values)() }
		},
		startConsumer: func(t *testing.T, address string, topics []string) func() []string {
			return startConsumerProcess(t, p(t, append([]string{address}, topics...)...))
		},
	}
}

func startConsumerProcess(t *testing.T, cmd *exec.Cmd) func() []string {
	process := servers.StartProcess(t, "the consumer", cmd)
	return func() []string { return readOutputLines(process, "record\t") }
}

// kcat reports delivery results only at exit. A single value therefore gets its own process, whose exit status is the
// result. Other values go to a long-running process, so that a leader change affects an open connection.
var kcat = clientLibrary{
	startProducer: func(t *testing.T, address string) sender {
		running := map[string]*producerProcess{}
		return func(topic string, values ...string) []string {
			cmd := servers.NewCommand(t, "kcat", "-P", "-b", address, "-t", topic, "-k", "key", "-H", "trace=1", "-z",
				"lz4", "-X", "enable.idempotence=true")
			if len(values) == 1 {
				cmd.Stdin = strings.NewReader(values[0])
				if result := servers.RunCommand(t, cmd); result.ExitCode != 0 {
					return []string{fmt.Sprint("exit ", result.ExitCode, ": ", result.Stderr)}
				}
				return []string{""}
			}
			if running[topic] == nil {
				running[topic] = startProducerProcess(t, cmd)
			}
			// kcat reads stdin in full blocks and skips empty lines, so the padding flushes the values.
			_, err := io.WriteString(running[topic].stdin, strings.Join(values, "\n")+strings.Repeat("\n", 4096))
			return repeatResult(err, len(values))
		}
	},
	startConsumer: func(t *testing.T, address string, topics []string) func() []string {
		return startConsumerProcess(t, servers.NewCommand(t, "kcat", append([]string{
			"-b", address, "-G", topics[0], "-X", "auto.offset.reset=earliest", "-u", "-q", "-f", `record\t%t\t%s\n`,
		}, topics...)...))
	},
}
