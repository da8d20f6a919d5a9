package proxy

import (
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/violation"
	"tallygate/proxy/quarantine"
)

func (f *fixture) createLimitedTopic(topic string, maxBatchBytes int, compression string) {
	require.NoError(f, f.cluster.CreateTopic(topic, 1,
		map[string]string{"max.message.bytes": fmt.Sprint(maxBatchBytes), "compression.type": compression}))
}

func TestMarkIsShortenedOrDroppedToFitTopicLimit(t *testing.T) {
	const (
		fullMark  = `[{"field":"Timestamp","rule":"row.Timestamp > 0","message":"Timestamp is 0, which breaks row.Timestamp > 0"}]`
		shortMark = `[{"field":"Timestamp","message":"","rule":"row.Timestamp > 0"}]`
	)
	f := newFixture(t, fixtureOptions{})
	var requestCount atomic.Int64
	f.cluster.ControlKey(kmsg.Produce.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		f.cluster.KeepControl()
		if strings.HasPrefix(request.(*kmsg.ProduceRequest).Topics[0].Topic, "mark") {
			requestCount.Add(1)
		}
		return nil, nil, false
	})
	conn, records := f.dialGate(0), encodeValues(slices.Repeat([]string{invalidValue}, 100)...)
	expectedActions := map[string]string{}
	for i, c := range []struct {
		headroomBytes               int
		compression, header, action string
	}{
		{0, "producer", fullMark, violation.ActionMarked},
		{15_000, "uncompressed", fullMark, violation.ActionMarked},
		{10_000, "uncompressed", shortMark, violation.ActionMarked},
		{0, "uncompressed", "", violation.ActionPassed},
	} {
		topic := fmt.Sprint("mark.", i)
		f.createLimitedTopic(topic, len(records)+c.headroomBytes, c.compression)
		require.Zero(t, conn.produceBatch(topic, records).ErrorCode)
		require.Len(t, f.readRecords(topic), 100)
		require.Equal(t, c.header, string(violation.GetHeader(&f.readRecords(topic)[99], violation.MarkHeader)), topic)
		require.EqualValues(t, i+1, requestCount.Load(), "a known limit needs no resend")
		expectedActions[topic] = c.action
	}
	conn.Close()
	violations, total := f.stopAndReadReports()
	require.EqualValues(t, 400, total.FailedCount)
	for _, v := range violations {
		require.Equal(t, expectedActions[v.Topic], v.Action)
	}
}

func TestOversizedBatchIsResentInOrderWhenLimitIsUnreadable(t *testing.T) {
	const requestCount = 5
	f := newFixture(t, fixtureOptions{})
	f.cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.DescribeConfigs}, Err: kerr.TopicAuthorizationFailed, Count: -1})
	conn, encodeIdempotent := f.dialGate(0), f.newIdempotentEncoder()
	f.createLimitedTopic("mark.small", len(encodeIdempotent(0, invalidValue)), "producer")
	var request *kmsg.ProduceRequest
	for i := range int32(requestCount) {
		request = newProduceRequest(12, -1, "mark.small", encodeIdempotent(i, invalidValue))
		request.Topics = append(request.Topics, newProduceRequest(12, -1, "mark", encodeValues(invalidValue)).Topics...)
		conn.sendRequest(request)
	}
	for i := range requestCount {
		for _, topic := range conn.readResponse(request).(*kmsg.ProduceResponse).Topics {
			require.Zero(t, topic.Partitions[0].ErrorCode)
			require.EqualValues(t, i, topic.Partitions[0].BaseOffset)
		}
	}
	require.Equal(t, kerr.MessageTooLarge.Code, conn.produceBatch("mark.small",
		encodeValues(invalidValue+" ")).ErrorCode, "the write fails without the gate too")
	conn.Close()
	_, total := f.stopAndReadReports()
	require.EqualValues(t, 2*requestCount, total.FailedCount)
	require.Len(t, f.readRecords("mark"), requestCount)
	f.requireMemoryReleased()
}

func TestMarkerIsShortenedToFitTopicLimit(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	conn := f.dialGate(0)
	defer conn.Close()
	records := encodeValues(invalidValue+strings.Repeat(" ", 30), validValue)
	f.createLimitedTopic("quarantine.small", len(records), "uncompressed")
	require.Zero(t, conn.produceBatch("quarantine.small", records).ErrorCode)

	response := conn.produceBatch("quarantine.small", encodeValues("1", "2", "3"))
	require.Equal(t, kerr.InvalidRecord.Code, response.ErrorCode)
	require.Contains(t, *response.ErrorMessage, fmt.Sprint("max.message.bytes of ", len(records)))

	require.Equal(t, []string{"marker", validValue}, f.readValues("quarantine.small"))
	_, states := f.listQuarantine()
	require.Equal(t, []quarantine.State{quarantine.Held}, states)
}
