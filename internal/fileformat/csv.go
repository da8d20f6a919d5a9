package fileformat

import (
	"cmp"
	"encoding/csv"
	"errors"
	"fmt"
	"io"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"tallygate/internal/varint"
)

var totalsLabelPattern = regexp.MustCompile(`(?i)^\s*((grand |sub)?totals?|sum|summe|合计|总计)\s*:?\s*$`)

// csvConverter converts the records after a header to JSON objects.
type csvConverter struct {
	*csvHeader
	cellConverter
	// isUsed reports, by column index, whether a rule reads the column or the source declares it.
	isUsed []bool
	object []byte
}

func newRecordReader(input io.Reader, delimiter rune) *csv.Reader {
	reader := csv.NewReader(input)
	reader.Comma, reader.FieldsPerRecord, reader.ReuseRecord = delimiter, -1, true
	// Database clients write tab-separated values without quoting.
	reader.TrimLeadingSpace, reader.LazyQuotes = delimiter != '\t', delimiter == '\t'
	return reader
}

func readCSV(input io.Reader, sample string, options Options, visit RowVisitor) error {
	limiter := &rowLimiter{input: input, remainingBytes: len(sample), convertsCR: !strings.Contains(sample, "\n")}
	if limiter.convertsCR {
		sample = strings.ReplaceAll(sample, "\r", "\n")
	}
	resolver := newColumnResolver(options)
	header, err := findHeader(sample, resolver)
	if err != nil {
		return err
	}
	if !utf8.ValidString(strings.Join(header.columns, "")) {
		return &Error{header.line, errNotUTF8}
	}
	if _, err := io.CopyN(io.Discard, limiter, int64(header.endOffset)); err != nil {
		return err
	}
	c := &csvConverter{csvHeader: header, cellConverter: newCellConverter(options)}
	c.numbers.isCommaLikely = header.delimiter == ';'
	for _, name := range header.columns {
		c.isUsed = append(c.isUsed, slices.Contains(resolver.expected, name))
	}
	c.detectSeparatorInSample(sample)

	records := newRecordReader(limiter, header.delimiter)
	for line := header.line; ; {
		limiter.remainingBytes = maxRowBytes
		record, err := records.Read()
		switch parseErr, isParseErr := errors.AsType[*csv.ParseError](err); {
		case errors.Is(err, io.EOF):
			return nil
		case isParseErr:
			err = errors.New(`a quote is misplaced or never closed; inside a quoted cell, write " as ""`)
			return &Error{header.line + parseErr.StartLine, err}
		case errors.Is(err, errRowTooLong):
			return &Error{line + 1, fmt.Errorf("%w, or a quote is never closed", err)}
		case err != nil:
			return err
		}
		line, _ = records.FieldPos(0)
		line += header.line
		if isBlank(record) || header.isRepeatedBy(record) {
			continue
		}
		if err := c.convertRecord(record); err != nil {
			return &Error{line, err}
		}
		if err := visit(line, c.object); err != nil {
			return err
		}
	}
}

// detectSeparatorInSample reads ahead, because the first unambiguous number may follow an ambiguous one.
func (c *csvConverter) detectSeparatorInSample(sample string) {
	completeLines := sample[c.endOffset:]
	if len(sample) >= sampleBytes {
		completeLines = completeLines[:max(0, strings.LastIndexByte(completeLines, '\n'))]
	}
	for records := newRecordReader(strings.NewReader(completeLines), c.delimiter); c.numbers.separator == 0; {
		record, err := records.Read()
		if err != nil {
			return // readCSV reports the error when it reaches the record.
		}
		for i, cell := range record[:min(len(record), len(c.columns))] {
			columnType := c.options.ColumnTypes[c.columns[i]]
			if columnType == "decimal" || columnType == "" && c.options.InfersTypes && c.isUsed[i] {
				c.numbers.detectSeparator(strings.TrimSpace(cell))
			}
		}
	}
}

// convertRecord sets c.object.
func (c *csvConverter) convertRecord(record []string) (err error) {
	cellCount := min(len(c.columns), len(record))
	if !isBlank(record[cellCount:]) || !isBlank(c.columns[cellCount:]) {
		return fmt.Errorf("the row has %d cells, and the header on line %d has %d", len(record), c.line, len(c.columns))
	}
	if !c.options.InfersTypes && slices.Contains(record, "") &&
		slices.ContainsFunc(record[:min(2, len(record))], totalsLabelPattern.MatchString) {
		return errors.New("this is a row of totals, which would be imported as data: remove it")
	}
	c.object = append(c.object[:0], '{')
	for i, cell := range record[:cellCount] {
		name := c.columns[i]
		switch {
		case !utf8.ValidString(cell):
			return errNotUTF8
		case c.delimiter == '\t' && strings.Contains(cell, "\n") && strings.Contains(cell, "\t"):
			return errors.New("a quote is never closed")
		case name == "":
			continue
		case len(c.object) > 1:
			c.object = append(c.object, ',')
		}
		c.object = append(varint.AppendJSONString(c.object, name), ':')
		c.object, err = c.appendCell(c.object, name, strings.TrimSpace(cell), c.isUsed[i])
		if err != nil {
			return err
		}
	}
	c.object = append(c.object, '}')
	return nil
}

// rowLimiter fails after remainingBytes, which bounds the memory of an unterminated row.
type rowLimiter struct {
	input          io.Reader
	remainingBytes int
	// convertsCR replaces classic Mac OS line endings, which encoding/csv does not support.
	convertsCR bool
}

func (r *rowLimiter) Read(buffer []byte) (int, error) {
	if r.remainingBytes <= 0 {
		return 0, errRowTooLong
	}
	readBytes, err := r.input.Read(buffer)
	r.remainingBytes -= readBytes
	for i := 0; r.convertsCR && i < readBytes; i++ {
		if buffer[i] == '\r' {
			buffer[i] = '\n'
		}
	}
	return readBytes, err
}

// maxHeaderLine is the last line on which a header is searched for.
const maxHeaderLine = 100

// csvHeader is the line of a CSV file that names its columns.
type csvHeader struct {
	line           int
	endOffset      int
	delimiter      rune
	columns        []string
	missingColumns []string
	namedCount     int
}

// findHeader returns the first line and delimiter with the most expected columns, and then the most named columns.
func findHeader(sample string, resolver columnResolver) (*csvHeader, error) {
	var best *csvHeader
	line, endOffset := 0, 0
	for text := range strings.Lines(sample) {
		line, endOffset = line+1, endOffset+len(text)
		for _, delimiter := range ",;\t|" {
			cells, err := newRecordReader(strings.NewReader(text), delimiter).Read()
			if err != nil || isBlank(cells) {
				continue
			}
			columns := resolver.resolveNames(cells)
			isPresent := func(name string) bool { return slices.Contains(columns, name) }
			missing := slices.DeleteFunc(slices.Clone(resolver.expected), isPresent)
			namedCount := len(slices.DeleteFunc(slices.Clone(columns), func(name string) bool { return name == "" }))
			if best == nil || cmp.Or(len(best.missingColumns)-len(missing), namedCount-best.namedCount) > 0 {
				best = &csvHeader{line, endOffset, delimiter, columns, missing, namedCount}
			}
		}
		if line == maxHeaderLine || best != nil && len(resolver.expected) > 0 && len(best.missingColumns) == 0 {
			break
		}
	}
	switch {
	case best == nil: // A failed download must not be imported as a period without rows.
		return nil, &Error{1, errors.New("the file is empty; a CSV file without rows still needs its header")}
	case len(best.missingColumns) > 0:
		return nil, &Error{best.line, fmt.Errorf("the header has no column %s; it has %.300q",
			strings.Join(best.missingColumns, ", "), best.columns[:min(30, len(best.columns))])}
	}
	if err := checkDistinctNames(best.columns); err != nil {
		return nil, &Error{best.line, err}
	}
	return best, nil
}

func isBlank(cells []string) bool {
	return !slices.ContainsFunc(cells, func(cell string) bool { return strings.TrimSpace(cell) != "" })
}

// isRepeatedBy reports whether record is the header again, as in a paginated report or concatenated files.
func (h *csvHeader) isRepeatedBy(record []string) bool {
	return slices.EqualFunc(record, h.columns, func(cell, name string) bool {
		// The first two conditions reject most rows at a much lower cost than normalizeName.
		return len(cell) >= len(name)/2 && strings.ContainsAny(cell, asciiDigits) == strings.ContainsAny(name, asciiDigits) &&
			normalizeName(strings.Trim(cell, " \ufeff")) == normalizeName(name)
	})
}
