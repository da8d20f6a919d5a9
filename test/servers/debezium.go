package servers

import (
	"fmt"
	"hash/crc32"
	"path/filepath"
	"slices"
	"strings"
)

// DebeziumVersion is the version of Debezium's MySQL connector.
const DebeziumVersion = "3.8.0.Final"

const jsonConverter = "org.apache.kafka.connect.json.JsonConverter"

// Connect is a standalone Kafka Connect worker that has Debezium's MySQL connector.
type Connect struct {
	*Process
	// URL is the base URL of the worker's REST API.
	URL string
}

// StartConnect starts a worker and its connectors. Each of properties is a worker property, written name=value.
func StartConnect(t T, kafka *Kafka, jvmFlags, properties []string, connectors ...map[string]string) *Connect {
	t.Helper()
	c := &Connect{URL: "http://" + ReserveAddress(t)}
	propertyFiles := []string{WriteFile(t, "worker.properties", strings.Join(append([]string{
		"bootstrap.servers=" + kafka.GetBootstrapServers(), "listeners=" + c.URL, "plugin.discovery=service_load",
		"offset.storage.file.filename=" + filepath.Join(t.TempDir(), "offsets"),
		"key.converter=" + jsonConverter, "value.converter=" + jsonConverter,
	}, properties...), "\n"))}
	for _, connector := range connectors {
		propertyFiles = append(propertyFiles, WriteFile(t, "connector.properties", joinPairs(connector, "=", "\n")))
	}
	classpath := FetchClasspath(t,
		"org.apache.kafka:connect-runtime:"+KafkaVersion, "io.debezium:debezium-connector-mysql:"+DebeziumVersion)
	const mainClass = "org.apache.kafka.connect.cli.ConnectStandalone"
	args := slices.Concat(jvmFlags, []string{"-cp", classpath, mainClass}, propertyFiles)
	c.Process = StartProcess(t, "Kafka Connect", NewCommand(t, "java", args...))
	c.WaitForLog(t, "Kafka Connect started")
	return c
}

// NewDebeziumConfig returns the configuration of a connector that writes tables to the topics name.schema.table.
func NewDebeziumConfig(kafka *Kafka, db *MySQL, name, tables string, includeSchemas bool) map[string]string {
	return map[string]string{
		"name":                   name,
		"connector.class":        "io.debezium.connector.mysql.MySqlConnector",
		"table.include.list":     tables,
		"include.schema.changes": "false",

		"database.hostname":  "127.0.0.1",
		"database.port":      fmt.Sprint(db.Port),
		"database.user":      "root",
		"database.password":  "",
		"database.server.id": fmt.Sprint(1<<30 + crc32.ChecksumIEEE([]byte(name))>>2),

		"database.connectionTimeZone":               "UTC",
		"database.forceConnectionTimeZoneToSession": "true",

		"topic.prefix":                                    name,
		"topic.creation.default.partitions":               "3",
		"topic.creation.default.replication.factor":       "1",
		"schema.history.internal.kafka.bootstrap.servers": kafka.GetBootstrapServers(),
		"schema.history.internal.kafka.topic":             name + ".history",

		"key.converter":                  jsonConverter,
		"key.converter.schemas.enable":   fmt.Sprint(includeSchemas),
		"value.converter":                jsonConverter,
		"value.converter.schemas.enable": fmt.Sprint(includeSchemas),
	}
}

// WithHeartbeats makes connector send up to one heartbeat per second. On an idle server it sends one only on each
// MySQL replication heartbeat, whose period depends on connect.keep.alive.interval.ms.
func WithHeartbeats(connector map[string]string) map[string]string {
	connector["heartbeat.interval.ms"], connector["connect.keep.alive.interval.ms"] = "1000", "5000"
	return connector
}
