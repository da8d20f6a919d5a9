package main

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

const latencyTopology = `
receivers: {hook: {webhook: "%s"}}
teams: {payments: {receivers: [hook]}}
%s
rules:
  settled:
    sides:
      pay: {filter: "row.status == 'PAID'", key: row.order_no, map: {amount: row.fen / 100}}
      ledger: {key: row.order_no, map: {amount: row.fen / 100}}
    grace: %s
`

const (
	latencyGrace         = 5 * time.Second
	latencyGoal          = time.Second
	latencyRoundDuration = 10 * time.Second
	// Orders are written in bursts. About one burst in burstsPerFault has a payment without a ledger entry.
	burstInterval  = 20 * time.Millisecond
	burstsPerFault = 4
)

// orderWriter writes the payments of the orders in [first, end), and the ledger entries of all but faultyOrder.
type orderWriter func(first, end, faultyOrder int)

// benchLatency measures the time from the end of a fault's grace period to its notification, under a steady load.
func benchLatency(t servers.T, b *bench) {
	kafka := startBroker(t)
	for _, workload := range []struct {
		name  string
		start func(servers.T, *servers.Kafka) (sources string, write orderWriter)
	}{{"binlog", startTables}, {"topics", startTopics}} {
		b.runWorkload(t, workload.name, func(t servers.T) {
			sources, write := workload.start(t, kafka)
			b.measureLatency(t, workload.name, kafka, sources, write)
		})
	}
}

func formatOrderNumber(i int) string { return string(appendKey(nil, uint64(i))) }

const latencyMemo = "Settlement of an order of three items from the autumn catalogue, " +
	"paid by wallet through the merchant's own checkout page"

func startTopics(t servers.T, kafka *servers.Kafka) (string, orderWriter) {
	prefix := newPrefix(t, kafka)
	kafka.CreateTopic(t, prefix+".pay", partitionCount)
	kafka.CreateTopic(t, prefix+".ledger", partitionCount)
	client := kafka.NewClient(t, kgo.ProducerLinger(0))
	sources := fmt.Sprintf("sources: {pay: {topic: %s.pay, id: row.id}, ledger: {topic: %[1]s.ledger, id: row.id}}",
		prefix)
	return sources, func(first, end, faultyOrder int) {
		var records []*kgo.Record
		for i := first; i < end; i++ {
			key := fmt.Append(nil, i)
			value := fmt.Appendf(nil, `{"id":%d,"order_no":%q,"status":"PAID","fen":%d,"memo":%q}`, i,
				formatOrderNumber(i), i%500_000+1, latencyMemo)
			records = append(records, &kgo.Record{Topic: prefix + ".pay", Key: key, Value: value})
			if i != faultyOrder {
				records = append(records, &kgo.Record{Topic: prefix + ".ledger", Key: key, Value: value})
			}
		}
		require.NoError(t, client.ProduceSync(context.Background(), records...).FirstErr())
	}
}

// startTables creates the tables with an index on the key, so that each case waits for its re-read.
func startTables(t servers.T, _ *servers.Kafka) (string, orderWriter) {
	db := startNonDurableMySQL(t)
	db.RunSQL(t, `CREATE DATABASE shop; USE shop;
		CREATE TABLE pay (id BIGINT PRIMARY KEY, order_no VARCHAR(32), status VARCHAR(16), fen BIGINT,
			memo VARCHAR(255), KEY (order_no));
		CREATE TABLE ledger LIKE pay`)
	conn := db.Connect(t)
	sources := fmt.Sprintf("databases: {shop: {url: %q}}\n", db.GetURL()) +
		"sources: {pay: {table: shop.pay}, ledger: {table: shop.ledger}}"
	return sources, func(first, end, faultyOrder int) {
		for _, table := range []string{"pay", "ledger"} {
			var rows []string
			for i := first; i < end; i++ {
				if table == "pay" || i != faultyOrder {
					rows = append(rows,
						fmt.Sprintf("(%d,%q,'PAID',%d,%q)", i, formatOrderNumber(i), i%500_000+1, latencyMemo))
				}
			}
			_, err := conn.Execute("INSERT INTO shop." + table + " VALUES " + strings.Join(rows, ","))
			require.NoError(t, err)
		}
	}
}

// startWithWebhook starts every role, and returns when the webhook has been notified of a first fault.
func startWithWebhook(
	t servers.T, kafka *servers.Kafka, sources string, write orderWriter,
) (*servers.Process, *servers.Webhook) {
	hook := servers.StartWebhook(t)
	file := servers.WriteFile(t, "topology.yaml",
		formatDeploymentYAML(t, kafka, newPrefix(t, kafka))+
			fmt.Sprintf(latencyTopology, hook.URL, sources, latencyGrace))
	p := servers.StartTallygate(t, "run", "-f", file, "--data", t.TempDir())
	write(0, 2, 0)
	hook.WaitForRequest(t, formatOrderNumber(0))
	return p, hook
}

func (b *bench) measureLatency(t servers.T, workload string, kafka *servers.Kafka, sources string, write orderWriter) {
	p, hook := startWithWebhook(t, kafka, sources, write)
	stopMeter := startMeter(t, kafka, p)
	faultTimes, changeCount := b.runSteadyLoad(write)
	usage := stopMeter(changeCount)
	rate := usage.recordCount / usage.wallSeconds
	require.Greater(t, rate, 0.99*float64(b.getSize(12_000)), "the load generator did not reach the target rate")

	arrivalTimes := map[string]time.Time{}
	p.WaitUntil(t, "a notification of each fault", func() bool {
		for _, request := range hook.ListRequests() {
			var notification struct {
				Type string
				Keys []string
			}
			require.NoError(t, json.Unmarshal([]byte(request.Body), &notification))
			for _, key := range notification.Keys {
				_, isInjected := faultTimes[key]
				require.True(t, key == formatOrderNumber(0) || isInjected && notification.Type == "case.opened",
					"unexpected notification: %s", request.Body)
				arrivalTimes[key] = request.Time
			}
		}
		return len(arrivalTimes) > len(faultTimes)
	})
	var latencies []float64
	for key, writeTime := range faultTimes {
		if !writeTime.IsZero() {
			latencies = append(latencies, arrivalTimes[key].Sub(writeTime.Add(latencyGrace)).Seconds())
		}
	}
	slices.Sort(latencies)
	require.NotEmpty(t, latencies)
	p99 := latencies[len(latencies)*99/100]
	fmt.Printf("\n%s, %s: %.0f changes/s, %.2f cores, %.0f MB; "+
		"seconds from the end of the grace to the notice, of %d faults: "+
		"lowest %.2f, median %.2f, p99 %.2f, highest %.2f\n",
		b.pathName, workload, rate, usage.cpuSeconds/usage.wallSeconds, usage.peakMB, len(latencies), latencies[0],
		getMedian(latencies), p99, latencies[len(latencies)-1])
	b.reportCount++
	b.recordResult(t, result{b.pathName, workload, "the limit of " + latencyGoal.String(), "p99 latency",
		latencyGoal.Seconds() / p99, 1})
}

// runSteadyLoad writes during a warm-up round, the measured rounds, and the maximum delay of their last notification.
// faultTimes has the time just before each fault was written, or zero if that was outside the measured rounds.
func (b *bench) runSteadyLoad(write orderWriter) (faultTimes map[string]time.Time, changeCount int) {
	faultTimes = map[string]time.Time{}
	random, startTime := rand.New(rand.NewPCG(b.seed, 0)), time.Now()
	ordersPerBurst := max(2, b.getSize(12_000)/2/int(time.Second/burstInterval))
	measurementEnd := latencyRoundDuration * time.Duration(1+b.roundCount)
	loadEnd, first := measurementEnd+latencyGrace+2*latencyGoal, 2
	for elapsed := time.Duration(0); elapsed < loadEnd; elapsed += burstInterval {
		time.Sleep(time.Until(startTime.Add(elapsed)))
		faultyOrder := -1
		if random.IntN(burstsPerFault) == 0 {
			faultyOrder, changeCount = first, changeCount-1
			faultTimes[formatOrderNumber(faultyOrder)] = time.Time{}
			if elapsed >= latencyRoundDuration && elapsed < measurementEnd {
				faultTimes[formatOrderNumber(faultyOrder)] = time.Now()
			}
		}
		write(first, first+ordersPerBurst, faultyOrder)
		first += ordersPerBurst
		changeCount += 2 * ordersPerBurst
	}
	return faultTimes, changeCount
}
