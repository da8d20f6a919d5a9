package kafka

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	kafkago "github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/protocol"
	"github.com/segmentio/kafka-go/protocol/describegroups"
	"github.com/segmentio/kafka-go/protocol/heartbeat"

	"tallygate/internal/retry"
)

const (
	sessionTimeout    = 8 * time.Second
	rebalanceTimeout  = time.Minute
	heartbeatInterval = time.Second
	protocolType      = "consumer"
	protocolName      = "tallygate-sticky-1"
)

// Group describes a consumer group that distributes partitions among processes.
type Group struct {
	// Name is the group ID.
	Name string
	// ListPartitions returns the partitions to assign, which need not exist in Kafka. It is called with each
	// heartbeat, and a different result starts a rebalance.
	ListPartitions func(context.Context) ([]Partition, error)
	// Topics is the subscription. Kafka expires the group's offsets for any other topic.
	Topics []string
	// StandbyCount is the number of standby members for each partition.
	StandbyCount int
	// ListWarmPartitions returns the partitions for which this process has local state. It may be nil.
	ListWarmPartitions func() []Partition
	// Refresh, unless nil, may change any field but Name before each join. Its error ends JoinGroup.
	Refresh func(context.Context, *Group) error
}

// Session is a member's assignment in one generation of its group.
type Session struct {
	Assignment

	client     *Client
	group      *Group
	memberID   string
	generation int
}

// SessionHandler processes an assignment. Its context ends at a rebalance, and it must then commit and return.
type SessionHandler = func(context.Context, *Session) error

// JoinGroup calls handle for each session, until ctx ends or handle fails. Only commits are fenced: a member that
// was suspended can keep processing for a short time after its partitions were reassigned.
func (c *Client) JoinGroup(ctx context.Context, group Group, handle SessionHandler) error {
	s := &Session{client: c, group: &group}
	defer s.leaveGroup(ctx)
	for joinStartTime := time.Now(); ctx.Err() == nil; {
		if group.Refresh != nil {
			if err := group.Refresh(ctx, &group); err != nil {
				return err
			}
		}
		partitions, err := group.ListPartitions(ctx)
		if err == nil {
			err = s.joinAndSync(ctx, partitions)
		}
		switch {
		case ctx.Err() != nil, needsRejoin(err):
		case err == nil:
			if err := s.runHandler(ctx, partitions, handle); err != nil {
				return err
			}
			joinStartTime = time.Now()
		case isPermanent(err):
			return fmt.Errorf("cannot join the consumer group %s: %w", group.Name, err)
		default:
			if time.Since(joinStartTime) > 10*time.Second {
				c.logRetry("join a consumer group", err)
			}
			_ = retry.Sleep(ctx, 100*time.Millisecond)
		}
	}
	return nil
}

// RunAsLeader elects one of the processes that call it with groupName, and calls run there, until ctx ends or run
// fails.
func (c *Client) RunAsLeader(ctx context.Context, groupName string, run func(context.Context) error) error {
	group := Group{Name: groupName}
	group.ListPartitions = func(context.Context) ([]Partition, error) { return []Partition{{Topic: groupName}}, nil }
	return c.JoinGroup(ctx, group, func(ctx context.Context, session *Session) error {
		if len(session.Active) > 0 {
			return run(ctx)
		}
		<-ctx.Done()
		return nil
	})
}

// needsRejoin reports whether err means that the member's generation or ID is no longer valid.
func needsRejoin(err error) bool {
	code, _ := errors.AsType[kafkago.Error](err)
	return slices.Contains([]kafkago.Error{
		kafkago.RebalanceInProgress, kafkago.IllegalGeneration, kafkago.UnknownMemberId, kafkago.MemberIDRequired,
	}, code)
}

func (s *Session) joinAndSync(ctx context.Context, partitions []Partition) error {
	ctx, cancel := context.WithTimeout(ctx, rebalanceTimeout+requestTimeout)
	defer cancel()
	owned := s.Assignment
	if s.group.ListWarmPartitions != nil {
		owned.Standby = s.group.ListWarmPartitions()
	}
	subscription := kafkago.GroupProtocolSubscription{Topics: s.group.Topics}
	subscription.UserData, _ = json.Marshal(owned)
	joined, err := s.client.api.JoinGroup(ctx, &kafkago.JoinGroupRequest{
		GroupID: s.group.Name, MemberID: s.memberID, SessionTimeout: sessionTimeout, RebalanceTimeout: rebalanceTimeout,
		ProtocolType: protocolType, Protocols: []kafkago.GroupProtocol{{Name: protocolName, Metadata: subscription}},
	})
	if err != nil {
		return err
	}
	if errors.Is(joined.Error, kafkago.UnknownMemberId) {
		s.memberID, s.Active = "", nil
	} else if joined.MemberID != "" {
		s.memberID = joined.MemberID
	}
	if joined.Error != nil {
		return joined.Error
	}
	s.generation = joined.GenerationID
	request := &kafkago.SyncGroupRequest{
		GroupID: s.group.Name, GenerationID: s.generation, MemberID: s.memberID,
		ProtocolType: protocolType, ProtocolName: protocolName,
	}
	previous := make([]Assignment, len(joined.Members)) // Members is empty unless this member is the group leader.
	for i, member := range joined.Members {
		_ = json.Unmarshal(member.Metadata.UserData, &previous[i]) // Invalid data counts as an empty assignment.
	}
	for i, assignment := range assignPartitions(partitions, previous, s.group.StandbyCount) {
		encoded := kafkago.GroupProtocolAssignment{AssignedPartitions: groupByTopic(assignment.Active)}
		encoded.UserData, _ = json.Marshal(assignment)
		request.Assignments = append(request.Assignments,
			kafkago.SyncGroupRequestAssignment{MemberID: joined.Members[i].ID, Assignment: encoded})
	}
	synced, err := s.client.api.SyncGroup(ctx, request)
	if err != nil {
		return err
	}
	if synced.Error != nil {
		return synced.Error
	}
	s.Assignment = Assignment{}
	return json.Unmarshal(synced.Assignment.UserData, &s.Assignment)
}

func (s *Session) runHandler(ctx context.Context, partitions []Partition, handle SessionHandler) error {
	ctx, cancel := context.WithCancel(ctx)
	var heartbeats sync.WaitGroup
	defer heartbeats.Wait()
	defer cancel()
	heartbeats.Go(func() {
		defer cancel()
		s.sendHeartbeats(ctx, partitions)
	})
	if err := handle(ctx, s); ctx.Err() == nil && !needsRejoin(err) {
		return err
	}
	return nil
}

// heartbeatRequest implements protocol.GroupMessage, so that the transport routes it to the group's coordinator.
// kafka-go v0.4.51 sends its own type to an arbitrary broker, which responds with NOT_COORDINATOR.
type heartbeatRequest heartbeat.Request

func (*heartbeatRequest) ApiKey() protocol.ApiKey { return protocol.Heartbeat }
func (r *heartbeatRequest) Group() string         { return r.GroupID }

// sendHeartbeats returns when the member must rejoin, or ctx ends.
func (s *Session) sendHeartbeats(ctx context.Context, partitions []Partition) {
	for lastSuccessTime := time.Now(); retry.WaitForTick(ctx, heartbeatInterval) == nil; {
		requestCtx, cancel := context.WithTimeout(ctx, sessionTimeout/2)
		message, err := s.client.transport.RoundTrip(requestCtx, s.client.api.Addr, &heartbeatRequest{
			GroupID: s.group.Name, GenerationID: int32(s.generation), MemberID: s.memberID,
		})
		currentPartitions, listErr := s.group.ListPartitions(requestCtx)
		cancel()
		if err == nil {
			// kafka-go v0.4.51 reads this response's two fields in the wrong order, so the error code
			// arrives as the low bits of ThrottleTimeMs.
			response := message.(*heartbeat.Response)
			err = decodeErrorCode(cmp.Or(int16(response.ThrottleTimeMs), response.ErrorCode))
		}
		if err == nil {
			lastSuccessTime = time.Now()
		}
		havePartitionsChanged := listErr == nil && !slices.Equal(currentPartitions, partitions)
		if needsRejoin(err) || time.Since(lastSuccessTime) > sessionTimeout || havePartitionsChanged {
			return
		}
	}
}

// leaveGroup starts the rebalance without waiting for sessionTimeout.
func (s *Session) leaveGroup(ctx context.Context) {
	if s.memberID == "" {
		return
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	_, _ = s.client.api.LeaveGroup(ctx, &kafkago.LeaveGroupRequest{
		GroupID: s.group.Name, Members: []kafkago.LeaveGroupRequestMember{{ID: s.memberID}},
	})
}

// Commit is a group's position in a partition. Offset is the next offset to read.
type Commit struct {
	Offset   int64
	Metadata string
}

type Commits = map[Partition]Commit

// Commit stores offsets. It fails if the group has moved to a later generation.
func (s *Session) Commit(ctx context.Context, commits Commits) error {
	if len(commits) == 0 {
		return nil
	}
	topics := map[string][]kafkago.OffsetCommit{}
	for partition, commit := range commits {
		topics[partition.Topic] = append(topics[partition.Topic],
			kafkago.OffsetCommit{Partition: int(partition.Index), Offset: commit.Offset, Metadata: commit.Metadata})
	}
	return s.client.runWithRetries(ctx, "commit offsets", func(ctx context.Context) error {
		response, err := s.client.api.OffsetCommit(ctx, &kafkago.OffsetCommitRequest{
			GroupID: s.group.Name, GenerationID: s.generation, MemberID: s.memberID, Topics: topics,
		})
		if err != nil {
			return err
		}
		for _, partitions := range response.Topics {
			for _, p := range partitions {
				if p.Error != nil {
					return p.Error
				}
			}
		}
		return nil
	})
}

// FetchCommits returns a group's commits. It omits the partitions that have none.
func (c *Client) FetchCommits(ctx context.Context, group string, partitions []Partition) (Commits, error) {
	commits := Commits{}
	if len(partitions) == 0 {
		return commits, nil
	}
	return commits, c.runWithRetries(ctx, "read committed offsets", func(ctx context.Context) error {
		request := &kafkago.OffsetFetchRequest{GroupID: group, Topics: groupByTopic(partitions)}
		response, err := c.api.OffsetFetch(ctx, request)
		if err != nil {
			return err
		}
		if errors.Is(response.Error, kafkago.GroupIdNotFound) {
			return nil
		}
		err = response.Error
		for topic, offsets := range response.Topics {
			for _, p := range offsets {
				if p.Error != nil {
					err = p.Error
				} else if p.CommittedOffset >= 0 {
					commits[Partition{topic, int32(p.Partition)}] = Commit{p.CommittedOffset, p.Metadata}
				}
			}
		}
		return err
	})
}

// CountMembers returns the number of members of group, which is 0 if it does not exist.
func (c *Client) CountMembers(ctx context.Context, group string) (memberCount int, err error) {
	err = c.runWithRetries(ctx, "describe a consumer group", func(ctx context.Context) error {
		response, err := c.transport.RoundTrip(ctx, c.api.Addr, &describegroups.Request{Groups: []string{group}})
		if err != nil {
			return err
		}
		for _, description := range response.(*describegroups.Response).Groups {
			memberCount, err = len(description.Members), decodeErrorCode(description.ErrorCode)
		}
		if errors.Is(err, kafkago.GroupIdNotFound) {
			return nil
		}
		return err
	})
	return memberCount, err
}
