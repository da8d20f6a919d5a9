package binlog

import (
	"bytes"
	"compress/flate"
	"compress/zlib"
	"io"
	"net/netip"
	"strconv"
	"uuid"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"
	"github.com/go-mysql-org/go-mysql/replication"
	"github.com/go-mysql-org/go-mysql/utils"

	"tallygate/internal/database"
	"tallygate/internal/database/mysql/charset"
)

// valueFormatter appends a value that go-mysql decoded, as the text that a SELECT returns for it.
type valueFormatter func(dst []byte, value any) []byte

// columnMetadata has the metadata of a table map event. Its slices and maps are indexed by column.
type columnMetadata struct {
	event                       *replication.TableMapEvent
	loggedTypes                 []byte // the type codes before Reader.decodeColumns substituted any
	isUnsigned                  map[int]bool
	collations, labelCollations map[int]uint64
	enumLabels, setLabels       map[int][]string
	catalog                     database.Table // has the result of Options.ListColumns, if that was called
}

var integerBitSizes = map[byte]int{
	gomysql.MYSQL_TYPE_TINY: 8, gomysql.MYSQL_TYPE_SHORT: 16, gomysql.MYSQL_TYPE_INT24: 24, gomysql.MYSQL_TYPE_LONG: 32,
	gomysql.MYSQL_TYPE_LONGLONG: 64, gomysql.MYSQL_TYPE_YEAR: 64, gomysql.MYSQL_TYPE_BIT: 64,
}

func (m *columnMetadata) newFormatter(column int) (_ valueFormatter, isNumeric bool, err error) {
	columnType := m.event.ColumnType[column]
	decode := charset.AppendUTF8
	switch bitSize := integerBitSizes[columnType]; {
	case bitSize > 0 && (m.isUnsigned[column] || columnType == gomysql.MYSQL_TYPE_BIT):
		mask := ^uint64(0) >> (64 - bitSize)
		return func(dst []byte, value any) []byte {
			return strconv.AppendUint(dst, uint64(toInt64(value))&mask, 10)
		}, true, nil
	case bitSize > 0:
		return func(dst []byte, value any) []byte { return strconv.AppendInt(dst, toInt64(value), 10) }, true, nil
	case columnType == gomysql.MYSQL_TYPE_FLOAT || columnType == gomysql.MYSQL_TYPE_DOUBLE:
		return appendFloat, true, nil
	case columnType == gomysql.MYSQL_TYPE_DATETIME2:
		return m.newDatetimeFormatter(column), false, nil
	case m.event.IsEnumOrSetColumn(column):
		formatter, err := m.newLabelFormatter(column)
		return formatter, false, err
	case columnType == gomysql.MYSQL_TYPE_JSON:
		decode = appendServerJSON
	case columnType == gomysql.MYSQL_TYPE_GEOMETRY || m.loggedTypes[column] == gomysql.MYSQL_TYPE_VECTOR:
		decode, err = charset.NewDecoder(charset.BinaryCollation)
	case m.event.IsCharacterColumn(column):
		decode, err = m.newStringDecoder(column)
	}
	isNumeric = columnType == gomysql.MYSQL_TYPE_NEWDECIMAL
	return func(dst []byte, value any) []byte { return decode(dst, toBytes(value)) }, isNumeric, err
}

func toInt64(value any) int64 {
	switch value := value.(type) {
	case int8:
		return int64(value)
	case int16:
		return int64(value)
	case int32:
		return int64(value)
	case int:
		return int64(value)
	}
	integer, _ := value.(int64)
	return integer
}

func toBytes(value any) []byte {
	if text, ok := value.(string); ok {
		return utils.StringToByteSlice(text)
	}
	data, _ := value.([]byte)
	return data
}

func appendFloat(dst []byte, value any) []byte {
	if single, ok := value.(float32); ok {
		return database.AppendFloat(dst, float64(single), 32)
	}
	double, _ := value.(float64)
	return database.AppendFloat(dst, double, 64)
}

// newLabelFormatter formats an ENUM, which is logged as an index, or a SET, which is logged as a bit mask.
func (m *columnMetadata) newLabelFormatter(column int) (_ valueFormatter, err error) {
	decode := charset.AppendUTF8
	if collationID := int(m.labelCollations[column]); collationID != charset.BinaryCollation {
		decode, err = charset.NewDecoder(collationID)
		if err != nil {
			return nil, err
		}
	}
	var labels [][]byte
	for _, stored := range append(m.enumLabels[column], m.setLabels[column]...) {
		labels = append(labels, decode(nil, []byte(stored)))
	}
	if m.event.IsEnumColumn(column) {
		labels = append([][]byte{nil}, labels...) // Index 0 is the empty string that an invalid value is stored as.
		return func(dst []byte, value any) []byte { return append(dst, labels[toInt64(value)]...) }, nil
	}
	return func(dst []byte, value any) []byte {
		start, mask := len(dst), uint64(toInt64(value))
		for bit, label := range labels {
			if mask>>bit&1 == 0 {
				continue
			}
			if len(dst) > start {
				dst = append(dst, ',')
			}
			dst = append(dst, label...)
		}
		return dst
	}, nil
}

func (m *columnMetadata) newStringDecoder(column int) (charset.Decoder, error) {
	collationID, loggedType := int(m.collations[column]), m.loggedTypes[column]
	decode, err := charset.NewDecoder(collationID)
	switch {
	case err != nil:
		return nil, err
	case loggedType == typeBlobCompressed || loggedType == typeVarcharCompressed:
		return func(dst, stored []byte) []byte { return decode(dst, decompressColumn(stored)) }, nil
	case loggedType != gomysql.MYSQL_TYPE_STRING || collationID != charset.BinaryCollation:
		return decode, nil
	}
	padded := make([]byte, m.event.ColumnMeta[column]&0xff)
	if i := m.catalog.FindColumn(string(m.event.ColumnName[column])); i >= 0 {
		switch declaredType := m.catalog.Columns[i].Type; {
		case declaredType == "uuid" && len(padded) == 16:
			decode = func(dst, stored []byte) []byte { return append(dst, uuid.UUID(stored).String()...) }
		case declaredType == "inet6" && len(padded) == 16, declaredType == "inet4" && len(padded) == 4:
			decode = func(dst, stored []byte) []byte {
				address, _ := netip.AddrFromSlice(stored)
				return address.AppendTo(dst)
			}
		}
	}
	// BINARY(n) is logged without its trailing zero bytes.
	return func(dst, stored []byte) []byte {
		clear(padded[copy(padded, stored):])
		return decode(dst, padded)
	}, nil
}

// decompressColumn decodes the value of a COMPRESSED column. A header byte of 0 means uncompressed. Otherwise bit 3
// selects raw DEFLATE instead of zlib, and bits 0 to 2 give the size of the length field that follows.
func decompressColumn(stored []byte) []byte {
	if len(stored) == 0 {
		return nil
	}
	header := stored[0]
	if header == 0 {
		return stored[1:]
	}
	compressed := bytes.NewReader(stored[1+header&7:])
	var decompressor io.Reader
	var value []byte
	var err error
	if header&8 != 0 {
		decompressor = flate.NewReader(compressed)
	} else {
		decompressor, err = zlib.NewReader(compressed)
	}
	if err == nil {
		// Even in UTF-32, a value at this limit exceeds MaxImageBytes, so it is omitted rather than truncated.
		value, err = io.ReadAll(io.LimitReader(decompressor, database.MaxImageBytes*4+4))
	}
	if err != nil {
		panic(err) // Reader.annotateError reports it as a corrupt event.
	}
	return value
}

// libraryEscapes are the JSON escape sequences that go-mysql emits and the server does not.
var libraryEscapes = map[string]string{
	`\u003c`: "<", `\u003e`: ">", `\u0026`: "&", `\u2028`: "\u2028", `\u2029`: "\u2029",
}

// appendServerJSON reformats go-mysql's compact JSON to match the server's output.
func appendServerJSON(dst, compact []byte) []byte {
	if len(compact) == 0 {
		return append(dst, "null"...) // The server treats an empty document as JSON null.
	}
	isInString := false
	for i := 0; i < len(compact); i++ {
		switch char := compact[i]; {
		case char == '\\':
			if unescaped, ok := libraryEscapes[string(compact[i:min(i+6, len(compact))])]; ok {
				dst, i = append(dst, unescaped...), i+5
			} else {
				dst, i = append(dst, char, compact[i+1]), i+1
			}
		case !isInString && (char == ',' || char == ':'):
			dst = append(dst, char, ' ')
		default:
			dst, isInString = append(dst, char), isInString != (char == '"')
		}
	}
	return dst
}

// newDatetimeFormatter makes go-mysql decode a DATETIME column as a BIT column of the same size, and formats the
// packed fields itself. go-mysql's own formatting takes 25% of capture's CPU time.
func (m *columnMetadata) newDatetimeFormatter(column int) valueFormatter {
	fractionDigits := int(m.event.ColumnMeta[column])
	fractionBytes := (fractionDigits + 1) / 2
	m.event.ColumnType[column], m.event.ColumnMeta[column] = gomysql.MYSQL_TYPE_BIT, uint16(5+fractionBytes)<<8
	return func(dst []byte, value any) []byte {
		packed := uint64(toInt64(value))
		popBits := func(bitCount int) uint64 {
			field := packed & (1<<bitCount - 1)
			packed >>= bitCount
			return field
		}
		text := []byte("0000-00-00 00:00:00.000000")
		putDigits := func(end int, number uint64) {
			for ; number > 0; number /= 10 {
				end--
				text[end] = '0' + byte(number%10)
			}
		}
		putDigits(20+2*fractionBytes, popBits(8*fractionBytes))
		putDigits(19, popBits(6))
		putDigits(16, popBits(6))
		putDigits(13, popBits(5))
		putDigits(10, popBits(5))
		yearMonth := popBits(17)
		putDigits(7, yearMonth%13)
		putDigits(4, yearMonth/13)
		return append(dst, text[:19+min(fractionDigits, 1)+fractionDigits]...)
	}
}
