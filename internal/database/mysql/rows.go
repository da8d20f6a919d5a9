package mysql

import (
	"bytes"
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/go-mysql-org/go-mysql/client"
	gomysql "github.com/go-mysql-org/go-mysql/mysql"

	"tallygate/internal/database"
	"tallygate/internal/database/mysql/charset"
	"tallygate/internal/retry"
)

func (c *Conn) ScanRows(
	ctx context.Context, shard int, table *database.Table, cursor database.Cursor, limit int, visit database.RowVisitor,
) (database.Cursor, error) {
	lastKey := make(database.Cursor, len(table.Key))
	return lastKey, c.selectRows(ctx, shard, table, formatScanClauses(table, cursor, limit), lastKey, visit)
}

func (c *Conn) FindRows(
	ctx context.Context, shard int, table *database.Table, columns, values []string, limit int, visit database.RowVisitor,
) error {
	// A collation may ignore case, accents and trailing spaces, but a rule's key is compared bytewise.
	visitExactMatch := func(encoder *database.RowEncoder, row *database.Values) error {
		for i, name := range columns {
			columnIndex := table.FindColumn(name)
			if text, _ := row.Get(columnIndex); !table.Columns[columnIndex].IsNumeric && string(text) != values[i] {
				return nil
			}
		}
		return visit(encoder, row)
	}
	return c.selectRows(ctx, shard, table, formatFindClauses(table, columns, values, limit), nil, visitExactMatch)
}

// selectRows selects every column by name, because * omits invisible columns. It overwrites the elements of
// lastKey, which may be nil, with the key of each row.
func (c *Conn) selectRows(
	ctx context.Context, shard int, table *database.Table, clauses string, lastKey database.Cursor,
	visit database.RowVisitor,
) error {
	var expressions []string
	for _, column := range table.Columns {
		expressions = append(expressions, quoteIdentifier(column.Name))
	}
	for i := range lastKey {
		expressions = append(expressions, formatCursorExpression(table.Columns[table.Key[i]]))
	}
	statement, err := c.prepareStatement(ctx,
		"SELECT "+strings.Join(expressions, ", ")+" FROM "+QuoteTable(table.TableName)+clauses)
	if err != nil {
		return c.AddGrantHint(err, "SELECT ON "+table.String())
	}
	defer statement.Close() // If this fails, so does the connection's next statement.
	var decoder resultDecoder
	var encoder *database.RowEncoder
	columnCount := len(table.Columns)
	return c.streamResult(ctx, statement, nil, &decoder, func(fields []gomysql.FieldValue) error {
		if encoder == nil {
			selected := database.Table{TableName: table.TableName, Columns: decoder.columns[:columnCount], Key: table.Key}
			encoder = database.NewRowEncoder(shard, selected)
		}
		for i := range lastKey {
			lastKey[i] = append(lastKey[i][:0], fields[columnCount+i].AsString()...)
		}
		return visit(encoder, decoder.decodeRow(fields[:columnCount]))
	})
}

func (c *Conn) QueryRows(ctx context.Context, sql string, args []any, visit func(object []byte) error) error {
	if err := c.PrepareQuery(ctx, sql); err != nil {
		return err
	}
	statement := c.statements[sql]
	if statement.ParamNum() != len(args) {
		return retry.MarkPermanent(fmt.Errorf("the query takes %d arguments, and got %d", statement.ParamNum(), len(args)))
	}
	var decoder resultDecoder
	return c.streamResult(ctx, statement, args, &decoder, func(fields []gomysql.FieldValue) error {
		encoder := database.NewRowEncoder(0, database.Table{Columns: decoder.columns})
		return visit(encoder.AppendJSON(nil, decoder.decodeRow(fields)))
	})
}

// PrepareQuery validates sql on the server, and caches the prepared statement until the connection is closed.
func (c *Conn) PrepareQuery(ctx context.Context, sql string) (err error) {
	if c.statements[sql] == nil {
		c.statements[sql], err = c.prepareStatement(ctx, strings.TrimRight(sql, "; \n"))
	}
	return err
}

func (c *Conn) prepareStatement(ctx context.Context, sql string) (statement *client.Stmt, err error) {
	err = c.callWithContext(ctx, func() error {
		statement, err = c.client.Prepare(sql)
		return err
	})
	return statement, err
}

// streamResult executes a prepared statement, because only the binary protocol returns a FLOAT at full precision.
// After any error other than a server error, the connection is unusable.
func (c *Conn) streamResult(
	ctx context.Context, statement *client.Stmt, args []any, decoder *resultDecoder, visit client.SelectPerRowCallback,
) error {
	return c.callWithContext(ctx, func() error {
		return statement.ExecuteSelectStreaming(new(gomysql.Result), visit, decoder.addColumns, args...)
	})
}

// resultDecoder converts the rows of one result set to the same text that package binlog produces for them.
type resultDecoder struct {
	columns    []database.Column
	formatters []fieldFormatter
	values     database.Values
}

type fieldFormatter func(dst []byte, value *gomysql.FieldValue) []byte

func (d *resultDecoder) addColumns(result *gomysql.Result) error {
	for _, field := range result.Fields {
		formatter, isNumeric, err := newFieldFormatter(field)
		if err != nil {
			return fmt.Errorf("column %s: %w", field.Name, err)
		}
		d.columns = append(d.columns, database.Column{Name: string(field.Name), IsNumeric: isNumeric})
		d.formatters = append(d.formatters, formatter)
	}
	return nil
}

func (d *resultDecoder) decodeRow(fields []gomysql.FieldValue) *database.Values {
	d.values.Reset()
	for i := range fields {
		if fields[i].Type == gomysql.FieldValueTypeNull {
			d.values.AddNull()
		} else {
			d.values.Add(d.formatters[i](d.values.Buffer(), &fields[i]))
		}
	}
	return &d.values
}

func newFieldFormatter(field *gomysql.Field) (_ fieldFormatter, isNumeric bool, err error) {
	decode := charset.AppendUTF8
	switch field.Type {
	case gomysql.MYSQL_TYPE_TINY, gomysql.MYSQL_TYPE_SHORT, gomysql.MYSQL_TYPE_INT24, gomysql.MYSQL_TYPE_LONG,
		gomysql.MYSQL_TYPE_LONGLONG, gomysql.MYSQL_TYPE_YEAR:
		return appendInteger, true, nil
	case gomysql.MYSQL_TYPE_FLOAT:
		return newFloatFormatter(32), true, nil
	case gomysql.MYSQL_TYPE_DOUBLE:
		return newFloatFormatter(64), true, nil
	case gomysql.MYSQL_TYPE_NEWDECIMAL, gomysql.MYSQL_TYPE_DECIMAL:
		decode, isNumeric = appendDecimal, true
	case gomysql.MYSQL_TYPE_BIT:
		decode = func(dst, bits []byte) []byte { return strconv.AppendUint(dst, gomysql.BFixedLengthInt(bits), 10) }
		isNumeric = true
	case gomysql.MYSQL_TYPE_DATETIME, gomysql.MYSQL_TYPE_TIMESTAMP, gomysql.MYSQL_TYPE_TIME:
		decode = newTimeDecoder(min(int(field.Decimal), 6))
	case gomysql.MYSQL_TYPE_DATE, gomysql.MYSQL_TYPE_NEWDATE, gomysql.MYSQL_TYPE_JSON:
	default:
		// The labels of a binary ENUM or SET are text.
		if field.Charset != charset.BinaryCollation || field.Flag&(gomysql.ENUM_FLAG|gomysql.SET_FLAG) == 0 {
			decode, err = charset.NewDecoder(int(field.Charset))
		}
	}
	return func(dst []byte, value *gomysql.FieldValue) []byte { return decode(dst, value.AsString()) }, isNumeric, err
}

func newFloatFormatter(bitSize int) fieldFormatter {
	return func(dst []byte, value *gomysql.FieldValue) []byte {
		return database.AppendFloat(dst, value.AsFloat64(), bitSize)
	}
}

func appendInteger(dst []byte, value *gomysql.FieldValue) []byte {
	if value.Type == gomysql.FieldValueTypeUnsigned {
		return strconv.AppendUint(dst, value.AsUint64(), 10)
	}
	return strconv.AppendInt(dst, value.AsInt64(), 10)
}

// appendDecimal strips the leading zeros of ZEROFILL, which are invalid in JSON.
func appendDecimal(dst, text []byte) []byte {
	for len(text) > 1 && text[0] == '0' && text[1] != '.' {
		text = text[1:]
	}
	return append(dst, text...)
}

// newTimeDecoder restores a column's fractionDigits. The protocol returns either six digits or none.
func newTimeDecoder(fractionDigits int) charset.Decoder {
	return func(dst, text []byte) []byte {
		seconds, fraction, hasFraction := bytes.Cut(text, []byte{'.'})
		dst = append(dst, seconds...)
		switch {
		case fractionDigits == 0:
			return dst
		case hasFraction:
			return append(append(dst, '.'), fraction[:fractionDigits]...)
		default:
			return append(dst, ".000000"[:fractionDigits+1]...)
		}
	}
}
