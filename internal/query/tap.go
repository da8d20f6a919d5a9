package query

import (
	"cmp"
	"context"
	"time"

	"tallygate/internal/apierror"
	"tallygate/internal/backtest"
	"tallygate/internal/codec"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
	"tallygate/stages/frame"
)

type TapRequest struct {
	Stage string
	// From is the start position in each partition. If it is nil, the tap starts at the log end offset.
	From *backtest.Bound
	// StopsAtEnd stops the tap at the current log end offset.
	StopsAtEnd bool
	// IncludesWatermarks also emits watermarks and plan barriers.
	IncludesWatermarks bool
}

// StageInput is one input of a stage: a Kafka record, or one entry of a frame.
type StageInput struct {
	kafka.Partition
	Offset int64     `json:"offset"`
	Time   time.Time `json:"time"`
	Key    string    `json:"key,omitempty"`
	Value  any       `json:"value,omitempty"`
	// Entry is a *FormattedEntry.
	Entry any `json:"entry,omitempty"`
	// Error is set for a record batch that cannot be decoded.
	Error string `json:"error,omitempty"`
}

// TapStage emits the inputs of a stage until emit fails, ctx ends, or request.StopsAtEnd applies.
func (s *Store) TapStage(ctx context.Context, request TapRequest, emit func(StageInput) error) error {
	p, err := s.FetchPublishedPlan(ctx)
	if err != nil {
		return err
	}
	stage, err := s.FindStage(p, request.Stage)
	if stage == nil {
		return cmp.Or(err, apierror.NewConflict(
			"stage %s has no input, because no backfill is in progress", request.Stage))
	}
	return (&tap{request, p, stage, emit}).readInputs(ctx, s.client)
}

type tap struct {
	TapRequest
	plan  *plan.Plan
	stage *stages.Stage
	emit  func(StageInput) error
}

func (t *tap) readInputs(ctx context.Context, client *topics.Client) error {
	partitions, err := client.ListPartitions(ctx, t.stage.ListInputTopics()...)
	if err != nil {
		return err
	}
	ranges, err := client.GetRangesSince(ctx, partitions, cmp.Or(t.From, new(backtest.Bound)).Time)
	if err != nil {
		return err
	}
	reader := client.NewReader()
	for _, partition := range partitions {
		retained := ranges[partition]
		if t.From != nil {
			emitRecord := func(record *kafka.Record) error { return t.emitRecord(partition, record) }
			err := client.ScanPartition(ctx, partition, max(retained.Start, t.From.Offset), retained.End, emitRecord)
			if err != nil {
				return err
			}
		}
		reader.Seek(partition, retained.End)
	}
	for !t.StopsAtEnd && err == nil {
		var results []kafka.FetchResult
		results, err = reader.Poll(ctx, time.Second)
		for _, result := range results {
			err = cmp.Or(err, result.Err)
			for i := 0; i < len(result.Records) && err == nil; i++ {
				err = t.emitRecord(result.Partition, &result.Records[i])
			}
		}
	}
	return err
}

// emitRecord emits each entry of record if it is a frame, and otherwise the record itself.
func (t *tap) emitRecord(partition kafka.Partition, record *kafka.Record) (err error) {
	input := StageInput{Partition: partition, Offset: record.Offset, Time: time.UnixMilli(record.TimeMillis).UTC()}
	if record.Unreadable != nil {
		input.Error = record.Unreadable.Error()
	}
	emitInput := func(isControlRecord bool) {
		if err == nil && (t.IncludesWatermarks || !isControlRecord) {
			err = t.emit(input)
		}
	}
	var entry frame.Entry
	emitEntry := func([]byte) {
		input.Entry = formatEntry(&entry, t.plan)
		emitInput(entry.Kind == frame.KindWatermark || entry.Kind == frame.KindPlanBarrier)
	}
	if !t.stage.FramedInput || frame.DecodeEntries(record.Value, &entry, emitEntry) != nil {
		input.Key, input.Value, input.Entry = string(record.Key), toJSONValue(record.Value), nil
		emitInput(partition.Topic == t.plan.Topics.Changes.Name && isWatermarkRecord(record.Value))
	}
	return err
}

func isWatermarkRecord(value []byte) bool {
	envelope, err := codec.ParseJSON(value)
	return err == nil && envelope.Get("op").String() == "clock"
}

// FormattedEntry is the JSON form of a frame entry, with names instead of IDs.
type FormattedEntry struct {
	Kind string `json:"kind"`
	// Rule and Side are empty if the plan no longer has them.
	Rule             string          `json:"rule,omitempty"`
	Side             string          `json:"side,omitempty"`
	Source           string          `json:"source,omitempty"`
	Generation       int64           `json:"plan,omitempty"`
	Time             time.Time       `json:"time,omitzero"`
	Key              string          `json:"key,omitempty"`
	RowID            string          `json:"row,omitempty"`
	Position         string          `json:"position,omitempty"`
	IsLive           bool            `json:"live,omitempty"`
	EvaluationFailed bool            `json:"broken,omitempty"`
	Before           expr.EncodedRow `json:"before,omitempty"`
	After            expr.EncodedRow `json:"after,omitempty"`
}

var entryKindNames = map[frame.Kind]string{
	frame.KindChange: "change", frame.KindRow: "row", frame.KindTruncate: "truncate", frame.KindOpenCase: "case",
	frame.KindWatermark: "clock", frame.KindReevaluate: "touch", frame.KindRereadRequest: "ask",
	frame.KindRereadResponse: "answer", frame.KindPlanBarrier: "version", frame.KindSeal: "seal",
	frame.KindStateTransfer: "import",
}

// maxJSONTimeMicros is the end of the year 9999. The watermark of a finished source is later.
const maxJSONTimeMicros = 253402300799_000000

// formatEntry resolves the ID of entry in p. The result aliases entry.
func formatEntry(entry *frame.Entry, p *plan.Plan) *FormattedEntry {
	formatted := &FormattedEntry{
		Kind:   entryKindNames[entry.Kind],
		IsLive: entry.HasFlag(frame.FlagLive), EvaluationFailed: entry.HasFlag(frame.FlagEvaluationFailed),
	}
	var topic string
	for _, rule := range p.Rules {
		if entry.ID == rule.ID {
			formatted.Rule = rule.Name
		}
		for _, side := range rule.Sides {
			switch entry.ID {
			case side.ID:
				formatted.Rule, formatted.Side, topic = rule.Name, side.Name, side.Source.Topic
			case side.Source.ID, side.Source.GetSnapshotWatermarkID():
				formatted.Source = side.Source.Name
			}
		}
	}
	switch entry.Kind {
	case frame.KindPlanBarrier, frame.KindSeal:
		formatted.Generation = entry.GetGeneration()
	case frame.KindStateTransfer:
	case frame.KindChange, frame.KindRow, frame.KindTruncate:
		formatted.RowID, formatted.Position = string(entry.RowID), frame.ExpandPosition(entry.Position, topic)
		formatted.Before, formatted.After = entry.Before, entry.After
		fallthrough
	case frame.KindReevaluate, frame.KindRereadRequest, frame.KindRereadResponse, frame.KindOpenCase:
		if !frame.IsPlaceholderKey(entry.Key) {
			formatted.Key = string(entry.Key)
		}
		fallthrough
	default:
		formatted.Time = time.UnixMicro(min(entry.TimeMicros, maxJSONTimeMicros)).UTC()
	}
	return formatted
}
