//go:build real

package pipeline_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// The test runs the tutorial's code blocks in order, against MySQL with default settings. It replaces only addresses.
func TestTutorialCommandsProduceDocumentedOutput(t *testing.T) {
	t.Parallel()
	db := servers.StartMySQL(t, servers.MySQLOptions{Flags: []string{"--binlog-row-metadata=MINIMAL", "--gtid-mode=OFF"}})
	page, err := os.ReadFile(servers.ResolveRepositoryPath(t, "docs/tutorial.md"))
	require.NoError(t, err)
	directory, env := t.TempDir(), os.Environ()
	newCommand := func(args ...string) *exec.Cmd {
		cmd := servers.NewTallygateCommand(t, args...)
		cmd.Dir, cmd.Env = directory, env
		return cmd
	}
	expectedOutputs := map[string]string{
		"tallygate validate --live":             `is valid`,
		"tallygate cases list":                  `booked +A-2 +open +check +-495.00`,
		"tallygate trace A-2":                   `a case opens`,
		"tallygate cases list --state resolved": `A-2 +resolved`,
		"tallygate test":                        `must come`,
	}
	fileNames := []string{"topology.yaml", "test.yaml"}
	text := strings.ReplaceAll(string(page), "127.0.0.1:3306", db.GetAddress())
	for _, block := range regexp.MustCompile("(?ms)^```(sql|yaml|sh)\n(.*?)\n```$").FindAllStringSubmatch(text, -1) {
		switch block[1] {
		case "sql":
			db.RunSQL(t, block[2])
		case "yaml":
			require.NoError(t, os.WriteFile(filepath.Join(directory, fileNames[0]), []byte(block[2]), 0o600))
			fileNames = fileNames[1:]
		default:
			for line := range strings.SplitSeq(block[2], "\n") {
				words := strings.Fields(line)
				switch {
				case words[0] == "export":
					env = append(env, words[1])
				case line == "tallygate run":
					servers.StartProcess(t, line, newCommand("run", "--listen", servers.ReserveAddress(t))).WaitForLog(t,
						"joined stage=match")
				default:
					require.Contains(t, expectedOutputs, line)
					servers.WaitUntil(t, line+" to show "+expectedOutputs[line], func() bool {
						result := servers.RunCommand(t, newCommand(words[1:]...))
						require.Zero(t, result.ExitCode, result.Stderr)
						return regexp.MustCompile(expectedOutputs[line]).MatchString(result.Stdout + result.Stderr)
					})
					delete(expectedOutputs, line)
				}
			}
		}
	}
	require.Empty(t, expectedOutputs)
}
