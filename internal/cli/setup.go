package cli

import (
	_ "embed"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"runtime"

	"github.com/spf13/cobra"

	"tallygate/internal/config"
	"tallygate/internal/demo"
)

// release is the program's version. The Makefile sets it with a linker flag.
var release = "devel"

//go:embed starter.yaml
var starterTopology []byte

func (a *app) newDemoCommand() *cobra.Command {
	return newCommand("demo", "Run an example pipeline with injected faults; requires no file or server",
		func([]string) error {
			d := demo.Demo{
				Files: a.demoFiles, DataDirectory: defaultDataDirectory, OnNotification: a.printNotification, Output: a.stderr,
				Log: slog.New(slog.NewTextHandler(a.stderr, &slog.HandlerOptions{Level: slog.LevelWarn})),
			}
			return d.Run(a.cmd.Context())
		})
}

func (a *app) printNotification(team string, lines []string, body []byte) {
	if a.isJSONOutput() {
		_ = a.printJSON(json.RawMessage(body)) // A write error must not stop the demo.
		return
	}
	label := "to " + team + ":"
	for _, line := range lines {
		fmt.Fprintf(a.stdout, "%-13s %s\n", label, sanitizeValue(line))
		label = ""
	}
}

func (a *app) newInitCommand() *cobra.Command {
	cmd := newCommand("init", "Create a starter topology file; fails if the file exists", func([]string) error {
		file, err := os.OpenFile(a.topologyPath, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o644)
		if errors.Is(err, fs.ErrExist) {
			return fmt.Errorf("%s exists and was not modified; specify another path with -f", a.topologyPath)
		}
		if err != nil {
			return err
		}
		_, err = file.Write(starterTopology)
		if err := errors.Join(err, file.Close()); err != nil {
			return errors.Join(err, os.Remove(a.topologyPath))
		}
		fileFlag := ""
		if a.topologyPath != defaultTopologyPath {
			fileFlag = " -f " + a.topologyPath
		}
		fmt.Fprintf(a.stderr, "Wrote %s. Edit its tables and columns, then run:\n"+
			"  export SHOP_URL=mysql://user:password@host:3306\n%s\n",
			a.topologyPath, formatExamples("validate --live"+fileFlag, "run"+fileFlag))
		return nil
	})
	cmd.Example = formatExamples("init", "init -f billing.yaml")
	return cmd
}

func (a *app) newSchemaCommand() *cobra.Command {
	cmd := newCommand("schema", "Print the JSON Schema of the topology file, for use in an editor", func([]string) error {
		encoder := json.NewEncoder(a.stdout)
		encoder.SetEscapeHTML(false)
		if !a.isJSONOutput() {
			encoder.SetIndent("", "  ")
		}
		return encoder.Encode(config.GenerateSchema())
	})
	cmd.Example = formatExamples("schema > topology.schema.json")
	return cmd
}

func formatVersion() string {
	return fmt.Sprintf("tallygate %s (%s, %s/%s)\n", release, runtime.Version(), runtime.GOOS, runtime.GOARCH)
}

func (a *app) newVersionCommand() *cobra.Command {
	return newCommand("version", "Print the program's version", func([]string) error {
		return a.printTextOrJSON(formatVersion(), map[string]string{
			"version": release, "go": runtime.Version(), "os": runtime.GOOS, "arch": runtime.GOARCH,
		})
	})
}
