package simulation

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
)

// revisionScenario has one open case, of key 0, that opened with a difference of 1000.
type revisionScenario struct {
	*scenario
	index      caseindex.Index
	lastRecord *event.Case
	readCount  int
}

func startRevisionScenario(t *testing.T) *revisionScenario {
	s := &revisionScenario{scenario: startScenario(t, tableA, tableB, "grace: 1s")}
	s.advanceTime(time.Second)
	s.setAmounts(1000, 0)
	s.advanceTime(time.Minute)
	require.Equal(t, 1, s.readNewRecords())
	return s
}

// setAmounts writes the key's two rows at one event time, and advances the watermarks by one second.
func (s *revisionScenario) setAmounts(a, b int) {
	s.writeRow(0, "s.a/1", &sourceRow{0, a, true})
	s.writeRow(1, "s.b/1", &sourceRow{0, b, true})
	s.advanceWatermarks(time.Second)
}

// readNewRecords returns the number of records that the cases topic has received since the last call.
func (s *revisionScenario) readNewRecords() int {
	records := s.listCaseRecords()[s.readCount:]
	s.readCount += len(records)
	for _, record := range records {
		s.index.AddCase(record, caseindex.RecordLocation{})
		s.lastRecord = record
	}
	return len(records)
}

func (s *revisionScenario) describeCase() string {
	s.readNewRecords()
	view := s.index.GetCase(s.lastRecord.ID)
	return fmt.Sprint(view.State, " ", view.GetCurrentDifference())
}

func (s *revisionScenario) acceptCase() {
	s.readNewRecords()
	s.index.AddAction(event.Action{
		ID: s.now.String(), Kind: event.ActionAccept, CaseID: s.lastRecord.ID, Revision: s.lastRecord.Revision,
	})
}

func TestRevisionRateIsBounded(t *testing.T) {
	const changeCount = 600
	for name, test := range map[string]struct {
		getAmounts     func(second int) (a, b int)
		maxRecordCount int
	}{
		"the same rows":          {func(int) (int, int) { return 1000, 0 }, 0},
		"the same difference":    {func(second int) (int, int) { return 1000 + second, second }, 2 + 1},
		"a growing difference":   {func(second int) (int, int) { return 1000 + second, 0 }, 5 + changeCount/30},
		"a doubling alternation": {func(second int) (int, int) { return 1 + 5000*(second%2), 0 }, 5 + 2*changeCount/30},
	} {
		t.Run(name, func(t *testing.T) {
			s := startRevisionScenario(t)
			for second := 1; second <= changeCount; second++ {
				s.setAmounts(test.getAmounts(second))
			}
			s.advanceTime(day)
			require.LessOrEqual(t, s.readNewRecords(), test.maxRecordCount)
			a, b := test.getAmounts(changeCount)
			require.Equal(t, fmt.Sprint("open ", a-b), s.describeCase())
			require.Equal(t, fmt.Sprint(a), strings.Trim(string(s.lastRecord.GetCurrentFailures()[0].Left), `"`))
			require.Equal(t, "1000", s.lastRecord.Difference.String())
		})
	}
}

func TestAcceptDoesNotCoverDeferredRevision(t *testing.T) {
	s := startRevisionScenario(t)
	for amount := 1001; amount <= 1010; amount++ {
		s.setAmounts(amount, 0)
	}
	s.acceptCase()
	require.Equal(t, "accepted 1005", s.describeCase())
	s.advanceTime(30 * time.Second)
	require.Equal(t, "open 1010", s.describeCase())

	s.acceptCase()
	s.setAmounts(1010, 0)
	s.advanceTime(day)
	require.Equal(t, "accepted 1010", s.describeCase(), "an update that changes no mapped field is not a revision")
	s.setAmounts(1011, 1)
	require.Equal(t, "open 1010", s.describeCase())
}

func TestDoubledDifferenceBypassesRateLimit(t *testing.T) {
	s := startRevisionScenario(t)
	for amount := 1001; amount <= 1010; amount++ {
		s.setAmounts(amount, 0)
	}
	s.setAmounts(750_000, 0)
	require.Equal(t, "open 750000", s.describeCase())
}

func TestLastDifferenceSurvivesInvalidRowAndResolution(t *testing.T) {
	s := startRevisionScenario(t)
	s.setAmounts(5000, 0)
	s.setAmounts(-1, 0) // The amount is NULL.
	require.Equal(t, "open 5000", s.describeCase())
	s.setAmounts(7, 7)
	require.Equal(t, "resolved 5000", s.describeCase())
	require.Equal(t, "1000", s.lastRecord.Difference.String())
	require.Zero(t, s.lastRecord.Revision)
	require.Nil(t, s.lastRecord.LatestDifference)
}
