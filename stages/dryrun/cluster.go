package dryrun

import (
	"path/filepath"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/state"
)

// Broker stores Kafka partitions in memory.
type Broker map[kafka.Partition]*Log

// Log has the retained records of one partition.
type Log struct {
	StartOffset int64
	Records     []kafka.Record
}

// EndOffset returns the offset of the next record to be written.
func (l *Log) EndOffset() int64 { return l.StartOffset + int64(len(l.Records)) }

// GetLog returns the log of partition, creating it if necessary.
func (b Broker) GetLog(partition kafka.Partition) *Log {
	if b[partition] == nil {
		b[partition] = new(Log)
	}
	return b[partition]
}

// WriteRecords appends the records of outbox and sets their Offset, like kafka.Client.Produce.
func (b Broker) WriteRecords(outbox kafka.Outbox) {
	for partition, records := range outbox {
		log := b.GetLog(partition)
		for i := range records {
			records[i].Offset = log.EndOffset() + int64(i)
		}
		log.Records = append(log.Records, records...)
	}
}

func (b Broker) SendChange(changes kafka.Topic, envelope *change.Envelope) {
	outbox := kafka.Outbox{}
	outbox.AddKeyed(changes, envelope.ID, envelope.AppendJSON(nil))
	b.WriteRecords(outbox)
}

func (b Broker) SendWatermarks(changes kafka.Topic, watermarks ...change.Watermark) {
	outbox, value := kafka.Outbox{}, change.EncodeWatermarks(watermarks)
	for i := range changes.PartitionCount {
		outbox.Add(changes.Partition(i), kafka.Record{Value: value})
	}
	b.WriteRecords(outbox)
}

// Fetch returns up to maxRecords records of partition from offset, which must be retained.
func (b Broker) Fetch(partition kafka.Partition, offset int64, maxRecords int) *kafka.FetchResult {
	log := b.GetLog(partition)
	records := log.Records[offset-log.StartOffset:]
	records = records[:min(len(records), maxRecords)]
	return &kafka.FetchResult{Partition: partition, Records: records, NextOffset: offset + int64(len(records))}
}

// HasWork reports whether task has pending work, a retry that is due at now, or records to fetch.
func (b Broker) HasWork(task *stages.Task, now time.Time) bool {
	retryTime := task.GetNextRetryTime()
	hasWork := task.IsRunnable() || !retryTime.IsZero() && !retryTime.After(now)
	task.ListFetchOffsets(func(partition kafka.Partition, offset int64) {
		hasWork = hasWork || offset >= 0 && offset < b.GetLog(partition).EndOffset()
	})
	return hasWork
}

// Worker has a task for every partition of one stage.
type Worker struct {
	Stage *stages.Stage
	Tasks []*stages.Task
	// Store and Shards are nil unless Stage is stateful.
	Store  *state.Store
	Shards []*state.Shard
}

// Start opens the stage's state under directory, and resumes its tasks from commits, which may be nil.
func (w *Worker) Start(
	broker Broker, catalog topics.Catalog, directory string, options state.Options,
	commits map[kafka.Partition]kafka.Commit,
) (err error) {
	partitions := w.Stage.ListStaticPartitions()
	if w.Stage.Stateful {
		if w.Store, err = state.Open(filepath.Join(directory, w.Stage.ID()), options); err != nil {
			return err
		}
		w.Store.SetShardCount(len(partitions))
	}
	for _, partition := range partitions {
		taskContext := stages.TaskContext{Partition: partition, PartitionCount: len(partitions)}
		if w.Store != nil {
			taskContext.State = w.Store.OpenShard(partition.Topic, partition.Index)
			w.Shards = append(w.Shards, taskContext.State)
			// A new broker must continue the offsets of state that an earlier process saved.
			if log := broker.GetLog(partition); log.EndOffset() == 0 {
				log.StartOffset = taskContext.State.GetPosition().Offset
			}
		}
		task, err := stages.NewTask(w.Stage, catalog, taskContext, commits)
		if err != nil {
			return err
		}
		w.Tasks = append(w.Tasks, task)
	}
	return nil
}

// Stop discards the tasks and closes the state without flushing it. The worker can be started again.
func (w *Worker) Stop() (err error) {
	for _, shard := range w.Shards {
		shard.Close()
	}
	if w.Store != nil {
		err = w.Store.CloseWithoutFlush()
	}
	*w = Worker{Stage: w.Stage}
	return err
}
