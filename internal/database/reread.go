package database

import (
	"context"
	"errors"
	"fmt"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/retry"
)

const (
	// MaxRereadRows limits the rows of one key in one re-read.
	MaxRereadRows = 200_000
	// Cached definitions expire after tableCacheTTL plus one second per table, since each table costs queries.
	tableCacheTTL = 10 * time.Second
)

// Row is a re-read row, with the ID and JSON that capture would produce for it.
type Row struct {
	ID, Schema, Table string
	JSON              []byte
}

type cachedTables struct {
	tables []*Table
	expiry time.Time
}

// WaitForCapture returns when each server that Reread queries has applied every captured change of sourceName.
// A re-read retracts the rows that it does not find, so it must not run on a lagging replica.
func (c *Client) WaitForCapture(ctx context.Context, sourceName string) error {
	for _, p := range c.pools[config.Find(c.topology.Sources, sourceName).Database] {
		position := p.dialect.NewPosition()
		err := c.readPosition(ctx, sourceName, p.shard, position)
		if err == nil {
			_, err = runQuery(ctx, p, func(ctx context.Context, conn Conn) (any, error) {
				return nil, conn.WaitForPosition(ctx, position, p.timeout/3)
			})
		}
		if err != nil {
			return fmt.Errorf("re-read %s: %w", sourceName, err)
		}
	}
	return nil
}

// Reread returns the rows of sourceName whose columns equal values, from every shard and table.
// It returns ErrUnindexed if one of the tables has no index for columns.
func (c *Client) Reread(ctx context.Context, sourceName string, columns, values []string) (rows []Row, _ error) {
	source := config.Find(c.topology.Sources, sourceName)
	if source == nil || len(c.pools[source.Database]) == 0 || len(columns) != len(values) {
		return nil, retry.MarkPermanent(fmt.Errorf("%w: source %s has no database server", ErrUnindexed, sourceName))
	}
	for _, p := range c.pools[source.Database] {
		tables, err := p.getTables(ctx, source)
		if err != nil {
			return nil, fmt.Errorf("re-read %s: %w", sourceName, err)
		}
		for _, table := range tables {
			if table.FindIndex(columns) == "" || len(table.Key) == 0 {
				return nil, retry.MarkPermanent(fmt.Errorf("%w of %s has the leading columns %v", ErrUnindexed, table, columns))
			}
		}
		for _, table := range tables {
			tableRows, err := p.findRows(ctx, table, columns, values, MaxRereadRows+1-len(rows))
			rows = append(rows, tableRows...)
			if len(rows) > MaxRereadRows {
				err = retry.MarkPermanent(fmt.Errorf("%w: more than %d", ErrTooManyRows, MaxRereadRows))
			}
			if err != nil {
				return nil, fmt.Errorf("re-read %s: %w", table, err)
			}
		}
	}
	return rows, nil
}

func (p *pool) findRows(ctx context.Context, table *Table, columns, values []string, limit int) ([]Row, error) {
	rows, err := runQuery(ctx, p, func(ctx context.Context, conn Conn) (rows []Row, err error) {
		err = conn.FindRows(ctx, p.shard, table, columns, values, limit, func(encoder *RowEncoder, row *Values) error {
			rows = append(rows, Row{string(encoder.AppendID(nil, row)), table.Schema, table.Name, encoder.AppendJSON(nil, row)})
			return nil
		})
		return rows, err
	})
	if retry.IsPermanent(err) {
		// The cached definition may be stale. Invalidate it, and unmark the error so that the caller retries.
		p.tablesMutex.Lock()
		defer p.tablesMutex.Unlock()
		clear(p.tablesBySource)
		err = errors.New(err.Error())
	}
	return rows, err
}

func (p *pool) getTables(ctx context.Context, source *config.Source) ([]*Table, error) {
	p.tablesMutex.Lock()
	defer p.tablesMutex.Unlock()
	if cached := p.tablesBySource[source.Name]; time.Now().Before(cached.expiry) {
		return cached.tables, nil
	}
	names, err := runQuery(ctx, p, func(ctx context.Context, conn Conn) ([]TableName, error) {
		return conn.ListTables(ctx, source)
	})
	if len(names) == 0 {
		return nil, err
	}
	tables := make([]*Table, len(names))
	for i, name := range names {
		describeTable := func(ctx context.Context, conn Conn) (*Table, error) { return conn.DescribeTable(ctx, name) }
		tables[i], err = runQuery(ctx, p, describeTable)
		if err != nil {
			return nil, err
		}
	}
	ttl := tableCacheTTL + time.Duration(len(tables))*time.Second
	p.tablesBySource[source.Name] = cachedTables{tables, time.Now().Add(ttl)}
	return tables, nil
}
