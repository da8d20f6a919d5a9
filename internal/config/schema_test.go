package config

import (
	"bytes"
	"encoding/json"
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v4"
)

// newValidator returns a function that validates a text with the JSON Schema and with the decoder.
func newValidator(t *testing.T) func(text []byte) (bySchema, byParser error) {
	asJSON := func(v any) any {
		text, err := json.Marshal(v)
		require.NoError(t, err)
		v, err = jsonschema.UnmarshalJSON(bytes.NewReader(text))
		require.NoError(t, err)
		return v
	}
	compiler := jsonschema.NewCompiler()
	require.NoError(t, compiler.AddResource("topology.json", asJSON(GenerateSchema())))
	compiled, err := compiler.Compile("topology.json")
	require.NoError(t, err)
	return func(text []byte) (error, error) {
		var value any
		require.NoError(t, yaml.Unmarshal(text, &value), "%s", text)
		_, err := Decode("t.yaml", text, new(Topology))
		return compiled.Validate(asJSON(value)), err
	}
}

func TestSchemaAndParserAgreeOnEveryExampleAndEachMisspelledKey(t *testing.T) {
	validateText := newValidator(t)
	files, err := filepath.Glob("../../examples/*/topology.yaml")
	require.NoError(t, err)
	rejectedCount := 0
	for _, file := range append(files, "../../topology.yaml", "../cli/starter.yaml") {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		bySchema, byParser := validateText(text)
		require.NoError(t, bySchema, file)
		require.NoError(t, byParser, file)
		for _, key := range regexp.MustCompile(`\w: |\w:\n`).FindAllIndex(text, -1) {
			misspelled := bytes.Join([][]byte{text[:key[0]], text[key[0]:]}, []byte("q"))
			bySchema, byParser = validateText(misspelled)
			require.Equal(t, byParser == nil, bySchema == nil, "%s\nparser: %v\nschema: %v", misspelled, byParser, bySchema)
			if bySchema != nil {
				rejectedCount++
			}
		}
	}
	require.Greater(t, rejectedCount, 100)
}

func TestSchemaAndParserAgreeOnEachForm(t *testing.T) {
	validateText := newValidator(t)
	for text, valid := range map[string]bool{
		`{kafka: {brokers: "a:1", tls: true, sasl: {mechanism: SCRAM-SHA-256}}}`:       true,
		`{x-shared: &s {grace: 1d}, rules: {r: {<<: *s, x-note: 1, shadow: yes}}}`:     true,
		`{receivers: {a: {slack: "${URL}", limit: 5/s}, b: {alertmanager: http://a}}}`: true,
		`{gate: {topics: {t: {fields: {a: int, b: {items: {fields: {c: bool}}}}}}}}`:   true,
		`{rules: {r: {check: {a: x, b: y}, breaker: {cases: 3, amount: 0.5}}}}`:        true,
		`{rules: {r: {sides: {s: {key: [row.a, row.b]}}, trigger: s}}, console: }`:     true,
		`{stages: {map: {partitions: "1_000", retries: 1s}}}`:                          true,
		`{stages: {map: {partitions: -1}}}`:                                            false,
		`{stages: {map: {partitions: many}}}`:                                          false,
		`{kafka: {sasl: {mechanism: md5}}}`:                                            false,
		`{kafka: {prefix: [a]}}`:                                                       false,
		`{gate: {topics: {t: {fields: {a: integer}}}}}`:                                false,
		`{gate: {topics: {t: {fields: {b: {items: {feilds: {}}}}}}}}`:                  false,
		`{receivers: {a: {alertmanager: [http://a]}}}`:                                 false,
		`{rules: {r: {shadow: maybe}}}`:                                                false,
		`{rules: [r]}`:                                                                 false,
	} {
		bySchema, byParser := validateText([]byte(text))
		require.Equal(t, valid, bySchema == nil, "%s: %v", text, bySchema)
		require.Equal(t, valid, byParser == nil, "%s: %v", text, byParser)
	}
}
