package plan

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/internal/varint"
)

const (
	formatVersion  = 2
	maxCachedPlans = 16
	// After a leader change, the log end offset can briefly lag, so FetchGeneration polls.
	maxFetchAttempts = 100
	fetchInterval    = 100 * time.Millisecond
)

type record struct {
	Format int `json:"v"`
	// Nonce lets a writer determine whether the accepted record is its own.
	Nonce   string    `json:"nonce"`
	Time    time.Time `json:"time"`
	State   State     `json:"state"`
	Version *Version  `json:"topology,omitempty"`
}

// Log is a process's materialized view of the plans topic. It is safe for concurrent use.
type Log struct {
	client *topics.Client
	// readLock is held while the topic is consumed, and guards nextOffset.
	readLock   *semaphore.Weighted
	nextOffset int64

	mu sync.Mutex
	// localConfig is the process's topology file, which supplies the secrets that published versions omit.
	localConfig *config.Topology
	records     []record
	versions    []Version
	plans       map[int64]*Plan
	changed     chan struct{}
}

func NewLog(client *topics.Client, localConfig *config.Topology) *Log {
	return &Log{
		client: client, localConfig: localConfig, readLock: semaphore.NewWeighted(1),
		plans: map[int64]*Plan{}, changed: make(chan struct{}),
	}
}

// NewInMemoryLog returns a Log that does not use Kafka, and the initial plan for topology.
func NewInMemoryLog(topology *config.Topology) (*Log, *Plan, error) {
	text, err := topology.MarshalRedacted()
	if err != nil {
		return nil, nil, err
	}
	l, state := NewLog(nil, topology), newInitialState(topology, time.Time{})
	l.appendRecord(record{State: state, Version: &Version{Number: 1, Text: text}})
	p, err := compileState(state, func(int) (*config.Topology, error) { return topology, nil }, false)
	if err == nil {
		p.log, l.plans[1] = l, p
	}
	return l, p, err
}

// SetLocalConfig replaces the process's topology file, and invalidates the plans that were compiled with it.
func (l *Log) SetLocalConfig(localConfig *config.Topology) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.localConfig = localConfig
	clear(l.plans)
	l.notifyWatchersLocked()
}

func (l *Log) GetLocalConfig() *config.Topology {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.localConfig
}

func (l *Log) notifyWatchersLocked() {
	close(l.changed)
	l.changed = make(chan struct{})
}

// WatchChanges returns a channel that is closed when the result of GetLatest changes. Call it before GetLatest.
func (l *Log) WatchChanges() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.changed
}

// Refresh consumes the plans topic up to its end offset.
func (l *Log) Refresh(ctx context.Context) error {
	if l.client == nil {
		return nil
	}
	if err := l.readLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.readLock.Release(1)
	partition := l.client.Topics.Plans.Partition(0)
	retained, err := l.client.GetRange(ctx, partition)
	if err != nil {
		return err
	}
	if retained.Start > l.nextOffset {
		return fmt.Errorf("topic %s starts at offset %d; expected 0, because it requires infinite retention",
			partition.Topic, retained.Start)
	}
	err = l.client.ScanPartition(ctx, partition, l.nextOffset, retained.End, func(r *kafka.Record) error {
		var decoded record
		if json.Unmarshal(r.Value, &decoded) == nil { // Tallygate writes only JSON, so other records are skipped.
			err := varint.CheckVersion("a plan", decoded.Format, formatVersion)
			if errors.Is(err, varint.ErrNewerFormat) {
				return err
			}
			l.appendRecord(decoded)
		}
		l.nextOffset = r.Offset + 1
		return nil
	})
	if errors.Is(err, kafka.ErrOutOfRange) {
		return nil // The log end offset lags after a leader change; the next call continues.
	}
	return err
}

// appendRecord ignores r unless its generation follows the last accepted one.
func (l *Log) appendRecord(r record) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if r.State.Generation != int64(len(l.records))+1 {
		return
	}
	l.records = append(l.records, r)
	if r.Version != nil {
		l.versions = append(l.versions, *r.Version)
	}
	l.notifyWatchersLocked()
}

// ListVersions returns the published topologies, oldest first.
func (l *Log) ListVersions() []Version {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clip(l.versions)
}

// HasManualVersion reports whether any version has an origin other than OriginRun.
func (l *Log) HasManualVersion() bool {
	return slices.ContainsFunc(l.ListVersions(), func(v Version) bool { return v.Origin != OriginRun })
}

// GetLatest returns the latest plan that has been consumed, or nil if there is none.
func (l *Log) GetLatest() (*Plan, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.getPlanLocked(int64(len(l.records)))
}

// FetchLatest returns the latest plan that has been published, or nil if there is none.
func (l *Log) FetchLatest(ctx context.Context) (*Plan, error) {
	if err := l.Refresh(ctx); err != nil {
		return nil, err
	}
	return l.GetLatest()
}

// FetchEffective is like FetchLatest, but returns the initial plan for the local file if none has been published.
func (l *Log) FetchEffective(ctx context.Context) (*Plan, error) {
	p, err := l.FetchLatest(ctx)
	if p != nil || err != nil {
		return p, err
	}
	_, p, err = NewInMemoryLog(l.GetLocalConfig())
	return p, err
}

// FetchGeneration returns the plan of generation, which must have been published.
func (l *Log) FetchGeneration(ctx context.Context, generation int64) (*Plan, error) {
	for attempt := 0; ; attempt++ {
		l.mu.Lock()
		p, err := l.getPlanLocked(generation)
		l.mu.Unlock()
		switch {
		case p != nil || err != nil:
			return p, err
		case attempt == maxFetchAttempts:
			return nil, fmt.Errorf("%s has no plan generation %d, which stage records refer to: %w",
				l.client.Topics.Plans.Name, generation, topics.ErrTruncated)
		case attempt > 0:
			err = retry.Sleep(ctx, fetchInterval)
		}
		if err = cmp.Or(err, l.Refresh(ctx)); err != nil {
			return nil, err
		}
	}
}

// getPlanLocked returns nil if generation has not been consumed.
func (l *Log) getPlanLocked(generation int64) (*Plan, error) {
	latestGeneration := int64(len(l.records))
	if p := l.plans[generation]; p != nil || generation < 1 || generation > latestGeneration {
		return p, nil
	}
	p, err := compileState(l.records[generation-1].State, l.parseVersionLocked, false)
	if err != nil {
		return nil, err
	}
	if len(l.plans) >= maxCachedPlans {
		maps.DeleteFunc(l.plans, func(cached int64, _ *Plan) bool { return cached != latestGeneration })
	}
	p.log, l.plans[generation] = l, p
	return p, nil
}

// ParseVersion parses a published version, with the secrets of the local file.
func (l *Log) ParseVersion(version int) (*config.Topology, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.parseVersionLocked(version)
}

func (l *Log) parseVersionLocked(version int) (*config.Topology, error) {
	if version < 1 || version > len(l.versions) {
		return nil, fmt.Errorf("there is no version %d; the latest is %d", version, len(l.versions))
	}
	topology, err := l.localConfig.ParseWithSecrets(l.versions[version-1].Text)
	if err != nil {
		// err is not wrapped, because its line numbers do not refer to the local file.
		return nil, fmt.Errorf("cannot parse version %d of the topology: %s", version, err.Error())
	}
	return topology, nil
}
