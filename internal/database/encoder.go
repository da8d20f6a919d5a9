package database

import (
	"strconv"
	"strings"

	"tallygate/internal/change"
	"tallygate/internal/varint"
)

// MaxImageBytes limits an encoded row, so that a change with a before and an after image fits in a Kafka record.
// The largest columns of a larger row are omitted, never truncated, so a rule that reads one fails with an error.
const MaxImageBytes = 4 << 20

// RowEncoder encodes the rows of one version of a table's definition.
type RowEncoder struct {
	Table
	// KeyColumns caches Table.FormatKeyColumns.
	KeyColumns string

	memberNames []string // `"name":` for each column, or "" for a hidden one
	idPrefix    string
}

func NewRowEncoder(shard int, table Table) *RowEncoder {
	e := &RowEncoder{Table: table, KeyColumns: table.FormatKeyColumns(), memberNames: make([]string, len(table.Columns))}
	e.idPrefix = FormatTableID(shard, table.TableName) + "/"
	for i, column := range table.Columns {
		// MySQL and MariaDB log the columns behind functional and long unique indexes, but cannot select them.
		if !strings.HasPrefix(column.Name, "!hidden!") && !strings.HasPrefix(column.Name, "DB_ROW_HASH_") {
			e.memberNames[i] = string(varint.AppendJSONString(nil, column.Name)) + ":"
		}
	}
	return e
}

// FormatTableID returns the text form of a change.TableID. Shard 0 is omitted, so that row IDs do not change when
// a database gets a second shard.
func FormatTableID(shard int, name TableName) string {
	var id []byte
	if shard > 0 {
		id = append(strconv.AppendInt(id, int64(shard), 10), ':')
	}
	id = append(change.AppendIDPart(id, name.Schema), '.')
	return string(change.AppendIDPart(id, name.Name))
}

// AppendID appends the row ID, such as pay_0.payment/17.
func (e *RowEncoder) AppendID(dst []byte, values *Values) []byte {
	dst = append(dst, e.idPrefix...)
	for i, columnIndex := range e.Key {
		if i > 0 {
			dst = append(dst, '/')
		}
		text, _ := values.Get(columnIndex)
		dst = change.AppendIDPart(dst, text)
	}
	return dst
}

// AppendJSON appends the row as a JSON object of at most MaxImageBytes.
func (e *RowEncoder) AppendJSON(dst []byte, values *Values) []byte {
	for maxValueBytes := MaxImageBytes; ; maxValueBytes /= 2 {
		encoded := e.appendObject(dst, values, maxValueBytes)
		if len(encoded)-len(dst) <= MaxImageBytes || maxValueBytes == 0 {
			return encoded
		}
	}
}

func (e *RowEncoder) appendObject(dst []byte, values *Values, maxValueBytes int) []byte {
	dst = append(dst, '{')
	start := len(dst)
	for i, memberName := range e.memberNames {
		text, isNull := values.Get(i)
		if memberName == "" || len(text) > maxValueBytes {
			continue
		}
		if len(dst) > start {
			dst = append(dst, ',')
		}
		dst = append(dst, memberName...)
		switch {
		case isNull:
			dst = append(dst, "null"...)
		case e.Columns[i].IsNumeric:
			dst = append(dst, text...)
		default:
			dst = varint.AppendJSONString(dst, text)
		}
	}
	return append(dst, '}')
}

// Values has the text of each column of one row, in a reusable buffer.
type Values struct {
	buffer  []byte
	columns []valueRange
}

type valueRange struct {
	start, end int
	isNull     bool
}

// Reset removes all columns and retains the buffer.
func (v *Values) Reset() { v.buffer, v.columns = v.buffer[:0], v.columns[:0] }

// Buffer returns the slice to append the next column's text to. Pass the result of the append to Add.
func (v *Values) Buffer() []byte { return v.buffer }

// Add adds the column whose text buffer has after the previous contents of Buffer.
func (v *Values) Add(buffer []byte) {
	v.columns = append(v.columns, valueRange{start: len(v.buffer), end: len(buffer)})
	v.buffer = buffer
}

func (v *Values) AddNull() { v.columns = append(v.columns, valueRange{isNull: true}) }

func (v *Values) Get(index int) (text []byte, isNull bool) {
	column := v.columns[index]
	return v.buffer[column.start:column.end], column.isNull
}

// AppendFloat appends the shortest text that round-trips to value at bitSize, which is 32 or 64.
func AppendFloat(dst []byte, value float64, bitSize int) []byte {
	if magnitude := max(value, -value); magnitude != 0 && (magnitude < 1e-6 || magnitude >= 1e21) {
		return strconv.AppendFloat(dst, value, 'e', -1, bitSize)
	}
	return strconv.AppendFloat(dst, value, 'f', -1, bitSize)
}
