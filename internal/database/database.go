// Package database is read-only SQL access to users' databases, independent of the database system.
//
// Dialect and Conn are the interfaces that each system implements. Client runs lookups and re-reads on pooled
// connections. RowEncoder is the only JSON encoding of a table's row, so a row is byte-identical whether it came
// from the change log, a snapshot, a lookup or a re-read.
package database

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"tallygate/internal/config"
)

// Dialect is one database system, such as MySQL.
type Dialect interface {
	// Connect connects to the first reachable host of url. The server aborts a statement after statementTimeout.
	Connect(ctx context.Context, url config.Secret, statementTimeout time.Duration) (Conn, error)
	// IsDisconnect reports whether err, returned by a Conn, can mean that the server had closed the connection.
	IsDisconnect(err error) bool
	// NewPosition returns the position before all transactions, as a target for UnmarshalJSON.
	NewPosition() Position
}

// Conn is a read-only connection to one server. Only Close is safe for concurrent use.
// An error that a retry cannot fix is marked with retry.MarkPermanent.
type Conn interface {
	// ListTables returns the tables that source matches, sorted by TableName.Compare.
	ListTables(ctx context.Context, source *config.Source) ([]TableName, error)
	DescribeTable(ctx context.Context, name TableName) (*Table, error)
	// ScanRows visits up to limit rows after cursor in key order, without locks, and returns the cursor of the
	// last one. A nil cursor starts at the first row. shard becomes part of each row ID.
	ScanRows(ctx context.Context, shard int, table *Table, cursor Cursor, limit int, visit RowVisitor) (Cursor, error)
	// FindRows visits up to limit rows whose columns equal values, which are in the text form of Values.
	// table.FindIndex(columns) must succeed, and the query must use that index.
	FindRows(ctx context.Context, shard int, table *Table, columns, values []string, limit int, visit RowVisitor) error
	// QueryRows runs sql with bound args, and visits each row as a JSON object that visit may retain.
	QueryRows(ctx context.Context, sql string, args []any, visit func(object []byte) error) error
	// WaitForPosition returns when the server has applied every transaction before position, or fails at timeout.
	WaitForPosition(ctx context.Context, position Position, timeout time.Duration) error
	Close()
}

// RowVisitor receives one row. values is valid only during the call.
type RowVisitor func(encoder *RowEncoder, values *Values) error

// Cursor has the key columns of the last row of a scan, in the dialect's encoding. Checkpoints store it.
type Cursor [][]byte

// Position is a point between two transactions of a change log. Only its Dialect interprets it. Checkpoints store
// its JSON encoding. It is immutable once it has been decoded or returned.
type Position interface {
	// Contains reports whether every transaction before other, a position of the same Dialect, is before this one.
	Contains(other Position) bool
	json.Marshaler
	json.Unmarshaler
	fmt.Stringer
}

// TableName identifies a table on one server.
type TableName struct {
	Schema string `json:"schema"`
	Name   string `json:"table"`
}

func (n TableName) String() string { return n.Schema + "." + n.Name }

// Compare orders names bytewise, regardless of the server's collation.
func (n TableName) Compare(other TableName) int {
	return cmp.Or(cmp.Compare(n.Schema, other.Schema), cmp.Compare(n.Name, other.Name))
}

type Table struct {
	TableName
	Columns []Column
	// Key has the indexes in Columns of the primary key, or of the unique index that the server uses instead.
	// It is empty if the table has neither.
	Key               []int
	Indexes           []Index
	EstimatedRowCount int64
}

type Column struct {
	Name string
	// Type has no length or precision, as in "decimal" or "varchar".
	Type string
	// IsNumeric is set if the column's values are encoded as JSON numbers.
	IsNumeric bool
	// Charset and Collation are empty unless the column holds text.
	Charset, Collation string
}

// Index is a B-tree index.
type Index struct {
	Name    string
	Columns []string
}

// HasPrefix reports whether columns, in any order, are the leading columns of the index.
func (i Index) HasPrefix(columns []string) bool {
	isUnlisted := func(column string) bool { return !slices.Contains(columns, column) }
	return len(columns) > 0 && len(i.Columns) >= len(columns) &&
		!slices.ContainsFunc(i.Columns[:len(columns)], isUnlisted)
}

// FindColumn returns the index of name in Columns, or -1.
func (t *Table) FindColumn(name string) int {
	return slices.IndexFunc(t.Columns, func(column Column) bool { return column.Name == name })
}

// FindIndex returns the name of an index whose leading columns are columns, or "".
func (t *Table) FindIndex(columns []string) string {
	for _, index := range t.Indexes {
		if index.HasPrefix(columns) {
			return index.Name
		}
	}
	return ""
}

// FormatKeyColumns returns the comma-separated names of the columns in Key. Checkpoints store the result.
func (t *Table) FormatKeyColumns() string {
	names := make([]string, len(t.Key))
	for i, columnIndex := range t.Key {
		names[i] = t.Columns[columnIndex].Name
	}
	return strings.Join(names, ", ")
}
