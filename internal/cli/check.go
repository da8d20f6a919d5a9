package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/ingest"
	"tallygate/ingest/connectors"
	"tallygate/internal/api"
	"tallygate/internal/command"
	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/filecheck"
)

func (a *app) newCheckCommand() *cobra.Command {
	cmd := newCommand("check SOURCE=FILE...", "Evaluate rules on CSV or JSON Lines files; requires no server",
		func(args []string) error {
			topology, err := a.loadTopology()
			if err != nil {
				return err
			}
			inputs, err := a.openInputs(topology, args)
			if err != nil {
				return err
			}
			var sources []*config.Source
			for _, input := range inputs {
				sources = append(sources, input.Source)
			}
			topology, skipReasons := filecheck.SelectRules(topology, sources)
			if len(topology.Rules) == 0 {
				return errors.Join(errors.New("no rule can be checked with these files"), errors.Join(skipReasons...))
			}
			for _, reason := range skipReasons {
				fmt.Fprintln(a.stderr, "not checked:", reason)
			}
			result, err := filecheck.CheckFiles(a.cmd.Context(), topology, inputs)
			if err != nil {
				return err
			}
			return a.printCheckResult(result)
		})
	cmd.Long = `Evaluate rules on CSV or JSON Lines files, and print the resulting cases. The verdicts are final, and no server
is required. A rule is evaluated if each of its sources has a file. A source can have several files, and the
file name - denotes standard input.

The exit code is 1 if there are cases, and 2 if a row or key could not be evaluated.`
	cmd.Example = formatExamples("check pay=payments.csv ledger=ledger.jsonl")
	return cmd
}

func (a *app) openInputs(topology *config.Topology, args []string) ([]filecheck.Input, error) {
	var inputs []filecheck.Input
	for i, arg := range args {
		sourceName, path, hasPath := strings.Cut(arg, "=")
		source, err := command.FindSource(topology, sourceName)
		input := filecheck.Input{Source: source, Name: path}
		switch {
		case !hasPath:
			return nil, fmt.Errorf("%q is not of the form SOURCE=FILE", arg)
		case err != nil:
			return nil, err
		case slices.Contains(args[:i], arg):
			return nil, fmt.Errorf("%s is given twice, which would count its rows twice", arg)
		case path == "-":
			input.Name, input.Reader = "standard input", newCancelableReader(a.cmd.Context(), os.Stdin)
		default:
			file, err := os.Open(path)
			if err != nil {
				return nil, err
			}
			a.cleanups = append(a.cleanups, func() { _ = file.Close() })
			input.Reader = a.newProgressReader(file)
		}
		inputs = append(inputs, input)
	}
	return inputs, nil
}

// newCancelableReader wraps source so that a read that is blocked on a terminal or a pipe fails when a.cmd.Context() ends.
func newCancelableReader(ctx context.Context, source io.Reader) io.Reader {
	reader, writer := io.Pipe()
	context.AfterFunc(ctx, func() { writer.CloseWithError(ctx.Err()) })
	go func() {
		_, err := io.Copy(writer, source)
		writer.CloseWithError(err)
	}()
	return reader
}

func (a *app) printCheckResult(result filecheck.Result) error {
	const maxPrintedDeadLetters = 20
	slices.SortFunc(result.Cases, func(a, b *event.Case) int {
		return cmp.Or(cmp.Compare(a.Rule, b.Rule), cmp.Compare(a.Key, b.Key))
	})
	err := printList(a, result.Cases, "RULE KEY FAILED DIFFERENCE", func(c *event.Case) []any {
		return []any{c.Rule, c.Key, strings.Join(c.FailedChecks, ","), c.Difference}
	})
	if err != nil {
		return err
	}
	for _, deadLetter := range result.DeadLetters[:min(len(result.DeadLetters), maxPrintedDeadLetters)] {
		location := cmp.Or(deadLetter.Position, "key "+deadLetter.Row)
		fmt.Fprintln(a.stderr, sanitizeValue(location+": rule "+deadLetter.Rule+": "+deadLetter.Cause))
	}
	fmt.Fprintf(a.stderr, "rows: %d, cases: %d\n", result.RowCount, len(result.Cases))
	switch {
	case len(result.DeadLetters) > 0:
		return fmt.Errorf("the verdicts are incomplete; rows or keys that could not be checked: %d", len(result.DeadLetters))
	case len(result.Cases) > 0:
		return errCheckFailed
	}
	return nil
}

func (a *app) newValidateCommand() *cobra.Command {
	var isLive bool
	cmd := newCommand("validate", "Validate the topology file", func([]string) error {
		topology, err := a.loadTopology()
		if diagnostics, isInvalid := errors.AsType[config.Diagnostics](err); isInvalid {
			return a.printDiagnostics(diagnostics)
		}
		if err == nil && isLive {
			err = a.validateLive()
		}
		if err == nil {
			fmt.Fprintf(a.stderr, "%s is valid (sources: %d, rules: %d)\n",
				a.topologyPath, len(topology.Sources), len(topology.Rules))
		}
		return err
	})
	cmd.Long = `Validate the topology file, and compile its expressions. Without --live, this requires neither network access
nor secrets. The exit code is 1 if the file is invalid or a live check fails.`
	cmd.Example = formatExamples("validate -f topology.yaml", "validate --live")
	cmd.Flags().BoolVar(&isLive, "live", false,
		"also connect to the servers, and check their settings, grants, columns, indexes and foreign keys")
	return cmd
}

func (a *app) printDiagnostics(diagnostics config.Diagnostics) error {
	for _, diagnostic := range diagnostics {
		if !a.isJSONOutput() {
			fmt.Fprintln(a.stderr, diagnostic)
		} else if err := a.printJSON(diagnostic); err != nil {
			return err
		}
	}
	return errCheckFailed
}

// validateLive prints the findings for the servers of a.topology, and returns errCheckFailed if one is an error.
func (a *app) validateLive() (checkErr error) {
	findings, err := a.inspectServers()
	if err := cmp.Or(err, a.cmd.Context().Err()); err != nil {
		return err
	}
	for _, finding := range findings {
		if finding.Severity == "error" {
			checkErr = errCheckFailed
		}
		if !a.isJSONOutput() {
			fmt.Fprintf(a.stderr, "%s: %s: %s\n", finding.Severity, finding.Subject, sanitizeValue(finding.Message))
		} else if err := a.printJSON(finding); err != nil {
			return err
		}
	}
	return checkErr
}

// inspectServers connects to the servers from the console at --server or, without that flag, from this process.
func (a *app) inspectServers() ([]ingest.Finding, error) {
	if a.serverURL != "" {
		var findings api.List[ingest.Finding]
		file, err := a.loadRedactedFile()
		if err == nil {
			err = a.callAPI("/files/inspect", file, &findings)
		}
		return findings.Items, err
	}
	findings := ingest.InspectDatabases(a.cmd.Context(), a.topology, connectors.Get)
	if a.topology.Kafka != nil {
		if _, err := a.connectToKafka(); err != nil {
			findings = append(findings, ingest.Finding{Severity: "error", Subject: "kafka", Message: err.Error()})
		}
	}
	return findings, nil
}
