package api

import (
	"cmp"
	"encoding/json"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"tallygate/internal/auth"
	"tallygate/internal/command"
	"tallygate/internal/decimal"
)

type jsonObject = map[string]any

// NewOpenAPIDocument returns the document that a console serves as /openapi.json, for encoding/json. Each operation's
// minimum role is in its x-role field.
func NewOpenAPIDocument() map[string]any {
	return buildOpenAPIDocument(listRoutes(nil, new(command.Service), new(AuthMiddleware)))
}

func buildOpenAPIDocument(routes []route) jsonObject {
	paths, schemas := map[string]jsonObject{}, componentSchemas{}
	for _, rt := range routes {
		method, path, _ := strings.Cut(rt.pattern, " ")
		if paths[path] == nil {
			paths[path] = jsonObject{}
		}
		paths[path][strings.ToLower(method)] = schemas.describeOperation(rt)
	}
	securitySchemes := jsonObject{"token": jsonObject{"type": "http", "scheme": "bearer"}}
	return jsonObject{
		"openapi": "3.0.3", "info": jsonObject{"title": "Tallygate", "version": "1"},
		"servers": []jsonObject{{"url": PathPrefix}}, "paths": paths, "security": []jsonObject{{"token": []string{}}, {}},
		"components": jsonObject{"schemas": schemas, "securitySchemes": securitySchemes},
	}
}

// componentSchemas collects the schemas of named structs, by component name.
type componentSchemas map[string]jsonObject

func (c componentSchemas) describeOperation(rt route) jsonObject {
	parameters := []jsonObject{}
	stringSchema := jsonObject{"type": "string"}
	if match := pathParameterPattern.FindStringSubmatch(rt.pattern); match != nil {
		parameters = append(parameters, jsonObject{"name": match[1], "in": "path", "required": true, "schema": stringSchema})
	}
	for _, name := range slices.Sorted(maps.Keys(rt.parameters)) {
		parameters = append(parameters,
			jsonObject{"name": name, "in": "query", "description": rt.parameters[name], "schema": stringSchema})
	}
	operation := jsonObject{"summary": rt.summary, "x-role": rt.minRole, "parameters": parameters, "responses": jsonObject{
		"200": jsonObject{"description": "Success", "content": c.describeContent(rt.responseType)},
		"default": jsonObject{
			"description": "400 invalid request, 401 unauthenticated, 403 forbidden, 404 not found, 409 conflict, " +
				"429 too many login attempts, 503 Kafka is unavailable or a breaker's state is unknown",
			"content": c.describeContent(reflect.TypeFor[Problem]()),
		},
	}}
	if rt.requestType != nil {
		operation["requestBody"] = jsonObject{"required": true, "content": c.describeContent(rt.requestType)}
	}
	if rt.minRole == auth.Anyone {
		operation["security"] = []jsonObject{}
	}
	return operation
}

func (c componentSchemas) describeContent(bodyType reflect.Type) jsonObject {
	if bodyType == reflect.TypeFor[io.Reader]() {
		return jsonObject{uploadContentType: jsonObject{"schema": jsonObject{"type": "string", "format": "binary"}}}
	}
	contentType := jsonContentType
	if body, isStreamed := reflect.TypeAssert[streamedBody](reflect.Zero(bodyType)); isStreamed {
		contentType, bodyType = body.describeContent()
	}
	return jsonObject{contentType: jsonObject{"schema": c.describeType(bodyType)}}
}

func (c componentSchemas) describeType(t reflect.Type) jsonObject {
	switch t {
	case reflect.TypeFor[time.Time]():
		return jsonObject{"type": "string", "format": "date-time"}
	case reflect.TypeFor[decimal.Number]():
		return jsonObject{"type": "string", "pattern": `^-?\d+(\.\d+)?$`, "description": "An exact decimal"}
	case reflect.TypeFor[json.RawMessage](), reflect.TypeFor[any]():
		return jsonObject{"nullable": true}
	}
	switch t.Kind() {
	case reflect.Pointer:
		return c.describeType(t.Elem())
	case reflect.String:
		return jsonObject{"type": "string"}
	case reflect.Bool:
		return jsonObject{"type": "boolean"}
	case reflect.Float64:
		return jsonObject{"type": "number"} // Only rates and ages are floats.
	case reflect.Slice:
		if t.Elem().Kind() == reflect.Uint8 {
			return jsonObject{"type": "string", "format": "byte", "nullable": true}
		}
		return jsonObject{"type": "array", "items": c.describeType(t.Elem()), "nullable": true}
	case reflect.Map:
		return jsonObject{"type": "object", "additionalProperties": c.describeType(t.Elem()), "nullable": true}
	case reflect.Struct:
		if t.Name() == "" || strings.Contains(t.Name(), "[") { // Anonymous and generic types are inlined.
			return c.describeStruct(t)
		}
		name := getComponentName(t)
		c[name] = c.describeStruct(t)
		return jsonObject{"$ref": "#/components/schemas/" + name}
	}
	return jsonObject{"type": "integer", "format": "int64"}
}

// describeStruct describes the fields that have a json tag. A field without tag options is required.
func (c componentSchemas) describeStruct(t reflect.Type) jsonObject {
	properties := jsonObject{}
	schema := jsonObject{"type": "object", "properties": properties}
	var required []string
	for _, field := range reflect.VisibleFields(t) {
		name, options, _ := strings.Cut(field.Tag.Get("json"), ",")
		if name == "" || name == "-" {
			continue
		}
		properties[name] = c.describeType(field.Type)
		if options == "" {
			required = append(required, name)
			schema["required"] = required
		}
	}
	return schema
}

// The OpenAPI component name of a type is its qualified Go name, except as overridden here. Generated clients depend on
// these names, so they must not change when a type or a package is renamed.
var (
	// componentPrefixes is keyed by package name.
	componentPrefixes = map[string]string{
		"api": "console", "caseindex": "cases", "command": "operations", "event": "cases", "query": "desk",
		"recordbatch": "batch", "yamlconfig": "yamltext",
	}
	// componentNames is keyed by qualified type name, and takes precedence.
	componentNames = map[string]string{
		"api.DeadLetterPage":            "console.Letters",
		"api.ExportedVersion":           "console.Exported",
		"auth.Principal":                "access.Person",
		"backtest.GateFailure":          "backtest.Failure",
		"backtest.GatePreview":          "backtest.GateTrial",
		"backtest.KeyPreview":           "backtest.TriedKey",
		"backtest.RowError":             "backtest.TriedError",
		"backtest.RulePreview":          "backtest.RuleTrial",
		"backtest.SideCounts":           "backtest.SideTrial",
		"caseindex.CaseView":            "cases.Current",
		"command.ActionRequest":         "desk.ActionRequest",
		"command.CaseChange":            "desk.CaseChange",
		"command.DiscardRequest":        "desk.DiscardRequest",
		"command.DiscardResult":         "desk.DiscardResult",
		"command.EndSilenceRequest":     "console.EndRequest",
		"command.ReceiverTestRequest":   "console.TestRequest",
		"command.ReceiverTestResult":    "desk.TestResult",
		"command.RedriveRequest":        "desk.RedriveRequest",
		"command.RedriveResult":         "desk.Redriven",
		"command.ResetRequest":          "desk.ResetRequest",
		"command.SilenceRequest":        "desk.SilenceRequest",
		"editor.BacktestProgress":       "editor.Slice",
		"editor.BacktestRequest":        "console.BacktestRequest",
		"editor.CheckRequest":           "console.CheckRequest",
		"editor.CheckResult":            "editor.Checked",
		"editor.Diagnostic":             "editor.Mistake",
		"editor.Preview":                "editor.Tried",
		"editor.PreviewRequest":         "console.TryRequest",
		"editor.PublishRequest":         "console.PublishRequest",
		"editor.PublishResult":          "editor.Outcome",
		"editor.RebaseRequest":          "console.RebaseRequest",
		"event.CaseRow":                 "cases.Row",
		"event.CaseSide":                "cases.Side",
		"fileimport.Result":             "ingest.Imported",
		"query.DeadLetterDetail":        "desk.ShownLetter",
		"query.Rollout":                 "operations.Rollout",
		"query.StageInput":              "operations.StageInput",
		"query.StatsRow":                "desk.Stat",
		"query.Suppressed":              "desk.HeldBack",
		"query.SuppressedCase":          "desk.HeldBackCase",
		"query.SuppressedNotifications": "desk.HeldBackNotices",
		"stages.DeadLetter":             "stages.Letter",
		"stages.DeadLetterInput":        "stages.Input",
		"trace.CurrentRow":              "trace.PresentRow",
		"trace.CurrentRows":             "trace.Present",
		"violation.RuleFailure":         "violation.Broken",
	}
)

func getComponentName(t reflect.Type) string {
	packageName, typeName, _ := strings.Cut(t.String(), ".")
	return cmp.Or(componentNames[t.String()], cmp.Or(componentPrefixes[packageName], packageName)+"."+typeName)
}
