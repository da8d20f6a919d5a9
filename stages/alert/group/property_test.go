package group

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/internal/kafka"
	"tallygate/stages/alert/receiver"
)

var seedCount = flag.Uint64("seeds", 4, "number of random scenarios for each property test")

var receiverNames = []string{"hook", "chat", "pager"}

// scenario opens, revises and closes cases at random, and injects receiver outages and duplicate records.
type scenario struct {
	*fixture
	random *rand.Rand
	cases  []*event.Case
	// expectedTypes has the message types that each case ID must be notified with, in order.
	expectedTypes map[string][]string
	// caseRecords is the source of duplicates.
	caseRecords [][]byte
	// hasSilencesAndRedrives enables those two operations, and disables the reopening of cases.
	hasSilencesAndRedrives bool
}

func (s *scenario) getLastType(c *event.Case) string {
	return s.expectedTypes[c.ID][len(s.expectedTypes[c.ID])-1]
}

func (s *scenario) recordTransition(c *event.Case, messageType string) {
	s.expectedTypes[c.ID] = slices.Compact(append(s.expectedTypes[c.ID], messageType))
	s.caseRecords = append(s.caseRecords, c.Encode())
}

func (s *scenario) runRandomOperation() {
	percentile := s.random.IntN(100)
	if percentile < 25 || len(s.cases) == 0 {
		c := s.openCase(fmt.Sprint(len(s.cases)), s.random.Int64N(9)-4)
		s.cases = append(s.cases, c)
		s.recordTransition(c, receiver.CaseOpened)
		return
	}
	c := s.cases[len(s.cases)-1-s.random.IntN(min(len(s.cases), 8))]
	switch isOpen := c.State == event.CaseOpen; {
	case percentile < 40 && isOpen:
		s.resolveAndRecord(c)
	case percentile < 50 && !isOpen && !s.hasSilencesAndRedrives:
		c.State, c.ReopenCount = event.CaseOpen, c.ReopenCount+1
		s.routeCase(c)
		if s.getLastType(c) == receiver.CaseResolved {
			s.recordTransition(c, receiver.CaseOpened)
		}
	case percentile < 50 && isOpen:
		s.routeAction(event.ActionAccept, c)
		s.recordTransition(c, receiver.CaseAccepted)
	case percentile < 60 && isOpen:
		c.Revision++
		s.routeCase(c)
		s.recordTransition(c, receiver.CaseOpened)
	case percentile < 70:
		s.routeValues(s.topics.Cases, s.caseRecords[s.random.IntN(len(s.caseRecords))])
	case percentile < 75:
		name := receiverNames[s.random.IntN(len(receiverNames))]
		s.isUnavailable[name] = !s.isUnavailable[name]
	case percentile < 80 && s.hasSilencesAndRedrives:
		s.routeSilence(fmt.Sprint(s.random.Int()), "key", fmt.Sprint("*", s.random.IntN(10)), 2*time.Minute)
	case percentile < 85 && s.hasSilencesAndRedrives && len(s.requests) > 0:
		request := s.requests[len(s.requests)-1-s.random.IntN(min(len(s.requests), 10))]
		s.redriveMessage(request.Receiver, request.Message, s.random.Int64())
	default:
		s.now = s.now.Add(time.Duration(s.random.ExpFloat64() * float64(30*time.Second)))
		s.runUntilIdle()
	}
}

func (s *scenario) resolveAndRecord(c *event.Case) {
	s.resolveCase(c)
	if s.getLastType(c) == receiver.CaseOpened {
		s.recordTransition(c, receiver.CaseResolved)
	}
}

// runScenarios calls check for each seed, after all cases are resolved and all messages are acknowledged.
func runScenarios(t *testing.T, hasSilencesAndRedrives bool, check func(t *testing.T, s *scenario)) {
	t.Parallel()
	for seed := range *seedCount {
		t.Run(fmt.Sprint("seed=", seed), func(t *testing.T) {
			s := &scenario{
				fixture: newFixture(t, strings.Join(receiverNames, ",")), random: rand.New(rand.NewPCG(seed, 0)),
				expectedTypes: map[string][]string{}, hasSilencesAndRedrives: hasSilencesAndRedrives,
			}
			for range 150 {
				s.runRandomOperation()
			}
			for _, c := range s.cases {
				s.resolveAndRecord(c)
			}
			clear(s.isUnavailable)
			s.advanceClock(15 * time.Minute)
			check(t, s)
		})
	}
}

func TestEachCaseTransitionIsNotifiedOnceAndInOrder(t *testing.T) {
	runScenarios(t, false, func(t *testing.T, s *scenario) {
		actualTypes := map[string][]string{}
		for _, message := range s.listMessages("hook", receiver.KindCases) {
			for _, id := range message.CaseIDs {
				if message.Type != receiver.CaseReminder {
					actualTypes[id] = append(actualTypes[id], message.Type)
				}
			}
		}
		require.Equal(t, s.expectedTypes, actualTypes)

		expectedCounts := map[string]int64{}
		for _, messageTypes := range s.expectedTypes {
			for _, messageType := range messageTypes {
				expectedCounts[messageType]++
			}
		}
		for _, name := range []string{"chat", "pager"} {
			counts, lastTimes := map[string]int64{}, map[string]time.Time{}
			for _, message := range s.listMessages(name, receiver.KindCases) {
				require.GreaterOrEqual(t, message.Time.Sub(lastTimes[message.Type]), 30*time.Second, "group_every")
				counts[message.Type], lastTimes[message.Type] = counts[message.Type]+message.Count, message.Time
				closedCount := counts[receiver.CaseResolved] + counts[receiver.CaseAccepted]
				require.Equal(t, counts[receiver.CaseOpened]-closedCount, message.OpenCount)
			}
			delete(counts, receiver.CaseReminder)
			require.Equal(t, expectedCounts, counts, name)
		}
	})
}

func TestClosedCaseRemainsOpenForNoReceiver(t *testing.T) {
	runScenarios(t, true, func(t *testing.T, s *scenario) {
		isResolved, isOpen := map[string]bool{}, map[string]bool{}
		for _, message := range s.listMessages("hook", receiver.KindCases) {
			for _, id := range message.CaseIDs {
				isOpen[id] = !receiver.IsClosingType(message.Type)
				require.False(t, isResolved[id] && isOpen[id], "%s of %s follows its resolution", message.Type, id)
				isResolved[id] = isResolved[id] || message.Type == receiver.CaseResolved
			}
		}
		for id := range isOpen {
			require.False(t, isOpen[id], id)
		}
		for _, name := range receiverNames {
			messages := s.listMessages(name, receiver.KindCases)
			require.False(t, slices.ContainsFunc(messages, func(m receiver.Message) bool { return m.OpenCount < 0 }),
				name)
			require.Zero(t, messages[len(messages)-1].OpenCount, name)
		}
	})
}

func TestReplayOutputIsIndependentOfBatchingAndRestarts(t *testing.T) {
	runScenarios(t, true, func(t *testing.T, s *scenario) {
		input, shard, replayed := s.partitions[s.topics.Notifications.Partition(0)], s.openShard(), kafka.Outbox{}
		for task := s.newTask(shard); shard.GetPosition().Offset < int64(len(input)); {
			outbox := s.runStep(task, time.Time{}, 1+s.random.IntN(40))
			for partition, records := range outbox {
				replayed[partition] = append(replayed[partition], records...)
			}
			require.NoError(t, task.CompleteStep(outbox))
			if s.random.IntN(3) == 0 {
				task = s.newTask(shard)
			}
		}
		for _, partition := range []kafka.Partition{s.topics.Deliveries.Partition(0), s.topics.Breakers.Partition(0)} {
			require.Len(t, replayed[partition], len(s.partitions[partition]))
			for i, record := range s.partitions[partition] {
				require.Equal(t, string(record.Value), string(replayed[partition][i].Value))
			}
		}
	})
}
