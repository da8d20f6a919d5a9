package backtest

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/embedded"
	"tallygate/internal/plan"
)

const topologyText = `
gate: {topics: {pay: {fields: {amount: {rule: row.amount > 0}}}}}
sources: {pay: {topic: pay, id: row.no}, ledger: {topic: ledger, id: row.no}}
rules:
  booked:
    sides: {pay: {key: row.no}, ledger: {key: row.no}}
    check: sum(pay.amount) == sum(ledger.amount)
    grace: 1m
`

// fixture is a backtest on an embedded broker. Under topologyText, key A passes, and B and C have cases.
type fixture struct {
	*Backtest
	t            *testing.T
	notes        []string
	gateFailures []GateFailure
}

// newFixture makes the draft from topologyText and pairs of old and new text.
func newFixture(t *testing.T, replacements ...string) *fixture {
	t.Parallel()
	broker, err := embedded.Open("")
	require.NoError(t, err)
	t.Cleanup(broker.Close)
	parseTopology := func(text string) *config.Topology {
		topology, err := config.Parse("topology.yaml", []byte(text))
		require.NoError(t, err)
		return topology.WithBroker(broker.Address)
	}
	current, f := parseTopology(topologyText), &fixture{t: t}
	client, err := plan.NewClient(current, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	t.Cleanup(client.Close)
	_, livePlan, err := plan.NewInMemoryLog(current)
	require.NoError(t, err)
	f.Backtest = &Backtest{
		Options: Options{Stage: "filter"}, Client: client, LivePlan: livePlan, Directory: t.TempDir(),
		Current: current, Draft: parseTopology(strings.NewReplacer(replacements...).Replace(topologyText)),
		OnNote: func(note string) { f.notes = append(f.notes, note) }, OnProgress: func(int64, int64) {},
		OnGateFailure: func(failure GateFailure) error {
			f.gateFailures = append(f.gateFailures, failure)
			return nil
		},
	}
	f.produceRows("pay", 3*time.Hour, "A 5", "B 7", "C -1")
	f.produceRows("ledger", 3*time.Hour, "A 5", "B 6")
	return f
}

// produceRows takes each row as "KEY AMOUNT".
func (f *fixture) produceRows(topicName string, age time.Duration, rows ...string) {
	topic, outbox := kafka.Topic{Name: topicName, PartitionCount: 1, Retention: kafka.Forever}, kafka.Outbox{}
	for _, row := range rows {
		key, amount, _ := strings.Cut(row, " ")
		value := fmt.Appendf(nil, `{"no": %q, "amount": %s}`, key, amount)
		outbox.Add(topic.Partition(0), kafka.Record{Value: value, TimeMillis: time.Now().Add(-age).UnixMilli()})
	}
	require.NoError(f.t, f.Client.EnsureTopics(f.t.Context(), topic))
	require.NoError(f.t, f.Client.Produce(f.t.Context(), outbox))
}

// runBacktest runs a copy of the backtest, as a new process would.
func (f *fixture) runBacktest(ctx context.Context) (*Result, error) {
	backtest := *f.Backtest
	return backtest.Run(ctx)
}

func (f *fixture) requireEffects(expected ...string) *Result {
	result, err := f.runBacktest(f.t.Context())
	require.NoError(f.t, err)
	var actual []string
	for _, effect := range result.Effects {
		actual = append(actual, fmt.Sprint(effect.Effect, " ", effect.Key, " ", effect.Difference))
	}
	require.Equal(f.t, expected, actual)
	return result
}

func TestEffects(t *testing.T) {
	for name, test := range map[string]struct {
		replacements, expectedEffects []string
		expectedStillOpenCount        int
	}{
		"no edit": {nil, nil, 2},
		"a filter closes a case": {
			[]string{"pay: {key", "pay: {filter: row.amount > 0, key"}, []string{"closes C -1"}, 1,
		},
		"a check opens one case and closes another": {
			[]string{"== sum(ledger.amount)", "== sum(ledger.amount) + 1"}, []string{"closes B 1", "opens A -1"}, 1,
		},
		"a renamed rule reopens its cases": {
			[]string{"booked:", "settled:"}, []string{"closes B 1", "closes C -1", "opens B 1", "opens C -1"}, 0,
		},
	} {
		t.Run(name, func(t *testing.T) {
			result := newFixture(t, test.replacements...).requireEffects(test.expectedEffects...)
			require.Equal(t, test.expectedStillOpenCount, result.StillOpenCount)
		})
	}
}

func TestUpperBoundExcludesLaterRecords(t *testing.T) {
	f := newFixture(t, "pay: {key", "pay: {filter: row.no != 'B', key",
		"ledger: {key", "ledger: {filter: row.no != 'B', key")
	f.produceRows("ledger", time.Hour, "B 7")
	f.requireEffects()
	f.To = &Bound{Time: time.Now().Add(-2 * time.Hour)}
	f.requireEffects("closes B 1")
}

func TestKeyWithRowsBeforeTheLowerBoundIsNotPredicted(t *testing.T) {
	f := newFixture(t, "== sum(ledger.amount)", "== sum(ledger.amount) + 1")
	f.produceRows("ledger", time.Hour, "B 7")
	f.From.Time = time.Now().Add(-time.Hour - time.Second)
	f.requireEffects()
	require.Contains(t, strings.Join(f.notes, "\n"), "1 keys have rows from before")
}

func TestDeadLettersAreCountedForEachTopology(t *testing.T) {
	f := newFixture(t, "pay: {key", "pay: {filter: row.no != 'A' || row.missing, key")
	result := f.requireEffects()
	require.Equal(t, []int{0, 1}, []int{result.CurrentDeadLetterCount, result.DraftDeadLetterCount})
	require.Contains(t, strings.Join(f.notes, "\n"), "first dead letter: rule booked, row A: filter: ")
}

func TestGateFailuresExcludeRecordsThatAlreadyFail(t *testing.T) {
	f := newFixture(t, "row.amount > 0", "row.amount > 5")
	f.RedactsValues = true
	result := f.requireEffects()
	require.Equal(t, []int64{3, 1}, []int64{result.GateRecordCount, result.GateFailureCount})
	require.Len(t, f.gateFailures, 1)
	require.Zero(t, f.gateFailures[0].Offset)
	require.Regexp(t, "^amount fails the gate rule", f.gateFailures[0].RuleFailures[0].Message)
}

func TestInterruptedBacktestResumesWithItsOriginalRanges(t *testing.T) {
	f := newFixture(t, "pay: {key", "pay: {filter: row.amount > 0, key")
	ctx, cancel := context.WithCancel(t.Context())
	f.OnProgress = func(int64, int64) { cancel() }
	_, err := f.runBacktest(ctx)
	require.ErrorIs(t, err, ErrStopped)

	f.produceRows("pay", time.Hour, "D -2")
	f.requireEffects("closes C -1")
	remaining, err := os.ReadDir(f.Directory)
	require.NoError(t, err)
	require.Empty(t, remaining)
}

func TestLaterStageRejectsASideWhoseInputWouldDiffer(t *testing.T) {
	f := newFixture(t, "pay: {key", "pay: {filter: row.amount > 0, key")
	f.Stage = plan.MapStage
	_, err := f.runBacktest(t.Context())
	require.ErrorContains(t, err, "side pay of rule booked")
}
