package ingest

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/suggest"
)

// Finding is a mismatch between a topology and its servers.
type Finding struct {
	// Severity is "error" if capture or a rule cannot work, and otherwise "warning".
	Severity string `json:"severity"`
	// Subject names a database, a source or a lookup, as in "source pay".
	Subject string `json:"subject"`
	Message string `json:"message"`
}

type inspector struct {
	topology *config.Topology
	findings []Finding
	conn     InspectionConn // to the host that is being inspected
}

// InspectDatabases checks the settings and grants of each database, the tables, columns, indexes and foreign keys of
// each source, and the SQL of each lookup. It is read-only.
func InspectDatabases(ctx context.Context, topology *config.Topology, getConnector ConnectorFunc) []Finding {
	i := &inspector{topology: topology}
	for _, db := range topology.Databases {
		subject, connector := "database "+db.Name, getConnector(db)
		inspectHosts := func(url config.Secret, inspect func(context.Context, *config.Database)) {
			for conn, err := range connector.ConnectEachHost(ctx, url) {
				i.addError(subject, err)
				if err == nil {
					i.conn = conn
					inspect(ctx, db)
					conn.Close()
				}
			}
		}
		if db.Binlog != "" {
			stream, _, err := connector.OpenStream(ctx, StreamOptions{FilePattern: topology.ResolvePath(db.Binlog)})
			i.addError(subject, err)
			if err == nil {
				stream.Close()
			}
		}
		for shard, url := range db.URL {
			inspectHosts(url, i.inspectSources)
			if len(db.Replica) > 0 {
				url = db.Replica[shard]
			}
			inspectHosts(url, i.inspectLookups)
		}
	}
	return i.findings
}

func (i *inspector) addFinding(severity, subject, format string, args ...any) {
	if finding := (Finding{severity, subject, fmt.Sprintf(format, args...)}); !slices.Contains(i.findings, finding) {
		i.findings = append(i.findings, finding)
	}
}

// addError adds a finding for each line of err, which may be nil.
func (i *inspector) addError(subject string, err error) {
	if err != nil {
		for line := range strings.SplitSeq(err.Error(), "\n") {
			i.addFinding("error", subject, "%s", line)
		}
	}
}

func (i *inspector) inspectSources(ctx context.Context, db *config.Database) {
	sources := listSources(i.topology, db)
	if len(sources) > 0 {
		warning, err := i.conn.CheckCapture(ctx)
		if warning != "" {
			i.addFinding("warning", "database "+db.Name, "%s", warning)
		}
		i.addError("database "+db.Name, err)
	}
	for _, source := range sources {
		names, err := i.conn.ListTables(ctx, source)
		if len(names) > 0 {
			err = i.conn.CheckTablesLogged(ctx, names)
		} else if err == nil {
			err = fmt.Errorf("no table on %s matches %s", i.conn, source.Table)
		}
		i.addError("source "+source.Name, err)
		for _, name := range names {
			i.addError("source "+source.Name, i.inspectTable(ctx, source, name))
		}
	}
}

func (i *inspector) inspectTable(ctx context.Context, source *config.Source, name database.TableName) error {
	subject := "source " + source.Name
	table, err := describeKeyedTable(ctx, i.conn, name)
	if err != nil {
		return err
	}
	// A scan with limit 0 visits no row, but verifies the SELECT grant and each column's character set.
	if _, err := i.conn.ScanRows(ctx, 0, table, nil, 0, nil); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	var columnNames []string
	for _, column := range table.Columns {
		columnNames = append(columnNames, column.Name)
	}
	for _, side := range source.Sides {
		usedColumns := slices.Concat(side.Filter.GetUses().Columns, side.Projection.Columns, source.Purge.GetUses().Columns)
		for _, column := range usedColumns {
			if table.FindColumn(column) < 0 {
				i.addFinding("error", subject, "%s has no column %s, which rule %s reads%s",
					name, column, side.Rule.Name, suggest.FormatHint(column, columnNames))
			}
		}
		if side.CanReread && table.FindIndex(side.Key.PlainColumns) == "" {
			i.addFinding("warning", subject, "%s has no index with the leading columns %s, so rule %s cannot re-read "+
				"a key to confirm its case or to restore expired rows",
				name, strings.Join(side.Key.PlainColumns, ", "), side.Rule.Name)
		}
	}
	foreignKeys, err := i.conn.ListUnloggedCascades(ctx, name)
	for _, foreignKey := range foreignKeys {
		i.addFinding("warning", subject, "%s: the server does not log the changes made by %s", name, foreignKey)
	}
	return err
}

func (i *inspector) inspectLookups(ctx context.Context, db *config.Database) {
	for _, lookup := range i.topology.Lookups {
		if lookup.Database == db.Name {
			i.addError("lookup "+lookup.Name, i.conn.PrepareQuery(ctx, lookup.SQL))
		}
	}
}
