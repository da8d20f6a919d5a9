package mapper

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"

	"tallygate/internal/codec"
	"tallygate/internal/database"
	"tallygate/internal/expr"
	"tallygate/internal/plan"
	"tallygate/stages/frame"
)

// Database executes lookups and re-reads. database.Client implements it.
type Database interface {
	Lookup(ctx context.Context, name string, args []any) (row []byte, err error)
	Reread(ctx context.Context, source string, columns, values []string) ([]database.Row, error)
	WaitForCapture(ctx context.Context, source string) error
}

// rowMapper evaluates a side's key and map expressions on one row.
type rowMapper struct {
	db       Database
	onLookup func(call string, row expr.Row, err error)
	// scope points to after, before and meta.
	scope               expr.Scope
	after, before, meta expr.EncodedRow
	// These buffers are reused for each row.
	key, oldKey          []byte
	fields, purgeColumns expr.EncodedRow

	// lookupCache has this step's results by call. connectionErrors has, by lookup name, the error of a database that
	// was unavailable in this step, so that a batch waits for one timeout instead of one for each row.
	lookupCache      map[string]lookupResult
	connectionErrors map[string]error
}

type lookupResult struct {
	row expr.Row
	err error
}

// retryableLookupError marks the only mapping error that is retried: a lookup's, unless that is permanent.
type retryableLookupError struct{ error }

func newRowMapper(db Database, options Options) *rowMapper {
	return &rowMapper{
		db: db, onLookup: options.OnLookup, scope: expr.Scope{Log: options.OnLog},
		lookupCache: map[string]lookupResult{}, connectionErrors: map[string]error{},
	}
}

func (m *rowMapper) beginStep(ctx context.Context) {
	clear(m.lookupCache)
	clear(m.connectionErrors)
	m.scope.Lookup = func(name string, args []expr.Value) (expr.Row, error) { return m.callLookup(ctx, name, args) }
}

func (m *rowMapper) bindChange(change *frame.Entry, side *plan.Side) {
	m.after, m.before, m.meta = change.After, change.Before, change.Meta
	m.scope.Meta, m.scope.Old = &m.meta, nil
	if side.IsPerChange() && change.HasFlag(frame.FlagHasBefore) {
		m.scope.Old = &m.before
	}
}

func (m *rowMapper) appendKey(dst []byte, side *plan.Side, row expr.Row) ([]byte, error) {
	m.scope.Row = row
	dst, err := side.Key.AppendKey(dst, &m.scope)
	if err != nil {
		return dst, fmt.Errorf("key: %w", err)
	}
	return dst, nil
}

// mapKey sets target.Key, which is valid until the next call.
func (m *rowMapper) mapKey(side *plan.Side, row expr.Row, target *frame.Entry) (err error) {
	m.key, err = m.appendKey(m.key[:0], side, row)
	if err == nil {
		target.Key = m.key
	}
	return err
}

// mapFields sets target.After and target.Before, which are valid until the next call. It must follow mapKey, which
// binds row to the scope.
func (m *rowMapper) mapFields(side *plan.Side, row expr.Row, target *frame.Entry) error {
	fields, checkFields := m.fields[:0], side.GetCheckFields()
	for _, field := range side.Map {
		value, err := field.Eval(&m.scope)
		if err != nil {
			return fmt.Errorf("map %s: %w", field.Name, err)
		}
		fields = fields.AppendField(field.Name, value)
	}
	for _, column := range side.CopiedColumns {
		var found bool
		fields, found = fields.CopyField(row, column)
		if !found && slices.Contains(checkFields.Required, column) {
			return fmt.Errorf("the check reads %s.%s: %w", side.Name, column, expr.NewMissingFieldError(row, column))
		}
	}
	m.fields, target.After = fields, fields
	for _, name := range checkFields.Summed {
		if _, isNumber := fields.GetNumber(name); !isNumber {
			return fmt.Errorf("the check sums %s.%s, which is %s", side.Name, name, expr.DescribeValue(m.fields.GetField(name)))
		}
	}
	if side.Source.Purge.IsSet() { // The match stage needs these columns to evaluate purge when the table is truncated.
		uses := side.Source.Purge.GetUses()
		columns := uses.Columns
		if uses.ReadsAllColumns {
			columns = row.ListFieldNames()
		}
		m.purgeColumns = m.purgeColumns[:0]
		for _, column := range columns {
			m.purgeColumns, _ = m.purgeColumns.CopyField(row, column)
		}
		target.Before = m.purgeColumns
	}
	if len(fields) > frame.MaxEntryBytes {
		return fmt.Errorf("the mapped fields have %d bytes; the limit is %d", len(fields), frame.MaxEntryBytes)
	}
	return nil
}

func (m *rowMapper) callLookup(ctx context.Context, name string, values []expr.Value) (expr.Row, error) {
	args := make([]any, len(values))
	for i, value := range values {
		switch native := expr.ToNative(value).(type) {
		case nil, bool, int64, string:
			args[i] = native
		case json.Number:
			args[i] = string(native)
		default:
			return nil, fmt.Errorf("argument %d of lookup %s is %s; expected a scalar", i+1, name, expr.DescribeValue(value))
		}
	}
	argsJSON, _ := json.Marshal(args)
	call := fmt.Sprintf("lookup.%s(%s)", name, argsJSON[1:len(argsJSON)-1])
	result, isCached := m.lookupCache[call]
	if !isCached {
		result.row, result.err = m.queryLookup(ctx, name, args)
		if result.err != nil {
			result.err = fmt.Errorf("%.200s: %w", call, result.err)
		}
		if database.IsRetryable(result.err) {
			result.err = retryableLookupError{result.err}
		}
		m.lookupCache[call] = result
	}
	if m.onLookup != nil {
		m.onLookup(call, result.row, result.err)
	}
	return result.row, result.err
}

func (m *rowMapper) queryLookup(ctx context.Context, name string, args []any) (row expr.Row, err error) {
	if err := m.connectionErrors[name]; err != nil {
		return nil, err
	}
	rowJSON, err := m.db.Lookup(ctx, name, args)
	if err == nil {
		row, err = parseRow(rowJSON)
	}
	if database.IsRetryable(err) && !errors.Is(err, database.ErrNoRow) {
		m.connectionErrors[name] = err
	}
	return row, err
}

func parseRow(rowJSON []byte) (expr.Row, error) {
	parsed, err := codec.ParseJSON(rowJSON)
	if err != nil {
		return nil, err
	}
	return expr.NewDecodedRow(parsed), nil
}
