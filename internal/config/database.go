package config

import (
	"regexp"
	"strings"
)

// Database is a MySQL server, a list of shards, or binlog files.
type Database struct {
	Named
	// URL is `mysql://user:password@host:3306/schema`, or a list with one for each shard.
	URL []Secret `yaml:"url"`
	// Replica is the server for lookups and re-reads, one for each entry of `url`. The default is `url`.
	Replica []Secret `yaml:"replica"`
	// Binlog is a glob of one server's binlog files, to read instead of `url`.
	Binlog string `yaml:"binlog"`
	// Timeout is the time limit of a lookup or re-read.
	Timeout Duration `yaml:"timeout" default:"5s"`
	// Rate is the maximum number of lookups and re-reads per second from one process to one server.
	Rate int `yaml:"rate" default:"2000"`
}

// Lookup is a query that a side's key and map can call.
type Lookup struct {
	Named
	// Database is a name under `databases`. It is optional if there is only one.
	Database string `yaml:"database"`
	// SQL is a read-only query with one `?` for each argument. Required.
	SQL string `yaml:"sql"`
}

var (
	sqlLiteralPattern = regexp.MustCompile("(?s)'(?:[^'\\\\]|\\\\.)*'|\"(?:[^\"\\\\]|\\\\.)*\"|`[^`]*`|" +
		"/\\*.*?\\*/|(?:--\\s|#)[^\n]*")
	sqlSelectPattern = regexp.MustCompile(`(?i)^[\s(]*(select|with)\b`)
)

func (l *Lookup) CountParameters() int {
	return strings.Count(sqlLiteralPattern.ReplaceAllString(l.SQL, " "), "?")
}

func (t *Topology) validateDatabases(root Cursor) {
	for _, db := range t.Databases {
		cursor := root.Descend("databases", db.Name)
		if (len(db.URL) == 0) == (db.Binlog == "") {
			cursor.Errorf("needs either url or binlog")
		} else if len(db.Replica) > 0 && len(db.Replica) != len(db.URL) {
			cursor.Descend("replica").Errorf("has %d addresses; expected %d, one for each of url", len(db.Replica), len(db.URL))
		} else if db.Rate < 1 || db.Timeout.Duration == 0 {
			cursor.Errorf("rate and timeout must be above 0")
		}
	}
	for _, lookup := range t.Lookups {
		cursor := root.Descend("lookups", lookup.Name)
		if db := t.resolveDatabase(cursor.Descend("database"), &lookup.Database); db != nil && len(db.URL) == 0 {
			cursor.Descend("database").Errorf("a lookup needs a server, and %s has only binlog files", db.Name)
		}
		if !sqlSelectPattern.MatchString(sqlLiteralPattern.ReplaceAllString(lookup.SQL, " ")) {
			cursor.Descend("sql").Errorf("expected a SELECT")
		}
	}
}

// resolveDatabase returns the database called *name. If *name is empty and there is one database, it sets *name.
func (t *Topology) resolveDatabase(cursor Cursor, name *string) *Database {
	if *name == "" && len(t.Databases) == 1 {
		*name = t.Databases[0].Name
	}
	return ResolveReference(cursor, "database", t.Databases, *name)
}
