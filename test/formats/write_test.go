//go:build real

package formats_test

import (
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/test/servers"
)

// storedCases are the cases in every sample.
var storedCases = []string{
	"booked B acknowledged 0.01", "booked C resolved 30", "booked D accepted 40",
	"stocked S open -1", "modest A-1005 open 1.00",
}

func TestWriteSample(t *testing.T) {
	t.Parallel()
	kafka := servers.StartKafka(t, servers.KafkaOptions{Properties: map[string]string{
		"log.initial.task.delay.ms":       "0",
		"log.retention.check.interval.ms": "86400000",
		"log.cleaner.backoff.ms":          "86400000",
	}})
	for _, topic := range []string{"pay", "ledger", "refund", "usage", "visit"} {
		kafka.CreateTopic(t, topic, 1)
	}
	in := newInstallation(t, kafka.GetBootstrapServers(), "writing")
	in.binaryPath = *writerBinary
	in.copyFile("testdata/topology.yaml", "topology.yaml")
	in.copyFile("../../examples/demo/binlog.000001", "binlog.000001")
	gateAddress := servers.FormatAddress(servers.ReservePorts(t, 3))
	in.editTopology("127.0.0.1:9092", gateAddress)
	in.failingWebhook.SetStatus(http.StatusInternalServerError)
	process := in.startRoles("")
	process.WaitForLog(t, "joined stage=filter")
	in.populateTopics(process, kafka.NewClient(t, kgo.SeedBrokers(gateAddress)))
	require.Zero(t, process.Stop(t))
	in.forceCheckpoints()

	data := in.dumpCluster()
	for topic, partitions := range data.Topics {
		// The delay and dead-letter topics of all stages share one format, so some may be empty.
		if !strings.Contains(topic, ".delay-") && !strings.HasSuffix(topic, ".dead-letters") {
			require.NotEmpty(t, slices.Concat(partitions...), "the sample needs a record of %s", topic)
		}
	}
	in.writeJSON("kafka.json", data)
	in.writeJSON("answers.json", in.collectQueryOutputs())
	readSample(t, in.saveSample(".zip"))
}

// populateTopics makes the installation store each kind of record, and leaves pending work for the sample's readers.
func (in *installation) populateTopics(process *servers.Process, gateProducer *kgo.Client) {
	waitForOutput := func(command, text string) {
		process.WaitUntil(in, command+" to show "+text, func() bool { return strings.Contains(in.runCommand(command), text) })
	}
	waitForOutput("status", `"name":"booked","team":"payments","clock"`)
	waitForOutput("status", `"name":"stocked","team":"payments","clock"`)
	in.produceRecords("visit", `{"no":"V"}`)
	expiryTime := time.Now().Add(5 * time.Second) // More than twice the rule's `retain`.
	mysql.RunSQL(in, "UPDATE writing.stock SET units = -1")
	in.produceRecords("ledger", `{"id":1,"no":"A","amount":10}`, `{"id":2,"no":"B","amount":19.99}`)
	in.produceRecords("pay",
		`{"id":1,"no":"A","amount":10}`, `{"id":2,"no":"B","amount":20}`, `{"id":3,"no":"C","amount":30}`,
		`{"id":4,"no":"D","amount":40}`, `not JSON`, `{"id":5,"amount":50}`)
	for _, key := range []string{"B", "C", "D"} {
		waitForOutput("cases list", `"key":"`+key+`"`)
	}
	in.produceRecords("ledger", `{"id":3,"no":"C","amount":30}`)
	in.runCommand("cases ack --rule booked --key B --by sample")
	in.runCommand("cases comment --rule booked --key B --text looking --by sample")
	in.runCommand("cases accept --rule booked --key D --reason known --by sample")
	in.runCommand("silences add rule=booked key=Q --for 2000w --reason planned --by sample")
	waitForOutput("breakers list", `"tripped"`)

	// The file source's watermark stops within the grace period of key F, and before every payment.
	in.importFile("first.csv", "", "2020-01-02")
	in.importFile("second.csv", "F,60", "2020-01-03")
	in.produceRecords("refund", `{"order":7,"amount":170}`) // Its lookup finds no row, so it is retried after 24 hours.
	violatingRecord := &kgo.Record{Topic: "usage", Value: []byte(`{"cost":-1}`)}
	require.NoError(in, gateProducer.ProduceSync(in.Context(), violatingRecord).FirstErr())
	waitForOutput("dead-letters list", `"stage":"alert"`)
	in.runCommand("dead-letters redrive --stage filter --by sample")
	in.waitForCases(process, storedCases...)

	in.waitForWatermark(process, "visited", expiryTime)
	in.produceRecords("visit", `{"no":"V"}`)
	process.WaitUntil(in, "key V to be unverifiable", func() bool {
		return len(in.dumpCluster().Topics["tallygate.unverifiable"][0]) > 0
	})

	in.editTopology("sum(entries.yuan) < 499", "sum(entries.yuan) <= 499")
	in.runCommand("apply --wait --by sample")
	in.runCommand("sources pause stock") // The sample's readers use a different MySQL server.
	in.oncallWebhook.WaitForRequest(in, "case.resolved")
}

// forceCheckpoints triggers checkpoints by shortening the retention of the stateful stages' input topics.
func (in *installation) forceCheckpoints() {
	inputTopics := []string{"tallygate.filtered", "tallygate.mapped", "tallygate.notices"}
	retention := []kadm.AlterConfig{{Name: "retention.ms", Value: new("6000")}}
	_, err := kadm.NewClient(in.client).AlterTopicConfigs(in.Context(), retention, inputTopics...)
	require.NoError(in, err)
	process := in.startRoles("filter map match alert")
	for _, topic := range inputTopics {
		process.WaitUntil(in, "a checkpoint of "+topic, func() bool {
			partitions := in.dumpCluster().Topics[topic+".checkpoints"]
			return !slices.ContainsFunc(partitions, func(records []record) bool { return len(records) < 2 })
		})
	}
	require.Zero(in, process.Stop(in))
}

// collectQueryOutputs returns the output of each query command, keyed by its command line.
func (in *installation) collectQueryOutputs() map[string]string {
	outputs := map[string]string{}
	for _, command := range []string{
		"cases list --state all", "violations list", "violations stats", "violations quarantined --all",
		"silences list --all", "breakers list", "dead-letters list", "apply history", "stats --since 2000w",
	} {
		outputs[command] = in.runCommand(command)
		require.NotEmpty(in, outputs[command], command)
	}
	for _, listCommand := range []string{"cases list --state all", "dead-letters list"} {
		for _, item := range servers.DecodeJSONLines[struct{ ID string }](in, outputs[listCommand]) {
			command := strings.Fields(listCommand)[0] + " show " + item.ID
			outputs[command] = in.runCommand(command)
		}
	}
	for _, stage := range []string{"filter", "map", "reread", "match"} {
		command := "tap " + stage + " --from 0 --exit --clocks"
		outputs[command] = in.runCommand(command)
	}
	return outputs
}
