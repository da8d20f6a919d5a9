package reference_test

import (
	"encoding/json"
	"maps"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/api"
)

type schema struct {
	Reference  string `json:"$ref"`
	Properties map[string]schema
	Items      *schema
}

type body struct {
	Content map[string]struct{ Schema schema }
}

type openAPIDocument struct {
	Paths map[string]map[string]struct {
		Summary, Description string
		Role                 string `json:"x-role"`
		Parameters           []struct{ Name, In, Description string }
		RequestBody          body
		Responses            map[string]body
	}
	Components struct{ Schemas map[string]schema }
}

func writeAPIPage(t *testing.T, p *page) {
	encoded, err := json.Marshal(api.NewOpenAPIDocument())
	require.NoError(t, err)
	var document openAPIDocument
	require.NoError(t, json.Unmarshal(encoded, &document))

	p.writeBlock("# API reference")
	p.writeBlock("Paths are relative to `%[1]s`, and `%[1]s/openapi.json` has the full schemas. "+
		"[API conventions](api-conventions.md)\ncovers errors, streams and the meaning of the fields.", api.PathPrefix)
	for _, operationPath := range slices.Sorted(maps.Keys(document.Paths)) {
		for _, method := range slices.Sorted(maps.Keys(document.Paths[operationPath])) {
			operation := document.Paths[operationPath][method]
			p.writeBlock("## %s %s", strings.ToUpper(method), operationPath)
			p.writeBlock("%s", strings.TrimSpace(strings.TrimSuffix(operation.Summary, ".")+". "+operation.Description))
			items := []string{"- Minimum role: " + operation.Role}
			for _, parameter := range operation.Parameters {
				if parameter.In == "query" {
					items = append(items, "- Parameter "+formatCode(parameter.Name)+": "+parameter.Description)
				}
			}
			items = append(items, document.describeBody("Request", operation.RequestBody)...)
			items = append(items, document.describeBody("Response", operation.Responses["200"])...)
			p.writeBlock("%s", strings.Join(items, "\n"))
		}
	}
}

// describeBody returns one list item for each content type of b.
func (d *openAPIDocument) describeBody(label string, b body) (items []string) {
	for contentType, content := range b.Content {
		fields := d.getProperties(content.Schema)
		description := formatCode(slices.Sorted(maps.Keys(fields))...)
		switch {
		case fields["items"].Items != nil && len(fields) == 1:
			description = "`items` with " + formatCode(slices.Sorted(maps.Keys(d.getProperties(*fields["items"].Items)))...)
		case contentType == "application/x-ndjson":
			description = "a stream with " + formatCode(slices.Sorted(maps.Keys(d.getProperties(fields["item"])))...)
		case contentType != "application/json":
			description = formatCode(contentType)
		case len(fields) == 0:
			description = "an object"
		}
		items = append(items, "- "+label+": "+strings.TrimSuffix(description, " with "))
	}
	return items
}

func (d *openAPIDocument) getProperties(s schema) map[string]schema {
	if s.Reference != "" {
		return d.Components.Schemas[path.Base(s.Reference)].Properties
	}
	return s.Properties
}
