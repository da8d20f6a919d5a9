// Package ingest is the role that captures databases into the changes topic. It reads change logs and takes
// snapshots through a Connector, and is independent of the database system.
//
// It maintains three invariants:
//   - The versions of a row increase.
//   - No change has an event time before its source's last watermark.
//   - Changes are written first, then the checkpoint that covers them, then the watermark.
//
// Checkpoints and controls are durable state in the status topic. If a checkpoint is lost, its source starts again
// as a new source.
package ingest

import (
	"context"
	"log/slog"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"golang.org/x/sync/errgroup"

	"tallygate/ingest/publisher"
	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/internal/sourcestate"
	"tallygate/internal/topics"
)

const (
	// checkpointInterval is also the interval between watermarks.
	checkpointInterval = 500 * time.Millisecond

	// The consumer group assigns virtual partitions: one per shard of each database, and one for all file sources.
	databaseTopicPrefix = "database."
	fileSourcesTopic    = "files"
)

// Role captures the shards that the ingest consumer group assigns to this process.
type Role struct {
	plan                          atomic.Pointer[plan.Plan]
	client                        *topics.Client // replaced only at the start of Run
	getConnector                  ConnectorFunc
	log                           *slog.Logger
	changeCounter, failureCounter *prometheus.CounterVec

	storeMutex sync.Mutex
	store      *topics.Store
}

// NewRole returns the role without using the network.
func NewRole(client *topics.Client, getConnector ConnectorFunc, log *slog.Logger, registry prometheus.Registerer) *Role {
	newCounter := func(name, help string) *prometheus.CounterVec {
		options := prometheus.CounterOpts{Name: name, Help: help}
		return promauto.With(registry).NewCounterVec(options, []string{"database", "shard"})
	}
	return &Role{
		client: client, getConnector: getConnector, log: log, store: client.NewStatusStore(),
		changeCounter:  newCounter("tallygate_ingest_changes_total", "Changes and snapshot rows that Kafka has acknowledged."),
		failureCounter: newCounter("tallygate_ingest_failures_total", "Attempts to capture a shard that ended in an error."),
	}
}

// Reload switches to the databases and sources of p. It must be called once before Run.
func (r *Role) Reload(p *plan.Plan) { r.plan.Store(p) }

// Run captures until ctx ends or Kafka returns a permanent error. A database error is retried, and is reported in
// the status of the affected sources.
func (r *Role) Run(ctx context.Context, catalog topics.Catalog) error {
	r.client = r.client.WithTopics(catalog)
	if err := r.client.EnsureTopics(ctx, catalog.Changes, catalog.Status); err != nil {
		return err
	}
	group := kafka.Group{Name: catalog.Prefix + "ingest", ListPartitions: r.listPartitions}
	return r.client.JoinGroup(ctx, group, r.runSession)
}

func (r *Role) listPartitions(context.Context) (partitions []kafka.Partition, _ error) {
	topology := r.plan.Load().Topology
	for _, db := range topology.Databases {
		if len(listSources(topology, db)) == 0 {
			continue
		}
		for shard := range countShards(db) {
			partitions = append(partitions, kafka.Partition{Topic: databaseTopicPrefix + db.Name, Index: int32(shard)})
		}
	}
	if slices.ContainsFunc(topology.Sources, (*config.Source).IsImported) {
		partitions = append(partitions, kafka.Partition{Topic: fileSourcesTopic})
	}
	return partitions, nil
}

func countShards(db *config.Database) int { return max(1, len(db.URL)) }

func listSources(topology *config.Topology, db *config.Database) []*config.Source {
	return filterSlice(topology.Sources, func(source *config.Source) bool { return source.Database == db.Name })
}

func (r *Role) runSession(ctx context.Context, session *kafka.Session) error {
	// Load the last checkpoints of the previous owners before any capture starts.
	if err := r.refreshStore(ctx); err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error { return runPeriodically(ctx, checkpointInterval, r.refreshStore) })
	for _, partition := range session.Active {
		databaseName, isDatabase := strings.CutPrefix(partition.Topic, databaseTopicPrefix)
		if !isDatabase {
			group.Go(func() error { return runPeriodically(ctx, checkpointInterval, r.repeatFileWatermarks) })
			continue
		}
		shard := int(partition.Index)
		labels := []string{databaseName, strconv.Itoa(shard)}
		output := publisher.New(r.client, r.client.Topics.Changes, r.changeCounter.WithLabelValues(labels...).Add)
		supervisor := &shardSupervisor{
			role: r, databaseName: databaseName, shard: shard, log: r.log.With("database", databaseName, "shard", shard),
			checkpoints:    newCheckpointWriter(output, r.client.Topics),
			failureCounter: r.failureCounter.WithLabelValues(labels...),
		}
		group.Go(func() error { return output.Run(ctx) })
		group.Go(func() error { return supervisor.run(ctx) })
	}
	return group.Wait()
}

func (r *Role) refreshStore(ctx context.Context) error {
	r.storeMutex.Lock()
	defer r.storeMutex.Unlock()
	return r.store.Refresh(ctx)
}

func readEntries[T any](r *Role, prefix string) (map[string]topics.Entry[T], error) {
	r.storeMutex.Lock()
	defer r.storeMutex.Unlock()
	return topics.DecodeEntries[T](r.store, prefix)
}

// repeatFileWatermarks keeps the watermarks of file sources within the retention of the changes topic. It also
// publishes the watermark of an import that crashed after its commit.
func (r *Role) repeatFileWatermarks(ctx context.Context) error {
	var watermarks []change.Watermark
	for _, source := range filterSlice(r.plan.Load().Sources, (*plan.Source).IsImported) {
		entries, err := readEntries[sourcestate.FileRecord](r, sourcestate.FormatFileKey(source.Name))
		if err != nil {
			return err
		}
		if entry, ok := entries[""]; ok {
			watermarks = append(watermarks, entry.Value.ToWatermark(source.Name))
		}
	}
	return publisher.BroadcastWatermarks(ctx, r.client, r.client.Topics.Changes, watermarks...)
}

// runPeriodically calls task at each multiple of interval, until task fails or ctx ends.
func runPeriodically(ctx context.Context, interval time.Duration, task func(context.Context) error) (err error) {
	for err == nil {
		if err = retry.WaitForTick(ctx, interval); err == nil {
			err = task(ctx)
		}
	}
	return err
}

// filterSlice returns a new slice of the items that satisfy predicate.
func filterSlice[T any](items []T, predicate func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !predicate(item) })
}
