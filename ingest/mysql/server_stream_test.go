package mysql

import (
	"errors"
	"slices"
	"testing"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mysqldb "tallygate/internal/database/mysql"
)

func parseGTIDPosition(t *testing.T, text string) *mysqldb.Position {
	gtids, err := gomysql.ParseMariadbGTIDSet(text)
	require.NoError(t, err)
	return &mysqldb.Position{GTIDs: gtids}
}

func TestSelectServer(t *testing.T) {
	required, earlier := parseGTIDPosition(t, "0-1-5"), parseGTIDPosition(t, "0-1-4")
	statusByHost := map[string]*serverStatus{
		"primary":         {position: required},
		"replica":         {position: required, isReplica: true},
		"read-only":       {position: required, isReadOnly: true},
		"lagging-primary": {position: earlier},
	}
	for _, test := range []struct {
		hosts                       []string
		expectedHost, expectedError string
	}{
		{hosts: []string{"primary", "replica"}, expectedHost: "primary"},
		{hosts: []string{"replica", "read-only", "primary"}, expectedHost: "primary"},
		{hosts: []string{"down", "replica", "read-only"}, expectedHost: "replica"},
		{hosts: []string{"lagging-primary", "replica"}, expectedHost: "replica"},
		{hosts: []string{"down", "lagging-primary"}, expectedError: "unreachable\nlagging-primary lacks transactions"},
	} {
		var openHosts []string
		selected, err := selectServer(test.hosts, func(host string) (*candidate, error) {
			if host == "down" {
				return nil, errors.New("unreachable")
			}
			openHosts = append(openHosts, host)
			closeConn := func() { openHosts = slices.DeleteFunc(openHosts, func(h string) bool { return h == host }) }
			return &candidate{statusByHost[host], &conn{Conn: &mysqldb.Conn{Host: host}}, closeConn}, nil
		}, []*mysqldb.Position{required})
		if test.expectedError != "" {
			assert.ErrorContains(t, err, test.expectedError)
			assert.Empty(t, openHosts)
			continue
		}
		require.NoError(t, err, test.hosts)
		assert.Equal(t, test.expectedHost, selected.conn.Host, test.hosts)
		assert.Equal(t, []string{test.expectedHost}, openHosts, test.hosts)
	}
}

// The steps are successive observations of one server.
func TestHeartbeatTracker(t *testing.T) {
	var tracker heartbeatTracker
	for _, step := range []struct {
		name                    string
		nowSeconds              int64
		replica                 *replicaStatus // heartbeatCount, isRunning, isRelayLogApplied
		isReadOnly              bool
		expectedCompleteSeconds int64
		expectedStall           string
	}{
		{"first observation", 1, &replicaStatus{"7", true, true}, true, 0, ""},
		{"heartbeat", 2, &replicaStatus{"8", true, true}, true, 1, ""},
		{"heartbeat with a backlog", 3, &replicaStatus{"9", true, false}, true, 1, ""},
		{"backlog applied", 4, &replicaStatus{"9", true, true}, true, 2, ""},
		{"network partition", 63, &replicaStatus{"9", true, true}, true, 2, "no replication heartbeat"},
		{"replication stopped", 64, &replicaStatus{"10", false, true}, true, 2, "has stopped"},
		{"replication reset", 65, nil, true, 0, "is read-only"},
		{"promoted", 66, nil, false, 66, ""},
	} {
		status := &serverStatus{nowMicros: step.nowSeconds * 1e6, isReadOnly: step.isReadOnly}
		tracker.update("db", status, step.replica)
		assert.Equal(t, step.expectedCompleteSeconds*1e6, status.completeMicros, step.name)
		assert.Contains(t, status.stallReason, step.expectedStall, step.name)
		assert.Equal(t, step.expectedStall == "", status.stallReason == "", step.name)
	}
}

func TestCanResumeFrom(t *testing.T) {
	newFilePosition := func(server, file string, offset uint64) *mysqldb.Position {
		return &mysqldb.Position{Server: server, File: file, Offset: offset}
	}
	gtidEnd, fileEnd := parseGTIDPosition(t, "0-1-5"), newFilePosition("a", "b.1000000", 4)
	for _, test := range []struct {
		name            string
		end, checkpoint *mysqldb.Position
		expected        bool
	}{
		{"earlier GTID", gtidEnd, parseGTIDPosition(t, "0-1-4"), true},
		{"later GTID", gtidEnd, parseGTIDPosition(t, "0-1-6"), false},
		{"earlier file with a shorter name", fileEnd, newFilePosition("a", "b.999999", 900), true},
		{"later offset", fileEnd, newFilePosition("a", "b.1000000", 5), false},
		{"file of another server", fileEnd, newFilePosition("other", "b.999999", 4), false},
		{"GTIDs were disabled", fileEnd, gtidEnd, false},
		{"GTIDs were enabled", gtidEnd, new(mysqldb.Position), false},
	} {
		assert.Equal(t, test.expected, (&serverStream{initialEnd: test.end}).CanResumeFrom(test.checkpoint), test.name)
	}
}
