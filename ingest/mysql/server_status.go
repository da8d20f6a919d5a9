package mysql

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"time"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"

	mysqldb "tallygate/internal/database/mysql"
)

const (
	nowMicrosExpression = "CAST(UNIX_TIMESTAMP(NOW(6)) * 1000000 AS SIGNED)"
	// maxHeartbeatAge is the age of a replica's last applied heartbeat at which a stall is reported.
	maxHeartbeatAge = time.Minute
)

// serverStatus is one observation of a server. Its first four fields are those of ingest.LogEnd.
type serverStatus struct {
	position                  *mysqldb.Position
	nowMicros, completeMicros int64
	stallReason               string
	isReplica, isReadOnly     bool
	serverID                  uint32
}

func (s *serverStatus) isPrimary() bool { return !s.isReplica && !s.isReadOnly }

// replicaStatus is the state of a replica's only replication channel.
type replicaStatus struct {
	heartbeatCount               string
	isRunning, isRelayLogApplied bool
}

// heartbeatTracker derives serverStatus.completeMicros from successive observations of one server.
//
// A replication source sends a heartbeat only when it has no event to send. So a replica that has applied its entire
// relay log has every commit before its last heartbeat. Seconds_Behind_Source is not used, because it stays at 0
// during a network partition.
type heartbeatTracker struct {
	// previousMicros and heartbeatCount are from the previous observation.
	previousMicros int64
	heartbeatCount string
	// These are lower bounds on the time of the last heartbeat that was received, and of the last that was applied.
	receivedMicros, appliedMicros int64
}

// update sets the completeMicros and stallReason of status. replica is nil unless the server is a replica.
func (t *heartbeatTracker) update(host string, status *serverStatus, replica *replicaStatus) {
	previousMicros, previousCount := t.previousMicros, t.heartbeatCount
	t.previousMicros, t.heartbeatCount = status.nowMicros, ""
	if replica == nil {
		if status.isReadOnly {
			status.stallReason = host + " is read-only and is not a replica, so writes may be going to another server"
		} else {
			status.completeMicros = status.nowMicros
		}
		return
	}
	t.heartbeatCount = replica.heartbeatCount
	if previousCount != "" && previousCount != replica.heartbeatCount && replica.isRunning {
		t.receivedMicros = previousMicros
	}
	if replica.isRelayLogApplied {
		t.appliedMicros = t.receivedMicros
	}
	status.completeMicros = t.appliedMicros
	if !replica.isRunning {
		status.stallReason = host + " is a replica whose replication has stopped; " +
			"if it was promoted, run RESET REPLICA ALL on it"
	} else if status.nowMicros-t.appliedMicros > maxHeartbeatAge.Microseconds() {
		status.stallReason = fmt.Sprintf("replica %s has applied no replication heartbeat within %s", host, maxHeartbeatAge)
	}
}

// fetchStatus reads the time first and the position last, so that the position has every commit before completeMicros.
func (c *conn) fetchStatus(ctx context.Context) (*serverStatus, error) {
	records, err := c.Query(ctx, "SELECT "+nowMicrosExpression+" AS now, @@global.read_only AS read_only, @@server_id AS id")
	if err != nil {
		return nil, err
	}
	record := records[0]
	status := &serverStatus{isReadOnly: record["read_only"] != "0" && record["read_only"] != "OFF"}
	if _, err := fmt.Sscan(record["now"]+" "+record["id"], &status.nowMicros, &status.serverID); err != nil {
		return nil, fmt.Errorf("%s: parse the time %q and server_id %q: %w", c.Host, record["now"], record["id"], err)
	}
	replica, err := c.fetchReplicaStatus(ctx)
	if err != nil {
		return nil, err
	}
	status.isReplica = replica != nil
	c.heartbeats.update(c.Host, status, replica)
	status.position, err = c.fetchPosition(ctx)
	return status, err
}

// fetchReplicaStatus returns nil if the server is not a replica.
func (c *conn) fetchReplicaStatus(ctx context.Context) (*replicaStatus, error) {
	statement, sourceTerm, replicaTerm := "SHOW REPLICA STATUS", "Source", "Replica"
	if c.IsMariaDB {
		statement, sourceTerm, replicaTerm = "SHOW ALL SLAVES STATUS", "Master", "Slave"
	}
	channels, err := c.Query(ctx, statement)
	var heartbeatCount string
	if len(channels) == 1 && !c.IsMariaDB {
		const table = "performance_schema.replication_connection_status"
		heartbeatCount, err = c.QueryValue(ctx, "(SELECT SUM(COUNT_RECEIVED_HEARTBEATS) FROM "+table+")")
		if err != nil {
			return nil, c.AddGrantHint(err, "SELECT ON "+table)
		}
		// Query again, because the relay log positions must not be older than heartbeatCount.
		channels, err = c.Query(ctx, statement)
	}
	switch {
	case len(channels) == 0:
		return nil, c.addReplicationGrantHint(err)
	case len(channels) > 1:
		return nil, fmt.Errorf("replica %s has %d replication sources, so a commit time does not bound the lag of "+
			"the others: capture each source directly", c.Host, len(channels))
	}
	channel := channels[0]
	return &replicaStatus{
		heartbeatCount: cmp.Or(heartbeatCount, channel["Slave_received_heartbeats"]),
		isRunning:      channel[replicaTerm+"_IO_Running"] == "Yes" && channel[replicaTerm+"_SQL_Running"] == "Yes",
		isRelayLogApplied: channel[sourceTerm+"_Log_File"] == channel["Relay_"+sourceTerm+"_Log_File"] &&
			channel["Read_"+sourceTerm+"_Log_Pos"] == channel["Exec_"+sourceTerm+"_Log_Pos"],
	}, nil
}

func (c *conn) fetchBinlogStatus(ctx context.Context) (mysqldb.Record, error) {
	statement := "SHOW MASTER STATUS"
	if c.IsMySQLAtLeast("8.2.0") {
		statement = "SHOW BINARY LOG STATUS"
	}
	records, err := c.Query(ctx, statement)
	if len(records) == 0 {
		return nil, cmp.Or(c.addReplicationGrantHint(err), c.newBinlogDisabledError())
	}
	return records[0], err
}

func (c *conn) fetchPosition(ctx context.Context) (*mysqldb.Position, error) {
	status, err := c.fetchBinlogStatus(ctx)
	if err != nil {
		return nil, err
	}
	gtidColumns := "@@gtid_mode AS mode"
	if c.IsMariaDB {
		gtidColumns = "'ON' AS mode, @@gtid_binlog_pos AS gtids"
	}
	records, err := c.Query(ctx, "SELECT "+c.GetIdentityVariable()+" AS server, "+gtidColumns)
	if err != nil {
		return nil, err
	}
	position := &mysqldb.Position{Server: records[0]["server"], File: status["File"]}
	position.Offset, err = strconv.ParseUint(status["Position"], 10, 64)
	if err == nil && records[0]["mode"] == "ON" {
		gtidSet := cmp.Or(records[0]["gtids"], status["Executed_Gtid_Set"])
		position.GTIDs, err = gomysql.ParseGTIDSet(mysqldb.GetFlavor(c.IsMariaDB), gtidSet)
	}
	return position, err
}
