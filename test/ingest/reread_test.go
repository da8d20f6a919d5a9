//go:build real

package ingest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

// A lagging replica still has matching rows, so a re-read from it would suppress the case.
func TestRereadWaitsForTheReplica(t *testing.T) {
	for name, options := range map[string]servers.MySQLOptions{
		"GTIDs":          {},
		"file positions": {Flags: []string{"--gtid-mode=OFF"}},
		"MariaDB":        {Version: servers.MariaDB},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			primary, replica := servers.StartMySQL(t, options), servers.StartMySQL(t, options)
			if options.Flags == nil {
				startReplication(t, options.Version, replica, primary)
			} else {
				replica.RunSQL(t, fmt.Sprintf(`CHANGE REPLICATION SOURCE TO SOURCE_HOST = '127.0.0.1', SOURCE_PORT = %d,
					SOURCE_USER = 'root'; START REPLICA`, primary.Port))
			}
			f := newFixture(t, primary)
			f.runSQL(createPayAndLedger + "; INSERT pay VALUES (1, 1, 5), (2, 2, 5); INSERT ledger VALUES (1, 1, 5), (2, 2, 5)")
			databases := fmt.Sprintf("databases: {shop: {url: '%s', replica: '%s', timeout: 15s}}\n",
				primary.GetURL(), replica.GetURL())
			f.writeTopology(databases + fmt.Sprintf(bookedRuleFormat, "table: $S.pay", "table: $S.ledger", "1s"))
			f.startRoles(pipelineRoles...)
			f.waitForCatchUp("ledger")
			f.runSQL("UPDATE ledger SET amount = 4 WHERE id = 1")
			f.requireCases("booked", "1 open 1.00")
			require.NotContains(t, f.requireCommand("cases", "list", "-o", "json"), `"unconfirmed":true`)

			replica.RunSQL(t, "STOP REPLICA SQL_THREAD")
			f.runSQL("UPDATE ledger SET amount = 3 WHERE id = 2")
			f.requireCases("booked", "1 open 1.00", "2 open 2.00")
			require.Contains(t, f.requireCommand("cases", "list", "--key", "2", "-o", "json"), `"unconfirmed":true`)
		})
	}
}
