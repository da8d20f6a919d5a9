// Package mysql implements ingest.Connector for the binlog of MySQL and MariaDB, from a server or from files.
package mysql

import (
	"context"
	"errors"
	"iter"
	"path/filepath"
	"sync"
	"sync/atomic"

	"tallygate/ingest"
	"tallygate/ingest/mysql/binlog"
	"tallygate/internal/config"
	"tallygate/internal/database"
	mysqldb "tallygate/internal/database/mysql"
)

type Connector struct{ mysqldb.Dialect }

func (Connector) OpenStream(ctx context.Context, options ingest.StreamOptions) (ingest.ChangeStream, ingest.LogEnd, error) {
	base := &baseStream{queue: newEventQueue()}
	base.options = binlog.Options{Shard: options.Shard, MatchesTable: options.MatchesTable}
	if options.FilePattern != "" {
		return openFileStream(base, options.FilePattern)
	}
	return openServerStream(ctx, base, options)
}

func (Connector) ConnectEachHost(ctx context.Context, url config.Secret) iter.Seq2[ingest.InspectionConn, error] {
	return func(yield func(ingest.InspectionConn, error) bool) {
		address, err := mysqldb.ParseAddress(url)
		if err != nil {
			yield(nil, err)
			return
		}
		for _, host := range address.Hosts {
			if !yield(connectToHost(ctx, address, host)) {
				return
			}
		}
	}
}

// baseStream has the methods of ingest.ChangeStream that do not depend on the origin of the events.
type baseStream struct {
	options binlog.Options
	queue   *eventQueue
	start   *mysqldb.Position
	reader  *binlog.Reader
	status  atomic.Pointer[serverStatus] // the server's latest; nil for files
}

func (s *baseStream) SetStart(start database.Position) {
	s.start = start.(*mysqldb.Position).Clone()
	s.reader = binlog.NewReader(s.start, s.options)
}

func (s *baseStream) Ready() <-chan struct{} { return s.queue.notEmpty }

func (s *baseStream) ReadTransactions() iter.Seq2[ingest.Transaction, error] {
	return func(yield func(ingest.Transaction, error) bool) {
		for _, event := range s.queue.drain() {
			tx, err := s.reader.Feed(event)
			if err != nil {
				yield(nil, err)
				return
			}
			if tx == nil {
				continue
			}
			status := s.status.Load()
			tx.IsReplicaLocal = status != nil && status.isReplica && status.serverID == tx.ServerID
			if !yield(tx, nil) {
				return
			}
		}
	}
}

func (s *baseStream) HasReached(position database.Position) bool {
	return s.reader.Position().Contains(position)
}

func (s *baseStream) GetPositions() (processed, resume database.Position) {
	return s.reader.Position().Clone(), s.reader.ResumePosition().Clone()
}

// Acknowledge is a no-op, because the server expires binlog files by age, regardless of their readers.
func (s *baseStream) Acknowledge(database.Position) {}

func (s *baseStream) Close() {
	if s.reader != nil {
		s.reader.Close()
	}
}

// maxQueueBytes is the size at which push blocks. The last event can exceed it by any amount.
const maxQueueBytes = 256 << 10

// eventQueue connects one producer to one consumer. Unlike a channel, it is bounded in bytes, and the consumer
// takes all events with one synchronization.
type eventQueue struct {
	notEmpty, notFull chan struct{}

	mutex           sync.Mutex
	events, drained []binlog.Event
	sizeBytes       int
}

func newEventQueue() *eventQueue {
	return &eventQueue{notEmpty: make(chan struct{}, 1), notFull: make(chan struct{}, 1)}
}

func (q *eventQueue) push(ctx context.Context, event binlog.Event) error {
	q.mutex.Lock()
	q.events, q.sizeBytes = append(q.events, event), q.sizeBytes+len(event.Raw)
	if len(q.events) == 1 && len(q.notEmpty) == 0 {
		q.notEmpty <- struct{}{}
	}
	isFull := q.sizeBytes >= maxQueueBytes
	q.mutex.Unlock()
	if !isFull {
		return nil
	}
	select {
	case <-q.notFull:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// drain removes and returns all events. The result is valid until the next call.
func (q *eventQueue) drain() []binlog.Event {
	clear(q.drained)
	q.mutex.Lock()
	defer q.mutex.Unlock()
	if q.sizeBytes >= maxQueueBytes {
		q.notFull <- struct{}{}
	}
	q.drained, q.events, q.sizeBytes = q.events, q.drained[:0], 0
	return q.drained
}

// fileStream is a bounded ingest.ChangeStream over binlog files.
type fileStream struct {
	*baseStream
	paths     []string
	end       ingest.LogEnd // Its position is the start of the last file.
	firstFile string
}

func openFileStream(base *baseStream, pattern string) (ingest.ChangeStream, ingest.LogEnd, error) {
	paths, err := binlog.ListFiles(pattern)
	if err != nil {
		return nil, ingest.LogEnd{}, err
	}
	end := ingest.LogEnd{Position: &mysqldb.Position{File: filepath.Base(paths[len(paths)-1])}}
	return &fileStream{baseStream: base, paths: paths, end: end}, end, nil
}

func (s *fileStream) String() string { return filepath.Dir(s.paths[0]) }

func (s *fileStream) CanResumeFrom(database.Position) bool { return true }

// SetStart selects only the first file. The capture skips the transactions in it that precede start.
func (s *fileStream) SetStart(start database.Position) {
	s.firstFile = start.(*mysqldb.Position).File
	s.baseStream.SetStart(new(mysqldb.Position))
}

func (s *fileStream) Receive(ctx context.Context) error {
	for _, path := range s.paths {
		if mysqldb.CompareFileNames(filepath.Base(path), s.firstFile) < 0 {
			continue
		}
		if err := binlog.ReadFile(path, func(event binlog.Event) error { return s.queue.push(ctx, event) }); err != nil {
			return err
		}
	}
	return nil
}

func (s *fileStream) FetchLogEnd(context.Context) (ingest.LogEnd, error) { return s.end, nil }

func (s *fileStream) OpenSnapshotConn(context.Context) (ingest.SnapshotConn, error) {
	return nil, errors.New("binlog files have no server to take a snapshot from")
}
