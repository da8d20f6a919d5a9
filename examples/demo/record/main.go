// Command record runs the demo's SQL on a fresh MySQL, and saves the resulting binlog in examples/demo.
package main

import (
	"os"
	"path/filepath"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

func main() {
	servers.Main(func(t servers.T) int {
		script, err := os.ReadFile(servers.ResolveRepositoryPath(t, "examples/demo/shop.sql"))
		require.NoError(t, err)
		db := servers.StartMySQL(t, servers.MySQLOptions{})
		db.RunSQL(t, "RESET BINARY LOGS AND GTIDS;\n"+string(script)+"FLUSH BINARY LOGS")
		binlog, err := os.ReadFile(filepath.Join(db.DataDirectory, "binlog.000001"))
		require.NoError(t, err)
		outputPath := servers.ResolveRepositoryPath(t, "examples/demo/binlog.000001")
		require.NoError(t, os.WriteFile(outputPath, binlog, 0o644))
		return 0
	})
}
