package ingest

import (
	"strings"

	"tallygate/internal/database"
)

// maxGapCount bounds the size of a checkpoint. Further gaps are recorded for allTables.
const maxGapCount = 100

const missingKeyCause = "the table has no primary key to identify its rows; " +
	"add one, such as: ALTER TABLE ... ADD row_id SERIAL INVISIBLE PRIMARY KEY"

// allTables is the scope that contains every table.
var allTables database.TableName

// openGap records that the published rows of Table, a scope, may be wrong. It stalls its source's watermark until
// a snapshot of that scope replaces it.
type openGap struct {
	Table database.TableName `json:"table"`
	Cause string             `json:"cause"`
	// AutoResnapshot is set if the snapshot starts without an operator's request.
	AutoResnapshot bool `json:"mends,omitempty"`
}

func (g openGap) String() string {
	if g.Table == allTables {
		return g.Cause
	}
	return strings.TrimSuffix(g.Table.String(), ".") + ": " + g.Cause
}

// isInScope reports whether scope, in which an empty field is a wildcard, contains table. It ignores case, because
// a server with lower_case_table_names logs statements with any case.
func isInScope(table, scope database.TableName) bool {
	return (scope.Schema == "" || strings.EqualFold(scope.Schema, table.Schema)) &&
		(scope.Name == "" || strings.EqualFold(scope.Name, table.Name))
}

// isAffectedBy reports whether gap may have made the source's published rows wrong.
func (s *sourceState) isAffectedBy(gap Gap) bool {
	switch {
	case gap.Kind == GapBeforeStart:
		return !s.config.StartsNow()
	case gap.Kind == GapDeletesOnly || gap.Table.Name != "" && !s.matchesTable(gap.Table):
		return len(s.listPublishedTables(gap.Table)) > 0
	default:
		return true
	}
}

// canAutoResnapshot reports whether a snapshot may repair gap without an operator's request. Unlogged deletes
// qualify only before the first watermark, when no rule has evaluated the source's rows.
func (s *sourceState) canAutoResnapshot(gap Gap) bool {
	return !s.config.StartsNow() && (gap.Kind == GapBeforeStart || gap.Kind == GapDeletesOnly && s.WatermarkMicros == 0)
}

func (s *sourceState) listPublishedTables(scope database.TableName) (tables []database.TableName) {
	for schema, keysByTable := range s.KeyColumns {
		for name := range keysByTable {
			if table := (database.TableName{Schema: schema, Name: name}); isInScope(table, scope) {
				tables = append(tables, table)
			}
		}
	}
	return tables
}

// addGap returns false if an existing gap already contains gap.
func (s *sourceState) addGap(gap openGap) bool {
	if len(s.Gaps) >= maxGapCount {
		gap.Table = allTables
	}
	for _, existing := range s.Gaps {
		if isInScope(gap.Table, existing.Table) && existing.AutoResnapshot == gap.AutoResnapshot {
			return false
		}
	}
	s.Gaps = append(s.Gaps, gap)
	return true
}

func (c *capture) recordGap(source *sourceState, gap openGap) {
	if source.addGap(gap) {
		c.log.Warn("the watermark is stalled until a snapshot", "source", source.config.Name, "gap", gap.String())
	}
}

// recordKeyColumns records that table has published rows. It records a gap if earlier rows had other keyColumns.
func (c *capture) recordKeyColumns(source *sourceState, table database.TableName, keyColumns string) {
	if previous, isPublished := source.KeyColumns[table.Schema][table.Name]; isPublished {
		if previous != keyColumns {
			c.recordGap(source, openGap{Table: table, Cause: "its primary key has changed, which changes every row ID"})
		}
		return
	}
	if source.KeyColumns == nil {
		source.KeyColumns = map[string]map[string]string{}
	}
	if source.KeyColumns[table.Schema] == nil {
		source.KeyColumns[table.Schema] = map[string]string{}
	}
	source.KeyColumns[table.Schema][table.Name] = keyColumns
}

// skipToLogEnd abandons the part of the log that source has not processed, and records a gap for all its tables.
func (c *capture) skipToLogEnd(source *sourceState, cause string) {
	source.seekToEnd(c.logEnd)
	c.recordGap(source, openGap{Table: allTables, Cause: cause})
}
