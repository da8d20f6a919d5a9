package servers

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/stretchr/testify/require"
)

var (
	findModuleRoot = sync.OnceValues(func() ([]byte, error) {
		return exec.Command("go", "list", "-m", "-f", "{{.Dir}}").Output()
	})
	buildBinary = sync.OnceValues(func() ([]byte, error) {
		dir, _ := findModuleRoot() // NewTallygateCommand has already checked the error.
		return exec.Command("make", "-C", strings.TrimSpace(string(dir)), "build").CombinedOutput()
	})
)

// ResolveRepositoryPath returns the absolute path of name, which is relative to the repository's root.
func ResolveRepositoryPath(t T, name string) string {
	t.Helper()
	dir, err := findModuleRoot()
	require.NoError(t, err, "finding the repository")
	return filepath.Join(strings.TrimSpace(string(dir)), name)
}

// NewTallygateCommand returns a command for bin/tallygate, which the first call builds.
// It runs in an empty directory, so that no default path refers to the repository.
// The caller may append to its Env or set its Stdin before starting it.
func NewTallygateCommand(t T, args ...string) *exec.Cmd {
	t.Helper()
	cmd := exec.Command(ResolveRepositoryPath(t, "bin/tallygate"), args...)
	output, err := buildBinary()
	require.NoError(t, err, "%s", output)
	cmd.Dir, cmd.Env = t.TempDir(), os.Environ()
	return cmd
}

// StartTallygate starts bin/tallygate in the background.
func StartTallygate(t T, args ...string) *Process {
	t.Helper()
	return StartProcess(t, "tallygate "+strings.Join(args, " "), NewTallygateCommand(t, args...))
}

// Result is the output and the exit code of a command.
type Result struct {
	Stdout, Stderr string
	ExitCode       int
}

// RunCommand runs cmd to completion, and fails t after DefaultTimeout. It accepts any exit code.
func RunCommand(t T, cmd *exec.Cmd) Result {
	t.Helper()
	var result Result
	RunInScope(t, func(t T) {
		var stdout bytes.Buffer
		cmd.Stdout = &stdout
		p := StartProcess(t, cmd.String(), cmd)
		code := p.Wait(t)
		result = Result{Stdout: stdout.String(), Stderr: p.ReadLog(), ExitCode: code}
	})
	return result
}

// DecodeJSONLines decodes one V from each line of text. A number in an `any` becomes
// a json.Number, never a float.
func DecodeJSONLines[V any](t T, text string) []V {
	t.Helper()
	var values []V
	for line := range strings.Lines(text) {
		decoder := json.NewDecoder(strings.NewReader(line))
		decoder.UseNumber()
		var value V
		require.NoError(t, decoder.Decode(&value), "decoding %q", line)
		values = append(values, value)
	}
	return values
}

// RunJSONCommand runs a Tallygate command with --output json and decodes its lines. Exit
// code 1, "found problems", is not a failure.
func RunJSONCommand[V any](t T, args ...string) []V {
	t.Helper()
	result := RunCommand(t, NewTallygateCommand(t, append([]string{"--output", "json"}, args...)...))
	require.Contains(t, []int{0, 1}, result.ExitCode, "tallygate %v: %s", args, result.Stderr)
	return DecodeJSONLines[V](t, result.Stdout)
}
