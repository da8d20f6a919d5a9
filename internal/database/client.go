package database

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"tallygate/internal/config"
	"tallygate/internal/retry"
)

var (
	// ErrNoRow means that a lookup returned no row. It is retryable, because the replica may lag.
	ErrNoRow = errors.New("no row")
	// ErrUnindexed means that a re-read would need a full table scan.
	ErrUnindexed = errors.New("no index")
	// ErrTooManyRows means that a key has more than MaxRereadRows rows.
	ErrTooManyRows = errors.New("the key has too many rows to re-read")
)

// IsRetryable reports whether a call to a Client that returned err may succeed later.
func IsRetryable(err error) bool { return err != nil && !retry.IsPermanent(err) }

// PositionReader decodes into position the log position up to which a shard of a source has been captured.
type PositionReader func(ctx context.Context, sourceName string, shard int, position Position) error

// Client queries the databases of one topology, on their replicas if they have any. It is safe for concurrent use.
type Client struct {
	topology     *config.Topology
	readPosition PositionReader
	pools        map[string][]*pool // one per shard, by database name
}

// NewClient returns a client that connects and resolves secrets on first use. Only WaitForCapture calls readPosition.
func NewClient(topology *config.Topology, getDialect func(*config.Database) Dialect, readPosition PositionReader) *Client {
	c := &Client{topology: topology, readPosition: readPosition, pools: map[string][]*pool{}}
	for _, db := range topology.Databases {
		urls := db.Replica
		if len(urls) == 0 {
			urls = db.URL
		}
		for shard, url := range urls {
			c.pools[db.Name] = append(c.pools[db.Name], newPool(getDialect(db), db, shard, url))
		}
	}
	return c
}

// Close waits for running queries and closes the connections. A later query opens a new one.
func (c *Client) Close() {
	for _, pools := range c.pools {
		for _, p := range pools {
			p.close()
		}
	}
}

// Lookup runs the lookup name on every shard of its database, and returns the only row as a JSON object.
// Each of args is nil, a bool, an int64 or a string.
func (c *Client) Lookup(ctx context.Context, name string, args []any) (row []byte, err error) {
	lookup := config.Find(c.topology.Lookups, name)
	if lookup == nil {
		return nil, retry.MarkPermanent(fmt.Errorf("lookup %s is not defined", name))
	}
	for _, p := range c.pools[lookup.Database] {
		shardRow, err := runQuery(ctx, p, func(ctx context.Context, conn Conn) (shardRow []byte, err error) {
			err = conn.QueryRows(ctx, lookup.SQL, args, func(object []byte) error {
				if row != nil || shardRow != nil {
					return retry.MarkPermanent(errors.New("the query returned more than one row"))
				}
				shardRow = object
				return nil
			})
			return shardRow, err
		})
		if err != nil {
			return nil, fmt.Errorf("lookup %s: %w", name, err)
		}
		if shardRow != nil {
			row = shardRow
		}
	}
	if row == nil {
		return nil, fmt.Errorf("lookup %s: %w", name, ErrNoRow)
	}
	return row, nil
}

// ListColumns returns the columns of the first table that source matches on shard 0, or nil if there is none.
func (c *Client) ListColumns(ctx context.Context, source *config.Source) ([]Column, error) {
	pools := c.pools[source.Database]
	if len(pools) == 0 {
		return nil, nil
	}
	return runQuery(ctx, pools[0], func(ctx context.Context, conn Conn) ([]Column, error) {
		names, err := conn.ListTables(ctx, source)
		if len(names) == 0 {
			return nil, err
		}
		table, err := conn.DescribeTable(ctx, names[0])
		if err != nil {
			return nil, err
		}
		return table.Columns, nil
	})
}

const poolSize = 8

// pool has the connections to one shard.
type pool struct {
	dialect    Dialect
	shard      int
	url        config.Secret
	timeout    time.Duration
	timeoutErr error
	limiter    *rate.Limiter
	// idle is also the semaphore. Each of its poolSize elements is a connection, or nil if none is open yet.
	idle chan Conn

	tablesMutex    sync.Mutex
	tablesBySource map[string]cachedTables
}

func newPool(dialect Dialect, db *config.Database, shard int, url config.Secret) *pool {
	timeout := db.Timeout.Duration
	p := &pool{
		dialect: dialect, shard: shard, url: url, timeout: timeout,
		timeoutErr:     fmt.Errorf("database %s, shard %d: no response within the timeout of %s", db.Name, shard, timeout),
		limiter:        rate.NewLimiter(rate.Limit(db.Rate), max(1, db.Rate/10)),
		idle:           make(chan Conn, poolSize),
		tablesBySource: map[string]cachedTables{},
	}
	for range poolSize {
		p.idle <- nil
	}
	return p
}

// runQuery calls query with a connection of p. The timeout excludes the waits for the rate limit and for a free
// connection. If the server had closed a pooled connection, query is called again with a new one.
func runQuery[T any](ctx context.Context, p *pool, query func(context.Context, Conn) (T, error)) (zero T, err error) {
	if err := p.limiter.Wait(ctx); err != nil {
		return zero, err
	}
	var conn Conn
	select {
	case conn = <-p.idle:
	case <-ctx.Done():
		return zero, ctx.Err()
	}
	defer func() { p.idle <- conn }()
	ctx, cancel := context.WithTimeoutCause(ctx, p.timeout, p.timeoutErr)
	defer cancel()
	for {
		isNew := conn == nil
		if isNew {
			conn, err = p.dialect.Connect(ctx, p.url, p.timeout)
		}
		if conn != nil {
			var result T
			result, err = query(ctx, conn)
			if err == nil {
				return result, nil
			}
			conn.Close() // The result set may be partly unread.
			conn = nil
		}
		if ctx.Err() != nil {
			return zero, context.Cause(ctx)
		}
		if isNew || retry.IsPermanent(err) || !p.dialect.IsDisconnect(err) {
			return zero, err
		}
	}
}

func (p *pool) close() {
	for range poolSize {
		if conn := <-p.idle; conn != nil {
			conn.Close()
		}
	}
	for range poolSize {
		p.idle <- nil
	}
}
