//go:build real

// Package formats_test checks that the data stored by a release is readable by all later ones. A sample is a snapshot
// of a stopped installation: its topics, committed offsets, state directory and the output of its query commands.
package formats_test

import (
	"cmp"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

// mysql has the row that the lookup needs only in the schema "reading", which the readers of a sample use.
var mysql *servers.MySQL

func TestMain(m *testing.M) {
	servers.Main(func(t servers.T) int {
		mysql = servers.StartMySQL(t, servers.MySQLOptions{})
		mysql.RunSQL(t, `CREATE DATABASE writing; CREATE DATABASE reading;
			CREATE TABLE writing.stock (id INT PRIMARY KEY, sku CHAR(8), units INT, KEY (sku));
			INSERT writing.stock VALUES (1, 'S', 5);
			CREATE TABLE writing.numbers (id INT PRIMARY KEY, no CHAR(8));
			CREATE TABLE reading.numbers LIKE writing.numbers; INSERT reading.numbers VALUES (7, 'R')`)
		return m.Run()
	})
}

// installation is one installation: a working directory with a topology file, and the servers that it uses.
type installation struct {
	*testing.T
	directory, brokers, schema    string
	client                        *kgo.Client
	oncallWebhook, failingWebhook *servers.Webhook
	mysql                         *servers.MySQL
	// binaryPath, if set, is the path of the executable to run instead of this checkout's.
	binaryPath string
}

func newInstallation(t *testing.T, brokers, schema string) *installation {
	client, err := kgo.NewClient(kgo.SeedBrokers(brokers), kgo.RecordPartitioner(kgo.ManualPartitioner()))
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return &installation{
		T: t, directory: t.TempDir(), brokers: brokers, schema: schema, client: client,
		oncallWebhook: servers.StartWebhook(t), failingWebhook: servers.StartWebhook(t), mysql: mysql,
	}
}

func (in *installation) newCommand(commandLine string) *exec.Cmd {
	cmd := servers.NewTallygateCommand(in, strings.Fields(commandLine)...)
	cmd.Path = cmp.Or(in.binaryPath, cmd.Path)
	cmd.Dir = in.directory
	cmd.Env = []string{
		"BROKERS=" + in.brokers, "SHOP_URL=" + in.mysql.GetURL() + "/" + in.schema,
		"ONCALL_URL=" + in.oncallWebhook.URL, "BROKEN_URL=" + in.failingWebhook.URL,
	}
	return cmd
}

func (in *installation) startRoles(roles string) *servers.Process {
	cmd := in.newCommand("run --data state --listen " + servers.ReserveAddress(in) + " " + roles)
	return servers.StartProcess(in, "tallygate", cmd)
}

// runCommand runs a command with JSON output, requires exit code 0 and returns stdout.
func (in *installation) runCommand(commandLine string) string {
	in.Helper()
	result := servers.RunCommand(in, in.newCommand(commandLine+" -o json"))
	require.Zero(in, result.ExitCode, "%s: %s", commandLine, result.Stderr)
	return result.Stdout
}

func (in *installation) writeFile(name string, text []byte) {
	require.NoError(in, os.WriteFile(filepath.Join(in.directory, name), text, 0o600))
}

func (in *installation) readFile(name string) []byte {
	text, err := os.ReadFile(filepath.Join(in.directory, name))
	require.NoError(in, err)
	return text
}

func (in *installation) editTopology(old, replacement string) {
	text := string(in.readFile("topology.yaml"))
	require.Contains(in, text, old)
	in.writeFile("topology.yaml", []byte(strings.Replace(text, old, replacement, 1)))
}

func (in *installation) produceRecords(topic string, values ...string) {
	for _, value := range values {
		require.NoError(in, in.client.ProduceSync(in.Context(), &kgo.Record{Topic: topic, Value: []byte(value)}).FirstErr())
	}
}

func (in *installation) importFile(name, rows, through string) string {
	in.writeFile(name, []byte("no,amount\n"+rows+"\n"))
	return in.runCommand("import psp " + name + " --through " + through)
}

// waitForCases waits until the cases are exactly those in expected, each formatted as "rule key state difference".
func (in *installation) waitForCases(process *servers.Process, expected ...string) {
	in.Helper()
	var actual []string
	defer func() { require.ElementsMatch(in, expected, actual) }()
	process.WaitUntil(in, "the cases", func() bool {
		actual = nil
		output := in.runCommand("cases list --state all")
		for _, c := range servers.DecodeJSONLines[struct{ Rule, Key, State, Difference string }](in, output) {
			actual = append(actual, strings.Join([]string{c.Rule, c.Key, c.State, c.Difference}, " "))
		}
		return slices.Equal(slices.Sorted(slices.Values(expected)), slices.Sorted(slices.Values(actual)))
	})
}
