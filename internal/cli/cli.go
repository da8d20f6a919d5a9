// Package cli defines the commands of the tallygate program. Their help texts are also the source of the command
// reference.
package cli

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/internal/auth"
	"tallygate/internal/config"
	"tallygate/internal/query"
	"tallygate/internal/server"
)

// errCheckFailed is returned by a command that completed and has printed the failures that it found.
var errCheckFailed = errors.New("check failed")

const (
	defaultTopologyPath  = "topology.yaml"
	defaultDataDirectory = ".tallygate"
	// interruptHintKey is the key of the command annotation that is printed after an interrupt.
	interruptHintKey = "interrupt-hint"
)

// app has the global flags and the resources that all commands share.
type app struct {
	topologyPath, dataDirectory, outputFormat, serverURL string

	// cmd is the command that is being executed.
	cmd            *cobra.Command
	demoFiles      fs.FS
	stdout, stderr io.Writer
	log            *slog.Logger
	// topology and store cache the results of loadTopology and openStore.
	topology *config.Topology
	store    *query.Store
	// cleanups run in reverse order after the command.
	cleanups []func()
}

// Run executes the command in args and returns its exit code: 0 for success, 1 for a failed check, 2 for an error.
func Run(ctx context.Context, args []string, demoFiles fs.FS, stdout, stderr io.Writer) int {
	a := &app{demoFiles: demoFiles, stdout: stdout, stderr: stderr, log: slog.New(slog.NewTextHandler(stderr, nil))}
	root := a.newRootCommand()
	root.SetArgs(args)
	root.SetOut(stdout)
	root.SetErr(stderr)
	cmd, err := root.ExecuteContextC(ctx)
	for _, cleanup := range slices.Backward(a.cleanups) {
		cleanup()
	}
	switch {
	case err == nil:
		return 0
	case errors.Is(err, errCheckFailed):
		return 1
	case ctx.Err() != nil:
		fmt.Fprintln(stderr, strings.TrimSuffix("tallygate: interrupted: "+cmd.Annotations[interruptHintKey], ": "))
	case errors.As(err, new(config.Diagnostics)):
		fmt.Fprintln(stderr, err)
	default:
		fmt.Fprintln(stderr, "tallygate:", err)
	}
	return 2
}

// NewRootCommand returns the command tree, for generating the reference documentation. It must not be executed.
func NewRootCommand() *cobra.Command { return new(app).newRootCommand() }

func (a *app) newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "tallygate",
		Short: "Detect inconsistent financial data within seconds, and notify the team that owns it",
		Long: `Detect inconsistent financial data within seconds, and notify the team that owns it.

Results go to standard output, and messages to standard error. The exit code is 0 for success, 1 if the
command completed and found a failure, and 2 for an error.`,
		Version: release, SilenceUsage: true, SilenceErrors: true,
		PersistentPreRunE: func(cmd *cobra.Command, _ []string) error {
			a.cmd = cmd
			if a.outputFormat != "text" && a.outputFormat != "json" {
				return fmt.Errorf("--output is %q; expected text or json", a.outputFormat)
			}
			return nil
		},
	}
	flags := root.PersistentFlags()
	flags.StringVarP(&a.topologyPath, "file", "f", defaultTopologyPath, "path of the topology file")
	flags.StringVar(&a.dataDirectory, "data", defaultDataDirectory, "path of the state directory")
	flags.StringVarP(&a.outputFormat, "output", "o", "text", "output format: text, or json for one object per line")
	flags.StringVar(&a.serverURL, "server", "",
		"URL of a console to call instead of connecting to Kafka; the bearer token is read from TALLYGATE_TOKEN")
	root.AddCommand(
		a.newDemoCommand(), a.newInitCommand(), a.newSchemaCommand(), a.newVersionCommand(),
		a.newValidateCommand(), a.newCheckCommand(), a.newTestCommand(),
		a.newRunCommand(), a.newApplyCommand(), a.newReplayCommand(), a.newImportCommand(),
		a.newStagesCommand(), a.newSourcesCommand(), a.newStatusCommand(), a.newTapCommand(), a.newTraceCommand(),
		a.newCasesCommand(), a.newUnverifiableCommand(), a.newDeadLettersCommand(), a.newViolationsCommand(),
		a.newSilencesCommand(), a.newBreakersCommand(), a.newReceiversCommand(), a.newStatsCommand(),
	)
	root.SetVersionTemplate(formatVersion())
	a.registerCompletions(root)
	return root
}

// placeholderPattern matches the argument placeholders in a usage line such as "import SOURCE FILE".
var placeholderPattern = regexp.MustCompile(`[A-Z][A-Z=.|]*`)

// newCommand returns a command that accepts as many arguments as usage has placeholders. A placeholder in brackets is
// optional, and one with an ellipsis is repeatable.
func newCommand(usage, short string, run func(args []string) error) *cobra.Command {
	cmd := &cobra.Command{Use: usage, Short: short, RunE: func(_ *cobra.Command, args []string) error { return run(args) }}
	positional, _, _ := strings.Cut(usage, " --")
	required, _, _ := strings.Cut(positional, "[")
	minCount := len(placeholderPattern.FindAllString(required, -1))
	switch maxCount := len(placeholderPattern.FindAllString(positional, -1)); {
	case strings.Contains(positional, "..."):
		cmd.Args = cobra.MinimumNArgs(minCount)
	case maxCount == 0:
		cmd.Args = cobra.NoArgs
	case minCount == maxCount:
		cmd.Args = cobra.ExactArgs(maxCount)
	case minCount == 0:
		cmd.Args = cobra.MaximumNArgs(maxCount)
	default:
		cmd.Args = cobra.RangeArgs(minCount, maxCount)
	}
	return cmd
}

// newCommandGroup returns a parent of subcommands. It is runnable, because cobra would otherwise accept an unknown
// subcommand.
func (a *app) newCommandGroup(name, short string, subcommands ...*cobra.Command) *cobra.Command {
	group := newCommand(name, short, func([]string) error { return a.cmd.Help() })
	group.AddCommand(subcommands...)
	return group
}

// formatExamples returns a value for cobra.Command.Example. Each of commandLines omits the program name.
func formatExamples(commandLines ...string) string {
	return "  tallygate " + strings.Join(commandLines, "\n  tallygate ")
}

func addActorFlag(cmd *cobra.Command, actor *string) {
	cmd.Flags().StringVar(actor, "by", auth.GetLocalPrincipal().Name,
		"name to record as the actor; ignored if the console has users or tokens")
}

// registerCompletions registers shell completions for root and its descendants. They are chosen by flag name and by
// argument placeholder, so a new command needs no registration of its own.
func (a *app) registerCompletions(root *cobra.Command) {
	completeFiles := cobra.FixedCompletions(nil, cobra.ShellCompDirectiveDefault)
	byPlaceholder := map[string]cobra.CompletionFunc{
		"FILE": completeFiles, "FILE|DIR...": completeFiles, "SOURCE=FILE...": completeFiles,
		"ROLE...": cobra.FixedCompletions(server.Roles, cobra.ShellCompDirectiveNoFileComp),
		"STAGE":   cobra.FixedCompletions(server.ListStageNames(), cobra.ShellCompDirectiveNoFileComp),
		"SOURCE":  a.newNameCompletion(func(t *config.Topology) []string { return config.ListNames(t.Sources) }),
		"RULE":    a.newNameCompletion(func(t *config.Topology) []string { return config.ListNames(t.Rules) }),
		"NAME":    a.newNameCompletion(func(t *config.Topology) []string { return config.ListNames(t.Receivers) }),
	}
	byFlagName := map[string]cobra.CompletionFunc{
		"file":   cobra.FixedCompletions([]string{"yaml", "yml"}, cobra.ShellCompDirectiveFilterFileExt),
		"data":   cobra.FixedCompletions(nil, cobra.ShellCompDirectiveFilterDirs),
		"output": cobra.FixedCompletions([]string{"text", "json"}, cobra.ShellCompDirectiveNoFileComp),
		"stage":  byPlaceholder["STAGE"],
		"rule":   byPlaceholder["RULE"],
		"team":   a.newNameCompletion(func(t *config.Topology) []string { return config.ListNames(t.Teams) }),
	}
	root.CompletionOptions.SetDefaultShellCompDirective(cobra.ShellCompDirectiveNoFileComp)
	for queue := []*cobra.Command{root}; len(queue) > 0; queue = append(queue[1:], queue[0].Commands()...) {
		cmd := queue[0]
		for name, completion := range byFlagName {
			_ = cmd.RegisterFlagCompletionFunc(name, completion) // It fails if cmd lacks or inherits the flag.
		}
		placeholders := placeholderPattern.FindAllString(cmd.Use, -1)
		if len(placeholders) == 0 {
			continue
		}
		cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, prefix string) ([]string, cobra.ShellCompDirective) {
			placeholder := placeholders[min(len(args), len(placeholders)-1)]
			acceptsArgument := len(args) < len(placeholders) || strings.HasSuffix(placeholder, "...")
			if completion := byPlaceholder[placeholder]; completion != nil && acceptsArgument {
				return completion(cmd, args, prefix)
			}
			return nil, cobra.ShellCompDirectiveNoFileComp
		}
	}
}

// newNameCompletion completes the names that listNames finds in the topology file, or none if the file is invalid.
func (a *app) newNameCompletion(listNames func(*config.Topology) []string) cobra.CompletionFunc {
	return func(*cobra.Command, []string, string) ([]string, cobra.ShellCompDirective) {
		if topology, err := a.loadTopology(); err == nil {
			return listNames(topology), cobra.ShellCompDirectiveNoFileComp
		}
		return nil, cobra.ShellCompDirectiveNoFileComp
	}
}
