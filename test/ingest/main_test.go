//go:build real

// Package ingest tests capture, snapshots and imports through the built binary.
// TALLYGATE_FULL=1 runs the large cases at their full size.
package ingest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

var (
	kafka *servers.Kafka
	// kafkaRelay is a second route to kafka, which a test can stall.
	kafkaRelay *servers.Relay
	// sharedServers has one server per version, for tests that do not restart or reconfigure it.
	sharedServers = map[string]func() *servers.MySQL{}
	allVersions   = []string{servers.MySQL80, servers.MySQL84, servers.MySQL96, servers.MariaDB}
	flavors       = []string{servers.MySQL84, servers.MariaDB}
	fixtureCount  atomic.Int64
)

func TestMain(m *testing.M) {
	servers.Main(func(t servers.T) int {
		require.NoError(t, os.Setenv("TZ", "Asia/Shanghai")) // No captured value may depend on the time zone.
		kafkaRelay = servers.StartRelay(t, "")
		kafka = servers.StartKafka(t, servers.KafkaOptions{Relay: kafkaRelay})
		for _, version := range allVersions {
			sharedServers[version] = sync.OnceValue(func() *servers.MySQL {
				return servers.StartMySQL(t, servers.MySQLOptions{Version: version})
			})
		}
		return m.Run()
	})
}

func selectSize(quick, full int) int {
	if os.Getenv("TALLYGATE_FULL") != "" {
		return full
	}
	return quick
}

func runOnSharedServers(t *testing.T, versions []string, test func(t *testing.T, f *fixture)) {
	runPerVersion(t, versions, func(_ *testing.T, version string) *servers.MySQL { return sharedServers[version]() }, test)
}

// runOnDedicatedServers is for a test that would affect other sources on its server. For example, the commit of an
// XA transaction names no table, so it triggers a snapshot of every source that started after its prepare.
func runOnDedicatedServers(t *testing.T, versions []string, test func(t *testing.T, f *fixture)) {
	runPerVersion(t, versions, func(t *testing.T, version string) *servers.MySQL {
		return servers.StartMySQL(t, servers.MySQLOptions{Version: version})
	}, test)
}

func runPerVersion(
	t *testing.T, versions []string, getServer func(*testing.T, string) *servers.MySQL, test func(*testing.T, *fixture),
) {
	t.Parallel()
	for _, version := range versions {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, getServer(t, version))
			f.version, f.isMariaDB = version, version == servers.MariaDB
			test(t, f)
		})
	}
}

// fixture is one deployment. name is both its Kafka prefix and its schema.
type fixture struct {
	*topicObserver
	t            *testing.T
	db           *servers.MySQL
	version      string
	isMariaDB    bool
	name         string
	topologyPath string
	brokers      string
}

func newFixture(t *testing.T, db *servers.MySQL) *fixture {
	f := &fixture{
		t: t, db: db, name: fmt.Sprint("s", fixtureCount.Add(1)),
		topologyPath: filepath.Join(t.TempDir(), "topology.yaml"), brokers: kafka.GetBootstrapServers(),
	}
	if db != nil {
		db.RunSQL(t, "CREATE DATABASE "+f.name+" CHARACTER SET utf8mb4")
	}
	return f
}

// runSQL runs statements in the fixture's schema. With args, statements is a format string.
func (f *fixture) runSQL(statements string, args ...any) [][]string {
	f.t.Helper()
	if len(args) > 0 {
		statements = fmt.Sprintf(statements, args...)
	}
	return f.db.RunSQL(f.t, "SET NAMES utf8mb4; SET time_zone = '+00:00'; USE "+f.name+"; "+statements)
}

// writeTopology replaces $S in topology with the fixture's schema, and $URL with the URL of its server.
func (f *fixture) writeTopology(topology string) {
	preamble := fmt.Sprintf("kafka: {brokers: [%q], prefix: %s}\n", f.brokers, f.name) +
		"stages: {filter: {partitions: 3}, map: {partitions: 2}, match: {partitions: 2}, alert: {partitions: 1}}\n"
	if f.db != nil {
		topology = strings.ReplaceAll(topology, "$URL", f.db.GetURL())
	}
	require.NoError(f.t, os.WriteFile(f.topologyPath, []byte(preamble+strings.ReplaceAll(topology, "$S", f.name)), 0o600))
}

// startRoles runs roles in a new process.
func (f *fixture) startRoles(roles ...string) *servers.Process {
	if f.topicObserver == nil {
		f.topicObserver = newTopicObserver(f.t, f.name)
	}
	args := []string{"-f", f.topologyPath, "run", "--listen", servers.ReserveAddress(f.t)}
	return servers.StartTallygate(f.t, append(args, roles...)...)
}

// startCapture captures tablePattern as the source "pay", and waits for its first watermark.
func (f *fixture) startCapture(tablePattern string) *servers.Process {
	f.writeTopology("databases: {shop: {url: '$URL'}}\nsources: {pay: {table: '$S." + tablePattern + "'}}")
	process := f.startRoles("ingest")
	f.waitForCatchUp("pay")
	return process
}

func (f *fixture) runCommand(args ...string) servers.Result {
	return servers.RunCommand(f.t, servers.NewTallygateCommand(f.t, append([]string{"-f", f.topologyPath}, args...)...))
}

func (f *fixture) requireCommand(args ...string) string {
	f.t.Helper()
	result := f.runCommand(args...)
	require.Zero(f.t, result.ExitCode, result.Stderr)
	return result.Stdout
}

const createPayTable = "CREATE TABLE pay (id INT PRIMARY KEY, amount DECIMAL(12,2))"

// requireRowsCaptured waits for source to catch up, and compares its live rows with those of table.
func (f *fixture) requireRowsCaptured(source, table string, columns ...string) {
	f.t.Helper()
	f.waitForCatchUp(source)
	var expected []string
	for _, row := range f.runSQL("SELECT %s FROM %s", strings.Join(columns, ", "), table) {
		expected = append(expected, strings.Join(row, " "))
	}
	requireSameRows(f.t, expected, f.formatLiveRows(source, table, columns...))
}

// insertRows inserts rowCount rows. values is a select list, in which i is the row number, from 1.
func (f *fixture) insertRows(table string, rowCount int, values string) {
	f.runSQL(`CREATE TABLE IF NOT EXISTS digits (d INT PRIMARY KEY);
		INSERT IGNORE INTO digits VALUES (0),(1),(2),(3),(4),(5),(6),(7),(8),(9)`)
	rowNumber, joinedTables := "1 + d1.d", "digits d1"
	for weight := 10; weight < rowCount; weight *= 10 {
		rowNumber += fmt.Sprintf(" + d%d.d * %[1]d", weight)
		joinedTables += fmt.Sprintf(", digits d%d", weight)
	}
	f.runSQL("INSERT INTO %s SELECT %s FROM (SELECT %s AS i FROM %s) n WHERE i <= %d ORDER BY i",
		table, values, rowNumber, joinedTables, rowCount)
}
