package cli

import (
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"tallygate/internal/server"
	"tallygate/state"
)

// The bounds of --state-mib. A memtable has one eighth of that memory, and Pebble requires it to be below 4 GiB.
const minStateMiB, maxStateMiB = 32, 16 << 10

func (a *app) newRunCommand() *cobra.Command {
	var listenAddress string
	var stateMiB int
	roleNames := strings.Join(server.Roles, ", ")
	cmd := newCommand("run [ROLE...]", "Run the given roles in this process (default: all)", func(roles []string) error {
		for _, role := range roles {
			if !slices.Contains(server.Roles, role) {
				return fmt.Errorf("there is no role %q; the roles are %s", role, roleNames)
			}
		}
		if stateMiB < minStateMiB || stateMiB > maxStateMiB {
			return fmt.Errorf("--state-mib is %d; it must be from %d to %d", stateMiB, minStateMiB, maxStateMiB)
		}
		topology, err := a.loadTopology()
		if err != nil {
			return err
		}
		unlock, err := server.LockDataDirectory(a.dataDirectory, roles)
		if err != nil {
			return err
		}
		defer unlock()
		client, err := a.newKafkaClient(true)
		if err != nil {
			return err
		}
		if topology.Kafka == nil {
			a.log.Info("using the embedded broker, which is for evaluation and development", "address", client.Seeds[0])
		}
		s := &server.Server{
			Config: a.topology, Client: client, Log: a.log, DataDirectory: a.dataDirectory,
			ListenAddress: listenAddress, StateMemoryBytes: stateMiB << 20,
		}
		return s.Run(a.cmd.Context(), roles)
	})
	cmd.Long = "Run the given roles in this process (default: all). The roles are " + roleNames + `.
Processes that run the same stage form a consumer group, and share its partitions.`
	cmd.Example = formatExamples("run", "run map match --data /var/lib/tallygate --listen 127.0.0.1:8081")
	cmd.Flags().StringVar(&listenAddress, "listen", "",
		"HTTP address of the console, /metrics, /healthz and /readyz; overrides console.listen")
	cmd.Flags().IntVar(&stateMiB, "state-mib", state.DefaultMemoryBytes>>20,
		"memory limit of each stage's state store, in MiB")
	return cmd
}
