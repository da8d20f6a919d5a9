package simulation

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"tallygate/internal/change"
	"tallygate/internal/database"
)

func TestChangesOfOldRows(t *testing.T) {
	exact := []string{"100", "-100", "100", "1", "ok", "ok"}
	unverifiable := []string{"unverifiable", "unverifiable", "unverifiable", "unverifiable", "unverifiable", "ok"}
	for name, test := range map[string]struct {
		sourceA, sourceB, options string
		expected                  []string
	}{
		"tables":                {tableA, tableB, "", exact},
		"topics":                {topicA, topicB, "", exact},
		"a table and a topic":   {tableA, topicB, "", exact},
		"tables with retain":    {tableA, tableB, "retain: 30d", exact},
		"topics with retain":    {topicA, topicB, "retain: 30d", unverifiable},
		"one topic with retain": {tableA, topicB, "retain: 30d", unverifiable},
		"b is not a trigger":    {tableA, tableB, "retain: 30d, trigger: [a]", []string{"100", "ok", "100", "1", "ok", "ok"}},
	} {
		t.Run(name, func(t *testing.T) {
			s := startScenario(t, test.sourceA, test.sourceB, test.options)
			for key := range 6 {
				s.writePair(key, 100)
			}
			s.advanceTime(400 * day)
			s.writeRow(1, "s.b/0", nil)
			s.writeRow(0, "s.a/1", &sourceRow{1, 100, false})
			s.writeRow(1, "s.b/2", &sourceRow{2, 0, true})
			s.writeRow(0, "s.a/new", &sourceRow{3, 1, true})
			s.writeRow(1, "s.b/4", &sourceRow{4, 100, false})
			s.advanceTime(day)
			s.requireVerdicts(test.expected...)
		})
	}
}

func TestFailedRereadOfExpiredKey(t *testing.T) {
	for name, test := range map[string]struct {
		err error
		// isRetried means that the key is re-read again without another change.
		isRetried bool
	}{
		"database unavailable": {errors.New("connection refused"), true},
		"too many rows":        {database.ErrTooManyRows, false},
		"no index":             {database.ErrUnindexed, false},
	} {
		t.Run(name, func(t *testing.T) {
			s := startScenario(t, tableA, tableB, "retain: 30d")
			s.writePair(0, 100)
			s.advanceTime(40 * day)
			s.rereadError = test.err
			s.writeRow(1, "s.b/0", &sourceRow{0, 90, true})
			s.advanceTime(time.Minute)
			s.requireVerdicts("unverifiable")
			require.Equal(t, int64(1), s.getMatcher(0).GetStatus().UnverifiableCounts["rule"])

			s.rereadError = nil
			s.advanceTime(time.Hour)
			if !test.isRetried {
				s.requireVerdicts("unverifiable")
				s.writeRow(1, "s.b/0", &sourceRow{0, 90, false})
				s.advanceTime(time.Hour)
			}
			s.requireVerdicts("10")
			require.Zero(t, s.getMatcher(0).GetStatus().UnverifiableCounts["rule"])
		})
	}
}

func TestCompleteKeyOpensUnconfirmedCaseIfRereadFails(t *testing.T) {
	s := startScenario(t, tableA, tableB, "")
	s.rereadError = database.ErrTooManyRows
	s.writeRow(0, "s.a/0", &sourceRow{0, 5, true})
	s.advanceTime(time.Hour)
	require.True(t, s.inspectKey("0").Case.Unconfirmed)
}

func TestRereadCorrectsUnloggedWrites(t *testing.T) {
	s := startScenario(t, tableA, tableB, "")
	s.writePair(0, 100)
	s.writePair(1, 100)
	s.advanceTime(day)
	s.writeRow(0, "s.a/0", nil)
	delete(s.sourceTables[1], "s.b/0")
	s.writeRow(0, "s.a/1", &sourceRow{1, 70, true})
	s.sourceTables[1]["s.b/1"].amount = 60
	s.writeRow(0, "s.a/2", &sourceRow{2, 5, true})
	s.sourceTables[1]["s.b/2"] = &sourceRow{2, 5, true}
	s.advanceTime(time.Hour)
	s.requireVerdicts("ok", "10", "ok")
	require.Len(t, s.listCaseRecords(), 1)
}

func TestKeysOlderThanStartNow(t *testing.T) {
	for name, test := range map[string]struct {
		sourceB  string
		expected []string
	}{
		"tables": {tableB + ", start: now", []string{"100", "ok", "ok", "7", "ok"}},
		"a table and a topic": {
			"topic: b, format: debezium, start: now", []string{"unverifiable", "unverifiable", "unverifiable", "7", "ok"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			s := startScenario(t, tableA+", start: now", test.sourceB, "")
			for key := range 3 {
				s.sourceTables[0][fmt.Sprint("s.a/", key)] = &sourceRow{key, 100, key != 2}
				s.sourceTables[1][fmt.Sprint("s.b/", key)] = &sourceRow{key, 100, true}
			}
			s.writeRow(1, "s.b/0", nil)
			s.writeRow(0, "s.a/1", &sourceRow{1, 100, true})
			s.writeRow(0, "s.a/2", &sourceRow{2, 100, true})
			// These rows are inserted after the start, and do not pass the filter.
			s.writeRow(0, "s.a/3", &sourceRow{3, 7, false})
			s.writeRow(0, "s.a/4", &sourceRow{4, 7, false})
			s.advanceTime(time.Minute)
			s.writeRow(0, "s.a/3", &sourceRow{3, 7, true})
			s.writePair(4, 7)
			s.advanceTime(time.Hour)
			s.requireVerdicts(test.expected...)
		})
	}
}

func TestPurgedRowsSurviveTruncationsAndRereads(t *testing.T) {
	s := startScenario(t, tableA+", purge: row.n >= 100", tableB, "")
	for key, amount := range []int{100, 100, 5} {
		s.writePair(key, amount)
	}
	s.advanceTime(90 * day)
	s.writeRow(0, "s.a/0", nil)
	clear(s.sourceTables[0])
	s.sendChange(0, change.Envelope{Op: change.Truncate, ID: []byte("s.a")})
	s.advanceTime(day)
	s.requireVerdicts("ok", "ok", "-5")
	s.writeRow(1, "s.b/0", &sourceRow{0, 99, true})
	s.writeRow(1, "s.b/1", &sourceRow{1, 98, true})
	s.advanceTime(day)
	s.requireVerdicts("1", "2", "-5")
}

func TestExpiredKeyWithPurgedRowsIsNotReread(t *testing.T) {
	s := startScenario(t, tableA+", purge: row.n >= 100", tableB, "retain: 30d")
	s.writePair(0, 100)
	s.advanceTime(90 * day)
	s.writeRow(0, "s.a/0", nil)
	s.advanceTime(day)
	s.requireVerdicts("ok")
	s.writeRow(1, "s.b/0", &sourceRow{0, 100, false})
	s.advanceTime(day)
	s.requireVerdicts("unverifiable")
}
