package caseindex_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/decimal"
	"tallygate/internal/event"
	"tallygate/internal/query/caseindex"
)

// generateHistory returns the records and actions of a random history of case "c", and its final state.
func generateHistory(random *rand.Rand) (records []event.Case, actions []event.Action, state string) {
	records, state = []event.Case{{ID: "c", State: event.CaseOpen}}, event.CaseOpen
	for i := 0; i < 6 && state != event.CaseResolved; i++ {
		latest := records[len(records)-1]
		addAction := func(kind string) {
			actions = append(actions, event.Action{ID: fmt.Sprint(i), CaseID: "c", Kind: kind, Revision: latest.Revision})
		}
		switch choice := random.IntN(10); {
		case choice == 0:
			latest.State, latest.Revision, state = event.CaseResolved, 0, event.CaseResolved
			records = append(records, latest)
		case choice < 4:
			latest.Revision++
			records = append(records, latest)
			if state == event.CaseAccepted {
				state = event.CaseOpen
			}
		case state == event.CaseAccepted:
			addAction(event.ActionComment)
		case choice < 7:
			state = event.CaseAcknowledged
			addAction(event.ActionAcknowledge)
		default:
			state = event.CaseAccepted
			addAction(event.ActionAccept)
		}
	}
	return records, actions, state
}

func TestCaseStateIsIndependentOfTopicInterleaving(t *testing.T) {
	for seed := range uint64(500) {
		random := rand.New(rand.NewPCG(seed, 0))
		records, actions, expectedState := generateHistory(random)
		var index caseindex.Index
		for recordOffset, actionOffset := 0, 0; recordOffset < len(records) || actionOffset < len(actions); {
			switch choice := random.IntN(5); {
			case choice < 2 && recordOffset < len(records):
				index.AddCase(&records[recordOffset], caseindex.RecordLocation{})
				recordOffset++
			case choice < 4 && actionOffset < len(actions):
				index.AddAction(actions[actionOffset])
				actionOffset++
			default: // A producer writes duplicates after a crash.
				recordOffset, actionOffset = random.IntN(recordOffset+1), max(actionOffset-random.IntN(2), 0)
			}
		}
		require.Equal(t, expectedState, index.GetCase("c").State, "seed %d", seed)
		require.Len(t, index.GetCase("c").Actions, len(actions), "seed %d", seed)
	}
}

func TestReopenedCaseIsIndependentOfRecordOrder(t *testing.T) {
	var (
		opened   = event.Case{State: event.CaseOpen}
		revised  = event.Case{State: event.CaseOpen, Revision: 7}
		closed   = event.Case{State: event.CaseResolved, CloseCause: "the rule was edited"}
		reopened = event.Case{State: event.CaseOpen, ReopenCount: 1}
		comment  = event.Action{Kind: event.ActionComment}
		accept   = event.Action{Kind: event.ActionAccept}
	)
	for name, test := range map[string]struct {
		records          []event.Case
		action           event.Action
		expectedState    string
		expectedRevision int64
	}{
		"open": {[]event.Case{opened, closed, reopened}, comment, event.CaseOpen, 0},
		"accepted": {
			[]event.Case{opened, revised, closed, reopened}, event.Action{Kind: event.ActionAccept, Revision: 7},
			event.CaseAccepted, 7,
		},
		"revised before the edit": {[]event.Case{opened, revised, closed, reopened}, accept, event.CaseOpen, 7},
		"revised after the edit": {
			[]event.Case{opened, closed, {State: event.CaseOpen, ReopenCount: 1, Revision: 9}}, accept, event.CaseOpen, 9,
		},
		"resolved after a rollback": {
			[]event.Case{opened, closed, reopened, {State: event.CaseResolved, ReopenCount: 1}}, comment,
			event.CaseResolved, 0,
		},
	} {
		for seed := range uint64(100) {
			var index caseindex.Index
			updates := []func(){
				func() { index.AddAction(test.action) },
				func() { index.AddAction(event.Action{ID: "assign", Kind: event.ActionAssign, Text: "bo"}) },
			}
			for _, record := range test.records {
				summary, err := new(caseindex.SummaryDecoder).Decode(record.Encode())
				require.NoError(t, err)
				require.EqualValues(t, 1+record.ReopenCount, summary.Version, "only a reopened case has format version 2")
				updates = append(updates, func() { index.AddCase(summary, caseindex.RecordLocation{}) })
			}
			for _, i := range rand.New(rand.NewPCG(seed, 0)).Perm(2 * len(updates)) { // Each update is applied twice.
				updates[i/2]()
			}
			actual := index.GetCase("")
			require.Equal(t,
				[]any{test.expectedState, test.expectedRevision, "bo", "", int64(1)},
				[]any{actual.State, actual.Revision, actual.Assignee, actual.CloseCause, actual.ReopenCount},
				"%s, seed %d", name, seed)
		}
	}
}

func TestIndexPreservesAllFieldsExceptFailuresAndSides(t *testing.T) {
	toTime := func(micros int64) time.Time { return time.UnixMicro(micros).UTC() }
	largeDifference, err := decimal.Parse("-123456789012345678901234.50")
	require.NoError(t, err)
	record := event.Case{
		ID: "a", Rule: "r", Key: `<"账">`, State: event.CaseResolved, Team: "t", Revision: 1<<60 + 1,
		FailingSince: toTime(1), OpenedAt: toTime(2), ClosedAt: toTime(3), FailedChecks: []string{"x", "y"},
		Difference: largeDifference, FinalDifference: new(decimal.FromInt(7)),
		Shadow: true, CloseCause: "edited", Initial: true, Unconfirmed: true,
	}
	summary, err := new(caseindex.SummaryDecoder).Decode(record.Encode())
	require.NoError(t, err)
	var index caseindex.Index
	index.AddCase(summary, caseindex.RecordLocation{})
	require.Equal(t, string(record.Encode()), string(index.GetCase("a").Encode()))
}

func TestSummaryDecoderRejectsInvalidRecords(t *testing.T) {
	var decoder caseindex.SummaryDecoder
	for _, value := range []string{"not JSON", "[]", `{"v":1}`, `{"v":1,"difference":"much"}`, `{"v":99}`} {
		_, err := decoder.Decode([]byte(value))
		require.Error(t, err, value)
	}
}
