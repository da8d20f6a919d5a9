package proxy

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/kafka"
	"tallygate/internal/kafka/recordbatch"
	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
	"tallygate/proxy/validate"
)

func (f *fixture) listQuarantine() (records []quarantine.Record, states []quarantine.State) {
	records, err := quarantine.ListRecords(f.Context(), f.newDirectClient(), time.Time{}, func(*violation.Entry) bool {
		return true
	})
	require.NoError(f, err)
	for _, record := range records {
		states = append(states, record.State)
	}
	return records, states
}

// newIdempotentEncoder returns a function that encodes the batches of one idempotent producer.
func (f *fixture) newIdempotentEncoder() func(sequence int32, values ...string) []byte {
	id, epoch, err := f.newClient().ProducerID(f.Context())
	require.NoError(f, err)
	return func(sequence int32, values ...string) []byte {
		b := recordbatch.Batch{ProducerID: id, ProducerEpoch: epoch, FirstSequence: sequence}
		return b.Encode(nil, newRecords(values...))
	}
}

func TestMarkModeAddsHeaderToInvalidRecordsForEveryCodec(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn := f.dialGate(0)
	defer conn.Close()
	for codec := range recordbatch.Zstd + 1 {
		require.Zero(t, conn.produceBatch("mark",
			recordbatch.Encode(nil, codec, newRecords(validValue, invalidValue))).ErrorCode)
		stored := f.readRecords("mark")[2*codec:]
		require.Empty(t, stored[0].Headers)
		require.JSONEq(t, invalidValue, string(stored[1].Value))
		require.JSONEq(t, `[{"field":"Timestamp","rule":"row.Timestamp > 0","message":"Timestamp is 0, which breaks row.Timestamp > 0"}]`,
			string(violation.GetHeader(&stored[1], violation.MarkHeader)))
	}
}

func TestRewrittenBatchStaysWithinSizeLimit(t *testing.T) {
	conn := newFixture(t, fixtureOptions{}).dialGate(0)
	defer conn.Close()
	full := encodeValues(slices.Repeat([]string{invalidValue}, 22_000)...)
	require.Less(t, len(full), 1<<20)
	require.Zero(t, conn.produceBatch("mark", full).ErrorCode)
	require.Zero(t, conn.produceBatch("quarantine", full).ErrorCode)
}

func TestRejectModeListsEachInvalidRecord(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn := f.dialGate(0)
	result := conn.produceBatch("reject", encodeValues(validValue, invalidValue, validValue, `{"Timestamp":0}`))
	require.Equal(t, kerr.InvalidRecord.Code, result.ErrorCode)
	require.Contains(t, *result.ErrorMessage, "Timestamp is 0, which breaks row.Timestamp > 0")
	require.Len(t, result.ErrorRecords, 2)
	require.EqualValues(t, 3, result.ErrorRecords[1].RelativeOffset)
	require.Contains(t, *result.ErrorRecords[1].ErrorMessage, "Name is required")

	require.Contains(t, *conn.produceBatch("reject",
		append(encodeValues(validValue), encodeValues(invalidValue)...)).ErrorMessage, "cannot check this batch")
	require.Zero(t, conn.produceBatch("reject", encodeValues(validValue)).ErrorCode)
	conn.Close()
	violations, _ := f.stopAndReadReports()
	require.Equal(t, []string{validValue}, f.readValues("reject"))
	for _, v := range violations {
		require.Equal(t, violation.ActionRejected, v.Action)
		require.EqualValues(t, -1, v.Offset)
	}
}

func TestRetryOfAppendedBatchIsNotRejectedByNewRules(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn, encodeIdempotent := f.dialGate(0), f.newIdempotentEncoder()
	defer conn.Close()
	first := encodeIdempotent(0, validValue)
	require.Zero(t, conn.produceBatch("reject", first).ErrorCode)
	// Kafka describes every idempotent producer, but kfake describes only transactional ones.
	f.cluster.ControlKey(kmsg.DescribeProducers.Int16(), func(kmsg.Request) (kmsg.Response, error, bool) {
		f.cluster.KeepControl()
		appended, _, err := recordbatch.ReadBatch(first)
		return &kmsg.DescribeProducersResponse{Topics: []kmsg.DescribeProducersResponseTopic{{
			Partitions: []kmsg.DescribeProducersResponseTopicPartition{{
				ActiveProducers: []kmsg.DescribeProducersResponseTopicPartitionActiveProducer{{ProducerID: appended.ProducerID}},
			}},
		}}}, err, true
	})
	require.NoError(t, f.gate.Reload(f.parseTopology("> 0", "> 1")))
	require.Zero(t, conn.produceBatch("reject", first).ErrorCode)
	require.Equal(t, kerr.InvalidRecord.Code, conn.produceBatch("reject", encodeIdempotent(1, validValue)).ErrorCode)
	require.Equal(t, []string{validValue}, f.readValues("reject"))
}

func TestRejectModeQuarantinesWithAcksZero(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn := f.dialGate(0)
	defer conn.Close()
	conn.sendRequest(newProduceRequest(9, 0, "reject", encodeValues(validValue, invalidValue)))
	conn.sendRequest(newProduceRequest(9, 0, "reject", encodeValues(invalidValue)))
	require.Zero(t, conn.produceBatch("reject", encodeValues(validValue)).ErrorCode)
	require.Equal(t, []string{validValue, validValue}, f.readValues("reject"))
	_, states := f.listQuarantine()
	require.Equal(t, []quarantine.State{quarantine.Held, quarantine.Held}, states)
}

func TestQuarantinePreservesRecordAndRedrivesItOnce(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn, encodeIdempotent := f.dialGate(0), f.newIdempotentEncoder()
	defer conn.Close()
	first := encodeIdempotent(0, validValue, invalidValue, invalidValue)
	for _, records := range [][]byte{first, first, encodeIdempotent(3, validValue)} {
		require.Zero(t, conn.produceBatch("quarantine", records).ErrorCode)
	}
	original := recordbatch.Record{Key: []byte{}, Value: []byte("\xff"), Headers: []recordbatch.Header{{Key: "null"}}}
	require.Zero(t, conn.produceBatch("quarantine",
		recordbatch.Encode(nil, recordbatch.LZ4, []recordbatch.Record{original})).ErrorCode)
	require.Equal(t, []string{validValue, "marker", "marker", validValue, "marker"}, f.readValues("quarantine"))

	records, _ := f.listQuarantine()
	require.Len(t, records, 3)
	require.False(t, records[0].Revalidate(validate.NewRules(f.parseTopology())))
	require.True(t, records[0].Revalidate(validate.NewRules(f.parseTopology("> 0", ">= 0"))))
	for range 2 {
		records, _ = f.listQuarantine()
		require.NoError(t, quarantine.RedriveRecords(t.Context(), f.client, records))
	}
	require.Equal(t, []string{invalidValue, invalidValue, "\xff"}, f.readValues("quarantine")[5:])
	redriven := f.readRecords("quarantine")[7]
	require.Equal(t, original.Key, redriven.Key)
	require.Equal(t, original.Headers, redriven.Headers[:1])
}

func TestAbortedRecordIsNotRedriven(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	client := f.newClient(kgo.TransactionalID("tx"))
	for _, end := range []kgo.TransactionEndTry{kgo.TryAbort, kgo.TryCommit} {
		require.NoError(t, client.BeginTransaction())
		require.NoError(t, f.produceValues(client, "quarantine", validValue,
			map[kgo.TransactionEndTry]string{kgo.TryAbort: "aborted", kgo.TryCommit: invalidValue}[end]))
		require.NoError(t, client.EndTransaction(t.Context(), end))
	}
	records, states := f.listQuarantine()
	require.Equal(t, []quarantine.State{quarantine.Unconfirmed, quarantine.Held}, states)
	require.NoError(t, quarantine.RedriveRecords(t.Context(), f.client, records))
	require.Equal(t, []string{validValue, "marker", invalidValue}, f.readValues("quarantine"))
}

func TestFailedQuarantineWriteClosesConnectionWithoutForwarding(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	f.cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: f.client.Topics.Quarantine.Name,
		Err: kerr.TopicAuthorizationFailed})
	conn := f.dialGate(0)
	conn.sendRequest(newProduceRequest(9, -1, "quarantine", encodeValues(invalidValue)))
	conn.sendRequest(newProduceRequest(9, -1, "quarantine", encodeValues(validValue)))
	conn.requireClosed()
	require.Empty(t, f.readValues("quarantine"))
}

func TestQuarantineModeRejectsOnCompactedTopic(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	require.NoError(t, f.cluster.CreateTopic("quarantine.compacted", 1, map[string]string{"cleanup.policy": "compact"}))
	conn := f.dialGate(0)
	defer conn.Close()
	result := conn.produceBatch("quarantine.compacted", recordbatch.Encode(nil, recordbatch.None,
		[]recordbatch.Record{{Key: []byte("k"), Value: []byte(invalidValue)}}))
	require.Equal(t, kerr.InvalidRecord.Code, result.ErrorCode)
	require.Contains(t, *result.ErrorMessage, "compacted")
}

func TestRecordTooLargeToQuarantineIsRejected(t *testing.T) {
	conn := newFixture(t, fixtureOptions{}).dialGate(0)
	defer conn.Close()
	result := conn.produceBatch("quarantine",
		recordbatch.Encode(nil, recordbatch.Zstd, newRecords(invalidValue+strings.Repeat(" ", kafka.MaxRecordBytes))))
	require.Equal(t, kerr.InvalidRecord.Code, result.ErrorCode)
	require.Contains(t, *result.ErrorMessage, "over 16 MiB")
}

func TestUnauthorizedBatchIsNeitherReportedNorQuarantined(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn := f.dialGate(0)
	for _, topic := range []string{"observe", "mark", "quarantine", "reject"} {
		f.cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: topic, Err: kerr.TopicAuthorizationFailed,
			Count: -1})
		require.Equal(t, kerr.TopicAuthorizationFailed.Code,
			conn.produceBatch(topic, encodeValues(invalidValue)).ErrorCode)
	}
	conn.Close()
	violations, total := f.stopAndReadReports()
	require.Empty(t, violations)
	require.Zero(t, total)
	require.Empty(t, f.readRecords(f.client.Topics.Quarantine.Name))
}
