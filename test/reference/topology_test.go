package reference_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/decimal"
)

const topologyIntroduction = `# Topology reference

A topology is one YAML file in UTF-8, or in UTF-16 with a byte order mark. 'tallygate validate' checks it without
network access or secrets, and reports the line and column of each error.

- An unknown key is an error. Keys that start with 'x-' are ignored, and can hold YAML anchors.
- A list with one item can be written as that item.
- A *duration* has the units 'ms', 's', 'm', 'h', 'd' and 'w': '90s', '90 s', '1h30m', '30d'. '3M' is ambiguous and rejected.
- A *secret* can contain '${NAME}'. Only the process that uses the field resolves it, so a worker needs only the
  variables of its roles. Quote it inside '{...}' or '[...]'. Its value appears in no log, error, metric or response.
- An *expression* is [CEL](expressions.md).
- Names can be in any script. Side names are identifiers in checks, so they take ASCII letters, digits and '_'.
- Paths are relative to the file.`

var scalarTypeNames = map[reflect.Type]string{
	reflect.TypeFor[config.Duration]():         "duration",
	reflect.TypeFor[config.OptionalDuration](): "duration",
	reflect.TypeFor[config.Expression]():       "expression",
	reflect.TypeFor[config.NamedExpression]():  "expression",
	reflect.TypeFor[config.Secret]():           "secret",
	reflect.TypeFor[config.Limit]():            "rate",
	reflect.TypeFor[config.TimeZone]():         "string",
	reflect.TypeFor[config.Column]():           "string",
	reflect.TypeFor[decimal.Number]():          "decimal",
}

type topologyWriter struct {
	t *testing.T
	// comments maps Struct.Field, or Struct.Field.Field in an anonymous struct, to the field's doc comment.
	comments map[string]string
	// sections lists the struct types in the order of their first use.
	sections []reflect.Type
}

func writeTopologyPage(t *testing.T, p *page) {
	p.writeBlock("%s", strings.ReplaceAll(topologyIntroduction, "'", "`"))
	w := topologyWriter{t, parseFieldComments(t), []reflect.Type{reflect.TypeFor[config.Topology]()}}
	for i := 0; i < len(w.sections); i++ { //nolint:intrange // listRows appends to sections.
		section := w.sections[i]
		p.writeBlock("## %s", section.Name())
		for _, field := range reflect.VisibleFields(section) {
			if _, isShort := field.Tag.Lookup("short"); isShort {
				p.writeBlock("A scalar is short for `{%s: VALUE}`.", field.Tag.Get("yaml"))
			}
		}
		p.writeTable([]string{"Key", "Type", "Default", "Description"}, w.listRows(section, section.Name(), ""))
	}
}

func (w *topologyWriter) listRows(structType reflect.Type, commentPrefix, keyPrefix string) (rows [][]string) {
	for field := range structType.Fields() {
		key, commentKey := field.Tag.Get("yaml"), commentPrefix+"."+field.Name
		switch {
		case field.Anonymous:
			rows = append(rows, w.listRows(field.Type, field.Name, keyPrefix)...)
		case key == "" || strings.HasPrefix(key, ","):
		case field.Type.Kind() == reflect.Struct && field.Type.Name() == "":
			rows = append(rows, w.listRows(field.Type, commentKey, key+".")...)
		default:
			description, isDocumented := strings.CutPrefix(w.comments[commentKey], field.Name+" ")
			require.True(w.t, isDocumented, "config.%s needs a doc comment that starts with its name", commentKey)
			description = capitalize(strings.TrimPrefix(strings.TrimPrefix(description, "is "), "are "))
			typeName, defaultValue := w.describeType(field.Type, field.Tag), formatCode(field.Tag.Get("default"))
			rows = append(rows, []string{formatCode(keyPrefix + key), typeName, defaultValue, description})
		}
	}
	return rows
}

func (w *topologyWriter) describeType(fieldType reflect.Type, tag reflect.StructTag) string {
	switch {
	case tag.Get("enum") != "":
		return formatCode(strings.Split(tag.Get("enum"), ",")...)
	case scalarTypeNames[fieldType] != "":
		return scalarTypeNames[fieldType]
	case fieldType.Kind() == reflect.Pointer:
		return w.describeType(fieldType.Elem(), tag)
	case fieldType.Kind() == reflect.Slice && fieldType.Elem().Kind() == reflect.Pointer:
		return "map of " + w.describeType(fieldType.Elem(), tag)
	case fieldType.Kind() == reflect.Slice:
		return "list of " + w.describeType(fieldType.Elem(), tag)
	case fieldType.Kind() == reflect.Struct:
		if !slices.Contains(w.sections, fieldType) {
			w.sections = append(w.sections, fieldType)
		}
		return "[" + fieldType.Name() + "](#" + strings.ToLower(fieldType.Name()) + ")"
	}
	return fieldType.Kind().String()
}

func parseFieldComments(t *testing.T) map[string]string {
	comments := map[string]string{}
	var collectComments func(prefix string, typeExpression ast.Expr)
	collectComments = func(prefix string, typeExpression ast.Expr) {
		if structType, isStruct := typeExpression.(*ast.StructType); isStruct {
			for _, field := range structType.Fields.List {
				for _, name := range field.Names {
					comments[prefix+"."+name.Name] = strings.TrimSpace(field.Doc.Text())
					collectComments(prefix+"."+name.Name, field.Type)
				}
			}
		}
	}
	paths, err := filepath.Glob("../../internal/config/*.go")
	require.NoError(t, err)
	for _, path := range paths {
		file, err := parser.ParseFile(token.NewFileSet(), path, nil, parser.ParseComments)
		require.NoError(t, err)
		for node := range ast.Preorder(file) {
			if spec, isType := node.(*ast.TypeSpec); isType {
				collectComments(spec.Name.Name, spec.Type)
			}
		}
	}
	return comments
}
