package filter

import (
	"cmp"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/config"
	"tallygate/internal/expr"
	"tallygate/internal/kafka"
	"tallygate/internal/plan"
	"tallygate/stages"
	"tallygate/stages/frame"
)

const (
	tableSource  = "table: shop.pay"
	paidRowsSide = "filter: row.paid, key: row.no"

	paidRow   = `{"no":"A","paid":true,"amount":5,"memo":"x"}`
	unpaidRow = `{"no":"A","paid":false,"amount":5,"memo":"x"}`
	// projection is what the rule's key and check read of both rows.
	projection = `{"amount":5,"no":"A"}`
)

// newPlan returns a plan with one source and one side, both named pay, from the YAML members of each.
func newPlan(t *testing.T, source, side string) *plan.Plan {
	topology, err := config.Parse("topology.yaml", fmt.Appendf(nil, `
kafka: {brokers: [broker:1]}
databases: {shop: {url: "${UNSET_DATABASE_URL}"}}
stages: {filter: {partitions: 1}, map: {partitions: 1}}
sources: {pay: {%s}}
rules: {settled: {sides: {pay: {%s}}, check: sum(pay.amount) == 0}}`, source, side))
	require.NoError(t, err)
	_, p, err := plan.NewInMemoryLog(topology)
	require.NoError(t, err)
	return p
}

// decodeEntries omits plan barriers.
func decodeEntries(t *testing.T, records []kafka.Record) (entries []frame.Entry) {
	for _, record := range records {
		var entry frame.Entry
		require.NoError(t, frame.DecodeEntries(record.Value, &entry, func([]byte) {
			if entry.Kind != frame.KindPlanBarrier {
				entries = append(entries, entry)
			}
		}))
	}
	return entries
}

type taskOutput struct {
	entries     []frame.Entry
	deadLetters []stages.DeadLetter
}

func runTask(t *testing.T, p *plan.Plan, stage *stages.Stage, input kafka.Partition, records ...kafka.Record) taskOutput {
	task, err := stages.NewTask(stage, p.Topics, stages.TaskContext{Partition: input, PartitionCount: 1}, nil)
	require.NoError(t, err)
	task.AddRecords(&kafka.FetchResult{Partition: input, Records: records, NextOffset: int64(len(records))})
	var output taskOutput
	for task.IsRunnable() {
		outbox, err := task.RunStep(t.Context(), time.Unix(1000, 0))
		require.NoError(t, err)
		output.entries = append(output.entries, decodeEntries(t, outbox[p.Topics.Filtered.Partition(0)])...)
		for _, record := range outbox[p.Topics.GetDeadLetterTopic(Name).Partition(0)] {
			deadLetter, err := stages.DecodeDeadLetter(record.Value)
			require.NoError(t, err)
			output.deadLetters = append(output.deadLetters, deadLetter)
		}
		require.NoError(t, task.CompleteStep(outbox))
	}
	return output
}

func filterChangesRecord(t *testing.T, p *plan.Plan, record kafka.Record) taskOutput {
	return runTask(t, p, NewStage(p), p.Topics.Changes.Partition(0), record)
}

func newChangeRecord(op change.Op, table, before, after string) kafka.Record {
	envelope := change.Envelope{
		Op: op, ID: []byte("shop.pay/1"), Version: change.Version{3, 4}, TimeMicros: 100, Origin: "shop",
		Schema: "shop", Table: table, Before: []byte(before), After: []byte(after),
	}
	return kafka.Record{Value: envelope.AppendJSON(nil)}
}

// formatEntries gives each entry as its flags and its images.
func formatEntries(t *testing.T, entries []frame.Entry) string {
	var words []string
	for _, entry := range entries {
		if entry.Kind == frame.KindTruncate {
			words = append(words, "truncate")
		}
		for bit, name := range []string{"live", "has-before", "failed", "snapshot", "key-index", "purged", "replaces"} {
			if entry.HasFlag(1 << bit) {
				words = append(words, name)
			}
		}
		for i, image := range []expr.EncodedRow{entry.Before, entry.After} {
			if len(image) > 0 {
				text, err := image.MarshalJSON()
				require.NoError(t, err)
				words = append(words, []string{"before=", "after="}[i]+string(text))
			}
		}
	}
	return strings.Join(words, " ")
}

func TestFilterChange(t *testing.T) {
	const purgingSource = tableSource + ", purge: row.amount == 5"
	for name, test := range map[string]struct {
		source, side, table string
		op                  change.Op
		before, after       string
		expectedEntries     string
		expectedDeadLetter  string
	}{
		"insert that passes":        {op: change.Create, after: paidRow, expectedEntries: "live after=" + projection},
		"insert that does not pass": {op: change.Create, after: unpaidRow},
		"insert into another table": {table: "refund", op: change.Create, after: paidRow},
		"snapshot row": {
			op: change.Read, after: paidRow, expectedEntries: "live snapshot after=" + projection,
		},
		"update into the side": {
			op: change.Update, before: unpaidRow, after: paidRow, expectedEntries: "live after=" + projection,
		},
		"update within the side": {
			op: change.Update, before: paidRow, after: paidRow,
			expectedEntries: "live has-before replaces before=" + projection + " after=" + projection,
		},
		"update out of the side": {
			op: change.Update, before: paidRow, after: unpaidRow,
			expectedEntries: "has-before replaces before=" + projection,
		},
		"update without a before image": {
			op: change.Update, after: paidRow, expectedEntries: "live replaces after=" + projection,
		},
		"delete": {
			op: change.Delete, before: paidRow, expectedEntries: "has-before replaces before=" + projection,
		},
		"delete of a row that did not pass": {op: change.Delete, before: unpaidRow},
		"delete that matches purge": {
			source: purgingSource, op: change.Delete, before: paidRow,
			expectedEntries: "live purged after=" + projection,
		},
		"purge fails": {
			source: tableSource + ", purge: row.age > 1", op: change.Delete, before: paidRow,
			expectedDeadLetter: "purge: ",
		},
		"truncation": {op: change.Truncate, expectedEntries: "truncate"},
		"filter fails": {
			op: change.Create, after: `{"no":"A","amount":5}`,
			expectedEntries: "live failed after=" + projection, expectedDeadLetter: "filter: ",
		},
		"a missing column disables the projection": {
			op: change.Create, after: `{"number":"A","paid":true}`,
			expectedEntries: `live after={"number":"A","paid":true}`,
		},
		"an oversized row keeps only its key columns": {
			op:              change.Create,
			after:           `{"no":"A","paid":true,"amount":"` + strings.Repeat("1", frame.MaxEntryBytes) + `"}`,
			expectedEntries: `live failed after={"no":"A"}`, expectedDeadLetter: "the limit is",
		},
		"start: now records a row that does not pass": {
			source: tableSource + ", start: now", op: change.Create, after: unpaidRow,
			expectedEntries: "has-before before=" + projection,
		},
		"per: change maps the before image of a delete": {
			side: paidRowsSide + ", per: change", op: change.Delete, before: paidRow,
			expectedEntries: "live after=" + projection,
		},
		"per: change ignores a snapshot row": {side: paidRowsSide + ", per: change", op: change.Read, after: paidRow},
		"per: change ignores a truncation":   {side: paidRowsSide + ", per: change", op: change.Truncate},
	} {
		t.Run(name, func(t *testing.T) {
			p := newPlan(t, cmp.Or(test.source, tableSource), cmp.Or(test.side, paidRowsSide))
			output := filterChangesRecord(t, p, newChangeRecord(test.op, cmp.Or(test.table, "pay"), test.before, test.after))
			require.Equal(t, test.expectedEntries, formatEntries(t, output.entries))
			if test.expectedDeadLetter == "" {
				require.Empty(t, output.deadLetters)
				return
			}
			require.Len(t, output.deadLetters, 1)
			require.Contains(t, output.deadLetters[0].Cause, test.expectedDeadLetter)
		})
	}
}

func TestPerChangeSideGivesEachVersionItsOwnRowID(t *testing.T) {
	p := newPlan(t, tableSource, paidRowsSide+", per: change")
	output := filterChangesRecord(t, p, newChangeRecord(change.Create, "pay", "", paidRow))
	require.Equal(t, "shop.pay/1#3.4", string(output.entries[0].RowID))
}

func TestRedrivenRowThatDoesNotPassIsRetracted(t *testing.T) {
	failingPlan := newPlan(t, tableSource, "filter: row.settled, key: row.no")
	input := filterChangesRecord(t, failingPlan, newChangeRecord(change.Create, "pay", "", unpaidRow)).deadLetters[0].Input

	redriven := kafka.Record{Value: input.Value, Headers: input.Headers}
	output := filterChangesRecord(t, newPlan(t, tableSource, paidRowsSide), redriven)
	require.Equal(t, "has-before before="+projection, formatEntries(t, output.entries))
}

func TestEachShardOfASourceIsOneWatermarkChannel(t *testing.T) {
	p := newPlan(t, tableSource, paidRowsSide)
	output := filterChangesRecord(t, p, kafka.Record{Value: change.EncodeWatermarks([]change.Watermark{
		{Source: "pay", Shard: 1, ShardCount: 2, TimeMicros: 500},
		{Source: "unknown", ShardCount: 1, TimeMicros: 600},
		{Source: "pay", Origin: "an earlier table", ShardCount: 1, TimeMicros: 700},
	})})
	require.Len(t, output.entries, 1)
	expected := frame.Watermark{TimeMicros: 500}.NewUpdate(p.Sources[0].ID, 1, 2)
	require.Equal(t, expected.Append(nil), output.entries[0].Append(nil))
}

func TestUndecodableTopicRecordIsAKeylessDeadLetter(t *testing.T) {
	p := newPlan(t, "topic: pay", paidRowsSide)
	output := runTask(t, p, NewStage(p), kafka.Partition{Topic: "pay"}, kafka.Record{Value: []byte("not JSON")})
	require.Empty(t, output.entries)
	require.Len(t, output.deadLetters, 1)
	require.True(t, output.deadLetters[0].Keyless)
	require.Equal(t, "pay/0@0", output.deadLetters[0].Position)
	require.Equal(t, p.Topics.Changes.Partition(0), output.deadLetters[0].Input.Partition)
}
