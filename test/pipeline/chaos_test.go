//go:build real

package pipeline_test

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/status"
	"tallygate/test/servers"
)

func TestCasesEqualInjectedFaultsUnderBrokerWorkerAndDatabaseFailures(t *testing.T) {
	f := newFixture(t)
	f.kafka = servers.StartKafka(t, servers.KafkaOptions{IDs: []int{1, 2, 3}})
	orders := newWorkload(f)
	booksRelay := servers.StartRelay(t, mysql.GetAddress())
	f.writeConfig(`
databases: {pay: {url: "${SHOP_URL}"}, books: {url: ` + booksRelay.GetMySQLURL() + `, replica: "${SHOP_URL}"}}
sources: {pay: {database: pay, table: $_pay.payment}, ledger: {database: books, table: $_books.entry}}` + workloadRule + `
stages: {filter: {partitions: 4}, map: {partitions: 4}, match: {partitions: 6}, alert: {partitions: 2}}`)
	capturer := f.startWorker("ingest")
	workers := []*worker{f.startWorker("filter", "map", "match", "alert"),
		f.startWorker("filter", "map", "match", "alert")}
	f.waitForStage("match", "to have two workers", func(stage status.Stage) bool { return stage.WorkerCount == 2 })
	f.expectCases()

	failures := []func(){
		func() { f.kafka.Brokers[1].Kill() },
		func() {
			f.kafka.Brokers[1].Restart(t)
			workers[0].Suspend(t)
			f.waitForStage("match", "to evict the suspended worker", func(stage status.Stage) bool {
				return stage.WorkerCount == 1
			})
			f.waitForRuleWatermarks(time.Now())
			workers[0].Resume(t)
		},
		func() {
			booksRelay.Disconnect()
			f.waitForSourceWatermark("pay", time.Now().Add(10*grace))
			booksRelay.Reconnect()
		},
		func() {
			workers[1].Kill()
			require.NoError(t, os.RemoveAll(workers[1].dataDirectory))
			workers[1].restart(f)
		},
	}
	killCount := selectSize(2, 21)
	for i := range killCount {
		failures = append(failures, func() { []*worker{capturer, workers[0], workers[1]}[i%3].restart(f) })
	}
	orders.random.Shuffle(len(failures)-2, func(i, j int) { failures[i+2], failures[j+2] = failures[j+2], failures[i+2] })
	transactionCount := selectSize(60, 1000)
	for i, injectFailure := range failures {
		// Each failure is injected in the middle of a burst of writes, while records are in flight.
		startTime, burstSize := time.Now(), transactionCount*(i+1)/len(failures)-transactionCount*i/len(failures)
		for j := range burstSize {
			if j == burstSize/2+1 {
				injectFailure()
			}
			orders.writeTransaction(1)
		}
		f.waitForRuleWatermarks(startTime)
		workers[0].WaitForLog(t, "joined stage=match")
		workers[1].WaitForLog(t, "joined stage=match")
	}

	orders.expectFaults()
	t.Logf("measured: %d changes, %d cases, %d kills", orders.changeCount, len(orders.faultKeys), killCount+1)
}
