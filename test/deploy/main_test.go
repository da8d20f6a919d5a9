//go:build real

// Package deploy_test validates the files under deploy/ with each format's own tool. It also runs their topologies
// and command lines without containers: on loopback, with free ports and temporary directories.
package deploy_test

import (
	"net"
	"net/http"
	"net/http/cookiejar"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/config"
	"tallygate/test/servers"
)

const (
	consolePassword = "the-console-password"
	mysqlPassword   = "the-mysql-password"
	// stateDirectory and workDir are paths in the container image.
	stateDirectory   = "/var/lib/tallygate"
	workingDirectory = "/etc/tallygate"
)

// All tests share these servers. MySQL has the flags, user and tables of the Compose deployment.
var (
	kafka *servers.Kafka
	mysql *servers.MySQL
)

func TestMain(m *testing.M) {
	servers.Main(func(t servers.T) int {
		kafka = servers.StartKafka(t, servers.KafkaOptions{})
		kafka.CreateTopic(t, "orders", 1)
		service := loadComposeServices(t)["mysql"]
		// Restore MySQL's defaults, which StartMySQL overrides, so that compose.yaml has to set them.
		flags := append([]string{"--binlog-row-metadata=MINIMAL", "--gtid-mode=OFF"}, service.Command...)
		mysql = servers.StartMySQL(t, servers.MySQLOptions{Flags: flags})
		user, password := service.Environment["MYSQL_USER"], service.Environment["MYSQL_PASSWORD"]
		mysql.RunSQL(t, "CREATE USER "+user+" IDENTIFIED BY '"+password+"'")
		mysql.RunSQL(t, strings.TrimSpace(readRepositoryFile(t, "deploy/compose/shop.sql")))
		return m.Run()
	})
}

func readRepositoryFile(t servers.T, name string) string {
	text, err := os.ReadFile(servers.ResolveRepositoryPath(t, name))
	require.NoError(t, err)
	return string(text)
}

// runCommand runs cmd, requires exit code 0 and returns stdout.
func runCommand(t servers.T, cmd *exec.Cmd) string {
	t.Helper()
	result := servers.RunCommand(t, cmd)
	require.Zero(t, result.ExitCode, "%s\n%s%s", cmd, result.Stdout, result.Stderr)
	return result.Stdout
}

// deployment is a topology from deploy/, rewritten to use loopback addresses and a unique topic prefix.
type deployment struct {
	// original is the topology before the rewrite.
	original  *config.Topology
	directory string
	// gatePort is the gate's bootstrap port after the rewrite.
	gatePort int
}

func newDeployment(t *testing.T, text string) *deployment {
	original, err := config.Parse("topology.yaml", []byte(text))
	require.NoError(t, err)
	for _, address := range []string{original.Console.Listen, original.Gate.Listen} {
		require.True(t, strings.HasPrefix(address, "0.0.0.0:"), "%s cannot be reached from outside a container", address)
	}
	d := &deployment{original: original, gatePort: servers.ReservePorts(t, 2)}
	d.directory = filepath.Dir(servers.WriteFile(t, "topology.yaml", strings.NewReplacer(
		"\nkafka:\n", "\nkafka:\n  prefix: "+t.Name()+"\n",
		"kafka:9092", kafka.GetBootstrapServers(),
		original.Gate.Listen, servers.FormatAddress(d.gatePort),
		"advertise: "+original.Gate.Advertise, "advertise: 127.0.0.1",
	).Replace(text)))
	return d
}

// newCommand returns a command whose only environment variables are environment, as in a container.
func (d *deployment) newCommand(t *testing.T, environment []string, args ...string) *exec.Cmd {
	cmd := servers.NewTallygateCommand(t, args...)
	cmd.Dir, cmd.Env = d.directory, append([]string{}, environment...)
	return cmd
}

// startContainerCommand runs a container's command line, and returns the process and its HTTP address.
func (d *deployment) startContainerCommand(t *testing.T, environment, args []string) (*servers.Process, string) {
	require.Contains(t, args, "--data="+stateDirectory)
	address := servers.ReserveAddress(t)
	args = append(slices.Clone(args), "--data", t.TempDir(), "--listen", address)
	process := servers.StartProcess(t, strings.Join(args, " "), d.newCommand(t, environment, args...))
	process.WaitForPort(t, address)
	return process, address
}

func parsePort(t *testing.T, address string) int {
	_, text, err := net.SplitHostPort(address)
	require.NoError(t, err)
	port, err := strconv.Atoi(text)
	require.NoError(t, err)
	return port
}

// produceInvalidRecord produces an invalid record through the gate. It returns the bootstrap and broker ports that a
// producer would use with the original topology.
func (d *deployment) produceInvalidRecord(t *testing.T) []int {
	client := kafka.NewClient(t, kgo.SeedBrokers(servers.FormatAddress(d.gatePort)))
	record := &kgo.Record{Topic: "orders", Value: []byte(`{"order_no":"A-3","amount":0}`)}
	require.NoError(t, client.ProduceSync(t.Context(), record).FirstErr())
	metadata, err := kmsg.NewPtrMetadataRequest().RequestWith(t.Context(), client)
	require.NoError(t, err)
	bootstrap := parsePort(t, d.original.Gate.GetAdvertisedAddress())
	return []int{bootstrap, bootstrap + int(metadata.Brokers[0].Port) - d.gatePort}
}

func getStatusCode(t *testing.T, client *http.Client, url string) int {
	response, err := client.Get(url)
	require.NoError(t, err)
	defer response.Body.Close()
	return response.StatusCode
}

// logIn returns a client with an admin session. It also checks that authentication is required: otherwise the console
// would refuse to listen on a non-loopback address.
func logIn(t *testing.T, address string) *http.Client {
	jar, err := cookiejar.New(nil)
	require.NoError(t, err)
	client, api := &http.Client{Jar: jar}, "http://"+address+"/api/v1"
	require.Equal(t, http.StatusUnauthorized, getStatusCode(t, client, api+"/me"))
	credentials := strings.NewReader(`{"name":"admin","password":"` + consolePassword + `"}`)
	response, err := client.Post(api+"/login", "application/json", credentials)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
	require.Equal(t, http.StatusOK, getStatusCode(t, client, api+"/me"))
	return client
}
