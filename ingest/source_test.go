package ingest

import (
	"encoding/json"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"tallygate/internal/config"
	"tallygate/internal/database"
	"tallygate/internal/database/mysql"
	"tallygate/internal/plan"
)

var (
	payTable    = database.TableName{Schema: "shop", Name: "pay"}
	secondTable = database.TableName{Schema: "shop", Name: "pay_2"}
)

func newPosition(offset uint64) *mysql.Position {
	return &mysql.Position{File: "binlog.1", Offset: offset}
}

// newStartedSource returns a source of shop.pay* that has published rows of payTable, up to offset 10 and time 100.
func newStartedSource(t *testing.T) *sourceState {
	const text = "kafka: {brokers: [localhost:9092]}\ndatabases: {db: {url: 'mysql://u@localhost'}}\n" +
		"sources: {pay: {table: 'shop.pay*'}}"
	topology, err := config.Parse("topology.yaml", []byte(text))
	require.NoError(t, err)
	source := newSourceState(&plan.Source{Source: topology.Sources[0]}, Control{})
	source.checkpoint = checkpoint{
		Database: "db", TablePattern: "shop.pay*", Processed: newPosition(10), Resume: newPosition(10),
		MajorVersion: 100, MinEventTimeMicros: 100, KeyColumns: map[string]map[string]string{"shop": {"pay": "id"}},
	}
	source.WatermarkMicros = 100
	return source
}

func TestApplyConfigSelectsSnapshot(t *testing.T) {
	everything := []database.TableName{allTables}
	for _, test := range []struct {
		name     string
		modify   func(*sourceState)
		expected *snapshot // Its Version and TimeMicros are not compared.
		gapCount int
	}{
		{name: "no change", modify: func(*sourceState) {}},
		{
			name:     "a new source has nothing to retract",
			modify:   func(s *sourceState) { s.Database = "" },
			expected: &snapshot{Scopes: everything},
		},
		{name: "start: now", modify: func(s *sourceState) { s.Database, s.config.Start = "", "now" }},
		{
			name:     "another database",
			modify:   func(s *sourceState) { s.Database = "previous" },
			expected: &snapshot{Scopes: everything, NeedsRetraction: true},
		},
		{
			name:     "another table pattern",
			modify:   func(s *sourceState) { s.TablePattern = "shop.previous" },
			expected: &snapshot{Scopes: everything, NeedsRetraction: true},
		},
		{
			name:     "a plan requests a backfill",
			modify:   func(s *sourceState) { s.config.SnapshotGeneration = 7 },
			expected: &snapshot{Scopes: everything, NeedsRetraction: true, IsBackfill: true},
		},
		{
			name:     "a backfill that repairs a gap is for all rules",
			modify:   func(s *sourceState) { s.config.SnapshotGeneration, s.Gaps = 7, []openGap{{Table: payTable}} },
			expected: &snapshot{Scopes: everything, NeedsRetraction: true},
		},
		{
			name:     "a gap waits for a request",
			modify:   func(s *sourceState) { s.Gaps = []openGap{{Table: payTable}} },
			gapCount: 1,
		},
		{
			name:     "an automatic gap does not wait",
			modify:   func(s *sourceState) { s.Gaps = []openGap{{Table: payTable, AutoResnapshot: true}} },
			expected: &snapshot{Scopes: []database.TableName{payTable}, NeedsRetraction: true},
		},
		{
			name:     "a request without gaps selects all tables",
			modify:   func(s *sourceState) { s.control.RequestSnapshot("") },
			expected: &snapshot{Scopes: everything, NeedsRetraction: true},
		},
		{
			name:     "a request selects the tables with gaps",
			modify:   func(s *sourceState) { s.Gaps = []openGap{{Table: payTable}}; s.control.RequestSnapshot("") },
			expected: &snapshot{Scopes: []database.TableName{payTable}, NeedsRetraction: true},
		},
		{
			name:     "a request for one table leaves other gaps open",
			modify:   func(s *sourceState) { s.Gaps = []openGap{{Table: payTable}}; s.control.RequestSnapshot("shop.pay_2") },
			expected: &snapshot{Scopes: []database.TableName{secondTable}, NeedsRetraction: true},
			gapCount: 1,
		},
		{
			name: "a request restarts an unfinished snapshot",
			modify: func(s *sourceState) {
				s.Snapshot = &snapshot{Scopes: []database.TableName{payTable}, RowCount: 5}
				s.control.RequestSnapshot("shop.pay_2")
			},
			expected: &snapshot{Scopes: []database.TableName{payTable, secondTable}, NeedsRetraction: true},
		},
	} {
		t.Run(test.name, func(t *testing.T) {
			source := newStartedSource(t)
			test.modify(source)
			source.applyConfig(LogEnd{Position: newPosition(20), NowMicros: 200})
			if test.expected != nil && source.Snapshot != nil {
				test.expected.Version, test.expected.TimeMicros = source.Snapshot.Version, source.Snapshot.TimeMicros
			}
			assert.Equal(t, test.expected, source.Snapshot)
			assert.Len(t, source.Gaps, test.gapCount)
			assert.False(t, source.hasSnapshotRequest())
		})
	}
}

func TestUpdateWatermarkReportsStall(t *testing.T) {
	for expectedCause, modify := range map[string]func(*sourceState){
		"paused; to resume, run: tallygate sources resume pay": func(s *sourceState) { s.control.Paused = true },
		"waiting for its snapshot":                             func(s *sourceState) { s.Snapshot = new(snapshot) },
		"shop.pay: TRUNCATE; to recover, run: tallygate sources snapshot pay": func(s *sourceState) {
			s.addGap(openGap{Table: payTable, Cause: "TRUNCATE"})
		},
		// The stream has not reached the end of the last snapshot.
		"": func(s *sourceState) { s.SnapshotEndMicros = 201 },
	} {
		source := newStartedSource(t)
		source.MinEventTimeMicros = 200
		modify(source)
		source.updateWatermark("")
		assert.Equal(t, expectedCause, source.Cause)
		assert.EqualValues(t, 100, source.WatermarkMicros, expectedCause)
	}
}

func TestGapDecisions(t *testing.T) {
	const ignore, stall, resnapshot = "ignore", "stall", "resnapshot"
	newGap := func(kind GapKind, schema, name string) Gap {
		return Gap{Kind: kind, Table: database.TableName{Schema: schema, Name: name}}
	}
	for _, test := range []struct {
		name            string
		gap             Gap
		start           string
		watermarkMicros int64
		expected        string
	}{
		{"change to a published table", newGap(GapAnyChange, "shop", "pay"), "snapshot", 100, stall},
		{"change to a new matching table", newGap(GapAnyChange, "shop", "pay_2"), "snapshot", 100, stall},
		{"change with the name in upper case", newGap(GapAnyChange, "SHOP", "PAY"), "snapshot", 100, stall},
		{"change to another table", newGap(GapAnyChange, "shop", "other"), "snapshot", 100, ignore},
		{"change to unknown tables", newGap(GapAnyChange, "", ""), "snapshot", 100, stall},
		{"deletes from a published table", newGap(GapDeletesOnly, "shop", "pay"), "snapshot", 100, stall},
		{"deletes from its schema", newGap(GapDeletesOnly, "shop", ""), "snapshot", 100, stall},
		{"deletes from an unpublished table", newGap(GapDeletesOnly, "shop", "pay_2"), "snapshot", 100, ignore},
		{"deletes before the first watermark", newGap(GapDeletesOnly, "shop", "pay"), "snapshot", 0, resnapshot},
		{"the same with start: now", newGap(GapDeletesOnly, "shop", "pay"), "now", 0, stall},
		{"rows logged before the start", newGap(GapBeforeStart, "", ""), "snapshot", 100, resnapshot},
		{"the same with start: now", newGap(GapBeforeStart, "", ""), "now", 100, ignore},
	} {
		source, actual := newStartedSource(t), stall
		source.config.Start, source.WatermarkMicros = test.start, test.watermarkMicros
		if !source.isAffectedBy(test.gap) {
			actual = ignore
		} else if source.canAutoResnapshot(test.gap) {
			actual = resnapshot
		}
		assert.Equal(t, test.expected, actual, test.name)
	}
}

func TestGapCountIsBounded(t *testing.T) {
	source := newStartedSource(t)
	for i := range 2 * maxGapCount {
		source.addGap(openGap{Table: database.TableName{Schema: "shop", Name: fmt.Sprint("pay_", i)}})
	}
	require.Len(t, source.Gaps, maxGapCount+1)
	assert.Equal(t, allTables, source.Gaps[maxGapCount].Table)
}

func TestCheckpointKeepsItsStoredForm(t *testing.T) {
	const stored = `{"cause":"c","progress":"p","v":1,"database":"db","pattern":"shop.pay*",` +
		`"done":{"flavor":"mariadb","gtids":"0-1-5","server":"1","file":"binlog.2","offset":4},"resume":{},` +
		`"sequence":1,"time":2,"whole":3,"clock":4,"from":5,"keys":{"shop":{"pay":"id"}},` +
		`"gaps":[{"table":{"schema":"shop","table":""},"cause":"DROP","mends":true}],` +
		`"snapshot":{"scope":[{"schema":"","table":""}],"version":[1,6],"time":2,"withdraw":true,"backfill":true,` +
		`"table":{"schema":"shop","table":"pay"},"key":"id","after":["Nw=="],"rows":7,"estimate":8,"slowed":true},` +
		`"stamp":6,"request":9,"started_serial":11,"completed_serial":10}`
	var decoded checkpoint
	require.NoError(t, decoded.decode([]byte(stored), mysql.Dialect{}))
	encoded, err := json.Marshal(decoded)
	require.NoError(t, err)
	assert.Equal(t, stored, string(encoded))
	assert.Error(t, decoded.decode([]byte(`{"v":2}`), mysql.Dialect{}), "a later format version")
}
