package cli

import (
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/command"
)

func TestInvalidArgumentsFailBeforeTopologyIsLoaded(t *testing.T) {
	missingPath := filepath.Join(t.TempDir(), "missing.yaml")
	for commandLine, expectedError := range map[string]string{
		"status -o yaml":                        `--output is "yaml"; expected text or json`,
		"status --server console":               "--server must be an HTTP or HTTPS URL",
		"cases lst":                             `unknown command "lst"`,
		"cases ack a@latest":                    `the revision in "a@latest" is not an integer`,
		"cases accept a":                        `required flag(s) "reason" not set`,
		"dead-letters list --stage mop":         `there is no stage "mop"`,
		"dead-letters redrive":                  "redrive requires IDs, --rule",
		"dead-letters redrive --stage mop":      `there is no stage "mop"`,
		"dead-letters discard --reason test":    "discard requires IDs, --rule",
		"dead-letters discard --all":            "--reason is required",
		"import psp day.csv --through tomorrow": `--through "tomorrow" is not a time`,
		"replay --apply --stage map":            "accepts neither --to nor --stage",
		"replay --rate -1":                      "--rate is -1",
		"run mapper":                            `there is no role "mapper"`,
		"run --state-mib 1":                     "--state-mib is 1",
		"silences add rule=a rule=b":            `invalid matcher "rule=b"`,
		"sources limit pay many":                `the limit is "many"`,
		"stages pause mop":                      `there is no stage "mop"`,
		"violations redrive":                    "redrive requires --topic",
	} {
		var stdout, stderr strings.Builder
		exitCode := Run(t.Context(), append(strings.Fields(commandLine), "-f", missingPath), nil, &stdout, &stderr)
		require.Equal(t, 2, exitCode, commandLine)
		require.Contains(t, stderr.String(), expectedError, commandLine)
		require.Empty(t, stdout.String(), commandLine)
	}
}

func TestParseCaseArguments(t *testing.T) {
	var request command.ActionRequest
	require.NoError(t, parseCaseArguments(&request, []string{"a", "b@0", "c@17"}))
	require.Equal(t, command.ActionRequest{CaseIDs: []string{"a"}, Revisions: map[string]int64{"b": 0, "c": 17}}, request)
}

func TestSanitizeValue(t *testing.T) {
	require.Equal(t, "a [2Jb c", sanitizeValue("a\x1b[2Jb\nc"))
	require.Equal(t, "2024-01-31T16:00:00Z", sanitizeValue(time.Date(2024, 2, 1, 0, 0, 0, 0, time.FixedZone("", 8*3600))))
}
