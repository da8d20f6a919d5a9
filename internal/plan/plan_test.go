package plan_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/plan"
	"tallygate/stages"
)

const baseTopology = `
kafka: {brokers: [kafka:9092]}
teams: {a: {}, b: {}}
databases: {shop: {url: "${URL}"}}
lookups: {order: {sql: "SELECT no FROM s.orders WHERE id = ?"}}
sources: {pay: {table: s.pay}, ledger: {table: s.ledger}, other: {table: s.other}}
rules:
  one: {team: a, sides: {pay: {key: lookup.order(row.id).no}, ledger: {key: row.no}}, grace: 1m}
  two: {team: a, sides: {other: {key: row.no}}, check: count(other) == 1}
`

// parseTopology parses baseTopology after applying the old and new pairs in replacements.
func parseTopology(t *testing.T, replacements ...string) *config.Topology {
	topology, err := config.Parse("topology.yaml", []byte(strings.NewReplacer(replacements...).Replace(baseTopology)))
	require.NoError(t, err)
	return topology
}

func publishEdit(t *testing.T, log *plan.Log, baseVersion int, replacements ...string) (*plan.Plan, error) {
	topology := parseTopology(t, replacements...)
	return log.PublishTopology(t.Context(), baseVersion, topology, plan.RebuildRequest{}, "test", plan.OriginApply)
}

func describeRevisions(p *plan.Plan) (lines []string) {
	for _, revision := range p.Revisions {
		line := revision.Rule
		if revision.Backfilling {
			line += " backfilling"
		}
		if revision.Frozen {
			line += " frozen"
		}
		lines = append(lines, line)
	}
	return lines
}

func TestOnlyEditsThatAffectVerdictsStartBackfill(t *testing.T) {
	for replacement, expected := range map[[2]string][]string{
		{"one: {team: a", "one: {team: b"}:                        {"one", "two"},
		{"grace: 1m", "grace: 60 s, breaker: {cases: 5}"}:         {"one", "two"},
		{"grace: 1m", "grace: 2m"}:                                {"one", "two", "one backfilling"},
		{"count(other) == 1", "count(other) <= 1"}:                {"one", "two", "two backfilling"},
		{"table: s.ledger", "table: s.entries"}:                   {"one frozen", "two", "one backfilling"},
		{"SELECT no FROM s.orders", "SELECT no FROM s.purchases"}: {"one frozen", "two", "one backfilling"},
		{"  two:", "  three:"}:                                    {"one", "three backfilling"},
	} {
		log, _, err := plan.NewInMemoryLog(parseTopology(t))
		require.NoError(t, err)
		p, err := publishEdit(t, log, 1, replacement[:]...)
		require.NoError(t, err)
		require.Equal(t, expected, describeRevisions(p), replacement[1])
		require.Equal(t, strings.Contains(fmt.Sprint(expected), "backfilling"), p.Backfill != nil)
	}
}

func TestPublishConflictsWithNewerVersionButNotWithStateUpdate(t *testing.T) {
	log, _, err := plan.NewInMemoryLog(parseTopology(t))
	require.NoError(t, err)
	require.NoError(t, log.UpdateState(t.Context(), func(s *plan.State) {
		s.Controls = map[string]stages.Control{"map": {Paused: true}}
	}))
	first, err := publishEdit(t, log, 1, "1m", "2m")
	require.NoError(t, err)
	_, err = publishEdit(t, log, 1, "1m", "3m")
	require.ErrorIs(t, err, plan.ErrVersionConflict)

	second, err := publishEdit(t, log, 2, "1m", "2m", "== 1", "<= 1")
	require.NoError(t, err)
	require.Equal(t, []string{"one", "two", "one backfilling", "two backfilling"}, describeRevisions(second))
	require.Greater(t, second.Revisions[2].ID, first.Revisions[2].ID, "the backfill in progress restarts")
	require.True(t, second.Controls["map"].Paused)
}
