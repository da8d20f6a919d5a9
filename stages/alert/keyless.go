package alert

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/url"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/topics"
	"tallygate/stages/alert/receiver"
	"tallygate/stages/deadletter"
)

// deadLetterReadTimeout limits how long reading the dead-letter topics delays a message.
const deadLetterReadTimeout = 2 * time.Second

// KeylessCounter counts the pending dead letters that have no key. It catches up with their topics on each call. A
// dead letter is written before the watermark passes its row, so the count is complete for every open case. It is safe
// for concurrent use.
type KeylessCounter struct {
	client       *topics.Client
	indexByStage *topics.View[map[string]*deadletter.Index]
}

func NewKeylessCounter(client *topics.Client) *KeylessCounter {
	indexByStage := map[string]*deadletter.Index{}
	for _, stage := range deadletter.RowStages {
		indexByStage[stage] = deadletter.NewIndex(nil)
	}
	return &KeylessCounter{client, topics.NewView(indexByStage)}
}

// CountDeadLetters returns the count for rule. If err is not nil, count covers only the records read so far.
func (c *KeylessCounter) CountDeadLetters(ctx context.Context, rule string) (count int, err error) {
	err = c.indexByStage.WithLock(ctx, func(indexes *map[string]*deadletter.Index, cursor topics.Cursor) (err error) {
		for stage, index := range *indexes {
			addRecord := func(_ kafka.Partition, record *kafka.Record) error { return index.AddRecord(record) }
			topic := c.client.Topics.GetDeadLetterTopic(stage)
			err = errors.Join(err, c.client.CatchUp(ctx, topic, time.Time{}, cursor, addRecord))
			count += index.CountKeyless(rule)
		}
		return err
	})
	return count, err
}

// keylessAnnotator decorates a Sender. It adds the rule's keyless dead-letter count to each message about open cases.
type keylessAnnotator struct {
	receiver.Sender
	counter *KeylessCounter
	console config.Console
	log     *slog.Logger
}

func (a keylessAnnotator) Send(ctx context.Context, message *receiver.Message) error {
	if message.Kind != receiver.KindCases || receiver.IsClosingType(message.Type) {
		return a.Sender.Send(ctx, message)
	}
	readCtx, cancel := context.WithTimeout(ctx, deadLetterReadTimeout)
	defer cancel()
	count, err := a.counter.CountDeadLetters(readCtx, message.Rule)
	if err != nil && ctx.Err() == nil {
		a.log.Warn("cannot read the dead-letter topics; keyless_letters may be too low",
			"notification", message.ID, "error", err)
	}
	annotated := *message
	if count > 0 {
		link := a.console.BuildLink("/dead-letters?" + url.Values{"rule": {message.Rule}, "keyless": {"true"}}.Encode())
		annotated.KeylessDeadLetters = &receiver.KeylessDeadLetters{Count: count, Link: link}
		hint := fmt.Sprintf("the cause may be the rule's dead letters that are under no key (%d): %s", count, link)
		annotated.Lines = append([]string{hint}, message.Lines...)
	}
	return a.Sender.Send(ctx, &annotated)
}
