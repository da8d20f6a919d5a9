package filter

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"tallygate/internal/cdc"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
)

const (
	debeziumHeartbeatPrefix = "__debezium-heartbeat."
	// dataWindow is the number of latest offsets that are read from each partition of the source's topic. If none
	// has a time, such as tombstones, the window grows up to maxSearchWindow.
	dataWindow      = 4
	maxSearchWindow = 1 << 16
	// heartbeatWindow is the number of latest heartbeats that are read from each partition.
	heartbeatWindow = 1024
	// A capturer that sends only heartbeats is assumed to read its backlog at least catchUpFactor times as fast
	// as it was written, and to have finished after maxCatchUpTime.
	catchUpFactor  = 10
	maxCatchUpTime = 5 * time.Minute
)

var errNoHeartbeatTopic = errors.New("it does not exist, or the Kafka login may not describe it")

// progressReader reads the tails of a source's topic and of its heartbeat topic. It is not safe for concurrent use.
type progressReader struct {
	source          *config.Source
	data, heartbeat topicTail
	// connector is the name of the Debezium connector that writes the topic, or empty until a record names it.
	connector string
}

func newProgressReader(client *topics.Client, source *config.Source) *progressReader {
	data := topicTail{client: client, format: source.Format, window: dataWindow}
	heartbeat := topicTail{client: client, format: source.Format, window: heartbeatWindow, defaultKind: cdc.Heartbeat}
	return &progressReader{source: source, data: data, heartbeat: heartbeat}
}

// readWatermark returns the result of estimateWatermark for the current tails. It is valid even with an error.
func (r *progressReader) readWatermark(ctx context.Context) (int64, error) {
	if r.connector == "" && r.source.Format == config.FormatDebezium {
		if _, err := r.readData(ctx); err != nil {
			return 0, err
		}
	}
	// A heartbeat counts only if no change follows it, so the heartbeats are read first.
	heartbeats, heartbeatErr := r.readHeartbeats(ctx)
	records, err := r.readData(ctx)
	if err != nil {
		return 0, err
	}
	return estimateWatermark(append(records, heartbeats...)), heartbeatErr
}

func (r *progressReader) readData(ctx context.Context) ([]cdc.Progress, error) {
	records, err := r.data.readProgress(ctx, r.source.Topic)
	if err != nil {
		return nil, fmt.Errorf("topic %s: %w", r.source.Topic, err)
	}
	for _, record := range records {
		r.connector = cmp.Or(record.Connector, r.connector)
	}
	return records, nil
}

func (r *progressReader) readHeartbeats(ctx context.Context) ([]cdc.Progress, error) {
	topic := getHeartbeatTopic(r.source, r.connector)
	if topic == "" {
		return nil, nil
	}
	heartbeats, err := r.heartbeat.readProgress(ctx, topic)
	if err == nil && r.source.Heartbeat != "" && len(r.heartbeat.partitions) == 0 {
		err = errNoHeartbeatTopic
	}
	if err != nil {
		return nil, fmt.Errorf("heartbeat topic %s: %w", topic, err)
	}
	return slices.DeleteFunc(heartbeats, func(heartbeat cdc.Progress) bool { // Connectors can share the topic.
		return r.connector != "" && heartbeat.Connector != "" && heartbeat.Connector != r.connector
	}), nil
}

// getHeartbeatTopic returns "" if the source has none. connector is empty if no record names it, and is then
// taken from Debezium's default topic name, connector.schema.table.
func getHeartbeatTopic(source *config.Source, connector string) string {
	if source.Heartbeat != "" || source.Format != config.FormatDebezium {
		return source.Heartbeat
	}
	parts := strings.Split(source.Topic, ".")
	return debeziumHeartbeatPrefix + cmp.Or(connector, strings.Join(parts[:max(len(parts)-2, 1)], "."))
}

// topicTail caches the decoded progress of the latest window records of each partition of a topic.
type topicTail struct {
	client *topics.Client
	format string
	window int64
	// defaultKind is the kind of a record that does not decode in format.
	defaultKind cdc.ProgressKind
	partitions  map[kafka.Partition]partitionTail
}

type partitionTail struct {
	nextOffset int64
	records    []cdc.Progress
}

// readProgress returns no records if topic does not exist.
func (t *topicTail) readProgress(ctx context.Context, topic string) (records []cdc.Progress, err error) {
	partitions, err := t.client.ListPartitions(ctx, topic)
	if err != nil || len(partitions) == 0 {
		t.partitions = nil
		return nil, err
	}
	ranges, err := t.client.GetRanges(ctx, partitions)
	if err != nil {
		return nil, err
	}
	tails := map[kafka.Partition]partitionTail{}
	for _, partition := range partitions {
		if tails[partition], err = t.readTail(ctx, partition, ranges[partition]); err != nil {
			return nil, err
		}
		records = append(records, tails[partition].records...)
	}
	t.partitions = tails
	return records, nil
}

func (t *topicTail) readTail(ctx context.Context, partition kafka.Partition, offsets kafka.Range) (partitionTail, error) {
	tail := t.partitions[partition]
	if offsets.End < tail.nextOffset { // The topic was recreated.
		tail = partitionTail{}
	}
	firstUnread, end := max(offsets.Start, tail.nextOffset), offsets.End
	var found []cdc.Progress
	for window := t.window; len(found) == 0 && end > firstUnread && window <= maxSearchWindow; window *= 4 {
		start, nowMicros := max(firstUnread, offsets.End-window), time.Now().UnixMicro()
		err := t.client.ScanPartition(ctx, partition, start, end, func(record *kafka.Record) error {
			progress := cdc.ReadProgress(t.format, record, getRecordTimeMicros(record, nowMicros))
			progress.Kind = cmp.Or(progress.Kind, t.defaultKind)
			if progress.Kind != cdc.NoProgress && record.Value != nil {
				found = append(found, progress)
			}
			return nil
		})
		if err != nil {
			return tail, err
		}
		end = start
	}
	records := append(tail.records, found...)
	return partitionTail{offsets.End, records[max(len(records)-int(t.window), 0):]}, nil
}

// estimateWatermark returns the commit time, in Unix microseconds, before which a capturer has produced every change;
// or 0. records come from the tail of each partition of the source's topic and of its heartbeat topic, in any order.
//
// A commit time is a valid watermark. A heartbeat's time is not: Debezium takes it from its own clock, even while it
// reads a backlog after a restart. So only the heartbeats after the last change are used.
func estimateWatermark(records []cdc.Progress) int64 {
	var maxCommitMicros, positionMicros, maxSendMicros int64
	for _, record := range records {
		if record.Kind != cdc.Heartbeat {
			positionMicros, maxSendMicros = max(positionMicros, record.TimeMicros), max(maxSendMicros, record.SendTimeMicros)
		}
		if record.Kind == cdc.Commit {
			maxCommitMicros = max(maxCommitMicros, record.TimeMicros)
		}
	}
	heartbeats := slices.DeleteFunc(slices.Clone(records), func(record cdc.Progress) bool {
		return record.Kind != cdc.Heartbeat || record.SendTimeMicros < maxSendMicros
	})
	slices.SortFunc(heartbeats, func(a, b cdc.Progress) int { return cmp.Compare(a.TimeMicros, b.TimeMicros) })
	if len(heartbeats) > 0 && (positionMicros == 0 || len(heartbeats) >= heartbeatWindow) {
		positionMicros = heartbeats[0].TimeMicros
	}
	return max(maxCommitMicros, estimateFromHeartbeats(positionMicros, heartbeats))
}

// estimateFromHeartbeats advances positionMicros, the commit time that the capturer has reached in the database's log,
// by the intervals between consecutive heartbeats of one run. It returns 0 if there is no such interval.
func estimateFromHeartbeats(positionMicros int64, heartbeats []cdc.Progress) (watermarkMicros int64) {
	var catchUpMicros, regularIntervalMicros int64
	for i := 1; i < len(heartbeats); i++ {
		previous, next := heartbeats[i-1], heartbeats[i]
		if previous.RunID != next.RunID {
			regularIntervalMicros = 0
			continue
		}
		intervalMicros := next.TimeMicros - previous.TimeMicros
		positionMicros += catchUpFactor * intervalMicros
		catchUpMicros += intervalMicros
		if positionMicros < previous.TimeMicros && catchUpMicros < maxCatchUpTime.Microseconds() {
			watermarkMicros, regularIntervalMicros = positionMicros, 0
			continue
		}
		watermarkMicros, positionMicros, catchUpMicros = previous.TimeMicros, previous.TimeMicros, 0
		// A caught-up capturer whose next heartbeat is within 1.5 regular intervals has not paused since.
		if 2*intervalMicros <= 3*regularIntervalMicros {
			watermarkMicros = next.TimeMicros
		}
		regularIntervalMicros = intervalMicros
	}
	return watermarkMicros
}
