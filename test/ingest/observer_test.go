//go:build real

package ingest

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"tallygate/internal/change"
	"tallygate/test/servers"
)

const partitionCount = 3

type changeRecord struct {
	Op, ID        string
	Version       [2]uint64
	Before, After json.RawMessage
	Source        struct {
		Table        string
		TargetSource string `json:"only"`
		TimeMicros   int64  `json:"ts_us"`
	}
	Watermarks []watermark `json:"clocks"`
}

type watermark struct {
	Source     string
	Shard      int
	ShardCount int   `json:"shards"`
	TimeMicros int64 `json:"ts_us"`
}

type watermarkKey struct {
	source           string
	shard, partition int
}

type sourceStatus struct {
	Cause, Progress string
	// FormatVersion is 0 for a file source.
	FormatVersion int `json:"v"`
}

// topicObserver consumes the changes, status and cases topics, independently of Tallygate's client and decoders.
type topicObserver struct {
	t              *testing.T
	client         *kgo.Client
	changes        []*changeRecord
	watermarks     map[watermarkKey]watermark
	watermarkCount int
	casesByID      map[string]caseRecord
	statusByShard  map[string]sourceStatus // by "source/shard"
	// lateChangeCount counts the changes with an event time before the preceding watermark. It is valid only for
	// the source "pay" on a single shard.
	lateChangeCount int
}

func newTopicObserver(t *testing.T, prefix string) *topicObserver {
	topics := kgo.ConsumeTopics(prefix+".changes", prefix+".status", prefix+".cases")
	return &topicObserver{
		t: t, client: kafka.NewClient(t, topics, kgo.FetchMaxWait(100*time.Millisecond)),
		watermarks: map[watermarkKey]watermark{}, statusByShard: map[string]sourceStatus{},
		casesByID: map[string]caseRecord{},
	}
}

// waitUntil consumes records until condition is true.
func (o *topicObserver) waitUntil(description string, condition func() bool) {
	o.t.Helper()
	for deadline := time.Now().Add(servers.DefaultTimeout); !condition(); {
		require.True(o.t, time.Now().Before(deadline),
			"timed out waiting for %s; status: %v; cases: %v", description, o.statusByShard, o.casesByID)
		ctx, cancel := context.WithTimeout(o.t.Context(), 50*time.Millisecond)
		fetches := o.client.PollFetches(ctx)
		cancel()
		fetches.EachRecord(o.applyRecord)
		if fetches.NumRecords() == 0 && len(o.casesByID) == 0 {
			o.client.ForceMetadataRefresh() // The topics may have been created since the last refresh.
		}
	}
}

func (o *topicObserver) applyRecord(record *kgo.Record) {
	switch {
	case strings.HasSuffix(record.Topic, ".cases"):
		var decoded caseRecord
		require.NoError(o.t, json.Unmarshal(record.Value, &decoded))
		if o.casesByID[decoded.ID].State != "resolved" {
			o.casesByID[decoded.ID] = decoded
		}
	case strings.HasSuffix(record.Topic, ".status"):
		var entry struct{ Value sourceStatus }
		if shard, ok := strings.CutPrefix(string(record.Key), "source/"); ok && json.Unmarshal(record.Value, &entry) == nil {
			o.statusByShard[shard] = entry.Value
		}
	default:
		decoded := new(changeRecord)
		require.NoError(o.t, json.Unmarshal(record.Value, decoded), "%s", record.Value)
		o.applyChange(decoded, int(record.Partition))
	}
}

func (o *topicObserver) applyChange(record *changeRecord, partition int) {
	for _, next := range record.Watermarks {
		// A file source's watermark may regress, because both the import and the ingest role write it.
		if key := (watermarkKey{next.Source, next.Shard, partition}); next.TimeMicros >= o.watermarks[key].TimeMicros {
			o.watermarks[key] = next
		} else {
			require.Zero(o.t, o.statusByShard[next.Source+"/0"].FormatVersion, "a captured source's watermark regressed")
		}
		o.watermarkCount++
	}
	if record.Op != "clock" {
		o.changes = append(o.changes, record)
		if record.Source.TimeMicros < o.watermarks[watermarkKey{"pay", 0, partition}].TimeMicros {
			o.lateChangeCount++
		}
	}
}

// getWatermark returns the minimum watermark of source over all shards and partitions.
func (o *topicObserver) getWatermark(source string) time.Time {
	first := o.watermarks[watermarkKey{source: source}]
	minMicros := first.TimeMicros
	for shard := range first.ShardCount {
		for partition := range partitionCount {
			minMicros = min(minMicros, o.watermarks[watermarkKey{source, shard, partition}].TimeMicros)
		}
	}
	return time.UnixMicro(minMicros)
}

// waitForCatchUp waits until the watermark of source passes the time of the call.
func (o *topicObserver) waitForCatchUp(source string) {
	o.t.Helper()
	now := time.Now()
	o.waitUntil("the watermark of "+source, func() bool { return o.getWatermark(source).After(now) })
}

// waitForCause waits until the stall cause of shard 0 of source contains text.
func (o *topicObserver) waitForCause(source, text string) {
	o.t.Helper()
	o.waitUntil(fmt.Sprintf("%s to report %q", source, text), func() bool {
		return strings.Contains(o.statusByShard[source+"/0"].Cause, text)
	})
}

// listLiveRows returns the rows of source in table, or in all tables if table is "". As in the match stage, an image
// is live until a change with a higher version retracts it or truncates its table.
func (o *topicObserver) listLiveRows(source, table string) (rows []*changeRecord) {
	type imageState struct {
		*changeRecord
		isLive bool
	}
	states := map[[2]string]imageState{} // by row ID and image
	applyImage := func(record *changeRecord, image []byte, isLive bool) {
		key := [2]string{record.ID, string(image)}
		previous, exists := states[key]
		if string(image) != "null" && (!exists || slices.Compare(previous.Version[:], record.Version[:]) <= 0) {
			states[key] = imageState{record, isLive}
		}
	}
	var truncations []*changeRecord
	for _, record := range o.changes {
		if target := record.Source.TargetSource; record.Op == "t" && target == source {
			truncations = append(truncations, record)
		} else if (target == "" || target == source) && (table == "" || record.Source.Table == table) {
			applyImage(record, record.Before, false)
			applyImage(record, record.After, true)
		}
	}
	for _, state := range states {
		isTruncated := slices.ContainsFunc(truncations, func(truncation *changeRecord) bool {
			return slices.Compare(state.Version[:], truncation.Version[:]) < 0 &&
				change.ParseTableID([]byte(truncation.ID)).Contains([]byte(state.ID))
		})
		if state.isLive && !isTruncated {
			rows = append(rows, state.changeRecord)
		}
	}
	return rows
}

// formatLiveRows returns the space-separated values of columns for each live row.
func (o *topicObserver) formatLiveRows(source, table string, columns ...string) (rows []string) {
	for _, record := range o.listLiveRows(source, table) {
		values, cells := decodeColumns(o.t, record.After), make([]string, len(columns))
		for i, column := range columns {
			cells[i] = values[column]
		}
		rows = append(rows, strings.Join(cells, " "))
	}
	return rows
}

func decodeColumns(t *testing.T, object []byte) map[string]string {
	var values map[string]any
	decoder := json.NewDecoder(bytes.NewReader(object))
	decoder.UseNumber()
	require.NoError(t, decoder.Decode(&values))
	textByColumn := map[string]string{}
	for name, value := range values {
		textByColumn[name] = "NULL"
		if value != nil {
			textByColumn[name] = fmt.Sprint(value)
		}
	}
	return textByColumn
}

// requireSameRows is require.ElementsMatch in O(n log n), for millions of rows.
func requireSameRows(t *testing.T, expected, actual []string) {
	t.Helper()
	slices.Sort(expected)
	slices.Sort(actual)
	i := 0
	for i < min(len(expected), len(actual)) && expected[i] == actual[i] {
		i++
	}
	require.Equal(t, expected[i:min(i+10, len(expected))], actual[i:min(i+10, len(actual))],
		"first difference at index %d of %d expected and %d actual rows", i, len(expected), len(actual))
}
