package mapper

import (
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/database"
	"tallygate/internal/plan"
	"tallygate/internal/retry"
	"tallygate/stages"
	"tallygate/stages/frame"
)

const (
	tableSource = "table: shop.a"
	// topicSource has no reliable before images, so its side uses the key index.
	topicSource = "topic: a, id: row.id"

	plainSide  = "key: row.k"
	lookupSide = `key: "lookup.user(row.k).name"`

	rowA, rowB, rowC = `{"k": "A", "n": 1}`, `{"k": "B", "n": 2}`, `{"k": "C", "n": 3}`
)

func TestChangeIsMappedToUpsertsAndRetractions(t *testing.T) {
	for name, test := range map[string]struct {
		source   string
		changes  []rowChange
		expected []string
	}{
		"insert": {tableSource, []rowChange{{1, "", rowA}}, []string{`upsert A v1 {"n":1}`}},
		"delete": {tableSource, []rowChange{{2, rowA, ""}}, []string{"retract A v2"}},
		"update of the amount": {
			tableSource, []rowChange{{2, rowA, `{"k": "A", "n": 7}`}}, []string{`upsert A v2 {"n":7}`},
		},
		"update of the key": {
			tableSource, []rowChange{{2, rowA, rowB}}, []string{"retract A v2", `upsert B v2 {"n":2}`},
		},
		"the key index supplies the old key": {
			topicSource, []rowChange{{1, "", rowA}, {2, "", rowB}},
			[]string{`upsert A v1 {"n":1}`, "retract A v2", `upsert B v2 {"n":2}`},
		},
		"the key index overrides a wrong before image": {
			topicSource, []rowChange{{1, "", rowA}, {2, rowC, ""}}, []string{`upsert A v1 {"n":1}`, "retract A v2"},
		},
		"an older version is retracted at its successor": {
			topicSource, []rowChange{{2, "", rowB}, {1, "", rowA}},
			[]string{`upsert B v2 {"n":2}`, `upsert A v1 {"n":1}`, "retract A v2"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, test.source, plainSide)
			var actual []string
			for _, c := range test.changes {
				f.startTask(NewStage(f.plan, nil))
				actual = append(actual, f.runStep(f.newChangeEntry(c))...)
			}
			require.Equal(t, test.expected, actual)
		})
	}
}

func TestInvalidRowIsMarkedAndDeadLettered(t *testing.T) {
	for name, test := range map[string]struct{ row, expectedEntry, expectedCause string }{
		"the amount is not a number": {`{"k": "A", "n": "x"}`, "failed A v1", "dead letter: the check sums a.n"},
		"the amount is missing":      {`{"k": "A"}`, "failed A v1", "dead letter: the check reads a.n"},
		"the key is null":            {`{"k": null, "n": 1}`, "failed without key v1", "dead letter: key:"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, tableSource, plainSide)
			f.startTask(NewStage(f.plan, nil))
			actual := f.runStep(f.newChangeEntry(rowChange{1, "", test.row}))
			require.Len(t, actual, 2)
			require.Equal(t, test.expectedEntry, actual[0])
			require.Contains(t, actual[1], test.expectedCause)
		})
	}
}

// The changes are at the times 1, 2 and 3, and are followed by the source's watermark 9.
func TestLookups(t *testing.T) {
	const deadLetterA = `dead letter: key: lookup.user("A"): denied`
	const deadLetterB = `dead letter: key: lookup.user("B"): denied`
	delayed := []string{"source watermark 9", "side watermark 1", "retry", "retry", "retry"}
	for name, test := range map[string]struct {
		err                error
		expectedQueryCount int
		expected           []string
	}{
		"a result is cached within a step": {nil, 2, []string{
			`upsert user-A v1 {"n":1}`, `upsert user-A v2 {"n":1}`, `upsert user-B v3 {"n":2}`,
			"source watermark 9", "side watermark 9",
		}},
		"a missing row is retried, and holds the side's watermark": {database.ErrNoRow, 2, delayed},
		"an unavailable database is queried once in a step":        {errors.New("connection refused"), 1, delayed},
		"a permanent error is not retried": {retry.MarkPermanent(errors.New("denied")), 2, []string{
			"failed without key v1", "failed without key v2", "failed without key v3",
			"source watermark 9", "side watermark 9", deadLetterA, deadLetterA, deadLetterB,
		}},
	} {
		t.Run(name, func(t *testing.T) {
			f, db := newFixture(t, "topic: a", lookupSide), &fakeDatabase{err: test.err}
			f.startTask(NewStage(f.plan, db))
			require.Equal(t, test.expected, f.runStep(
				f.newChangeEntry(rowChange{1, "", rowA}), f.newChangeEntry(rowChange{2, "", rowA}),
				f.newChangeEntry(rowChange{3, "", rowB}), frame.Watermark{TimeMicros: 9}.NewUpdate(f.side.Source.ID, 0, 1)))
			require.Equal(t, test.expectedQueryCount, db.queryCount)
		})
	}
}

func TestBarrierOfLaterPlanStopsTask(t *testing.T) {
	f := newFixture(t, tableSource, plainSide)
	f.startTask(NewStage(f.plan, nil))
	f.addEntries(&frame.Entry{Kind: frame.KindPlanBarrier, TimeMicros: f.plan.Generation + 1})
	_, err := f.task.RunStep(t.Context(), time.Unix(1, 0))
	require.ErrorIs(t, err, stages.ErrStaleGeneration)
}

func TestSealExportsKeyIndex(t *testing.T) {
	for name, test := range map[string]struct {
		// format1Progress, if set, replaces the stored progress after the seal.
		format1Progress string
		expected        []string
	}{
		"the current format":           {"", []string{"transfer A v1"}},
		"format 1 before the row":      {"\x01", []string{"transfer A v1"}},
		"format 1 after the row":       {"\x01\xff", nil},
		"format 1 after the last step": {"\x02", nil},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, topicSource, plainSide)
			require.NoError(t, f.plans.UpdateState(t.Context(), func(s *plan.State) { s.BeginRepartition(StageName, 2) }))
			f.plan, _ = f.plans.GetLatest()
			f.startTask(NewStage(f.plan, nil))
			seal := &frame.Entry{Kind: frame.KindSeal, TimeMicros: f.plan.Generation}
			f.runStep(f.newChangeEntry(rowChange{1, "", rowA}), seal)
			if test.format1Progress != "" {
				f.shard.Set(exportProgressKey, []byte(test.format1Progress))
				require.NoError(t, f.shard.Commit())
			}
			require.Equal(t, test.expected, append(f.startTask(NewStage(f.plan, nil)), f.runStep()...))
			_, metadata := stages.ReadCommitMetadata(f.task.GetCommits()[f.stage.Inputs[0].Partition(0)])
			require.Equal(t, stages.MetadataStateExported, metadata)
		})
	}
}

func TestReread(t *testing.T) {
	errUnavailable := errors.New("connection refused")
	for name, test := range map[string]struct {
		db         fakeDatabase
		isRequired bool
		expected   string
	}{
		"rows are filtered, and compared with the key exactly": {
			db: fakeDatabase{rows: []database.Row{
				{ID: "1", JSON: []byte(rowA)},
				{ID: "2", JSON: []byte(`{"k": "A", "n": 0}`)},
				{ID: "3", JSON: []byte(`{"k": "a", "n": 1}`)},
			}},
			expected: `row 1 {"n":1}`,
		},
		"an invalid row": {
			db: fakeDatabase{rows: []database.Row{{ID: "1", JSON: []byte(`{"k": "A"}`)}}}, expected: "failure: invalid_row",
		},
		"no index":                          {fakeDatabase{err: database.ErrUnindexed}, true, "failure: unsupported"},
		"too many rows":                     {fakeDatabase{err: database.ErrTooManyRows}, true, "failure: too_large"},
		"a confirmation is not retried":     {fakeDatabase{err: errUnavailable}, false, "failure: unavailable"},
		"a read of missing rows is retried": {fakeDatabase{err: errUnavailable}, true, "retry"},
	} {
		t.Run(name, func(t *testing.T) {
			f := newFixture(t, tableSource, plainSide+", filter: row.n > 0")
			f.startTask(NewRereadStage(f.plan, &test.db, time.Now, slog.New(slog.DiscardHandler)))
			request := frame.RereadRequest{RevisionID: f.side.Rule.ID, Key: []byte("A"), IsRequired: test.isRequired}
			require.Equal(t, []string{test.expected}, f.runStep(request.ToEntry()))
		})
	}
}
