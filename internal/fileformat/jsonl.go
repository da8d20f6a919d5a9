package fileformat

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"slices"
	"unicode/utf8"

	"tallygate/internal/codec"
	"tallygate/internal/varint"
)

// jsonConverter rewrites JSON objects with the topology's column names and types.
type jsonConverter struct {
	cellConverter
	resolver columnResolver
	decoder  codec.JSONDecoder
	members  []codec.Value
	// resolvedNames caches the resolution of fileNames, because consecutive lines usually have the same members.
	fileNames, resolvedNames []string
	object                   []byte
}

func readJSONLines(input io.Reader, _ string, options Options, visit RowVisitor) error {
	c := &jsonConverter{cellConverter: newCellConverter(options), resolver: newColumnResolver(options)}
	scanner := bufio.NewScanner(input)
	scanner.Buffer(nil, maxRowBytes)
	line := 1
	for ; scanner.Scan(); line++ {
		text := bytes.TrimSpace(scanner.Bytes())
		if len(text) == 0 {
			continue
		}
		if err := c.convertLine(text); err != nil {
			return &Error{line, err}
		}
		if err := visit(line, c.object); err != nil {
			return err
		}
	}
	if errors.Is(scanner.Err(), bufio.ErrTooLong) {
		return &Error{line, errRowTooLong}
	}
	return scanner.Err()
}

// convertLine sets c.object.
func (c *jsonConverter) convertLine(text []byte) error {
	root, err := c.decoder.Parse(text)
	switch {
	case err != nil && !utf8.Valid(text):
		return errNotUTF8
	case err != nil:
		return fmt.Errorf("each line must be one JSON object: %w", err)
	case root.Kind() != codec.Object:
		return fmt.Errorf("each line must be one JSON object, and this is of type %s", root.Kind())
	}
	c.members = slices.AppendSeq(c.members[:0], root.Members())
	hasName := func(member codec.Value, name string) bool { return string(member.Name()) == name }
	if !slices.EqualFunc(c.members, c.fileNames, hasName) {
		c.fileNames = c.fileNames[:0]
		for _, member := range c.members {
			c.fileNames = append(c.fileNames, string(member.Name()))
		}
		c.resolvedNames = c.resolver.resolveNames(c.fileNames)
		if err := checkDistinctNames(c.resolvedNames); err != nil {
			return err
		}
	}
	c.object = append(c.object[:0], '{')
	for i, name := range c.resolvedNames {
		if i > 0 {
			c.object = append(c.object, ',')
		}
		c.object, err = c.appendValue(append(varint.AppendJSONString(c.object, name), ':'), name, c.members[i])
		if err != nil {
			return err
		}
	}
	c.object = append(c.object, '}')
	return nil
}

func (c *jsonConverter) appendValue(dst []byte, column string, value codec.Value) ([]byte, error) {
	switch kind, columnType := value.Kind(), c.options.ColumnTypes[column]; {
	case kind == codec.String && (columnType == "" || columnType == "string"):
		return varint.AppendJSONString(dst, value.Bytes()), nil
	case kind == codec.String:
		return c.appendCell(dst, column, string(bytes.TrimSpace(value.Bytes())), true)
	case columnType == "" || kind == codec.Null || kind.IsNumber() && columnType == "decimal":
		return value.AppendJSON(dst), nil
	case kind.IsNumber() && columnType == "int":
		return appendInteger(dst, column, string(value.Text()))
	}
	return c.appendCell(dst, column, string(value.AppendJSON(nil)), true)
}
