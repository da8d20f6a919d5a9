package binlog

import (
	"strings"

	"tallygate/ingest"
	"tallygate/internal/config"
	"tallygate/internal/database"
)

const statementFormatCause = " was logged as a statement: every session needs binlog_format = ROW"

// gapFinder parses one statement.
type gapFinder struct {
	lexer
	gaps []ingest.Gap
}

// findGaps returns a gap for each table whose rows sql changes without row events. It may report identifiers that
// are not tables, which is harmless because they match no source.
func findGaps(defaultSchema string, sql []byte) []ingest.Gap {
	f := &gapFinder{lexer: lexer{defaultSchema, sql}}
	if f.acceptAny("SET") { // MariaDB's SET STATEMENT ... FOR
		f.skipThrough("FOR")
	}
	switch verb := f.readKeyword(); verb {
	case "INSERT", "REPLACE":
		f.skipAll("LOW_PRIORITY", "DELAYED", "HIGH_PRIORITY", "IGNORE", "INTO")
		f.addGaps(ingest.GapAnyChange, verb+statementFormatCause, f.readTableName())
	case "UPDATE":
		f.addGaps(ingest.GapAnyChange, verb+statementFormatCause, f.readTableNames("SET")...)
	case "DELETE":
		f.addGaps(ingest.GapAnyChange, verb+statementFormatCause, f.readTableNames("WHERE")...)
	case "LOAD":
		f.skipThrough("TABLE")
		f.addGaps(ingest.GapAnyChange, "LOAD DATA"+statementFormatCause, f.readTableName())
	case "SELECT", "DO", "CALL", "WITH":
		f.addGaps(ingest.GapAnyChange, "a change to unknown tables"+statementFormatCause, database.TableName{})
	case "TRUNCATE":
		f.skipAll("TABLE")
		f.addGaps(ingest.GapDeletesOnly, "TRUNCATE removed rows without logging them", f.readTableName())
	case "DROP":
		f.parseDrop()
	case "RENAME":
		for hasNext := f.acceptAny("TABLE", "TABLES"); hasNext; hasNext = f.acceptAny(",") {
			f.skipAll("IF", "EXISTS")
			oldName := f.readTableName()
			f.skipThrough("TO")
			f.addRenameGaps(oldName, f.readTableName())
		}
	case "CREATE":
		f.parseCreate()
	case "ALTER":
		f.parseAlter()
	}
	return f.gaps
}

func (f *gapFinder) addGaps(kind ingest.GapKind, cause string, tables ...database.TableName) {
	for _, table := range tables {
		f.gaps = append(f.gaps, ingest.Gap{Table: table, Kind: kind, Cause: cause})
	}
}

func (f *gapFinder) parseDrop() {
	const cause = "DROP removed rows without logging them"
	objectType := f.readKeyword()
	f.skipAll("IF", "EXISTS")
	switch objectType {
	case "TABLE", "TABLES":
		f.addGaps(ingest.GapDeletesOnly, cause, f.readTableNames("")...)
	case "DATABASE", "SCHEMA":
		f.addGaps(ingest.GapDeletesOnly, cause, database.TableName{Schema: f.readToken().text})
	}
}

// addRenameGaps adds no gap for the cut-over of an online schema change, which preserves every row.
func (f *gapFinder) addRenameGaps(oldName, newName database.TableName) {
	if !isShadowTable(oldName, newName) && !isShadowTable(newName, oldName) {
		f.addGaps(ingest.GapDeletesOnly, "RENAME removed rows without logging them", oldName)
		f.addGaps(ingest.GapAnyChange, "RENAME added rows without logging them", newName)
	}
}

func isShadowTable(shadow, original database.TableName) bool {
	return shadow.Schema == original.Schema && config.GetShadowedTable(shadow.Name) == strings.TrimLeft(original.Name, "_")
}

func (f *gapFinder) parseCreate() {
	const cause = "CREATE OR REPLACE removed rows without logging them"
	isReplace := f.acceptAny("OR") && f.acceptAny("REPLACE")
	switch {
	case isReplace && f.acceptAny("DATABASE", "SCHEMA"):
		f.addGaps(ingest.GapDeletesOnly, cause, database.TableName{Schema: f.readToken().text})
	case f.acceptAny("TABLE"):
		f.skipAll("IF", "NOT", "EXISTS")
		table := f.readTableName()
		if isReplace {
			f.addGaps(ingest.GapDeletesOnly, cause, table)
		}
		if f.skipThrough("SELECT") {
			f.addGaps(ingest.GapAnyChange, "CREATE TABLE ... SELECT"+statementFormatCause, table)
		}
	}
}

func (f *gapFinder) parseAlter() {
	const cause = "ALTER TABLE moved or removed rows without logging them"
	f.skipAll("ONLINE", "IGNORE")
	if !f.acceptAny("TABLE") {
		return
	}
	f.skipAll("IF", "EXISTS")
	table := f.readTableName()
	for f.hasToken() {
		switch keyword := f.readKeyword(); keyword {
		case "DROP", "TRUNCATE", "DISCARD":
			if f.acceptAny("PARTITION", "TABLESPACE") {
				f.addGaps(ingest.GapDeletesOnly, cause, table)
			}
		case "IMPORT", "EXCHANGE", "CONVERT":
			if f.acceptAny("PARTITION", "TABLESPACE") || keyword == "CONVERT" && f.peekAny("TABLE") {
				f.addGaps(ingest.GapAnyChange, cause, table)
				if f.skipThrough("TABLE") {
					f.addGaps(ingest.GapAnyChange, cause, f.readTableName())
				}
			}
		case "RENAME":
			if !f.acceptAny("COLUMN", "INDEX", "KEY") {
				f.skipAll("TO", "AS")
				f.addRenameGaps(table, f.readTableName())
			}
		}
	}
}
