package mysql

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"tallygate/ingest/mysql/binlog"
	"tallygate/internal/database"
	mysqldb "tallygate/internal/database/mysql"
)

// conn implements ingest.InspectionConn.
type conn struct {
	*mysqldb.Conn
	heartbeats heartbeatTracker
}

func connectToHost(ctx context.Context, address *mysqldb.Address, host string) (*conn, error) {
	c, err := address.Connect(ctx, host)
	if err != nil {
		return nil, err
	}
	return &conn{Conn: c}, nil
}

func (c *conn) addReplicationGrantHint(err error) error {
	if c.IsMariaDB {
		return c.AddGrantHint(err, "REPLICATION SLAVE, BINLOG MONITOR, SLAVE MONITOR ON *.*")
	}
	return c.AddGrantHint(err, "REPLICATION SLAVE, REPLICATION CLIENT ON *.*")
}

func (c *conn) newBinlogDisabledError() error {
	return fmt.Errorf("%s has its binlog disabled: start it with --log-bin", c.Host)
}

// checkSettings returns the server's status if its binlog has complete row images. Otherwise the error names the
// required settings.
func (c *conn) checkSettings(ctx context.Context) (*serverStatus, error) {
	records, err := c.Query(ctx, `SHOW GLOBAL VARIABLES WHERE Variable_name IN ('log_bin', 'binlog_format',
		'binlog_row_image', 'binlog_row_metadata', 'binlog_row_value_options', 'log_slave_updates', 'log_replica_updates')`)
	if err != nil {
		return nil, err
	}
	variables := map[string]string{}
	for _, record := range records {
		variables[record["Variable_name"]] = record["Value"]
	}
	if variables["log_bin"] != "ON" {
		return nil, c.newBinlogDisabledError()
	}
	if _, ok := variables["binlog_row_metadata"]; !ok {
		return nil, fmt.Errorf("%s cannot log column names: use MySQL 8.0.22, MariaDB 10.5.9 or later", c.Host)
	}
	var errs []error
	for _, required := range []struct{ name, value string }{
		{"binlog_format", "ROW"}, {"binlog_row_image", "FULL"}, {"binlog_row_metadata", "FULL"},
		{"binlog_row_value_options", ""},
	} {
		fix := fmt.Sprintf("SET PERSIST %s = '%s'", required.name, required.value)
		if c.IsMariaDB {
			fix = fmt.Sprintf("SET GLOBAL %s = '%s', and set it in the server's option file", required.name, required.value)
		}
		if actual := variables[required.name]; actual != required.value {
			errs = append(errs, fmt.Errorf("%s has %s = %s; run: %s", c.Host, required.name, actual, fix))
		}
	}
	status, err := c.fetchStatus(ctx)
	if err == nil && status.isReplica && variables["log_slave_updates"] != "ON" && variables["log_replica_updates"] != "ON" {
		err = fmt.Errorf("replica %s does not log replicated changes: start it with --log-slave-updates", c.Host)
	}
	return status, errors.Join(append(errs, err)...)
}

func (c *conn) CheckCapture(ctx context.Context) (warning string, _ error) {
	status, err := c.checkSettings(ctx)
	if err != nil {
		return "", err
	}
	if status.position.GTIDs == nil {
		warning = c.Host + " has no GTIDs, so a failover will need a new snapshot: set gtid_mode = ON"
	}
	errReceived := errors.New("received an event")
	err = c.dumpBinlog(ctx, status.position.Server, status.position, func(binlog.Event) error { return errReceived })
	if errors.Is(err, errReceived) {
		err = nil
	}
	return warning, err
}

func (c *conn) CheckTablesLogged(ctx context.Context, tables []database.TableName) error {
	status, err := c.fetchBinlogStatus(ctx)
	if err != nil {
		return err
	}
	included, excluded := status["Binlog_Do_DB"], status["Binlog_Ignore_DB"]
	for _, table := range tables {
		isListed := func(schemas string) bool { return slices.Contains(strings.Split(schemas, ","), table.Schema) }
		if included != "" && !isListed(included) || included == "" && isListed(excluded) {
			return fmt.Errorf("%s does not log schema %s: correct its binlog-do-db and binlog-ignore-db options",
				c.Host, table.Schema)
		}
	}
	return nil
}

func (c *conn) FetchTimeMicros(ctx context.Context) (int64, error) {
	text, err := c.QueryValue(ctx, nowMicrosExpression)
	if err != nil {
		return 0, err
	}
	return strconv.ParseInt(text, 10, 64)
}

func (c *conn) CountActiveQueries(ctx context.Context) (int, error) {
	records, err := c.Query(ctx, "SHOW GLOBAL STATUS LIKE 'Threads_running'")
	if len(records) == 0 {
		return 0, err
	}
	return strconv.Atoi(records[0]["Value"])
}

func (c *conn) ListUnloggedCascades(ctx context.Context, table database.TableName) (foreignKeys []string, _ error) {
	if c.IsMySQLAtLeast("9.6.0") { // From this version on, cascades are logged.
		return nil, nil
	}
	// In MariaDB, information_schema omits foreign keys for a user who has only SELECT.
	records, err := c.Query(ctx, "SHOW CREATE TABLE "+mysqldb.QuoteTable(table))
	if err != nil {
		return nil, err
	}
	for line := range strings.Lines(records[0]["Create Table"]) {
		line = strings.Trim(line, " ,\n")
		if strings.HasPrefix(line, "CONSTRAINT ") && strings.Contains(line, " FOREIGN KEY ") &&
			(strings.Contains(line, " CASCADE") || strings.Contains(line, " SET NULL")) {
			foreignKeys = append(foreignKeys, line)
		}
	}
	return foreignKeys, nil
}
