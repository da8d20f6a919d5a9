//go:build real

package pipeline_test

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/test/servers"
)

// The ACLs are those that the operations guide lists.
func TestDocumentedACLsAreSufficientOverTLSAndSASL(t *testing.T) {
	t.Parallel()
	const loginModule = "org.apache.kafka.common.security.scram.ScramLoginModule"
	f, authority := newFixture(t), servers.NewCertificateAuthority(t)
	f.kafka = servers.StartKafka(t, servers.KafkaOptions{
		Listeners: map[string]string{"SECURE": "SASL_SSL"},
		Properties: map[string]string{
			"authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
			"super.users":           "User:ANONYMOUS",
			"ssl.keystore.type":     "PEM", "ssl.keystore.location": servers.WriteFile(t, "broker.pem",
				authority.IssueCertificate(t, "broker")),
			"listener.name.secure.sasl.enabled.mechanisms":        "SCRAM-SHA-512",
			"listener.name.secure.scram-sha-512.sasl.jaas.config": loginModule + " required;",
		},
		FormatArgs: []string{"--add-scram", "SCRAM-SHA-512=[name=tally,password=s3cr3t]"},
	})
	f.createSourceTopics(1)
	f.env = append(f.env, "KAFKA_PASSWORD=s3cr3t")
	f.writeConfig(topicSources + fmt.Sprintf(`
kafka:
  brokers: [%s]
  prefix: $_
  tls: {ca: %s}
  sasl: {mechanism: scram-sha-512, username: tally, password: "${KAFKA_PASSWORD}"}`,
		f.kafka.ListAddresses("SECURE")[0], authority.CertificatePath))
	result := f.runCommand("apply")
	require.Equal(t, 2, result.ExitCode)
	require.Contains(t, result.Stderr, "uthoriz")

	f.env = append(f.env, "KAFKA_PASSWORD=wrong")
	for _, command := range [][]string{{"status"}, {"run", "--listen", servers.ReserveAddress(t)}} {
		result = f.runCommand(command...)
		require.Equal(t, 2, result.ExitCode)
		require.Contains(t, result.Stderr, "SASL Authentication Failed")
	}
	f.env = f.env[:len(f.env)-1]

	request := kmsg.NewPtrCreateACLsRequest()
	addACLs := func(resourceType kmsg.ACLResourceType, prefix string, operations ...kmsg.ACLOperation) {
		for _, operation := range operations {
			request.Creations = append(request.Creations, kmsg.CreateACLsRequestCreation{
				ResourceType: resourceType, ResourceName: prefix, ResourcePatternType: kmsg.ACLResourcePatternTypePrefixed,
				Principal: "User:tally", Host: "*", Operation: operation, PermissionType: kmsg.ACLPermissionTypeAllow,
			})
		}
	}
	addACLs(kmsg.ACLResourceTypeTopic, f.prefix+".",
		kmsg.ACLOperationRead, kmsg.ACLOperationWrite, kmsg.ACLOperationCreate, kmsg.ACLOperationDelete,
		kmsg.ACLOperationAlter, kmsg.ACLOperationAlterConfigs)
	addACLs(kmsg.ACLResourceTypeGroup, f.prefix+".", kmsg.ACLOperationRead)
	addACLs(kmsg.ACLResourceTypeTopic, f.prefix+"-", kmsg.ACLOperationRead, kmsg.ACLOperationDescribeConfigs)
	for _, result := range sendRequest(f, request.RequestWith).Results {
		require.Zero(t, result.ErrorCode)
	}
	servers.WaitUntil(t, "the ACLs to take effect", func() bool { return f.runCommand("apply").ExitCode == 0 })

	process := f.startWorker()
	f.produce(f.newRecord("pay", 1, "A", 5, time.Now()))
	f.waitForNotification("case.opened", formatKeyField("A"))
	f.editConfig("filter: {partitions: 2}, map: {partitions: 2}, match: {partitions: 3}",
		"filter: {partitions: 3}, map: {partitions: 2}, match: {partitions: 2}")
	f.editConfig("grace: 1s", "grace: 1s, retain: 60d")
	f.mustRun("apply", "--wait")
	process.WaitForLog(t, "the old topics are deleted")
	f.expectCases("A open 5")
	require.Empty(t, f.runBacktest())
}
