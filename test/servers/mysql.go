package servers

import (
	"cmp"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"

	"github.com/go-mysql-org/go-mysql/client"
	"github.com/go-mysql-org/go-mysql/mysql"
	"github.com/stretchr/testify/require"
)

// The values of MySQLOptions.Version. MySQL is fetched from conda-forge. MariaDB must be on PATH, because
// conda-forge has no MariaDB server.
const (
	MySQL80 = "8.0"
	MySQL84 = "8.4"
	MySQL96 = "9.6"
	MariaDB = "mariadb"
)

// MySQLOptions describes a server. The zero value is MySQL 8.4 with GTIDs and a
// row binlog that has full metadata.
type MySQLOptions struct {
	Version string
	// Flags follow the default flags, and so override them.
	Flags []string
}

// MySQL is a running database server. Its root user has no password.
type MySQL struct {
	*Process
	Port int
	// DataDirectory is the data directory, which contains the binlog.NNNNNN files.
	DataDirectory string

	owner T
}

// StartMySQL starts an empty server and returns once it accepts logins. Its
// server id is its port, so that any two can replicate.
func StartMySQL(t T, options MySQLOptions) *MySQL {
	t.Helper()
	m := &MySQL{Port: ReservePorts(t, 1), DataDirectory: filepath.Join(t.TempDir(), "data"), owner: t}
	currentUser, err := user.Current()
	require.NoError(t, err)
	// A server empties its tmpdir at startup, so each needs its own.
	commonFlags := []string{
		"--no-defaults", "--user=" + currentUser.Username, "--datadir=" + m.DataDirectory, "--tmpdir=" + t.TempDir(),
	}
	newCommand := func(program string, flags ...string) *exec.Cmd {
		return NewCommand(t, program, slices.Concat(commonFlags, flags)...)
	}
	flags := []string{
		"--bind-address=127.0.0.1", "--port=" + strconv.Itoa(m.Port), "--server-id=" + strconv.Itoa(m.Port),
		"--socket=mysql.sock", // relative to Dir, whose full path may be too long for a socket
		"--log-bin=binlog", "--binlog-row-metadata=FULL",
	}

	var serverProgram string
	version := cmp.Or(options.Version, MySQL84)
	if version == MariaDB {
		serverProgram = "mariadbd"
		MustRun(t, newCommand("mariadb-install-db", "--auth-root-authentication-method=normal", "--skip-test-db"))
		flags = append(flags, "--binlog-format=ROW", "--gtid-strict-mode=ON")
	} else {
		serverProgram = FindMySQLProgram(t, version, "mysqld")
		MustRun(t, newCommand(serverProgram, "--initialize-insecure"))
		flags = append(flags, "--mysqlx=OFF", "--gtid-mode=ON", "--enforce-gtid-consistency=ON")
	}
	m.Process = StartProcess(t, "database "+version, newCommand(serverProgram, append(flags, options.Flags...)...))
	m.waitForLogin(t)
	return m
}

// FindMySQLProgram returns the path of one of a MySQL version's programs, such as
// mysqld, mysql or mysqlbinlog.
func FindMySQLProgram(t T, version, program string) string {
	t.Helper()
	binDirectory := FetchCondaPackages(t, "mysql-"+version, "mysql-server="+version, "mysql-client="+version)
	return filepath.Join(binDirectory, program)
}

// GetAddress returns the server's host and port.
func (m *MySQL) GetAddress() string { return FormatAddress(m.Port) }

// GetURL returns the root user's database URL, in the format of a topology file.
func (m *MySQL) GetURL() string { return formatRootURL(m.GetAddress()) }

func formatRootURL(address string) string { return "mysql://root@" + address }

// Restart kills the server if it is running, and starts it again with the same data directory and port.
func (m *MySQL) Restart(t T) {
	t.Helper()
	m.Process = m.Process.Restart(m.owner)
	m.waitForLogin(t)
}

func (m *MySQL) waitForLogin(t T) {
	m.WaitUntil(t, "the database to accept a login", func() bool {
		conn, err := m.connect()
		if err == nil {
			conn.Close()
		}
		return err == nil
	})
}

func (m *MySQL) connect() (*client.Conn, error) {
	return client.Connect(m.GetAddress(), "root", "", "", func(conn *client.Conn) error {
		return conn.SetCapability(mysql.CLIENT_MULTI_STATEMENTS)
	})
}

// Connect returns a connection as root, which is closed when t ends.
func (m *MySQL) Connect(t T) *client.Conn {
	t.Helper()
	conn, err := m.connect()
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

// RunSQL runs semicolon-separated statements on a new connection. It returns the selected rows in the server's text
// representation, with NULL as "NULL".
func (m *MySQL) RunSQL(t T, statements string) [][]string {
	t.Helper()
	conn, err := m.connect()
	require.NoError(t, err)
	defer conn.Close()
	var rows [][]string
	_, err = conn.ExecuteMultiple(statements, func(result *mysql.Result, err error) {
		require.NoError(t, err, "running %.500s", statements)
		if result.Resultset == nil {
			return
		}
		for _, data := range result.RowDatas {
			rows = append(rows, decodeTextRow(t, data))
		}
	})
	require.NoError(t, err)
	return rows
}

// decodeTextRow decodes a row of the text protocol. The client library would parse some columns as floats.
func decodeTextRow(t T, data []byte) (row []string) {
	for len(data) > 0 {
		value, isNull, size, err := mysql.LengthEncodedString(data)
		require.NoError(t, err)
		if isNull {
			value = []byte("NULL")
		}
		row, data = append(row, string(value)), data[size:]
	}
	return row
}
