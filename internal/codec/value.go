package codec

import (
	"encoding/json/jsontext"
	"iter"
	"strconv"
)

type Kind uint8

// Absent is the kind of the zero Value. An Integer is written with neither a fraction nor an exponent, and a
// Decimal is any other number.
const (
	Absent Kind = iota
	Null
	Bool
	Integer
	Decimal
	String
	List
	Object
)

func (k Kind) IsNumber() bool { return k == Integer || k == Decimal }

func (k Kind) String() string {
	return [...]string{"absent", "null", "boolean", "number", "number", "string", "array", "object"}[k]
}

// node is one value of a tree. Nodes are in preorder, so a container's descendants directly follow it.
type node struct {
	// These are offsets into tree.data. The ranges of strings and names exclude the quotes.
	start, end         int32
	nameStart, nameEnd int32
	// next is the index of the first node after this node's descendants.
	next                     int32
	kind                     Kind
	isEscaped, isNameEscaped bool
}

// tree holds the nodes of one decoded key or value.
type tree struct {
	data  []byte
	nodes []node
	// isJSON is set if data is the JSON text of the root.
	isJSON bool
	// unescaped caches strings by their start offset, so that repeated reads do not grow unescapeBuffer.
	unescaped      map[int32][]byte
	unescapeBuffer []byte
}

func (t *tree) unescapeString(start, end int32) []byte {
	text, isCached := t.unescaped[start]
	if !isCached {
		if t.unescaped == nil {
			t.unescaped = map[int32][]byte{}
		}
		offset := len(t.unescapeBuffer)
		// The escapes are valid. The remaining error is an unpaired surrogate, which becomes U+FFFD.
		t.unescapeBuffer, _ = jsontext.AppendUnquote(t.unescapeBuffer, t.data[start-1:end+1])
		text = t.unescapeBuffer[offset:len(t.unescapeBuffer):len(t.unescapeBuffer)]
		t.unescaped[start] = text
	}
	return text
}

func (t *tree) getName(n *node) []byte {
	if n.isNameEscaped {
		return t.unescapeString(n.nameStart, n.nameEnd)
	}
	return t.data[n.nameStart:n.nameEnd:n.nameEnd]
}

// Value is a decoded scalar, list or object; a row is a Value of kind Object. Values are comparable.
//
// The zero Value is Absent. An accessor returns its zero result for a Value of another kind, so calls can be
// chained. Returned bytes must not be modified, and are valid for as long as the Value is.
type Value struct {
	tree  *tree
	index int32
}

func (v Value) Kind() Kind {
	if v.tree == nil {
		return Absent
	}
	return v.tree.nodes[v.index].kind
}

// Exists reports whether v is not Absent. A null value exists.
func (v Value) Exists() bool { return v.tree != nil }

// Name returns the name of an object's member. v must exist.
func (v Value) Name() []byte { return v.tree.getName(&v.tree.nodes[v.index]) }

// Text returns the content of a string, or the literal of any other scalar. Numbers keep their exact digits.
func (v Value) Text() []byte {
	if v.tree == nil {
		return nil
	}
	n := &v.tree.nodes[v.index]
	switch {
	case n.isEscaped:
		return v.tree.unescapeString(n.start, n.end)
	case n.kind >= List:
		return nil
	}
	return v.tree.data[n.start:n.end:n.end]
}

// Bytes returns the content of a String.
func (v Value) Bytes() []byte { return v.OfKind(String).Text() }

// String returns a copy of the content of a String.
func (v Value) String() string { return string(v.Bytes()) }

// Bool reports whether v is the boolean true.
func (v Value) Bool() bool { return v.Kind() == Bool && v.Text()[0] == 't' }

// Int64 returns an Integer, or 0 if it is out of range.
func (v Value) Int64() int64 {
	if v.Kind() == Integer {
		if n, err := strconv.ParseInt(string(v.Text()), 10, 64); err == nil {
			return n
		}
	}
	return 0
}

// Uint64 returns an Integer, or 0 if it is out of range.
func (v Value) Uint64() uint64 {
	if v.Kind() == Integer {
		if n, err := strconv.ParseUint(string(v.Text()), 10, 64); err == nil {
			return n
		}
	}
	return 0
}

// Get returns the member of an Object. If name is repeated it returns the last member, as most JSON libraries do.
func (v Value) Get(name string) (member Value) {
	if v.Kind() != Object {
		return Value{}
	}
	t := v.tree
	nodes := t.nodes[:t.nodes[v.index].next]
	for i := v.index + 1; int(i) < len(nodes); i = nodes[i].next {
		n := &nodes[i]
		if (int(n.nameEnd-n.nameStart) == len(name) || n.isNameEscaped) && string(t.getName(n)) == name {
			member = Value{t, i}
		}
	}
	return member
}

// Children iterates over the members of an Object, repeated ones included, or the items of a List.
func (v Value) Children() iter.Seq[Value] {
	return func(yield func(Value) bool) {
		if v.tree == nil {
			return
		}
		for i, end := v.index+1, v.tree.nodes[v.index].next; i < end && yield(Value{v.tree, i}); {
			i = v.tree.nodes[i].next
		}
	}
}

// Members is Children for an Object.
func (v Value) Members() iter.Seq[Value] { return v.OfKind(Object).Children() }

// Items is Children for a List.
func (v Value) Items() iter.Seq[Value] { return v.OfKind(List).Children() }

// OfKind returns v if it has the given kind, and otherwise an Absent value.
func (v Value) OfKind(kind Kind) Value {
	if v.Kind() != kind {
		return Value{}
	}
	return v
}

// Len counts the children of v.
func (v Value) Len() (count int) {
	for range v.Children() {
		count++
	}
	return count
}

// Contains reports whether other is v or one of its descendants. v must exist.
func (v Value) Contains(other Value) bool {
	return v.tree == other.tree && v.index <= other.index && other.index < v.tree.nodes[v.index].next
}

// SourceRange returns the offsets of v in the input of the JSONDecoder that produced it.
func (v Value) SourceRange() (start, end int) {
	n := &v.tree.nodes[v.index]
	if n.kind == String {
		return int(n.start) - 1, int(n.end) + 1
	}
	return int(n.start), int(n.end)
}

// AppendJSON appends v as JSON without whitespace. Strings from JSON input keep their escapes, and an Absent value
// is written as null.
func (v Value) AppendJSON(dst []byte) []byte {
	switch kind := v.Kind(); kind {
	case Absent:
		return append(dst, "null"...)
	case String:
		n := &v.tree.nodes[v.index]
		return v.tree.appendQuoted(dst, n.start, n.end)
	case List:
		return append(v.appendChildrenJSON(append(dst, '['), kind), ']')
	case Object:
		return append(v.appendChildrenJSON(append(dst, '{'), kind), '}')
	default:
		return append(dst, v.Text()...)
	}
}

func (v Value) appendChildrenJSON(dst []byte, kind Kind) []byte {
	for child := range v.Children() {
		if child.index > v.index+1 {
			dst = append(dst, ',')
		}
		if kind == Object {
			dst = append(child.AppendNameJSON(dst), ':')
		}
		dst = child.AppendJSON(dst)
	}
	return dst
}

// AppendNameJSON appends the name of an object's member as a JSON string.
func (v Value) AppendNameJSON(dst []byte) []byte {
	n := &v.tree.nodes[v.index]
	return v.tree.appendQuoted(dst, n.nameStart, n.nameEnd)
}

func (t *tree) appendQuoted(dst []byte, start, end int32) []byte {
	if t.isJSON {
		return append(dst, t.data[start-1:end+1]...)
	}
	dst, _ = jsontext.AppendQuote(dst, t.data[start:end]) // Invalid UTF-8 becomes U+FFFD.
	return dst
}
