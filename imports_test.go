package main

import (
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// layers lists the packages from the top down. A package may import only from its own layer and lower ones. An entry
// includes its subpackages, unless they are listed themselves.
var layers = [][]string{
	{"internal/cli"},
	{"internal/demo", "internal/server"},
	{"internal/api", "internal/console"},
	{
		"internal/backtest", "internal/command", "internal/controller", "internal/editor", "internal/filecheck",
		"internal/query", "internal/ruletest", "internal/status", "internal/trace",
	},
	{"stages/dryrun", "stages/registry"},
	roles,
	{"stages/deadletter", "stages/frame", "stages/migration", "stages/watermark"},
	{"internal/cdc", "internal/database", "internal/fileformat", "internal/plan", "internal/sourcestate"},
	{"internal/change", "internal/event", "internal/metadata", "internal/redact", "internal/violation"},
	{"internal/config"},
	// The generic runner is below the configuration and the plan.
	{"stages", "stages/checkpoint"},
	{"internal/topics"},
	{
		"state", "internal/apierror", "internal/auth", "internal/codec", "internal/decimal", "internal/expr",
		"internal/kafka", "internal/yamlconfig",
	},
	{"internal/bufferpool", "internal/logging", "internal/retry", "internal/suggest", "internal/varint"},
}

// roles communicate only through Kafka, so none may import another.
var roles = []string{"proxy", "ingest", "stages/filter", "stages/mapper", "stages/match", "stages/alert"}

// allowedImporters maps a library to the packages of the binary that may import it.
var allowedImporters = map[string][]string{
	"cel.dev/cel-go/cel":                 {"internal/expr"},
	"github.com/IBM/sarama":              {},
	"github.com/cockroachdb/pebble":      {"state"},
	"github.com/go-mysql-org/go-mysql":   {"ingest/mysql", "internal/database/mysql"},
	"github.com/segmentio/kafka-go":      {"internal/kafka"},
	"github.com/spf13/cobra":             {"internal/cli"},
	"github.com/stretchr/testify":        {},
	"github.com/twmb/franz-go/pkg/kfake": {"internal/kafka/embedded"},
	"github.com/twmb/franz-go/pkg/kgo":   {"internal/kafka/embedded"},
	"github.com/twmb/franz-go/pkg/kmsg":  {"internal/kafka", "proxy"},
	"github.com/wneessen/go-mail":        {"stages/alert/receiver"},
}

func isWithin(path, parent string) bool { return strings.HasPrefix(path+"/", parent+"/") }

// findLayer returns the longest entry of layers that contains path, and the index of its layer.
func findLayer(t *testing.T, path string) (entry string, layerIndex int) {
	for i, layer := range layers {
		for _, candidate := range layer {
			if isWithin(path, candidate) && len(candidate) > len(entry) {
				entry, layerIndex = candidate, i
			}
		}
	}
	require.NotEmpty(t, entry, "package %s is missing from layers", path)
	return entry, layerIndex
}

func TestImportsRespectLayers(t *testing.T) {
	t.Parallel()
	output, err := exec.Command("go", "list", "-deps", "-f", `{{.ImportPath}} {{join .Imports " "}}`, ".").Output()
	require.NoError(t, err)
	require.Contains(t, string(output), "\ntallygate/proxy ")
	for line := range strings.Lines(string(output)) {
		paths := strings.Fields(line)
		if importer, isLocal := strings.CutPrefix(paths[0], "tallygate/"); isLocal {
			for _, importPath := range paths[1:] {
				checkImport(t, importer, importPath)
			}
		}
	}
}

func checkImport(t *testing.T, importer, importPath string) {
	importerEntry, importerLayer := findLayer(t, importer)
	if imported, isLocal := strings.CutPrefix(importPath, "tallygate/"); isLocal {
		importedEntry, importedLayer := findLayer(t, imported)
		if importedLayer < importerLayer {
			t.Errorf("%s imports %s, which is in a higher layer", importer, imported)
		}
		if importedLayer == importerLayer && importedEntry != importerEntry && slices.Contains(roles, importerEntry) {
			t.Errorf("%s imports %s, which is another role", importer, imported)
		}
	}
	for library, allowed := range allowedImporters {
		isAllowed := slices.ContainsFunc(allowed, func(parent string) bool { return isWithin(importer, parent) })
		if isWithin(importPath, library) && !isAllowed {
			t.Errorf("%s imports %s, which is allowed only in %v", importer, importPath, allowed)
		}
	}
}
