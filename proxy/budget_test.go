package proxy

import (
	"encoding/binary"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/kafka/recordbatch"
	"tallygate/test/servers"
)

// smallBudget leaves 6 MiB for requests, and 4 MiB each for workspaces and the check queue.
const smallBudget = "memory_mib: 16"

// newPaddedValue returns a valid record value of about size bytes.
func newPaddedValue(size int) string { return validValue + strings.Repeat(" ", size) }

func (f *fixture) requireMemoryReleased() {
	f.stopGate()
	memory := f.gate.memory
	require.Zero(f, memory.requests.getUsedBytes()+memory.responses.getUsedBytes()+memory.workspaces.getUsedBytes())
	require.Zero(f, f.gate.queue.usedBytes)
}

func TestPartialRequestsDoNotStarveProducers(t *testing.T) {
	f := newFixture(t, fixtureOptions{gateKeys: smallBudget})
	request := encodeRequest(newProduceRequest(9, -1, "observe", encodeValues(newPaddedValue(900_000))), 1)
	var stalled []rawConn
	for range 10 {
		stalled = append(stalled, f.dialGate(0))
		_, err := stalled[len(stalled)-1].Write(request[:1000])
		require.NoError(t, err)
	}
	servers.WaitUntil(t, "a connection to wait for memory", func() bool {
		return f.gate.memory.requests.countWaiters() > 0
	})
	require.LessOrEqual(t, f.gate.memory.requests.getUsedBytes(), 7<<20)

	conn := f.dialGate(0)
	require.Zero(t, conn.produceBatch("observe", encodeValues(validValue)).ErrorCode)
	require.Zero(t, conn.produceBatch("observe", encodeValues(newPaddedValue(900_000))).ErrorCode)
	for _, connection := range append(stalled, conn) {
		connection.Close()
	}
	f.requireMemoryReleased()
}

// sendLargeFetch requests more records than the sockets can buffer, and does not read the response.
func (f *fixture) sendLargeFetch() (rawConn, *kmsg.FetchRequest) {
	conn := f.dialGate(0)
	for range 20 {
		require.Zero(f, conn.produceBatch("unchecked", encodeValues(newPaddedValue(1_000_000))).ErrorCode)
	}
	partition := kmsg.NewFetchRequestTopicPartition()
	partition.PartitionMaxBytes = 50 << 20
	fetch := kmsg.NewPtrFetchRequest()
	fetch.Version, fetch.MaxBytes = 17, 50<<20
	fetch.Topics = []kmsg.FetchRequestTopic{{TopicID: f.cluster.TopicInfo("unchecked").TopicID,
		Partitions: []kmsg.FetchRequestTopicPartition{partition}}}
	conn.sendRequest(fetch)
	return conn, fetch
}

func TestFetchResponseLargerThanBudgetIsStreamed(t *testing.T) {
	f := newFixture(t, fixtureOptions{gateKeys: smallBudget})
	conn, fetch := f.sendLargeFetch()
	records := conn.readResponse(fetch).(*kmsg.FetchResponse).Topics[0].Partitions[0].RecordBatches
	for range 20 {
		var err error
		_, records, err = recordbatch.ReadBatch(records)
		require.NoError(t, err)
	}
	conn.Close()
	f.requireMemoryReleased()
}

func TestClientThatReadsNoResponsesIsEvicted(t *testing.T) {
	f := newFixture(t, fixtureOptions{gateKeys: smallBudget})
	stalled, _ := f.sendLargeFetch()
	records := encodeValues(newPaddedValue(900_000))
	go func() {
		for range 10 {
			request := encodeRequest(newProduceRequest(9, -1, "observe", records), 1)
			_, _ = stalled.Write(request) // This fails after the eviction.
		}
	}()
	servers.WaitUntil(t, "the connection to be closed", func() bool { return f.gate.connectionCount.Load() == 0 })
	f.requireMemoryReleased()
}

func TestOtherLargeRequestsAreStreamed(t *testing.T) {
	f := newFixture(t, fixtureOptions{gateKeys: smallBudget})
	request := &kmsg.MetadataRequest{Version: 9}
	for i := range 2000 {
		request.Topics = append(request.Topics,
			kmsg.MetadataRequestTopic{Topic: new(strings.Repeat("t", 1+i/10) + string(rune('a'+i%10)))})
	}
	conn := f.dialGate(0)
	conn.sendRequest(request)
	response := conn.readResponse(request).(*kmsg.MetadataResponse)
	require.Len(t, response.Topics, 2000)
	require.EqualValues(t, f.bootstrapPort+1, response.Brokers[0].Port)

	truncated := encodeRequest(request, 1)
	binary.BigEndian.PutUint32(truncated, maxRequestBytes)
	_, err := conn.Write(truncated)
	require.NoError(t, err)
	conn.Close()
	servers.WaitUntil(t, "the connection to be closed", func() bool { return f.gate.connectionCount.Load() == 0 })
	f.requireMemoryReleased()
}

func TestBatchThatDecompressesPastBudgetIsChecked(t *testing.T) {
	f := newFixture(t, fixtureOptions{gateKeys: smallBudget})
	conn := f.dialGate(0)
	for _, codec := range []recordbatch.Codec{recordbatch.Gzip, recordbatch.Snappy, recordbatch.LZ4, recordbatch.Zstd} {
		records := recordbatch.Encode(nil, codec, newRecords(newPaddedValue(5<<20), invalidValue))
		require.Contains(t, *conn.produceBatch("reject", records).ErrorMessage, "the first is record 1", "codec %d",
			codec)
	}
	conn.Close()
	f.requireMemoryReleased()
}
