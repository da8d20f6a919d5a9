// Package codec decodes the keys and values of records into typed values that the gate and the sources share.
//
// A Decoder writes a flat tree of nodes into memory that it reuses, and a Value is a reference to one node, so
// neither decoding nor reading allocates. JSONDecoder indexes its input in place. Builder assembles the same tree
// from values that are not JSON.
package codec

import "tallygate/internal/kafka/recordbatch"

// Decoder decodes either the keys or the values of a topic's records. It is not safe for concurrent use.
type Decoder interface {
	// Decode returns the root of data, which may alias data and is valid until the next call. headers are those
	// of the record, since a format may carry its schema id there. An error never quotes data.
	Decode(data []byte, headers []recordbatch.Header) (Value, error)
}

// Builder assembles Values in preorder, copying their names and text. Each value becomes a child of the innermost
// container that has not ended, or else a root. The zero value is ready, and must not be copied after use.
type Builder struct{ tree tree }

// Reset invalidates the values built so far and reuses their memory.
func (b *Builder) Reset() { b.tree.data, b.tree.nodes = b.tree.data[:0], b.tree.nodes[:0] }

// AddScalar adds a scalar whose Text is text. name is nil unless the value is an object's member.
func (b *Builder) AddScalar(name []byte, kind Kind, text []byte) Value {
	t := &b.tree
	index, nameStart := int32(len(t.nodes)), int32(len(t.data))
	t.data = append(append(t.data, name...), text...)
	start := nameStart + int32(len(name))
	t.nodes = append(t.nodes, node{
		start: start, end: int32(len(t.data)), nameStart: nameStart, nameEnd: start, next: index + 1, kind: kind,
	})
	return Value{t, index}
}

// BeginContainer adds a List or an Object. Its children are the values added until EndContainer.
func (b *Builder) BeginContainer(name []byte, kind Kind) Value { return b.AddScalar(name, kind, nil) }

func (b *Builder) EndContainer(container Value) {
	b.tree.nodes[container.index].next = int32(len(b.tree.nodes))
}

// AddCopy adds a deep copy of value, which must exist.
func (b *Builder) AddCopy(name []byte, value Value) Value {
	result := b.AddScalar(name, value.Kind(), value.Text())
	for child := range value.Children() {
		b.AddCopy(child.Name(), child)
	}
	b.EndContainer(result)
	return result
}
