// Package config parses and validates topology.yaml. It applies defaults and compiles every expression. The result is
// immutable; package plan compiles it into runtime types.
//
// The struct tags define the file format: `yaml` names a key, `default` gives its default and `enum` its allowed
// values. decode.go describes the other tags.
package config

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const MaxFileBytes = 8 << 20

// Topology is a validated topology file. It is immutable and safe to share.
type Topology struct {
	// Kafka is the cluster. Without it, Tallygate runs an embedded broker in its state directory, for evaluation.
	Kafka *Kafka `yaml:"kafka"`
	// Console configures the HTTP listener and its accounts. It is never published, and a change needs a restart.
	Console Console `yaml:"console"`
	// Receivers are the destinations of notifications. Each has exactly one kind, from `webhook` to `email`.
	Receivers []*Receiver `yaml:"receivers"`
	// Teams are the owners of rules and gate topics. Without any, every notification goes to every receiver.
	Teams []*Team `yaml:"teams"`
	// Heartbeat configures a periodic request to an external monitor, which stops when the pipeline does.
	Heartbeat *Heartbeat `yaml:"heartbeat"`
	// Gate configures the Kafka proxy. Only `topics` changes without a restart.
	Gate *Gate `yaml:"gate"`
	// Databases are the MySQL or MariaDB servers.
	Databases []*Database `yaml:"databases"`
	// Lookups are the SQL queries that a side's `key` and `map` can call.
	Lookups []*Lookup `yaml:"lookups"`
	// Sources are the inputs. Each is a `table`, a `topic` or a `file`.
	Sources []*Source `yaml:"sources"`
	// Rules are the reconciliation rules.
	Rules []*Rule `yaml:"rules"`
	// Stages configures partition counts and retries.
	Stages Stages `yaml:"stages"`

	// File is the path of the topology file. Relative paths in the topology are resolved against its directory.
	File string

	root Cursor
}

// Load reads and parses a topology file. If its content is invalid, the error is a Diagnostics.
func Load(file string) (*Topology, error) {
	text, err := ReadText(file)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w; name a topology with -f, or write one with `tallygate init`", err)
	}
	if err != nil {
		return nil, err
	}
	return Parse(file, text)
}

// ReadText reads a YAML file as editors save it: UTF-8, or UTF-16 with a byte order mark.
func ReadText(file string) ([]byte, error) {
	f, err := os.Open(file)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	text, err := io.ReadAll(io.LimitReader(transform.NewReader(f, unicode.BOMOverride(transform.Nop)), MaxFileBytes+1))
	if len(text) > MaxFileBytes {
		return nil, fmt.Errorf("%s is larger than %d MiB", file, MaxFileBytes>>20)
	}
	return text, err
}

// Parse is Load for text in memory. file is used in diagnostics and to resolve relative paths.
func Parse(file string, text []byte) (*Topology, error) { return parseTopology(file, text, nil) }

func parseTopology(file string, text []byte, localSecrets map[string]Secret) (*Topology, error) {
	t := &Topology{File: file}
	root, err := decodeDocument(file, text, t, localSecrets)
	if err != nil {
		return nil, err
	}
	t.root = root
	t.Kafka.validate(root.Descend("kafka"))
	t.validateConsole(root.Descend("console"))
	t.validateTeams(root)
	t.validateGate(root.Descend("gate"))
	t.validateDatabases(root)
	t.validateSources(root.Descend("sources"))
	t.validateRules(root.Descend("rules"))
	t.Stages.validate(root.Descend("stages"))
	if err := root.Err(); err != nil {
		return nil, err
	}
	return t, nil
}

// Decode reads YAML text into the tagged struct target. The returned Cursor reports errors of further validation.
func Decode(file string, text []byte, target any) (Cursor, error) {
	return decodeDocument(file, text, target, nil)
}

func decodeDocument(file string, text []byte, target any, localSecrets map[string]Secret) (Cursor, error) {
	doc := newDocument(file, string(text), localSecrets)
	if err := doc.validateEncoding(); err != nil {
		return Cursor{}, err
	}
	var documents []*yaml.Node
	for stream := yaml.NewDecoder(strings.NewReader(doc.text)); ; {
		var node yaml.Node
		err := stream.Decode(&node)
		if errors.Is(err, io.EOF) {
			break
		}
		if err != nil {
			return Cursor{}, doc.explainSyntaxError(err)
		}
		documents = append(documents, slices.DeleteFunc(node.Content, isNull)...)
	}
	if len(documents) == 0 {
		return Cursor{}, Diagnostics{{File: file, Line: 1, Column: 1, Message: "the file is empty"}}
	}
	root := Cursor{doc: doc, node: documents[0]}
	if len(documents) > 1 {
		root.withNode(documents[1]).Errorf("the file holds a second YAML document; remove the --- above")
	}
	root.decodeInto(target)
	return root, root.Err()
}

// Named is embedded in each entry of a mapping from names to entries.
type Named struct {
	Name string `yaml:",name"`
}

func (n Named) getName() string { return n.Name }

type namedEntry interface{ getName() string }

// Find returns the entry with that name, or nil.
func Find[T namedEntry](entries []T, name string) (found T) {
	if i := slices.IndexFunc(entries, func(e T) bool { return e.getName() == name }); i >= 0 {
		return entries[i]
	}
	return found
}

func ListNames[T namedEntry](entries []T) []string {
	names := make([]string, len(entries))
	for i, e := range entries {
		names[i] = e.getName()
	}
	return names
}
