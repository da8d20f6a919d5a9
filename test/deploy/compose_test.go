//go:build real

package deploy_test

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/test/servers"
)

type composeService struct {
	Command     []string
	Environment map[string]string
	Ports       []struct {
		HostIP    string `json:"host_ip"`
		Published string
		Target    int
	}
	Volumes []struct{ Source, Target string }
}

// loadComposeServices validates and interpolates compose.yaml with Docker Compose, and returns its services by name.
func loadComposeServices(t servers.T) map[string]composeService {
	composeBinary := filepath.Join(servers.FetchCondaPackages(t, "compose-5", "docker-compose=5"), "docker-compose")
	composeFile := servers.ResolveRepositoryPath(t, "deploy/compose/compose.yaml")
	cmd := servers.NewCommand(t, composeBinary, "--file", composeFile, "config", "--format", "json")
	cmd.Env = append(os.Environ(), "MYSQL_PASSWORD="+mysqlPassword, "CONSOLE_PASSWORD="+consolePassword)
	var project struct{ Services map[string]composeService }
	require.NoError(t, json.Unmarshal([]byte(runCommand(t, cmd)), &project))
	return project.Services
}

func TestComposeDeploymentOpensCase(t *testing.T) {
	t.Parallel()
	container := loadComposeServices(t)["tallygate"]
	mounts := map[string]string{}
	for _, volume := range container.Volumes {
		mounts[volume.Target] = volume.Source
	}
	require.Contains(t, mounts, stateDirectory)
	text, err := os.ReadFile(filepath.Join(mounts[workingDirectory], "topology.yaml"))
	require.NoError(t, err)
	var environment []string
	for name, value := range container.Environment {
		environment = append(environment, name+"="+strings.Replace(value, "@mysql:3306", "@"+mysql.GetAddress(), 1))
	}
	d := newDeployment(t, string(text))
	process, address := d.startContainerCommand(t, environment, container.Command)
	logIn(t, address)

	var published []int
	for _, port := range container.Ports {
		require.Equal(t, d.original.Gate.Advertise, port.HostIP)
		require.Equal(t, strconv.Itoa(port.Target), port.Published)
		published = append(published, port.Target)
	}
	require.ElementsMatch(t, append(d.produceInvalidRecord(t), parsePort(t, d.original.Console.Listen)), published)

	runCommand(t, d.newCommand(t, environment, "validate", "--live"))
	for noun, expected := range map[string]string{"cases": "A-2", "violations": "amount"} {
		process.WaitUntil(t, noun, func() bool {
			return strings.Contains(servers.RunCommand(t, d.newCommand(t, environment, noun, "list")).Stdout, expected)
		})
	}
	require.Zero(t, process.Stop(t))
}

// The Kafka image converts each KAFKA_ variable to a broker property and runs the storage tool, which validates them.
func TestKafkaAcceptsComposeProperties(t *testing.T) {
	t.Parallel()
	properties := ""
	for name, value := range loadComposeServices(t)["kafka"].Environment {
		if name == "KAFKA_LOG_DIRS" {
			value = t.TempDir()
		}
		property := strings.ToLower(strings.ReplaceAll(strings.TrimPrefix(name, "KAFKA_"), "_", "."))
		properties += property + "=" + value + "\n"
	}
	classpath := servers.FetchClasspath(t, "org.apache.kafka:kafka_2.13:"+servers.KafkaVersion)
	cmd := servers.NewCommand(t, "java", "-cp", classpath, "kafka.tools.StorageTool", "format",
		"--cluster-id", "tallygate-compose-testA", "--config", servers.WriteFile(t, "server.properties", properties))
	require.Contains(t, runCommand(t, cmd), "Formatting")
}
