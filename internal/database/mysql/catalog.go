package mysql

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"tallygate/internal/config"
	"tallygate/internal/database"
)

const tableCondition = " WHERE TABLE_SCHEMA = ? AND TABLE_NAME = ?"

func quoteIdentifier(name string) string { return "`" + strings.ReplaceAll(name, "`", "``") + "`" }

func QuoteTable(name database.TableName) string {
	return quoteIdentifier(name.Schema) + "." + quoteIdentifier(name.Name)
}

func (c *Conn) ListTables(ctx context.Context, source *config.Source) (names []database.TableName, _ error) {
	records, err := c.Query(ctx, `SELECT TABLE_SCHEMA AS schema_name, TABLE_NAME AS name FROM information_schema.TABLES
		WHERE TABLE_TYPE IN ('BASE TABLE', 'SYSTEM VERSIONED')`)
	if err != nil {
		return nil, err
	}
	for _, record := range records {
		if source.MatchesTable(record["schema_name"], record["name"]) {
			names = append(names, database.TableName{Schema: record["schema_name"], Name: record["name"]})
		}
	}
	// information_schema omits the tables that the user cannot read, so an empty list can mean a missing grant.
	if len(names) == 0 {
		var pattern database.TableName
		pattern.Schema, pattern.Name, _ = strings.Cut(source.Table, ".")
		if _, err := c.Query(ctx, "SELECT * FROM "+QuoteTable(pattern)+" LIMIT 0"); isAccessDenied(err) {
			return nil, c.AddGrantHint(err, "SELECT ON "+quoteIdentifier(strings.ReplaceAll(pattern.Schema, "*", "%"))+".*")
		}
	}
	slices.SortFunc(names, database.TableName.Compare)
	return names, nil
}

func (c *Conn) DescribeTable(ctx context.Context, name database.TableName) (*database.Table, error) {
	const query = "SELECT TABLE_ROWS AS row_count, TABLE_TYPE AS type FROM information_schema.TABLES" + tableCondition
	records, err := c.Query(ctx, query, name.Schema, name.Name)
	switch {
	case err != nil:
		return nil, err
	case len(records) == 0:
		return nil, fmt.Errorf("%s has no table %s", c.Host, name)
	case records[0]["type"] == "SYSTEM VERSIONED":
		return nil, fmt.Errorf("table %s is system-versioned, so its history would be captured as rows", name)
	}
	table := &database.Table{TableName: name}
	table.EstimatedRowCount, _ = strconv.ParseInt(records[0]["row_count"], 10, 64) // It is NULL without statistics.
	var keyColumns []string
	table.Columns, keyColumns, err = c.ListColumns(ctx, name)
	if err != nil {
		return nil, err
	}
	table.Indexes, err = c.listIndexes(ctx, name)
	if err != nil {
		return nil, err
	}
	// keyColumns is in table order. Only the index has the key's order.
	for _, index := range table.Indexes {
		if len(index.Columns) == len(keyColumns) && index.HasPrefix(keyColumns) {
			for _, column := range index.Columns {
				table.Key = append(table.Key, table.FindColumn(column))
			}
			break
		}
	}
	return table, nil
}

// ListColumns returns the columns of a table and the names of those in its key. A dropped table has none.
func (c *Conn) ListColumns(
	ctx context.Context, name database.TableName,
) (columns []database.Column, keyColumns []string, _ error) {
	records, err := c.Query(ctx, `SELECT COLUMN_NAME AS name, DATA_TYPE AS type, NUMERIC_PRECISION AS digits,
		CHARACTER_SET_NAME AS charset_name, COLLATION_NAME AS collation_name, COLUMN_KEY AS key_type
		FROM information_schema.COLUMNS`+tableCondition+" ORDER BY ORDINAL_POSITION", name.Schema, name.Name)
	for _, record := range records {
		columns = append(columns, database.Column{
			Name: record["name"], Type: record["type"], IsNumeric: record["digits"] != "" || record["type"] == "year",
			Charset: record["charset_name"], Collation: record["collation_name"],
		})
		if record["key_type"] == "PRI" {
			keyColumns = append(keyColumns, record["name"])
		}
	}
	return columns, keyColumns, err
}

// listIndexes returns the usable B-tree indexes in the server's order, in which the table's key is first.
func (c *Conn) listIndexes(ctx context.Context, name database.TableName) (indexes []database.Index, _ error) {
	records, err := c.Query(ctx, "SHOW INDEX FROM "+QuoteTable(name))
	for _, record := range records {
		if record["Index_type"] != "BTREE" || record["Visible"] == "NO" || record["Ignored"] == "YES" {
			continue
		}
		if len(indexes) == 0 || indexes[len(indexes)-1].Name != record["Key_name"] {
			indexes = append(indexes, database.Index{Name: record["Key_name"]})
		}
		last := &indexes[len(indexes)-1]
		last.Columns = append(last.Columns, record["Column_name"])
	}
	return indexes, err
}
