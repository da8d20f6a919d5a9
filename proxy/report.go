package proxy

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"tallygate/internal/kafka"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/internal/violation"
)

const (
	flushInterval = time.Second
	// finalFlushTimeout limits the flush at shutdown.
	finalFlushTimeout = 5 * time.Second
)

// reporter aggregates the results of all sessions, and flushes them to Kafka in the background. It never blocks a
// session: during a Kafka outage the counts accumulate, and the samples are limited by their quota.
type reporter struct {
	client                                    *topics.Client
	log                                       *slog.Logger
	checkedRecords, failedRecords, violations *prometheus.CounterVec

	mu      sync.Mutex
	pending *reportStats
	// counters caches the label lookups.
	counters map[teamKey]teamCounters
	// sampleCounts has the number of samples that each group has flushed since quotaWindowStart.
	sampleCounts     map[groupKey]int
	quotaWindowStart time.Time

	// unsent is retried unchanged, so that consumers can deduplicate its records by ID.
	unsent kafka.Outbox
}

type teamCounters struct{ checked, failed prometheus.Counter }

func newReporter(client *topics.Client, log *slog.Logger, metrics promauto.Factory) *reporter {
	newCounter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return metrics.NewCounterVec(prometheus.CounterOpts{Name: "tallygate_gate_" + name, Help: help}, labels)
	}
	return &reporter{
		client: client, log: log, pending: newReportStats(), sampleCounts: map[groupKey]int{},
		counters:       map[teamKey]teamCounters{},
		checkedRecords: newCounter("checked_records_total", "Records checked against rules.", "topic", "team"),
		failedRecords:  newCounter("failed_records_total", "Records that broke at least one rule.", "topic", "team"),
		violations:     newCounter("violations_total", "Records that broke each rule.", "topic", "team", "field", "rule"),
	}
}

// getRemainingQuota returns the number of samples that the pending report can still take for key.
func (r *reporter) getRemainingQuota(key groupKey) int {
	r.mu.Lock()
	defer r.mu.Unlock()
	if g := r.pending.sampleGroups[key]; g != nil {
		return max(0, g.quota-len(g.samples))
	}
	return r.getWindowQuota(key)
}

func (r *reporter) getWindowQuota(key groupKey) int {
	return max(0, samplesPerMinute-r.sampleCounts[key])
}

// addBatch merges the results of a completed batch into the pending report, and updates the metrics.
func (r *reporter) addBatch(batch *partitionBatch) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, count := range batch.results.teams {
		key := teamKey{batch.topic, count.Team}
		r.pending.getTeamCount(key).Add(&count)
		counters, isCached := r.counters[key]
		if !isCached {
			counters.checked = r.checkedRecords.WithLabelValues(key.topic, key.team)
			counters.failed = r.failedRecords.WithLabelValues(key.topic, key.team)
			r.counters[key] = counters
		}
		counters.checked.Add(float64(count.CheckedCount))
		counters.failed.Add(float64(count.FailedCount))
	}
	for key, g := range batch.results.sampleGroups {
		r.violations.WithLabelValues(key.topic, key.team, key.field, key.rule).Add(float64(g.countRecords()))
		for _, v := range g.samples {
			r.pending.addViolation(key, v.Owner, v.RecordCount, r.getWindowQuota, func() *sample { return v.finalize(batch) })
		}
	}
}

// finalize sets the fields of v that depend on the broker's response, and its ID.
func (v *sample) finalize(batch *partitionBatch) *sample {
	v.FormatVersion, v.Time = violation.FormatVersion, time.Now().UTC()
	v.Action, v.Partition = batch.action, batch.partition
	identity := rand.Text()
	v.Offset += batch.baseOffset
	if batch.isCleared || batch.hasRemovedRecords || batch.baseOffset < 0 {
		v.Offset = -1
	} else {
		// The ID is deterministic, so a retry that the broker deduplicates gets the same ID on any instance.
		identity = fmt.Sprintf("%q %d %d %d %q %q", v.Topic, v.Partition, v.Offset, v.recordTimeMillis, v.Field, v.Rule)
	}
	hash := sha256.Sum256([]byte(identity))
	v.ID = hex.EncodeToString(hash[:8])
	return v
}

// startFlushing flushes every flushInterval until stop is called. stop does a final flush.
func (r *reporter) startFlushing(parent context.Context) (stop func()) {
	detachedCtx := context.WithoutCancel(parent)
	ctx, cancel := context.WithCancel(detachedCtx)
	var flusher sync.WaitGroup
	flusher.Go(func() {
		for retry.WaitForTick(ctx, flushInterval) == nil {
			if err := r.flush(ctx); err != nil && ctx.Err() == nil {
				r.log.Warn("cannot report violations; retrying", "error", err)
			}
		}
	})
	return func() {
		cancel()
		flusher.Wait()
		flushCtx, cancel := context.WithTimeout(detachedCtx, finalFlushTimeout)
		defer cancel()
		if err := r.flush(flushCtx); err != nil {
			r.log.Error("the final flush failed; its violations and counts are lost", "error", err)
		}
	}
}

func (r *reporter) flush(ctx context.Context) error {
	if err := r.produceUnsent(ctx); err != nil {
		return err
	}
	r.unsent = r.encodeReport(r.takePending(time.Now()))
	return r.produceUnsent(ctx)
}

func (r *reporter) produceUnsent(ctx context.Context) error {
	if len(r.unsent) == 0 {
		return nil
	}
	if err := r.client.EnsureTopics(ctx, r.client.Topics.Violations, r.client.Topics.GateCounts); err != nil {
		return err
	}
	if err := r.client.Produce(ctx, r.unsent); err != nil {
		return err
	}
	r.unsent = nil
	return nil
}

func (r *reporter) takePending(now time.Time) *reportStats {
	r.mu.Lock()
	defer r.mu.Unlock()
	stats := r.pending
	r.pending = newReportStats()
	if now.Sub(r.quotaWindowStart) >= time.Minute {
		r.sampleCounts, r.quotaWindowStart = map[groupKey]int{}, now
	}
	for key, g := range stats.sampleGroups {
		r.sampleCounts[key] += len(g.samples)
	}
	return stats
}

func (r *reporter) encodeReport(stats *reportStats) kafka.Outbox {
	if len(stats.teams) == 0 {
		return nil
	}
	outbox := kafka.Outbox{}
	for key, g := range stats.sampleGroups {
		count := stats.getTeamCount(key.teamKey)
		ruleCount := violation.RuleCount{Field: key.field, Rule: key.rule, FailedCount: g.countRecords()}
		count.Rules = append(count.Rules, ruleCount)
		for _, v := range g.samples {
			outbox.AddKeyed(r.client.Topics.Violations, []byte(v.Team), violation.Encode(v.Violation))
		}
	}
	counts := violation.CountReport{FormatVersion: violation.FormatVersion, ID: rand.Text(), Time: time.Now().UTC()}
	for _, count := range stats.teams {
		counts.Counts = append(counts.Counts, *count)
	}
	outbox.Add(r.client.Topics.GateCounts.Partition(0), kafka.Record{Value: violation.Encode(counts)})
	return outbox
}

const (
	// samplesPerMinute limits the violations of one group that an instance reports individually. The others are
	// aggregated by owner.
	samplesPerMinute = 100
	// maxOwners limits the number of those aggregates, because producers control the value of the owner.
	maxOwners   = 20
	otherOwners = "(others)"
)

type teamKey struct{ topic, team string }

// groupKey identifies the violations that share a sample quota.
type groupKey struct {
	teamKey
	field, rule string
}

// reportStats has the results of all batches since the last flush.
type reportStats struct {
	teams map[teamKey]*violation.TeamCount
	sampleGroups
}

// batchStats has the results of one batch. teams is a slice because a batch has the records of few teams.
type batchStats struct {
	teams []violation.TeamCount
	sampleGroups
}

func (s *batchStats) getTeamCount(name string) *violation.TeamCount {
	for i := range s.teams {
		if s.teams[i].Team == name {
			return &s.teams[i]
		}
	}
	s.teams = append(slices.Grow(s.teams, max(4-len(s.teams), 1)), violation.TeamCount{Team: name})
	return &s.teams[len(s.teams)-1]
}

type sampleGroups map[groupKey]*sampleGroup

// sampleGroup has up to quota individual samples, then aggregates. Their RecordCounts add up to all failed records.
type sampleGroup struct {
	quota   int
	samples []*sample
}

// sample is a violation that has not been flushed.
type sample struct {
	violation.Violation
	// recordTimeMillis distinguishes the record from one at the same offset of a deleted topic with the same name.
	recordTimeMillis int64
}

func newReportStats() *reportStats { return &reportStats{teams: map[teamKey]*violation.TeamCount{}} }

func (s *reportStats) getTeamCount(key teamKey) *violation.TeamCount {
	count := s.teams[key]
	if count == nil {
		count = &violation.TeamCount{Topic: key.topic, Team: key.team}
		s.teams[key] = count
	}
	return count
}

// addViolation counts recordCount records that failed a rule. It calls newSample only if they are not added to an
// existing sample, and getQuota only for a new group.
func (groups *sampleGroups) addViolation(
	key groupKey, owner string, recordCount int64, getQuota func(groupKey) int, newSample func() *sample,
) {
	if *groups == nil {
		*groups = sampleGroups{}
	}
	g := (*groups)[key]
	if g == nil {
		g = &sampleGroup{quota: getQuota(key)}
		(*groups)[key] = g
	}
	if len(g.samples) >= g.quota {
		aggregate := g.findLastSample(owner)
		if aggregate == nil && len(g.samples) >= g.quota+maxOwners {
			owner = otherOwners
			aggregate = g.findLastSample(owner)
		}
		if aggregate != nil {
			aggregate.RecordCount += recordCount
			return
		}
	}
	v := newSample()
	v.Topic, v.Team, v.Field, v.Rule, v.Owner, v.RecordCount = key.topic, key.team, key.field, key.rule, owner, recordCount
	g.samples = append(g.samples, v)
}

func (g *sampleGroup) findLastSample(owner string) *sample {
	for _, v := range slices.Backward(g.samples) {
		if v.Owner == owner {
			return v
		}
	}
	return nil
}

func (g *sampleGroup) countRecords() (count int64) {
	for _, v := range g.samples {
		count += v.RecordCount
	}
	return count
}
