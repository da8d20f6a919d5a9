package ingest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"tallygate/ingest/publisher"
	"tallygate/internal/database"
)

const (
	// commitVisibilityDelay is the allowance between a commit's timestamp and its appearance in the log.
	// The event time of a slower commit is raised to the watermark.
	commitVisibilityDelay = 250 * time.Millisecond
	// batchLinger is how long an incomplete batch waits for more changes.
	batchLinger = 50 * time.Millisecond
	// MaxWatermarkMicros is the watermark at the end of a bounded stream: 9999-12-31T23:59:59Z.
	MaxWatermarkMicros = 253402300799_000000
)

var errEndOfStream = errors.New("end of the bounded stream")

// capture is one session on the change log of one shard. One goroutine owns its state, and its workers communicate
// with that goroutine through channels.
type capture struct {
	config        *shardConfig
	log           *slog.Logger
	sources       []*sourceState
	activeSources []*sourceState // the sources that are not paused
	checkpoints   *checkpointWriter
	writer        *publisher.Writer
	stream        ChangeStream

	workers          sync.WaitGroup
	workerErrors     chan error
	logEnds          chan LogEnd
	snapshotProgress chan snapshotProgress

	// logEnd is the latest observation, which was received at logEndTime.
	logEnd     LogEnd
	logEndTime time.Time

	sourcesByTable map[*database.RowEncoder][]*sourceState
	current        transactionState
	// visitChange calls publishChange. It is stored so that no closure is allocated per transaction.
	visitChange func(RowChange) error
}

func newCapture(config *shardConfig, sources []*sourceState, checkpoints *checkpointWriter, log *slog.Logger) *capture {
	return &capture{
		config: config, log: log, sources: sources, checkpoints: checkpoints, writer: checkpoints.publisher.NewWriter(),
		activeSources: filterSlice(sources, func(source *sourceState) bool { return !source.control.Paused }),
		workerErrors:  make(chan error), logEnds: make(chan LogEnd), snapshotProgress: make(chan snapshotProgress),
		sourcesByTable: map[*database.RowEncoder][]*sourceState{},
	}
}

func (c *capture) isBounded() bool { return c.config.filePattern != "" }

// run always returns an error.
func (c *capture) run(ctx context.Context) (err error) {
	if len(c.activeSources) == 0 {
		return c.waitForCancel(ctx)
	}
	ctx, cancel := context.WithCancel(ctx)
	defer c.workers.Wait()
	defer cancel()
	c.stream, c.logEnd, err = c.config.connector.OpenStream(ctx, c.getStreamOptions())
	if err != nil {
		return err
	}
	defer c.stream.Close()
	c.logEndTime = time.Now()
	if c.isBounded() {
		return c.runBounded(ctx)
	}
	return c.runUnbounded(ctx)
}

func (c *capture) getStreamOptions() StreamOptions {
	options := StreamOptions{FilePattern: c.config.filePattern, Shard: c.config.shard}
	options.MatchesTable = func(table database.TableName) bool {
		return slices.ContainsFunc(c.activeSources, func(source *sourceState) bool { return source.matchesTable(table) })
	}
	if !c.isBounded() {
		options.URL = c.config.db.URL[c.config.shard]
	}
	for _, source := range c.activeSources {
		// A requested snapshot replaces any transactions that the server lacks.
		if source.isStarted() && !source.hasSnapshotRequest() {
			options.RequiredPositions = append(options.RequiredPositions, source.Processed)
		}
	}
	return options
}

func (c *capture) runUnbounded(ctx context.Context) error {
	for _, source := range c.activeSources {
		if source.isStarted() && !c.stream.CanResumeFrom(source.Processed) {
			c.skipToLogEnd(source, "the server's log does not contain the checkpointed position")
		}
		source.applyConfig(c.logEnd)
	}
	start := findEarliestResume(c.activeSources)
	for _, source := range c.activeSources {
		if !source.Resume.Contains(start) {
			c.skipToLogEnd(source, "the log has the checkpointed transactions in a different order")
		}
	}
	c.stream.SetStart(start)
	c.updateCaughtUp()
	if err := c.saveCheckpoints(ctx); err != nil {
		return err
	}
	c.log.Info("streaming the change log", "server", c.stream.String(), "position", start.String())
	c.startSnapshotWorker(ctx)
	if err := c.consumeStream(ctx); !errors.Is(err, ErrLogPurged) {
		return err
	}
	for _, source := range c.activeSources {
		// A source that resumes later than start may still find its part of the log after the restart.
		if start.Contains(source.Resume) || source.isCaughtUp {
			c.skipToLogEnd(source, ErrLogPurged.Error())
		}
	}
	return cmp.Or(c.saveCheckpoints(ctx), ErrRestart)
}

// runBounded reads archived log files, and then publishes MaxWatermarkMicros so that every grace period ends.
func (c *capture) runBounded(ctx context.Context) error {
	for _, source := range c.activeSources {
		source.Database, source.TablePattern = source.config.Database, source.config.Table
	}
	isFinished := func(source *sourceState) bool { return source.MinEventTimeMicros == MaxWatermarkMicros }
	c.activeSources = slices.DeleteFunc(c.activeSources, isFinished)
	if len(c.activeSources) == 0 {
		if first := c.sources[0]; isFinished(first) && !first.Processed.Contains(c.logEnd.Position) {
			return fmt.Errorf("the log file at %s was added after the final watermark: "+
				"capture all the files again under another kafka.prefix", c.logEnd.Position)
		}
		return c.waitForCancel(ctx)
	}
	c.stream.SetStart(findEarliestResume(c.activeSources))
	if err := c.consumeStream(ctx); !errors.Is(err, errEndOfStream) {
		return err
	}
	c.updateCaughtUp()
	for _, source := range c.activeSources {
		source.MinEventTimeMicros = MaxWatermarkMicros
	}
	return c.waitForCancel(ctx)
}

// waitForCancel saves the checkpoints once. The publisher then repeats their watermarks.
func (c *capture) waitForCancel(ctx context.Context) error {
	if err := c.saveCheckpoints(ctx); err != nil {
		return err
	}
	<-ctx.Done()
	return ctx.Err()
}

// findEarliestResume returns the position from which every one of sources gets all its changes, or nil.
func findEarliestResume(sources []*sourceState) (earliest database.Position) {
	for _, source := range sources {
		if earliest == nil || earliest.Contains(source.Resume) {
			earliest = source.Resume
		}
	}
	return earliest
}

// consumeStream is the capture's event loop. It always returns an error.
func (c *capture) consumeStream(ctx context.Context) (err error) {
	c.visitChange = func(change RowChange) error { return c.publishChange(ctx, change) }
	reportError := func(err error) { _ = sendWithContext(ctx, c.workerErrors, err) }
	c.workers.Go(func() { reportError(cmp.Or(c.stream.Receive(ctx), errEndOfStream)) })
	c.workers.Go(func() { reportError(runPeriodically(ctx, checkpointInterval, c.pollLogEnd)) })
	var lingerTimer <-chan time.Time
	for err == nil {
		select {
		case <-c.stream.Ready():
			err = c.publishBuffered(ctx)
			if lingerTimer == nil && c.writer.HasUnflushed() {
				lingerTimer = time.After(batchLinger)
			}
		case <-lingerTimer:
			lingerTimer, err = nil, c.writer.Flush(ctx)
		case end := <-c.logEnds:
			err = c.applyLogEnd(ctx, end)
		case progress := <-c.snapshotProgress:
			err = c.applySnapshotProgress(ctx, progress)
		case workerErr := <-c.workerErrors:
			// The transactions received before the error are valid. Checkpoint them to avoid duplicates.
			if err = c.publishBuffered(ctx); err == nil {
				err = cmp.Or(c.saveCheckpoints(ctx), workerErr)
			}
		case <-ctx.Done():
			err = ctx.Err()
		}
	}
	return err
}

func (c *capture) pollLogEnd(ctx context.Context) error {
	end, err := c.stream.FetchLogEnd(ctx)
	if err != nil {
		return err
	}
	return sendWithContext(ctx, c.logEnds, end)
}

func (c *capture) publishBuffered(ctx context.Context) error {
	for tx, err := range c.stream.ReadTransactions() {
		if err != nil {
			return errors.Join(c.saveCheckpoints(ctx), err)
		}
		if err := c.publishTransaction(ctx, tx); err != nil {
			return err
		}
		select {
		case end := <-c.logEnds: // Under a low rate limit, draining the buffer can take minutes.
			if err := c.applyLogEnd(ctx, end); err != nil {
				return err
			}
		default:
		}
	}
	return nil
}

// applyLogEnd advances the event time of an idle stream to the CompleteMicros of the latest LogEnd that the stream
// has reached, and saves the checkpoints. If the stream lags, commit times advance the event time instead.
func (c *capture) applyLogEnd(ctx context.Context, latest LogEnd) error {
	c.updateCaughtUp()
	for _, end := range []LogEnd{c.logEnd, latest} {
		if end.CompleteMicros == 0 || !c.stream.HasReached(end.Position) {
			continue
		}
		for _, source := range c.activeSources {
			if source.isCaughtUp {
				source.MinEventTimeMicros = max(source.MinEventTimeMicros, end.CompleteMicros-commitVisibilityDelay.Microseconds())
			}
		}
	}
	c.logEnd, c.logEndTime = latest, time.Now()
	return c.saveCheckpoints(ctx)
}

func (c *capture) updateCaughtUp() {
	for _, source := range c.activeSources {
		source.isCaughtUp = source.isCaughtUp || c.stream.HasReached(source.Processed)
	}
}

// saveCheckpoints must be called between transactions.
func (c *capture) saveCheckpoints(ctx context.Context) error {
	for _, source := range c.activeSources {
		if source.isCaughtUp {
			source.Processed, source.Resume = c.stream.GetPositions()
		}
	}
	var acknowledge func()
	// Paused sources are included, because they resume from their own checkpoints.
	position := findEarliestResume(filterSlice(c.sources, (*sourceState).isStarted))
	if c.stream != nil && position != nil {
		acknowledge = func() { c.stream.Acknowledge(position) }
	}
	return c.checkpoints.save(ctx, c.writer, c.config, c.sources, c.logEnd.StallReason, acknowledge)
}

func sendWithContext[T any](ctx context.Context, channel chan<- T, value T) error {
	select {
	case channel <- value:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
