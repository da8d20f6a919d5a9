//go:build real

package servers_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"tallygate/test/servers"
)

func TestClusterServesSCRAMAndToleratesBrokerFailure(t *testing.T) {
	const loginModule = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
	kafka := servers.StartKafka(t, servers.KafkaOptions{
		IDs:       []int{1, 2, 1001},
		Listeners: map[string]string{"LOGIN": "SASL_PLAINTEXT"},
		Properties: map[string]string{
			"listener.name.login.sasl.enabled.mechanisms":        "SCRAM-SHA-256",
			"listener.name.login.scram-sha-256.sasl.jaas.config": loginModule,
		},
		FormatArgs: []string{"--add-scram", "SCRAM-SHA-256=[name=app,password=test]"},
	})
	kafka.CreateTopic(t, "orders", 1)
	client := kafka.NewClient(t, kgo.SeedBrokers(kafka.ListAddresses("LOGIN")...),
		kgo.SASL(scram.Auth{User: "app", Pass: "test"}.AsSha256Mechanism()))
	produceRecord := func() (offset int64) {
		record, err := client.ProduceSync(t.Context(), &kgo.Record{Topic: "orders"}).First()
		require.NoError(t, err)
		return record.Offset
	}

	assert.EqualValues(t, 0, produceRecord())
	kafka.Brokers[2].Kill()
	assert.EqualValues(t, 1, produceRecord())
	kafka.Brokers[2].Restart(t)
	assert.EqualValues(t, 2, produceRecord())
}

func TestDatabaseRetainsRowsAcrossRestart(t *testing.T) {
	for version, expectedVersion := range map[string]string{
		servers.MySQL80: "8.0.", servers.MySQL84: "8.4.", servers.MySQL96: "9.6.", servers.MariaDB: "MariaDB",
	} {
		t.Run(version, func(t *testing.T) {
			db := servers.StartMySQL(t, servers.MySQLOptions{Version: version})
			db.RunSQL(t, `CREATE DATABASE shop; CREATE TABLE shop.pay (yuan DECIMAL(9,2), note TEXT);
				INSERT INTO shop.pay VALUES (12.90, NULL), (1, '')`)
			db.Restart(t)
			assert.Equal(t, [][]string{{"12.90", "NULL"}, {"1.00", ""}}, db.RunSQL(t, "SELECT * FROM shop.pay"))
			assert.Contains(t, db.RunSQL(t, "SELECT VERSION()")[0][0], expectedVersion)
		})
	}
}
