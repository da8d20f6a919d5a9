package proxy

import (
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/config"
	"tallygate/test/servers"
)

func TestClientDoesNotBypassGateAfterLeaderChangeOrNewBroker(t *testing.T) {
	f := newFixture(t, fixtureOptions{clusterOptions: []kfake.Opt{kfake.NumBrokers(3)}})
	client := f.newClient(kgo.ConsumeTopics("unchecked"), kgo.ConsumerGroup("g"), kgo.FetchMaxWait(50*time.Millisecond))
	_, _, err := f.cluster.AddNode(9, 0)
	require.NoError(t, err)
	for _, leader := range []int32{0, 1, 2, 9} {
		require.NoError(t, f.cluster.MoveTopicPartition("unchecked", 0, leader))
		require.NoError(t, f.produceValues(client, "unchecked", fmt.Sprint(leader)))
	}
	require.Equal(t, []string{"0", "1", "2", "9"}, f.readValues("unchecked"))
	require.Equal(t, "0", string(client.PollRecords(t.Context(), 1).Records()[0].Value))
}

func TestBrokerPortsAreOpenImmediatelyAfterRestart(t *testing.T) {
	f := newFixture(t, fixtureOptions{clusterOptions: []kfake.Opt{kfake.NumBrokers(3)}})
	f.stopGate()
	f.startGate()
	leader := int(f.cluster.LeaderFor("observe", 0))
	require.Zero(t, f.dialGate(1+leader).produceBatch("observe", encodeValues(validValue)).ErrorCode)
}

func TestPortsAreDerivedFromBrokerIDs(t *testing.T) {
	b := newBrokerRegistry(&config.Gate{Listen: "0.0.0.0:9092", Advertise: "lb:443", FirstBrokerID: 1001}, nil, nil)
	b.closeListeners()
	host, port := b.advertiseBroker(1003, "kafka-3", 9092)
	require.Equal(t, "lb:446", fmt.Sprint(host, ":", port))
	for _, id := range []int32{7, 70_000} {
		_, err := b.getPortOffset(id)
		require.ErrorContains(t, err, "set gate.first_broker")
		host, _ = b.advertiseBroker(id, "kafka", 9092)
		require.Equal(t, "lb", host)
	}
}

func TestNewerAPIVersionsRequestIsDowngraded(t *testing.T) {
	conn := newFixture(t, fixtureOptions{}).dialGate(0)
	request := &kmsg.ApiVersionsRequest{Version: 50, ClientSoftwareName: "a", ClientSoftwareVersion: "1"}
	conn.sendRequest(request)
	response := conn.readResponse(request).(*kmsg.ApiVersionsResponse)
	require.Equal(t, kerr.UnsupportedVersion.Code, response.ErrorCode)
	require.Zero(t, response.Version)
}

func TestUnsupportedOrMalformedRequestIsNotForwarded(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	duplicatePartition := newProduceRequest(9, -1, "reject", encodeValues(validValue))
	duplicatePartition.Topics = append(duplicatePartition.Topics, duplicatePartition.Topics[0])
	byID := newProduceRequest(13, -1, "", encodeValues(invalidValue))
	byID.Topics[0].TopicID = f.cluster.TopicInfo("reject").TopicID
	for _, frame := range [][]byte{
		encodeRequest(byID, 1), encodeRequest(duplicatePartition, 1), encodeRequest(&kmsg.EnvelopeRequest{}, 1),
		encodeRequest(&kmsg.SASLHandshakeRequest{Mechanism: "GSSAPI"}, 1),
		[]byte("\x06\x40\x00\x01"), []byte("GET / HTTP/1.1\r\n"), []byte("\x00\x00\x00\x00"),
	} {
		conn := f.dialGate(0)
		_, err := conn.Write(frame)
		require.NoError(t, err)
		conn.requireClosed()
	}
	require.Empty(t, f.readValues("reject"))
}

func TestFailedSASLHandshakeV0DoesNotBypassChecks(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	f.cluster.ControlKey(kmsg.SASLHandshake.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		return &kmsg.SASLHandshakeResponse{ErrorCode: kerr.IllegalSaslState.Code}, nil, true
	})
	conn, handshake := f.dialGate(0), &kmsg.SASLHandshakeRequest{Mechanism: "PLAIN"}
	conn.sendRequest(handshake)
	conn.readResponse(handshake)
	require.Equal(t, kerr.InvalidRecord.Code, conn.produceBatch("reject", encodeValues(invalidValue)).ErrorCode)
}

func TestAcksZeroGetsNoResponseAndIsForwardedAfterDisconnect(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn := f.dialGate(0)
	conn.sendRequest(newProduceRequest(9, 0, "unchecked", encodeValues(invalidValue)))
	conn.sendRequest(newProduceRequest(9, 0, "observe", encodeValues(invalidValue)))
	require.EqualValues(t, 1, conn.produceBatch("observe", encodeValues(validValue)).BaseOffset)
	for range 100 {
		conn.sendRequest(newProduceRequest(9, 0, "observe", encodeValues(invalidValue)))
	}
	conn.Close()
	violations, total := f.stopAndReadReports()
	require.Len(t, f.readValues("observe"), 102)
	require.EqualValues(t, 101, total.FailedCount)
	require.EqualValues(t, 2, violations[1].Offset)
}

func TestBrokerErrorWithAcksZeroClosesConnection(t *testing.T) {
	f := newFixture(t, fixtureOptions{clusterOptions: []kfake.Opt{kfake.NumBrokers(2)}})
	conn := f.dialGate(2 - int(f.cluster.LeaderFor("observe", 0)))
	conn.sendRequest(newProduceRequest(9, 0, "observe", encodeValues(validValue)))
	conn.requireClosed()
}

func TestShutdownDrainsInFlightRequests(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	arrived, release := make(chan struct{}), make(chan struct{})
	f.cluster.ControlKey(kmsg.Produce.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		f.cluster.DropControl()
		close(arrived)
		f.cluster.SleepControl(func() { <-release })
		return nil, nil, false
	})
	conn, request := f.dialGate(0), newProduceRequest(9, -1, "observe", encodeValues(invalidValue))
	conn.sendRequest(request)
	<-arrived
	go f.stopGate()
	servers.WaitUntil(t, "the port to close", func() bool {
		conn, err := net.Dial("tcp", f.getAddress())
		return err != nil || conn.Close() != nil
	})
	close(release)
	require.Zero(t, conn.readResponse(request).(*kmsg.ProduceResponse).Topics[0].Partitions[0].ErrorCode)
	conn.requireClosed()
	violations, _ := f.stopAndReadReports()
	require.Len(t, violations, 1)
}

func TestConnectionsAboveLimitAreClosed(t *testing.T) {
	f := newFixture(t, fixtureOptions{gateKeys: "max_connections: 1"})
	first := f.dialGate(0)
	require.Zero(t, first.produceBatch("unchecked", encodeValues(validValue)).ErrorCode)
	f.dialGate(0).requireClosed()
	require.Zero(t, first.produceBatch("unchecked", encodeValues(validValue)).ErrorCode)
	first.Close()
}

func TestReloadAppliesToOpenConnection(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn := f.dialGate(0)
	require.NotZero(t, conn.produceBatch("reject", encodeValues(invalidValue)).ErrorCode)
	require.Error(t, f.gate.Reload(&config.Topology{}))
	require.NotZero(t, conn.produceBatch("reject", encodeValues(invalidValue)).ErrorCode)
	require.NoError(t, f.gate.Reload(f.parseTopology("> 0", ">= 0")))
	require.Zero(t, conn.produceBatch("reject", encodeValues(invalidValue)).ErrorCode)
	conn.Close()
}
