// Package fileformat reads the rows of files that banks, spreadsheets and database clients export, as JSON objects.
// Each format implements Reader. Ambiguous input is an error, with its line number.
package fileformat

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"tallygate/internal/config"
)

// maxRowBytes limits one row of the input.
const maxRowBytes = 1 << 20

// Reader reads one file format.
type Reader interface {
	// ReadRows visits each row of input in order. An error in the file's content is an *Error.
	ReadRows(input io.Reader, options Options, visit RowVisitor) error
}

// RowVisitor receives a row and the line on which it starts. object is JSON, and is valid only during the call.
// Imports derive row IDs from object, so a Reader's encoding of a row must not change between releases.
type RowVisitor func(line int, object []byte) error

// readers is keyed by Options.Format.
var readers = map[string]Reader{
	"":      textReader(readDetectedFormat),
	"csv":   textReader(readCSV),
	"jsonl": textReader(readJSONLines),
}

// ReadRows reads input with the Reader of options.Format.
func ReadRows(input io.Reader, options Options, visit RowVisitor) error {
	reader, ok := readers[options.Format]
	if !ok {
		return fmt.Errorf("unknown file format %q", options.Format)
	}
	return reader.ReadRows(input, options, visit)
}

type Options struct {
	// Format is "csv" or "jsonl". If it is empty, the format is detected.
	Format string
	// ColumnTypes maps a column name to string, int, decimal, bool, timestamp, list or object.
	ColumnTypes map[string]string
	// RequiredColumns are those that the rules read. A CSV header must have them and the keys of ColumnTypes.
	RequiredColumns []string
	// InfersTypes is for an export of a table or topic. In a column without a declared type, numeric text becomes a
	// number, and NULL, \N and an empty cell become null.
	InfersTypes bool
	// DecimalSeparator is "." or ",". If it is empty, it is detected from the file's numbers.
	DecimalSeparator string
}

// NewOptions returns the options for the files of a file source, or for an export of any other source.
func NewOptions(source *config.Source, sides []*config.Side) Options {
	options := Options{
		Format: source.File, ColumnTypes: map[string]string{}, InfersTypes: !source.IsImported(),
		DecimalSeparator: source.DecimalMark,
	}
	for _, column := range source.Columns {
		// The date and time types describe Debezium's numeric encodings, which an export does not use.
		typeName, _, _ := strings.Cut(column.Type, "(")
		if !strings.HasPrefix(typeName, "date") && typeName != "time" {
			options.ColumnTypes[column.Name] = typeName
		}
	}
	for _, side := range sides {
		options.RequiredColumns = slices.Concat(
			options.RequiredColumns, side.Filter.GetUses().Columns, side.Projection.Columns)
	}
	return options
}

// Error is an error in a file's content.
type Error struct {
	Line int
	Err  error
}

func (e *Error) Error() string { return fmt.Sprintf("line %d: %v", e.Line, e.Err) }

func (e *Error) Unwrap() error { return e.Err }

// sampleBytes is the size of the prefix from which the format, the header and the decimal separator are detected.
const sampleBytes = 256 << 10

var (
	errNotUTF8    = errors.New("this is not UTF-8 text: save the file as UTF-8")
	errRowTooLong = fmt.Errorf("the row is longer than %d bytes", maxRowBytes)

	jsonArrayPattern = regexp.MustCompile(`^\[\s*(\{|\]$)`)
)

// textReader is the Reader of a text format. input is UTF-8 without a byte order mark, and sample is its prefix.
type textReader func(input io.Reader, sample string, options Options, visit RowVisitor) error

func (read textReader) ReadRows(input io.Reader, options Options, visit RowVisitor) error {
	text := bufio.NewReaderSize(transform.NewReader(input, unicode.BOMOverride(transform.Nop)), sampleBytes)
	prefix, err := text.Peek(sampleBytes)
	if err != nil && !errors.Is(err, io.EOF) {
		return err
	}
	sample := string(prefix)
	beforeNUL, _, hasNUL := strings.Cut(sample, "\x00")
	switch {
	case strings.HasPrefix(sample, "PK\x03\x04"), strings.HasPrefix(sample, "\x1f\x8b"): // zip, gzip
		return &Error{1, errors.New("this is not a text file: decompress it, or save it as CSV in UTF-8")}
	case hasNUL && !options.InfersTypes:
		return &Error{1 + strings.Count(beforeNUL, "\n"), errors.New("NUL byte: the file is corrupt or is not UTF-8")}
	case jsonArrayPattern.MatchString(strings.TrimSpace(sample)):
		return &Error{1, errors.New("this is a JSON array: write one object per line, as jq -c '.[]' does")}
	}
	return read(text, sample, options, visit)
}

func readDetectedFormat(input io.Reader, sample string, options Options, visit RowVisitor) error {
	if strings.HasPrefix(strings.TrimSpace(sample), "{") {
		return readJSONLines(input, sample, options, visit)
	}
	return readCSV(input, sample, options, visit)
}
