package monitor

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"time"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/logging"
	"tallygate/internal/retry"
	"tallygate/internal/topics"
	"tallygate/stages/alert/receiver"
)

const (
	// commitTimeout is how long a lagging partition may keep its committed offset. A stage commits once a second.
	commitTimeout = 5 * time.Second
	// heartbeatLogInterval limits the warnings that have the same error.
	heartbeatLogInterval = time.Minute
)

// ConsumerGroup is a group whose health the heartbeat depends on, with its input topics.
type ConsumerGroup struct {
	Name   string
	Topics []string
}

// Heartbeat periodically calls an external dead man's switch, as long as each consumer group has a member and commits
// offsets on its lagging partitions.
type Heartbeat struct {
	interval time.Duration
	send     func(context.Context) error
	groups   []ConsumerGroup
}

// NewHeartbeat returns nil if topology has no heartbeat section.
func NewHeartbeat(topology *config.Topology, groups []ConsumerGroup) (*Heartbeat, error) {
	if topology.Heartbeat == nil {
		return nil, nil
	}
	send, err := receiver.NewHeartbeatSender(topology.Heartbeat.URL)
	if err != nil {
		return nil, fmt.Errorf("heartbeat: %w", err)
	}
	return &Heartbeat{topology.Heartbeat.Interval.Duration, send, groups}, nil
}

// laggingOffsets has the committed offset of each lagging partition, and when that offset was first observed.
type laggingOffsets map[kafka.Partition]observedOffset

type observedOffset struct {
	offset        int64
	firstSeenTime time.Time
}

func (h *Heartbeat) run(ctx context.Context, client *topics.Client, log *slog.Logger) error {
	log = logging.NewRateLimited(log, heartbeatLogInterval, "error")
	lagging := laggingOffsets{}
	for nextTime := time.Now().Add(min(h.interval, commitTimeout)); retry.Sleep(ctx, time.Until(nextTime)) == nil; {
		nextTime = time.Now().Add(h.interval)
		var failure error
		for _, group := range h.groups {
			groupFailure, err := lagging.checkGroup(ctx, client, group)
			if err != nil {
				return err
			}
			failure = cmp.Or(groupFailure, failure)
		}
		if failure == nil {
			failure = h.send(ctx)
		}
		if failure != nil && ctx.Err() == nil {
			log.Warn("no heartbeat was sent", "error", failure)
		}
	}
	return nil
}

// checkGroup returns failure if group is unhealthy, and err if a Kafka request fails. It updates l.
func (l laggingOffsets) checkGroup(ctx context.Context, client *topics.Client, group ConsumerGroup) (failure, err error) {
	if memberCount, err := client.CountMembers(ctx, group.Name); err != nil || memberCount == 0 {
		return fmt.Errorf("consumer group %s has no members", group.Name), err
	}
	partitions, err := client.ListPartitions(ctx, group.Topics...)
	if err != nil {
		return nil, err
	}
	ranges, err := client.GetRanges(ctx, partitions)
	if err != nil {
		return nil, err
	}
	commits, err := client.FetchCommits(ctx, group.Name, partitions)
	for _, partition := range partitions {
		offset := max(commits[partition].Offset, ranges[partition].Start)
		switch previous, found := l[partition]; {
		case offset >= ranges[partition].End:
			delete(l, partition)
		case !found || previous.offset != offset:
			l[partition] = observedOffset{offset, time.Now()}
		case time.Since(previous.firstSeenTime) > commitTimeout:
			failure = fmt.Errorf("consumer group %s has stopped consuming %s", group.Name, partition)
		}
	}
	return failure, err
}
