//go:build real

package ingest

import (
	"crypto/rand"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

// readExample returns the topology of examples/name. replacements are pairs of old and new text.
func readExample(t *testing.T, name string, replacements ...string) string {
	text, err := os.ReadFile(servers.ResolveRepositoryPath(t, "examples/"+name+"/topology.yaml"))
	require.NoError(t, err)
	return strings.NewReplacer(replacements...).Replace(string(text))
}

func formatTime(t time.Time) string { return t.Format(time.RFC3339Nano) }

func (f *fixture) importFile(source, fileName, content, periodEnd string, flags ...string) servers.Result {
	path := servers.WriteFile(f.t, fileName, content)
	return f.runCommand(append([]string{"import", source, path, "--through", periodEnd}, flags...)...)
}

func (f *fixture) requireImport(source, fileName, content, periodEnd string, flags ...string) (stdout string) {
	f.t.Helper()
	result := f.importFile(source, fileName, content, periodEnd, flags...)
	require.Zero(f.t, result.ExitCode, result.Stderr)
	return result.Stdout
}

func TestImportReconcilesSettlementFiles(t *testing.T) {
	t.Parallel()
	f := newFixture(t, sharedServers[servers.MySQL84]())
	f.runSQL(`CREATE TABLE orders (id INT PRIMARY KEY, no CHAR(1), status CHAR(4), amount DECIMAL(9,2));
		CREATE TABLE entry (id INT PRIMARY KEY, order_no CHAR(1), amount DECIMAL(9,2))`)
	f.writeTopology(readExample(t, "settlement-file",
		"${SHOP_URL}", "$URL", "shop.orders", "$S.orders", "books.entry", "$S.entry", "48h", "3s"))
	f.runSQL(`INSERT INTO orders VALUES (1, 'A', 'PAID', 25), (2, 'B', 'PAID', 40), (3, 'C', 'PAID', 4.5);
		INSERT INTO entry SELECT id, no, amount FROM orders`)
	periodEnd := formatTime(time.Now()) // It precedes the snapshot, so no grace period ends within the first file.
	f.startRoles(pipelineRoles...)
	f.waitForCatchUp("ledger")

	const header = "\ufeffDaily settlement\r\nKind;Ref;Gross\r\n"
	const original = header + "charge;A;25,00\r\ncharge;C;4,50\r\ncharge;C;4,50\r\ncharge;Z;9,00\r\n"
	invalid := f.importFile("psp", "day1.csv", header+"charge;Y;1,00\r\ncharge;X;n/a\r\n", periodEnd)
	require.Equal(t, 2, invalid.ExitCode)
	require.Contains(t, invalid.Stderr, `day1.csv: line 4: column gross: "n/a" is not a number`)
	require.Contains(t, f.requireImport("psp", "day1.csv", original, periodEnd), "4 rows imported")
	require.Contains(t, f.requireImport("psp", "day1.csv", original, periodEnd), "0 rows added, 0 retracted")
	require.Contains(t, f.requireImport("psp", "day1 (1).csv", original, periodEnd), "0 rows added")

	graceEnd := time.Now().Add(4 * time.Second)
	f.waitUntil("the end of the grace period", func() bool { return f.getWatermark("orders").After(graceEnd) })
	require.Empty(t, f.listCases("settled"), "no case opens before the next file advances the watermark")
	f.requireImport("psp", "day4.csv", header, "now")
	f.requireCases("settled", "B open 40.00", "C open -4.50", "Z open -9.00")

	const corrected = header + "charge;A;25,00\ncharge;B;40,00\ncharge;C;4,50\ncharge;Z;9,00\n"
	require.Contains(t, f.importFile("psp", "fixed.csv", corrected, periodEnd).Stderr, "give --replaces day1.csv")
	output := f.requireImport("psp", "fixed.csv", corrected, periodEnd, "--replaces", "day1.csv")
	require.Contains(t, output, "1 rows added, 1 retracted, 3 unchanged")
	f.requireCases("settled", "B resolved 40.00", "C resolved -4.50", "Z open -9.00")
}

func TestImportReplacesCumulativeFile(t *testing.T) {
	t.Parallel()
	f := newFixture(t, nil)
	topic, gate := f.name+".usage", servers.FormatAddress(servers.ReservePorts(t, 3))
	kafka.CreateTopic(t, topic, 2)
	f.writeTopology(readExample(t, "cloud-cost", "usage.records", topic, "gate:", "gate:\n  listen: "+gate, "36h", "2s"))
	f.startRoles(append([]string{"proxy"}, pipelineRoles...)...).WaitForPort(t, gate)
	startTime := time.Now()
	producer := kafka.NewClient(t, kgo.SeedBrokers(gate), kgo.DefaultProduceTopic(topic))
	for _, value := range []string{
		`{"Id":1,"Name":"Service A","Day":"d1","Cost":0.10,"Timestamp":0}`,
		`{"Id":2,"Name":"Service A","Day":"d1","Cost":0.20}`,
		`{"Id":3,"Name":"Service B","Day":"d1","Cost":5}`,
	} {
		require.NoError(t, producer.ProduceSync(t.Context(), &kgo.Record{Value: []byte(value), Timestamp: startTime}).FirstErr())
	}
	servers.WaitUntil(t, "the violation", func() bool {
		return strings.Contains(f.runCommand("violations", "list", "--output", "json").Stdout, `"team":"billing"`)
	})
	const header, rows = "service,day,cost\n", "Service A,d1,0.31\nService C,d1,0\n"
	f.requireImport("bill", "earlier.csv", header, formatTime(startTime))
	f.requireImport("bill", "bill.csv", header+rows+"Service B,d1,5.02\n", formatTime(time.Now().Add(time.Hour)))
	f.requireCases("billed", `["Service B","d1"] open 0.02`)
	output := f.requireImport("bill", "bill.csv", header+rows+"Service B,d1,5.00\n", formatTime(time.Now().Add(2*time.Hour)))
	require.Contains(t, output, "replaces bill.csv")
	f.requireCases("billed", `["Service B","d1"] resolved 0.02`)
}

func TestInterruptedImportIsAtomicAndResumable(t *testing.T) {
	t.Parallel()
	f := newFixture(t, nil)
	f.brokers, f.topicObserver = kafkaRelay.Address, newTopicObserver(t, f.name)
	f.writeTopology("sources: {psp: {file: jsonl}}")
	// attemptBytes exceeds one batch. Each pair of rows has 32 incompressible bytes, counting its digest, so the two
	// interrupted attempts together cannot send all rows.
	const pairCount, attemptBytes = 100_000, 1_200_000
	var text strings.Builder
	for range pairCount {
		fmt.Fprintf(&text, "{\"ref\":%q}\n{\"ref\":%[1]q}\n", rand.Text())
	}
	path := servers.WriteFile(t, "big.jsonl", text.String())
	importArgs := []string{"import", "psp", path, "--through", formatTime(time.Now())}

	for _, signal := range []os.Signal{os.Interrupt, os.Kill} {
		kafkaRelay.StallAfter(attemptBytes)
		process := servers.StartTallygate(t, append([]string{"-f", f.topologyPath}, importArgs...)...)
		process.WaitUntil(t, "the relay to stall the import", kafkaRelay.IsStalled)
		process.Signal(t, signal)
		exitCode := process.Wait(t)
		if signal == os.Interrupt {
			require.Equal(t, 2, exitCode)
			require.Regexp(t, `^tallygate: interrupted: .*run the same command again\n$`, process.ReadLog())
		}
		kafkaRelay.Reconnect()
		require.Contains(t, f.importFile("psp", "next.jsonl", "", "now").Stderr, "the import of big.jsonl has not finished")
		f.waitForChanges(1)
		require.Empty(t, f.watermarks)
	}
	require.Contains(t, f.requireCommand(importArgs...), "an interrupted import is finished: 200000 rows")
	require.Contains(t, f.requireCommand(importArgs...), "0 rows added")
	f.waitUntil("the watermark", func() bool { return f.getWatermark("psp").Unix() > 0 })
	require.Len(t, f.listLiveRows("psp", ""), 2*pairCount)
}
