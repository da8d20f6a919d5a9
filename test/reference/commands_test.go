package reference_test

import (
	"cmp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"tallygate/internal/cli"
)

func writeCommandsPage(_ *testing.T, p *page) {
	p.writeBlock("# Command reference")
	p.writeBlock("Data goes to stdout and everything else to stderr. `--output json` prints one object per line. " +
		"The exit code is\n0 for success, 1 if the command found problems, and 2 if it could not run. " +
		"Every command takes these flags:")
	root := cli.NewRootCommand()
	writeFlags(p, root.PersistentFlags())
	writeSubcommands(p, root, "##")
}

func writeSubcommands(p *page, parent *cobra.Command, headingMarker string) {
	for _, command := range parent.Commands() {
		if !command.IsAvailableCommand() {
			continue
		}
		p.writeBlock("%s %s", headingMarker, strings.TrimPrefix(command.CommandPath(), "tallygate "))
		if command.Runnable() && !command.HasSubCommands() {
			p.writeBlock("Usage: `%s`", strings.TrimPrefix(command.UseLine(), "tallygate "))
		}
		p.writeBlock("%s", cmp.Or(strings.TrimSpace(command.Long), command.Short+"."))
		writeFlags(p, command.LocalFlags())
		if command.Example != "" {
			p.writeBlock("```sh\n%s\n```", strings.ReplaceAll(strings.TrimSpace(command.Example), "\n  ", "\n"))
		}
		writeSubcommands(p, command, headingMarker+"#")
	}
}

func writeFlags(p *page, flags *pflag.FlagSet) {
	var rows [][]string
	flags.VisitAll(func(flag *pflag.Flag) {
		if flag.Hidden {
			return
		}
		valueName, usage := pflag.UnquoteUsage(flag)
		names := formatCode(strings.TrimSpace("--" + flag.Name + " " + valueName))
		if flag.Shorthand != "" {
			names = formatCode("-"+flag.Shorthand) + ", " + names
		}
		defaultValue := formatCode(flag.DefValue)
		if flag.Name == "by" {
			defaultValue = "your login name"
		} else if slices.Contains([]string{"false", "0", "-1", "0s", "[]"}, flag.DefValue) {
			defaultValue = ""
		}
		rows = append(rows, []string{names, defaultValue, capitalize(usage)})
	})
	p.writeTable([]string{"Flag", "Default", "Description"}, rows)
}
