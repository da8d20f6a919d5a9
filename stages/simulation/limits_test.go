package simulation

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/state"
)

// insertRow sends an insert with a short row ID at eventTime, without storing the row in the scenario's tables.
func (s *scenario) insertRow(side, key int, eventTime time.Time) {
	s.sendChange(side, change.Envelope{
		Op: change.Create, ID: fmt.Append(nil, s.lastVersion), TimeMicros: eventTime.UnixMicro(),
		After: fmt.Appendf(nil, `{"k": "%d", "n": 12.50, "paid": true}`, key),
	})
}

func (s *scenario) measureStateBytes() (sizeBytes int) {
	for _, worker := range s.workers {
		for _, shard := range worker.Shards {
			shard.Scan(nil, nil, func(key, value []byte) bool {
				sizeBytes += len(key) + len(value)
				return true
			})
		}
	}
	return sizeBytes
}

func TestRetainLeavesOnlyMarkersAndKeyIndex(t *testing.T) {
	const pairCount = 600
	measureBytesPerKey := func(ruleOptions string) int {
		s := startScenario(t, tableA, topicB, ruleOptions)
		for i := range pairCount {
			s.insertRow(0, 10_000+i, s.now)
			s.insertRow(1, 10_000+i, s.now)
			s.advanceWatermarks(time.Minute)
		}
		s.advanceWatermarks(time.Hour)
		require.Empty(t, s.listCaseRecords())
		return s.measureStateBytes() / pairCount
	}
	expiredBytes, completeBytes := measureBytesPerKey("grace: 1m, retain: 20m"), measureBytesPerKey("grace: 1m")
	require.Less(t, expiredBytes, 50)
	require.Less(t, expiredBytes+30, completeBytes)
}

func TestLateChangeAppliesAtWatermark(t *testing.T) {
	s := startScenario(t, tableA, topicB, "grace: 1m")
	s.advanceWatermarks(time.Hour)
	s.insertRow(0, 1, toTime(0))
	s.advanceWatermarks(time.Hour)
	records := s.listCaseRecords()
	require.Len(t, records, 1)
	require.Equal(t, 3600+60, toSecond(records[0].OpenedAt))
}

// Each row has its own step and event time, so its key is loaded, evaluated and saved once for each row.
func BenchmarkRowsOneAtATime(b *testing.B) {
	const rowCount = 100_000
	for name, rowsPerKey := range map[string]int{"ordinary keys": 2, "one key": rowCount} {
		b.Run(name, func(b *testing.B) {
			for b.Loop() {
				s := startScenarioWithState(b, tableA, topicB, "grace: 5m", state.Options{})
				for i := range rowCount {
					s.insertRow(i%2, i/rowsPerKey, s.now)
					s.advanceWatermarks(time.Millisecond)
				}
			}
			b.ReportMetric(float64(b.Elapsed().Nanoseconds())/float64(b.N*rowCount), "ns/row")
		})
	}
}
