package group

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/event"
	"tallygate/stages/alert/receiver"
)

func TestFirstCaseIsSentImmediatelyAndLaterCasesAreBatched(t *testing.T) {
	f := newFixture(t, "chat")
	var cases []*event.Case
	for i := range 8 {
		cases = append(cases, f.openCase(fmt.Sprint(i), int64(i-3)))
	}
	require.Equal(t, []string{"settle: 1 case opened: key 0 is off by -3 and fails check amount"},
		f.listSummaries("chat", receiver.KindCases))
	f.advanceClock(30 * time.Second)
	f.resolveCase(cases[0])
	f.routeAction(event.ActionAcknowledge, cases[1])
	f.routeAction(event.ActionAccept, cases[2])
	f.advanceClock(10 * time.Minute)
	require.Equal(t, []string{
		"settle: 7 cases opened, off by 13 in all: keys 1, 2, 3, 4, 5 and 2 more",
		"settle: 1 case resolved (7 still open): key 0 now passes, and was off by -3",
		"settle: 1 case accepted (6 still open): key 2: a fee (ann)",
		"settle: 5 cases still open and not acknowledged, off by 10 in all: keys 3, 4, 5, 6, 7",
	}, f.listSummaries("chat", receiver.KindCases)[1:])
	messages := f.listMessages("chat", receiver.KindCases)
	require.Empty(t, messages[0].Lines, "Summary includes the only line")
	require.Len(t, messages[1].Lines, 7)
	require.Equal(t, []string{"/cases/id-0", "/cases?rule=settle"}, []string{messages[0].Link, messages[1].Link})
}

func TestSilenceSuppressesCasesUntilItEnds(t *testing.T) {
	f := newFixture(t, "hook")
	f.routeSilence("s", "key", "T-*", time.Hour)
	f.resolveCase(f.openCase("T-1", 1))
	revised := f.openCase("T-2", 1)
	f.reviseCase(revised, 5000)
	f.openCase("A", 1)
	f.advanceClock(time.Minute)
	require.Len(t, f.listMessages("hook", receiver.KindCases), 1)

	f.routeSilence("s", "key", "T-*", 0)
	f.advanceClock(time.Second)
	messages := f.listMessages("hook", receiver.KindCases)
	require.Len(t, messages, 2)
	require.Equal(t, []string{"id-T-2"}, messages[1].CaseIDs)
	require.Equal(t, "settle: 1 case opened: key T-2 is off by 5000 and fails check amount", messages[1].Summary)
	require.Equal(t, "5000", messages[1].TotalAmount.String())

	f.routeAction(event.ActionAccept, revised)
	f.reviseCase(revised, 88000)
	require.Contains(t, f.listSummaries("hook", receiver.KindCases),
		"settle: 1 case opened: key T-2 has changed since it was accepted, and still fails, off by 88000")
}

func TestReceiverRemovedFromTeamGetsOnlyResolutionsOfItsCases(t *testing.T) {
	f := newFixture(t, "hook")
	first := f.openCase("A", 1)
	f.topology = parseTopology(t, "chat")
	f.topology.Rules[0].Breaker = nil
	f.resolveCase(first)
	f.resolveCase(f.openCase("B", 1))
	f.advanceClock(time.Hour)
	require.Equal(t, []string{
		"settle: 1 case opened: key A is off by 1 and fails check amount",
		"settle: 1 case resolved: key A now passes, and was off by 1",
	}, f.listSummaries("hook", receiver.KindCases))

	f.topology = parseTopology(t, "chat")
	f.openCase("C", 100)
	require.Empty(t, f.listTrips(), "the breaker's totals must exclude the resolved case A")
}

func TestEveryReceiverIsNotifiedIfTopologyHasNoTeams(t *testing.T) {
	f := newFixture(t, "")
	f.topology.Teams = nil
	f.openCase("A", 1)
	for _, name := range config.ListNames(f.topology.Receivers) {
		require.Len(t, f.listMessages(name, receiver.KindCases), 1)
	}
}

func TestRedriveIsIdempotentAndReopensNoCase(t *testing.T) {
	f := newFixture(t, "chat")
	f.openCase("first", 1)
	caseA := f.openCase("A", 1)
	f.openCase("B", 2)
	f.advanceClock(time.Minute)
	openedAB := f.listMessages("chat", receiver.KindCases)[1]
	f.redriveMessage("chat", openedAB, 1)
	f.redriveMessage("chat", openedAB, 1)
	require.Equal(t, []receiver.Message{openedAB}, f.listMessages("chat", receiver.KindCases)[2:])

	f.resolveCase(caseA)
	f.redriveMessage("chat", openedAB, 2)
	require.Equal(t, []string{
		"settle: 1 case resolved (2 still open): key A now passes, and was off by 1",
		"settle: 2 cases still open and not acknowledged, off by 3 in all: keys B, first",
	}, f.listSummaries("chat", receiver.KindCases)[3:])
}

func TestMessagesHaveTheCurrentDifference(t *testing.T) {
	f := newFixture(t, "hook")
	c := f.openCase("A", 1)
	f.reviseCase(c, 50)
	f.advanceClock(11 * time.Minute)
	c.Revision, c.LatestDifference, c.FinalDifference = 0, nil, c.LatestDifference
	f.resolveCase(c)
	require.Equal(t, []string{
		"settle: 1 case opened: key A is off by 1 and fails check amount",
		"settle: 1 case still open and not acknowledged: key A is off by 50 and fails check amount",
		"settle: 1 case resolved: key A now passes, and was off by 50",
	}, f.listSummaries("hook", receiver.KindCases))
}

// closeAndReopenCase routes the records of a rule edit and its rollback, followed by duplicates of all records of c.
func (f *fixture) closeAndReopenCase(c *event.Case, whileClosed func()) {
	closed, reopened := *c, *c
	closed.State, closed.CloseCause, reopened.ReopenCount = event.CaseResolved, "the rule was edited", 1
	f.routeCase(&closed)
	whileClosed()
	for _, record := range []*event.Case{&reopened, c, &closed, &reopened} {
		f.routeCase(record)
	}
	f.advanceClock(time.Minute)
}

func TestReopenedCaseIsNotifiedOnceAndCountedByBreaker(t *testing.T) {
	f := newFixture(t, "chat")
	f.closeAndReopenCase(f.openCase("A", 60), func() {})
	require.Equal(t, []string{
		"settle: 1 case opened: key A is off by 60 and fails check amount",
		"settle: 1 case resolved: key A is closed: the rule was edited",
		"settle: 1 case opened: key A is open again after a rollback, and is off by 60 and fails check amount",
	}, f.listSummaries("chat", receiver.KindCases))
	require.Empty(t, f.listTrips())
	f.openCase("B", 60)
	require.Len(t, f.listTrips(), 1)
}

func TestReopenedCaseRemainsAccepted(t *testing.T) {
	f := newFixture(t, "chat")
	early, late := f.openCase("early", 40), f.openCase("late", 40)
	f.routeAction(event.ActionAccept, early)
	f.closeAndReopenCase(early, func() {})
	f.closeAndReopenCase(late, func() { f.routeAction(event.ActionAccept, late) })
	require.Equal(t, []string{
		"settle: 1 case accepted (1 still open): key early: a fee (ann)",
		"settle: 1 case resolved: key late is closed: the rule was edited",
	}, f.listSummaries("chat", receiver.KindCases)[2:])
	f.openCase("B", 100)
	require.Empty(t, f.listTrips())
}

func TestReassignedRuleNotifiesItsNewTeam(t *testing.T) {
	f := newFixture(t, "hook")
	listTypesAndKeys := func(receiverName, kind string) (formatted []string) {
		for _, message := range f.listMessages(receiverName, kind) {
			formatted = append(formatted, fmt.Sprint(message.Type, message.Keys))
		}
		return formatted
	}
	f.topology.Teams = append(f.topology.Teams, &config.Team{Name: "billing", Receivers: []string{"chat"}})
	open, accepted, acknowledged := f.openCase("open", 101), f.openCase("accepted", 1), f.openCase("acknowledged", 1)
	f.advanceClock(time.Minute)
	f.routeAction(event.ActionAccept, accepted)
	f.routeAction(event.ActionAcknowledge, acknowledged)
	f.advanceClock(time.Minute)
	countBeforeTransfer := len(f.listMessages("hook", receiver.KindCases))

	for _, c := range []*event.Case{open, accepted, acknowledged} {
		c.Team, c.TeamChanged = "billing", true
		f.routeCase(c)
		c.TeamChanged = false
		f.advanceClock(time.Minute)
	}
	f.advanceClock(10 * time.Minute)
	f.resolveCase(open)
	reset := f.listTrips()[0]
	reset.State, reset.Team = event.BreakerArmed, "billing"
	f.routeValues(f.topics.Breakers, event.Marshal(&reset))
	f.advanceClock(time.Hour)

	require.Equal(t,
		[]string{"case.opened[open]", "case.opened[acknowledged]", "case.reminder[open]", "case.resolved[open]"},
		listTypesAndKeys("chat", receiver.KindCases))
	require.Equal(t, []string{"case.resolved[open]"}, listTypesAndKeys("hook", receiver.KindCases)[countBeforeTransfer:])
	require.Equal(t, []string{"breaker.tripped[]", "breaker.reset[]"}, listTypesAndKeys("hook", receiver.KindBreaker))
}
