package config

import (
	"cmp"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"tallygate/internal/expr"
	"tallygate/internal/suggest"
)

// Source is a table, a topic or a file whose rows the rules reconcile.
type Source struct {
	Named
	// Database is a table's entry under `databases`. It is optional if there is only one.
	Database string `yaml:"database"`
	// Table is `schema.table`, with glob patterns in either part. With a CDC topic, it selects among the records.
	Table string `yaml:"table"`
	// Start selects whether the existing rows are read first, or only the changes from now on.
	Start string `yaml:"start" default:"snapshot" enum:"snapshot,now"`

	// Topic is the name of a Kafka topic.
	Topic string `yaml:"topic"`
	// Format is the encoding of the topic's records: plain JSON rows, or the envelopes of a CDC tool.
	Format string `yaml:"format" default:"json" enum:"json,debezium,canal,maxwell"`
	// RowID computes the identity of a topic's row, so that a later record replaces it. A CDC topic defaults to the
	// primary key. In a `json` topic without it, every record is a separate row.
	RowID Expression `yaml:"id"`
	// Heartbeat is a topic that advances the watermark while a CDC topic is idle. The default for Debezium is the
	// connector's heartbeat topic, if it exists.
	Heartbeat string `yaml:"heartbeat"`
	// MaxDelay is an upper bound on the CDC tool's lag. The watermark of an idle topic trails the present by this.
	MaxDelay OptionalDuration `yaml:"max_delay"`
	// TimeZone is the zone in which Canal prints `TIMESTAMP` columns, such as `Asia/Shanghai` or `"+08:00"`. The
	// default is UTC.
	TimeZone TimeZone `yaml:"time_zone"`

	// File is the format of the files that `tallygate import` loads.
	File string `yaml:"file" enum:"csv,jsonl"`
	// Columns declares the column types of a file or CDC topic: `string`, `int`, `decimal`, `bool`, `timestamp`,
	// `list`, `object`, or one of Debezium's encodings.
	Columns []*Column `yaml:"columns"`
	// DecimalMark is `"."` or `","`. It is needed only if a file's numbers, such as 1,234, are ambiguous.
	DecimalMark string `yaml:"decimal_mark"`

	// Purge is a condition on a deleted row. If it is true, the delete is archival and the row still counts.
	Purge Expression `yaml:"purge"`
	// StalledAfter is the watermark lag at which the teams are notified. The default is 5m plus `max_delay`, or 36h
	// for a file.
	StalledAfter Duration `yaml:"stalled_after"`

	// ID identifies the source's watermark in stored records.
	ID uint32
	// Sides are those of the topology that read this source.
	Sides []*Side
}

// Column declares the type of a column of a file, or of a topic without schemas.
type Column struct {
	Named
	Type string `yaml:",value"`
}

var (
	columnTypes = []string{"string", "int", "decimal", "bool", "timestamp", "list", "object"}
	// debeziumType matches the logical types that Debezium's records lack when schemas are disabled.
	debeziumType = regexp.MustCompile(`^(decimal\(\d\d?\)|date|datetime\([mu]s\)|time\(us\))$`)
)

var (
	shadowTablePattern = regexp.MustCompile(`^_+(.+?)(?:_\d{14})?_(?:gho|ghc|ghk|del|new|old)$`)
	systemSchemas      = []string{"mysql", "sys", "performance_schema", "information_schema"}
)

// GetShadowedTable returns the original of table if that is a gh-ost or pt-online-schema-change copy, and else "".
func GetShadowedTable(table string) string {
	if !strings.HasPrefix(table, "_") {
		return ""
	}
	if parts := shadowTablePattern.FindStringSubmatch(table); parts != nil {
		return parts[1]
	}
	return ""
}

// MatchesTable reports whether a table belongs to the source. A wildcard matches neither system schemas nor the
// shadow tables of an online schema change, whose rows would count twice.
func (s *Source) MatchesTable(schema, table string) bool {
	schemaPattern, tablePattern, _ := strings.Cut(s.Table, ".")
	inSchema, _ := path.Match(schemaPattern, schema)
	inTable, _ := path.Match(tablePattern, table)
	return inSchema && inTable &&
		(schema == schemaPattern || !slices.Contains(systemSchemas, schema)) &&
		(table == tablePattern || GetShadowedTable(table) == "")
}

func (t *Topology) validateSources(sources Cursor) {
	namesByID := map[uint32]string{}
	for _, s := range t.Sources {
		cursor := sources.Descend(s.Name)
		stalledAfter := 5 * time.Minute
		switch {
		case s.Table != "" && s.Topic == "" && s.File == "":
			t.resolveDatabase(cursor.Descend("database"), &s.Database)
		case s.Topic != "" && (s.Table == "" || s.Format != "json") && s.File == "" && s.Database == "":
			validateTopicName(cursor.Descend("topic"), s.Topic)
		case s.File != "" && s.Table == "" && s.Topic == "" && s.Database == "":
			stalledAfter = 36 * time.Hour
		default:
			cursor.Errorf("needs exactly one of table (with its database), topic and file")
		}
		// An idle topic is always MaxDelay behind.
		s.StalledAfter = cmp.Or(s.StalledAfter, Duration{stalledAfter + s.MaxDelay.Duration})
		s.ID = s.computeWatermarkID()
		if namesByID[s.ID] != "" {
			cursor.Errorf("has the same hash as source %s; rename the newer one", namesByID[s.ID])
		}
		namesByID[s.ID] = s.Name
		s.validateOptions(cursor)
		s.RowID.Compile(expr.Options{})
		s.Purge.Compile(expr.Options{})
	}
}

func (s *Source) validateOptions(cursor Cursor) {
	if _, err := path.Match(s.Table, ""); s.Table != "" && (err != nil || strings.Count(s.Table, ".") != 1) {
		cursor.Descend("table").Errorf("%q is not of the form schema.table, such as pay_*.payment", s.Table)
	}
	if s.RowID.IsSet() && s.Topic == "" {
		cursor.Descend("id").Errorf("is for topics: a table's rows are identified by primary key, and a file's by content")
	}
	if s.Format != "json" && s.Topic == "" {
		cursor.Descend("format").Errorf("is for topics")
	}
	if !slices.Contains([]string{"", ".", ","}, s.DecimalMark) {
		cursor.Descend("decimal_mark").Errorf(`expected "." or ","`)
	}
	expected := strings.Join(columnTypes, ", ")
	if s.Format == "debezium" {
		expected += ", decimal(SCALE), date, datetime(ms), datetime(us), time(us)"
	}
	for _, c := range s.Columns {
		if !slices.Contains(columnTypes, c.Type) && (s.Format != "debezium" || !debeziumType.MatchString(c.Type)) {
			hint := suggest.FormatHint(c.Type, columnTypes)
			cursor.Descend("columns", c.Name).Errorf("%q is not one of %s%s", c.Type, expected, hint)
		}
	}
	const needsCapturer = "is for topics whose format is debezium, canal or maxwell"
	if s.Heartbeat != "" && !s.HasCapturer() {
		cursor.Descend("heartbeat").Errorf(needsCapturer)
	} else if s.Heartbeat != "" {
		validateTopicName(cursor.Descend("heartbeat"), s.Heartbeat)
	}
	if s.MaxDelay.IsSet && !s.HasCapturer() {
		cursor.Descend("max_delay").Errorf(needsCapturer)
	}
	if s.TimeZone.location != nil && s.Format != "canal" {
		cursor.Descend("time_zone").Errorf("is for topics whose format is canal")
	}
}

// SourceKind is the origin of a source's rows. Prefer a capability method of Source to a comparison of kinds.
type SourceKind int

const (
	// TableSource is a database table that the ingest role captures.
	TableSource SourceKind = iota
	// FileSource is a series of imported files.
	FileSource
	// PlainTopicSource is a topic whose records are the rows.
	PlainTopicSource
	// CDCTopicSource is a topic of change envelopes from Debezium, Canal or Maxwell.
	CDCTopicSource
)

// The values of Source.Format.
const (
	FormatJSON     = "json"
	FormatDebezium = "debezium"
	FormatCanal    = "canal"
	FormatMaxwell  = "maxwell"
)

func (s *Source) Kind() SourceKind {
	switch {
	case s.Topic != "" && s.Format == FormatJSON:
		return PlainTopicSource
	case s.Topic != "":
		return CDCTopicSource
	case s.File != "":
		return FileSource
	}
	return TableSource
}

// IsCaptured reports whether the ingest role reads the source from a database's change log.
func (s *Source) IsCaptured() bool { return s.Kind() == TableSource }

// IsImported reports whether the source's rows and watermark come from file imports.
func (s *Source) IsImported() bool { return s.Kind() == FileSource }

// HasOwnTopic reports whether the filter stage reads the source from a user's topic, not from the changes topic.
func (s *Source) HasOwnTopic() bool { return s.Topic != "" }

// HasCapturer reports whether an external capturer writes the source's topic, and so determines its watermark.
func (s *Source) HasCapturer() bool { return s.Kind() == CDCTopicSource }

// HasBeforeImage reports whether an update carries the row's previous values.
func (s *Source) HasBeforeImage() bool { return s.Kind() != PlainTopicSource }

// StartsNow reports whether the source skips the rows that existed when it was added.
func (s *Source) StartsNow() bool { return s.Start == "now" }
