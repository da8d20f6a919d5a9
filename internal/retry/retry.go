// Package retry has the process's one exponential backoff, its marker for errors that must not be retried, and
// waits that end with a context.
package retry

import (
	"context"
	"errors"
	"time"
)

// Backoff doubles a delay from Initial up to Max. It is for one goroutine.
type Backoff struct {
	Initial, Max time.Duration

	delay time.Duration
}

// Wait sleeps for the next delay. It returns ctx.Err() if ctx ends first.
func (b *Backoff) Wait(ctx context.Context) error {
	b.delay = min(max(2*b.delay, b.Initial), b.Max)
	return Sleep(ctx, b.delay)
}

// IsAtMax reports whether the last delay was Max, which distinguishes an outage from a transient failure.
func (b *Backoff) IsAtMax() bool { return b.delay == b.Max }

func (b *Backoff) Reset() { b.delay = 0 }

type permanentError struct{ error }

func (e permanentError) Unwrap() error { return e.error }

// MarkPermanent wraps err, which must not be nil, so that IsPermanent is true of it. Its message is unchanged.
func MarkPermanent(err error) error { return permanentError{err} }

// IsPermanent reports whether MarkPermanent returned err or an error that err wraps.
func IsPermanent(err error) bool {
	_, isMarked := errors.AsType[permanentError](err)
	return isMarked
}

// Sleep waits for duration. It returns ctx.Err() if ctx ends first.
func Sleep(ctx context.Context, duration time.Duration) error {
	select {
	case <-ctx.Done():
	case <-time.After(duration):
	}
	return ctx.Err()
}

// TimeUntilTick returns the time until the wall clock's next multiple of period. Loops that are aligned in this
// way wake up together, which lowers the CPU use of an idle process.
func TimeUntilTick(period time.Duration) time.Duration {
	return period - time.Duration(time.Now().UnixNano())%period
}

func WaitForTick(ctx context.Context, period time.Duration) error {
	return Sleep(ctx, TimeUntilTick(period))
}
