package filter

import (
	"context"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/frame"
)

// maxCachedTables bounds sourcesByTable, since a database can create any number of tables.
const maxCachedTables = 100_000

// changesProcessor filters one partition of the changes topic.
type changesProcessor struct {
	*changeFilter
	task    stages.TaskContext
	decoder change.Decoder
	// sourcesByTable caches findSources. tableKey is a reused buffer for its keys.
	sourcesByTable map[string][]*plan.Source
	tableKey       []byte
}

func (p *changesProcessor) Process(_ context.Context, in *stages.Batch, out *stages.Output) error {
	for i := range in.Records {
		if err := out.RejectUndecodable(&in.Records[i], p.processRecord(&in.Records[i], out)); err != nil {
			return err
		}
	}
	p.flushOutput(out)
	return nil
}

func (p *changesProcessor) processRecord(record *kafka.Record, out *stages.Output) error {
	origin, err := decodeOrigin(record)
	if err != nil {
		return err
	}
	p.isRedriven = origin != nil
	if p.isRedriven && origin.Topic != "" {
		newRecordFilter(p.changeFilter, origin.Partition).filterRecord(record, *origin, out)
		return nil
	}
	c, watermarks, err := p.decoder.Decode(record.Value)
	if err != nil {
		return err
	}
	for i := range watermarks {
		p.forwardWatermark(&watermarks[i])
	}
	if c == nil {
		return nil
	}
	p.meta.Record = nil
	for _, source := range p.findSources(c) {
		p.filterChange(source, c)
	}
	p.finishRecord(out, func() stages.DeadLetterInput { return newRedriveInput(record, recordOrigin{}, p.task.Partition) })
	return nil
}

// forwardWatermark uses one channel for each pair of database shard and input partition.
func (p *changesProcessor) forwardWatermark(watermark *change.Watermark) {
	source := config.Find(p.sources, watermark.Source)
	if source == nil || len(source.Sides) == 0 || !watermark.AppliesTo(source.Source) {
		return
	}
	channel := watermark.Shard*p.task.PartitionCount + int(p.task.Index)
	channelCount := watermark.ShardCount * p.task.PartitionCount
	forwarded := frame.Watermark{TimeMicros: watermark.TimeMicros, CompleteFromMicros: watermark.CompleteFromMicros}
	p.emitWatermark(forwarded, source.ID, channel, channelCount)
	if watermark.SnapshotGeneration > 0 {
		snapshot := frame.Watermark{TimeMicros: watermark.SnapshotGeneration}
		p.emitWatermark(snapshot, source.GetSnapshotWatermarkID(), channel, channelCount)
	}
}

func (p *changesProcessor) findSources(c *change.Change) []*plan.Source {
	p.tableKey = p.tableKey[:0]
	for _, part := range [...][]byte{c.TargetSource, c.Origin, c.Schema, c.Table} {
		p.tableKey = append(append(p.tableKey, part...), 0)
	}
	sources, isCached := p.sourcesByTable[string(p.tableKey)]
	if isCached {
		return sources
	}
	for _, source := range p.sources {
		if isFromSource(c, source) {
			sources = append(sources, source)
		}
	}
	if len(p.sourcesByTable) >= maxCachedTables {
		clear(p.sourcesByTable)
	}
	p.sourcesByTable[string(p.tableKey)] = sources
	return sources
}

func isFromSource(c *change.Change, source *plan.Source) bool {
	switch {
	case len(c.TargetSource) > 0:
		return source.Name == string(c.TargetSource)
	case source.IsImported():
		return source.Name == string(c.Origin)
	}
	return source.IsCaptured() && source.Database == string(c.Origin) &&
		source.MatchesTable(string(c.Schema), string(c.Table))
}
