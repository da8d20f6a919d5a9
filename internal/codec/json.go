package codec

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"unicode/utf8"

	"tallygate/internal/kafka/recordbatch"
)

// Limits on one JSON text.
const (
	maxDepth        = 128
	maxLenientDepth = 300
	maxValueCount   = 1 << 20
)

// errorOffset is the offset that the parse methods return after an error.
const errorOffset = -1

// SyntaxError describes invalid JSON. It does not quote the input, which may hold sensitive values.
type SyntaxError struct {
	Reason string
	Offset int
}

func (e *SyntaxError) Error() string { return fmt.Sprintf("%s at byte %d", e.Reason, e.Offset) }

// JSONDecoder is a Decoder for JSON in UTF-8, as specified by RFC 8259. Member names may be repeated. The zero value
// is ready, and must not be copied after use.
//
// It replaces encoding/json/jsontext on the hot paths, because it is several times as fast and records the offsets
// at which the gate masks sensitive values.
type JSONDecoder struct {
	// IsLenient accepts everything that earlier releases wrote to the changes topic: 300 levels of nesting, any
	// number of values, and strings with control characters or invalid UTF-8.
	IsLenient bool
	// CopiesInput makes results alias a copy of the input, so that an idle decoder retains no fetch buffer.
	CopiesInput bool

	tree tree
	err  *SyntaxError
}

// ParseJSON parses text with a new JSONDecoder, so the result is valid for as long as text is unchanged.
func ParseJSON(text []byte) (Value, error) { return new(JSONDecoder).Parse(text) }

func (d *JSONDecoder) Decode(data []byte, _ []recordbatch.Header) (Value, error) {
	return d.Parse(data)
}

// Parse returns the root of text, which aliases text and is valid until the next call. For invalid JSON it returns
// an Absent value and a *SyntaxError.
func (d *JSONDecoder) Parse(text []byte) (Value, error) {
	t := &d.tree
	if d.CopiesInput {
		text = append(t.data[:0], text...)
	}
	t.data, t.nodes, t.isJSON = text, t.nodes[:0], true
	if len(t.unescaped) > 0 {
		clear(t.unescaped)
		t.unescapeBuffer = t.unescapeBuffer[:0]
	}
	end := d.parseValues(skipWhitespace(text, 0), 0, 0)
	if end != errorOffset && end < len(text) {
		end = d.setError(end, "unexpected data after the value")
	}
	if end == errorOffset {
		return Value{}, d.err
	}
	return Value{tree: t}, nil
}

func (d *JSONDecoder) setError(offset int, reason string) int {
	if offset >= len(d.tree.data) {
		reason = "unexpected end of input"
	}
	d.err = &SyntaxError{reason, offset}
	return errorOffset
}

// peekByte returns 0, which is valid nowhere in JSON, for an offset outside the input.
func peekByte(data []byte, i int) byte {
	if uint(i) < uint(len(data)) {
		return data[i]
	}
	return 0
}

func skipWhitespace(data []byte, i int) int {
	for uint(i) < uint(len(data)) && data[i] <= ' ' &&
		(data[i] == ' ' || data[i] == '\n' || data[i] == '\t' || data[i] == '\r') {
		i++
	}
	return i
}

// parseValues appends the nodes of a container's children, starting at the offset of the first. closingBracket is 0
// for the root, which is a single value. Like the other parse methods, it returns the end offset.
func (d *JSONDecoder) parseValues(i, depth int, closingBracket byte) int {
	t, data := &d.tree, d.tree.data
	for {
		index := len(t.nodes)
		t.nodes = append(t.nodes, node{})
		n := &t.nodes[index]
		if closingBracket == '}' {
			if peekByte(data, i) != '"' {
				return d.setError(i, "expected a quoted name")
			}
			n.nameStart = int32(i + 1)
			if i = d.parseString(i, &n.isNameEscaped); i == errorOffset {
				return errorOffset
			}
			n.nameEnd = int32(i - 1)
			if i = skipWhitespace(data, i); peekByte(data, i) != ':' {
				return d.setError(i, "expected a colon")
			}
			i = skipWhitespace(data, i+1)
		}
		if index == maxValueCount && !d.IsLenient {
			return d.setError(i, fmt.Sprintf("more than %d values", maxValueCount))
		}
		n.start, n.next = int32(i), int32(index+1)
		switch peekByte(data, i) {
		case '"':
			n.kind, i = String, d.parseString(i, &n.isEscaped)
		case '{', '[':
			i = d.parseContainer(i, depth+1)
			n = &t.nodes[index] // The children may have reallocated nodes.
		case 't':
			n.kind, i = Bool, d.parseLiteral(i, "true")
		case 'f':
			n.kind, i = Bool, d.parseLiteral(i, "false")
		case 'n':
			n.kind, i = Null, d.parseLiteral(i, "null")
		default:
			n.kind, i = d.parseNumber(i)
		}
		if i == errorOffset {
			return errorOffset
		}
		n.end = int32(i)
		if n.kind == String {
			n.start, n.end = n.start+1, n.end-1
		}
		i = skipWhitespace(data, i)
		switch c := peekByte(data, i); {
		case closingBracket == 0:
			return i
		case c == ',':
			i = skipWhitespace(data, i+1)
		case c == closingBracket:
			return i + 1
		default:
			return d.setError(i, "expected a comma or a closing bracket")
		}
	}
}

// parseContainer completes the last node, which is a list or an object that opens at offset i.
func (d *JSONDecoder) parseContainer(i, depth int) int {
	if depth > maxDepth && (!d.IsLenient || depth > maxLenientDepth) {
		return d.setError(i, fmt.Sprintf("more than %d levels of nesting", depth-1))
	}
	t := &d.tree
	index, kind, closingBracket := len(t.nodes)-1, List, byte(']')
	if t.data[i] == '{' {
		kind, closingBracket = Object, '}'
	}
	if i = skipWhitespace(t.data, i+1); peekByte(t.data, i) == closingBracket {
		i++
	} else {
		i = d.parseValues(i, depth, closingBracket)
	}
	t.nodes[index].kind, t.nodes[index].next = kind, int32(len(t.nodes))
	return i
}

func (d *JSONDecoder) parseLiteral(i int, literal string) int {
	if end := i + len(literal); end <= len(d.tree.data) && string(d.tree.data[i:end]) == literal {
		return end
	}
	return d.setError(i, "expected a value")
}

func (d *JSONDecoder) parseNumber(i int) (kind Kind, end int) {
	data := d.tree.data
	if peekByte(data, i) == '-' {
		i++
	}
	if peekByte(data, i) == '0' {
		i++
	} else {
		i = d.parseDigits(i, "expected a value")
	}
	kind = Integer
	if peekByte(data, i) == '.' {
		kind, i = Decimal, d.parseDigits(i+1, "expected a digit")
	}
	if peekByte(data, i)|0x20 == 'e' {
		if sign := peekByte(data, i+1); sign == '+' || sign == '-' {
			i++
		}
		kind, i = Decimal, d.parseDigits(i+1, "expected a digit")
	}
	return kind, i
}

func (d *JSONDecoder) parseDigits(start int, reasonIfNone string) int {
	i, data := start, d.tree.data
	for uint(i) < uint(len(data)) && data[i]-'0' <= 9 {
		i++
	}
	if i == start {
		return d.setError(i, reasonIfNone)
	}
	return i
}

func (d *JSONDecoder) parseString(i int, isEscaped *bool) int {
	const lowBits, highBits = 0x0101010101010101, 0x8080808080808080
	data := d.tree.data
	for i++; ; {
		// Find the first quote, backslash, control character or non-ASCII byte, eight bytes at a time.
		for i+8 <= len(data) {
			word := binary.LittleEndian.Uint64(data[i : i+8])
			quotes, backslashes := (word^lowBits*'"')-lowBits, (word^lowBits*'\\')-lowBits
			if special := (quotes | backslashes | (word - lowBits*' ') | word) & highBits; special != 0 {
				i += bits.TrailingZeros64(special) / 8
				if data[i] == '"' {
					return i + 1
				}
				break
			}
			i += 8
		}
		switch c := peekByte(data, i); {
		case c == '"':
			return i + 1
		case c == '\\':
			*isEscaped = true
			if i = d.parseEscape(i); i == errorOffset {
				return errorOffset
			}
		case c < ' ' && (!d.IsLenient || i >= len(data)):
			return d.setError(i, "control character in a string")
		case c < utf8.RuneSelf:
			i++
		default:
			_, size := utf8.DecodeRune(data[i:])
			if size == 1 && !d.IsLenient {
				return d.setError(i, "invalid UTF-8 in a string")
			}
			i += size
		}
	}
}

func (d *JSONDecoder) parseEscape(i int) int {
	data := d.tree.data
	isHexDigit := func(offset int) bool {
		c := peekByte(data, offset)
		return c-'0' <= 9 || (c|0x20)-'a' <= 5
	}
	switch peekByte(data, i+1) {
	case '"', '\\', '/', 'b', 'f', 'n', 'r', 't':
		return i + 2
	case 'u':
		if isHexDigit(i+2) && isHexDigit(i+3) && isHexDigit(i+4) && isHexDigit(i+5) {
			return i + 6
		}
	}
	return d.setError(i, "invalid escape in a string")
}
