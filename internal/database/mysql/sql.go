package mysql

import (
	"encoding/base64"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"tallygate/internal/database"
)

var (
	numberPattern   = regexp.MustCompile(`^-?\d+(\.\d+)?([eE][-+]?\d+)?$`)
	temporalPattern = regexp.MustCompile(`^-?\d[-\d:. ]*$`)
)

// formatScanClauses returns the clauses after FROM that select the next limit rows after cursor. The server compares
// the keys, because only it implements their collations.
func formatScanClauses(table *database.Table, cursor database.Cursor, limit int) string {
	var names, disjuncts, equalities []string
	for i, columnIndex := range table.Key {
		column := table.Columns[columnIndex]
		name := quoteIdentifier(column.Name)
		names = append(names, name)
		if len(cursor) == len(table.Key) {
			literal := formatStoredLiteral(column, cursor[i])
			disjuncts = append(disjuncts, strings.Join(append(slices.Clip(equalities), name+" > "+literal), " AND "))
			equalities = append(equalities, name+" = "+literal)
		}
	}
	where := ""
	if len(disjuncts) > 0 {
		where = " WHERE " + strings.Join(disjuncts, " OR ")
	}
	return fmt.Sprintf("%s ORDER BY %s LIMIT %d", where, strings.Join(names, ", "), limit)
}

// formatFindClauses returns the clauses after FROM that select up to limit rows whose columns equal values.
func formatFindClauses(table *database.Table, columns, values []string, limit int) string {
	conditions := make([]string, len(columns))
	for i, name := range columns {
		conditions[i] = quoteIdentifier(name) + " = " + formatTextLiteral(table.Columns[table.FindColumn(name)], values[i])
	}
	indexName := quoteIdentifier(table.FindIndex(columns))
	return fmt.Sprintf(" FORCE INDEX (%s) WHERE %s LIMIT %d", indexName, strings.Join(conditions, " AND "), limit)
}

// isOrdinal reports whether column sorts by a number that differs from its text.
func isOrdinal(column database.Column) bool {
	return column.Type == "enum" || column.Type == "set" || column.Type == "bit"
}

func isBinary(column database.Column) bool {
	return strings.HasSuffix(column.Type, "binary") || strings.HasSuffix(column.Type, "blob")
}

// formatCursorExpression returns an expression for the bytes of column that formatStoredLiteral accepts.
func formatCursorExpression(column database.Column) string {
	name := quoteIdentifier(column.Name)
	switch {
	case isOrdinal(column):
		return "CAST(CAST(" + name + " AS UNSIGNED) AS BINARY)"
	case column.Type == "float":
		return "CAST(" + name + " + 0e0 AS BINARY)" // Without the promotion to DOUBLE, it is rounded to 6 digits.
	case column.Charset == "" && !isBinary(column):
		return "CAST(" + name + " AS CHAR)"
	default:
		return "CAST(" + name + " AS BINARY)"
	}
}

// formatStoredLiteral returns stored as a literal of the type of column. A comparison with any other type would
// bypass the index or convert to floating point. The value is always decimal or hexadecimal, so it cannot inject SQL.
func formatStoredLiteral(column database.Column, stored []byte) string {
	switch {
	case column.IsNumeric || isOrdinal(column):
		if !numberPattern.Match(stored) {
			return "NULL"
		}
		return string(stored)
	case column.Charset != "":
		return fmt.Sprintf("_%s x'%x' COLLATE %s", column.Charset, stored, quoteIdentifier(column.Collation))
	case isBinary(column):
		return fmt.Sprintf("_binary x'%x'", stored)
	default:
		return fmt.Sprintf("_utf8mb4 x'%x'", stored)
	}
}

// formatTextLiteral is formatStoredLiteral for the text form of database.Values. If text is not a valid value of
// column, it returns NULL, which matches no row.
func formatTextLiteral(column database.Column, text string) string {
	isTemporal := strings.HasPrefix(column.Type, "date") || strings.HasPrefix(column.Type, "time")
	switch {
	case column.Charset != "":
		collation := quoteIdentifier(column.Collation)
		return fmt.Sprintf("CONVERT(_utf8mb4 x'%x' USING %s) COLLATE %s", text, column.Charset, collation)
	case column.Type == "float": // The server promotes the column to DOUBLE before it compares.
		if value, err := strconv.ParseFloat(text, 32); err == nil {
			return formatStoredLiteral(column, strconv.AppendFloat(nil, value, 'e', -1, 64))
		}
	case isBinary(column):
		if stored, err := base64.StdEncoding.DecodeString(text); err == nil {
			return formatStoredLiteral(column, stored)
		}
	case !isTemporal || temporalPattern.MatchString(text):
		return formatStoredLiteral(column, []byte(text))
	}
	return "NULL"
}
