//go:build real

package ingest

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/go-mysql-org/go-mysql/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// startLoad runs a statement on db every 2 ms until stop is called. formatStatement receives a counter from 1.
func (f *fixture) startLoad(db *servers.MySQL, formatStatement func(counter int) string) (stop func()) {
	conn := db.Connect(f.t)
	require.NoError(f.t, conn.UseDB(f.name))
	var (
		isStopped atomic.Bool
		workers   sync.WaitGroup
	)
	workers.Go(func() {
		ticker := time.NewTicker(2 * time.Millisecond)
		defer ticker.Stop()
		for counter := 1; counter < 200_000 && !isStopped.Load(); counter++ {
			<-ticker.C
			if _, err := conn.Execute(formatStatement(counter)); err != nil {
				assert.ErrorIs(f.t, err, mysql.ErrBadConn, "only a killed server may end the load")
				return
			}
		}
	})
	stop = func() {
		isStopped.Store(true)
		workers.Wait()
	}
	f.t.Cleanup(stop)
	return stop
}

func TestSnapshotUnderLoadResumesAfterInterruptAndKill(t *testing.T) {
	t.Parallel()
	f, rowCount := newFixture(t, sharedServers[servers.MySQL84]()), selectSize(60_000, 2_000_000)
	f.runSQL(createPayTable)
	f.insertRows("pay", rowCount, "i, i / 100")
	random := rand.New(rand.NewPCG(1, 2))
	stop := f.startLoad(f.db, func(counter int) string {
		return fmt.Sprintf([]string{
			"UPDATE pay SET amount = %[2]d WHERE id = %[1]d", "DELETE FROM pay WHERE id = %[1]d",
			"INSERT IGNORE INTO pay VALUES (%d, %d)", "UPDATE pay SET id = -%[2]d WHERE id = %[1]d",
		}[counter%4], random.IntN(rowCount+rowCount/10), counter)
	})
	f.writeTopology("databases: {shop: {url: '$URL'}}\nsources: {pay: {table: $S.pay}}")
	f.requireCommand("sources", "limit", "pay", strconv.Itoa(rowCount/12))
	for i, signal := range []os.Signal{os.Interrupt, os.Kill} {
		process := f.startRoles("ingest")
		f.waitUntil("snapshot progress", func() bool {
			var progressRowCount int
			_, _ = fmt.Sscanf(f.statusByShard["pay/0"].Progress, "snapshot: %d", &progressRowCount)
			return progressRowCount > (i+1)*rowCount/6
		})
		process.Signal(t, signal)
		require.Equal(t, signal == os.Interrupt, process.Wait(t) == 0, "only SIGINT exits with code 0")
		require.Empty(t, f.watermarks, "no watermark precedes the end of the snapshot")
	}
	f.requireCommand("sources", "limit", "pay", "0")
	f.startRoles("ingest")
	f.waitForCatchUp("pay")
	stop()
	f.requireRowsCaptured("pay", "pay", "id", "amount")
	snapshotRowCount := 0
	for _, change := range f.changes {
		if change.Op == "r" {
			snapshotRowCount++
		}
	}
	require.Less(t, snapshotRowCount, rowCount+rowCount/3, "the snapshot resumes from its cursor")
	require.Zero(t, f.lateChangeCount)
}

func TestSourcesAreAddedPausedAndResumedWhileRunning(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		f.runSQL(createPayTable + "; CREATE TABLE refund LIKE pay; INSERT INTO refund VALUES (1, 1)")
		f.startCapture("pay")
		f.writeTopology("databases: {shop: {url: '$URL'}}\nsources: {pay: {table: $S.pay}, refund: {table: $S.refund}}")
		f.requireCommand("apply")
		f.requireRowsCaptured("refund", "refund", "id", "amount")

		f.requireCommand("sources", "pause", "pay")
		f.waitForCause("pay", "paused")
		f.runSQL("INSERT INTO pay VALUES (1, 1); INSERT INTO refund VALUES (2, 2); UPDATE pay SET amount = 5")
		f.requireRowsCaptured("refund", "refund", "id", "amount")
		require.Empty(t, f.listLiveRows("pay", "pay"))

		f.requireCommand("sources", "resume", "pay")
		f.requireRowsCaptured("pay", "pay", "id", "amount")
		f.requireRowsCaptured("refund", "refund", "id", "amount")
		require.Len(t, f.changes, 4, "rewinding for one source duplicates no change of the other")
	})
}

func TestShardsAreRebalancedBetweenProcesses(t *testing.T) {
	t.Parallel()
	f, secondShard := newFixture(t, sharedServers[servers.MySQL84]()), sharedServers[servers.MariaDB]()
	secondShard.RunSQL(t, "CREATE DATABASE "+f.name)
	runOnBothShards := func(statements string) {
		f.runSQL(statements)
		secondShard.RunSQL(t, "USE "+f.name+"; "+statements)
	}
	runOnBothShards(createPayTable + "; INSERT INTO pay VALUES (1, 1)")
	f.writeTopology("databases: {shop: {url: ['$URL', '" + secondShard.GetURL() + "']}}\nsources: {pay: {table: '$S.pay*'}}")
	firstProcess := f.startRoles("ingest")
	f.waitForCatchUp("pay")
	secondProcess := f.startRoles("ingest")
	secondProcess.WaitForLog(t, "streaming the change log")
	runOnBothShards("CREATE TABLE pay_new LIKE pay; INSERT INTO pay_new VALUES (1, 2)")
	f.waitForCatchUp("pay")
	require.Equal(t, 1, strings.Count(secondProcess.ReadLog(), "streaming the change log"), "each process captures one shard")

	firstProcess.Kill()
	runOnBothShards("INSERT INTO pay VALUES (2, 3)")
	f.waitForCatchUp("pay")
	var ids []string
	for _, row := range f.listLiveRows("pay", "") {
		ids = append(ids, strings.Replace(row.ID, f.name, "s", 1))
	}
	require.ElementsMatch(t, []string{"s.pay/1", "s.pay/2", "s.pay_new/1", "1:s.pay/1", "1:s.pay/2", "1:s.pay_new/1"}, ids)
}

func TestSnapshotIsThrottledOnBusyServer(t *testing.T) {
	t.Parallel()
	f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Version: servers.MariaDB}))
	f.runSQL(createPayTable)
	f.insertRows("pay", 2000, "i, 1")
	lockOwner := f.db.Connect(t)
	_, err := lockOwner.Execute("DO GET_LOCK('busy', 0)")
	require.NoError(t, err)
	var blockedQueries sync.WaitGroup
	for range 20 {
		conn := f.db.Connect(t)
		blockedQueries.Go(func() {
			_, err := conn.Execute("DO GET_LOCK('busy', 100), RELEASE_LOCK('busy')")
			assert.NoError(t, err)
		})
	}
	f.writeTopology("databases: {shop: {url: '$URL'}}\n" +
		fmt.Sprintf(bookedRuleFormat, "table: $S.pay", "table: $S.none", "1s"))
	f.requireCommand("sources", "limit", "pay", "50")
	f.startRoles("ingest")
	servers.WaitUntil(t, "the status to report throttling", func() bool {
		return strings.Contains(f.runCommand("status").Stdout, ".pay, throttled because the server is busy")
	})
	require.NoError(t, lockOwner.Close())
	blockedQueries.Wait()
	f.requireCommand("sources", "limit", "pay", "0")
	f.requireRowsCaptured("pay", "pay", "id", "amount")
}
