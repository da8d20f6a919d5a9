package main

import (
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/test/servers"
)

const (
	kroxyliciousVersion = "0.12.0"
	kroxyliciousConfig  = `
filterDefinitions:
  - name: records
    type: RecordValidation
    config: {rules: [], defaultRule: {valueRule: {%s}}}
defaultFilters: [records]
virtualClusters:
  - name: bench
    targetCluster: {bootstrapServers: "%s"}
    clusterNetworkAddressConfigProvider: {type: Loopback, config: {port: %d}}
`
	// usageSchema has the gate's rules, except the comparison of two fields, which JSON Schema cannot express. It
	// allows a Timestamp of 0, since Kroxylicious would reject the entire batch of an invalid record.
	usageSchema = `{"$schema": "http://json-schema.org/draft-07/schema#", "type": "object",
"required": ["Name", "Cost", "Currency", "Start", "End"], "properties": {
  "Name": {"type": "string", "minLength": 1}, "Timestamp": {"type": "integer", "minimum": 0},
  "Cost": {"type": "number", "minimum": 0}, "Currency": {"type": "string", "enum": ["CNY", "USD", "EUR"]}}}`
)

// startSyntaxPeer starts Kroxylicious with its cheapest validation, which reads no field.
func startSyntaxPeer(t servers.T, kafka *servers.Kafka) endpoint {
	return startKroxylicious(t, kafka, "syntacticallyCorrectJson: {validateObjectKeysUnique: false}", "{")
}

// startSchemaPeer starts Kroxylicious with usageSchema, which it fetches from a stub of Apicurio Registry.
func startSchemaPeer(t servers.T, kafka *servers.Kafka) endpoint {
	routes := http.NewServeMux()
	for path, body := range map[string]string{"1": usageSchema, "1/references": "[]"} {
		routes.HandleFunc("/apis/registry/v2/ids/globalIds/"+path, func(w http.ResponseWriter, _ *http.Request) {
			_, _ = io.WriteString(w, body)
		})
	}
	registry := httptest.NewServer(routes)
	t.Cleanup(registry.Close)
	return startKroxylicious(t, kafka,
		fmt.Sprintf("schemaValidationConfig: {apicurioGlobalId: 1, apicurioRegistryUrl: %q}", registry.URL), "{}")
}

// startKroxylicious starts Kroxylicious with rule. verifyLoad asserts that it rejects invalidValue, which shows that
// rule is active.
func startKroxylicious(t servers.T, kafka *servers.Kafka, rule, invalidValue string) endpoint {
	source, port := servers.ResolveRepositoryPath(t, "test/bench/kroxylicious"), servers.ReservePorts(t, 2)
	classpath := servers.CompileJava(t, servers.FetchClasspath(t,
		"io.kroxylicious:kroxylicious-runtime:"+kroxyliciousVersion,
		"io.kroxylicious:kroxylicious-record-validation:"+kroxyliciousVersion),
		source+"/Launch.java", source+"/Loopback.java")
	args := prependJVMFlags("-Xms512m", "-Xmx512m", "--enable-native-access=ALL-UNNAMED",
		"--sun-misc-unsafe-memory-access=allow",
		"-Dio.netty.leakDetection.level=disabled", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
		"-cp", source+string(os.PathListSeparator)+classpath, "Launch",
		fmt.Sprintf(kroxyliciousConfig, rule, kafka.GetBootstrapServers(), port))
	p := servers.StartProcess(t, "Kroxylicious", servers.NewCommand(t, "java", args...))
	p.WaitForLog(t, "serving")
	return endpoint{servers.FormatAddress(port), []*servers.Process{p}, func(t servers.T, load *usageLoad) {
		records := recordbatch.Encode(nil, recordbatch.None, []recordbatch.Record{{Value: []byte(invalidValue)}})
		require.ErrorIs(t, load.sendProduce(0, []kmsg.ProduceRequestTopicPartition{{Records: records}}),
			kerr.InvalidRecord)
	}}
}
