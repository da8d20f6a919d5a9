//go:build real

package gate

import (
	"crypto/tls"
	"encoding/base64"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/IBM/sarama"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	"github.com/twmb/franz-go/pkg/sasl/scram"

	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
	"tallygate/test/servers"
)

// connectionCounter counts a client's connections and SASL handshakes.
type connectionCounter struct{ connects, disconnects, handshakes atomic.Int64 }

func (c *connectionCounter) OnBrokerConnect(kgo.BrokerMetadata, time.Duration, net.Conn, error) {
	c.connects.Add(1)
}
func (c *connectionCounter) OnBrokerDisconnect(kgo.BrokerMetadata, net.Conn) { c.disconnects.Add(1) }

func (c *connectionCounter) OnBrokerE2E(_ kgo.BrokerMetadata, key int16, _ kgo.BrokerE2E) {
	if key == kmsg.SASLHandshake.Int16() {
		c.handshakes.Add(1)
	}
}

// startSASLGate starts a gate that has its own SASL credentials, and uses TLS to both clients and brokers.
func startSASLGate(t *testing.T) *gateProcess {
	return startGate(t, gateOptions{
		kafkaKeys: formatKafkaKeys(saslListener, "") + ", sasl: {username: gate, password: " + password + "}",
		gateKeys: fmt.Sprintf("tls: {cert: %s, key: %[1]s}",
			servers.WriteFile(t, "gate.pem", authority.IssueCertificate(t, "gate"))),
	})
}

func TestSASLAuthenticationAndReauthentication(t *testing.T) {
	g := startSASLGate(t)
	encode := base64.RawURLEncoding.EncodeToString
	claims := fmt.Appendf(nil, `{"sub":"alice","exp":%d}`, time.Now().Add(time.Hour).Unix())
	token := encode([]byte(`{"alg":"none"}`)) + "." + encode(claims) + "."
	alice := scram.Auth{User: "alice", Pass: password}
	for _, mechanism := range []sasl.Mechanism{
		plain.Auth{User: "alice", Pass: password}.AsMechanism(), alice.AsSha256Mechanism(), alice.AsSha512Mechanism(),
		oauth.Auth{Token: token}.AsMechanism(),
	} {
		t.Run(mechanism.Name(), func(t *testing.T) {
			topic, counter := createTopic(t, "quarantine"), new(connectionCounter)
			client := newFranzClient(t, g.getAddress(), kgo.DialTLSConfig(authority.NewClientConfig()),
				kgo.SASL(mechanism), kgo.WithHooks(counter))
			var sent []string
			for hasReauthenticated := false; !hasReauthenticated; {
				hasReauthenticated = counter.handshakes.Load() > counter.connects.Load()
				values := newMixedValues(len(sent), len(sent)+5)
				sent = append(sent, values...)
				require.NoError(t, produceValues(t, client, topic, values...).FirstErr())
				require.Less(t, len(sent), 100_000, "the client did not reauthenticate")
			}
			require.Equal(t, getExpectedValues("quarantine", sent), describeRecords(readCommitted(t, topic, len(sent))))
		})
	}

	wrongPassword := newFranzClient(t, g.getAddress(), kgo.DialTLSConfig(authority.NewClientConfig()),
		kgo.SASL(plain.Auth{User: "alice", Pass: "wrong"}.AsMechanism()))
	require.ErrorIs(t, wrongPassword.Ping(t.Context()), kerr.SaslAuthenticationFailed)
	require.NotContains(t, g.ReadLog(), password)
}

func TestSASLWithOtherLibraries(t *testing.T) {
	topic, g := createTopic(t, "mark"), startSASLGate(t)
	config := newSaramaConfig()
	config.ApiVersionsRequest = false
	config.Net.TLS.Enable, config.Net.TLS.Config = true, authority.NewClientConfig()
	config.Net.SASL.Enable, config.Net.SASL.Version = true, sarama.SASLHandshakeV0
	config.Net.SASL.User, config.Net.SASL.Password = "alice", password
	requireAcknowledged(t, newSaramaSender(t, g.getAddress(), config)(topic, newInvalidValue(0)))

	const saslSettings = "security.protocol=SASL_SSL,sasl.mechanism=SCRAM-SHA-512,"
	requireAcknowledged(t, startProducerProcess(t, newPythonCommand(t, g.getAddress())).sendValues(t, topic,
		saslSettings+"ssl.ca.location="+authority.CertificatePath+",sasl.username=alice,sasl.password="+password,
		[]string{newInvalidValue(1)})())
	requireAcknowledged(t, startProducerProcess(t, newJavaCommand(t, g.getAddress())).sendValues(t, topic,
		saslSettings+"ssl.truststore.type=PEM,ssl.truststore.location="+authority.CertificatePath+
			`,sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required `+
			`username="alice" password="`+password+`";`,
		[]string{newInvalidValue(2)})())
	require.Equal(t, getExpectedValues("mark", []string{newInvalidValue(0), newInvalidValue(1), newInvalidValue(2)}),
		describeRecords(readCommitted(t, topic, 3)))
}

func TestClientDoesNotInheritGateCredentials(t *testing.T) {
	g := startSASLGate(t)
	allow := kmsg.CreateACLsRequest{Creations: []kmsg.CreateACLsRequestCreation{{
		ResourceType: kmsg.ACLResourceTypeTopic, ResourceName: getUniqueName(t, ""),
		ResourcePatternType: kmsg.ACLResourcePatternTypePrefixed,
		Principal:           "User:guest", Host: "*", Operation: kmsg.ACLOperationDescribe,
		PermissionType: kmsg.ACLPermissionTypeAllow,
	}}}
	_, err := allow.RequestWith(t.Context(), cluster.NewClient(t))
	require.NoError(t, err)

	guest := newFranzClient(t, g.getAddress(), kgo.DialTLSConfig(authority.NewClientConfig()),
		kgo.DisableIdempotentWrite(),
		kgo.SASL(plain.Auth{User: "guest", Pass: password}.AsMechanism()))
	for _, mode := range modes {
		topic := createTopic(t, mode)
		getLeader(t, guest, topic) // This proves that the metadata request is authorized, and only the write is not.
		require.ErrorIs(t, produceValues(t, guest, topic, newInvalidValue(0)).FirstErr(), kerr.TopicAuthorizationFailed)
	}
	unauthenticated := newFranzClient(t, g.getAddress(), kgo.DialTLSConfig(authority.NewClientConfig()),
		kgo.RequestRetries(0))
	_, err = kmsg.NewPtrMetadataRequest().RequestWith(t.Context(), unauthenticated)
	require.Error(t, err)

	require.Zero(t, g.Stop(t))
	require.Empty(t, runViolationsCommand[violation.Rate](t, g, "stats"))
	require.Empty(t, runViolationsCommand[quarantine.Record](t, g, "quarantined", "--all"))
}

func TestClientDoesNotInheritGateCertificate(t *testing.T) {
	certificate := servers.WriteFile(t, "gate.pem", authority.IssueCertificate(t, "gate"))
	g := startGate(t, gateOptions{kafkaKeys: formatKafkaKeys(mutualListener, "cert: "+certificate+", key: "+certificate)})
	require.Contains(t, g.ReadLog(), "serving a broker", "the gate's own client authenticates")
	require.Error(t, newFranzClient(t, g.getAddress()).Ping(t.Context()))
}

func TestBrokerCAIsReloaded(t *testing.T) {
	readFile := func(file string) []byte {
		text, err := os.ReadFile(file)
		require.NoError(t, err)
		return text
	}
	topic, file := createTopic(t, "quarantine"), servers.WriteFile(t, "ca.pem",
		string(readFile(servers.NewCertificateAuthority(t).CertificatePath)))
	g := startGate(t, gateOptions{replacements: []string{authority.CertificatePath, file}, startupLog: "unknown authority"})
	client := newFranzClient(t, g.getAddress())
	require.Error(t, client.Ping(t.Context()))

	require.NoError(t, os.WriteFile(file, readFile(authority.CertificatePath), 0o600))
	servers.WaitUntil(t, "the new CA", func() bool { return client.Ping(t.Context()) == nil })
	// A marker proves that the gate's own Kafka client has reloaded the CA too.
	require.NoError(t, produceValues(t, client, topic, newInvalidValue(0)).FirstErr())
	require.Equal(t, []string{"marker"}, describeRecords(readCommitted(t, topic, 1)))
}

func TestListenerCertificateIsReloaded(t *testing.T) {
	file := servers.WriteFile(t, "gate.pem", authority.IssueCertificate(t, "old"))
	topic := createTopic(t, "observe")
	g := startGate(t, gateOptions{gateKeys: fmt.Sprintf("tls: {cert: %s, key: %[1]s, ca: %s}", file, authority.CertificatePath)})
	require.Error(t, newFranzClient(t, g.getAddress(),
		kgo.DialTLSConfig(authority.NewClientConfig())).Ping(t.Context()), "a client needs a certificate")

	certificate := []byte(authority.IssueCertificate(t, "client"))
	pair, err := tls.X509KeyPair(certificate, certificate)
	require.NoError(t, err)
	config, counter := authority.NewClientConfig(), new(connectionCounter)
	config.Certificates = []tls.Certificate{pair}
	client := newFranzClient(t, g.getAddress(), kgo.DialTLSConfig(config), kgo.WithHooks(counter))
	require.NoError(t, produceValues(t, client, topic, newValidValue(0)).FirstErr())
	getServerName := func() string {
		conn, err := tls.Dial("tcp", g.getAddress(), config)
		require.NoError(t, err)
		defer conn.Close()
		return conn.ConnectionState().PeerCertificates[0].Subject.CommonName
	}

	require.NoError(t, os.WriteFile(file, []byte("truncated"), 0o600))
	g.WaitForLog(t, "the previous certificates remain in use")
	require.Equal(t, "old", getServerName())
	require.NoError(t, os.WriteFile(file, []byte(authority.IssueCertificate(t, "new")), 0o600))
	servers.WaitUntil(t, "the new certificate", func() bool { return getServerName() == "new" })
	require.NoError(t, produceValues(t, client, topic, newValidValue(1)).FirstErr())
	require.Zero(t, counter.disconnects.Load())
}
