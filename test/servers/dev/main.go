// Command dev keeps Kafka and MySQL running until it is interrupted.
package main

import (
	"fmt"

	"tallygate/test/servers"
)

const instructions = `Kafka and MySQL are running. Ctrl-C stops them and deletes their data.

In topology.yaml:

  kafka: {brokers: [%[1]s]}
  databases:
    shop: {url: "%[2]s"}

From another terminal:

  kcat -b %[1]s -L
  %[3]s --no-defaults -h 127.0.0.1 -P %[4]d -u root
`

func main() {
	servers.Main(func(t servers.T) int {
		t.Logf("Starting Kafka %s and MySQL %s", servers.KafkaVersion, servers.MySQL84)
		kafka := servers.StartKafka(t, servers.KafkaOptions{})
		db := servers.StartMySQL(t, servers.MySQLOptions{})
		clientPath := servers.FindMySQLProgram(t, servers.MySQL84, "mysql")
		fmt.Printf(instructions, kafka.GetBootstrapServers(), db.GetURL(), clientPath, db.Port)
		select {}
	})
}
