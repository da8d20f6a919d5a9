package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestInitWritesValidTopologyAndNeverOverwrites(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, command := range []string{"init", "validate"} {
		exitCode, output := runCommand(t, command)
		require.Zero(t, exitCode, output)
	}
	text, err := os.ReadFile("topology.yaml")
	require.NoError(t, err)
	uncommented := regexp.MustCompile(`(?m)^#(\w|  )`).ReplaceAll(text, []byte("$1"))
	require.Contains(t, string(uncommented), "\ngate:\n  listen")
	require.NoError(t, os.WriteFile("topology.yaml", uncommented, 0o600))
	exitCode, output := runCommand(t, "validate")
	require.Zero(t, exitCode, output)

	exitCode, output = runCommand(t, "init")
	require.Equal(t, 2, exitCode)
	require.Contains(t, output, "topology.yaml exists")
	text, err = os.ReadFile("topology.yaml")
	require.NoError(t, err)
	require.Equal(t, uncommented, text)
}

func TestShellCompletionSuggestsValues(t *testing.T) {
	t.Chdir(writeFiles(t, "topology.yaml", twoRuleTopology,
		"other.yaml", "receivers: {oncall: {slack: '${URL}'}}\nteams: {billing: {}}"))
	const files, noFiles = ":0", ":4" // Cobra's ShellCompDirective values.
	for line, expected := range map[string]string{
		"run map ":                         "proxy ingest filter map match alert console " + noFiles,
		"stages pause ":                    "filter replay map reread match route group alert " + noFiles,
		"stages limit map ":                noFiles,
		"sources pause ":                   "pay ledger " + noFiles,
		"import --through now pay ":        files,
		"test a.yaml ":                     files,
		"breakers reset ":                  "booked other " + noFiles,
		"cases list --rule ":               "booked other " + noFiles,
		"cases list -o ":                   "text json " + noFiles,
		"cases list -f other.yaml --team ": "billing " + noFiles,
		"receivers test -f other.yaml ":    "oncall " + noFiles,
		"sources pause -f absent.yaml ":    noFiles,
	} {
		_, output := runCommand(t, strings.Split("__complete "+line, " ")...)
		suggestions, _, _ := strings.Cut(output, "\nCompletion ended")
		require.Equal(t, expected, strings.ReplaceAll(suggestions, "\n", " "), line)
	}
}
