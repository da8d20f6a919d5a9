package dispatch

import (
	"context"
	"time"

	"tallygate/internal/retry"
	"tallygate/stages/alert/receiver"
)

// rateLimitedSender serializes the sends to one receiver in FIFO order. It waits minInterval between the end of one
// send and the start of the next.
type rateLimitedSender struct {
	sender      receiver.Sender
	minInterval time.Duration
	// nextStartTime is also the lock: it is empty while a send is waiting for that time or running.
	nextStartTime chan time.Time
}

// newRateLimitedSender delays the first send too, because the partition's previous owner may have just sent. The limit
// thus holds across a rebalance without shared state.
func newRateLimitedSender(sender receiver.Sender, minInterval time.Duration) *rateLimitedSender {
	s := &rateLimitedSender{sender, minInterval, make(chan time.Time, 1)}
	s.nextStartTime <- time.Now().Add(minInterval)
	return s
}

// sendFuture is the result of an asynchronous send. err is valid after done is closed.
type sendFuture struct {
	done chan struct{}
	err  error
}

func (f *sendFuture) isDone() bool {
	select {
	case <-f.done:
		return true
	default:
		return false
	}
}

func (s *rateLimitedSender) sendAsync(ctx context.Context, message receiver.Message) *sendFuture {
	send := &sendFuture{done: make(chan struct{})}
	go func() {
		defer close(send.done)
		send.err = retry.Sleep(ctx, time.Until(<-s.nextStartTime))
		if send.err == nil {
			send.err = s.sender.Send(ctx, &message)
		}
		s.nextStartTime <- time.Now().Add(max(s.minInterval, receiver.GetRetryAfter(send.err)))
	}()
	return send
}
