package proxy

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"tallygate/internal/violation"
)

func TestObserveModeForwardsBatchUnchangedAndReportsToOwner(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	sent := encodeValues(validValue, invalidValue, `{"Name":"Service B"}`)
	var received []byte
	f.cluster.ControlKey(kmsg.Produce.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		f.cluster.DropControl()
		received = append(received, request.(*kmsg.ProduceRequest).Topics[0].Partitions[0].Records...)
		return nil, nil, false
	})
	conn := f.dialGate(0)
	require.Zero(t, conn.produceBatch("observe", sent).ErrorCode)
	conn.Close()

	violations, total := f.stopAndReadReports()
	require.Equal(t, sent, received)
	require.Len(t, violations, 2)
	byTeam := map[string]violation.Violation{}
	for _, v := range violations {
		require.NotEmpty(t, v.ID)
		require.NotZero(t, v.Time)
		v.ID, v.Time = "", time.Time{}
		byTeam[v.Team] = v
	}
	require.Equal(t, violation.Violation{
		FormatVersion: 1, Topic: "observe", Team: "billing", Owner: "Service A", Field: "Timestamp",
		Rule:    "row.Timestamp > 0",
		Message: "Timestamp is 0, which breaks row.Timestamp > 0", RecordCount: 1, Action: "passed", ClientID: "test",
		Offset: 1, Sample: invalidValue,
	}, byTeam["billing"])
	require.Equal(t, "Service B", byTeam["platform"].Owner)
	require.EqualValues(t, 3, total.CheckedCount)
	require.EqualValues(t, 2, total.FailedCount)
}

func TestViolationBurstIsSampledAndCountedExactly(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	const recordCount = 20_000
	var values []string
	for i := range recordCount {
		values = append(values, fmt.Sprintf(`{"Name":"service %d","Timestamp":0}`, i))
	}
	require.NoError(t, f.produceValues(f.newClient(kgo.ProducerBatchMaxBytes(20_000)), "observe", values...))

	violations, total := f.stopAndReadReports()
	require.Equal(t, violation.TeamCount{CheckedCount: recordCount, FailedCount: recordCount,
		Rules: []violation.RuleCount{
			{Field: "Timestamp", Rule: "row.Timestamp > 0", FailedCount: recordCount},
		}}, total)
	var sum int64
	ids := map[string]bool{}
	for _, v := range violations {
		sum, ids[v.ID] = sum+v.RecordCount, true
	}
	require.EqualValues(t, recordCount, sum)
	require.Len(t, ids, len(violations))
	reportCount := len(f.readRecords(f.client.Topics.GateCounts.Name))
	require.LessOrEqual(t, len(violations), samplesPerMinute*(1+reportCount/60)+reportCount*(maxOwners+1))
}

func TestRetriedBatchIsCountedOnlyWhenAppended(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	f.cluster.Fault(kfake.Fault{Keys: []kmsg.Key{kmsg.Produce}, Topic: "observe", Err: kerr.NotEnoughReplicas, Count: 3})
	require.NoError(t, f.produceValues(f.newClient(), "observe", invalidValue))
	violations, total := f.stopAndReadReports()
	require.Len(t, violations, 1)
	require.EqualValues(t, 1, total.CheckedCount)
}

func TestFailingFlushDoesNotBlockProducers(t *testing.T) {
	f := newFixture(t, fixtureOptions{})
	fault := f.cluster.Fault(kfake.Fault{
		Keys: []kmsg.Key{kmsg.Produce}, Topic: f.client.Topics.Violations.Name, Err: kerr.TopicAuthorizationFailed,
		Count: -1,
	})
	client := f.newClient()
	require.NoError(t, f.produceValues(client, "observe", invalidValue))
	require.NoError(t, fault.Wait(t.Context(), 1))
	require.NoError(t, f.produceValues(client, "observe", invalidValue))
	fault.Remove()
	violations, _ := f.stopAndReadReports()
	require.Len(t, violations, 2)
}
