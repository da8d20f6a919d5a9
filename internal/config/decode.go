package config

import (
	"encoding"
	"encoding/json"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"

	"tallygate/internal/suggest"
)

// How Go types are decoded from YAML. schema.go expresses the same rules as a JSON Schema.
//
//   - A struct is a mapping of its `yaml`-tagged fields. Keys that start with "x-" are ignored, to hold anchors.
//   - A pointer to a struct is nil if its key is absent. `true` and `{}` give the struct with its defaults.
//   - A slice of structs that embed Named is a mapping from names to entries, in the file's order. If the slice has
//     a `single` tag, a scalar is one entry with that tag's value as its name.
//   - A field tagged `yaml:",value"` receives the entry's value. One tagged `short` receives it if it is a scalar.
//   - Any other slice is a list, or a single item.

const maxVisits = 1_000_000

type entry struct{ key, value *yaml.Node }

func resolveAlias(node *yaml.Node) *yaml.Node {
	for node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	return node
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }

func (c Cursor) countVisit() bool {
	c.doc.visitCount++
	if c.doc.visitCount == maxVisits {
		Cursor{doc: c.doc, node: c.node}.Errorf("with its aliases expanded, the file has more than %d values", maxVisits)
	}
	return c.doc.visitCount < maxVisits
}

// listEntries returns a mapping's entries, including those that a merge key (<<) adds.
func (c Cursor) listEntries() []entry {
	var list []entry
	seen, merged := map[string]bool{}, nodeSet{}
	for queue := []*yaml.Node{c.node}; len(queue) > 0; queue = queue[1:] {
		node := resolveAlias(queue[0])
		if merged[node] {
			continue
		}
		merged[node] = true
		if node.Kind == yaml.SequenceNode && node != c.node {
			queue = append(queue, node.Content...)
			continue
		}
		if node.Kind != yaml.MappingNode {
			c.withNode(node).Errorf("expected keys with values, such as {name: value}")
			continue
		}
		for pair := range slices.Chunk(node.Content, 2) {
			switch key := resolveAlias(pair[0]); {
			case key.ShortTag() == "!!merge":
				queue = append(queue, pair[1])
			case !seen[key.Value]:
				seen[key.Value] = true
				list = append(list, entry{key, resolveAlias(pair[1])})
			case node == c.node:
				c.withNode(key).Errorf("duplicate key %s", key.Value)
			}
		}
	}
	return list
}

func (c Cursor) decodeInto(target any) {
	v := reflect.ValueOf(target).Elem()
	setDefaults(v)
	c.decodeValue(v, "")
}

func setDefaults(v reflect.Value) {
	if v.Kind() != reflect.Struct {
		return
	}
	for _, field := range reflect.VisibleFields(v.Type()) {
		if _, tagged := field.Tag.Lookup("yaml"); !tagged {
			continue
		}
		setDefaults(v.FieldByIndex(field.Index))
		if text, ok := field.Tag.Lookup("default"); ok {
			var doc yaml.Node
			_ = yaml.Unmarshal([]byte(text), &doc) // The tags are constants, which the tests decode.
			Cursor{doc: newDocument("", "", nil), node: doc.Content[0]}.decodeValue(v.FieldByIndex(field.Index), field.Tag)
		}
	}
}

// hasLocalTag reports whether the node starts with !, which YAML would silently remove from an expression.
func (c Cursor) hasLocalTag() bool {
	if strings.HasPrefix(c.node.Tag, "!!") && c.node.Style&yaml.TaggedStyle != 0 {
		return false
	}
	line := c.doc.getLine(c.node.Line)
	return c.node.Column >= 1 && c.node.Column <= len(line) && line[c.node.Column-1] == '!'
}

func (c Cursor) decodeValue(v reflect.Value, tag reflect.StructTag) {
	expression, isExpression := v.Addr().Interface().(*Expression)
	unmarshaler, isText := v.Addr().Interface().(encoding.TextUnmarshaler)
	switch {
	case !c.countVisit():
	case c.hasLocalTag():
		c.Errorf("a value that starts with ! needs quotes")
	case isExpression:
		expression.decodeYAML(c)
	case isNull(c.node):
	case v.Type() == reflect.TypeFor[Secret]():
		if text, ok := c.readScalar(); ok {
			v.SetString(string(c.doc.secrets.addField(c, Secret(text))))
		}
	case v.Type() == reflect.TypeFor[JSON]():
		v.Set(reflect.ValueOf(c.encodeJSONObject(0)))
	case isText:
		if text, ok := c.readScalar(); ok {
			if err := unmarshaler.UnmarshalText([]byte(text)); err != nil {
				c.Errorf("%v", err)
			}
		}
	case v.Kind() == reflect.Pointer:
		c.decodePointer(v, tag)
	case v.Kind() == reflect.Struct:
		c.decodeStruct(v)
	case v.Kind() == reflect.Slice && v.Type().Elem().Implements(reflect.TypeFor[namedEntry]()):
		c.decodeNamedEntries(v, tag)
	case v.Kind() == reflect.Slice:
		c.decodeList(v, tag)
	default:
		c.decodeScalar(v, tag)
	}
}

func (c Cursor) decodePointer(v reflect.Value, tag reflect.StructTag) {
	isSection := v.Type().Elem().Kind() == reflect.Struct && v.Type() != reflect.TypeFor[*Expression]()
	isSwitch := isSection && c.node.ShortTag() == "!!bool"
	if isSwitch && !strings.EqualFold(c.node.Value, "true") {
		return
	}
	v.Set(reflect.New(v.Type().Elem()))
	setDefaults(v.Elem())
	if !isSwitch {
		c.decodeValue(v.Elem(), tag)
	}
}

// structLayout is the YAML mapping that a struct's tags define.
type structLayout struct {
	keys   []string
	fields map[string]reflect.StructField
	// valueField is the field tagged `yaml:",value"`, and shortField the one tagged `short`.
	valueField, shortField *reflect.StructField
}

func getStructLayout(t reflect.Type) structLayout {
	layout := structLayout{fields: map[string]reflect.StructField{}}
	for _, field := range reflect.VisibleFields(t) {
		if _, short := field.Tag.Lookup("short"); short {
			layout.shortField = &field
		}
		switch key := field.Tag.Get("yaml"); key {
		case "", ",name":
		case ",value":
			layout.valueField = &field
		default:
			layout.fields[key], layout.keys = field, append(layout.keys, key)
		}
	}
	return layout
}

func (c Cursor) decodeStruct(v reflect.Value) {
	layout := getStructLayout(v.Type())
	if layout.shortField != nil && c.node.Kind == yaml.ScalarNode {
		layout.valueField = layout.shortField
	}
	if layout.valueField != nil {
		c.decodeValue(v.FieldByIndex(layout.valueField.Index), layout.valueField.Tag)
		return
	}
	if c.doc.decoding[c.node] {
		Cursor{doc: c.doc, node: c.node}.Errorf("this mapping contains itself through an alias")
		return
	}
	c.doc.decoding[c.node] = true
	defer delete(c.doc.decoding, c.node)
	for _, e := range c.listEntries() {
		key := e.key.Value
		if field, ok := layout.fields[key]; ok {
			c.newChild(key, e.value).decodeValue(v.FieldByIndex(field.Index), field.Tag)
		} else if strings.HasPrefix(key, "x-") {
			c.doc.ignored[e.key] = true
		} else {
			hint := suggest.FormatHint(key, layout.keys)
			if hint == "" && c.node.Style&yaml.FlowStyle != 0 && isNull(e.value) {
				hint = "; inside { }, a value with a comma needs quotes"
			} else if hint == "" {
				hint = "; the keys here are " + strings.Join(layout.keys, ", ")
			}
			c.withNode(e.key).Errorf("unknown key %s%s", key, hint)
		}
	}
}

func (c Cursor) decodeList(v reflect.Value, tag reflect.StructTag) {
	v.SetZero()
	items := []*yaml.Node{c.node}
	if c.node.Kind == yaml.SequenceNode {
		items = c.node.Content
	}
	for _, item := range items {
		if c.doc.visitCount >= maxVisits {
			return
		}
		if cursor := c.withNode(resolveAlias(item)); isNull(cursor.node) {
			cursor.Errorf("the list has an empty item")
		} else {
			v.Set(reflect.Append(v, reflect.Zero(v.Type().Elem())))
			cursor.decodeValue(v.Index(v.Len()-1), tag)
		}
	}
}

func (c Cursor) decodeNamedEntries(v reflect.Value, tag reflect.StructTag) {
	v.SetZero()
	entries := []entry{{&yaml.Node{Value: tag.Get("single")}, c.node}}
	if tag.Get("single") == "" || c.node.Kind != yaml.ScalarNode {
		entries = c.listEntries()
	}
	for _, e := range entries {
		if c.doc.visitCount >= maxVisits {
			return
		}
		cursor, item := c.newChild(e.key.Value, e.value), reflect.New(v.Type().Elem().Elem())
		if e.key.Value == "" {
			cursor.Errorf("the name is empty")
		}
		item.Elem().FieldByName("Name").SetString(e.key.Value)
		cursor.decodeInto(item.Interface())
		v.Set(reflect.Append(v, item))
	}
}

func (c Cursor) readScalar() (string, bool) {
	if c.node.Kind != yaml.ScalarNode {
		c.Errorf("expected a single value; one that starts with { or [ needs quotes")
	}
	return c.node.Value, c.node.Kind == yaml.ScalarNode
}

func (c Cursor) decodeScalar(v reflect.Value, tag reflect.StructTag) {
	text, ok := c.readScalar()
	switch {
	case !ok:
	case v.Kind() == reflect.Bool:
		var value bool
		if c.node.Decode(&value) != nil {
			c.Errorf("expected true or false, not %q", text)
		}
		v.SetBool(value)
	case v.CanInt():
		n, err := strconv.ParseInt(strings.ReplaceAll(text, "_", ""), 10, v.Type().Bits())
		if err != nil || n < 0 {
			c.Errorf("expected an integer, 0 or more, not %q", text)
		}
		v.SetInt(n)
	case tag.Get("enum") != "":
		allowed := strings.Split(tag.Get("enum"), ",")
		if !slices.Contains(allowed, strings.ToLower(text)) {
			c.Errorf("%q is not one of %s%s", text, strings.Join(allowed, ", "), suggest.FormatHint(text, allowed))
		}
		v.SetString(strings.ToLower(text))
	default:
		v.SetString(text)
	}
}

// JSON is a YAML mapping converted to a JSON object. Numbers keep their text, so no digit is lost.
type JSON map[string]json.RawMessage

var jsonNumberPattern = regexp.MustCompile(`^-?(0|[1-9]\d*)(\.\d+)?([eE][+-]?\d+)?$`)

const maxJSONDepth = 100

func (c Cursor) encodeJSONObject(depth int) JSON {
	object := JSON{}
	for _, e := range c.listEntries() {
		object[e.key.Value] = c.newChild(e.key.Value, e.value).encodeJSON(depth + 1)
	}
	return object
}

func (c Cursor) encodeJSON(depth int) json.RawMessage {
	var value any
	switch node := c.node; {
	case depth > maxJSONDepth:
		c.Errorf("the value is nested more than %d deep", maxJSONDepth)
		c.doc.visitCount = maxVisits
	case !c.countVisit() || isNull(node):
	case node.Kind == yaml.MappingNode:
		value = c.encodeJSONObject(depth)
	case node.Kind == yaml.SequenceNode:
		items := []json.RawMessage{}
		for _, item := range node.Content {
			items = append(items, c.withNode(resolveAlias(item)).encodeJSON(depth+1))
		}
		value = items
	case node.Style == 0 && jsonNumberPattern.MatchString(node.Value):
		value = json.Number(node.Value)
	case node.ShortTag() == "!!bool":
		value = node.Value[0] == 't' || node.Value[0] == 'T'
	default:
		value = node.Value
	}
	text, _ := json.Marshal(value) // Each part is valid JSON.
	return text
}
