// Package dispatch is the alert role's last stage. It sends each delivery request to its receiver, retries failures
// through delay topics, and acknowledges the message to the group stage.
//
// Sends are asynchronous, so a slow receiver delays no other. A request whose send has not completed is written to the
// first delay topic, and polled again when it is consumed from there.
package dispatch

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"time"

	"github.com/cespare/xxhash/v2"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/varint"
	"tallygate/stages"
	"tallygate/stages/alert/notification"
	"tallygate/stages/alert/receiver"
)

const (
	// sendWaitTimeout is how long Process waits for the sends that it started.
	sendWaitTimeout = 150 * time.Millisecond
	// pollDelay is the delay of the first delay topic.
	pollDelay = 100 * time.Millisecond
	// The commit metadata has its version, dispatcher.maxSequence and dispatcher.maxCreatedMillis.
	commitMetadataFormat, commitMetadataVersion = "v%d %d %d", 1
)

// getRetryPolicy returns the delays of the delay topics: pollDelay, then one for each failed attempt. The last delay is
// repeated until maxAttempts is reached. The default is 24 hours, with short delays so that a recovery is detected soon.
func getRetryPolicy(configured []config.Duration) (delays []time.Duration, maxAttempts int) {
	delays = []time.Duration{pollDelay}
	if len(configured) == 0 {
		const maxDelay = 30 * time.Second
		return append(delays, time.Second, 5*time.Second, maxDelay), int(24 * time.Hour / maxDelay)
	}
	for _, delay := range configured {
		delays = append(delays, delay.Duration)
	}
	return delays, len(delays)
}

// NewStage returns the stage, without its name, generation and control. Each task calls newSenders for its senders by
// receiver name.
func NewStage(p *plan.Plan, newSenders func() (map[string]receiver.Sender, error), log *slog.Logger) *stages.Stage {
	delays, maxAttempts := getRetryPolicy(p.Topology.Stages.Alert.Retries)
	return &stages.Stage{
		Inputs: []kafka.Topic{p.Topics.Deliveries}, Outputs: []kafka.Topic{p.Topics.Notifications, p.Topics.History},
		BlocksOnIO: true, RetryDelays: delays,
		NewProcessor: func(task stages.TaskContext) (stages.Processor, error) {
			senders, err := newSenders()
			if err != nil {
				return nil, err
			}
			d := &dispatcher{
				plan: p, log: log, partitionIndex: int(task.Index), maxAttempts: maxAttempts,
				lastDelayIndex: len(delays) - 1, senders: map[string]*rateLimitedSender{},
				inFlight: map[int64]*sendFuture{}, ackedSequences: map[uint64]int64{},
			}
			for _, settings := range p.Topology.Receivers {
				d.senders[settings.Name] = newRateLimitedSender(senders[settings.Name], settings.Limit.MinInterval)
			}
			version := commitMetadataVersion // The metadata is empty before the first commit.
			_, _ = fmt.Sscanf(task.CommitMetadata, commitMetadataFormat, &version, &d.maxSequence, &d.maxCreatedMillis)
			return d, varint.CheckVersion("the commit metadata of the deliveries topic", version, commitMetadataVersion)
		},
	}
}

type dispatcher struct {
	plan                                        *plan.Plan
	log                                         *slog.Logger
	partitionIndex, maxAttempts, lastDelayIndex int

	senders map[string]*rateLimitedSender
	// inFlight is keyed by DeliveryRequest.Sequence.
	inFlight map[int64]*sendFuture
	// maxSequence and maxCreatedMillis deduplicate the deliveries topic. They are committed with its offset.
	maxSequence, maxCreatedMillis int64
	// ackedSequences has the last acknowledged sequence of each ordering key. It deduplicates the delay topics.
	ackedSequences map[uint64]int64
	// out and now are set for each batch.
	out *stages.Output
	now time.Time
}

// getOrderingKey returns a hash of the request's notification group. It is never 0, which means no ordering.
func getOrderingKey(request *notification.DeliveryRequest) uint64 {
	return xxhash.Sum64String(request.GetGroupKey().Encode()) | 1
}

func (d *dispatcher) Process(ctx context.Context, in *stages.Batch, out *stages.Output) error {
	d.out, d.now = out, in.Now
	requests, err := d.decodeRequests(in)
	if err != nil {
		return err
	}
	out.CommitMetadata = fmt.Sprintf(commitMetadataFormat, commitMetadataVersion, d.maxSequence, d.maxCreatedMillis)
	d.startSends(ctx, requests)
	for _, request := range requests {
		if send := d.inFlight[request.Sequence]; send != nil && send.isDone() && ctx.Err() == nil {
			delete(d.inFlight, request.Sequence)
			d.handleResult(request, send.err)
		} else {
			d.delayRequest(request, 0)
		}
	}
	return nil
}

// decodeRequests returns the new and the retried requests of a batch, deduplicated and sorted by sequence.
func (d *dispatcher) decodeRequests(in *stages.Batch) (requests []*notification.DeliveryRequest, err error) {
	addRequest := func(record *kafka.Record, origin stages.Outcome) {
		request := new(notification.DeliveryRequest)
		if decodeErr := event.Unmarshal("a delivery request", record.Value, request); decodeErr != nil {
			err = errors.Join(err, d.out.RejectUndecodable(record, decodeErr))
			return
		}
		d.out.Counts[origin]++
		var isDuplicate bool
		if origin == stages.OutcomeRead {
			// Sequences restart if the notices topic is recreated, but timestamps do not.
			isDuplicate = request.Sequence <= d.maxSequence && request.CreatedMillis <= d.maxCreatedMillis
			d.maxSequence = max(d.maxSequence, request.Sequence)
			d.maxCreatedMillis = max(d.maxCreatedMillis, request.CreatedMillis)
		} else {
			isSame := func(r *notification.DeliveryRequest) bool { return r.Sequence == request.Sequence }
			isAcked := request.Sequence <= d.ackedSequences[getOrderingKey(request)]
			isDuplicate = isAcked || slices.ContainsFunc(requests, isSame)
		}
		if isDuplicate {
			d.out.Counts[stages.OutcomeFiltered]++
		} else {
			requests = append(requests, request)
		}
	}
	for _, delayed := range in.Retries {
		addRequest(&kafka.Record{Key: delayed.Key, Value: delayed.Value}, stages.OutcomeResumed)
	}
	for i := range in.Records {
		addRequest(&in.Records[i], stages.OutcomeRead)
	}
	slices.SortFunc(requests, func(a, b *notification.DeliveryRequest) int { return cmp.Compare(a.Sequence, b.Sequence) })
	return requests, err
}

// startSends starts each request that is the earliest pending one of its group, and waits up to sendWaitTimeout.
func (d *dispatcher) startSends(ctx context.Context, requests []*notification.DeliveryRequest) {
	var started []*sendFuture
	seenKeys := map[uint64]bool{}
	for _, request := range requests {
		orderingKey := getOrderingKey(request)
		earliestSequence, hasDelayed := d.out.GetEarliestPendingTime(orderingKey)
		isEarliest := !seenKeys[orderingKey] && (!hasDelayed || earliestSequence >= request.Sequence)
		if isEarliest && d.inFlight[request.Sequence] == nil {
			d.inFlight[request.Sequence] = d.startSend(ctx, request)
			started = append(started, d.inFlight[request.Sequence])
		}
		seenKeys[orderingKey] = true
	}
	waitCtx, cancel := context.WithTimeout(ctx, sendWaitTimeout)
	defer cancel()
	for _, send := range started {
		select {
		case <-send.done:
		case <-waitCtx.Done():
		}
	}
}

func (d *dispatcher) startSend(ctx context.Context, request *notification.DeliveryRequest) *sendFuture {
	sender, message := d.senders[request.Receiver], request.Message
	if sender == nil {
		// The error is retryable, because this process may not yet have loaded the plan that adds the receiver.
		send := &sendFuture{make(chan struct{}), fmt.Errorf("the topology has no receiver %q", request.Receiver)}
		if message.Type == receiver.CaseReminder || receiver.IsClosingType(message.Type) {
			send.err = receiver.ErrSkipped
		}
		close(send.done)
		return send
	}
	if message.Link != "" {
		message.Link = d.plan.Topology.Console.BuildLink(message.Link)
	}
	return sender.sendAsync(ctx, message)
}

// delayRequest writes request to the delay topic of an earlier request of its group, or else to the one at delayIndex.
func (d *dispatcher) delayRequest(request *notification.DeliveryRequest, delayIndex int) {
	d.out.Counts[stages.OutcomeDelayed]++
	delayed := stages.Retry{
		Key: []byte(request.Receiver), Value: event.Marshal(request),
		OrderingKey: getOrderingKey(request), EventTime: request.Sequence, AttemptCount: delayIndex,
	}
	if !d.out.EnqueueBehindPending(delayed) {
		d.out.ScheduleRetry(delayed)
	}
}

// handleResult writes the outcome of an attempt to the history topic, and schedules a retry or acknowledges the message.
func (d *dispatcher) handleResult(request *notification.DeliveryRequest, sendErr error) {
	request.AttemptCount++
	entry := event.Delivery{
		Time: d.now.UTC(), Receiver: request.Receiver, NotificationID: request.Message.ID, Type: request.Message.Type,
		Outcome: event.DeliverySucceeded, AttemptCount: request.AttemptCount,
	}
	switch {
	case sendErr == nil:
		d.out.Counts[stages.OutcomePassed]++
	case errors.Is(sendErr, receiver.ErrSkipped) || request.IsRefresh: // The next refresh supersedes a failed one.
		entry.Outcome = event.DeliverySkipped
		d.out.Counts[stages.OutcomeFiltered]++
	case retry.IsPermanent(sendErr) || request.AttemptCount >= d.maxAttempts:
		entry.Outcome, entry.Detail = event.DeliveryAbandoned, sendErr.Error()
		d.reportUndelivered(request, sendErr)
		d.writeDeadLetter(request, sendErr)
	default:
		entry.Outcome, entry.Detail = event.DeliveryFailed, sendErr.Error()
		d.log.Warn("notification delivery failed; retrying",
			"receiver", request.Receiver, "notification", request.Message.ID, "error", sendErr)
		d.delayRequest(request, min(request.AttemptCount, d.lastDelayIndex))
	}
	if !request.IsRefresh {
		d.out.Add(d.plan.Topics.History.Partition(d.partitionIndex), kafka.Record{Value: event.Marshal(&entry)})
	}
	if entry.Outcome != event.DeliveryFailed {
		d.ackedSequences[getOrderingKey(request)] = request.Sequence
		ack := notification.Record{Key: request.GetGroupKey(), AckedMessageID: request.Message.ID}
		d.out.Add(d.plan.Topics.Notifications.Partition(d.partitionIndex), ack.Encode())
	}
}

// writeDeadLetter addresses the redrive to the group stage, which can detect that the message has become stale.
func (d *dispatcher) writeDeadLetter(request *notification.DeliveryRequest, sendErr error) {
	message := request.Message
	d.log.Error("notification delivery failed permanently; writing a dead letter",
		"receiver", request.Receiver, "notification", message.ID, "error", sendErr)
	d.out.Counts[stages.OutcomeDead]++
	redrive := &notification.Redrive{Message: message, AbandonedMillis: d.now.UnixMilli()}
	value := notification.Record{Key: request.GetGroupKey(), Redrive: redrive}.Encode().Value
	d.out.AddDeadLetter(stages.DeadLetter{
		Rule: message.Rule, Team: message.Team, Row: message.ID, AttemptCount: request.AttemptCount,
		Cause: fmt.Sprintf("receiver %s: %v", request.Receiver, sendErr),
	}, stages.DeadLetterInput{Partition: d.plan.Topics.Notifications.Partition(d.partitionIndex), Value: value})
}

// reportUndelivered alerts the team's other receivers of a dead-lettered message. An undelivered report is not itself
// reported, because two failing receivers would report each other indefinitely.
func (d *dispatcher) reportUndelivered(request *notification.DeliveryRequest, sendErr error) {
	message, topology := request.Message, d.plan.Topology
	if message.Type == receiver.Undelivered {
		return
	}
	errorText := receiver.TruncateLine(sendErr.Error(), notification.MaxKeyBytes)
	record := notification.Record{
		Key: notification.GroupKey{Kind: receiver.KindUndelivered, Team: message.Team, FailedReceiver: request.Receiver},
		Alert: &notification.Alert{
			Type: receiver.Undelivered, ID: notification.HashID(message.ID, request.Sequence), Count: 1,
			Line: notification.FormatLine("%s; the notice was: %s", errorText, message.Summary),
		},
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(topology.ListReceivers(message.Team)))) {
		if name != request.Receiver {
			record.Key.Receiver, record.Policy = name, notification.NewPolicy(config.Find(topology.Receivers, name))
			record.AddTo(d.out.Outbox, d.plan.Topics.Notifications)
		}
	}
}
