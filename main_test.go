package main

import (
	"bufio"
	"bytes"
	"context"
	"flag"
	"io"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/cli"
	"tallygate/test/servers"
)

func TestMain(m *testing.M) {
	// The slow tests mostly wait on timers, so the default of GOMAXPROCS is too low. The command line overrides this.
	if err := flag.Set("test.parallel", "16"); err != nil {
		log.Fatal(err)
	}
	m.Run()
}

// runCommand runs a command line in this process, and returns its exit code and its combined output.
func runCommand(t *testing.T, args ...string) (int, string) {
	var output bytes.Buffer
	return cli.Run(t.Context(), args, demoFiles, &output, &output), output.String()
}

// writeFiles returns a new temporary directory with the given files. namesAndContents alternates name and content.
func writeFiles(t *testing.T, namesAndContents ...string) string {
	directory := t.TempDir()
	for i := 0; i < len(namesAndContents); i += 2 {
		path := filepath.Join(directory, namesAndContents[i])
		require.NoError(t, os.WriteFile(path, []byte(namesAndContents[i+1]), 0o600))
	}
	return directory
}

// runInSubprocess runs test in parallel with other tests, in a new process of the test binary. There it can change
// the working directory and the environment, which a parallel test otherwise cannot. t must be a top-level test.
func runInSubprocess(t *testing.T, test func()) {
	const childVariable = "TALLYGATE_TEST_CHILD"
	if os.Getenv(childVariable) != "" {
		test()
		return
	}
	t.Parallel()
	cmd := exec.Command(os.Args[0], "-test.v", "-test.run", "^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childVariable+"=1")
	result := servers.RunCommand(t, cmd)
	require.Zero(t, result.ExitCode, "%s%s", result.Stdout, result.Stderr)
	require.Contains(t, result.Stdout, "--- PASS: "+t.Name())
}

func TestDemoDetectsInjectedFaultsAndPrintsNextSteps(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	reader, writer := io.Pipe()
	exitCode := make(chan int, 1)
	go func() {
		defer writer.Close()
		exitCode <- cli.Run(ctx, []string{"demo"}, demoFiles, writer, writer)
	}()
	output := ""
	for scanner := bufio.NewScanner(reader); scanner.Scan(); {
		output += scanner.Text() + "\n"
		if strings.Contains(scanner.Text(), "Try this next") {
			cancel()
		}
	}
	require.Zero(t, <-exitCode, output)
	require.Regexp(t, `to payments: +net-settlement: .*opened`, output)
	require.Regexp(t, `to billing: .*Timestamp`, output)
}

func TestEveryExampleHasPassingTests(t *testing.T) {
	t.Parallel()
	topologyPaths, err := filepath.Glob("examples/*/topology.yaml")
	require.NoError(t, err)
	exitCode, output := runCommand(t, "test", "examples")
	require.Zero(t, exitCode, output)
	require.NotContains(t, output, "untested")
	require.Len(t, topologyPaths, 11)
	for _, path := range topologyPaths {
		require.Contains(t, output, filepath.Dir(path))
	}
}

const twoRuleTopology = `
sources: {pay: {topic: pay, id: row.id}, ledger: {topic: ledger, id: row.id}}
rules:
  booked:
    sides:
      pay: {key: row.no, map: {amount: "log('yuan', row.fen / 100)"}}
      ledger: {key: row.no}
  other: {sides: {ledger: {key: row.no}}, check: count(ledger) < 5}
`

func TestFailingRuleTestPrintsPositionRowsAndLog(t *testing.T) {
	t.Chdir(writeFiles(t, "topology.yaml", twoRuleTopology, "test.yaml", `
tests:
  failing:
    rule: booked
    timeline:
      - {at: 1m, insert: pay/1, row: {no: A, fen: 1299}}
      - {at: 1h, expect: {A: ok}}
`))
	exitCode, output := runCommand(t, "test")
	require.Equal(t, 1, exitCode)
	for _, expected := range []string{
		"test.yaml:7:", "at 1h: key A: expected ok, got case", `pay: pay/1 {"amount":12.99}`, "ledger: no rows",
		"log at 1m: yuan = 12.99", "untested rules in topology.yaml: other",
	} {
		require.Contains(t, output, expected)
	}
}

func TestValidateReportsPositionAndSuggestion(t *testing.T) {
	t.Chdir(writeFiles(t,
		"topology.yaml", twoRuleTopology+"rulez: {}\n",
		"typo.yaml", strings.Replace(twoRuleTopology, "row.fen", "rw.fen", 1),
		"valid.yaml", twoRuleTopology))
	for file, expected := range map[string]string{
		"topology.yaml": "topology.yaml:9:1: unknown key rulez (did you mean rules?)",
		"typo.yaml":     "did you mean row?",
	} {
		exitCode, output := runCommand(t, "validate", "-f", file)
		require.Equal(t, 1, exitCode)
		require.Contains(t, output, expected)
	}
	exitCode, _ := runCommand(t, "validate", "-f", "valid.yaml")
	require.Zero(t, exitCode)
	exitCode, _ = runCommand(t, "validate", "-f", "absent.yaml")
	require.Equal(t, 2, exitCode)
}

func TestEmptyBrokerListIsReported(t *testing.T) {
	t.Chdir(writeFiles(t, "topology.yaml", `kafka: {brokers: "${BROKERS}"}`))
	t.Setenv("BROKERS", " ")
	exitCode, output := runCommand(t, "status")
	require.Equal(t, 2, exitCode)
	require.Contains(t, output, "kafka.brokers has no address")
}

func TestCheckExitCodeReflectsResult(t *testing.T) {
	t.Chdir(writeFiles(t,
		"topology.yaml", twoRuleTopology,
		"pay.csv", "id,no,fen\n1,A,10\n2,A,20\n",
		"equal.jsonl", `{"id": 1, "no": "A", "amount": 0.3}`,
		"unequal.jsonl", `{"id": 1, "no": "A", "amount": 0.30000000000000004}`,
		"invalid.jsonl", `{"id": 1, "no": "A", "amount": "much"}`))
	for ledgerFile, expected := range map[string]struct {
		exitCode int
		output   string
	}{
		"equal.jsonl":   {0, "cases: 0"},
		"unequal.jsonl": {1, "-0.00000000000000004"},
		"invalid.jsonl": {2, "invalid.jsonl:1: rule booked"},
	} {
		exitCode, output := runCommand(t, "check", "pay=pay.csv", "ledger="+ledgerFile)
		require.Equal(t, expected.exitCode, exitCode, output)
		require.Contains(t, output, expected.output)
	}
}
