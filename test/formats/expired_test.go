//go:build real

package formats_test

import (
	"bytes"
	"flag"
	"fmt"
	"io/fs"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

// The first release deleted passing keys from its state after `retain`, by default 30 days, and left no marker.

var writeExpired = flag.Bool("write-expired", false,
	"write the sample of expired keys first; -binary must be the first release's")

func TestUpgradeRestoresExpiredKeys(t *testing.T) {
	if *writeExpired {
		writeScenario(t, "expired", (*installation).expireKeys)
	}
	forEachSample(t, "testdata/format-1/expired.zip", func(t *testing.T, sample fs.FS) {
		// The first plan is backdated to before the records, so that the test does not depend on the current date.
		in := openSample(t, sample, func(c clusterData) {
			firstPlan := &c.Topics["tallygate.plans"][0][0]
			require.Contains(t, string(firstPlan.Value), `"time":"2027-`)
			firstPlan.Value = bytes.Replace(firstPlan.Value, []byte(`"time":"2027-`), []byte(`"time":"2026-`), 1)
		})
		in.createShop()
		ids, process := in.listCaseIDs(), in.startRoles("ingest filter map match alert")
		in.waitForWatermark(process, "booked", time.Now())
		in.waitForCases(process, "booked B open 0.01", "tables F open 5")

		in.mysql.RunSQL(t, "DELETE FROM shop.entry WHERE id = 1")
		tombstone := &kgo.Record{Topic: "ledger", Key: []byte("1")}
		require.NoError(t, in.client.ProduceSync(t.Context(), tombstone).FirstErr())
		in.waitForCases(process, "booked A open 10", "booked B open 0.01", "tables E open 40", "tables F open 5")
		in.requireCleanStop(process, ids, "A", "E")
	})
}

// createShop starts a server whose GTID set is the same in every run, so that a stored position is valid on it.
func (in *installation) createShop() {
	in.mysql, in.schema = servers.StartMySQL(in, servers.MySQLOptions{}), "shop"
	for i, statement := range []string{
		"CREATE DATABASE shop",
		"CREATE TABLE shop.payment (id INT PRIMARY KEY, no CHAR(8), amount INT, KEY (no))",
		"CREATE TABLE shop.entry LIKE shop.payment",
		"INSERT shop.payment VALUES (1, 'E', 40), (2, 'F', 50)",
		"INSERT shop.entry VALUES (1, 'E', 40), (2, 'F', 45)",
	} {
		const setGTID = "SET gtid_next = '00000000-0000-0000-0000-000000000001:%d'; "
		in.mysql.RunSQL(in, fmt.Sprintf(setGTID, i+1)+statement)
	}
}

// expireKeys expires key E of two tables with a short `retain`, and key A of two topics with the default one.
func (in *installation) expireKeys(*kfake.Cluster) {
	in.createShop()
	in.copyFile("testdata/expired.yaml", "topology.yaml")
	newOldRecord := func(topic, key, value string) *kgo.Record {
		return &kgo.Record{Topic: topic, Timestamp: time.Now().AddDate(0, 0, -90), Key: []byte(key), Value: []byte(value)}
	}
	require.NoError(in, in.client.ProduceSync(in.Context(),
		newOldRecord("pay", "1", `{"id":1,"no":"A","amount":10}`),
		newOldRecord("pay", "2", `{"id":2,"no":"B","amount":20}`),
		newOldRecord("ledger", "1", `{"id":1,"no":"A","amount":10}`),
		newOldRecord("ledger", "2", `{"id":2,"no":"B","amount":19.99}`),
	).FirstErr())
	process := in.startRoles("ingest filter map match alert")
	in.waitForCases(process, "booked B open 0.01", "tables F open 5")
	in.waitForWatermark(process, "tables", time.Now().Add(6*time.Second)) // A key expires within twice its `retain`.
	in.waitForNotifications("B", "F")
	require.Zero(in, process.Stop(in))
}
