package cli

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/internal/config"
	"tallygate/internal/ruletest"
)

func (a *app) newTestCommand() *cobra.Command {
	cmd := newCommand("test [FILE|DIR...]", "Run rule tests: timelines of changes with expected verdicts",
		func(paths []string) error {
			if len(paths) == 0 {
				paths = []string{filepath.Dir(a.topologyPath)}
			}
			testPaths, err := findTestFiles(paths)
			if err != nil {
				return err
			}
			runner := testRunner{app: a, untestedRules: map[string][]string{}}
			for _, path := range testPaths {
				if err := runner.runFile(path); err != nil {
					return err
				}
			}
			return runner.printSummary()
		})
	cmd.Long = `Run rule tests: timelines of changes with expected verdicts. They run in simulated time, and require no server.
The exit code is 1 if a test fails.

A directory is searched recursively for files named *test.yaml or *test.yml. The default is the directory of
the topology file. A test file that names no topology uses the one given with -f or, without that flag, the
topology.yaml in its own directory.`
	cmd.Example = formatExamples("test", "test examples/net-settlement")
	return cmd
}

func findTestFiles(roots []string) (paths []string, err error) {
	for _, root := range roots {
		err = errors.Join(err, filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
			hasTestSuffix := strings.HasSuffix(path, "test.yaml") || strings.HasSuffix(path, "test.yml")
			if err == nil && !entry.IsDir() && (path == root || hasTestSuffix) {
				paths = append(paths, path)
			}
			return err
		}))
	}
	if err == nil && len(paths) == 0 {
		err = fmt.Errorf("there is no file named *test.yaml under %s", strings.Join(roots, ", "))
	}
	return paths, err
}

type testRunner struct {
	*app
	passedCount, failedCount int
	// untestedRules has the names of the rules that no test has covered, by topology path.
	untestedRules map[string][]string
}

func (r *testRunner) runFile(path string) error {
	file, err := ruletest.LoadFile(path)
	if err != nil {
		return err
	}
	topologyPath := cmp.Or(file.ConfigPath, defaultTopologyPath)
	if file.ConfigPath == "" && r.cmd.Flags().Changed("file") {
		topologyPath = r.topologyPath
	} else if !filepath.IsAbs(topologyPath) {
		topologyPath = filepath.Join(filepath.Dir(path), topologyPath)
	}
	topology, err := config.Load(topologyPath)
	if err == nil {
		err = file.Validate(topology)
	}
	if err != nil {
		return err
	}
	untestedRules, isKnown := r.untestedRules[topologyPath]
	if !isKnown {
		untestedRules = config.ListNames(topology.Rules)
	}
	for _, test := range file.Tests {
		untestedRules = slices.DeleteFunc(untestedRules, func(rule string) bool { return rule == test.Rule })
		result, err := file.RunTest(r.cmd.Context(), topology, test)
		if err == nil {
			err = r.reportResult(result)
		}
		if err != nil {
			return err
		}
	}
	r.untestedRules[topologyPath] = untestedRules
	return nil
}

func (r *testRunner) reportResult(result ruletest.Result) error {
	outcome := "ok  "
	if result.Passed {
		r.passedCount++
	} else {
		outcome = "FAIL"
		r.failedCount++
	}
	if r.isJSONOutput() {
		return r.printJSON(result)
	}
	fmt.Fprintf(r.stdout, "%s  %s: %s\n", outcome, result.File, result.Test)
	for _, failure := range result.Failures {
		fmt.Fprintf(r.stdout, "  %s\n", failure)
	}
	for _, line := range result.Log {
		fmt.Fprintf(r.stdout, "  log %s\n", sanitizeValue(line))
	}
	return nil
}

// printSummary returns errCheckFailed if a test has failed.
func (r *testRunner) printSummary() error {
	for _, path := range slices.Sorted(maps.Keys(r.untestedRules)) {
		if rules := r.untestedRules[path]; len(rules) > 0 {
			fmt.Fprintf(r.stderr, "untested rules in %s: %s\n", path, strings.Join(rules, ", "))
		}
	}
	fmt.Fprintf(r.stderr, "%d passed, %d failed\n", r.passedCount, r.failedCount)
	if r.failedCount > 0 {
		return errCheckFailed
	}
	return nil
}
