package plan_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/plan"
)

func TestSideHistoriesAfterKafkaDeletedOldRecords(t *testing.T) {
	earliest := time.Now().Add(-30 * 24 * time.Hour)
	earliestMicros := earliest.UnixMicro()
	const ledgerTable, ledgerTopic, ledgerSideID = "ledger: {table: s.ledger}", "ledger: {topic: ledger}", 3
	for name, test := range map[string]struct {
		source, oldText, newText string
		rebuiltRules             []string
		expected                 plan.SideHistory
	}{
		"an unchanged side is inherited": {
			ledgerTopic, "grace: 1m", "grace: 2m", nil, plan.SideHistory{InheritedID: ledgerSideID},
		},
		"a forced rebuild keeps the inherited rows": {
			ledgerTopic, "grace: 1m", "grace: 2m", []string{"one"},
			plan.SideHistory{InheritedID: ledgerSideID, Backfilled: true, EarliestTimeMicros: earliestMicros},
		},
		"a changed side on a table takes a snapshot": {
			ledgerTable, "ledger: {key: row.no}", "ledger: {key: row.ref}", nil,
			plan.SideHistory{Backfilled: true, EarliestTimeMicros: earliestMicros, SnapshotGeneration: 3},
		},
		"a changed side on a topic is missing rows": {
			ledgerTopic, "ledger: {key: row.no}", "ledger: {key: row.ref}", nil,
			plan.SideHistory{Backfilled: true, EarliestTimeMicros: earliestMicros, MissingBeforeMicros: earliestMicros},
		},
		"a new file source is complete": {
			ledgerTable, ledgerTable, "ledger: {file: csv}", nil, plan.SideHistory{Backfilled: true},
		},
	} {
		t.Run(name, func(t *testing.T) {
			log, _, err := plan.NewInMemoryLog(parseTopology(t, ledgerTable, test.source))
			require.NoError(t, err)
			edited := parseTopology(t, test.oldText, test.newText, ledgerTable, test.source)
			rebuild := plan.RebuildRequest{Rules: test.rebuiltRules}
			p, err := log.PublishTopology(t.Context(), 1, edited, rebuild, "test", plan.OriginApply)
			require.NoError(t, err)
			next := p.NewSuccessor()
			next.Backfill.RecordEarliestTime("ledger", earliest)
			next.Backfill.RecordEarliestTime(p.Topics.Changes.Name, earliest)
			p.ApplyEarliestTimes(&next)
			require.Equal(t, test.expected, next.Revisions[2].Sides[1])
			require.Equal(t, test.expected.SnapshotGeneration, next.SnapshotGenerations["ledger"])
		})
	}
}
