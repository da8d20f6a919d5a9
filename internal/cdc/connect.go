package cdc

import (
	"bytes"
	"regexp"

	"tallygate/internal/codec"
	"tallygate/internal/expr"
)

// routingKeyPrefix starts the fields that Debezium adds to a key when it routes several tables to one topic.
const routingKeyPrefix = "__dbz__"

var structSeparatorPattern = regexp.MustCompile(`,([^,={}]+)=`)

// unwrapPayload removes the schema that Kafka Connect's JSON converter wraps a key or value with.
func unwrapPayload(value codec.Value) codec.Value {
	if payload := value.Get("payload"); payload.Exists() && value.Get("schema").Exists() {
		return payload
	}
	return value
}

// parseStructKey parses Struct{id=1,region=eu}, which Kafka Connect's string converter writes, to an object of
// strings. The result is absent for any other key. The converter does not escape values, so image, if it exists, is
// used to distinguish a separator from a part of a value.
func parseStructKey(key []byte, image codec.Value) codec.Value {
	body, hasPrefix := bytes.CutPrefix(key, []byte("Struct{"))
	body, hasSuffix := bytes.CutSuffix(body, []byte("}"))
	name, rest, hasField := bytes.Cut(body, []byte("="))
	if !hasPrefix || !hasSuffix || !hasField || len(key) > expr.MaxKeyBytes {
		return codec.Value{}
	}
	builder := new(codec.Builder)
	object := builder.BeginContainer(nil, codec.Object)
	for len(name) > 0 {
		valueEnd, nextName, nextStart := len(rest), []byte(nil), len(rest)
		for _, match := range structSeparatorPattern.FindAllSubmatchIndex(rest, -1) {
			if candidate := rest[match[2]:match[3]]; isStructSeparator(image, name, rest[:match[1]], candidate) {
				valueEnd, nextName, nextStart = match[0], candidate, match[1]
				break
			}
		}
		builder.AddScalar(name, codec.String, rest[:valueEnd])
		name, rest = nextName, rest[nextStart:]
	}
	builder.EndContainer(object)
	return object
}

// isStructSeparator reports whether text, which starts with the value of column, ends with the next field's name.
func isStructSeparator(image codec.Value, column, text, nextName []byte) bool {
	isColumn := image.Get(string(nextName)).Exists() || bytes.HasPrefix(nextName, []byte(routingKeyPrefix))
	return !image.Exists() || isColumn && !bytes.HasPrefix(image.Get(string(column)).Bytes(), text)
}
