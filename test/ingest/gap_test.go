//go:build real

package ingest

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

func TestGapStallsWatermarkUntilSnapshot(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		f.runSQL(`CREATE TABLE pay (id INT PRIMARY KEY, amount INT, ext JSON); CREATE TABLE other LIKE pay;
			INSERT INTO pay VALUES (1, 1, '{"a": 1, "padding": "so that a partial update is shorter than the document"}'),
				(2, 2, NULL), (3, 3, NULL)`)
		f.writeTopology("databases: {shop: {url: '$URL'}}\nsources: {pay: {table: $S.pay}, other: {table: $S.other}}")
		f.startRoles("ingest")
		f.waitForCatchUp("pay")
		for _, step := range []struct{ expectedCause, sql string }{
			{"UPDATE was logged as a statement", `SET binlog_format = STATEMENT; UPDATE pay SET amount = 20 WHERE id = 2;
				SET binlog_format = ROW; UPDATE pay SET amount = 21 WHERE id = 2`},
			{"binlog_row_image = FULL", "SET binlog_row_image = MINIMAL; DELETE FROM pay WHERE id = 3"},
			{"binlog_row_value_options", `SET binlog_row_value_options = PARTIAL_JSON;
				UPDATE pay SET ext = JSON_SET(ext, '$.a', 2) WHERE id = 1`},
			{"primary key has changed", `ALTER TABLE pay DROP PRIMARY KEY, ADD PRIMARY KEY (amount, id);
				INSERT INTO pay VALUES (4, 4, NULL)`},
			{"TRUNCATE", "TRUNCATE pay; INSERT INTO pay VALUES (5, 5, NULL)"},
		} {
			if f.isMariaDB && strings.Contains(step.sql, "PARTIAL_JSON") {
				continue
			}
			f.runSQL(step.sql)
			f.waitForCause("pay", step.expectedCause)
			f.waitForCatchUp("other")
			stalledWatermark := f.getWatermark("pay")
			f.waitForCatchUp("other")
			require.Equal(t, stalledWatermark, f.getWatermark("pay"), step.expectedCause)

			f.requireCommand("sources", "snapshot", "pay")
			f.requireRowsCaptured("pay", "pay", "id", "amount", "ext")
		}
		require.Zero(t, f.lateChangeCount)
	})
}

func TestPurgedBinlogStallsWatermarkUntilSnapshot(t *testing.T) {
	for name, options := range map[string]servers.MySQLOptions{
		"gtid": {}, "position": {Flags: []string{"--gtid-mode=OFF"}}, "mariadb": {Version: servers.MariaDB},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, servers.StartMySQL(t, options))
			f.runSQL(createPayTable + "; INSERT INTO pay VALUES (1, 1), (2, 2)")
			f.startCapture("pay").Stop(t)
			f.runSQL("DELETE FROM pay WHERE id = 1; INSERT INTO pay VALUES (3, 3); FLUSH LOGS")
			servers.WaitUntil(t, "the purge", func() bool {
				return len(f.runSQL("PURGE BINARY LOGS BEFORE NOW() + INTERVAL 1 DAY; SHOW BINARY LOGS")) == 1
			})
			f.startRoles("ingest")
			f.waitForCause("pay", "purged")
			f.requireCommand("sources", "snapshot", "pay")
			f.requireRowsCaptured("pay", "pay", "id", "amount")
		})
	}
}

func TestMissingPrimaryKeyIsReportedUntilAdded(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		f.runSQL("CREATE TABLE pay_unique (memo TEXT, no INT NOT NULL UNIQUE); INSERT INTO pay_unique VALUES ('a', 1), ('b', 2)")
		f.startCapture("pay*")
		f.runSQL("UPDATE pay_unique SET memo = 'c' WHERE no = 1; DELETE FROM pay_unique WHERE no = 2")
		f.requireRowsCaptured("pay", "pay_unique", "no", "memo")

		f.runSQL("CREATE TABLE pay (amount INT); INSERT INTO pay VALUES (5), (5)")
		f.waitForCause("pay", f.name+".pay: the table has no primary key")
		_, fix, found := strings.Cut(f.runCommand("validate", "--live").Stderr, "such as: ALTER TABLE ...")
		require.True(t, found)
		f.runSQL("ALTER TABLE pay" + fix)
		f.requireCommand("sources", "snapshot", "pay")
		f.requireRowsCaptured("pay", "pay", "amount")
	})
}

func TestRowsWithoutColumnNamesAreNotPublished(t *testing.T) {
	t.Parallel()
	f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{}))
	f.runSQL(createPayTable)
	f.startCapture("pay").Stop(t)
	f.runSQL("SET GLOBAL binlog_row_metadata = MINIMAL; INSERT INTO pay VALUES (1, 1); SET GLOBAL binlog_row_metadata = FULL")
	f.startRoles("ingest")
	f.waitForCause("pay", "binlog_row_metadata = FULL")
	require.Empty(t, f.changes)
	f.requireCommand("sources", "snapshot", "pay")
	f.requireRowsCaptured("pay", "pay", "id", "amount")
}
