package mysql

import (
	"context"
	"fmt"
	"log/slog"
	"math"
	"math/rand/v2"
	"net"
	"regexp"
	"time"

	"github.com/go-mysql-org/go-mysql/client"
	gomysql "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"

	"tallygate/ingest"
	"tallygate/ingest/mysql/binlog"
	mysqldb "tallygate/internal/database/mysql"
)

const (
	heartbeatInterval = time.Second
	readTimeout       = 15 * time.Second
)

// purgedPattern matches the messages of error 1236 that mean ingest.ErrLogPurged.
var purgedPattern = regexp.MustCompile(`purged|Could not find first log file|Could not find GTID state`)

// dumpBinlog opens a replication connection to c.Host, and emits the events after start until ctx ends or an error
// occurs. It fails if the connection does not reach expectedServer, which is a Position.Server.
func (c *conn) dumpBinlog(ctx context.Context, expectedServer string, start *mysqldb.Position, emit eventHandler) error {
	socket, err := (&net.Dialer{Timeout: mysqldb.ConnectTimeout}).DialContext(ctx, "tcp", c.Host)
	if err != nil {
		return fmt.Errorf("connect to %s: %w", c.Host, err)
	}
	defer context.AfterFunc(ctx, func() { _ = socket.Close() })()
	hasDialed := false
	syncer := replication.NewBinlogSyncer(replication.BinlogSyncerConfig{
		// The ID is random, because the server disconnects a replica when another one connects with the same ID.
		ServerID: 1<<31 + rand.Uint32N(1<<31-1),
		Flavor:   mysqldb.GetFlavor(c.IsMariaDB),
		Host:     c.Host, User: c.Address.User, Password: c.Address.Password, TLSConfig: c.TLS,
		RawModeEnabled:  true,
		HeartbeatPeriod: heartbeatInterval,
		// go-mysql's reconnection can resume in the middle of a transaction.
		DisableRetrySync:        true,
		EventCacheCount:         1,
		SynchronousEventHandler: emit,
		Logger:                  slog.New(slog.DiscardHandler),
		Option:                  func(dumpConn *client.Conn) error { return c.configureDump(dumpConn, expectedServer) },
		Dialer: func(context.Context, string, string) (net.Conn, error) {
			// syncer.Close dials again to KILL its connection ID, which after a failover belongs to another client.
			if hasDialed {
				return nil, net.ErrClosed
			}
			hasDialed = true
			return readTimeoutConn{socket}, nil
		},
	})
	defer syncer.Close()
	defer socket.Close()

	var streamer *replication.BinlogStreamer
	switch {
	case start.GTIDs != nil:
		streamer, err = syncer.StartSyncGTID(start.GTIDs)
	case start.Offset > math.MaxUint32: // COM_BINLOG_DUMP has a 32-bit offset, so read the file from its start.
		streamer, err = syncer.StartSync(gomysql.Position{Name: start.File})
	default:
		streamer, err = syncer.StartSync(gomysql.Position{Name: start.File, Pos: uint32(start.Offset)})
	}
	if err == nil {
		_, err = streamer.GetEvent(ctx) // Events go to emit, so this returns only an error.
	}
	if mysqldb.HasErrorCode(err, gomysql.ER_MASTER_FATAL_ERROR_READING_BINLOG) && purgedPattern.MatchString(err.Error()) {
		return fmt.Errorf("%s: %w (after %s)", c.Host, ingest.ErrLogPurged, start)
	}
	return c.addReplicationGrantHint(fmt.Errorf("read the binlog of %s: %w", c.Host, err))
}

func (c *conn) configureDump(dumpConn *client.Conn, expectedServer string) error {
	result, err := dumpConn.Execute("SELECT " + c.GetIdentityVariable())
	if err != nil {
		return err
	}
	if server, _ := result.GetString(0, 0); server != expectedServer {
		return fmt.Errorf("the replication connection reached server %s; expected %s", server, expectedServer)
	}
	// Backpressure from Kafka or from a large transaction must not time out the server's writes.
	_, err = dumpConn.Execute("SET net_write_timeout = 3600")
	return err
}

// eventHandler implements replication.EventHandler. In raw mode, go-mysql does not decode row events.
type eventHandler func(binlog.Event) error

func (emit eventHandler) HandleEvent(event *replication.BinlogEvent) error {
	if rotation, ok := event.Event.(*replication.RotateEvent); ok {
		return emit(binlog.Event{File: string(rotation.NextLogName), Offset: rotation.Position})
	}
	return emit(binlog.Event{Raw: event.RawData})
}

// readTimeoutConn fails a read if neither an event nor a heartbeat arrives within readTimeout.
type readTimeoutConn struct{ net.Conn }

func (c readTimeoutConn) Read(buffer []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(readTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Read(buffer)
}
