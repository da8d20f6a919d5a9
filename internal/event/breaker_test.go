package event_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
)

func TestBreakerTableIgnoresDuplicates(t *testing.T) {
	firstTrip := event.Breaker{Rule: "settle", TripID: "1", State: event.BreakerTripped}
	firstReset := event.Breaker{Rule: "settle", TripID: "1", State: event.BreakerArmed}
	secondTrip := event.Breaker{Rule: "settle", TripID: "2", State: event.BreakerTripped}
	var table event.BreakerTable
	for i, step := range []struct{ record, expected event.Breaker }{
		{firstTrip, firstTrip},
		{firstReset, firstReset},
		{firstTrip, firstReset},
		{secondTrip, secondTrip},
		{firstReset, secondTrip},
	} {
		table.Apply(step.record)
		require.Equal(t, step.expected, table.Latest["settle"], "step %d", i)
	}
}
