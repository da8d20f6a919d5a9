package mysql

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"tallygate/ingest"
	"tallygate/ingest/mysql/binlog"
	"tallygate/internal/database"
	mysqldb "tallygate/internal/database/mysql"
	"tallygate/internal/retry"
)

const (
	// primaryDiscoveryInterval is how often the hosts are probed for a new primary while the watermark is stalled.
	primaryDiscoveryInterval = 3 * time.Second
	// snapshotVisibilityDelay is the allowance between logging a transaction and making it visible to queries.
	snapshotVisibilityDelay = time.Second
)

// serverStream is an ingest.ChangeStream over a replication connection.
type serverStream struct {
	*baseStream
	// conn is the control connection. After the stream is opened, only FetchLogEnd queries it.
	conn              *conn
	requiredPositions []*mysqldb.Position
	// initialEnd is the end of the log when the stream was opened. If it has no GTIDs, neither has any later position.
	initialEnd        *mysqldb.Position
	snapshotStartTime time.Time
	lastDiscoveryTime time.Time
}

func openServerStream(
	ctx context.Context, base *baseStream, options ingest.StreamOptions,
) (ingest.ChangeStream, ingest.LogEnd, error) {
	address, err := mysqldb.ParseAddress(options.URL)
	if err != nil {
		return nil, ingest.LogEnd{}, err
	}
	s := &serverStream{baseStream: base}
	for _, position := range options.RequiredPositions {
		s.requiredPositions = append(s.requiredPositions, position.(*mysqldb.Position).Clone())
	}
	selected, err := selectServer(address.Hosts, newHostProbe(ctx, address), s.requiredPositions)
	if err != nil {
		return nil, ingest.LogEnd{}, err
	}
	s.conn, s.initialEnd, s.lastDiscoveryTime = selected.conn, selected.position, time.Now()
	// A source that started with file positions keeps them, even if GTIDs are enabled later.
	if slices.ContainsFunc(s.requiredPositions, func(position *mysqldb.Position) bool { return position.GTIDs == nil }) {
		s.initialEnd.GTIDs = nil
	}
	// MySQL's executed GTID set has only transactions that are visible. Other positions can include some that are not.
	if s.conn.IsMariaDB || s.initialEnd.GTIDs == nil {
		s.snapshotStartTime = time.Now().Add(snapshotVisibilityDelay)
	}
	s.options.ListColumns = func(table database.TableName) ([]database.Column, error) {
		catalogConn, err := address.Connect(ctx, s.conn.Host)
		if err != nil {
			return nil, err
		}
		defer catalogConn.Close()
		columns, _, err := catalogConn.ListColumns(ctx, table)
		return columns, err
	}
	return s, s.applyStatus(selected.serverStatus), nil
}

// applyStatus stores status, and converts its position to the kind that the stream uses.
func (s *serverStream) applyStatus(status *serverStatus) ingest.LogEnd {
	s.status.Store(status)
	position := status.position.Clone()
	if s.initialEnd.GTIDs == nil {
		position.GTIDs = nil
	}
	return ingest.LogEnd{
		Position: position, NowMicros: status.nowMicros, CompleteMicros: status.completeMicros, StallReason: status.stallReason,
	}
}

func (s *serverStream) String() string { return s.conn.Host }

func (s *serverStream) CanResumeFrom(position database.Position) bool {
	return s.initialEnd.Contains(position) && (position.(*mysqldb.Position).GTIDs == nil) == (s.initialEnd.GTIDs == nil)
}

func (s *serverStream) Receive(ctx context.Context) error {
	return s.conn.dumpBinlog(ctx, s.initialEnd.Server, s.start, func(event binlog.Event) error {
		return s.queue.push(ctx, event)
	})
}

func (s *serverStream) FetchLogEnd(ctx context.Context) (ingest.LogEnd, error) {
	status, err := s.conn.fetchStatus(ctx)
	if err != nil {
		return ingest.LogEnd{}, err
	}
	if status.stallReason != "" && time.Since(s.lastDiscoveryTime) > primaryDiscoveryInterval {
		s.lastDiscoveryTime = time.Now()
		// The current host is probed too, because DNS or a proxy may now route it to the new primary.
		address, required := s.conn.Address, append(slices.Clip(s.requiredPositions), status.position)
		if candidate, err := selectServer(address.Hosts, newHostProbe(ctx, address), required); err == nil {
			candidate.close()
			if candidate.isPrimary() {
				return ingest.LogEnd{}, ingest.ErrRestart
			}
		}
	}
	return s.applyStatus(status), nil
}

func (s *serverStream) OpenSnapshotConn(ctx context.Context) (ingest.SnapshotConn, error) {
	if err := retry.Sleep(ctx, time.Until(s.snapshotStartTime)); err != nil {
		return nil, err
	}
	c, err := connectToHost(ctx, s.conn.Address, s.conn.Host)
	if err != nil {
		return nil, err
	}
	server, err := c.QueryValue(ctx, c.GetIdentityVariable())
	if err == nil && server != s.initialEnd.Server {
		err = fmt.Errorf("the snapshot connection reached server %s; expected binlog server %s", server, s.initialEnd.Server)
	}
	if err != nil {
		c.Close()
		return nil, err
	}
	return c, nil
}

func (s *serverStream) Close() {
	s.baseStream.Close()
	s.conn.Close()
}

// candidate is a server whose settings allow capture.
type candidate struct {
	*serverStatus
	conn  *conn
	close func()
}

// hostProbe connects to host and checks its settings.
type hostProbe func(host string) (*candidate, error)

func newHostProbe(ctx context.Context, address *mysqldb.Address) hostProbe {
	return func(host string) (*candidate, error) {
		c, err := connectToHost(ctx, address, host)
		if err != nil {
			return nil, err
		}
		status, err := c.checkSettings(ctx)
		if err != nil {
			c.Close()
			return nil, err
		}
		return &candidate{status, c, c.Close}, nil
	}
}

// selectServer probes hosts in order. It returns the first primary whose log contains required, or else the first
// such server of any kind. It closes the other candidates.
func selectServer(hosts []string, probe hostProbe, required []*mysqldb.Position) (selected *candidate, _ error) {
	var errs []error
	for _, host := range hosts {
		next, err := probe(host)
		if err != nil {
			errs = append(errs, err)
			continue
		}
		// The server would accept a position that it lacks, and the missing transactions would go undetected.
		missing := slices.IndexFunc(required, func(p *mysqldb.Position) bool { return !next.position.Contains(p) })
		switch {
		case missing >= 0:
			next.close()
			errs = append(errs, fmt.Errorf("%s lacks transactions that were captured (up to %s); waiting for it to apply "+
				"them; if they are lost, run tallygate sources snapshot for each of its sources", host, required[missing]))
		case next.isPrimary():
			if selected != nil {
				selected.close()
			}
			return next, nil
		case selected == nil:
			selected = next
		default:
			next.close()
		}
	}
	if selected == nil {
		return nil, errors.Join(errs...)
	}
	return selected, nil
}
