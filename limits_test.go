package main

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// formatTopology returns a topology with one rule. sideSettings are added to the rule's only side.
func formatTopology(sideSettings, check string) string {
	const format = "sources: {a: {topic: a, id: row.id}}\nrules:\n  r:\n    sides: {a: {key: row.k, %s}}\n    check: %s\n"
	return fmt.Sprintf(format, sideSettings, check)
}

// padRight appends the single byte padding to text until it has sizeBytes bytes.
func padRight(text, padding string, sizeBytes int) string {
	return text + strings.Repeat(padding, sizeBytes-len(text))
}

// generator returns the content of a file in which the limited quantity is n.
type generator func(n int) string

// generateRepeated substitutes n copies of text into format.
func generateRepeated(format, text string) generator {
	return func(n int) string { return fmt.Sprintf(format, strings.Repeat(text, n)) }
}

// Each documented limit accepts an input at the limit, and rejects one at limit+1.
func TestInputLimitsAreExact(t *testing.T) {
	t.Parallel()
	const defaultCheck, defaultRow = "count(a) == 1", `{"id": 1, "k": "A"}`
	defaultTopology := formatTopology("", defaultCheck)
	generateSetting := func(format string) generator {
		return func(n int) string { return defaultTopology + fmt.Sprintf(format, n) }
	}
	for _, test := range []struct {
		expectedError string
		limit         int
		// A nil generator stands for defaultTopology or defaultRow.
		topology, rows generator
	}{
		{"larger than 8 MiB", 8 << 20, func(n int) string { return padRight(defaultTopology, "#", n) }, nil},
		{"from 1 to 32 sides", 32, func(n int) string {
			sides := ""
			for i := range n {
				sides += fmt.Sprintf("s%d: {source: a, key: row.k},", i)
			}
			return "sources: {a: {topic: a}}\nrules: {r: {check: 'true', sides: {" + sides + "}}}"
		}, nil},
		{"from 1 to 1024", 1024, generateSetting("stages: {alert: {partitions: %d}}"), nil},
		{"at most 24h", 86_400, generateSetting("stages: {map: {retries: %ds}}"), nil},
		{"go up to 50 years", 50 * 365, generateSetting("    retain: %dd"), nil},
		{"there can be at most 16", 16, generateRepeated(defaultTopology+"stages: {map: {retries: [%s]}}", "1s,"), nil},
		{"limit 20000", 20_000, func(n int) string { return formatTopology("", padRight("true ||", " ", n-4)+"true") }, nil},
		{"more than 1000000 steps", 999, func(n int) string {
			const filter = `filter: "lists.range(%d).all(i, lists.range(1000).all(j, j >= 0))"`
			return formatTopology(fmt.Sprintf(filter, n), defaultCheck)
		}, nil},
		{"more than 1000 digits", 1000, func(int) string { return formatTopology("", "sum(a.v) > 0") },
			generateRepeated(`{"id": 1, "k": "A", "v": %s}`, "9")},
		{"the limit is 4194304", 4, func(n int) string {
			return formatTopology("map: {w: row.v"+strings.Repeat(" + row.v", n-1)+"}", "a[0].w != ''")
		}, func(int) string { return `{"id": 1, "k": "A", "v": "` + strings.Repeat("v", 1_040_000) + `"}` }},
		{"key: the value is longer than 4096", 4096, nil, generateRepeated(`{"id": 1, "k": "%s"}`, "k")},
		{"id: the value is longer than 4096", 4096, nil, generateRepeated(`{"id": "%s", "k": "A"}`, "i")},
		{"line 1: the row is longer", 1<<20 - 1, nil, func(n int) string { return padRight(defaultRow, " ", n) + "\n" }},
		{"line 2: the row is longer", 1<<20 - 1, nil, func(n int) string { return "id,k\n" + padRight("1,A", " ", n) + "\n" }},
		{"the header has no column id, k", 100, nil,
			func(n int) string { return strings.Repeat("title\n", n-1) + "id,k\n1,A\n" }},
	} {
		t.Run(test.expectedError, func(t *testing.T) {
			t.Parallel()
			runCheck := func(n int) (int, string) {
				topology, rows := defaultTopology, defaultRow
				if test.topology != nil {
					topology = test.topology(n)
				}
				if test.rows != nil {
					rows = test.rows(n)
				}
				directory := writeFiles(t, "topology.yaml", topology, "rows", rows)
				return runCommand(t, "check", "a="+filepath.Join(directory, "rows"),
					"-f", filepath.Join(directory, "topology.yaml"), "--data", directory)
			}
			exitCode, output := runCheck(test.limit)
			require.Zero(t, exitCode, "%.500s", output)
			exitCode, output = runCheck(test.limit + 1)
			require.Equal(t, 2, exitCode, "%.500s", output)
			require.Contains(t, output, test.expectedError)
		})
	}
}

func TestImportRejectsThroughMoreThanTwoDaysAhead(t *testing.T) {
	t.Chdir(writeFiles(t, "topology.yaml", "sources: {psp: {file: jsonl}}", "rows", `{"k": "A"}`))
	for _, test := range []struct {
		offset   time.Duration
		expected string
	}{{49 * time.Hour, "more than two days ahead"}, {47 * time.Hour, "rows imported"}} {
		_, output := runCommand(t, "import", "psp", "rows", "--through", time.Now().Add(test.offset).Format(time.RFC3339))
		require.Contains(t, output, test.expected)
	}
}
