package ingest

import (
	"context"
	"errors"
	"fmt"
	"iter"

	"tallygate/internal/config"
	"tallygate/internal/database"
)

var (
	// ErrRestart ends a capture without a failure. The next one starts at once, from the last checkpoints.
	ErrRestart = errors.New("the capture must restart")
	// ErrLogPurged means that the server no longer has the change log after the requested position.
	ErrLogPurged = errors.New("the change log was purged before it was read")
)

// Connector captures one database system.
type Connector interface {
	database.Dialect
	// OpenStream selects a server, and returns a stream of its change log and the current end of that log.
	OpenStream(ctx context.Context, options StreamOptions) (ChangeStream, LogEnd, error)
	// ConnectEachHost yields a connection to, or the error of, each host of url. The caller closes the connections.
	ConnectEachHost(ctx context.Context, url config.Secret) iter.Seq2[InspectionConn, error]
}

type ConnectorFunc func(*config.Database) Connector

// StreamOptions selects the change log of one shard.
type StreamOptions struct {
	// Either URL or FilePattern is set. FilePattern matches archived log files, and makes the stream bounded.
	URL         config.Secret
	FilePattern string
	Shard       int
	// RequiredPositions have been captured, so the selected server's log must contain them.
	RequiredPositions []database.Position
	// MatchesTable selects the tables whose rows are decoded.
	MatchesTable func(database.TableName) bool
}

// ChangeStream reads the committed transactions of one change log, in commit order. One goroutine calls its methods,
// unless a method documents otherwise.
type ChangeStream interface {
	// String names the server or the files.
	String() string
	// CanResumeFrom reports whether a checkpointed position is valid in this log.
	CanResumeFrom(position database.Position) bool
	// SetStart is called once, before any of the methods below except Close.
	SetStart(start database.Position)
	// Receive runs on its own goroutine, and buffers a bounded amount of the log for ReadTransactions.
	// It returns nil only at the end of a bounded stream.
	Receive(ctx context.Context) error
	// Ready receives a value when the buffer becomes non-empty.
	Ready() <-chan struct{}
	// ReadTransactions drains the buffer without blocking. A transaction is valid until the next one is read.
	ReadTransactions() iter.Seq2[Transaction, error]
	// HasReached reports whether every transaction before position has been read.
	HasReached(position database.Position) bool
	// GetPositions returns the end of the last transaction that was read, and where a new stream must start.
	// resume is earlier than processed while a prepared transaction is unresolved.
	GetPositions() (processed, resume database.Position)
	// FetchLogEnd is polled by its own goroutine. It returns ErrRestart if another server has become the primary.
	FetchLogEnd(ctx context.Context) (LogEnd, error)
	// OpenSnapshotConn connects to the stream's server, from any goroutine. Queries on the connection see every
	// transaction before the LogEnd that OpenStream returned.
	OpenSnapshotConn(ctx context.Context) (SnapshotConn, error)
	// Acknowledge allows the server to discard the log before position, because Kafka has acknowledged those
	// changes and their checkpoints. It is called from another goroutine, possibly after Close, and must not block.
	Acknowledge(position database.Position)
	Close()
}

// LogEnd is one observation of the end of a change log. Its times are on the server's clock.
type LogEnd struct {
	Position database.Position
	// NowMicros was read just before Position. It is 0 for a bounded stream.
	NowMicros int64
	// CompleteMicros is a time before which every commit precedes Position, or 0. It is NowMicros on a primary.
	CompleteMicros int64
	// StallReason is set if CompleteMicros cannot advance.
	StallReason string
}

type Transaction interface {
	Info() *TransactionInfo
	// AppendID appends the transaction's global ID, if it has one.
	AppendID(dst []byte) []byte
	IsBefore(position database.Position) bool
	// HasRows reports whether the transaction changed a row of a captured table.
	HasRows() bool
	// ReadChanges visits the changed rows in order. A partial row image is added to Info().Gaps instead.
	ReadChanges(visit func(RowChange) error) error
}

type TransactionInfo struct {
	// CommitTimeMicros is on the clock of the server where the transaction originated.
	CommitTimeMicros int64
	// IsReplicaLocal is set if it originated on the replica that is being read.
	IsReplicaLocal bool
	// File and Offset locate its start in the log.
	File   string
	Offset uint64
	Gaps   []Gap
}

// RowChange is valid only during its visit. Before is nil for an insert, and After is nil for a delete.
type RowChange struct {
	Encoder       *database.RowEncoder
	Before, After *database.Values
}

// Gap is a change for which the log has no complete row images.
type Gap struct {
	// An empty Table.Name matches every table of Table.Schema, and an empty Table matches every table.
	Table database.TableName
	Kind  GapKind
	// Cause must not quote a SQL statement, which could contain a secret.
	Cause string
}

// GapKind classifies the changes that a Gap hides.
type GapKind int

const (
	// GapAnyChange hides inserts, updates or deletes.
	GapAnyChange GapKind = iota
	// GapDeletesOnly hides only deletes, so it is irrelevant for a table with no published rows.
	GapDeletesOnly
	// GapBeforeStart hides rows that were logged before the start of the stream and committed after it.
	GapBeforeStart
)

// SnapshotConn is a connection with the additional queries that a snapshot needs.
type SnapshotConn interface {
	database.Conn
	// CheckTablesLogged returns an error if the server excludes one of tables from its change log.
	CheckTablesLogged(ctx context.Context, tables []database.TableName) error
	FetchTimeMicros(ctx context.Context) (int64, error)
	CountActiveQueries(ctx context.Context) (int, error)
}

// InspectionConn is a connection with the additional checks of InspectDatabases. String returns its host.
type InspectionConn interface {
	SnapshotConn
	fmt.Stringer
	// CheckCapture verifies the settings and grants that a ChangeStream needs. warning may be "".
	CheckCapture(ctx context.Context) (warning string, err error)
	// ListUnloggedCascades returns the foreign keys of table whose actions are missing from the change log.
	ListUnloggedCascades(ctx context.Context, table database.TableName) ([]string, error)
	// PrepareQuery validates sql without running it.
	PrepareQuery(ctx context.Context, sql string) error
}
