// Package deadletter builds the dead letters of rows, indexes dead-letter topics, and redrives or discards their
// entries. The record format is stages.DeadLetter.
package deadletter

import (
	"context"
	"time"

	"tallygate/internal/change"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/topics"
	"tallygate/stages"
)

// RowStages are the stages whose dead letters each represent a change of a row.
var RowStages = []string{"filter", plan.MapStage, plan.MatchStage}

// New returns the dead letter of the row of side whose change at position failed with cause.
func New(side *plan.Side, rowID []byte, position string, cause error) stages.DeadLetter {
	return stages.DeadLetter{
		Rule: side.Rule.Name, Side: side.Name, Team: side.Rule.Team,
		Row: string(rowID), Position: position, Cause: cause.Error(),
	}
}

// ClearSuperseded clears any dead letter that a stage upstream of match wrote for the given version of a row.
func ClearSuperseded(out *stages.Output, side *plan.Side, rowID []byte, position string, version change.Version) {
	for _, stage := range RowStages[:len(RowStages)-1] {
		out.SupersedeDeadLetter(stages.DeadLetter{
			Stage: stage, Rule: side.Rule.Name, Side: side.Name,
			Row: string(rowID), Position: position, RowVersion: version,
		})
	}
}

// FetchPending returns the pending dead letters of stage, oldest first, each with its current redrive partition.
func FetchPending(ctx context.Context, client *topics.Client, stage *stages.Stage) ([]stages.DeadLetter, error) {
	index := NewIndex(func(letter stages.DeadLetter) *stages.DeadLetter {
		if letter.Input != nil && stage.GetRedrivePartition != nil {
			letter.Input.Partition = stage.GetRedrivePartition(letter.Input.Value)
		}
		return &letter
	})
	topic := client.Topics.GetDeadLetterTopic(stage.Name)
	err := client.ScanTopic(ctx, topic.Name, func(_ kafka.Partition, record *kafka.Record) error {
		return index.AddRecord(record)
	})
	return index.ListPending(), err
}

// Redrive produces the inputs of letters again, and then a marker that clears each letter, so an interruption can
// duplicate an input but not lose one. In between, checkConsumed must confirm that the inputs' topics are still
// consumed.
func Redrive(
	ctx context.Context, client *topics.Client, letters []stages.DeadLetter, author string, checkConsumed func() error,
) error {
	inputs := kafka.Outbox{}
	for _, letter := range letters {
		if letter.Input == nil {
			return letter.NewTooLargeError()
		}
		inputs.Add(letter.Input.Partition, letter.Input.ToRecord())
	}
	if err := client.Produce(ctx, inputs); err != nil {
		return err
	}
	if err := checkConsumed(); err != nil {
		return err
	}
	return produceMarkers(ctx, client, letters, stages.DeadLetter{Time: time.Now().UTC(), Redriven: true, By: author})
}

// Discard clears letters without producing their inputs again.
func Discard(ctx context.Context, client *topics.Client, letters []stages.DeadLetter, discard stages.Discard) error {
	return produceMarkers(ctx, client, letters, stages.DeadLetter{Time: discard.Time, Discard: &discard})
}

// produceMarkers writes a copy of marker for each of letters.
func produceMarkers(
	ctx context.Context, client *topics.Client, letters []stages.DeadLetter, marker stages.DeadLetter,
) error {
	outbox := kafka.Outbox{}
	for _, letter := range letters {
		marker.ID, marker.Offset = letter.ID, letter.Offset
		outbox.Add(client.Topics.GetDeadLetterTopic(letter.Stage).Partition(0), marker.EncodeRecord())
	}
	return client.Produce(ctx, outbox)
}
