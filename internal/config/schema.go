package config

import (
	"encoding"
	"reflect"
	"regexp"
	"strings"

	"go.yaml.in/yaml/v4"
)

type schema = map[string]any

// GenerateSchema returns a JSON Schema of the topology file, derived from the struct tags. It covers keys, types,
// allowed values and defaults, but not references or expressions.
func GenerateSchema() map[string]any {
	defined := definitions{}
	root := defined.describeMapping(reflect.TypeFor[Topology]())
	root["$schema"] = "http://json-schema.org/draft-07/schema#"
	root["title"], root["definitions"] = "Tallygate topology", defined
	return root
}

// definitions has the schema of each named struct, so that a struct can be recursive.
type definitions map[string]schema

// newScalarSchema accepts any scalar, since the decoder uses its text and treats null as absent.
func newScalarSchema() schema { return schema{"type": []string{"string", "number", "boolean", "null"}} }

func newUnionSchema(choices ...schema) schema { return schema{"anyOf": choices} }

func newListOrItemSchema(item schema) schema {
	return newUnionSchema(item, schema{"type": "array", "items": item})
}

// describeType has a case for each case of Cursor.decodeValue.
func (d definitions) describeType(t reflect.Type, tag reflect.StructTag) schema {
	switch {
	case t == reflect.TypeFor[Expression]():
		return newListOrItemSchema(newScalarSchema())
	case reflect.PointerTo(t).Implements(reflect.TypeFor[encoding.TextUnmarshaler]()):
		return newScalarSchema()
	case t.Kind() == reflect.Pointer && t.Elem().Kind() == reflect.Struct:
		return newUnionSchema(d.describeType(t.Elem(), tag), schema{"type": "boolean"})
	case t.Kind() == reflect.Pointer:
		return d.describeType(t.Elem(), tag)
	case t.Kind() == reflect.Struct:
		return d.describeStruct(t)
	case t.Kind() == reflect.Slice && t.Elem().Implements(reflect.TypeFor[namedEntry]()):
		entries := schema{"type": []string{"object", "null"}, "additionalProperties": d.describeType(t.Elem().Elem(), "")}
		if tag.Get("single") != "" {
			return newUnionSchema(entries, newScalarSchema())
		}
		return entries
	case t.Kind() == reflect.Slice:
		return newListOrItemSchema(d.describeType(t.Elem(), tag))
	case t.Kind() == reflect.Bool:
		words := newCaseInsensitiveSchema("yes", "no", "on", "off", "y", "n")
		return newUnionSchema(schema{"type": []string{"boolean", "null"}}, words)
	case reflect.Zero(t).CanInt():
		return schema{"type": []string{"integer", "string", "null"}, "minimum": 0, "pattern": "^[0-9_]+$"}
	case tag.Get("enum") != "":
		allowed := strings.Split(tag.Get("enum"), ",")
		return newUnionSchema(schema{"enum": allowed}, newCaseInsensitiveSchema(allowed...))
	}
	return newScalarSchema()
}

var letterPattern = regexp.MustCompile(`[a-z]`)

// newCaseInsensitiveSchema lists both cases of each letter, because JSON Schema patterns have no flags.
func newCaseInsensitiveSchema(words ...string) schema {
	addUpperCase := func(letter string) string { return "[" + letter + strings.ToUpper(letter) + "]" }
	pattern := letterPattern.ReplaceAllStringFunc(strings.Join(words, "|"), addUpperCase)
	return schema{"type": []string{"string", "null"}, "pattern": "^(" + pattern + ")$"}
}

func (d definitions) describeStruct(t reflect.Type) schema {
	s := getStructLayout(t)
	if s.valueField != nil {
		return d.describeType(s.valueField.Type, s.valueField.Tag)
	}
	if t.Name() == "" {
		return d.describeMapping(t)
	}
	if _, isDefined := d[t.Name()]; !isDefined {
		d[t.Name()] = nil
		described := d.describeMapping(t)
		if s.shortField != nil {
			itemType := s.shortField.Type
			if itemType.Kind() == reflect.Slice {
				itemType = itemType.Elem()
			}
			described = newUnionSchema(described, d.describeType(itemType, s.shortField.Tag))
		}
		d[t.Name()] = described
	}
	return schema{"$ref": "#/definitions/" + t.Name()}
}

func (d definitions) describeMapping(t reflect.Type) schema {
	properties := map[string]schema{}
	for key, field := range getStructLayout(t).fields {
		properties[key] = d.describeType(field.Type, field.Tag)
		if text, ok := field.Tag.Lookup("default"); ok {
			var value any
			_ = yaml.Unmarshal([]byte(text), &value) // The tags are constants, which the tests decode.
			properties[key]["default"] = value
		}
	}
	return schema{
		"type": []string{"object", "null"}, "properties": properties,
		"patternProperties": schema{"^x-": true}, "additionalProperties": false,
	}
}
