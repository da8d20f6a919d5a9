//go:build real

package ingest

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

func TestOnlyCommittedRowsArePublished(t *testing.T) {
	runOnDedicatedServers(t, allVersions, func(t *testing.T, f *fixture) {
		f.runSQL(createPayTable)
		process := f.startCapture("pay")
		// A temporary table makes MariaDB log rows that are then rolled back.
		f.runSQL(`BEGIN; SAVEPOINT zero; INSERT INTO pay VALUES (90, 0); CREATE TEMPORARY TABLE scratch (n INT);
			ROLLBACK TO zero; INSERT INTO pay VALUES (1, 1);
			SAVEPOINT a; INSERT INTO pay VALUES (91, 0); SAVEPOINT b; INSERT INTO pay VALUES (92, 0);
			CREATE TEMPORARY TABLE scratch2 (n INT); ROLLBACK TO A; INSERT INTO pay VALUES (2, 2); COMMIT;
			BEGIN; INSERT INTO pay VALUES (93, 0); CREATE TEMPORARY TABLE scratch3 (n INT); ROLLBACK`)
		f.runSQL("XA START '%[1]s'; INSERT INTO pay VALUES (3, 3); XA END '%[1]s'; XA COMMIT '%[1]s' ONE PHASE", f.name)
		for id, xid := range map[int]string{4: f.name + "-kept", 94: f.name + "-dropped"} {
			f.runSQL("XA START '%[1]s'; INSERT INTO pay VALUES (%[2]d, 4); XA END '%[1]s'; XA PREPARE '%[1]s'", xid, id)
		}
		if f.isMariaDB {
			f.runSQL(`SET GLOBAL log_bin_compress = ON, GLOBAL log_bin_compress_min_len = 10;
				INSERT INTO pay VALUES (5, 5), (6, 6), (7, 7); SET GLOBAL log_bin_compress = OFF`)
		} else {
			f.runSQL(`SET binlog_transaction_compression = ON; BEGIN; INSERT INTO pay VALUES (5, 5), (6, 6);
				INSERT INTO pay VALUES (7, 0); UPDATE pay SET amount = 7 WHERE id = 7; COMMIT`)
		}
		f.requireRowsCaptured("pay", "pay", "id", "amount")
		publishedCount := len(f.changes)

		process.Stop(t)
		f.runSQL("XA COMMIT '%[1]s-kept'; XA ROLLBACK '%[1]s-dropped'", f.name)
		if f.version == servers.MySQL84 || f.version == servers.MySQL96 {
			f.runSQL("SET gtid_next = 'AUTOMATIC:tagged'; UPDATE pay SET amount = 8 WHERE id = 1")
			publishedCount++
		}
		f.startRoles("ingest")
		f.requireRowsCaptured("pay", "pay", "id", "amount")
		require.Len(t, f.changes, publishedCount+1, "the restart publishes no duplicate")
		require.Len(t, f.listLiveRows("pay", "pay"), 7)
		require.Zero(t, f.lateChangeCount)
	})
}

func TestXAPreparedBeforeCaptureIsNotMissed(t *testing.T) {
	runOnDedicatedServers(t, []string{servers.MySQL84}, func(t *testing.T, f *fixture) {
		f.runSQL(createPayTable + "; XA START 'early'; INSERT INTO pay VALUES (1, 1); XA END 'early'; XA PREPARE 'early'")
		f.startCapture("pay")
		f.runSQL("XA COMMIT 'early'")
		f.requireRowsCaptured("pay", "pay", "id", "amount")
		require.Len(t, f.changes, 2, "the second snapshot's truncation and its row")
	})
}

func TestBacklogWithKeyUpdatesAndSchemaChanges(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		f.runSQL("CREATE TABLE pay (id VARCHAR(9) PRIMARY KEY, amount INT, fee INT); INSERT INTO pay VALUES ('a/1', 100, 1)")
		f.startCapture("*pay*").Stop(t)
		f.runSQL(`UPDATE pay SET id = 'b'; ALTER TABLE pay MODIFY fee INT AFTER id;
			INSERT INTO pay (id, amount, fee) VALUES ('c', 300, 3);
			CREATE TABLE _pay_gho LIKE pay; ALTER TABLE _pay_gho MODIFY amount BIGINT FIRST;
			INSERT INTO _pay_gho (id, amount, fee) SELECT id, amount, fee FROM pay;
			RENAME TABLE pay TO _pay_del, _pay_gho TO pay; DROP TABLE _pay_del;
			INSERT INTO pay (id, amount, fee) VALUES ('d', 400, 4);
			DROP TABLE IF EXISTS pay_2; CREATE TABLE pay_2 (PRIMARY KEY (id)) SELECT * FROM pay WHERE id = 'd'`)
		f.startRoles("ingest")
		f.requireRowsCaptured("pay", "pay", "id", "amount", "fee")
		var actual []string
		for _, change := range f.changes {
			actual = append(actual, change.Op+" "+change.ID[len(f.name):])
		}
		expected := []string{"r .pay/a%2F1", "d .pay/a%2F1", "c .pay/b", "c .pay/c", "c .pay/d", "c .pay_2/d"}
		require.ElementsMatch(t, expected, actual)
	})
}

func TestSkewedTimestampsPreserveVersionOrderAndWatermark(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		f.runSQL(createPayTable + "; INSERT INTO pay VALUES (1, 1)")
		f.startCapture("pay")
		// An event's timestamp is its statement's start time, which can precede a long lock wait. A session can override it.
		f.runSQL(`UPDATE pay SET amount = 2; SET timestamp = UNIX_TIMESTAMP() - 3600; UPDATE pay SET amount = 3;
			SET timestamp = UNIX_TIMESTAMP() + 86400; UPDATE pay SET amount = 4;
			SET timestamp = DEFAULT; UPDATE pay SET amount = 3`)
		f.requireRowsCaptured("pay", "pay", "id", "amount")
		require.Zero(t, f.lateChangeCount)
		require.True(t, f.getWatermark("pay").Before(time.Now().Add(time.Second)))
		compareVersions := func(a, b *changeRecord) int { return slices.Compare(a.Version[:], b.Version[:]) }
		require.True(t, slices.IsSortedFunc(f.changes, compareVersions))
	})
}

func TestFilePositionsResumeAcrossRotationAndRestart(t *testing.T) {
	t.Parallel()
	flags := []string{"--gtid-mode=OFF", "--binlog-checksum=NONE"}
	f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Flags: flags}))
	f.runSQL(createPayTable + "; INSERT INTO pay VALUES (1, 1)")
	process := f.startCapture("pay")
	f.runSQL("INSERT INTO pay VALUES (2, 2); FLUSH LOGS; SET GLOBAL binlog_checksum = CRC32; INSERT INTO pay VALUES (3, 3)")
	f.waitForCatchUp("pay")
	process.Stop(t)
	f.runSQL("UPDATE pay SET amount = 9 WHERE id = 2; FLUSH LOGS; DELETE FROM pay WHERE id = 3")
	f.startRoles("ingest")
	f.waitForCatchUp("pay")
	f.db.Restart(t)
	f.runSQL("INSERT INTO pay VALUES (4, 4)")
	f.requireRowsCaptured("pay", "pay", "id", "amount")
	require.Len(t, f.changes, 6)

	// Capturing the same binlog files without their server ends with the maximum watermark.
	archive := newFixture(t, nil)
	pattern := filepath.Join(f.db.DataDirectory, "binlog.*")
	archive.writeTopology(fmt.Sprintf("databases: {old: {binlog: %q}}\nsources: {pay: {table: %s.pay}}", pattern, f.name))
	archive.startRoles("ingest")
	archive.waitUntil("the maximum watermark", func() bool { return archive.getWatermark("pay").UTC().Year() == 9999 })
	requireSameRows(t, f.formatLiveRows("pay", "pay", "id", "amount"), archive.formatLiveRows("pay", "pay", "id", "amount"))
}

func TestDisconnectInsideTransactionCausesNoDuplicates(t *testing.T) {
	t.Parallel()
	f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Version: servers.MariaDB}))
	f.runSQL("CREATE TABLE pay (id INT PRIMARY KEY, memo TEXT)")
	process := f.startCapture("pay")
	const rowCount = 10_000
	const dumpQuery = "SELECT ID FROM information_schema.PROCESSLIST WHERE COMMAND = 'Binlog Dump' AND STATE LIKE 'Writing%'"
	process.Suspend(t)
	f.insertRows("pay", rowCount, "i, REPEAT('x', 5000)")
	servers.WaitUntil(t, "the binlog dump to block inside the transaction", func() bool {
		return len(f.runSQL(dumpQuery)) > 0
	})
	f.runSQL("KILL " + f.runSQL(dumpQuery)[0][0])
	process.Resume(t)
	process.WaitForLog(t, "capture failed")
	f.waitForCatchUp("pay")
	require.Len(t, f.changes, rowCount)
}

func readPeakMemoryMiB(t *testing.T, process *servers.Process) (mebibytes int) {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", process.PID()))
	require.NoError(t, err)
	kibibytes, err := strconv.Atoi(regexp.MustCompile(`VmHWM:\s*(\d+)`).FindStringSubmatch(string(text))[1])
	require.NoError(t, err)
	return kibibytes >> 10
}

func TestLargeTransactionUsesBoundedMemory(t *testing.T) {
	t.Parallel()
	f, rowCount := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{})), selectSize(150_000, 5_000_000)
	f.runSQL("CREATE TABLE pay (id INT PRIMARY KEY, memo TEXT)")
	process := f.startCapture("pay")
	f.insertRows("pay", rowCount, fmt.Sprintf("i, REPEAT('x', %d)", selectSize(1000, 40)))
	f.waitForCatchUp("pay")
	require.Len(t, f.changes, rowCount)
	t.Logf("%d rows in %d MiB", rowCount, readPeakMemoryMiB(t, process))
	require.Less(t, readPeakMemoryMiB(t, process), 120)
}
