//go:build real

package pipeline_test

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/event"
	"tallygate/internal/status"
	"tallygate/stages"
	"tallygate/test/servers"
)

// grace is the grace period of every rule in these tests. No test assumes that two statements commit within it,
// unless they are in one transaction. Records that must be evaluated together are written before the workers start,
// or while the watermark is blocked.
const grace = time.Second

// fixture is one deployment. Its methods replace $_ in topology and SQL text with prefix.
type fixture struct {
	*testing.T
	kafka              *servers.Kafka
	webhook            *servers.Webhook
	prefix, configPath string
	// env has additional environment variables for each process.
	env []string
}

func newFixture(t *testing.T) *fixture {
	prefix := strings.ToLower(strings.TrimPrefix(t.Name(), "Test"))[:8] + fmt.Sprint(servers.ReservePorts(t, 1))
	return &fixture{
		T: t, kafka: kafka, webhook: servers.StartWebhook(t), prefix: prefix,
		configPath: servers.WriteFile(t, "topology.yaml", ""), env: []string{"SHOP_URL=" + mysql.GetURL()},
	}
}

func (f *fixture) expandPrefix(text string) string { return strings.ReplaceAll(text, "$_", f.prefix) }

// writeConfig atomically replaces the topology file with text, adding a default for each missing section.
func (f *fixture) writeConfig(text string) {
	for section, defaultValue := range map[string]string{
		"kafka":     fmt.Sprintf("{brokers: [%s], prefix: $_}", f.kafka.GetBootstrapServers()),
		"receivers": fmt.Sprintf("{hook: {webhook: {url: %q}}}", f.webhook.URL),
		"teams":     "{payments: {receivers: [hook]}}",
		"stages":    "{filter: {partitions: 2}, map: {partitions: 2}, match: {partitions: 3}, alert: {partitions: 1}}",
	} {
		if !strings.Contains(text, "\n"+section+":") {
			text += "\n" + section + ": " + defaultValue
		}
	}
	require.NoError(f, os.WriteFile(f.configPath+".new", []byte(f.expandPrefix(text)), 0o600))
	require.NoError(f, os.Rename(f.configPath+".new", f.configPath))
}

// readExample returns a topology under examples/, with the test's grace period and prefixed schema names.
func (f *fixture) readExample(name string) string {
	text, err := os.ReadFile(servers.ResolveRepositoryPath(f, "examples/"+name+"/topology.yaml"))
	require.NoError(f, err)
	text = regexp.MustCompile(`grace: [1-9]\w+`).ReplaceAll(text, []byte("grace: "+grace.String()))
	return string(regexp.MustCompile(`(table: "?|FROM )`).ReplaceAll(text, []byte("${1}$$_")))
}

// createTables creates a table for each "SCHEMA.TABLE (COLUMNS)", and adds the primary key column id.
func (f *fixture) createTables(definitions ...string) {
	for _, definition := range definitions {
		schema, _, _ := strings.Cut(definition, ".")
		definition = strings.Replace(definition, "(", "(id BIGINT PRIMARY KEY, ", 1)
		f.runSQL(fmt.Sprintf("CREATE DATABASE IF NOT EXISTS $_%s; CREATE TABLE $_%s", schema, definition))
	}
}

func (f *fixture) runSQL(statements string) [][]string {
	return mysql.RunSQL(f, f.expandPrefix(statements))
}

// runTransaction runs statements as one transaction.
func (f *fixture) runTransaction(statements ...string) {
	f.runSQL("BEGIN; " + strings.Join(statements, "; ") + "; COMMIT")
}

func (f *fixture) produce(records ...*kgo.Record) {
	client := f.kafka.NewClient(f)
	defer client.Close()
	require.NoError(f, client.ProduceSync(f.Context(), records...).FirstErr())
}

// newRecord returns a record for one of the sources in topicSources, with id as its key.
func (f *fixture) newRecord(source string, id any, orderNumber string, amount int, timestamp time.Time) *kgo.Record {
	value := fmt.Appendf(nil, `{"id":"%v","no":%q,"amount":%d}`, id, orderNumber, amount)
	return &kgo.Record{Topic: f.prefix + "-" + source, Key: fmt.Append(nil, id), Value: value, Timestamp: timestamp}
}

const topicSources = `
sources: {pay: {topic: $_-pay, id: row.id}, ledger: {topic: $_-ledger, id: row.id}}
rules: {booked: {sides: {pay: {key: row.no}, ledger: {key: row.no}}, grace: 1s}}`

func (f *fixture) createSourceTopics(partitionCount int, settings ...string) {
	f.kafka.CreateTopic(f, f.prefix+"-pay", partitionCount, settings...)
	f.kafka.CreateTopic(f, f.prefix+"-ledger", partitionCount, settings...)
}

func (f *fixture) newCommand(args ...string) *exec.Cmd {
	cmd := servers.NewTallygateCommand(f, append(args, "-f", f.configPath)...)
	cmd.Env = append(cmd.Env, f.env...)
	return cmd
}

// worker is a running `tallygate run` process.
type worker struct {
	*servers.Process
	dataDirectory, address string
}

// startWorker runs roles, or all roles if that is empty, with an empty state directory.
func (f *fixture) startWorker(roles ...string) *worker {
	process := &worker{dataDirectory: f.TempDir(), address: servers.ReserveAddress(f)}
	args := append([]string{"run", "--data", process.dataDirectory, "--listen", process.address}, roles...)
	process.Process = servers.StartProcess(f, fmt.Sprint("worker ", roles), f.newCommand(args...))
	return process
}

func (w *worker) restart(f *fixture) { w.Process = w.Restart(f) }

func (f *fixture) runCommand(args ...string) servers.Result {
	return servers.RunCommand(f, f.newCommand(args...))
}

// mustRun returns a command's standard output and standard error, and fails the test unless its exit code is 0.
func (f *fixture) mustRun(args ...string) string {
	f.Helper()
	result := f.runCommand(args...)
	require.Zero(f, result.ExitCode, result.Stderr)
	return result.Stdout + result.Stderr
}

// editConfig replaces every occurrence of old in the topology file.
func (f *fixture) editConfig(old, replacement string) {
	text, err := os.ReadFile(f.configPath)
	require.NoError(f, err)
	f.writeConfig("\n" + mustReplace(f.T, string(text), f.expandPrefix(old), replacement))
}

func runJSONCommand[V any](f *fixture, args ...string) []V {
	result := f.runCommand(append(args, "-o", "json")...)
	require.Less(f, result.ExitCode, 2, result.Stderr)
	return servers.DecodeJSONLines[V](f, result.Stdout)
}

func (f *fixture) listDeadLetters() []stages.DeadLetter {
	return runJSONCommand[stages.DeadLetter](f, "dead-letters", "list")
}

func (f *fixture) waitForStatus(description string, condition func(status.Report) bool) {
	f.Helper()
	servers.WaitUntil(f, description, func() bool { return condition(runJSONCommand[status.Report](f, "status")[0]) })
}

func (f *fixture) waitForStage(name, description string, condition func(status.Stage) bool) {
	f.Helper()
	f.waitForStatus(name+" "+description, func(report status.Report) bool {
		index := slices.IndexFunc(report.Stages, func(stage status.Stage) bool { return stage.Name == name })
		return condition(report.Stages[index])
	})
}

func (f *fixture) waitForRuleWatermarks(threshold time.Time) {
	f.Helper()
	f.waitForStatus("the rule watermarks to pass "+threshold.String(), func(report status.Report) bool {
		isBehind := func(rule status.Rule) bool { return !rule.Watermark.After(threshold) }
		return len(report.PendingSteps) == 0 && !slices.ContainsFunc(report.Rules, isBehind)
	})
}

func (f *fixture) waitForSourceWatermark(name string, threshold time.Time) {
	f.Helper()
	f.waitForStatus(name+"'s watermark to pass "+threshold.String(), func(report status.Report) bool {
		return slices.ContainsFunc(report.Sources, func(source status.Source) bool {
			return source.Name == name && source.Watermark.After(threshold)
		})
	})
}

// waitForVerdicts waits until every change that was written before the call has its final verdict.
func (f *fixture) waitForVerdicts() {
	f.Helper()
	f.waitForRuleWatermarks(time.Now().Add(grace))
	f.waitForStage("reread", "to have no lag", func(stage status.Stage) bool { return stage.Lag+stage.DelayedCount == 0 })
	f.waitForRuleWatermarks(time.Now())
}

func (f *fixture) listAllCases() []event.Case {
	return runJSONCommand[event.Case](f, "cases", "list", "--state", "all")
}

// expectCases waits for the verdicts, and compares "KEY STATE DIFFERENCE" of all open and closed cases with expected.
func (f *fixture) expectCases(expected ...string) []event.Case {
	f.Helper()
	f.waitForVerdicts()
	allCases := f.listAllCases()
	var actual []string
	for _, listedCase := range allCases {
		actual = append(actual, fmt.Sprint(listedCase.Key, " ", listedCase.State, " ", listedCase.Difference))
	}
	require.ElementsMatch(f, expected, actual)
	return allCases
}

// waitForNotification returns the body of a notification of notificationType that contains all of texts.
func (f *fixture) waitForNotification(notificationType string, texts ...string) string {
	f.Helper()
	return f.webhook.WaitForRequest(f, append(texts, formatTypeField(notificationType))...).Body
}

func formatTypeField(notificationType string) string { return `"type":"` + notificationType + `"` }

func formatKeyField(key string) string { return `"key":"` + key + `"` }

func mustReplace(t *testing.T, text, old, replacement string) string {
	require.Contains(t, text, old)
	return strings.ReplaceAll(text, old, replacement)
}
