//go:build real

package ingest

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// startReplica starts a read-only replica of source, with a heartbeat interval of 200 ms.
func startReplica(t *testing.T, version string, source *servers.MySQL) *servers.MySQL {
	db := servers.StartMySQL(t, servers.MySQLOptions{Version: version, Flags: []string{"--log-slave-updates", "--read-only"}})
	startReplication(t, version, db, source)
	return db
}

func startReplication(t *testing.T, version string, db, source *servers.MySQL) {
	statement := `CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = %d, SOURCE_USER = 'root',
		SOURCE_AUTO_POSITION = 1, SOURCE_HEARTBEAT_PERIOD = 0.2`
	if version == servers.MariaDB {
		statement = `CHANGE MASTER TO MASTER_HOST = '127.0.0.1', MASTER_PORT = %d, MASTER_USER = 'root',
			MASTER_USE_GTID = slave_pos, MASTER_HEARTBEAT_PERIOD = 0.2`
	}
	db.RunSQL(t, fmt.Sprintf(statement, source.Port)+"; START REPLICA")
}

func waitForReplica(t *testing.T, version string, db, source *servers.MySQL) {
	positionQuery := "SELECT @@global.gtid_executed"
	if version == servers.MariaDB {
		positionQuery = "SELECT @@gtid_binlog_pos"
	}
	servers.WaitUntil(t, "the replica to catch up", func() bool {
		return db.RunSQL(t, positionQuery)[0][0] == source.RunSQL(t, positionQuery)[0][0]
	})
}

func TestLaggingReplicaStallsWatermark(t *testing.T) {
	for _, version := range flavors {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Version: version}))
			replica := startReplica(t, version, f.db)
			f.runSQL(createPayTable)
			waitForReplica(t, version, replica, f.db)
			setURL := func(url string) {
				f.writeTopology("databases: {shop: {url: '" + url + "'}}\nsources: {pay: {table: $S.pay}}")
			}
			setURL(replica.GetURL())
			f.startRoles("ingest")
			f.waitForCatchUp("pay")

			replica.RunSQL(t, "STOP REPLICA SQL_THREAD")
			f.runSQL("INSERT INTO pay VALUES (1, 1)")
			writeTime := time.Now()
			f.waitForCause("pay", "replication has stopped")
			replica.RunSQL(t, "FLUSH LOGS; ANALYZE LOCAL TABLE "+f.name+".pay")
			previousCount := f.watermarkCount
			f.waitUntil("more watermarks", func() bool { return f.watermarkCount > previousCount+4*partitionCount })
			require.True(t, f.getWatermark("pay").Before(writeTime))

			setURL(f.db.GetURL())
			f.requireRowsCaptured("pay", "pay", "id", "amount")
			setURL(replica.GetURL())
			f.waitForCause("pay", "lacks transactions")
			f.runSQL("UPDATE pay SET amount = 2")
			replica.RunSQL(t, "START REPLICA")
			f.requireRowsCaptured("pay", "pay", "id", "amount")
			require.Len(t, f.changes, 2)
			require.Zero(t, f.lateChangeCount)

			addSecondChannel := "CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = %d FOR CHANNEL 'second'"
			if version == servers.MariaDB {
				addSecondChannel = "CHANGE MASTER 'second' TO MASTER_HOST = '127.0.0.1', MASTER_PORT = %d"
			}
			replica.RunSQL(t, fmt.Sprintf(addSecondChannel, servers.ReservePorts(t, 1)))
			f.waitForCause("pay", "has 2 replication sources")
		})
	}
}

func TestSwitchoverBehindOneAddressIsDetected(t *testing.T) {
	t.Parallel()
	f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Version: servers.MariaDB}))
	oldPrimary, promoted := f.db, startReplica(t, servers.MariaDB, f.db)
	relay := servers.StartRelay(t, oldPrimary.GetAddress())
	f.runSQL(createPayTable + "; INSERT INTO pay VALUES (1, 1)")
	f.writeTopology("databases: {shop: {url: '" + relay.GetMySQLURL() + "'}}\nsources: {pay: {table: $S.pay}}")
	f.startRoles("ingest")
	f.waitForCatchUp("pay")

	// The old primary stays up, so the capture is not disconnected.
	oldPrimary.RunSQL(t, "SET GLOBAL read_only = ON")
	f.waitForCause("pay", "is read-only")
	waitForReplica(t, servers.MariaDB, promoted, oldPrimary)
	promoted.RunSQL(t, "STOP REPLICA; RESET REPLICA ALL; SET GLOBAL read_only = OFF")
	f.db = promoted
	f.runSQL("UPDATE pay SET amount = 2")
	relay.SetTarget(promoted.GetAddress())
	f.requireRowsCaptured("pay", "pay", "id", "amount")
	require.Zero(t, f.lateChangeCount)
}
