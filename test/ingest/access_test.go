//go:build real

package ingest

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/internal/database"
	"tallygate/test/servers"
)

const payRuleTopology = `
sources: {pay: {table: $S.pay}}
receivers: {hook: {webhook: {url: "http://127.0.0.1:1/"}}}
teams: {payments: {receivers: [hook]}}
rules: {positive: {sides: {pay: {key: row.order_no}}, check: sum(pay.amount) > 0}}
`

// The test applies only the grants that the errors specify, and verifies that they suffice for capture.
func TestValidateLiveReportsMissingGrants(t *testing.T) {
	runOnSharedServers(t, allVersions, func(t *testing.T, f *fixture) {
		f.runSQL(`CREATE TABLE orders (id INT PRIMARY KEY);
			CREATE TABLE pay (id INT PRIMARY KEY, order_no INT, amuont INT, parent INT,
				CONSTRAINT up FOREIGN KEY (parent) REFERENCES orders (id) ON DELETE CASCADE);
			INSERT INTO pay VALUES (1, 1, 1, NULL); CREATE USER %s IDENTIFIED BY 'hunter/2'`, f.name)
		f.writeTopology("databases: {shop: {url: 'mysql://$S:wrong-hunter@" + f.db.GetAddress() + "'}}" + payRuleTopology)
		result := f.runCommand("validate", "--live")
		require.Equal(t, 1, result.ExitCode)
		require.Contains(t, result.Stderr, "Access denied")
		require.NotContains(t, result.Stderr, "hunter")

		f.writeTopology("databases: {shop: {url: 'mysql://$S:hunter%2F2@" + f.db.GetAddress() + "'}}" + payRuleTopology)
		grantCount := 0
		for line := range strings.Lines(f.runCommand("validate", "--live").Stderr) {
			if _, grant, found := strings.Cut(line, "run: "); found {
				f.runSQL(grant)
				grantCount++
			}
		}
		require.Equal(t, 2, grantCount)

		result = f.runCommand("validate", "--live")
		assert.Equal(t, 1, result.ExitCode)
		assert.Contains(t, result.Stderr, "has no column amount, which rule positive reads (did you mean amuont?)")
		assert.Contains(t, result.Stderr, "no index with the leading columns order_no")
		assert.Equal(t, f.version != servers.MySQL96, strings.Contains(result.Stderr, "CONSTRAINT `up`"), result.Stderr)

		f.runSQL("ALTER TABLE pay RENAME COLUMN amuont TO amount")
		f.requireCommand("validate", "--live")
		f.startRoles("ingest")
		f.waitForCatchUp("pay")
		f.runSQL("INSERT INTO orders VALUES (7); INSERT INTO pay VALUES (2, 2, 2, 7)")
		if f.version == servers.MySQL96 {
			f.runSQL("DELETE FROM orders")
		}
		f.requireRowsCaptured("pay", "pay", "id", "amount")
	})
}

func TestInvalidSettingsAreReportedAndTLSIsVerified(t *testing.T) {
	t.Parallel()
	f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Flags: []string{"--binlog-row-metadata=MINIMAL"}}))
	f.runSQL(createPayTable + "; CREATE USER secure IDENTIFIED BY 'pw' REQUIRE SSL; GRANT ALL ON *.* TO secure")
	setURLOptions := func(options string) {
		url := "mysql://secure:pw@" + f.db.GetAddress() + options
		f.writeTopology("databases: {shop: {url: '" + url + "'}}\nsources: {pay: {table: $S.pay}}")
	}
	setURLOptions("?tls=off")
	require.Contains(t, f.runCommand("validate", "--live").Stderr, "Access denied")
	setURLOptions("?ca=" + filepath.Join(f.db.DataDirectory, "ca.pem"))
	require.Contains(t, f.runCommand("validate", "--live").Stderr, "failed to verify certificate",
		"the server's auto-generated certificate has no host name")

	setURLOptions("?tls=required")
	f.startRoles("ingest")
	f.waitForCause("pay", "SET PERSIST binlog_row_metadata = 'FULL'")
	f.runSQL("SET PERSIST binlog_row_metadata = 'FULL'; INSERT INTO pay VALUES (1, 1)")
	f.waitForCatchUp("pay")
	f.runSQL("INSERT INTO pay VALUES (2, 2)")
	f.requireRowsCaptured("pay", "pay", "id", "amount")
}

func TestLoginWithClientCertificateAndWithoutTLS(t *testing.T) {
	for _, version := range flavors {
		t.Run(version, func(t *testing.T) {
			t.Parallel()
			authority := servers.NewCertificateAuthority(t)
			serverPEM := servers.WriteFile(t, "server.pem", authority.IssueCertificate(t, "server"))
			clientPEM := servers.WriteFile(t, "client.pem", authority.IssueCertificate(t, "client"))
			flags := []string{"--ssl-ca=" + authority.CertificatePath, "--ssl-cert=" + serverPEM, "--ssl-key=" + serverPEM}
			f := newFixture(t, servers.StartMySQL(t, servers.MySQLOptions{Version: version, Flags: flags}))
			f.runSQL(createPayTable + `; CREATE USER certified IDENTIFIED BY 'pw' REQUIRE X509;
				CREATE USER plain IDENTIFIED BY 'pw'; GRANT ALL ON *.* TO certified, plain`)
			f.writeTopology(fmt.Sprintf(`databases:
  secure: {url: 'mysql://certified:pw@%s?ca=%s&cert=%s&key=%[3]s'}
  plain: {url: 'mysql://plain:pw@%[1]s?tls=off'}
sources:
  pay: {database: secure, table: $S.pay}
  plaintext: {database: plain, table: $S.pay}`, f.db.GetAddress(), authority.CertificatePath, clientPEM))
			f.startRoles("ingest")
			waitForBothSources := func() { f.waitForCatchUp("pay"); f.waitForCatchUp("plaintext") }
			waitForBothSources()
			f.runSQL("INSERT INTO pay VALUES (1, 1)")
			waitForBothSources()
			require.Len(t, f.changes, 2)
		})
	}
}

func TestLookupsAndRereadsEscapeValuesAndClassifyErrors(t *testing.T) {
	runOnSharedServers(t, flavors, func(t *testing.T, f *fixture) {
		f.runSQL(`CREATE TABLE pay (id INT PRIMARY KEY, no VARCHAR(30) CHARACTER SET latin1, memo TEXT, KEY (no));
			INSERT INTO pay VALUES (1, 'a', 'x'), (2, 'A', 'x'), (3, '7', NULL), (4, '07', NULL)`)
		f.writeTopology(`databases: {shop: {url: '$URL/$S', timeout: 2s}}
sources: {pay: {table: $S.pay}}
lookups:
  by_no: {sql: "SELECT id FROM pay WHERE no = ?;"}
  slow: {sql: "SELECT id FROM pay WHERE SLEEP(60) = ?"}
  locks: {sql: "SELECT id FROM pay WHERE id = ? FOR UPDATE"}
  broken: {sql: "SELECT nothing FROM pay WHERE id = ?"}`)
		client := newDatabaseClient(f)
		runLookup := func(name string, arg any) (string, error) {
			row, err := client.Lookup(t.Context(), name, []any{arg})
			return string(row), err
		}
		row, err := runLookup("by_no", "7")
		require.NoError(t, err)
		require.JSONEq(t, `{"id":3}`, row)
		for _, test := range []struct {
			lookup        string
			arg           any
			expectedError string
			isRetryable   bool
		}{
			{"by_no", "' OR id = 1 -- ", "no row", true},
			{"by_no", nil, "no row", true},
			{"by_no", "a", "more than one row", false},
			{"slow", true, "slow", true},
			{"locks", int64(1), "READ ONLY", false},
			{"broken", int64(1), "nothing", false},
		} {
			_, err := runLookup(test.lookup, test.arg)
			assert.ErrorContains(t, err, test.expectedError)
			assert.Equal(t, test.isRetryable, database.IsRetryable(err), "%v", err)
		}

		for key, expected := range map[string]int{"a": 1, "7": 1, "中": 0, "' OR 1 -- ": 0} {
			rows, err := client.Reread(t.Context(), "pay", []string{"no"}, []string{key})
			require.NoError(t, err)
			assert.Len(t, rows, expected, key)
		}
		rows, err := client.Reread(t.Context(), "pay", []string{"id"}, []string{"1 OR 1"})
		require.NoError(t, err)
		require.Empty(t, rows)
		_, err = client.Reread(t.Context(), "pay", []string{"memo"}, []string{"x"})
		require.ErrorIs(t, err, database.ErrUnindexed)
	})
}
