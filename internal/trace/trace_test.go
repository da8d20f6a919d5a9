package trace

import (
	"encoding/json"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/ingest/connectors"
	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/kafka"
	"tallygate/internal/kafka/embedded"
	"tallygate/internal/plan"
	"tallygate/internal/query"
	"tallygate/stages"
	"tallygate/stages/dryrun"
	"tallygate/stages/filter"
	"tallygate/stages/mapper"
	"tallygate/state"
)

const topologyText = `
databases: {shop: {url: "${UNSET_DATABASE_URL}"}}
lookups: {order: {sql: "SELECT no FROM orders WHERE id = ?"}}
sources: {pay: {table: shop.pay}, ledger: {table: shop.ledger}, refund: {table: shop.refund}}
stages: {filter: {partitions: 1}, map: {partitions: 1, retries: []}, match: {partitions: 1}}
rules:
  booked:
    sides:
      pay: {filter: row.paid, key: row.no, map: {amount: "log('yuan', row.fen / 100)"}}
      ledger: {key: row.no}
    check: sum(pay.amount) == log('booked', sum(ledger.amount))
    grace: 1m
  refunded: {sides: {refund: {key: lookup.order(row.order).no}}, check: count(refund) == 0}
`

// newStore returns a store on an embedded broker, whose topics have changes and their mapped rows.
func newStore(t *testing.T, changes ...change.Envelope) *query.Store {
	t.Parallel()
	ctx, log := t.Context(), slog.New(slog.DiscardHandler)
	cluster, err := embedded.Open("")
	require.NoError(t, err)
	t.Cleanup(cluster.Close)
	topology, err := config.Parse("topology.yaml", []byte(topologyText))
	require.NoError(t, err)
	topology = topology.WithBroker(cluster.Address)
	client, err := plan.NewClient(topology, log)
	require.NoError(t, err)
	t.Cleanup(client.Close)
	store := query.NewStore(topology, client, log)
	p, err := store.Plans.PublishTopology(ctx, 0, topology, plan.RebuildRequest{}, "test", plan.OriginApply)
	require.NoError(t, err)

	broker := dryrun.Broker{}
	for i := range changes {
		changes[i].Version, changes[i].Offset = change.Version{1, uint64(i)}, uint64(i)
		broker.SendChange(p.Topics.Changes, &changes[i])
	}
	db := connectors.NewDatabaseClient(topology, nil) // Each lookup fails, because the URL is not set.
	defer db.Close()
	for _, stage := range []*stages.Stage{filter.NewStage(p), mapper.NewStage(p, db)} {
		runStage(t, broker, p, stage)
	}
	outbox := kafka.Outbox{}
	for _, topic := range []kafka.Topic{p.Topics.Changes, p.Topics.Mapped} {
		require.NoError(t, client.EnsureTopics(ctx, topic))
		outbox[topic.Partition(0)] = broker.GetLog(topic.Partition(0)).Records
	}
	require.NoError(t, client.Produce(ctx, outbox))
	return store
}

func runStage(t *testing.T, broker dryrun.Broker, p *plan.Plan, stage *stages.Stage) {
	worker := &dryrun.Worker{Stage: stage}
	require.NoError(t, worker.Start(broker, p.Topics, t.TempDir(), state.Options{Log: slog.New(slog.DiscardHandler)}, nil))
	task := worker.Tasks[0]
	task.AddRecords(broker.Fetch(stage.Inputs[0].Partition(0), 0, math.MaxInt))
	for task.IsRunnable() {
		outbox, err := task.RunStep(t.Context(), time.Now())
		require.NoError(t, err)
		broker.WriteRecords(outbox)
		require.NoError(t, task.CompleteStep(outbox))
	}
	require.NoError(t, worker.Stop())
}

// newChange takes the row as TABLE/PRIMARY_KEY.
func newChange(timeSeconds int64, op change.Op, row, before, after string) change.Envelope {
	table, _, _ := strings.Cut(row, "/")
	return change.Envelope{
		Op: op, ID: []byte("shop." + row), TimeMicros: timeSeconds * 1e6, Before: []byte(before), After: []byte(after),
		Origin: "shop", Schema: "shop", Table: table, File: "binlog.1",
	}
}

func formatEvents(trace *Trace) string {
	var lines []string
	for _, event := range trace.Events {
		lines = append(lines, fmt.Sprint(event.Time.Unix(), " ", event.Stage, " ", event.Kind, ": ", event.Text))
	}
	return strings.Join(lines, "\n")
}

const (
	unpaidRow = `{"no":"A1","paid":false,"fen":500,"card":"secret"}`
	paidRow   = `{"no":"A1","paid":true,"fen":500,"card":"secret"}`
)

func TestBuildTrace(t *testing.T) {
	store := newStore(t,
		newChange(100, change.Create, "pay/71", "", unpaidRow),
		newChange(101, change.Update, "pay/71", unpaidRow, paidRow),
		newChange(102, change.Create, "pay/72", "", `{"no":"A11","paid":false,"fen":1}`),
		newChange(200, change.Create, "ledger/9", "", `{"no":"A1","amount":5}`),
		newChange(300, change.Delete, "ledger/9", `{"no":"A1","amount":5}`, ""),
	)
	const paymentEvents = `100 source change: insert of row shop.pay/71
100 filter filtered: row.paid does not hold (paid is false)
101 source change: update of row shop.pay/71
101 filter passed: row.paid holds (paid is true)
101 map log: yuan: 5
101 map mapped: the row is under key A1
101 match log: booked: 0
101 match verdict: the key fails, and is within its grace of 1m
`
	for key, expected := range map[string]string{
		"A1": paymentEvents + `200 source change: insert of row shop.ledger/9
200 filter passed: the side takes every row
200 map mapped: the row is under key A1
200 match log: booked: 0
200 match log: booked: 5
200 match verdict: the key passes
300 source change: delete of row shop.ledger/9
300 filter passed: the row is gone, so it leaves the side
300 map withdrawn: the row is withdrawn from key A1
300 match log: booked: 0
300 match verdict: the key fails, and is within its grace of 1m`,
		"71": paymentEvents + `200 map mapped: the row is under key A1
200 match log: booked: 0
200 match log: booked: 5
200 match verdict: the key passes
300 map withdrawn: the row is withdrawn from key A1
300 match log: booked: 0
300 match verdict: the key fails, and is within its grace of 1m`,
		"A11": `102 source change: insert of row shop.pay/72
102 filter filtered: row.paid does not hold (paid is false)`,
		"unknown": "",
	} {
		trace, err := BuildTrace(t.Context(), store, Request{Key: key})
		require.NoError(t, err)
		require.Equal(t, expected, formatEvents(trace), key)
		require.Empty(t, trace.Notes, key)
	}
}

func TestOnlyTheAfterImageIsLookedUp(t *testing.T) {
	store := newStore(t, newChange(100, change.Update, "refund/9", `{"order":1}`, `{"order":2}`))
	trace, err := BuildTrace(t.Context(), store, Request{Key: "9"})
	require.NoError(t, err)
	require.Regexp(t, `^100 source change: .*\n100 filter passed: .*\n100 map lookup: now lookup.order\(2\): .*$`,
		formatEvents(trace))
}

func TestSearchStopsAtItsBudget(t *testing.T) {
	// The oldest range has the only change of key A1, which passes no filter. Each change of A11 is a false positive.
	oldest := newChange(100, change.Create, "pay/71", "", unpaidRow)
	other := newChange(101, change.Create, "pay/72", "", `{"no":"A11","paid":false}`)
	store := newStore(t, append([]change.Envelope{oldest}, slices.Repeat([]change.Envelope{other}, searchRangeSize)...)...)
	for name, test := range map[string]struct {
		budget        searchBudget
		since         time.Time
		expectedFound bool
	}{
		"within the budget":         {budget: defaultSearchBudget, expectedFound: true},
		"offset budget exhausted":   {budget: searchBudget{searchRangeSize, math.MaxInt64}},
		"match budget exhausted":    {budget: searchBudget{math.MaxInt64, 1}},
		"Since disables the budget": {budget: searchBudget{1, 1}, since: time.Unix(1, 0), expectedFound: true},
	} {
		tracer, err := newTracer(t.Context(), store, Request{Key: "A1", Since: test.since})
		require.NoError(t, err)
		tracer.budget = test.budget
		require.NoError(t, tracer.traceChanges(t.Context()))
		require.Equal(t, test.expectedFound, tracer.rowIDs["shop.pay/71"], name)
		require.Equal(t, !test.expectedFound, strings.Contains(fmt.Sprint(tracer.notes), "50% of the retained"), name)
	}
}

func TestOnlyAnAdminSeesColumnsThatNoRuleReads(t *testing.T) {
	store := newStore(t, newChange(100, change.Create, "pay/71", "", paidRow))
	for role, isVisible := range map[auth.Role]bool{auth.Admin: true, auth.Member: false} {
		trace, err := BuildTrace(auth.NewContext(t.Context(), auth.Principal{Role: role}), store, Request{Key: "A1"})
		require.NoError(t, err)
		data, err := json.Marshal(trace.Events[0].Data)
		require.NoError(t, err)
		require.Contains(t, string(data), `"fen":500`)
		require.Equal(t, isVisible, strings.Contains(string(data), "secret"), role)
	}
}

func TestBuildTraceRejectsInvalidRequests(t *testing.T) {
	store := newStore(t, newChange(100, change.Create, "pay/71", "", paidRow))
	_, err := BuildTrace(t.Context(), store, Request{Key: " "})
	require.ErrorIs(t, err, apierror.ErrInvalid)
	_, err = BuildTrace(t.Context(), store, Request{Key: "A1", Rule: "bookd"})
	require.ErrorIs(t, err, apierror.ErrNotFound)
	require.ErrorContains(t, err, "booked")
}
