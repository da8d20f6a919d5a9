package stages

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/errgroup"

	"tallygate/internal/kafka"
	"tallygate/internal/retry"
)

const (
	defaultPollTimeout = 250 * time.Millisecond
	// recoveryPollTimeout applies while tasks are recovering, so that each starts soon after it is ready.
	recoveryPollTimeout = 10 * time.Millisecond
	// minIdleStepInterval is below defaultPollTimeout so that timer jitter does not skip an idle task's step.
	minIdleStepInterval = defaultPollTimeout * 3 / 4
	commitInterval      = time.Second
	// maxWriteBytesPerFetch, times the fetch concurrency, limits the uncommitted state writes of one poll iteration.
	// The tasks that it postpones run first in the next iteration.
	maxWriteBytesPerFetch = 4 << 20
	// drainTimeout is how long the last step and commit may continue after the session is canceled.
	drainTimeout = 10 * time.Second
	// shardCleanupInterval is how long an unassigned shard is retained, in case its partition is assigned again.
	shardCleanupInterval = 10 * time.Minute
)

// session processes one assignment under one plan. Each iteration of its poll loop makes one fetch, runs a step of
// each task, and makes one produce call, so the number of requests does not grow with the number of partitions.
type session struct {
	*worker
	membership *kafka.Session
	// assigned has the active partitions, followed by the standby partitions.
	assigned []kafka.Partition
	reader   *kafka.Reader
	// background runs recovery and checkpoint jobs. Its first error cancels the session.
	background      *errgroup.Group
	recoveredTasks  chan *assignedTask
	tasks           []*assignedTask
	taskByPartition map[kafka.Partition]*assignedTask

	// resolveOffsets sets these before any task is recovered, and they are read-only afterwards. startCommits has the
	// offset at which each partition resumes, and startRanges has the offsets that Kafka retained then.
	startCommits kafka.Commits
	startRanges  kafka.Ranges
	identities   map[kafka.Partition]kafka.LogIdentity

	lastCommits                                    kafka.Commits
	lastTickTime, lastReportTime, nextShardCleanup time.Time
	// readCount is the number of inputs since lastReportTime.
	readCount int

	retentionByTopic map[string]cachedRetention
	checkpointMutex  sync.Mutex
}

// assignedTask is a Task with the state that only the runner needs.
type assignedTask struct {
	*Task
	checkpointer *checkpointer
	// pendingStatus is the latest Output.Status that has not been published.
	pendingStatus any
}

func (w *worker) runSession(parent context.Context, membership *kafka.Session) error {
	ctx, cancel := context.WithCancel(parent)
	background, ctx := errgroup.WithContext(ctx)
	assigned := slices.Concat(membership.Active, membership.Standby)
	s := &session{
		worker: w, membership: membership, assigned: assigned, reader: w.client.NewReader(), background: background,
		recoveredTasks: make(chan *assignedTask, len(assigned)), taskByPartition: map[kafka.Partition]*assignedTask{},
		lastCommits: kafka.Commits{}, retentionByTopic: map[string]cachedRetention{},
		nextShardCleanup: time.Now().Add(shardCleanupInterval),
	}
	if w.store != nil {
		w.store.SetShardCount(len(assigned))
	}
	w.log.Info("joined", "partitions", len(membership.Active), "standbys", len(membership.Standby))
	// A step in progress is completed and committed, so a rebalance or a clean shutdown duplicates no output.
	drainCtx, cancelDrain := context.WithCancel(context.WithoutCancel(ctx))
	defer cancelDrain()
	context.AfterFunc(ctx, func() { time.AfterFunc(drainTimeout, cancelDrain) })

	s.runInBackground(ctx, func() error { return s.recoverTasks(ctx) })
	err := errors.Join(s.runPollLoop(ctx, drainCtx), s.commitOffsets(drainCtx))
	wasCanceled := parent.Err() != nil
	cancel()
	if backgroundErr := background.Wait(); backgroundErr != nil && !wasCanceled {
		err = backgroundErr
	}
	s.addRecoveredTasks()
	for _, task := range s.tasks {
		if task.shard != nil {
			task.shard.Close()
		}
	}
	w.lagGauge.DeletePartialMatch(prometheus.Labels{"stage": w.stageID})
	return err
}

// runInBackground starts job, and ignores its error if ctx has been canceled by then.
func (s *session) runInBackground(ctx context.Context, job func() error) {
	s.background.Go(func() error {
		if err := job(); ctx.Err() == nil {
			return err
		}
		return nil
	})
}

func (s *session) addRecoveredTasks() {
	for len(s.recoveredTasks) > 0 {
		task := <-s.recoveredTasks
		s.tasks = append(s.tasks, task)
		if task.lineage != nil {
			s.reader.SetExpectedIdentity(task.input.Partition, s.identities[task.input.Partition])
		}
		for _, buffer := range task.listBuffers() {
			s.taskByPartition[buffer.Partition] = task
		}
	}
}

// runPollLoop stops polling when ctx is canceled. Steps and commits use drainCtx.
func (s *session) runPollLoop(ctx, drainCtx context.Context) error {
	s.reader.PollWhenIdle = len(s.stage.ExternalTopics) > 0
	for {
		s.addRecoveredTasks()
		timeout := retry.TimeUntilTick(cmp.Or(s.stage.PollTimeout, defaultPollTimeout))
		if len(s.tasks) < len(s.assigned) && !s.stage.Control.Paused {
			timeout = recoveryPollTimeout
		}
		for _, task := range s.tasks {
			task.ListFetchOffsets(s.reader.Seek)
			if task.IsRunnable() {
				timeout = 0
			}
		}
		results, _ := s.reader.Poll(ctx, timeout)
		if ctx.Err() != nil {
			return nil
		}
		for i := range results {
			if err := s.dispatchFetchResult(&results[i]); err != nil {
				return err
			}
		}
		startTime := time.Now()
		inputCount, err := s.runSteps(drainCtx)
		if err != nil {
			return err
		}
		if err := s.runPeriodicJobs(ctx, drainCtx); err != nil {
			return err
		}
		if s.stage.ReusesInputBuffers && !slices.ContainsFunc(s.tasks, (*assignedTask).HasBufferedRecords) {
			s.reader.Recycle()
		}
		if rate := s.stage.Control.Rate; rate > 0 {
			_ = retry.Sleep(ctx, time.Duration(inputCount)*time.Second/time.Duration(rate)-time.Since(startTime))
		}
	}
}

func (s *session) dispatchFetchResult(result *kafka.FetchResult) error {
	if result.Err != nil {
		return rejoinIfOutOfRange(fmt.Errorf("cannot read %w", result.Err))
	}
	task := s.taskByPartition[result.Partition]
	task.AddRecords(result)
	if result.Partition != task.input.Partition {
		return nil
	}
	role := "active"
	if task.isStandby {
		role = "standby"
	}
	lag := float64(result.HighWatermark - result.NextOffset)
	s.lagGauge.WithLabelValues(s.stageID, result.Topic, strconv.Itoa(int(result.Index)), role).Set(lag)
	if task.checkpointer != nil {
		for i := range result.Records {
			task.checkpointer.inputBytes += int64(len(result.Records[i].Value))
		}
	}
	return nil
}

// rejoinIfOutOfRange returns errRejoin if err means that records were deleted during a read, as happens when another
// worker writes a base checkpoint. Otherwise it returns err.
func rejoinIfOutOfRange(err error) error {
	if errors.Is(err, kafka.ErrOutOfRange) {
		return errRejoin
	}
	return err
}

// runSteps runs a step of each task that is due, produces their outputs, and then commits their state.
func (s *session) runSteps(ctx context.Context) (inputCount int, err error) {
	now := time.Now()
	tasks := slices.DeleteFunc(slices.Clone(s.tasks), func(task *assignedTask) bool {
		return !task.IsRunnable() && now.Sub(task.lastStepTime) < minIdleStepInterval
	})
	slices.SortStableFunc(tasks, func(a, b *assignedTask) int { return a.lastStepTime.Compare(b.lastStepTime) })
	var pendingBytes atomic.Int64
	err = s.runConcurrently(tasks, func(task *assignedTask) error {
		if pendingBytes.Load() >= int64(maxWriteBytesPerFetch*kafka.GetFetchConcurrency()) {
			return nil
		}
		_, err := task.RunStep(ctx, now)
		if task.shard != nil {
			pendingBytes.Add(int64(task.shard.GetPendingBytes()))
		}
		return err
	})
	if err != nil {
		return 0, err
	}
	tasks = slices.DeleteFunc(tasks, func(task *assignedTask) bool { return task.lastStepTime != now })
	outbox := kafka.Outbox{}
	var counts [outcomeCount]int
	for _, task := range tasks {
		for partition, records := range task.output.Outbox {
			outbox[partition] = append(outbox[partition], records...)
		}
		for outcome, count := range task.output.Counts {
			counts[outcome] += count
		}
		if task.output.Status != nil {
			task.pendingStatus = task.output.Status
		}
	}
	if err := s.client.Produce(ctx, outbox); err != nil {
		return 0, err
	}
	for outcome, count := range counts {
		s.recordCounter.WithLabelValues(s.stage.Name, outcomeLabels[outcome]).Add(float64(count))
	}
	s.readCount += counts[OutcomeRead]
	err = s.runConcurrently(tasks, func(task *assignedTask) error { return task.CompleteStep(outbox) })
	return counts[OutcomeRead] + counts[OutcomeResumed], err
}

func (s *session) runConcurrently(tasks []*assignedTask, run func(*assignedTask) error) error {
	var group errgroup.Group
	if !s.stage.BlocksOnIO {
		group.SetLimit(runtime.GOMAXPROCS(0))
	}
	for _, task := range tasks {
		group.Go(func() error {
			if err := run(task); err != nil {
				return fmt.Errorf("%s: %w", task.input.Partition, err)
			}
			return nil
		})
	}
	return group.Wait()
}

// commitOffsets commits the offsets that changed since its last call.
func (s *session) commitOffsets(ctx context.Context) error {
	if len(s.tasks) == 0 { // resolveOffsets may still be running.
		return nil
	}
	changed := kafka.Commits{}
	for _, task := range s.tasks {
		for partition, commit := range task.commits {
			if previous, found := s.lastCommits[partition]; !found || previous != commit {
				changed[partition] = commit
			}
		}
	}
	err := s.storeCommits(ctx, changed, kafka.Outbox{})
	if err == nil {
		maps.Copy(s.lastCommits, changed)
	}
	return err
}

// runPeriodicJobs commits offsets, advances standbys, publishes statuses and starts checkpoints, once in each
// commitInterval.
func (s *session) runPeriodicJobs(ctx, drainCtx context.Context) error {
	tickTime := time.Now().Truncate(commitInterval)
	if tickTime.Equal(s.lastTickTime) {
		if s.stage.BlocksOnIO {
			return s.commitOffsets(drainCtx)
		}
		return nil
	}
	s.lastTickTime = tickTime
	if err := s.commitOffsets(drainCtx); err != nil {
		return err
	}
	activeCommits, err := s.client.FetchCommits(drainCtx, s.groupID, s.membership.Standby)
	statuses := kafka.Outbox{}
	for _, task := range s.tasks {
		if task.isStandby {
			task.committedOffset = max(task.committedOffset, activeCommits[task.input.Partition].Offset)
		}
		if task.pendingStatus != nil {
			key := fmt.Sprintf("%s/%d", s.stage.Name, task.input.Index)
			err = errors.Join(err, s.client.Topics.PutStatus(statuses, key, task.pendingStatus))
			task.pendingStatus = nil
		}
		err = errors.Join(err, s.startCheckpointIfDue(ctx, task))
	}
	s.client.LogUnusedPartitions(drainCtx, s.stage.Inputs...)
	err = errors.Join(err, s.addReportIfDue(statuses))
	if s.store != nil && time.Now().After(s.nextShardCleanup) {
		s.nextShardCleanup = time.Now().Add(shardCleanupInterval)
		err = errors.Join(err, s.deleteUnassignedShards())
	}
	return errors.Join(err, s.client.Produce(drainCtx, statuses))
}

func (s *session) deleteUnassignedShards() (err error) {
	for _, partition := range s.listLocalShards() {
		if !slices.Contains(s.assigned, partition) {
			shard := s.store.OpenShard(partition.Topic, partition.Index)
			shard.DeletePrefix(nil)
			err = errors.Join(err, shard.Commit())
			shard.Close()
		}
	}
	return err
}

// Each worker writes a WorkerReport to the status topic once per ReportInterval, under a key with ReportKeyPrefix.
const (
	ReportKeyPrefix = "worker/"
	ReportInterval  = 2 * time.Second
)

// WorkerReport has the assignment and the throughput of one process in one stage.
type WorkerReport struct {
	Stage      string            `json:"stage"`
	Process    string            `json:"process"`
	Partitions []PartitionStatus `json:"held"`
	// InputsPerSecond is the mean since the previous report.
	InputsPerSecond float64 `json:"per_second,omitempty"`
}

type PartitionStatus struct {
	kafka.Partition
	Standby bool `json:"standby,omitempty"`
	// The task is restoring its state while ProcessedOffset is below CommittedOffset.
	ProcessedOffset int64  `json:"rebuilt"`
	CommittedOffset int64  `json:"sent"`
	DiskBytes       uint64 `json:"disk_bytes,omitempty"`
}

// GetProcessIdentity returns "HOST:PID", and a key that is stable across restarts with the same dataDirectory.
func GetProcessIdentity(dataDirectory string) (name, key string) {
	host, _ := os.Hostname()
	absolutePath, _ := filepath.Abs(dataDirectory)
	return fmt.Sprint(host, ":", os.Getpid()), fmt.Sprintf("%x", xxhash.Sum64String(host+absolutePath))
}

func (s *session) addReportIfDue(statuses kafka.Outbox) (err error) {
	elapsed := ReportInterval
	if !s.lastReportTime.IsZero() {
		elapsed = time.Since(s.lastReportTime)
	}
	if elapsed < ReportInterval || len(s.tasks) == 0 {
		return nil
	}
	name, key := GetProcessIdentity(s.dataDirectory)
	rate := math.Round(10*float64(s.readCount)/elapsed.Seconds()) / 10
	report := WorkerReport{Stage: s.stageID, Process: name, InputsPerSecond: rate}
	s.lastReportTime, s.readCount = time.Now(), 0
	for _, task := range s.tasks {
		status := PartitionStatus{
			Partition: task.input.Partition, Standby: task.isStandby,
			ProcessedOffset: task.input.nextOffset, CommittedOffset: task.committedOffset,
		}
		if task.shard != nil {
			if status.DiskBytes, err = task.shard.EstimateDiskBytes(); err != nil {
				return err
			}
		}
		report.Partitions = append(report.Partitions, status)
	}
	return s.client.Topics.PutStatus(statuses, ReportKeyPrefix+s.stageID+"/"+key, report)
}
