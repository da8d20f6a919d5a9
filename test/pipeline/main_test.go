//go:build real

// Package pipeline_test tests the built binary end to end, against Apache Kafka and MySQL.
package pipeline_test

import (
	"os"
	"testing"

	"tallygate/test/servers"
)

// The tests share these servers. Each fixture has a unique prefix for its topics and schemas.
var (
	kafka *servers.Kafka
	mysql *servers.MySQL
)

// selectSize returns fullSize if TALLYGATE_FULL is set, and otherwise quickSize.
func selectSize(quickSize, fullSize int) int {
	if os.Getenv("TALLYGATE_FULL") != "" {
		return fullSize
	}
	return quickSize
}

func TestMain(m *testing.M) {
	servers.Main(func(t servers.T) int {
		kafka = servers.StartKafka(t, servers.KafkaOptions{Properties: map[string]string{
			"log.cleaner.backoff.ms": "500", "log.initial.task.delay.ms": "0", "auto.create.topics.enable": "false",
			"log.retention.check.interval.ms": "86400000",
		}})
		mysql = servers.StartMySQL(t, servers.MySQLOptions{Flags: []string{"--sync-binlog=0",
			"--innodb-flush-log-at-trx-commit=0"}})
		return m.Run()
	})
}
