// Package mysql implements database.Dialect and database.Conn for MySQL and MariaDB.
package mysql

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/go-mysql-org/go-mysql/client"
	gomysql "github.com/go-mysql-org/go-mysql/mysql"

	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/retry"
)

// codeIdleTimeout is ER_CLIENT_INTERACTION_TIMEOUT, which the server sends before it closes an idle connection.
const codeIdleTimeout = 4031

type Dialect struct{}

func (Dialect) Connect(ctx context.Context, url config.Secret, statementTimeout time.Duration) (database.Conn, error) {
	address, err := ParseAddress(url)
	if err != nil {
		return nil, err
	}
	var errs []error
	for _, host := range address.Hosts {
		conn, err := address.Connect(ctx, host)
		if err != nil {
			errs = append(errs, err)
			continue
		}
		statement := fmt.Sprintf("SET max_execution_time = %d", statementTimeout.Milliseconds())
		if conn.IsMariaDB {
			statement = fmt.Sprintf("SET max_statement_time = %f", statementTimeout.Seconds())
		}
		if _, err := conn.Query(ctx, statement); err != nil {
			conn.Close()
			return nil, err
		}
		return conn, nil
	}
	return nil, errors.Join(errs...)
}

func (Dialect) IsDisconnect(err error) bool {
	serverErr, isServerErr := errors.AsType[*gomysql.MyError](err)
	return !isServerErr || serverErr.Code == codeIdleTimeout
}

func (Dialect) NewPosition() database.Position { return new(Position) }

const (
	// ConnectTimeout limits the TCP connect and the login.
	ConnectTimeout = 10 * time.Second
	// queryTimeout limits Conn.Query, so that an unresponsive server is detected.
	queryTimeout = time.Minute
)

// permanentCodes excludes missing grants and missing tables, because a replica may still receive them.
var permanentCodes = []uint16{
	gomysql.ER_PARSE_ERROR, gomysql.ER_BAD_FIELD_ERROR, gomysql.ER_NON_UNIQ_ERROR, gomysql.ER_NO_DB_ERROR,
	gomysql.ER_WRONG_ARGUMENTS, gomysql.ER_SUBQUERY_NO_1_ROW, gomysql.ER_CANT_AGGREGATE_2COLLATIONS,
	gomysql.ER_CANT_EXECUTE_IN_READ_ONLY_TRANSACTION,
}

// Conn implements database.Conn.
type Conn struct {
	Address *Address
	// Host is the element of Address.Hosts that the connection is to.
	Host string
	// TLS is the configuration that the server accepted, or nil for a plaintext connection.
	TLS       *tls.Config
	IsMariaDB bool

	client     *client.Conn
	socket     net.Conn
	statements map[string]*client.Stmt
}

// Connect opens a connection to host, which is one of a.Hosts.
func (a *Address) Connect(ctx context.Context, host string) (*Conn, error) {
	c := &Conn{Address: a, Host: host, statements: map[string]*client.Stmt{}}
	if a.tls != nil {
		c.TLS = a.tls.Clone()
		c.TLS.ServerName, _, _ = net.SplitHostPort(host)
	}
	err := c.logIn(ctx)
	if err != nil && a.isTLSOptional && strings.Contains(err.Error(), "does not support TLS") {
		c.TLS = nil
		err = c.logIn(ctx)
	}
	if serverErr, ok := errors.AsType[*gomysql.MyError](err); ok {
		err = serverErr // go-mysql prefixes the message with its own function names.
	}
	if err != nil {
		return nil, fmt.Errorf("cannot connect to MySQL at %s: %w", host, err)
	}
	c.IsMariaDB = strings.Contains(c.client.GetServerVersion(), "MariaDB")
	// With character_set_results = NULL, text arrives in its column's character set, as it does in the binlog.
	for _, statement := range []string{
		"SET NAMES utf8mb4",
		"SET character_set_results = NULL, time_zone = '+00:00', sql_mode = '', autocommit = 1",
		"SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY",
	} {
		if _, err := c.Query(ctx, statement); err != nil {
			c.Close()
			return nil, err
		}
	}
	return c, nil
}

func (c *Conn) logIn(ctx context.Context) (err error) {
	ctx, cancel := context.WithTimeout(ctx, ConnectTimeout)
	defer cancel()
	c.socket, err = new(net.Dialer).DialContext(ctx, "tcp", c.Host)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, c.Close)()
	dial := func(context.Context, string, string) (net.Conn, error) { return c.socket, nil }
	setTLS := func(conn *client.Conn) error {
		conn.SetTLSConfig(c.TLS)
		return nil
	}
	a := c.Address
	c.client, err = client.ConnectWithDialer(ctx, "tcp", c.Host, a.User, a.Password, a.schema, dial, setTLS)
	return err
}

func (c *Conn) Close() { _ = c.socket.Close() }

func (c *Conn) String() string { return c.Host }

// IsMySQLAtLeast reports whether the server is MySQL, not MariaDB, at version or later.
func (c *Conn) IsMySQLAtLeast(version string) bool {
	order, err := c.client.CompareServerVersion(version)
	return err == nil && order >= 0 && !c.IsMariaDB
}

// callWithContext runs a go-mysql call, which takes no context. It closes the connection if ctx ends first.
func (c *Conn) callWithContext(ctx context.Context, call func() error) error {
	stop := context.AfterFunc(ctx, c.Close)
	err := call()
	if !stop() {
		err = ctx.Err()
	}
	if err == nil {
		return nil
	}
	if HasErrorCode(err, permanentCodes...) {
		err = retry.MarkPermanent(err)
	}
	return fmt.Errorf("%s: %w", c.Host, err)
}

// Record is one row of a result set, by column name. NULL is "".
type Record map[string]string

// Query runs sql and buffers its result set, which must be small.
func (c *Conn) Query(ctx context.Context, sql string, args ...any) (records []Record, err error) {
	ctx, cancel := context.WithTimeout(ctx, queryTimeout)
	defer cancel()
	err = c.callWithContext(ctx, func() error {
		result, err := c.client.Execute(sql, args...)
		if err != nil || result.Resultset == nil {
			return err
		}
		defer result.Close()
		for i := range result.Values {
			record := Record{}
			for j, field := range result.Fields {
				text, err := result.GetString(i, j)
				if err != nil {
					return err
				}
				record[string(field.Name)] = strings.Clone(text)
			}
			records = append(records, record)
		}
		return nil
	})
	return records, err
}

// QueryValue returns the value of a scalar SQL expression.
func (c *Conn) QueryValue(ctx context.Context, expression string) (string, error) {
	records, err := c.Query(ctx, "SELECT "+expression+" AS result")
	if err != nil {
		return "", err
	}
	return records[0]["result"], nil
}

// HasErrorCode reports whether err is a server error with one of codes.
func HasErrorCode(err error, codes ...uint16) bool {
	serverErr, ok := errors.AsType[*gomysql.MyError](err)
	return ok && slices.Contains(codes, serverErr.Code)
}

func isAccessDenied(err error) bool {
	return HasErrorCode(err, gomysql.ER_SPECIFIC_ACCESS_DENIED_ERROR, gomysql.ER_TABLEACCESS_DENIED_ERROR,
		gomysql.ER_DBACCESS_DENIED_ERROR, gomysql.ER_COLUMNACCESS_DENIED_ERROR, gomysql.ER_ACCESS_DENIED_ERROR)
}

// AddGrantHint adds the GRANT statement for privilege to an access-denied error, and returns other errors unchanged.
func (c *Conn) AddGrantHint(err error, privilege string) error {
	if !isAccessDenied(err) {
		return err
	}
	return fmt.Errorf("%w; run: GRANT %s TO '%s'", err, privilege, c.Address.User)
}
