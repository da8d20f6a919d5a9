package group

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/stages/alert/receiver"
)

func TestBreakerExcludesPreexistingCasesAndIsArmedOnlyByReset(t *testing.T) {
	f := newFixture(t, "hook")
	f.routeSilence("s", "receiver", "*", time.Hour)
	preexisting, late := f.newCase("snapshot", 1000), f.newCase("late", -100)
	preexisting.Initial, preexisting.Preexisting = true, true
	late.Initial, late.OpenedAt = true, f.now.Add(-time.Hour) // Only Preexisting exempts a case.
	f.routeCase(preexisting)
	f.routeCase(late)
	require.Empty(t, f.listTrips())

	f.resolveCase(f.openCase("B", 1))
	f.openCase("C", 1)
	require.Len(t, f.listTrips(), 1)
	require.Equal(t, []string{"settle: the breaker has tripped: open cases are off by 101 in all, which is more than 100"},
		f.listSummaries("hook", receiver.KindBreaker))

	reset := f.listTrips()[0]
	reset.State = event.BreakerArmed
	f.routeValues(f.topics.Breakers, event.Marshal(&reset))
	require.Len(t, f.listTrips(), 1)
	f.advanceClock(time.Second)
	f.openCase("D", 1)
	f.routeValues(f.topics.Breakers, event.Marshal(&reset))
	f.openCase("E", 1)
	require.Len(t, f.listTrips(), 2, "a duplicate of the first reset must not arm the breaker")
}

func TestBreakerCountsPreexistingCaseWhoseDifferenceIncreases(t *testing.T) {
	f := newFixture(t, "hook")
	c := f.newCase("A", -500)
	c.Preexisting = true
	for _, step := range []struct{ difference, expectedTripCount int64 }{{-500, 0}, {200, 0}, {-501, 1}} {
		c.LatestDifference = new(decimal.FromInt(step.difference))
		f.routeCase(c)
		require.Len(t, f.listTrips(), int(step.expectedTripCount), "difference %d", step.difference)
		c.Revision++
	}
}
