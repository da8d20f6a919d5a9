package ingest

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"tallygate/internal/config"
	"tallygate/internal/logging"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
)

const (
	initialRetryDelay  = 250 * time.Millisecond
	maxRetryDelay      = 4 * time.Second
	failureLogInterval = 10 * time.Minute
	configPollInterval = 250 * time.Millisecond
)

// shardSupervisor runs the captures of one shard. After any error or configuration change, it starts a new capture
// from the last checkpoints.
type shardSupervisor struct {
	role           *Role
	databaseName   string
	shard          int
	log            *slog.Logger
	checkpoints    *checkpointWriter
	failureCounter prometheus.Counter
}

// shardConfig is the desired configuration of one shard, from the plan and the operators' controls.
type shardConfig struct {
	db          *config.Database
	shard       int
	connector   Connector
	filePattern string // see StreamOptions.FilePattern
	sources     []*plan.Source
	controls    map[string]topics.Entry[Control]
	// fingerprint covers the settings whose change requires a new capture.
	fingerprint string
}

// readConfig returns nil if the plan no longer has the shard.
func (s *shardSupervisor) readConfig() (*shardConfig, error) {
	current := s.role.plan.Load()
	db := config.Find(current.Topology.Databases, s.databaseName)
	if db == nil || s.shard >= countShards(db) {
		return nil, nil
	}
	controls, err := readEntries[Control](s.role, controlKeyPrefix)
	if err != nil {
		return nil, err
	}
	desired := &shardConfig{
		db: db, shard: s.shard, connector: s.role.getConnector(db), controls: controls, fingerprint: db.Binlog,
		filePattern: current.Topology.ResolvePath(db.Binlog),
		sources:     filterSlice(current.Sources, func(source *plan.Source) bool { return source.Database == db.Name }),
	}
	for _, url := range db.URL {
		desired.fingerprint += " " + string(url)
	}
	for _, source := range desired.sources {
		desired.fingerprint += fmt.Sprintln(source.Name, source.Table, source.SnapshotGeneration, controls[source.Name].Value)
	}
	return desired, nil
}

func (s *shardSupervisor) run(ctx context.Context) error {
	backoff := retry.Backoff{Initial: initialRetryDelay, Max: maxRetryDelay}
	var failureLog *slog.Logger
	for ctx.Err() == nil {
		desired, err := s.readConfig()
		if desired == nil {
			return err
		}
		sources, err := s.loadSources(desired)
		if err != nil {
			return err
		}
		startTime := time.Now()
		captureErr := s.runCapture(ctx, desired, sources)
		if errors.Is(captureErr, ErrRestart) || ctx.Err() != nil {
			backoff.Reset()
			continue
		}
		if failureLog == nil || time.Since(startTime) > maxRetryDelay { // This is a new outage.
			backoff.Reset()
			failureLog = logging.NewRateLimited(s.log, failureLogInterval, "error")
		}
		s.failureCounter.Inc()
		failureLog.Warn("capture failed; retrying", "error", captureErr)
		// The capture may have advanced sources beyond the changes that it queued, so reload their checkpoints.
		sources, err = s.loadSources(desired)
		if err != nil {
			return err
		}
		writer := s.checkpoints.publisher.NewWriter()
		if err := s.checkpoints.save(ctx, writer, desired, sources, captureErr.Error(), nil); err != nil {
			return err
		}
		_ = backoff.Wait(ctx)
	}
	return ctx.Err()
}

// runCapture returns the error of one capture, or ErrRestart when the configuration no longer equals desired.
func (s *shardSupervisor) runCapture(ctx context.Context, desired *shardConfig, sources []*sourceState) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		cancel(runPeriodically(ctx, configPollInterval, func(context.Context) error {
			if latest, _ := s.readConfig(); latest == nil || latest.fingerprint != desired.fingerprint {
				return ErrRestart
			}
			return nil
		}))
	}()
	err := newCapture(desired, sources, s.checkpoints, s.log).run(ctx)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// loadSources restores each source from its last queued checkpoint, or else from the status topic.
func (s *shardSupervisor) loadSources(desired *shardConfig) (sources []*sourceState, _ error) {
	for _, sourceConfig := range desired.sources {
		stored := s.checkpoints.lastQueued[sourceConfig.Name]
		if stored == nil {
			entries, err := readEntries[json.RawMessage](s.role, formatCheckpointKey(sourceConfig.Name, s.shard))
			if err != nil {
				return nil, err
			}
			stored = entries[""].Value
		}
		source := newSourceState(sourceConfig, desired.controls[sourceConfig.Name].Value)
		if err := source.decode(stored, desired.connector); err != nil {
			return nil, fmt.Errorf("source %s, shard %d: %w", sourceConfig.Name, s.shard, err)
		}
		sources = append(sources, source)
	}
	return sources, nil
}
